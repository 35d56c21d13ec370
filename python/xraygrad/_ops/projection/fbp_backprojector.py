"""The steps of the interpolating backprojection that ends FBP and FDK, and of its transpose."""

import math
from typing import Any

import numpy as np
import warp as wp

from xraygrad._core.arguments import Shape
from xraygrad._core.launch import KernelStep
from xraygrad._core.steps import Scratch, Step
from xraygrad._ops.projection.geometry import ConeBeam, ParallelBeam
from xraygrad._ops.projection.slice_projector import (
    contiguous_slices,
    sinogram_slices,
    stack_and_gather,
    tiling_for,
)
from xraygrad_kernels.math.integers import ceil_div
from xraygrad_kernels.projection import fdk
from xraygrad_kernels.projection.stacks import bordered
from xraygrad_kernels.runtime.build import DType


def pixels_at_axis(geometry: ParallelBeam | ConeBeam) -> tuple[float, float, float]:
    """Return the row and column pitches on a detector that is scaled back to the axis.

    The third number is that column pitch over the source's distance, or 0 for a parallel beam.
    """
    row_pitch, column_pitch = geometry.pixel_size
    if isinstance(geometry, ParallelBeam):
        return geometry.voxel_size[0], column_pitch, 0.0
    radius, distance = geometry._values["source_to_axis"], geometry._values["source_to_detector"]
    return row_pitch * radius / distance, column_pitch * radius / distance, column_pitch / distance


class InterpolatingBackprojector:
    """Maps a batch of filtered projections in scratch to volumes, and back by the transpose.

    Args:
        geometry: That of the filtered projections.
        z_offset: The height of the volume's middle above the source.
    """

    def __init__(
        self,
        geometry: ParallelBeam | ConeBeam,
        volume: Shape,
        projections: Shape,
        device: wp.Device,
        batch: int,
        real: DType,
        z_offset: float,
    ) -> None:
        (nz, ny, nx), (views, rows, columns) = self._volume, self._projections = volume, projections
        self._batch, self._real = batch, real
        row_pitch, column_pitch, convergence = pixels_at_axis(geometry)
        dz, dy, dx = geometry.voxel_size
        turns = np.zeros((bordered(views), 2), wp.dtype_to_numpy(real))
        angles = np.asarray(geometry.angles)
        turns[:views] = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        #: The host arrays that the steps name.
        self.constants = {"turns": turns}
        self._scan: dict[str, Any] = {"turns": "turns", "nx": nx, "ny": ny}
        self._scan |= {"dx": dx / column_pitch, "dy": dy / column_pitch}
        self._scan |= {"center": geometry.center, "convergence": convergence}
        self._cone = self._scan | {"nz": nz, "views": views, "rows": rows, "columns": columns}
        self._cone |= {"dz": dz / row_pitch, "bottom": (z_offset - (nz - 1) / 2 * dz) / row_pitch}
        self._cone |= {"center_row": geometry._values.get("center_row", (rows - 1) / 2)}
        #: Whether each slice has a row of its own, and many can be worked on at once.
        self._by_slice = real is wp.float32 and (not convergence or nz == rows == 1)
        self._diverges = bool(convergence)
        self._tiling = tiling_for(batch * nz, device.is_cuda)
        self._images = contiguous_slices(batch * nz, ny, nx)
        self._sinograms = sinogram_slices(batch, projections)

    def backproject(self, source: Scratch, target: str) -> list[Step]:
        """Return the steps that backproject ``source``, which ends the scratch in use."""
        if self._by_slice:
            kernel = fdk.slices_kernel(self._tiling, self._diverges)
            origin = self._sinograms | {"unstacked": source}
            result = self._images | {"unstacked": target}
            return stack_and_gather(kernel, self._tiling, origin, result, source, **self._scan)
        nz, ny, nx = self._volume
        items = self._batch * ceil_div(nz, fdk.PER_THREAD) * ny * nx
        return [self._cone_step(fdk.cone_kernel(self._real), items, source, target)]

    def project(self, source: str, target: Scratch) -> list[Step]:
        """Return the steps that apply the transpose to ``source``, into the last scratch in use."""
        if self._by_slice:
            grouped = "group_size" in self._sinograms
            kernel = fdk.slices_transpose_kernel(self._tiling, self._diverges, grouped)
            origin = self._images | {"unstacked": source}
            result = self._sinograms | {"unstacked": target}
            return stack_and_gather(kernel, self._tiling, origin, result, target, **self._scan)
        views, rows, columns = self._projections
        items = self._batch * ceil_div(rows, fdk.PER_THREAD) * views * columns
        return [self._cone_step(fdk.cone_transpose_kernel(self._real), items, target, source)]

    def _cone_step(self, kernel: Any, items: int, filtered: Scratch, volume: str) -> Step:
        work = self._batch * math.prod(self._volume) * self._projections[0]
        return KernelStep(
            kernel, items, self._cone | {"filtered": filtered, "volume": volume}, work
        )
