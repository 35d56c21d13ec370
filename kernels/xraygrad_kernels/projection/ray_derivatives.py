"""The derivatives of one ray's line integral, from which both the VJP and the JVP are made.

They are taken in the ray's direction d, its moment n and its source (see ``ray_table``), and are
the three rows of a matrix. At a kink the derivative is the mean of those on either side.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection.ray_march import (
    RUN,
    Marching,
    crossing,
    marcher,
    ordered,
    unordered,
)
from xraygrad_kernels.projection.ray_table import (
    DIRECTION,
    MOMENT,
    SOURCE,
    driving_axis,
    sample_spacing,
    table_access,
)
from xraygrad_kernels.runtime.build import DType

_Totals = wp.types.vector(5, wp.float64)


class Differentiator(NamedTuple):
    """The device functions that differentiate a ray, in one float type."""

    axis_choices: Any
    nudged: Any
    source_weight: Any
    add_derivatives: Any
    differentiate_ray: Any
    ray_derivatives: Any
    ray_tangents: Any


@cache
def differentiator(planar: bool, real: DType) -> Differentiator:
    """Make the functions for planar rays, or for rays in any direction."""
    march = marcher(planar, real)
    Ray, Sums, sides_of, make_ray = march.Ray, march.Sums, march.sides_of, march.make_ray
    ahead_of_source, only_plane, locate = march.ahead_of_source, march.only_plane, march.locate
    interpolate, sum_run = march.interpolate, march.sum_run
    _, _, view_row, at_pixel = table_access(real)
    Pair, Vector = wp.types.vector(2, real), wp.types.vector(3, real)
    Matrix = wp.types.matrix((3, 3), real)
    # The rounding of a position for each voxel of the grid's width, and that of a direction.
    rounding, tie = (6.0e-8, 2.0e-7) if real is wp.float32 else (4.0e-16, 2.0e-15)

    @wp.func
    def axis_choices(d: Vector, axis: int) -> int:
        """Return 2 for a ray at 45°, on the kink between driving along x and along y, or else 1."""
        return wp.where(axis < 2 and wp.abs(wp.abs(d[0]) - wp.abs(d[1])) < real(tie), 2, 1)

    @wp.func
    def nudged(exact: Ray) -> tuple[Ray, real]:
        """Move a ray so that a sample on a cell's edge, to within rounding, is in the upper cell.

        Also return the fraction of a cell below which a sample is then on the edge.
        """
        nudge = real(rounding) * real(wp.max(wp.max(exact.size), 32))
        ray = exact
        ray.start = exact.start + Pair(nudge)
        return ray, real(2) * nudge

    @wp.func
    def source_weight(ray: Ray, t: real, on_edge: real) -> tuple[real, real]:
        """Return the part of a sample that is ahead of the source, and its derivative in that."""
        ahead = ahead_of_source(ray, t)
        margin = wp.min(ahead, real(1) - ahead)
        slope = wp.where(margin > on_edge, 1.0, wp.where(margin > -on_edge, 0.5, 0.0))
        return wp.clamp(ahead, real(0), real(1)), -ray.sense * real(slope)

    @wp.func
    def half_jump(a: Marching, ray: Ray, j: int, on_edge: real) -> Vector:
        """Return what takes a sample's slopes from those of its cell to the mean across an edge."""
        cell, f = locate(ray, real(j) - ray.middle)
        edge = wp.vec2i(int(f[0] < on_edge), int(f[1] < on_edge))
        before = interpolate(a.volume, ray, j, cell - edge, f + Pair(edge), False)
        jump = real(0.5) * (before - interpolate(a.volume, ray, j, cell, f, False))
        return wp.cw_mul(jump, Vector(real(0), real(edge[0]), real(edge[1])))

    @wp.func
    def sums_along(a: Marching, exact: Ray, part: int) -> tuple[Sums, real]:
        """Return the ``Sums`` of a thread's part of a ray, and the first's slope in the source."""
        ray, on_edge = nudged(exact)
        totals = _Totals()
        per_source = real(0)
        for j in range(ray.near[0] + part, ray.near[1], a.parts):
            plane = only_plane(ray, j)
            t = real(j) - ray.middle
            cell, f = locate(ray, t)
            v = interpolate(a.volume, plane, j, cell, f, False) + half_jump(a, plane, j, on_edge)
            weight, slope = source_weight(ray, t, on_edge)
            per_source += slope * v[0]
            weight = wp.where(weight < real(1), weight, real(0))  # whole planes are summed below
            totals += _Totals(Sums(v[0], v[1], v[2], t * v[1], t * v[2]) * weight)
        for run in range(part, ray.first + ray.count, RUN * a.parts):
            if run + RUN * a.parts > ray.first:
                s, least = sum_run(a, ray, run, False)
                kinks = wp.where(least < on_edge, RUN, 0)
                for k in range(run, run + kinks * a.parts, a.parts):
                    jump = half_jump(a, ray, k, on_edge)
                    lever = real(k) - ray.middle
                    s += Sums(real(0), jump[1], jump[2], lever * jump[1], lever * jump[2])
                totals += _Totals(s)
        return Sums(totals), per_source

    @wp.func
    def add_derivatives(
        before: Matrix, s: Sums, per_source: real, d: Vector, n: Vector, axis: int, sides: Vector
    ) -> Matrix:
        """Add the derivatives that follow from a ray's sums, over the spacing of its samples."""
        zero = real(0)
        along = ordered(d, axis)
        start = crossing(n, axis)
        rate = real(1) / along[0]  # the change in the ray's parameter from plane to plane
        weighted = s[1] * start[0] + s[2] * start[1] + s[3] * along[1] + s[4] * along[2]
        scaled_d = wp.cw_mul(d, sides)
        # d moves the samples, and also changes their spacing.
        grad_d = before[0] + unordered(Vector(-s[0] - weighted * rate, s[3], s[4]) * rate, axis)
        grad_d += wp.cw_mul(scaled_d, sides) * (s[0] / wp.length_sq(scaled_d))
        grad_n = unordered(Vector(zero, s[2], -s[1]) * wp.where(axis == 1, -rate, rate), axis)
        grad_source = unordered(Vector(per_source, zero, zero), axis)
        return wp.matrix_from_rows(grad_d, before[1] + grad_n, before[2] + grad_source)

    @wp.func
    def differentiate_ray(
        a: Marching, pixel: wp.vec3i, d: Vector, n: Vector, source: Vector
    ) -> Matrix:
        """Return the derivatives of one thread's part of a line integral, over the unit."""
        axis = driving_axis(d)
        choices = axis_choices(d, axis)
        total = Matrix()
        for _choice in range(choices):
            s, per_source = sums_along(a, make_ray(a, pixel[0], d, n, source, axis), pixel[2])
            total = add_derivatives(total, s, per_source, d, n, axis, sides_of(a))
            axis = 1 - axis
        return total * (sample_spacing(d, sides_of(a)) / real(choices))

    @wp.func
    def ray_derivatives(a: Marching, view: int, pixel: wp.vec3i) -> Matrix:
        """Differentiate the ray of a pixel in the table."""
        row = centred(pixel[0], a.rows)
        column = centred(pixel[1], a.columns)
        d = at_pixel(a.table, view, DIRECTION, column, row)
        n = at_pixel(a.table, view, MOMENT, column, row)
        return differentiate_ray(a, pixel, d, n, view_row(a.table, view, SOURCE))

    @wp.func
    def ray_tangents(a: Marching, view: int, column: float, row: float) -> Matrix:
        """Return the tangents of a pixel's ray. It is counted from the detector's middle."""
        d = at_pixel(a.tangents, view, DIRECTION, column, row)
        n = at_pixel(a.tangents, view, MOMENT, column, row)
        return wp.matrix_from_rows(d, n, view_row(a.tangents, view, SOURCE))

    return Differentiator(
        axis_choices, nudged, source_weight, add_derivatives, differentiate_ray, ray_derivatives,
        ray_tangents,
    )  # fmt: skip
