"""Joseph's projector and its derivatives for rays that are listed one by one, as ``Rays`` has them.

A ray's Plücker coordinates (see ``ray_table``) are made here from its origin and direction, in
float64, and it is then marched as any other. It is a whole line, so its source is very far away.
``ray_scatter`` has the adjoint.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.projection import placement
from xraygrad_kernels.projection.placement import read_vector, write_gradient
from xraygrad_kernels.projection.ray_derivatives import differentiator
from xraygrad_kernels.projection.ray_march import (
    Marching,
    block_tile,
    element_selector,
    marcher,
    pixels_kernel,
)
from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel
from xraygrad_kernels.runtime.memory import loader, store_float64
from xraygrad_kernels.runtime.reduction import block_size, warp_size, warp_sum
from xraygrad_kernels.runtime.status import GRADIENT_FLAG, halted, raise_flags, report_element


@wp.struct
class PosedRay:
    """A ray as the posed volume sees it."""

    origin: wp.vec3d  # in the laboratory frame, from the middle of the volume
    direction: wp.vec3d  # in the laboratory frame, as it was given
    to_grid: wp.mat33d  # takes such a vector, on its left, to voxels
    jacobian: wp.mat33d  # as ``placement.pose_of`` returns it
    point: wp.vec3d  # the origin, in voxels
    d: wp.vec3d  # the direction in voxels, divided by its length
    length: wp.float64


@wp.func
def pixel_index(a: Marching, view: int, pixel: wp.vec3i) -> int:
    """Return a pixel's number among all those of one element of the batch."""
    return (view * a.rows + pixel[0]) * a.columns + pixel[1]


@wp.func
def _posed(a: Marching, view: int, pixel: wp.vec3i) -> PosedRay:
    rotation, jacobian, shift = placement.pose_of(a, view, a.element)
    sides = wp.vec3d(a.dx, -a.dy, a.dz) * a.unit
    at = 3 * pixel_index(a, view, pixel)
    ray = PosedRay()
    ray.origin = read_vector(a.origins, a.origins_bytes, at) - shift
    ray.direction = read_vector(a.directions, a.directions_bytes, at)
    ray.to_grid = rotation * wp.diag(wp.cw_div(wp.vec3d(wp.float64(1)), sides))
    ray.jacobian = jacobian
    ray.point = ray.origin * ray.to_grid
    largest = wp.max(wp.abs(ray.direction))  # Dividing by it keeps the squares in range.
    d = ray.direction / largest * ray.to_grid
    ray.d = d / wp.length(d)
    ray.length = largest * wp.length(d)
    return ray


class Listing(NamedTuple):
    """The device functions that read a listed ray, in one float type."""

    plucker: Any
    plucker_tangents: Any


@cache
def listing(real: DType) -> Listing:
    """Make the functions for float32 or float64."""
    Vector, Matrix = wp.types.vector(3, real), wp.types.matrix((3, 3), real)

    @wp.func
    def plucker(a: Marching, view: int, pixel: wp.vec3i) -> tuple[Vector, Vector, Vector]:
        """Return a pixel's d, n and source. If its ray is not valid, d is NaN."""
        ray = _posed(a, view, pixel)
        d = Vector(ray.d + (ray.point - ray.point))  # The difference is 0, or else NaN.
        return d, Vector(wp.cross(ray.point, ray.d)), d * real(-1.0e12)

    @wp.func
    def plucker_tangents(a: Marching, view: int, pixel: wp.vec3i) -> Matrix:
        """Return the tangents of those three. Scaling d and n together leaves a ray as it is."""
        ray = _posed(a, view, pixel)
        at = 3 * pixel_index(a, view, pixel)
        d_turn, d_shift = placement.pose_tangents(a, view, a.element)
        turn = ray.jacobian * d_turn
        # Moving the volume is the same as moving the ray the other way.
        origin = read_vector(a.tangent_origins, a.origins_bytes, at) - d_shift
        point = (origin - wp.cross(turn, ray.origin)) * ray.to_grid
        direction = read_vector(a.tangent_directions, a.directions_bytes, at)
        d = (direction - wp.cross(turn, ray.direction)) * ray.to_grid / ray.length
        n = wp.cross(point, ray.d) + wp.cross(ray.point, d)
        return wp.matrix_from_rows(Vector(d), Vector(n), Vector())

    return Listing(plucker, plucker_tangents)


@cache
def direction_check_kernel() -> Kernel:
    """Make the kernel that reports a direction of length 0 to the domain check."""
    Arguments: Any = arguments(directions=wp.uint64, directions_bytes=wp.int32, operand=wp.int32)

    @kernel("check_directions", Arguments)
    def check_directions(a: Arguments) -> None:
        ray = a.first + wp.tid()
        if ray < a.items:
            if read_vector(a.directions, a.directions_bytes, 3 * ray) == wp.vec3d():
                report_element(a.status, a.operand, ray)

    return check_directions


