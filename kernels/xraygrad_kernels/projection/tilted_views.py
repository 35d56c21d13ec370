"""The adjoint of Joseph's projector for any views. A thread takes voxels above each other.

Let a ray have the direction d, and the moment m about a voxel's centre. With both ordered (see
``ray_march``), it misses the centre by m₁/d₀ and m₂/d₀ within the voxel's plane. Its weight is
therefore max(|d₀| − |m₁|, 0)·max(|d₀| − |m₂|, 0) / d₀². The division has been done once for each
ray, by ``ray_copies``, and d₀, m₁ and m₂ are affine in the pixel's column and row.

Most voxels take a *window* of pixels that is known to hold their footprint. The weight of any other
pixel in it comes out as 0, so no pixel needs a test.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import fma, quotient, rounded_integer, rounder, saturated
from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection.footprints import (
    EXCLUDED,
    VIEWS_PER_RUN,
    Gathering,
    camera,
    element_selector,
    excluded_axes,
    first_voxel,
    footprint_range,
    voxel_storer,
)
from xraygrad_kernels.projection.ray_copies import load_tap
from xraygrad_kernels.projection.ray_march import ordered
from xraygrad_kernels.projection.ray_table import (
    DIRECTION,
    MOMENT,
    SOURCE,
    any_tilted,
    at_pixel,
    axpy,
    direction_scale,
    driving_axis,
    view_row,
)
from xraygrad_kernels.runtime.build import Kernel, kernel, per_backend
from xraygrad_kernels.runtime.status import halted

#: The number of voxels whose arithmetic is written out in one straight run of code.
GROUP = wp.constant(8)
#: The most columns or rows in a window. A larger footprint is summed in float64.
_MAX_WINDOW = wp.constant(12)


@wp.struct
class Window:
    """The columns, or the rows, that hold the footprint of each of a thread's voxels."""

    count: int  # their number, or 0 if they lie off the detector
    first: wp.vec2  # the first voxel's first, as a fraction of ``last``, and its change per voxel
    last: float  # the greatest first column or row that keeps the window on the detector


@wp.func_native(
    per_backend(
        "return __fmaf_ru(fraction, last, 12582912.f);",
        "return ceilf(fraction * last) + 12582912.f;",
    )
)
def _shifted_ceiling(fraction: float, last: float) -> float:
    """Return the ceiling of fraction·last as a shifted integer, which ``bits`` explains."""


@wp.func(inline=True)
def _window(
    u: float, grad_u: wp.vec3, w: float, grad_w: wp.vec3, axis: int, size: int, span: float
) -> Window:
    """Return the window of the voxels from one that projects to u / w up to ``span`` above it."""
    top_w = fma(span, grad_w[2], w)
    bottom = quotient(u, w)
    top = quotient(fma(span, grad_u[2], u), top_w)
    # As in footprint_range, a voxel's width along an axis moves the hit by shift / w.
    along_u = ordered(grad_u, axis)
    along_w = ordered(grad_w, axis)
    at_bottom = wp.abs(axpy(-bottom, along_w, along_u))
    at_top = wp.abs(axpy(-top, along_w, along_u))
    moved = wp.max(at_bottom[1] + at_bottom[2], at_top[1] + at_top[2])
    nearest = wp.min(w, top_w) - wp.abs(along_w[1]) - wp.abs(along_w[2])
    # The hits in between are interpolated linearly, which is wrong by at most this bend.
    bend = 0.25 * wp.abs((top - bottom) * (top_w - w))
    reach = quotient(moved + bend, nearest)
    middle = -centred(0, size)
    window = Window()
    if wp.min(bottom, top) - reach < middle and wp.max(bottom, top) + reach > -middle:
        window.count = int(wp.clamp(wp.ceil(2.0 * reach), 2.0, float(_MAX_WINDOW + 1)))
    window.first = wp.vec2(bottom + middle - reach, quotient(top - bottom, wp.max(span, 1.0)))
    return window


