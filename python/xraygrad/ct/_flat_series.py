"""What the plain means of the flats and darks miss: their zingers, and the beam's changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import numpy.typing as npt

_Values: TypeAlias = npt.NDArray[Any]
#: A zinger exceeds its pixel's mean by this many times what the row's brightest frames usually do.
_ZINGER_EXCESS = 6
#: It also exceeds it by this fraction of the beam, or it would not matter.
_LEAST_ZINGER = 0.02
#: Flats that have less than this fraction of the brightest ones' beam were taken with it off.
_LEAST_BEAM = 0.25


class FlatSeries(NamedTuple):
    """Changes to add to a scan's mean flat and dark fields."""

    #: For each group of flats, the number of views that were taken before it. They ascend.
    positions: tuple[int, ...]
    #: Each group's mean without its zingers, less the mean flat field: (groups, rows, columns).
    flats: _Values
    #: The darks' mean without their zingers, less the mean dark field: (rows, columns).
    dark: _Values
    #: The number of zingers in each row.
    zingers: _Values

    def of_rows(self, rows: _Values) -> Self:
        return type(self)(self.positions, self.flats[:, rows], self.dark[rows], self.zingers[rows])


def _without_zingers(frames: _Values, beam: _Values) -> tuple[_Values, _Values]:
    """Return the frames' mean without their zingers, and the number of those in each row."""
    mean = frames.mean(axis=0, dtype=np.float64)
    excess, noise = frames.max(axis=0) - mean, np.sqrt(np.abs(mean)) + 1e-30
    usual = np.median(np.nan_to_num(excess / noise), axis=1, keepdims=True) * noise
    # In whole numbers, even a few counts are no outlier among zeros.
    limit = _ZINGER_EXCESS * np.maximum(usual, 1 if frames.dtype.kind in "ui" else 0)
    limit = np.maximum(limit, _LEAST_ZINGER * beam)
    rows, columns = np.nonzero(excess > limit)
    readings = frames[:, rows, columns]
    is_zinger = readings > np.quantile(readings, 0.5, axis=0, method="lower") + limit[rows, columns]
    mean[rows, columns] = readings.mean(axis=0, where=~is_zinger, dtype=np.float64)
    return mean, np.bincount(rows, is_zinger.sum(axis=0), len(mean)).astype(np.int64)


def flat_series(
    flats: _Values, darks: _Values, flat: _Values, dark: _Values, positions: Sequence[int] | None
) -> FlatSeries | None:
    """Compare stacks of flats and darks with their means. Return None if there is no change."""
    flats, darks = (stack.reshape(-1, *flat.shape) for stack in (flats, darks))
    if len(flats) == len(darks) == 1:
        return None
    taken = np.zeros(len(flats), int) if positions is None else np.asarray(positions)
    groups = np.unique(taken)
    with np.errstate(invalid="ignore"):
        stacks = (darks, *(flats[taken == position] for position in groups))
        means, zingers = zip(*(_without_zingers(s, flat - dark) for s in stacks), strict=True)
        if len(groups) == 1 and not np.any(zingers):
            return None
        group_flats = np.array(means[1:])
        beams = np.median(np.nan_to_num(group_flats - dark), axis=2, keepdims=True)
        lit = beams >= np.minimum(_LEAST_BEAM * beams.max(axis=0), beams.max(axis=0))
        group_flats = np.where(lit, group_flats, group_flats.mean(axis=0, where=lit))
        changes = (
            np.nan_to_num(change, posinf=0, neginf=0).astype(np.float32)
            for change in (group_flats - flat, means[0] - dark)
        )
        flat_changes, dark_change = changes
    return FlatSeries(tuple(groups.tolist()), flat_changes, dark_change, np.sum(zingers, axis=0))
