"""The transpose of ``ray_march``: each voxel gathers from the rays that pass it, with no atomics.

Both kernels read projections that are scaled by each ray's step and stored with rows innermost.
One serves upright views, where a column of voxels shares its detector columns, and the other any.
Both are launched, and the table says which of them is to work.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import floored, fma, hat, quotient, rounded_integer, rounder
from xraygrad_kernels.projection.placement import EXTENT, centred
from xraygrad_kernels.projection.ray_march import crossing, ordered
from xraygrad_kernels.projection.ray_table import (
    CAMERA,
    DIRECTION,
    MOMENT,
    SOURCE,
    VIEW_ROWS,
    any_tilted,
    at_pixel,
    fastest_axis,
    step,
    step_length,
    view_row,
)
from xraygrad_kernels.projection.stacks import RUN, load_view
from xraygrad_kernels.runtime.build import Kernel, arguments, kernel, per_backend
from xraygrad_kernels.runtime.memory import loader, storer
from xraygrad_kernels.runtime.reduction import block_size
from xraygrad_kernels.runtime.status import halted, raise_flags

#: Zeros at each end of a detector column, which stand in for bounds checks.
BORDER = wp.constant(3)
_NEVER = wp.constant(1.0e30)
_load, _store = loader(wp.float32), storer(wp.float32, wp.float32, False)
_Arguments: Any = arguments(
    **EXTENT,
    **dict.fromkeys(("table", "tilted_views", "scaled", "volume"), wp.uint64),
    unit=wp.float64,
    height=wp.int32,  # of a column of ``scaled``
    lanes=wp.int32,  # a block's threads along z, y and x
    tall=wp.int32,
    wide=wp.int32,
    flag=wp.int32,
)


@wp.func_native(
    "const float* v = (const float*)column + row + tap;"
    + per_backend("return __ldg(v);", "return *v;")
)
def _reading(column: wp.uint64, row: wp.uint32, tap: int) -> float: ...


@cache
def rows_innermost_kernel() -> Kernel:
    """[view][row][column] to [view][column][row], in a border. Given a table, it scales by steps.

    A thread moves eight rows.
    """
    Arguments: Any = arguments(
        **dict.fromkeys(("source", "target", "table"), wp.uint64),
        **dict.fromkeys(("rows", "columns", "height"), wp.int32),
        **dict.fromkeys(("dx", "dy", "dz"), wp.float32),
    )

    @kernel("swap", Arguments)
    def swap(a: Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items or halted(a.status):
            return
        bands = (a.height + 7) // 8
        column = item % a.columns
        view = item // a.columns // bands
        top = item // a.columns % bands * 8
        for k in range(top, wp.min(top + 8, a.height)):
            row = k - (a.height - a.rows) // 2
            value = float(0.0)
            if row >= 0 and row < a.rows:
                value = _load(a.source, wp.int64((view * a.rows + row) * a.columns + column))
                if a.table != wp.uint64(0):
                    d = at_pixel(
                        a.table, view, DIRECTION, centred(column, a.columns), centred(row, a.rows)
                    )
                    value *= step_length(d, wp.vec3(a.dx, a.dy, a.dz))
            at = wp.int64(view * a.columns + column) * wp.int64(a.height) + wp.int64(k)
            _store(a.target, at, value)

    return swap


@wp.func
def _first_voxel(a: _Arguments, item: int, per_thread: int) -> wp.vec3i:
    """A thread's (x, y, z); its other voxels lie ``lanes`` slices apart."""
    across = (a.nx + a.wide - 1) // a.wide
    down = (a.ny + a.tall - 1) // a.tall
    tile = item // block_size()
    within = item % block_size() // a.lanes
    x = tile % across * a.wide + within % a.wide
    y = tile // across % down * a.tall + within // a.wide
    return wp.vec3i(x, y, tile // across // down * a.lanes * per_thread + item % a.lanes)


@wp.func
def _column(a: _Arguments, view: int, column: int) -> wp.uint64:
    return a.scaled + wp.uint64(view * a.columns + column) * wp.uint64(4 * a.height)


@wp.func
def _camera(a: _Arguments, view: int, k: int, q: wp.vec3) -> tuple[float, wp.vec3]:
    """One of column·w, row·w and w at a point, and its gradient."""
    c = load_view(a.table, view * VIEW_ROWS + CAMERA + k)
    return fma(c[0], q[0], fma(c[1], q[1], fma(c[2], q[2], c[3]))), wp.vec3(c[0], c[1], c[2])


@wp.func
def _may_step(to_voxel: wp.vec3) -> wp.vec3:
    """0 for each axis along which a ray near a voxel may step, and ``_NEVER`` for the rest."""
    size = wp.abs(to_voxel)
    least = fma(wp.max(size), 0.99999, -2.0)
    return wp.vec3(
        wp.where(size[0] >= least, 0.0, _NEVER),
        wp.where(size[1] >= least, 0.0, _NEVER),
        wp.where(size[2] >= least, 0.0, _NEVER),
    )


@wp.func
def _shadow(
    u: float, slope: wp.vec3, w: float, tilt: wp.vec3, may_step: wp.vec3, pixels: int
) -> wp.vec2i:
    """The first and last column (or row) whose rays may come within a voxel of a point."""
    middle = -centred(0, pixels)
    depth = wp.dot(wp.abs(tilt), wp.vec3(1.0))
    if w > 2.0 * depth:
        hit = quotient(u, w)
        sway = wp.abs(step(-hit, tilt, slope))
        reach = quotient(sway[0] + sway[1] + sway[2] - wp.min(sway + may_step), w - depth)
        first = wp.clamp(wp.ceil(hit + middle - reach), 0.0, float(pixels))
        last = wp.clamp(wp.floor(hit + middle + reach), -1.0, float(pixels - 1))
        return wp.vec2i(int(first), int(last))
    # Level with the source, a point casts its shadow everywhere or nowhere.
    if w > -depth and wp.abs(u) - wp.dot(wp.abs(slope), wp.vec3(1.0)) <= (middle + 1.0) * (
        w + depth
    ):
        return wp.vec2i(0, pixels - 1)
    return wp.vec2i(0, -1)


@cache
def _keeper(accumulate: bool) -> Any:
    store = storer(wp.float32, wp.float64, accumulate)

    @wp.func
    def keep(a: _Arguments, x: int, y: int, z: int, total: wp.float64) -> None:
        if z < a.nz:
            finite = store(a.volume, wp.int64((z * a.ny + y) * a.nx + x), total * a.unit)
            raise_flags(a.status, wp.where(finite, 0, a.flag))

    return keep


@cache
def tilted_kernel(accumulate: bool) -> Kernel:
    """One thread per voxel."""
    keep = _keeper(accumulate)

    @wp.func(inline=True)
    def along_one_axis(
        a: _Arguments, view: int, d: wp.mat33, miss: wp.mat33, axis: int, shadow: wp.vec4i
    ) -> float:
        """Where all the rays step alike. Rows come in threes, as those beyond weigh nothing."""
        terms = wp.mat33()  # a ray's speed, and its two misses times that
        for k in range(3):
            off = ordered(miss[k], axis)
            terms[k] = wp.vec3(ordered(d[k], axis)[0], off[1], off[2])
        total = float(0.0)
        row = int(shadow[2])
        while row <= shadow[3]:
            level = step(centred(row, a.rows), terms[2], terms[0])
            readings = _column(a, view, shadow[0])
            c = centred(shadow[0], a.columns)
            while c <= centred(shadow[1], a.columns):
                first = step(c, terms[1], level)
                for tap in range(BORDER):
                    ray = step(float(tap), terms[2], first)
                    rate = quotient(1.0, ray[0])
                    weight = hat(ray[1] * rate) * hat(ray[2] * rate)
                    total = fma(weight, _reading(readings, wp.uint32(row), BORDER + tap), total)
                readings += wp.uint64(4 * a.height)
                c += 1.0
            row += BORDER
        return total

    @wp.func
    def along_any_axis(
        a: _Arguments, view: int, d: wp.mat33, miss: wp.mat33, to_voxel: wp.vec3, shadow: wp.vec4i
    ) -> wp.float64:
        """Each ray chooses its axis as the projector has it do."""
        total = wp.float64(0)
        for column in range(shadow[0], shadow[1] + 1):
            level_d = step(centred(column, a.columns), d[1], d[0])
            level_miss = step(centred(column, a.columns), miss[1], miss[0])
            readings = _column(a, view, column)
            part = float(0.0)
            r = centred(shadow[2], a.rows)
            while r <= centred(shadow[3], a.rows):
                direction = step(r, d[2], level_d)
                axis = fastest_axis(direction)
                speed = ordered(direction, axis)[0]
                off = ordered(step(r, miss[2], level_miss), axis) * quotient(1.0, speed)
                if speed * ordered(to_voxel, axis)[0] > 0.0:
                    row = wp.uint32(r - centred(0, a.rows))
                    reading = _reading(readings, row, (a.height - a.rows) // 2)
                    part = fma(hat(off[1]) * hat(off[2]), reading, part)
                r += 1.0
            total += wp.float64(part)
        return total

    @wp.func(inline=True)
    def from_view(a: _Arguments, view: int, q: wp.vec3) -> wp.float64:
        u, per_u = _camera(a, view, 0, q)
        v, per_v = _camera(a, view, 1, q)
        w, tilt = _camera(a, view, 2, q)
        to_voxel = q - view_row(a.table, view, SOURCE)
        may_step = _may_step(to_voxel)
        columns = _shadow(u, per_u, w, tilt, may_step, a.columns)
        rows = _shadow(v, per_v, w, tilt, may_step, a.rows)
        shadow = wp.vec4i(columns[0], columns[1], rows[0], rows[1])
        d = wp.mat33()
        miss = wp.mat33()  # a ray's moment about the voxel
        for k in range(3):
            d[k] = view_row(a.table, view, DIRECTION + k)
            miss[k] = wp.cross(d[k], q) + view_row(a.table, view, MOMENT + k)
        alike = may_step[0] + may_step[1] + may_step[2] > 1.5 * _NEVER and a.height > a.rows
        if alike and w > wp.dot(wp.abs(tilt), wp.vec3(2.0)):
            return wp.float64(along_one_axis(a, view, d, miss, fastest_axis(to_voxel), shadow))
        return along_any_axis(a, view, d, miss, to_voxel, shadow) + wp.float64(w - w)  # or NaN

    @kernel("gather", _Arguments, launch_bounds=256)
    def gather(a: _Arguments) -> None:
        if halted(a.status) or not any_tilted(a.tilted_views):
            return
        at = _first_voxel(a, a.first + wp.tid(), 1)
        if at[0] >= a.nx or at[1] >= a.ny or at[2] >= a.nz:
            return
        q = wp.vec3(centred(at[0], a.nx), centred(at[1], a.ny), centred(at[2], a.nz))
        total = wp.float64(0)
        for view in range(a.views):
            total += from_view(a, view, q)
        keep(a, at[0], at[1], at[2], total)

    return gather


@cache
def upright_kernel(per_thread: int, planar: bool, accumulate: bool) -> Kernel:
    """One thread for several voxels above each other. A planar ray's row is its slice."""
    keep = _keeper(accumulate)
    Stack, Total = (wp.types.vector(per_thread, real) for real in (wp.float32, wp.float64))

    def resampler(taps: int) -> Any:
        @wp.func(inline=True)
        def resampled(
            before: Stack, weight: float, readings: wp.uint64, end: int, rows: wp.vec3, skip: int
        ) -> Stack:
            """Add a few rows to each voxel, after skipping some of those that reach it.

            ``rows`` has a number whose floor is the first voxel's first row, its change from one
            voxel to the next, and the slices between rows.
            """
            after = Stack()
            for k in range(wp.static(per_thread)):
                edge = fma(float(k), rows[1], rows[0])
                whole = floored(edge)
                past = edge - (whole - rounder(whole))
                row = wp.min(wp.uint32(rounded_integer(whole) + skip), wp.uint32(end))
                total = float(0.0)
                for tap in range(wp.static(taps)):
                    share = hat(fma(-past, rows[2], fma(float(skip + tap + 1), rows[2], -1.0)))
                    total = fma(share, _reading(readings, row, tap), total)
                after[k] = fma(weight, total, before[k])
            return after

        return resampled

    two_rows, three_rows = resampler(2), resampler(BORDER)

    @wp.func(inline=True)
    def add_view(a: _Arguments, before: Stack, view: int, q: wp.vec3) -> Stack:
        u, per_u = _camera(a, view, 0, q)
        w, tilt = _camera(a, view, 2, q)
        to_voxel = q - view_row(a.table, view, SOURCE)
        may_step = _may_step(wp.vec3(to_voxel[0], to_voxel[1], 0.0))
        columns = _shadow(u, per_u, w, tilt, wp.vec3(may_step[0], may_step[1], _NEVER), a.columns)
        sums = Stack(before)
        for column in range(columns[0], columns[1] + 1):
            c = centred(column, a.columns)
            d = step(c, view_row(a.table, view, DIRECTION + 1), view_row(a.table, view, DIRECTION))
            n = step(c, view_row(a.table, view, MOMENT + 1), view_row(a.table, view, MOMENT))
            axis = fastest_axis(wp.vec3(d[0], d[1], 0.0)) & 1
            along = ordered(d, axis)
            plane = ordered(q, axis)
            start = crossing(n, axis)
            rate = quotient(1.0, along[0])
            weight = hat(fma(fma(plane[0], along[1], start[0]), rate, -plane[1]))
            readings = _column(a, view, column)
            if wp.static(planar):
                sums[0] = fma(weight, _reading(readings, wp.uint32(0), 0), sums[0])
            elif weight > 0.0:
                # Row r meets this plane at a height of z + r·rise above the first voxel.
                z = fma(fma(plane[0], along[2], start[1]), rate, -q[2])
                lift = crossing(view_row(a.table, view, MOMENT + 2), axis)[1]
                rise = fma(plane[0], view_row(a.table, view, DIRECTION + 2)[2], lift) * rate
                per_slice = quotient(1.0, rise)
                reach = wp.abs(per_slice)
                edge = fma(-z, per_slice, float(BORDER + 1) - centred(0, a.rows) - reach)
                rows = wp.vec3(edge, per_slice * float(a.lanes), wp.abs(rise))
                if reach <= 1.0:
                    sums = two_rows(sums, weight, readings, a.rows + BORDER, rows, 0)
                elif reach <= 1.5:  # the loop below would take half as long again
                    sums = three_rows(sums, weight, readings, a.rows + BORDER, rows, 0)
                else:
                    skip = int(0)
                    while float(skip) < 2.0 * reach:
                        sums = three_rows(sums, weight, readings, a.rows + BORDER, rows, skip)
                        skip += BORDER
        return sums

    @kernel("gather_upright", _Arguments, launch_bounds=(256, 2))
    def gather_upright(a: _Arguments) -> None:
        if halted(a.status) or any_tilted(a.tilted_views):
            return
        at = _first_voxel(a, a.first + wp.tid(), per_thread)
        if at[0] >= a.nx or at[1] >= a.ny or at[2] >= a.nz:
            return
        q = wp.vec3(centred(at[0], a.nx), centred(at[1], a.ny), centred(at[2], a.nz))
        total = Total()
        for run in range(0, a.views, RUN):
            part = Stack()
            for view in range(run, wp.min(run + RUN, a.views)):
                part = add_view(a, part, view, q)
            total += Total(part)
        for k in range(wp.static(per_thread)):
            keep(a, at[0], at[1], at[2] + k * a.lanes, total[k])

    return gather_upright
