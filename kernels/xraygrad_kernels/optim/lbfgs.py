"""The vector work of bounded L-BFGS, computed in float64 whatever the vectors are stored in."""

import warp as wp

from xraygrad_kernels.elementwise.program import Formula
from xraygrad_kernels.runtime.build import Real


@wp.func
def move(origin: Real, direction: Real, length: Real, lower: Real, upper: Real) -> Real:
    """The point at ``length`` along the path that slides along the bounds."""
    x = wp.where(length == type(origin)(0), origin, origin - length * direction)
    return wp.where(x < lower, lower, wp.where(x > upper, upper, x))


@wp.func
def measure(x: Real, g: Real, origin: Real, old_g: Real, lower: Real, upper: Real) -> Real:
    """A trial point against the last accepted one. A variable held at a bound is not free."""
    zero = type(x)(0)
    held = (x <= lower and g >= zero) or (x >= upper and g <= zero)
    free = wp.where(held, zero, type(x)(1))
    s = x - origin
    return wp.vector(x, g, s, g - old_g, free, old_g * s, g * s, free * g * g, s * s, x * x)


@wp.func
def sweep(q: Real, v: Real, a: Real, b: Real, amount: Real, scale: Real) -> Real:
    """One update of the two-loop recursion, fused with the products that the next one needs."""
    updated = scale * (q + amount * v)
    return wp.vector(updated, a * updated, a * b, b * b)


MEASURES = ("old_slope", "slope", "gradient_square", "step_square", "x_square")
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
