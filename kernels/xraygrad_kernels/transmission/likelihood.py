"""The Poisson negative log-likelihood of counts y at the rate λ = exposure·n0·e^-L + background.

Its minimum over λ is subtracted, which gives half the Poisson deviance: λ - y - y·log(λ/y).
"""

from functools import cache

import warp as wp

from xraygrad_kernels.elementwise.program import Formula
from xraygrad_kernels.elementwise.signature import Signature
from xraygrad_kernels.elementwise.tangents import Derivatives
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
    split_exp,
    unit_roundoff,
)
from xraygrad_kernels.runtime.build import DType, Real, on_cuda

#: The inputs with respect to which the likelihood is differentiable.
DIFFERENTIABLE = ("L", "n0", "exposure", "background")


# region book:half_deviance
@wp.func
def half_deviance(excess: Real, y: Real, a: Real, b: Real, shift: int) -> Real:
    """Return λ - y - y·log(λ/y), given excess = λ - y and λ/y = (a/b)·2^shift."""
    j = nearest_log2(a, b)
    c = b * pow2(j, b)
    z = quotient(a - c, a + c)  # log(a/c) = 2z + tail
    tail = atanh_tail(z)
    k = j + shift
    far = fma(-y, fma(type(y)(k), ln2(y), fma(type(y)(2), z, tail)), excess)
    # Near λ = y the first-order terms cancel, so this form leaves them out.
    near = fma(excess, z, -y * tail)
    # An excess that is within the rounding error of λ counts as a perfect fit.
    near = wp.where(wp.abs(excess) <= type(y)(8) * unit_roundoff(y) * y, type(y)(0), near)
    return wp.where(y == type(y)(0), excess, wp.where(k == 0, near, far))
    # endregion book:half_deviance


@wp.func
def _moderate(x: Real) -> bool:
    """Whether x can take part in a product of four factors without leaving float32's range."""
    return x >= type(x)(1.0e-6) and x <= type(x)(1.0e12)


@cache
def transmission_nll(has_exposure: bool, has_background: bool) -> Formula:
    """Make the formula for the value and the gradients of L, n0, exposure and background."""

    @wp.func
    def direct(L: Real, y: Real, n0: Real, exposure: Real, background: Real, seed: Real) -> Real:
        """Evaluate in ordinary arithmetic, which is right for inputs of moderate size."""
        T = wp.exp(-L)
        signal = exposure * n0 * T
        rate = signal
        if wp.static(has_background):
            rate += background
        excess = rate - y
        d_rate = quotient(excess, rate)  # the derivative with respect to λ
        grad_L = -excess
        if wp.static(has_background):
            grad_L = -signal * d_rate
        value = half_deviance(excess, y, rate, y, 0)
        grad_n0 = exposure * T * d_rate
        grad_exposure = n0 * T * d_rate
        return wp.vector(value, seed * grad_L, seed * grad_n0, seed * grad_exposure, seed * d_rate)

    @wp.func
    def any_range(L: Real, y: Real, n0: Real, exposure: Real, background: Real, seed: Real) -> Real:
        """Evaluate for inputs of any size. Each k_x is the exponent of the mantissa x."""
        zero = type(L)(0)
        one = type(L)(1)
        p, k_T = split_exp(-L)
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
        # split_exp clamps L at EXP_LIMIT, so the rest of -y·log λ is added here.
        beyond = wp.max(L - type(L)(EXP_LIMIT), zero)
        value = fma(y, wp.where(background == zero, beyond, zero), value)
        value = wp.where(rate == zero and y > zero, infinity(L), value)
        value = wp.where(rate < zero or y < zero, not_a_number(L), value)

        d_rate = w * wp.where(y == zero, one, excess / rate)
        k_d_rate = k_w + wp.where(y == zero, 0, k - k_rate)
        grad_L = -ldexp(w * excess, k_w + k)
        if wp.static(has_background):
            grad_L = -ldexp(signal * d_rate, k_signal + k_d_rate)
        d_rate_T = fma(d_rate, p, d_rate)
        grad_n0 = ldexp(gain * d_rate_T, k_gain + k_T + k_d_rate)
        grad_exposure = ldexp(beam * d_rate_T, k_beam + k_T + k_d_rate)
        return wp.vector(value, grad_L, grad_n0, grad_exposure, ldexp(d_rate, k_d_rate))

    @wp.func
    def nll(L: Real, y: Real, n0: Real, per_view: Real, background: Real, seed: Real) -> Real:
        zero = type(L)(0)
        exposure = type(L)(1)
        if wp.static(has_exposure):
            exposure = per_view
        # On CUDA, split numbers would take longer than the memory traffic, so moderate inputs avoid
        # them. On the CPU this branch would keep the loop from being vectorised.
        if on_cuda() and wp.abs(L) <= type(L)(20) and _moderate(n0) and _moderate(exposure):
            if (y == zero or _moderate(y)) and (background == zero or _moderate(background)):
                return direct(L, y, n0, exposure, background, seed)
        return any_range(L, y, n0, exposure, background, seed)

    return Formula(
        "transmission_nll",
        nll,
        ("L", "counts", *DIFFERENTIABLE[1:], "seed"),
        ("out", *(f"out_grad_{name}" for name in DIFFERENTIABLE)),
    )


