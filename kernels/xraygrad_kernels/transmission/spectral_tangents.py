"""Forward-mode and second derivatives of polychromatic transmission.

An energy's term is A = w·e^-x, with x the sum of μ·path. Along a direction u, in which w changes by
w_u and x by x_u, its tangent is A_u = w_u·e^-x - A·x_u. The derivatives of T = Σ A are:

================================ ================================================
along u                          Σ A_u
along u and v                    -Σ (A_u·x_v + w_v·e^-x·x_u + A·x_uv)
a path's gradient, along u       -seed·Σ (A_u·μ + A·μ_u)
a weight's gradient, along u     -Σ seed·e^-x·x_u, summed over the pixels
μ's gradient, along u            -Σ seed·(A_u·path + A·path_u), over the pixels
================================ ================================================

Those of -log T are the same sums times -1/T, if in the last four each x_u is first lowered by the
result's own tangent along u. They are then covariances, taken in two passes. To keep them in range
and accurate when one energy carries nearly all the signal, μ and its tangents are measured from
their values at the pixel's *reference* energy, which is the one with about the largest term.

A tangent whose address is null is zero. The commonest case, in which only the paths have tangents,
has kernels of its own, for which ``tables`` is false.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.math.bits import exponent, pow2
from xraygrad_kernels.math.elementary import exp2
from xraygrad_kernels.runtime.build import DType, Kernel, Real, arguments, kernel, struct
from xraygrad_kernels.runtime.memory import load_int32, loader, store_float64, storer
from xraygrad_kernels.runtime.status import GRADIENT_FLAG, halted, raise_flags
from xraygrad_kernels.transmission.spectral import column_loader, fused_dot, log2_h_per_x

#: The numbers that the pixels' kernel leaves for each pixel of a logged result, in ``levels``.
LEVELS = 3
# The inputs, seed, out and partials are those of the VJP, and a tangent is like its input.
# references: int32, (pixels,), each pixel's reference energy if the result is logged.
# levels: real, (LEVELS, pixels): -seed/T, the direction's offset, and A_u at the reference energy.
_Arguments: Any = arguments(
    **{
        prefix + name: wp.uint64
        for prefix in ("", "tangent_", "second_tangent_")
        for name in ("paths", "weights", "mu")
    },
    **dict.fromkeys(("seed", "out", "partials", "references", "levels"), wp.uint64),
    **dict.fromkeys(("pixels", "energies", "chunks"), wp.int32),
)
_store_int32 = storer(wp.int32, wp.int32, False)


@wp.func
def _times(a: Real, b: Real) -> Real:
    """Return a·b, which is 0 if either is 0, even if the other has overflowed."""
    zero = type(a)(0)
    return wp.where(a == zero or b == zero, zero, a * b)


@wp.func
def _attenuated(a: Real, h: Real) -> Real:
    """Return a·e^-x from h = e^(-x/2), which is 0 if a is 0."""
    return wp.where(a == type(a)(0), a, a * h * h)


class _Functions(NamedTuple):
    """The device functions that both kernels use."""

    load_ray: Any
    load_direction: Any
    load_term: Any
    load_tangent: Any


@cache
def _functions(real: DType, materials: int, logged: bool, tables: bool) -> _Functions:
    Column = wp.types.vector(materials, real)
    load, load_column, dot = loader(real), column_loader(real, materials), fused_dot(materials)
    # A pixel's paths, μ at its reference energy, and a power of two that brings T near 1.
    Ray = struct("Ray", {"path": Column, "origin": Column, "scale": real})
    # The paths' tangent, μ's tangent at the reference energy, the amount by which x_u is lowered,
    # and the addresses of the tables' tangents.
    Direction = struct(
        "Direction",
        {"path": Column, "origin": Column, "offset": real, "weights": wp.uint64, "mu": wp.uint64},
    )
    # One energy's μ, e^(-x/2) and A.
    Term = struct("Term", {"mu": Column, "h": real, "value": real})
    # Its μ_u, x_u, w_u·e^-x and A_u.
    Tangent = struct("Tangent", {"mu": Column, "depth": real, "by_weight": real, "value": real})

    @wp.func(inline=True)
    def load_or_zero(address: wp.uint64, index: int, stride: int) -> Column:
        if address == wp.uint64(0) or index < 0:
            return Column()
        return load_column(address, index, stride)

    @wp.func(inline=True)
    def load_ray(a: _Arguments, pixel: int, reference: int) -> Ray:
        """Load a pixel. A reference of -1 stands for none."""
        origin = load_or_zero(a.mu, reference, a.energies)
        power = int(0)
        if reference >= 0:
            power = exponent(load(a.weights, wp.int64(reference))) >> 1
        return Ray(load_column(a.paths, pixel, a.pixels), origin, pow2(-power, real(0)))

    @wp.func(inline=True)
    def load_direction(a: _Arguments, second: bool, pixel: int, reference: int) -> Direction:
        paths = wp.where(second, a.second_tangent_paths, a.tangent_paths)
        weights = wp.where(second, a.second_tangent_weights, a.tangent_weights)
        mu = wp.where(second, a.second_tangent_mu, a.tangent_mu)
        origin = load_or_zero(mu, reference, a.energies)
        return Direction(load_or_zero(paths, pixel, a.pixels), origin, real(0), weights, mu)

    @wp.func(inline=True)
    def load_term(a: _Arguments, ray: Ray, e: int) -> Term:
        mu = load_column(a.mu, e, a.energies)
        h = exp2(dot(ray.path * log2_h_per_x(real(0)), mu - ray.origin))
        if wp.static(logged):
            h *= ray.scale
        return Term(mu, h, _attenuated(load(a.weights, wp.int64(e)), h))

    @wp.func(inline=True)
    def load_tangent(a: _Arguments, ray: Ray, u: Direction, e: int, term: Term) -> Tangent:
        mu = Column()
        depth = dot(term.mu - ray.origin, u.path)
        by_weight = real(0)
        if wp.static(tables):
            mu = load_or_zero(u.mu, e, a.energies)
            depth += dot(mu - u.origin, ray.path)
            if u.weights != wp.uint64(0):
                by_weight = _attenuated(load(u.weights, wp.int64(e)), term.h)
        depth -= u.offset
        return Tangent(mu, depth, by_weight, by_weight - _times(term.value, depth))

    return _Functions(load_ray, load_direction, load_term, load_tangent)


@cache
def pixels_kernel(
    real: DType, materials: int, logged: bool, tables: bool, derivative: str
) -> Kernel:
    """Make the kernel for the "jvp", the "second_jvp" or the paths' "hvp". An item owns a pixel.

    For the "hvp" of a logged result it also fills ``references`` and ``levels``, and then ``out``
    may be null.
    """
    is_jvp, is_second = derivative == "jvp", derivative == "second_jvp"
    load_ray, load_direction, load_term, load_tangent = _functions(real, materials, logged, tables)
    load, load_column, dot = loader(real), column_loader(real, materials), fused_dot(materials)
    store = storer(real, wp.float64, False)
    Column, Totals = wp.types.vector(materials, real), wp.types.vector(materials, wp.float64)

    @wp.func(inline=True)
    def find_reference(a: _Arguments, pixel: int) -> int:
        """Return the energy whose term is the largest to a factor of two, or -1 if all are 0."""
        path = load_column(a.paths, pixel, a.pixels) * log2_h_per_x(real(0))
        best = int(-1)
        best_power = int(0)
        best_mu = Column()
        for e in range(a.energies):
            weight = load(a.weights, wp.int64(e))
            mu = load_column(a.mu, e, a.energies)
            power = exponent(weight)
            is_larger = real(2) * dot(path, mu - best_mu) > real(best_power - power)
            if weight != real(0) and (best < 0 or is_larger):
                best = e
                best_power = power
                best_mu = mu
        return best

    @wp.func
    def store_result(a: _Arguments, index: int, value: wp.float64) -> None:
        raise_flags(a.status, wp.where(store(a.out, wp.int64(index), value), 0, GRADIENT_FLAG))

    @kernel("spectral_tangents", _Arguments, launch_bounds=256)
    def spectral_tangents(a: _Arguments) -> None:
        pixel = a.first + wp.tid()
        if halted(a.status) or pixel >= a.pixels:
            return
        reference = int(-1)
        if wp.static(logged):
            reference = find_reference(a, pixel)
        ray = load_ray(a, pixel, reference)
        u = load_direction(a, False, pixel, reference)
        v = load_direction(a, True, pixel, reference)
        factor = wp.float64(1)
        along_u = wp.float64(0)
        if wp.static(logged or is_jvp):
            # The JVP itself needs the whole of x_u, which is measured from no energy.
            uncentred = load_ray(a, pixel, -1)
            whole_u = load_direction(a, False, pixel, -1)
            total = wp.float64(0)
            along_v = wp.float64(0)
            for e in range(a.energies):
                term = load_term(a, ray, e)
                total += wp.float64(term.value)
                if wp.static(is_jvp):
                    along_u += wp.float64(load_tangent(a, uncentred, whole_u, e, term).value)
                else:
                    along_u += wp.float64(load_tangent(a, ray, u, e, term).value)
                if wp.static(is_second):
                    along_v += wp.float64(load_tangent(a, ray, v, e, term).value)
            if wp.static(logged):
                factor = wp.float64(-1) / total
                u.offset = real(factor * along_u)
                v.offset = real(factor * along_v)
        if wp.static(is_jvp):
            store_result(a, pixel, factor * along_u)
        elif wp.static(is_second):
            second = wp.float64(0)
            for e in range(a.energies):
                term = load_term(a, ray, e)
                du = load_tangent(a, ray, u, e, term)
                dv = load_tangent(a, ray, v, e, term)
                mixed = _times(term.value, dot(du.mu, v.path) + dot(dv.mu, u.path))
                products = _times(du.value, dv.depth) + _times(dv.by_weight, du.depth)
                second -= wp.float64(products + mixed)
            store_result(a, pixel, factor * second)
        else:
            totals = Totals()
            # The tangents of a logged result's terms add up to 0. That of the reference energy
            # would cancel, so it is found from the others.
            at_reference = wp.float64(0)
            for e in range(a.energies):
                term = load_term(a, ray, e)
                du = load_tangent(a, ray, u, e, term)
                totals += Totals((term.mu - ray.origin) * du.value + du.mu * term.value)
                at_reference -= wp.float64(wp.where(e == reference, real(0), du.value))
            seed = factor * wp.float64(load(a.seed, wp.int64(pixel)))
            if wp.static(logged):
                _store_int32(a.references, wp.int64(pixel), reference)
                levels = wp.vec3d(seed, wp.float64(u.offset), at_reference)
                for k in range(LEVELS):
                    store(a.levels, wp.int64(k) * wp.int64(a.pixels) + wp.int64(pixel), levels[k])
            if a.out != wp.uint64(0):
                for m in range(wp.static(materials)):
                    store_result(a, m * a.pixels + pixel, -seed * totals[m])

    return spectral_tangents


@cache
def energies_kernel(real: DType, materials: int, logged: bool, tables: bool) -> Kernel:
    """Make the kernel for the partial sums of the tangents of the weights' and μ's gradients.

    An item owns one energy, and one of ``chunks`` ranges of pixels.
    """
    load_ray, load_direction, load_term, load_tangent = _functions(real, materials, logged, tables)
    load, Totals = loader(real), wp.types.vector(materials, wp.float64)

    @kernel("spectral_table_tangents", _Arguments, launch_bounds=256)
    def spectral_table_tangents(a: _Arguments) -> None:
        item = a.first + wp.tid()
        if halted(a.status) or item >= a.items:
            return
        e = item % a.energies
        chunk = wp.int64(item // a.energies)
        pixels = wp.int64(a.pixels)
        chunks = wp.int64(a.chunks)
        start = int(pixels * chunk // chunks)
        stop = int(pixels * (chunk + wp.int64(1)) // chunks)
        for_weight = wp.float64(0)
        for_mu = Totals()
        for pixel in range(start, stop):
            at = wp.int64(pixel)
            seed = load(wp.where(logged, a.levels, a.seed), at)
            reference = int(-1)
            if wp.static(logged):
                reference = load_int32(a.references, at)
            ray = load_ray(a, pixel, reference)
            u = load_direction(a, False, pixel, reference)
            if wp.static(logged):
                u.offset = load(a.levels, at + pixels)
            term = load_term(a, ray, e)
            du = load_tangent(a, ray, u, e, term)
            if wp.static(logged):
                du.value = wp.where(e == reference, load(a.levels, at + pixels + pixels), du.value)
            for_weight -= wp.float64(_attenuated(_times(seed, du.depth), term.h))
            for_mu -= Totals(ray.path * _times(seed, du.value) + u.path * _times(seed, term.value))
        store_float64(a.partials, wp.int64(e) * chunks + chunk, for_weight)
        for m in range(wp.static(materials)):
            row = wp.int64((m + 1) * a.energies + e)
            store_float64(a.partials, row * chunks + chunk, for_mu[m])

    return spectral_table_tangents
