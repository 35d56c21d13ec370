"""Checking the numbers and arrays from which a geometry is made."""

import sys
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad._core.arguments import REALS, Array, indices_of, require_array, require_number
from xraygrad._util.errors import ContractError
from xraygrad_kernels.runtime.domains import FINITE, POSITIVE, Domain

Doubles: TypeAlias = npt.NDArray[np.float64]
DOMAINS = {"source_to_axis": POSITIVE, "source_to_detector": POSITIVE}
#: What each ray's direction must be.
HAS_LENGTH = "a direction, which (0, 0, 0) is not"


def axis_sizes(name: str, value: Any, axes: int) -> tuple[float, ...]:
    """Return one positive size for each axis."""
    sizes = [value] * axes if np.ndim(value) == 0 else list(value)
    if len(sizes) != axes:
        raise ContractError(f"{name} must be one number or {axes}, in array order, not {value!r}")
    return tuple(require_number(name, size, POSITIVE) for size in sizes)


def _refuse_if_differentiated(name: str, value: Any) -> None:
    """Refuse a tensor that has a gradient or a tangent, and an array that JAX is tracing."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    is_differentiated = jax and isinstance(value, jax.core.Tracer)
    if torch and isinstance(value, torch.Tensor):
        has_tangent = torch.autograd.forward_ad.unpack_dual(value).tangent is not None
        is_differentiated = has_tangent or (value.requires_grad and torch.is_grad_enabled())
    if is_differentiated:
        raise ContractError(
            f"{name} is being differentiated, but a geometry would keep only its numbers: make the "
            f"geometry from other numbers, and pass {name}= to project or backproject"
        )


def per_view(
    name: str, given: Any, each: tuple[int | None, ...], form: str, keeps_float32: bool = False
) -> Any:
    """Return a Warp array as it is, or a frozen copy of host numbers.

    Args:
        each: The shape of one view's part, with None for an axis of any length.
        form: The whole shape in words, for an error.
        keeps_float32: Whether host numbers in float32 stay so. All others become float64.
    """
    _refuse_if_differentiated(name, given)
    if isinstance(given, wp.array):
        values: Any = require_array(name, given, REALS)
    else:
        is_float32 = keeps_float32 and getattr(given, "dtype", None) == np.float32
        try:
            values = np.array(given, dtype=np.float32 if is_float32 else np.float64, order="C")
        except (TypeError, ValueError, OverflowError):
            raise ContractError(f"{name} must be a sequence of numbers, with {form}") from None
        if values.ndim and not np.isfinite(values).all():
            first = np.flatnonzero(~np.isfinite(values))[0]
            where = indices_of(first, values.shape)
            raise ContractError(f"{name}[{where}]={values.flat[first]} must be finite")
        values.flags.writeable = False
    lengths = zip(values.shape[1:], each, strict=False)
    if values.ndim != 1 + len(each) or any(want not in (None, have) for have, want in lengths):
        raise ContractError(f"{name} has shape {values.shape} and must have {form}")
    return values


def single_value(name: str, value: Any, pixels: int = 0) -> float | Array:
    """Return a number or a one-element array. A centre of None is the middle of the pixels."""
    _refuse_if_differentiated(name, value)
    if isinstance(value, wp.array):
        return require_array(name, value, REALS, (1,))
    domain: Domain = DOMAINS.get(name, FINITE)
    middle = (pixels - 1) / 2 if domain is FINITE else None
    return require_number(name, middle if value is None else value, domain)


def view_indices(views: Any, count: int) -> npt.NDArray[np.intp]:
    """Return a list or an array of indices as an array, if each picks one of this many views."""
    refusal = ContractError(
        "a geometry's views are chosen by a slice, or by a list or an array of whole numbers "
        f"with one axis, not by {views!r}"
    )
    try:
        indices = np.asarray(views)
    except (TypeError, ValueError):
        raise refusal from None
    whole = indices.size == 0 or indices.dtype.kind in "iu"
    if isinstance(views, tuple) or indices.ndim != 1 or not whole:
        raise refusal
    if (outside := indices[(indices < -count) | (indices >= count)]).size:
        raise ContractError(f"view {outside[0]} is out of range for a geometry of {count} views")
    return indices.astype(np.intp)


def on_host(value: Any) -> Doubles:
    """Return what a geometry's value holds now, in float64."""
    return np.array(value.numpy() if isinstance(value, wp.array) else value, np.float64)
