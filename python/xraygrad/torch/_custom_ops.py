"""Registering an operator's custom ops, through which compilers and tracers see its calls."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from xraygrad._bridge.bridge import GRADIENTS, UNREAD_SHAPE, Bridge, result_shape
from xraygrad._core.operator import gradient_name
from xraygrad.torch._calls import dtype_of, prepare, type_of
from xraygrad.torch._form import decode
from xraygrad.torch._probes import example_of


def result_names(bridge: Bridge, call: Mapping[str, Any]) -> list[str]:
    """Return the names of a call's results, in the order in which they are returned."""
    if GRADIENTS in call:
        return [gradient_name(name) for name in call[GRADIENTS]]
    if call.get("outputs") is None:
        return [bridge.operator.default_output(call) or bridge.outputs[0]]
    return [name for name in bridge.outputs if name.removeprefix("out_") in call["outputs"]]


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

        def outputs(value_of: Callable[[Any], Any]) -> Any:
            described = decode(tensors, [*map(value_of, scalars or ())], form)
            described |= {k: type_of(k, call[k], [*map(value_of, v)]) for k, v in shapes.items()}
            return bridge.outline(described).writes

        found = outputs(example_of)
        if not all(output.total or output.like for output in found.values()):
            # Only the operator knows how these shapes follow from the sizes, so those are fixed.
            found = outputs(lambda n: int(n) if isinstance(n, torch.SymInt) else example_of(n))
        like = {bridge.operator.linear_in: call.get(UNREAD_SHAPE, ())} | shapes
        return [
            tensors[0].new_empty(result_shape(found[result], like), dtype=dtype_of(found[result]))
            for result in result_names(bridge, call)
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
