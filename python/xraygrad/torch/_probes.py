"""PyTorch's private parts, which save time. Where one is missing, a public route is taken."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

#: Takes a GPU's index. This costs a tenth of asking for a Stream object.
current_stream_handle = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)
#: Each says whether something is watching the dispatcher. A missing one always says that it is.
_WATCHERS = [
    getattr(owner, name, lambda: True)
    for owner, name in (
        (torch._C, "_len_torch_dispatch_stack"),
        (torch._C, "_is_any_autocast_enabled"),
        (torch._C, "_is_tracing"),
        (torch.autograd, "_profiler_enabled"),
    )
]
#: Whether autocast is on for any device.
may_autocast = _WATCHERS[1]
_functorch = getattr(torch._C, "_functorch", None)
#: Whether a seed comes from ``is_grads_batched=True``.
is_in_old_vmap = getattr(_functorch, "is_legacy_batchedtensor", lambda tensor: True)
_in_torch_func = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)


def is_transformed() -> bool:
    """Return whether forward mode or a transform of ``torch.func`` may be at work."""
    return bool(_in_torch_func() or getattr(forward_ad, "_current_level", 0) >= 0)


def can_skip_dispatcher(tensors: Iterable[Any]) -> bool:
    """Return whether the dispatcher would do nothing with these but pass them to the kernel."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TENSORS or tensor.is_meta or tensor.is_neg():
            return False
    modes, autocast, tracer, profiler = _WATCHERS
    return not (modes() or autocast() or tracer() or profiler())


def version_of(tensor: torch.Tensor) -> int | None:
    """Return how often a tensor has been written to, or None if PyTorch does not say."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def example_of(size: Any) -> Any:
    """Return a symbolic number's present value, if possible without tying compiled code to it."""
    if not isinstance(size, torch.SymInt | torch.SymFloat):
        return size
    hint = getattr(getattr(size, "node", None), "hint", None)
    if hint is not None:
        return hint
    return int(size) if isinstance(size, torch.SymInt) else float(size)
