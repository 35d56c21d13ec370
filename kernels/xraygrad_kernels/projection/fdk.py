"""The backprojection of FBP and FDK, which interpolates where a voxel's shadow falls.

The projector's adjoint would not do here: its weights ripple where rays and voxels differ in
spacing. Each kernel has a transpose, in which a pixel gathers the voxels that cast a shadow on it.
One pair takes stacked float32 slices (see ``stacks``), for a parallel beam or a fan. The other
takes anything else. Lengths are in pixels, on a detector that is scaled back to the axis.

References:
    L. A. Feldkamp, L. C. Davis and J. W. Kress, J. Opt. Soc. Am. A 1 (1984) 612.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.math.bits import fma, quotient
from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection.stacks import (
    GATHER_FIELDS,
    RUN,
    Tiling,
    locator,
    stack_functions,
    unstacker,
)
from xraygrad_kernels.runtime.build import DType, Kernel, Real, arguments, kernel
from xraygrad_kernels.runtime.memory import block_loader, loader, storer
from xraygrad_kernels.runtime.status import halted

#: A voxel counts only if it lies this part of the way from the source to the axis, or further.
NEAREST = wp.constant(0.1)
#: The number of slices, or of rows, that one thread of the unstacked pair takes.
PER_THREAD = wp.constant(8)


def _scan_fields(real: DType) -> dict[str, Any]:
    return {
        "turns": wp.uint64,  # (bordered(views), 2), the cosine and the sine of each view's angle
        **dict.fromkeys(("nx", "ny"), wp.int32),
        **dict.fromkeys(("dx", "dy"), real),  # a voxel's sides
        "center": real,  # the column of the filtered projections on which the axis falls
        "convergence": real,  # 1 over the distance from the source to the axis, which may be 0
    }


@wp.func(inline=True)
def _tent(x: Real) -> Real:
    return wp.max(type(x)(1) - wp.abs(x), type(x)(0))


class _Shadows(NamedTuple):
    load_turn: Any
    shadow: Any
    voxels_between: Any


@cache
def _shadows(real: DType, diverges: bool) -> _Shadows:
    """Make the functions that relate the voxels of a slice to the detector's columns."""
    Pair = wp.types.vector(2, real)

    @wp.func(inline=True)
    def shadow(a: Any, turn: Pair, iy: int, ix: int) -> tuple[real, real]:
        """Return the column on which a voxel's centre falls, and its magnification or else 0."""
        x = real(centred(ix, a.nx)) * a.dx
        y = -real(centred(iy, a.ny)) * a.dy
        aside = fma(x, turn[0], y * turn[1])
        if wp.static(diverges):
            depth = fma(fma(y, turn[0], -x * turn[1]), a.convergence, real(1))
            gain = wp.where(depth > real(NEAREST), quotient(real(1), depth), real(0))
            return fma(gain, aside, a.center), gain
        else:
            return aside + a.center, real(1)

    @wp.func(inline=True)
    def voxels_between(a: Any, turn: Pair, column: int) -> tuple[bool, Pair, Pair]:
        """Describe the wedge between the rays of a column's two neighbours.

        Returns whether it is crossed row by row, and otherwise it is column by column. Then, for
        each ray, the index at which it crosses the first of those lines, and the change per line.
        """
        s = real(column) - a.center
        lean = s * a.convergence
        by_rows = wp.abs(turn[0] + lean * turn[1]) >= wp.abs(turn[1] - lean * turn[0])
        middles = -Pair(real(centred(0, a.nx)), real(centred(0, a.ny)))
        start = Pair()
        slope = Pair()
        for side in range(2):
            edge = s + real(2 * side - 1)
            # On this ray, per_x·ix + per_y·iy = level.
            per_x = (turn[0] + edge * a.convergence * turn[1]) * a.dx
            per_y = -(turn[1] - edge * a.convergence * turn[0]) * a.dy
            level = edge + per_x * middles[0] + per_y * middles[1]
            start[side] = level / wp.where(by_rows, per_x, per_y)
            slope[side] = -wp.where(by_rows, per_y / per_x, per_x / per_y)
        return by_rows, start, slope

    return _Shadows(block_loader(Pair), shadow, voxels_between)


@wp.func(inline=True)
def _whole_range(ends: Any, size: int) -> wp.vec2i:
    """Return the range of the indices that lie between two positions on an axis."""
    limit = ends.dtype(size)
    first = wp.clamp(wp.ceil(wp.min(ends)), limit - limit, limit)
    stop = wp.clamp(wp.floor(wp.max(ends)) + ends.dtype(1), limit - limit, limit)
    return wp.vec2i(int(first), int(stop))


_Stacked: Any = arguments(**GATHER_FIELDS, **_scan_fields(wp.float32))


