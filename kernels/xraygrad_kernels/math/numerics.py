"""Exponentials and logarithms that are the same polynomials on both back ends.

A *split number* is a pair (m, k) that stands for m·2^k. Products of split numbers neither overflow
nor underflow, so n0·e^-L is right wherever the result itself can be stored.
"""

import math

import warp as wp

from xraygrad_kernels.math.bits import (
    at_least,
    at_most,
    constant,
    economised,
    exponent,
    fma,
    infinity,
    ldexp,
    nearest_log2,
    not_a_number,
    polynomial,
    pow2,
    quotient,
    rounded_integer,
    rounder,
    signed_pow2,
)
from xraygrad_kernels.runtime.build import Real

#: Beyond ±this, e^x is out of range whatever finite factors multiply it.
EXP_LIMIT = wp.constant(16384)
#: The exponent of zero as a split number. It is below any other, yet far from integer overflow.
_ZERO_EXPONENT = wp.constant(-(2**20))

unit_roundoff = constant(2.0**-24, 2.0**-53)
pi, two_pi = constant(math.pi), constant(2 * math.pi)
ln2 = constant(math.log(2))
#: The true ln 2 minus the rounded one.
_ln2_remainder = constant(-1.904654299957768e-09, 2.3190468138462996e-17)
log2e = constant(1 / math.log(2))
#: ``signed_pow2`` gives infinity for this exponent, and 0 for one minus this exponent.
_overflow_exponent = constant(128.0, 1024.0)
_exp2 = economised([math.log(2) ** k / math.factorial(k) for k in range(24)], (-0.5, 0.5), 6, 12)
# Taylor series: (e^r - 1 - r) / r² for |r| ≤ ½·ln 2, and (2·atanh z - 2z) / z³ for |z| ≤ 1/5.
_exp_series = polynomial(*([1 / math.factorial(n) for n in range(2, end)] for end in (8, 14)))
_atanh_series = polynomial(*([2 / n for n in range(3, end, 2)] for end in (11, 25)))


@wp.func
def split(x: Real) -> tuple[Real, int]:
    """Return x as a split number, exactly. An infinity or NaN stays in the mantissa."""
    k = exponent(x)
    return x * pow2(-k, x), wp.where(x == type(x)(0), _ZERO_EXPONENT, k)


@wp.func
def align(a: Real, ka: int, b: Real, kb: int) -> tuple[Real, Real, int]:
    """Give two split numbers the larger of their exponents, so that they can be added."""
    k = wp.max(ka, kb)
    return ldexp(a, ka - k), ldexp(b, kb - k), k


@wp.func
def split_exp(power: Real) -> tuple[Real, int]:
    """Return p and k such that e^power = (1 + p)·2^k, with -0.3 < p < 0.42.

    The argument is reduced to r = power - k·ln 2 with ln 2 in two parts, as in Cody and Waite,
    Software Manual for the Elementary Functions (1980).
    """
    x = at_most(at_least(power, type(power)(-EXP_LIMIT)), type(power)(EXP_LIMIT))
    shifted = fma(x, log2e(x), rounder(x))
    minus_k = rounder(x) - shifted
    high = fma(minus_k, ln2(x), x)  # exact
    low = minus_k * _ln2_remainder(x)
    r = high + low
    return high + fma(r * r, _exp_series(r), low), rounded_integer(shifted)


# region book:attenuate
@wp.func
def attenuate(L: Real, a: Real, b: Real) -> Real:
    """Return a·b·e^-L. The powers of two are applied last, so no factor overflows on the way."""
    p, k = split_exp(-L)  # e^-L = (1 + p)·2^k
    ma, ka = split(a)
    mb, kb = split(b)
    m = ma * mb
    return ldexp(fma(m, p, m), k + ka + kb)
    # endregion book:attenuate


@wp.func(inline=True)
def signed_exp2(x: Real, odd: Real) -> Real:
    """Return (-1)^odd·2^x, or 0 where that is subnormal. ``odd`` is a shifted integer."""
    limit = _overflow_exponent(x)
    bounded = at_most(at_least(x, type(x)(1) - limit), limit)
    shifted = bounded + rounder(x)
    return _exp2(bounded - (shifted - rounder(x))) * signed_pow2(shifted, odd)


@wp.func
def expm1(x: Real) -> Real:
    """e^x - 1."""
    one = type(x)(1)
    p, k = split_exp(x)
    scale = pow2(wp.clamp(k, -60, 60), x)
    return wp.where(k > 60, ldexp(one + p, k), fma(p, scale, scale - one))


@wp.func
def atanh_tail(z: Real) -> Real:
    """log((1 + z) / (1 - z)) - 2z, for |z| ≤ 1/5."""
    square = z * z
    return z * square * _atanh_series(square)


@wp.func
def log_near_one(f: Real) -> Real:
    """log(1 + f), for 2/3 ≤ 1 + f ≤ 3/2."""
    z = quotient(f, type(f)(2) + f)
    return f + fma(-f, z, atanh_tail(z))  # 2z = f - f·z


@wp.func
def log1p(x: Real) -> Real:
    """log(1 + x), for x below 2^126."""
    one = type(x)(1)
    j = nearest_log2(one + x, one)
    scale = pow2(-j, x)
    f = fma(x, scale, scale - one)  # 1 + x = (1 + f)·2^j
    value = fma(type(x)(j), ln2(x), log_near_one(f))
    return wp.where(x > -one, value, wp.where(x == -one, -infinity(x), not_a_number(x)))


@wp.func
def times(weight: Real, x: Real) -> Real:
    """weight·x, where a weight of 0 gives 0 even if x is infinite or NaN."""
    return wp.where(weight == type(x)(0), weight, weight * x)
