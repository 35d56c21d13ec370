"""Single-distance phase retrieval for an object of one material.

D. Paganin et al., J. Microsc. 206 (2002) 33.
"""

import math

import warp as wp

from xraygrad._util.fft import Signals, fast_length, plan_fft
from xraygrad.ct._io.formats.units import HC
from xraygrad.ct._preprocess.device_scan import Array, launch
from xraygrad_kernels.ct import paganin as kernels
from xraygrad_kernels.math.integers import ceil_div

#: The filter's response falls by a factor of e in each length, and is cut off after this many.
_LENGTHS = 8
_PIXELS_AT_ONCE = 2**22


def filter_length(delta_over_beta: float, energy: float, distance: float) -> float:
    """Return the filter's length in millimetres, for an energy in keV and a distance in mm."""
    return math.sqrt(HC / energy * distance * delta_over_beta / (4 * math.pi))


def filter_reach(length: float) -> int:
    """Return how many pixels on each side count, for a filter of this length in pixels."""
    return math.ceil(_LENGTHS * length)


def retrieve_phase(transmission: Array, length: float) -> None:
    """Divide each view's spectrum by 1 + length² k², in place. Its edges are mirrored."""
    views, *sides = transmission.shape
    device = wp.get_device(transmission.device)
    padded = tuple(min(2 * side, fast_length(side + 2 * filter_reach(length))) for side in sides)
    pairs = min(ceil_div(_PIXELS_AT_ONCE, math.prod(padded)), ceil_div(views, 2))
    fft = plan_fft(Signals(padded, pairs, wp.float32), device)
    signals = wp.empty((pairs, *padded), dtype=wp.vec2, device=device)
    work = wp.empty(max(fft.work_bytes, 1), dtype=wp.uint8, device=device)
    stream = device.stream if device.is_cuda else None
    for first in range(0, views, 2 * pairs):
        some = transmission[first : min(first + 2 * pairs, views)]
        launch(kernels.pack, signals.shape, some, signals)
        fft.run(signals.ptr, work.ptr, False, stream)
        launch(kernels.low_pass, signals.shape, signals, length)
        fft.run(signals.ptr, work.ptr, True, stream)
        launch(kernels.unpack, some.shape, some, signals)
