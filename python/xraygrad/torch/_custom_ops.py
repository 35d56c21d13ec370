"""Registering an operator's custom ops, through which compilers and tracers see its calls."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from xraygrad._bridge.bridge import GRADIENTS, UNREAD_SHAPE, Bridge, result_shape
from xraygrad._core.elementwise.operator import ElementwiseOperator
from xraygrad._core.operator import Operator, Output, gradient_name
from xraygrad._util.errors import ContractError
from xraygrad.torch._calls import dtype_of, prepare, type_of
from xraygrad.torch._form import decode
from xraygrad.torch._probes import example_of, is_transformed

_LIBRARY = torch.library.Library("xraygrad", "FRAGMENT")


def result_names(bridge: Bridge, call: Mapping[str, Any]) -> list[str]:
    """Return the names of a call's results, in the order in which they are returned."""
    if GRADIENTS in call:
        return [gradient_name(name) for name in call[GRADIENTS]]
    if call.get("outputs") is None:
        return [bridge.operator.default_output(call) or bridge.outputs[0]]
    return [name for name in bridge.outputs if name.removeprefix("out_") in call["outputs"]]


def _symbolic_shape(output: Output, operator: Operator, call: Mapping[str, Any]) -> Any:
    """Return an output's shape, tying compiled code to as few of the call's sizes as possible."""
    shapes = {name: call[name].shape for name in operator.arrays if name in call}
    if output.total or output.like:
        return result_shape(output, {operator.linear_in: call.get(UNREAD_SHAPE, ())} | shapes)
    if isinstance(operator, ElementwiseOperator):  # It is a sum for each index of the first axis.
        return shapes[operator.first_input][:1] or (1,)
    # Only the operator knows how the rest of the shape follows from the sizes. Asking for the
    # value of a symbolic size ties the code to that value.
    for name, value in call.items():
        if isinstance(value, torch.Tensor):
            has_batch = any(name.endswith(batched) for batched in operator.batched)
            value = value.shape[1:] if has_batch else value.shape
        for size in value if isinstance(value, tuple) else [value]:
            if isinstance(size, torch.SymInt) and name not in operator.numbers:
                int(size)
    if operator.batched:
        return shapes[min(operator.batched)][0], *output.shape[1:]
    return output.shape


def define_op(bridge: Bridge, name: str) -> Any:
    """Register an op that makes an operator's calls. If the name is taken, a number is added."""

    def kernel(tensors: list[torch.Tensor], scalars: Any, form: str) -> list[torch.Tensor]:
        call = decode(tensors, scalars, form)
        prepared, table = prepare(bridge, call)
        results = prepared(call, table)
        return [results[result] for result in result_names(bridge, call)]

    def fake(tensors: list[torch.Tensor], scalars: Any, form: str) -> list[torch.Tensor]:
        call = decode(tensors, scalars, form)
        shapes = {k: value.shape for k, value in call.items() if isinstance(value, torch.Tensor)}
        example = decode(tensors, [*map(example_of, scalars or ())], form)
        example |= {k: type_of(k, call[k], [*map(example_of, v)]) for k, v in shapes.items()}
        recipe = bridge.outline(example)
        outputs = [recipe.writes[result] for result in result_names(bridge, call)]
        return [
            tensors[0].new_empty(_symbolic_shape(y, recipe.operator, call), dtype=dtype_of(y))
            for y in outputs
        ]

    names = itertools.chain([name], (f"{name}_{k}" for k in itertools.count(2)))
    name = next(free for free in names if not hasattr(torch.ops.xraygrad, free))
    tags = [torch.Tag.pt2_compliant_tag]
    if bridge.operator.topology_input:  # A compiler's graph would replay an outdated topology.
        tags.append(torch.Tag.cudagraph_unsafe)
    schema = "(Tensor[] tensors, Scalar[]? scalars, str form) -> Tensor[]"
    torch.library.define(f"xraygrad::{name}", schema, tags=tags)
    op = getattr(torch.ops.xraygrad, name).default
    torch.library.register_kernel(op, None, kernel)
    torch.library.register_fake(op, fake)
    return op


def refuse_what_an_op_cannot_follow(op: Any, bridge: Bridge) -> None:
    """Raise where PyTorch would drop a tangent in silence, or fail without saying why."""
    autograd = torch.library.get_kernel(op, "AutogradCPU")

    def refuse_tangents(keys: Any, tensors: list[torch.Tensor], *rest: Any) -> Any:
        if is_transformed() and any(unpack_dual(x).tangent is not None for x in tensors):
            raise bridge.operator.error(
                f"forward mode cannot enter a graph in which {bridge.name} was already traced: "
                "take the derivative inside the function that is compiled or exported"
            )
        return autograd.call_boxed(keys, tensors, *rest)

    def refuse_old_vmap(*arguments: Any) -> Any:
        raise bridge.operator.error(
            f"{bridge.name} cannot follow is_grads_batched=True or vectorize=True, which use an "
            "older vmap: use torch.func's vmap, jacrev or hessian"
        )

    for key in ("AutogradCPU", "AutogradCUDA"):
        _LIBRARY.impl(op, refuse_tangents, key, with_keyset=True)
    _LIBRARY.impl(op, refuse_old_vmap, "Batched")


def _fail(like: torch.Tensor, message: str) -> torch.Tensor:
    raise ContractError(message)


#: An op that raises when it is run, but not when it is only traced.
fail = torch.library.custom_op("xraygrad::fail", _fail, mutates_args=())
fail.register_fake(lambda like, message: torch.empty_like(like))
fail.register_vmap(lambda info, axes, like, message: (fail(like, message), axes[0]))
fail.register_autograd(lambda ctx, seed: (seed, None))
