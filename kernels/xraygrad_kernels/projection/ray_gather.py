"""Backprojection that finds each weight by the projector's own arithmetic, in either float type.

It is slower than ``upright_adjoint`` and ``tilted_adjoint``, and serves for float64. It also gives
backprojection's JVP in the geometry and the pose, for which it gathers the weights' tangents. There
it must agree with the projector on which samples lie on a kink, and so must round as that does.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection.footprints import excluded_axes, footprint_range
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
def voxel_weigher(planar: bool, real: DType, tangent: bool) -> Any:
    """Make the function for a voxel's weight in a ray's sample, or for the tangent of that.

    The weight is still to be multiplied by the spacing of the samples.
    """
    march, derive = marcher(planar, real), differentiator(planar, real)
    Ray, Sums, sides_of, locate = march.Ray, march.Sums, march.sides_of, march.locate
    nudged, source_weight = derive.nudged, derive.source_weight
    add_derivatives = derive.add_derivatives
    Vector, Matrix = wp.types.vector(3, real), wp.types.matrix((3, 3), real)

    @wp.func
    def weigh_voxel(
        a: Marching, exact: Ray, d: Vector, n: Vector, tangents: Matrix, axis: int, at: wp.vec3i
    ) -> real:
        """Weigh the voxel whose ordered indices are ``at``."""
        ray = exact
        on_edge = real(0)
        if wp.static(tangent):
            ray, on_edge = nudged(exact)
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
            per_source *= across * up
            derivatives = add_derivatives(Matrix(), s, per_source, d, n, axis, sides_of(a))
            weight = wp.ddot(derivatives, tangents)
        return weight

    return weigh_voxel


@cache
def _weigher(planar: bool, real: DType, tangent: bool) -> Any:
    """Make the function for a voxel's weight in a pixel's ray, over the unit, or its tangent."""
    march, derive = marcher(planar, real), differentiator(planar, real)
    sides_of, make_ray = march.sides_of, march.make_ray
    axis_choices, ray_tangents = derive.axis_choices, derive.ray_tangents
    _, _, view_row, at_pixel = table_access(real)
    weigh_voxel, Matrix = voxel_weigher(planar, real, tangent), wp.types.matrix((3, 3), real)

    @wp.func
    def weigh(a: Marching, view: int, row: int, column: int, voxel: wp.vec3i) -> real:
        r = centred(row, a.rows)
        c = centred(column, a.columns)
        d = at_pixel(a.table, view, DIRECTION, c, r)
        n = at_pixel(a.table, view, MOMENT, c, r)
        axis = driving_axis(d)
        choices = wp.where(tangent, axis_choices(d, axis), 1)
        tangents = Matrix()
        if wp.static(tangent):
            tangents = ray_tangents(a, view, c, r)
        weight = real(0)
        for _choice in range(choices):
            ray = make_ray(a, row, d, n, view_row(a.table, view, SOURCE), axis)
            weight += weigh_voxel(a, ray, d, n, tangents, axis, ordered(voxel, axis))
            axis = 1 - axis
        return weight / real(choices) * sample_spacing(d, sides_of(a))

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
            excluded = excluded_axes(q - wp.vec3(view_row(a.table, view, SOURCE)), 2.0)
            columns = footprint_range(u, grad_u, w, grad_w, excluded, a.columns, 0.0)
            rows = wp.vec2i(voxel[2])
            if wp.static(not planar):
                rows = footprint_range(v, grad_v, w, grad_w, excluded, a.rows, 0.0)
            for row in range(rows[0], rows[1] + 1):
                for column in range(columns[0], columns[1] + 1):
                    value = load(
                        a.projections, wp.int64((view * a.rows + row) * a.columns + column)
                    )
                    total += wp.float64(weigh(a, view, row, column, voxel)) * wp.float64(value)
            total += wp.float64(w - w)  # 0, or NaN for a degenerate view
        raise_flags(a.status, wp.where(store(a.volume, wp.int64(item), total * a.unit), 0, a.flag))

    return gather
