"""Copies of volumes and sinograms with the slice axis innermost, for parallel and fan beams.

Every slice has the same geometry, so one interpolation weight serves a whole *stack* of slices. The
kernels treat both kinds of array as slices of *lines* of *cells*: a volume's lines and cells are y
and x, and a sinogram's are views and detector columns. The slices of a batch's elements are
numbered one after another, as if they were those of one volume.

A stacked array is float32, (chunks, height, width, depth). A chunk holds ``depth`` slices. The
height and width include a border of zeros, which makes bounds checks unnecessary. On CUDA, eight
neighbouring threads read one 128-byte cache line.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.math.integers import round_up
from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel, per_backend
from xraygrad_kernels.runtime.memory import load_float32, storer
from xraygrad_kernels.runtime.status import halted, raise_flags

#: The number of samples or views that are summed in float32 before they join a float64 total.
RUN = wp.constant(16)


def bordered(size: int) -> int:
    """Return an axis's length once stacked: whole runs, with one zero before and two after."""
    return round_up(size, RUN) + 3


class Stacking(NamedTuple):
    """How the slices of a chunk are shared among threads."""

    per_thread: int  # the number of adjacent slices that a thread reads in one load
    lanes: int  # the number of threads that share a chunk

    @property
    def depth(self) -> int:
        """The number of slices in a chunk."""
        return self.per_thread * self.lanes


class Tiling(NamedTuple):
    """The tile of outputs that one CUDA block computes. Neighbours share cached inputs."""

    stacking: Stacking
    lines: int  # in patches
    cells: int
    patch: tuple[int, int] = (1, 1)  # the lines and cells that one thread computes

    @property
    def threads(self) -> int:
        return self.stacking.lanes * self.lines * self.cells

    @property
    def shape(self) -> tuple[int, int]:
        """The lines and cells of a tile."""
        return self.lines * self.patch[0], self.cells * self.patch[1]


class StackFunctions(NamedTuple):
    """The vector types for a thread's slices, in float32 and float64, and functions on them."""

    Stack: Any
    Total: Any
    origin: Any
    add_weighted: Any
    store: Any


@wp.func_native(
    per_backend(
        "const float4 v = __ldg((const float4*)table + view); return {v.x, v.y, v.z, v.w};",
        "const float* v = (const float*)table + 4ll * view; return {v[0], v[1], v[2], v[3]};",
    )
)
def load_view(table: wp.uint64, view: int) -> wp.vec4:
    """Load one row of a float32 table with four columns.

    The CPU reads four scalars, since its compiler cannot vectorise a loop that reads a vector.
    """


@wp.func_native("((wp::vec4*)table)[view] = row;")
def store_view(table: wp.uint64, view: int, row: wp.vec4) -> None:
    """Store one row of a float32 table with four columns."""


@cache
def stack_functions(stacking: Stacking, real: DType = wp.float32) -> StackFunctions:
    """The types and functions for one way of stacking."""
    per_thread, depth = stacking.per_thread, stacking.depth
    Stack, Total = (wp.types.vector(per_thread, kind) for kind in (real, wp.float64))
    size, T = wp.types.type_size_in_bytes(real), f"wp::{real.__name__}"
    vector = "float" if per_thread == 1 else f"float{per_thread}"
    one_load = f"const auto v = __ldg((const {vector}*)part); part = (const float*)&v;"
    fma = "fmaf" if real is wp.float32 else "fma"

    @wp.func_native(f"return address + {size} * (chunk * cells * {depth} + lane * {per_thread});")
    def origin(address: wp.uint64, chunk: wp.int64, cells: wp.int64, lane: int) -> wp.uint64:
        """Return the address of this thread's slices in a chunk's first cell."""

    @wp.func_native(f"""
        const {T}* part = (const {T}*)origin + wp::uint64(unsigned(cell)) * {depth};
        {per_backend(one_load if real is wp.float32 else "", "")}
        #pragma unroll
        for (int k = 0; k < {per_thread}; ++k) sum.c[k] = {fma}(weight, part[k], sum.c[k]);
        return sum;
    """)
    def add_weighted(sum: Stack, weight: real, origin: wp.uint64, cell: int) -> Stack:
        """Return sum + weight·(this thread's slices of a cell)."""

    @wp.func_native(f"""
        struct alignas({min(size * per_thread, 16)}) Part {{ {T} v[{per_thread}]; }} part;
        memcpy(&part, values.c, sizeof(part));
        ((Part*)origin)[wp::int64(cell) * {stacking.lanes}] = part;
    """)
    def store(origin: wp.uint64, cell: int, values: Stack) -> None:
        """Store this thread's slices of a cell."""

    return StackFunctions(Stack, Total, origin, add_weighted, store)


