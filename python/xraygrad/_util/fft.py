"""Fast Fourier transforms, by cuFFT on a GPU and by SciPy on the CPU.

Complex signals are transformed in place, and real grids to and from their spectra. Both work on
memory that the caller owns, and queue their work on the caller's stream. So on a GPU they allocate
nothing, wait for nothing, and can be captured in a CUDA graph.
"""

import ctypes
import math
import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad._util.errors import ContractError, XraygradError, one_line
from xraygrad._util.libraries import require
from xraygrad._util.threads import cpu_threads, run_together
from xraygrad_kernels.math.integers import ceil_div, next_power_of_two
from xraygrad_kernels.runtime.warp_internals import cuda_context

#: The odd factors of the lengths that both libraries transform fastest.
_ODD_FACTORS = (1, 3, 5, 7, 9)
#: The CPU transforms this many points of a real grid at a time, which stay in its cache.
_SLAB_POINTS = 2**17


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


class RealGrids(NamedTuple):
    """The layout of contiguous real 3-D grids, whose spectra matter only at low frequencies."""

    shape: tuple[int, int, int]
    number: int
    real: type
    #: The highest frequency that matters along each axis, which is under half its length.
    band: tuple[int, int, int]

    def spectrum_shape(self, cuda: bool) -> tuple[int, int, int]:
        """Return the shape of one grid's complex spectrum. The CPU leaves out what it can.

        Negative frequencies count from the end of the first two axes, and the last has none.
        """
        nz, ny, nx = self.shape
        return (nz, ny, nx // 2 + 1) if cuda else (nz, 2 * self.band[1] + 1, self.band[2] + 1)


def _host_array(address: int, shape: tuple[int, ...], real: type) -> npt.NDArray[Any]:
    size = wp.types.type_size_in_bytes(real) * math.prod(shape)
    memory = memoryview((ctypes.c_byte * size).from_address(address))
    return np.frombuffer(memory, wp.dtype_to_numpy(real)).reshape(shape)


def _complex_host_array(address: int, shape: tuple[int, ...], real: type) -> npt.NDArray[Any]:
    parts = _host_array(address, (*shape, 2), real)
    return parts.view(np.complex64 if real is wp.float32 else np.complex128)[..., 0]


def _transform_in_place(
    values: npt.NDArray[Any], axes: Sequence[int], inverse: bool, threads: int
) -> None:
    from scipy import fft

    transform, norm = (fft.ifftn, "forward") if inverse else (fft.fftn, "backward")
    result = transform(values, axes=axes, norm=norm, overwrite_x=True, workers=threads)
    if (
        result.ctypes.data != values.ctypes.data
    ):  # SciPy may work in place, but does not promise to.
        values[...] = result


class HostFft:
    """SciPy's transform of complex signals."""

    work_bytes = 0

    def __init__(self, signals: Signals) -> None:
        self._signals = signals

    def run(self, address: int, work: int, inverse: bool, stream: wp.Stream | None) -> None:
        """Transform the array at an address. Neither direction divides by the length."""
        shape, number, real = self._signals
        values = _complex_host_array(address, (number, *shape), real)
        _transform_in_place(values, range(1, len(shape) + 1), inverse, cpu_threads())


class HostRealFft:
    """SciPy's transform of real grids, one axis at a time, so that it can stay within the band."""

    work_bytes = 0

    def __init__(self, grids: RealGrids, inverse: bool) -> None:
        self._grids, self._inverse = grids, inverse

    def run(self, source: int, target: int, work: int, stream: wp.Stream | None) -> None:
        """Take the grids at one address to their spectra at another, or the other way round."""
        (nz, ny, nx), number, real, _ = self._grids
        at_grids, at_spectra = (target, source) if self._inverse else (source, target)
        planes = _host_array(at_grids, (number * nz, ny, nx), real)
        shape = self._grids.spectrum_shape(cuda=False)
        spectra = _complex_host_array(at_spectra, (number, *shape), real)
        bands, step = spectra.reshape(number * nz, *shape[1:]), ceil_div(_SLAB_POINTS, ny * nx)
        starts = range(0, len(planes), step)
        threads = min(cpu_threads(), len(starts))

        def over_slabs(thread: int) -> None:
            transform = self._planes_from_bands if self._inverse else self._bands_from_planes
            for start in starts[thread::threads]:
                transform(planes[start : start + step], bands[start : start + step])

        if self._inverse:
            _transform_in_place(spectra, [1], True, threads)
        run_together([partial(over_slabs, thread) for thread in range(threads)])
        if not self._inverse:
            _transform_in_place(spectra, [1], False, threads)

    def _bands_from_planes(self, planes: npt.NDArray[Any], bands: npt.NDArray[Any]) -> None:
        from scipy import fft

        (_, ny, _), (_, high_y, high_x) = self._grids.shape, self._grids.band
        columns = fft.rfft(planes)[..., : high_x + 1]
        _transform_in_place(columns, [1], False, 1)
        np.concatenate([columns[:, : high_y + 1], columns[:, ny - high_y :]], axis=1, out=bands)

    def _planes_from_bands(self, planes: npt.NDArray[Any], bands: npt.NDArray[Any]) -> None:
        from scipy import fft

        (_, ny, nx), (_, high_y, high_x) = self._grids.shape, self._grids.band
        whole = np.zeros((len(planes), ny, nx // 2 + 1), bands.dtype)
        columns = whole[..., : high_x + 1]
        columns[:, : high_y + 1], columns[:, ny - high_y :] = np.split(bands, [high_y + 1], axis=1)
        _transform_in_place(columns, [1], True, 1)
        planes[...] = fft.irfft(whole, nx, norm="forward")


class _CufftPlan:
    """A cuFFT plan of a kind such as "C2C". It needs ``work_bytes`` of scratch for each run."""

    def __init__(self, shape: Sequence[int], number: int, kind: str, device: wp.Device) -> None:
        if device.is_capturing:
            raise ContractError(
                "an FFT cannot be planned while a CUDA graph is captured: "
                "make the same call once before the capture"
            )
        require("nvmath", "an FFT on CUDA", package="nvmath-python nvidia-cufft")
        from nvmath.bindings import cufft

        self._cufft, self._device, self._lock = cufft, device, threading.Lock()
        halved = [*shape[:-1], shape[-1] // 2 + 1]
        source = halved if kind in ("C2R", "Z2D") else list(shape)
        target = halved if kind in ("R2C", "D2Z") else list(shape)
        layouts = source, 1, math.prod(source), target, 1, math.prod(target)
        try:
            with cuda_context(device):
                self._plan = cufft.create()
                cufft.set_auto_allocation(self._plan, 0)
                self.work_bytes: int = cufft.make_plan_many64(
                    self._plan, len(shape), list(shape), *layouts, cufft.Type[kind], number
                )
        except (cufft.cuFFTError, RuntimeError) as failure:
            raise XraygradError(
                f"cuFFT cannot plan {number} transforms of shape {shape}: {one_line(failure)}"
            ) from None

    def _queue(
        self, source: int, target: int, work: int, inverse: bool, stream: wp.Stream | None
    ) -> None:
        with self._lock, cuda_context(self._device):
            self._cufft.set_stream(self._plan, (stream and stream.cuda_stream) or 0)
            self._cufft.set_work_area(self._plan, work)
            self._cufft.xt_exec(self._plan, source, target, 1 if inverse else -1)


class CudaFft(_CufftPlan):
    """cuFFT's transform of complex signals."""

    def __init__(self, signals: Signals, device: wp.Device) -> None:
        kind = "C2C" if signals.real is wp.float32 else "Z2Z"
        super().__init__(signals.shape, signals.number, kind, device)

    def run(self, address: int, work: int, inverse: bool, stream: wp.Stream | None) -> None:
        """Queue the transform of the array at an address. Neither direction divides."""
        self._queue(address, address, work, inverse, stream)


class CudaRealFft(_CufftPlan):
    """cuFFT's transform of real grids."""

    def __init__(self, grids: RealGrids, inverse: bool, device: wp.Device) -> None:
        kinds = ("R2C", "C2R") if grids.real is wp.float32 else ("D2Z", "Z2D")
        super().__init__(grids.shape, grids.number, kinds[inverse], device)
        self._inverse = inverse

    def run(self, source: int, target: int, work: int, stream: wp.Stream | None) -> None:
        """Queue the transform from the array at one address to that at another."""
        self._queue(source, target, work, self._inverse, stream)


@cache
def _plan(signals: Signals, alias: str) -> HostFft | CudaFft:
    device = wp.get_device(alias)
    return CudaFft(signals, device) if device.is_cuda else HostFft(signals)


def plan_fft(signals: Signals, device: wp.Device) -> HostFft | CudaFft:
    """Return the transform for a layout. It is kept for ever, as a graph may read its tables."""
    return _plan(signals, device.alias)


@cache
def _plan_real(grids: RealGrids, inverse: bool, alias: str) -> HostRealFft | CudaRealFft:
    device = wp.get_device(alias)
    return CudaRealFft(grids, inverse, device) if device.is_cuda else HostRealFft(grids, inverse)


def plan_real_fft(grids: RealGrids, inverse: bool, device: wp.Device) -> HostRealFft | CudaRealFft:
    """Return the transform of real grids to their spectra, or its inverse, kept for ever.

    Neither divides by the size. The inverse overwrites its spectra, which must be zero outside the
    band, and Hermitian where the last axis's frequency is zero.
    """
    return _plan_real(grids, inverse, device.alias)
