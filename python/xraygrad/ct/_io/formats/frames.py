"""Stacks of detector frames that stay on disk until some of their rows are wanted."""

import abc
import contextlib
import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from xraygrad._util.errors import XraygradError, one_line
from xraygrad.ct._io.formats.units import OblongPixels
from xraygrad.ct._scan import Indices, ScanError, require_real

#: A header that claims more bytes than this, which its file does not hold, is taken as damaged.
MAX_UNSTORED_BYTES = 2**26
_BRIGHTEST = 1e20


def runs(indices: Indices) -> list[tuple[slice, slice]]:
    """Find the runs of consecutive indices. Each is a slice of the list, and one of its values."""
    edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    return [
        (slice(a, b), slice(int(indices[a]), int(indices[b - 1]) + 1))
        for a, b in itertools.pairwise(edges)
    ]


class Frames(abc.ABC):
    """Frames of one shape. They hold no open file, so they can be sent to another process."""

    def __init__(self, name: str, shape: Sequence[int], dtype: npt.DTypeLike, band: int = 1):
        self.name, self.dtype = name, np.dtype(dtype).newbyteorder("=")
        require_real(name, self.dtype)
        self._chosen: range | Indices = range(shape[0])
        self._frame = shape[1], shape[2]
        #: The rows that are stored together, and so are all decoded when one is read.
        self.band = band
        #: The files that the frames and their metadata come from.
        self.files: set[Path] = set()

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self._chosen), *self._frame

    def pick(self, frames: Indices, name: str | None = None) -> Self:
        """Select some of the frames, without reading them."""
        picked = copy.copy(self)
        picked._chosen, picked.name = np.asarray(self._chosen)[frames], name or self.name
        return picked

    def read(self, rows: Indices) -> npt.NDArray[Any]:
        """Read these rows, given in ascending order, of every frame."""
        out = np.empty((len(self._chosen), len(rows), self._frame[1]), self.dtype)
        with decoding(f"{self.name} "):
            self._fill(out, np.asarray(self._chosen), rows)
        return out

    @abc.abstractmethod
    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None: ...


def damaged(failure: Exception, subject: str = "") -> ScanError:
    """Turn a library's error about a file into a one-line :class:`ScanError`."""
    reason = one_line(failure)
    return ScanError(f"{subject}cannot be read, and may be truncated or damaged: {reason}")


@contextlib.contextmanager
def decoding(subject: str = "") -> Iterator[None]:
    """Blame the file for a library's failure. On a damaged file, they raise errors of any kind."""
    try:
        yield
    except (XraygradError, ImportError, MemoryError):
        raise
    except Exception as failure:
        raise damaged(failure, subject) from failure


def require_square(width: float, height: float) -> None:
    """Refuse pixels whose sides, in millimetres, differ by more than 1%."""
    if not math.isclose(width, height, rel_tol=0.01):
        raise OblongPixels(f"the pixels are {width:g} mm wide and {height:g} mm high, not square")


class Uniform(Frames):
    """One frame of one value."""

    def __init__(self, value: float, frame: Sequence[int]) -> None:
        if abs(value) > _BRIGHTEST:
            raise ScanError(f"no detector has a flat or dark field of {value:g}")
        super().__init__(f"{value:g} everywhere", (1, *frame), np.float64)
        self._value = value

    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None:
        out[:] = self._value


class Held(Frames):
    """Frames held in memory, for a format that can only be read whole."""

    def __init__(self, name: str, values: npt.NDArray[Any]) -> None:
        super().__init__(name, values.shape, values.dtype)
        self._values = values

    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None:
        out[:] = self._values[np.ix_(frames, rows)]


class Joined(Frames):
    """Several stacks, one after another."""

    def __init__(self, parts: Sequence[Frames], name: str) -> None:
        first = parts[0]
        for part in parts:
            if part.shape[1:] != first.shape[1:]:
                raise ScanError(
                    f"{part.name} has frames of shape {part.shape[1:]}, "
                    f"but {first.name} has {first.shape[1:]}"
                )
        self._parts, self._starts = parts, np.cumsum([0, *(part.shape[0] for part in parts)])
        dtype = np.result_type(*{part.dtype for part in parts})
        shape = (int(self._starts[-1]), *first.shape[1:])
        super().__init__(name, shape, dtype, max(part.band for part in parts))
        self.files = {path for part in parts for path in part.files}

    def owners(self) -> Indices:
        """Return the number of the stack that holds each frame."""
        return np.searchsorted(self._starts, np.asarray(self._chosen), side="right") - 1

    def names(self) -> list[str]:
        """Return the name of the stack that holds each frame."""
        return [self._parts[k].name for k in self.owners()]

    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None:
        owners = self.owners()
        for k in np.unique(owners):
            out[owners == k] = self._parts[k].pick(frames[owners == k] - self._starts[k]).read(rows)


class Rows(Frames):
    """Each row of some images as a frame of its own, which is how a sinogram holds its views."""

    def __init__(self, images: Frames) -> None:
        count, rows, columns = images.shape
        super().__init__(images.name, (count * rows, 1, columns), images.dtype)
        self._images, self.files = images, set(images.files)

    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None:
        whole = self._images.read(np.arange(self._images.shape[1]))
        out[:] = whole.reshape(-1, *self._frame)[np.ix_(frames, rows)]


class Stretch(NamedTuple):
    """The byte offsets of uncompressed frames in a file."""

    path: Path
    offsets: Sequence[int]
    dtype: np.dtype[Any]


class Raw(Frames):
    """Uncompressed frames, of which only the rows asked for are read."""

    def __init__(self, name: str, stretch: Stretch, frame: Sequence[int]) -> None:
        super().__init__(name, (len(stretch.offsets), *frame), stretch.dtype)
        self._stretch, self.files = stretch, {stretch.path}

    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None:
        path, offsets, dtype = self._stretch
        line, stretches = out.shape[2] * dtype.itemsize, runs(rows)
        with path.open("rb") as file:
            for frame, target in zip(frames, out, strict=True):
                for place, wanted in stretches:
                    file.seek(offsets[frame] + wanted.start * line)
                    if file.readinto(target[place].data) < target[place].nbytes:
                        raise ScanError(f"{self.name} is truncated, in frame {frame}")
        if not dtype.isnative:
            out.byteswap(inplace=True)
