"""Loads and stores by address.

The offsets have 64 bits, because Warp's own arrays wrap silently at a stride of 2^31 bytes.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.warp_internals import component_shape, scalar_type


@cache
def loader(dtype: DType) -> Any:
    """Make ``load(address, index)`` for an array of scalars."""

    @wp.func_native(f"return ((const wp::{dtype.__name__}*)address)[index];")
    def load(address: wp.uint64, index: wp.int64) -> dtype: ...

    return load


@cache
def storer(dtype: DType, real: DType, accumulate: bool) -> Any:
    """Make ``store(address, index, value)``, which returns whether what it stored is finite.

    The value is a ``real``, and is rounded to ``dtype`` once, after any addition.
    """
    stored, computed = f"wp::{dtype.__name__}", f"wp::{real.__name__}"

    result = f"{computed}(place) + value" if accumulate else "value"

    @wp.func_native(f"""
        {stored}& place = (({stored}*)address)[index];
        place = {stored}({result});
        const {computed} v = {computed}(place);
        return v > -INFINITY && v < INFINITY;
    """)
    def store(address: wp.uint64, index: wp.int64, value: real) -> bool: ...

    return store


load_int32, load_float32, load_float64 = loader(wp.int32), loader(wp.float32), loader(wp.float64)
store_float64 = storer(wp.float64, wp.float64, False)


@cache
def block_loader(kind: Any) -> Any:
    """Make ``load(address, index)`` for an array of vectors or matrices."""

    @wp.func_native(f"return ((const {ctype(kind)}*)address)[index];")
    def load(address: wp.uint64, index: int) -> kind: ...

    return load


@cache
def complex_access(real: DType) -> tuple[Any, Any, Any]:
    """Make the type of a complex number, and ``load`` and ``store`` for an aligned array."""
    Complex, T = wp.types.vector(2, real), f"wp::{real.__name__}"
    number = f"struct alignas(2 * sizeof({T})) Number {{ {T} re, im; }};"

    @wp.func_native(number + "const Number z = ((Number*)address)[index]; return {z.re, z.im};")
    def load(address: wp.uint64, index: int) -> Complex: ...

    @wp.func_native(number + "((Number*)address)[index] = Number{value.c[0], value.c[1]};")
    def store(address: wp.uint64, index: int, value: Complex) -> None: ...

    return Complex, load, store


def ctype(kind: Any) -> str:
    """Return the C++ name of a vector or matrix type."""
    template = "mat_t" if len(component_shape(kind)) == 2 else "vec_t"
    shape = ", ".join(map(str, component_shape(kind)))
    return f"wp::{template}<{shape}, wp::{scalar_type(kind).__name__}>"


def lanes_of(size: int, lanes: int, dtype: DType) -> tuple[Any, Any, Any]:
    """Make a type that holds one vector of ``size`` in each lane, with its getter and setter.

    Warp's own indexing copies the whole matrix, which keeps the CPU's compiler from vectorising.
    """
    Lanes, Vector = wp.types.matrix((size, lanes), dtype), wp.types.vector(size, dtype)
    reads = "".join(f"v.c[{k}] = held.data[{k}][lane];" for k in range(size))
    writes = "".join(f"held.data[{k}][lane] = v.c[{k}];" for k in range(size))

    @wp.func_native(f"{ctype(Vector)} v; {reads} return v;")
    def get(held: wp.ref[Lanes], lane: int) -> Vector: ...

    @wp.func_native(writes)
    def put(held: wp.ref[Lanes], lane: int, v: Vector) -> None: ...

    return Lanes, get, put
