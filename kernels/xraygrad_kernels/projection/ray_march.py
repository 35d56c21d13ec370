"""Forward projection by Joseph's method, for rays in any direction.

A ray's *driving axis* is the axis of the grid that it crosses fastest. The ray is sampled once in
each plane of voxels along that axis, by bilinear interpolation. A *planar* ray stays in the slice
with its detector row's number, so that linear interpolation is enough. An *ordered* vector has its
component along the driving axis first, and the other two in the order x, y, z.

A sample stands for the ray from half a plane before it to half a plane after. It is weighted by the
part of that which lies ahead of the source, so a line integral is continuous in the source's place.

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
    any_tilted,
    driving_axis,
    sample_spacing,
    table_access,
)
from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel, on_cuda, per_backend
from xraygrad_kernels.runtime.memory import store_float64, storer
from xraygrad_kernels.runtime.reduction import block_size
from xraygrad_kernels.runtime.status import halted, raise_flags

#: The number of samples that are summed in the volume's type before they join a float64 total.
RUN = wp.constant(8)
#: The arrays of which each element of a batch may have its own.
_ARRAYS = ("table", "tangents", "tilted_views", "volume", "projections", "partials")
#: The arrays that place listed rays, which have no table. See ``placement`` and ``listed_rays``.
LISTED = ("origins", "directions", "pose")
# All but the partials have the volume's float type.
# table: (views, VIEW_ROWS, 4), which ray_table describes. tangents: its tangent, in a JVP.
# tilted_views: float64, (1,). If it is given, upright views are left to another kernel.
# volume: attenuation per unit length, laid out by the three strides.
# projections: (views, rows, columns). The line integrals, or their seed in a VJP.
# partials: float64, (parts, batch, views, rows, columns), or as geometry_gradients describes.
Marching: Any = arguments(
    **EXTENT,
    **dict.fromkeys(_ARRAYS, wp.uint64),
    # The bytes from one element of the batch to the next, or 0 for an array that they share.
    **{f"{name}_step": wp.uint64 for name in _ARRAYS},
    element_items=wp.int32,  # the work items that one element of the batch takes
    element=wp.int32,  # which element this is; ``element_selector`` sets it
    **{prefix + name: wp.uint64 for name in LISTED for prefix in ("", "tangent_", "out_grad_")},
    **{f"{name}_bytes": wp.int32 for name in LISTED},
    **dict.fromkeys(("pose_stride", "pose_size"), wp.int32),
    partials_stride=wp.int64,  # the distance along the first axis of the partials, in elements
    **dict.fromkeys(("x_stride", "y_stride", "z_stride"), wp.int32),  # in elements
    **dict.fromkeys(("dx", "dy", "dz"), wp.float64),  # a voxel's sides, divided by the unit
    unit=wp.float64,  # the length of a voxel's longest side
    parts=wp.int32,  # the number of threads that share a ray, taking its planes in turn
    tile_height=wp.int32,  # the rows in a block's tile of pixels
    tile_width=wp.int32,  # the columns in that tile
    tile_views=wp.int32,  # the views in that tile, which is 1 except for upright views
    bands=wp.int32,  # the number of tiles down a view
    view_group=wp.int32,  # the number of neighbouring blocks that take one tile of adjacent views
    sum_bits=wp.int32,  # in ``ray_scatter``, a voxel has at most 2 to this power of terms
    groups=wp.int32,  # the number of blocks that share a view's tiles, in the geometry's VJP
    flag=wp.int32,
)


@cache
def element_selector(batched: bool) -> Any:
    """Make the function that takes a work item of a batch to that of one of its elements."""

    @wp.func(inline=True)
    def select(batch: Marching, item: int) -> tuple[Marching, int]:
        """Return the arguments of the item's element of the batch, and its number within that."""
        if wp.static(batched):
            element = wp.uint64(item // batch.element_items)
            a = batch
            a.element = int(element)
            a.tilted_views = batch.tilted_views + element * batch.tilted_views_step
            a.table = batch.table + element * batch.table_step
            a.tangents = batch.tangents + element * batch.tangents_step
            a.volume = batch.volume + element * batch.volume_step
            a.projections = batch.projections + element * batch.projections_step
            a.partials = batch.partials + element * batch.partials_step
            return a, item % batch.element_items
        else:
            return batch, item

    return select


@wp.func
def ordered(v: Any, axis: int) -> Any:
    """Move a vector's component along ``axis`` to the front."""
    first = wp.where(axis == 0, v[0], wp.where(axis == 1, v[1], v[2]))
    return wp.vector(first, wp.where(axis == 0, v[1], v[0]), wp.where(axis == 2, v[1], v[2]))


@wp.func
def unordered(v: Any, axis: int) -> Any:
    """Undo ``ordered``: move a vector's first component back to position ``axis``."""
    y = wp.where(axis == 0, v[1], wp.where(axis == 1, v[0], v[2]))
    return wp.vector(wp.where(axis == 0, v[0], v[1]), y, wp.where(axis == 2, v[0], v[2]))


@wp.func
def block_tile(a: Marching, block: int) -> tuple[int, int, int]:
    """Return the place of a block's tile among the views, down the detector and across it.

    On CUDA a band of rows goes through every view while its slices are in the cache, and blocks
    that start together follow nearly the same rays. The views may be past the last.
    """
    across = (a.columns + a.tile_width - 1) // a.tile_width
    groups = (a.views - 1) // (a.tile_views * a.view_group) + 1
    strip = block // a.view_group // across
    group = wp.where(on_cuda(), strip % groups, strip // a.bands)
    band = wp.where(on_cuda(), strip // groups, strip % a.bands)
    return group * a.view_group + block % a.view_group, band, block // a.view_group % across


@wp.func
def crossing(n: Any, axis: int) -> Any:
    """Return where a ray of moment n crosses an axis's middle plane, times d along that axis."""
    moment = ordered(n, axis) * n.dtype(wp.where(axis == 1, -1.0, 1.0))
    return wp.vector(-moment[2], moment[1])


@wp.func(inline=True)
def _split_float32(position: float) -> tuple[int, float]:
    """Return a position's floor, and what is left."""
    whole = floored(position)
    return rounded_integer(whole), position - (whole - rounder(whole))


@wp.func(inline=True)
def _split_float64(position: wp.float64) -> tuple[int, wp.float64]:
    whole = wp.floor(wp.clamp(position, wp.float64(-1.0e9), wp.float64(1.0e9)))
    return int(whole), position - whole


class Marcher(NamedTuple):
    """The types and device functions that follow a ray, for the projector and its derivatives."""

    Ray: Any
    #: Sums along a ray: of the samples, of their two derivatives within the plane, and of those two
    #: times the plane's distance from the middle one. The projector itself uses only the first.
    Sums: Any
    thread_pixel: Any
    sides_of: Any
    make_ray: Any
    ahead_of_source: Any
    only_plane: Any
    locate: Any
    interpolate: Any
    sum_run: Any
    integrate_ray: Any
    line_integral: Any


@cache
def marcher(planar: bool, real: DType) -> Marcher:
    """Make the functions that follow planar rays, or rays in any direction, in one float type."""
    Pair, Vector, Corners, Sums = (wp.types.vector(length, real) for length in (2, 3, 4, 5))
    _, _, view_row, at_pixel = table_access(real)
    may_be_copy = real is wp.float32 and not planar
    split = _split_float32 if real is wp.float32 else _split_float64

    @wp.struct
    class Ray:
        """A ray as Joseph's method follows it through the planes of its driving axis."""

        start: Pair  # the voxel indices at which it crosses the middle plane
        slope: Pair  # the change in those from one plane to the next
        middle: real  # the index of the middle plane
        first: int  # the first plane, wholly ahead of the source, in which it may touch a voxel
        count: int  # the number of such planes
        size: wp.vec3i  # the volume's size, ordered
        stride: wp.vec3i  # the volume's strides, ordered
        origin: int  # the offset of a planar ray's slice
        source: real  # the source's distance from the middle plane
        sense: real  # 1 if it runs towards higher planes, and otherwise -1
        near: wp.vec2i  # the range of the planes beside the source in which it may touch a voxel

    fetch = per_backend("return __ldg(v + k);", "return v[k];")
    above = "0.f, 0.f" if planar else "get(i0 & k1, at + s[2]), get(i1 & k1, at + s[1] + s[2])"

    above_inside = "0.f, 0.f" if planar else "load(near, s[2]), load(far, s[2])"

    @wp.func_native(f"""
        using U = unsigned;
        using T = wp::{real.__name__};
        const T* v = (const T*)volume;
        auto load = [](const T* v, U k) {{ {fetch} }};
        auto get = [&](bool there, U k) {{ return there ? load(v, k) : T(0); }};
        const U s[] = {{U(stride.c[0]), U(stride.c[1]), U(stride.c[2])}};
        const U at = U(origin) + U(j) * s[0] + U(i) * s[1] + U(k) * s[2];
        if (inside) {{
            const T *near = v + at, *far = v + (at + s[1]);
            return {{load(near, 0), load(far, 0), {above_inside}}};
        }}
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
    ) -> Corners:
        """Load the four voxels from (i, k) to (i + 1, k + 1) in plane j.

        Voxels outside the grid are 0, as are all four if the plane is not ``live``. ``inside``
        promises that neither happens, which removes the tests.
        """

    @wp.func
    def thread_pixel(
        a: Marching, view: int, tile_row: int, tile_column: int, thread: int
    ) -> wp.vec3i:
        """Return a thread's detector row and column, and its part of that pixel's ray.

        The threads are arranged so that neighbours read neighbouring voxels.
        """
        rays = a.tile_height * a.tile_width
        along_ray = False
        if a.x_stride == 1 and a.table != wp.uint64(0):
            along_ray = driving_axis(view_row(a.table, view, DIRECTION)) == 0
        ray = wp.where(along_ray, thread // a.parts, thread % rays)
        part = wp.where(along_ray, thread % a.parts, thread // rays)
        return wp.vec3i(
            tile_row * a.tile_height + ray % a.tile_height,
            tile_column * a.tile_width + ray // a.tile_height,
            part,
        )

    @wp.func
    def sides_of(a: Marching) -> Vector:
        return Vector(real(a.dx), real(a.dy), real(a.dz))

    @wp.func
    def ahead_of_source(ray: Ray, t: real) -> real:
        """Return the weight of the sample t planes from the middle, before clamping to [0, 1]."""
        return ray.sense * (t - ray.source) + real(0.5)

    @wp.func
    def make_ray(a: Marching, row: int, d: Vector, n: Vector, source: Vector, axis: int) -> Ray:
        """Make a ``Ray`` from Plücker coordinates, clipped to the volume and to the source."""
        zero, one = real(0), real(1)
        ray = Ray()
        ray.size = ordered(wp.vec3i(a.nx, a.ny, a.nz), axis)
        ray.stride = ordered(wp.vec3i(a.x_stride, a.y_stride, a.z_stride), axis)
        ray.origin = wp.where(planar, row * a.z_stride, 0)
        ray.middle = real(-centred(0, ray.size[0]))
        along = ordered(d, axis)
        middles = -Pair(real(centred(0, ray.size[1])), real(centred(0, ray.size[2])))
        offset = crossing(n, axis) / along[0]
        ray.start = offset + middles
        ray.slope = Pair(along[1], along[2]) / along[0]
        low = -ray.middle
        high = ray.middle
        for k in range(wp.static(1 if planar else 2)):
            enters = (-middles[k] - real(1.5) - offset[k]) / ray.slope[k]
            leaves = (middles[k] + real(1.5) - offset[k]) / ray.slope[k]
            low = wp.max(low, wp.min(enters, leaves))
            high = wp.min(high, wp.max(enters, leaves))
        first = wp.ceil(low + ray.middle)
        last = wp.floor(high + ray.middle)
        ray.source = ordered(source, axis)[0]
        ray.sense = wp.where(along[0] > zero, one, -one)
        below = wp.floor(ray.source + ray.middle)
        above = below + one
        if below <= last and above >= first and above >= zero and below < real(ray.size[0]):
            ray.near = wp.vec2i(wp.max(int(below), 0), wp.min(int(above) + 1, ray.size[0]))
        if along[0] > zero:
            partial = ahead_of_source(ray, above - ray.middle) < one
            first = wp.max(first, wp.where(partial, above + one, above))
        else:
            partial = ahead_of_source(ray, below - ray.middle) < one
            last = wp.min(last, wp.where(partial, below - one, below))
        if first <= last and first >= zero and last < real(ray.size[0]):
            ray.first = int(first)
            ray.count = int(last - first) + 1
        return ray

    @wp.func
    def only_plane(ray: Ray, j: int) -> Ray:
        """Return the ray clipped to plane j."""
        clipped = ray
        clipped.first = j
        clipped.count = 1
        return clipped

    @wp.func(inline=True)
    def with_unit_stride(ray: Ray) -> Ray:
        """Tell the compiler that the last stride is 1, which halves the addresses to compute."""
        told = ray
        told.stride = wp.vec3i(ray.stride[0], ray.stride[1], 1)
        return told

    # region book:march
    @wp.func(inline=True)
    def interpolate(
        volume: wp.uint64, ray: Ray, j: int, cell: wp.vec2i, f: Pair, inside: bool
    ) -> Vector:
        """Interpolate at a fraction f into a cell of plane j. Also return both derivatives in f."""
        live = wp.uint32(j - ray.first) < wp.uint32(ray.count)
        v = corners(volume, ray.origin, ray.size, ray.stride, inside, live, j, cell[0], cell[1])
        d_near = v[1] - v[0]
        near = fma(f[0], d_near, v[0])
        if wp.static(planar):
            return Vector(near, d_near, real(0))
        else:
            d_far = v[3] - v[2]
            rise = fma(f[0], d_far, v[2]) - near
            return Vector(fma(f[1], rise, near), fma(f[1], d_far - d_near, d_near), rise)

    @wp.func(inline=True)
    def locate(ray: Ray, t: real) -> tuple[wp.vec2i, Pair]:
        """Return the cell that the ray meets t planes from the middle, and the fraction into it."""
        cell = wp.vec2i()
        f = Pair(real(0.5))
        for k in range(wp.static(1 if planar else 2)):
            whole, fraction = split(fma(t, ray.slope[k], ray.start[k]))
            cell[k] = whole
            f[k] = fraction
        return cell, f
        # endregion book:march

    @wp.func(inline=True)
    def is_inside(ray: Ray, first: int, last: int) -> bool:
        """Return whether every sample from plane ``first`` to ``last`` has all its voxels."""
        one, _f = locate(ray, real(first) - ray.middle)
        other, _g = locate(ray, real(last) - ray.middle)
        inside = first >= ray.first and last < ray.first + ray.count
        for k in range(wp.static(1 if planar else 2)):
            inside = inside and wp.min(one[k], other[k]) >= 0
            inside = inside and wp.max(one[k], other[k]) < ray.size[k + 1] - 1
        return inside

    @wp.func(inline=True)
    def sum_run(a: Marching, ray: Ray, run: int, inside: bool) -> tuple[Sums, real]:
        """Return the ``Sums`` of the run that starts at this plane, and its least fraction f."""
        s = Sums()
        least = real(1.0)
        for k in range(RUN):
            t = fma(real(k), real(a.parts), real(run) - ray.middle)
            cell, f = locate(ray, t)
            v = interpolate(a.volume, ray, run + k * a.parts, cell, f, inside)
            s = Sums(s[0] + v[0], s[1] + v[1], s[2] + v[2], fma(t, v[1], s[3]), fma(t, v[2], s[4]))
            least = wp.min(least, wp.min(f))
        return s, least

    @wp.func(inline=True)
    def integrate_ray(
        a: Marching, pixel: wp.vec3i, d: Vector, n: Vector, source: Vector
    ) -> wp.float64:
        """Return one thread's part of the line integral along a ray."""
        ray = make_ray(a, pixel[0], d, n, source, driving_axis(d))
        total = wp.float64(0)
        for j in range(ray.near[0] + pixel[2], ray.near[1], a.parts):
            weight = ahead_of_source(ray, real(j) - ray.middle)
            if weight > real(0) and weight < real(1):
                cell, f = locate(ray, real(j) - ray.middle)
                sample = interpolate(a.volume, only_plane(ray, j), j, cell, f, False)
                total += wp.float64(weight * sample[0])
        for run in range(pixel[2], ray.first + ray.count, RUN * a.parts):
            if run + RUN * a.parts > ray.first:
                if not is_inside(ray, run, run + (RUN - 1) * a.parts):
                    sums, _least = sum_run(a, ray, run, False)
                elif may_be_copy and on_cuda() and ray.stride[2] == 1:
                    sums, _least = sum_run(a, with_unit_stride(ray), run, True)
                else:
                    sums, _least = sum_run(a, ray, run, True)
                total += wp.float64(sums[0])
        return total * (wp.float64(sample_spacing(d, sides_of(a))) * a.unit)

    @wp.func(inline=True)
    def line_integral(a: Marching, view: int, pixel: wp.vec3i) -> wp.float64:
        """Return one thread's part of the line integral of a pixel in the table."""
        row = centred(pixel[0], a.rows)
        column = centred(pixel[1], a.columns)
        d = at_pixel(a.table, view, DIRECTION, column, row)
        n = at_pixel(a.table, view, MOMENT, column, row)
        return integrate_ray(a, pixel, d, n, view_row(a.table, view, SOURCE))

    return Marcher(
        Ray, Sums, thread_pixel, sides_of, make_ray, ahead_of_source, only_plane, locate,
        interpolate, sum_run, integrate_ray, line_integral,
    )  # fmt: skip


def pixels_kernel(
    integrate: Any, planar: bool, accumulate: bool, batched: bool, real: DType, blocks: int
) -> Kernel:
    """Make a kernel that stores ``integrate(a, view, pixel)``, with a block for each view's tile.

    It stores partial sums if it is given an array for them, and otherwise the projections.
    ``blocks`` is the number of blocks for which a multiprocessor must have registers.
    """
    thread_pixel, select = marcher(planar, real).thread_pixel, element_selector(batched)
    store = storer(real, wp.float64, accumulate)

    @kernel("project_rays", Marching, launch_bounds=(256, blocks))
    def march(batch: Marching) -> None:
        # Whole blocks are launched, and each element of a batch has whole blocks.
        a, item = select(batch, batch.first + wp.tid())
        if a.tilted_views != wp.uint64(0) and not any_tilted(a.tilted_views):
            return
        view, band, tile_column = block_tile(a, item // block_size())
        if halted(a.status) or view >= a.views:
            return
        pixel = thread_pixel(a, view, band, tile_column, item % block_size())
        if pixel[0] >= a.rows or pixel[1] >= a.columns:
            return
        total = integrate(a, view, pixel)
        at = wp.int64((view * a.rows + pixel[0]) * a.columns + pixel[1])
        if a.partials != wp.uint64(0):
            store_float64(a.partials, at + wp.int64(pixel[2]) * a.partials_stride, total)
        else:
            raise_flags(a.status, wp.where(store(a.projections, at, total), 0, a.flag))

    return march


@cache
def project_kernel(
    planar: bool, accumulate: bool, batched: bool = False, real: DType = wp.float32
) -> Kernel:
    """Make the projector."""
    blocks = 4 if real is wp.float32 else 1
    return pixels_kernel(
        marcher(planar, real).line_integral, planar, accumulate, batched, real, blocks
    )
