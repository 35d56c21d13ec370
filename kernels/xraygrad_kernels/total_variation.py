"""Smoothed isotropic total variation: the sum over voxels of √(|∇v|² + ε²) - ε.

∇v holds the forward differences, and ε is the smoothing. Each voxel gathers its own gradient from
its neighbours' terms, so there are no atomics.

References:
    L. I. Rudin, S. Osher and E. Fatemi, Physica D 60 (1992) 259.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import exponent, pow2
from xraygrad_kernels.runtime.build import Kernel, arguments, kernel
from xraygrad_kernels.runtime.memory import load_float32, loader, storer
from xraygrad_kernels.runtime.reduction import grid_sum, item_range
from xraygrad_kernels.runtime.status import GRADIENT_FLAG, VALUE_FLAG, halted, raise_flags

# volume, out_grad_volume: float32, (nz, ny, nx).
# out, seed: float32 or float64, (1,). The value and the smoothing are in the volume's unit.
# smoothing_array: float32, (1,), or 0 if the field smoothing holds the number.
# partials: float64, (blocks,).
_Arguments: Any = arguments(
    **dict.fromkeys(("volume", "out", "seed", "out_grad_volume", "partials"), wp.uint64),
    **dict.fromkeys(("nz", "ny", "nx"), wp.int32),
    smoothing=wp.float32,
    smoothing_array=wp.uint64,
)


@wp.func
def _voxel(a: _Arguments, z: int, y: int, x: int) -> float:
    """Load a voxel. The last one is repeated beyond the edge, so the difference there is zero."""
    row = wp.min(z, a.nz - 1) * a.ny + wp.min(y, a.ny - 1)
    return load_float32(a.volume, wp.int64(row * a.nx + wp.min(x, a.nx - 1)))


# region book:variation
@wp.func
def variation(a: _Arguments, smoothing: float, z: int, y: int, x: int) -> tuple[float, wp.vec3]:
    """Return one voxel's term, and its derivatives with respect to the three differences."""
    ahead = wp.vec3(_voxel(a, z + 1, y, x), _voxel(a, z, y + 1, x), _voxel(a, z, y, x + 1))
    differences = ahead - wp.vec3(_voxel(a, z, y, x))
    # Scaling by 2^-k keeps the squares from overflowing or underflowing.
    k = exponent(wp.max(wp.max(wp.abs(differences)), smoothing))
    g = differences * pow2(-k, 1.0)
    s = smoothing * pow2(-k, 1.0)
    root = wp.sqrt(wp.dot(g, g) + s * s)
    if root == 0.0:
        return 0.0, wp.vec3()
    # The value is root - s, written as |g|² / (root + s) so that nothing cancels.
    return wp.dot(g * (1.0 / (root + s)), differences), g * (1.0 / root)
    # endregion book:variation


@cache
def total_variation_kernel(
    value_type: type | None, seed_type: type | None, gradient: bool, accumulate: bool
) -> Kernel:
    """Make the kernel for the value, the gradient or both.

    No value is stored if ``value_type`` is None, and the seed is 1 if ``seed_type`` is None.
    """
    has_value, has_seed = value_type is not None, seed_type is not None
    store_value = storer(value_type or wp.float32, wp.float64, False)
    load_seed = loader(seed_type or wp.float32)
    store_gradient = storer(wp.float32, wp.float32, accumulate)

    @kernel("total_variation", _Arguments)
    def total_variation(a: _Arguments) -> None:
        if halted(a.status):
            return
        item = a.first + wp.tid()
        index, stop, stride = item_range(item, a.items, a.nz * a.ny * a.nx)
        seed = float(1.0)
        if wp.static(has_seed):
            seed = float(load_seed(a.seed, wp.int64(0)))
        smoothing = a.smoothing
        if a.smoothing_array != wp.uint64(0):
            smoothing = load_float32(a.smoothing_array, wp.int64(0))
        total = wp.float64(0)
        flags = int(0)
        while index < stop:
            x = int(index) % a.nx
            y = int(index) // a.nx % a.ny
            z = int(index) // a.nx // a.ny
            value, derivatives = variation(a, smoothing, z, y, x)
            total += wp.float64(value)
            if wp.static(gradient):
                grad = -(derivatives[0] + derivatives[1] + derivatives[2])
                if z > 0:
                    value, derivatives = variation(a, smoothing, z - 1, y, x)
                    grad += derivatives[0]
                if y > 0:
                    value, derivatives = variation(a, smoothing, z, y - 1, x)
                    grad += derivatives[1]
                if x > 0:
                    value, derivatives = variation(a, smoothing, z, y, x - 1)
                    grad += derivatives[2]
                finite = store_gradient(a.out_grad_volume, index, seed * grad)
                flags |= wp.where(finite, 0, GRADIENT_FLAG)
            index += stride
        if wp.static(has_value):
            total, has_sum = grid_sum(total, item, a.items, a.partials, a.status, 0)
            if has_sum:
                flags |= wp.where(store_value(a.out, wp.int64(0), total), 0, VALUE_FLAG)
        raise_flags(a.status, flags)

    return total_variation
