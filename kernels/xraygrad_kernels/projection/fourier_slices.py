"""Parallel-beam projection by the Fourier slice theorem, and its exact adjoint.

A view's 1-D spectrum is a *line* through the middle of the image's 2-D spectrum. The projector
takes the 2-D FFT of the padded image, which is the *grid*, interpolates each line's *samples* from
it, and takes their inverse FFT. Sample k of a line lies at k times the line's step on the grid.
Samples beyond the detector's Nyquist frequency are folded back, as a thin ray would alias them.

The adjoint spreads the samples back. Each cell of the grid gathers from the lines that pass near
it, with the projector's own weights, so there are no atomics and no stored matrix.

Two adjacent slices form one complex number. The FFTs are fastest with the pairs outermost. What is
gathered from is stacked (see ``stacks``), so that one weight serves all the slices.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad_kernels.math.bits import fma, polynomial
from xraygrad_kernels.projection.stacks import RUN, Stacking, stack_functions
from xraygrad_kernels.runtime.build import DType, Kernel, Real, arguments, kernel
from xraygrad_kernels.runtime.memory import block_loader, complex_access, load_int32
from xraygrad_kernels.runtime.status import halted

#: The least ratio of the grid's side to the image's.
OVERSAMPLING = 1.25
#: The number of cells, along each axis, from which a sample is interpolated.
WIDTH = wp.constant(6)
#: The number of adjacent cells that adjacent threads copy. It divides every grid's size.
RUN_OF_CELLS = wp.constant(8)
#: A thread of the adjoint takes 2 × 2 cells. Their windows reach this far from their middle.
_REACH = wp.constant(WIDTH / 2 + 0.5)
#: The number of a line's samples that the adjoint loads at once.
_AT_ONCE = wp.constant(2)


def _window_coefficients() -> npt.NDArray[np.float64]:
    """Return the polynomial p for which s·p(s) is the Kaiser-Bessel window, I₀(β·√s) − 1.

    s is 1 − (2·distance / WIDTH)². The window is 1 in the middle, and falls to 0 at its ends.
    """
    beta = 0.98 * math.pi * WIDTH * (1 - 0.5 / OVERSAMPLING)
    fitted = np.polynomial.Chebyshev.interpolate(
        lambda s: (np.i0(beta * np.sqrt(s)) - 1) / s / (np.i0(beta) - 1), 7, domain=(0, 1)
    )
    return fitted.convert(kind=np.polynomial.Polynomial).coef


_COEFFICIENTS = _window_coefficients()
_window_over_s = polynomial(_COEFFICIENTS.tolist(), _COEFFICIENTS.tolist())


def window_spectrum(frequencies: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    """Return the window's Fourier transform at these cycles per cell, by Gauss's quadrature."""
    nodes, weights = np.polynomial.legendre.leggauss(24)
    s = 1 - nodes**2
    window = s * np.polynomial.polynomial.polyval(s, _COEFFICIENTS)
    return np.cos(np.pi * WIDTH * np.outer(frequencies, nodes)) @ (window * weights) * WIDTH / 2


@wp.func(inline=True)
def _window(distance: Real) -> Real:
    one = type(distance)(1)
    scaled = distance * (type(distance)(2) / type(distance)(WIDTH))
    s = wp.max(fma(-scaled, scaled, one), type(distance)(0))
    return s * _window_over_s(s)


# The lines are sorted by their direction on the grid, from 0 to π.
# steps: (views, 3), each line's step in cells along x and y, and the number of its last sample.
# responses: float64, (views, 3). The half-width of the tent that a voxel casts on the detector and
#     the position of the image's origin there, both over the period; and the line's view.
# first_lines: int32, (3·bins + 1,). Element b is the number of the first line whose direction is at
#     least (b / bins − 1)·π, if the lines repeat every π.
# grid: complex, (pairs, height, width). stacked_grid: (height, width, depth).
# spectra: complex, (pairs, views, period).
# samples: (views, 2·last + 1, depth), by line, where sample 0 is in the middle.
_Arguments: Any = arguments(
    **dict.fromkeys(("steps", "responses", "first_lines"), wp.uint64),
    **dict.fromkeys(("grid", "stacked_grid", "spectra", "samples"), wp.uint64),
    **dict.fromkeys(("height", "width", "period", "views", "last", "bins"), wp.int32),
    band=wp.float32,  # how far the samples reach along x and y, in cycles per voxel; at most 1
    scale=wp.float64,  # multiplies every sample
)
_load_response = block_loader(wp.vec3d)


@wp.func
def _wrapped(index: int, size: int) -> int:
    """Return an index of a periodic axis, given one that is at most two periods below 0."""
    return (index + 2 * size) % size


@wp.func
def _lane_and_cell(item: int, lanes: int) -> tuple[int, int]:
    """Return what a thread copies. Neighbours read a run of cells, and write a run of lanes."""
    return item // RUN_OF_CELLS % lanes, item // (
        RUN_OF_CELLS * lanes
    ) * RUN_OF_CELLS + item % RUN_OF_CELLS


@cache
def _pair_access(stacking: Stacking, real: DType) -> tuple[Any, Any]:
    """Make the functions that load and store a lane's slices, in an array with pairs outermost."""
    Stack, pairs = stack_functions(stacking, real).Stack, stacking.per_thread // 2
    Pair, load_pair, store_pair = complex_access(real)

    @wp.func(inline=True)
    def load_pairs(array: wp.uint64, cells: int, lane: int, cell: int) -> Stack:
        values = Stack()
        for pair in range(wp.static(pairs)):
            both = load_pair(array, (lane * pairs + pair) * cells + cell)
            values[2 * pair] = both[0]
            values[2 * pair + 1] = both[1]
        return values

    @wp.func(inline=True)
    def store_pairs(array: wp.uint64, cells: int, lane: int, cell: int, values: Stack) -> None:
        for pair in range(wp.static(pairs)):
            both = Pair(values[2 * pair], values[2 * pair + 1])
            store_pair(array, (lane * pairs + pair) * cells + cell, both)

    return load_pairs, store_pairs


