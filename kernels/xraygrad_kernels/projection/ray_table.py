"""The table of each view's rays in Plücker coordinates, which the projectors for any rays read.

Coordinates are in voxels from the middle of the grid, in the order (x, y, z). A ray's Plücker
coordinates are its direction d and its moment n = p × d, where p is any point on it. Both are
affine functions of the pixel's column and row, counted from the middle of the detector. Neither
grows with the distance to the source, so float32 is enough for them.

The table has the volume's float type, and shape (views, VIEW_ROWS, 4). A batch of poses has one
such table for each. A view has these rows:

DIRECTION, MOMENT
    Three rows each: the value at the middle of the detector, and its change per column and per row.
    The first row's fourth number is a scale that brings every component of every d within 1.
SOURCE
    The source's position, which for a parallel beam is very far away.
CAMERA
    The three rows of the projection matrix. It takes (x, y, z, 1) to (column·w, row·w, w), where w
        is 0 at the source and 1 on the detector.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.math.bits import fma, not_a_number
from xraygrad_kernels.projection import placement
from xraygrad_kernels.projection.placement import Placing, Vectors, is_cone
from xraygrad_kernels.projection.stacks import load_view
from xraygrad_kernels.runtime.build import DType, Kernel, Real, kernel
from xraygrad_kernels.runtime.memory import block_loader, load_float64, store_float64
from xraygrad_kernels.runtime.reduction import block_size, block_sum
from xraygrad_kernels.runtime.status import report_element

DIRECTION, MOMENT, SOURCE, CAMERA, VIEW_ROWS = 0, 3, 6, 7, 10


@wp.func
def axpy(a: Real, x: Any, y: Any) -> Any:
    """Return a·x + y for vectors of three, with each component rounded once."""
    return wp.vector(fma(a, x[0], y[0]), fma(a, x[1], y[1]), fma(a, x[2], y[2]))


class TableAccess(NamedTuple):
    """The device functions that read and write a table of one float type."""

    load_row: Any
    store_row: Any
    view_row: Any
    at_pixel: Any


@cache
def table_access(real: DType) -> TableAccess:
    """Make the functions for a float32 or a float64 table."""
    Vector = wp.types.vector(3, real)
    load_row = load_view if real is wp.float32 else block_loader(wp.vec4d)

    @wp.func_native(f"""
        using Row = wp::vec_t<4, wp::{real.__name__}>;
        ((Row*)table)[k] = Row(v.c[0], v.c[1], v.c[2], w);
    """)
    def store_row(table: wp.uint64, k: int, v: wp.vec3d, w: wp.float64) -> None: ...

    @wp.func
    def view_row(table: wp.uint64, view: int, row: int) -> Vector:
        """Load the first three numbers of one of a view's rows."""
        v = load_row(table, view * VIEW_ROWS + row)
        return Vector(v[0], v[1], v[2])

    @wp.func
    def at_pixel(table: wp.uint64, view: int, first: int, column: float, row: float) -> Vector:
        """Return the direction or the moment of a pixel's ray, as ``first`` selects."""
        middle = view_row(table, view, first)
        in_column = axpy(real(column), view_row(table, view, first + 1), middle)
        return axpy(real(row), view_row(table, view, first + 2), in_column)

    return TableAccess(load_row, store_row, view_row, at_pixel)


_, _, view_row, at_pixel = table_access(wp.float32)


@wp.func
def direction_scale(table: wp.uint64, view: int) -> float:
    """Return the factor that brings every component of a view's directions within 1."""
    return load_view(table, view * VIEW_ROWS + DIRECTION)[3]


@wp.func
def driving_axis(d: Any) -> int:
    """Return the driving axis of Joseph's method: that of the direction's largest component."""
    size = wp.abs(d)
    return wp.where(size[2] > wp.max(size[0], size[1]), 2, wp.where(size[0] > size[1], 0, 1))


@wp.func
def sample_spacing(d: Any, sides: Any) -> Real:
    """Return a ray's length between two planes of its driving axis, given the voxel's sides."""
    return wp.length(wp.cw_mul(d, sides)) / wp.max(wp.abs(d))


@wp.func
def any_tilted(address: wp.uint64) -> bool:
    """Return whether any view is tilted, which means that it is not upright."""
    return load_float64(address, wp.int64(0)) != wp.float64(0)


