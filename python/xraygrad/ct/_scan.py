"""A scan in memory, and which of its measurements can be trusted."""

import copy
import dataclasses
import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import numpy.typing as npt

import xraygrad as xg
from xraygrad.ct._flat_series import FlatSeries, flat_series
from xraygrad.ct._flaws import UNWRAPPED, assess_pixels, flaw_notes, is_wrapped
from xraygrad.ct._recorded import Recorded

Floats: TypeAlias = npt.NDArray[np.floating[Any]]
Bools: TypeAlias = npt.NDArray[np.bool_]
Indices: TypeAlias = npt.NDArray[np.integer[Any]]
#: A detector with a larger fraction of dead pixels is taken for a mistake.
_MOST_DEAD = 0.9


class ScanError(xg.ContractError):
    """A scan cannot be read or reconstructed. The message gives the cause.

    See :doc:`/your-data`.
    """


def require_whole(**counts: object) -> None:
    """Refuse anything but None and whole numbers above 0."""
    for name, count in counts.items():
        if count is not None and (not isinstance(count, numbers.Integral) or int(count) < 1):
            raise ScanError(f"{name}={count!r} must be a whole number above 0")


def choose_rows(slices: slice | None, rows: int) -> slice:
    """Resolve a slice of detector rows, all of which must exist."""
    chosen = slice(None) if slices is None else slices
    if not isinstance(chosen, slice) or chosen.step not in (None, 1):
        raise ScanError(f"slices must be a slice with no step, such as slice(0, 2), not {chosen!r}")
    start, stop, _ = chosen.indices(rows)
    if start >= stop or any(abs(end or 0) > rows for end in (chosen.start, chosen.stop)):
        ends = ":".join("" if end is None else str(end) for end in (chosen.start, chosen.stop))
        raise ScanError(f"slices {ends} are empty or outside the scan's rows, 0:{rows}")
    return slice(start, stop)


def require_real(name: str, dtype: np.dtype[Any]) -> None:
    """Refuse anything but integers and floats."""
    if dtype.kind not in "uif":
        raise ScanError(f"{name} must hold real numbers, not {dtype}")


def _numbers(name: str, values: npt.ArrayLike) -> npt.NDArray[Any]:
    array = np.asarray(values)
    require_real(name, array.dtype)
    return array


