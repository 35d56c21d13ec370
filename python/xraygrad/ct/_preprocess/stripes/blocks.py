"""The means of blocks of views, and the faults that have been found in them.

Slope k runs from column k to column k + 1. A step is a slope less the median of those around it,
so it is large at a stripe's edge, and small where the object's profile is smooth.
"""

import itertools

import numpy as np
import warp as wp

from xraygrad.ct._preprocess.device_scan import Array, launch, to_host
from xraygrad.ct._scan import Bools, Floats, Indices
from xraygrad_kernels.ct import stripes as kernels
from xraygrad_kernels.ct.readings import mean_of_first_axis
from xraygrad_kernels.math.integers import ceil_div

#: The number of blocks is odd, so that they have a median.
BLOCKS = 11
#: An edge of up to this many pixels is sharp.
SHARP = 2
#: A stripe of up to this many pixels is narrow.
NARROW = 3
#: No edge of a stripe is wider than this.
_SOFTEST = 16
#: A step counts as there, in a block or in the mirror, if it has this fraction of its height.
PRESENT = 0.4


def running_median(values: Array, axis: int, reach: int, as_excess: bool = False) -> Array:
    """Take the medians of neighbours along the first or last axis, or each value's excess."""
    result: Array = wp.empty_like(values)
    launch(kernels.running_median, values.shape, values, axis, reach, as_excess, result)
    return result


def median_of_blocks(values: Array) -> Array:
    """Return the median over the first axis, which is kept with a length of 1."""
    median: Array = wp.empty((1, *values.shape[1:]), dtype=float, device=values.device)
    launch(kernels.median_of_first_axis, values.shape[1:], values, median)
    return median


def steady_excess(values: Array, reach: int) -> Floats:
    """Return the median over the blocks of each value's excess over its neighbours in the row."""
    return to_host(median_of_blocks(running_median(values, 2, reach, as_excess=True)))[0]


def has_image(frame: Floats, rows: Indices, images: Floats, sizes: Floats, leeway: int) -> Bools:
    """Return whether a frame has values like these sizes near the columns ``images``."""
    columns = np.round(images).astype(int)[:, None] + np.arange(-leeway, leeway + 1)
    found = frame[rows[:, None], np.clip(columns, 0, frame.shape[1] - 1)]
    found[(columns < 0) | (columns >= frame.shape[1])] = 0
    return np.any(found * sizes[:, None] > PRESENT * sizes[:, None] ** 2, axis=1)


class BlockMeans:
    """Takes line integrals (views, rows, columns), whose views are in order of angle.

    Attributes:
        means: (blocks, rows, columns) on the device, with the steady stripes taken out.
        depth: The -log(gain) of the steady stripes, (rows, columns).
        faulty: The readings in partial or non-linear stripes, (blocks, rows, columns).
        axis: The rotation axis's column in each row, or None.
        spread: The spread of the healthy pixels' gains.
        widest: The most columns that a stripe may have.
        soft: The most columns that its edge may have.
        clear_steps: The steady steps that stand out from the noise, and 0 elsewhere.
    """

    def __init__(self, line_integrals: Array, axis: Floats | None, spread: float) -> None:
        views, *frame = line_integrals.shape
        self.means: Array = wp.empty((BLOCKS, *frame), dtype=float, device=line_integrals.device)
        starts = [ceil_div(block * views, BLOCKS) for block in range(BLOCKS + 1)]
        for block, (start, stop) in enumerate(itertools.pairwise(starts)):
            launch(mean_of_first_axis, tuple(frame), line_integrals[start:stop], self.means[block])
        self.depth: Floats = np.zeros(frame, np.float32)
        self.faulty: Bools = np.zeros(self.means.shape, bool)
        self.axis, self.spread, self.widest = axis, spread, max(frame[1] // 8, 8)
        self.soft = min(frame[1] // 12, _SOFTEST)
        steps = steady_excess(self.slopes(), self.soft)
        self.clear_steps = np.where(np.abs(steps) > 3 * self.noise(steps), steps, 0)

    def slopes(self) -> Array:
        blocks, rows, columns = self.means.shape
        slopes: Array = wp.empty((blocks, rows, columns - 1), dtype=float, device=self.means.device)
        launch(kernels.slopes, slopes.shape, self.means, slopes)
        return slopes

    def is_mirrored(self, rows: Indices, columns: Indices, steps: Floats, leeway: int) -> Bools:
        """Return whether these steps have a mirror image, as those of a centred tube do."""
        if self.axis is None:
            return np.zeros(len(steps), bool)
        return has_image(self.clear_steps, rows, 2 * self.axis[rows] - 1 - columns, -steps, leeway)

    def is_centred(self, row: int, first: int, last: int) -> bool:
        """Return whether the run between two steps is its own mirror image, like a centred rod."""
        return self.axis is not None and abs((first + last + 1) / 2 - self.axis[row]) < SHARP

    def take_out(self, depth: Floats) -> None:
        """Take more steady stripes out of the means."""
        self.depth += depth
        self.clear_steps[np.diff(depth) != 0] = 0
        on_device = wp.array(depth, dtype=wp.float32, device=self.means.device)
        launch(kernels.subtract_frame, self.means.shape, self.means, on_device)

    def noise(self, steps: Floats) -> Floats:
        """Return the standard deviation of the steps around each, from their median size."""
        return np.maximum(1.5 * self.usual(np.abs(steps), 16), self.spread)

    def usual(self, sizes: Floats, reach: int) -> Floats:
        """Return the running median of a frame's values along its rows."""
        on_device = wp.array(sizes[None], dtype=wp.float32, device=self.means.device)
        return to_host(running_median(on_device, 2, reach))[0]


def keeps_its_level(slopes: Floats, ends: Indices, steps: Floats, reach: int) -> bool:
    """Return whether the level stays changed for a few columns beyond a stripe's two outer steps.

    It does not if each step only belongs to one pixel whose gain is off. The slopes are those of
    the blocks in which the stripe shows.
    """
    if np.ptp(ends) <= NARROW:
        return True
    window = np.arange(-max(reach, 6), max(reach, 6) + 1)
    around = slopes.take(ends[:, None] + window, axis=1, mode="clip")
    excess = around - np.median(around, axis=-1, keepdims=True)
    levels = np.cumsum(excess[..., (window > -NARROW - 1) & (window < NARROW)], axis=-1)
    before, after = (np.median(half, axis=-1) for half in np.split(levels, 2, axis=-1))
    return bool(np.all(np.median(after - before, axis=0) / steps > PRESENT))


def is_worth_masking(slopes: Floats, first: int, last: int, height: float, spread: float) -> bool:
    """Return whether a fault between two steps does more harm than bridging its columns would."""
    inside = np.cumsum(slopes[:, first + 1 : last], axis=1)
    if not inside.size:
        return True
    chord = inside[:, -1:] * np.arange(1, inside.shape[1] + 1) / inside.shape[1]
    return bool(height > 3 * max(rms((inside - chord).ravel()), spread * np.sqrt(last - first)))


def rms(values: Floats) -> Floats:
    """Return the root mean square over the first axis."""
    return np.sqrt(np.mean(values**2, axis=0))
