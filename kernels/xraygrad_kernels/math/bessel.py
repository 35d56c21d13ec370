"""The modified Bessel functions I₀ and I₁, in forms that stay in range."""

import math
from operator import sub

import warp as wp

from xraygrad_kernels.math.bits import constant, polynomial
from xraygrad_kernels.math.elementary import exp
from xraygrad_kernels.math.numerics import two_pi
from xraygrad_kernels.runtime.build import Real

#: From here up the asymptotic series is good to the type's precision, so the branches meet.
_large = constant(9.0, 20.0)


def _power_series(order: int, terms: int) -> list[float]:
    """I(x) / (x/2)^order, in powers of (x/16)²: the scale keeps every coefficient in range."""
    return [64**k / (math.factorial(k) * math.factorial(k + order)) for k in range(terms)]


def _asymptotic_series(order: int, terms: int) -> list[float]:
    """√(2πx)·e^-x·I(x), in powers of 1/x."""
    ratios = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, terms)]
    return [float(math.prod(ratios[:k])) for k in range(terms)]


_i0_near = polynomial(_power_series(0, 18), _power_series(0, 37))
_i0_far = polynomial(_asymptotic_series(0, 12), _asymptotic_series(0, 26))
_i1_near = polynomial(_power_series(1, 18), _power_series(1, 37))
# e^x·(I₀ - I₁) in powers of x/16. It is Kummer's M(½, 2, 2x), whose terms are all positive.
_gap_near = polynomial(
    *(
        [math.comb(2 * k, k) * 8**k / math.factorial(k + 1) for k in range(terms)]
        for terms in (46, 104)
    )
)
_gap_far = polynomial(
    *(list(map(sub, _asymptotic_series(0, n), _asymptotic_series(1, n))) for n in (16, 34))
)


@wp.func
def scaled_i0(x: Real) -> Real:
    """e^-x·I₀(x), for x ≥ 0."""
    if x < _large(x):
        return exp(-x) * _i0_near(x * x * type(x)(0.00390625))
    return _i0_far(type(x)(1) / x) / wp.sqrt(two_pi(x) * x)


@wp.func
def bessel_ratio(x: Real) -> tuple[Real, Real]:
    """I₁(x) / I₀(x) and one minus that, for x ≥ 0."""
    one = type(x)(1)
    if x < _large(x):
        square = x * x * type(x)(0.00390625)
        i0 = _i0_near(square)
        gap = exp(-x) * _gap_near(x * type(x)(0.0625)) / i0
        return type(x)(0.5) * x * _i1_near(square) / i0, gap
    gap = _gap_far(one / x) / _i0_far(one / x)
    return one - gap, gap
