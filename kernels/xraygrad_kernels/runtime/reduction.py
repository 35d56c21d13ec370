"""Sums over warps, blocks and grids, in FP64 and in a fixed order, so that results repeat.

On the CPU a warp and a block are each one work item.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel, on_cuda, per_backend
from xraygrad_kernels.runtime.memory import load_float64, store_float64, storer
from xraygrad_kernels.runtime.status import arrives_last, halted, raise_flags

#: The number of partial sums that the workspace holds for each total, whatever the data's size.
MAX_PARTIALS = 16896


@wp.func_native(per_backend("return blockDim.x;", "return 1;"))
def block_size() -> int:
    """The number of work items in a block."""


@wp.func
def item_range(item: int, items: int, size: int) -> tuple[wp.int64, wp.int64, wp.int64]:
    """Return the start, stop and stride of the indices below ``size`` that one work item takes.

    CUDA threads interleave, so that their loads coalesce. A CPU item takes one contiguous range.
    """
    k = wp.int64(item)
    if on_cuda():
        return k, wp.int64(size), wp.int64(items)
    start = wp.int64(size) * k // wp.int64(items)
    return start, wp.int64(size) * (k + wp.int64(1)) // wp.int64(items), wp.int64(1)


@wp.func_native(per_backend("return 32;", "return 1;"))
def warp_size() -> int:
    """The number of work items in a warp."""


def sum_over_warp(variable: str) -> str:
    """Return CUDA code that leaves a variable's sum over the warp in the warp's first thread."""
    return f"for (int k = 16; k; k /= 2) {variable} += __shfl_down_sync(~0u, {variable}, k);"


@wp.func_native(per_backend(sum_over_warp("value"), "") + "return value;")
def warp_sum(value: wp.float64) -> wp.float64:
    """Sum over the warp. Every thread must call it, and the first thread gets the result."""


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
    """Sum over the block. Every thread must call it, and the first thread gets the result."""


@wp.func_native(
    per_backend(
        """
        __shared__ int4 warps[32];
        #pragma unroll
        for (int k = 0; k < 4; ++k) {
        #if __CUDA_ARCH__ >= 800
            values.c[k] = __reduce_max_sync(~0u, values.c[k]);
        #else
            for (int step = 16; step; step /= 2)
                values.c[k] = ::max(values.c[k], __shfl_xor_sync(~0u, values.c[k], step));
        #endif
        }
        __syncthreads();
        if (threadIdx.x % 32 == 0)
            warps[threadIdx.x / 32] = {values.c[0], values.c[1], values.c[2], values.c[3]};
        __syncthreads();
        for (int warp = 0; warp < blockDim.x / 32; ++warp) {
            const int4 other = warps[warp];
            values = wp::max(values, wp::vec_t<4, wp::int32>(other.x, other.y, other.z, other.w));
        }
        """,
        "",
    )
    + "return values;"
)
def block_max(values: wp.vec4i) -> wp.vec4i:
    """Take four maxima over the block. Every thread must call it, and each gets the result."""


@wp.func_native(per_backend("__syncthreads();", ""))
def wait_for_block() -> None:
    """Wait until every thread of the block has come here."""


@wp.func_native(
    per_backend(
        "double sum = 0;\n#pragma unroll 8\n"
        "for (int k = threadIdx.x; k < count; k += blockDim.x)\n"
        "    sum += __ldcg((double*)partials + k);",
        "double sum = 0; for (int k = 0; k < count; ++k) sum += ((double*)partials)[k];",
    )
    + "return sum;"
)
def _sum_own_partials(partials: wp.uint64, count: int) -> wp.float64:
    """Sum the partials that fall to this thread when a block takes them in turn."""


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
    """Return the sum of ``value`` over all work items, and whether this thread has that sum.

    Each block stores its own sum in ``partials``, float64 (blocks,). The block that finishes last
    adds those up in index order, so the result does not depend on which block that is. ``slot``
    picks the status block's arrival counter. A large grid sets ``summed_later`` and leaves the
    partials to a second kernel, so that no block waits to be counted.
    """
    size = block_size()
    blocks = (items + size - 1) // size
    is_leader = item % size == 0
    total = block_sum(value)
    if is_leader:
        store_float64(partials, wp.int64(item // size), total)
    if summed_later:
        return total, False
    if not arrives_last(status, slot, blocks):
        return total, False
    return block_sum(_sum_own_partials(partials, blocks)), is_leader
    # endregion book:grid_sum


@wp.func
def mean_divisor(divisor: wp.float64, count: wp.uint64) -> wp.float64:
    """Return the number of terms in a mean, or 1 if there are none.

    That is ``divisor`` times the float64 at the address ``count``, or ``divisor`` if that is null.
    """
    product = divisor
    if count != wp.uint64(0):
        product *= load_float64(count, wp.int64(0))
    return wp.max(product, wp.float64(1))


@cache
def sum_partials_kernel(dtype: DType, accumulate: bool, by_block: bool) -> Kernel:
    """Make the kernel for out[j] = Σ partials[j·out_stride + k·term_stride] over k < terms.

    Each j gets a block if ``by_block`` is set, and otherwise one thread. The sum is divided by
    ``mean_divisor``, which is 1 unless ``divisor`` is set.
    """
    store = storer(dtype, wp.float64, accumulate)
    Arguments: Any = arguments(
        partials=wp.uint64,  # float64, laid out by the two strides
        out=wp.uint64,  # dtype, (size,)
        size=wp.int32,
        terms=wp.int64,
        out_stride=wp.int64,
        term_stride=wp.int64,
        divisor=wp.float64,
        count=wp.uint64,  # float64, (1,), optional
        flag=wp.int32,  # raised if a sum is not finite
    )

    @kernel("sum_partials", Arguments, launch_bounds=1024)
    def sum_partials(a: Arguments) -> None:
        item = a.first + wp.tid()
        threads = wp.where(by_block, block_size(), 1)
        j = item // threads
        if halted(a.status) or j >= a.size:
            return
        total = wp.float64(0)
        k = wp.int64(item % threads)
        while k < a.terms:
            total += load_float64(a.partials, wp.int64(j) * a.out_stride + k * a.term_stride)
            k += wp.int64(threads)
        if wp.static(by_block):
            total = block_sum(total)
        if item % threads == 0:
            total /= mean_divisor(a.divisor, a.count)
            raise_flags(a.status, wp.where(store(a.out, wp.int64(j), total), 0, a.flag))

    return sum_partials
