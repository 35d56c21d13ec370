"""Bruker SkyScan scans, which a ``.log`` file describes."""

import numpy as np

from xraygrad.ct._io.formats.header import Acquisition, Header

NAME, SUFFIXES = "Bruker SkyScan", (".log",)
_SECTION = "Acquisition"


def recognises(header: Header) -> bool:
    named = "skyscan" in header.text("System", "Scanner").lower()
    return named or bool(header.text(_SECTION, "Object to Source (mm)"))


def _white_level(header: Header) -> tuple[float, tuple[str, ...]]:
    """Return the open beam's reading, or 0 if the views are uncorrected, and any note on it."""
    if header.text(_SECTION, "Flat Field Correction").upper().startswith("OFF"):
        return 0, ()
    if level := header.number(_SECTION, "Reference Intensity", 0):
        return level, ()
    level = 255 if header.number(_SECTION, "Depth (bits)", 16) == 8 else 65535
    return level, (f"{header.path.name} has no Reference Intensity, so {level} stands for it",)


def describe(header: Header) -> Acquisition:
    trajectory = header.text(_SECTION, "Scanning Trajectory")
    if trajectory.upper() not in ("", "ROUND"):
        raise header.unsupported("a helical or other path", f"Scanning Trajectory={trajectory}")
    # The camera's own pixel size knows nothing of binning, or of the calibration of some models.
    to_axis, to_detector, micrometres, step = (
        header.positive(_SECTION, key)
        for key in (
            "Object to Source (mm)", "Camera to Source (mm)", "Image Pixel Size (um)",
            "Rotation Step (deg)",
        )
    )  # fmt: skip
    rows, columns, files = (
        header.count(_SECTION, f"Number of {what}") for what in ("Rows", "Columns", "Files")
    )
    degrees = step * np.arange(files)
    degrees = degrees[:-1] if abs(degrees[-1] - 360) < step / 2 else degrees
    sense = -1 if header.text(_SECTION, "Rotation Direction").upper() == "CW" else 1
    level, notes = _white_level(header)
    from_bottom = header.number(_SECTION, "Optical Axis (line)", (rows - 1) / 2)
    return Acquisition(
        prefix=header.text(_SECTION, "Filename Prefix") or header.path.stem,
        frame=(rows, columns),
        degrees=sense * degrees,
        source_to_axis=to_axis,
        source_to_detector=to_detector,
        pitch=micrometres / 1000 * to_detector / to_axis,
        white_level=level,
        center_row=rows - 1 - from_bottom,
        parts=int(header.number(_SECTION, "Number of connected scans", 1)),
        optional_views=int(len(degrees) == files),  # some models count one file too many
        notes=notes,
    )
