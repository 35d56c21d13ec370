"""Copies between volumes or projections and the periodic, stacked arrays of ``fourier_slices``.

One launch copies one chunk of slices. Each element of a batch counts as having an even number of
slices, the last of which may be empty, so that no complex number holds parts of two elements.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.projection.stacks import UNSTACKED_FIELDS, Stacking, stack_functions
from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel
from xraygrad_kernels.runtime.memory import loader, storer
from xraygrad_kernels.runtime.status import halted, raise_flags

#: The number of adjacent cells that adjacent threads copy, which fill one 32-byte sector.
CELLS_TOGETHER = wp.constant(8)
# ``slices`` counts those of one element here, and ``group_stride`` leads to the next element.
# The pairs are for the lines and the cells.
_Arguments: Any = arguments(
    **UNSTACKED_FIELDS,
    batch=wp.int32,
    first_slice=wp.int32,  # the chunk's first, among those of the whole batch
    stacked=wp.uint64,
    **dict.fromkeys(("line_period", "cell_period"), wp.int32),  # the stacked array's size
    **dict.fromkeys(("line_pitch", "cell_pitch"), wp.int32),  # its strides, in cells
    **dict.fromkeys(("line_origin", "cell_origin"), wp.int32),  # what lies first in it
    **dict.fromkeys(("first_cell", "stop_cell"), wp.int32),  # the cells that it has
    **dict.fromkeys(("line_factors", "cell_factors"), wp.uint64),  # optional, (lines,), (cells,)
    flag=wp.int32,
)


@wp.func
def _locate(item: int, lanes: int, cells: int) -> tuple[int, int, int]:
    """Return a thread's lane, line and cell. The cell may be past the last."""
    groups = (cells - 1) // CELLS_TOGETHER + 1
    group = item // CELLS_TOGETHER // lanes
    cell = group % groups * CELLS_TOGETHER + item % CELLS_TOGETHER
    return item // CELLS_TOGETHER % lanes, group // groups, cell


@wp.func
def _pair_offset(a: _Arguments, first: int) -> tuple[wp.int64, int]:
    """Return the offset of one of a chunk's even slices, and how many of it and the next exist."""
    even = a.slices + a.slices % 2
    element = (a.first_slice + first) // even
    z = (a.first_slice + first) % even
    offset = wp.int64(element) * a.group_stride + wp.int64(z) * a.slice_stride
    return offset, wp.where(element < a.batch, a.slices - z, 0)


@cache
def _factor_loader(real: DType) -> Any:
    load = loader(real)

    @wp.func
    def factor(a: _Arguments, line: int, cell: int) -> real:
        if a.line_factors == wp.uint64(0):
            return real(1)
        return load(a.line_factors, wp.int64(line)) * load(a.cell_factors, wp.int64(cell))

    return factor


@cache
def stack_kernel(stacking: Stacking, real: DType) -> Kernel:
    """Make the kernel that fills the whole stacked array, with zeros where there is no data."""
    Stack, _, origin, _, store = stack_functions(stacking, real)
    load, factor = loader(real), _factor_loader(real)
    per_thread, lanes = stacking

    @kernel("stack_periodic", _Arguments)
    def stack_periodic(a: _Arguments) -> None:
        item = a.first + wp.tid()
        lane, down, across = _locate(item, lanes, a.cell_period)
        if item >= a.items or across >= a.cell_period or halted(a.status):
            return
        line = (down + a.line_origin) % a.line_period
        cell = a.first_cell + (across + a.cell_origin - a.first_cell) % a.cell_period
        values = Stack()
        if line < a.lines and cell < a.stop_cell:
            start = wp.int64(line) * a.line_stride + wp.int64(cell)
            scale = factor(a, line, cell)
            for pair in range(wp.static(per_thread // 2)):
                offset, count = _pair_offset(a, lane * per_thread + 2 * pair)
                for k in range(2):
                    if k < count:
                        at = start + offset + wp.int64(k) * a.slice_stride
                        values[2 * pair + k] = scale * load(a.unstacked, at)
        stacked = origin(a.stacked, wp.int64(0), wp.int64(0), lane)
        store(stacked, down * a.line_pitch + across * a.cell_pitch, values)

    return stack_periodic


@cache
def unstack_kernel(stacking: Stacking, real: DType, accumulate: bool) -> Kernel:
    """Make the transpose of that kernel, which writes every cell of the chunk's slices."""
    Stack, _, origin, add_weighted, _ = stack_functions(stacking, real)
    store, factor = storer(real, real, accumulate), _factor_loader(real)
    per_thread, lanes = stacking

    @kernel("unstack_periodic", _Arguments)
    def unstack_periodic(a: _Arguments) -> None:
        item = a.first + wp.tid()
        lane, line, cell = _locate(item, lanes, a.cells)
        if item >= a.items or cell >= a.cells or halted(a.status):
            return
        values = Stack()
        if cell >= a.first_cell and cell < a.stop_cell:
            down = (line - a.line_origin + a.line_period) % a.line_period
            across = (cell - a.cell_origin + a.cell_period) % a.cell_period
            stacked = origin(a.stacked, wp.int64(0), wp.int64(0), lane)
            place = down * a.line_pitch + across * a.cell_pitch
            values = add_weighted(values, factor(a, line, cell), stacked, place)
        start = wp.int64(line) * a.line_stride + wp.int64(cell)
        flags = int(0)
        for pair in range(wp.static(per_thread // 2)):
            offset, count = _pair_offset(a, lane * per_thread + 2 * pair)
            for k in range(2):
                if k < count:
                    at = start + offset + wp.int64(k) * a.slice_stride
                    flags |= wp.where(store(a.unstacked, at, values[2 * pair + k]), 0, a.flag)
        raise_flags(a.status, flags)

    return unstack_periodic
