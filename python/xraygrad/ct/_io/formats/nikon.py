"""Nikon (X-Tek) scans: an ``.xtekct`` header, and perhaps a table of the measured angles."""

import csv
from pathlib import Path, PureWindowsPath

import numpy as np

from xraygrad.ct._io.formats.angle_list import read_table
from xraygrad.ct._io.formats.frames import require_square
from xraygrad.ct._io.formats.header import Acquisition, Header
from xraygrad.ct._io.formats.units import millimetres
from xraygrad.ct._scan import Floats, ScanError

NAME, SUFFIXES = "Nikon", (".xtekct", ".xtekhelixct")
_SECTION = "XTekCT"


def recognises(header: Header) -> bool:
    return True  # no other program uses these suffixes


def _table(header: Header, name: str) -> Path | None:
    """Find the table of angles, unless the scanner's own reconstruction is told to ignore it."""
    if header.text("CTPro", "AngleFile_Use").lower() == "false":
        return None
    stems = name, header.path.stem, ""
    names = (stem + ending for ending in ("_ctdata.txt", ".ang") for stem in stems)
    return next(filter(Path.is_file, (header.path.parent / name for name in names)), None)


def _measured(table: Path, views: int, step: float) -> Floats:
    """Return each view's degrees from the first. The table may also list the closing view."""
    if len(degrees := read_table(table)) not in (views, views + 1):
        raise ScanError(f"it lists {len(degrees)} angles, but there are {views} views")
    turned = np.unwrap(degrees[:views] - degrees[0], period=360)
    return turned if turned[-1] * step >= 0 else -turned  # the two tables count in opposite senses


def describe(header: Header) -> Acquisition:
    if header.path.suffix.lower() == ".xtekhelixct":
        raise header.unsupported("a helical scan", "by its suffix")
    header.require_upright(_SECTION, "ObjectTilt")
    units = header.text(_SECTION, "Units") or "mm"
    if (mm := millimetres(1, units)) is None:
        raise ScanError(f"{header.path.name} has Units={units}, which is not a metric length")
    to_axis, to_detector, pitch = (
        header.positive(_SECTION, key)
        for key in ("SrcToObject", "SrcToDetector", "DetectorPixelSizeX")
    )
    require_square(mm * pitch, mm * header.number(_SECTION, "DetectorPixelSizeY", pitch))
    rows, columns, views = (
        header.count(_SECTION, key) for key in ("DetectorPixelsY", "DetectorPixelsX", "Projections")
    )
    top, bottom, at_axis, across, up, start = (
        header.number(_SECTION, key, 0)
        for key in (
            "CentreOfRotationTop", "CentreOfRotationBottom", "ObjectOffsetX",
            "DetectorOffsetX", "DetectorOffsetY", "InitialAngle",
        )
    )  # fmt: skip
    offset = (at_axis * to_detector / to_axis or (top + bottom) / 2) - across

    name = header.text(_SECTION, "InputName") or header.text(_SECTION, "Name") or header.path.stem
    folder = PureWindowsPath(header.text(_SECTION, "InputFolderName"))
    step, table = header.number(_SECTION, "AngularStep"), _table(header, name)
    turned, notes = step * np.arange(views), []
    if table:
        try:
            turned = _measured(table, views, step)
        except (ScanError, csv.Error) as fault:
            notes.append(f"{table.name} is not used, as {fault}")
            table = None
    return Acquisition(
        prefix=(folder / name).as_posix() + (header.text(_SECTION, "InputSeparator") or "_"),
        frame=(rows, columns),
        degrees=-(start + turned),
        source_to_axis=mm * to_axis,
        source_to_detector=mm * to_detector,
        pitch=mm * pitch,
        white_level=header.number(_SECTION, "WhiteLevel", 0),
        center=(columns - 1) / 2 + offset / pitch if offset else None,  # 0 until it is measured
        center_row=(rows - 1) / 2 + up / pitch,
        angle_table=table,
        notes=tuple(notes),
    )
