"""What an NXtomo entry says about the detector's orientation and the sample's motion."""

from typing import Any

import numpy as np
import numpy.typing as npt

from xraygrad.ct._io.formats import hdf5, nexus
from xraygrad.ct._io.formats.hdf5_values import is_set, optional
from xraygrad.ct._io.formats.units import millimetres
from xraygrad.ct._scan import ScanError

_SIDEWAYS, _VERTICAL, _BEAM = "sideways", "along the rotation axis", "along the beam"
#: Whether half a turn about each direction reverses a frame's columns, and its rows.
_HALF_TURNS = {_VERTICAL: (True, False), _SIDEWAYS: (False, True), _BEAM: (True, True)}
#: A stage counts as still within half a pixel, or within this many millimetres if that is unknown.
_STILL = 1e-3


def _directions(entry: Any) -> tuple[str, str, str]:
    """Return the directions of x, y and z.

    NeXus uses McStas's. ESRF's files had their own until version 2 of their layout.
    """
    system = hdf5.attribute(entry, "NeXus_Coordinate_System")
    early = hdf5.attribute(entry, "version").startswith(("0.", "1."))
    if system == "esrf" or (early and not system):
        return _BEAM, _SIDEWAYS, _VERTICAL
    return _SIDEWAYS, _VERTICAL, _BEAM


def flips(entry: Any, detector: str, notes: list[str]) -> tuple[bool, bool]:
    """Return whether the frames' columns, and their rows, are stored in reverse order."""
    reversed_axes = np.zeros(2, bool)
    groups = (entry[detector][path] for path in nexus.paths(entry[detector], "transformations"))
    for group in dict.fromkeys(groups):
        for name in group:
            if not (turn := optional(group, name)):
                continue
            if hdf5.attribute(group[name], "transformation_type") != "rotation":
                continue
            degrees = np.degrees(turn.values) if turn.unit.startswith("rad") else turn.values
            if np.allclose((degrees + 180) % 360, 180, rtol=0, atol=0.01):
                continue
            about = np.flatnonzero(np.ravel(group[name].attrs.get("vector", []))[:3])
            if len(about) == 1 and np.allclose(degrees % 360, 180, rtol=0, atol=0.01):
                reversed_axes ^= _HALF_TURNS[_directions(entry)[about[0]]]
            else:
                notes.append(
                    f"{turn.name} turns the detector by {degrees[0]:g}°: it is not applied"
                )
    columns, rows = reversed_axes | [is_set(entry, f"{detector}/{xy}_flipped") for xy in "xy"]
    return bool(columns), bool(rows)


def center(entry: Any, detector: str, columns: int, notes: list[str]) -> float | None:
    """Return the rotation axis's column. The file counts it from the detector's middle."""
    names = ("x_rotation_axis_pixel_position", "estimated_cor_from_motor")
    for offset in filter(None, (optional(entry, f"{detector}/{name}") for name in names)):
        if abs(offset.first) <= columns / 2:
            return (columns - 1) / 2 + offset.first
        notes.append(
            f"{offset.name} puts the axis {offset.first:g} pixels from the detector's middle, "
            "which is off the detector: it is not used"
        )
    return None


def sideways_motion(entry: Any, is_view: npt.NDArray[np.bool_], pixel: float | None) -> str | None:
    """Describe the sample's horizontal motion over the views, and refuse vertical motion.

    A stage that is marked as along the beam counts too, as it may turn with the sample.
    """
    sample = next(iter(nexus.paths(entry, "sample")), "sample")
    clauses = []
    for axis, direction in zip("xyz", _directions(entry), strict=True):
        if not (stage := optional(entry, f"{sample}/{axis}_translation")):
            continue
        positions = stage.values[is_view] if len(stage.values) == len(is_view) else stage.values
        if len(positions) != is_view.sum() or not np.isfinite(positions).any():
            continue
        travel = np.ptp(positions[np.isfinite(positions)]) * (millimetres(1, stage.unit) or 1)
        if travel <= (pixel / 2 if pixel else _STILL):
            continue
        size = f"{travel:.3g} mm" + (f" ({travel / pixel:.1f} pixels)" if pixel else "")
        clause = f"{stage.name} moves the sample {direction} by {size} during the scan"
        if direction == _VERTICAL:
            raise ScanError(f"{clause}: helical scans and vertical steps cannot be reconstructed")
        clauses.append(clause)
    return ", and ".join(clauses) or None
