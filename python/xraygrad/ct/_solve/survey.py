"""Estimating what all slabs share, from a sample of rows: the centre, the beam and the priors."""

import dataclasses
from typing import Any

import numpy as np
import warp as wp

from xraygrad.ct._preprocess.air import air_transmission
from xraygrad.ct._preprocess.center import center_of
from xraygrad.ct._preprocess.sinograms import mean_sinogram, over_views
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Bools, Floats, Scan, ScanError
from xraygrad.ct._settings import Settings
from xraygrad.ct._solve.calibration import calibrate, fit_flicker
from xraygrad.ct._solve.count_model import Spectrum
from xraygrad.ct._solve.prior import Prior, choose_prior

#: The fewest views and columns from which the instrument is calibrated.
_MIN_SIZE = 8
#: A view with less than this fraction of the usual signal was taken with no beam.
_BLANK_FRACTION = 0.02
#: The beam's slow drift is a polynomial of this degree in the angle. The rest is flicker.
_DRIFT_DEGREE = 10


@dataclasses.dataclass(frozen=True)
class Survey:
    """The estimates, as plain numbers that JSON stores exactly."""

    #: The centre of rotation, in binned columns.
    center: float
    #: The beam in each view, relative to the flat field; 0 for a blank view.
    exposure: list[float]
    #: The spread of the pixels' gains about the flat field's.
    gain_error: float
    prior: Prior
    #: Transmissions below this are raised to it before the logarithm is taken.
    least: float
    notes: list[str]
    #: Each view's angle in radians, if the angles were fitted.
    angles: list[float] | None = None
    spectrum: Spectrum | None = None

    def rays(self, scan: Scan) -> ScanRays:
        angles = scan.angles if self.angles is None else np.array(self.angles)
        return ScanRays.of(scan)._replace(angles=angles, center=self.center)

    @property
    def exposures(self) -> Floats:
        """The exposures as an array."""
        return np.array(self.exposure, np.float32)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Survey":
        stored = cls(**fields)
        spectrum = stored.spectrum and Spectrum(*stored.spectrum)
        return dataclasses.replace(stored, prior=Prior(*stored.prior), spectrum=spectrum)


def _views_with_beam(scan: Scan) -> Bools:
    """Mark the views that were not taken with the beam off."""
    signal = np.where(scan.mask, scan.counts - scan.dark, 0).sum(axis=(1, 2), dtype=np.float64)
    return signal > _BLANK_FRACTION * max(np.quantile(signal, 0.9), 0.0)


def mask_outliers(scan: Scan, exposure: Floats, dispersion: float) -> Scan:
    """Mask views with no exposure, and readings far above the open beam (zingers)."""
    mask, beam = np.empty_like(scan.mask), scan.flat - scan.dark

    def fill(views: slice) -> Any:
        open_beam = beam * exposure[views, None, None]
        noise = np.sqrt(dispersion * np.maximum(open_beam + scan.dark, dispersion))
        usable = scan.mask[views] & (exposure[views, None, None] > 0)
        mask[views] = usable & (scan.counts[views] <= scan.dark + 2 * open_beam + 8 * noise)
        return (usable ^ mask[views]).sum(axis=(0, 2))

    flaws = scan._flaws.copy()
    flaws[-1] = sum(over_views(fill, scan.shape))
    return scan._replace(mask=mask, _flaws=flaws)


def _with_steady_beam(scan: Scan, exposure: Floats) -> Scan:
    """Rescale the counts and the flat field to a constant beam of the same mean intensity."""
    mean = np.float32(exposure.mean())
    scale = (mean / exposure).astype(np.float32)[:, None, None]
    counts = np.maximum(scan.dark + (scan.counts - scan.dark) * scale, 0)
    return scan._replace(counts=counts, flat=scan.dark + (scan.flat - scan.dark) * mean)


def _centred(sinogram: Floats, rays: ScanRays, settings: Settings, notes: list[str]) -> ScanRays:
    """Set the given centre, or find it. A cone or a calibration falls back on the middle."""
    if settings.center is not None:
        return rays._replace(center=settings.center)
    try:
        return rays._replace(center=center_of(sinogram, rays))
    except ScanError:
        if "center" in settings.fitted:
            return rays
        if not rays.is_cone:
            raise
        notes.append("the axis is taken to fall on the detector's middle (--center, --fit center)")
        return rays


