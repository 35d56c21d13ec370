"""The vector arithmetic of L-BFGS with bounds, in float64 whatever the vectors are stored in.

These are elementwise formulas. A result that has no array is summed, which gives a dot product.
The history and the direction are those of the scaled variables, x / scale. The direction is NaN for
a variable that is held at a bound, which saves a mask.

References:
    J. Nocedal, Math. Comp. 35 (1980) 773.
"""

import warp as wp

from xraygrad_kernels.elementwise.program import Formula
from xraygrad_kernels.runtime.build import Real


@wp.func
def _or_one(scale: Real) -> Real:
    """A scale that is not supplied is the constant 0, so the compiler drops all scaling."""
    return wp.where(scale == type(scale)(0), type(scale)(1), scale)


@wp.func
def _is_held(x: Real, g: Real, lower: Real, upper: Real) -> bool:
    """Return whether a variable's gradient holds it against a bound."""
    zero = type(x)(0)
    return (x <= lower and g >= zero) or (x >= upper and g <= zero)


@wp.func
def _is_free(direction: Real) -> bool:
    return direction == direction  # Unlike wp.isnan, this vectorises on the CPU.


@wp.func
def move(
    origin: Real, direction: Real, length: Real, lower: Real, upper: Real, scale: Real
) -> Real:
    """Return origin - length·scale·direction, projected onto the bounds."""
    x = wp.where(_is_free(direction), origin - length * (_or_one(scale) * direction), origin)
    x = wp.where(length == type(origin)(0), origin, x)
    return wp.where(x < lower, lower, wp.where(x > upper, upper, x))


@wp.func
def measure(
    x: Real, g: Real, origin: Real, old_g: Real, lower: Real, upper: Real, scale: Real
) -> Real:
    """Return the terms of ``MEASURES`` for a trial point x, whose gradient is g."""
    unit, s = _or_one(scale), x - origin
    free = wp.where(_is_held(x, g, lower, upper), type(x)(0), type(x)(1))
    scaled_g, scaled_s, scaled_x = g * unit, s / unit, x / unit
    return wp.vector(
        old_g * s, g * s, free * scaled_g * scaled_g, scaled_s * scaled_s, scaled_x * scaled_x
    )


@wp.func
def accept(
    x: Real, g: Real, origin: Real, old_g: Real, lower: Real, upper: Real, scale: Real
) -> Real:
    """Return x and g, the L-BFGS pair s and y, and the steepest direction from x."""
    unit = _or_one(scale)
    steepest = wp.where(_is_held(x, g, lower, upper), type(x)(wp.nan), g * unit)
    return wp.vector(x, g, (x - origin) / unit, (g - old_g) * unit, steepest)


@wp.func
def sweep(q: Real, v: Real, a: Real, b: Real, amount: Real, factor: Real) -> Real:
    """Update q as in the two-loop recursion, and return it with the terms of a·q, a·b and b·b.

    The next update needs those dot products, so each update reads the vectors only once.
    """
    updated, free, zero = factor * (q + amount * v), _is_free(q), type(q)(0)
    return wp.vector(
        updated,
        wp.where(free, a * updated, zero),
        wp.where(free, a * b, zero),
        wp.where(free, b * b, zero),
    )


@wp.func
def restrict(v: Real, q: Real, held: Real) -> Real:
    """Return v for a variable that is free in the direction q, and otherwise the value held."""
    return wp.where(_is_free(q), v, held)


#: Sums for the line search's Wolfe conditions (the directional derivatives old_g·s and g·s), and
#: for the stopping tests (the squared norms of the free gradient, of s and of x, all scaled).
MEASURES = ("old_slope", "slope", "gradient_square", "s_square", "x_square")
#: The dot products that a sweep can give.
PRODUCTS = ("aq", "ab", "bb")
_LIMITS = ("lower", "upper", "scale")
_TRIAL = ("x", "g", "origin", "old_g", *_LIMITS)
MOVE = Formula("lbfgs_move", move, ("origin", "direction", "length", *_LIMITS), ("x",))
MEASURE = Formula("lbfgs_measure", measure, _TRIAL, MEASURES)
ACCEPT = Formula("lbfgs_accept", accept, _TRIAL, ("new_x", "new_g", "s", "y", "direction"))
RESTRICT = Formula("lbfgs_restrict", restrict, ("v", "q", "held"), ("direction",))
SWEEP = Formula(
    "lbfgs_sweep", sweep, ("q", "v", "a", "b", "amount", "factor"), ("direction", *PRODUCTS)
)
