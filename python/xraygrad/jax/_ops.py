"""An operator as a JAX function, with its VJP."""

import functools
import hashlib
import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import warp as wp

from xraygrad._bridge import Bridge, array_type, no_second_derivative, result_shape
from xraygrad._core.arguments import ArrayType
from xraygrad._core.inputs import Number, SameAsFirst
from xraygrad._core.operator import ArrayLibrary, gradient_name, seed_name
from xraygrad._ops.restraints.topology import Topology
from xraygrad._util.errors import ContractError
from xraygrad.jax._callback import callback

_JAX = ArrayLibrary(
    jax.Array,
    jnp.broadcast_shapes,
    jnp.broadcast_to,
    lambda arrays: jnp.result_type(float, *arrays),
    jnp.astype,
    lambda values, like: jnp.asarray(values, float),
    lambda message: None,
    jnp.float32,
    jnp.bool_,
)
#: The topologies of known indices, by their contents.
_topologies: dict[Hashable, Topology] = {}


def _topology(indices: Any, n_atoms: int, repeats: bool) -> Topology:
    host = np.ascontiguousarray(indices)
    key = (hashlib.sha256(host.tobytes()).digest(), host.shape, host.dtype, n_atoms, repeats)
    if key not in _topologies:
        _topologies[key] = Topology(host, n_atoms, allow_repeats=repeats, device="cpu")
    return _topologies[key]


def _final(name: str, function: Any) -> Any:
    """Return a part of a gradient's computation, which raises if it is differentiated in turn."""

    def refuse(primals: Any, tangents: Any) -> None:
        raise no_second_derivative(name)

    guarded = jax.custom_jvp(function)
    guarded.defjvp(refuse)
    return guarded


@functools.cache  # XLA keeps each callback for good, so there is no point in forgetting one.
class _ArrayCall:
    """An operator and its VJP, for arrays like these.

    XLA would compile a callback anew for each value of a Python number. So a number that may be
    an array is marked ``Number`` among the constants, and is passed as an array filled with it.
    """

    def __init__(
        self,
        bridge: Bridge,
        constants: tuple[tuple[str, type, Any], ...],
        arrays: tuple[tuple[str, tuple[int, ...], str], ...],
        outputs: tuple[str, ...] | None,
        validate: bool,
    ) -> None:
        static = {name: value for name, _, value in constants}
        self._inputs = {name: array_type(name, shape, dtype) for name, shape, dtype in arrays}
        self._recipe = recipe = bridge.recipe(bridge.forward, static | self._inputs, outputs)
        operator = recipe.operator
        self._filled = {k: operator.array_for_number(k) for k, v in static.items() if v is Number}
        self._inputs |= self._filled
        self._static = {name: value for name, value in static.items() if value is not Number}
        self._bridge, self._shapes = bridge, {name: shape for name, shape, _ in arrays}
        self._outputs = {name: ArrayType(y.shape, y.dtype) for name, y in recipe.writes.items()}
        shapes = [result_shape(output, self._shapes) for output in recipe.writes.values()]
        self._forward = callback(
            bridge.forward, self._static, self._inputs, self._outputs, shapes, validate
        )
        self._vjp = functools.cache(self._make_vjp)
        self._function = jax.custom_vjp(self._evaluate)
        self._function.defvjp(self._forward_pass, self._backward_pass, symbolic_zeros=True)

    def __call__(self, arguments: dict[str, Any]) -> dict[str, jax.Array]:
        try:
            self._recipe.check_numbers({k: arguments[k] for k in self._recipe.operator.numbers})
        except ContractError as refusal:
            raise self._bridge.forward.as_own_error(refusal) from None
        for name, (shape, dtype) in self._filled.items():
            number = np.array(float(arguments[name]), wp.dtype_to_numpy(dtype))
            arguments[name] = number if shape == (1,) else jnp.full(shape, number)
        return self._function(*[arguments[name] for name in self._inputs])

    def _evaluate(self, *arrays: jax.Array) -> dict[str, jax.Array]:
        return dict(zip(self._outputs, self._forward(*arrays), strict=True))

    def _make_vjp(self, wanted: tuple[str, ...], seeded: tuple[str, ...]) -> Any:
        assert self._bridge.backward is not None
        inputs = self._inputs | {seed_name(name): self._outputs[name] for name in seeded}
        gradients = {gradient_name(name): self._inputs[name] for name in wanted}
        shapes = [self._shapes[name] for name in wanted]
        vjp = callback(self._bridge.backward, self._static, inputs, gradients, shapes, False)
        return _final(self._bridge.name, vjp)

    def _forward_pass(self, *primals: Any) -> tuple[Any, Any]:
        wanted = [k for k, primal in zip(self._inputs, primals, strict=True) if primal.perturbed]
        for name in wanted:
            if name not in self._bridge.differentiable:
                raise self._bridge.refuse_gradient(name, "pass it through jax.lax.stop_gradient")
        arrays = [primal.value for primal in primals]
        # JAX keeps only arrays for the backward pass, but it also keeps a dictionary's keys.
        return _final(self._bridge.name, self._evaluate)(*arrays), (arrays, dict.fromkeys(wanted))

    def _backward_pass(self, kept: Any, cotangents: dict[str, Any]) -> tuple[Any, ...]:
        arrays, wanted = kept
        zero = jax.custom_derivatives.SymbolicZero
        seeds = {name: seed for name, seed in cotangents.items() if not isinstance(seed, zero)}
        gradients = {}
        if seeds and wanted:
            found = self._vjp(tuple(wanted), tuple(seeds))(*arrays, *seeds.values())
            gradients = dict(zip(wanted, found, strict=True))
        return tuple(map(gradients.get, self._inputs))


