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
from xraygrad_kernels.projection.parallel_beam import Tiling
from xraygrad_kernels.projection.stacks import Stacking, bordered, stack_kernel
from xraygrad_kernels.runtime.build import Kernel
from xraygrad_kernels.runtime.status import Flag


def tiling_for(slices: int, cuda: bool) -> Tiling:
    """Stack as many slices as there are, up to what fills a cache line or a vector register."""
    depth = min(next_power_of_two(slices), 32 if cuda else 16)
    if not cuda:
        return Tiling(Stacking(depth, 1), 1, 1)
    lanes = max(depth // 4, 1)
    return Tiling(Stacking(min(depth, 4), lanes), 4, 64 // lanes)


class SliceProjector:
    """Maps volumes of one shape to projections and back, in a parallel beam with no pose.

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
    ) -> None:
        (slices, ny, nx), (views, _, columns) = volume, projections
        self._tiling = tiling_for(slices, device.is_cuda)
        self._volume = {"slices": slices, "lines": ny, "cells": nx}
        self._volume |= {"slice_stride": ny * nx, "line_stride": nx}
        self._sinograms = {"slices": slices, "lines": views, "cells": columns}
        self._sinograms |= {"slice_stride": columns, "line_stride": slices * columns}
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
        kernel = parallel_beam.project_kernel(self._tiling, accumulate)
        origin, result = (
            self._volume | {"unstacked": source},
            self._sinograms | {"unstacked": target},
        )
        return self._steps(kernel, origin, result, flag)

    def backproject(self, source: str, target: str, flag: Flag, accumulate: bool) -> list[Step]:
        """Return the steps that backproject the array named ``source`` into ``target``."""
        kernel = parallel_beam.backproject_kernel(self._tiling, accumulate, self._reach == 1)
        # Given the table, the copy scales each view by the length of its rays' steps.
        origin = self._sinograms | {"unstacked": source, "table": self._table}
        return self._steps(kernel, origin, self._volume | {"unstacked": target}, flag)

    def _steps(
        self, kernel: Kernel, origin: dict[str, Any], result: dict[str, Any], flag: Flag
    ) -> list[Step]:
        """The input is first copied with its slices innermost, so one weight serves them all."""
        tiling, stacking = self._tiling, self._tiling.stacking
        stacks = ceil_div(origin["slices"], stacking.depth)
        height, width = bordered(origin["lines"]), bordered(origin["cells"])
        cells = stacks * height * width
        copy = self._table.then(4 * cells * stacking.depth)
        stacked = {"stacked": copy, "height": height, "width": width}
        stack = KernelStep(
            stack_kernel(stacking), cells * stacking.lanes, origin | stacked, cells * stacking.depth
        )
        tiles = ceil_div(result["lines"], tiling.lines) * ceil_div(result["cells"], tiling.cells)
        items = stacks * tiles * tiling.threads
        fields = result | stacked | {"table": self._table, "flag": flag.value, "reach": self._reach}
        fields |= {"in_lines": origin["lines"], "in_cells": origin["cells"]}
        gather = KernelStep(kernel, items, fields, items * height, tiling.threads)
        return [self._fill_table, stack, gather]
