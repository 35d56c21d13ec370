"""NeXus NXtomo files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from xraygrad.ct._io.formats import hdf5
from xraygrad.ct._io.formats.frames import Frames
from xraygrad.ct._io.formats.reader import Missing, ScanReader
from xraygrad.ct._scan import Floats, ScanError

#: The values of ``image_key``. An alignment view repeats an angle after the scan has ended.
_ALIGNMENT, _PROJECTION, _FLAT, _DARK, _INVALID = range(-1, 4)


def _groups(group: Any) -> Iterator[tuple[str, Any]]:
    return ((name, item) for name in group if isinstance(item := group.get(name), h5py.Group))


def _paths(entry: Any, kind: str) -> list[str]:
    """List the entry's groups of a NeXus class, with the one that has the usual name first."""
    homes = [("", entry), *((f"{name}/", group) for name, group in _groups(entry))]
    found = [
        home + name
        for home, parent in homes
        for name, group in _groups(parent)
        if name == kind or hdf5.attribute(group, "NX_class") == f"nx{kind}"
    ]
    return sorted(found, key=lambda path: (path.count("/"), not path.endswith(kind)))


def _key_group(entry: Any) -> str | None:
    """Find the group that holds an entry's ``image_key``, which is usually the detector."""
    detectors = (path for path in _paths(entry, "detector") if "/" in path)
    others = (path for path in _paths(entry, "data") if "/" not in path)
    return next((path for path in (*detectors, *others) if "image_key" in list(entry[path])), None)


def entries(file: Any) -> dict[str, Any]:
    """Find every entry or subentry that has an ``image_key``, each under one name."""
    found: dict[str, Any] = {}
    for name, entry in _groups(file):
        inner = {f"{name}/{part}": group for part, group in _groups(entry) if _key_group(group)}
        for path, group in (inner or ({name: entry} if _key_group(entry) else {})).items():
            if group not in found.values():
                found[path] = group
    return found


class NXtomo(ScanReader):
    def __init__(self, name: str, entry: Any) -> None:
        super().__init__()
        self.format = f"NXtomo, entry {name}"
        self._entry, self._detector = entry, _key_group(entry)
        if not (data := hdf5.find(entry, f"{self._detector}/data", "data/data")):
            raise ScanError(f"there is no dataset {name}/{self._detector}/data (the frames)")
        self._frames = hdf5.Dataset(*data)
        keys, self._key_name = self._per_frame(f"{self._detector}/image_key")
        if unknown := set(keys.tolist()) - set(range(_ALIGNMENT, _INVALID + 1)):
            raise ScanError(f"{self._key_name} holds {min(unknown):g}, not one of 0, 1, 2 and 3")
        if hdf5.find(entry, control := f"{self._detector}/image_key_control"):
            keys[self._per_frame(control)[0] == _ALIGNMENT] = _ALIGNMENT
        self._keys = keys
        if unused := np.isin(keys, (_ALIGNMENT, _INVALID)).sum():
            self.notes.append(f"invalid or alignment frames left out: {unused}")
        self._note_flips()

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

    def _note_flips(self) -> None:
        names = ("x_flipped", "y_flipped", *(f"transformations/r{axis}" for axis in "xyz"))
        for name in names:
            found = hdf5.find(self._entry, f"{self._detector}/{name}")
            if found and found[0].size == 1 and found[0].dtype.kind in "buif" and found[0][()]:
                self.notes.append(f"{found[1]} is not applied, so the volume may be mirrored")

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

    def angles(self) -> Floats:
        homes = (*_paths(self._entry, "sample"), "data")
        if not (found := hdf5.find(self._entry, *(f"{home}/rotation_angle" for home in homes))):
            raise Missing("there is no dataset sample/rotation_angle")
        views, frames = self.counts.shape[0], len(self._keys)
        count = views if found[0].size == views else frames
        expected = f"there are {frames} frames, {views} of them views"
        values = hdf5.numbers(*found, count, expected, self.files)
        values = values if count == views else values[self._keys == _PROJECTION]
        return hdf5.angles(*found, values, self.notes)

    def pixel_size(self) -> float | None:
        homes = (*_paths(self._entry, "sample"), self._detector)
        names = tuple(f"{home}/x_pixel_size" for home in homes)
        return hdf5.length(self._entry, names, self.notes)

    def pitch(self, magnification: float) -> float | None:
        if size := hdf5.length(self._entry, (f"{self._detector}/x_pixel_size",), self.notes):
            return size
        return (size := self.pixel_size()) and size * magnification

    def distances(self) -> tuple[float | None, float | None]:
        source = next(iter(_paths(self._entry, "source")), "source")
        names = f"{source}/distance", f"{self._detector}/distance"
        return hdf5.distances(self._entry, *names, self.notes)
