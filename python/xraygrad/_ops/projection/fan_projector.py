"""The steps of the projector for a batch of images in a fan beam, and of its adjoint."""

import math
from collections.abc import Mapping
from typing import Any

import warp as wp

from xraygrad._core.arguments import ArrayType, Shape
from xraygrad._core.launch import KernelStep
from xraygrad._core.steps import Scratch, Step
from xraygrad._ops.projection.geometry import ConeBeam, ScanGeometry
from xraygrad._ops.projection.slice_projector import contiguous_slices, stack_and_gather, tiling_for
from xraygrad_kernels.projection import fan_beam, parallel_beam
from xraygrad_kernels.projection.stacks import Tiling, bordered
from xraygrad_kernels.runtime.status import Flag

#: With fewer voxels than this in a batch, one thread for each patch would not fill a GPU.
_FEW_VOXELS = 2**21


def adjoint_tiling(batch: int, voxels: int, cuda: bool) -> Tiling:
    """Give each thread of the adjoint a patch of voxels, if that leaves enough threads."""
    tiling = tiling_for(batch, cuda)
    if cuda and batch * voxels < _FEW_VOXELS:
        return tiling
    return tiling._replace(patch=(2, 2))


class FanProjector:
    """Maps a batch of images to sinograms and back, stacking them as a parallel beam's slices."""

    @staticmethod
    def serves(
        geometry: ScanGeometry,
        volume: Shape,
        projections: Shape,
        placement: Mapping[str, ArrayType],
        batch: int,
    ) -> bool:
        """Return whether these are several images in a fan beam whose source is clear of them.

        The host cannot know that if ``center_row`` or ``source_to_axis`` is an array.
        """
        if batch < 2 or not isinstance(geometry, ConeBeam) or "pose" in placement:
            return False
        (slices, ny, nx), (_, dy, dx) = volume, geometry.voxel_size
        center_row, radius = geometry.center_row, geometry.source_to_axis
        if not (isinstance(center_row, float) and isinstance(radius, float)):
            return False
        clear = math.hypot(ny * dy, nx * dx) / 2 + fan_beam.CLEARANCE * max(dy, dx)
        return slices == projections[1] == 1 and center_row == 0 and radius >= clear

    def __init__(
        self,
        geometry: ConeBeam,
        volume: Shape,
        projections: Shape,
        placement: Mapping[str, ArrayType],
        device: wp.Device,
        batch: int,
    ) -> None:
        (_, ny, nx), (views, _, columns) = volume, projections
        self._tiling = tiling_for(batch, device.is_cuda)
        self._adjoint_tiling = adjoint_tiling(batch, ny * nx, device.is_cuda)
        self._images = contiguous_slices(batch, ny, nx)
        self._sinograms = contiguous_slices(batch, views, columns)
        height, self._width = bordered(views) if views else 0, bordered(columns)
        self._view_table = Scratch(0, 16 * height)
        self._table = self._view_table.then(16 * height * self._width)
        _, dy, dx = geometry.voxel_size
        lengths: dict[str, Any] = {"dy": dy, "dx": dx, "source_to_axis": geometry.source_to_axis}
        self._relative_lengths = {name: length / max(dy, dx) for name, length in lengths.items()}
        arrays = ("angles", "center", "source_to_detector")
        fields = lengths | {name: name for name in arrays} | {"pitch": geometry.pixel_size[1]}
        fields |= {"table": self._table, "view_table": self._view_table}
        fields |= {"views": views, "width": self._width, "ny": ny, "nx": nx}
        kernel = fan_beam.table_kernel(*(placement[name].dtype for name in arrays))
        self._fill_tables = KernelStep(kernel, height * self._width, fields, height * self._width)

    def project(self, source: str, target: str, flag: Flag, accumulate: bool) -> list[Step]:
        """Return the steps that project the array named ``source`` into ``target``."""
        steps = stack_and_gather(
            parallel_beam.project_kernel(self._tiling, accumulate, fan=True),
            self._tiling,
            self._images | {"unstacked": source},
            self._sinograms | {"unstacked": target},
            used=self._table,
            table=self._table,
            table_width=self._width,
            flag=flag.value,
        )
        return [self._fill_tables, *steps]

    def backproject(self, source: str, target: str, flag: Flag, accumulate: bool) -> list[Step]:
        """Return the steps that backproject the array named ``source`` into ``target``."""
        steps = stack_and_gather(
            fan_beam.backproject_kernel(self._adjoint_tiling, accumulate),
            self._adjoint_tiling,
            self._sinograms | {"unstacked": source},
            self._images | {"unstacked": target},
            used=self._table,
            table=self._table,
            view_table=self._view_table,
            flag=flag.value,
            **self._relative_lengths,
        )
        return [self._fill_tables, *steps]
