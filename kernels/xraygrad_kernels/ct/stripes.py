"""Kernels for the means of blocks of views, (blocks, rows, columns), in which stripes are found."""

import warp as wp

from xraygrad_kernels.ct.readings import Frame, Stack

wp.set_module_options({"enable_backward": False})


@wp.kernel
def slopes(means: Stack, differences: Stack) -> None:
    """Take the difference from each column to the next."""
    block, row, column = wp.tid()
    differences[block, row, column] = means[block, row, column + 1] - means[block, row, column]


@wp.kernel
def subtract_frame(means: Stack, frame: Frame) -> None:
    block, row, column = wp.tid()
    means[block, row, column] = means[block, row, column] - frame[row, column]


@wp.func
def _along(values: Stack, place: wp.vec3i, axis: int, index: int) -> float:
    """Return a value on the line through a place, along axis 0 or 2, reflected at its ends."""
    length = wp.where(axis == 0, values.shape[0], values.shape[2])
    k = wp.max(wp.min(wp.abs(index), 2 * length - 2 - index), 0)
    return values[wp.where(axis == 0, k, place[0]), place[1], wp.where(axis == 0, place[2], k)]


@wp.func
def _median(values: Stack, place: wp.vec3i, axis: int, reach: int) -> float:
    """As in quickselect, each value that is tried narrows the range in which the median lies."""
    first, end = place[axis] - reach, place[axis] + reach + 1
    low, high = float(-wp.inf), float(wp.inf)
    for candidate in range(first, end):
        value = _along(values, place, axis, candidate)
        if value > low and value < high:
            below, above = int(0), int(0)
            for other in range(first, end):
                neighbour = _along(values, place, axis, other)
                below += int(neighbour < value)
                above += int(neighbour > value)
            if below > reach:
                high = value
            elif above > reach:
                low = value
            else:
                return value
    return 0.0


@wp.kernel
def running_median(values: Stack, axis: int, reach: int, as_excess: bool, result: Stack) -> None:
    """Take the median of each value and its neighbours on both sides, or its excess over that."""
    block, row, column = wp.tid()
    median = _median(values, wp.vec3i(block, row, column), axis, reach)
    result[block, row, column] = wp.where(as_excess, values[block, row, column] - median, median)


@wp.kernel
def median_of_first_axis(values: Stack, median: Stack) -> None:
    """Take the median over an odd number of blocks."""
    row, column = wp.tid()
    middle = values.shape[0] // 2
    median[0, row, column] = _median(values, wp.vec3i(middle, row, column), 0, middle)
