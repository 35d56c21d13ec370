"""Data Exchange HDF5 files."""

from typing import Any

from xraygrad.ct._io.formats import hdf5
from xraygrad.ct._io.formats.frames import Frames, Joined
from xraygrad.ct._io.formats.reader import Missing, ScanReader
from xraygrad.ct._scan import Floats, ScanError

_INSTRUMENT = "measurement/instrument"
_OBJECTIVES = (f"{_INSTRUMENT}/detection_system/objective", f"{_INSTRUMENT}/objective")
_AT_THE_SAMPLE = (
    f"{_INSTRUMENT}/detector/actual_pixel_size_x",
    f"{_INSTRUMENT}/detector/x_actual_pixel_size",
    *(f"{objective}/resolution" for objective in _OBJECTIVES),
)
_AT_THE_DETECTOR = tuple(
    f"{_INSTRUMENT}/detector/{name}" for name in ("pixel_size_x", "x_pixel_size", "pixel_size")
)


class Exchange(ScanReader):
    format = "Data Exchange"

    def __init__(self, file: Any) -> None:
        super().__init__()
        self._file = file
        if not (found := hdf5.find(file, "exchange/data")):
            raise ScanError(
                "there is no dataset exchange/data (the projections), as Data Exchange requires"
            )
        self.counts = hdf5.Dataset(*found)
        if found[0].ndim != 3:
            raise ScanError(f"exchange/data has shape {found[0].shape}, not (views, rows, columns)")

    def field(self, kind: str) -> Frames:
        name = "data_white" if kind == "flat" else "data_dark"
        names = (f"exchange/{name}{when}" for when in ("", "_pre", "_post"))
        parts = [hdf5.Dataset(*found) for each in names if (found := hdf5.find(self._file, each))]
        if not parts:
            raise Missing(f"there is no dataset exchange/{name}")
        return Joined(parts, " and ".join(part.name for part in parts))

    def angles(self) -> Floats:
        if not (found := hdf5.find(self._file, "exchange/theta")):
            raise Missing("there is no dataset exchange/theta")
        views = self.counts.shape[0]
        values = hdf5.numbers(*found, views, f"exchange/data has {views} views", self.files)
        return hdf5.angles(*found, values, self.notes)

    def pixel_size(self) -> float | None:
        if size := hdf5.length(self._file, _AT_THE_SAMPLE, self.notes):
            return size
        if hdf5.find(self._file, *(f"{objective}/magnification" for objective in _OBJECTIVES)):
            self.notes.append("a lens magnifies the image: give the pixel size with --pixel-size")
            return None
        return hdf5.length(self._file, _AT_THE_DETECTOR, self.notes)

    def pitch(self, magnification: float) -> float | None:
        if size := hdf5.length(self._file, _AT_THE_SAMPLE, self.notes):
            return size * magnification
        return self.pixel_size()

    def distances(self) -> tuple[float | None, float | None]:
        source, detector = (f"{_INSTRUMENT}/{part}/distance" for part in ("source", "detector"))
        return hdf5.distances(self._file, source, detector, self.notes)
