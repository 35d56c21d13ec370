"""The kernels around the FFTs that filter each detector row, for filtered backprojection.

A chunk of rows is copied into a *buffer* of shape (pairs, length, 2), so that two rows form one
complex signal. The filter is real and even, so it keeps them apart. No pair joins two elements of a
batch. The filter is its own transpose, so the same kernels serve the VJP, in the opposite order.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel
from xraygrad_kernels.runtime.memory import complex_access, loader, storer
from xraygrad_kernels.runtime.status import halted, raise_flags

# array: (batch, views, rows, columns). Its first column lies at ``start`` in the buffer.
# ray_weights: (views, columns), and cosines: (rows, columns). Both are optional factors.
_Copying: Any = arguments(
    **dict.fromkeys(("array", "buffer", "ray_weights", "cosines"), wp.uint64),
    **dict.fromkeys(("batch", "views", "rows", "columns", "length", "start"), wp.int32),
    first_pair=wp.int32,  # the chunk's first, among those of the whole batch
    flag=wp.int32,
)


@cache
def _locator(real: DType) -> Any:
    load = loader(real)

    @wp.func(inline=True)
    def locate(a: _Copying, pair: int, part: int, column: int) -> tuple[wp.int64, real]:
        """Return a pixel's index in the array, or −1 if there is no such row, and its factor."""
        lines = a.views * a.rows
        pairs = (lines + 1) // 2
        element = (a.first_pair + pair) // pairs
        line = (a.first_pair + pair) % pairs * 2 + part
        factor = real(1)
        if element >= a.batch or line >= lines:
            return wp.int64(-1), factor
        if a.ray_weights != wp.uint64(0):
            factor = load(a.ray_weights, wp.int64(line // a.rows * a.columns + column))
        if a.cosines != wp.uint64(0):
            factor *= load(a.cosines, wp.int64(line % a.rows * a.columns + column))
        return wp.int64(element * lines + line) * wp.int64(a.columns) + wp.int64(column), factor

    return locate


@cache
def fill_kernel(real: DType) -> Kernel:
    """Make the kernel that fills the buffer with weighted rows amid zeros."""
    (Pair, _, store_pair), load, locate = complex_access(real), loader(real), _locator(real)

    @kernel("fill_rows", _Copying)
    def fill_rows(a: _Copying) -> None:
        item = a.first + wp.tid()
        if item >= a.items:
            return
        column = item % a.length - a.start
        values = Pair()
        if column >= 0 and column < a.columns and not halted(a.status):
            for part in range(2):
                index, factor = locate(a, item // a.length, part, column)
                if index >= wp.int64(0):
                    values[part] = factor * load(a.array, index)
        store_pair(a.buffer, item, values)

    return fill_rows


@cache
def take_kernel(real: DType, accumulate: bool) -> Kernel:
    """Make the transpose of that kernel, with a thread for each column of each pair."""
    (_, load_pair, _), locate = complex_access(real), _locator(real)
    store = storer(real, real, accumulate)

    @kernel("take_rows", _Copying)
    def take_rows(a: _Copying) -> None:
        item = a.first + wp.tid()
        if item >= a.items or halted(a.status):
            return
        pair = item // a.columns
        column = item % a.columns
        values = load_pair(a.buffer, pair * a.length + a.start + column)
        for part in range(2):
            index, factor = locate(a, pair, part, column)
            if index >= wp.int64(0):
                finite = store(a.array, index, factor * values[part])
                raise_flags(a.status, wp.where(finite, 0, a.flag))

    return take_rows


@cache
def multiply_kernel(real: DType) -> Kernel:
    """Make the kernel that multiplies each spectrum in the buffer by the response, (length,)."""
    (_, load_pair, store_pair), load = complex_access(real), loader(real)
    Arguments: Any = arguments(buffer=wp.uint64, response=wp.uint64, length=wp.int32)

    @kernel("multiply_spectra", Arguments)
    def multiply_spectra(a: Arguments) -> None:
        item = a.first + wp.tid()
        if item < a.items:
            gain = load(a.response, wp.int64(item % a.length))
            store_pair(a.buffer, item, load_pair(a.buffer, item) * gain)

    return multiply_spectra


@cache
def extend_kernel(real: DType) -> Kernel:
    """Make the kernel that continues each row beyond both ends, or the transpose of that.

    It takes a weighted sum of the pixels on one side of an end, and adds multiples of the sum to
    those on the other side. Each end has ``threads`` threads, which share the additions.
    """
    (Pair, load_pair, store_pair), load = complex_access(real), loader(real)
    Arguments: Any = arguments(
        **dict.fromkeys(("buffer", "read_weights", "write_weights"), wp.uint64),
        **dict.fromkeys(("length", "start", "columns", "reads", "writes", "threads"), wp.int32),
        reads_inside=wp.int32,  # whether the pixels that are summed are the row's own
    )

    @kernel("extend_rows", Arguments)
    def extend_rows(a: Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items:
            return
        side = item // a.threads % 2
        end = item // a.threads // 2 * a.length + a.start + side * a.columns
        reads_right = (side == 0) == (a.reads_inside != 0)
        total = wp.vec2d()
        for k in range(a.reads):
            pixel = load_pair(a.buffer, wp.where(reads_right, end + k, end - 1 - k))
            total += wp.vec2d(pixel * load(a.read_weights, wp.int64(k)))
        for k in range(item % a.threads, a.writes, a.threads):
            at = wp.where(reads_right, end - 1 - k, end + k)
            added = Pair(total) * load(a.write_weights, wp.int64(k))
            store_pair(a.buffer, at, load_pair(a.buffer, at) + added)

    return extend_rows
