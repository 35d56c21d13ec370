"""Data Exchange HDF5 files."""

import math
from typing import Any

import numpy as np

from xraygrad.ct._io.formats import hdf5, hdf5_values
from xraygrad.ct._io.formats.frames import Frames, Joined, Uniform
from xraygrad.ct._io.formats.reader import Missing, ScanReader
from xraygrad.ct._recorded import Recorded
from xraygrad.ct._scan import Floats, ScanError

_FIELDS = {"flat": "data_white", "dark": "data_dark"}
_ACQUISITION = "process/acquisition"

# These paths start from measurement/instrument.
_OBJECTIVES = ("detection_system/objective", "objective")
_AT_THE_SAMPLE = (
    "detector/actual_pixel_size_x",
    "detector/x_actual_pixel_size",
    *(f"{objective}/resolution" for objective in _OBJECTIVES),
)
_AT_THE_DETECTOR = ("detector/pixel_size_x", "detector/x_pixel_size", "detector/pixel_size")
_PIXEL_SIDES = ("actual_pixel_size_{}", "{}_actual_pixel_size", "pixel_size_{}", "{}_pixel_size")
_ENERGIES = ("monochromator/energy", "monochromator/wavelength")
_DISTANCES = (
    "detector/distance",
    "sample/detector_distance",
    "sample_motor_stack/detector_distance",
    "detector_motor_stack/setup/z",
)


def entries(file: Any) -> list[str]:
    """List the groups that may hold a scan: ``exchange``, ``exchange_1`` and so on."""
    return [name for name in file if str(name).startswith("exchange")]


