"""The steps that follow each ray through the volume, whatever it is that places the rays."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import warp as wp

from xraygrad._core.arguments import MAX_SIZE, ArrayType, Shape
from xraygrad._core.launch import KernelStep
from xraygrad._core.steps import HEADER, Scratch, Step
from xraygrad._core.sums import sum_partials_step
from xraygrad._ops.projection.geometry import ScanGeometry
from xraygrad_kernels.math.integers import ceil_div, next_power_of_two, round_up
from xraygrad_kernels.projection import ray_copies
from xraygrad_kernels.runtime.build import DType, Kernel
from xraygrad_kernels.runtime.status import Flag

#: Fewer rays than this would not fill a GPU, so each is shared among threads.
_FEW_RAYS = 2**19
#: The number of adjacent views whose blocks start together on CUDA.
_VIEW_GROUP = 16
#: The rows in a block's tile, if the volume has z innermost. A warp then reads two lines of it.
_TILE_HEIGHT = 16


class Batch(NamedTuple):
    """The size of a batch, and which of a call's arrays have its axis. The others are shared."""

    size: int = 1
    volume: bool = False
    projections: bool = False
    pose: bool = False


class March(NamedTuple):
    """What comes before a kernel that follows the rays, and that kernel's fields."""

    steps: list[Step]
    fields: dict[str, Any]
    used: Scratch


def skewed(length: int, skew: int) -> int:
    """Pad a line of float32, so that adjacent lines start ``skew`` banks of the cache apart."""
    return length if length < 64 else length + (skew - length) % 32


