"""Forward-mode differentiation on Warp arrays."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from xraygrad._core.arguments import Array, listing, require_array
from xraygrad._core.call import call
from xraygrad._core.definition import definition_of
from xraygrad._core.operator import tangent_name

R = TypeVar("R")


def jvp(op: Callable[..., R], *inputs: Any, tangents: Mapping[str, Array], **keywords: Any) -> R:
    """Compute an operator's Jacobian-vector product (JVP): the tangent of its result.

    That is the derivative of ``op(x + t·u)`` in t at 0, where u is the tangents. Given a VJP, such
    as ``mse_vjp``, it writes the tangents of the gradients instead, which is a Hessian-vector
    product. See :doc:`/derivatives`.

    Args:
        op: An operator or a VJP.
        inputs: Its positional arguments.
        tangents: The tangent of one or more differentiable inputs, by name. Each has its input's
            shape, dtype and unit. The Warp arrays in a geometry go by their own names, such as
            ``"angles"``.
        keywords: Its keyword arguments. An ``out`` array receives the tangent.

    Returns:
        What ``op`` returns, with each array's tangent in place of its value.
    """
    definition = definition_of(op)
    arguments, declared = definition.bind(*inputs, **keywords), definition.operator.inputs
    allowed = [name for name in declared if getattr(declared[name], "differentiable", False)]
    if not isinstance(tangents, Mapping) or not tangents or not set(tangents) <= set(allowed):
        given = list(tangents) if isinstance(tangents, Mapping) else type(tangents).__name__
        raise definition.operator.error(
            f"tangents must be a dict of arrays for the differentiable inputs of {definition.name} "
            f"({listing(allowed or ['none'])}), not {given}"
        )
    for name, tangent in tangents.items():
        arguments[tangent_name(name)] = require_array(tangent_name(name), tangent)
    return call(op, arguments)
