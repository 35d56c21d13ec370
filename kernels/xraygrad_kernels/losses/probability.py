"""Losses on probabilities, logits and Poisson rates, in the form that ``regression`` describes."""

import warp as wp

from xraygrad_kernels.math.bits import at_least, constant, infinity, quotient
from xraygrad_kernels.math.elementary import (
    divide,
    exp,
    log,
    log1p_small,
    log_far,
    sigmoids,
    softplus_excess,
)
from xraygrad_kernels.math.gaussian import half_log_2pi
from xraygrad_kernels.math.numerics import (
    EXP_LIMIT,
    atanh_tail,
    attenuate,
    expm1,
    times,
    unit_roundoff,
)
from xraygrad_kernels.math.symmetric import symmetric_2x2
from xraygrad_kernels.runtime.build import Real

_nearly_subnormal = constant(1e-30, 1e-300)
#: Above this x, e^x - t·x overflows for every finite t.
_certain_overflow = constant(94.0, 717.0)


@wp.func
def _less_likely_class(input: Real, target: Real, eps: Real) -> tuple[Real, Real, Real, Real]:
    """Return the lesser of p and 1 - p, its target, the other class's, and d(lesser)/dp.

    The lesser probability is exact. Clamping it at eps also clamps the greater, with no need to
    compute 1 - eps, which would round.
    """
    one = type(input)(1)
    low = input < type(input)(0.5)
    lesser = at_least(wp.where(low, input, one - input), eps)
    t_lesser = wp.where(low, target, one - target)
    t_greater = wp.where(low, one - target, target)
    return lesser, t_lesser, t_greater, wp.where(low, one, -one)


@wp.func
def bce(input: Real, target: Real, eps: Real) -> Real:
    lesser, t_lesser, t_greater, _sign = _less_likely_class(input, target, eps)
    return -t_lesser * log_far(lesser) - t_greater * log1p_small(-lesser)


@wp.func
def bce_derivatives(input: Real, target: Real, eps: Real) -> Real:
    lesser, t_lesser, _t_greater, sign = _less_likely_class(input, target, eps)
    d_input = divide(lesser - t_lesser, lesser * (type(input)(1) - lesser))
    return wp.vector(sign * d_input, sign * (log1p_small(-lesser) - log_far(lesser)))


@wp.func
def bce_hessian(input: Real, target: Real, eps: Real) -> Real:
    lesser, t_lesser, t_greater, _sign = _less_likely_class(input, target, eps)
    one = type(input)(1)
    greater = one - lesser
    in_input = divide(divide(t_lesser, lesser), lesser) + divide(t_greater, greater * greater)
    return symmetric_2x2(in_input, -divide(one, lesser * greater), type(input)(0))


@wp.func
def bce_with_logits(input: Real, target: Real, pos_weight: Real) -> Real:
    positive = pos_weight * target
    negative = type(input)(1) - target
    wrong_weight = wp.where(input > type(input)(0), negative, positive)
    return (positive + negative) * softplus_excess(input) + times(wrong_weight, wp.abs(input))


@wp.func
def bce_with_logits_derivatives(input: Real, target: Real, pos_weight: Real) -> Real:
    one = type(input)(1)
    p, q = sigmoids(input)
    d_input = (one - target) * p - pos_weight * target * q
    linear = times(wp.where(input > type(input)(0), one, pos_weight), -input)
    return wp.vector(d_input, (pos_weight - one) * softplus_excess(input) + linear)


@wp.func
def bce_with_logits_hessian(input: Real, target: Real, pos_weight: Real) -> Real:
    p, q = sigmoids(input)
    total_weight = pos_weight * target + (type(input)(1) - target)
    return symmetric_2x2(total_weight * p * q, -p - pos_weight * q, type(input)(0))


@wp.func
def soft_margin(input: Real, target: Real) -> Real:
    negative_margin = -target * input
    return at_least(negative_margin, type(negative_margin)(0)) + softplus_excess(negative_margin)


@wp.func
def soft_margin_derivatives(input: Real, target: Real) -> Real:
    p, _q = sigmoids(-target * input)
    return wp.vector(p * -target, p * -input)


@wp.func
def soft_margin_hessian(input: Real, target: Real) -> Real:
    p, q = sigmoids(-target * input)
    # p·q = greater²·e^-|margin|, which may underflow where its product with a square does not.
    greater = at_least(p, q)
    size = wp.abs(target * input)
    x = greater * input
    t = greater * target
    return symmetric_2x2(attenuate(size, t, t), attenuate(size, x, t) - p, attenuate(size, x, x))