@cache
def project_kernel(accumulate: bool, real: DType) -> Kernel:
    """Make the projector."""
    integrate_ray, plucker = marcher(False, real).integrate_ray, listing(real).plucker

    @wp.func(inline=True)
    def line_integral(a: Marching, view: int, pixel: wp.vec3i) -> wp.float64:
        d, n, source = plucker(a, view, pixel)
        return integrate_ray(a, pixel, d, n, source)

    blocks = 4 if real is wp.float32 else 1
    return pixels_kernel(line_integral, False, accumulate, batched=True, real=real, blocks=blocks)


@cache
def project_tangents_kernel(real: DType) -> Kernel:
    """Make the kernel that writes the tangent of each line integral."""
    differentiate_ray = differentiator(False, real).differentiate_ray
    plucker, plucker_tangents = listing(real)

    @wp.func
    def tangent(a: Marching, view: int, pixel: wp.vec3i) -> wp.float64:
        d, n, source = plucker(a, view, pixel)
        derivatives = wp.mat33d(differentiate_ray(a, pixel, d, n, source))
        return wp.ddot(derivatives, wp.mat33d(plucker_tangents(a, view, pixel))) * a.unit

    return pixels_kernel(tangent, False, accumulate=False, batched=True, real=real, blocks=1)


@cache
def gradients_kernel(accumulate: bool, real: DType) -> Kernel:
    """Make the kernel for the gradients of Σ seed·(line integrals), with a thread for each ray.

    The seed is in ``projections``. A thread goes through the batch, whose size is ``groups``, and
    writes its ray's own gradients. If ``partials`` is given, each warp stores its part of the
    pose's gradient there, as float64, (the pose's numbers, ``partials_stride`` terms).
    """
    thread_pixel, select = marcher(False, real).thread_pixel, element_selector(batched=True)
    differentiate_ray, load = differentiator(False, real).differentiate_ray, loader(real)
    plucker, add = listing(real).plucker, int(accumulate)

    @wp.func
    def lab_gradients(a: Marching, view: int, pixel: wp.vec3i) -> tuple[wp.vec3d, wp.vec3d]:
        """Return the gradients of a ray's origin and direction, for one element of the batch."""
        d, n, source = plucker(a, view, pixel)
        seed = wp.float64(load(a.projections, wp.int64(pixel_index(a, view, pixel))))
        g = wp.mat33d(differentiate_ray(a, pixel, d, n, source)) * (seed * a.unit)
        ray = _posed(a, view, pixel)
        of_direction = (g[0] + wp.cross(g[1], ray.point)) / ray.length
        return ray.to_grid * wp.cross(ray.d, g[1]), ray.to_grid * of_direction

    @wp.func
    def store_pose_terms(
        a: Marching, view: int, warp: int, lane: int, turn: wp.vec3d, shift: wp.vec3d
    ) -> None:
        """Store a warp's terms. Those of the views and elements that share a pose lie together."""
        warps = a.bands * ((a.columns - 1) // a.tile_width + 1) * block_size() // warp_size()
        sharing_views = wp.where(a.pose_stride == 0, a.views, 1)
        element = wp.where(a.pose_size == 0, a.element, 0)
        term = (element * sharing_views + view % sharing_views) * warps + warp
        for k in range(6):
            total = warp_sum(wp.where(k < 3, turn[k % 3], shift[k % 3]))
            entry = wp.int64(placement.pose_index(a, view, a.element) + k)
            if lane == 0:
                store_float64(a.partials, entry * a.partials_stride + wp.int64(term), total)

    @kernel("listed_ray_gradients", Marching, launch_bounds=256)
    def listed_ray_gradients(batch: Marching) -> None:
        item = batch.first + wp.tid()
        view, band, tile_column = block_tile(batch, item // block_size())
        if halted(batch.status) or view >= batch.views:
            return
        thread = item % block_size()
        pixel = thread_pixel(batch, view, band, tile_column, thread)
        is_ray = pixel[0] < batch.rows and pixel[1] < batch.columns
        tile = band * ((batch.columns - 1) // batch.tile_width + 1) + tile_column
        origin = wp.vec3d()
        direction = wp.vec3d()
        for element in range(batch.groups):
            a, _item = select(batch, element * batch.element_items)
            turn = wp.vec3d()
            of_origin = wp.vec3d()
            if is_ray:
                of_origin, of_direction = lab_gradients(a, view, pixel)
                origin += of_origin
                direction += of_direction
                ray = _posed(a, view, pixel)
                torque = wp.cross(ray.origin, of_origin) + wp.cross(ray.direction, of_direction)
                turn = torque * ray.jacobian
            if a.partials != wp.uint64(0):
                warp = (tile * block_size() + thread) // warp_size()
                store_pose_terms(a, view, warp, thread % warp_size(), -turn, -of_origin)
        if is_ray:
            finite = int(1)
            at = 3 * pixel_index(batch, view, pixel)
            for k in range(3):
                finite &= write_gradient(
                    batch.out_grad_origins, batch.origins_bytes, at + k, origin[k], add
                )
                finite &= write_gradient(
                    batch.out_grad_directions, batch.directions_bytes, at + k, direction[k], add
                )
            raise_flags(batch.status, wp.where(finite == 0, GRADIENT_FLAG, 0))

    return listed_ray_gradients