@cache
def slices_kernel(tiling: Tiling, diverges: bool) -> Kernel:
    """Make the backprojector in which a thread takes one (y, x) in a few stacked slices."""
    Stack, Total, origin, add_weighted, _ = stack_functions(tiling.stacking)
    locate, unstack = locator(tiling, _Stacked), unstacker(tiling.stacking, _Stacked, False, False)
    load_turn, shadow, _ = _shadows(wp.float32, diverges)

    @kernel("fbp_slices", _Stacked, launch_bounds=tiling.threads)
    def fbp_slices(a: _Stacked) -> None:
        if halted(a.status):
            return
        chunk, lane, y, x = locate(a, a.first + wp.tid())
        sinogram = origin(a.stacked, wp.int64(chunk), wp.int64(a.height * a.width), lane)
        total = Total()
        for run in range(0, a.in_lines, RUN):
            part = Stack()
            for k in range(RUN):
                column, gain = shadow(a, load_turn(a.turns, run + k), y, x)
                column = wp.clamp(column, -1.0, float(a.in_cells))
                left = wp.floor(column)
                cell = (run + k + 1) * a.width + 1 + int(left)
                right = gain * gain * (column - left)
                part = add_weighted(part, gain * gain - right, sinogram, cell)
                part = add_weighted(part, right, sinogram, cell + 1)
            total += Total(part)
        if y < a.lines and x < a.cells:
            unstack(a, total, chunk, lane, y, x)

    return fbp_slices


@cache
def slices_transpose_kernel(tiling: Tiling, diverges: bool, grouped: bool) -> Kernel:
    """Make the transpose of that, in which a thread takes one column of one view."""
    Stack, Total, origin, add_weighted, _ = stack_functions(tiling.stacking)
    locate = locator(tiling, _Stacked)
    unstack = unstacker(tiling.stacking, _Stacked, False, grouped)
    load_turn, shadow, voxels_between = _shadows(wp.float32, diverges)

    @kernel("fbp_slices_transpose", _Stacked, launch_bounds=tiling.threads)
    def fbp_slices_transpose(a: _Stacked) -> None:
        chunk, lane, view, column = locate(a, a.first + wp.tid())
        if halted(a.status) or view >= a.lines or column >= a.cells:
            return
        volume = origin(a.stacked, wp.int64(chunk), wp.int64(a.height * a.width), lane)
        turn = load_turn(a.turns, view)
        by_rows, start, slope = voxels_between(a, turn, column)
        lines = wp.where(by_rows, a.ny, a.nx)
        total = Total()
        for run in range(0, lines, RUN):
            part = Stack()
            for j in range(run, wp.min(run + RUN, lines)):
                near = _whole_range(start + float(j) * slope, wp.where(by_rows, a.nx, a.ny))
                for i in range(near[0], near[1]):
                    y = wp.where(by_rows, j, i)
                    x = wp.where(by_rows, i, j)
                    hit, gain = shadow(a, turn, y, x)
                    weight = gain * gain * _tent(hit - float(column))
                    part = add_weighted(part, weight, volume, (y + 1) * a.width + 1 + x)
            total += Total(part)
        unstack(a, total, chunk, lane, view, column)

    return fbp_slices_transpose


@cache
def _cone_arguments(real: DType) -> Any:
    # filtered: (batch, views, rows, columns). volume: (batch, nz, ny, nx).
    return arguments(
        **_scan_fields(real),
        **dict.fromkeys(("filtered", "volume"), wp.uint64),
        **dict.fromkeys(("nz", "views", "rows", "columns"), wp.int32),
        # In rows: the step from slice to slice, the first slice's height, and the source's.
        **dict.fromkeys(("dz", "bottom", "center_row"), real),
    )


@wp.func(inline=True)
def _row_of(a: Any, z: int, gain: Real) -> Real:
    """Return the row on which a voxel falls. The first and the last row are taken to go on."""
    row = fma(gain, fma(type(gain)(z), a.dz, a.bottom), a.center_row)
    return wp.clamp(row, type(gain)(0), type(gain)(a.rows - 1))


