"""Zeiss Xradia scans: one OLE file, whose streams hold the frames and the settings."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import olefile

from xraygrad.ct._io.formats.frames import Frames, decoding
from xraygrad.ct._io.formats.reader import Missing, ScanReader
from xraygrad.ct._io.formats.units import millimetres, radians
from xraygrad.ct._recorded import Recorded
from xraygrad.ct._scan import Floats, Indices, ScanError

_TYPES = {5: "<u2", 10: "<f4"}
#: The value of XrayGeometry for a point source. A zone-plate microscope has another.
_CONE = 1


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    with decoding(), path.open("rb") as stream, olefile.OleFileIO(stream) as file:
        yield file


def _floats(file: Any, name: str, count: int) -> Floats | None:
    """Return the first numbers of a stream, or None if it holds fewer."""
    if not file.exists(name) or len(data := file.openstream(name).read()) < 4 * count:
        return None
    return np.frombuffer(data, "<f4", count).astype(np.float64)


def _integer(file: Any, name: str) -> int:
    """Return a setting, or 0 if it is absent."""
    return int.from_bytes(file.openstream(name).read(4), "little") if file.exists(name) else 0


class _Streams(Frames):
    """Frames that are each a stream, which is read whole."""

    def __init__(self, path: Path, file: Any, streams: list[str], group: str) -> None:
        rows, columns = (_integer(file, f"ImageInfo/Image{side}") for side in ("Height", "Width"))
        code = _integer(file, f"{group}/DataType") or _integer(file, "ImageInfo/DataType")
        if code not in _TYPES:
            raise ScanError(f"{group}/DataType is {code}, neither uint16 (5) nor float32 (10)")
        self._path, self._streams, self._stored = path.resolve(), streams, np.dtype(_TYPES[code])
        size = rows * columns * self._stored.itemsize
        for stream in streams:
            if not file.exists(stream) or not 0 < size == file.get_size(stream):
                raise ScanError(f"{stream} is absent, or is not a frame of shape {rows, columns}")
        if size * len(streams) > path.stat().st_size:
            raise ScanError(f"it claims {len(streams)} frames of {size} bytes: it is truncated")
        name = streams[0] if len(streams) == 1 else f"{streams[0]} to {streams[-1]}"
        super().__init__(name, (len(streams), rows, columns), self._stored, band=rows)
        self.files = {self._path}

    def whole(self, frames: Indices) -> Iterator[npt.NDArray[Any]]:
        with _open(self._path) as file:
            for frame in frames:
                data = file.openstream(self._streams[frame]).read()
                yield np.frombuffer(data, self._stored).reshape(self._frame)

    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None:
        for target, image in zip(out, self.whole(frames), strict=True):
            target[:] = image[rows]


class _Aligned(Frames):
    """Views whose sample is moved by (rows, columns), while the flat field stays in place."""

    def __init__(self, views: _Streams, flats: Frames, shifts: Floats) -> None:
        super().__init__(views.name, views.shape, np.float32, views.band)
        self._views, self._flats, self._shifts, self.files = views, flats, shifts, views.files

    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None:
        from scipy import ndimage

        flat = self._flats.read(np.arange(self._frame[0])).mean(0, dtype=np.float32)
        live = np.where(flat > 0, flat, np.float32("nan"))
        images = self._views.whole(frames)
        for target, image, shift in zip(out, images, self._shifts[frames], strict=True):
            target[:] = (flat * ndimage.shift(image / live, shift, order=1, mode="nearest"))[rows]


def _references(file: Any) -> list[str]:
    several = ("/".join(entry) for entry in file.listdir() if len(entry) == 2)
    several = (name for name in several if name.rstrip("0123456789") == "MultiReferenceData/Image")
    return ["ReferenceData/Image"] if file.exists("ReferenceData/Image") else sorted(several)


def _distances(file: Any, views: int) -> tuple[float | None, float | None]:
    if _integer(file, "ImageInfo/XrayGeometry") != _CONE:
        return None, None
    lengths = []
    for name in ("ImageInfo/StoRADistance", "ImageInfo/DtoRADistance"):
        if (values := _floats(file, name, views)) is None or not np.isfinite(values).all():
            raise ScanError(f"the beam is a cone, but {name} is absent or damaged")
        if np.ptp(values) > 0.01 * abs(values[0]):
            raise ScanError(f"{name} changes between views, so this is not a circular scan")
        lengths.append(abs(float(values[0])))
    return millimetres(lengths[0], "mm"), millimetres(sum(lengths), "mm")


class Zeiss(ScanReader):
    """Reads a ``.txrm`` scan, or an ``.xrm`` image as another scan's flat field."""

    format = "Zeiss Xradia"

    def __init__(self, path: Path) -> None:
        super().__init__()
        with _open(path) as file:
            planned = _integer(file, "ImageInfo/NoOfImages")
            views = min(planned, _integer(file, "ImageInfo/ImagesTaken") or planned)
            if not 0 < views <= len(file.direntries):
                raise ScanError(f"ImageInfo/NoOfImages is {planned}, so this is no Zeiss scan")
            if views > 1 and (mode := _integer(file, "ImageInfo/AcquisitionMode")):
                raise ScanError(
                    f"ImageInfo/AcquisitionMode is {mode}, so this is a reconstruction, a mosaic "
                    "or another series, and not a tomography's views"
                )
            if views < planned:
                self.notes.append(f"the scan stopped after {views} of its {planned} views")
            streams = [f"ImageData{k // 100 + 1}/Image{k + 1}" for k in range(views)]
            self.counts = stored = _Streams(path, file, streams, "ImageInfo")
            flats = _references(file)
            self._flats = _Streams(path, file, flats, flats[0].split("/")[0]) if flats else None
            self._degrees = _floats(file, "ImageInfo/Angles", views)
            self._distances = _distances(file, views)
            size = _floats(file, "ImageInfo/PixelSize", 1)
            self._size = None if size is None else millimetres(size[0], "um")
            energy = _floats(file, "ImageInfo/Energy", 1)
            self._energy = float(energy[0]) / 1000 if energy is not None and energy[0] > 0 else None
            down, across = (_floats(file, f"Alignment/{axis}-Shifts", views) for axis in "YX")
        if down is not None and across is not None:
            self._align(stored, np.stack([down, across], axis=1))

    def _align(self, stored: _Streams, shifts: Floats) -> None:
        if not np.isfinite(most := np.abs(shifts).max()):
            raise ScanError("the shifts in Alignment are not finite")
        recorded = f"the recorded shifts of up to {most:.3g} pixels"
        if most and self._flats:
            self.counts = _Aligned(stored, self._flats, shifts)
            self.notes.append(f"the views are moved by {recorded}")
        elif most:
            self.notes.append(f"{recorded} are not applied, as the file holds no flat field")

    def field(self, kind: str) -> Frames:
        if kind == "flat" and self._flats:
            return self._flats
        raise Missing(f"the file holds no {'reference' if kind == 'flat' else kind} image")

    def angles(self) -> Floats:
        if self._degrees is None:
            raise Missing("ImageInfo/Angles does not hold an angle for each view")
        return radians(-self._degrees, "degrees", "ImageInfo/Angles", self.notes)

    def pixel_size(self) -> float | None:
        return self._size

    def distances(self) -> tuple[float | None, float | None]:
        return self._distances

    def pitch(self, magnification: float) -> float | None:
        to_axis, to_detector = self._distances
        if to_axis and to_detector:
            magnification = to_detector / to_axis
        return self._size and self._size * magnification

    def recorded(self) -> Recorded:
        return Recorded(energy=None if self._distances[0] else self._energy)
