"""Smoothed total variation, the usual regularisation of a volume."""

from typing import Any

import warp as wp

from xraygrad._core.arguments import Array
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.inputs import Input
from xraygrad._core.launch import KernelStep
from xraygrad._core.operator import Arguments, Gradients, Operator, Output
from xraygrad._core.steps import Scratch, Step
from xraygrad._core.sums import summing_items
from xraygrad._core.workspace import Workspace
from xraygrad_kernels.runtime.domains import NON_NEGATIVE
from xraygrad_kernels.runtime.reduction import MAX_PARTIALS
from xraygrad_kernels.total_variation import total_variation_kernel


class TotalVariation(Operator):
    """One kernel computes the sum, the gradient or both."""

    inputs = {
        "volume": Input("(slices, ny, nx)", differentiable=True),
        "smoothing": Input("(1,)", domain=NON_NEGATIVE, number=True),
    }
    float_types = (wp.float32,)

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        self.outputs = {"out": Output((1,), self.real, total=True)}

    def forward(self) -> list[Step]:
        return self.forward_with_gradients({})

    def forward_with_gradients(self, gradients: Gradients) -> list[Step]:
        kernel = total_variation_kernel(self.outputs["out"].dtype, None, bool(gradients), False)
        return self._steps(kernel, gradients, out="out", partials=Scratch(0, 8 * MAX_PARTIALS))

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        kernel = total_variation_kernel(None, self.outputs["out"].dtype, True, accumulate)
        return self._steps(kernel, gradients, seed="seed")

    def _steps(self, kernel: Any, gradients: Gradients, **fields: Any) -> list[Step]:
        volume = self.arrays["volume"]
        fields |= dict(zip(("nz", "ny", "nx"), volume.shape, strict=True))
        smoothing_field = "smoothing" if "smoothing" in self.numbers else "smoothing_array"
        fields |= {"volume": "volume", smoothing_field: "smoothing"}
        if gradients:
            fields["out_grad_volume"] = "out_grad_volume"
        items = summing_items(volume.size, self.device)
        return [KernelStep(kernel, items, fields, 8 * volume.size)]


@operator(TotalVariation)
def total_variation(
    volume: Array,
    *,
    smoothing: float | Array,
    out: Array | None = None,
    out_grad_volume: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Compute a volume's smoothed isotropic total variation, which favours sharp edges.

    It is the sum over voxels of √(‖∇v‖² + smoothing²) - smoothing. ∇v is the forward difference
    along all three axes, and is zero past the last voxel. See :doc:`/projection`.

    Args:
        volume: The volume v. float32, (slices, ny, nx).
        smoothing: In the volume's unit; non-negative. A number, or a float32 array of one element.
            Differences well below it cost their square rather than their size. At 0, a flat
            region has gradient 0.
        out: Receives the result. It is allocated if it is left out.
        out_grad_volume: Receives the gradient in ``volume``, from the same pass as the result. It
            has that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        One element, in the volume's unit. It is float32, or float64 if the array for it is.

    References:
        L. I. Rudin, S. Osher and E. Fatemi, Physica D 60 (1992) 259.
    """
    return call(total_variation, locals())


@vjp_of(total_variation)
def total_variation_vjp(
    volume: Array,
    *,
    smoothing: float | Array,
    seed: Array | None = None,
    out_grad_volume: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`total_variation`.

    The gradient is -seed·div(∇v / √(‖∇v‖² + smoothing²)), where ∇ takes forward differences and
    -div is its adjoint. It overwrites the gradient's array. See :doc:`/projection`.

    Args:
        volume: The volume v. float32, (slices, ny, nx).
        smoothing: In the volume's unit; non-negative. A number, or a float32 array of one element.
            Differences well below it cost their square rather than their size. At 0, a flat
            region has gradient 0.
        seed: The gradient in the result, whose shape and dtype it has: one element, in the volume's
            unit. It is float32, or float64 if the array for it is.
        out_grad_volume: Receives the gradient in ``volume``. It has that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(total_variation_vjp, locals())
