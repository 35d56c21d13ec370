"""Smoothed isotropic total variation: the sum over voxels of r - ε, with r = √(|d|² + ε²).

d holds a voxel's forward differences, and ε is the smoothing. Each voxel gathers its own gradient
from its neighbours' terms, so there are no atomics.

A term's Hessian in d is (I - n·nᵀ)/r, with n = d/r. That difference would cancel along d, so the
Hessian's product with u is computed as (ε²·u + d × (u × d))/r³.

References:
    L. I. Rudin, S. Osher and E. Fatemi, Physica D 60 (1992) 259.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.math.bits import exponent, fma, ldexp, pow2
from xraygrad_kernels.math.numerics import split
from xraygrad_kernels.runtime.build import DType, Kernel, Real, arguments, kernel
from xraygrad_kernels.runtime.memory import loader, store_float64, storer
from xraygrad_kernels.runtime.reduction import grid_sum, item_range, warp_size, warp_sum
from xraygrad_kernels.runtime.status import GRADIENT_FLAG, VALUE_FLAG, halted, raise_flags


class Variant(NamedTuple):
    """What a kernel is compiled for, apart from the results that it writes."""

    real: DType = wp.float32
    #: Whether differences run along z, along y and along x.
    along: tuple[bool, ...] = (True, True, True)
    batched: bool = False
    #: Whether each image of the batch has a value and a seed of its own.
    per_image: bool = False
    #: The number of tangents along which the value and the gradient are differentiated.
    tangents: int = 0


@cache
def _arguments(real: DType) -> Any:
    # volume, its tangents and its gradient: real, (batch, nz, ny, nx).
    # out, seed: float32 or float64, (1,) or (batch,).
    # smoothing_array: real, (1,), or 0 if the field smoothing holds the number.
    # The value and the smoothing are in the volume's unit.
    # partials: float64, (blocks,), or (batch, parts) if each image has a value of its own.
    return arguments(
        **dict.fromkeys(("volume", "out", "seed", "out_grad_volume", "partials"), wp.uint64),
        **dict.fromkeys(("nz", "ny", "nx"), wp.int32),
        smoothing=real,
        **dict.fromkeys(("smoothing_array", "tangent_volume", "second_tangent_volume"), wp.uint64),
        **dict.fromkeys(("batch", "parts"), wp.int32),
    )


@wp.func
def _normalise(vector: Any, least: Real) -> tuple[Any, int]:
    """Return vector·2^-k and k, the exponent of its largest component or else of ``least``."""
    k = exponent(wp.max(wp.max(wp.abs(vector)), least))
    return vector * pow2(-k, least), k


@wp.func
def _determinant(a: Real, b: Real, c: Real, d: Real) -> Real:
    """Return a·d - b·c by Kahan's method, which is accurate even where the products cancel."""
    product = b * c
    return fma(a, d, -product) + fma(-b, c, product)


@wp.func
def _cross(a: Any, b: Any) -> Any:
    return type(a)(
        _determinant(a[1], a[2], b[1], b[2]),
        _determinant(a[2], a[0], b[2], b[0]),
        _determinant(a[0], a[1], b[0], b[1]),
    )


@cache
def _term(real: DType, along: tuple[bool, ...], tangents: int) -> Any:
    """Make the function for one voxel's term and its gradient in d, or for their tangents."""
    Arguments, Vector, load = _arguments(real), wp.types.vector(3, real), loader(real)
    dz, dy, dx = map(int, along)

    @wp.func
    def voxel(a: Arguments, array: wp.uint64, image: int, z: int, y: int, x: int) -> real:
        """Load a voxel. The last one is repeated beyond the edge, so the difference there is 0."""
        row = (image * a.nz + wp.min(z, a.nz - 1)) * a.ny + wp.min(y, a.ny - 1)
        return load(array, wp.int64(row * a.nx + wp.min(x, a.nx - 1)))

    @wp.func
    def differences(a: Arguments, array: wp.uint64, image: int, z: int, y: int, x: int) -> Vector:
        ahead = Vector(
            voxel(a, array, image, z + dz, y, x),
            voxel(a, array, image, z, y + dy, x),
            voxel(a, array, image, z, y, x + dx),
        )
        return ahead - Vector(voxel(a, array, image, z, y, x))

    # region book:variation
    @wp.func
    def term(
        a: Arguments, smoothing: real, image: int, z: int, y: int, x: int
    ) -> tuple[real, Vector]:
        d = differences(a, a.volume, image, z, y, x)
        # Scaling by 2^-k keeps the squares from overflowing or underflowing.
        g, k = _normalise(d, smoothing)
        s = smoothing * pow2(-k, smoothing)
        root = wp.sqrt(wp.dot(g, g) + s * s)
        if root == real(0):
            return real(0), Vector()
        if wp.static(tangents == 0):
            # The value is root - s, written as |g|² / (root + s) so that nothing cancels.
            return wp.dot(g * (real(1) / (root + s)), d), g * (real(1) / root)
        # endregion book:variation
        else:
            # The tangents and ε keep exponents of their own, which are applied last.
            tangent = differences(a, a.tangent_volume, image, z, y, x)
            u, ku = _normalise(tangent, real(0))
            ms, ks = split(smoothing)
            inverse = real(1) / root
            cubed = inverse * inverse * inverse
            if wp.static(tangents == 1):
                across, isotropic = _cross(g, _cross(u, g)) * cubed, u * (ms * ms * cubed)
                product = Vector()
                for i in range(3):
                    product[i] = ldexp(across[i], ku - k) + ldexp(isotropic[i], ku + 2 * ks - 3 * k)
                return wp.dot(g * inverse, tangent), product
            else:
                v, kv = _normalise(differences(a, a.second_tangent_volume, image, z, y, x), real(0))
                second = ldexp(wp.dot(_cross(u, g), _cross(v, g)) * cubed, ku + kv - k)
                second += ldexp(wp.dot(u, v) * (ms * ms * cubed), ku + kv + 2 * ks - 3 * k)
                return second, Vector()

    return term