@cache
def stack_kernel(stacking: Stacking, real: DType) -> Kernel:
    """Make the kernel that copies the grid with its slices innermost."""
    _, _, origin, _, store = stack_functions(stacking, real)
    (load_pairs, _), lanes = _pair_access(stacking, real), stacking.lanes

    @kernel("stack_grid", _Arguments)
    def stack_grid(a: _Arguments) -> None:
        item = a.first + wp.tid()
        if item < a.items and not halted(a.status):
            lane, cell = _lane_and_cell(item, lanes)
            values = load_pairs(a.grid, a.height * a.width, lane, cell)
            store(origin(a.stacked_grid, wp.int64(0), wp.int64(0), lane), cell, values)

    return stack_grid


@cache
def _responder(stacking: Stacking, real: DType) -> Any:
    """Make the function that multiplies a sample by the detector's response, or its conjugate."""
    Stack, pairs = stack_functions(stacking, real).Stack, stacking.per_thread // 2

    @wp.func(inline=True)
    def respond(a: _Arguments, values: Stack, response: wp.vec3d, k: int, sign: real) -> Stack:
        turns = wp.float64(k) * response[1]
        phase = real((turns - wp.rint(turns)) * wp.float64(6.283185307179586))
        x = real(wp.float64(k) * response[0] * wp.float64(3.141592653589793))
        sinc = wp.where(x == real(0), real(1), wp.sin(x) / x)
        size = sinc * sinc * real(a.scale)
        cosine = size * wp.cos(phase)
        sine = size * sign * wp.sin(phase)
        product = Stack()
        for pair in range(wp.static(pairs)):
            product[2 * pair] = fma(cosine, values[2 * pair], -sine * values[2 * pair + 1])
            product[2 * pair + 1] = fma(cosine, values[2 * pair + 1], sine * values[2 * pair])
        return product

    return respond