#: The fields that say where element (slice, line, cell) of an unstacked float32 array lies.
UNSTACKED_FIELDS = {
    "unstacked": wp.uint64,
    "slices": wp.int32,
    "lines": wp.int32,
    "cells": wp.int32,
    "slice_stride": wp.int64,
    "line_stride": wp.int64,
    "group_size": wp.int32,
    "group_stride": wp.int64,
}
#: The fields of a kernel that gathers from a stacked array into an unstacked one.
GATHER_FIELDS = UNSTACKED_FIELDS | {
    "flag": wp.int32,  # raised if an output is not finite
    "stacked": wp.uint64,  # the input: float32, (chunks, height, width, depth)
    "in_lines": wp.int32,  # the input's size without its border
    "in_cells": wp.int32,
    "height": wp.int32,
    "width": wp.int32,
}


@cache
def locator(tiling: Tiling, Arguments: Any) -> Any:
    """Make the function that finds which outputs a thread computes."""
    lanes, cells, threads = tiling.stacking.lanes, tiling.cells, tiling.threads
    (tile_lines, tile_cells), (patch_lines, patch_cells) = tiling.shape, tiling.patch

    @wp.func
    def locate(a: Arguments, item: int) -> tuple[int, int, int, int]:
        """Return a thread's chunk, lane, first line and first cell, which may be out of range."""
        across = (a.cells + tile_cells - 1) // tile_cells
        down = (a.lines + tile_lines - 1) // tile_lines
        tile = item // threads
        within = item % threads // lanes
        line = tile // across % down * tile_lines + within // cells * patch_lines
        cell = tile % across * tile_cells + within % cells * patch_cells
        return tile // across // down, item % lanes, line, cell

    return locate


@cache
def slice_locator(Arguments: Any, grouped: bool) -> Any:
    """Make the function that returns the offset of a slice in an unstacked array.

    The slices are evenly spaced unless they are ``grouped``, as a batch of projections with several
    rows is. Each element of that is a group of ``group_size`` slices.
    """

    @wp.func
    def slice_offset(a: Arguments, z: int) -> wp.int64:
        if wp.static(grouped):
            group = wp.int64(z // a.group_size) * a.group_stride
            return group + wp.int64(z % a.group_size) * a.slice_stride
        else:
            return wp.int64(z) * a.slice_stride

    return slice_offset


@cache
def unstacker(stacking: Stacking, Arguments: Any, accumulate: bool, grouped: bool) -> Any:
    """Make the function that writes one thread's totals into an unstacked array."""
    Total = stack_functions(stacking).Total
    store = storer(wp.float32, wp.float64, accumulate)
    slice_offset = slice_locator(Arguments, grouped)
    per_thread, lanes = stacking

    @wp.func
    def unstack(a: Arguments, total: Total, chunk: int, lane: int, line: int, cell: int) -> None:
        flags = int(0)
        for k in range(wp.static(per_thread)):
            z = (chunk * lanes + lane) * per_thread + k
            if z < a.slices:
                at = slice_offset(a, z) + wp.int64(line) * a.line_stride + wp.int64(cell)
                flags |= wp.where(store(a.unstacked, at, total[k]), 0, a.flag)
        raise_flags(a.status, flags)

    return unstack


@cache
def stack_kernel(stacking: Stacking, grouped: bool = False) -> Kernel:
    """Make the kernel that fills a stacked array and its border.

    Given a ray table, it also multiplies each view by its sample spacing, as the adjoint needs.
    """
    Stack, _, origin, _, store = stack_functions(stacking)
    per_thread, lanes = stacking
    Arguments: Any = arguments(
        **UNSTACKED_FIELDS, stacked=wp.uint64, height=wp.int32, width=wp.int32, table=wp.uint64
    )
    slice_offset = slice_locator(Arguments, grouped)

    @kernel("stack", Arguments)
    def stack(a: Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items or halted(a.status):
            return
        area = a.height * a.width
        lane = item % lanes
        chunk = item // lanes // area
        place = item // lanes % area
        line = place // a.width - 1
        cell = place % a.width - 1
        values = Stack()
        if line >= 0 and line < a.lines and cell >= 0 and cell < a.cells:
            scale = float(1.0)
            if a.table != wp.uint64(0):
                scale = float(wp.abs(load_view(a.table, line)[3]))
            start = wp.int64(line) * a.line_stride + wp.int64(cell)
            for k in range(wp.static(per_thread)):
                z = (chunk * lanes + lane) * per_thread + k
                if z < a.slices:
                    values[k] = scale * load_float32(a.unstacked, start + slice_offset(a, z))
        store(origin(a.stacked, wp.int64(chunk), wp.int64(area), lane), place, values)

    return stack
