"""Copies of volumes and sinograms with the slice axis innermost, for the parallel-beam kernels.

Every slice has the same geometry, so one interpolation weight serves a whole *stack* of slices. The
kernels treat both kinds of array as slices of *lines* of *cells*: a volume's lines and cells are y
and x, and a sinogram's are views and detector columns.

A stacked array is float32, (chunks, height, width, depth). A chunk holds ``depth`` slices. The
height and width include a border of zeros, which makes bounds checks unnecessary. On CUDA, eight
neighbouring threads read one 128-byte cache line.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.math.integers import round_up
from xraygrad_kernels.runtime.build import Kernel, arguments, kernel, per_backend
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


class StackFunctions(NamedTuple):
    """The vector types for a thread's slices, in float32 and float64, and functions on them."""

    Stack: Any
    Total: Any
    origin: Any
    add_weighted: Any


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


@cache
def stack_functions(stacking: Stacking) -> StackFunctions:
    """The types and functions for one way of stacking."""
    per_thread, depth = stacking.per_thread, stacking.depth
    Stack, Total = (wp.types.vector(per_thread, real) for real in (wp.float32, wp.float64))
    vector = "float" if per_thread == 1 else f"float{per_thread}"

    @wp.func_native(f"return address + 4 * (chunk * cells * {depth} + lane * {per_thread});")
    def origin(address: wp.uint64, chunk: wp.int64, cells: wp.int64, lane: int) -> wp.uint64:
        """Return the address of this thread's slices in a chunk's first cell."""

    @wp.func_native(f"""
        const float* part = (const float*)origin + wp::uint64(unsigned(cell)) * {depth};
        {per_backend(f"const auto v = __ldg((const {vector}*)part); part = (const float*)&v;", "")}
        #pragma unroll
        for (int k = 0; k < {per_thread}; ++k) sum.c[k] = fmaf(weight, part[k], sum.c[k]);
        return sum;
    """)
    def add_weighted(sum: Stack, weight: float, origin: wp.uint64, cell: int) -> Stack:
        """Return sum + weight·(this thread's slices of a cell)."""

    return StackFunctions(Stack, Total, origin, add_weighted)


#: The fields that say where element (slice, line, cell) of an unstacked float32 array lies.
UNSTACKED_FIELDS = {
    "unstacked": wp.uint64,
    "slices": wp.int32,
    "lines": wp.int32,
    "cells": wp.int32,
    "slice_stride": wp.int64,
    "line_stride": wp.int64,
}


@cache
def unstacker(stacking: Stacking, Arguments: Any, accumulate: bool) -> Any:
    """Make the function that writes one thread's totals into an unstacked array."""
    Total = stack_functions(stacking).Total
    store = storer(wp.float32, wp.float64, accumulate)
    per_thread, lanes = stacking

    @wp.func
    def unstack(a: Arguments, total: Total, chunk: int, lane: int, line: int, cell: int) -> None:
        flags = int(0)
        for k in range(wp.static(per_thread)):
            z = (chunk * lanes + lane) * per_thread + k
            if z < a.slices:
                at = wp.int64(z) * a.slice_stride + wp.int64(line) * a.line_stride + wp.int64(cell)
                flags |= wp.where(store(a.unstacked, at, total[k]), 0, a.flag)
        raise_flags(a.status, flags)

    return unstack


@cache
def stack_kernel(stacking: Stacking) -> Kernel:
    """Make the kernel that fills a stacked array and its border.

    Given a ray table, it also multiplies each view by its sample spacing, as the adjoint needs.
    """
    Stack, _, origin, _ = stack_functions(stacking)
    per_thread, lanes = stacking
    Arguments: Any = arguments(
        **UNSTACKED_FIELDS, stacked=wp.uint64, height=wp.int32, width=wp.int32, table=wp.uint64
    )

    @wp.func_native(f"""
        struct alignas({min(4 * per_thread, 16)}) Part {{ float v[{per_thread}]; }} part;
        memcpy(&part, values.c, sizeof(part));
        ((Part*)origin)[wp::int64(cell) * {lanes}] = part;
    """)
    def store(origin: wp.uint64, cell: int, values: Stack) -> None: ...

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
                    values[k] = scale * load_float32(
                        a.unstacked, start + wp.int64(z) * a.slice_stride
                    )
        store(origin(a.stacked, wp.int64(chunk), wp.int64(area), lane), place, values)

    return stack
