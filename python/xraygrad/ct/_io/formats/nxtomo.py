"""NeXus NXtomo files."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from xraygrad.ct._io.formats import hdf5, hdf5_values, nexus, nxtomo_geometry
from xraygrad.ct._io.formats.frames import Frames
from xraygrad.ct._io.formats.reader import Missing, ScanReader
from xraygrad.ct._recorded import Recorded
from xraygrad.ct._scan import Floats, ScanError

#: The values of ``image_key``. An alignment view repeats an angle after the scan has ended.
_ALIGNMENT, _PROJECTION, _FLAT, _DARK, _INVALID = range(-1, 4)
#: The classes of the groups that may record the beam's energy, and its names there.
_ENERGIES = {
    "beam": ("incident_energy", "incident_wavelength"),
    "monochromator": ("energy", "wavelength"),
}


class NXtomo(ScanReader):
    def __init__(self, name: str, entry: Any, detector: str) -> None:
        super().__init__()
        self.format = f"NXtomo, entry {name}"
        self._entry, self._detector = entry, detector
        self._samples = nexus.paths(entry, "sample")
        self._source = next(iter(nexus.paths(entry, "source")), "source")
        if not (data := hdf5.find(entry, f"{self._detector}/data", "data/data")):
            raise ScanError(f"there is no dataset {name}/{self._detector}/data (the frames)")
        self._data, self._frames = data[0], hdf5.Dataset(*data)
        keys, self._key_name = self._per_frame(f"{self._detector}/image_key")
        if unknown := set(keys.tolist()) - set(range(_ALIGNMENT, _INVALID + 1)):
            raise ScanError(f"{self._key_name} holds {min(unknown):g}, not one of 0, 1, 2 and 3")
        if hdf5.find(entry, control := f"{self._detector}/image_key_control"):
            keys[self._per_frame(control)[0] == _ALIGNMENT] = _ALIGNMENT
        self._keys = keys
        if unused := np.isin(keys, (_ALIGNMENT, _INVALID)).sum():
            self.notes.append(f"invalid or alignment frames left out: {unused}")

    def leave_out(self, files: set[Path]) -> None:
        self.counts = self._keyed(_PROJECTION, "projection")

    def as_field(self, kind: str) -> Frames:
        key = _FLAT if kind == "flat" else _DARK
        return self._keyed(key if key in self._keys or self._keys.any() else _PROJECTION, kind)

    def _per_frame(self, path: str) -> tuple[Floats, str]:
        if not (found := hdf5.find(self._entry, path)):
            raise ScanError(f"{path} is not a dataset")
        count = self._frames.shape[0]
        return hdf5.numbers(*found, count, f"there are {count} frames", self.files), found[1]

    def _keyed(self, key: int, what: str) -> Frames:
        if not (self._keys == key).any():
            raise Missing(f"{self._key_name} marks no frame as a {what} ({key})")
        name = f"{self._frames.name} where image_key is {key}"
        return self._frames.pick(np.flatnonzero(self._keys == key), name)

    def field(self, kind: str) -> Frames:
        if kind == "dark":
            return self._keyed(_DARK, "dark")
        flat = self._keyed(_FLAT, "flat")
        found = hdf5.find(self._entry, path := f"{self._detector}/count_time")
        if found and found[0].size == len(self._keys):
            times = self._per_frame(path)[0]
            ratio = np.mean(times[self._keys == _FLAT]) / (times[self._keys == _PROJECTION] + 1e-30)
            if times.any() and abs(np.median(ratio) - 1) > 0.01:
                self.notes.append(
                    f"the flats were exposed {np.median(ratio):.3g} times as long as the views: "
                    "only air at the detector's edge can correct that"
                )
        return flat

    def _angle_dataset(self) -> tuple[Any, str]:
        usual = (f"{home}/rotation_angle" for home in (*self._samples, "data"))
        if found := hdf5.find(self._entry, *usual):
            return found
        if len(scanned := nexus.scanned_angles(self._entry, self._data)) > 1:
            raise Missing(f"the rotation could be any of {', '.join(scanned)}")
        if not (found := hdf5.find(self._entry, *scanned)):
            raise Missing("there is no dataset sample/rotation_angle")
        self.notes.append(f"the angles are from {found[1]}")
        return found

    def angles(self) -> Floats:
        found = self._angle_dataset()
        views, frames = self.counts.shape[0], len(self._keys)
        count = views if found[0].size == views else frames
        expected = f"there are {frames} frames, {views} of them views"
        values = hdf5.numbers(*found, count, expected, self.files)
        values = values if count == views else values[self._keys == _PROJECTION]
        return hdf5.angles(*found, values, self.notes)

    def _size(self, *homes: str) -> float | None:
        if self._frames.shape[1] > 1:
            groups = (*self._samples, self._detector)
            pairs = ((f"{group}/x_pixel_size", f"{group}/y_pixel_size") for group in groups)
            hdf5_values.require_square_pixels(self._entry, pairs)
        names = (f"{home}/x_pixel_size" for home in homes)
        return hdf5_values.pixel_size(self._entry, names, self.notes)

    def pixel_size(self) -> float | None:
        return self._size(*self._samples, self._detector)

    def pitch(self, magnification: float) -> float | None:
        return self._size(self._detector) or ((size := self.pixel_size()) and size * magnification)

    @property
    def size_at_sample(self) -> float | None:
        """The pixel size that the file gives at the sample, if it gives one there."""
        return hdf5_values.length(self._entry, *(f"{s}/x_pixel_size" for s in self._samples))

    def distances(self) -> tuple[float | None, float | None]:
        names = f"{self._source}/distance", f"{self._detector}/distance"
        return hdf5_values.distances(self._entry, *names, self.notes)

    def recorded(self) -> Recorded:
        return self._recorded

    @functools.cached_property
    def _recorded(self) -> Recorded:
        entry, detector, is_view = self._entry, self._detector, self._keys == _PROJECTION
        if motion := nxtomo_geometry.sideways_motion(entry, is_view, self._voxel_size()):
            self.notes.append(motion)
        flipped_columns, flipped_rows = nxtomo_geometry.flips(entry, detector, self.notes)
        return Recorded(
            center=nxtomo_geometry.center(entry, detector, self._frames.shape[2], self.notes),
            half_acquisition=hdf5_values.is_set(entry, f"{detector}/half_acquisition")
            or hdf5_values.words(entry, f"{detector}/field_of_view") == ["half"],
            flipped_columns=flipped_columns,
            flipped_rows=flipped_rows,
            sideways_motion=motion,
            energy=self._energy(),
            distance=hdf5_values.length(entry, f"{detector}/distance"),
            flat_positions=tuple(np.cumsum(is_view)[self._keys == _FLAT].tolist()) or None,
        )

    def _voxel_size(self) -> float | None:
        """Return the pixel size at the sample, without the notes and refusals of ``pixel_size``."""
        names = (f"{self._source}/distance", f"{self._detector}/distance")
        to_axis, to_detector = hdf5_values.distances(self._entry, *names, [])
        pitch = hdf5_values.length(self._entry, f"{self._detector}/x_pixel_size")
        if pitch and to_axis and to_detector:
            pitch *= to_axis / to_detector
        return self.size_at_sample or pitch

    def _energy(self) -> float | None:
        if {"neutron", "electron"} & set(hdf5_values.words(self._entry, f"{self._source}/probe")):
            return None
        names = (
            f"{home}/{name}"
            for kind, fields in _ENERGIES.items()
            for home in nexus.paths(self._entry, kind)
            for name in fields
        )
        return hdf5_values.energy(self._entry, names)
