"""Backprojection along listed rays, as the exact adjoint of ``listed_rays``' projector.

Nothing says which listed rays pass near a voxel, so each ray adds to the voxels that it passes. The
sums are integers, whose value does not depend on the order of the additions. There are four steps:

1. Clear the sums.
2. Find the largest term that any ray could add. It fixes the power of two by which all terms are
   scaled, so that no sum can overflow 64 bits.
3. Add the terms. On CUDA, a block's rays mostly pass the same voxels. They first add up in a *box*
   of 32-bit sums in shared memory, scaled for the block's own largest term.
4. Scale the sums back, into the volume.

In ``Marching``, ``volume`` is the sums: int64, (ny, nx, nz). ``partials`` is the largest term.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import exponent, fma, ldexp, rounded_integer, rounder
from xraygrad_kernels.projection.listed_rays import listing, pixel_index
from xraygrad_kernels.projection.ray_derivatives import differentiator
from xraygrad_kernels.projection.ray_gather import voxel_weigher
from xraygrad_kernels.projection.ray_march import (
    Marching,
    block_tile,
    element_selector,
    marcher,
    ordered,
    unordered,
)
from xraygrad_kernels.projection.ray_table import driving_axis, sample_spacing
from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel, on_cuda, per_backend
from xraygrad_kernels.runtime.memory import load_float64, loader, store_float64, storer
from xraygrad_kernels.runtime.reduction import block_max, block_size, wait_for_block
from xraygrad_kernels.runtime.status import halted, raise_flags

#: The number of planes whose samples share a box, and the number of sums that a box holds.
_PLANES, _BOX_SIZE = wp.constant(8), wp.constant(10240)
#: A term in a box is below 2 to this power, so that 256 of them fit in 32 bits.
_BOX_BITS = wp.constant(22)
#: Loses every maximum.
_NOTHING = wp.constant(-(2**30))
#: The number of slices that a thread scales back, which fill one 32-byte sector.
SLICES_PER_THREAD = wp.constant(4)
_load_sum = loader(wp.int64)


@wp.func_native(
    "auto* sum = (unsigned long long*)sums + index;"
    + per_backend(
        "atomicAdd(sum, (unsigned long long)term);",
        "__atomic_fetch_add(sum, (unsigned long long)term, __ATOMIC_RELAXED);",
    )
)
def _add_to_sum(sums: wp.uint64, index: int, term: wp.int64) -> None: ...


@wp.func_native(
    "auto* word = (unsigned long long*)address; unsigned long long bits; memcpy(&bits, &value, 8);"
    "bits &= ~0ull >> 1; if (bits <= *(volatile unsigned long long*)word) return;"
    + per_backend("atomicMax(word, bits);", "__atomic_fetch_max(word, bits, __ATOMIC_RELAXED);")
)
def _raise_largest(address: wp.uint64, value: wp.float64) -> None:
    """Raise a float64 to |value|. They are compared as integers, so NaN is the largest of all."""


@wp.func_native(
    per_backend(
        f"__shared__ int box[{_BOX_SIZE}]; return (int)__cvta_generic_to_shared(box);", "return 0;"
    )
)
def _shared_box() -> int:
    """Return the address of the block's box. There is none on the CPU."""


@wp.func_native(per_backend("atomicAdd((int*)__cvta_shared_to_generic(box) + index, term);", ""))
def _add_to_box(box: int, index: int, term: int) -> None: ...


@wp.func_native(
    per_backend(
        "int& sum = ((int*)__cvta_shared_to_generic(box))[index];"
        "const int taken = sum; sum = 0; return taken;",
        "return 0;",
    )
)
def _take_from_box(box: int, index: int) -> int:
    """Return one of a box's sums, and leave 0 in its place."""


@wp.func
def _scale_bits(largest: wp.float64, sum_bits: int) -> int:
    """Return the power of two that turns a term into the integer that is added."""
    return 61 - sum_bits - exponent(largest)


