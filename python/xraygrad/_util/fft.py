"""Fast Fourier transforms in place, by cuFFT on a GPU and by SciPy on the CPU.

They work on memory that the caller owns, and queue their work on the caller's stream. So they
allocate nothing, wait for nothing, and can be captured in a CUDA graph.
"""

import ctypes
import math
import threading
from functools import cache
from typing import NamedTuple

import numpy as np
import warp as wp

from xraygrad._util.errors import ContractError, XraygradError, one_line
from xraygrad._util.libraries import require
from xraygrad._util.threads import cpu_threads
from xraygrad_kernels.math.integers import ceil_div, next_power_of_two
from xraygrad_kernels.runtime.warp_internals import cuda_context

#: The odd factors of the lengths that both libraries transform fastest.
_ODD_FACTORS = (1, 3, 5, 7, 9)


def fast_length(least: int) -> int:
    """Return a length, not below this one, whose transform is fast."""
    return min(odd * next_power_of_two(ceil_div(least, odd)) for odd in _ODD_FACTORS)


class Signals(NamedTuple):
    """The layout of a contiguous array of complex signals, whose shape is (number, *shape).

    cuFFT is many times slower on signals that are interleaved, so that layout is not offered.
    """

    #: The shape of one signal, every axis of which is transformed.
    shape: tuple[int, ...]
    number: int
    #: The type of a real or an imaginary part: ``wp.float32`` or ``wp.float64``.
    real: type

    @property
    def size_in_bytes(self) -> int:
        return 2 * wp.types.type_size_in_bytes(self.real) * self.number * math.prod(self.shape)


class HostFft:
    """SciPy's transform of such an array."""

    work_bytes = 0

    def __init__(self, signals: Signals) -> None:
        self._signals = signals

    def run(self, address: int, work: int, inverse: bool, stream: wp.Stream | None) -> None:
        """Transform the array at an address. Neither direction divides by the length."""
        from scipy import fft

        shape, number, real = self._signals
        memory = memoryview((ctypes.c_byte * self._signals.size_in_bytes).from_address(address))
        values = np.frombuffer(memory, np.complex64 if real is wp.float32 else np.complex128)
        values, axes = values.reshape(number, *shape), range(1, len(shape) + 1)
        transform, norm = (fft.ifftn, "forward") if inverse else (fft.fftn, "backward")
        result = transform(values, axes=axes, norm=norm, overwrite_x=True, workers=cpu_threads())
        if result.ctypes.data != address:  # SciPy may work in place, but does not promise to.
            values[...] = result


class CudaFft:
    """A cuFFT plan for such an array. It needs ``work_bytes`` of scratch for each run."""

    def __init__(self, signals: Signals, device: wp.Device) -> None:
        if device.is_capturing:
            raise ContractError(
                "an FFT cannot be planned while a CUDA graph is captured: "
                "make the same call once before the capture"
            )
        require("nvmath", "an FFT on CUDA", package="nvmath-python nvidia-cufft")
        from nvmath.bindings import cufft

        self._cufft, self._device, self._lock = cufft, device, threading.Lock()
        shape, number, real = signals
        layout = list(shape), 1, math.prod(shape)
        kind = cufft.Type.C2C if real is wp.float32 else cufft.Type.Z2Z
        try:
            with cuda_context(device):
                self._plan = cufft.create()
                cufft.set_auto_allocation(self._plan, 0)
                self.work_bytes: int = cufft.make_plan_many64(
                    self._plan, len(shape), list(shape), *layout, *layout, kind, number
                )
        except (cufft.cuFFTError, RuntimeError) as failure:
            raise XraygradError(
                f"cuFFT cannot plan {number} transforms of shape {shape}: {one_line(failure)}"
            ) from None

    def run(self, address: int, work: int, inverse: bool, stream: wp.Stream | None) -> None:
        """Queue the transform of the array at an address. Neither direction divides."""
        with self._lock, cuda_context(self._device):
            self._cufft.set_stream(self._plan, (stream and stream.cuda_stream) or 0)
            self._cufft.set_work_area(self._plan, work)
            self._cufft.xt_exec(self._plan, address, address, 1 if inverse else -1)


@cache
def _plan(signals: Signals, alias: str) -> HostFft | CudaFft:
    device = wp.get_device(alias)
    return CudaFft(signals, device) if device.is_cuda else HostFft(signals)


def plan_fft(signals: Signals, device: wp.Device) -> HostFft | CudaFft:
    """Return the transform for a layout. It is kept for ever, as a graph may read its tables."""
    return _plan(signals, device.alias)
