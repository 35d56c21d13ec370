"""Kernels that make new views from measured ones. ``readings`` has the terms and the shapes."""

import warp as wp

from xraygrad_kernels.ct.readings import Frame, PerView, Stack

wp.set_module_options({"enable_backward": False})

#: The interpolation takes this many pixels on each side of a point.
REACH = 3
_Weights = wp.types.vector(2 * REACH, float)


@wp.kernel
def to_transmission(counts: Stack, beam: Frame, dark: Frame, transmission: Stack) -> None:
    """Correct the counts for the flat and dark fields."""
    view, row, column = wp.tid()
    signal = counts[view, row, column] - dark[row, column]
    transmission[view, row, column] = signal / beam[row, column]


@wp.kernel
def to_counts(values: Stack, beam: Frame, dark: Frame) -> None:
    """Turn transmission back into counts, in place."""
    view, row, column = wp.tid()
    count = dark[row, column] + beam[row, column] * values[view, row, column]
    values[view, row, column] = wp.where(count < 0.0, 0.0, count)


@wp.kernel
def fill_masked_rows(values: Stack, first_column: Frame) -> None:
    """Fill each row that is NaN from the nearest one in its view that is not, or else with 1."""
    view, row, column = wp.tid()
    if not wp.isnan(first_column[view, row]):
        return
    values[view, row, column] = 1.0
    for k in range(2, 2 * values.shape[1]):
        other = wp.clamp(row + wp.where(k % 2 == 0, k // 2, -(k // 2)), 0, values.shape[1] - 1)
        if not wp.isnan(first_column[view, other]):
            values[view, row, column] = values[view, other, column]
            return


@wp.func
def _lagrange_weights(fraction: float) -> _Weights:
    weights = _Weights(1.0)
    for k in range(2 * REACH):
        for other in range(2 * REACH):
            if other != k:
                distance = fraction - float(other + 1 - REACH)
                weights[k] = weights[k] * distance * (1.0 / float(k - other))
    return weights


@wp.kernel
def resample(
    values: Stack,
    counts: Stack,
    starts: wp.array[wp.vec2d],
    step: wp.vec2d,
    shifts: PerView,
    resampled: Stack,
) -> None:
    """Interpolate each view along straight lines, by polynomials of the fifth degree.

    A new row begins at its start (row, column), moved by the view's shift, and goes on by ``step``.
    A new reading is NaN if it lies beyond the detector's sides, or the nearest count is NaN.
    """
    view, row, column = wp.tid()
    last_row, last_column = values.shape[1] - 1, values.shape[2] - 1
    point = starts[row] + step * wp.float64(column)
    down, across = point[0], point[1] + wp.float64(shifts[view])
    top, left = wp.floor(down), wp.floor(across)
    row_weights = _lagrange_weights(float(down - top))
    column_weights = _lagrange_weights(float(across - left))
    total = float(0.0)
    for j in range(2 * REACH):
        if row_weights[j] != 0.0:
            source = wp.clamp(int(top) + j + 1 - REACH, 0, last_row)
            for k in range(2 * REACH):
                value = values[view, source, wp.clamp(int(left) + k + 1 - REACH, 0, last_column)]
                total += row_weights[j] * column_weights[k] * value
    nearest_row, nearest_column = wp.clamp(int(wp.round(down)), 0, last_row), int(wp.round(across))
    on_detector = wp.clamp(nearest_column, 0, last_column)
    is_masked = on_detector != nearest_column or wp.isnan(counts[view, nearest_row, on_detector])
    resampled[view, row, column] = wp.where(is_masked, wp.nan, total)


@wp.kernel
def continue_rows(paths: Stack, first: int, radius: float, chord: float, wide: Stack) -> None:
    """Copy each row to start at a column of a wider one, and continue it as a cylinder's would be.

    The cylinder has this radius, and the line integral ``chord`` through its middle. It is placed
    to match the row's end, and is made denser if it would not end within the wider row.
    """
    view, row, k = wp.tid()
    line, column = paths[view, row], k - first
    nearest = wp.clamp(column, 0, line.shape[0] - 1)
    value = line[nearest]
    if column != nearest:
        inwards = wp.where(column < 0, 1, -1)
        level = (value + line[wp.clamp(nearest + inwards, 0, line.shape[0] - 1)]) / 2.0
        level = wp.max(level, 1e-9)
        room = float(wp.where(column < 0, first, wide.shape[2] - first - line.shape[0])) / radius
        middle = wp.max(chord, level / wp.sqrt(room * (2.0 - room)))
        at_end = wp.sqrt(wp.max(1.0 - (level / middle) * (level / middle), 0.0))
        place = at_end + float(wp.abs(column - nearest)) / radius
        value = middle * wp.sqrt(wp.max(1.0 - place * place, 0.0))
    wide[view, row, k] = value
