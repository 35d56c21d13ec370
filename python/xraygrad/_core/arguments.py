"""Checks on single arguments that need no look at an array's contents."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
import warp as wp

from xraygrad._util.errors import ContractError
from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.domains import FINITE, Domain
from xraygrad_kernels.runtime.warp_internals import component_shape, scalar_type

if TYPE_CHECKING:
    Array: TypeAlias = wp.array[Any, Any]
else:
    Array = wp.array
Shape: TypeAlias = tuple[int, ...]

MAX_SIZE = 2**31 - 1
REALS = (wp.float32, wp.float64)
HALVES = (wp.float16, wp.bfloat16)
FLOATS = (*HALVES, *REALS)
MASKS = (wp.bool, wp.uint8)


class ArrayType(NamedTuple):
    """An array without its contents, which is all that an operator knows of one."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


def scalars_of(array: Array | ArrayType) -> ArrayType:
    """Return an array's type with a vector's or matrix's components as its last axes."""
    return ArrayType(array.shape + component_shape(array.dtype), scalar_type(array.dtype))


def arithmetic_type(dtype: DType) -> DType:
    """Return the float type in which values of this dtype are computed."""
    return wp.float64 if dtype is wp.float64 else wp.float32


def listing(names: Collection[object]) -> str:
    """Join names as in 'a', 'a or b' and 'a, b or c'."""
    *rest, last = map(str, names)
    return f"{', '.join(rest)} or {last}" if rest else last


def indices_of(element: SupportsIndex, shape: Shape) -> str:
    """Return the indices of a flattened array's element as text, such as ``1, 0, 2``."""
    return ", ".join(map(str, np.unravel_index(int(element), shape)))


def require_array(
    name: str, value: object, dtypes: Sequence[DType] | None = None, shape: Shape | None = None
) -> Any:
    """Return ``value`` if it is a contiguous array, or an array's type, as described."""
    if value is None:
        raise ContractError(f"{name} is missing: pass a Warp array")
    if not isinstance(value, wp.array | ArrayType):
        kind = type(value)
        raise ContractError(
            f"{name} must be a Warp array, not a {kind.__module__}.{kind.__qualname__}: "
            f"convert it with wp.array({name}, dtype=..., device=...)"
        )
    if isinstance(value, wp.array) and not value.is_contiguous and value.size > 0:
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


def require_number(name: str, value: object, domain: Domain = FINITE) -> float:
    """Return ``value`` as a float if it is a number in the domain."""
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise ContractError(f"{name} must be a number, not {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        raise ContractError(f"{name} is too large a number for float64") from None
    if not domain.holds(number):
        raise ContractError(f"{name}={number} must be {domain.rule}")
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


def byte_size(array: Array | ArrayType) -> int:
    """Return the number of bytes that a contiguous array spans."""
    return int(array.size * wp.types.type_size_in_bytes(array.dtype))


def span(array: Array) -> tuple[int, int]:
    """Return the addresses at which a contiguous array starts and stops."""
    start = array.ptr or 0
    return start, start + byte_size(array)


def find_overlap(
    spans: Mapping[str, tuple[int, int]],
    written: Collection[str],
    allowed: Collection[tuple[str, str]] = (),
) -> tuple[str, str] | None:
    """Return the names of a written span and of another that shares a byte with it, if any."""
    for name in written:
        start, stop = spans[name]
        for other, (low, high) in spans.items():
            shared = low < stop and start < high and start < stop and low < high
            if shared and other != name and (name, other) not in allowed:
                return name, other
    return None
