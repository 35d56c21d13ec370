"""The size of a summing kernel's grid, and the step that adds up its partial sums."""

from typing import Any

import warp as wp

from xraygrad._core.launch import KernelStep
from xraygrad._core.steps import Scratch
from xraygrad_kernels.elementwise.program import RESIDENT_THREADS
from xraygrad_kernels.math.integers import ceil_div
from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.reduction import MAX_PARTIALS, sum_partials_kernel
from xraygrad_kernels.runtime.status import Flag

_CPU_CHUNK = 2**14


def one_wave(device: wp.Device) -> int:
    """Return the number of threads that fill a GPU once."""
    return int(device.sm_count * RESIDENT_THREADS)


def summing_items(size: int, device: wp.Device, cost: int = 1) -> int:
    """Return the work items of a kernel that sums this many terms; on CUDA, in blocks of 256.

    A term takes as long as ``cost`` elements of a simple loss.
    """
    if device.is_cuda:
        return 256 * max(1, min(ceil_div(size, 256), one_wave(device) // 256))
    return max(1, min(size * cost // _CPU_CHUNK, size, MAX_PARTIALS))


def sum_partials_step(
    partials: Scratch,
    out: str | Scratch,
    dtype: DType,
    size: int,
    terms: int,
    *,
    term_stride: int = 1,
    by_block: bool = False,
    accumulate: bool = False,
    flag: Flag = Flag.NONE,
    **fields: Any,
) -> KernelStep:
    """Return the step that adds up ``terms`` float64 partial sums for each element of ``out``.

    They lie as [element][term], or else as [term][element] with the stride given.
    ``by_block`` lets the threads of a CUDA block share a long sum.
    """
    by_block, block_dim = by_block and terms > 64, 1024 if terms > 2048 else 256
    fields |= {"partials": partials, "out": out, "size": size, "terms": terms, "flag": flag.value}
    fields |= {"out_stride": terms if term_stride == 1 else 1, "term_stride": term_stride}
    kernel = sum_partials_kernel(dtype, accumulate, by_block)
    items = size * block_dim if by_block else size
    return KernelStep(kernel, items, fields, size * terms, block_dim)
