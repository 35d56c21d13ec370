"""An operator as a JAX function."""

import functools
import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import warp as wp
from jax.core import Tracer

from xraygrad._bridge.bridge import Bridge
from xraygrad._bridge.function import evaluate
from xraygrad._core.inputs import SameAsFirst
from xraygrad._ops.restraints.topology import Topology
from xraygrad._util.errors import ContractError
from xraygrad.jax._primitive import JAX, apply, types_of

#: The topologies of known indices, by their contents.
_topologies: dict[Hashable, Topology] = {}


def _topology(indices: Any, n_atoms: int, repeats: bool) -> Topology:
    host = np.ascontiguousarray(indices)
    key = (hashlib.sha256(host.tobytes()).digest(), host.shape, host.dtype, n_atoms, repeats)
    if key not in _topologies:
        _topologies[key] = Topology(host, n_atoms, allow_repeats=repeats, device="cpu")
    return _topologies[key]


def _apply_with_numbers_as_arrays(bridge: Bridge, call: dict[str, Any]) -> dict[str, jax.Array]:
    """XLA would compile anew for each value of a Python number, so it gets an array instead."""
    recipe = bridge.outline(call | types_of(call))
    operator = recipe.operator
    try:
        recipe.check_numbers({name: call[name] for name in operator.numbers})
    except ContractError as refusal:
        raise bridge.forward.as_own_error(refusal) from None
    for name, declared in operator.numbers.items():
        if SameAsFirst in declared.dtypes:
            shape, dtype = operator.array_for_number(name)
            number = np.array([float(call[name])], wp.dtype_to_numpy(dtype))
            call[name] = jnp.broadcast_to(number, shape)
    return apply(bridge, call)


@functools.cache
def wrap(op: Any) -> Any:
    """Return an operator, such as one from ``define_loss``, as a function on JAX arrays.

    The function has the operator's own arguments, returns its results, and works under ``jit``,
    ``vmap`` and both modes of differentiation. See :doc:`/frameworks`.
    """
    bridge = Bridge(op, how_to_detach="pass it through jax.lax.stop_gradient")
    operator, first = bridge.operator, bridge.arguments[0]
    inputs: Any = operator.inputs
    # JAX takes a Python number for an array with no axes.
    float_inputs = [k for k in inputs if SameAsFirst in getattr(inputs[k], "dtypes", ())]
    always_arrays = [name for name in float_inputs if not inputs[name].number]

    def call(arguments: dict[str, Any]) -> Any:
        indices, shape = arguments.get(operator.topology_input), np.shape(arguments[first])
        is_known = isinstance(indices, np.ndarray | jax.Array) and not isinstance(indices, Tracer)
        if is_known and len(shape) > 1:
            repeats = operator.allows_repeats(arguments)
            arguments[operator.topology_input] = _topology(indices, shape[-2], repeats)
        for name, value in arguments.items():
            if isinstance(value, np.ndarray) or (name in always_arrays and np.isscalar(value)):
                arguments[name] = jnp.asarray(value)
            elif (
                hasattr(value, "__array__") and np.ndim(value) and not isinstance(value, jax.Array)
            ):
                raise ContractError(f"{name} is a {type(value).__module__} array: convert it first")
        run = functools.partial(_apply_with_numbers_as_arrays, bridge)
        return evaluate(bridge, arguments, JAX, run)

    return bridge.function("jax", call)
