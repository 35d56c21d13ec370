"""The fast way in which ``tilted_adjoint`` gathers, for voxels whose rays share a driving axis.

The voxels are taken in pairs, one above the other. A pair reads a *window* of pixels that is known
to hold both footprints. The weight of any other pixel in it comes out as 0, so none needs a test.
A window is read in *blocks* of a few sizes, for each of which the arithmetic is written out.
"""

from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import fma, quotient, rounded_integer, rounder, saturated
from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection.footprints import (
    Gathering,
)
from xraygrad_kernels.projection.ray_copies import load_tap
from xraygrad_kernels.projection.ray_march import ordered
from xraygrad_kernels.projection.ray_table import (
    DIRECTION,
    MOMENT,
    axpy,
    direction_scale,
    view_row,
)
from xraygrad_kernels.runtime.build import per_backend

#: The number of voxels whose arithmetic is written out in one straight run of code.
GROUP = wp.constant(8)
#: The most columns or rows in a window. A larger footprint is summed in float64.
MAX_WINDOW = wp.constant(12)


@wp.struct
class Window:
    """The columns, or the rows, that hold the footprints of each pair of a thread's voxels."""

    count: int  # their number, or 0 if they lie off the detector
    # Where the first pair's window starts, and the change in that per slice. They are in pixels
    # until ``on_detector`` makes them fractions of ``last``.
    first: wp.vec2
    last: float  # the greatest first column or row that keeps the window on the detector


@wp.func_native(
    per_backend(
        "return __fmaf_ru(fraction, last, 12582912.f);",
        "return ceilf(fraction * last) + 12582912.f;",
    )
)
def _shifted_ceiling(fraction: float, last: float) -> float:
    """Return the ceiling of fraction·last as a shifted integer, which ``bits`` explains."""


