"""The steps of the projector for ``Rays``, its adjoint and its derivatives."""

from collections.abc import Collection
from typing import Any

import warp as wp

from xraygrad._core.launch import KernelStep
from xraygrad._core.operator import gradient_name, tangent_name
from xraygrad._core.steps import HEADER, Step
from xraygrad._core.sums import sum_partials_step
from xraygrad._core.validation import DomainCheck
from xraygrad._ops.projection.geometry_values import HAS_LENGTH
from xraygrad._ops.projection.marching import MarchingProjector
from xraygrad_kernels.elementwise.program import Operand, Role
from xraygrad_kernels.math.integers import ceil_div, next_power_of_two
from xraygrad_kernels.projection import listed_rays, ray_scatter
from xraygrad_kernels.runtime.domains import FINITE
from xraygrad_kernels.runtime.status import Flag


class ListedRayProjector(MarchingProjector):
    """The projector for rays that each have an origin and a direction of their own."""

    def ray_check(self) -> DomainCheck:
        """Return the check that every ray has a direction."""
        fields = {k: self._placement_fields[k] for k in ("directions", "directions_bytes")}
        kernel, rays = listed_rays.direction_check_kernel(), self._rays
        return DomainCheck(
            rays,
            [Operand("directions[{}]", Role.ELEMENT, wp.float64, FINITE._replace(rule=HAS_LENGTH))],
            lambda first: [KernelStep(kernel, rays, fields | {"operand": first}, rays)],
            self._projections,
        )

    def _tangent_fields(self, tangents: Collection[str]) -> dict[str, Any]:
        return {tangent_name(k): tangent_name(k) for k in tangents if k in self._placement}

    def project(self, source: str, target: str, flag: Flag, accumulate: bool) -> list[Step]:
        """Return the steps that project the array named ``source`` into ``target``."""
        march = self._before_march(source, target, threads_per_ray=8)
        kernel = listed_rays.project_kernel(accumulate, self._real)
        return self._march(kernel, march, flag, accumulate)

    def project_tangent(self, source: str, target: str, tangents: Collection[str]) -> list[Step]:
        """Return the steps that write ``project``'s tangent, given these in the placement."""
        march = self._before_march(source, target, threads_per_ray=4)
        march.fields.update(self._tangent_fields(tangents))
        kernel = listed_rays.project_tangents_kernel(self._real)
        return self._march(kernel, march, Flag.GRADIENT, accumulate=False)

    def backproject(self, source: str, target: str, flag: Flag, accumulate: bool) -> list[Step]:
        """Return the steps that backproject the array named ``source`` into ``target``."""
        return self._scatter(source, target, {}, flag, accumulate)

    def backproject_tangent(
        self, source: str, target: str, tangents: Collection[str]
    ) -> list[Step]:
        """Return the steps that write ``backproject``'s tangent, given these in the placement."""
        return self._scatter(source, target, self._tangent_fields(tangents), Flag.GRADIENT, False)

    def _scatter(
        self, source: str, target: str, tangents: dict[str, Any], flag: Flag, accumulate: bool
    ) -> list[Step]:
        """Return the four steps that ``ray_scatter`` describes."""
        (nz, ny, nx), size, volumes = self._volume, self._batch.size, self._volumes
        words = HEADER.then(8 * volumes * (1 + self._voxels))
        largest, sums = words, words._replace(start=words.start + 8 * volumes, size=0)
        terms = self._rays * (1 if self._batch.volume else size)
        sum_bits = (2 * terms).bit_length()  # A tangent at 45° gives a voxel two terms.
        height = min(next_power_of_two(self._projections[1]), 32, self._threads)
        fields = self._marching_fields(sums, source) | tangents | {"sum_bits": sum_bits, "parts": 1}
        fields |= {"volume_step": 8 * self._voxels if self._batch.volume else 0}
        fields |= {"partials": largest, "partials_step": 8 if self._batch.volume else 0}
        fields |= self._tiling(height, self._threads // height)
        scaling = {"sums": sums, "largest": largest, "volume": target, "area": ny * nx, "nz": nz}
        scaling |= {"sum_bits": sum_bits, "unit": self._unit, "flag": flag.value}
        bands = ceil_div(nz, ray_scatter.SLICES_PER_THREAD)
        bound = ray_scatter.largest_kernel(self._real, bool(tangents))
        scatter = ray_scatter.scatter_kernel(self._real, bool(tangents))
        scale_back = ray_scatter.scale_back_kernel(self._real, accumulate)
        items, work = self._tiled_items(fields, self._threads), self._rays * max(self._volume)
        return [
            KernelStep(
                ray_scatter.clear_kernel(), words.size // 8, {"words": words}, words.size // 8
            ),
            self._for_each_element(bound, self._rays, fields, 16 * self._rays, size),
            self._for_each_element(scatter, items, fields, work, size),
            KernelStep(scale_back, volumes * bands * ny * nx, scaling, volumes * self._voxels),
        ]

    def placement_gradients(
        self, volume: str, projections: str, wanted: Collection[str], accumulate: bool
    ) -> list[Step]:
        """Return the steps that differentiate Σ projections·project(volume) in the placement."""
        names = [name for name in wanted if name in self._placement]
        if not names:
            return []
        steps, fields, used = self._before_march(volume, projections, threads_per_ray=1)
        fields |= {gradient_name(k): gradient_name(k) for k in names if k != "pose"}
        size, items = self._batch.size, self._tiled_items(fields, self._threads)
        fields |= {"groups": size, "element_items": items}
        sums = []
        if "pose" in names:
            pose = self._placement["pose"]
            warps = size * fields["views"] * self._tiles_per_view(fields) * (8 if self._cuda else 1)
            terms, partials = 6 * warps // max(pose.size, 1), used.then(8 * 6 * warps)
            fields |= {"partials": partials, "partials_stride": terms}
            options: dict[str, Any] = {"by_block": self._cuda, "accumulate": accumulate}
            target = gradient_name("pose")
            sums.append(
                sum_partials_step(
                    partials, target, pose.dtype, pose.size, terms, flag=Flag.GRADIENT, **options
                )
            )
        kernel = listed_rays.gradients_kernel(accumulate, self._real)
        work = size * self._rays * max(self._volume)
        return [*steps, KernelStep(kernel, items, fields, work), *sums]
