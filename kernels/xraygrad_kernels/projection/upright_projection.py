"""Joseph's projector for upright views, in which a column's rays share their horizontal weights.

It reads a copy of the volume that has z innermost, and a thread follows many rays of one column.
"""

from functools import cache

import warp as wp

from xraygrad_kernels.math.bits import (
    floored,
    fma,
    hat,
    rounded_integer,
    rounder,
)
from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection import ray_march
from xraygrad_kernels.projection.column_rays import (
    ColumnRays,
    column_rays,
    in_plane,
)
from xraygrad_kernels.projection.ray_copies import load_tap
from xraygrad_kernels.projection.ray_march import Marching, block_tile, ordered
from xraygrad_kernels.projection.ray_table import (
    DIRECTION,
    any_tilted,
    at_pixel,
    sample_spacing,
)
from xraygrad_kernels.runtime.build import Kernel, kernel
from xraygrad_kernels.runtime.memory import storer
from xraygrad_kernels.runtime.reduction import block_size
from xraygrad_kernels.runtime.status import halted, raise_flags

#: The threads in a block. One block with many registers for each thread did best on an H100.
THREADS = 512
#: The number of a column's rays that one thread follows.
ROWS_PER_THREAD = wp.constant(16)
#: The number of planes that are summed in float32 before they join a float64 total.
_PLANES_PER_RUN = wp.constant(32)


@cache
def project_kernel(accumulate: bool, batched: bool = False) -> Kernel:
    """Make the projector, in which a thread takes rays of one column, ``tile_height`` rows apart.

    It reads the volume from ``ray_copies.volume_kernel``.
    """
    select, store = ray_march.element_selector(batched), storer(wp.float32, wp.float64, accumulate)
    Stack, Total = (wp.types.vector(ROWS_PER_THREAD, real) for real in (wp.float32, wp.float64))

    @wp.func(inline=True)
    def add_plane(a: Marching, before: Stack, rays: ColumnRays, j: int, r: float) -> Stack:
        """Add plane j's samples to the thread's rays. The first is r rows from the middle."""
        size = ordered(wp.vec3i(a.nx, a.ny, 0), rays.axis)
        stride = ordered(wp.vec3i(a.x_stride, a.y_stride, 0), rays.axis)
        t = centred(j, size[0])
        position = in_plane(rays.aside, t) - centred(0, size[1])
        left = wp.clamp(wp.floor(position), 0.0, float(size[1] - 2))
        weights = wp.vec2(hat(position - left), hat(position - (left + 1.0)))
        # Both lines of voxels start with the zero below the first slice.
        near = a.volume + wp.uint64(4) * wp.uint64(j * stride[0] + int(left) * stride[1])
        near -= wp.uint64(4)
        far = near + wp.uint64(4 * stride[1])
        rise = in_plane(rays.rise, t)
        # Heights are counted from the slice nz // 2, which keeps their rounding small.
        lowest = fma(r, rise, in_plane(rays.height, t) - centred(a.nz // 2, a.nz))
        step = rise * float(a.tile_height)
        after = Stack()
        for k in range(ROWS_PER_THREAD):
            z = fma(float(k), step, lowest)
            whole = floored(z)
            # Anything below or above the grid becomes the two zeros above it.
            cell = wp.min(wp.uint32(rounded_integer(whole) + a.nz // 2 + 1), wp.uint32(a.nz + 1))
            lower = fma(weights[0], load_tap(near, cell, 0), weights[1] * load_tap(far, cell, 0))
            upper = fma(weights[0], load_tap(near, cell, 1), weights[1] * load_tap(far, cell, 1))
            after[k] = fma(z - (whole - rounder(whole)), upper - lower, before[k] + lower)
        return after

    @wp.func
    def planes_crossed(a: Marching, rays: ColumnRays) -> wp.vec2i:
        """Return the range of the planes in which a column's rays may touch a voxel."""
        size = ordered(wp.vec3i(a.nx, a.ny, 0), rays.axis)
        edge = 1.5 - centred(0, size[1])
        one = (-edge - rays.aside[0]) / rays.aside[1] - centred(0, size[0])
        other = (edge - rays.aside[0]) / rays.aside[1] - centred(0, size[0])
        first = wp.clamp(wp.ceil(wp.min(one, other)), 0.0, float(size[0]))
        stop = wp.clamp(wp.floor(wp.max(one, other)) + 1.0, 0.0, float(size[0]))
        return wp.vec2i(int(first), int(stop))

    @kernel("project_upright", Marching, launch_bounds=(THREADS, 1))
    def project_upright(batch: Marching) -> None:
        a, item = select(batch, batch.first + wp.tid())
        if halted(a.status) or any_tilted(a.tilted_views):
            return
        views, band, tile_column = block_tile(a, item // block_size())
        line = item % block_size() // a.tile_height
        view = views * a.tile_views + line // a.tile_width
        column = tile_column * a.tile_width + line % a.tile_width
        first_row = band * a.tile_height * ROWS_PER_THREAD + item % a.tile_height
        if view >= a.views or column >= a.columns or first_row >= a.rows:
            return
        c = centred(column, a.columns)
        rays = column_rays(a.table, view, c)
        planes = planes_crossed(a, rays)
        total = Total()
        for run in range(planes[0], planes[1], _PLANES_PER_RUN):
            part = Stack()
            for j in range(run, wp.min(run + _PLANES_PER_RUN, planes[1])):
                part = add_plane(a, part, rays, j, centred(first_row, a.rows))
            total += Total(part)
        sides = wp.vec3(wp.vec3d(a.dx, a.dy, a.dz))
        for k in range(ROWS_PER_THREAD):
            row = first_row + k * a.tile_height
            if row < a.rows:
                d = at_pixel(a.table, view, DIRECTION, c, centred(row, a.rows))
                integral = total[k] * (wp.float64(sample_spacing(d, sides)) * a.unit)
                at = wp.int64((view * a.rows + row) * a.columns + column)
                raise_flags(a.status, wp.where(store(a.projections, at, integral), 0, a.flag))

    return project_upright