@cache
def total_variation_kernel(
    value_type: type | None,
    seed_type: type | None,
    gradient: bool,
    accumulate: bool,
    variant: Variant = Variant(),  # noqa: B008
) -> Kernel:
    """Make the kernel for the value, the gradient or both, or for their tangents.

    No value is stored if ``value_type`` is None, and the seed is 1 if ``seed_type`` is None.
    For a value per image, each image has ``parts`` warps. If that is more than one, they leave
    their sums in ``partials`` for a second kernel.
    """
    real, along, batched, per_image, tangents = variant
    along_z, along_y, along_x = along
    has_value, has_seed = value_type is not None, seed_type is not None
    value_flag = GRADIENT_FLAG if tangents else VALUE_FLAG
    Arguments, term = _arguments(real), _term(real, along, tangents)
    load, load_seed = loader(real), loader(seed_type or real)
    store_value = storer(value_type or real, wp.float64, False)
    store_gradient = storer(real, real, accumulate)

    @kernel("total_variation", Arguments)
    def total_variation(a: Arguments) -> None:
        if halted(a.status):
            return
        item = a.first + wp.tid()
        voxels = a.nz * a.ny * a.nx
        if wp.static(has_value and per_image):
            if item >= a.items:  # Whole warps leave here.
                return
            team = a.parts * warp_size()
            index, stop, stride = item_range(item % team, team, voxels)
            index += wp.int64(item // team * voxels)
            stop += wp.int64(item // team * voxels)
        else:
            index, stop, stride = item_range(item, a.items, wp.where(batched, a.batch, 1) * voxels)
        seed = real(1)
        if wp.static(has_seed and not per_image):
            seed = real(load_seed(a.seed, wp.int64(0)))
        smoothing = a.smoothing
        if a.smoothing_array != wp.uint64(0):
            smoothing = load(a.smoothing_array, wp.int64(0))
        total = wp.float64(0)
        flags = int(0)
        while index < stop:
            x = int(index) % a.nx
            y = int(index) // a.nx % a.ny
            z = int(index) // a.nx // a.ny
            image = int(0)
            if wp.static(batched):
                image = z // a.nz
                z -= image * a.nz
            value, derivatives = term(a, smoothing, image, z, y, x)
            total += wp.float64(value)
            if wp.static(gradient):
                grad = -(derivatives[0] + derivatives[1] + derivatives[2])
                if along_z and z > 0:
                    value, derivatives = term(a, smoothing, image, z - 1, y, x)
                    grad += derivatives[0]
                if along_y and y > 0:
                    value, derivatives = term(a, smoothing, image, z, y - 1, x)
                    grad += derivatives[1]
                if along_x and x > 0:
                    value, derivatives = term(a, smoothing, image, z, y, x - 1)
                    grad += derivatives[2]
                if wp.static(has_seed and per_image):
                    seed = real(load_seed(a.seed, wp.int64(image)))
                finite = store_gradient(a.out_grad_volume, index, seed * grad)
                flags |= wp.where(finite, 0, GRADIENT_FLAG)
            index += stride
        if wp.static(has_value and per_image):
            total = warp_sum(total)
            if item % warp_size() == 0:
                part = wp.int64(item // warp_size())
                if a.parts > 1:
                    store_float64(a.partials, part, total)
                else:
                    flags |= wp.where(store_value(a.out, part, total), 0, value_flag)
        elif wp.static(has_value):
            total, has_sum = grid_sum(total, item, a.items, a.partials, a.status, 0)
            if has_sum:
                flags |= wp.where(store_value(a.out, wp.int64(0), total), 0, value_flag)
        raise_flags(a.status, flags)

    return total_variation
