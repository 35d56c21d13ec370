"""The JVP of Joseph's projector in the geometry and the pose: ``geometry_gradients`` transposed.

The first kernel takes the parameters' tangents to those of the ray table. The second takes those to
each ray's line integral. ``ray_gather`` does the same for backprojection.
"""

from functools import cache

import warp as wp

from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection import placement
from xraygrad_kernels.projection.placement import Placing
from xraygrad_kernels.projection.ray_derivatives import differentiator
from xraygrad_kernels.projection.ray_march import Marching, pixels_kernel
from xraygrad_kernels.projection.ray_table import (
    DIRECTION,
    MOMENT,
    SOURCE,
    VIEW_ROWS,
    table_access,
)
from xraygrad_kernels.runtime.build import DType, Kernel, kernel


@cache
def table_tangents_kernel(real: DType) -> Kernel:
    """Make the kernel that writes the tangents of d, n and the source, laid out as the table is.

    A thread takes one view of one pose. Scaling d and n together leaves a ray as it is, so the
    table's scale counts as a constant.
    """
    store_row = table_access(real).store_row

    @kernel("view_tangents", Placing, launch_bounds=256)
    def view_tangents(a: Placing) -> None:
        index = a.first + wp.tid()
        if index >= a.items:
            return
        zero = wp.float64(0)
        cone = placement.is_cone(a)
        view = index % a.views
        rotation, jacobian, shift = placement.pose_of(a, view, index // a.views)
        d_turn, d_shift = placement.pose_tangents(a, view, index // a.views)
        lab = placement.lab_vectors(a, view)
        moved = placement.shifted(a, lab, shift)
        # Moving the volume is the same as moving the source and the detector the other way.
        d_moved = placement.shifted(a, placement.lab_tangents(a, view, lab), d_shift)
        d_moved -= placement.turned(moved, jacobian * d_turn)
        to_grid = rotation * placement.per_voxel(a)
        v = moved * to_grid
        dv = d_moved * to_grid
        length = wp.length(cone * v[1] - v[0])
        at = index * VIEW_ROWS
        for k in range(3):
            direction = wp.where(k == 0, cone * dv[1] - dv[0], cone * dv[k + 1])
            moment = wp.cross(dv[0], v[k + 1]) + wp.cross(v[0], dv[k + 1])
            store_row(a.table, at + DIRECTION + k, direction / length, zero)
            store_row(a.table, at + MOMENT + k, moment / length, zero)
        store_row(a.table, at + SOURCE, cone * dv[0], zero)

    return view_tangents


@cache
def project_tangents_kernel(planar: bool, real: DType) -> Kernel:
    """Make the kernel that writes the tangent of each line integral."""
    *_, ray_derivatives, ray_tangents = differentiator(planar, real)

    @wp.func
    def tangent(a: Marching, view: int, pixel: wp.vec3i) -> wp.float64:
        derivatives = ray_derivatives(a, view, pixel)
        tangents = ray_tangents(a, view, centred(pixel[1], a.columns), centred(pixel[0], a.rows))
        return wp.ddot(wp.mat33d(derivatives), wp.mat33d(tangents)) * a.unit

    blocks = 2 if real is wp.float32 else 1
    return pixels_kernel(tangent, planar, accumulate=False, batched=True, real=real, blocks=blocks)
