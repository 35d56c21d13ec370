"""Forward projection by Joseph's method, for rays in any direction.

A ray's *driving axis* is the axis of the grid that it crosses fastest. The ray is sampled once in
each plane of voxels along that axis, by bilinear interpolation. A *planar* ray stays in the slice
with its detector row's number, so that linear interpolation is enough. An *ordered* vector has its
component along the driving axis first, and the other two in the order x, y, z.

References:
    P. M. Joseph, IEEE Trans. Med. Imaging 1 (1982) 192.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.math.bits import floored, fma, rounded_integer, rounder
from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection.placement import EXTENT
from xraygrad_kernels.projection.ray_table import (
    DIRECTION,
    MOMENT,
    SOURCE,
    at_pixel,
    driving_axis,
    sample_spacing,
    view_row,
)
from xraygrad_kernels.runtime.build import Kernel, arguments, kernel, on_cuda, per_backend
from xraygrad_kernels.runtime.memory import store_float64, storer
from xraygrad_kernels.runtime.reduction import block_size
from xraygrad_kernels.runtime.status import halted, raise_flags

#: The number of samples that are summed in float32 before they join a float64 total.
RUN = wp.constant(8)
#: Sums along a ray: of the samples, of their two derivatives within the plane, and of those two
#: times the plane's distance from the middle one. The projector itself uses only the first.
Sums = wp.types.vector(5, wp.float32)
# table: float32, (views, VIEW_ROWS, 4), which ray_table describes.
# volume: float32, attenuation per unit length, laid out by the three strides.
# projections: float32, (views, rows, columns). The line integrals, or their seed in a VJP.
# partials: float64, (parts, views, rows, columns), or as geometry_gradients describes.
Marching: Any = arguments(
    **EXTENT,
    **dict.fromkeys(("table", "volume", "projections", "partials"), wp.uint64),
    **dict.fromkeys(("x_stride", "y_stride", "z_stride"), wp.int32),  # in elements
    **dict.fromkeys(("dx", "dy", "dz"), wp.float32),  # a voxel's sides, divided by the unit
    unit=wp.float64,  # the length of a voxel's longest side
    parts=wp.int32,  # the number of threads that share a ray, taking its planes in turn
    tile_height=wp.int32,  # the rows in a block's tile of pixels
    tile_width=wp.int32,  # the columns in that tile
    groups=wp.int32,  # the number of blocks that share a view's tiles, in the geometry's VJP
    flag=wp.int32,
)


@wp.struct
class Ray:
    """A ray as Joseph's method follows it through the planes of its driving axis."""

    start: wp.vec2  # the voxel indices at which it crosses the middle plane
    slope: wp.vec2  # the change in those from one plane to the next
    middle: float  # the index of the middle plane
    first: int  # the first plane in which it may touch a voxel
    count: int  # the number of such planes
    size: wp.vec3i  # the volume's size, ordered
    stride: wp.vec3i  # the volume's strides, ordered
    origin: int  # the offset of a planar ray's slice


@wp.func
def ordered(v: Any, axis: int) -> Any:
    """Move a vector's component along ``axis`` to the front."""
    first = wp.where(axis == 0, v[0], wp.where(axis == 1, v[1], v[2]))
    return wp.vector(first, wp.where(axis == 0, v[1], v[0]), wp.where(axis == 2, v[1], v[2]))


@wp.func
def crossing(n: wp.vec3, axis: int) -> wp.vec2:
    """Return where a ray of moment n crosses an axis's middle plane, times d along that axis."""
    moment = ordered(n, axis) * wp.where(axis == 1, -1.0, 1.0)
    return wp.vec2(-moment[2], moment[1])


