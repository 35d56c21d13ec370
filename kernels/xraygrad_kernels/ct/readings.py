"""Kernels that take a detector's readings from the type in which they are stored to sinograms.

Stacks are (views, rows, columns), and frames are (rows, columns). ``counts`` is float32, and NaN
where a reading is masked. ``beam`` is the flat field less the dark, and ``exposure`` is each view's
beam relative to that. ``least`` is the transmission of a reading at or below the dark level.
"""

from functools import cache
from typing import Any

import warp as wp

wp.set_module_options({"enable_backward": False})

Stack, Frame, PerView = wp.array3d[float], wp.array2d[float], wp.array[float]


@cache
def stored_kernels(dtype: Any) -> tuple[wp.Kernel, wp.Kernel]:
    """Make the kernels that inspect and that bin readings which are stored in this type."""

    @wp.kernel(module="unique", enable_backward=False)
    def inspect_pixels(stored: wp.array3d[dtype], found: wp.array3d[int]) -> None:
        """Count each pixel's readings that are not finite, are negative, or have changed."""
        row, column = wp.tid()
        before, tally = float(stored[0, row, column]), wp.vec3i()
        for view in range(stored.shape[0]):
            value = float(stored[view, row, column])
            finite = wp.isfinite(value)
            changed = view > 0 and value != before
            tally += wp.vec3i(int(not finite), int(finite and value < 0.0), int(changed))
            before = value
        for kind in range(3):
            found[kind, row, column] = tally[kind]

    @wp.kernel(module="unique", enable_backward=False)
    def bin_readings(
        stored: wp.array3d[dtype],
        views: wp.array[int],
        dead: wp.array2d[bool],
        factor: int,
        counts: Stack,
    ) -> None:
        """Average each square's live pixels, in the chosen views. Negative readings become 0."""
        view, row, column = wp.tid()
        total, live = float(0.0), float(0.0)
        for down in range(row * factor, wp.min((row + 1) * factor, stored.shape[1])):
            for across in range(column * factor, (column + 1) * factor):
                if not dead[down, across]:
                    value = float(stored[views[view], down, across])
                    total += wp.where(wp.isfinite(value), wp.max(value, 0.0), wp.nan)
                    live += 1.0
        counts[view, row, column] = total / live

    return inspect_pixels, bin_readings


@wp.kernel
def mask_outliers(
    counts: Stack,
    beam: Frame,
    dark: Frame,
    exposure: PerView,
    dispersion: float,
    found: wp.array2d[int],
) -> None:
    """Mask the readings that are far above the open beam, and count each pixel's."""
    row, column = wp.tid()
    level, number = dark[row, column], int(0)
    for view in range(counts.shape[0]):
        open_beam = beam[row, column] * exposure[view]
        noise = wp.sqrt(dispersion) * wp.sqrt(wp.max(open_beam + level, dispersion))
        if counts[view, row, column] > level + 2.0 * open_beam + 8.0 * noise:
            counts[view, row, column] = wp.nan
            number += 1
    found[row, column] = number


@wp.kernel
def sum_signal(
    counts: Stack, beam: Frame, dark: Frame, columns: wp.array[int], sums: wp.array2d[wp.vec2d]
) -> None:
    """Add up the unmasked counts above the dark in some columns, and the open beam's there."""
    view, row = wp.tid()
    total = wp.vec2d()
    for k in range(columns.shape[0]):
        signal = counts[view, row, columns[k]] - dark[row, columns[k]]
        if not wp.isnan(signal):
            total += wp.vec2d(wp.vec2(signal, beam[row, columns[k]]))
    sums[view, row] = total


@wp.func
def _line_integral(count: float, open_beam: float, dark: float, least: float) -> float:
    transmission = (count - dark) / open_beam
    return -wp.log(wp.where(transmission <= 0.0, least, transmission))


@wp.kernel
def line_integrals(
    counts: Stack, beam: Frame, dark: Frame, exposure: PerView, least: float, depth: Stack
) -> None:
    """Correct the counts for the flat and dark fields and the exposure, and take the logarithm."""
    view, row, column = wp.tid()
    open_beam = beam[row, column] * exposure[view]
    depth[view, row, column] = _line_integral(
        counts[view, row, column], open_beam, dark[row, column], least
    )


@wp.kernel
def interpolate_gaps(counts: Stack, depth: Stack) -> None:
    """Fill each run of masked readings linearly along its row. A row with no other stays NaN."""
    view, row, start = wp.tid()
    readings, line, width = counts[view, row], depth[view, row], counts.shape[2]
    if not wp.isnan(readings[start]) or (start > 0 and wp.isnan(readings[wp.max(start - 1, 0)])):
        return
    stop = start + 1
    while stop < width and wp.isnan(readings[wp.min(stop, width - 1)]):
        stop += 1
    if stop - start == width:
        return
    left, right = wp.where(start > 0, start - 1, stop), wp.where(stop < width, stop, start - 1)
    for column in range(start, stop):
        along = float(column - start + 1) / float(stop - start + 1)
        line[column] = line[left] + (line[right] - line[left]) * along


@wp.kernel
def mean_of_first_axis(values: Stack, mean: Frame) -> None:
    """Average the values that are not NaN. The mean of none is 0."""
    j, k = wp.tid()
    total, number = wp.float64(0.0), int(0)
    for i in range(values.shape[0]):
        if not wp.isnan(values[i, j, k]):
            total += wp.float64(values[i, j, k])
            number += 1
    mean[j, k] = float(total / wp.float64(wp.max(number, 1)))


@wp.kernel
def to_paths(depth: Stack, gain_depth: Frame, depths: PerView, paths: PerView) -> None:
    """Take the pixels' gains out of line integrals, and put 0 for NaN.

    Then correct them for beam hardening by the table of ``paths`` at ``depths``, if there is one.
    """
    view, row, column = wp.tid()
    value = depth[view, row, column] - gain_depth[row, column]
    value = wp.where(wp.isnan(value), 0.0, value)
    if depths.shape[0] > 0:
        k = wp.clamp(wp.lower_bound(depths, value), 1, depths.shape[0] - 1)
        along = wp.clamp((value - depths[k - 1]) / (depths[k] - depths[k - 1]), 0.0, 1.0)
        value = wp.lerp(paths[k - 1], paths[k], along)
    depth[view, row, column] = value


@wp.kernel
def subtract_from_measured(
    counts: Stack,
    beam: Frame,
    dark: Frame,
    exposure: PerView,
    least: float,
    gain_depth: Frame,
    dispersion: float,
    depth: Stack,
    squares: wp.array2d[wp.vec3d],
) -> None:
    """Turn fitted line integrals into residuals.

    Sum their squares, the squares of the measured ones, and the variances of those.
    """
    row, column = wp.tid()
    total = wp.vec3d()
    for view in range(counts.shape[0]):
        open_beam = beam[row, column] * exposure[view]
        measured = _line_integral(counts[view, row, column], open_beam, dark[row, column], least)
        measured -= gain_depth[row, column]
        residual = measured - depth[view, row, column]
        depth[view, row, column] = residual
        if not wp.isnan(measured):
            signal = wp.max(counts[view, row, column] - dark[row, column], least * open_beam)
            variance = wp.min(dispersion / signal * (signal + dark[row, column]) / signal, 1.0)
            total += wp.vec3d(wp.vec3(residual * residual, measured * measured, variance))
    squares[row, column] = total
