"""Coordinates on a regular grid of voxels or pixels."""

import warp as wp


@wp.func
def centred(index: int, size: int) -> float:
    """Return an index's distance from the middle of an axis that has ``size`` elements."""
    return float(index) - 0.5 * float(size - 1)
