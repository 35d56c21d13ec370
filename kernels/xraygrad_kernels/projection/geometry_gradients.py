"""The VJP of Joseph's projector with respect to the geometry and the pose.

The first kernel differentiates with respect to each view's Plücker coordinates, the direction d and
the moment n (see ``ray_table``). The second applies the chain rule from those to the parameters
that ``placement`` reads.
"""

from functools import cache

import warp as wp

from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection import placement
from xraygrad_kernels.projection.placement import Placing, Vectors
from xraygrad_kernels.projection.ray_march import (
    RUN,
    Marching,
    Ray,
    Sums,
    crossing,
    marcher,
    ordered,
    thread_pixel,
)
from xraygrad_kernels.projection.ray_table import (
    DIRECTION,
    MOMENT,
    at_pixel,
    driving_axis,
    sample_spacing,
)
from xraygrad_kernels.runtime.build import Kernel, kernel
from xraygrad_kernels.runtime.memory import block_loader, load_float32, load_float64, store_float64
from xraygrad_kernels.runtime.reduction import block_size, block_sum, warp_size, warp_sum
from xraygrad_kernels.runtime.status import GRADIENT_FLAG, halted, raise_flags

#: The size of the gradient of a view's d and n, each of which is a 3 × 3 block of the table.
GRADIENTS_PER_VIEW = 18
#: The gradients of the pose (six numbers), center, center_row and the two distances.
_Shared = wp.types.vector(10, wp.float64)
_Totals = wp.types.vector(5, wp.float64)
_load_matrix = block_loader(wp.mat33d)


@wp.func
def _unordered(v: wp.vec3, axis: int) -> wp.vec3:
    """Undo ``ordered``: move a vector's first component back to position ``axis``."""
    y = wp.where(axis == 0, v[1], wp.where(axis == 1, v[0], v[2]))
    return wp.vec3(wp.where(axis == 0, v[0], v[1]), y, wp.where(axis == 2, v[0], v[2]))


