"""The launches of the parallel-beam projector and its transpose, for one geometry and grid."""

import math
from typing import Any

import numpy as np
import warp as wp

from xraygrad._arguments import MAX_SIZE, Array, Shape
from xraygrad._errors import ContractError
from xraygrad._geometry import ParallelBeam
from xraygrad._recipe import Scratch, Step
from xraygrad._workspace import Workspace
from xraygrad_kernels.parallel_beam import Tiling, backproject_kernel, project_kernel, table_kernel
from xraygrad_kernels.stacks import Stacking, bordered, stack_kernel
from xraygrad_kernels.status import Flag

#: Positions along an axis are float32, which resolves 1/16 of a voxel at this length.
_MAX_AXIS = 2**20


def _tiling(slices: int, cuda: bool) -> Tiling:
    """Stack as many slices as there are, up to what fills a cache line or a vector register."""
    depth = 1 << max(slices - 1, 0).bit_length()
    if not cuda:
        return Tiling(Stacking(min(depth, 16), 1), 1, 1)
    lanes = min(max(depth // 4, 1), 8)
    return Tiling(Stacking(min(depth, 4), lanes), 4, 64 // lanes)


def _plain(name: str, shape: Shape, is_volume: bool) -> dict[str, Any]:
    """Where the elements of a volume (slice, line, cell) or projections (line, slice, cell) lie."""
    outer, inner, cells = shape
    keys = ("slices", "slice_stride", "lines", "line_stride")
    values = (
        (outer, inner * cells, inner, cells) if is_volume else (inner, cells, outer, inner * cells)
    )
    return dict(zip(keys, values, strict=True)) | {"plain": name, "cells": cells}


class Projector:
    """Maps volumes of one shape to projections, and back."""

    def __init__(self, geometry: ParallelBeam, shape: Shape, workspace: Workspace) -> None:
        self._geometry, self._cuda = geometry, workspace.device.is_cuda
        self.volume_shape = slices, ny, nx = shape
        self.projection_shape = views, _, columns = len(geometry.angles), slices, geometry.columns
        if (
            max(math.prod(shape), math.prod(self.projection_shape)) > MAX_SIZE
            or max(bordered(ny) * bordered(nx), bordered(views) * bordered(columns)) > MAX_SIZE
            or max(ny, nx, columns) > _MAX_AXIS
        ):
            raise ContractError(
                f"a volume of shape {shape} with projections of shape {self.projection_shape} is "
                "over 2^31 - 1 elements or 2^20 along an axis: work on a part at a time"
            )
        self.constants = {
            name: self._on_device(name, getattr(geometry, name), workspace)
            for name in ("angles", "center")
        }

    @staticmethod
    def _on_device(name: str, value: Any, workspace: Workspace) -> Array:
        device = workspace.device
        if not isinstance(value, wp.array):
            host = np.array(value, dtype=np.float64, ndmin=1)
            value = workspace._lasting(lambda: wp.array(host, dtype=wp.float64, device=device))
        elif value.device != device:
            raise ContractError(
                f"the geometry's {name} is on device {value.device}, but this call runs on {device}"
            )
        return value

    def _table(self) -> tuple[Scratch, Step]:
        geometry, views = self._geometry, self.projection_shape[0]
        rows = bordered(views) if views else 0
        table = Scratch(0, 16 * rows)
        (_, ny, nx), (_, dy, dx) = self.volume_shape, geometry.voxel_size
        fields = {"table": table, "angles": "angles", "center": "center", "views": views}
        sizes = {"ny": ny, "nx": nx, "dy": dy, "dx": dx, "pitch": geometry.pixel_size[1]}
        kernel = table_kernel(self.constants["angles"].dtype, self.constants["center"].dtype)
        return table, Step(kernel, rows, fields | sizes, rows)

    def steps(
        self, forward: bool, source: str, target: str, flag: Flag = Flag.NONE, add: bool = False
    ) -> list[Step]:
        """Project (or backproject) the array named ``source`` into ``target``."""
        shapes = (self.volume_shape, self.projection_shape)
        origin = _plain(source, shapes[not forward], is_volume=forward)
        result = _plain(target, shapes[forward], is_volume=not forward)
        tiling = _tiling(origin["slices"], self._cuda)
        stacking = tiling.stacking
        chunks = -(-origin["slices"] // stacking.depth)
        height, width = bordered(origin["lines"]), bordered(origin["cells"])
        cells = chunks * height * width

        table, fill_table = self._table()
        stacked = {
            "stacked": table.then(4 * cells * stacking.depth),
            "height": height,
            "width": width,
        }
        scaling = {} if forward else {"table": table}
        stack = Step(
            stack_kernel(stacking),
            cells * stacking.lanes,
            origin | stacked | scaling,
            cells * stacking.depth,
        )

        widest = max(self._geometry.voxel_size[1:]) / self._geometry.pixel_size[1]
        reach = max(1, math.ceil(min(widest, self._geometry.columns + 1)))
        kernel = (
            project_kernel(tiling, add) if forward else backproject_kernel(tiling, add, reach == 1)
        )
        tiles = chunks * -(-result["lines"] // tiling.lines) * -(-result["cells"] // tiling.cells)
        fields = result | stacked | {"table": table, "flag": flag.value, "reach": reach}
        fields |= {"in_lines": origin["lines"], "in_cells": origin["cells"]}
        items = tiles * tiling.threads
        return [fill_table, stack, Step(kernel, items, fields, items * height, tiling.threads)]