def _unsigned(frames: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return frames.astype(np.uint16) if frames.dtype.newbyteorder("=") == np.int16 else frames


def require_plausible_angles(angles: Floats, source: str = "") -> None:
    """Refuse an angle that is not finite, or is more than any stage turns, in either unit."""
    for view in np.flatnonzero(~(np.abs(angles) <= 1e9)):
        fault = (
            f"is {angles[view]:g}, beyond ±1e9" if np.isfinite(angles[view]) else "is not finite"
        )
        raise ScanError(f"{source}angle {view} {fault}")


def check_angles(angles: npt.ArrayLike, views: int) -> Floats:
    """Return the angles as float64, if there is one finite angle for each view."""
    radians = _numbers("angles", angles).astype(np.float64)
    if radians.shape != (views,):
        raise ScanError(f"angles has shape {radians.shape}, but there are {views} views")
    require_plausible_angles(radians)
    return radians


def mean_frame(name: str, frames: npt.ArrayLike, shape: tuple[int, ...]) -> Floats:
    """Average the finite values of one frame or a stack."""
    stack = _numbers(name, frames)
    if stack.ndim not in (2, 3) or stack.shape[-2:] != shape or stack.size == 0:
        raise ScanError(f"{name} has shape {stack.shape}, but each view has shape {shape}")
    stack = stack.reshape(-1, *shape)
    finite = np.isfinite(stack)
    with np.errstate(invalid="ignore"):
        mean: Floats = np.sum(stack, axis=0, where=finite, dtype=np.float64) / finite.sum(axis=0)
    return mean.astype(np.float32)


def mean_fields(
    flats: npt.ArrayLike,
    darks: npt.ArrayLike,
    shape: tuple[int, ...],
    positions: Sequence[int] | None,
) -> tuple[Floats, Floats, FlatSeries | None]:
    """Return the mean flat field, the mean dark field, and what those means miss."""
    flat, dark = mean_frame("flat", flats, shape), mean_frame("dark", darks, shape)
    return flat, dark, flat_series(np.asarray(flats), np.asarray(darks), flat, dark, positions)


def _check_flat_positions(positions: npt.ArrayLike, flats: int, views: int) -> tuple[int, ...]:
    numbers = _numbers("flat_positions", positions)
    if numbers.shape != (flats,) or not np.isin(numbers, np.arange(views + 1)).all():
        raise ScanError(
            f"flat_positions must have a whole number from 0 to {views} for each of the {flats} "
            "flat frames"
        )
    return tuple(numbers.astype(int).tolist())


def check_mask(name: str, mask: npt.ArrayLike, shape: tuple[int, ...]) -> Bools:
    """Return where an image of the detector's shape is non-zero, unless nearly all of it is."""
    image = np.asarray(mask)
    bad: Bools = image if image.dtype == bool else _numbers(name, image) != 0
    if bad.shape != shape:
        raise ScanError(f"{name} has shape {bad.shape}, but each view has shape {shape}")
    if bad.mean() > _MOST_DEAD:
        raise ScanError(f"{name} marks {bad.mean():.0%} of the pixels: non-zero means bad")
    return bad


def least_transmission(measured: Floats) -> float:
    """Return what a reading at or below the dark level counts as: half the least one above it."""
    return float(np.min(measured, where=measured > 0, initial=1.0)) / 2


class StoredRows(NamedTuple):
    """Some rows of a scan's views, in the type in which they are stored, and their mean fields."""

    counts: npt.NDArray[Any]
    flat: Floats
    dark: Floats
    series: FlatSeries | None
    #: What ``assess_pixels`` returns, if it is known.
    assessment: tuple[Bools, Indices] | None = None


@dataclasses.dataclass(frozen=True)
class Cone:
    """A circular cone-beam geometry with a flat detector. See :doc:`/cone-scans`."""

    #: The distance from the source to the rotation axis, in millimetres.
    source_to_axis: float
    #: The distance from the source to the detector, in millimetres.
    source_to_detector: float
    #: The detector row in the source's plane; the middle by default.
    center_row: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.source_to_axis <= self.source_to_detector < np.inf:
            raise ScanError(
                f"the source must be a positive distance from the axis ({self.source_to_axis}), "
                f"and no nearer to the detector ({self.source_to_detector})"
            )
        if self.center_row is not None and not np.isfinite(self.center_row):
            raise ScanError(f"center_row={self.center_row} must be finite")

    def _for_detector(self, rows: int, pitch: float | None) -> Self:
        """Return a copy whose central row defaults to the middle of this detector."""
        if pitch is None:
            raise ScanError("a cone beam needs pixel_size, the detector's pitch")
        row = (rows - 1) / 2 if self.center_row is None else float(self.center_row)
        return dataclasses.replace(self, center_row=row)

    def _from_row(self, first: float, factor: int = 1) -> Self:
        """Return a copy whose rows are counted from ``first``, and binned by ``factor``."""
        assert self.center_row is not None
        return dataclasses.replace(self, center_row=(self.center_row - float(first)) / factor)


def at_the_axis(pixel_size: float | None, cone: Cone | None) -> float | None:
    """Return a pixel's width at the rotation axis, where a cone beam demagnifies it."""
    if pixel_size is None or cone is None:
        return pixel_size
    return float(f"{pixel_size * cone.source_to_axis / cone.source_to_detector:.7g}")


class Scan:
    """Photon counts with their flat and dark fields. See :doc:`/reconstruction`.

    Args:
        counts: (views, rows, columns), in any detector unit and any integer or float type.
        angles: Each view's angle in radians.
        flat: The open beam, dark included: one (rows, columns) frame, or a stack to average.
        dark: The reading with no beam, likewise; zero by default.
        notes: What a reader had to assume.
        pixel_size: A pixel's width in millimetres: at the sample, or for a cone on the detector.
        cone: The source, unless the beam is parallel. With one row, it is a fan.
        dead: An image (rows, columns) that is non-zero where a pixel is known to be bad.
        flat_positions: For each frame of ``flat``, the number of views that were taken before it.
            A reconstruction then interpolates the flat field for each view.

    Attributes:
        counts: float32, with negative readings raised to 0.
        angles: float64 radians.
        flat: The mean flat frame.
        dark: The mean dark frame.
        dead: (rows, columns), true for a pixel that sees no beam, is stuck or was given as bad.
        mask: Like ``counts``, true for a reading that is finite and not from a dead pixel.
        notes: What was assumed, masked or changed, a sentence each.
        pixel_size: In millimetres, or None.
        cone: None for a parallel beam.
    """

    cone: Cone | None = None
    #: The files that it was read from, which no output may replace.
    _files: frozenset[Path] = frozenset()
    _recorded = Recorded()
    _series: FlatSeries | None = None

    def __init__(
        self,
        counts: npt.ArrayLike,
        angles: npt.ArrayLike,
        flat: npt.ArrayLike,
        dark: npt.ArrayLike | None = None,
        *,
        notes: Sequence[str] = (),
        pixel_size: float | None = None,
        cone: Cone | None = None,
        dead: npt.ArrayLike | None = None,
        flat_positions: npt.ArrayLike | None = None,
    ) -> None:
        if pixel_size is not None and not 0 < pixel_size < np.inf:
            raise ScanError(f"pixel_size={pixel_size} must be finite and positive")
        self._assess(counts, angles, flat, dark, notes, pixel_size, dead, flat_positions)
        self.cone = cone and cone._for_detector(self.shape[1], pixel_size)
        self._require_beam()

    @classmethod
    def _unchecked(cls, *arguments: Any) -> Self:
        """Make a scan without requiring a beam, as some rows of a larger scan may have none."""
        scan = cls.__new__(cls)
        scan._assess(*arguments)
        return scan

    def _assess(
        self,
        counts: npt.ArrayLike,
        angles: npt.ArrayLike,
        flat: npt.ArrayLike,
        dark: npt.ArrayLike | None,
        notes: Sequence[str],
        pixel_size: float | None,
        dead: npt.ArrayLike | None = None,
        flat_positions: npt.ArrayLike | None = None,
    ) -> None:
        counts, flat = _numbers("counts", counts), _numbers("flat", flat)
        if is_wrapped(counts) or is_wrapped(flat):
            counts, flat, notes = _unsigned(counts), _unsigned(flat), [*notes, UNWRAPPED]
        self.counts: Floats = counts.astype(np.float32, order="C")
        if self.counts.ndim != 3 or self.counts.size == 0:
            raise ScanError(f"counts has shape {self.counts.shape}, not (views, rows, columns)")
        views, frame = len(self.counts), self.counts.shape[1:]
        self.angles = check_angles(angles, views)
        positions = None
        if flat_positions is not None:
            flats = len(flat) if flat.ndim == 3 else 1
            positions = _check_flat_positions(flat_positions, flats, views)
        dark = np.zeros(frame) if dark is None else dark
        self.flat, self.dark, self._series = mean_fields(flat, dark, frame, positions)
        if dead is not None:
            self.flat[check_mask("dead", dead, frame)] = np.nan

        finite = np.isfinite(self.counts)
        negative = finite & (self.counts < 0)
        changes = self.counts[1:] != self.counts[:-1]
        tallies = (found.sum(axis=0) for found in (~finite, negative, changes))
        #: The flaws are the number of each kind in each row.
        self.dead, self._flaws = assess_pixels(views, self.flat, self.dark, *tallies)
        self.mask: Bools = finite & ~self.dead
        self.counts[negative & self.mask] = 0
        self.notes = [*notes, *flaw_notes(self._flaws.sum(axis=1).tolist())]
        self.pixel_size = pixel_size

    def _require_beam(self) -> None:
        if self.dead.mean() > _MOST_DEAD:
            raise ScanError(
                "the flat field is no brighter than the dark, or the counts are not finite, in "
                f"{self.dead.sum()} of {self.dead.size} pixels: are flat and dark swapped?"
            )
        if not (self.mask & (self.counts > self.dark)).any():
            raise ScanError(
                "no count is above the dark field: was the beam off, or the scan aborted?"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """(views, rows, columns)."""
        return self.counts.shape

    def _replace(self, **attributes: Any) -> Self:
        scan = copy.copy(self)
        vars(scan).update(attributes)
        return scan

    def _stored(self, rows: Indices, views: Indices | None = None) -> StoredRows:
        """Return a copy of some rows, in all views or some, with NaN for each masked reading."""
        chosen = slice(None) if views is None else views
        counts = self.counts[chosen].take(rows, axis=1)
        counts[~self.mask[chosen].take(rows, axis=1)] = np.nan
        series = self._series and self._series.of_rows(rows)
        assessment = self.dead[rows], self._flaws[:, rows]
        return StoredRows(counts, self.flat[rows], self.dark[rows], series, assessment)

    def transmission(self) -> Floats:
        """Correct the counts for the flat and dark fields: (counts − dark) / (flat − dark).

        Returns:
            The transmitted fraction, float32 (views, rows, columns), and NaN where masked.
        """
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.where(self.mask, (self.counts - self.dark) / (self.flat - self.dark), np.nan)

    def line_integrals(self) -> Floats:
        """Compute the sinograms: −log of the flat-field-corrected transmission.

        A reading at or below the dark level counts as half the least transmission measured.

        Returns:
            Dimensionless line integrals, float32 (views, rows, columns), and NaN where masked.
        """
        fraction = self.transmission()
        return -np.log(np.maximum(fraction, least_transmission(fraction)))
