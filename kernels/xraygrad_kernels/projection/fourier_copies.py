"""Copies between volumes or projections and the complex, periodic arrays that are transformed.

One launch copies one chunk of slices, in pairs. Each element of a batch counts as having an even
number of slices, the last of which may be empty, so that no pair joins two elements.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.projection.stacks import UNSTACKED_FIELDS
from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel
from xraygrad_kernels.runtime.memory import complex_access, loader, storer
from xraygrad_kernels.runtime.status import halted, raise_flags

# ``slices`` counts those of one element here, and ``group_stride`` leads to the next element.
_Arguments: Any = arguments(
    **UNSTACKED_FIELDS,
    batch=wp.int32,
    first_pair=wp.int32,  # the chunk's first, among those of the whole batch
    periodic=wp.uint64,  # complex, (pairs, line_period, cell_period)
    **dict.fromkeys(("line_period", "cell_period"), wp.int32),
    **dict.fromkeys(("line_origin", "cell_origin"), wp.int32),  # what lies first in it
    **dict.fromkeys(("first_cell", "stop_cell"), wp.int32),  # the cells that it has
    **dict.fromkeys(("line_factors", "cell_factors"), wp.uint64),  # optional, (lines,), (cells,)
    threads=wp.int32,  # the number that share a line, taking its cells in turn
    flag=wp.int32,
)


@wp.func
def _line_offset(a: _Arguments, pair: int, line: int) -> tuple[wp.int64, int]:
    """Return the offset of a line in a pair's first slice, and how many of its slices exist."""
    pairs = (a.slices + 1) // 2
    element = (a.first_pair + pair) // pairs
    z = (a.first_pair + pair) % pairs * 2
    offset = wp.int64(element) * a.group_stride + wp.int64(z) * a.slice_stride
    count = wp.where(element < a.batch and line < a.lines, wp.min(a.slices - z, 2), 0)
    return offset + wp.int64(line) * a.line_stride, count


@cache
def _factor_loader(real: DType) -> Any:
    load = loader(real)

    @wp.func(inline=True)
    def factor(a: _Arguments, line: int, cell: int) -> real:
        if a.line_factors == wp.uint64(0):
            return real(1)
        return load(a.line_factors, wp.int64(line)) * load(a.cell_factors, wp.int64(cell))

    return factor


@cache
def pad_kernel(real: DType) -> Kernel:
    """Make the kernel that fills the whole periodic array, with zeros where there is no data."""
    (Pair, _, store_pair), load, factor = complex_access(real), loader(real), _factor_loader(real)

    @kernel("pad_slices", _Arguments)
    def pad_slices(a: _Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items:
            return
        row = item // a.threads
        line = (row % a.line_period + a.line_origin) % a.line_period
        offset, count = _line_offset(a, row // a.line_period, line)
        count = wp.where(halted(a.status), 0, count)
        for across in range(item % a.threads, a.cell_period, a.threads):
            cell = across + a.cell_origin
            cell -= wp.where(cell >= a.first_cell + a.cell_period, a.cell_period, 0)
            values = Pair()
            if count > 0 and cell < a.stop_cell:
                values[0] = load(a.unstacked, offset + wp.int64(cell))
                if count > 1:
                    values[1] = load(a.unstacked, offset + a.slice_stride + wp.int64(cell))
                values *= factor(a, line, cell)
            store_pair(a.periodic, row * a.cell_period + across, values)

    return pad_slices


@cache
def crop_kernel(real: DType, accumulate: bool) -> Kernel:
    """Make the transpose of that kernel, which writes every cell of the chunk's slices."""
    (Pair, load_pair, _), factor = complex_access(real), _factor_loader(real)
    store = storer(real, real, accumulate)

    @kernel("crop_slices", _Arguments)
    def crop_slices(a: _Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items or halted(a.status):
            return
        pair = item // a.threads // a.lines
        line = item // a.threads % a.lines
        offset, count = _line_offset(a, pair, line)
        row = pair * a.line_period + (line - a.line_origin + a.line_period) % a.line_period
        flags = int(0)
        for cell in range(item % a.threads, wp.where(count > 0, a.cells, 0), a.threads):
            values = Pair()
            if cell >= a.first_cell and cell < a.stop_cell:
                across = cell - a.cell_origin + wp.where(cell < a.cell_origin, a.cell_period, 0)
                values = load_pair(a.periodic, row * a.cell_period + across) * factor(a, line, cell)
            at = offset + wp.int64(cell)
            flags |= wp.where(store(a.unstacked, at, values[0]), 0, a.flag)
            if count > 1:
                flags |= wp.where(store(a.unstacked, at + a.slice_stride, values[1]), 0, a.flag)
        raise_flags(a.status, flags)

    return crop_slices
