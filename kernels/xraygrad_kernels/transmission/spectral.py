"""Transmission of a spectrum: Σ over energies of w·e^-x, where x = Σ over materials of μ·path.

Each term is (w·h)·h with h = e^(-x/2), so that it is right wherever it can be stored. For the sum's
logarithm, h is taken relative to the pixel's most penetrating energy: its *level*, in octaves.

The value and the paths' gradient give each work item some pixels and walk over the energies. The
tables' gradients do the reverse. Sums are kept in the arrays' type for a run, and then in FP64.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import at_least, at_most, exponent, fma, infinity, pow2
from xraygrad_kernels.math.elementary import exp2, log
from xraygrad_kernels.math.numerics import ln2, log2e
from xraygrad_kernels.runtime.build import DType, Kernel, Real, arguments, kernel
from xraygrad_kernels.runtime.memory import lanes_of, loader, storer
from xraygrad_kernels.runtime.reduction import block_size
from xraygrad_kernels.runtime.status import Flag, halted, raise_flags

RUN = 64
#: The pixels or energies that a work item owns, on the CPU (where it is a vector) and on CUDA.
PIXELS, ENERGIES = {False: 64, True: 4}, {False: 16, True: 4}
_GRADIENT = Flag.GRADIENT.value
_store_wide = storer(wp.float64, wp.float64, False)
_Arguments: Any = arguments(
    **dict.fromkeys(("paths", "weights", "mu", "seed", "out", "partials"), wp.uint64),
    levels=wp.uint64,  # for the logarithm's VJP: the seeds of the sums, then the levels
    **dict.fromkeys(("pixels", "energies", "chunks"), wp.int32),
)


@wp.func
def _half_octaves(like: Real) -> Real:
    """The base-2 logarithm of h, per unit of x."""
    return type(like)(-0.5) * log2e(like)


@cache
def _column_loader(real: DType, materials: int) -> Any:
    load, Column = loader(real), wp.types.vector(materials, real)

    @wp.func(inline=True)
    def load_column(address: wp.uint64, index: int, stride: int) -> Column:
        """One value for each material."""
        column = Column()
        for m in range(wp.static(materials)):
            column[m] = load(address, wp.int64(m * stride + index))
        return column

    return load_column


@cache
def _octaves(materials: int) -> Any:
    @wp.func(inline=True)
    def octaves(a: Real, b: Real) -> Real:
        total = a[0] * b[0]
        for m in range(1, wp.static(materials)):
            total = fma(a[m], b[m], total)
        return total

    return octaves


@cache
def pixels_kernel(
    real: DType, materials: int, cuda: bool, logged: bool, backward: bool, accumulate: bool
) -> Kernel:
    """The value, or else the paths' gradient (if ``out`` is not 0) and the ``levels``."""
    lanes, sums = PIXELS[cuda], 1 + materials * backward
    Sum, Total, Level = (wp.types.vector(*t) for t in ((sums, real), (sums, wp.float64), (1, real)))
    Paths, get_path, put_path = lanes_of(materials, lanes, real)
    Levels, get_level, put_level = lanes_of(1, lanes, real)
    Sums, get_sum, put_sum = lanes_of(sums, lanes, real)
    Totals, get_total, put_total = lanes_of(sums, lanes, wp.float64)
    load, load_column, octaves = loader(real), _column_loader(real, materials), _octaves(materials)
    store, store_level = storer(real, wp.float64, accumulate), storer(real, wp.float64, False)

    # region book:spectral
    @wp.func(inline=True)
    def added(before: Sum, path: Any, level: real, weight: real, mu: Any) -> Sum:
        """With one more energy's term, and for the VJP that times each μ."""
        below = octaves(path, mu)
        if wp.static(logged):
            below = at_most(below - level, real(0))  # only an energy of no weight lies above
        h = exp2(below)
        after = Sum(fma(weight * h, h, before[0]))
        for m in range(wp.static(sums - 1)):
            after[m + 1] = fma(weight * h * h, mu[m], before[m + 1])
        return after
        # endregion book:spectral

    @wp.func
    def finish(a: _Arguments, pixel: int, level: real, total: Total) -> None:
        at = wp.int64(pixel)
        if wp.static(backward):
            seed = -wp.float64(load(a.seed, at))
            if wp.static(logged):
                seed /= -total[0]
                store_level(a.levels, at, -seed)
                store_level(a.levels, at + wp.int64(a.pixels), wp.float64(level))
            for m in range(wp.static(materials)):
                if a.out != wp.uint64(0):
                    finite = store(a.out, at + wp.int64(m * a.pixels), seed * total[m + 1])
                    raise_flags(a.status, wp.where(finite, 0, _GRADIENT))
        elif wp.static(logged):
            depth = wp.float64(-2) * ln2(total[0]) * wp.float64(level)
            store(a.out, at, depth - wp.float64(log(real(total[0]))))
        else:
            store(a.out, at, total[0])

    @kernel("spectral", _Arguments, launch_bounds=256)
    def spectral(a: _Arguments) -> None:
        item = a.first + wp.tid()
        step = block_size()
        first = item // step * step * lanes + item % step
        if halted(a.status) or first >= a.pixels:
            return
        count = wp.where(cuda, lanes, wp.min(lanes, a.pixels - first))  # a constant is unrolled
        paths = Paths()
        levels = Levels()
        for lane in range(count):
            pixel = first + wp.min(lane * step, a.pixels - 1 - first)
            put_path(paths, lane, load_column(a.paths, pixel, a.pixels) * _half_octaves(real(0)))
            if wp.static(logged):
                put_level(levels, lane, Level(-infinity(real(0))))
        if wp.static(logged):
            for e in range(a.energies):
                mu = load_column(a.mu, e, a.energies)
                if load(a.weights, wp.int64(e)) != real(0):
                    for lane in range(count):
                        height = octaves(get_path(paths, lane), mu)
                        put_level(levels, lane, Level(at_least(height, get_level(levels, lane)[0])))
        totals = Totals()
        for start in range(0, a.energies, RUN // 2):
            run = Sums()
            for e in range(start, wp.min(start + RUN // 2, a.energies)):
                mu = load_column(a.mu, e, a.energies)
                weight = load(a.weights, wp.int64(e))
                lane = int(0)
                while lane < count:
                    level = get_level(levels, lane)[0]
                    put_sum(
                        run,
                        lane,
                        added(get_sum(run, lane), get_path(paths, lane), level, weight, mu),
                    )
                    lane += 1
            for lane in range(count):
                put_total(totals, lane, get_total(totals, lane) + Total(get_sum(run, lane)))
        for lane in range(count):
            if lane * step < a.pixels - first:
                finish(a, first + lane * step, get_level(levels, lane)[0], get_total(totals, lane))

    return spectral


@cache
def energies_kernel(real: DType, materials: int, cuda: bool, logged: bool) -> Kernel:
    """Partial gradients, [weight or material][energy][chunk], over every ``chunks``-th run."""
    lanes = ENERGIES[cuda]
    Sum, Total = (wp.types.vector(materials + 1, t) for t in (real, wp.float64))
    Scale = wp.types.vector(1, real)
    Mus, get_mu, put_mu = lanes_of(materials, lanes, real)
    Scales, get_scale, put_scale = lanes_of(1, lanes, real)
    Sums, get_sum, put_sum = lanes_of(materials + 1, lanes, real)
    Totals, get_total, put_total = lanes_of(materials + 1, lanes, wp.float64)
    load, load_column, octaves = loader(real), _column_loader(real, materials), _octaves(materials)

    @wp.func(inline=True)
    def added(before: Sum, path: Any, level: real, seed: real, mu: Any, scale: real) -> Sum:
        below = octaves(path, mu)
        if wp.static(logged):
            below -= level
        h = exp2(below)
        term = (seed * h) * (scale * h)
        after = Sum(before[0] + term)
        for m in range(wp.static(materials)):
            after[m + 1] = fma(term, path[m], before[m + 1])
        return after

    @kernel("spectral_tables", _Arguments, launch_bounds=256)
    def spectral_tables(a: _Arguments) -> None:
        item = a.first + wp.tid()
        if halted(a.status) or item >= a.items:
            return
        teams = a.items // a.chunks
        chunk = item // teams
        first = item % teams * lanes
        count = wp.where(cuda, lanes, wp.min(lanes, a.energies - first))
        mus = Mus()
        scales = Scales()  # a power of two near a large weight, which keeps its terms in range
        for lane in range(count):
            e = wp.min(first + lane, a.energies - 1)
            put_mu(mus, lane, load_column(a.mu, e, a.energies) * _half_octaves(real(0)))
            octave = wp.max(exponent(load(a.weights, wp.int64(e))), 0)
            put_scale(scales, lane, Scale(pow2(octave - octave % 32, real(0))))
        totals = Totals()
        for number in range(chunk, (a.pixels - 1) // RUN + 1, a.chunks):
            run = Sums()
            for k in range(wp.min(RUN, a.pixels - number * RUN)):
                pixel = number * RUN + k
                path = load_column(a.paths, pixel, a.pixels)
                level = real(0)
                seed = load(wp.where(logged, a.levels, a.seed), wp.int64(pixel))
                if wp.static(logged):
                    level = load(a.levels, wp.int64(pixel) + wp.int64(a.pixels))
                lane = int(0)
                while lane < count:
                    scale = get_scale(scales, lane)[0]
                    put_sum(
                        run,
                        lane,
                        added(get_sum(run, lane), path, level, seed, get_mu(mus, lane), scale),
                    )
                    lane += 1
            for lane in range(count):
                put_total(totals, lane, get_total(totals, lane) + Total(get_sum(run, lane)))
        for lane in range(count):
            if first + lane < a.energies:
                total = get_total(totals, lane) / wp.float64(get_scale(scales, lane)[0])
                weight = wp.float64(load(a.weights, wp.int64(first + lane)))
                for m in range(wp.static(materials + 1)):
                    at = wp.int64(m * a.energies + first + lane) * wp.int64(a.chunks)
                    value = wp.where(m == 0, total[m], -weight * total[m])
                    _store_wide(a.partials, at + wp.int64(chunk), value)

    return spectral_tables
