"""Builds elementwise formulas from the value and derivative functions that define a loss."""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.elementwise.program import Formula
from xraygrad_kernels.elementwise.signature import Signature, packed_gradient, with_packed_arguments
from xraygrad_kernels.math.bits import infinity


@cache
def condition_formula(function: Any, signature: Signature, blamed: str) -> Formula:
    """Make the formula for a domain check on a function of a loss's arguments.

    A result outside the domain is reported as a fault of the input named ``blamed``.
    """
    apply = with_packed_arguments(function, signature)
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
    value = with_packed_arguments(functions[0], signature)
    derivative = packed_gradient(functions[1], signature, gradients)
    Packed = wp.types.vector(count + 2, signature.real)  # the numbers, the weight and the seed
    Results = wp.types.vector(gradients + 1, signature.real)

    @wp.func(inline=True)
    def loss(x: Packed) -> Results:
        d = derivative(x)
        y = Results()
        y[0] = value(x)
        scale = x[count + 1]
        if wp.static(weighted):
            y[0] = x[count] * y[0]
            product = scale * x[count]
            # The gradient may fit although this product does not. Then the weight goes in first.
            overflows = wp.abs(product) == infinity(product)
            d *= wp.where(overflows, x[count], type(product)(1))
            scale = wp.where(overflows, scale, product)
        for k in range(wp.static(gradients)):
            y[k + 1] = scale * d[k]
        return y

    return Formula(name, loss, (*signature.numbers, "weight", "seed"), results, packed=True)