@cache
def ray_gradients_kernel(planar: bool) -> Kernel:
    """Make the kernel for the gradient of Σ seed·(line integrals) in each view's d and n.

    The seed is in ``projections``. Each warp stores its own sums in ``partials``, which is float64,
    (views, GRADIENTS_PER_VIEW, warps).
    """
    make_ray, locate, interpolate, _, sum_run = marcher(planar)

    @wp.func
    def sums_along(a: Marching, exact: Ray, part: int) -> _Totals:
        """Return the ``Sums`` over one thread's part of a ray, in float64."""
        # Interpolation has a kink on a cell's edge, where the derivative is taken to be the mean of
        # those on either side. A nudge puts each sample that is on an edge, to within float32's
        # rounding, just inside the upper cell. The inner loop then adds half of the jump.
        nudge = 6.0e-8 * float(wp.max(wp.max(exact.size), 32))
        ray = exact
        ray.start = exact.start + wp.vec2(nudge)
        totals = _Totals()
        for run in range(part, ray.first + ray.count, RUN * a.parts):
            if run + RUN * a.parts > ray.first:
                s, least = sum_run(a, ray, run, False)
                kinks = wp.where(least < 2.0 * nudge, RUN, 0)
                for j in range(run, run + kinks * a.parts, a.parts):
                    t = float(j) - ray.middle
                    cell, f = locate(ray, t)
                    edge = wp.vec2i(int(f[0] < 2.0 * nudge), int(f[1] < 2.0 * nudge))
                    before = interpolate(a.volume, ray, j, cell - edge, f + wp.vec2(edge), False)
                    jump = 0.5 * (before - interpolate(a.volume, ray, j, cell, f, False))
                    v = wp.cw_mul(jump, wp.vec3(0.0, float(edge[0]), float(edge[1])))
                    s += Sums(0.0, v[1], v[2], t * v[1], t * v[2])
                totals += _Totals(s)
        return totals

    @wp.func
    def ray_derivatives(a: Marching, view: int, pixel: wp.vec3i) -> tuple[wp.vec3, wp.vec3]:
        """Return the derivatives of one line integral with respect to its ray's d and n."""
        row = centred(pixel[0], a.rows)
        column = centred(pixel[1], a.columns)
        d = at_pixel(a.table, view, DIRECTION, column, row)
        n = at_pixel(a.table, view, MOMENT, column, row)
        sides = wp.vec3(a.dx, a.dy, a.dz)
        axis = driving_axis(d)
        # A ray at 45° has a kink between driving along x and along y, so average the two.
        choices = wp.where(axis < 2 and wp.abs(wp.abs(d[0]) - wp.abs(d[1])) < 2.0e-7, 2, 1)
        grad_d = wp.vec3()
        grad_n = wp.vec3()
        for _choice in range(choices):
            s = Sums(sums_along(a, make_ray(a, view, pixel[0], d, n, axis), pixel[2]))
            along = ordered(d, axis)
            start = crossing(n, axis)
            rate = 1.0 / along[0]  # the change in the ray's parameter from plane to plane
            weighted = s[1] * start[0] + s[2] * start[1] + s[3] * along[1] + s[4] * along[2]
            scaled_d = wp.cw_mul(d, sides)
            # d moves the samples, and also changes their spacing.
            grad_d += _unordered(wp.vec3(-s[0] - weighted * rate, s[3], s[4]) * rate, axis)
            grad_d += wp.cw_mul(scaled_d, sides) * (s[0] / wp.length_sq(scaled_d))
            grad_n += _unordered(wp.vec3(0.0, s[2], -s[1]) * wp.where(axis == 1, -rate, rate), axis)
            axis = 1 - axis
        length = sample_spacing(d, sides) / float(choices)
        return grad_d * length, grad_n * length

    @kernel("ray_gradients", Marching, launch_bounds=(256, 3))
    def ray_gradients(a: Marching) -> None:
        if halted(a.status):
            return
        item = a.first + wp.tid()
        # Start where the forward pass ended, which may still be in the cache.
        block = a.items // block_size() - 1 - item // block_size()
        view = block // a.groups
        group = block % a.groups
        warps = block_size() // warp_size()
        warp = group * warps + item % block_size() // warp_size()
        across = (a.columns + a.tile_width - 1) // a.tile_width
        for tile in range(
            group, across * ((a.rows + a.tile_height - 1) // a.tile_height), a.groups
        ):
            pixel = thread_pixel(a, view, tile // across, tile % across, item % block_size())
            grad_d = wp.vec3()
            grad_n = wp.vec3()
            seed = wp.float64(0)
            if pixel[0] < a.rows and pixel[1] < a.columns:
                grad_d, grad_n = ray_derivatives(a, view, pixel)
                index = (view * a.rows + pixel[0]) * a.columns + pixel[1]
                seed = wp.float64(load_float32(a.projections, wp.int64(index))) * a.unit
            # d and n are affine in the pixel's column and row.
            basis = wp.vec3d(wp.vec3(1.0, centred(pixel[1], a.columns), centred(pixel[0], a.rows)))
            for which in range(2):
                gradient = wp.vec3d(wp.where(which == 0, grad_d, grad_n)) * seed
                for k in range(9):
                    total = warp_sum(basis[k // 3] * gradient[k % 3])
                    if item % warp_size() == 0:
                        entry = wp.int64(view * GRADIENTS_PER_VIEW + 9 * which + k)
                        at = entry * wp.int64(a.groups * warps) + wp.int64(warp)
                        if tile != group:  # after this block's first tile
                            total += load_float64(a.partials, at)
                        store_float64(a.partials, at, total)

    return ray_gradients


@wp.func_native("""
    if (!address) return 1;
    if (a.accumulate) value += bytes == 8 ? ((double*)address)[k] : ((float*)address)[k];
    if (bytes == 8) ((double*)address)[k] = value; else value = ((float*)address)[k] = value;
    return value > -INFINITY && value < INFINITY;
""")
def _write(a: Placing, address: wp.uint64, bytes: int, k: int, value: wp.float64) -> int:
    """Store element k of an optional gradient. Return 0 if it is not finite, and otherwise 1."""


@wp.func
def _torque(vectors: Vectors, gradient: Vectors) -> wp.vec3d:
    """Return the derivative with respect to a rotation of all four vectors about each axis."""
    total = wp.vec3d()
    for k in range(4):
        total += wp.cross(vectors[k], gradient[k])
    return total


@cache
def parameters_kernel() -> Kernel:
    """Make the kernel, of one block, that takes ``ray_gradients`` back to the parameters."""

    @kernel("geometry_gradients", Placing)
    def geometry_gradients(a: Placing) -> None:
        if halted(a.status):
            return
        cone = placement.is_cone(a)
        shared = _Shared()
        finite = int(1)
        for view in range(wp.tid(), a.views, a.items):
            rotation, jacobian, shift = placement.pose_of(a, view)
            lab = placement.lab_vectors(a, view)
            moved = placement.shifted(a, lab, shift)
            to_grid = rotation * placement.per_voxel(a)
            v = moved * to_grid
            grad_d = _load_matrix(a.ray_gradients, 2 * view)
            grad_n = _load_matrix(a.ray_gradients, 2 * view + 1)
            g = Vectors()  # the gradient of the view's four vectors
            grad_source = -grad_d[0]
            for k in range(3):
                g[k + 1] = cone * grad_d[k] + wp.cross(grad_n[k], v[0])
                grad_source += wp.cross(v[k + 1], grad_n[k])
            g[0] = grad_source
            g = g * wp.transpose(to_grid) / wp.length(cone * v[1] - v[0])

            # Moving the volume is the same as moving the source and the detector the other way.
            grad_turn = -_torque(moved, g) * jacobian
            grad_shift = -(cone * g[0] + g[1])
            outward = wp.vec3d(lab[2, 1], -lab[2, 0], wp.float64(0)) / a.column_pitch
            own = _Shared(
                *grad_turn, *grad_shift,
                -wp.dot(g[1], lab[2]), -wp.dot(g[1], lab[3]),
                wp.dot(g[0] + g[1], outward), -wp.dot(g[1], outward),
            )  # fmt: skip
            shared += own
            grad_angle = _torque(lab, g)[2]
            finite &= _write(a, a.out_grad_angles, a.angles_bytes, view, grad_angle)
            for k in range(12):
                value = g[k // 3, k % 3]
                finite &= _write(a, a.out_grad_vectors, a.vectors_bytes, 12 * view + k, value)
            for j in range(a.pose_stride):  # only if each view has its own pose
                finite &= _write(a, a.out_grad_pose, a.pose_bytes, 6 * view + j, own[j])
        for k in range(10):
            shared[k] = block_sum(shared[k])
        if wp.tid() == 0:
            for j in range(6 - a.pose_stride):  # only if one pose serves every view
                finite &= _write(a, a.out_grad_pose, a.pose_bytes, j, shared[j])
            finite &= _write(a, a.out_grad_center, a.center_bytes, 0, shared[6])
            finite &= _write(a, a.out_grad_center_row, a.center_row_bytes, 0, shared[7])
            finite &= _write(a, a.out_grad_source_to_axis, a.source_to_axis_bytes, 0, shared[8])
            address = a.out_grad_source_to_detector
            finite &= _write(a, address, a.source_to_detector_bytes, 0, shared[9])
        raise_flags(a.status, wp.where(finite == 0, GRADIENT_FLAG, 0))

    return geometry_gradients
