"""Checks on arguments that need no look at an array's contents."""

import math
import numbers
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import warp as wp

from xraygrad._util.errors import ContractError
from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.domains import FINITE, Domain

if TYPE_CHECKING:
    Array: TypeAlias = wp.array[Any, Any]
else:
    Array = wp.array
Shape: TypeAlias = tuple[int, ...]

MAX_SIZE = 2**31 - 1
REALS = (wp.float32, wp.float64)
FLOATS = (wp.float16, wp.bfloat16, *REALS)
MASKS = (wp.bool, wp.uint8)


class Tabled:
    """An argument that stands for an array. One recipe serves all that look the same."""

    __slots__ = ()
    _table: Array
    _look: Hashable


def arithmetic_type(dtype: DType) -> DType:
    """The type in which values of this one are computed."""
    return wp.float64 if dtype is wp.float64 else wp.float32


def listing(names: Collection[object]) -> str:
    """'a', 'a or b', 'a, b or c'."""
    *rest, last = map(str, names)
    return f"{', '.join(rest)} or {last}" if rest else last


def require_array(
    name: str, value: object, dtypes: Sequence[DType] | None = None, shape: Shape | None = None
) -> Array:
    """Return ``value`` if it is a contiguous Warp array of one of these types and this shape."""
    if not isinstance(value, wp.array):
        kind = type(value)
        if value is None:
            raise ContractError(f"{name} is missing: pass a Warp array")
        raise ContractError(
            f"{name} must be a Warp array, not a {kind.__module__}.{kind.__qualname__}: "
            f"convert it with wp.array({name}, dtype=..., device=...)"
        )
    if not value.is_contiguous and value.size > 0:
        raise ContractError(
            f"{name} is a strided view and must be contiguous: pass {name}.contiguous()"
        )
    if value.size > MAX_SIZE:
        raise ContractError(f"{name} has {value.size} elements, over 2^31 - 1: work in parts")
    if dtypes is not None and value.dtype not in dtypes:
        raise ContractError(
            f"{name} has dtype {wp.types.type_repr(value.dtype)} and must be "
            f"{listing([d.__name__ for d in dict.fromkeys(dtypes)])}: nothing is cast for you, "
            "so convert it first"
        )
    if shape is not None and value.shape != shape:
        raise ContractError(f"{name} has shape {value.shape} and must have shape {shape}")
    return value


def require_three_axes(
    name: str, value: object, axes: str = "", shape: Shape | None = None
) -> Array:
    """Return ``value`` if it is a float32 array with three axes, or of exactly this shape."""
    array = require_array(name, value, (wp.float32,), shape)
    if array.ndim != 3:
        raise ContractError(
            f"{name} has shape {array.shape} and must have three axes, {axes}: "
            "reshape it, with 1 for a single slice"
        )
    return array


def scalars_of(array: Array) -> tuple[Shape, DType]:
    """An array's shape and dtype, with a vector's or matrix's components as last axes."""
    dtype = array.dtype
    return array.shape + getattr(dtype, "_shape_", ()), getattr(dtype, "_wp_scalar_type_", dtype)


def require_coordinates(name: str, value: object) -> DType:
    """Return the float type of ``value`` if it is an array of positions."""
    shape, real = scalars_of(require_array(name, value, (*REALS, wp.vec3f, wp.vec3d)))
    if shape[1:] != (3,):
        raise ContractError(
            f"{name} has shape {shape} in numbers, and must be (atoms, 3) or one axis of wp.vec3"
        )
    return real


def reduced_type(name: str, value: object, real: DType) -> DType:
    """The type of a reduced result or its seed: ``real``, unless it is given as float64."""
    return real if value is None else require_array(name, value, (real, wp.float64), (1,)).dtype


def require_number(name: str, value: object, domain: Domain = FINITE) -> float:
    """Return ``value`` as a float if it is a number in the domain."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ContractError(f"{name} must be a number, not {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        raise ContractError(f"{name} is too large a number for float64") from None
    if not domain.holds(number):
        raise ContractError(f"{name}={number} must be {domain.rule}")
    return number


def require_storable(name: str, number: float, real: DType) -> float:
    """Return ``number`` if rounding it to ``real`` gives neither infinity nor a false zero."""
    if real is wp.float32 and (
        0 < abs(number) <= 2.0**-150 or 2.0**128 - 2.0**103 <= abs(number) < math.inf
    ):
        raise ContractError(f"{name}={number} is out of float32's range: rescale it or use float64")
    return number


def require_count(name: str, value: object, minimum: int = 0) -> int:
    """Return ``value`` if it is a whole number from ``minimum`` to 2^31 - 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ContractError(f"{name} must be a whole number, not {value!r}")
    if not minimum <= int(value) <= MAX_SIZE:
        raise ContractError(f"{name}={value} must be from {minimum} to 2^31 - 1")
    return int(value)


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse a value that is not one of the choices."""
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ContractError(f"{name}={value!r} must be {listing([repr(c) for c in choices])}")


def given(**arguments: Any) -> dict[str, Any]:
    """The arguments that are not None."""
    return {name: value for name, value in arguments.items() if value is not None}


def require_some(what: str, **arguments: Any) -> dict[str, Any]:
    """The arguments that are not None, of which there must be at least one."""
    if some := given(**arguments):
        return some
    raise ContractError(f"no {what} was given: pass {listing(arguments)}")


def byte_size(array: Array) -> int:
    """The bytes that a contiguous array spans."""
    return int(array.size * wp.types.type_size_in_bytes(array.dtype))


def span(array: Array) -> tuple[int, int]:
    """The addresses at which a contiguous array starts and stops."""
    start = array.ptr or 0
    return start, start + byte_size(array)


def find_overlap(
    spans: Mapping[str, tuple[int, int]],
    written: Collection[str],
    allowed: Collection[tuple[str, str]] = (),
) -> tuple[str, str] | None:
    """The names of a written span and another that shares a byte with it, if there are any."""
    for name in written:
        start, stop = spans[name]
        for other, (low, high) in spans.items():
            shared = low < stop and start < high and start < stop and low < high
            if shared and other != name and (name, other) not in allowed:
                return name, other
    return None
