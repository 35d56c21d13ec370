"""Joseph's projector and its adjoint for upright views, which ``ray_table`` defines.

All the rays of a detector column lie in one vertical plane. They therefore cross each plane of the
driving axis on one vertical line, and share their horizontal weights. Both kernels read a copy
whose vertical axis is innermost, and a thread works on many rows or slices at once.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import (
    floored,
    fma,
    hat,
    quotient,
    rounded_integer,
    rounder,
    saturated,
)
from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection import footprints, ray_march
from xraygrad_kernels.projection.footprints import (
    EXCLUDED,
    VIEWS_PER_RUN,
    Gathering,
    camera,
    excluded_axes,
    first_voxel,
    footprint_range,
)
from xraygrad_kernels.projection.ray_copies import BORDER, load_tap, prefetcher
from xraygrad_kernels.projection.ray_march import Marching, block_tile, crossing, ordered
from xraygrad_kernels.projection.ray_table import (
    DIRECTION,
    MOMENT,
    SOURCE,
    any_tilted,
    at_pixel,
    axpy,
    driving_axis,
    sample_spacing,
    view_row,
)
from xraygrad_kernels.runtime.build import Kernel, kernel
from xraygrad_kernels.runtime.memory import storer
from xraygrad_kernels.runtime.reduction import block_size
from xraygrad_kernels.runtime.status import halted, raise_flags

#: The number of planes that are summed in float32 before they join a float64 total.
_PLANES_PER_RUN = wp.constant(32)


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
def _column_rays(table: wp.uint64, view: int, c: float) -> ColumnRays:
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
def _in_plane(pair: wp.vec2, t: float) -> float:
    """Return the value of one of a ``ColumnRays``' pairs, t planes from the middle."""
    return fma(t, pair[1], pair[0])


