"""The adjoint of Joseph's projector for upright views, which ``column_rays`` describes.

It reads a copy of the projections in which each detector column is a contiguous *line*. A thread
takes a *patch* of voxels that is tall, so that it finds a column's horizontal weights only once.
"""

import math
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
from xraygrad_kernels.projection import footprints
from xraygrad_kernels.projection.column_rays import (
    STORED_SIZE,
    ColumnRays,
    column_rays,
    in_plane,
    load_column_rays,
)
from xraygrad_kernels.projection.footprints import (
    EXCLUDED,
    VIEWS_PER_RUN,
    Gathering,
    camera,
    excluded_axes,
    first_voxel,
    footprint_range,
)
from xraygrad_kernels.projection.ray_copies import BORDER, load_tap
from xraygrad_kernels.projection.ray_march import ordered
from xraygrad_kernels.projection.ray_table import (
    SOURCE,
    any_tilted,
    view_row,
)
from xraygrad_kernels.runtime.build import Kernel, kernel, per_backend
from xraygrad_kernels.runtime.status import halted
from xraygrad_kernels.runtime.warp_internals import component_shape

#: The threads in a block. Three small blocks leave enough registers for a patch and its loads.
THREADS = 128


@cache
def _totals_in_memory(Sums: Any) -> tuple[Any, Any]:
    """Make the type of a thread's float64 totals, and the function that adds a run's sums to them.

    They are seldom needed. An index that the compiler cannot foresee keeps them in local memory,
    which leaves the registers free.
    """
    count = math.prod(component_shape(Sums))
    Totals = wp.types.vector(count, wp.float64)

    @wp.func_native(f"""
        int zero = 0;
        {per_backend('asm volatile("" : "+r"(zero));', "")}
        #pragma unroll
        for (int k = 0; k < {count}; ++k) totals.c[zero + k] += ((const float*)&sums)[k];
    """)
    def add_run(totals: wp.ref[Totals], sums: Sums) -> None: ...

    return Totals, add_run


@wp.struct
class Crossing:
    """Where a detector column's rays cross a plane, as a thread's voxels in that plane see it."""

    pixels: wp.uint64  # the address of the column's border
    end: int  # the index of the zeros above the column, which stand for any row off the detector
    origin: int  # the index of a row near the middle; counting from it keeps the rounding small
    first: float  # the row that is level with the first slice
    step: float  # the change in that from one of the thread's slices to the next
    rise: float  # the spacing of the rows, in slices
    reach: float  # 1 over that: how many rows lie within a slice on either side


@wp.func(inline=True)
def _two_rows(c: Crossing, k: int) -> float:
    """Gather the rows on either side of slice k, which is enough if ``rise`` is 1 or more."""
    place = fma(float(k), c.step, c.first)
    whole = floored(place)
    fraction = place - (whole - rounder(whole))
    row = wp.min(wp.uint32(rounded_integer(whole) + c.origin), wp.uint32(c.end))
    below = saturated(fma(fraction, -c.rise, 1.0)) * load_tap(c.pixels, row, 0)
    return fma(saturated(fma(fraction, c.rise, 1.0 - c.rise)), load_tap(c.pixels, row, 1), below)


@wp.func(inline=True)
def _three_rows(c: Crossing, k: int) -> float:
    """Gather the nearest row and its neighbours, which is enough if ``rise`` is 2/3 or more."""
    place = fma(float(k), c.step, c.first - 1.0)
    whole = place + rounder(place)
    offset = place - (whole - rounder(whole))
    row = wp.min(wp.uint32(rounded_integer(whole) + c.origin), wp.uint32(c.end))
    total = saturated(fma(offset, -c.rise, 1.0 - c.rise)) * load_tap(c.pixels, row, 0)
    total = fma(fma(wp.abs(offset), -c.rise, 1.0), load_tap(c.pixels, row, 1), total)
    return fma(saturated(fma(offset, c.rise, 1.0 - c.rise)), load_tap(c.pixels, row, 2), total)


