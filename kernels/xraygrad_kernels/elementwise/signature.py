"""Calling a function of one element on the numbers that a packed formula receives."""

from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.runtime.build import DType


class Signature(NamedTuple):
    """How a function is called: with these numbers, then these compile-time switches."""

    numbers: tuple[str, ...]
    switches: tuple[bool, ...]
    real: DType


def with_packed_arguments(function: Any, signature: Signature) -> Any:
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


def packed_gradient(function: Any, signature: Signature, size: int) -> Any:
    """Do the same for a function that returns ``size`` derivatives, and return them as a vector."""
    apply, Gradient = (
        with_packed_arguments(function, signature),
        wp.types.vector(size, signature.real),
    )

    @wp.func
    def one_derivative_per_differentiable_input(d: Gradient) -> Gradient:
        """Check the vector's length. If it is wrong, Warp's error quotes this function's name."""
        return d

    @wp.func(inline=True)
    def gradient(x: Any) -> Any:
        if wp.static(size == 1):
            return Gradient(apply(x))
        else:
            return one_derivative_per_differentiable_input(apply(x))

    return gradient


def packed_hessian(function: Any, signature: Signature, size: int) -> Any:
    """Do the same for a function that returns second derivatives, and return them as a matrix."""
    apply = with_packed_arguments(function, signature)
    Hessian = wp.types.matrix((size, size), signature.real)

    @wp.func
    def one_row_and_column_per_differentiable_input(h: Hessian) -> Hessian:
        """Check the matrix's shape. If it is wrong, Warp's error quotes this function's name."""
        return h

    @wp.func(inline=True)
    def hessian(x: Any) -> Any:
        if wp.static(size == 1):
            return Hessian(apply(x))
        else:
            return one_row_and_column_per_differentiable_input(apply(x))

    return hessian
