"""Finding whether an operator's backward pass needs what one of its inputs holds."""

import math

import warp as wp

from xraygrad._core.arguments import FLOATS
from xraygrad._core.bound_call import BoundCall
from xraygrad._core.elementwise.operator import ElementwiseOperator
from xraygrad._core.operator import gradient_name, seed_name
from xraygrad._core.workspace import StatusBlock


def backward_reads(call: BoundCall, active: tuple[str, ...], name: str) -> bool:
    """Return whether the gradients of a call's active inputs depend on the named input."""
    recipe, workspace, array = call.loaded.recipe, call.workspace, call.arrays[name]
    if not isinstance(recipe.operator, ElementwiseOperator) or array.dtype not in FLOATS:
        return not (name == recipe.operator.linear_in and active == (name,))

    # A formula may ignore any of its parameters, so try whether other contents change anything.
    seeds = {seed_name(k): wp.ones_like(call.arrays[k], requires_grad=False) for k in recipe.writes}
    status, results = StatusBlock(workspace), set()
    for contents in (-1e4, 0.25, 1e4, math.nan):
        gradients = {
            gradient_name(k): wp.zeros_like(call.arrays[k], requires_grad=False) for k in active
        }
        arrays = seeds | gradients | {name: wp.full_like(array, contents, requires_grad=False)}
        workspace._after_allocation()
        status.clear()
        addresses = {key: value.ptr for key, value in arrays.items()}
        workspace._launch(call.loaded.launches(active), call.values | addresses, status)
        status.read()  # This waits for the workspace's stream.
        results.add(tuple(gradient.numpy().tobytes() for gradient in gradients.values()))
        if len(results) > 1:
            return True
    return False