@cache
def transmission_nll_derivatives(
    has_exposure: bool, has_background: bool, real: DType
) -> Derivatives:
    """Make the gradient and the Hessian in L, n0, exposure and background."""
    formula = transmission_nll(has_exposure, has_background)
    nll = formula.function

    @wp.func
    def gradient(L: Real, y: Real, n0: Real, per_view: Real, background: Real) -> Real:
        results = nll(L, y, n0, per_view, background, type(L)(1))
        return wp.vector(results[1], results[2], results[3], results[4])

    @wp.func
    def hessian(L: Real, y: Real, n0: Real, per_view: Real, background: Real) -> Real:
        """Evaluate for inputs of any size. Each k_x is the exponent of the mantissa x.

        An entry is q·∂λ·∂λ + (1 - y/λ)·∂²λ, with q = y/λ². Where ∂²λ is not 0, the two terms
        together are c·∂²λ, with c = 1 - q·background, so they are never subtracted.
        """
        zero = type(L)(0)
        one = type(L)(1)
        exposure = one
        if wp.static(has_exposure):
            exposure = per_view
        p, k_T = split_exp(-L)
        T = one + p
        beam, k_beam = split(n0)
        gain, k_gain = split(exposure)
        count, k_count = split(y)
        dark, k_dark = split(background)
        # These are the derivatives of λ in n0, in the exposure and in -L.
        d_n, k_n = gain * T, k_gain + k_T
        d_e, k_e = beam * T, k_beam + k_T
        signal, k_signal = split(beam * d_n)
        k_signal += k_beam + k_n
        rate = signal
        k_rate = k_signal
        if wp.static(has_background):
            first, second, k_rate = align(signal, k_signal, dark, k_dark)
            rate = first + second
        q = wp.where(y == zero, zero, count / rate / rate)
        k_q = wp.where(y == zero, k_count, k_count - 2 * k_rate)
        c = one
        k_c = 0
        if wp.static(has_background):
            has_dark = background != zero
            k_excess = wp.where(has_dark, k_q + k_dark, 0)
            unit, excess, k_c = align(one, 0, wp.where(has_dark, q * dark, zero), k_excess)
            c = unit - excess

        LL = ldexp(c * signal, k_c + k_signal)
        Ln = -ldexp(c * d_n, k_c + k_n)
        Le = -ldexp(c * d_e, k_c + k_e)
        Lb = -ldexp(q * signal, k_q + k_signal)
        ne = ldexp(c * T, k_c + k_T)
        nb = ldexp(q * d_n, k_q + k_n)
        eb = ldexp(q * d_e, k_q + k_e)
        return wp.matrix_from_rows(
            wp.vector(LL, Ln, Le, Lb),
            wp.vector(Ln, ldexp(q * d_n * d_n, k_q + 2 * k_n), ne, nb),
            wp.vector(Le, ne, ldexp(q * d_e * d_e, k_q + 2 * k_e), eb),
            wp.vector(Lb, nb, eb, ldexp(q, k_q)),
        )

    signature = Signature(formula.parameters[:-1], (), real)
    return Derivatives(formula.name, gradient, hessian, signature, DIFFERENTIABLE)
