"""A scan on disk, whose rows are read on demand."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from xraygrad._util.files import PathLike
from xraygrad.ct._io.formats.frames import Frames, Uniform, damaged
from xraygrad.ct._memory import require_host_memory
from xraygrad.ct._preprocess.binning import binned
from xraygrad.ct._recorded import Recorded
from xraygrad.ct._scan import (
    Bools,
    Cone,
    Floats,
    Indices,
    Scan,
    ScanError,
    StoredRows,
    choose_rows,
    mean_fields,
)
from xraygrad_kernels.math.integers import ceil_div

#: No line integral that a detector can measure comes near this.
_MAX_LINE_INTEGRAL = 30
#: A few views are corrected with at most this many of the flats, and of the darks.
_FEW_FIELDS = 10
_NOTHING_RECORDED = Recorded()


@contextlib.contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Put a file's name before any error that reading it raises."""
    try:
        yield
    except ScanError as refusal:
        raise ScanError(f"{path}: {refusal}") from None
    except (OSError, KeyError, RuntimeError, ValueError) as failure:  # h5py's, for damaged files
        raise ScanError(f"{path}: {damaged(failure)}") from None


def sample_frames(stack: Frames) -> npt.NDArray[Any]:
    """Read a stack's first, middle and last frame."""
    count, rows, _ = stack.shape
    return stack.pick(np.unique([0, count // 2, count - 1])).read(np.arange(rows))


def _few(stack: Frames) -> Frames:
    return stack.pick(np.arange(0, stack.shape[0], ceil_div(stack.shape[0], _FEW_FIELDS)))


@dataclasses.dataclass(frozen=True, eq=False)
class ScanFile:
    """A scan whose frames are still on disk, from :func:`open_scan`. See :doc:`/your-data`.

    ``str()`` of it says what was understood.
    """

    #: The file, folder or pattern, as given.
    path: str
    #: Each view's angle in radians, float64, (views,).
    angles: Floats
    #: A pixel's width in millimetres, at the sample or for a cone on the detector; or None.
    pixel_size: float | None
    #: One sentence for each thing that had to be assumed.
    notes: list[str]
    _format: str
    #: The views, then the flats and darks, unless the views are line integrals.
    _frames: tuple[Frames, ...]
    #: None for a parallel beam.
    cone: Cone | None = None
    _recorded: Recorded = _NOTHING_RECORDED
    #: The pixels that the caller has marked as bad.
    _mask: Bools | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """(views, rows, columns)."""
        return self._frames[0].shape

    @property
    def _files(self) -> frozenset[Path]:
        return frozenset().union(*(stack.files for stack in self._frames))

    def read(self, slices: slice | None = None, *, bin: int = 1) -> Scan:
        """Load detector rows into memory.

        Args:
            slices: The rows to load, counted before binning; all by default.
            bin: Average squares of ``bin`` × ``bin`` pixels. Spare columns on the right are
                dropped, and spare rows make a thinner last row.

        Returns:
            A :class:`Scan`, with float32 counts of shape (views, rows, columns) after binning.

        Raises:
            ScanError: The file is damaged, the rows show no beam, or they do not fit in memory.
        """
        with blaming(self.path):
            rows = choose_rows(slices, self.shape[1])
            frames = sum(stack.shape[0] for stack in self._frames)
            needed = 16 * frames * (rows.stop - rows.start) * self.shape[2]
            require_host_memory("reading it", needed, "take fewer slices (--slices A:B)")
        counts, flat, dark, series, _ = self._stored(np.arange(rows.start, rows.stop))
        cone = self.cone and self.cone._from_row(rows.start)
        with blaming(self.path):
            scan = Scan(
                counts, self.angles, flat, dark, notes=self.notes, pixel_size=self.pixel_size,
                cone=cone,
            )  # fmt: skip
        return binned(
            scan._replace(_files=self._files, _recorded=self._recorded, _series=series), bin
        )

    def _stored(self, rows: Indices, views: Indices | None = None) -> StoredRows:
        """Read some rows, in all views or in a few."""
        stacks, positions = self._frames, self._recorded.flat_positions
        if views is not None:
            stacks, positions = (stacks[0].pick(views), *map(_few, stacks[1:])), None
        with blaming(self.path):
            counts, *fields = (stack.read(rows) for stack in stacks)
            frame = counts.shape[1:]
            if not fields:
                counts, fields = _to_transmission(counts), [np.ones(frame), np.zeros(frame)]
            flat, dark, series = mean_fields(fields[0], fields[1], frame, positions)
        if self._mask is not None:
            flat[self._mask[rows]] = np.nan
        return StoredRows(counts, flat, dark, series)

    def _sample_frames(self) -> Iterator[Floats]:
        """Yield the first, middle and last frame of each stack, and any mask."""
        for stack in self._frames:
            with blaming(self.path):
                yield sample_frames(stack).astype(np.float32)
        if self._mask is not None:
            yield self._mask.astype(np.float32)

    def __str__(self) -> str:
        views, *fields = self._frames
        degrees = np.degrees(self.angles)
        steps = np.diff(degrees) if len(degrees) > 1 else np.zeros(1)
        even = np.ptp(steps) <= 0.1 * np.abs(steps).max()
        spacing = f"steps of {steps.mean():.5g}°" if even else "uneven steps"
        size = self.pixel_size
        lines = {
            "Format": self._format,
            "Views": "{} of {} × {} pixels, ".format(*self.shape) + f"{views.dtype}: {views.name}",
            "Angles": f"{degrees[0]:.6g}° to {degrees[-1]:.6g}°, in {spacing}",
        }
        for label, stack in zip(("Flats", "Darks"), fields, strict=False):
            count = "" if isinstance(stack, Uniform) else f"{stack.shape[0]}: "
            lines[label] = count + stack.name
        if not fields:
            lines["Values"] = "line integrals, already logged"
        lines["Pixel"] = f"{size:g} mm" if size else "size unknown (--pixel-size)"
        if cone := self.cone:
            lines["Fan" if self.shape[1] == 1 else "Cone"] = (
                f"source {cone.source_to_axis:g} mm from the axis and {cone.source_to_detector:g} "
                f"mm from the detector, level with row {cone.center_row:g}"
            )
        labelled = [*lines.items(), *(("Note", note) for note in self.notes)]
        return "\n".join([self.path, *(f"  {label:<7}{text}" for label, text in labelled)])


def _to_transmission(depth: Floats) -> Floats:
    finite = depth[np.isfinite(depth)]
    if finite.size and np.mean(np.abs(finite) > _MAX_LINE_INTEGRAL) > 0.01:
        raise ScanError(
            f"values up to {np.abs(finite).max():.6g} are not line integrals: leave out --logged"
        )
    if np.mean(finite < -1) > 0.1 and not (finite > 0.5).any():
        raise ScanError("the values are negative, but --logged takes -log(transmission)")
    depth = depth.astype(np.float32)
    return np.exp(-np.where(depth < -_MAX_LINE_INTEGRAL, np.float32("nan"), depth))