@wp.func
def _times_exp(x: Real, t: Real) -> Real:
    """x·e^t, also where e^t alone is out of range."""
    if wp.abs(t) < type(t)(80):
        return x * exp(t)
    return wp.where(x == infinity(x), x, attenuate(-t, x, type(t)(1)))


@wp.func
def kl_div(input: Real, target: Real, log_target: bool) -> Real:
    zero = type(input)(0)
    if log_target:
        return _times_exp(at_least(target, type(input)(-EXP_LIMIT)) - input, target)
    return wp.where(target <= zero, zero, target * (log(target) - input))


@wp.func
def kl_div_derivatives(input: Real, target: Real, log_target: bool) -> Real:
    zero = type(input)(0)
    one = type(input)(1)
    if log_target:
        gap = at_least(target, type(input)(-EXP_LIMIT)) - input
        return wp.vector(-exp(target), _times_exp(gap + one, target))
    d_target = wp.where(target <= zero, zero, log(target) + one - input)
    return wp.vector(-at_least(target, zero), d_target)


@wp.func
def kl_div_hessian(input: Real, target: Real, log_target: bool) -> Real:
    zero = type(input)(0)
    one = type(input)(1)
    if log_target:
        gap = at_least(target, type(input)(-EXP_LIMIT)) - input
        return symmetric_2x2(zero, -exp(target), _times_exp(gap + type(input)(2), target))
    in_target = wp.where(target <= zero, zero, divide(one, target))
    return symmetric_2x2(zero, wp.where(target < zero, zero, -one), in_target)


@wp.func
def _deviance(input: Real, target: Real, eps: Real, log_input: bool) -> tuple[Real, Real]:
    """Return the Poisson loss plus t·log t - t, and log(rate / t), for a target t above 1.

    The added terms come from Stirling's formula. They nearly cancel the loss at a good fit, so the
    sum is computed in a form that does not subtract them.
    """
    zero = type(input)(0)
    half = type(input)(0.5)
    if log_input:
        r = input - log(target)
        # A difference that is within the logarithm's rounding error counts as a perfect fit.
        noise = type(r)(8) * unit_roundoff(r) * wp.abs(input)
        near = wp.where(wp.abs(r) <= noise, zero, target * (expm1(r) - r))
        return near, r
    rate = input + eps
    excess = input - target + eps
    z = divide(half * excess, half * rate + half * target)  # log(rate / t) = 2z + tail
    tail = atanh_tail(z)
    ratio = divide(rate, target)
    far = wp.where(ratio > _nearly_subnormal(z), log_far(ratio), log_far(rate) - log(target))
    if wp.abs(z) < type(z)(0.2):
        return excess * z - target * tail - eps, z + z + tail
    return input - target - target * far, far


@wp.func
def poisson_nll(input: Real, target: Real, eps: Real, log_input: bool, full: bool) -> Real:
    if full and target > type(input)(1):
        deviance, _log_ratio = _deviance(input, target, eps, log_input)
        return deviance + (type(input)(0.5) * log(target) + half_log_2pi(input))
    if log_input:
        overflows = input > _certain_overflow(input)  # Then t stands for t·x, to avoid ∞ - ∞.
        return exp(input) - wp.where(overflows, target, target * input)
    return input - times(target, log(input + eps))


@wp.func
def poisson_nll_derivatives(
    input: Real, target: Real, eps: Real, log_input: bool, full: bool
) -> Real:
    one = type(input)(1)
    d_input = exp(input) - target
    d_target = -input
    if not log_input:
        d_input = wp.where(target == type(input)(0), one, divide(input - target + eps, input + eps))
        d_target = -log(input + eps)
    if full and target > one:
        _value, log_ratio = _deviance(input, target, eps, log_input)
        d_target = quotient(type(input)(0.5), target) - log_ratio
    return wp.vector(d_input, d_target)


@wp.func
def poisson_nll_hessian(input: Real, target: Real, eps: Real, log_input: bool, full: bool) -> Real:
    zero = type(input)(0)
    one = type(input)(1)
    in_target = zero
    if full and target > one:
        in_target = divide(one - divide(type(input)(0.5), target), target)
    if log_input:
        return symmetric_2x2(exp(input), -one, in_target)
    rate = input + eps
    in_input = wp.where(target == zero, zero, divide(divide(target, rate), rate))
    return symmetric_2x2(in_input, -divide(one, rate), in_target)
