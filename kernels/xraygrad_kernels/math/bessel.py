"""The modified Bessel functions I₀ and I₁, scaled so that they do not overflow.

Small arguments use the power series and large ones the asymptotic series: Abramowitz and Stegun,
Handbook of Mathematical Functions (1964), formulas 9.6.10 and 9.7.1.
"""

import math

import warp as wp

from xraygrad_kernels.math.bits import constant, polynomial
from xraygrad_kernels.math.elementary import exp
from xraygrad_kernels.math.numerics import two_pi
from xraygrad_kernels.runtime.build import Real

#: From this argument upward, the asymptotic series is as accurate as the type.
_asymptotic_from = constant(9.0, 20.0)


def _power_series(order: int, terms: int) -> list[float]:
    """Return the coefficients of I(x) / (x/2)^order in (x/16)², which all fit in float32."""
    return [64**k / (math.factorial(k) * math.factorial(k + order)) for k in range(terms)]


def _asymptotic_series(order: int, terms: int) -> list[float]:
    """Return the coefficients of √(2πx)·e^-x·I(x) in 1/x."""
    ratios = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, terms)]
    return [float(math.prod(ratios[:k])) for k in range(terms)]


def _difference_power_series(terms: int) -> list[float]:
    """Return the coefficients of e^x·(I₀ - I₁) in x/16.

    This is Kummer's function M(½, 2, 2x). Its terms are all positive, so nothing cancels.
    """
    return [math.comb(2 * k, k) * 8**k / math.factorial(k + 1) for k in range(terms)]


def _difference_asymptotic_series(terms: int) -> list[float]:
    """Return the coefficients of √(2πx)·e^-x·(I₀ - I₁) in 1/x."""
    pairs = zip(_asymptotic_series(0, terms), _asymptotic_series(1, terms), strict=True)
    return [i0 - i1 for i0, i1 in pairs]


def _slope_power_series(terms: int) -> list[float]:
    """Return the coefficients of I₀²·(I₁/I₀)' in (x/16)². They are all positive."""
    return [math.comb(2 * k, k) * 64**k / (2 * math.factorial(k + 1) ** 2) for k in range(terms)]


def _slope_asymptotic_series(terms: int) -> list[float]:
    """Return the coefficients of x²·m' in 1/x, where m = I₁/I₀ solves m' = 1 - m/x - m²."""
    m = [1.0]
    for k in range(1, terms + 1):
        m.append(((k - 2) * m[k - 1] - sum(m[j] * m[k - j] for j in range(1, k))) / 2)
    return [-k * m[k] for k in range(1, terms + 1)]


_i0_small = polynomial(_power_series(0, 18), _power_series(0, 37))
_i0_large = polynomial(_asymptotic_series(0, 12), _asymptotic_series(0, 26))
_i1_small = polynomial(_power_series(1, 18), _power_series(1, 37))
_difference_small = polynomial(_difference_power_series(46), _difference_power_series(104))
_difference_large = polynomial(_difference_asymptotic_series(16), _difference_asymptotic_series(34))
# The slope of I₁/I₀ is small, so its asymptotic series takes over later.
_slope_asymptotic_from = constant(13.0, 24.0)
_i0_longer = polynomial(_power_series(0, 22), _power_series(0, 42))
_slope_small = polynomial(_slope_power_series(32), _slope_power_series(60))
_slope_large = polynomial(_slope_asymptotic_series(16), _slope_asymptotic_series(36))


@wp.func
def scaled_i0(x: Real) -> Real:
    """Return e^-x·I₀(x), for x ≥ 0."""
    if x < _asymptotic_from(x):
        return exp(-x) * _i0_small(x * x * type(x)(0.00390625))
    return _i0_large(type(x)(1) / x) / wp.sqrt(two_pi(x) * x)


@wp.func
def bessel_ratio(x: Real) -> tuple[Real, Real]:
    """Return I₁(x) / I₀(x) and one minus that, each to full relative precision, for x ≥ 0."""
    one = type(x)(1)
    if x < _asymptotic_from(x):
        square = x * x * type(x)(0.00390625)
        i0 = _i0_small(square)
        complement = exp(-x) * _difference_small(x * type(x)(0.0625)) / i0
        return type(x)(0.5) * x * _i1_small(square) / i0, complement
    complement = _difference_large(one / x) / _i0_large(one / x)
    return one - complement, complement


@wp.func
def bessel_ratio_slope(x: Real) -> tuple[Real, Real]:
    """Return the derivative of I₁(x) / I₀(x), and x² times that, for x ≥ 0."""
    if x < _slope_asymptotic_from(x):
        square = x * x * type(x)(0.00390625)
        i0 = _i0_longer(square)
        slope = _slope_small(square) / (i0 * i0)
        return slope, x * x * slope
    scaled = _slope_large(type(x)(1) / x)
    return scaled / x / x, scaled