@cache
def project_kernel(
    per_thread: int,
    accumulate: bool,
    batched: bool = False,
    threads: int = 256,
    blocks: int = 4,
    mode: int = 0,
    ahead: int = 4,
) -> Kernel:
    """Make the projector, in which a thread takes rays of one column, ``tile_height`` rows apart.

    It reads the volume from ``ray_copies.volume_kernel``.
    """
    select, store = ray_march.element_selector(batched), storer(wp.float32, wp.float64, accumulate)
    Stack, Total = (wp.types.vector(per_thread, real) for real in (wp.float32, wp.float64))

    @wp.func(inline=True)
    def add_plane(a: Marching, before: Stack, rays: ColumnRays, j: int, r: float) -> Stack:
        """Add plane j's samples to the thread's rays. The first is r rows from the middle."""
        size = ordered(wp.vec3i(a.nx, a.ny, 0), rays.axis)
        stride = ordered(wp.vec3i(a.x_stride, a.y_stride, 0), rays.axis)
        t = centred(j, size[0])
        position = _in_plane(rays.aside, t) - centred(0, size[1])
        left = wp.clamp(wp.floor(position), 0.0, float(size[1] - 2))
        weights = wp.vec2(hat(position - left), hat(position - (left + 1.0)))
        # Both lines of voxels start with the zero below the first slice.
        near = a.volume + wp.uint64(4) * wp.uint64(j * stride[0] + int(left) * stride[1])
        near -= wp.uint64(4)
        far = near + wp.uint64(4 * stride[1])
        rise = _in_plane(rays.rise, t)
        # Heights are counted from the slice nz // 2, which keeps their rounding small.
        lowest = fma(r, rise, _in_plane(rays.height, t) - centred(a.nz // 2, a.nz))
        step = rise * float(a.tile_height)
        after = Stack()
        for k in range(wp.static(per_thread)):
            z = fma(float(k), step, lowest)
            whole = floored(z)
            # Anything below or above the grid becomes the two zeros above it.
            cell = wp.min(wp.uint32(rounded_integer(whole) + a.nz // 2 + 1), wp.uint32(a.nz + 1))
            lower = fma(weights[0], load_tap(near, cell, 0), weights[1] * load_tap(far, cell, 0))
            upper = fma(weights[0], load_tap(near, cell, 1), weights[1] * load_tap(far, cell, 1))
            after[k] = fma(z - (whole - rounder(whole)), upper - lower, before[k] + lower)
        return after

    prefetch = prefetcher(mode)

    @wp.func(inline=True)
    def prefetch_plane(a: Marching, rays: ColumnRays, j: int, r: float) -> None:
        size = ordered(wp.vec3i(a.nx, a.ny, 0), rays.axis)
        stride = ordered(wp.vec3i(a.x_stride, a.y_stride, 0), rays.axis)
        t = centred(j, size[0])
        left = wp.clamp(int(_in_plane(rays.aside, t) - centred(0, size[1]) + 0.5), 0, size[1] - 1)
        z = wp.clamp(
            int(fma(r, _in_plane(rays.rise, t), _in_plane(rays.height, t) - centred(0, a.nz))),
            0,
            a.nz,
        )
        prefetch(
            a.volume + wp.uint64(4) * wp.uint64(wp.uint32(j * stride[0] + left * stride[1] + z))
        )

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

    @kernel("project_upright", Marching, launch_bounds=(threads, blocks))
    def project_upright(batch: Marching) -> None:
        a, item = select(batch, batch.first + wp.tid())
        if halted(a.status) or any_tilted(a.tilted_views):
            return
        views, band, tile_column = block_tile(a, item // block_size())
        line = item % block_size() // a.tile_height
        view = views * a.tile_views + line // a.tile_width
        column = tile_column * a.tile_width + line % a.tile_width
        first_row = band * a.tile_height * per_thread + item % a.tile_height
        if view >= a.views or column >= a.columns or first_row >= a.rows:
            return
        c = centred(column, a.columns)
        rays = _column_rays(a.table, view, c)
        planes = planes_crossed(a, rays)
        total = Total()
        for run in range(planes[0], planes[1], _PLANES_PER_RUN):
            part = Stack()
            for j in range(run, wp.min(run + _PLANES_PER_RUN, planes[1])):
                if wp.static(mode > 0):
                    prefetch_plane(
                        a,
                        rays,
                        wp.min(j + ahead, planes[1] - 1),
                        centred(first_row + item % per_thread * a.tile_height, a.rows),
                    )
                part = add_plane(a, part, rays, j, centred(first_row, a.rows))
            total += Total(part)
        sides = wp.vec3(wp.vec3d(a.dx, a.dy, a.dz))
        for k in range(wp.static(per_thread)):
            row = first_row + k * a.tile_height
            if row < a.rows:
                d = at_pixel(a.table, view, DIRECTION, c, centred(row, a.rows))
                integral = total[k] * (wp.float64(sample_spacing(d, sides)) * a.unit)
                at = wp.int64((view * a.rows + row) * a.columns + column)
                raise_flags(a.status, wp.where(store(a.projections, at, integral), 0, a.flag))

    return project_upright


@cache
def _resampler(slices: int) -> Any:
    """Make the function that gathers a detector column onto voxels that lie above each other."""
    Stack = wp.types.vector(slices, wp.float32)

    @wp.func(inline=True)
    def two_rows(pixels: wp.uint64, end: int, first: float, step: float, rise: float) -> Stack:
        """Gather the rows on either side of each voxel, which is enough if ``rise`` is 1 or more.

        The voxels lie at the rows first + k·step. The rows are ``rise`` slices apart.
        """
        values = Stack()
        for k in range(wp.static(slices)):
            place = fma(float(k), step, first)
            whole = floored(place)
            fraction = place - (whole - rounder(whole))
            row = wp.min(wp.uint32(rounded_integer(whole)), wp.uint32(end))
            below = saturated(fma(-fraction, rise, 1.0)) * load_tap(pixels, row, 0)
            above = saturated(fma(fraction, rise, 1.0 - rise))
            values[k] = fma(above, load_tap(pixels, row, 1), below)
        return values

    @wp.func(inline=True)
    def three_rows(pixels: wp.uint64, end: int, first: float, step: float, rise: float) -> Stack:
        """Gather the nearest row and its neighbours, which is enough if ``rise`` is 2/3 or more."""
        values = Stack()
        for k in range(wp.static(slices)):
            place = fma(float(k), step, first - 1.0)
            whole = place + rounder(place)
            offset = place - (whole - rounder(whole))
            row = wp.min(wp.uint32(rounded_integer(whole)), wp.uint32(end))
            total = saturated(fma(-offset, rise, 1.0 - rise)) * load_tap(pixels, row, 0)
            total = fma(fma(-wp.abs(offset), rise, 1.0), load_tap(pixels, row, 1), total)
            above = saturated(fma(offset, rise, 1.0 - rise))
            values[k] = fma(above, load_tap(pixels, row, 2), total)
        return values

    @wp.func(inline=True)
    def many_rows(pixels: wp.uint64, end: int, first: float, step: float, rise: float) -> Stack:
        """Gather as many rows as each voxel covers, two at a time."""
        values = Stack()
        reach = quotient(1.0, rise)
        for k in range(wp.static(slices)):
            place = fma(float(k), step, first + 1.0 - reach)
            whole = floored(place)
            offset = fma(whole - rounder(whole) - place + 1.0, rise, -1.0)
            row = rounded_integer(whole)
            total = float(0.0)
            skip = float(0.0)
            while skip < 2.0 * reach:
                clamped = wp.min(wp.uint32(row), wp.uint32(end))
                for tap in range(2):
                    weight = hat(fma(skip + float(tap), rise, offset))
                    total = fma(weight, load_tap(pixels, clamped, tap), total)
                row += 2
                skip += 2.0
            values[k] = total
        return values

    @wp.func(inline=True)
    def resample(a: Gathering, pixels: wp.uint64, rays: ColumnRays, t: float, z: float) -> Stack:
        """Return Σ hat(ray's z − voxel's z)·pixel in plane t, for voxels from the height z up."""
        rise = _in_plane(rays.rise, t)
        per_slice = quotient(1.0, rise)
        middle_row = float(BORDER) - centred(0, a.rows)
        first = fma(z - _in_plane(rays.height, t), per_slice, middle_row)
        step = per_slice * float(a.lanes)
        # Anything below or above the detector becomes the zeros above it.
        end = a.rows + BORDER
        if wp.abs(rise) >= 1.0:
            return two_rows(pixels, end, first, step, wp.abs(rise))
        if wp.abs(per_slice) <= 1.5:
            return three_rows(pixels, end, first, step, wp.abs(rise))
        return many_rows(pixels, end, first, step, wp.abs(rise))

    return resample


@cache
def backproject_kernel(
    side: int,
    slices: int,
    planar: bool,
    accumulate: bool,
    batched: bool = False,
    blocks: int = 2,
    mode: int = 0,
    gap: int = 8,
) -> Kernel:
    """Make the adjoint, in which a thread takes side × side × slices voxels.

    Two neighbours in a plane share what is gathered from a column that passes between them.
    ``planar`` is for a fan beam, which has one slice and one detector row.
    """
    store_voxel = footprints.voxel_storer(accumulate)
    select, resample = footprints.element_selector(batched), _resampler(slices)
    Stack = wp.types.vector(slices, wp.float32)
    Patch = wp.types.vector(side * side * slices, wp.float32)
    Total, add_run = footprints.totals_in_memory(side * side * slices)
    half = (side - 1) / 2

    @wp.func_native(f"""
        #pragma unroll
        for (int k = 0; k < {slices}; ++k)
            sums.c[cell * {slices} + k] = fmaf(weight, values.c[k], sums.c[cell * {slices} + k]);
    """)
    def add_to_cell(sums: wp.ref[Patch], cell: int, weight: float, values: Stack) -> None: ...

    @wp.func(inline=True)
    def add_column(a: Gathering, before: Patch, view: int, column: int, q: wp.vec3) -> Patch:
        """Add one detector column's contribution to the thread's voxels, the first of them at q."""
        rays = _column_rays(a.table, view, centred(column, a.columns))
        corner = ordered(q, rays.axis)
        pixels = (
            a.scaled + wp.uint64(view) * a.view_step + wp.uint64(column) * wp.uint64(4 * a.pitch)
        )
        sums = Patch(before)
        for plane in range(wp.static(side)):
            t = corner[0] + float(plane)
            offset = _in_plane(rays.aside, t) - corner[1]
            if wp.abs(offset - half) < half + 1.0:
                if wp.static(planar):
                    values = Stack(load_tap(pixels, wp.uint32(0), 0))
                else:
                    values = resample(a, pixels, rays, t, q[2])
                for i in range(wp.static(side)):
                    weight = hat(offset - float(i))
                    if wp.static(i == plane):
                        add_to_cell(sums, i * side + i, weight, values)
                    elif rays.axis == 0:
                        add_to_cell(sums, i * side + plane, weight, values)
                    else:
                        add_to_cell(sums, plane * side + i, weight, values)
        return sums

    @wp.func(inline=True)
    def columns_near(a: Gathering, view: int, middle: wp.vec3) -> wp.vec2i:
        u, grad_u = camera(a.table, view, 0, middle)
        w, grad_w = camera(a.table, view, 2, middle)
        to_voxel = middle - view_row(a.table, view, SOURCE)
        excluded = excluded_axes(wp.vec3(to_voxel[0], to_voxel[1], 0.0), 2.0 + 2.0 * half)
        excluded[2] = EXCLUDED
        return footprint_range(u, grad_u, w, grad_w, excluded, a.columns, half)

    prefetch = prefetcher(mode)

    @wp.func(inline=True)
    def prefetch_view(
        a: Gathering, view: int, columns: wp.vec2i, bottom: wp.vec3, lane: int
    ) -> None:
        v, grad_v = camera(a.table, view, 1, bottom)
        w, _grad_w = camera(a.table, view, 2, bottom)
        ends = wp.vec2(v, fma(float(slices * a.lanes), grad_v[2], v)) * quotient(1.0, w)
        middle_row = float(BORDER) - centred(0, a.rows)
        first = int(wp.max(wp.min(ends) + middle_row - 2.0, 0.0))
        stop = int(wp.min(wp.max(ends) + middle_row + 8.0, float(a.pitch)))
        for row in range(first + gap * lane, stop, gap * a.lanes):
            address = (
                a.scaled
                + wp.uint64(view) * a.view_step
                + wp.uint64(4 * (columns[0] * a.pitch + row))
            )
            for _column in range(columns[0], columns[1] + 1):
                prefetch(address)
                address += wp.uint64(4 * a.pitch)

    @kernel("backproject_upright", Gathering, launch_bounds=(256, blocks))
    def backproject_upright(batch: Gathering) -> None:
        a, item = select(batch, batch.first + wp.tid())
        if halted(a.status) or any_tilted(a.tilted_views):
            return
        at = first_voxel(a, item, side, slices)
        if at[0] >= a.nx or at[1] >= a.ny or at[2] >= a.nz:
            return
        q = wp.vec3(centred(at[0], a.nx), centred(at[1], a.ny), centred(at[2], a.nz))
        total = Total()
        middle = q + wp.vec3(half, half, 0.0)
        lane = item % a.lanes
        coming = columns_near(a, 0, middle)
        for run in range(0, a.views, VIEWS_PER_RUN):
            part = Patch()
            for view in range(run, wp.min(run + VIEWS_PER_RUN, a.views)):
                columns = wp.vec2i(coming)
                if view + 1 < a.views:
                    coming = columns_near(a, view + 1, middle)
                    if wp.static(mode > 0):
                        prefetch_view(
                            a, view + 1, coming, middle - wp.vec3(0.0, 0.0, float(lane)), lane
                        )
                        prefetch(
                            a.table
                            + wp.uint64(160 * wp.min(view + 2, a.views - 1) + 32 * wp.min(lane, 4))
                        )
                for column in range(columns[0], columns[1] + 1):
                    part = add_column(a, part, view, column, q)
            add_run(total, part)
        for cell in range(wp.static(side * side)):
            for k in range(a.slices_per_thread):
                voxel = at + wp.vec3i(cell % side, cell // side, k * a.lanes)
                store_voxel(a, voxel, total[cell * slices + k])

    return backproject_upright
