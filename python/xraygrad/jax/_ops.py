"""An operator as a JAX function, with its VJP."""

import functools
import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xraygrad._bridge import Bridge, Library, Spec, no_second_derivative
from xraygrad._core.recipe import gradient_name, seed_name
from xraygrad._ops.restraints.topology import Topology
from xraygrad._util.errors import ContractError
from xraygrad.jax._callback import callback

_JAX = Library(
    jax.Array,
    jnp.broadcast_shapes,
    jnp.broadcast_to,
    lambda arrays: jnp.result_type(float, *arrays),
    jnp.astype,
    jnp.float32,
)
#: The topologies of known indices, by their contents.
_topologies: dict[Hashable, Topology] = {}


def _topology(indices: Any, n_atoms: int, repeats: bool) -> Topology:
    host = np.ascontiguousarray(indices)
    key = (hashlib.sha256(host.tobytes()).digest(), host.shape, host.dtype, n_atoms, repeats)
    if key not in _topologies:
        _topologies[key] = Topology(host, n_atoms, allow_repeats=repeats, device="cpu")
    return _topologies[key]


@functools.cache
def _differentiable(
    bridge: Bridge,
    constants: tuple[tuple[str, type, Any], ...],
    specs: tuple[tuple[str, Spec], ...],
    selected: tuple[str, ...] | None,
    validate: bool,
) -> Any:
    """The function of the arrays that gives each output by name. XLA keeps it for good."""
    static, inputs = {name: value for name, _, value in constants}, dict(specs)
    layouts = bridge.layouts(static | inputs, selected)
    outputs = {name: Spec(v.shape, v.dtype.__name__) for name, v in layouts.items()}
    forward = callback(bridge.forward, static, inputs, outputs, validate)

    @functools.cache
    def vjp(wanted: tuple[str, ...], seeded: tuple[str, ...]) -> Any:
        assert bridge.backward is not None
        seeds = {seed_name(name): outputs[name] for name in seeded}
        gradients = {gradient_name(name): inputs[name] for name in wanted}
        return _final(
            bridge.name, callback(bridge.backward, static, inputs | seeds, gradients, False)
        )

    def evaluate(*arrays: jax.Array) -> dict[str, jax.Array]:
        return dict(zip(outputs, forward(*arrays), strict=True))

    def forward_pass(*primals: Any) -> tuple[Any, Any]:
        wanted = [name for name, primal in zip(inputs, primals, strict=True) if primal.perturbed]
        for name in (k for k in wanted if k not in bridge.differentiable):
            raise bridge.refuse_gradient(name, "pass it through jax.lax.stop_gradient")
        arrays = [primal.value for primal in primals]
        return _final(bridge.name, evaluate)(*arrays), (arrays, dict.fromkeys(wanted))

    def backward_pass(kept: Any, cotangents: dict[str, Any]) -> tuple[Any, ...]:
        arrays, wanted = kept
        zero = jax.custom_derivatives.SymbolicZero
        seeds = {name: seed for name, seed in cotangents.items() if not isinstance(seed, zero)}
        found = (
            vjp(tuple(wanted), tuple(seeds))(*arrays, *seeds.values()) if seeds and wanted else []
        )
        return tuple(map(dict(zip(wanted, found, strict=False)).get, inputs))

    function = jax.custom_vjp(evaluate)
    function.defvjp(forward_pass, backward_pass, symbolic_zeros=True)
    return function


def _final(name: str, function: Any) -> Any:
    """A part of a gradient's computation, which says so if it is differentiated in turn."""

    def refuse(primals: Any, tangents: Any) -> None:
        raise no_second_derivative(name)

    guarded = jax.custom_jvp(function)
    guarded.defjvp(refuse)
    return guarded


@functools.cache
def wrap(op: Any) -> Any:
    """An operator, such as one from ``define_loss``, as a function on JAX arrays."""
    bridge = Bridge(op)

    def call(values: dict[str, Any]) -> Sequence[Any]:
        first, indices = bridge.arguments[0], values.get(bridge.indexed or "")
        if isinstance(indices, np.ndarray | jax.Array) and not isinstance(indices, jax.core.Tracer):
            repeats = values.get("transforms") is not None
            values["indices"] = _topology(indices, len(values["xyz"]), repeats)
        for name, value in values.items():
            if isinstance(value, np.ndarray) or (
                name in (first, *bridge.paired[:2]) and np.isscalar(value)
            ):
                values[name] = jnp.asarray(value)
            elif isinstance(value, list):
                values[name] = tuple(value)
        if not isinstance(values[first], jax.Array):
            raise ContractError(f"{first} must be an array, not a {type(values[first]).__name__}")
        shape = bridge.broadcast(values, _JAX) if bridge.paired else None
        arrays = {k: values[k] for k in bridge.arguments if isinstance(values[k], jax.Array)}
        outputs = values.get("outputs")
        constants: Any = tuple(
            (k, type(values[k]), values[k]) for k in bridge.arguments if k not in arrays
        )
        results = _differentiable(
            bridge,
            constants,
            tuple((k, Spec(array.shape, array.dtype.name)) for k, array in arrays.items()),
            (outputs,) if isinstance(outputs, str) else outputs,
            bool(values["validate"]),
        )(*arrays.values())
        if shape is not None:
            return [results["out"].reshape(shape)]
        return [results.get(name) for name in bridge.outputs]

    return bridge.function(call, "jax")
