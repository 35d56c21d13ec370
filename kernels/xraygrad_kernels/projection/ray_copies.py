"""The copies of a volume or of projections that the projectors for cones read."""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection.column_rays import STORED_SIZE, column_rays, store_column_rays
from xraygrad_kernels.projection.ray_table import (
    DIRECTION,
    any_tilted,
    at_pixel,
    direction_scale,
    sample_spacing,
)
from xraygrad_kernels.runtime.build import Kernel, arguments, kernel, per_backend
from xraygrad_kernels.runtime.memory import load_float32, storer
from xraygrad_kernels.runtime.status import halted

#: The least number of zeros at each end of a transposed axis. They stand in for bounds checks.
BORDER = wp.constant(3)
#: The number of columns that one thread copies, which fill one 32-byte sector.
COLUMNS_PER_THREAD = wp.constant(8)
_store = storer(wp.float32, wp.float32, False)
# source: float32, (views, rows, columns). A volume is copied as (batch, nz, ny·nx).
# target: float32, (views, columns, upright_pitch), or for tilted views (views, rows, tilted_pitch).
_Arguments: Any = arguments(
    **dict.fromkeys(("source", "target", "table", "tilted_views"), wp.uint64),
    **dict.fromkeys(("rows", "columns", "upright_pitch", "tilted_pitch"), wp.int32),
    view_size=wp.int64,  # the elements from one view of the target to the next
    # A batch may share the source or the table, which then has fewer views than the target.
    **dict.fromkeys(("source_views", "table_views"), wp.int32),
    counted_views=wp.int32,  # the number of views for each element of ``tilted_views``
    **dict.fromkeys(("dx", "dy", "dz"), wp.float32),  # a voxel's sides, divided by the longest
)


@wp.func_native(
    "const float* v = (const float*)line + index + tap;"
    + per_backend("return __ldg(v);", "return *v;")
)
def load_tap(line: wp.uint64, index: wp.uint32, tap: int) -> float:
    """Load element index + tap of a copy. A constant ``tap`` costs no arithmetic."""


@wp.func
def _load(a: _Arguments, view: int, row: int, column: int) -> float:
    return load_float32(a.source, wp.int64((view * a.rows + row) * a.columns + column))


@wp.func
def _thread_run(a: _Arguments, item: int) -> tuple[int, int, int]:
    """Return a thread's view, its place along a transposed line, and its first column.

    It reads a run of columns in one row, and its neighbours take the next rows.
    """
    runs = (a.columns - 1) // COLUMNS_PER_THREAD + 1
    run = item // a.upright_pitch
    return run // runs, item % a.upright_pitch, run % runs * COLUMNS_PER_THREAD


@wp.func
def _transposed_line(a: _Arguments, view: int, column: int) -> wp.uint64:
    """Return the address of the line that holds a column."""
    offset = wp.int64(view) * a.view_size + wp.int64(column) * wp.int64(a.upright_pitch)
    return a.target + wp.uint64(4) * wp.uint64(offset)


@cache
def volume_kernel() -> Kernel:
    """Make the kernel that copies a volume with z innermost, in the middle of a line of zeros."""

    @kernel("copy_volume", _Arguments)
    def copy_volume(a: _Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items or halted(a.status):
            return
        element, place, first = _thread_run(a, item)
        z = place - (a.upright_pitch - a.rows) // 2
        for k in range(COLUMNS_PER_THREAD):
            if first + k < a.columns:
                value = float(0.0)
                if z >= 0 and z < a.rows:
                    value = _load(a, element, z, first + k)
                _store(_transposed_line(a, element, first + k), wp.int64(place), value)

    return copy_volume


@cache
def projections_kernel(planar: bool) -> Kernel:
    """Make the kernel that multiplies projections by the spacing of each ray's samples.

    For upright views it puts the rows innermost. Unless the rays are planar, each column's line
    starts with its ``ColumnRays``, and has zeros on both sides of the pixels. For tilted views it
    keeps the order, and also divides by the square of each ray's speed along its driving axis.
    """
    header, first_row = (0, 0) if planar else (STORED_SIZE, STORED_SIZE + BORDER)

    @kernel("scale_projections", _Arguments)
    def scale_projections(a: _Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items or halted(a.status):
            return
        view, place, first = _thread_run(a, item)
        table_view = view % a.table_views
        tilted = any_tilted(a.tilted_views + wp.uint64(8 * (table_view // a.counted_views)))
        stop = wp.min(first + COLUMNS_PER_THREAD, a.columns)
        stride = int(1)
        if tilted:  # Nothing is transposed, so neighbours take adjacent columns.
            stride = (a.columns - 1) // COLUMNS_PER_THREAD + 1
            place = item // stride % a.upright_pitch
            first = item % stride
            stop = a.columns
        row = place - first_row
        for column in range(first, stop, stride):
            c = centred(column, a.columns)
            value = float(0.0)
            if row >= 0 and row < a.rows:
                d = at_pixel(a.table, table_view, DIRECTION, c, centred(row, a.rows))
                value = _load(a, view % a.source_views, row, column)
                value *= sample_spacing(d, wp.vec3(a.dx, a.dy, a.dz))
                if tilted:
                    speed = wp.max(wp.abs(d)) * direction_scale(a.table, table_view)
                    line = wp.int64(view) * a.view_size + wp.int64(row) * wp.int64(a.tilted_pitch)
                    _store(a.target, line + wp.int64(column), value / (speed * speed))
            if not tilted and place >= header:
                _store(_transposed_line(a, view, column), wp.int64(place), value)
            elif not tilted and place == 0:
                rays = column_rays(a.table, table_view, c)
                store_column_rays(_transposed_line(a, view, column), rays)

    return scale_projections
