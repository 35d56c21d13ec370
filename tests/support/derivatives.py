"""Second tangents on Warp arrays, which only PyTorch and JAX ask for in the product."""

from xraygrad._core.call import call
from xraygrad._core.operator import second_tangent_name, tangent_name


def second_jvp(op, *inputs, tangents, second_tangents, **keywords):
    """Return the second derivative of an operator's result along two sets of tangents."""
    arguments = op._definition.bind(*inputs, **keywords)
    arguments |= {tangent_name(name): array for name, array in tangents.items()}
    arguments |= {second_tangent_name(name): array for name, array in second_tangents.items()}
    return call(op, arguments)
