"""Deciding whether a scan's beam is parallel or a cone, and the size of its pixels."""

import math
from collections.abc import Callable
from typing import NamedTuple

from xraygrad.ct._io.formats.reader import ScanReader
from xraygrad.ct._io.formats.units import OblongPixels, parse_length
from xraygrad.ct._scan import Cone, ScanError

Length = float | str | None
#: A beam whose half fan angle is below this counts as parallel, unless the caller gives a distance.
_MIN_HALF_FAN = math.radians(0.5)


class Optics(NamedTuple):
    pixel_size: float | None
    cone: Cone | None = None
    #: For a narrow cone that counts as parallel, how much it magnifies the sample.
    magnification: float = 1.0


def _recorded(reader: ScanReader, read: Callable[[], float | None], size: Length) -> float | None:
    try:
        return read()
    except ScanError as fault:
        if not isinstance(fault, OblongPixels):  # the scan is of use without its pixel size
            reader.notes.append(f"{fault}: give the pixel size with --pixel-size")
        elif size is None:
            raise
        return None


def _demagnified(reader: ScanReader, pitch: float, magnification: float) -> float | None:
    """Return the file's pixel size at the sample, for a narrow cone that counts as parallel."""
    size = _recorded(reader, reader.pixel_size, None)
    if size != pitch or reader.size_at_sample:
        return size
    reader.notes.append(
        f"the detector's pixel size is divided by the magnification, {magnification:.6g}"
    )
    return float(f"{pitch / magnification:.7g}")


def _from_distances(
    reader: ScanReader, size: Length, to_axis: Length, to_detector: Length, center_row: float | None
) -> Optics | None:
    """Return the pixel size and the cone, or None if the source's distances decide neither."""
    asked = to_axis is not None or to_detector is not None
    flags = {"--source-to-axis": to_axis, "--source-to-detector": to_detector}
    given = {flag: parse_length(text, flag) for flag, text in flags.items() if text is not None}
    if None in given.values():
        return None
    radius, distance = (dict(zip(flags, reader.distances(), strict=True)) | given).values()
    if radius is None or distance is None:
        if asked:
            absent = "--source-to-axis" if radius is None else "--source-to-detector"
            raise ScanError(f"a cone beam needs {absent} too")
        return None
    notes, pitch = list(reader.notes), None if size is None else parse_length(size)
    known = pitch or _recorded(reader, lambda: reader.pitch(distance / radius), size)
    width = (known or 0) * max(reader.counts.shape[1:])
    if not asked and width < 2 * _MIN_HALF_FAN * distance:
        narrow = "the source is far" if distance < 2 * radius else "the cone is under 1° wide"
        why = narrow if known else "the pixel size is unknown"
        reader.notes[:] = [*notes, f"{why}: the beam is taken as parallel (--source-to-axis)"]
        if not known:
            return None
        magnification = distance / radius
        at_sample = _demagnified(reader, known, magnification) if size is None else pitch
        return Optics(at_sample, None, magnification)
    if not known or (size is not None and not pitch):
        raise ScanError("a cone beam needs the detector's pitch: give it with --pixel-size")
    center_row = reader.recorded().center_row if center_row is None else center_row
    cone = Cone(radius, distance, center_row)._for_detector(reader.counts.shape[1], known)
    return Optics(known, cone)


def optics(
    reader: ScanReader, size: Length, to_axis: Length, to_detector: Length, center_row: float | None
) -> Optics:
    """Return the pixel size and the cone, from the caller or else from the file."""
    found = _from_distances(reader, size, to_axis, to_detector, center_row)
    if center_row is not None and not (found and found.cone):
        raise ScanError("--center-row is for a cone beam: give its distances too")
    if found:
        return found
    return Optics(
        _recorded(reader, reader.pixel_size, size) if size is None else parse_length(size)
    )