@cache
def cone_kernel(real: DType) -> Kernel:
    """Make Feldkamp's backprojector, in which a thread takes voxels above each other."""
    Arguments, (load_turn, shadow, _) = _cone_arguments(real), _shadows(real, True)
    Stack, Total = (wp.types.vector(PER_THREAD, kind) for kind in (real, wp.float64))
    load, store, size = (
        loader(real),
        storer(real, wp.float64, False),
        wp.types.type_size_in_bytes(real),
    )

    @wp.func(inline=True)
    def add_view(a: Arguments, before: Stack, element: int, view: int, at: wp.vec3i) -> Stack:
        column, gain = shadow(a, load_turn(a.turns, view), at[1], at[0])
        left = wp.clamp(wp.floor(column), real(0), real(a.columns - 2))
        near = gain * gain * _tent(column - left)
        far = gain * gain * _tent(column - (left + real(1)))
        first = wp.int64((element * a.views + view) * a.rows) * wp.int64(a.columns) + wp.int64(left)
        lower = a.filtered + wp.uint64(size) * wp.uint64(first)
        upper = lower + wp.uint64(size * wp.where(a.rows > 1, a.columns, 0))
        after = Stack()
        for k in range(PER_THREAD):
            row = _row_of(a, at[2] + k, gain)
            whole = wp.min(int(row), wp.max(a.rows - 2, 0))
            index = wp.int64(whole * a.columns)
            below = fma(near, load(lower, index), far * load(lower, index + wp.int64(1)))
            above = fma(near, load(upper, index), far * load(upper, index + wp.int64(1)))
            after[k] = fma(row - real(whole), above - below, before[k] + below)
        return after

    @kernel("fdk", Arguments, launch_bounds=256)
    def fdk(a: Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items or halted(a.status):
            return
        bands = (a.nz - 1) // PER_THREAD + 1
        band = item // a.nx // a.ny
        at = wp.vec3i(item % a.nx, item // a.nx % a.ny, band % bands * PER_THREAD)
        total = Total()
        for run in range(0, a.views, RUN):
            part = Stack()
            for view in range(run, wp.min(run + RUN, a.views)):
                part = add_view(a, part, band // bands, view, at)
            total += Total(part)
        for k in range(PER_THREAD):
            if at[2] + k < a.nz:
                index = ((band // bands * a.nz + at[2] + k) * a.ny + at[1]) * a.nx + at[0]
                store(a.volume, wp.int64(index), total[k])

    return fdk


@cache
def cone_transpose_kernel(real: DType) -> Kernel:
    """Make the transpose of that, in which a thread takes pixels above each other."""
    Arguments, (load_turn, shadow, voxels_between) = _cone_arguments(real), _shadows(real, True)
    Pair, Stack = wp.types.vector(2, real), wp.types.vector(PER_THREAD, real)
    Total = wp.types.vector(PER_THREAD, wp.float64)
    load, store = loader(real), storer(real, wp.float64, False)

    @wp.func(inline=True)
    def add_voxels(
        a: Arguments, before: Stack, first: int, first_row: int, gain: real, weight: real
    ) -> Stack:
        """Add the voxels above the one with the index ``first`` to the thread's rows."""
        rows = Pair(real(first_row - 1), real(first_row + PER_THREAD))
        slices = _whole_range(((rows - Pair(a.center_row)) / gain - Pair(a.bottom)) / a.dz, a.nz)
        lowest = wp.where(first_row == 0, 0, slices[0])
        sums = Stack(before)
        for z in range(lowest, wp.where(first_row + PER_THREAD >= a.rows, a.nz, slices[1])):
            value = weight * load(a.volume, wp.int64(first + z * a.ny * a.nx))
            row = _row_of(a, z, gain) - real(first_row)
            for k in range(PER_THREAD):
                sums[k] = fma(_tent(row - real(k)), value, sums[k])
        return sums

    @kernel("fdk_transpose", Arguments, launch_bounds=256)
    def fdk_transpose(a: Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items or halted(a.status):
            return
        bands = (a.rows - 1) // PER_THREAD + 1
        column = item % a.columns
        view = item // a.columns % a.views
        band = item // a.columns // a.views
        element = band // bands
        first_row = band % bands * PER_THREAD
        turn = load_turn(a.turns, view)
        by_rows, start, slope = voxels_between(a, turn, column)
        lines = wp.where(by_rows, a.ny, a.nx)
        total = Total()
        for run in range(0, lines, RUN):
            part = Stack()
            for j in range(run, wp.min(run + RUN, lines)):
                near = _whole_range(start + real(j) * slope, wp.where(by_rows, a.nx, a.ny))
                for i in range(near[0], near[1]):
                    y = wp.where(by_rows, j, i)
                    x = wp.where(by_rows, i, j)
                    hit, gain = shadow(a, turn, y, x)
                    weight = gain * gain * _tent(hit - real(column))
                    if weight > real(0):
                        first = (element * a.nz * a.ny + y) * a.nx + x
                        part = add_voxels(a, part, first, first_row, gain, weight)
            total += Total(part)
        for k in range(PER_THREAD):
            if first_row + k < a.rows:
                line = wp.int64((element * a.views + view) * a.rows + first_row + k)
                store(a.filtered, line * wp.int64(a.columns) + wp.int64(column), total[k])

    return fdk_transpose
