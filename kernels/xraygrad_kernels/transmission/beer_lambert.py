"""The Beer-Lambert law, its inverse, and their derivatives.

L is the optical depth (the line integral of the attenuation), and n0 is the incident counts.
"""

from functools import cache

import warp as wp

from xraygrad_kernels.elementwise.program import Formula
from xraygrad_kernels.elementwise.signature import Signature
from xraygrad_kernels.elementwise.tangents import Derivatives, Mode
from xraygrad_kernels.math.bits import fma, ldexp
from xraygrad_kernels.math.numerics import attenuate, expm1, log1p, split, split_exp
from xraygrad_kernels.runtime.build import DType, Real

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


@wp.func
def _term(L: Real, a: Real, b: Real, c: Real) -> Real:
    """Return a·b·c·e^-L as ``attenuate`` would. A constant 0 for a or b compiles to nothing."""
    zero = type(L)(0)
    p, k = split_exp(-L)
    ma, ka = split(a)
    mb, kb = split(b)
    mc, kc = split(c)
    m = ma * mb * mc
    return wp.where(a == zero or b == zero, zero, ldexp(fma(m, p, m), k + ka + kb + kc))


@wp.func
def _transmit_jvp(L: Real, n0: Real, u_L: Real, u_n0: Real) -> Real:
    """Return the outputs' tangents, given the tangents u of L and n0."""
    one = type(L)(1)
    removed = _term(L, u_L, one, one)
    return wp.vector(-removed, _term(L, u_n0, one, one) - _term(L, u_L, n0, one), -u_L, removed)


@wp.func
def _transmit_hvp(
    L: Real, n0: Real, u_L: Real, u_n0: Real, T: Real, counts: Real, log_T: Real, removed: Real
) -> Real:
    """Return the tangents of the gradients of L and n0. The last four parameters are seeds."""
    one = type(L)(1)
    through_counts = _term(L, u_L, counts, n0) - _term(L, u_n0, counts, one)
    grad_L = _term(L, u_L, T, one) - _term(L, u_L, removed, one) + through_counts
    return wp.vector(grad_L, -_term(L, u_L, counts, one))


@wp.func
def _transmit_second_jvp(L: Real, n0: Real, u_L: Real, u_n0: Real, v_L: Real, v_n0: Real) -> Real:
    """Return the outputs' second derivatives along the tangents u and v."""
    one = type(L)(1)
    T = _term(L, u_L, v_L, one)
    counts = _term(L, u_L, v_L, n0) - _term(L, u_L, v_n0, one) - _term(L, u_n0, v_L, one)
    return wp.vector(T, counts, type(L)(0), -T)


_WITH_TANGENTS = ("L", "n0", "tangent_L", "tangent_n0")
TRANSMIT_TANGENTS = {
    Mode.JVP: Formula("transmit_jvp", _transmit_jvp, _WITH_TANGENTS, OUTPUTS),
    Mode.HVP: Formula(
        "transmit_hvp", _transmit_hvp, (*_WITH_TANGENTS, *SEEDS), ("out_grad_L", "out_grad_n0")
    ),
    Mode.SECOND_JVP: Formula(
        "transmit_second_jvp",
        _transmit_second_jvp,
        (*_WITH_TANGENTS, "second_tangent_L", "second_tangent_n0"),
        OUTPUTS,
    ),
}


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


@wp.func
def _depth_derivative(delta: Real) -> Real:
    return type(delta)(1) / (type(delta)(1) - delta)


@wp.func
def _depth_hessian(delta: Real) -> Real:
    T = type(delta)(1) - delta
    return type(delta)(1) / (T * T)


def depth_derivatives(real: DType) -> Derivatives:
    """Return the first and second derivatives of ``depth``."""
    signature = Signature(("delta",), (), real)
    return Derivatives(
        "optical_depth", _depth_derivative, _depth_hessian, signature, ("delta",), suffix="_L"
    )
