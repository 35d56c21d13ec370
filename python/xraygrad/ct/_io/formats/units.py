"""The units of angles, lengths and energies, as files and users spell them."""

import math
import re

import numpy as np

from xraygrad.ct._scan import Floats, ScanError, require_plausible_angles

_MILLIMETRES = {"m": 1e3, "cm": 10.0, "mm": 1.0, "um": 1e-3, "nm": 1e-6, "pm": 1e-9, "å": 1e-7}
_KEV = {"ev": 1e-3, "kev": 1.0, "j": 6.241509e15}
#: A photon's energy times its wavelength, in keV mm.
HC = 1.23984198e-6
_SPELLINGS = (
    (r"met(er|re)s?$", "m"),
    (r"microns?$", "um"),
    (r"^(micro|µ|μ|\\u00b5)", "u"),
    ("^milli", "m"),
    ("^centi", "c"),
    ("^nano", "n"),
    ("^pico", "p"),
    ("^kilo", "k"),
    (r"^(a|[aå]ngstr(o|oe|ö)ms?)$", "å"),
    (r"electron[ _]?volts?$", "ev"),
    (r"^joules?$", "j"),
)
NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"


class OblongPixels(ScanError):
    """The file records a pixel's height as different from its width."""


def _convert(value: float, unit: str, factors: dict[str, float]) -> float | None:
    unit = unit.strip().lower()
    for long, short in _SPELLINGS:
        unit = re.sub(long, short, unit)
    if unit not in factors or not 0 < value < math.inf:
        return None
    return float(f"{value * factors[unit]:.7g}")


def millimetres(value: float, unit: str) -> float | None:
    """Convert a length to millimetres. Return None unless it is positive and in a metric unit."""
    return _convert(value, unit, _MILLIMETRES)


def kiloelectronvolts(value: float, unit: str) -> float | None:
    """Convert a photon's energy or wavelength to keV. Return None unless it is clearly either."""
    wavelength = millimetres(value, unit)
    return HC / wavelength if wavelength else _convert(value, unit, _KEV)


def parse_length(size: float | str, what: str = "pixel size") -> float | None:
    """Parse a number of millimetres, or text such as ``0.65um``. ``none`` gives None."""
    if (text := str(size).strip()).lower() == "none":
        return None
    found = re.fullmatch(rf"({NUMBER})\s*(\D*)", text)
    if not found or (length := millimetres(float(found[1]), found[2] or "mm")) is None:
        raise ScanError(f"{what} {text!r} is not a positive length, such as 0.65um or 0.1mm")
    return length


def radians(angles: Floats, units: str, name: str, notes: list[str]) -> Floats:
    """Convert angles to radians, from the stated units or else those that their span implies."""
    require_plausible_angles(angles, f"{name}: ")
    span = np.ptp(angles)
    within_a_turn = span <= 2.1 * np.pi
    if span == 0 and len(angles) > 1:
        raise ScanError(f"{name} gives every view the same angle: give them with --angles")
    if not units:
        units = "radians" if within_a_turn else "degrees"
        notes.append(f"{name} has no units and spans {span:.4g}: read as {units}")
    if units.startswith("rad"):
        if span >= 170 and np.median(np.abs(np.diff(angles))) * len(angles) < 730:
            notes.append(f"{name} is marked as radians, yet spans {span:.4g}: are they degrees?")
        return angles
    if not units.startswith(("deg", "°")):
        raise ScanError(f"{name} has units {units!r}, neither degrees nor radians")
    if within_a_turn:
        raise ScanError(
            f"{name} is marked as degrees but spans only {span:.4g}: "
            "if these are radians, correct its units"
        )
    return np.radians(angles)


def angle_range(text: str, views: int) -> Floats | None:
    """Parse ``A:B`` (without B) or ``A..B`` (with B) in degrees. Other text gives None."""
    if not (found := re.fullmatch(rf"\s*({NUMBER})\s*(:|\.\.)\s*({NUMBER})\s*", text)):
        return None
    start, stop = ends = np.array([found[1], found[3]], float)
    require_plausible_angles(ends, f"the range {text}: ")
    degrees = np.linspace(start, stop, views, endpoint=found[2] == "..")
    return radians(degrees, "degrees", f"the range {text}", [])
