"""Waygate (GE phoenix) scans, which a ``.pca`` file describes."""

import numpy as np

from xraygrad.ct._io.formats.frames import require_square
from xraygrad.ct._io.formats.header import Acquisition, Header

NAME, SUFFIXES = "Waygate phoenix", (".pca",)
_UNSUPPORTED = {
    ("Helixscan", "Active"): "a helical scan",
    ("Trajectory", "Active"): "a free trajectory",
    ("CT", "NoRotation"): "a scan with no rotation",
}


def recognises(header: Header) -> bool:
    marks = ("General", "Version-pca"), ("Geometry", "FDD"), ("Geometry", "FOD")
    return any(header.text(*mark) for mark in marks)


def describe(header: Header) -> Acquisition:
    for (section, key), scan in _UNSUPPORTED.items():
        if header.number(section, key, 0):
            raise header.unsupported(scan, f"{key}={header.text(section, key)} under [{section}]")
    header.require_upright("Geometry", "Tilt")
    # The detector's own pixel size knows nothing of binning.
    to_axis, to_detector, voxel = (
        header.positive("Geometry", key) for key in ("FOD", "FDD", "VoxelSizeX")
    )
    require_square(voxel, header.number("Geometry", "VoxelSizeY", voxel))
    rows, columns = header.count("Image", "DimY"), header.count("Image", "DimX")
    views = header.count("CT", "NumberImages")
    middle = header.number("Geometry", "cx", (columns - 1) / 2)
    several = header.number("Multiscan", "Active", 0)
    return Acquisition(
        prefix=header.path.stem,
        frame=(rows, columns),
        degrees=np.arange(views) * header.number("CT", "RotationSector") / views,
        source_to_axis=to_axis,
        source_to_detector=to_detector,
        pitch=voxel * to_detector / to_axis,
        white_level=header.number("Image", "FreeRay", 0),
        center=middle + header.number("Geometry", "CalibValue", 0),
        center_row=header.number("Geometry", "cy", (rows - 1) / 2),
        parts=int(header.number("Multiscan", "NrScans", 2)) if several else 1,
    )
