"""Joseph's projector for rays in any direction.

A ray steps from plane to plane along the axis that it crosses fastest, and interpolates between
four voxels in each. Vectors are *ordered* with that axis first, and otherwise z last. *Planar* rays
stay in the slice of their row's number, and so need two voxels.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.math.bits import floored, fma, rounded_integer, rounder
from xraygrad_kernels.projection.placement import EXTENT, centred
from xraygrad_kernels.projection.ray_table import (
    DIRECTION,
    MOMENT,
    SOURCE,
    at_pixel,
    fastest_axis,
    step_length,
    view_row,
)
from xraygrad_kernels.runtime.build import Kernel, arguments, kernel, on_cuda, per_backend
from xraygrad_kernels.runtime.memory import storer
from xraygrad_kernels.runtime.reduction import block_size
from xraygrad_kernels.runtime.status import halted, raise_flags

#: Steps that are summed in float32 before they join a float64 total.
RUN = wp.constant(8)
_store_wide = storer(wp.float64, wp.float64, False)
Sums = wp.types.vector(5, wp.float32)
Marching: Any = arguments(
    **EXTENT,
    **dict.fromkeys(("table", "volume", "projections", "partials"), wp.uint64),
    **dict.fromkeys(("x_stride", "y_stride", "z_stride"), wp.int32),
    **dict.fromkeys(("dx", "dy", "dz"), wp.float32),  # in units of
    unit=wp.float64,
    parts=wp.int32,  # threads that share a ray, by taking its steps in turn
    tall=wp.int32,  # a block's tile of pixels
    wide=wp.int32,
    groups=wp.int32,  # blocks that share a view's tiles
    flag=wp.int32,
)


@wp.struct
class Ray:
    start: wp.vec2  # where it crosses the grid's middle plane
    slope: wp.vec2
    middle: float
    first: int  # the steps that may meet a voxel
    count: int
    size: wp.vec3i
    stride: wp.vec3i
    origin: int


@wp.func
def ordered(v: Any, axis: int) -> Any:
    first = wp.where(axis == 0, v[0], wp.where(axis == 1, v[1], v[2]))
    return wp.vector(first, wp.where(axis == 0, v[1], v[0]), wp.where(axis == 2, v[1], v[2]))


@wp.func
def crossing(n: wp.vec3, axis: int) -> wp.vec2:
    """Where a ray crosses the middle plane of an axis, times its speed along that axis."""
    moment = ordered(n, axis) * wp.where(axis == 1, -1.0, 1.0)
    return wp.vec2(-moment[2], moment[1])


@wp.func
def thread_place(a: Marching, view: int, down: int, along: int, thread: int) -> wp.vec3i:
    """A thread's row, column and part. Neighbouring threads get neighbouring voxels."""
    rays = a.tall * a.wide
    by_step = a.x_stride == 1 and fastest_axis(view_row(a.table, view, DIRECTION)) == 0
    ray = wp.where(by_step, thread // a.parts, thread % rays)
    part = wp.where(by_step, thread % a.parts, thread // rays)
    return wp.vec3i(down * a.tall + ray % a.tall, along * a.wide + ray // a.tall, part)


class Marcher(NamedTuple):
    aim: Any
    locate: Any
    interpolate: Any
    is_inside: Any
    add_up: Any


@cache
def marcher(planar: bool) -> Marcher:
    fetch = per_backend("return __ldg(v + k);", "return v[k];")
    above = "0.f, 0.f" if planar else "get(i0 & k1, at + s[2]), get(i1 & k1, at + s[1] + s[2])"

    @wp.func_native(f"""
        using U = unsigned;
        const float* v = (const float*)volume;
        auto get = [&](bool there, U k) {{ if (!(inside || there)) return 0.f; {fetch} }};
        const U s[] = {{U(stride.c[0]), U(stride.c[1]), U(stride.c[2])}};
        const U at = U(origin) + U(j) * s[0] + U(i) * s[1] + U(k) * s[2];
        const bool i0 = live & (U(i) < U(size.c[1])), i1 = live & (U(i) + 1 < U(size.c[1]));
        const bool k0 = {int(planar)} | (U(k) < U(size.c[2])), k1 = U(k) + 1 < U(size.c[2]);
        return {{get(i0 & k0, at), get(i1 & k0, at + s[1]), {above}}};
    """)
    def corners(
        volume: wp.uint64,
        origin: int,
        size: wp.vec3i,
        stride: wp.vec3i,
        inside: bool,
        live: bool,
        j: int,
        i: int,
        k: int,
    ) -> wp.vec4:
        """Four neighbours in plane j. Unless all are known to be inside, those outside are 0."""

    @wp.func
    def aim(a: Marching, view: int, row: int, d: wp.vec3, n: wp.vec3, axis: int) -> Ray:
        ray = Ray()
        ray.size = ordered(wp.vec3i(a.nx, a.ny, a.nz), axis)
        ray.stride = ordered(wp.vec3i(a.x_stride, a.y_stride, a.z_stride), axis)
        ray.origin = wp.where(planar, row * a.z_stride, 0)
        ray.middle = -centred(0, ray.size[0])
        along = ordered(d, axis)
        middles = -wp.vec2(centred(0, ray.size[1]), centred(0, ray.size[2]))
        offset = crossing(n, axis) / along[0]
        ray.start = offset + middles
        ray.slope = wp.vec2(along[1], along[2]) / along[0]
        low = -ray.middle
        high = ray.middle
        for k in range(wp.static(1 if planar else 2)):
            enters = (-middles[k] - 1.5 - offset[k]) / ray.slope[k]
            leaves = (middles[k] + 1.5 - offset[k]) / ray.slope[k]
            low = wp.max(low, wp.min(enters, leaves))
            high = wp.min(high, wp.max(enters, leaves))
        first = wp.ceil(low + ray.middle)
        last = wp.floor(high + ray.middle)
        source = ordered(view_row(a.table, view, SOURCE), axis)[0]
        nearest = wp.rint(source + ray.middle)  # nothing behind the source counts
        if along[0] > 0.0:
            first = wp.max(first, nearest + float(nearest - ray.middle <= source))
        else:
            last = wp.min(last, nearest - float(nearest - ray.middle >= source))
        if first <= last and first >= 0.0 and last < float(ray.size[0]):
            ray.first = int(first)
            ray.count = int(last - first) + 1
        return ray

    # region book:march
    @wp.func(inline=True)
    def interpolate(
        volume: wp.uint64, ray: Ray, j: int, cell: wp.vec2i, f: wp.vec2, inside: bool
    ) -> wp.vec3:
        """The value at a fraction f into a cell of plane j, and its slope along each side."""
        live = wp.uint32(j - ray.first) < wp.uint32(ray.count)
        v = corners(volume, ray.origin, ray.size, ray.stride, inside, live, j, cell[0], cell[1])
        near_slope = v[1] - v[0]
        near = fma(f[0], near_slope, v[0])
        if wp.static(planar):
            return wp.vec3(near, near_slope, 0.0)
        else:
            far_slope = v[3] - v[2]
            rise = fma(f[0], far_slope, v[2]) - near
            return wp.vec3(
                fma(f[1], rise, near), fma(f[1], far_slope - near_slope, near_slope), rise
            )

    @wp.func(inline=True)
    def locate(ray: Ray, t: float) -> tuple[wp.vec2i, wp.vec2]:
        """The cell that the ray meets t planes from the middle one, and the fraction into it."""
        cell = wp.vec2i()
        f = wp.vec2(0.5)
        for k in range(wp.static(1 if planar else 2)):
            position = fma(t, ray.slope[k], ray.start[k])
            whole = floored(position)
            cell[k] = rounded_integer(whole)
            f[k] = position - (whole - rounder(whole))
        return cell, f
        # endregion book:march

    @wp.func(inline=True)
    def is_inside(ray: Ray, first: int, last: int) -> bool:
        """Whether these steps, and so all between, have all their neighbours in the grid."""
        one, _f = locate(ray, float(first) - ray.middle)
        other, _g = locate(ray, float(last) - ray.middle)
        inside = first >= ray.first and last < ray.first + ray.count
        for k in range(wp.static(1 if planar else 2)):
            inside = (
                inside
                and wp.min(one[k], other[k]) >= 0
                and wp.max(one[k], other[k]) < ray.size[k + 1] - 1
            )
        return inside

    @wp.func(inline=True)
    def add_up(a: Marching, ray: Ray, run: int, inside: bool) -> tuple[Sums, float]:
        """Over a run: the sums of the value, of its two slopes, and of each slope times the
        plane's position; and the least fraction into a cell."""
        s = Sums()
        least = float(1.0)
        for k in range(RUN):
            t = fma(float(k), float(a.parts), float(run) - ray.middle)
            cell, f = locate(ray, t)
            v = interpolate(a.volume, ray, run + k * a.parts, cell, f, inside)
            s = Sums(s[0] + v[0], s[1] + v[1], s[2] + v[2], fma(t, v[1], s[3]), fma(t, v[2], s[4]))
            least = wp.min(least, wp.min(f))
        return s, least

    return Marcher(aim, locate, interpolate, is_inside, add_up)


@cache
def project_kernel(planar: bool, accumulate: bool) -> Kernel:
    """A block for each tile of each view. Rays in several parts go to ``partials``, part first."""
    aim, _, _, is_inside, add_up = marcher(planar)
    store = storer(wp.float32, wp.float64, accumulate)

    @kernel("march", Marching, launch_bounds=(256, 4))
    def march(a: Marching) -> None:
        item = a.first + wp.tid()
        tile = item // block_size()
        across = (a.columns + a.wide - 1) // a.wide
        # On CUDA a band of rows goes through every view while its slices are in the cache.
        view = wp.where(on_cuda(), tile // across % a.views, tile // across // a.rows)
        down = wp.where(on_cuda(), tile // across // a.views, tile // across % a.rows)
        place = thread_place(a, view, down, tile % across, item % block_size())
        if halted(a.status) or place[0] >= a.rows or place[1] >= a.columns:
            return
        row = centred(place[0], a.rows)
        column = centred(place[1], a.columns)
        d = at_pixel(a.table, view, DIRECTION, column, row)
        n = at_pixel(a.table, view, MOMENT, column, row)
        ray = aim(a, view, place[0], d, n, fastest_axis(d))
        total = wp.float64(0)
        for run in range(place[2], ray.first + ray.count, RUN * a.parts):
            if run + RUN * a.parts > ray.first:
                if is_inside(ray, run, run + (RUN - 1) * a.parts):
                    sums, _least = add_up(a, ray, run, True)
                else:
                    sums, _least = add_up(a, ray, run, False)
                total += wp.float64(sums[0])
        total *= wp.float64(step_length(d, wp.vec3(a.dx, a.dy, a.dz))) * a.unit
        at = wp.int64((view * a.rows + place[0]) * a.columns + place[1])
        if a.parts > 1:
            _store_wide(a.partials, at + wp.int64(place[2] * a.views * a.rows * a.columns), total)
        else:
            raise_flags(a.status, wp.where(store(a.projections, at, total), 0, a.flag))

    return march
