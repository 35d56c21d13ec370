"""The vector arithmetic of L-BFGS with bounds, in float64 whatever the vectors are stored in.

These are elementwise formulas. A result that has no array is summed, which gives a dot product.

References:
    J. Nocedal, Math. Comp. 35 (1980) 773.
"""

import warp as wp

from xraygrad_kernels.elementwise.program import Formula
from xraygrad_kernels.runtime.build import Real


@wp.func
def move(origin: Real, direction: Real, length: Real, lower: Real, upper: Real) -> Real:
    """Return origin - length·direction, projected onto the bounds."""
    x = wp.where(length == type(origin)(0), origin, origin - length * direction)
    return wp.where(x < lower, lower, wp.where(x > upper, upper, x))


@wp.func
def measure(x: Real, g: Real, origin: Real, old_g: Real, lower: Real, upper: Real) -> Real:
    """Compare a trial point x, whose gradient is g, with the accepted point ``origin``.

    The results are x and g, the L-BFGS pair s and y, whether the variable is free, and the terms of
    ``MEASURES``. A variable is free unless its gradient holds it against a bound.
    """
    zero = type(x)(0)
    held = (x <= lower and g >= zero) or (x >= upper and g <= zero)
    free = wp.where(held, zero, type(x)(1))
    s = x - origin
    return wp.vector(x, g, s, g - old_g, free, old_g * s, g * s, free * g * g, s * s, x * x)


@wp.func
def sweep(q: Real, v: Real, a: Real, b: Real, amount: Real, scale: Real) -> Real:
    """Update q as in the two-loop recursion, and return it with the terms of a·q, a·b and b·b.

    The next update needs those dot products, so each update reads the vectors only once.
    """
    updated = scale * (q + amount * v)
    return wp.vector(updated, a * updated, a * b, b * b)


#: Sums for the line search's Wolfe conditions (the directional derivatives old_g·s and g·s), and
#: for the stopping tests (the squared norms of the free gradient, of s and of x).
MEASURES = ("old_slope", "slope", "gradient_square", "s_square", "x_square")
MOVE = Formula("lbfgs_move", move, ("origin", "direction", "length", "lower", "upper"), ("x",))
MEASURE = Formula(
    "lbfgs_measure",
    measure,
    ("x", "g", "origin", "old_g", "lower", "upper"),
    ("new_x", "new_g", "s", "y", "free", *MEASURES),
)
SWEEP = Formula(
    "lbfgs_sweep", sweep, ("q", "v", "a", "b", "amount", "scale"), ("direction", "aq", "ab", "bb")
)
