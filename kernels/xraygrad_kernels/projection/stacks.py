"""Slices-innermost copies of 3-D arrays, which the parallel-beam projectors read.

Every slice has the same geometry, so one interpolation weight serves a whole *stack* of slices.
A stacked array is [chunk][line][cell][slice within the chunk], and has a border of zeros that
stands in for bounds checks. On CUDA, eight neighbouring threads read one 128-byte cache line.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.runtime.build import Kernel, arguments, kernel, per_backend
from xraygrad_kernels.runtime.memory import loader, storer
from xraygrad_kernels.runtime.status import halted, raise_flags

#: Steps that a projector sums in float32 before it adds them to its float64 total.
RUN = wp.constant(16)

_load = loader(wp.float32)


def bordered(size: int) -> int:
    """An axis's length once stacked: whole runs, one zero before and two after."""
    return -(-size // RUN) * RUN + 3


class Stacking(NamedTuple):
    """How the slices of a chunk are shared among threads."""

    per_thread: int  # adjacent slices, in one load
    lanes: int  # threads

    @property
    def depth(self) -> int:
        return self.per_thread * self.lanes


class StackFunctions(NamedTuple):
    """One thread's share of a stack, and what is done with it."""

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
    """One view's row of the ray table. A CPU vectorises loops over it only as four scalars."""


@cache
def stack_functions(stacking: Stacking) -> StackFunctions:
    """The types and functions for one way of stacking."""
    share, depth = stacking.per_thread, stacking.depth
    Stack, Total = (wp.types.vector(share, real) for real in (wp.float32, wp.float64))
    wide = "float" if share == 1 else f"float{share}"

    @wp.func_native(f"return address + 4 * (chunk * cells * {depth} + lane * {share});")
    def origin(address: wp.uint64, chunk: wp.int64, cells: wp.int64, lane: int) -> wp.uint64:
        """Where this thread's share of a chunk's first cell lies."""

    @wp.func_native(f"""
        const float* part = (const float*)origin + wp::uint64(unsigned(cell)) * {depth};
        {per_backend(f"const auto v = __ldg((const {wide}*)part); part = (const float*)&v;", "")}
        #pragma unroll
        for (int k = 0; k < {share}; ++k) sum.c[k] = fmaf(weight, part[k], sum.c[k]);
        return sum;
    """)
    def add_weighted(sum: Stack, weight: float, origin: wp.uint64, cell: int) -> Stack:
        """sum + weight · (this thread's share of a cell)."""

    return StackFunctions(Stack, Total, origin, add_weighted)


#: The fields that say where element (slice, line, cell) of an ordinary array lies.
PLAIN_FIELDS = {
    "plain": wp.uint64,
    "slices": wp.int32,
    "lines": wp.int32,
    "cells": wp.int32,
    "slice_stride": wp.int64,
    "line_stride": wp.int64,
}


@cache
def unstacker(stacking: Stacking, Arguments: Any, accumulate: bool) -> Any:
    """Make the function that writes one thread's totals into an ordinary array."""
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
                flags |= wp.where(store(a.plain, at, total[k]), 0, a.flag)
        raise_flags(a.status, flags)

    return unstack


@cache
def stack_kernel(stacking: Stacking) -> Kernel:
    """Fill a stacked array and its border. Given a ray table, scale line v by view v's step."""
    Stack, _, origin, _ = stack_functions(stacking)
    per_thread, lanes = stacking
    Arguments: Any = arguments(
        **PLAIN_FIELDS, stacked=wp.uint64, height=wp.int32, width=wp.int32, table=wp.uint64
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
                    values[k] = scale * _load(a.plain, start + wp.int64(z) * a.slice_stride)
        store(origin(a.stacked, wp.int64(chunk), wp.int64(area), lane), place, values)

    return stack