class Exchange(ScanReader):
    def __init__(self, file: Any, group: str) -> None:
        super().__init__()
        self.format = "Data Exchange" if group == "exchange" else f"Data Exchange, entry {group}"
        self._file, self._group = file, group
        own = group.replace("exchange", "measurement")
        self._measurement = own if own in list(file) else "measurement"
        if not (found := hdf5.find(file, f"{group}/data")):
            raise ScanError(
                f"there is no dataset {group}/data (the projections), as Data Exchange requires"
            )
        self.counts = hdf5.Dataset(*found)
        if found[0].ndim != 3:
            raise ScanError(f"{group}/data has shape {found[0].shape}, not (views, rows, columns)")

    def _instrument(self, *names: str) -> list[str]:
        return [f"{self._measurement}/instrument/{name}" for name in names]

    def _stacks(self, kind: str) -> dict[str, Frames]:
        """Find the flat or dark frames, by the endings of their datasets' names."""
        name = f"{self._group}/{_FIELDS[kind]}"
        found = {end: hdf5.find(self._file, name + end) for end in ("", "_pre", "_post")}
        return {end: hdf5.Dataset(*each) for end, each in found.items() if each}

    def field(self, kind: str) -> Frames:
        parts = list(self._stacks(kind).values())
        level = hdf5_values.optional(self._file, f"{_ACQUISITION}/{kind}_fields/{kind}_field_value")
        if level and 0 < level.first < math.inf and all(map(_is_placeholder, parts)):
            self.notes.append(f"no {kind} was taken: the {kind} field is from {level.name}")
            return Uniform(level.first, self.counts.shape[1:])
        if not parts:
            raise Missing(f"there is no dataset {self._group}/{_FIELDS[kind]}")
        return Joined(parts, " and ".join(part.name for part in parts))

    def as_field(self, kind: str) -> Frames:
        return self.field(kind) if self._stacks(kind) else self.counts

    def angles(self) -> Floats:
        if not (found := hdf5.find(self._file, f"{self._group}/theta")):
            raise Missing(f"there is no dataset {self._group}/theta")
        views = self.counts.shape[0]
        values = hdf5.numbers(*found, views, f"{self._group}/data has {views} views", self.files)
        return hdf5.angles(*found, values, self.notes)

    def _size(self, names: tuple[str, ...]) -> float | None:
        if self.counts.shape[1] > 1:
            sides = self._instrument(*(f"detector/{name}" for name in _PIXEL_SIDES))
            pairs = ((side.format("x"), side.format("y")) for side in sides)
            hdf5_values.require_square_pixels(self._file, pairs)
        return hdf5_values.pixel_size(self._file, self._instrument(*names), self.notes)

    def pixel_size(self) -> float | None:
        if size := self._size(_AT_THE_SAMPLE):
            return size
        lenses = self._instrument(*(f"{objective}/magnification" for objective in _OBJECTIVES))
        if hdf5.find(self._file, *lenses):
            self.notes.append("a lens magnifies the image: give the pixel size with --pixel-size")
            return None
        return self._size(_AT_THE_DETECTOR)

    def pitch(self, magnification: float) -> float | None:
        if size := self._size(_AT_THE_SAMPLE):
            return size * magnification
        return self.pixel_size()

    def distances(self) -> tuple[float | None, float | None]:
        source, detector = self._instrument("source/distance", "detector/distance")
        return hdf5_values.distances(self._file, source, detector, self.notes)

    def recorded(self) -> Recorded:
        return Recorded(
            energy=hdf5_values.energy(self._file, self._instrument(*_ENERGIES)),
            distance=hdf5_values.length(self._file, *self._instrument(*_DISTANCES)),
            flat_positions=self._flat_positions(),
        )

    def _flat_positions(self) -> tuple[int, ...] | None:
        try:
            stacks = self._stacks("flat")
        except (ScanError, OSError):  # The caller has given other flats in place of these.
            return None
        positions: list[int] = []
        for ending, stack in stacks.items():
            flats = stack.shape[0]
            if ending:
                sources = [[0 if ending == "_pre" else self.counts.shape[0]] * flats]
            else:
                sources = [self._by_frame_location(), self._by_theta_white(), self._by_mode(flats)]
            if not (found := next((each for each in sources if len(each) == flats), None)):
                return None
            positions += found
        return tuple(positions) or None

    def _by_frame_location(self) -> list[int]:
        """Use areaDetector's list of the dataset to which each frame went, in the order taken."""
        places = np.array(hdf5_values.words(self._file, "defaults/HDF5FrameLocation"), str)
        is_view = places == f"/{self._group}/data"
        if is_view.sum() != self.counts.shape[0]:
            return []
        return [int(k) for k in np.cumsum(is_view)[places == f"/{self._group}/data_white"]]

    def _by_theta_white(self) -> list[int]:
        """Use the flats' angles, if the stage turned one way throughout."""
        views = hdf5_values.optional(self._file, f"{self._group}/theta")
        white = hdf5_values.optional(self._file, f"{self._group}/theta_white")
        if not (views and white) or len(views.values) != self.counts.shape[0]:
            return []
        if views.unit and white.unit and views.unit[:3] != white.unit[:3]:
            return []
        sense = np.sign(views.values[-1] - views.first)
        theta, theta_white = sense * views.values, sense * white.values
        if not ((np.diff(theta) > 0).all() and (np.diff(theta_white) >= 0).all()):
            return []
        before = np.searchsorted(theta, theta_white)
        return [int(k) for k in np.where(theta_white >= theta[-1], len(theta), before)]

    def _by_mode(self, flats: int) -> list[int]:
        """Use TomoScan's setting, which takes equally many flats at the start, the end or both."""
        mode = hdf5_values.words(self._file, f"{_ACQUISITION}/flat_fields/flat_field_mode")
        views = self.counts.shape[0]
        ends = {"start": [0], "end": [views], "both": [0, views]}.get("".join(mode[:1]), [])
        each = hdf5_values.optional(self._file, f"{_ACQUISITION}/flat_fields/num_flat_fields")
        if len(ends) == 2 and each and 2 * each.first != flats:
            return []
        return [end for end in ends for _ in range(flats // len(ends))]


def _is_placeholder(stack: Frames) -> bool:
    """Recognise the one frame of zeros that areaDetector leaves in a dataset that got none."""
    return stack.shape[0] == 1 and not stack.read(np.arange(stack.shape[1])).any()
