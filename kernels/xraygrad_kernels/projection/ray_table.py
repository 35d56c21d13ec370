"""The table of each view's rays, which the projectors read.

Rays are in voxels from the middle of the grid, as (cell, line, slice). Each has a direction d and
a moment n, which is p × d for any point p on it. Both are affine in the pixel's (column, row) from
the detector's middle, and neither grows with the distance to the source, so float32 holds them.
"""

from functools import cache

import warp as wp

from xraygrad_kernels.math.bits import fma, not_a_number
from xraygrad_kernels.projection.placement import (
    Placing,
    Vectors,
    in_the_room,
    is_cone,
    per_voxel,
    pose_of,
    shifted,
)
from xraygrad_kernels.projection.stacks import load_view
from xraygrad_kernels.runtime.build import Kernel, kernel
from xraygrad_kernels.runtime.memory import loader, storer
from xraygrad_kernels.runtime.reduction import block_sum
from xraygrad_kernels.runtime.status import name_offender

#: A view's rows in the table, each a vec4. d and n take three each: at the middle, per column and
#: per row. The last three take a point to (column·w, row·w, w), where w is 0 at the source.
DIRECTION, MOMENT, SOURCE, CAMERA, VIEW_ROWS = 0, 3, 6, 7, 10
_load_count, _store_count = loader(wp.float64), storer(wp.float64, wp.float64, False)


@wp.func_native("((wp::vec4*)table)[k] = wp::vec4(v.c[0], v.c[1], v.c[2], w);")
def _store_row(table: wp.uint64, k: int, v: wp.vec3d, w: wp.float64) -> None: ...


@wp.func
def view_row(table: wp.uint64, view: int, row: int) -> wp.vec3:
    v = load_view(table, view * VIEW_ROWS + row)
    return wp.vec3(v[0], v[1], v[2])


@wp.func
def step(amount: float, by: wp.vec3, start: wp.vec3) -> wp.vec3:
    return wp.vec3(
        fma(amount, by[0], start[0]), fma(amount, by[1], start[1]), fma(amount, by[2], start[2])
    )


@wp.func
def at_pixel(table: wp.uint64, view: int, first: int, column: float, row: float) -> wp.vec3:
    """A ray's ``DIRECTION`` or ``MOMENT``."""
    level = step(column, view_row(table, view, first + 1), view_row(table, view, first))
    return step(row, view_row(table, view, first + 2), level)


@wp.func
def fastest_axis(d: wp.vec3) -> int:
    """The axis along which a ray steps."""
    size = wp.abs(d)
    return wp.where(size[2] > wp.max(size[0], size[1]), 2, wp.where(size[0] > size[1], 0, 1))


@wp.func
def step_length(d: wp.vec3, sides: wp.vec3) -> float:
    return wp.length(wp.cw_mul(d, sides)) / wp.max(wp.abs(d))


@wp.func
def any_tilted(address: wp.uint64) -> bool:
    """Whether some view is not *upright*, as ``_is_upright`` defines it."""
    return _load_count(address, wp.int64(0)) != wp.float64(0)


@wp.func
def _is_upright(a: Placing, v: Vectors, d: wp.vec3d, det: wp.float64) -> bool:
    """Whether detector columns run along z, no ray steps along z, and the source is well clear."""
    zero = wp.float64(0)
    cone = is_cone(a)
    if v[3, 0] != zero or v[3, 1] != zero:
        return False
    level = wp.max(wp.abs(d[0]), wp.abs(d[1]))
    if cone != zero:
        level = wp.abs(d[0] * v[2, 1] - d[1] * v[2, 0]) / (wp.abs(v[2, 0]) + wp.abs(v[2, 1]))
    rise = wp.abs(v[2, 2]) * wp.float64(a.columns) + wp.abs(v[3, 2]) * wp.float64(a.rows)
    normal = wp.cross(v[2], v[3]) / det
    corner = wp.vec3d(wp.float64(a.nx + 1), wp.float64(a.ny + 1), zero) / wp.float64(2)
    depth = -wp.dot(v[0], normal)
    nearest = depth - cone * wp.dot(wp.abs(normal), corner)
    few_rows = a.planar != 0 or nearest * wp.abs(v[3, 2]) * wp.float64(a.rows + 8) > wp.float64(1)
    shallow = wp.abs(d[2]) + cone * rise / wp.float64(2) < wp.float64(0.999) * level
    return shallow and few_rows and nearest > wp.float64(0.05) * wp.abs(depth)


@cache
def table_kernel() -> Kernel:
    """One block fills the table, and counts the views that lean. A bad view's rows are NaN."""

    @kernel("view_table", Placing)
    def view_table(a: Placing) -> None:
        zero = wp.float64(0)
        cone = is_cone(a)
        leaning = wp.float64(0)
        for view in range(wp.tid(), a.views, a.items):
            rotation, _rates, shift = pose_of(a, view)
            v = shifted(a, in_the_room(a, view), shift) * rotation * per_voxel(a)
            d = cone * v[1] - v[0]
            normal = wp.cross(v[2], v[3])
            det = wp.dot(d, normal)
            box = wp.length(d) * wp.length(v[2]) * wp.length(v[3])
            pitches = wp.vec2d(wp.length(v[2]), wp.length(v[3]))
            sound = wp.abs(det) > wp.float64(1.0e-9) * box and box < wp.float64(1.0e36)
            if not (sound and wp.min(pitches) > wp.float64(1.0e-12)):
                det = not_a_number(det)
                if a.operand != 0:
                    name_offender(a.status, a.operand - 1, view)
            if not (det == det and _is_upright(a, v, d, det)):
                leaning += wp.float64(1)
            at = view * VIEW_ROWS
            scale = det / det / wp.length(d)
            for k in range(3):
                _store_row(
                    a.table, at + DIRECTION + k, wp.where(k == 0, d, cone * v[k + 1]) * scale, zero
                )
                _store_row(a.table, at + MOMENT + k, wp.cross(v[0], v[k + 1]) * scale, zero)
            _store_row(
                a.table,
                at + SOURCE,
                v[0] * wp.where(cone == zero, scale * wp.float64(1.0e12), cone),
                zero,
            )
            per_column = wp.cross(v[3], d) / det
            per_row = wp.cross(d, v[2]) / det
            _store_row(a.table, at + CAMERA, per_column, -wp.dot(v[1], per_column))
            _store_row(a.table, at + CAMERA + 1, per_row, -wp.dot(v[1], per_row))
            _store_row(a.table, at + CAMERA + 2, cone * normal / det, -wp.dot(v[0], normal) / det)
        leaning = block_sum(leaning)
        if wp.tid() == 0:
            _store_count(a.tilted_views, wp.int64(0), leaning)

    return view_table
