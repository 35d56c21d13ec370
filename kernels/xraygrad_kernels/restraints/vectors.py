"""Vector geometry for restraints, written not to overflow, underflow or divide by zero."""

import math

import warp as wp

from xraygrad_kernels.math.bits import constant, exponent, fma, polynomial, pow2
from xraygrad_kernels.math.numerics import unit_roundoff
from xraygrad_kernels.runtime.build import Real

radians_per_degree = constant(math.pi / 180)
# Taylor series in r², for |r| ≤ π/4: (sin r - r) / r³ and cos r.
_sine = polynomial(*([(-1) ** k / math.factorial(2 * k + 1) for k in range(1, n)] for n in (5, 9)))
_cosine = polynomial(*([(-1) ** k / math.factorial(2 * k) for k in range(n)] for n in (6, 10)))


@wp.func
def sine_and_cosine(quarters: int, r: Real) -> tuple[Real, Real]:
    """Return the sine and cosine of quarters·π/2 + r, for |r| ≤ π/4."""
    s = fma(r * r * r, _sine(r * r), r)
    c = _cosine(r * r)
    odd = (quarters & 1) != 0
    sign = wp.where((quarters & 2) != 0, type(r)(-1), type(r)(1))
    return sign * wp.where(odd, c, s), sign * wp.where(odd, -s, c)


@wp.func
def versine(sine: Real, cosine: Real) -> Real:
    """Return 1 - cosine, in a form that does not cancel at small angles."""
    one = type(sine)(1)
    return wp.where(cosine > type(sine)(0), sine * sine / (one + cosine), one - cosine)


@wp.func
def rescaled(v: Real) -> tuple[Real, Real]:
    """v times a power of two that brings it near length 1, and that factor."""
    factor = pow2(-exponent(wp.max(wp.abs(v))), v[0])
    return v * factor, factor


@wp.func
def direction(v: Real) -> tuple[Real, Real]:
    """The unit vector along v, and v's length. Both are 0 if v is."""
    zero = type(v[0])(0)
    w, factor = rescaled(v)
    length = wp.sqrt(wp.dot(w, w))
    return w * wp.where(length == zero, zero, type(zero)(1) / length), length / factor


@wp.func
def _absolute_cross(a: Real, b: Real) -> Real:
    """Return the cross product with its terms added, not subtracted, which bounds its error."""
    return wp.vector(
        a[1] * b[2] + a[2] * b[1], a[2] * b[0] + a[0] * b[2], a[0] * b[1] + a[1] * b[0]
    )


@wp.func
def normal(first: Real, middle: Real, last: Real) -> tuple[Real, Real]:
    """Return the unit normal to the plane of three atoms, and the sine of the middle one's angle.

    Both are 0 if the atoms are collinear to within the rounding of their coordinates.
    """
    a, a_factor = rescaled(middle - first)
    b, b_factor = rescaled(last - middle)
    cross = wp.cross(a, b)
    if wp.dot(cross, cross) < type(a_factor)(0.001):
        a_span = (wp.abs(first) + wp.abs(middle)) * a_factor
        b_span = (wp.abs(middle) + wp.abs(last)) * b_factor
        noise = _absolute_cross(a_span, wp.abs(b)) + _absolute_cross(wp.abs(a), b_span)
        margin = noise * (type(a_factor)(3) * unit_roundoff(a_factor)) - wp.abs(cross)
        if wp.min(margin) >= type(a_factor)(0):
            return cross * type(a_factor)(0), type(a_factor)(0)
    unit, length = direction(cross)
    sine = length / wp.sqrt(wp.dot(a, a) * wp.dot(b, b))
    return unit, wp.where(length == type(length)(0), length, sine)