@cache
def interpolate_kernel(stacking: Stacking, real: DType) -> Kernel:
    """Make the kernel from the grid to the spectra. A thread takes one frequency of one view."""
    Stack, _, origin, add_weighted, _ = stack_functions(stacking, real)
    _, store_pairs = _pair_access(stacking, real)
    load_step, respond = block_loader(wp.types.vector(3, real)), _responder(stacking, real)
    Weights, Cells = wp.types.vector(WIDTH, real), wp.types.vector(WIDTH, wp.int32)
    lanes = stacking.lanes

    @wp.func(inline=True)
    def neighbours(position: real, size: int) -> tuple[Weights, Cells]:
        """Return the weights and the indices of the cells around a position on one axis."""
        first = wp.floor(position) - real(WIDTH // 2 - 1)
        weights = Weights()
        cells = Cells()
        cell = _wrapped(int(first), size)
        for k in range(WIDTH):
            weights[k] = _window(position - (first + real(k)))
            cells[k] = wp.where(cell + k < size, cell + k, cell + k - size)
        return weights, cells

    @kernel("interpolate_lines", _Arguments, launch_bounds=256)
    def interpolate_lines(a: _Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items:
            return
        line = item // lanes // a.period
        frequency = item // lanes % a.period
        step = load_step(a.steps, line)
        response = _load_response(a.responses, line)
        grid = origin(a.stacked_grid, wp.int64(0), wp.int64(0), item % lanes)
        last = int(step[2])
        total = Stack()
        stop = wp.where(halted(a.status), -last, last + 1)
        for k in range((frequency + last) % a.period - last, stop, a.period):
            across, columns = neighbours(real(k) * step[0], a.width)
            down, rows = neighbours(real(k) * step[1], a.height)
            sample = Stack()
            for y in range(WIDTH):
                for x in range(WIDTH):
                    cell = rows[y] * a.width + columns[x]
                    sample = add_weighted(sample, down[y] * across[x], grid, cell)
            total += respond(a, sample, response, k, real(-1))
        cell = int(response[2]) * a.period + frequency
        store_pairs(a.spectra, a.views * a.period, item % lanes, cell, total)

    return interpolate_lines


@cache
def unfold_kernel(stacking: Stacking, real: DType) -> Kernel:
    """Make the kernel from the spectra to the samples. A thread takes one sample."""
    _, _, origin, _, store = stack_functions(stacking, real)
    load_pairs, _ = _pair_access(stacking, real)
    load_step, respond = block_loader(wp.types.vector(3, real)), _responder(stacking, real)
    lanes = stacking.lanes

    @kernel("unfold_spectra", _Arguments)
    def unfold_spectra(a: _Arguments) -> None:
        item = a.first + wp.tid()
        lane, sample = _lane_and_cell(item, lanes)
        line = sample // (2 * a.last + 1)
        k = sample % (2 * a.last + 1) - a.last
        if line >= a.views or halted(a.status):
            return
        if real(wp.abs(k)) > load_step(a.steps, line)[2]:
            return
        response = _load_response(a.responses, line)
        cell = int(response[2]) * a.period + _wrapped(k % a.period, a.period)
        values = load_pairs(a.spectra, a.views * a.period, lane, cell)
        samples = origin(a.samples, wp.int64(0), wp.int64(0), lane)
        store(samples, sample, respond(a, values, response, k, real(1)))

    return unfold_spectra


@wp.func
def _lines_near(a: _Arguments, middle: wp.vec2) -> wp.vec2i:
    """Return a range of lines that holds all those near a patch. It may wrap around."""
    radius = 1.4143 * _REACH
    if wp.length(middle) <= 1.1 * radius:
        return wp.vec2i(0, a.views)
    direction = wp.atan2(middle[1], middle[0]) / wp.pi
    direction += wp.where(direction < 0.0, 2.0, 1.0)
    spread = wp.asin(radius / wp.length(middle)) / wp.pi + 1.0e-6
    first = load_int32(a.first_lines, wp.int64(wp.floor((direction - spread) * float(a.bins))))
    stop = load_int32(a.first_lines, wp.int64(wp.ceil((direction + spread) * float(a.bins))))
    return wp.vec2i(first, wp.min(stop, first + a.views))


@cache
def spread_kernel(stacking: Stacking, real: DType) -> Kernel:
    """Make the kernel from the samples to the grid. A thread takes a patch of 2 × 2 cells."""
    Stack, _, origin, add_weighted, _ = stack_functions(stacking, real)
    _, store_pairs = _pair_access(stacking, real)
    Step, Pair = wp.types.vector(3, real), wp.types.vector(2, real)
    Patch, Total = (wp.types.matrix((4, stacking.per_thread), t) for t in (real, wp.float64))
    load_step, lanes = block_loader(Step), stacking.lanes

    @wp.func(inline=True)
    def add_line(a: _Arguments, before: Patch, samples: wp.uint64, line: int, at: Pair) -> Patch:
        """Add a line's samples to the patch whose first cell is at this (x, y)."""
        step = load_step(a.steps, line)
        low = -step[2]
        high = step[2]
        for axis in range(2):
            one = (at[axis] + real(0.5 - _REACH)) / step[axis]
            other = (at[axis] + real(0.5 + _REACH)) / step[axis]
            low = wp.max(low, wp.min(one, other))
            high = wp.min(high, wp.max(one, other))
        sums = Patch(before)
        if low > high:
            return sums
        last = int(wp.floor(high))
        for first in range(int(wp.ceil(low)), last + 1, _AT_ONCE):
            for later in range(_AT_ONCE):
                k = wp.min(first + later, last)
                x = real(k) * step[0]
                y = real(k) * step[1]
                cell = line * (2 * a.last + 1) + a.last + k
                is_new = wp.where(first + later <= last, real(1), real(0))
                across = Pair(_window(x - at[0]), _window(x - (at[0] + real(1))))
                down = Pair(_window(y - at[1]), _window(y - (at[1] + real(1)))) * is_new
                for corner in range(4):
                    weight = down[corner // 2] * across[corner % 2]
                    sums[corner] = add_weighted(sums[corner], weight, samples, cell)
        return sums

    @kernel("spread_lines", _Arguments, launch_bounds=256)
    def spread_lines(a: _Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items:
            return
        # The rows go 0, −2, 2, −4, …, so the middle, through which every line passes, starts first.
        row = item // lanes // (a.width // 2)
        y = wp.where(row % 2 == 0, row, -row - 1)
        x = item // lanes % (a.width // 2) * 2 - a.width // 2
        samples = origin(a.samples, wp.int64(0), wp.int64(0), item % lanes)
        total = Total()
        copy = int(wp.where(halted(a.status), 9, 0))
        while copy < 9:  # The grid is periodic, and the lines may run on into its next copies.
            at = wp.vec2i(x + (copy % 3 - 1) * a.width, y + (copy // 3 - 1) * a.height)
            middle = wp.vec2(at) + wp.vec2(0.5)
            gap = wp.abs(middle) - a.band * wp.vec2(float(a.width), float(a.height))
            if wp.max(gap) < _REACH:
                lines = _lines_near(a, middle)
                for run in range(lines[0], lines[1], RUN):
                    part = Patch()
                    for line in range(run, wp.min(run + RUN, lines[1])):
                        part = add_line(a, part, samples, _wrapped(line, a.views), Pair(at))
                    total += Total(part)
            copy += 1
        first = _wrapped(y, a.height) * a.width + _wrapped(x, a.width)
        for corner in range(4):
            cell = first + corner // 2 * a.width + corner % 2
            store_pairs(a.grid, a.height * a.width, item % lanes, cell, Stack(total[corner]))

    return spread_lines
