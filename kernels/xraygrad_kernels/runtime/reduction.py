"""FP64 sums in a fixed order. On the CPU a block is one work item."""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel, on_cuda, per_backend
from xraygrad_kernels.runtime.memory import loader, storer
from xraygrad_kernels.runtime.status import arrives_last, halted, raise_flags

#: Partial sums set aside for each total, whatever the size of the data.
MAX_PARTIALS = 16896

_load = loader(wp.float64)
_store = storer(wp.float64, wp.float64, False)


@wp.func_native(per_backend("return blockDim.x;", "return 1;"))
def block_size() -> int:
    """The number of work items in a block."""


@wp.func
def share(item: int, items: int, size: int) -> tuple[wp.int64, wp.int64, wp.int64]:
    """The start, stop and step of an item's terms: interleaved on CUDA, one stretch on the CPU."""
    k = wp.int64(item)
    if on_cuda():
        return k, wp.int64(size), wp.int64(items)
    start = wp.int64(size) * k // wp.int64(items)
    return start, wp.int64(size) * (k + wp.int64(1)) // wp.int64(items), wp.int64(1)


@wp.func_native(per_backend("return 32;", "return 1;"))
def warp_size() -> int:
    """The number of work items in a warp."""


def sum_over_warp(variable: str) -> str:
    """CUDA code that leaves a variable's sum over the warp in the warp's first thread."""
    return f"for (int k = 16; k; k /= 2) {variable} += __shfl_down_sync(~0u, {variable}, k);"


@wp.func_native(per_backend(sum_over_warp("value"), "") + "return value;")
def warp_sum(value: wp.float64) -> wp.float64:
    """The sum over the warp, in its first thread. Every thread must call it."""


@wp.func_native(
    per_backend(
        sum_over_warp("value")
        + """
        __shared__ double warps[32];
        __syncthreads();
        if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
        __syncthreads();
        if (threadIdx.x == 0)
            for (int warp = 1; warp < blockDim.x / 32; ++warp) value += warps[warp];
        return value;
        """,
        "return value;",
    )
)
def block_sum(value: wp.float64) -> wp.float64:
    """The sum over the block, in its first thread. Every thread must call it."""


@wp.func_native(
    per_backend(
        "double sum = 0;\n#pragma unroll 8\n"
        "for (int k = threadIdx.x; k < count; k += blockDim.x)\n"
        "    sum += __ldcg((double*)partials + k);",
        "double sum = 0; for (int k = 0; k < count; ++k) sum += ((double*)partials)[k];",
    )
    + "return sum;"
)
def _share_of_partials(partials: wp.uint64, count: int) -> wp.float64: ...


# region book:grid_sum
@wp.func
def grid_sum(
    value: wp.float64,
    item: int,
    items: int,
    partials: wp.uint64,
    status: wp.uint64,
    slot: int,
    summed_later: bool = False,
) -> tuple[wp.float64, bool]:
    """The sum of ``value`` over all work items, and whether this thread is the one that holds it.

    Each block stores its own sum. Whichever block finishes last adds those up in index order,
    so the result does not depend on which one that is. A large grid leaves them to a later
    kernel, so that no block waits to be counted.
    """
    size = block_size()
    blocks = (items + size - 1) // size
    leads = item % size == 0
    total = block_sum(value)
    if leads:
        _store(partials, wp.int64(item // size), total)
    if summed_later:
        return total, False
    if not arrives_last(status, slot, blocks):
        return total, False
    return block_sum(_share_of_partials(partials, blocks)), leads
    # endregion book:grid_sum


@wp.func
def mean_divisor(divisor: wp.float64, count: wp.uint64) -> wp.float64:
    """``divisor`` times the number at the address ``count``, unless that is 0; at least 1."""
    product = divisor
    if count != wp.uint64(0):
        product *= _load(count, wp.int64(0))
    return wp.max(product, wp.float64(1))


@cache
def sum_partials_kernel(dtype: DType, accumulate: bool, by_block: bool) -> Kernel:
    """out[j] = Σ partials[j·out_stride + k·term_stride] over k < terms, a block or thread per j.

    The sum is divided by the ``mean_divisor``, which is 1 unless its fields are set.
    """
    store = storer(dtype, wp.float64, accumulate)
    Arguments: Any = arguments(
        partials=wp.uint64,
        out=wp.uint64,
        size=wp.int32,
        terms=wp.int64,
        out_stride=wp.int64,
        term_stride=wp.int64,
        divisor=wp.float64,
        count=wp.uint64,
        flag=wp.int32,
    )

    @kernel("fold", Arguments, launch_bounds=1024)
    def fold(a: Arguments) -> None:
        item = a.first + wp.tid()
        team = wp.where(by_block, block_size(), 1)
        j = item // team
        if halted(a.status) or j >= a.size:
            return
        total = wp.float64(0)
        k = wp.int64(item % team)
        while k < a.terms:
            total += _load(a.partials, wp.int64(j) * a.out_stride + k * a.term_stride)
            k += wp.int64(team)
        if wp.static(by_block):
            total = block_sum(total)
        if item % team == 0:
            total /= mean_divisor(a.divisor, a.count)
            raise_flags(a.status, wp.where(store(a.out, wp.int64(j), total), 0, a.flag))

    return fold
