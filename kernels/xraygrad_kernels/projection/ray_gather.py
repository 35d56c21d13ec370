"""Backprojection that finds each weight by the projector's own arithmetic, in either float type.

It is slower than ``ray_adjoint``, and serves for float64. It also gives backprojection's JVP in the
geometry and the pose, for which it gathers the weights' tangents. There it must agree with the
projector on which samples lie on a kink, and so must round as that does.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection.ray_adjoint import excluded_axes, footprint_range
from xraygrad_kernels.projection.ray_derivatives import differentiator
from xraygrad_kernels.projection.ray_march import Marching, element_selector, marcher, ordered
from xraygrad_kernels.projection.ray_table import (
    CAMERA,
    DIRECTION,
    MOMENT,
    SOURCE,
    VIEW_ROWS,
    driving_axis,
    sample_spacing,
    table_access,
)
from xraygrad_kernels.runtime.build import DType, Kernel, Real, kernel
from xraygrad_kernels.runtime.memory import loader, storer
from xraygrad_kernels.runtime.status import halted, raise_flags


@wp.func
def _hat(offset: int, f: Real) -> Real:
    """Return the weight of the voxel that lies this many past the start of a sample's cell."""
    return wp.where(offset == 0, type(f)(1) - f, wp.where(offset == 1, f, type(f)(0)))


@wp.func
def _hat_slope(offset: int, on_edge: bool) -> float:
    """Return the derivative of that weight. On the cell's edge it is the mean of both sides'."""
    if on_edge:
        return wp.where(offset == -1, -0.5, wp.where(offset == 1, 0.5, 0.0))
    return wp.where(offset == 0, -1.0, wp.where(offset == 1, 1.0, 0.0))


@cache
def _weigher(planar: bool, real: DType, tangent: bool) -> Any:
    """Make the function for a voxel's weight in a pixel's ray, over the unit, or its tangent."""
    march, at_pixel = marcher(planar, real), table_access(real).at_pixel
    Sums, sides_of, make_ray, locate = march.Sums, march.sides_of, march.make_ray, march.locate
    axis_choices, nudged, source_weight, add_derivatives, _, ray_tangents = differentiator(
        planar, real
    )
    Matrix = wp.types.matrix((3, 3), real)

    @wp.func
    def weigh(a: Marching, view: int, row: int, column: int, voxel: wp.vec3i) -> real:
        r = centred(row, a.rows)
        c = centred(column, a.columns)
        d = at_pixel(a.table, view, DIRECTION, c, r)
        n = at_pixel(a.table, view, MOMENT, c, r)
        axis = driving_axis(d)
        choices = wp.where(tangent, axis_choices(d, axis), 1)
        weight = real(0)
        derivatives = Matrix()
        for _choice in range(choices):
            ray = make_ray(a, view, row, d, n, axis)
            on_edge = real(0)
            if wp.static(tangent):
                ray, on_edge = nudged(ray)
            at = ordered(voxel, axis)
            t = real(at[0]) - ray.middle
            cell, f = locate(ray, t)
            offset = wp.vec2i(at[1], at[2]) - cell
            across = _hat(offset[0], f[0])
            up = wp.where(planar, real(1), _hat(offset[1], f[1]))
            ahead, per_source = source_weight(ray, t, on_edge)
            weight = across * up * ahead
            if wp.static(tangent):
                d_across = real(_hat_slope(offset[0], f[0] < on_edge)) * up * ahead
                d_up = real(wp.where(planar, 0.0, _hat_slope(offset[1], f[1] < on_edge)))
                d_up *= across * ahead
                s = Sums(weight, d_across, d_up, t * d_across, t * d_up)
                derivatives = add_derivatives(
                    derivatives, s, per_source * across * up, d, n, axis, sides_of(a)
                )
            axis = 1 - axis
        if wp.static(tangent):
            weight = wp.ddot(derivatives, ray_tangents(a, view, c, r)) / real(choices)
        return weight * sample_spacing(d, sides_of(a))

    return weigh


@cache
def gather_kernel(planar: bool, accumulate: bool, real: DType, tangent: bool) -> Kernel:
    """Make the backprojector, or its tangent, which takes one thread for each voxel."""
    load_row, _, view_row, _ = table_access(real)
    weigh, select = _weigher(planar, real, tangent), element_selector(batched=True)
    load, store = loader(real), storer(real, wp.float64, accumulate)

    @wp.func
    def camera(a: Marching, view: int, k: int, q: wp.vec3) -> tuple[float, wp.vec3]:
        """Apply row k of a view's projection matrix to q. Also return the change across a voxel.

        The voxel is widened, so that rounding leaves out no ray that is on the edge of its reach.
        """
        c = wp.vec4(load_row(a.table, view * VIEW_ROWS + CAMERA + k))
        gradient = wp.vec3(c[0], c[1], c[2])
        width = 1.01 + 1.0e-6 * float(wp.max(wp.vec3i(a.nx, a.ny, a.nz)))
        return wp.dot(gradient, q) + c[3], gradient * width

    @kernel("gather_rays", Marching, launch_bounds=256)
    def gather(batch: Marching) -> None:
        if batch.first + wp.tid() >= batch.items or halted(batch.status):
            return
        a, item = select(batch, batch.first + wp.tid())
        voxel = wp.vec3i(item % a.nx, item // a.nx % a.ny, item // a.nx // a.ny)
        q = wp.vec3(centred(voxel[0], a.nx), centred(voxel[1], a.ny), centred(voxel[2], a.nz))
        total = wp.float64(0)
        for view in range(a.views):
            u, grad_u = camera(a, view, 0, q)
            v, grad_v = camera(a, view, 1, q)
            w, grad_w = camera(a, view, 2, q)
            excluded = excluded_axes(q - wp.vec3(view_row(a.table, view, SOURCE)))
            columns = footprint_range(u, grad_u, w, grad_w, excluded, a.columns)
            rows = wp.vec2i(voxel[2])
            if wp.static(not planar):
                rows = footprint_range(v, grad_v, w, grad_w, excluded, a.rows)
            for row in range(rows[0], rows[1] + 1):
                for column in range(columns[0], columns[1] + 1):
                    value = load(
                        a.projections, wp.int64((view * a.rows + row) * a.columns + column)
                    )
                    total += wp.float64(weigh(a, view, row, column, voxel)) * wp.float64(value)
            total += wp.float64(w - w)  # 0, or NaN for a degenerate view
        raise_flags(a.status, wp.where(store(a.volume, wp.int64(item), total * a.unit), 0, a.flag))

    return gather
