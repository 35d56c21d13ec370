"""The checks of the arrays to be fitted, of their bounds and of their scales."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import warp as wp

from xraygrad._core.arguments import (
    REALS,
    Array,
    find_overlap,
    indices_of,
    require_array,
    require_number,
    scalars_of,
    span,
)
from xraygrad._util.errors import ContractError
from xraygrad_kernels.runtime.domains import POSITIVE

#: A bound or a scale: one number for all of an array's elements, an array like it, or none.
PerElement: TypeAlias = float | Array | None


class Variable(NamedTuple):
    """One of the caller's arrays and its gradient, as rows of scalars."""

    x: Array
    g: Array
    #: ``lower`` and ``upper``, and ``scale`` if it has one.
    settings: dict[str, float | Array]


def flat_scalars(array: Array) -> Array:
    """Return the array as a row of scalars, whether it holds scalars, vectors or matrices."""
    size = array.size * wp.types.type_size(array.dtype)
    return wp.array(ptr=array.ptr, dtype=scalars_of(array).dtype, shape=size, device=array.device)


def require_unknowns(x: Array | Sequence[Array]) -> dict[str, Array]:
    """Return the arrays by the names that errors give them, if they can be fitted."""
    named = {f"x[{k}]": a for k, a in enumerate(x)} if isinstance(x, list | tuple) else {"x": x}
    arrays = {name: require_array(name, array) for name, array in named.items()}
    if not arrays:
        raise ContractError("x is an empty list: pass the arrays to fit")
    if clash := find_overlap({name: span(array) for name, array in arrays.items()}, arrays):
        raise ContractError("{} overlaps {}: give each array once".format(*clash))
    for name, array in arrays.items():
        if scalars_of(array).dtype not in REALS:
            require_array(name, array, REALS)
        if array.grad is None:
            raise ContractError(f"{name} has no .grad: create it with requires_grad=True")
    return arrays


def _for_each(name: str, setting: object, count: int) -> Sequence[object]:
    if not isinstance(setting, list | tuple):
        return [setting] * count
    if len(setting) != count:
        raise ContractError(f"{name} has {len(setting)} entries, but x has {count} arrays")
    return setting


def _number_or_scalars(name: str, value: object, x: Array) -> float | Array:
    if isinstance(value, wp.array):
        if require_array(name, value, (x.dtype,), x.shape).device != x.device:
            raise ContractError(f"{name} is on device {value.device}, but x is on {x.device}")
        return flat_scalars(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ContractError(f"{name} must be a number or a Warp array, not {type(value).__name__}")
    return float(value)


def _bound(name: str, given: object, x: Array, outward: float) -> float | Array:
    """Return the bound as scalars like x's. A number is rounded inward to x's type."""
    bound = outward if given is None else _number_or_scalars(name, given, x)
    if not isinstance(bound, float):
        return bound
    real = wp.dtype_to_numpy(scalars_of(x).dtype)
    with np.errstate(over="ignore"):
        rounded = real(bound)
    loosened = (float(rounded) - bound) * outward > 0
    return float(np.nextafter(rounded, real(-outward)) if loosened else rounded)


def _scale(name: str, given: object, x: Array) -> float | Array:
    scale = _number_or_scalars(name, given, x)
    if not isinstance(scale, wp.array):
        return require_number(name, scale, POSITIVE)
    if clash := find_overlap({name: span(scale), "x": span(x), "x.grad": span(x.grad)}, [name]):
        raise ContractError("{} overlaps {}, which changes: pass a copy".format(*clash))
    values = scale.numpy()
    if not (valid := (values > 0) & (values < math.inf)).all():
        first = np.argmin(valid)
        index = indices_of(first, scalars_of(x).shape)
        raise ContractError(
            f"{name}[{index}]={values[first]} must be {POSITIVE.rule}: to hold an unknown fixed, "
            "give it equal bounds"
        )
    return scale


def variables_of(
    arrays: Mapping[str, Array], lower: object, upper: object, scale: object
) -> list[Variable]:
    """Give each array its bounds and its scale. Empty arrays are left out."""
    count, variables = len(arrays), []
    lowers, uppers = _for_each("lower", lower, count), _for_each("upper", upper, count)
    scales = _for_each("scale", scale, count)
    for k, (name, x) in enumerate(arrays.items()):
        settings = {
            "lower": _bound("lower", lowers[k], x, -math.inf),
            "upper": _bound("upper", uppers[k], x, math.inf),
        }
        low, high = (b.numpy() if isinstance(b, wp.array) else b for b in settings.values())
        if not np.all(np.asarray(low) <= np.asarray(high)):
            raise ContractError(f"lower must not exceed upper, nor either be NaN, for {name}")
        if scales[k] is not None:
            label = f"scale[{k}]" if scales is scale else "scale"
            settings["scale"] = _scale(label, scales[k], x)
        if x.size:
            variables.append(Variable(flat_scalars(x), flat_scalars(x.grad), settings))
    return variables
