"""The Poisson half-deviance of counts y under the rate λ = exposure·n0·e^-L + background."""

from functools import cache

import warp as wp

from xraygrad_kernels.elementwise.program import Formula
from xraygrad_kernels.math.bits import (
    fma,
    infinity,
    ldexp,
    nearest_log2,
    not_a_number,
    pow2,
    quotient,
)
from xraygrad_kernels.math.numerics import (
    EXP_LIMIT,
    align,
    atanh_tail,
    ln2,
    split,
    unit_roundoff,
    wide_exp,
)
from xraygrad_kernels.runtime.build import Real, on_cuda

#: The inputs that it is differentiable in.
DIFFERENTIABLE = ("L", "n0", "exposure", "background")


# region book:half_deviance
@wp.func
def half_deviance(excess: Real, y: Real, a: Real, b: Real, shift: int) -> Real:
    """λ - y - y·log(λ/y), given excess = λ - y and λ/y = (a/b)·2^shift."""
    j = nearest_log2(a, b)
    c = b * pow2(j, b)
    z = quotient(a - c, a + c)  # log(a/c) = 2z + tail
    tail = atanh_tail(z)
    octaves = j + shift
    far = fma(-y, fma(type(y)(octaves), ln2(y), fma(type(y)(2), z, tail)), excess)
    near = fma(excess, z, -y * tail)  # the same, with the first-order terms cancelled on paper
    # An excess within λ's own rounding is no evidence of a misfit.
    near = wp.where(wp.abs(excess) <= type(y)(8) * unit_roundoff(y) * y, type(y)(0), near)
    return wp.where(y == type(y)(0), excess, wp.where(octaves == 0, near, far))
    # endregion book:half_deviance


@wp.func
def moderate(x: Real) -> bool:
    """Whether x can take part in a product of four factors without leaving float32's range."""
    return x >= type(x)(1.0e-6) and x <= type(x)(1.0e12)


@cache
def transmission_nll(has_exposure: bool, has_background: bool) -> Formula:
    """The value, and the seed times its derivative in L, n0, exposure and background."""

    @wp.func
    def plain(L: Real, y: Real, n0: Real, exposure: Real, background: Real, seed: Real) -> Real:
        T = wp.exp(-L)
        signal = exposure * n0 * T
        rate = signal
        if wp.static(has_background):
            rate += background
        excess = rate - y
        slope = quotient(excess, rate)  # the derivative in λ
        grad_L = -excess
        if wp.static(has_background):
            grad_L = -signal * slope
        value = half_deviance(excess, y, rate, y, 0)
        grad_n0 = exposure * T * slope
        grad_exposure = n0 * T * slope
        return wp.vector(value, seed * grad_L, seed * grad_n0, seed * grad_exposure, seed * slope)

    @wp.func
    def wide(L: Real, y: Real, n0: Real, exposure: Real, background: Real, seed: Real) -> Real:
        """``plain`` in wide numbers: k_x is the exponent that goes with the mantissa x."""
        zero = type(L)(0)
        one = type(L)(1)
        p, k_T = wide_exp(-L)
        beam, k_beam = split(n0)
        gain, k_gain = split(exposure)
        count, k_count = split(y)
        w, k_w = split(seed)
        signal, k_signal = split(fma(beam * gain, p, beam * gain))
        k_signal += k_T + k_beam + k_gain
        rate = signal
        k_rate = k_signal
        if wp.static(has_background):
            dark, k_dark = split(background)
            first, second, k_rate = align(signal, k_signal, dark, k_dark)
            rate = first + second
        expected, observed, k = align(rate, k_rate, count, k_count)
        excess = expected - observed

        value = ldexp(half_deviance(excess, observed, rate, count, k_rate - k_count), k)
        beyond = wp.max(L - type(L)(EXP_LIMIT), zero)  # the part of -log λ that wide_exp cut off
        value = fma(y, wp.where(background == zero, beyond, zero), value)
        value = wp.where(rate == zero and y > zero, infinity(L), value)
        value = wp.where(rate < zero or y < zero, not_a_number(L), value)

        slope = w * wp.where(y == zero, one, excess / rate)
        k_slope = k_w + wp.where(y == zero, 0, k - k_rate)
        grad_L = -ldexp(w * excess, k_w + k)
        if wp.static(has_background):
            grad_L = -ldexp(signal * slope, k_signal + k_slope)
        through_T = fma(slope, p, slope)
        grad_n0 = ldexp(gain * through_T, k_gain + k_T + k_slope)
        grad_exposure = ldexp(beam * through_T, k_beam + k_T + k_slope)
        return wp.vector(value, grad_L, grad_n0, grad_exposure, ldexp(slope, k_slope))

    @wp.func
    def nll(L: Real, y: Real, n0: Real, per_view: Real, background: Real, seed: Real) -> Real:
        zero = type(L)(0)
        exposure = type(L)(1)
        if wp.static(has_exposure):
            exposure = per_view
        # Wide arithmetic would hold CUDA below the speed of its memory, so ordinary
        # magnitudes skip it. On the CPU a branch would stop the vectoriser.
        if on_cuda() and wp.abs(L) <= type(L)(20) and moderate(n0) and moderate(exposure):
            if (y == zero or moderate(y)) and (background == zero or moderate(background)):
                return plain(L, y, n0, exposure, background, seed)
        return wide(L, y, n0, exposure, background, seed)

    return Formula(
        "transmission_nll",
        nll,
        ("L", "counts", *DIFFERENTIABLE[1:], "seed"),
        ("out", *(f"out_grad_{name}" for name in DIFFERENTIABLE)),
    )
