"""The steps of the projector for rays in any direction, its adjoint and its derivatives."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import warp as wp

from xraygrad._core.arguments import ArrayType, Shape
from xraygrad._core.launch import KernelStep
from xraygrad._core.operator import gradient_name, tangent_name
from xraygrad._core.steps import HEADER, Scratch, Step
from xraygrad._core.sums import one_wave, sum_partials_step
from xraygrad._core.validation import DomainCheck
from xraygrad._ops.projection.geometry import ConeBeam, ParallelBeam, ScanGeometry
from xraygrad_kernels.elementwise.program import Operand, Role
from xraygrad_kernels.math.integers import ceil_div, next_power_of_two
from xraygrad_kernels.projection import (
    geometry_gradients,
    ray_adjoint,
    ray_gather,
    ray_march,
    ray_table,
    ray_tangents,
)
from xraygrad_kernels.runtime.build import DType, Kernel
from xraygrad_kernels.runtime.domains import FINITE
from xraygrad_kernels.runtime.status import Flag

#: Fewer rays than this would not fill a GPU, so each is shared among threads.
_FEW_RAYS = 2**19
_VALID_VIEW = FINITE._replace(
    rule="a view whose source lies off the detector's plane, and whose two steps span that plane, "
    "at lengths within 1e12 of a voxel's"
)


class Batch(NamedTuple):
    """The size of a batch, and which of a call's arrays have its axis. The others are shared."""

    size: int = 1
    volume: bool = False
    projections: bool = False
    pose: bool = False


