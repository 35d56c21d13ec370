"""Exponentials and logarithms for both float types and both back ends.

A *wide* number is a pair (m, k) that stands for m·2^k. Products of wide numbers neither overflow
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
#: The exponent of a wide zero: below any other, and far from integer overflow.
_ZERO_EXPONENT = wp.constant(-(2**20))

unit_roundoff = constant(2.0**-24, 2.0**-53)
pi, two_pi = constant(math.pi), constant(2 * math.pi)
ln2 = constant(math.log(2))
_ln2_remainder = constant(-1.904654299957768e-09, 2.3190468138462996e-17)
log2e = constant(1 / math.log(2))
#: ``signed_pow2`` is infinite at this power, and 0 at one minus it.
_most_octaves = constant(128.0, 1024.0)
_exp2 = economised([math.log(2) ** k / math.factorial(k) for k in range(24)], (-0.5, 0.5), 6, 12)
# Taylor series: (e^r - 1 - r) / r² for |r| ≤ ½·ln 2, and (2·atanh z - 2z) / z³ for |z| ≤ 1/5.
_exp_series = polynomial(*([1 / math.factorial(n) for n in range(2, end)] for end in (8, 14)))
_atanh_series = polynomial(*([2 / n for n in range(3, end, 2)] for end in (11, 25)))


@wp.func
def split(x: Real) -> tuple[Real, int]:
    """x as a wide number, exactly. Infinities and NaN stay in the mantissa."""
    k = exponent(x)
    return x * pow2(-k, x), wp.where(x == type(x)(0), _ZERO_EXPONENT, k)


@wp.func
def align(a: Real, ka: int, b: Real, kb: int) -> tuple[Real, Real, int]:
    """Two wide numbers on the larger one's exponent, ready to be added or compared."""
    k = wp.max(ka, kb)
    return ldexp(a, ka - k), ldexp(b, kb - k), k


@wp.func
def wide_exp(power: Real) -> tuple[Real, int]:
    """The p and k of e^power = (1 + p)·2^k, with -0.3 < p < 0.42."""
    x = at_most(at_least(power, type(power)(-EXP_LIMIT)), type(power)(EXP_LIMIT))
    shifted = fma(x, log2e(x), rounder(x))
    minus_k = rounder(x) - shifted
    high = fma(minus_k, ln2(x), x)  # exact
    low = minus_k * _ln2_remainder(x)
    r = high + low
    return high + fma(r * r, _exp_series(r), low), rounded_integer(shifted)


@wp.func(inline=True)
def signed_exp2(octaves: Real, odd: Real) -> Real:
    """±2^octaves with no subnormals, negative if ``odd`` is, as adding ``rounder`` leaves it."""
    most = _most_octaves(octaves)
    bounded = at_most(at_least(octaves, type(octaves)(1) - most), most)
    doublings = bounded + rounder(octaves)
    return _exp2(bounded - (doublings - rounder(octaves))) * signed_pow2(doublings, odd)


@wp.func
def expm1(x: Real) -> Real:
    """e^x - 1."""
    one = type(x)(1)
    p, k = wide_exp(x)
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
