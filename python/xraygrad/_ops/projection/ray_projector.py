"""The launches of the projector for rays in any direction, its transpose and its derivative."""

import math
from collections.abc import Collection
from typing import Any

import warp as wp

from xraygrad._core.arguments import Shape, byte_size
from xraygrad._core.elementwise.grid import HEADER, one_wave, power_of_two, sum_partials_step
from xraygrad._core.recipe import Arrays, Scan, Scratch, Step, gradient_name
from xraygrad._core.workspace import Workspace
from xraygrad._ops.projection.geometry import SOUND, ConeBeam, Geometry, ParallelBeam
from xraygrad_kernels.elementwise.program import Operand, Role
from xraygrad_kernels.projection import geometry_gradients, ray_adjoint, ray_march, ray_table
from xraygrad_kernels.runtime.domains import FINITE
from xraygrad_kernels.runtime.status import Flag

#: Fewer rays than this would not fill a GPU, so each is shared among threads.
_FEW_RAYS = 2**19


class RayProjector:
    """Maps volumes of one shape to projections and back, given the arrays that place the rays."""

    def __init__(
        self, geometry: Geometry, shapes: tuple[Shape, Shape], placing: Arrays, workspace: Workspace
    ) -> None:
        (nz, ny, nx), (views, rows, columns) = self._shapes = shapes
        self._device, self._cuda = workspace.device, workspace.device.is_cuda
        self._threads = 256 if self._cuda else 1
        dz, dy, dx = sides = geometry.voxel_size
        parallel = isinstance(geometry, ParallelBeam)
        fan = isinstance(geometry, ConeBeam) and nz == rows == 1 and geometry.center_row == 0
        self._planar = (parallel or fan) and "pose" not in placing
        self._table = HEADER.then(16 * ray_table.VIEW_ROWS * views)
        self._extent: dict[str, Any] = {"table": self._table, "nx": nx, "ny": ny, "nz": nz}
        self._extent |= {"views": views, "rows": rows, "columns": columns}
        self._unit = max(sides)
        self._sides = {"dx": dx / self._unit, "dy": dy / self._unit, "dz": dz / self._unit}
        row_pitch, column_pitch = getattr(geometry, "pixel_size", (1.0, 1.0))
        self._placing = self._extent | {name: name for name in placing}
        self._placing |= {f"{k}_bytes": byte_size(a) // max(a.size, 1) for k, a in placing.items()}
        self._placing |= {"dx": dx, "dy": dy, "dz": dz, "column_pitch": column_pitch}
        self._placing |= {
            "row_pitch": dz if parallel else row_pitch,
            "pose_stride": 6 * ("pose" in placing and placing["pose"].ndim == 2),
            "planar": int(self._planar),
            "tilted_views": HEADER,
        }

    def _fill_table(self, **fields: int) -> Step:
        return Step(ray_table.table_kernel(), self._threads, self._placing | fields, 0)

    def scan(self) -> Scan:
        """The check that every view has rays."""
        rule = FINITE._replace(rule=f"{SOUND}, at lengths within 1e12 of a voxel's")
        checked = [Operand("view {} of the geometry", Role.ELEMENT, wp.float64, rule)]
        return Scan(self._extent["views"], checked, lambda k: [self._fill_table(operand=k + 1)])

    def _swap(self, source: str, shape: Shape, height: int, **fields: Any) -> tuple[Scratch, Step]:
        count, rows, columns = shape
        target = self._table.then(4 * count * columns * height)
        fields |= {"source": source, "target": target, "rows": rows, "columns": columns}
        items = count * columns * -(-height // 8)
        return target, Step(
            ray_adjoint.rows_innermost_kernel(), items, fields | {"height": height}, 8 * items
        )

    def _marching(
        self, volume: str, projections: str, shared: int
    ) -> tuple[list[Step], dict[str, Any], Scratch]:
        """The steps that come before a march, its fields, and the last scratch that they use."""
        (nz, ny, nx), (_, rows, _) = shapes = self._shapes
        voxels, rays = map(math.prod, shapes)
        steps, used = [self._fill_table()], self._table
        fields = self._extent | self._sides | {"unit": self._unit, "projections": projections}
        parts = shared if self._cuda and rays <= _FEW_RAYS else 1
        # With z innermost, a detector's rows read adjacent voxels from every side.
        if self._cuda and min(nz, rows) >= 8 and rays * max(shapes[0]) >= 4 * voxels:
            used, swap = self._swap(volume, (1, nz, ny * nx), nz)
            steps.append(swap)
            fields |= {"volume": used, "x_stride": nz, "y_stride": nx * nz, "z_stride": 1}
            tall = power_of_two(rows, 16)
        else:
            fields |= {"volume": volume, "x_stride": 1, "y_stride": nx, "z_stride": ny * nx}
            tall = 1
        fields |= {"parts": parts, "tall": tall, "wide": self._threads // parts // tall}
        return steps, fields, used

    def _tiles(self, fields: dict[str, Any]) -> int:
        return int(-(-fields["rows"] // fields["tall"]) * -(-fields["columns"] // fields["wide"]))

    def _project(self, source: str, target: str, flag: Flag, add: bool) -> list[Step]:
        steps, fields, used = self._marching(source, target, shared=8)
        rays, parts = math.prod(self._shapes[1]), fields["parts"]
        items = fields["views"] * self._tiles(fields) * self._threads
        fields |= {"flag": flag.value}
        if parts > 1:
            fields["partials"] = used.then(8 * parts * rays)
        kernel = ray_march.project_kernel(self._planar, add)
        steps.append(Step(kernel, items, fields, rays * max(self._shapes[0])))
        if parts > 1:
            out = Operand(target, Role.ELEMENT, wp.float32, accumulate=add, flag=flag)
            steps.append(sum_partials_step(fields["partials"], out, rays, parts, False, rays))
        return steps

    def _backproject(self, source: str, target: str, flag: Flag, add: bool) -> list[Step]:
        (nz, ny, nx), shape = self._shapes
        height = shape[1] + 2 * ray_adjoint.BORDER * (not self._planar)
        scaled, swap = self._swap(source, shape, height, table=self._table, **self._sides)
        fields = self._extent | {"tilted_views": HEADER, "scaled": scaled, "height": height}
        fields |= {"volume": target, "unit": self._unit, "flag": flag.value}
        stack = 1 if self._planar else 16 if nz > (128 if self._cuda else 8) else 4
        steps = [self._fill_table(), swap]
        for kernel, per_thread in (
            (ray_adjoint.upright_kernel(stack, self._planar, add), stack),
            (ray_adjoint.tilted_kernel(add), 1),
        ):
            lanes = power_of_two(-(-nz // per_thread), min(self._threads, 32))
            tall = min(2, self._threads)
            wide = self._threads // lanes // tall
            tiles = -(-nz // (lanes * per_thread)) * -(-ny // tall) * -(-nx // wide)
            tiling = {"lanes": lanes, "tall": tall, "wide": wide}
            steps.append(
                Step(kernel, tiles * self._threads, fields | tiling, nz * ny * nx * shape[0])
            )
        return steps

    def steps(self, forward: bool, source: str, target: str, flag: Flag, add: bool) -> list[Step]:
        """Project (or backproject) the array named ``source`` into ``target``."""
        return (self._project if forward else self._backproject)(source, target, flag, add)

    def gradients(
        self, volume: str, projections: str, wanted: Collection[str], add: bool
    ) -> list[Step]:
        """The derivative of Σ projections · project(volume) in these of the placing arrays."""
        steps, fields, used = self._marching(volume, projections, shared=4)
        views, rays = fields["views"], math.prod(self._shapes[1])
        blocks = 4 * one_wave(self._device) // 256 if self._cuda else 64
        groups = min(self._tiles(fields), -(-blocks // max(views, 1)))
        warps, size = (
            groups * (8 if self._cuda else 1),
            views * geometry_gradients.GRADIENTS_PER_VIEW,
        )
        partials = used.then(8 * size * warps)
        slopes = partials.then(8 * size)
        fields |= {"partials": partials, "groups": groups}
        outputs = {gradient_name(name): gradient_name(name) for name in wanted}
        last = self._placing | outputs | {"ray_gradients": slopes, "accumulate": int(add)}
        march = geometry_gradients.ray_gradients_kernel(self._planar)
        return [
            *steps,
            Step(march, views * groups * self._threads, fields, rays * max(self._shapes[0])),
            sum_partials_step(
                partials, Operand("", Role.ELEMENT, wp.float64), size, warps, self._cuda, out=slopes
            ),
            Step(geometry_gradients.parameters_kernel(), self._threads, last, 0),
        ]
