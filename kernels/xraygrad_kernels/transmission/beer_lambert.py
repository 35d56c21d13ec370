"""The Beer-Lambert law, its inverse, and their VJPs.

L is the optical depth (the line integral of the attenuation), and n0 is the incident counts.
"""

from functools import cache

import warp as wp

from xraygrad_kernels.elementwise.program import Formula
from xraygrad_kernels.math.numerics import attenuate, expm1, log1p
from xraygrad_kernels.runtime.build import Real

OUTPUTS = ("out_T", "out_counts", "out_log_T", "out_removed")
SEEDS = ("seed_T", "seed_counts", "seed_log_T", "seed_removed")


# region book:transmit
@wp.func
def transmit(L: Real, n0: Real) -> Real:
    """Return the transmission T = e^-L, the counts n0·T, log T and the fraction removed, 1 - T."""
    one = type(L)(1)
    return wp.vector(attenuate(L, one, one), attenuate(L, n0, one), -L, -expm1(-L))
    # endregion book:transmit


TRANSMIT = Formula("transmit", transmit, ("L", "n0"), OUTPUTS)


# region book:transmit_vjp
@cache
def transmit_vjp(seeds: frozenset[str]) -> Formula:
    """Make the VJP for the outputs that have seeds. The other terms are not compiled."""
    has_T, has_counts, has_log_T, has_removed = (seed in seeds for seed in SEEDS)

    @wp.func
    def vjp(L: Real, n0: Real, T: Real, counts: Real, log_T: Real, removed: Real) -> Real:
        """Return the gradients of L and n0. The last four parameters are the outputs' seeds."""
        one = type(L)(1)
        grad_L = type(L)(0)
        grad_n0 = type(L)(0)
        if wp.static(has_T):
            grad_L -= attenuate(L, T, one)
        if wp.static(has_removed):
            grad_L += attenuate(L, removed, one)
        if wp.static(has_counts):
            grad_L -= attenuate(L, counts, n0)
            grad_n0 = attenuate(L, counts, one)
        if wp.static(has_log_T):
            grad_L -= log_T
        return wp.vector(grad_L, grad_n0)

    return Formula("transmit_vjp", vjp, ("L", "n0", *SEEDS), ("out_grad_L", "out_grad_n0"))
    # endregion book:transmit_vjp


# region book:depth
@wp.func
def depth(delta: Real) -> Real:
    """Return the optical depth at which a fraction delta of the beam is removed."""
    return -log1p(-delta)


@wp.func
def depth_vjp(delta: Real, seed: Real) -> Real:
    return seed / (type(delta)(1) - delta)
    # endregion book:depth


DEPTH = Formula("optical_depth", depth, ("delta",), ("out_L",))
DEPTH_VJP = Formula("optical_depth_vjp", depth_vjp, ("delta", "seed_L"), ("out_grad_delta",))
