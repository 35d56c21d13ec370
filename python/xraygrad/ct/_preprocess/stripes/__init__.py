"""Removing the stripes in a sinogram, which would give rings in the slice.

A stripe keeps its edges at the same columns, where the object's edges move. The exception is a
feature that is round about the axis, but that shows on both sides of the axis, and a stripe on one.
Everything is judged from the means of a few blocks of views, in which moving edges are smeared.
"""

import numpy as np
import warp as wp

from xraygrad.ct._preprocess.device_scan import DeviceScan
from xraygrad.ct._preprocess.stripes.blocks import BLOCKS, SHARP, BlockMeans
from xraygrad.ct._preprocess.stripes.steady import find_steady, fine_features
from xraygrad.ct._preprocess.stripes.unsteady import find_unsteady
from xraygrad.ct._scan import Bools, Floats

_FEWEST_VIEWS, _FEWEST_COLUMNS = 2 * BLOCKS, 24


def remove_stripes(
    scan: DeviceScan, exposure: Floats, least: float, axis: Floats | None, spread: float
) -> Bools:
    """Put the steady stripes into the scan's beam, and mask the unsteady ones.

    The views are in order of angle. ``axis`` is the rotation axis's column in each row, if it is
    known, and ``spread`` is that of the healthy pixels' gains.

    Returns:
        The pixels at which the object itself looks like a narrow stripe, (rows, columns).
    """
    views, _, columns = scan.counts.shape
    if views < _FEWEST_VIEWS or columns < _FEWEST_COLUMNS:
        return np.zeros_like(scan.dead)
    blocks = BlockMeans(scan.line_integrals(exposure, least), axis, spread)
    find_steady(blocks, SHARP)
    find_steady(blocks, blocks.soft)
    find_unsteady(blocks)
    unsteady = blocks.faulty.any(axis=0) & ~scan.dead
    scan.flaws["unsteady_stripes"] = unsteady.sum(axis=1)
    scan.flaws["steady_stripes"] = np.sum((blocks.depth != 0) & ~unsteady & ~scan.dead, axis=1)
    scan.stripe_depth = blocks.depth
    scan.beam = scan.array(scan.beam.numpy() * np.exp(-blocks.depth))
    if unsteady.any():
        scan.mask(scan.array(blocks.faulty, wp.bool))
    return fine_features(blocks) & ~unsteady
