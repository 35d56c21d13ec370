"""Smoothed total variation. Each voxel gathers its own gradient, so there are no atomics."""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import exponent, pow2
from xraygrad_kernels.runtime.build import Kernel, arguments, kernel
from xraygrad_kernels.runtime.memory import loader, storer
from xraygrad_kernels.runtime.reduction import grid_sum, share
from xraygrad_kernels.runtime.status import Flag, halted, raise_flags

_load = loader(wp.float32)
_VALUE, _GRADIENT = Flag.VALUE.value, Flag.GRADIENT.value
_Arguments: Any = arguments(
    **dict.fromkeys(("volume", "out", "seed", "out_grad_volume", "partials"), wp.uint64),
    **dict.fromkeys(("nz", "ny", "nx"), wp.int32),
    smoothing=wp.float32,
)


@wp.func
def _voxel(a: _Arguments, z: int, y: int, x: int) -> float:
    """Repeating the last voxel makes the difference past it zero."""
    row = wp.min(z, a.nz - 1) * a.ny + wp.min(y, a.ny - 1)
    return _load(a.volume, wp.int64(row * a.nx + wp.min(x, a.nx - 1)))


# region book:variation
@wp.func
def variation(a: _Arguments, z: int, y: int, x: int) -> tuple[float, wp.vec3]:
    """One voxel's term, and its derivative in the three forward differences."""
    ahead = wp.vec3(_voxel(a, z + 1, y, x), _voxel(a, z, y + 1, x), _voxel(a, z, y, x + 1))
    steps = ahead - wp.vec3(_voxel(a, z, y, x))
    k = exponent(wp.max(wp.max(wp.abs(steps)), a.smoothing))  # over 2^k, squares stay in range
    g = steps * pow2(-k, 1.0)
    s = a.smoothing * pow2(-k, 1.0)
    root = wp.sqrt(wp.dot(g, g) + s * s)
    if root == 0.0:
        return 0.0, wp.vec3()
    return wp.dot(g * (1.0 / (root + s)), steps), g * (1.0 / root)  # root - s, with no cancelling
    # endregion book:variation


@cache
def total_variation_kernel(
    value_type: type | None, seed_type: type | None, gradient: bool, accumulate: bool
) -> Kernel:
    """The value, if it has a type, and the gradient, times the seed if that has one."""
    has_value, has_seed = value_type is not None, seed_type is not None
    store_value = storer(value_type or wp.float32, wp.float64, False)
    load_seed = loader(seed_type or wp.float32)
    store_gradient = storer(wp.float32, wp.float32, accumulate)

    @kernel("total_variation", _Arguments)
    def total_variation(a: _Arguments) -> None:
        if halted(a.status):
            return
        item = a.first + wp.tid()
        index, stop, step = share(item, a.items, a.nz * a.ny * a.nx)
        seed = float(1.0)
        if wp.static(has_seed):
            seed = float(load_seed(a.seed, wp.int64(0)))
        total = wp.float64(0)
        flags = int(0)
        while index < stop:
            x = int(index) % a.nx
            y = int(index) // a.nx % a.ny
            z = int(index) // a.nx // a.ny
            value, slope = variation(a, z, y, x)
            total += wp.float64(value)
            if wp.static(gradient):
                grad = -(slope[0] + slope[1] + slope[2])
                if z > 0:
                    value, slope = variation(a, z - 1, y, x)
                    grad += slope[0]
                if y > 0:
                    value, slope = variation(a, z, y - 1, x)
                    grad += slope[1]
                if x > 0:
                    value, slope = variation(a, z, y, x - 1)
                    grad += slope[2]
                finite = store_gradient(a.out_grad_volume, index, seed * grad)
                flags |= wp.where(finite, 0, _GRADIENT)
            index += step
        if wp.static(has_value):
            total, holds = grid_sum(total, item, a.items, a.partials, a.status, 0)
            if holds:
                flags |= wp.where(store_value(a.out, wp.int64(0), total), 0, _VALUE)
        raise_flags(a.status, flags)

    return total_variation
