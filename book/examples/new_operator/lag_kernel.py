"""The kernel of detector lag: each frame keeps a fraction of the one before it."""

# region book:kernel
from functools import cache

import warp as wp

from xraygrad_kernels.runtime.build import arguments, kernel
from xraygrad_kernels.runtime.memory import loader, storer
from xraygrad_kernels.runtime.status import halted, raise_flags

Arguments = arguments(
    source=wp.uint64,  # the address of (views, pixels) floats
    target=wp.uint64,  # likewise
    views=wp.int32,
    decay=wp.float64,
    flag=wp.int32,  # the status flag to raise for a result that is not finite
)


@cache
def lag_kernel(dtype, adjoint, accumulate):
    """Make the kernel, in which a thread follows one pixel through the views."""
    load, store = loader(dtype), storer(dtype, wp.float64, accumulate)

    @kernel("detector_lag", Arguments)
    def detector_lag(a: Arguments):
        pixel = a.first + wp.tid()
        if halted(a.status) or pixel >= a.items:
            return
        signal = wp.float64(0)
        for step in range(a.views):
            view = wp.where(adjoint, a.views - 1 - step, step)
            index = wp.int64(view * a.items + pixel)
            signal = a.decay * signal + wp.float64(load(a.source, index))
            if not store(a.target, index, signal):
                raise_flags(a.status, a.flag)

    return detector_lag
    # endregion book:kernel