@wp.func(inline=True)
def _on_detector(given: Window, count: int, size: int) -> Window:
    """Widen a window to ``count``, and scale its start so that clamping to [0, 1] keeps it in."""
    window = Window()
    window.count = count
    window.last = float(size - count)
    window.first = given.first * quotient(1.0, wp.max(window.last, 1.0))
    return window


@wp.func(inline=True)
def _weight(speed: float, miss: wp.vec2) -> tuple[float, float]:
    """Return the two factors of a ray's weight, given its d₀ and its (m₁, m₂)."""
    return saturated(wp.abs(speed) - wp.abs(miss[0])), saturated(wp.abs(speed) - wp.abs(miss[1]))


@wp.func
def _view_address(a: Gathering, view: int) -> wp.uint64:
    return a.scaled + wp.uint64(view) * a.view_step


@wp.func
def _from_footprint(a: Gathering, view: int, q: wp.vec3) -> float:
    """Return a view's contribution to the voxel at q, wherever the source is.

    Each ray has its own driving axis here, as in the projector.
    """
    u, grad_u = camera(a.table, view, 0, q)
    v, grad_v = camera(a.table, view, 1, q)
    w, grad_w = camera(a.table, view, 2, q)
    to_voxel = q - view_row(a.table, view, SOURCE)
    excluded = excluded_axes(to_voxel, 2.0)
    columns = footprint_range(u, grad_u, w, grad_w, excluded, a.columns, 0.0)
    rows = footprint_range(v, grad_v, w, grad_w, excluded, a.rows, 0.0)
    scale = direction_scale(a.table, view)
    total = wp.float64(w - w)  # 0, or NaN for a degenerate view
    for row in range(rows[0], rows[1] + 1):
        pixels = _view_address(a, view) + wp.uint64(row) * wp.uint64(4 * a.pitch)
        part = float(0.0)
        for column in range(columns[0], columns[1] + 1):
            c = centred(column, a.columns)
            d = at_pixel(a.table, view, DIRECTION, c, centred(row, a.rows))
            n = at_pixel(a.table, view, MOMENT, c, centred(row, a.rows))
            axis = driving_axis(d)
            speed = ordered(d, axis)[0] * scale
            moment = ordered(wp.cross(d, q) + n, axis) * scale
            ahead = wp.sign(speed) * ordered(to_voxel, axis)[0] + 0.5  # of the source
            one, other = _weight(speed, wp.vec2(moment[1], moment[2]))
            value = load_tap(pixels, wp.uint32(column), 0)
            part = fma(one * other * saturated(ahead), value, part)
        total += wp.float64(part)
    return float(total)


@wp.struct
class Group:
    """What ``GROUP`` voxels above each other need to gather one block of each one's window."""

    pixels: wp.uint64  # the block's address if a window starts at the detector's first pixel
    pitch: int
    columns: Window
    rows: Window
    corner: wp.vec2  # that block's place from the pixel (columns // 2, rows // 2)
    terms: wp.mat33  # (d₀, m₁, m₂) of that pixel, and their change per column and per row
    per_slice: wp.mat33  # the change in those from one voxel to the next


_Sums = wp.types.vector(GROUP, wp.float32)


def _block_adder(width: int, height: int) -> Any:
    """Make the function that adds width × height pixels of its window to each voxel of a group."""

    @wp.func(inline=True)
    def add_block(before: _Sums, group: Group) -> _Sums:
        after = _Sums()
        columns = group.columns
        rows = group.rows
        unshift = group.corner - wp.vec2(rounder(0.0))
        for k in range(GROUP):
            start = wp.vec2(columns.first[0], rows.first[0])
            own = wp.mat33(group.terms)
            if wp.static(k > 0):
                start[0] = fma(float(k), columns.first[1], start[0])
                start[1] = fma(float(k), rows.first[1], start[1])
                for term in range(3):
                    for j in range(1, 3):
                        own[term, j] = fma(float(k), group.per_slice[term, j], own[term, j])
            column = _shifted_ceiling(saturated(start[0]), columns.last)
            row = _shifted_ceiling(saturated(start[1]), rows.last)
            index = rounded_integer(row) * group.pitch + rounded_integer(column)
            ray = axpy(row + unshift[1], own[2], axpy(column + unshift[0], own[1], own[0]))
            total = float(before[k])
            for down in range(wp.static(height)):
                line = wp.uint32(index + down * group.pitch)
                tap = wp.vec3(ray)
                for across in range(wp.static(width)):
                    one, other = _weight(tap[0], wp.vec2(tap[1], tap[2]))
                    total = fma(one * other, load_tap(group.pixels, line, across), total)
                    tap += own[1]
                ray += own[2]
            after[k] = total
        return after

    return add_block


