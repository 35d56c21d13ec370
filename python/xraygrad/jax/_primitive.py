"""The JAX primitive that stands for any call of any operator, and its rules."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from xraygrad._bridge.batching import Vmap
from xraygrad._bridge.bridge import UNREAD_SHAPE, Bridge, array_type, result_shape
from xraygrad._bridge.derivatives import Arrays, Derivatives, order_of
from xraygrad._core.arguments import ArrayType
from xraygrad._core.operator import ArrayLibrary
from xraygrad.jax._callback import callback

JAX = ArrayLibrary(
    jax.Array,
    "an array",
    jnp.broadcast_shapes,
    jnp.broadcast_to,
    lambda arrays: jnp.result_type(float, *arrays),
    jnp.astype,
    lambda values, like: jnp.asarray(values, float),
    lambda message: None,
    jnp.float32,
    jnp.bool_,
)
_primitive = Primitive("xraygrad")
_primitive.multiple_results = True


def _as_array(value: Any) -> Any:
    """JAX hands a rule its constants as NumPy arrays or Python numbers."""
    return jnp.asarray(value) if isinstance(value, np.ndarray) or np.isscalar(value) else value


def types_of(call: Mapping[str, Any]) -> dict[str, ArrayType]:
    """Return the type of each array in a call."""
    arrays = {name: value for name, value in call.items() if isinstance(value, jax.Array)}
    return {name: array_type(name, x.shape, x.dtype.name) for name, x in arrays.items()}


@dataclasses.dataclass(frozen=True, repr=False)
class _Signature:
    """All of a call but the contents of its arrays. It is the primitive's only parameter."""

    bridge: Bridge
    #: The name, type and value of each argument that is not an array.
    constants: tuple[tuple[str, type, Any], ...]
    #: The name, shape and dtype of each array.
    arrays: tuple[tuple[str, tuple[int, ...], str], ...]

    def __repr__(self) -> str:
        return f"{self.bridge.name}({', '.join(self.names)})"

    @property
    def names(self) -> list[str]:
        return [name for name, _, _ in self.arrays]

    def call(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """Return the call with these arrays."""
        constants = {name: value for name, _, value in self.constants}
        return constants | dict(zip(self.names, map(_as_array, arrays), strict=True))

    def described(self) -> dict[str, Any]:
        """Return the call with a type in place of each array."""
        return self.call([array_type(*array) for array in self.arrays])


@functools.lru_cache(1024)
def _results(signature: _Signature) -> dict[str, tuple[tuple[int, ...], ArrayType]]:
    """Return each result's shape in JAX, and its type in Warp."""
    call = signature.described()
    shapes = {signature.bridge.operator.linear_in: call.get(UNREAD_SHAPE, ())}
    shapes |= {name: shape for name, shape, _ in signature.arrays}
    writes = signature.bridge.outline(call).writes
    return {k: (result_shape(y, shapes), ArrayType(y.shape, y.dtype)) for k, y in writes.items()}


@functools.cache  # XLA keeps each callback for good, so there is no point in forgetting one.
def _callback(signature: _Signature) -> Any:
    call, results = signature.described(), _results(signature)
    definition, arguments = signature.bridge.warp_arguments(call)
    inputs = {name: arguments.pop(name) for name in signature.names}
    static = dict.fromkeys(signature.bridge.arguments) | arguments
    outputs = {name: warp_type for name, (_, warp_type) in results.items()}
    shapes = [shape for shape, _ in results.values()]
    return callback(definition, static, inputs, outputs, shapes, bool(call["validate"]))


def _varying_axes(array: Any) -> frozenset[Any]:
    """Return the axes of an enclosing ``shard_map`` along which an array varies."""
    kind = jax.typeof(array)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def apply(bridge: Bridge, call: Mapping[str, Any]) -> Arrays:
    """Make a call, and return its results by name."""
    arrays = {name: value for name, value in call.items() if isinstance(value, jax.Array)}
    # The transpose of marking a replicated array as varying sums its gradient over the devices.
    varying = frozenset().union(*map(_varying_axes, arrays.values()))
    for name, array in arrays.items():
        if missing := varying - _varying_axes(array):
            arrays[name] = jax.lax.pcast(array, tuple(missing), to="varying")
    signature = _Signature(
        bridge,
        tuple((name, type(value), value) for name, value in call.items() if name not in arrays),
        tuple((name, array.shape, array.dtype.name) for name, array in arrays.items()),
    )
    names = list(_results(signature))  # This also checks the call.
    return dict(zip(names, _primitive.bind(*arrays.values(), signature=signature), strict=True))


def _run(*arrays: jax.Array, signature: _Signature) -> list[jax.Array]:
    return _callback(signature)(*arrays)


def _result_types(first: Any, *others: Any, signature: _Signature) -> list[Any]:
    sharding = first.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        first.update(
            shape=shape, dtype=jnp.dtype(kind.dtype.__name__), weak_type=False, sharding=sharding
        )
        for shape, kind in _results(signature).values()
    ]


def _derivatives(signature: _Signature, arrays: Sequence[Any]) -> Derivatives:
    bridge = signature.bridge
    return Derivatives(
        bridge, signature.call(arrays), functools.partial(apply, bridge), operator.add
    )


def _jvp(primals: Any, tangents: Any, *, signature: _Signature) -> tuple[Any, Any]:
    pairs = zip(signature.names, tangents, strict=True)
    given = {
        name: _as_array(tangent) for name, tangent in pairs if not isinstance(tangent, ad.Zero)
    }
    found = _derivatives(signature, primals).jvp(given, list(_results(signature)))
    values = _primitive.bind(*primals, signature=signature)
    return values, [found[name] for name in _results(signature)]


def _transpose(cotangents: Any, *arrays: Any, signature: _Signature) -> list[Any]:
    bridge, named = signature.bridge, dict(zip(signature.names, arrays, strict=True))
    wanted = [name for name, array in named.items() if ad.is_undefined_primal(array)]
    linear = bridge.operator.linear_in if order_of(bridge, signature.call(arrays)) == 0 else ""
    for name in wanted:
        if name in bridge.arguments and (name != linear or len(wanted) > 1):
            raise bridge.operator.error(
                f"{bridge.name} is not linear in {name}, so it has no transpose"
            )
    pairs = zip(_results(signature), cotangents, strict=True)
    given = {name: _as_array(seed) for name, seed in pairs if not isinstance(seed, ad.Zero)}
    known = [array.aval if name in wanted else array for name, array in named.items()]
    found = _derivatives(signature, known).vjp(given, wanted) if given else {}
    for name, cotangent in found.items():
        sharding = named[name].aval.sharding
        if any(sharding.spec):  # Our results are replicated, but JAX expects the array's layout.
            found[name] = jax.sharding.reshard(cotangent, sharding)
    return [found.get(name) for name in named]


def _vmap(arrays: Any, axes: Any, *, signature: _Signature) -> tuple[Any, Any]:
    bridge, named = signature.bridge, zip(signature.names, arrays, axes, strict=True)
    mapped = {name: jnp.moveaxis(x, axis, 0) for name, x, axis in named if axis is not None}
    size = len(next(iter(mapped.values())))
    types = {array[0]: array_type(*array) for array in signature.arrays}
    vmap = Vmap(bridge, signature.call(arrays) | mapped, mapped, size, types, JAX)
    results = vmap.run(functools.partial(apply, bridge), jax.lax.map)
    return [results[name] for name in _results(signature)], [0] * len(results)


_primitive.def_impl(_run)
_primitive.def_abstract_eval(_result_types)
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _vmap
