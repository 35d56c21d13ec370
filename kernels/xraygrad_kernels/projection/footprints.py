"""What the backprojectors for cones share: their arguments, and where a voxel's shadow falls.

Backprojection is the exact adjoint of ``ray_march``. Each voxel gathers from the rays that pass
near it, so there are no atomics. Those rays' pixels are the voxel's *footprint* in a view.

There are two such kernels, in ``upright_adjoint`` and ``tilted_adjoint``. Both are launched, and
one returns at once, because only the device knows whether any view is tilted.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import fma, quotient
from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection.placement import EXTENT
from xraygrad_kernels.projection.ray_table import CAMERA, VIEW_ROWS, axpy
from xraygrad_kernels.projection.stacks import load_view
from xraygrad_kernels.runtime.build import arguments
from xraygrad_kernels.runtime.memory import storer
from xraygrad_kernels.runtime.reduction import block_size
from xraygrad_kernels.runtime.status import raise_flags

#: The number of views that are summed in float32 before they join a float64 total.
VIEWS_PER_RUN = wp.constant(32)
#: Marks an axis that cannot be the driving axis. It is so large that no minimum picks it.
EXCLUDED = wp.constant(1.0e30)
#: The arrays of which each element of a batch may have its own.
_ARRAYS = ("table", "tilted_views", "scaled", "volume")
# table: float32, (views, VIEW_ROWS, 4), which ray_table describes.
# tilted_views: float64, (1,), the number of views that are not upright.
# scaled: float32, the projections times a factor for each ray, as each kernel describes.
# volume: float32, (nz, ny, nx), the result, in the projections' unit times a length.
Gathering: Any = arguments(
    **EXTENT,
    **dict.fromkeys(_ARRAYS, wp.uint64),
    # The bytes from one element of the batch to the next, or 0 for an array that they share.
    **{f"{name}_step": wp.uint64 for name in _ARRAYS},
    element_items=wp.int32,  # the work items that one element of the batch takes
    unit=wp.float64,  # the length of a voxel's longest side
    view_step=wp.uint64,  # the bytes from one view of ``scaled`` to the next
    pitch=wp.int32,  # the length of its last axis
    slices_per_thread=wp.int32,  # A bound that the compiler cannot see keeps a loop rolled.
    lanes=wp.int32,  # the number of a block's threads along z
    tile_height=wp.int32,  # along y
    tile_width=wp.int32,  # along x
    strip_width=wp.int32,  # the number of tiles across a strip
    flag=wp.int32,
    # The compiler would work these out again in the innermost loops.
    **dict.fromkeys(("middle_x", "middle_y", "middle_z"), wp.float32),  # indices of the grid
    middle_row=wp.float32,  # the detector's middle, counted from the row rows // 2
)


@cache
def element_selector(batched: bool) -> Any:
    """Make the function that takes a work item of a batch to that of one of its elements."""

    @wp.func(inline=True)
    def select(batch: Gathering, item: int) -> tuple[Gathering, int]:
        """Return the arguments of the item's element of the batch, and its number within that."""
        if wp.static(batched):
            element = wp.uint64(item // batch.element_items)
            a = batch
            a.table = batch.table + element * batch.table_step
            a.tilted_views = batch.tilted_views + element * batch.tilted_views_step
            a.scaled = batch.scaled + element * batch.scaled_step
            a.volume = batch.volume + element * batch.volume_step
            return a, item % batch.element_items
        else:
            return batch, item

    return select


@wp.func
def first_voxel(a: Gathering, item: int, side: int, slices: int) -> wp.vec3i:
    """Return the (x, y, z) of the first of a thread's side × side × slices voxels.

    Its slices lie ``lanes`` apart. The blocks go down one strip of tiles after another, so those
    that run together lie in a square and read much the same pixels.
    """
    strips = (a.nx - 1) // (side * a.tile_width * a.strip_width) + 1
    down = (a.ny - 1) // (side * a.tile_height) + 1
    tile = item // block_size()
    within = item % block_size() // a.lanes
    strip = tile // a.strip_width // down
    x = (strip % strips * a.strip_width + tile % a.strip_width) * a.tile_width
    y = tile // a.strip_width % down * a.tile_height
    z = strip // strips * a.lanes * slices + item % a.lanes
    return wp.vec3i(side * (x + within % a.tile_width), side * (y + within // a.tile_width), z)


@wp.func
def voxel_centre(a: Gathering, at: wp.vec3i) -> wp.vec3:
    """Return where a voxel lies, in voxels from the middle of the grid."""
    return wp.vec3(at) - wp.vec3(a.middle_x, a.middle_y, a.middle_z)


@wp.func
def camera(table: wp.uint64, view: int, k: int, q: wp.vec3) -> tuple[float, wp.vec3]:
    """Apply row k of a view's projection matrix to the point q. Also return the gradient in q."""
    c = load_view(table, view * VIEW_ROWS + CAMERA + k)
    return fma(c[0], q[0], fma(c[1], q[1], fma(c[2], q[2], c[3]))), wp.vec3(c[0], c[1], c[2])


@wp.func
def excluded_axes(to_voxel: wp.vec3, margin: float) -> wp.vec3:
    """Return 0 for each axis that may drive a ray near a point, and ``EXCLUDED`` for the rest.

    ``to_voxel`` runs from the source to the point. Along each axis, the ray passes within half of
    ``margin`` of it.
    """
    size = wp.abs(to_voxel)
    least = fma(wp.max(size), 0.99999, -margin)
    return wp.vec3(
        wp.where(size[0] >= least, 0.0, EXCLUDED),
        wp.where(size[1] >= least, 0.0, EXCLUDED),
        wp.where(size[2] >= least, 0.0, EXCLUDED),
    )


@wp.func
def footprint_range(
    u: float, grad_u: wp.vec3, w: float, grad_w: wp.vec3, excluded: wp.vec3, size: int, half: float
) -> wp.vec2i:
    """Return the first and last column (or row) whose rays may touch a cube of voxels.

    The cube's middle projects to u / w on a detector axis that has ``size`` pixels. The centres of
    its voxels lie within ``half`` of that along each axis.
    """
    middle = -centred(0, size)
    w_change = wp.dot(wp.abs(grad_w), wp.vec3(1.0 + half))
    if w > 2.0 * w_change:
        hit = quotient(u, w)
        # A voxel's width along each axis moves the hit by shift / w. A ray is sampled in the
        # voxel's own plane, so the voxel's width along the driving axis does not count.
        shift = wp.abs(axpy(-hit, grad_w, grad_u))
        moved = wp.dot(shift, wp.vec3(1.0 + half)) - wp.min(shift + excluded)
        reach = quotient(moved, w - w_change)
        first = wp.clamp(wp.ceil(hit + middle - reach), 0.0, float(size))
        last = wp.clamp(wp.floor(hit + middle + reach), -1.0, float(size - 1))
        return wp.vec2i(int(first), int(last))
    # A voxel in the plane of the source may be seen by any pixel, or else by none. It reaches 1.5
    # here, because a sample half a voxel behind the source still counts.
    if w > -1.5 * w_change:
        least_u = wp.abs(u) - wp.dot(wp.abs(grad_u), wp.vec3(1.5 + half))
        if least_u <= (middle + 1.0) * (w + 1.5 * w_change):
            return wp.vec2i(0, size - 1)
    return wp.vec2i(0, -1)


@cache
def voxel_storer(accumulate: bool) -> Any:
    """Make the function that writes a voxel's total, unless the voxel is outside the grid."""
    store = storer(wp.float32, wp.float64, accumulate)

    @wp.func
    def store_voxel(a: Gathering, at: wp.vec3i, total: wp.float64) -> None:
        if at[0] < a.nx and at[1] < a.ny and at[2] < a.nz:
            index = wp.int64((at[2] * a.ny + at[1]) * a.nx + at[0])
            raise_flags(a.status, wp.where(store(a.volume, index, total * a.unit), 0, a.flag))

    return store_voxel
