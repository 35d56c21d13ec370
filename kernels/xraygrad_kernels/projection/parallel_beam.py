"""Parallel-beam projection by Joseph's method, and backprojection as its exact adjoint.

Both kernels gather, so neither needs atomics. In each view the *driving axis* is whichever of x and
y the rays cross faster, and a ray is sampled once in each line of voxels along it. In line j, the
ray of detector column b lies at offset + b·per_column + j·per_line on the other axis. It takes
voxel i there with the weight hat(position - i), times the spacing of the samples.

A view's row of the *ray table* is (offset, per_column, per_line, ±spacing). The first three are in
voxels. The spacing is a length, and is positive if y is the driving axis.

References:
    P. M. Joseph, IEEE Trans. Med. Imaging 1 (1982) 192.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import fma, hat, quotient
from xraygrad_kernels.projection.stacks import (
    GATHER_FIELDS,
    RUN,
    Tiling,
    load_view,
    locator,
    stack_functions,
    store_view,
    unstacker,
)
from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel
from xraygrad_kernels.runtime.memory import loader
from xraygrad_kernels.runtime.status import halted

_Arguments: Any = arguments(
    **GATHER_FIELDS,
    table=wp.uint64,  # float32, (bordered(views), 4), or as fan_beam describes
    table_width=wp.int32,  # bordered(columns), for a fan beam
    reach=wp.int32,  # the number of columns on either side of a voxel whose rays may touch it
)


@cache
def table_kernel(angle_type: DType, center_type: DType) -> Kernel:
    """Make the kernel that computes the ray table in float64. Rows past the last view repeat it."""
    load_angle, load_center = loader(angle_type), loader(center_type)
    Arguments: Any = arguments(
        table=wp.uint64,  # float32, (items, 4)
        angles=wp.uint64,  # angle_type, (views,), radians
        center=wp.uint64,  # center_type, (1,), the detector column of the rotation axis
        views=wp.int32,
        **dict.fromkeys(
            ("ny", "nx", "dy", "dx", "pitch"), wp.float64
        ),  # the last three are lengths
    )

    @kernel("ray_table", Arguments)
    def ray_table(a: Arguments) -> None:
        view = a.first + wp.tid()
        if view >= a.items:
            return
        angle = wp.float64(load_angle(a.angles, wp.int64(wp.min(view, a.views - 1))))
        center = wp.float64(load_center(a.center, wp.int64(0)))
        # How far one voxel along each axis moves a point across the detector.
        per_x = a.dx * wp.cos(angle)
        per_y = -a.dy * wp.sin(angle)
        along_y = wp.abs(per_x) >= wp.abs(per_y)
        across = wp.where(along_y, per_x, per_y)
        per_column = a.pitch / across
        per_line = -wp.where(along_y, per_y, per_x) / across
        middle = (wp.where(along_y, a.nx, a.ny) - wp.float64(1)) / wp.float64(2)
        middle_line = (wp.where(along_y, a.ny, a.nx) - wp.float64(1)) / wp.float64(2)
        offset = middle - center * per_column - middle_line * per_line
        # offset - offset is 0, unless the centre is not finite, when it makes the spacing NaN.
        spacing = a.dx * a.dy / wp.abs(across) + (offset - offset)
        signed = wp.where(along_y, spacing, -spacing)
        store_view(a.table, view, wp.vec4(wp.vec4d(offset, per_column, per_line, signed)))

    return ray_table


@cache
def project_kernel(
    tiling: Tiling, accumulate: bool, grouped: bool = False, fan: bool = False
) -> Kernel:
    """Make the projector. A thread follows one ray through a few slices at once.

    ``grouped`` describes the projections, as in ``slice_locator``. In a ``fan`` beam the table has
    a row for each ray.
    """
    Stack, Total, origin, add_weighted, _ = stack_functions(tiling.stacking)
    locate = locator(tiling, _Arguments)
    unstack = unstacker(tiling.stacking, _Arguments, accumulate, grouped)

    @wp.func
    def load_ray(a: _Arguments, view: int, column: int) -> wp.vec4:
        row = wp.min(view, a.lines - 1)
        if wp.static(fan):
            row = (row + 1) * a.table_width + 1 + wp.min(column, a.cells - 1)
        return load_view(a.table, row)

    # region book:project
    @kernel("project", _Arguments, launch_bounds=tiling.threads)
    def project(a: _Arguments) -> None:
        if halted(a.status):
            return
        chunk, lane, view, column = locate(a, a.first + wp.tid())
        volume = origin(a.stacked, wp.int64(chunk), wp.int64(a.height * a.width), lane)
        ray = load_ray(a, view, column)
        along_y = ray[3] > 0.0
        samples = wp.where(along_y, a.in_lines, a.in_cells)
        edge = float(wp.where(along_y, a.in_cells, a.in_lines))
        sample_stride = wp.where(along_y, a.width, 1)
        stride = wp.where(along_y, 1, a.width)
        start = fma(float(column), ray[1], ray[0])
        total = Total()
        for run in range(0, wp.max(a.in_lines, a.in_cells), RUN):
            enters = fma(float(run), ray[2], start)
            leaves = fma(float(run + RUN), ray[2], start)
            if run < samples and wp.max(enters, leaves) > -1.0 and wp.min(enters, leaves) < edge:
                part = Stack()
                for k in range(RUN):
                    position = wp.clamp(fma(float(run) + float(k), ray[2], start), -1.0, edge)
                    i = wp.floor(position)
                    cell = a.width + 1 + (run + k) * sample_stride + int(i) * stride
                    part = add_weighted(part, hat(position - i), volume, cell)
                    part = add_weighted(part, hat(position - (i + 1.0)), volume, cell + stride)
                total += Total(part)
        if view < a.lines and column < a.cells:
            unstack(a, total * wp.float64(wp.abs(ray[3])), chunk, lane, view, column)
        # endregion book:project

    return project


@wp.func(inline=True)
def _voxel_in_view(a: _Arguments, ray: wp.vec4, y: float, x: float) -> tuple[float, float, float]:
    """Return a voxel's line j and position i in a view, and the column at or left of its centre."""
    j = wp.where(ray[3] > 0.0, y, x)
    i = wp.where(ray[3] > 0.0, x, y)
    hit = quotient(i - fma(j, ray[2], ray[0]), ray[1])
    return j, i, wp.floor(wp.clamp(hit, -1.0, float(a.in_cells)))


