"""The steps of the projector for rays in any direction, its adjoint and its derivatives."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import warp as wp

from xraygrad._core.arguments import ArrayType, Shape
from xraygrad._core.launch import KernelStep
from xraygrad._core.operator import gradient_name
from xraygrad._core.steps import HEADER, Scratch, Step
from xraygrad._core.sums import one_wave, sum_partials_step
from xraygrad._core.validation import DomainCheck
from xraygrad._ops.projection.geometry import ConeBeam, ParallelBeam, ScanGeometry
from xraygrad_kernels.elementwise.program import Operand, Role
from xraygrad_kernels.math.integers import ceil_div, next_power_of_two
from xraygrad_kernels.projection import geometry_gradients, ray_adjoint, ray_march, ray_table
from xraygrad_kernels.runtime.domains import FINITE
from xraygrad_kernels.runtime.status import Flag

#: Fewer rays than this would not fill a GPU, so each is shared among threads.
_FEW_RAYS = 2**19
_VALID_VIEW = FINITE._replace(
    rule="a view whose source lies off the detector's plane, and whose two steps span that plane, "
    "at lengths within 1e12 of a voxel's"
)


class RayProjector:
    """Maps volumes of one shape to projections and back, given the arrays that place the rays."""

    def __init__(
        self,
        geometry: ScanGeometry,
        volume: Shape,
        projections: Shape,
        placement: Mapping[str, ArrayType],
        device: wp.Device,
    ) -> None:
        (nz, ny, nx), (views, rows, columns) = self._volume, self._projections = volume, projections
        self._device, self._cuda, self._placement = device, device.is_cuda, placement
        self._threads = 256 if self._cuda else 1
        self._rays = math.prod(projections)
        dz, dy, dx = sides = geometry.voxel_size
        parallel = isinstance(geometry, ParallelBeam)
        fan = isinstance(geometry, ConeBeam) and nz == rows == 1 and geometry.center_row == 0
        #: Whether every ray stays in one slice.
        self._planar = (parallel or fan) and "pose" not in placement
        self._table = HEADER.then(16 * ray_table.VIEW_ROWS * views)
        self._extent: dict[str, Any] = {"table": self._table, "nx": nx, "ny": ny, "nz": nz}
        self._extent |= {"views": views, "rows": rows, "columns": columns}
        self._unit = max(sides)
        self._sides = {"dx": dx / self._unit, "dy": dy / self._unit, "dz": dz / self._unit}
        row_pitch, column_pitch = getattr(geometry, "pixel_size", (1.0, 1.0))
        pose_for_each_view = "pose" in placement and len(placement["pose"].shape) == 2
        self._placement_fields = self._extent | {"dx": dx, "dy": dy, "dz": dz}
        self._placement_fields |= {
            "column_pitch": column_pitch,
            "row_pitch": dz if parallel else row_pitch,
            "pose_stride": 6 if pose_for_each_view else 0,
            "planar": int(self._planar),
            "tilted_views": HEADER,
        }
        for name, array in placement.items():
            element_bytes = wp.types.type_size_in_bytes(array.dtype)
            self._placement_fields |= {name: name, f"{name}_bytes": element_bytes}

    def _fill_table(self, **fields: int) -> Step:
        return KernelStep(
            ray_table.table_kernel(), self._threads, self._placement_fields | fields, 0
        )

    def view_check(self) -> DomainCheck:
        """Return the check that every view's rays fan out over its pixels."""
        views = Operand("view {} of the geometry", Role.ELEMENT, wp.float64, _VALID_VIEW)
        return DomainCheck(
            self._projections[0], [views], lambda first: [self._fill_table(operand=first + 1)]
        )

    def _transposed(
        self, source: str, shape: Shape, height: int, **fields: Any
    ) -> tuple[Scratch, Step]:
        """Return a copy in scratch with its last two axes swapped, and the step that makes it."""
        count, rows, columns = shape
        target = self._table.then(4 * count * columns * height)
        fields |= {"source": source, "target": target}
        fields |= {"rows": rows, "columns": columns, "height": height}
        items = count * columns * ceil_div(height, 8)
        return target, KernelStep(ray_adjoint.rows_innermost_kernel(), items, fields, 8 * items)

    def _before_march(
        self, volume: str, projections: str, threads_per_ray: int
    ) -> tuple[list[Step], dict[str, Any], Scratch]:
        """Return the steps before a march along the rays, its fields, and the scratch used."""
        (nz, ny, nx), rows = self._volume, self._projections[1]
        steps, used = [self._fill_table()], self._table
        fields = self._extent | self._sides | {"unit": self._unit, "projections": projections}
        parts = threads_per_ray if self._cuda and self._rays <= _FEW_RAYS else 1
        copy_pays = self._rays * max(self._volume) >= 4 * nz * ny * nx
        # With z innermost, a detector's rows read adjacent voxels from every side.
        if self._cuda and min(nz, rows) >= 8 and copy_pays:
            used, transpose = self._transposed(volume, (1, nz, ny * nx), nz)
            steps.append(transpose)
            fields |= {"volume": used, "x_stride": nz, "y_stride": nx * nz, "z_stride": 1}
            tile_height = min(next_power_of_two(rows), 16)
        else:
            fields |= {"volume": volume, "x_stride": 1, "y_stride": nx, "z_stride": ny * nx}
            tile_height = 1
        fields |= {
            "parts": parts,
            "tile_height": tile_height,
            "tile_width": self._threads // parts // tile_height,
        }
        return steps, fields, used

    def _tiles_per_view(self, fields: dict[str, Any]) -> int:
        _, rows, columns = self._projections
        return ceil_div(rows, fields["tile_height"]) * ceil_div(columns, fields["tile_width"])

    def project(self, source: str, target: str, flag: Flag, accumulate: bool) -> list[Step]:
        """Return the steps that project the array named ``source`` into ``target``."""
        steps, fields, used = self._before_march(source, target, threads_per_ray=8)
        rays, parts = self._rays, fields["parts"]
        items = fields["views"] * self._tiles_per_view(fields) * self._threads
        fields["flag"] = flag.value
        kernel = ray_march.project_kernel(self._planar, accumulate)
        steps.append(KernelStep(kernel, items, fields, rays * max(self._volume)))
        if parts > 1:
            fields["partials"] = partials = used.then(8 * parts * rays)
            options: dict[str, Any] = {"term_stride": rays, "accumulate": accumulate, "flag": flag}
            steps.append(sum_partials_step(partials, target, wp.float32, rays, parts, **options))
        return steps

    def backproject(self, source: str, target: str, flag: Flag, accumulate: bool) -> list[Step]:
        """Return the steps that backproject the array named ``source`` into ``target``."""
        (nz, ny, nx), (views, rows, _) = self._volume, self._projections
        height = rows if self._planar else rows + 2 * ray_adjoint.BORDER
        scaled, transpose = self._transposed(
            source, self._projections, height, table=self._table, **self._sides
        )
        fields = self._extent | {"tilted_views": HEADER, "scaled": scaled, "height": height}
        fields |= {"volume": target, "unit": self._unit, "flag": flag.value}
        is_tall = nz > (128 if self._cuda else 8)
        upright_slices = 16 if is_tall else 4
        if self._planar:
            upright_slices = 1
        steps = [self._fill_table(), transpose]
        # Only the device knows whether a view is tilted. One of these two returns at once.
        for kernel, slices_per_thread in (
            (ray_adjoint.upright_kernel(upright_slices, self._planar, accumulate), upright_slices),
            (ray_adjoint.tilted_kernel(accumulate), 1),
        ):
            lanes = min(next_power_of_two(ceil_div(nz, slices_per_thread)), self._threads, 32)
            tile_height = min(2, self._threads)
            tile_width = self._threads // lanes // tile_height
            tiles = (
                ceil_div(nz, lanes * slices_per_thread)
                * ceil_div(ny, tile_height)
                * ceil_div(nx, tile_width)
            )
            tiled = fields | {"lanes": lanes, "tile_height": tile_height, "tile_width": tile_width}
            steps.append(KernelStep(kernel, tiles * self._threads, tiled, nz * ny * nx * views))
        return steps

    def placement_gradients(
        self, volume: str, projections: str, wanted: Collection[str], accumulate: bool
    ) -> list[Step]:
        """Return the steps that differentiate Σ projections·project(volume) in the placement."""
        outputs = {gradient_name(k): gradient_name(k) for k in wanted if k in self._placement}
        if not outputs:
            return []
        steps, fields, used = self._before_march(volume, projections, threads_per_ray=4)
        views, work = fields["views"], self._rays * max(self._volume)
        blocks = 4 * one_wave(self._device) // 256 if self._cuda else 64
        groups = min(self._tiles_per_view(fields), ceil_div(blocks, max(views, 1)))
        warps = 8 * groups if self._cuda else groups
        size = views * geometry_gradients.GRADIENTS_PER_VIEW
        partials = used.then(8 * size * warps)
        per_view = partials.then(8 * size)
        fields |= {"partials": partials, "groups": groups}
        chain_rule = self._placement_fields | outputs
        chain_rule |= {"ray_gradients": per_view, "accumulate": int(accumulate)}
        march = geometry_gradients.ray_gradients_kernel(self._planar)
        return [
            *steps,
            KernelStep(march, views * groups * self._threads, fields, work),
            sum_partials_step(partials, per_view, wp.float64, size, warps, by_block=self._cuda),
            KernelStep(geometry_gradients.parameters_kernel(), self._threads, chain_rule, 0),
        ]
