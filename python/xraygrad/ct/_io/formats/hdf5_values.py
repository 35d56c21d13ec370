"""The lengths, energies and settings that an HDF5 scan may record beside its frames."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from xraygrad.ct._io.formats import hdf5
from xraygrad.ct._io.formats.frames import MAX_UNSTORED_BYTES
from xraygrad.ct._io.formats.units import OblongPixels, kiloelectronvolts, millimetres
from xraygrad.ct._scan import Floats, ScanError

#: A pixel counts as square if its width and height differ by less than this fraction.
_SQUARE = 0.005
_UNREADABLE = ScanError, OSError, RuntimeError


class Quantity(NamedTuple):
    """A dataset's numbers, flattened, with their unit and the dataset's name."""

    values: Floats
    unit: str
    name: str

    @property
    def first(self) -> float:
        return float(self.values[0])


def _small(group: Any, name: str, kinds: str) -> tuple[Any, str] | None:
    """Find a dataset, if it has one of these kinds of dtype and is small enough to read whole."""
    found = hdf5.find(group, name)
    if found and found[0].dtype.kind in kinds and 0 < found[0].size < MAX_UNSTORED_BYTES // 8:
        return found
    return None


def _quantity(group: Any, name: str) -> Quantity | None:
    if not (found := _small(group, name, "buif")):
        return None
    return Quantity(np.ravel(found[0]).astype(np.float64), hdf5.unit(found[0]), found[1])


def optional(group: Any, name: str) -> Quantity | None:
    """Read a dataset's numbers. One that is absent, unreadable or not numeric gives None."""
    with contextlib.suppress(*_UNREADABLE):
        return _quantity(group, name)
    return None


def _each(group: Any, names: Iterable[str]) -> Iterator[Quantity]:
    return filter(None, (optional(group, name) for name in names))


def words(group: Any, name: str) -> list[str]:
    """Read a dataset's strings, in lower case. One that is absent or unreadable gives none."""
    with contextlib.suppress(*_UNREADABLE):
        if found := _small(group, name, "OS"):
            return [word.lower() for word in hdf5.strings(found[0][()])]
    return []


def is_set(group: Any, name: str) -> bool:
    """Return whether a dataset holds one true value."""
    found = optional(group, name)
    return found is not None and found.values.tolist() == [1]


def energy(group: Any, names: Iterable[str]) -> float | None:
    """Return the first usable energy or wavelength among these datasets, as keV."""
    return next(
        filter(None, (kiloelectronvolts(q.first, q.unit) for q in _each(group, names))), None
    )


def length(group: Any, *names: str) -> float | None:
    """Return the first usable length among these datasets, as positive millimetres."""
    return next(
        filter(None, (millimetres(abs(q.first), q.unit) for q in _each(group, names))), None
    )


def distances(
    group: Any, source: str, detector: str, notes: list[str]
) -> tuple[float | None, float | None]:
    """Return the source's distances to the axis and the detector, from theirs to the sample."""
    before, behind = length(group, source), length(group, detector)
    stated = [found for found in _each(group, (source, detector)) if found.first]
    if len(stated) == 2 and not (before and behind):
        name = detector if before else source
        notes.append(f"{name} has no known unit: give a cone's distances with --source-to-axis")
    return before, before and behind and before + behind


def pixel_size(group: Any, names: Iterable[str], notes: list[str]) -> float | None:
    """Return the pixel size in millimetres, from the first of these datasets that has one."""
    for found in filter(None, (_quantity(group, name) for name in names)):
        if (size := millimetres(found.first, found.unit)) is not None:
            notes.append(f"the pixel size is from {found.name}")
            return size
        if found.first > 0:
            notes.append(
                f"{found.name} is {found.first:g} in no known unit: give it with --pixel-size"
            )
            break
    return None


def require_square_pixels(group: Any, pairs: Iterable[tuple[str, str]]) -> None:
    """Refuse a scan if the first recorded pair of a pixel's width and height differ."""
    for pair in pairs:
        sides = [side for side in _each(group, pair) if 0 < side.first < math.inf]
        if len(sides) < 2:
            continue
        x, y = sides
        width, height = millimetres(x.first, x.unit), millimetres(y.first, y.unit)
        if not (width and height):
            width, height = x.first, y.first
        if not math.isclose(width, height, rel_tol=_SQUARE):
            stated = (f"{side.name} is {side.first:g} {side.unit}".strip() for side in sides)
            raise OblongPixels(
                f"the pixels are not square ({' and '.join(stated)}): resample the frames, or give "
                "their width with --pixel-size to treat them as square"
            )
        return