@wp.func(inline=True)
def _many_rows(c: Crossing, k: int) -> float:
    """Gather as many rows as slice k covers, two at a time."""
    place = fma(float(k), c.step, c.first + 1.0 - c.reach)
    whole = floored(place)
    offset = fma(whole - rounder(whole) - place + 1.0, c.rise, -1.0)
    row = rounded_integer(whole) + c.origin
    total = float(0.0)
    skip = float(0.0)
    while skip < 2.0 * c.reach:
        clamped = wp.min(wp.uint32(row), wp.uint32(c.end))
        for tap in range(2):
            weight = hat(fma(skip + float(tap), c.rise, offset))
            total = fma(weight, load_tap(c.pixels, clamped, tap), total)
        row += 2
        skip += 2.0
    return total


@wp.func(inline=True)
def _only_row(c: Crossing, k: int) -> float:
    """Return the one pixel of a fan beam's column."""
    return load_tap(c.pixels, wp.uint32(0), 0)


@cache
def _plane_adder(side: int, slices: int, planar: bool) -> Any:
    """Make the function that adds a detector column to the side × slices voxels of one plane."""
    Plane = wp.types.vector(side * slices, wp.float32)

    def adder(gather: Any) -> Any:
        @wp.func(inline=True)
        def add(before: Plane, c: Crossing, offset: float) -> Plane:
            after = Plane()
            for k in range(wp.static(slices)):
                value = gather(c, k)
                for i in range(wp.static(side)):
                    at = i * slices + k
                    after[at] = fma(hat(offset - float(i)), value, before[at])
            return after

        return add

    add_one, add_two, add_three, add_many = map(
        adder, (_only_row, _two_rows, _three_rows, _many_rows)
    )

    @wp.func(inline=True)
    def add_to_plane(
        a: Gathering, before: Plane, line: wp.uint64, rays: ColumnRays, corner: wp.vec3
    ) -> Plane:
        """Add Σ weight·pixel to each voxel. ``corner`` is the first one's ordered position."""
        offset = in_plane(rays.aside, corner[0]) - corner[1]
        if wp.abs(offset - wp.static((side - 1) / 2)) >= wp.static((side + 1) / 2):
            return before
        if wp.static(planar):
            return add_one(before, Crossing(line, 0, 0, 0.0, 0.0, 0.0, 0.0), offset)
        else:
            rise = in_plane(rays.rise, corner[0])
            per_slice = quotient(1.0, rise)
            per_slice = fma(fma(-rise, per_slice, 1.0), per_slice, per_slice)  # Newton's last bit
            first = fma(corner[2] - in_plane(rays.height, corner[0]), per_slice, a.middle_row)
            pixels = line + wp.uint64(4 * STORED_SIZE)
            step = per_slice * float(a.lanes)
            end = BORDER + a.rows
            origin = BORDER + a.rows // 2
            c = Crossing(pixels, end, origin, first, step, wp.abs(rise), wp.abs(per_slice))
            if c.rise >= 1.0:
                return add_two(before, c, offset)
            if c.reach <= 1.5:
                return add_three(before, c, offset)
            return add_many(before, c, offset)

    return add_to_plane


@wp.func(inline=True)
def _line_address(a: Gathering, view: int, column: int) -> wp.uint64:
    """Return the address of a detector column in the copy of the projections."""
    return a.scaled + wp.uint64(view) * a.view_step + wp.uint64(column) * wp.uint64(4 * a.pitch)


@wp.func(inline=True)
def _columns_near(a: Gathering, view: int, corner: wp.vec3, half: float) -> wp.vec2i:
    """Return the first and last column that may touch a patch, whose voxels span 2·half."""
    middle = corner + wp.vec3(half, half, 0.0)
    u, grad_u = camera(a.table, view, 0, middle)
    w, grad_w = camera(a.table, view, 2, middle)
    to_voxel = middle - view_row(a.table, view, SOURCE)
    excluded = excluded_axes(wp.vec3(to_voxel[0], to_voxel[1], 0.0), 2.0 + 2.0 * half)
    excluded[2] = EXCLUDED
    return footprint_range(u, grad_u, w, grad_w, excluded, a.columns, half)


