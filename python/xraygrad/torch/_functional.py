"""The losses under the names and signatures of ``torch.nn.functional``.

Each also takes its operator's other keywords, such as ``mask`` and ``validate``.
"""

from typing import Any

import torch
from torch import Tensor

import xraygrad as xg
from xraygrad._core.arguments import require_choice
from xraygrad.torch import _ops
from xraygrad.torch._probes import is_transformed

wrap: Any = _ops.wrap
_bce, _bce_with_logits, _soft_margin = map(wrap, (xg.bce, xg.bce_with_logits, xg.soft_margin))
_kl_div, _poisson_nll, _gaussian_nll = map(wrap, (xg.kl_div, xg.poisson_nll, xg.gaussian_nll))
_smooth_l1, _huber, _mse, _l1 = map(wrap, (xg.smooth_l1, xg.huber, xg.mse, xg.l1))
Legacy = bool | None


def _reduction(size_average: Legacy, reduce: Legacy, reduction: str) -> str:
    """PyTorch's older pair of switches overrides its reduction."""
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def _weighted(
    loss: Any, input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, **options: Any
) -> Tensor:
    """A loss whose weight PyTorch differentiates, which the fused kernels do not."""
    if weight is None or not (weight.requires_grad or is_transformed()):
        return loss(input, target, weight=weight, reduction=reduction, **options)
    require_choice("reduction", reduction, ("none", "sum", "mean", "batch"))
    terms = weight * loss(input, target, reduction="none", **options)
    if reduction == "mean":
        return terms.sum() / _counted(torch.ones_like(terms), options).clamp(min=1)
    if reduction == "batch":
        return terms.unsqueeze(-1).flatten(1).sum(1)
    return terms.sum() if reduction == "sum" else terms


def _counted(weight: Tensor, options: dict[str, Any]) -> Tensor:
    """The sum of the weights that are not masked."""
    mask = options.get("mask")
    return (weight if mask is None else torch.where(mask.bool(), weight, 0)).sum()


def _weighted_mean(
    loss: Any, input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, **options: Any
) -> Tensor:
    """The same, for a loss whose mean PyTorch divides by the sum of the weights."""
    if weight is None or reduction != "mean":
        return _weighted(loss, input, target, weight, reduction, **options)
    total = _weighted(loss, input, target, weight, "sum", **options)
    every = weight.to(total.dtype).expand(torch.broadcast_shapes(input.shape, target.shape))
    return total / _counted(every, options)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    """:func:`xraygrad.bce`, with PyTorch's arguments."""
    reduction = _reduction(size_average, reduce, reduction)
    return _bce(input, target, weight=weight, reduction=reduction, **options)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """:func:`xraygrad.bce_with_logits`, with PyTorch's arguments."""
    options["pos_weight"] = 1.0 if pos_weight is None else pos_weight
    reduction = _reduction(size_average, reduce, reduction)
    return _bce_with_logits(input, target, weight=weight, reduction=reduction, **options)


def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    """:func:`xraygrad.soft_margin`, with PyTorch's arguments."""
    reduction = _reduction(size_average, reduce, reduction)
    return _soft_margin(input, target, reduction=reduction, **options)


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    log_target: bool = False,
    **options: Any,
) -> Tensor:
    """:func:`xraygrad.kl_div`, with PyTorch's arguments as well as its own."""
    reduction = _reduction(size_average, reduce, reduction)
    return _kl_div(input, target, log_target=log_target, reduction=reduction, **options)


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: Legacy = None,
    eps: float = 1e-8,
    reduce: Legacy = None,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    """:func:`xraygrad.poisson_nll`, with PyTorch's arguments."""
    options["reduction"] = _reduction(size_average, reduce, reduction)
    return _poisson_nll(input, target, log_input=log_input, full=full, eps=eps, **options)


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    """:func:`xraygrad.gaussian_nll`, with PyTorch's arguments."""
    return _gaussian_nll(input, target, var, full=full, eps=eps, reduction=reduction, **options)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    beta: float = 1.0,
    **options: Any,
) -> Tensor:
    """:func:`xraygrad.smooth_l1`, with PyTorch's arguments; at ``beta=0``, :func:`xraygrad.l1`."""
    options["reduction"] = _reduction(size_average, reduce, reduction)
    if beta == 0:
        return _l1(input, target, **options)
    return _smooth_l1(input, target, beta=beta, **options)


def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """:func:`xraygrad.huber`, with PyTorch's arguments."""
    return _weighted(_huber, input, target, weight, reduction, delta=delta, **options)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """:func:`xraygrad.mse`, with PyTorch's arguments. A mean divides by the weights' sum."""
    reduction = _reduction(size_average, reduce, reduction)
    return _weighted_mean(_mse, input, target, weight, reduction, **options)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """:func:`xraygrad.l1`, with PyTorch's arguments. A mean divides by the weights' sum."""
    reduction = _reduction(size_average, reduce, reduction)
    return _weighted_mean(_l1, input, target, weight, reduction, **options)


#: The public functions that are defined above.
__all__ = [
    name
    for name, value in globals().items()
    if getattr(value, "__module__", None) == __name__ and not name.startswith("_")
]
