"""The adjoint of Joseph's projector for any views. A thread takes voxels above each other.

Let a ray have the direction d, and the moment m about a voxel's centre. With both ordered (see
``ray_march``), it misses the centre by m₁/d₀ and m₂/d₀ within the voxel's plane. Its weight is
therefore max(|d₀| − |m₁|, 0)·max(|d₀| − |m₂|, 0) / d₀². The division has been done once for each
ray, by ``ray_copies``, and d₀, m₁ and m₂ are affine in the pixel's column and row.

Most voxels go the fast way of ``tilted_windows``. The rest are near the source, or where the
driving axis changes.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import fma, saturated
from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection.footprints import (
    EXCLUDED,
    VIEWS_PER_RUN,
    Gathering,
    camera,
    element_selector,
    excluded_axes,
    first_voxel,
    footprint_range,
    voxel_centre,
    voxel_storer,
)
from xraygrad_kernels.projection.ray_copies import load_tap
from xraygrad_kernels.projection.ray_march import ordered
from xraygrad_kernels.projection.ray_table import (
    DIRECTION,
    MOMENT,
    SOURCE,
    any_tilted,
    axpy,
    direction_scale,
    driving_axis,
    view_row,
)
from xraygrad_kernels.projection.tilted_windows import (
    GROUP,
    MAX_WINDOW,
    GroupSums,
    add_windows,
    block_shape,
    find_window,
    first_group,
    on_detector,
    tent,
    view_address,
    whole_blocks,
)
from xraygrad_kernels.runtime.build import Kernel, kernel, per_backend
from xraygrad_kernels.runtime.status import halted


@wp.func
def _from_footprint(a: Gathering, view: int, q: wp.vec3) -> float:
    """Return a view's contribution to the voxel at q, wherever the source is.

    Each ray has its own driving axis here, as in the projector.
    """
    u, grad_u = camera(a.table, view, 0, q)
    v, grad_v = camera(a.table, view, 1, q)
    w, grad_w = camera(a.table, view, 2, q)
    to_voxel = q - view_row(a.table, view, SOURCE)
    excluded = excluded_axes(to_voxel, 2.0)
    columns = footprint_range(u, grad_u, w, grad_w, excluded, a.columns, 0.0)
    rows = footprint_range(v, grad_v, w, grad_w, excluded, a.rows, 0.0)
    scale = direction_scale(a.table, view)
    d = wp.mat33()
    moment = wp.mat33()  # about the voxel, with rows as in the table
    for k in range(3):
        d[k] = view_row(a.table, view, DIRECTION + k)
        moment[k] = wp.cross(d[k], q) + view_row(a.table, view, MOMENT + k)
    total = wp.float64(w - w)  # 0, or NaN for a degenerate view
    for column in range(columns[0], columns[1] + 1):
        column_d = axpy(centred(column, a.columns), d[1], d[0])
        column_moment = axpy(centred(column, a.columns), moment[1], moment[0])
        part = float(0.0)
        for row in range(rows[0], rows[1] + 1):
            direction = axpy(centred(row, a.rows), d[2], column_d)
            axis = driving_axis(direction)
            speed = ordered(direction, axis)[0] * scale
            m = ordered(axpy(centred(row, a.rows), moment[2], column_moment), axis) * scale
            ahead = wp.sign(speed) * ordered(to_voxel, axis)[0] + 0.5  # of the source
            weight = tent(speed, m[1]) * tent(speed, m[2]) * saturated(ahead)
            value = load_tap(view_address(a, view), wp.uint32(row * a.pitch + column), 0)
            part = fma(weight, value, part)
        total += wp.float64(part)
    return float(total)


@cache
def _run_sums(slices: int) -> tuple[Any, Any, Any]:
    """Make the type of a thread's float32 sums, and the functions that get and set a group's.

    On CUDA they would crowd the registers, so they lie in shared memory and the type goes unused.
    """
    Run = wp.types.vector(slices, wp.float32)

    @wp.func_native(
        per_backend(
            f"__shared__ float sums[{slices}][256]; float* own = &sums[first][threadIdx.x];"
            "constexpr int stride = 256;",
            "float* own = run.c + first; constexpr int stride = 1;",
        )
        + f"""
        #pragma unroll
        for (int k = 0; k < {GROUP}; ++k)
            if (writes) own[k * stride] = values.c[k]; else values.c[k] = own[k * stride];
        return values;
        """
    )
    def access(run: wp.ref[Run], first: int, values: GroupSums, writes: bool) -> GroupSums: ...

    @wp.func
    def get_group(run: wp.ref[Run], first: int) -> GroupSums:
        return access(run, first, GroupSums(), False)

    @wp.func
    def set_group(run: wp.ref[Run], first: int, values: GroupSums) -> None:
        access(run, first, values, True)

    return Run, get_group, set_group


@cache
def backproject_kernel(slices: int, accumulate: bool, batched: bool = False) -> Kernel:
    """Make the backprojector, in which a thread takes this many slices, a multiple of ``GROUP``."""
    store_voxel, select = voxel_storer(accumulate), element_selector(batched)
    Run, get_group, set_group = _run_sums(slices)
    Total, span = wp.types.vector(slices, wp.float64), float(slices - 1)

    @wp.func
    def add_view(a: Gathering, sums: wp.ref[Run], view: int, q: wp.vec3, remaining: int) -> None:
        """Add one view's contribution to the thread's voxels, the first of which is at q."""
        u, grad_u = camera(a.table, view, 0, q)
        v, grad_v = camera(a.table, view, 1, q)
        w, grad_w = camera(a.table, view, 2, q)
        to_voxel = q - view_row(a.table, view, SOURCE)
        axis = driving_axis(to_voxel)
        excluded = excluded_axes(to_voxel, 2.0)
        at_top = excluded_axes(to_voxel + wp.vec3(0.0, 0.0, span), 2.0)
        has_one_axis = wp.dot(wp.min(excluded, at_top), wp.vec3(1.0)) > 1.5 * EXCLUDED
        has_one_axis = has_one_axis and (axis < 2 or wp.abs(to_voxel[2]) > span)
        is_clear = wp.min(w, fma(span, grad_w[2], w)) > wp.dot(wp.abs(grad_w), wp.vec3(2.0))
        if has_one_axis and is_clear:
            columns = find_window(u, grad_u, w, grad_w, axis, a.columns, span)
            rows = find_window(v, grad_v, w, grad_w, axis, a.rows, span)
            if columns.count == 0 or rows.count == 0:
                return
            block = block_shape(columns.count, rows.count, axis)
            width = whole_blocks(columns.count, block[0])
            height = whole_blocks(rows.count, block[1])
            if width <= wp.min(a.columns, MAX_WINDOW) and height <= wp.min(a.rows, MAX_WINDOW):
                columns = on_detector(columns, width, a.columns)
                rows = on_detector(rows, height, a.rows)
                first = first_group(a, view, q, axis, columns, rows)
                for bottom in range(0, a.slices_per_thread, GROUP):
                    part = add_windows(
                        a, get_group(sums, bottom), view, first, block, float(bottom)
                    )
                    set_group(sums, bottom, part)
                return
        for bottom in range(0, a.slices_per_thread, GROUP):
            part = get_group(sums, bottom)
            for own in range(wp.min(GROUP, remaining - bottom)):
                value = _from_footprint(a, view, q + wp.vec3(0.0, 0.0, float(bottom + own)))
                for k in range(GROUP):
                    part[k] = part[k] + wp.where(k == own, value, 0.0)
            set_group(sums, bottom, part)

    @kernel("backproject_tilted", Gathering, launch_bounds=(256, 2))
    def backproject_tilted(batch: Gathering) -> None:
        a, item = select(batch, batch.first + wp.tid())
        if halted(a.status) or not any_tilted(a.tilted_views):
            return
        at = first_voxel(a, item, 1, slices)
        if at[0] >= a.nx or at[1] >= a.ny:
            return
        q = voxel_centre(a, at)
        total = Total()
        sums = Run()
        for run in range(0, a.views, VIEWS_PER_RUN):
            for bottom in range(0, a.slices_per_thread, GROUP):
                set_group(sums, bottom, GroupSums())
            for view in range(run, wp.min(run + VIEWS_PER_RUN, a.views)):
                add_view(a, sums, view, q, a.nz - at[2])
            for bottom in range(0, a.slices_per_thread, GROUP):
                part = get_group(sums, bottom)
                for k in range(GROUP):
                    total[bottom + k] = total[bottom + k] + wp.float64(part[k])
        for k in range(a.slices_per_thread):
            store_voxel(a, at + wp.vec3i(0, 0, k), total[k])

    return backproject_tilted
