"""Beer-Lambert transmission, its inverse, and their derivatives."""

from functools import cache

import warp as wp

from xraygrad_kernels.elementwise.program import Formula
from xraygrad_kernels.math.bits import fma, ldexp
from xraygrad_kernels.math.numerics import expm1, log1p, split, wide_exp
from xraygrad_kernels.runtime.build import Real

OUTPUTS = ("out_T", "out_counts", "out_log_T", "out_removed")
SEEDS = ("seed_T", "seed_counts", "seed_log_T", "seed_removed")


# region book:transmit
@wp.func
def attenuate(L: Real, a: Real, b: Real) -> Real:
    """a·b·e^-L, with the powers of two set aside until the last step."""
    p, k = wide_exp(-L)  # e^-L = (1 + p)·2^k
    ma, ka = split(a)
    mb, kb = split(b)
    m = ma * mb
    return ldexp(fma(m, p, m), k + ka + kb)


@wp.func
def transmit(L: Real, n0: Real) -> Real:
    one = type(L)(1)
    return wp.vector(attenuate(L, one, one), attenuate(L, n0, one), -L, -expm1(-L))
    # endregion book:transmit


TRANSMIT = Formula("transmit", transmit, ("L", "n0"), OUTPUTS)


# region book:transmit_vjp
@cache
def transmit_vjp(seeds: frozenset[str]) -> Formula:
    """The VJP for the seeds given; the others leave no trace in the kernel."""
    has_T, has_counts, has_log_T, has_removed = (seed in seeds for seed in SEEDS)

    @wp.func
    def vjp(L: Real, n0: Real, T: Real, counts: Real, log_T: Real, removed: Real) -> Real:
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
    return -log1p(-delta)


@wp.func
def depth_vjp(delta: Real, seed: Real) -> Real:
    return seed / (type(delta)(1) - delta)
    # endregion book:depth


DEPTH = Formula("optical_depth", depth, ("delta",), ("out_L",))
DEPTH_VJP = Formula("optical_depth_vjp", depth_vjp, ("delta", "seed_L"), ("out_grad_delta",))
