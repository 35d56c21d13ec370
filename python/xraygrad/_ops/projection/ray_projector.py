"""The steps of the projector for views in any position, its adjoint and its derivatives."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import warp as wp

from xraygrad._core.arguments import ArrayType, Shape
from xraygrad._core.launch import KernelStep
from xraygrad._core.operator import gradient_name, tangent_name
from xraygrad._core.steps import HEADER, Scratch, Step
from xraygrad._core.sums import one_wave, sum_partials_step
from xraygrad._core.validation import DomainCheck
from xraygrad._ops.projection.geometry import ConeBeam, ParallelBeam, ScanGeometry
from xraygrad._ops.projection.marching import Batch, March, MarchingProjector, skewed
from xraygrad_kernels.elementwise.program import Operand, Role
from xraygrad_kernels.math.integers import ceil_div, next_power_of_two, round_up
from xraygrad_kernels.projection import (
    column_rays,
    geometry_gradients,
    ray_copies,
    ray_gather,
    ray_march,
    ray_table,
    ray_tangents,
    tilted_adjoint,
    upright_adjoint,
    upright_projection,
)
from xraygrad_kernels.projection.tilted_windows import GROUP
from xraygrad_kernels.runtime.build import DType, Kernel
from xraygrad_kernels.runtime.domains import FINITE
from xraygrad_kernels.runtime.status import Flag

#: This many rays or voxels keep a GPU busy, even if each thread takes several.
_PLENTY = 2**22
_VALID_VIEW = FINITE._replace(
    rule="a view whose source lies off the detector's plane, and whose two steps span that plane, "
    "at lengths within 1e12 of a voxel's"
)
#: With no more views than this, storing the adjoint costs as much as gathering it. A warp then
#: takes fewer slices and more of a row, so that its stores lie together.
_FEW_VIEWS = 32
#: The most tiles across a strip of the adjoint's blocks.
_STRIP_WIDTH = 4
#: For the adjoint of tilted views, a warp reads a few rows at about a dozen columns.
_TILTED_SKEW = 12


class RayProjector(MarchingProjector):
    """The projector for a flat detector, whose rays follow from a table of the views."""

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
        super().__init__(geometry, volume, projections, placement, device, batch, real)
        nz, (views, rows, _) = volume[0], projections
        dz, dy, dx = geometry.voxel_size
        parallel = isinstance(geometry, ParallelBeam)
        fan = isinstance(geometry, ConeBeam) and nz == rows == 1 and geometry.center_row == 0
        #: Whether every ray stays in one slice.
        self._planar = (parallel or fan) and "pose" not in placement
        table_bytes = 4 * wp.types.type_size_in_bytes(real) * ray_table.VIEW_ROWS * views
        self._tilted_views = HEADER.then(8 * max(self._poses, 1))
        self._table = self._tilted_views.then(self._poses * table_bytes)
        self._table_step = table_bytes if batch.pose else 0
        #: The fields by which a kernel learns whether any of its views is tilted.
        self._tilt = {"tilted_views": self._tilted_views, "tilted_views_step": 8 * batch.pose}
        row_pitch, column_pitch = getattr(geometry, "pixel_size", (1.0, 1.0))
        self._placement_fields |= self._extent | {"dx": dx, "dy": dy, "dz": dz}
        self._placement_fields |= {
            "table": self._table,
            "column_pitch": column_pitch,
            "row_pitch": dz if parallel else row_pitch,
            "poses": self._poses,
            "planar": int(self._planar),
            "tilted_views": self._tilted_views,
        }

    def _fill_table(self, merged: bool = False, operand: int = 0) -> Step:
        fields = self._placement_fields | {"merged": int(merged), "operand": operand}
        blocks = 1 if merged else self._poses
        return KernelStep(ray_table.table_kernel(self._real), blocks * self._threads, fields, 0)

    def _fill_tangents(self, tangents: Collection[str], target: Scratch) -> Step:
        fields = self._placement_fields | {"table": target}
        fields |= {tangent_name(k): tangent_name(k) for k in tangents if k in self._placement}
        items = self._poses * self._projections[0]
        return KernelStep(ray_tangents.table_tangents_kernel(self._real), items, fields, 0)

    def _start(self) -> March:
        steps = {"table_step": self._table_step, "tangents_step": self._table_step}
        return March([self._fill_table()], {"table": self._table, **steps}, self._table)

    def ray_check(self) -> DomainCheck:
        """Return the check that every view's rays fan out over its pixels."""
        views = Operand("view {} of the geometry", Role.ELEMENT, wp.float64, _VALID_VIEW)
        return DomainCheck(
            self._projections[0], [views], lambda first: [self._fill_table(operand=first + 1)]
        )

    def _needs_offsets(self, elements: int) -> bool:
        """Return whether to take a kernel's variant for batches, which alone serves float64."""
        return elements != 1 or self._real is wp.float64

    def project(self, source: str, target: str, flag: Flag, accumulate: bool) -> list[Step]:
        """Return the steps that project the array named ``source`` into ``target``."""
        batched = self._needs_offsets(self._batch.size)
        kernel = ray_march.project_kernel(self._planar, accumulate, batched, self._real)
        if not self._suits_upright_kernel():
            march = self._before_march(source, target, threads_per_ray=8)
            return self._march(kernel, march, flag, accumulate)
        # Only the device knows whether a view is tilted. One of the two kernels returns at once.
        march = self._before_march(source, target, threads_per_ray=1)
        march.fields.update(self._tilt)
        copied = march if self._cuda else self._copy_volume(march)
        steps = self._march(kernel, copied._replace(fields=march.fields), flag, accumulate)
        return [*steps, self._project_upright(copied.fields | {"flag": flag.value}, accumulate)]

    def _suits_upright_kernel(self) -> bool:
        """Return whether upright views are worth their own projector, and it can take the batch."""
        size = self._batch.size
        is_large = size * self._rays >= _PLENTY or not self._cuda
        has_own_results = self._batch.projections or size == 1
        return self._copy_pays() and is_large and has_own_results and min(self._volume[1:]) >= 2

    def _project_upright(self, fields: dict[str, Any], accumulate: bool) -> Step:
        (views, rows, _), size = self._projections, self._batch.size
        per_thread, threads = upright_projection.ROWS_PER_THREAD, 1
        if self._cuda:
            threads = upright_projection.THREADS
        lanes = min(next_power_of_two(ceil_div(rows, per_thread)), 32, threads)
        # Adjacent views read nearly the same voxels, so a block takes two.
        tile_views = min(2, views, threads)
        fields |= self._tiling(lanes, threads // lanes // tile_views, tile_views, per_thread)
        kernel = upright_projection.project_kernel(accumulate, batched=size != 1)
        items, work = self._tiled_items(fields, threads), self._rays * max(self._volume)
        return self._for_each_element(kernel, items, fields, work, size, threads)

    def project_tangent(self, source: str, target: str, tangents: Collection[str]) -> list[Step]:
        """Return the steps that write ``project``'s tangent, given these in the placement."""
        steps, fields, used = self._before_march(source, target, threads_per_ray=4)
        table = used.then(self._table.size)
        steps = [*steps, self._fill_tangents(tangents, table)]
        kernel = ray_tangents.project_tangents_kernel(self._planar, self._real)
        march = March(steps, fields | {"tangents": table}, table)
        return self._march(kernel, march, Flag.GRADIENT, accumulate=False)

    @property
    def _gathered_views(self) -> int:
        """The number of views that a volume gathers. A shared one gathers the whole batch's."""
        return self._projections[0] * (1 if self._batch.volume else self._batch.size)

    def _gather(self, kernel: Kernel, source: str, target: str, **fields: Any) -> Step:
        views = self._gathered_views
        fields = self._marching_fields(target, source) | {"views": views} | fields
        work = self._voxels * views
        return self._for_each_element(kernel, self._voxels, fields, work, self._volumes)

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
        if self._real is wp.float64:
            kernel = ray_gather.gather_kernel(self._planar, accumulate, self._real, tangent=False)
            return [self._fill_table(), self._gather(kernel, source, target, flag=flag.value)]
        scale = self._scale_projections(source)
        view_step, rows = 4 * scale.fields["view_size"], self._projections[1]
        fields = self._extent | self._tilt | {"views": self._gathered_views, "flag": flag.value}
        fields |= {"table": self._table, "table_step": self._table_step, "unit": self._unit}
        fields |= {"scaled": scale.fields["target"], "view_step": view_step}
        fields |= {"scaled_step": self._projections[0] * view_step}
        fields |= {"volume": target, "volume_step": self._volume_step}
        fields |= {
            f"middle_{axis}": (n - 1) / 2 for axis, n in zip("zyx", self._volume, strict=True)
        }
        fields |= {"middle_row": (rows - 1) / 2 - rows // 2}
        # Only the device knows whether a view is tilted. One of the two kernels returns at once.
        return [
            self._fill_table(merged=not self._batch.volume),
            scale,
            self._backproject_upright(
                fields | {"pitch": scale.fields["upright_pitch"]}, accumulate
            ),
            self._backproject_tilted(fields | {"pitch": scale.fields["tilted_pitch"]}, accumulate),
        ]

    def _scale_projections(self, source: str) -> KernelStep:
        """Return the step that makes the copy of the projections from which the voxels gather."""
        (views, rows, columns), size = self._projections, self._batch.size
        upright_pitch = round_up(column_rays.STORED_SIZE + rows + 2 * ray_copies.BORDER, 8)
        if self._planar:
            upright_pitch = rows
        tilted_pitch = columns if self._planar else skewed(columns, _TILTED_SKEW)
        view_size = round_up(max(columns * upright_pitch, rows * tilted_pitch), 8)
        fields: dict[str, Any] = {"source": source, "rows": rows, "columns": columns}
        fields |= {"target": self._table.then(4 * size * views * view_size), "view_size": view_size}
        fields |= {"upright_pitch": upright_pitch, "tilted_pitch": tilted_pitch}
        fields |= {"source_views": size * views if self._batch.projections else views}
        fields |= {"table": self._table, "table_views": self._poses * views, **self._sides}
        fields |= {"tilted_views": self._tilted_views, "counted_views": self._gathered_views}
        items = size * views * upright_pitch * ceil_div(columns, ray_copies.COLUMNS_PER_THREAD)
        return KernelStep(
            ray_copies.projections_kernel(self._planar), items, fields, size * self._rays
        )

    @property
    def _has_plenty_of_voxels(self) -> bool:
        return not self._cuda or self._volumes * self._voxels >= _PLENTY

    def _backproject_upright(self, fields: dict[str, Any], accumulate: bool) -> Step:
        nz, threads = self._volume[0], upright_adjoint.THREADS if self._cuda else 1
        side, slices = (2, 16) if nz > 8 and self._has_plenty_of_voxels else (1, 4)
        if self._planar:
            side, slices = 1, 1
        most_lanes = 8 if side == 2 and self._gathered_views <= _FEW_VIEWS else 32
        lanes = min(next_power_of_two(ceil_div(nz, slices)), most_lanes, threads)
        height = min(2, threads)
        batched = self._needs_offsets(self._volumes)
        kernel = upright_adjoint.backproject_kernel(side, slices, self._planar, accumulate, batched)
        block = lanes, height, threads // lanes // height
        return self._for_each_tile(kernel, fields, block, side, slices)

    def _backproject_tilted(self, fields: dict[str, Any], accumulate: bool) -> Step:
        is_tall = self._volume[0] > 2 * GROUP and self._has_plenty_of_voxels
        slices = GROUP * (4 if is_tall else 1)
        batched = self._needs_offsets(self._volumes)
        kernel = tilted_adjoint.backproject_kernel(slices, accumulate, batched)
        return self._for_each_tile(
            kernel, fields, (1, 32, 8) if self._cuda else (1, 1, 1), 1, slices
        )

    def _for_each_tile(
        self, kernel: Kernel, fields: dict[str, Any], block: Shape, side: int, slices: int
    ) -> Step:
        """Return the step in which each thread gathers side × side × slices voxels.

        ``block`` is the number of a block's threads along z, y and x.
        """
        (nz, ny, nx), (lanes, height, width) = self._volume, block
        across = ceil_div(nx, width * side)
        strip_width = min(next_power_of_two(across), _STRIP_WIDTH)
        tiles = ceil_div(nz, lanes * slices) * ceil_div(ny, height * side)
        tiles *= round_up(across, strip_width)
        fields |= {"lanes": lanes, "tile_height": height, "tile_width": width}
        fields |= {"slices_per_thread": slices, "strip_width": strip_width}
        threads, work = math.prod(block), self._voxels * self._gathered_views
        return self._for_each_element(kernel, tiles * threads, fields, work, self._volumes, threads)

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
        march = geometry_gradients.ray_gradients_kernel(
            self._planar, batched, self._real, few_rays=fields["parts"] > 1
        )
        items = max(self._poses, 1) * self._threads
        return [
            *steps,
            self._for_each_element(march, views * groups * self._threads, fields, work, size),
            sum_partials_step(partials, per_view, wp.float64, sums, terms, by_block=self._cuda),
            KernelStep(geometry_gradients.parameters_kernel(), items, chain_rule, 0),
        ]