_add_2x2, _add_2x3, _add_3x2, _add_3x3 = (_block_adder(w, h) for w in (2, 3) for h in (2, 3))


@wp.func(inline=True)
def _add_windows(a: Gathering, before: _Sums, first: Group) -> _Sums:
    """Add each voxel's window, in blocks whose sides are 3 if that fits and otherwise 2."""
    width = wp.where(first.columns.count % 3 == 0, 3, 2)
    height = wp.where(first.rows.count % 3 == 0, 3, 2)
    sums = _Sums(before)
    down = int(0)
    across = int(0)
    while down < first.rows.count:
        group = first
        group.pixels = first.pixels + wp.uint64(4 * (down * a.pitch + across))
        group.corner = wp.vec2(float(across - a.columns // 2), float(down - a.rows // 2))
        if width == 2 and height == 2:
            sums = _add_2x2(sums, group)
        elif width == 2:
            sums = _add_2x3(sums, group)
        elif height == 2:
            sums = _add_3x2(sums, group)
        else:
            sums = _add_3x3(sums, group)
        across += width
        if across == first.columns.count:
            across = 0
            down += height
    return sums


@wp.func(inline=True)
def _first_group(
    a: Gathering, view: int, q: wp.vec3, axis: int, columns: Window, rows: Window
) -> Group:
    """Describe the group whose first voxel is at q. Its rays are scaled so that |d₀| ≤ 1."""
    scale = direction_scale(a.table, view)
    terms = wp.mat33()
    per_slice = wp.mat33()
    for k in range(3):
        d = view_row(a.table, view, DIRECTION + k)
        moment = wp.cross(d, q) + view_row(a.table, view, MOMENT + k)
        m = ordered(moment, axis)
        terms[k] = wp.vec3(ordered(d, axis)[0], m[1], m[2]) * scale
        per_slice[k] = ordered(wp.vec3(d[1], -d[0], 0.0), axis) * scale
    middle = wp.vec2(centred(a.columns // 2, a.columns), centred(a.rows // 2, a.rows))
    terms[0] = axpy(middle[1], terms[2], axpy(middle[0], terms[1], terms[0]))
    per_slice[0] = axpy(middle[1], per_slice[2], axpy(middle[0], per_slice[1], per_slice[0]))
    return Group(_view_address(a, view), a.pitch, columns, rows, wp.vec2(), terms, per_slice)


@wp.func(inline=True)
def _raised(window: Window, slices: float) -> Window:
    first = wp.vec2(fma(slices, window.first[1], window.first[0]), window.first[1])
    return Window(window.count, first, window.last)


@wp.func(inline=True)
def _group_above(first: Group, slices: float) -> Group:
    """Return the group that lies this many slices above another."""
    group = first
    group.columns = _raised(first.columns, slices)
    group.rows = _raised(first.rows, slices)
    terms = wp.mat33(first.terms)
    for term in range(3):
        for j in range(1, 3):
            terms[term, j] = fma(slices, first.per_slice[term, j], terms[term, j])
    group.terms = terms
    return group


@cache
def backproject_kernel(
    slices: int, accumulate: bool, batched: bool = False, blocks: int = 2
) -> Kernel:
    """Make the backprojector, in which a thread takes this many slices, a multiple of ``GROUP``."""
    store_voxel, select = voxel_storer(accumulate), element_selector(batched)
    Stack, Total = (wp.types.vector(slices, real) for real in (wp.float32, wp.float64))
    span, rest = float(slices - 1), slices - GROUP

    # Only constant indices keep the sums in registers, so each group in turn is moved to the front.
    @wp.func_native(f"""
        wp::vec_t<{GROUP}, float> front;
        #pragma unroll
        for (int k = 0; k < {GROUP}; ++k) front.c[k] = sums.c[k];
        return front;
    """)
    def front(sums: Stack) -> _Sums: ...

    @wp.func_native(f"""
        #pragma unroll
        for (int k = 0; k < {slices}; ++k)
            sums.c[k] = k < {rest} ? sums.c[(k + {GROUP}) % {slices}] : back.c[k % {GROUP}];
        return sums;
    """)
    def rotated(sums: Stack, back: _Sums) -> Stack:
        """Drop the group at the front, and put this one at the back."""

    @wp.func
    def whole_blocks(count: int) -> int:
        return wp.where(count % 3 == 0, count, count + count % 2)

    @wp.func(inline=True)
    def add_view(a: Gathering, before: Stack, view: int, q: wp.vec3, remaining: int) -> Stack:
        """Add one view's contribution to the thread's voxels, the first of which is at q."""
        u, grad_u = camera(a.table, view, 0, q)
        v, grad_v = camera(a.table, view, 1, q)
        w, grad_w = camera(a.table, view, 2, q)
        to_voxel = q - view_row(a.table, view, SOURCE)
        axis = driving_axis(to_voxel)
        excluded = excluded_axes(to_voxel, 2.0)
        at_top = excluded_axes(to_voxel + wp.vec3(0.0, 0.0, span), 2.0)
        has_one_axis = wp.dot(wp.min(excluded, at_top), wp.vec3(1.0)) > 1.5 * EXCLUDED
        has_one_axis = has_one_axis and (axis < 2 or wp.abs(to_voxel[2]) > span)
        is_clear = wp.min(w, fma(span, grad_w[2], w)) > wp.dot(wp.abs(grad_w), wp.vec3(2.0))
        sums = Stack(before)
        if has_one_axis and is_clear:
            columns = _window(u, grad_u, w, grad_w, axis, a.columns, span)
            rows = _window(v, grad_v, w, grad_w, axis, a.rows, span)
            if columns.count == 0 or rows.count == 0:
                return sums
            width = whole_blocks(columns.count)
            height = whole_blocks(rows.count)
            if width <= wp.min(a.columns, _MAX_WINDOW) and height <= wp.min(a.rows, _MAX_WINDOW):
                columns = _on_detector(columns, width, a.columns)
                rows = _on_detector(rows, height, a.rows)
                first = _first_group(a, view, q, axis, columns, rows)
                for bottom in range(0, a.slices_per_thread, GROUP):
                    group = _group_above(first, float(bottom))
                    sums = rotated(sums, _add_windows(a, front(sums), group))
                return sums
        for bottom in range(0, a.slices_per_thread, GROUP):
            part = front(sums)
            for own in range(wp.min(GROUP, remaining - bottom)):
                value = _from_footprint(a, view, q + wp.vec3(0.0, 0.0, float(bottom + own)))
                for k in range(GROUP):
                    part[k] = part[k] + wp.where(k == own, value, 0.0)
            sums = rotated(sums, part)
        return sums

    @kernel("backproject_tilted", Gathering, launch_bounds=(256, blocks))
    def backproject_tilted(batch: Gathering) -> None:
        a, item = select(batch, batch.first + wp.tid())
        if halted(a.status) or not any_tilted(a.tilted_views):
            return
        at = first_voxel(a, item, 1, slices)
        if at[0] >= a.nx or at[1] >= a.ny:
            return
        q = wp.vec3(centred(at[0], a.nx), centred(at[1], a.ny), centred(at[2], a.nz))
        total = Total()
        for run in range(0, a.views, VIEWS_PER_RUN):
            part = Stack()
            for view in range(run, wp.min(run + VIEWS_PER_RUN, a.views)):
                part = add_view(a, part, view, q, a.nz - at[2])
            total += Total(part)
        for k in range(a.slices_per_thread):
            store_voxel(a, at + wp.vec3i(0, 0, k), total[k])

    return backproject_tilted
