"""The formulas of forward mode and second derivatives, for any function with one result."""

from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.elementwise.program import Formula
from xraygrad_kernels.elementwise.signature import Signature, packed_gradient, packed_hessian
from xraygrad_kernels.math.numerics import times


class Mode(Enum):
    """What is computed from a gradient g, a Hessian H, tangents u and second tangents v."""

    JVP = "jvp"  # g·u
    HVP = "hvp"  # seed·H·u
    SECOND_JVP = "second_jvp"  # v·H·u


class Derivatives(NamedTuple):
    """The hand-derived derivatives of a function of one element."""

    name: str
    #: A ``wp.func`` that returns the gradient: a vector, or a number if there is one input.
    first: Any
    #: One that returns the Hessian, a symmetric matrix or a number. None if there is none.
    second: Any
    signature: Signature
    #: The inputs in which it is differentiated.
    inputs: tuple[str, ...]
    #: The function's result is called "out" and this, and its seed "seed" and this.
    suffix: str = ""
    #: Whether the input ``weight`` multiplies the function.
    weighted: bool = False


@cache
def tangent_formula(derivatives: Derivatives, mode: Mode) -> Formula:
    """Make one mode's formula. A tangent of 0 adds exactly 0, even if a derivative is infinite.

    A tangent that no input supplies is the constant 0, so its terms are not compiled.
    """
    name, first, second, signature, inputs, suffix, weighted = derivatives
    size, weight_at = len(inputs), len(signature.numbers)
    seed_at, u_at, v_at = weight_at + 1, weight_at + 2, weight_at + 2 + size
    real = signature.real
    Packed = wp.types.vector(v_at + size, real)
    Vector = wp.types.vector(size, real)

    @wp.func(inline=True)
    def along(x: Packed, start: int, d: Vector) -> real:
        """Return the dot product of d and the tangents that begin at ``x[start]``."""
        total = times(x[start], d[0])
        for k in range(1, wp.static(size)):
            total += times(x[start + k], d[k])
        return total

    @wp.func(inline=True)
    def weigh(x: Packed, value: real) -> real:
        if wp.static(weighted):
            return times(x[weight_at], value)
        else:
            return value

    if mode is Mode.JVP:
        gradient = packed_gradient(first, signature, size)
    else:
        hessian = packed_hessian(second, signature, size)

    def jvp(x: Packed) -> real:
        return weigh(x, along(x, u_at, gradient(x)))

    def hvp(x: Packed) -> Vector:
        h = hessian(x)
        y = Vector()
        for k in range(wp.static(size)):
            y[k] = x[seed_at] * weigh(x, along(x, u_at, h[k]))
        return y

    def second_jvp(x: Packed) -> real:
        h = hessian(x)
        y = Vector()
        for k in range(wp.static(size)):
            y[k] = along(x, u_at, h[k])
        return weigh(x, along(x, v_at, y))

    function = {Mode.JVP: jvp, Mode.HVP: hvp, Mode.SECOND_JVP: second_jvp}[mode]
    tangents = [f"{order}tangent_{k}" for order in ("", "second_") for k in inputs]
    return Formula(
        f"{name}_{mode.value}",
        wp.func(function, inline=True),
        (*signature.numbers, "weight", f"seed{suffix}", *tangents),
        tuple(f"out_grad_{k}" for k in inputs) if mode is Mode.HVP else (f"out{suffix}",),
        packed=True,
    )