@wp.func
def find_window(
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
    step = (top - bottom) * (1.0 / span)
    window = Window()
    if wp.min(bottom, top) - reach < middle and wp.max(bottom, top) + reach > -middle:
        window.count = int(
            wp.clamp(wp.ceil(2.0 * reach + wp.abs(step)), 2.0, float(MAX_WINDOW + 1))
        )
    window.first = wp.vec2(bottom + wp.min(step, 0.0) + middle - reach, step)
    return window


@wp.func
def on_detector(given: Window, count: int, size: int) -> Window:
    """Widen a window to ``count``, and scale its start so that clamping to [0, 1] keeps it in."""
    window = Window()
    window.count = count
    window.last = float(size - count)
    window.first = given.first * quotient(1.0, wp.max(window.last, 1.0))
    return window


@wp.func
def tent(speed: float, miss: float) -> float:
    """Return one of the two factors of a ray's weight, given its d₀ and its m₁ or m₂."""
    return saturated(wp.abs(speed) - wp.abs(miss))


@wp.func
def _recentred(a: Gathering, terms: wp.mat33) -> wp.mat33:
    """Move terms from the detector's middle to the pixel (columns // 2, rows // 2)."""
    pixel = wp.vec2(centred(a.columns // 2, a.columns), centred(a.rows // 2, a.rows))
    first = axpy(pixel[1], terms[2], axpy(pixel[0], terms[1], terms[0]))
    return wp.matrix_from_rows(first, terms[1], terms[2])


@wp.func
def whole_blocks(count: int, side: int) -> int:
    """Round a count of at most ``MAX_WINDOW`` + 1 up to a multiple of 2, 3 or 4."""
    return wp.where(side == 3, (count + 2) // 3 * 3, (count + side - 1) & -side)


@wp.func
def view_address(a: Gathering, view: int) -> wp.uint64:
    return a.scaled + wp.uint64(view) * a.view_step


@wp.struct
class Group:
    """What ``GROUP`` voxels above each other need to gather one block of their windows."""

    pixels: wp.uint64  # the block's address if a window starts at the detector's first pixel
    pitch: int
    columns: Window
    rows: Window
    corner: wp.vec2  # that block's place from the pixel (columns // 2, rows // 2)
    terms: wp.mat33  # (d₀, m₁, m₂) of that pixel, and their change per column and per row


GroupSums = wp.types.vector(GROUP, wp.float32)


@wp.func
def _block_start(group: Group, k: int) -> tuple[wp.vec2, int]:
    """Return the place and the index of the first pixel of the block for voxels k and k + 1."""
    columns = group.columns
    rows = group.rows
    column = _shifted_ceiling(
        saturated(fma(float(k), columns.first[1], columns.first[0])), columns.last
    )
    row = _shifted_ceiling(saturated(fma(float(k), rows.first[1], rows.first[0])), rows.last)
    place = wp.vec2(column, row) + (group.corner - wp.vec2(rounder(0.0)))
    return place, rounded_integer(row) * group.pitch + rounded_integer(column)


@wp.func
def _raised_terms(terms: wp.mat33, slices: float) -> wp.mat33:
    """Return the terms of a voxel further up, if x or y drives. Only m₂ changes, by d₀ a slice."""
    raised = wp.mat33(terms)
    for k in range(3):
        raised[k, 2] = fma(slices, terms[k, 0], terms[k, 2])
    return raised


@wp.func
def _add_pixel(before: wp.vec2, ray: wp.vec3, pixel: float) -> wp.vec2:
    """Add a pixel to a pair of voxels, given its ray's (d₀, m₁, m₂) for the lower one."""
    value = tent(ray[0], ray[1]) * pixel
    lower = fma(tent(ray[0], ray[2]), value, before[0])
    return wp.vec2(lower, fma(tent(ray[0], ray[2] + ray[0]), value, before[1]))


def _block_adder(width: int, height: int) -> Any:
    """Make the function that adds width × height pixels to each pair, if x or y drives."""

    @wp.func
    def add_to_pair(before: wp.vec2, group: Group, k: int) -> wp.vec2:
        place, index = _block_start(group, k)
        own = _raised_terms(group.terms, float(k))
        first = axpy(place[1], own[2], axpy(place[0], own[1], own[0]))
        sums = wp.vec2(before)
        for down in range(wp.static(height)):
            line = wp.uint32(index + down * group.pitch)
            ray = wp.vec3(first)
            for across in range(wp.static(width)):
                sums = _add_pixel(sums, ray, load_tap(group.pixels, line, across))
                ray += own[1]
            first += own[2]
        return sums

    @wp.func
    def add_block(before: GroupSums, group: Group) -> GroupSums:
        after = GroupSums()
        for k in range(0, GROUP, 2):
            pair = add_to_pair(wp.vec2(before[k], before[k + 1]), group, k)
            after[k] = pair[0]
            after[k + 1] = pair[1]
        return after

    return add_block


_add_2x3, _add_2x4, _add_3x3, _add_3x4 = (_block_adder(w, h) for w in (2, 3) for h in (3, 4))


@wp.func
def _add_to_steep_voxel(before: float, group: Group, per_slice: wp.mat33, k: int) -> float:
    place, index = _block_start(group, k - k % 2)
    own = wp.mat33()
    for term in range(3):
        own[term] = axpy(float(k), per_slice[term], group.terms[term])
    first = axpy(place[1], own[2], axpy(place[0], own[1], own[0]))
    total = float(before)
    for down in range(2):
        ray = wp.vec3(first)
        for across in range(2):
            value = load_tap(group.pixels, wp.uint32(index + down * group.pitch), across)
            total = fma(tent(ray[0], ray[1]) * tent(ray[0], ray[2]), value, total)
            ray += own[1]
        first += own[2]
    return total


@wp.func
def _add_steep_2x2(before: GroupSums, group: Group, per_slice: wp.mat33) -> GroupSums:
    """Add 2 × 2 pixels to each voxel if z drives, when the terms change by this much a slice."""
    after = GroupSums()
    for k in range(GROUP):
        after[k] = _add_to_steep_voxel(before[k], group, per_slice, k)
    return after


@wp.func
def block_shape(columns: int, rows: int, axis: int) -> wp.vec2i:
    """Return the width and the height of the blocks that cover a window with the least waste."""
    width = wp.where(axis < 2 and columns % 3 == 0, 3, 2)
    height = wp.where(rows == 4 or rows > 6, 4, 3)
    return wp.vec2i(width, wp.where(axis < 2, height, 2))


@wp.func
def first_group(
    a: Gathering, view: int, q: wp.vec3, axis: int, columns: Window, rows: Window
) -> Group:
    """Describe the group whose first voxel is at q. Its rays are scaled so that |d₀| ≤ 1."""
    scale = direction_scale(a.table, view)
    terms = wp.mat33()
    for k in range(3):
        d = view_row(a.table, view, DIRECTION + k)
        m = ordered(wp.cross(d, q) + view_row(a.table, view, MOMENT + k), axis)
        # Only |m₁| and |m₂| matter, and with this sign m₂ grows by d₀ a slice.
        vertical = wp.where(axis == 0, -m[1], m[1])
        misses = wp.where(axis == 2, wp.vec2(m[1], m[2]), wp.vec2(m[2], vertical))
        terms[k] = wp.vec3(ordered(d, axis)[0], misses[0], misses[1]) * scale
    return Group(view_address(a, view), a.pitch, columns, rows, wp.vec2(), _recentred(a, terms))


@wp.func
def _steep_changes(a: Gathering, view: int) -> wp.mat33:
    """Return the change in a group's terms from one voxel to the next, if z drives."""
    changes = wp.mat33()
    for k in range(3):
        d = view_row(a.table, view, DIRECTION + k) * direction_scale(a.table, view)
        changes[k] = wp.vec3(0.0, d[1], -d[0])
    return _recentred(a, changes)


@wp.func
def _raised(window: Window, slices: float) -> Window:
    first = wp.vec2(fma(slices, window.first[1], window.first[0]), window.first[1])
    return Window(window.count, first, window.last)


@wp.func
def _add_block(
    a: Gathering, sums: GroupSums, view: int, given: Group, block: wp.vec2i, slices: float
) -> GroupSums:
    """Add a block of this size to a group, whose terms are those of a voxel this far below it."""
    group = given
    if block[1] == 2:
        per_slice = _steep_changes(a, view)
        group.terms = given.terms + slices * per_slice  # type: ignore[assignment]
        return _add_steep_2x2(sums, group, per_slice)
    group.terms = _raised_terms(given.terms, slices)
    if block == wp.vec2i(2, 3):
        return _add_2x3(sums, group)
    if block == wp.vec2i(2, 4):
        return _add_2x4(sums, group)
    if block == wp.vec2i(3, 3):
        return _add_3x3(sums, group)
    return _add_3x4(sums, group)


@wp.func
def add_windows(
    a: Gathering, before: GroupSums, view: int, first: Group, block: wp.vec2i, slices: float
) -> GroupSums:
    """Add the windows of the group that lies this many slices above the first, block by block."""
    group = first
    group.columns = _raised(first.columns, slices)
    group.rows = _raised(first.rows, slices)
    sums = GroupSums(before)
    down = int(0)
    across = int(0)
    while down < first.rows.count:
        group.pixels = first.pixels + wp.uint64(4 * (down * a.pitch + across))
        group.corner = wp.vec2(float(across - a.columns // 2), float(down - a.rows // 2))
        sums = _add_block(a, sums, view, group, block, slices)
        across += block[0]
        if across == first.columns.count:
            across = 0
            down += block[1]
    return sums
