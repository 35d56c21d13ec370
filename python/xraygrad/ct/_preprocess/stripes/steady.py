"""Finding the stripes that show in nearly all views. Each is a run of steps that ends level."""

import numpy as np

from xraygrad.ct._preprocess.device_scan import mean_along
from xraygrad.ct._preprocess.stripes.blocks import (
    PRESENT,
    SHARP,
    BlockMeans,
    has_image,
    is_worth_masking,
    keeps_its_level,
    steady_excess,
)
from xraygrad.ct._scan import Bools, Floats, Indices

#: A stripe's edge stands out from the noise and the object's texture by this factor.
_SIGNIFICANT = 5.0


def _closed_runs(steps: Floats, significant: Bools, widest: int) -> list[Indices]:
    """List a row's runs of significant steps that end near their first level, narrowest first.

    Neighbouring steps of one sign are one soft edge, which is not split.
    """
    places, runs = np.flatnonzero(significant), []
    chosen = steps[places]
    goes_on = (np.diff(places) == 1) & (chosen[1:] * chosen[:-1] > 0)
    is_last = np.append(~goes_on, True)
    for start in np.flatnonzero(np.append(True, ~goes_on)):
        near = slice(start, np.searchsorted(places, places[start] + widest, side="right"))
        levels = np.abs(np.cumsum(chosen[near]))
        ends = np.flatnonzero((levels < PRESENT * np.maximum.accumulate(levels)) & is_last[near])
        runs += [places[near][: end + 1] for end in ends[:1]]
    return sorted(runs, key=np.ptp)


def _candidates(steps: Floats, significant: Bools, unmirrored: Bools, widest: int) -> list[Indices]:
    """List the runs with no mirror image, and then the pairs of steps of which only one has.

    By chance, one edge of a stripe may be the mirror image of another stripe's.
    """
    runs = _closed_runs(steps, significant, widest)
    pairs = [run for run in runs if len(run) == 2 and unmirrored[run].sum() == 1]
    return _closed_runs(steps, unmirrored, widest) + pairs


def _measured(slopes: Floats, run: Indices, reach: int) -> Floats:
    """Return a run's steps in each block, against medians that leave out the run's own slopes."""
    around = np.arange(max(run[0] - reach, 0), min(run[-1] + reach + 1, slopes.shape[1]))
    others = np.setdiff1d(around, run, assume_unique=True)
    nearest = np.searchsorted(others, run)[:, None] + np.arange(-reach, reach)
    return slopes[:, run] - np.median(slopes[:, others.take(nearest, mode="clip")], axis=-1)


def find_steady(blocks: BlockMeans, reach: int) -> None:
    """Take out the stripes whose edges are up to ``reach`` pixels wide.

    One whose height changes from block to block is non-linear, and is marked as faulty too.
    """
    on_device = blocks.slopes()
    steps = steady_excess(on_device, reach)
    noise = blocks.noise(steps)
    significant = np.abs(steps) > _SIGNIFICANT * noise
    rows, places = np.nonzero(significant)
    unmirrored = np.zeros_like(significant)
    unmirrored[rows, places] = ~blocks.is_mirrored(rows, places, steps[rows, places], reach)
    slopes, depth = on_device.numpy(), np.zeros_like(blocks.depth)
    for row in np.flatnonzero(unmirrored.any(axis=1)):
        for run in _candidates(steps[row], significant[row], unmirrored[row], blocks.widest):
            if not significant[row, run].all():  # A narrower run has taken one of its steps.
                continue
            if blocks.is_centred(int(row), run[0], run[-1]):
                continue
            in_blocks, rising = _measured(slopes[:, row], run, reach), steps[row, run] > 0
            rises, falls = in_blocks[:, rising].sum(axis=1), -in_blocks[:, ~rising].sum(axis=1)
            heights, mismatch = (rises + falls) / 2, (rises - falls) / 2
            height, error = np.median(heights), noise[row, run].max()
            is_steady = np.mean(np.minimum(rises, falls) > PRESENT * abs(height)) > 0.8
            if not is_steady or abs(np.median(mismatch)) > 0.1 * height + 2 * error:
                continue
            ends, may_be_chance = run[[0, -1]], height < 2 * _SIGNIFICANT * error
            if may_be_chance and not keeps_its_level(slopes[:, row], ends, steps[row, ends], reach):
                continue
            columns, significant[row, run] = slice(run[0] + 1, run[-1] + 1), False
            # The object and the noise disturb each edge on its own, and a fault both alike.
            is_non_linear = heights.std() > max(2.5 * mismatch.std(), 3 * error)
            if is_non_linear and is_worth_masking(
                slopes[:, row], run[0], run[-1], np.ptp(heights), error
            ):
                blocks.faulty[:, row, columns] = True
            # The rises and the falls are each scaled to the height, so that the stripe ends level.
            edges = np.abs(np.median(in_blocks, axis=0))
            edges /= np.where(rising, edges[rising].sum(), -edges[~rising].sum())
            depth[row, columns] += np.repeat(height * np.cumsum(edges)[:-1], np.diff(run))
    blocks.take_out(depth)


def fine_features(blocks: BlockMeans) -> Bools:
    """Mark the mean view's narrow peaks and edges that are the object's: mirrored, or unsteady."""
    mean_view = mean_along(0, blocks.means)
    peaks = mean_view - blocks.usual(mean_view, SHARP)
    steady = steady_excess(blocks.means, SHARP)
    is_feature = np.zeros(peaks.shape, bool)
    rows, columns = large = np.nonzero(np.abs(peaks) > 3 * blocks.spread)
    is_feature[large] = np.abs(steady - peaks)[large] > np.abs(peaks[large]) / 2
    if blocks.axis is not None:
        # With no mirror image to look for, a peak that did not count as a stripe is left alone.
        images = 2 * blocks.axis[rows] - columns
        is_unseen = (images < 0) | (images > peaks.shape[1] - 1)
        is_feature[large] |= is_unseen | has_image(peaks, rows, images, peaks[large], 1)
    rows, columns = np.nonzero(blocks.clear_steps)
    mirrored = blocks.is_mirrored(rows, columns, blocks.clear_steps[rows, columns], 1)
    for side in (0, 1):
        is_feature[rows[mirrored], columns[mirrored] + side] = True
    return is_feature