@wp.func
def _add_to_voxel(a: Marching, at: wp.vec3i, term: wp.int64) -> None:
    """Add to the sum at (x, y, z), if that is in the grid."""
    if wp.min(at) >= 0 and at[0] < a.nx and at[1] < a.ny and at[2] < a.nz and term != wp.int64(0):
        _add_to_sum(a.volume, (at[1] * a.nx + at[0]) * a.nz + at[2], term)


@cache
def clear_kernel() -> Kernel:
    """Make the kernel that zeroes one 64-bit word for each work item."""
    Arguments: Any = arguments(words=wp.uint64)

    @kernel("clear_sums", Arguments)
    def clear_sums(a: Arguments) -> None:
        item = a.first + wp.tid()
        if item < a.items:
            store_float64(a.words, wp.int64(item), wp.float64(0))

    return clear_sums


@cache
def largest_kernel(real: DType, tangent: bool) -> Kernel:
    """Make the kernel that bounds the terms, with a thread for each ray."""
    march, select, load = marcher(False, real), element_selector(batched=True), loader(real)
    make_ray, sides_of = march.make_ray, march.sides_of
    plucker, plucker_tangents = listing(real)

    @kernel("largest_term", Marching, launch_bounds=256)
    def largest_term(batch: Marching) -> None:
        if batch.first + wp.tid() >= batch.items or halted(batch.status):
            return
        a, ray = select(batch, batch.first + wp.tid())
        view = ray // a.columns // a.rows
        pixel = wp.vec3i(ray // a.columns % a.rows, ray % a.columns, 0)
        d, n, source = plucker(a, view, pixel)
        if d[0] == d[0] and make_ray(a, 0, d, n, source, driving_axis(d)).count == 0:
            return
        bound = wp.float64(sample_spacing(d, sides_of(a)))
        if wp.static(tangent):  # A tangent of d turns the ray, which moves its far samples most.
            tangents = wp.mat33d(plucker_tangents(a, view, pixel))
            lever = wp.float64(a.nx + a.ny + a.nz)
            moved = lever * wp.length(tangents[0]) + wp.length(tangents[1])
            bound = wp.float64(64) * moved
        _raise_largest(a.partials, bound * wp.float64(load(a.projections, wp.int64(ray))))

    return largest_term


@cache
def _plane_adder(real: DType) -> Any:
    """Make the function that adds a ray's samples in a range of planes straight to the sums."""
    Ray, locate = marcher(False, real).Ray, marcher(False, real).locate

    @wp.func
    def add_planes(
        a: Marching, ray: Ray, axis: int, first: int, stop: int, value: wp.float64
    ) -> None:
        one = wp.float64(1)
        for j in range(first, stop):
            cell, f = locate(ray, real(j) - ray.middle)
            for corner in range(4):
                across = wp.where(corner % 2 == 0, one - wp.float64(f[0]), wp.float64(f[0]))
                up = wp.where(corner // 2 == 0, one - wp.float64(f[1]), wp.float64(f[1]))
                at = unordered(wp.vec3i(j, cell[0] + corner % 2, cell[1] + corner // 2), axis)
                _add_to_voxel(a, at, wp.int64(wp.rint(value * across * up)))

    return add_planes


@cache
def _box_adder() -> Any:
    """Make the function with which a block adds its float32 rays through its box."""
    Ray, locate = marcher(False, wp.float32).Ray, marcher(False, wp.float32).locate
    add_planes = _plane_adder(wp.float32)

    @wp.func(inline=True)
    def fill_box(
        box: int, ray: Ray, planes: wp.vec2i, origin: int, stride: wp.vec3i, value: float
    ) -> None:
        """Add samples to the box, in which the grid's first voxel would have the index origin."""
        for j in range(planes[0], planes[1]):
            cell, f = locate(ray, float(j) - ray.middle)
            index = origin + j * stride[0] + cell[0] * stride[1] + cell[1] * stride[2]
            far = value * f[0]
            for corner in range(4):
                across = wp.where(corner % 2 == 0, value - far, far)
                up = wp.where(corner // 2 == 0, 1.0 - f[1], f[1])
                place = index + corner % 2 * stride[1] + corner // 2 * stride[2]
                _add_to_box(box, place, rounded_integer(fma(across, up, rounder(up))))

    @wp.func(inline=True)
    def empty_box(
        a: Marching, box: int, thread: int, low: wp.vec3i, size: wp.vec3i, bits: int
    ) -> None:
        """Move the box's sums to the voxels from ``low`` on, multiplied by 2 to the power bits."""
        per_z = 1.0 / float(size[2])
        per_x = 1.0 / float(size[0])
        for index in range(thread, size[0] * size[1] * size[2], block_size()):
            term = _take_from_box(box, index)
            if term != 0:
                line = int((float(index) + 0.5) * per_z)
                y = int((float(line) + 0.5) * per_x)
                at = low + wp.vec3i(line - y * size[0], y, index - line * size[2])
                _add_to_voxel(a, at, wp.int64(term) * (wp.int64(1) << wp.int64(bits)))

    @wp.func(inline=True)
    def add_through_box(
        a: Marching, ray: Ray, own_axis: int, thread: int, value: wp.float64
    ) -> None:
        """Add a block's rays, whose values are scaled for the sums. Every thread must call it."""
        box = _shared_box()
        for index in range(thread, _BOX_SIZE, block_size()):
            _take_from_box(box, index)
        brightest = block_max(wp.vec4i(wp.where(ray.count > 0, exponent(value), _NOTHING)))[0]
        bits = wp.max(brightest + 1 - _BOX_BITS, 0)
        in_box = float(ldexp(value, -bits))
        axis = int(0)
        while axis < 3:
            is_mine = own_axis == axis and ray.count > 0
            ends = wp.vec4i(-ray.first, ray.first + ray.count, 0, 0)
            ends = block_max(wp.where(is_mine, ends, wp.vec4i(_NOTHING)))
            for run in range(-ends[0], ends[1], _PLANES):
                stop = wp.min(run + _PLANES, wp.where(is_mine, ray.first + ray.count, 0))
                planes = wp.vec2i(wp.max(run, ray.first), stop)
                cells = wp.vec4i(_NOTHING)  # the least two, negated, and the greatest two
                if planes[0] < planes[1]:
                    one, _f = locate(ray, float(planes[0]) - ray.middle)
                    other, _g = locate(ray, float(planes[1] - 1) - ray.middle)
                    cells = wp.vec4i(*(-wp.min(one, other)), *wp.max(one, other))
                cells = block_max(cells)
                if cells[0] == _NOTHING:
                    continue
                low = unordered(wp.vec3i(run, -cells[0], -cells[1]), axis)
                size = wp.vec3i(_PLANES, cells[0] + cells[2] + 2, cells[1] + cells[3] + 2)
                size = unordered(wp.min(size, wp.vec3i(_BOX_SIZE)), axis)
                size[2] = size[2] | 1  # An odd length spreads neighbours over the memory's banks.
                if size[0] * size[1] * size[2] > _BOX_SIZE:
                    add_planes(a, ray, axis, planes[0], planes[1], value)
                else:
                    stride = wp.vec3i(size[2], size[0] * size[2], 1)
                    fill_box(box, ray, planes, -wp.dot(low, stride), ordered(stride, axis), in_box)
                    wait_for_block()
                    empty_box(a, box, thread, low, size, bits)
            axis += 1

    return add_through_box


@cache
def _tangent_adder(real: DType) -> Any:
    """Make the function that adds the tangents of a ray's weights, times a value."""
    march, axis_choices = marcher(False, real), differentiator(False, real).axis_choices
    make_ray, locate, (plucker, plucker_tangents) = march.make_ray, march.locate, listing(real)
    weigh_voxel = voxel_weigher(False, real, tangent=True)

    @wp.func
    def add_tangents(a: Marching, view: int, pixel: wp.vec3i, value: wp.float64) -> None:
        d, n, source = plucker(a, view, pixel)
        tangents = plucker_tangents(a, view, pixel)
        axis = driving_axis(d)
        choices = axis_choices(d, axis)
        for _choice in range(choices):
            ray = make_ray(a, 0, d, n, source, axis)
            for j in range(ray.first, ray.first + ray.count):
                cell, f = locate(ray, real(j) - ray.middle)
                nearest = cell + wp.vec2i(int(f[0] > real(0.5)), int(f[1] > real(0.5)))
                neighbour = int(0)
                while neighbour < 9:  # A sample on a kink moves weight to either side.
                    at = wp.vec3i(
                        j, nearest[0] + neighbour % 3 - 1, nearest[1] + neighbour // 3 - 1
                    )
                    weight = weigh_voxel(a, ray, d, n, tangents, axis, at) / real(choices)
                    term = wp.int64(wp.rint(value * wp.float64(weight)))
                    _add_to_voxel(a, unordered(at, axis), term)
                    neighbour += 1
            axis = 1 - axis

    return add_tangents


@cache
def scatter_kernel(real: DType, tangent: bool) -> Kernel:
    """Make the kernel that adds each ray's terms, or their tangents, with a block for each tile."""
    march, select, load = marcher(False, real), element_selector(batched=True), loader(real)
    Ray, thread_pixel, make_ray = march.Ray, march.thread_pixel, march.make_ray
    plucker, sides_of = listing(real).plucker, march.sides_of
    add_planes, add_through_box = _plane_adder(real), _box_adder()
    add_tangents = _tangent_adder(real)
    has_box = real is wp.float32 and not tangent

    @kernel("scatter_rays", Marching, launch_bounds=(256, 4 if has_box else 1))
    def scatter_rays(batch: Marching) -> None:
        a, item = select(batch, batch.first + wp.tid())
        view, band, tile_column = block_tile(a, item // block_size())
        largest = load_float64(a.partials, wp.int64(0))
        if halted(a.status) or view >= a.views or not wp.isfinite(largest):
            return
        pixel = thread_pixel(a, view, band, tile_column, item % block_size())
        ray = Ray()
        axis = int(0)
        value = wp.float64(0)
        if pixel[0] < a.rows and pixel[1] < a.columns:
            d, n, source = plucker(a, view, pixel)
            axis = driving_axis(d)
            ray = make_ray(a, 0, d, n, source, axis)
            value = wp.float64(load(a.projections, wp.int64(pixel_index(a, view, pixel))))
            value = ldexp(value, _scale_bits(largest, a.sum_bits))
            value *= wp.float64(sample_spacing(d, sides_of(a)))
        if wp.static(tangent):
            if ray.count > 0:
                add_tangents(a, view, pixel, value)
        else:
            if wp.static(has_box):
                if on_cuda():
                    add_through_box(a, ray, axis, item % block_size(), value)
                    return
            add_planes(a, ray, axis, ray.first, ray.first + ray.count, value)

    return scatter_rays


@cache
def scale_back_kernel(real: DType, accumulate: bool) -> Kernel:
    """Make the kernel that turns the sums into a volume, or into NaN if a term was not finite."""
    store = storer(real, wp.float64, accumulate)
    # sums: int64, (volumes, area, nz). largest: float64, (volumes,). volume: (volumes, nz, area).
    Arguments: Any = arguments(
        **dict.fromkeys(("sums", "largest", "volume"), wp.uint64),
        **dict.fromkeys(("area", "nz", "sum_bits", "flag"), wp.int32),
        unit=wp.float64,  # the length of a voxel's longest side
    )

    @kernel("scale_back", Arguments)
    def scale_back(a: Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items or halted(a.status):
            return
        bands = (a.nz - 1) // SLICES_PER_THREAD + 1
        place = item % a.area
        element = item // a.area // bands
        bottom = item // a.area % bands * SLICES_PER_THREAD
        largest = load_float64(a.largest, wp.int64(element))
        for z in range(bottom, wp.min(bottom + SLICES_PER_THREAD, a.nz)):
            total = wp.float64(_load_sum(a.sums, wp.int64((element * a.area + place) * a.nz + z)))
            total = ldexp(total, -_scale_bits(largest, a.sum_bits)) * a.unit + (largest - largest)
            finite = store(a.volume, wp.int64((element * a.nz + z) * a.area + place), total)
            raise_flags(a.status, wp.where(finite, 0, a.flag))

    return scale_back