@functools.cache
def wrap(op: Any) -> Any:
    """Return an operator, such as one from ``define_loss``, as a function on JAX arrays.

    The function has the operator's own arguments, returns its results, and works under ``jit``,
    ``grad`` and ``vmap``. See :doc:`/frameworks`.
    """
    bridge = Bridge(op)
    operator, first = bridge.operator, bridge.arguments[0]
    inputs: Any = operator.inputs
    float_inputs = [k for k in inputs if SameAsFirst in getattr(inputs[k], "dtypes", ())]

    def call(arguments: dict[str, Any]) -> Any:
        indices = arguments.get(operator.topology_input)
        if isinstance(indices, np.ndarray | jax.Array) and not isinstance(indices, jax.core.Tracer):
            n_atoms, repeats = len(arguments[first]), operator.allows_repeats(arguments)
            arguments[operator.topology_input] = _topology(indices, n_atoms, repeats)
        arrays, constants = [], []
        for name in bridge.arguments:
            value = arguments[name]
            must_be_array = name in float_inputs and not inputs[name].number
            if isinstance(value, np.ndarray) or (must_be_array and np.isscalar(value)):
                arguments[name] = jnp.asarray(value)
        if not isinstance(arguments[first], jax.Array):
            kind = type(arguments[first]).__name__
            raise ContractError(f"{first} must be an array, not a {kind}")
        shape = operator.broadcast(arguments, _JAX)
        for name in bridge.arguments:
            value = arguments[name]
            if isinstance(value, jax.Array):
                arrays.append((name, value.shape, value.dtype.name))
            elif name in float_inputs and isinstance(value, numbers.Real):
                constants.append((name, type, Number))
            else:
                constants.append((name, type(value), _hashable(value)))
        outputs = arguments.get("outputs")
        outputs = (outputs,) if isinstance(outputs, str) else _hashable(outputs)
        validate = bool(arguments["validate"])
        results = _ArrayCall(bridge, tuple(constants), tuple(arrays), outputs, validate)(arguments)
        return bridge.result([results.get(name) for name in bridge.outputs], shape)

    return bridge.function("jax", call)


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