@wp.func
def thread_pixel(a: Marching, view: int, tile_row: int, tile_column: int, thread: int) -> wp.vec3i:
    """Return a thread's detector row and column, and its part of that pixel's ray.

    The threads are arranged so that neighbours read neighbouring voxels.
    """
    rays = a.tile_height * a.tile_width
    along_ray = a.x_stride == 1 and driving_axis(view_row(a.table, view, DIRECTION)) == 0
    ray = wp.where(along_ray, thread // a.parts, thread % rays)
    part = wp.where(along_ray, thread % a.parts, thread // rays)
    return wp.vec3i(
        tile_row * a.tile_height + ray % a.tile_height,
        tile_column * a.tile_width + ray // a.tile_height,
        part,
    )


class Marcher(NamedTuple):
    """The device functions that follow a ray, which the projector and its derivative share."""

    make_ray: Any
    locate: Any
    interpolate: Any
    is_inside: Any
    sum_run: Any


@cache
def marcher(planar: bool) -> Marcher:
    """Make the functions that follow planar rays, or rays in any direction."""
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
        """Load the four voxels from (i, k) to (i + 1, k + 1) in plane j.

        Voxels outside the grid are 0, as are all four if the plane is not ``live``. ``inside``
        promises that neither happens, which removes the tests.
        """

    @wp.func
    def make_ray(a: Marching, view: int, row: int, d: wp.vec3, n: wp.vec3, axis: int) -> Ray:
        """Make a ``Ray`` from Plücker coordinates, clipped to the volume and to the source."""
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
        """Interpolate at a fraction f into a cell of plane j. Also return both derivatives in f."""
        live = wp.uint32(j - ray.first) < wp.uint32(ray.count)
        v = corners(volume, ray.origin, ray.size, ray.stride, inside, live, j, cell[0], cell[1])
        d_near = v[1] - v[0]
        near = fma(f[0], d_near, v[0])
        if wp.static(planar):
            return wp.vec3(near, d_near, 0.0)
        else:
            d_far = v[3] - v[2]
            rise = fma(f[0], d_far, v[2]) - near
            return wp.vec3(fma(f[1], rise, near), fma(f[1], d_far - d_near, d_near), rise)

    @wp.func(inline=True)
    def locate(ray: Ray, t: float) -> tuple[wp.vec2i, wp.vec2]:
        """Return the cell that the ray meets t planes from the middle, and the fraction into it."""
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
        """Return whether every sample from plane ``first`` to ``last`` has all its voxels."""
        one, _f = locate(ray, float(first) - ray.middle)
        other, _g = locate(ray, float(last) - ray.middle)
        inside = first >= ray.first and last < ray.first + ray.count
        for k in range(wp.static(1 if planar else 2)):
            inside = inside and wp.min(one[k], other[k]) >= 0
            inside = inside and wp.max(one[k], other[k]) < ray.size[k + 1] - 1
        return inside

    @wp.func(inline=True)
    def sum_run(a: Marching, ray: Ray, run: int, inside: bool) -> tuple[Sums, float]:
        """Return the ``Sums`` of the run that starts at this plane, and its least fraction f."""
        s = Sums()
        least = float(1.0)
        for k in range(RUN):
            t = fma(float(k), float(a.parts), float(run) - ray.middle)
            cell, f = locate(ray, t)
            v = interpolate(a.volume, ray, run + k * a.parts, cell, f, inside)
            s = Sums(s[0] + v[0], s[1] + v[1], s[2] + v[2], fma(t, v[1], s[3]), fma(t, v[2], s[4]))
            least = wp.min(least, wp.min(f))
        return s, least

    return Marcher(make_ray, locate, interpolate, is_inside, sum_run)


@cache
def project_kernel(planar: bool, accumulate: bool) -> Kernel:
    """Make the projector, which takes one block for each tile of each view.

    If rays are split into parts, it stores partial sums, and otherwise the projections.
    """
    make_ray, _, _, is_inside, sum_run = marcher(planar)
    store = storer(wp.float32, wp.float64, accumulate)

    @kernel("project_rays", Marching, launch_bounds=(256, 4))
    def march(a: Marching) -> None:
        item = a.first + wp.tid()
        tile = item // block_size()
        tiles_across = (a.columns + a.tile_width - 1) // a.tile_width
        # On CUDA a band of rows goes through every view while its slices are in the cache.
        band = tile // tiles_across
        view = wp.where(on_cuda(), band % a.views, band // a.rows)
        tile_row = wp.where(on_cuda(), band // a.views, band % a.rows)
        pixel = thread_pixel(a, view, tile_row, tile % tiles_across, item % block_size())
        if halted(a.status) or pixel[0] >= a.rows or pixel[1] >= a.columns:
            return
        row = centred(pixel[0], a.rows)
        column = centred(pixel[1], a.columns)
        d = at_pixel(a.table, view, DIRECTION, column, row)
        n = at_pixel(a.table, view, MOMENT, column, row)
        ray = make_ray(a, view, pixel[0], d, n, driving_axis(d))
        total = wp.float64(0)
        for run in range(pixel[2], ray.first + ray.count, RUN * a.parts):
            if run + RUN * a.parts > ray.first:
                if is_inside(ray, run, run + (RUN - 1) * a.parts):
                    sums, _least = sum_run(a, ray, run, True)
                else:
                    sums, _least = sum_run(a, ray, run, False)
                total += wp.float64(sums[0])
        total *= wp.float64(sample_spacing(d, wp.vec3(a.dx, a.dy, a.dz))) * a.unit
        at = wp.int64((view * a.rows + pixel[0]) * a.columns + pixel[1])
        if a.parts > 1:
            store_float64(a.partials, at + wp.int64(pixel[2] * a.views * a.rows * a.columns), total)
        else:
            raise_flags(a.status, wp.where(store(a.projections, at, total), 0, a.flag))

    return march
