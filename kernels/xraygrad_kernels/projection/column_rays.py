"""The rays of one detector column in an upright view, which ``ray_table`` defines.

They all lie in one vertical plane. They therefore cross each plane of the driving axis on one
vertical line, and share their horizontal weights.
"""

import warp as wp

from xraygrad_kernels.math.bits import fma
from xraygrad_kernels.projection.ray_march import crossing, ordered
from xraygrad_kernels.projection.ray_table import DIRECTION, MOMENT, axpy, driving_axis, view_row
from xraygrad_kernels.projection.stacks import load_view, store_view

#: The number of float32 in which a ``ColumnRays`` is stored. They must be aligned to 16 bytes.
STORED_SIZE = wp.constant(8)


@wp.struct
class ColumnRays:
    """Where a detector column's rays cross the planes of their driving axis, x or y.

    Each pair is the value in the middle plane, and its change from one plane to the next. They are
    in voxels from the middle of the grid.
    """

    axis: int
    aside: wp.vec2  # the position along the other horizontal axis
    height: wp.vec2  # the z of the middle row's ray
    rise: wp.vec2  # the change in z from one row to the next


@wp.func(inline=True)
def column_rays(table: wp.uint64, view: int, c: float) -> ColumnRays:
    """Return the rays of the column that lies c pixels from the middle of the detector."""
    d = axpy(c, view_row(table, view, DIRECTION + 1), view_row(table, view, DIRECTION))
    n = axpy(c, view_row(table, view, MOMENT + 1), view_row(table, view, MOMENT))
    rays = ColumnRays()
    axis = driving_axis(wp.vec3(d[0], d[1], 0.0)) & 1  # The mask tells the compiler it is not z.
    along = ordered(d, axis)
    start = crossing(n, axis)
    lift = crossing(view_row(table, view, MOMENT + 2), axis)[1]
    inverse = 1.0 / along[0]
    rays.axis = axis
    rays.aside = wp.vec2(start[0], along[1]) * inverse
    rays.height = wp.vec2(start[1], along[2]) * inverse
    rays.rise = wp.vec2(lift, view_row(table, view, DIRECTION + 2)[2]) * inverse
    return rays


@wp.func(inline=True)
def in_plane(pair: wp.vec2, t: float) -> float:
    """Return the value of one of a ``ColumnRays``' pairs, t planes from the middle."""
    return fma(t, pair[1], pair[0])


@wp.func
def store_column_rays(address: wp.uint64, rays: ColumnRays) -> None:
    store_view(address, 0, wp.vec4(rays.aside[0], rays.aside[1], float(rays.axis), 0.0))
    store_view(address, 1, wp.vec4(rays.height[0], rays.height[1], rays.rise[0], rays.rise[1]))


@wp.func(inline=True)
def load_column_rays(address: wp.uint64) -> ColumnRays:
    one = load_view(address, 0)
    other = load_view(address, 1)
    aside = wp.vec2(one[0], one[1])
    axis = wp.where(one[2] == 0.0, 0, 1)
    return ColumnRays(axis, aside, wp.vec2(other[0], other[1]), wp.vec2(other[2], other[3]))
