"""Smoothed total variation, the usual prior for a volume."""

from operator import itemgetter

import warp as wp

from xraygrad._core.arguments import (
    REALS,
    Array,
    given,
    reduced_type,
    require_array,
    require_number,
    require_some,
    require_storable,
    require_three_axes,
)
from xraygrad._core.call import operator
from xraygrad._core.elementwise.grid import summing_items
from xraygrad._core.recipe import Layout, Recipe, Scan, Scratch, Step, no_result
from xraygrad._core.validation import finite_scan
from xraygrad._core.workspace import Workspace
from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.domains import NON_NEGATIVE
from xraygrad_kernels.runtime.reduction import MAX_PARTIALS
from xraygrad_kernels.total_variation import total_variation_kernel


class _Variation:
    def __init__(
        self, volume: Array, smoothing: float, gradient: Array | None, workspace: Workspace | None
    ) -> None:
        assert workspace is not None  # the call protocol always passes one
        require_three_axes("volume", volume, "(slices, ny, nx)")
        number = require_number("smoothing", smoothing, NON_NEGATIVE)
        self._fields = dict(zip(("nz", "ny", "nx"), volume.shape, strict=True))
        self._fields["smoothing"] = require_storable("smoothing", number, wp.float32)
        self._size, self._workspace = volume.size, workspace
        self.writes = {}
        for name, array in given(out_grad_volume=gradient).items():
            require_three_axes(name, array, shape=volume.shape)
            self.writes[name] = Layout(volume.shape, wp.float32)

    def scans(self, **arrays: Array) -> list[Scan]:
        return [finite_scan(name, array, self._workspace) for name, array in arrays.items()]

    def steps(self, value: DType | None, seed: DType | None, add: bool = False) -> list[Step]:
        gradient = add or bool(self.writes)
        arrays = {"volume": True, "out": value, "seed": seed, "out_grad_volume": gradient}
        fields = self._fields | {name: name for name, used in arrays.items() if used}
        if value:
            fields["partials"] = Scratch(0, 8 * MAX_PARTIALS)
        kernel = total_variation_kernel(value, seed, gradient, add)
        return [
            Step(kernel, summing_items(self._size, self._workspace.device), fields, 8 * self._size)
        ]


@operator()
def total_variation(
    volume: Array,
    *,
    smoothing: float,
    out: Array | None = None,
    out_grad_volume: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Recipe[Array]:
    """The sum over voxels of √(‖∇v‖² + smoothing²) - smoothing. See :doc:`/projection`.

    ∇v is the forward difference along all three axes, zero past the last voxel.

    Args:
        volume: float32, (slices, ny, nx).
        smoothing: Differences well below this cost their square rather than their size.
            At 0, a flat region has gradient 0.
        out_grad_volume: Receives the gradient from the same pass.
    """
    variation = _Variation(volume, smoothing, out_grad_volume, workspace)
    dtype = reduced_type("out", out, wp.float32)
    writes = {"out": Layout((1,), dtype, total=True)} | variation.writes
    return Recipe(
        f"float32/{'+'.join(writes)}",
        variation.steps(dtype, None),
        writes,
        itemgetter("out"),
        variation.scans(volume=volume),
        ("volume",),
        None if variation.writes else lambda active: variation.steps(None, dtype, add=True),
    )


@operator(vjp_of=total_variation)
def total_variation_vjp(
    volume: Array,
    *,
    smoothing: float,
    seed: Array | None = None,
    out_grad_volume: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> Recipe[None]:
    """The VJP of :func:`total_variation`, for a one-element seed. See :doc:`/projection`."""
    variation = _Variation(volume, smoothing, out_grad_volume, workspace)
    require_some("seed", seed=seed)
    require_some("gradient", out_grad_volume=out_grad_volume)
    seed = require_array("seed", seed, REALS, (1,))
    return Recipe(
        "float32/out_grad_volume",
        variation.steps(None, seed.dtype),
        variation.writes,
        no_result,
        variation.scans(volume=volume, seed=seed),
    )
