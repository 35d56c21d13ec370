"""The launches of the parallel-beam projector and its transpose, for one geometry and grid."""

import math
from typing import Any

from xraygrad._core.arguments import Shape
from xraygrad._core.elementwise.grid import power_of_two
from xraygrad._core.recipe import Arrays, Scratch, Step
from xraygrad._ops.projection.geometry import ParallelBeam
from xraygrad_kernels.projection.parallel_beam import (
    Tiling,
    backproject_kernel,
    project_kernel,
    table_kernel,
)
from xraygrad_kernels.projection.stacks import Stacking, bordered, stack_kernel
from xraygrad_kernels.runtime.status import Flag


def _tiling(slices: int, cuda: bool) -> Tiling:
    """Stack as many slices as there are, up to what fills a cache line or a vector register."""
    depth = power_of_two(slices, 32 if cuda else 16)
    if not cuda:
        return Tiling(Stacking(depth, 1), 1, 1)
    lanes = max(depth // 4, 1)
    return Tiling(Stacking(min(depth, 4), lanes), 4, 64 // lanes)


def _plain(name: str, shape: Shape, is_volume: bool) -> dict[str, Any]:
    """Where the elements of a volume (slice, line, cell) or projections (line, slice, cell) lie."""
    outer, inner, cells = shape
    keys = ("slices", "slice_stride", "lines", "line_stride")
    values = (
        (outer, inner * cells, inner, cells) if is_volume else (inner, cells, outer, inner * cells)
    )
    return dict(zip(keys, values, strict=True)) | {"plain": name, "cells": cells}


class SliceProjector:
    """Maps volumes of one shape to projections and back, given the angles' and centre's arrays."""

    def __init__(
        self, geometry: ParallelBeam, shapes: tuple[Shape, Shape], placing: Arrays, cuda: bool
    ) -> None:
        self._geometry, self._shapes, self._cuda = geometry, shapes, cuda
        self._dtypes = placing["angles"].dtype, placing["center"].dtype

    def _table(self) -> tuple[Scratch, Step]:
        geometry, views = self._geometry, self._shapes[1][0]
        rows = bordered(views) if views else 0
        table = Scratch(0, 16 * rows)
        (_, ny, nx), (_, dy, dx) = self._shapes[0], geometry.voxel_size
        fields = {"table": table, "angles": "angles", "center": "center", "views": views}
        sizes = {"ny": ny, "nx": nx, "dy": dy, "dx": dx, "pitch": geometry.pixel_size[1]}
        kernel = table_kernel(*self._dtypes)
        return table, Step(kernel, rows, fields | sizes, rows)

    def steps(self, forward: bool, source: str, target: str, flag: Flag, add: bool) -> list[Step]:
        """Project (or backproject) the array named ``source`` into ``target``."""
        shapes = self._shapes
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
