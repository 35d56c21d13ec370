"""Symmetric matrices, such as Hessians, from their upper triangles."""

import warp as wp

from xraygrad_kernels.runtime.build import Real


@wp.func
def symmetric_2x2(xx: Real, xy: Real, yy: Real) -> Real:
    return wp.matrix_from_rows(wp.vector(xx, xy), wp.vector(xy, yy))
