"""The steps of the parallel-beam projector and its adjoint, which work slice by slice."""

import math
from collections.abc import Mapping
from typing import Any

import warp as wp

from xraygrad._core.arguments import ArrayType, Shape
from xraygrad._core.launch import KernelStep
from xraygrad._core.steps import Scratch, Step
from xraygrad._ops.projection.geometry import ParallelBeam
from xraygrad_kernels.math.integers import ceil_div, next_power_of_two
from xraygrad_kernels.projection import parallel_beam
from xraygrad_kernels.projection.stacks import Stacking, Tiling, bordered, stack_kernel
from xraygrad_kernels.runtime.build import Kernel
from xraygrad_kernels.runtime.status import Flag

#: The fields that describe an unstacked array: see ``stacks.UNSTACKED_FIELDS``.
Layout = dict[str, Any]


def tiling_for(slices: int, cuda: bool) -> Tiling:
    """Stack as many slices as there are, up to what fills a cache line or a vector register."""
    depth = min(next_power_of_two(slices), 32 if cuda else 16)
    if not cuda:
        return Tiling(Stacking(depth, 1), 1, 1)
    lanes = max(depth // 4, 1)
    return Tiling(Stacking(min(depth, 4), lanes), 4, 64 // lanes)


def contiguous_slices(slices: int, lines: int, cells: int) -> Layout:
    """Describe an array of shape (slices, lines, cells)."""
    strides = {"slice_stride": lines * cells, "line_stride": cells}
    return {"slices": slices, "lines": lines, "cells": cells} | strides


def sinogram_slices(batch: int, projections: Shape) -> Layout:
    """Describe a batch of projections, each detector row of which is a slice."""
    views, rows, columns = projections
    layout = contiguous_slices(batch * rows, views, columns)
    if rows > 1:
        layout |= {"slice_stride": columns, "line_stride": rows * columns}
    if rows > 1 and batch > 1:
        layout |= {"group_size": rows, "group_stride": math.prod(projections)}
    return layout


def stack_and_gather(
    kernel: Kernel, tiling: Tiling, origin: Layout, result: Layout, used: Scratch, **fields: Any
) -> list[Step]:
    """Return the steps that copy an input with its slices innermost, and run a kernel on the copy.

    One weight then serves many slices. The copy follows the scratch that is already ``used``.
    """
    stacking = tiling.stacking
    stacks = ceil_div(origin["slices"], stacking.depth)
    height, width = bordered(origin["lines"]), bordered(origin["cells"])
    cells = stacks * height * width
    stacked = {"stacked": used.then(4 * cells * stacking.depth), "height": height, "width": width}
    copy = stack_kernel(stacking, "group_size" in origin)
    stack = KernelStep(copy, cells * stacking.lanes, origin | stacked, cells * stacking.depth)
    tile_lines, tile_cells = tiling.shape
    tiles = ceil_div(result["lines"], tile_lines) * ceil_div(result["cells"], tile_cells)
    items = stacks * tiles * tiling.threads
    fields |= result | stacked | {"in_lines": origin["lines"], "in_cells": origin["cells"]}
    return [stack, KernelStep(kernel, items, fields, items * height, tiling.threads)]


class SliceProjector:
    """Maps a batch of volumes to projections and back, in a parallel beam with no pose.

    The kernels see both as slices of lines of cells. A slice of the projections is a sinogram,
    whose lines are the views.
    """

    def __init__(
        self,
        geometry: ParallelBeam,
        volume: Shape,
        projections: Shape,
        placement: Mapping[str, ArrayType],
        device: wp.Device,
        batch: int = 1,
    ) -> None:
        (slices, ny, nx), (views, _, columns) = volume, projections
        self._tiling = tiling_for(batch * slices, device.is_cuda)
        self._volume = contiguous_slices(batch * slices, ny, nx)
        self._sinograms = sinogram_slices(batch, projections)
        (_, dy, dx), pitch = geometry.voxel_size, geometry.pixel_size[1]
        #: How many detector columns on either side of a voxel have rays that may touch it.
        self._reach = max(1, math.ceil(min(max(dy, dx) / pitch, columns + 1)))
        rows = bordered(views) if views else 0
        self._table = Scratch(0, 16 * rows)
        fields = {"table": self._table, "angles": "angles", "center": "center", "views": views}
        fields |= {"ny": ny, "nx": nx, "dy": dy, "dx": dx, "pitch": pitch}
        kernel = parallel_beam.table_kernel(placement["angles"].dtype, placement["center"].dtype)
        self._fill_table = KernelStep(kernel, rows, fields, rows)

    def project(self, source: str, target: str, flag: Flag, accumulate: bool) -> list[Step]:
        """Return the steps that project the array named ``source`` into ``target``."""
        kernel = parallel_beam.project_kernel(
            self._tiling, accumulate, "group_size" in self._sinograms
        )
        origin = self._volume | {"unstacked": source}
        return self._steps(kernel, origin, self._sinograms | {"unstacked": target}, flag)

    def backproject(self, source: str, target: str, flag: Flag, accumulate: bool) -> list[Step]:
        """Return the steps that backproject the array named ``source`` into ``target``."""
        kernel = parallel_beam.backproject_kernel(self._tiling, accumulate, self._reach == 1)
        # Given the table, the copy scales each view by the length of its rays' steps.
        origin = self._sinograms | {"unstacked": source, "table": self._table}
        return self._steps(kernel, origin, self._volume | {"unstacked": target}, flag)

    def _steps(self, kernel: Kernel, origin: Layout, result: Layout, flag: Flag) -> list[Step]:
        fields = {"table": self._table, "flag": flag.value, "reach": self._reach}
        gather = stack_and_gather(kernel, self._tiling, origin, result, self._table, **fields)
        return [self._fill_table, *gather]
