"""The settings of a reconstruction, and their checks."""

import dataclasses
import math
from collections.abc import Sequence

from xraygrad.ct._preprocess.binning import to_binned
from xraygrad.ct._scan import ScanError, require_whole

ITERATIONS = 100
FITTABLE = ("center", "angles", "hardening")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments that determine the result, with ``center`` in binned columns."""

    center: float | None
    size: int
    iterations: int
    tv: float
    method: str
    instrument: bool
    #: The names from ``FITTABLE`` that are fitted, in that order and joined by commas, or None.
    fit: str | None = None

    @property
    def fitted(self) -> list[str]:
        return self.fit.split(",") if self.fit else []

    @property
    def couples_slices(self) -> bool:
        return self.method == "fit" and self.tv > 0


def check_settings(
    columns: int,
    factor: int,
    center: float | None,
    size: int | None,
    iterations: int,
    tv: float,
    method: str,
    instrument: bool,
    fit: str | Sequence[str],
) -> Settings:
    """Check the arguments, for a detector of this many columns that is binned by ``factor``."""
    require_whole(size=size, iterations=0 if iterations is None else iterations)
    if not 0 <= tv < math.inf:
        raise ScanError(f"tv={tv} must be finite and non-negative")
    if center is not None and not 0 <= center <= columns - 1:
        raise ScanError(f"center={center} must lie on the detector, from 0 to {columns - 1}")
    if method not in ("fit", "fbp"):
        raise ScanError(f"method={method!r} must be 'fit' or 'fbp'")
    names = [name.strip() for name in fit.split(",")] if isinstance(fit, str) else list(fit or ())
    if unknown := [name for name in names if name not in FITTABLE]:
        raise ScanError(f"cannot fit {unknown[0]!r}: choose among {', '.join(FITTABLE)}")
    fitted = ",".join(name for name in FITTABLE if name in names) or None
    center = None if center is None else to_binned(float(center), factor)
    size = int(size or columns // factor)
    return Settings(center, size, int(iterations), float(tv), method, bool(instrument), fitted)
