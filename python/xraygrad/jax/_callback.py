"""Calling an operator from inside an XLA computation, on XLA's buffers and stream."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import warp as wp

from xraygrad._core.arguments import ArrayType
from xraygrad._core.bound_call import BoundCall
from xraygrad._core.definition import Definition
from xraygrad._core.workspace import default_workspace
from xraygrad._ops.restraints.topology import Topology
from xraygrad._util.errors import ContractError

_serial_numbers = itertools.count()


def callback(
    definition: Definition,
    static: Mapping[str, Any],
    inputs: Mapping[str, ArrayType],
    outputs: Mapping[str, ArrayType],
    result_shapes: Sequence[Sequence[int]],
    validate: bool,
) -> Callable[..., list[jax.Array]]:
    """Return the function from these input arrays to those outputs, in JAX's own shapes."""
    types = {**inputs, **outputs}
    static_on: dict[str, dict[str, Any]] = {}

    def call(*arrays: Any) -> None:
        device = arrays[0].device
        if device.alias not in static_on:
            static_on[device.alias] = {
                k: v.to(device) if isinstance(v, Topology) else v for k, v in static.items()
            }
        arguments = static_on[device.alias] | dict(zip(types, arrays, strict=True))
        try:
            BoundCall(definition, arguments | {"workspace": default_workspace(device)}).run(
                validate
            )
        except ContractError as refusal:
            raise definition.as_own_error(refusal) from None

    # Warp reads the arrays' types from the signature, and names XLA's target after the function.
    call.__annotations__ = {k: wp.array(dtype=v.dtype, ndim=len(v.shape)) for k, v in types.items()}
    vars(call)["__signature__"] = inspect.Signature(
        [
            inspect.Parameter(k, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=v)
            for k, v in call.__annotations__.items()
        ]
    )
    call.__name__ = call.__qualname__ = f"xraygrad_{definition.name}_{next(_serial_numbers)}"
    target = wp.jax_callable(
        call,
        num_outputs=len(outputs),
        graph_mode=wp.JaxCallableGraphMode.NONE,
        vmap_method="sequential",
        output_dims={name: output.shape for name, output in outputs.items()},
    )

    def apply(*arrays: jax.Array) -> list[jax.Array]:
        results = target(*(x.reshape(types[k].shape) for k, x in zip(inputs, arrays, strict=True)))
        return [y.reshape(shape) for y, shape in zip(results, result_shapes, strict=True)]

    return jax.jit(apply)
