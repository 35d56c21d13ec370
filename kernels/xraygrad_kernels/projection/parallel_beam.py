"""Joseph's parallel-beam projector and its transpose. Both gather, so neither needs atomics.

In each view, rays step along whichever of the grid's two axes they cross faster. At step j, the
ray of detector column b lies at position offset + b·per_column + j·per_step on the other axis,
and takes voxel i there with weight hat(position - i) times the length of a step. A view's row
of the *ray table* is (offset, per_column, per_step, ±length), with + for steps along y.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.math.bits import fma, hat, quotient
from xraygrad_kernels.projection.stacks import (
    PLAIN_FIELDS,
    RUN,
    Stacking,
    load_view,
    stack_functions,
    unstacker,
)
from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel
from xraygrad_kernels.runtime.memory import loader
from xraygrad_kernels.runtime.status import halted


class Tiling(NamedTuple):
    """The outputs that one CUDA block computes: neighbours, so that they share cached inputs."""

    stacking: Stacking
    lines: int
    cells: int

    @property
    def threads(self) -> int:
        return self.stacking.lanes * self.lines * self.cells


_Arguments: Any = arguments(
    **PLAIN_FIELDS,  # the output
    flag=wp.int32,
    stacked=wp.uint64,  # the input, of this many lines and cells, in a border of this size
    in_lines=wp.int32,
    in_cells=wp.int32,
    height=wp.int32,
    width=wp.int32,
    table=wp.uint64,
    reach=wp.int32,  # detector columns either side of a voxel whose rays may touch it
)


@wp.func_native("((wp::vec4*)table)[view] = row;")
def _store_view(table: wp.uint64, view: int, row: wp.vec4) -> None: ...


@cache
def table_kernel(angle_type: DType, center_type: DType) -> Kernel:
    """Fill the ray table, in float64. Rows past the last view repeat it."""
    load_angle, load_center = loader(angle_type), loader(center_type)
    Arguments: Any = arguments(
        table=wp.uint64,
        angles=wp.uint64,
        center=wp.uint64,
        views=wp.int32,
        **dict.fromkeys(("ny", "nx", "dy", "dx", "pitch"), wp.float64),
    )

    @kernel("ray_table", Arguments)
    def ray_table(a: Arguments) -> None:
        view = a.first + wp.tid()
        if view >= a.items:
            return
        t = wp.float64(load_angle(a.angles, wp.int64(wp.min(view, a.views - 1))))
        center = wp.float64(load_center(a.center, wp.int64(0)))
        # How far one voxel along each axis moves a point across the detector.
        per_x = a.dx * wp.cos(t)
        per_y = -a.dy * wp.sin(t)
        along_y = wp.abs(per_x) >= wp.abs(per_y)
        across = wp.where(along_y, per_x, per_y)
        per_column = a.pitch / across
        per_step = -wp.where(along_y, per_y, per_x) / across
        middle = (wp.where(along_y, a.nx, a.ny) - wp.float64(1)) / wp.float64(2)
        middle_step = (wp.where(along_y, a.ny, a.nx) - wp.float64(1)) / wp.float64(2)
        offset = middle - center * per_column - middle_step * per_step
        length = a.dx * a.dy / wp.abs(across) + (offset - offset)  # NaN if the centre is
        signed = wp.where(along_y, length, -length)
        _store_view(a.table, view, wp.vec4(wp.vec4d(offset, per_column, per_step, signed)))

    return ray_table


@cache
def _locator(tiling: Tiling) -> Any:
    lanes, lines, cells, threads = tiling.stacking.lanes, tiling.lines, tiling.cells, tiling.threads

    @wp.func
    def locate(a: _Arguments, item: int) -> tuple[int, int, int, int]:
        """This thread's chunk, lane, line and cell; the last two may lie past the output."""
        across = (a.cells + cells - 1) // cells
        down = (a.lines + lines - 1) // lines
        tile = item // threads
        within = item % threads // lanes
        line = tile // across % down * lines + within // cells
        return tile // across // down, item % lanes, line, tile % across * cells + within % cells

    return locate


