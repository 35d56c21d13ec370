"""Calling an operator from inside an XLA computation, on XLA's buffers and stream."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import warp as wp

from xraygrad._bridge import Spec, run
from xraygrad._core.call import Definition
from xraygrad._ops.restraints.topology import Topology

_numbers = itertools.count()


def callback(
    definition: Definition[Any],
    static: Mapping[str, Any],
    inputs: Mapping[str, Spec],
    outputs: Mapping[str, Spec],
    validate: bool,
) -> Callable[..., list[jax.Array]]:
    """The function from these input arrays to those outputs."""
    specs = {**inputs, **outputs}
    placed: dict[str, dict[str, Any]] = {}

    def call(*arrays: Any) -> None:
        device = arrays[0].device
        if device.alias not in placed:
            placed[device.alias] = {
                k: v.to(device) if isinstance(v, Topology) else v for k, v in static.items()
            }
        run(definition, placed[device.alias] | dict(zip(specs, arrays, strict=True)), validate)

    # Warp reads the arrays' types from the signature, and names XLA's target after the function.
    views = {name: spec.view(name, "cpu") for name, spec in specs.items()}
    call.__annotations__ = {k: wp.array(dtype=v.dtype, ndim=v.ndim) for k, v in views.items()}
    vars(call)["__signature__"] = inspect.Signature(
        [
            inspect.Parameter(k, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=v)
            for k, v in call.__annotations__.items()
        ]
    )
    call.__name__ = call.__qualname__ = f"xraygrad_{definition.name}_{next(_numbers)}"
    target = wp.jax_callable(
        call,
        num_outputs=len(outputs),
        graph_mode=wp.JaxCallableGraphMode.NONE,
        vmap_method="sequential",
        output_dims={name: views[name].shape for name in outputs},
    )

    def apply(*arrays: jax.Array) -> list[jax.Array]:
        results = target(*(a.reshape(views[k].shape) for k, a in zip(inputs, arrays, strict=True)))
        return [r.reshape(spec.shape) for r, spec in zip(results, outputs.values(), strict=True)]

    return jax.jit(apply)