@wp.func(inline=True)
def _weight(ray: wp.vec4, j: float, i: float, column: float) -> float:
    """Return a voxel's weight in a ray, rounded exactly as the projector rounds it."""
    return hat(fma(j, ray[2], fma(column, ray[1], ray[0])) - i)


@cache
def backproject_kernel(tiling: Tiling, accumulate: bool, narrow: bool) -> Kernel:
    """Make the adjoint. A thread takes one (y, x) in a few slices at once.

    ``narrow`` promises that ``reach`` is 1, so that a voxel meets two rays in each view.
    """
    Stack, Total, origin, add_weighted, _ = stack_functions(tiling.stacking)
    locate = locator(tiling, _Arguments)
    unstack = unstacker(tiling.stacking, _Arguments, accumulate, False)

    @wp.func(inline=True)
    def add_view(
        a: _Arguments, part: Stack, sinogram: wp.uint64, view: int, y: float, x: float
    ) -> Stack:
        ray = load_view(a.table, view)
        j, i, left = _voxel_in_view(a, ray, y, x)
        reach = wp.where(narrow, 1, a.reach)
        line = (view + 1) * a.width + 1
        result = Stack(part)
        tap = 1 - reach
        while tap <= reach:
            weight = _weight(ray, j, i, left + float(tap))
            column = int(left) + tap
            if wp.static(not narrow):
                column = wp.clamp(column, -1, a.in_cells)
            result = add_weighted(result, weight, sinogram, line + column)
            tap += 1
        return result

    @wp.func(inline=True)
    def narrow_run(a: _Arguments, sinogram: wp.uint64, run: int, y: float, x: float) -> Stack:
        """Sum a run of views, computing all the weights first so that a CPU vectorises them."""
        cells = wp.vector(dtype=wp.int32, length=RUN)
        lower = wp.vector(dtype=wp.float32, length=RUN)
        upper = wp.vector(dtype=wp.float32, length=RUN)
        k = int(0)
        while k < RUN:
            ray = load_view(a.table, run + k)
            j, i, left = _voxel_in_view(a, ray, y, x)
            cells[k] = (run + k + 1) * a.width + 1 + int(left)
            lower[k] = _weight(ray, j, i, left)
            upper[k] = _weight(ray, j, i, left + 1.0)
            k += 1
        part = Stack()
        for n in range(RUN):
            part = add_weighted(part, lower[n], sinogram, cells[n])
            part = add_weighted(part, upper[n], sinogram, cells[n] + 1)
        return part

    @kernel("backproject", _Arguments, launch_bounds=tiling.threads)
    def backproject(a: _Arguments) -> None:
        if halted(a.status):
            return
        chunk, lane, y, x = locate(a, a.first + wp.tid())
        sinogram = origin(a.stacked, wp.int64(chunk), wp.int64(a.height * a.width), lane)
        total = Total()
        for run in range(0, a.in_lines, RUN):
            part = Stack()
            if wp.static(tiling.threads > 1):  # on CUDA
                for k in range(RUN):
                    part = add_view(a, part, sinogram, run + k, float(y), float(x))
            elif wp.static(narrow):
                part = narrow_run(a, sinogram, run, float(y), float(x))
            else:
                for view in range(run, wp.min(run + RUN, a.in_lines)):
                    part = add_view(a, part, sinogram, view, float(y), float(x))
            total += Total(part)
        if y < a.lines and x < a.cells:
            unstack(a, total, chunk, lane, y, x)

    return backproject
