"""Saying when the model does not fit the scan, and what is likely to be the cause."""

from xraygrad.ct._settings import Settings
from xraygrad.ct._solve.estimates import Survey

TRANSPOSED = "the rotation axis runs along the detector's rows (--transpose)"
#: A residual is far above the noise if it is this many times as large.
_FAR_ABOVE = 3
#: It must also exceed this fraction of the line integrals, for each method. A voxel grid leaves a
#: few per cent of any scan unexplained, and the window of a filtered backprojection leaves more.
_LEAST_RESIDUAL = {"fit": 0.05, "fbp": 0.1}
#: A filtered backprojection also leaves unexplained whatever lies outside its slices.
_LEAST_IF_CUT_OFF = 0.4


def _causes(survey: Survey, settings: Settings, is_cone: bool, converged: bool) -> list[str]:
    """List first the causes of which there are signs, and then those that have not been tried."""
    fitted, field = settings.fitted, survey.field
    causes = {
        TRANSPOSED: survey.looks_transposed,
        "the views shift from side to side (--fit shifts)": survey.jitter > 0,
        "the object is wider than the detector, which only the fit allows for (--method fit)": (
            field.is_truncated and settings.method == "fbp"
        ),
        "too few views, or too short an arc, for a backprojection (--method fit)": (
            settings.method == "fbp" and not field.is_truncated
        ),
        "the object is wider than the slice (leave out --size)": settings.size is not None,
        "the fit was stopped early (--iterations)": not converged,
        "the instrument's faults were left in (leave out --no-instrument)": not settings.instrument,
        "wrong angles (--angles, --fit angles)": True,
        "a wrong centre or tilt (--center, --fit center, --tilt)": True,
        "a wrong cone (--source-to-axis, --source-to-detector, --pixel-size)": is_cone,
        "a cone beam taken as parallel (--source-to-axis)": not is_cone,
        "views that shift (--fit shifts)": "shifts" not in fitted and not survey.jitter,
        "phase fringes (--paganin)": settings.paganin is None,
        "beam hardening (--fit hardening)": "hardening" not in fitted,
        "a wrong flat or dark field (--flat, --dark)": True,
        "an axis along the rows (--transpose)": not survey.looks_transposed,
    }
    return [cause for cause, applies in causes.items() if applies]


def verdict(
    residual: float,
    noise: float,
    survey: Survey,
    settings: Settings,
    is_cone: bool,
    converged: bool,
) -> str | None:
    """Return a warning if the residual is far above the noise. Both are relative to the data."""
    is_cut_off = settings.method == "fbp" and survey.field.is_truncated
    least = _LEAST_IF_CUT_OFF if is_cut_off else _LEAST_RESIDUAL[settings.method]
    # The noise is measured between neighbouring views, so views that shift would pass for noise.
    if residual <= (least if survey.jitter else max(_FAR_ABOVE * noise, least)):
        return None
    causes = "; ".join(_causes(survey, settings, is_cone, converged))
    return (
        f"the volume does not fit the scan, as its residual of {residual:.1%} is far above the "
        f"noise. Likely causes: {causes}."
    )
