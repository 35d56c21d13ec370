"""An operator as a PyTorch function."""

import functools
import warnings
from typing import Any

import torch

from xraygrad._bridge.bridge import Bridge
from xraygrad._bridge.function import evaluate
from xraygrad._core.inputs import Input
from xraygrad._core.operator import ArrayLibrary
from xraygrad.torch._autograd import Autograd
from xraygrad.torch._probes import may_autocast

_HALVES = (torch.float16, torch.bfloat16)


def _common_type(tensors: list[torch.Tensor]) -> torch.dtype:
    """Apply PyTorch's promotion, in which a single number does not widen an array."""
    floats = [t for t in tensors if t.is_floating_point() or t.is_complex()]
    dtypes = [t.dtype for t in floats if t.ndim] or [t.dtype for t in floats] or [torch.float32]
    return functools.reduce(torch.promote_types, dtypes)


def _from_host(values: Any, like: torch.Tensor) -> torch.Tensor:
    """``as_tensor`` alone would detach a list's tensors, and tie compiled code to a number."""
    if isinstance(values, (int, float)):
        return torch.zeros((), dtype=torch.float64, device=like.device) + values
    if isinstance(values, (list, tuple)) and not all(type(v) in (int, float) for v in values):
        return torch.stack([_from_host(value, like) for value in values])
    return torch.as_tensor(values, dtype=torch.float64, device=like.device)


_TORCH = ArrayLibrary(
    torch.Tensor,
    "a tensor",
    torch.broadcast_shapes,
    torch.broadcast_to,
    _common_type,
    lambda tensor, dtype: tensor.to(dtype),
    _from_host,
    lambda message: None if torch.compiler.is_compiling() else warnings.warn(message, stacklevel=6),
    torch.float32,
    torch.bool,
)


@functools.cache
def wrap(op: Any) -> Any:
    """Return an operator, such as one from ``define_loss``, as a function on tensors.

    The function has the operator's own arguments, returns its results, and works with autograd,
    ``torch.func`` and ``torch.compile``. See :doc:`/frameworks`.
    """
    bridge = Bridge(op, how_to_detach="detach it")
    apply, inputs = Autograd(bridge, _TORCH).apply, bridge.operator.inputs
    constants = [
        k for k, v in inputs.items() if isinstance(v, Input) and k not in bridge.differentiable
    ]

    def call(arguments: dict[str, Any]) -> Any:
        for name in constants:
            value = arguments[name]
            if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
                raise bridge.refuse_gradient(name)
        if may_autocast():  # The op's own rule comes too late for broadcasting and for vmap.
            for name, value in arguments.items():
                is_half = isinstance(value, torch.Tensor) and value.dtype in _HALVES
                if is_half and torch.is_autocast_enabled(value.device.type):
                    arguments[name] = value.float()
        return evaluate(bridge, arguments, _TORCH, apply)

    return bridge.function("torch", call, bridge.operator.positional_in_torch)