@cache
def project_kernel(tiling: Tiling, accumulate: bool) -> Kernel:
    """One thread per ray and share of a stack."""
    Stack, Total, origin, add_weighted = stack_functions(tiling.stacking)
    locate, unstack = _locator(tiling), unstacker(tiling.stacking, _Arguments, accumulate)

    # region book:project
    @kernel("project", _Arguments, launch_bounds=tiling.threads)
    def project(a: _Arguments) -> None:
        if halted(a.status):
            return
        chunk, lane, view, column = locate(a, a.first + wp.tid())
        volume = origin(a.stacked, wp.int64(chunk), wp.int64(a.height * a.width), lane)
        ray = load_view(a.table, wp.min(view, a.lines - 1))
        along_y = ray[3] > 0.0
        steps = wp.where(along_y, a.in_lines, a.in_cells)
        edge = float(wp.where(along_y, a.in_cells, a.in_lines))
        step_stride = wp.where(along_y, a.width, 1)
        stride = wp.where(along_y, 1, a.width)
        start = fma(float(column), ray[1], ray[0])
        total = Total()
        for run in range(0, wp.max(a.in_lines, a.in_cells), RUN):
            enters = fma(float(run), ray[2], start)
            leaves = fma(float(run + RUN), ray[2], start)
            if run < steps and wp.max(enters, leaves) > -1.0 and wp.min(enters, leaves) < edge:
                part = Stack()
                for k in range(RUN):
                    position = wp.clamp(fma(float(run) + float(k), ray[2], start), -1.0, edge)
                    i = wp.floor(position)
                    cell = a.width + 1 + (run + k) * step_stride + int(i) * stride
                    part = add_weighted(part, hat(position - i), volume, cell)
                    part = add_weighted(part, hat(position - (i + 1.0)), volume, cell + stride)
                total += Total(part)
        if view < a.lines and column < a.cells:
            unstack(a, total * wp.float64(wp.abs(ray[3])), chunk, lane, view, column)
        # endregion book:project

    return project


@wp.func(inline=True)
def _meet(a: _Arguments, ray: wp.vec4, y: float, x: float) -> tuple[float, float, float]:
    """A voxel's step j and position i in a view, and the column just left of its ray."""
    j = wp.where(ray[3] > 0.0, y, x)
    i = wp.where(ray[3] > 0.0, x, y)
    hit = quotient(i - fma(j, ray[2], ray[0]), ray[1])
    return j, i, wp.floor(wp.clamp(hit, -1.0, float(a.in_cells)))


@wp.func(inline=True)
def _weight(ray: wp.vec4, j: float, i: float, column: float) -> float:
    return hat(fma(j, ray[2], fma(column, ray[1], ray[0])) - i)  # rounded as project has it


@cache
def backproject_kernel(tiling: Tiling, accumulate: bool, narrow: bool) -> Kernel:
    """One thread per voxel and share of a stack. ``narrow`` promises a reach of 1."""
    Stack, Total, origin, add_weighted = stack_functions(tiling.stacking)
    locate, unstack = _locator(tiling), unstacker(tiling.stacking, _Arguments, accumulate)

    @wp.func(inline=True)
    def add_view(
        a: _Arguments, part: Stack, views: wp.uint64, view: int, y: float, x: float
    ) -> Stack:
        ray = load_view(a.table, view)
        j, i, left = _meet(a, ray, y, x)
        reach = wp.where(narrow, 1, a.reach)
        line = (view + 1) * a.width + 1
        result = Stack(part)
        tap = 1 - reach
        while tap <= reach:
            weight = _weight(ray, j, i, left + float(tap))
            column = int(left) + tap
            if wp.static(not narrow):
                column = wp.clamp(column, -1, a.in_cells)
            result = add_weighted(result, weight, views, line + column)
            tap += 1
        return result

    @wp.func(inline=True)
    def narrow_run(a: _Arguments, views: wp.uint64, run: int, y: float, x: float) -> Stack:
        """``add_view`` over a run, with all the weights first, so that a CPU vectorises them."""
        cells = wp.vector(dtype=wp.int32, length=RUN)
        lower = wp.vector(dtype=wp.float32, length=RUN)
        upper = wp.vector(dtype=wp.float32, length=RUN)
        k = int(0)
        while k < RUN:
            ray = load_view(a.table, run + k)
            j, i, left = _meet(a, ray, y, x)
            cells[k] = (run + k + 1) * a.width + 1 + int(left)
            lower[k] = _weight(ray, j, i, left)
            upper[k] = _weight(ray, j, i, left + 1.0)
            k += 1
        part = Stack()
        for n in range(RUN):
            part = add_weighted(part, lower[n], views, cells[n])
            part = add_weighted(part, upper[n], views, cells[n] + 1)
        return part

    @kernel("backproject", _Arguments, launch_bounds=tiling.threads)
    def backproject(a: _Arguments) -> None:
        if halted(a.status):
            return
        chunk, lane, y, x = locate(a, a.first + wp.tid())
        views = origin(a.stacked, wp.int64(chunk), wp.int64(a.height * a.width), lane)
        total = Total()
        for run in range(0, a.in_lines, RUN):
            part = Stack()
            if wp.static(tiling.threads > 1):
                for k in range(RUN):
                    part = add_view(a, part, views, run + k, float(y), float(x))
            elif wp.static(narrow):
                part = narrow_run(a, views, run, float(y), float(x))
            else:
                for view in range(run, wp.min(run + RUN, a.in_lines)):
                    part = add_view(a, part, views, view, float(y), float(x))
            total += Total(part)
        if y < a.lines and x < a.cells:
            unstack(a, total, chunk, lane, y, x)

    return backproject
