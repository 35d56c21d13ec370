"""Polychromatic transmission: the sum over energies of w·e^-x, with x the sum of μ·path.

Each term is computed as (w·h)·h with h = e^(-x/2), so that it is right wherever it can be stored.
If the result is ``logged`` (minus the logarithm of the sum), log2 h is first lowered by the pixel's
*level*, which is log2 h at its most penetrating energy. This is the log-sum-exp method.
An energy whose weight is 0 adds nothing, even where its h overflows.

For the value and the paths' gradient, a work item owns a few pixels and loops over the energies.
For the gradients of w and μ, it owns a few energies and loops over the pixels.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import at_least, at_most, exponent, fma, infinity, pow2
from xraygrad_kernels.math.elementary import exp2, log
from xraygrad_kernels.math.numerics import ln2, log2e
from xraygrad_kernels.runtime.build import DType, Kernel, Real, arguments, kernel
from xraygrad_kernels.runtime.memory import lanes_of, loader, store_float64, storer
from xraygrad_kernels.runtime.reduction import block_size
from xraygrad_kernels.runtime.status import GRADIENT_FLAG, halted, raise_flags

#: The number of pixels in a run. A run of energies is half as long.
RUN = 64
#: The numbers of pixels and of energies that a work item owns, by whether it runs on CUDA.
PIXELS, ENERGIES = {False: 64, True: 4}, {False: 16, True: 4}
# paths: real, (materials, pixels), in any unit of length.
# weights: real, (energies,), the spectrum.
# mu: real, (materials, energies), attenuation per unit of length.
# seed: real, (pixels,).
# out: real, (pixels,) for the value, or shaped like the paths for their gradient.
# partials: float64, (1 + materials, energies, chunks), the gradients of the weights and then of mu.
# levels: real, (2, pixels). The VJP of a logged result leaves the sums' seeds and the levels here.
_Arguments: Any = arguments(
    **dict.fromkeys(("paths", "weights", "mu", "seed", "out", "partials", "levels"), wp.uint64),
    **dict.fromkeys(("pixels", "energies", "chunks"), wp.int32),
)


@wp.func
def log2_h_per_x(like: Real) -> Real:
    """Return log2(h) / x, which is -1 / (2·ln 2)."""
    return type(like)(-0.5) * log2e(like)


@cache
def column_loader(real: DType, materials: int) -> Any:
    """Make ``load(address, index, stride)`` for an array whose first axis is the materials."""
    load, Column = loader(real), wp.types.vector(materials, real)

    @wp.func(inline=True)
    def load_column(address: wp.uint64, index: int, stride: int) -> Column:
        column = Column()
        for m in range(wp.static(materials)):
            column[m] = load(address, wp.int64(m * stride + index))
        return column

    return load_column


@cache
def fused_dot(materials: int) -> Any:
    """Make the dot product over materials, as a chain of fused multiply-adds."""

    @wp.func(inline=True)
    def dot(a: Real, b: Real) -> Real:
        total = a[0] * b[0]
        for m in range(1, wp.static(materials)):
            total = fma(a[m], b[m], total)
        return total

    return dot


@cache
def pixels_kernel(
    real: DType, materials: int, cuda: bool, logged: bool, backward: bool, accumulate: bool
) -> Kernel:
    """Make the kernel for the value or, if ``backward``, for the paths' gradient.

    The backward kernel also fills ``levels`` if the result is logged, and then ``out`` may be null.
    """
    lanes = PIXELS[cuda]
    sums = 1 + materials if backward else 1
    Sum, Total = wp.types.vector(sums, real), wp.types.vector(sums, wp.float64)
    Level = wp.types.vector(1, real)
    Paths, get_path, put_path = lanes_of(materials, lanes, real)
    Levels, get_level, put_level = lanes_of(1, lanes, real)
    Sums, get_sum, put_sum = lanes_of(sums, lanes, real)
    Totals, get_total, put_total = lanes_of(sums, lanes, wp.float64)
    load, load_column, dot = loader(real), column_loader(real, materials), fused_dot(materials)
    store, store_level = storer(real, wp.float64, accumulate), storer(real, wp.float64, False)

    # region book:spectral
    @wp.func(inline=True)
    def add_term(before: Sum, path: Any, level: real, weight: real, mu: Any) -> Sum:
        """Add one energy's term to the sum and, for the VJP, that term times each μ."""
        log2_h = dot(path, mu)
        if wp.static(logged):
            # Only an energy whose weight is 0 can lie above the level.
            log2_h = at_most(log2_h - level, real(0))
        h = exp2(log2_h)
        after = Sum(fma(weight * h, h, before[0]))
        for m in range(wp.static(sums - 1)):
            after[m + 1] = fma(weight * h * h, mu[m], before[m + 1])
        return after
        # endregion book:spectral

    @wp.func
    def sum_weighted_energies(a: _Arguments, pixel: int) -> Total:
        """Sum a plain result's terms again, without the energies whose weight is 0."""
        path = load_column(a.paths, pixel, a.pixels) * log2_h_per_x(real(0))
        total = Total()
        # Run forwards, this loop would share address arithmetic with the main one, and slow it.
        for e in range(a.energies - 1, -1, -1):
            weight = load(a.weights, wp.int64(e))
            term = add_term(Sum(), path, real(0), weight, load_column(a.mu, e, a.energies))
            total += Total(wp.where(weight == real(0), Sum(), term))
        return total

    @wp.func
    def finish(a: _Arguments, pixel: int, level: real, total: Total) -> None:
        """Store one pixel's result from its totals."""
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
                    raise_flags(a.status, wp.where(finite, 0, GRADIENT_FLAG))
        elif wp.static(logged):
            depth = wp.float64(-2) * ln2(total[0]) * wp.float64(level)
            store(a.out, at, depth - wp.float64(log(real(total[0]))))
        else:
            store(a.out, at, total[0])

    @kernel("spectral", _Arguments, launch_bounds=256)
    def spectral(a: _Arguments) -> None:
        item = a.first + wp.tid()
        stride = block_size()
        first = item // stride * stride * lanes + item % stride
        if halted(a.status) or first >= a.pixels:
            return
        # The count is a constant on CUDA, where the loops over lanes should be unrolled.
        count = wp.where(cuda, lanes, wp.min(lanes, a.pixels - first))
        paths = Paths()
        levels = Levels()
        for lane in range(count):
            pixel = first + wp.min(lane * stride, a.pixels - 1 - first)
            put_path(paths, lane, load_column(a.paths, pixel, a.pixels) * log2_h_per_x(real(0)))
            if wp.static(logged):
                put_level(levels, lane, Level(-infinity(real(0))))
        if wp.static(logged):
            for e in range(a.energies):
                mu = load_column(a.mu, e, a.energies)
                if load(a.weights, wp.int64(e)) != real(0):
                    for lane in range(count):
                        log2_h = dot(get_path(paths, lane), mu)
                        put_level(levels, lane, Level(at_least(log2_h, get_level(levels, lane)[0])))
        totals = Totals()
        for start in range(0, a.energies, RUN // 2):
            run = Sums()
            for e in range(start, wp.min(start + RUN // 2, a.energies)):
                mu = load_column(a.mu, e, a.energies)
                weight = load(a.weights, wp.int64(e))
                lane = int(0)
                while lane < count:
                    level = get_level(levels, lane)[0]
                    before = get_sum(run, lane)
                    put_sum(run, lane, add_term(before, get_path(paths, lane), level, weight, mu))
                    lane += 1
            for lane in range(count):
                put_total(totals, lane, get_total(totals, lane) + Total(get_sum(run, lane)))
        # A weight of 0 times an infinite h is rare, so it is mended after the inner loop.
        to_mend = wp.uint64(0)  # one bit for each lane
        for lane in range(count):
            if lane * stride < a.pixels - first:
                total = get_total(totals, lane)
                if wp.static(not logged) and wp.isnan(total[wp.static(sums - 1)]):
                    to_mend |= wp.uint64(1) << wp.uint64(lane)
                else:
                    finish(a, first + lane * stride, get_level(levels, lane)[0], total)
        pixel = first
        while to_mend != wp.uint64(0):
            if to_mend & wp.uint64(1) != wp.uint64(0):
                finish(a, pixel, real(0), sum_weighted_energies(a, pixel))
            to_mend >>= wp.uint64(1)
            pixel += stride

    return spectral


@cache
def energies_kernel(real: DType, materials: int, cuda: bool, logged: bool) -> Kernel:
    """Make the kernel for the partial sums of the gradients of the weights and of μ.

    The runs of pixels are dealt out in turn to ``chunks`` work items for each group of energies.
    """
    lanes = ENERGIES[cuda]
    Sum, Total = wp.types.vector(materials + 1, real), wp.types.vector(materials + 1, wp.float64)
    Scale = wp.types.vector(1, real)
    Mus, get_mu, put_mu = lanes_of(materials, lanes, real)
    Scales, get_scale, put_scale = lanes_of(1, lanes, real)
    Sums, get_sum, put_sum = lanes_of(materials + 1, lanes, real)
    Totals, get_total, put_total = lanes_of(materials + 1, lanes, wp.float64)
    load, load_column, dot = loader(real), column_loader(real, materials), fused_dot(materials)

    @wp.func(inline=True)
    def add_term(before: Sum, path: Any, level: real, seed: real, mu: Any, scale: real) -> Sum:
        """Add one pixel's seed·h² to the first sum, and that times each path to the others."""
        log2_h = dot(path, mu)
        if wp.static(logged):
            log2_h -= level
        h = exp2(log2_h)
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
        items_per_chunk = a.items // a.chunks
        chunk = item // items_per_chunk
        first = item % items_per_chunk * lanes
        count = wp.where(cuda, lanes, wp.min(lanes, a.energies - first))
        mus = Mus()
        scales = Scales()  # a power of two near a large weight, which keeps its terms in range
        for lane in range(count):
            e = wp.min(first + lane, a.energies - 1)
            put_mu(mus, lane, load_column(a.mu, e, a.energies) * log2_h_per_x(real(0)))
            power = wp.max(exponent(load(a.weights, wp.int64(e))), 0)
            put_scale(scales, lane, Scale(pow2(power - power % 32, real(0))))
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
                    sums = add_term(get_sum(run, lane), path, level, seed, get_mu(mus, lane), scale)
                    put_sum(run, lane, sums)
                    lane += 1
            for lane in range(count):
                put_total(totals, lane, get_total(totals, lane) + Total(get_sum(run, lane)))
        for lane in range(count):
            if first + lane < a.energies:
                total = get_total(totals, lane) / wp.float64(get_scale(scales, lane)[0])
                weight = wp.float64(load(a.weights, wp.int64(first + lane)))
                for m in range(wp.static(materials + 1)):
                    at = wp.int64(m * a.energies + first + lane) * wp.int64(a.chunks)
                    weighted = wp.where(weight == wp.float64(0), weight, -weight * total[m])
                    value = wp.where(m == 0, total[m], weighted)
                    store_float64(a.partials, at + wp.int64(chunk), value)

    return spectral_tables
