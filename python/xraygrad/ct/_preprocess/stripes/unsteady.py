"""Finding the stripes that come and go, or change with the intensity. Their edges must be sharp."""

import numpy as np

from xraygrad.ct._preprocess.device_scan import to_host
from xraygrad.ct._preprocess.stripes.blocks import (
    NARROW,
    SHARP,
    BlockMeans,
    is_worth_masking,
    keeps_its_level,
    median_of_blocks,
    rms,
    running_median,
)
from xraygrad.ct._scan import Bools, Floats, Indices

#: A step lasts if it shows in most of the blocks that are up to this far from its own.
_LASTING = 2
#: A stripe's steps change by this many times as much as the steps around them scatter.
_SIGNIFICANT = 4.0
#: A pair of steps belongs to the object if this fraction of them shows at nearby columns.
_SPILL = 0.5
#: From one block to the next, such a pair is followed for this many columns.
_FARTHEST_MOVE = 4


def _opposite_pairs(steps: Floats, significant: Bools, widest: int) -> list[Indices]:
    """List a row's pairs of significant steps that cancel in every block, narrowest first."""
    places, pairs = np.flatnonzero(significant), []
    for k, first in enumerate(places):
        later = places[k + 1 : np.searchsorted(places, first + widest, side="right")]
        if len(later):
            sums, differences = (steps[:, later] + sign * steps[:, [first]] for sign in (1, -1))
            pairs += [np.array([first, last]) for last in later[rms(sums) < rms(differences) / 3]]
    return sorted(pairs, key=np.ptp)


def _is_object(slopes: Floats, pair: Indices, steps: Floats) -> bool:
    """Return whether a pair of steps moves to nearby columns, or has the soft edges of a disc.

    A feature of the object looks like a stripe while it dwells at the end of its track.
    """
    trend = np.median(slopes[:, max(pair[0] - 6, 0) : pair[1] + 7], axis=1)[:, None, None]
    moves = np.arange(-_FARTHEST_MOVE, _FARTHEST_MOVE + 1)
    # This is (blocks, the two steps, moves), as fractions of the steps' own heights.
    nearby = slopes.take(pair[:, None] + moves, axis=1, mode="clip") - trend
    nearby *= np.sign(steps)[:, None] / np.abs(steps).mean()
    moved = nearby[:, :, moves != 0].min(axis=1).max()
    # Over two blocks, a step may share itself with the column on either side.
    beside = nearby[:, :, np.abs(moves) == 1]
    shares = np.max(beside[1:] + beside[:-1], axis=2) / 2
    # The two steps of a single pixel take each other's places, so only one of them can show.
    shared = shares.max() if np.ptp(pair) == 1 else shares.min(axis=1).max()
    return bool(max(moved, shared) > _SPILL)


def find_unsteady(blocks: BlockMeans) -> None:
    """Mark as faulty what lies between two steps that come and go together, and in place."""
    on_device = blocks.slopes()
    steps = running_median(on_device, 2, SHARP, as_excess=True)
    lasting, slopes = to_host(running_median(steps, 0, _LASTING)), on_device.numpy()
    scatter = rms(steps.numpy() - median_of_blocks(steps).numpy())
    noise = np.maximum(blocks.usual(scatter, 10), np.sqrt(2) * blocks.spread)
    significant = np.ptp(lasting, axis=0) > _SIGNIFICANT * noise
    for row in np.flatnonzero(significant.sum(axis=1) > 1):
        for pair in _opposite_pairs(lasting[:, row], significant[row], blocks.widest):
            heights = np.abs(lasting[:, row, pair]).min(axis=1)
            strongest, shows = lasting[heights.argmax(), row, pair], heights > heights.max() / 3
            is_fault = (
                significant[row, pair].all()  # A narrower pair may have taken one of its steps.
                and keeps_its_level(slopes[shows, row], pair, strongest, SHARP)
                and not blocks.is_mirrored(np.array([row, row]), pair, strongest, SHARP).any()
                and not _is_object(slopes[:, row], pair, strongest)
            )
            if is_fault and is_worth_masking(
                slopes[:, row], pair[0], pair[1], heights.max(), blocks.spread
            ):
                # A narrow stripe is masked in all views, a wide one in its own and the next blocks.
                masked = np.convolve(shows, [1, 1, 1], "same") > 0
                blocks.faulty[masked | (np.ptp(pair) <= NARROW), row, pair[0] + 1 : pair[1] + 1] = (
                    True
                )
                significant[row, pair] = False
