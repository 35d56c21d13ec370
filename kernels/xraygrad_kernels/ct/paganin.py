"""Kernels of Paganin's filter. Two real views are the two parts of one complex signal."""

import warp as wp

from xraygrad_kernels.ct.readings import Stack

wp.set_module_options({"enable_backward": False})

Signals = wp.array3d[wp.vec2]


@wp.func
def _mirrored(index: int, length: int, padded: int) -> int:
    """Return the pixel that a place in a padded signal repeats. Both ends are mirrored."""
    if index < length:
        return index
    return wp.where(2 * index < padded + length, 2 * length - 1 - index, padded - 1 - index)


@wp.kernel
def pack(views: Stack, signals: Signals) -> None:
    """Copy views into padded signals. The last view fills any signals that are left over."""
    pair, j, k = wp.tid()
    row = _mirrored(j, views.shape[1], signals.shape[1])
    column = _mirrored(k, views.shape[2], signals.shape[2])
    first, second = wp.min(2 * pair, views.shape[0] - 1), wp.min(2 * pair + 1, views.shape[0] - 1)
    signals[pair, j, k] = wp.vec2(views[first, row, column], views[second, row, column])


@wp.kernel
def low_pass(spectra: Signals, length: float) -> None:
    """Divide by 1 + length² k², and by the size, which the transforms leave out."""
    pair, j, k = wp.tid()
    rows, columns = spectra.shape[1], spectra.shape[2]
    cycles = wp.vec2(
        float(wp.min(j, rows - j)) / float(rows), float(wp.min(k, columns - k)) / float(columns)
    )
    divisor = 1.0 + wp.length_sq(cycles * (wp.tau * length))
    spectra[pair, j, k] = spectra[pair, j, k] / (divisor * float(rows * columns))


@wp.kernel
def unpack(views: Stack, signals: Signals) -> None:
    """Copy the views back."""
    view, row, column = wp.tid()
    views[view, row, column] = signals[view // 2, row, column][view % 2]