@wp.func(inline=True)
def _part_of_line(a: Gathering, view: int, bottom: wp.vec3, slices: int) -> wp.vec2i:
    """Estimate the range of a line that these slices read, in a run of views from this one on."""
    v, grad_v = camera(a.table, view, 1, bottom)
    w, _grad_w = camera(a.table, view, 2, bottom)
    ends = wp.vec2(v, fma(float(slices), grad_v[2], v)) * quotient(1.0, w)
    middle = float(STORED_SIZE + BORDER + a.rows // 2)
    margin = 0.15 * wp.max(wp.abs(ends)) + float(2 * STORED_SIZE)
    first = wp.clamp(middle + wp.min(ends) - margin, 0.0, float(a.pitch))
    stop = wp.clamp(middle + wp.max(ends) + margin, 0.0, float(a.pitch))
    return wp.vec2i(int(first) // 4 * 4, int(stop) // 4 * 4)


@wp.func_native("""
    #if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    if (first < stop)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
            :: "l"(line + 4 * first), "r"(4 * (stop - first)));
    #endif
""")
def _prefetch(line: wp.uint64, first: int, stop: int) -> None:
    """Ask for a part of a line, between multiples of 4, if the GPU has an instruction for that."""


@cache
def backproject_kernel(
    side: int, slices: int, planar: bool, accumulate: bool, batched: bool = False
) -> Kernel:
    """Make the adjoint, in which a thread takes a patch of side × side × slices voxels.

    The side is 1 or 2. Two neighbours in a plane share what is gathered from a column that passes
    between them. ``planar`` is for a fan beam, which has one slice and one detector row.
    """
    store_voxel, select = footprints.voxel_storer(accumulate), footprints.element_selector(batched)
    add_to_plane = _plane_adder(side, slices, planar)
    #: A row holds one plane of the driving axis, so the patch is transposed when that changes.
    Patch = wp.types.matrix((side, side * slices), wp.float32)
    Total, add_run = _totals_in_memory(Patch)

    # The empty asm keeps this behind a branch. The compiler would select at every column instead.
    @wp.func_native(f"""
        {per_backend('asm volatile("");', "")}
        #pragma unroll
        for (int k = 0; k < {slices * (side - 1)}; ++k) {{
            const float other = sums.data[0][{slices} + k];
            sums.data[0][{slices} + k] = sums.data[{side - 1}][k];
            sums.data[{side - 1}][k] = other;
        }}
    """)
    def transpose(sums: wp.ref[Patch]) -> None: ...

    @wp.func(inline=True)
    def sum_run(a: Gathering, run: int, q: wp.vec3, lane: int) -> Patch:
        """Return the sums of a run of views, with a row for each y. The first voxel is at q."""
        sums = Patch()
        axis = int(1)
        ahead = _part_of_line(a, run, q - wp.vec3(0.0, 0.0, float(lane)), slices * a.lanes)
        coming = _columns_near(a, run, q, wp.static((side - 1) / 2))
        for view in range(run, wp.min(run + VIEWS_PER_RUN, a.views)):
            columns = wp.vec2i(coming)
            following = wp.min(view + 1, a.views - 1)
            coming = _columns_near(a, following, q, wp.static((side - 1) / 2))
            if wp.static(not planar):
                if coming[0] + lane <= coming[1]:
                    _prefetch(_line_address(a, following, coming[0] + lane), ahead[0], ahead[1])
            for column in range(columns[0], columns[1] + 1):
                line = _line_address(a, view, column)
                if wp.static(planar):
                    rays = column_rays(a.table, view, centred(column, a.columns))
                else:
                    rays = load_column_rays(line)
                if rays.axis != axis:
                    transpose(sums)
                axis = rays.axis
                for plane in range(wp.static(side)):
                    corner = ordered(q, rays.axis & 1) + wp.vec3(float(plane), 0.0, 0.0)
                    sums[plane] = add_to_plane(a, sums[plane], line, rays, corner)
        if axis == 0:
            transpose(sums)
        return sums

    @kernel("backproject_upright", Gathering, launch_bounds=(THREADS, 3))
    def backproject_upright(batch: Gathering) -> None:
        a, item = select(batch, batch.first + wp.tid())
        if halted(a.status) or any_tilted(a.tilted_views):
            return
        at = first_voxel(a, item, side, slices)
        if at[0] >= a.nx or at[1] >= a.ny or at[2] >= a.nz:
            return
        total = Total()
        for run in range(0, a.views, VIEWS_PER_RUN):
            add_run(total, sum_run(a, run, footprints.voxel_centre(a, at), item % a.lanes))
        for cell in range(wp.static(side * side)):
            for k in range(a.slices_per_thread):
                voxel = at + wp.vec3i(cell % side, cell // side, k * a.lanes)
                store_voxel(a, voxel, total[cell * slices + k])

    return backproject_upright
