"""The kinds of flaw in a scan's readings, and the pixels that are dead."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

_Values: TypeAlias = npt.NDArray[Any]
#: Each kind's key in the report, and its words in the notes. Stored runs count them in this order.
FLAWS = {
    "dead_pixels": "dead pixels masked",
    "non_finite": "non-finite readings masked",
    "negative": "negative readings raised to 0",
    "outliers": "readings far above the open beam masked",
    "zingers": "zingers masked",
    "flat_zingers": "zingers left out of the flats and darks",
    "steady_stripes": "pixels in steady stripes corrected",
    "unsteady_stripes": "pixels in partial or non-linear stripes masked",
}
#: With fewer views, a pixel may read the same in all of them by chance.
_FEWEST_VIEWS = 16


def flaw_notes(flaws: Sequence[int]) -> list[str]:
    """Return a note for each kind of flaw that was found."""
    return [f"{what}: {n}" for what, n in zip(FLAWS.values(), flaws, strict=False) if n]


def _stuck(views: int, changes: _Values) -> _Values:
    """Mark the pixels that read the same in every view, unless their neighbours do too."""
    constant, columns = changes == 0, np.arange(changes.shape[1])
    if views < _FEWEST_VIEWS or not constant.any():
        return np.zeros_like(constant)
    windows = sliding_window_view(np.pad(constant, ((0, 0), (7, 7)), "reflect"), 15, axis=1)
    # A wider run is stuck if the pixels on both sides of it change in most views.
    left = np.maximum.accumulate(np.where(constant, 0, columns), axis=1)
    right = np.minimum.accumulate(np.where(constant, columns[-1], columns)[:, ::-1], axis=1)
    sides = (np.take_along_axis(changes, side, axis=1) for side in (left, right[:, ::-1]))
    return constant & ((windows.sum(axis=-1) <= 4) | (np.minimum(*sides) > views / 2))


def assess_pixels(
    views: int,
    flat: _Values,
    dark: _Values,
    non_finite: _Values,
    negative: _Values,
    changes: _Values,
) -> tuple[_Values, _Values]:
    """Find the dead pixels, and each row's number of flaws of the first three kinds.

    The last three arguments count each pixel's readings that are not finite, that are negative,
    and that differ from the one before.
    """
    dead = ~(flat > dark) | (non_finite == views) | _stuck(views, changes)
    flaws = np.stack([dead, non_finite * ~dead, negative * ~dead])
    return dead, flaws.sum(axis=-1, dtype=np.int64)


#: The note that goes with ``is_wrapped``.
UNWRAPPED = "the int16 counts have wrapped around, so they are read as unsigned"


def is_wrapped(frames: _Values) -> bool:
    """Return whether unsigned counts were stored as int16, so that large ones became negative."""
    if frames.dtype.newbyteorder("=") != np.int16:
        return False
    # No dark correction leaves readings this low. The lowest of all often marks a bad pixel.
    return bool(np.mean((frames < -1000) & (frames > -(2**15))) > 0.001)