@wp.func
def _is_upright(a: Placing, v: Vectors, d: wp.vec3d, det: wp.float64) -> bool:
    """Return whether a view is *upright*, so that the faster kernels can take it.

    The detector's columns must run along z, and no ray may have z as its driving axis. The source
    must also be well outside the volume, and no voxel may cover more than about the whole detector.
    """
    zero = wp.float64(0)
    cone = is_cone(a)
    if v[3, 0] != zero or v[3, 1] != zero:
        return False
    horizontal = wp.max(wp.abs(d[0]), wp.abs(d[1]))
    if cone != zero:
        horizontal = wp.abs(d[0] * v[2, 1] - d[1] * v[2, 0]) / (wp.abs(v[2, 0]) + wp.abs(v[2, 1]))
    rise = wp.abs(v[2, 2]) * wp.float64(a.columns) + wp.abs(v[3, 2]) * wp.float64(a.rows)
    normal = wp.cross(v[2], v[3]) / det
    corner = wp.vec3d(wp.float64(a.nx + 1), wp.float64(a.ny + 1), zero) / wp.float64(2)
    depth = -wp.dot(v[0], normal)
    nearest = depth - cone * wp.dot(wp.abs(normal), corner)
    few_rows = a.planar != 0 or nearest * wp.abs(v[3, 2]) * wp.float64(a.rows + 8) > wp.float64(1)
    shallow = wp.abs(d[2]) + cone * rise / wp.float64(2) < wp.float64(0.999) * horizontal
    gap = wp.abs(v[0]) - corner  # a sample within half a voxel of the source counts only in part
    clear = cone == zero or wp.max(gap[0], gap[1]) >= wp.float64(0.5)
    return shallow and few_rows and clear and nearest > wp.float64(0.05) * wp.abs(depth)


@cache
def table_kernel(real: DType = wp.float32) -> Kernel:
    """Make the kernel that fills the table and counts the tilted views, with a block for each pose.

    A degenerate view is reported to the domain check, and its rows are NaN.
    """
    store_row = table_access(real).store_row

    @kernel("view_table", Placing)
    def view_table(a: Placing) -> None:
        zero = wp.float64(0)
        cone = is_cone(a)
        tilted = wp.float64(0)
        block = (a.first + wp.tid()) // block_size()
        thread = wp.tid() % block_size()
        count = wp.where(a.merged != 0, a.poses * a.views, a.views)
        for index in range(block * count + thread, (block + 1) * count, block_size()):
            view = index % a.views
            rotation, _jacobian, shift = placement.pose_of(a, view, index // a.views)
            moved = placement.shifted(a, placement.lab_vectors(a, view), shift)
            v = moved * rotation * placement.per_voxel(a)
            d = cone * v[1] - v[0]
            normal = wp.cross(v[2], v[3])
            det = wp.dot(d, normal)
            norms = wp.length(d) * wp.length(v[2]) * wp.length(v[3])
            pitches = wp.vec2d(wp.length(v[2]), wp.length(v[3]))
            regular = wp.abs(det) > wp.float64(1.0e-9) * norms and norms < wp.float64(1.0e36)
            if not (regular and wp.min(pitches) > wp.float64(1.0e-12)):
                det = not_a_number(det)
                if a.operand != 0:
                    report_element(a.status, a.operand - 1, view)
            if not (det == det and _is_upright(a, v, d, det)):  # NaN is not equal to itself
                tilted += wp.float64(1)
            at = index * VIEW_ROWS
            scale = det / det / wp.length(d)  # det / det is 1, or NaN for a degenerate view
            fan = wp.abs(v[2]) * wp.float64(a.columns) + wp.abs(v[3]) * wp.float64(a.rows)
            largest = wp.max(wp.abs(d) + fan * cone / wp.float64(2)) * scale
            bound = wp.float64(1.0 / float(largest))
            for k in range(3):
                direction = wp.where(k == 0, d, cone * v[k + 1])
                store_row(a.table, at + DIRECTION + k, direction * scale, bound)
                store_row(a.table, at + MOMENT + k, wp.cross(v[0], v[k + 1]) * scale, zero)
            source = v[0] * wp.where(cone == zero, scale * wp.float64(1.0e12), cone)
            store_row(a.table, at + SOURCE, source, zero)
            per_column = wp.cross(v[3], d) / det
            per_row = wp.cross(d, v[2]) / det
            store_row(a.table, at + CAMERA, per_column, -wp.dot(v[1], per_column))
            store_row(a.table, at + CAMERA + 1, per_row, -wp.dot(v[1], per_row))
            store_row(a.table, at + CAMERA + 2, cone * normal / det, -wp.dot(v[0], normal) / det)
        tilted = block_sum(tilted)
        if thread == 0:
            store_float64(a.tilted_views, wp.int64(block), tilted)

    return view_table
