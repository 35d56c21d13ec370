"""The steps that weight and filter each detector row, for filtered backprojection."""

from collections.abc import Callable
from typing import Any

import numpy as np
import warp as wp

from xraygrad._core.arguments import Shape
from xraygrad._core.fft_step import FftStep
from xraygrad._core.launch import KernelStep
from xraygrad._core.steps import Scratch, Step
from xraygrad._ops.projection.geometry_values import Doubles
from xraygrad._util.fft import Signals, fast_length
from xraygrad_kernels.math.integers import ceil_div
from xraygrad_kernels.projection import ramp_filter
from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.status import Flag

#: What multiplies the ramp, as a function of the cycles per pixel.
WINDOWS: dict[str, Callable[[Any], Any]] = {
    "hann": lambda frequency: np.cos(np.pi * frequency) ** 2,
    "shepp-logan": np.sinc,
    "ramp": np.ones_like,
}
#: About this many complex numbers are filtered at once, so that they stay in a GPU's cache.
CHUNK = 2**21


def _response(length: int, window: str) -> Doubles:
    """Return the filter's spectrum. The ramp is sampled in space, or the image would be offset."""
    lags = np.minimum(np.arange(length), length - np.arange(length))
    taps = np.where(lags % 2, -1 / (np.pi * np.maximum(lags, 1)) ** 2, (lags == 0) / 4)
    return np.fft.fft(taps).real * WINDOWS[window](np.fft.fftfreq(length))


class RampFilter:
    """Maps a batch of projections to filtered ones, and has the transpose of that.

    Args:
        projections: The shape of one element of the batch.
        wanted: The detector columns of the result, which may run beyond the detector.
        weights: The factors of the projections: ``ray_weights`` and perhaps ``cosines``, as the
            kernels of ``ramp_filter`` take them.
        extends: Whether each row is continued beyond its ends, fading out, and not by zeros.
        used: The scratch that it must leave alone.
    """

    def __init__(
        self,
        projections: Shape,
        wanted: range,
        weights: dict[str, Doubles],
        window: str,
        extends: bool,
        device: wp.Device,
        batch: int,
        real: DType,
        used: Scratch,
    ) -> None:
        views, rows, columns = projections
        self._device, self._real = device, real
        fade = columns // 2 if extends else 0
        lowest, highest = min(wanted.start, -fade), max(wanted.stop, columns + fade)
        longest_lag = max(wanted.stop + fade, columns + fade - wanted.start)
        length = fast_length(max(2 * longest_lag, highest - lowest))
        pairs = batch * ceil_div(views * rows, 2)
        self._chunks = min(ceil_div(pairs * length, CHUNK), pairs)
        self._signals = Signals((length,), ceil_div(pairs, max(self._chunks, 1)), real)
        self._buffer = used.then(self._signals.size_in_bytes)
        tables = weights | {"response": _response(length, window) / length}
        if fade:
            edge = max(columns // 64, 1)
            tables["edge_mean"] = np.full(edge, 1 / edge)
            tables["fade"] = np.cos(np.linspace(0, np.pi / 2, fade)) ** 2
        #: The host arrays that the steps name.
        self.constants = {k: v.astype(wp.dtype_to_numpy(real)) for k, v in tables.items()}
        shared = {"buffer": self._buffer, "length": length}
        lines = shared | {"batch": batch, "views": views, "rows": rows}
        self._measured = lines | {"columns": columns, "start": -lowest} | {k: k for k in weights}
        self._filtered = lines | {"columns": len(wanted), "start": wanted.start - lowest}
        self._ends = shared | {"columns": columns, "start": -lowest}

    def forward(self, source: str, target: Scratch) -> list[Step]:
        """Return the steps that filter the array named ``source`` into ``target``."""
        middle = [*self._extend("edge_mean", "fade"), *self._convolve()]
        origin, result = self._measured | {"array": source}, self._filtered | {"array": target}
        return self._for_each_chunk(origin, middle, result, accumulate=False)

    def transpose(self, source: Scratch, target: str, accumulate: bool) -> list[Step]:
        """Return the steps that take the gradient of the result to that of the projections."""
        middle = [*self._convolve(), *self._extend("fade", "edge_mean")]
        result = self._measured | {"array": target, "flag": Flag.GRADIENT.value}
        return self._for_each_chunk(self._filtered | {"array": source}, middle, result, accumulate)

    def _launch(self, kernel: Any, per_pair: int, fields: dict[str, Any]) -> Step:
        pairs = self._signals.number
        return KernelStep(kernel, pairs * per_pair, fields, pairs * self._signals.shape[0])

    def _extend(self, read: str, written: str) -> list[Step]:
        if "fade" not in self.constants:
            return []
        threads = 32 if self._device.is_cuda else 1
        fields = self._ends | {"threads": threads, "reads_inside": int(read == "edge_mean")}
        fields |= {"read_weights": read, "reads": len(self.constants[read])}
        fields |= {"write_weights": written, "writes": len(self.constants[written])}
        return [self._launch(ramp_filter.extend_kernel(self._real), 2 * threads, fields)]

    def _convolve(self) -> list[Step]:
        if not self._chunks:
            return []
        (length,), place = self._signals.shape, (self._buffer, self._signals, self._device)
        fields = {"buffer": self._buffer, "response": "response", "length": length}
        return [
            FftStep(*place, used=self._buffer, inverse=False),
            self._launch(ramp_filter.multiply_kernel(self._real), length, fields),
            FftStep(*place, used=self._buffer, inverse=True),
        ]

    def _for_each_chunk(
        self, origin: dict[str, Any], middle: list[Step], result: dict[str, Any], accumulate: bool
    ) -> list[Step]:
        fill = ramp_filter.fill_kernel(self._real)
        take = ramp_filter.take_kernel(self._real, accumulate)
        steps = []
        for chunk in range(self._chunks):
            place = {"first_pair": chunk * self._signals.number}
            steps += [self._launch(fill, origin["length"], origin | place), *middle]
            steps += [self._launch(take, result["columns"], result | place)]
        return steps