class RayProjector:
    """Maps volumes of one shape to projections and back, given the arrays that place the rays.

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
        self._poses = batch.size if batch.pose else 1
        dz, dy, dx = sides = geometry.voxel_size
        parallel = isinstance(geometry, ParallelBeam)
        fan = isinstance(geometry, ConeBeam) and nz == rows == 1 and geometry.center_row == 0
        #: Whether every ray stays in one slice.
        self._planar = (parallel or fan) and "pose" not in placement
        real_bytes = wp.types.type_size_in_bytes(real)
        table_bytes = 4 * real_bytes * ray_table.VIEW_ROWS * views
        self._tilted_views = HEADER.then(8 * max(self._poses, 1))
        self._table = self._tilted_views.then(self._poses * table_bytes)
        #: The bytes from one element of the batch to the next.
        self._table_step = table_bytes if batch.pose else 0
        self._volume_step = real_bytes * self._voxels if batch.volume else 0
        self._projections_step = real_bytes * self._rays if batch.projections else 0
        self._extent: dict[str, Any] = {"table": self._table, "nx": nx, "ny": ny, "nz": nz}
        self._extent |= {"views": views, "rows": rows, "columns": columns}
        self._unit = max(sides)
        self._sides = {"dx": dx / self._unit, "dy": dy / self._unit, "dz": dz / self._unit}
        row_pitch, column_pitch = getattr(geometry, "pixel_size", (1.0, 1.0))
        pose = placement["pose"].shape if "pose" in placement else ()
        one_pose = pose[1:] if batch.pose else pose
        self._placement_fields = self._extent | {"dx": dx, "dy": dy, "dz": dz}
        self._placement_fields |= {
            "column_pitch": column_pitch,
            "row_pitch": dz if parallel else row_pitch,
            "pose_stride": 6 if one_pose == (views, 6) else 0,
            "pose_size": math.prod(one_pose),
            "poses": self._poses,
            "planar": int(self._planar),
            "tilted_views": self._tilted_views,
        }
        for name, array in placement.items():
            element_bytes = wp.types.type_size_in_bytes(array.dtype)
            self._placement_fields |= {name: name, f"{name}_bytes": element_bytes}

    def _fill_table(self, merged: bool = False, operand: int = 0) -> Step:
        fields = self._placement_fields | {"merged": int(merged), "operand": operand}
        blocks = 1 if merged else self._poses
        return KernelStep(ray_table.table_kernel(self._real), blocks * self._threads, fields, 0)

    def _fill_tangents(self, tangents: Collection[str], target: Scratch) -> Step:
        fields = self._placement_fields | {"table": target}
        fields |= {tangent_name(k): tangent_name(k) for k in tangents if k in self._placement}
        items = self._poses * self._projections[0]
        return KernelStep(ray_tangents.table_tangents_kernel(self._real), items, fields, 0)

    def view_check(self) -> DomainCheck:
        """Return the check that every view's rays fan out over its pixels."""
        views = Operand("view {} of the geometry", Role.ELEMENT, wp.float64, _VALID_VIEW)
        return DomainCheck(
            self._projections[0], [views], lambda first: [self._fill_table(operand=first + 1)]
        )

    def _transposed(
        self, source: str, shape: Shape, height: int, repeats: bool = False, **fields: Any
    ) -> tuple[Scratch, Step]:
        """Return a copy in scratch with its last two axes swapped, and the step that makes it."""
        count, rows, columns = shape
        target = self._table.then(4 * count * columns * height)
        fields |= {"source": source, "target": target}
        fields |= {"rows": rows, "columns": columns, "height": height}
        items = count * columns * ceil_div(height, 8)
        kernel = ray_adjoint.rows_innermost_kernel(repeats)
        return target, KernelStep(kernel, items, fields, 8 * items)

    def _marching_fields(self, volume: str, projections: str) -> dict[str, Any]:
        _, ny, nx = self._volume
        fields = self._extent | self._sides | {"unit": self._unit}
        fields |= {"table_step": self._table_step, "tangents_step": self._table_step}
        fields |= {"projections": projections, "projections_step": self._projections_step}
        fields |= {"volume": volume, "volume_step": self._volume_step}
        return fields | {"x_stride": 1, "y_stride": nx, "z_stride": ny * nx}

    def _before_march(
        self, volume: str, projections: str, threads_per_ray: int
    ) -> tuple[list[Step], dict[str, Any], Scratch]:
        """Return the steps before a march along the rays, its fields, and the scratch used."""
        (nz, ny, nx), rows = self._volume, self._projections[1]
        steps, used = [self._fill_table()], self._table
        fields = self._marching_fields(volume, projections)
        rays = self._batch.size * self._rays
        volumes = self._batch.size if self._batch.volume else 1
        parts = threads_per_ray if self._cuda and rays <= _FEW_RAYS else 1
        copy_pays = rays * max(self._volume) >= 4 * volumes * self._voxels
        tile_height = 1
        # With z innermost, a detector's rows read adjacent voxels from every side.
        if self._cuda and self._real is wp.float32 and min(nz, rows) >= 8 and copy_pays:
            used, transpose = self._transposed(volume, (volumes, nz, ny * nx), nz)
            steps.append(transpose)
            fields |= {"volume": used, "x_stride": nz, "y_stride": nx * nz, "z_stride": 1}
            tile_height = min(next_power_of_two(rows), 16)
        fields |= {
            "parts": parts,
            "tile_height": tile_height,
            "tile_width": self._threads // parts // tile_height,
        }
        return steps, fields, used

    def _tiles_per_view(self, fields: dict[str, Any]) -> int:
        _, rows, columns = self._projections
        return ceil_div(rows, fields["tile_height"]) * ceil_div(columns, fields["tile_width"])

    def _for_each_element(
        self, kernel: Kernel, items: int, fields: dict[str, Any], work: int, elements: int
    ) -> Step:
        """Return the step that gives each of a batch's elements this many items and this work."""
        fields = fields | {"element_items": items}
        return KernelStep(kernel, elements * items, fields, elements * work)

    def _march(
        self, kernel: Kernel, fields: dict[str, Any], used: Scratch, flag: Flag, accumulate: bool
    ) -> list[Step]:
        """Return the steps that run a kernel for each pixel, and add up any partial sums."""
        size, rays, parts = self._batch.size, self._rays, fields["parts"]
        fields = fields | {"flag": flag.value}
        results, terms = (size * rays, parts) if self._batch.projections else (rays, size * parts)
        sums = []
        if terms != 1:
            partials = used.then(8 * terms * results)
            fields |= {"partials": partials, "partials_step": 8 * rays}
            fields |= {"partials_stride": size * rays}
            options: dict[str, Any] = {"term_stride": results, "accumulate": accumulate}
            target = fields["projections"]
            sums.append(
                sum_partials_step(
                    partials, target, self._real, results, terms, flag=flag, **options
                )
            )
        items = fields["views"] * self._tiles_per_view(fields) * self._threads
        return [
            self._for_each_element(kernel, items, fields, rays * max(self._volume), size),
            *sums,
        ]

    def _needs_offsets(self, elements: int) -> bool:
        """Return whether to take a kernel's variant for batches, which alone serves float64."""
        return elements != 1 or self._real is wp.float64

    def project(self, source: str, target: str, flag: Flag, accumulate: bool) -> list[Step]:
        """Return the steps that project the array named ``source`` into ``target``."""
        steps, fields, used = self._before_march(source, target, threads_per_ray=8)
        batched = self._needs_offsets(self._batch.size)
        kernel = ray_march.project_kernel(self._planar, accumulate, batched, self._real)
        return steps + self._march(kernel, fields, used, flag, accumulate)

    def project_tangent(self, source: str, target: str, tangents: Collection[str]) -> list[Step]:
        """Return the steps that write ``project``'s tangent, given these in the placement."""
        steps, fields, used = self._before_march(source, target, threads_per_ray=4)
        fields["tangents"] = used = used.then(self._table.size)
        steps.append(self._fill_tangents(tangents, used))
        kernel = ray_tangents.project_tangents_kernel(self._planar, self._real)
        return steps + self._march(kernel, fields, used, Flag.GRADIENT, accumulate=False)

    def _backprojections(self) -> tuple[int, int]:
        """Return the number of volumes to write, and the number of views that each gathers.

        A shared volume gathers the whole batch as if it were one long scan.
        """
        size, views = self._batch.size, self._projections[0]
        return (size, views) if self._batch.volume else (1, size * views)

    def _gather(self, kernel: Kernel, source: str, target: str, **fields: Any) -> Step:
        volumes, views = self._backprojections()
        fields = self._marching_fields(target, source) | {"views": views} | fields
        return self._for_each_element(kernel, self._voxels, fields, self._voxels * views, volumes)

    def backproject_tangent(
        self, source: str, target: str, tangents: Collection[str]
    ) -> list[Step]:
        """Return the steps that write ``backproject``'s tangent, given these in the placement."""
        table = self._table.then(self._table.size)
        kernel = ray_gather.gather_kernel(self._planar, False, self._real, tangent=True)
        gather = self._gather(kernel, source, target, tangents=table, flag=Flag.GRADIENT.value)
        return [self._fill_table(), self._fill_tangents(tangents, table), gather]

    def backproject(self, source: str, target: str, flag: Flag, accumulate: bool) -> list[Step]:
        """Return the steps that backproject the array named ``source`` into ``target``."""
        (nz, ny, nx), (views, rows, columns) = self._volume, self._projections
        if self._real is wp.float64:
            kernel = ray_gather.gather_kernel(self._planar, accumulate, self._real, tangent=False)
            return [self._fill_table(), self._gather(kernel, source, target, flag=flag.value)]
        size, (volumes, gathered) = self._batch.size, self._backprojections()
        height = rows if self._planar else rows + 2 * ray_adjoint.BORDER
        scaled, transpose = self._transposed(
            source,
            (size * views, rows, columns),
            height,
            repeats=size != 1,
            source_views=size * views if self._batch.projections else views,
            table_views=self._poses * views,
            table=self._table,
            **self._sides,
        )
        fields = self._extent | {"views": gathered, "table_step": self._table_step}
        fields |= {"tilted_views": self._tilted_views}
        fields |= {"tilted_views_step": 8 if self._batch.pose else 0}
        fields |= {"scaled": scaled, "scaled_step": 4 * views * columns * height, "height": height}
        fields |= {"volume": target, "volume_step": self._volume_step}
        fields |= {"unit": self._unit, "flag": flag.value}
        is_tall = nz > (128 if self._cuda else 8)
        upright_slices = 16 if is_tall else 4
        if self._planar:
            upright_slices = 1
        batched = self._needs_offsets(volumes)
        upright = ray_adjoint.upright_kernel(upright_slices, self._planar, accumulate, batched)
        tilted = ray_adjoint.tilted_kernel(accumulate, batched)
        steps = [self._fill_table(merged=not self._batch.volume), transpose]
        # Only the device knows whether a view is tilted. One of these two returns at once.
        for kernel, slices_per_thread in ((upright, upright_slices), (tilted, 1)):
            lanes = min(next_power_of_two(ceil_div(nz, slices_per_thread)), self._threads, 32)
            tile_height = min(2, self._threads)
            tile_width = self._threads // lanes // tile_height
            tiles = (
                ceil_div(nz, lanes * slices_per_thread)
                * ceil_div(ny, tile_height)
                * ceil_div(nx, tile_width)
            )
            tiled = fields | {"lanes": lanes, "tile_height": tile_height, "tile_width": tile_width}
            items, work = tiles * self._threads, self._voxels * gathered
            steps.append(self._for_each_element(kernel, items, tiled, work, volumes))
        return steps

    def placement_gradients(
        self, volume: str, projections: str, wanted: Collection[str], accumulate: bool
    ) -> list[Step]:
        """Return the steps that differentiate Σ projections·project(volume) in the placement."""
        outputs = {gradient_name(k): gradient_name(k) for k in wanted if k in self._placement}
        if not outputs:
            return []
        steps, fields, used = self._before_march(volume, projections, threads_per_ray=4)
        size, views, work = self._batch.size, fields["views"], self._rays * max(self._volume)
        blocks = 4 * one_wave(self._device) // 256 if self._cuda else 64
        groups = min(self._tiles_per_view(fields), ceil_div(blocks, max(size * views, 1)))
        warps = 8 * groups if self._cuda else groups
        entries = views * geometry_gradients.GRADIENTS_PER_VIEW
        # The elements of a batch that share a pose also share their sums.
        terms, step = (warps, entries * warps) if self._batch.pose else (size * warps, warps)
        sums = self._poses * entries
        partials = used.then(8 * sums * terms)
        per_view = partials.then(8 * sums)
        fields |= {"partials": partials, "partials_stride": terms, "partials_step": 8 * step}
        fields |= {"groups": groups}
        chain_rule = self._placement_fields | outputs
        chain_rule |= {"ray_gradients": per_view, "accumulate": int(accumulate)}
        batched = self._needs_offsets(size)
        march = geometry_gradients.ray_gradients_kernel(self._planar, batched, self._real)
        items = max(self._poses, 1) * self._threads
        return [
            *steps,
            self._for_each_element(march, views * groups * self._threads, fields, work, size),
            sum_partials_step(partials, per_view, wp.float64, sums, terms, by_block=self._cuda),
            KernelStep(geometry_gradients.parameters_kernel(), items, chain_rule, 0),
        ]