def _calibrated(
    scan: Scan,
    exposure: Floats,
    rays: ScanRays,
    settings: Settings,
    widen: float,
    device: wp.Device,
) -> tuple[ScanRays, Spectrum | None]:
    if min(len(rays.angles), rays.columns) < _MIN_SIZE:
        raise ScanError(f"fitting {settings.fit} takes at least {_MIN_SIZE} views and columns")
    if "hardening" in settings.fitted and not rays.is_cone:  # averaging unlike rows would hide it
        scan = scan._rows(np.argmax(np.nansum(scan.line_integrals(), axis=(0, 2)), keepdims=True))
    sinogram = mean_sinogram(scan) + np.log(exposure)[:, None]
    return calibrate(sinogram, rays, settings.fitted, widen, device)


def _add_flicker(
    sinogram: Floats, air: Floats, rays: ScanRays, widen: float, device: wp.Device
) -> Floats:
    """Refine the exposures that were measured in air, by fitting the beam's fast flicker."""
    drift = np.log(fit_flicker(sinogram, rays, widen, device))
    # The fit cannot tell slow drift from matter that turns in and out of view, so remove it.
    turns = np.interp(rays.angles, (rays.angles.min(), rays.angles.max()), (-1, 1))
    slow = np.polynomial.legendre.legvander(turns, _DRIFT_DEGREE)
    exposure = air * np.exp(drift - slow @ np.linalg.lstsq(slow, drift, rcond=None)[0])
    return exposure * (air.mean() / exposure.mean())


def _instrument(
    scan: Scan, settings: Settings, device: wp.Device, notes: list[str]
) -> tuple[Scan, Floats, ScanRays, Spectrum | None]:
    """Return the scan corrected to a steady beam, with its exposures, rays and spectrum."""
    sinogram, rays, spectrum = mean_sinogram(scan), ScanRays.of(scan), None
    air = air_transmission(scan, sinogram)
    widen = 1.5 if air is None else 1.0
    exposure = air if settings.instrument and air is not None else np.ones(len(sinogram))
    sinogram = sinogram + np.log(exposure)[:, None]
    rays = _centred(sinogram, rays, settings, notes)
    if settings.fit:
        rays, spectrum = _calibrated(scan, exposure, rays, settings, widen, device)
    if not settings.instrument:
        return scan, exposure, rays, spectrum
    if air is None:
        notes.append("no air shows at the detector's edges: only the beam's flicker is fitted")
    elif abs(air.mean() - 1) > 0.02:
        notes.append(f"air transmits {air.mean():.3f}: the beam is scaled to match")
    if min(sinogram.shape) >= _MIN_SIZE:
        exposure = _add_flicker(sinogram, exposure, rays, widen, device)
    scan = _with_steady_beam(scan, exposure)
    if not settings.fit:
        rays = _centred(mean_sinogram(scan), ScanRays.of(scan), settings, [])
    return scan, exposure, rays, spectrum


def _gain_error(depth: Floats, mask: Bools) -> float:
    """Estimate the gains' spread from second differences along the mean view, which is smooth."""
    seen = mask.any(axis=0)
    totals = np.where(mask, depth, 0).sum(axis=0, dtype=np.float64)
    mean_view = np.where(seen, totals / np.maximum(mask.sum(axis=0), 1), np.nan)
    differences = np.abs(np.diff(mean_view, 2))
    differences = differences[np.isfinite(differences)]
    return float(np.median(differences) / 0.6745 / np.sqrt(6)) if differences.size else 0.0


def survey(sample: Scan, settings: Settings, device: wp.Device) -> Survey:
    """Estimate the centre of rotation, each view's exposure and the regularisation."""
    sample._require_beam()
    lit = _views_with_beam(sample)
    notes = [] if lit.all() else [f"blank views masked: {np.sum(~lit)}"]
    scan = sample._replace(
        counts=sample.counts[lit], mask=sample.mask[lit], angles=sample.angles[lit]
    )
    brightest = np.quantile(np.nan_to_num(scan.transmission()), 0.98, axis=(1, 2))
    scan = mask_outliers(scan, np.maximum(brightest, 1), choose_prior(scan).dispersion)
    exposure, angles = lit.astype(np.float64), sample.angles.copy()
    scan, exposure[lit], rays, spectrum = _instrument(scan, settings, device, notes)
    angles[lit] = rays.angles
    prior, depth = choose_prior(scan), scan.line_integrals()
    least = float(np.exp(-np.nanmax(depth)))
    return Survey(
        rays.center, exposure.tolist(), _gain_error(depth, scan.mask), prior, least, notes,
        angles.tolist() if "angles" in settings.fitted else None, spectrum,
    )  # fmt: skip
