"""Turning the functions that define a loss into formulas for the shell."""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.elementwise.program import Formula
from xraygrad_kernels.runtime.build import DType


class Signature(NamedTuple):
    """How a loss's functions are called: with these numbers, then these compile-time switches."""

    numbers: tuple[str, ...]
    switches: tuple[bool, ...]
    real: DType


def _applied(function: Any, signature: Signature) -> Any:
    """Make ``apply(x)``, which calls the function on the numbers that a vector starts with."""
    count, switches = len(signature.numbers), len(signature.switches)
    Numbers = wp.types.vector(count, signature.real)
    Switches = wp.types.vector(max(switches, 1), wp.bool)
    setting = sum(on << k for k, on in enumerate(signature.switches))

    @wp.func(inline=True)
    def apply(x: Any) -> Any:
        numbers = Numbers()
        for k in range(wp.static(count)):
            numbers[k] = x[k]
        if wp.static(switches == 0):
            return function(*numbers)
        else:
            on = Switches()
            for k in range(wp.static(switches)):
                on[k] = (setting >> k) % 2 == 1
            return function(*numbers, *on)

    return apply


@cache
def condition_formula(function: Any, signature: Signature, blamed: str) -> Formula:
    """A function of a loss's arguments, for a scan to check in the name of one of them."""
    apply = _applied(function, signature)
    return Formula("condition", apply, signature.numbers, (blamed,), packed=True)


@cache
def loss_formula(
    name: str,
    functions: tuple[Any, Any],
    signature: Signature,
    results: tuple[str, ...],
    weighted: bool,
) -> Formula:
    """The weighted value, then seed·weight times each derivative.

    Both functions are inlined, so the compiler computes what they have in common once.
    """
    count, slopes = len(signature.numbers), len(results) - 1
    value, derivative = (_applied(function, signature) for function in functions)
    Packed, Slopes, Results = (
        wp.types.vector(length, signature.real) for length in (count + 2, slopes, slopes + 1)
    )

    @wp.func
    def one_derivative_per_differentiable_input(d: Slopes) -> Slopes:
        return d

    @wp.func(inline=True)
    def loss(x: Packed) -> Results:
        if wp.static(slopes == 1):
            d = Slopes(derivative(x))
        else:
            d = one_derivative_per_differentiable_input(derivative(x))
        y = Results()
        y[0] = value(x)
        scale = x[count + 1]
        if wp.static(weighted):
            y[0] = x[count] * y[0]
            scale *= x[count]
        for k in range(wp.static(slopes)):
            y[k + 1] = scale * d[k]
        return y

    return Formula(name, loss, (*signature.numbers, "weight", "seed"), results, packed=True)
