"""Builds elementwise formulas from the value and derivative functions that define a loss."""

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


def _with_packed_arguments(function: Any, signature: Signature) -> Any:
    """Make ``apply(x)``, which calls the function on the numbers that a vector starts with."""
    count, switches = len(signature.numbers), len(signature.switches)
    Numbers = wp.types.vector(count, signature.real)
    Switches = wp.types.vector(max(switches, 1), wp.bool)
    switch_bits = sum(on << k for k, on in enumerate(signature.switches))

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
                on[k] = (switch_bits >> k) % 2 == 1
            return function(*numbers, *on)

    return apply


@cache
def condition_formula(function: Any, signature: Signature, blamed: str) -> Formula:
    """Make the formula for a domain check on a function of a loss's arguments.

    A result outside the domain is reported as a fault of the input named ``blamed``.
    """
    apply = _with_packed_arguments(function, signature)
    return Formula("condition", apply, signature.numbers, (blamed,), packed=True)


@cache
def loss_formula(
    name: str,
    functions: tuple[Any, Any],
    signature: Signature,
    results: tuple[str, ...],
    weighted: bool,
) -> Formula:
    """Make the formula for weight·value, followed by seed·weight times each derivative.

    ``functions`` are the value and its derivatives. Both are inlined, so the compiler computes what
    they have in common only once.
    """
    count, gradients = len(signature.numbers), len(results) - 1
    value, derivative = (_with_packed_arguments(function, signature) for function in functions)
    Packed = wp.types.vector(count + 2, signature.real)  # the numbers, the weight and the seed
    Derivatives = wp.types.vector(gradients, signature.real)
    Results = wp.types.vector(gradients + 1, signature.real)

    @wp.func
    def one_derivative_per_differentiable_input(d: Derivatives) -> Derivatives:
        """Check the vector's length. If it is wrong, Warp's error quotes this function's name."""
        return d

    @wp.func(inline=True)
    def loss(x: Packed) -> Results:
        if wp.static(gradients == 1):
            d = Derivatives(derivative(x))
        else:
            d = one_derivative_per_differentiable_input(derivative(x))
        y = Results()
        y[0] = value(x)
        scale = x[count + 1]
        if wp.static(weighted):
            y[0] = x[count] * y[0]
            scale *= x[count]
        for k in range(wp.static(gradients)):
            y[k + 1] = scale * d[k]
        return y

    return Formula(name, loss, (*signature.numbers, "weight", "seed"), results, packed=True)
