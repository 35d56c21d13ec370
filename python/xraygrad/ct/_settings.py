"""The settings of a reconstruction, and their checks."""

import dataclasses
import math
import re
from collections.abc import Sequence

from xraygrad.ct._io.formats import units
from xraygrad.ct._io.scan_file import ScanFile
from xraygrad.ct._preprocess.binning import to_binned
from xraygrad.ct._preprocess.paganin import filter_length
from xraygrad.ct._scan import Scan, ScanError, at_the_axis, require_whole

ITERATIONS = 100
FITTABLE = ("center", "angles", "hardening", "shifts")
#: Beyond this tilt in degrees, the axis is nearer to the rows than to the columns.
_MOST_TILT = 45


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments that determine the result, with ``center`` in binned columns."""

    center: float | None
    size: int | None
    iterations: int
    tv: float
    method: str
    instrument: bool
    #: The names from ``FITTABLE`` that are fitted, in that order and joined by commas, or None.
    fit: str | None
    #: The axis's lean in degrees, if it is given.
    tilt: float | None
    #: The length of Paganin's filter in binned pixels, if the phase is to be retrieved.
    paganin: float | None

    @property
    def fitted(self) -> list[str]:
        return self.fit.split(",") if self.fit else []

    @property
    def couples_slices(self) -> bool:
        return self.method == "fit" and self.tv > 0


def _parse_energy(energy: float | str) -> float:
    """Parse a number of keV, or text such as ``20keV`` or ``0.62Å``."""
    found = re.fullmatch(rf"({units.NUMBER})\s*(\D*)", text := str(energy).strip())
    if not found or not (kilovolts := units.kiloelectronvolts(float(found[1]), found[2] or "keV")):
        raise ScanError(f"energy {text!r} is not a photon's energy, such as 20keV")
    return kilovolts


def paganin_length(
    scan: Scan | ScanFile,
    delta_over_beta: float | None,
    energy: float | str | None,
    distance: float | str | None,
) -> float | None:
    """Return the length of Paganin's filter in unbinned pixels, from the caller or the file."""
    if delta_over_beta is None:
        if energy is not None or distance is not None:
            raise ScanError("--energy and --distance are for phase retrieval: give --paganin too")
        return None
    if not 0 < delta_over_beta < math.inf:
        raise ScanError(f"paganin={delta_over_beta} is δ/β, and must be finite and positive")
    recorded, cone = scan._recorded, scan.cone
    beyond = cone.source_to_detector - cone.source_to_axis if cone else recorded.distance
    known = {
        "--energy": recorded.energy if energy is None else _parse_energy(energy),
        "--distance": beyond if distance is None else units.parse_length(distance, "distance"),
        "--pixel-size": at_the_axis(scan.pixel_size, cone),
    }
    kilovolts, millimetres, pixel = known.values()
    if not (kilovolts and millimetres and pixel):
        absent = " and ".join(flag for flag, value in known.items() if not value)
        raise ScanError(f"--paganin needs {absent}, which the scan does not record")
    # By the Fresnel scaling theorem, a diverging beam acts as a parallel one over a shorter way.
    magnification = (
        cone.source_to_detector / cone.source_to_axis if cone else recorded.magnification
    )
    length = filter_length(delta_over_beta, kilovolts, millimetres / magnification) / pixel
    if not length <= scan.shape[2]:
        raise ScanError(
            f"Paganin's filter would be {length:.3g} pixels long, which is more than the detector: "
            "check --paganin, --energy, --distance and --pixel-size"
        )
    return length


def check_settings(
    scan: Scan | ScanFile,
    factor: int,
    center: float | None,
    size: int | None,
    iterations: int,
    tv: float,
    method: str,
    instrument: bool,
    fit: str | Sequence[str],
    tilt: float | None,
    phase_length: float | None,
) -> Settings:
    """Check the arguments, for a scan that is binned by ``factor``."""
    columns = scan.shape[2]
    require_whole(size=size, iterations=0 if iterations is None else iterations)
    if not 0 <= tv < math.inf:
        raise ScanError(f"tv={tv} must be finite and non-negative")
    if center is not None and not 0 <= center <= columns - 1:
        raise ScanError(f"center={center} must lie on the detector, from 0 to {columns - 1}")
    if tilt is not None and not abs(tilt) <= _MOST_TILT:
        raise ScanError(f"tilt={tilt} must be within ±{_MOST_TILT} degrees: see --transpose")
    if method not in ("fit", "fbp"):
        raise ScanError(f"method={method!r} must be 'fit' or 'fbp'")
    names = [name.strip() for name in fit.split(",")] if isinstance(fit, str) else list(fit or ())
    if unknown := [name for name in names if name not in FITTABLE]:
        raise ScanError(f"cannot fit {unknown[0]!r}: choose among {', '.join(FITTABLE)}")
    if scan._recorded.sideways_motion and "shifts" not in names:
        raise ScanError(f"{scan._recorded.sideways_motion}: give --fit shifts to follow it")
    return Settings(
        center=None if center is None else to_binned(float(center), factor),
        size=size and int(size),
        iterations=int(iterations),
        tv=float(tv),
        method=method,
        instrument=bool(instrument),
        fit=",".join(name for name in FITTABLE if name in names) or None,
        tilt=None if tilt is None else float(tilt),
        paganin=phase_length and phase_length / factor,
    )