class MarchingProjector:
    """The base of the projectors that map volumes of one shape to projections, ray by ray.

    The shapes are those of one element of the batch. A shared array that is written gets the sum
    over the batch.
    """

    def __init__(
        self,
        geometry: ScanGeometry,
        volume: Shape,
        projections: Shape,
        placement: Mapping[str, ArrayType],
        device: wp.Device,
        batch: Batch,
        real: DType,
    ) -> None:
        (nz, ny, nx), (views, rows, columns) = self._volume, self._projections = volume, projections
        self._device, self._cuda, self._placement = device, device.is_cuda, placement
        self._batch, self._real = batch, real
        self._threads = 256 if self._cuda else 1
        self._rays, self._voxels = math.prod(projections), math.prod(volume)
        #: The number of volumes and of poses in the batch.
        self._volumes = batch.size if batch.volume else 1
        self._poses = batch.size if batch.pose else 1
        real_bytes = wp.types.type_size_in_bytes(real)
        #: The bytes from one element of the batch to the next.
        self._volume_step = real_bytes * self._voxels if batch.volume else 0
        self._projections_step = real_bytes * self._rays if batch.projections else 0
        #: The length of a line in a copy of the volume that has z innermost.
        self._copy_pitch = skewed(nz + 2 * ray_copies.BORDER, _TILE_HEIGHT)
        self._extent: dict[str, Any] = {"nx": nx, "ny": ny, "nz": nz}
        self._extent |= {"views": views, "rows": rows, "columns": columns}
        dz, dy, dx = sides = geometry.voxel_size
        self._unit = max(sides)
        self._sides = {"dx": dx / self._unit, "dy": dy / self._unit, "dz": dz / self._unit}
        pose = placement["pose"].shape if "pose" in placement else ()
        one_pose = pose[1:] if batch.pose else pose
        #: The fields that say where the arrays that place the rays are, and how to read them.
        self._placement_fields: dict[str, Any] = {
            "pose_stride": 6 if one_pose == (views, 6) else 0,
            "pose_size": math.prod(one_pose) if batch.pose else 0,
        }
        for name, array in placement.items():
            element_bytes = wp.types.type_size_in_bytes(array.dtype)
            self._placement_fields |= {name: name, f"{name}_bytes": element_bytes}

    def _start(self) -> March:
        """Return what every kernel needs to know where the rays run."""
        return March([], self._placement_fields, HEADER)

    def _marching_fields(self, volume: str | Scratch, projections: str) -> dict[str, Any]:
        _, ny, nx = self._volume
        fields = self._start().fields | self._extent | self._sides | {"unit": self._unit}
        fields |= {"projections": projections, "projections_step": self._projections_step}
        fields |= {"volume": volume, "volume_step": self._volume_step}
        return fields | {"x_stride": 1, "y_stride": nx, "z_stride": ny * nx}

    def _copy_pays(self) -> bool:
        """Return whether to read a copy of the volume that has z innermost.

        A detector's rows then read adjacent voxels from every side.
        """
        nz, ny, nx = self._volume
        is_tall = min(nz, self._projections[1]) >= 8 and ny * nx * self._copy_pitch <= MAX_SIZE
        samples = self._batch.size * self._rays * max(self._volume)
        return self._real is wp.float32 and is_tall and samples >= 4 * self._volumes * self._voxels

    def _copy_volume(self, march: March) -> March:
        """Add the step that makes that copy, and point the fields at it."""
        nz, ny, nx = self._volume
        pitch = self._copy_pitch
        size = ny * nx * pitch
        copy = march.used.then(4 * self._volumes * size)
        fields = {"source": march.fields["volume"], "target": copy, "view_size": size}
        fields |= {"rows": nz, "columns": ny * nx, "upright_pitch": pitch}
        items = self._volumes * pitch * ceil_div(ny * nx, ray_copies.COLUMNS_PER_THREAD)
        step = KernelStep(ray_copies.volume_kernel(), items, fields, self._volumes * size)
        zeros_below = (pitch - nz) // 2
        copied = {"volume": Scratch(copy.start + 4 * zeros_below), "x_stride": pitch}
        copied |= {"y_stride": nx * pitch, "z_stride": 1}
        copied |= {"volume_step": 4 * size if self._batch.volume else 0}
        return March([*march.steps, step], march.fields | copied, copy)

    def _tiling(
        self, height: int, width: int, views: int = 1, rows_per_thread: int = 1
    ) -> dict[str, int]:
        """Return the fields that give each block a tile of this many threads along each axis."""
        slots = ceil_div(self._projections[0], views)
        group = min(_VIEW_GROUP // views, next_power_of_two(slots // 4)) if self._cuda else 1
        bands = ceil_div(self._projections[1], height * rows_per_thread)
        fields = {"tile_height": height, "tile_width": width, "tile_views": views}
        return fields | {"bands": bands, "view_group": group}

    def _tiles_per_view(self, fields: Mapping[str, Any]) -> int:
        return fields["bands"] * ceil_div(self._projections[2], fields["tile_width"])

    def _tiled_items(self, fields: Mapping[str, Any], threads: int) -> int:
        """Return the work items that cover one element's rays with such tiles."""
        slots = ceil_div(self._projections[0], fields["tile_views"])
        return round_up(slots, fields["view_group"]) * self._tiles_per_view(fields) * threads

    def _before_march(self, volume: str, projections: str, threads_per_ray: int) -> March:
        """Prepare a march in which up to this many threads may share a ray."""
        steps, _, used = self._start()
        march = March(steps, self._marching_fields(volume, projections), used)
        parts = threads_per_ray if self._cuda and self._batch.size * self._rays <= _FEW_RAYS else 1
        height = 1
        if self._cuda and self._copy_pays():
            march = self._copy_volume(march)
            height = min(next_power_of_two(self._projections[1]), _TILE_HEIGHT)
        march.fields.update(self._tiling(height, self._threads // parts // height), parts=parts)
        return march

    def _for_each_element(
        self,
        kernel: Kernel,
        items: int,
        fields: Mapping[str, Any],
        work: int,
        elements: int,
        threads: int = 256,
    ) -> Step:
        """Return the step that gives each of a batch's elements this many items and this work."""
        fields = {**fields, "element_items": items}
        return KernelStep(kernel, elements * items, fields, elements * work, threads)

    def _march(self, kernel: Kernel, march: March, flag: Flag, accumulate: bool) -> list[Step]:
        """Return all the steps that run a kernel for each pixel, and add up any partial sums."""
        size, rays, parts = self._batch.size, self._rays, march.fields["parts"]
        fields: dict[str, Any] = march.fields | {"flag": flag.value}
        results, terms = (size * rays, parts) if self._batch.projections else (rays, size * parts)
        sums = []
        if terms != 1:
            partials = march.used.then(8 * terms * results)
            fields |= {"partials": partials, "partials_step": 8 * rays}
            fields |= {"partials_stride": size * rays}
            options: dict[str, Any] = {"term_stride": results, "accumulate": accumulate}
            target = fields["projections"]
            sums.append(
                sum_partials_step(
                    partials, target, self._real, results, terms, flag=flag, **options
                )
            )
        items, work = self._tiled_items(fields, self._threads), rays * max(self._volume)
        return [*march.steps, self._for_each_element(kernel, items, fields, work, size), *sums]
