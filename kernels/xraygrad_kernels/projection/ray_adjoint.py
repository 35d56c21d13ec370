"""Backprojection as the exact adjoint of ``ray_march``, which is Joseph's method for any rays.

Each voxel gathers from the rays that pass near it, so there are no atomics. Those rays' pixels are
the voxel's *footprint* in a view. A first kernel multiplies the projections by each ray's sample
spacing and transposes them, so that a detector column is contiguous.

There are two gathering kernels. The faster needs every view to be upright (see ``ray_table``), so
that voxels above each other have the same detector columns. The other takes tilted views too. Both
are launched, and one returns at once, because only the device knows whether any view is tilted.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import floored, fma, hat, quotient, rounded_integer, rounder
from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection.placement import EXTENT
from xraygrad_kernels.projection.ray_march import crossing, ordered
from xraygrad_kernels.projection.ray_table import (
    CAMERA,
    DIRECTION,
    MOMENT,
    SOURCE,
    VIEW_ROWS,
    any_tilted,
    at_pixel,
    axpy,
    driving_axis,
    sample_spacing,
    view_row,
)
from xraygrad_kernels.projection.stacks import RUN, load_view
from xraygrad_kernels.runtime.build import Kernel, arguments, kernel, per_backend
from xraygrad_kernels.runtime.memory import load_float32, storer
from xraygrad_kernels.runtime.reduction import block_size
from xraygrad_kernels.runtime.status import halted, raise_flags

#: The number of zeros at each end of a detector column, which make bounds checks unnecessary.
BORDER = wp.constant(3)
#: Marks an axis that cannot be the driving axis. It is so large that no minimum picks it.
_EXCLUDED = wp.constant(1.0e30)
_store_float32 = storer(wp.float32, wp.float32, False)
#: The arrays of which each element of a batch may have its own.
_ARRAYS = ("table", "tilted_views", "scaled", "volume")
# table: float32, (views, VIEW_ROWS, 4), which ray_table describes.
# tilted_views: float64, (1,), the number of views that are not upright.
# scaled: float32, (views, columns, height), the projections times the sample spacing over the unit.
# volume: float32, (nz, ny, nx), the result, in the projections' unit times a length.
_Arguments: Any = arguments(
    **EXTENT,
    **dict.fromkeys(_ARRAYS, wp.uint64),
    # The bytes from one element of the batch to the next, or 0 for an array that they share.
    **{f"{name}_step": wp.uint64 for name in _ARRAYS},
    element_items=wp.int32,  # the work items that one element of the batch takes
    unit=wp.float64,  # the length of a voxel's longest side
    height=wp.int32,  # the rows, and both borders unless the rays are planar
    lanes=wp.int32,  # the number of a block's threads along z
    tile_height=wp.int32,  # along y
    tile_width=wp.int32,  # along x
    flag=wp.int32,
)


@cache
def _element_selector(batched: bool) -> Any:
    @wp.func(inline=True)
    def select(batch: _Arguments, item: int) -> tuple[_Arguments, int]:
        """Return the arguments of the item's element of the batch, and its number within that."""
        if wp.static(batched):
            element = wp.uint64(item // batch.element_items)
            a = batch
            a.table = batch.table + element * batch.table_step
            a.tilted_views = batch.tilted_views + element * batch.tilted_views_step
            a.scaled = batch.scaled + element * batch.scaled_step
            a.volume = batch.volume + element * batch.volume_step
            return a, item % batch.element_items
        else:
            return batch, item

    return select


@wp.func_native(
    "const float* v = (const float*)column + row + tap;"
    + per_backend("return __ldg(v);", "return *v;")
)
def _load_pixel(column: wp.uint64, row: wp.uint32, tap: int) -> float:
    """Load element row + tap of a detector column."""


@cache
def rows_innermost_kernel(repeats: bool = False) -> Kernel:
    """Make the kernel that swaps the last two axes of an array, and pads the new last axis.

    Given a ray table, it also multiplies by each ray's sample spacing. A thread moves eight rows.
    ``repeats`` lets the source or the table have fewer views than the target, which a batch shares.
    """
    # source: float32, (views, rows, columns). target: float32, (views, columns, height).
    # table is optional, and dx, dy and dz are a voxel's sides, divided by the longest.
    Arguments: Any = arguments(
        **dict.fromkeys(("source", "target", "table"), wp.uint64),
        **dict.fromkeys(("rows", "columns", "height", "source_views", "table_views"), wp.int32),
        **dict.fromkeys(("dx", "dy", "dz"), wp.float32),
    )

    @kernel("transpose", Arguments)
    def transpose(a: Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items or halted(a.status):
            return
        bands = (a.height + 7) // 8
        column = item % a.columns
        view = item // a.columns // bands
        source_view = view
        table_view = view
        if wp.static(repeats):
            source_view = view % a.source_views
            table_view = view % a.table_views
        top = item // a.columns % bands * 8
        for k in range(top, wp.min(top + 8, a.height)):
            row = k - (a.height - a.rows) // 2
            value = float(0.0)
            if row >= 0 and row < a.rows:
                index = (source_view * a.rows + row) * a.columns + column
                value = load_float32(a.source, wp.int64(index))
                if a.table != wp.uint64(0):
                    c = centred(column, a.columns)
                    d = at_pixel(a.table, table_view, DIRECTION, c, centred(row, a.rows))
                    value *= sample_spacing(d, wp.vec3(a.dx, a.dy, a.dz))
            at = wp.int64(view * a.columns + column) * wp.int64(a.height) + wp.int64(k)
            _store_float32(a.target, at, value)

    return transpose


@wp.func
def _first_voxel(a: _Arguments, item: int, per_thread: int) -> wp.vec3i:
    """Return the (x, y, z) of a thread's first voxel. Its others lie ``lanes`` slices apart."""
    across = (a.nx + a.tile_width - 1) // a.tile_width
    down = (a.ny + a.tile_height - 1) // a.tile_height
    tile = item // block_size()
    within = item % block_size() // a.lanes
    x = tile % across * a.tile_width + within % a.tile_width
    y = tile // across % down * a.tile_height + within // a.tile_width
    return wp.vec3i(x, y, tile // across // down * a.lanes * per_thread + item % a.lanes)


@wp.func
def _column_address(a: _Arguments, view: int, column: int) -> wp.uint64:
    return a.scaled + wp.uint64(view * a.columns + column) * wp.uint64(4 * a.height)


@wp.func
def _camera(a: _Arguments, view: int, k: int, q: wp.vec3) -> tuple[float, wp.vec3]:
    """Apply row k of a view's projection matrix to the point q. Also return the gradient in q."""
    c = load_view(a.table, view * VIEW_ROWS + CAMERA + k)
    return fma(c[0], q[0], fma(c[1], q[1], fma(c[2], q[2], c[3]))), wp.vec3(c[0], c[1], c[2])


@wp.func
def excluded_axes(to_voxel: wp.vec3) -> wp.vec3:
    """Return 0 for each axis that may drive a ray near a voxel, and ``_EXCLUDED`` for the rest.

    ``to_voxel`` runs from the source to the voxel.
    """
    size = wp.abs(to_voxel)
    least = fma(wp.max(size), 0.99999, -2.0)
    return wp.vec3(
        wp.where(size[0] >= least, 0.0, _EXCLUDED),
        wp.where(size[1] >= least, 0.0, _EXCLUDED),
        wp.where(size[2] >= least, 0.0, _EXCLUDED),
    )


@wp.func
def footprint_range(
    u: float, grad_u: wp.vec3, w: float, grad_w: wp.vec3, excluded: wp.vec3, size: int
) -> wp.vec2i:
    """Return the first and last column (or row) whose rays may pass within a voxel of a point.

    The point projects to u / w on a detector axis that has ``size`` pixels.
    """
    middle = -centred(0, size)
    w_change = wp.dot(wp.abs(grad_w), wp.vec3(1.0))
    if w > 2.0 * w_change:
        hit = quotient(u, w)
        # A voxel's width along each axis moves the hit by shift / w. A ray is sampled in the
        # voxel's own plane, so its driving axis does not count.
        shift = wp.abs(axpy(-hit, grad_w, grad_u))
        reach = quotient(shift[0] + shift[1] + shift[2] - wp.min(shift + excluded), w - w_change)
        first = wp.clamp(wp.ceil(hit + middle - reach), 0.0, float(size))
        last = wp.clamp(wp.floor(hit + middle + reach), -1.0, float(size - 1))
        return wp.vec2i(int(first), int(last))
    # A voxel in the plane of the source may be seen by any pixel, or else by none. It reaches 1.5
    # here, because a sample half a voxel behind the source still counts.
    if w > -1.5 * w_change:
        least_u = wp.abs(u) - wp.dot(wp.abs(grad_u), wp.vec3(1.5))
        if least_u <= (middle + 1.0) * (w + 1.5 * w_change):
            return wp.vec2i(0, size - 1)
    return wp.vec2i(0, -1)


@cache
def _voxel_storer(accumulate: bool) -> Any:
    store = storer(wp.float32, wp.float64, accumulate)

    @wp.func
    def store_voxel(a: _Arguments, x: int, y: int, z: int, total: wp.float64) -> None:
        if z < a.nz:
            finite = store(a.volume, wp.int64((z * a.ny + y) * a.nx + x), total * a.unit)
            raise_flags(a.status, wp.where(finite, 0, a.flag))

    return store_voxel


@cache
def tilted_kernel(accumulate: bool, batched: bool = False) -> Kernel:
    """Make the backprojector for any views, which takes one thread for each voxel."""
    store_voxel, select = _voxel_storer(accumulate), _element_selector(batched)

    @wp.func(inline=True)
    def along_one_axis(
        a: _Arguments, view: int, d: wp.mat33, moment: wp.mat33, axis: int, footprint: wp.vec4i
    ) -> float:
        """Sum over a footprint whose rays all have the same driving axis.

        Rows are taken three at a time with no test, since any beyond the footprint have weight 0.
        """
        # Each row has d along the axis, then the ray's two offsets from the voxel times that.
        terms = wp.mat33()
        for k in range(3):
            m = ordered(moment[k], axis)
            terms[k] = wp.vec3(ordered(d[k], axis)[0], m[1], m[2])
        total = float(0.0)
        row = int(footprint[2])
        while row <= footprint[3]:
            in_row = axpy(centred(row, a.rows), terms[2], terms[0])
            pixels = _column_address(a, view, footprint[0])
            c = centred(footprint[0], a.columns)
            while c <= centred(footprint[1], a.columns):
                first = axpy(c, terms[1], in_row)
                for tap in range(BORDER):
                    ray = axpy(float(tap), terms[2], first)
                    inverse = quotient(1.0, ray[0])
                    weight = hat(ray[1] * inverse) * hat(ray[2] * inverse)
                    total = fma(weight, _load_pixel(pixels, wp.uint32(row), BORDER + tap), total)
                pixels += wp.uint64(4 * a.height)
                c += 1.0
            row += BORDER
        return total

    @wp.func
    def along_any_axis(
        a: _Arguments,
        view: int,
        d: wp.mat33,
        moment: wp.mat33,
        to_voxel: wp.vec3,
        footprint: wp.vec4i,
    ) -> wp.float64:
        """Sum over a footprint in which each ray has its own driving axis, as in the projector."""
        total = wp.float64(0)
        for column in range(footprint[0], footprint[1] + 1):
            column_d = axpy(centred(column, a.columns), d[1], d[0])
            column_moment = axpy(centred(column, a.columns), moment[1], moment[0])
            pixels = _column_address(a, view, column)
            part = float(0.0)
            r = centred(footprint[2], a.rows)
            while r <= centred(footprint[3], a.rows):
                direction = axpy(r, d[2], column_d)
                axis = driving_axis(direction)
                driving = ordered(direction, axis)[0]
                offset = ordered(axpy(r, moment[2], column_moment), axis) * quotient(1.0, driving)
                ahead = wp.sign(driving) * ordered(to_voxel, axis)[0] + 0.5  # of the source
                if ahead > 0.0:
                    row = wp.uint32(r - centred(0, a.rows))
                    value = _load_pixel(pixels, row, (a.height - a.rows) // 2)
                    part = fma(hat(offset[1]) * hat(offset[2]), value * wp.min(ahead, 1.0), part)
                r += 1.0
            total += wp.float64(part)
        return total

    @wp.func(inline=True)
    def from_view(a: _Arguments, view: int, q: wp.vec3) -> wp.float64:
        """Return one view's contribution to the voxel at q."""
        u, grad_u = _camera(a, view, 0, q)
        v, grad_v = _camera(a, view, 1, q)
        w, grad_w = _camera(a, view, 2, q)
        to_voxel = q - view_row(a.table, view, SOURCE)
        excluded = excluded_axes(to_voxel)
        columns = footprint_range(u, grad_u, w, grad_w, excluded, a.columns)
        rows = footprint_range(v, grad_v, w, grad_w, excluded, a.rows)
        footprint = wp.vec4i(columns[0], columns[1], rows[0], rows[1])
        d = wp.mat33()
        moment = wp.mat33()  # about the voxel, with rows as in the table
        for k in range(3):
            d[k] = view_row(a.table, view, DIRECTION + k)
            moment[k] = wp.cross(d[k], q) + view_row(a.table, view, MOMENT + k)
        one_axis = excluded[0] + excluded[1] + excluded[2] > 1.5 * _EXCLUDED and a.height > a.rows
        if one_axis and w > wp.dot(wp.abs(grad_w), wp.vec3(2.0)):
            return wp.float64(along_one_axis(a, view, d, moment, driving_axis(to_voxel), footprint))
        # w - w is 0, or NaN for a degenerate view.
        return along_any_axis(a, view, d, moment, to_voxel, footprint) + wp.float64(w - w)

    @kernel("backproject_tilted", _Arguments, launch_bounds=256)
    def backproject_tilted(batch: _Arguments) -> None:
        a, item = select(batch, batch.first + wp.tid())
        if halted(a.status) or not any_tilted(a.tilted_views):
            return
        at = _first_voxel(a, item, 1)
        if at[0] >= a.nx or at[1] >= a.ny or at[2] >= a.nz:
            return
        q = wp.vec3(centred(at[0], a.nx), centred(at[1], a.ny), centred(at[2], a.nz))
        total = wp.float64(0)
        for view in range(a.views):
            total += from_view(a, view, q)
        store_voxel(a, at[0], at[1], at[2], total)

    return backproject_tilted


@cache
def upright_kernel(
    per_thread: int, planar: bool, accumulate: bool, batched: bool = False
) -> Kernel:
    """Make the backprojector for upright views, in which a thread takes voxels above each other.

    ``planar`` is for a fan beam, which has one slice and one detector row.
    """
    store_voxel, select = _voxel_storer(accumulate), _element_selector(batched)
    Stack, Total = (wp.types.vector(per_thread, real) for real in (wp.float32, wp.float64))

    def row_adder(taps: int) -> Any:
        @wp.func(inline=True)
        def add_rows(
            before: Stack, weight: float, pixels: wp.uint64, end: int, rows: wp.vec3, skip: int
        ) -> Stack:
            """Add ``taps`` rows of a column to each voxel, after skipping its first ``skip`` rows.

            The floor of ``rows[0]`` is the first voxel's first row, and ``rows[1]`` is the change
            in that from one voxel to the next. ``rows[2]`` is the spacing of the rows, in slices.
            """
            after = Stack()
            for k in range(wp.static(per_thread)):
                edge = fma(float(k), rows[1], rows[0])
                whole = floored(edge)
                fraction = edge - (whole - rounder(whole))
                row = wp.min(wp.uint32(rounded_integer(whole) + skip), wp.uint32(end))
                total = float(0.0)
                for tap in range(wp.static(taps)):
                    w = hat(fma(-fraction, rows[2], fma(float(skip + tap + 1), rows[2], -1.0)))
                    total = fma(w, _load_pixel(pixels, row, tap), total)
                after[k] = fma(weight, total, before[k])
            return after

        return add_rows

    add_2_rows, add_3_rows = row_adder(2), row_adder(BORDER)

    @wp.func(inline=True)
    def add_view(a: _Arguments, before: Stack, view: int, q: wp.vec3) -> Stack:
        """Add one view's contribution to the thread's voxels, the first of which is at q."""
        u, grad_u = _camera(a, view, 0, q)
        w, grad_w = _camera(a, view, 2, q)
        to_voxel = q - view_row(a.table, view, SOURCE)
        excluded = excluded_axes(wp.vec3(to_voxel[0], to_voxel[1], 0.0))
        excluded[2] = _EXCLUDED
        columns = footprint_range(u, grad_u, w, grad_w, excluded, a.columns)
        sums = Stack(before)
        for column in range(columns[0], columns[1] + 1):
            c = centred(column, a.columns)
            d = axpy(c, view_row(a.table, view, DIRECTION + 1), view_row(a.table, view, DIRECTION))
            n = axpy(c, view_row(a.table, view, MOMENT + 1), view_row(a.table, view, MOMENT))
            axis = driving_axis(wp.vec3(d[0], d[1], 0.0)) & 1  # tells the compiler that it is not z
            along = ordered(d, axis)
            plane = ordered(q, axis)
            start = crossing(n, axis)
            inverse = quotient(1.0, along[0])
            weight = hat(fma(fma(plane[0], along[1], start[0]), inverse, -plane[1]))
            pixels = _column_address(a, view, column)
            if wp.static(planar):
                sums[0] = fma(weight, _load_pixel(pixels, wp.uint32(0), 0), sums[0])
            elif weight > 0.0:
                # Row r meets this plane at a height of z + r·rise above the first voxel.
                z = fma(fma(plane[0], along[2], start[1]), inverse, -q[2])
                lift = crossing(view_row(a.table, view, MOMENT + 2), axis)[1]
                rise = fma(plane[0], view_row(a.table, view, DIRECTION + 2)[2], lift) * inverse
                per_slice = quotient(1.0, rise)
                reach = wp.abs(per_slice)
                edge = fma(-z, per_slice, float(BORDER + 1) - centred(0, a.rows) - reach)
                rows = wp.vec3(edge, per_slice * float(a.lanes), wp.abs(rise))
                if reach <= 1.0:
                    sums = add_2_rows(sums, weight, pixels, a.rows + BORDER, rows, 0)
                elif reach <= 1.5:  # the general loop below would be 50% slower here
                    sums = add_3_rows(sums, weight, pixels, a.rows + BORDER, rows, 0)
                else:
                    skip = int(0)
                    while float(skip) < 2.0 * reach:
                        sums = add_3_rows(sums, weight, pixels, a.rows + BORDER, rows, skip)
                        skip += BORDER
        return sums

    @kernel("backproject_upright", _Arguments, launch_bounds=(256, 2))
    def backproject_upright(batch: _Arguments) -> None:
        a, item = select(batch, batch.first + wp.tid())
        if halted(a.status) or any_tilted(a.tilted_views):
            return
        at = _first_voxel(a, item, per_thread)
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
            store_voxel(a, at[0], at[1], at[2] + k * a.lanes, total[k])

    return backproject_upright
