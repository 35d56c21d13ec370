"""Smoothed total variation, the usual regularisation of a volume."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import warp as wp

from xraygrad._core.arguments import Array, Shape
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.inputs import Choice, Input
from xraygrad._core.launch import KernelStep
from xraygrad._core.operator import Arguments, ArrayLibrary, Gradients, Operator, Output
from xraygrad._core.steps import Scratch, Step
from xraygrad._core.sums import sum_partials_step, summing_items
from xraygrad._core.workspace import Workspace
from xraygrad._util.errors import ContractError
from xraygrad_kernels.runtime.domains import NON_NEGATIVE
from xraygrad_kernels.runtime.reduction import MAX_PARTIALS
from xraygrad_kernels.runtime.status import Flag
from xraygrad_kernels.total_variation import Variant, total_variation_kernel

_SPATIAL_AXES = (-3, -2, -1)
#: The fewest voxels that are worth a partial sum of their own, by whether it is made on CUDA.
_VOXELS_PER_PART = {False: 2**14, True: 256}


def _negative_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """Check the axes of a volume of this rank, and return them counted from its end."""
    found: list[int] = []
    for axis in axes if isinstance(axes, (list, tuple)) else [axes]:
        if isinstance(axis, bool) or not isinstance(axis, (int, numbers.Integral)):
            raise ContractError(f"axes={axes!r} must be a whole number, or a list or tuple of them")
        number = int(axis)
        if not -rank <= number < rank:
            raise ContractError(f"axes={axes}: {axis} is out of range, as volume has {rank} axes")
        negative = number if number < 0 else number - rank
        if negative < -3:
            raise ContractError(
                f"axes={axes}: {axis} is a batch axis, and differences can run only along the "
                "last three axes of volume"
            )
        if negative in found:
            raise ContractError(f"axes={axes} names axis {negative + rank} of volume twice")
        found.append(negative)
    if not found:
        raise ContractError(f"axes={axes} is empty: name at least one axis")
    return tuple(found)


class TotalVariation(Operator):
    """One kernel computes the sum, the gradient or both, or their tangents."""

    inputs = {
        "volume": Input("(slices, ny, nx)", differentiable=True, batched=True),
        "smoothing": Input("(1,)", domain=NON_NEGATIVE, number=True),
        "reduction": Choice(("sum", "batch")),
    }
    has_second_derivatives = True

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        shape = self.arrays["volume"].shape
        axes = _negative_axes(arguments.get("axes"), len(shape))
        batched, per_image = "volume" in self.batched, arguments["reduction"] == "batch"
        if per_image and not batched:
            raise ContractError(
                f"reduction='batch' needs a batch axis, but volume has shape {shape}: "
                "give it shape (batch, slices, ny, nx)"
            )
        along = tuple(axis in axes for axis in _SPATIAL_AXES)
        self._variant = Variant(self.real, along, batched, per_image)
        self.outputs = {"out": Output(shape[:1] if per_image else (1,), self.real, not per_image)}

    @classmethod
    def unpack(cls, arguments: dict[str, Any], workspace: Workspace) -> dict[str, Any]:
        if isinstance(arguments.get("axes"), list):  # Only a hashable call's recipe is remembered.
            return arguments | {"axes": tuple(arguments["axes"])}
        return arguments

    @classmethod
    def broadcast(cls, arguments: dict[str, Any], library: ArrayLibrary) -> Shape | None:
        """Count the axes from the end, so that they stay right when leading axes come and go."""
        rank = arguments["volume"].ndim
        if rank >= 3:  # Otherwise it is the volume's shape that is refused.
            arguments["axes"] = _negative_axes(arguments["axes"], rank)
        return None

    def forward(self) -> list[Step]:
        return self._value_steps(tangents=0)

    def forward_with_gradients(self, gradients: Gradients) -> list[Step]:
        return self._value_steps(tangents=0, gradient=bool(gradients))

    def jvp(self, tangents: Sequence[str]) -> list[Step]:
        return self._value_steps(tangents=1)

    def second_jvp(self, tangents: Sequence[str], second_tangents: Sequence[str]) -> list[Step]:
        return self._value_steps(tangents=2)

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        return self._gradient_steps(tangents=0, accumulate=accumulate)

    def hvp(self, tangents: Sequence[str], gradients: Gradients) -> list[Step]:
        return self._gradient_steps(tangents=1, accumulate=False)

    def _value_steps(self, tangents: int, gradient: bool = False) -> list[Step]:
        volume, out, cuda = self.arrays["volume"], self.outputs["out"], self.device.is_cuda
        variant = self._variant._replace(tangents=tangents)
        kernel = total_variation_kernel(out.dtype, None, gradient, False, variant)
        partials = Scratch(0, 8 * MAX_PARTIALS)
        fields = self._fields(tangents, gradient) | {"out": "out", "partials": partials}
        work = 8 * volume.size
        if not variant.per_image:
            return [KernelStep(kernel, summing_items(volume.size, self.device), fields, work)]
        batch, voxels = self.lengths["batch"], math.prod(volume.shape[1:])
        parts = max(1, min(voxels // _VOXELS_PER_PART[cuda], MAX_PARTIALS // max(batch, 1)))
        items = batch * parts * (32 if cuda else 1)
        steps: list[Step] = [KernelStep(kernel, items, fields | {"parts": parts}, work)]
        if parts > 1:
            flag = Flag.GRADIENT if tangents else Flag.VALUE
            steps.append(
                sum_partials_step(
                    partials, "out", out.dtype, batch, parts, by_block=cuda, flag=flag
                )
            )
        return steps

    def _gradient_steps(self, tangents: int, accumulate: bool) -> list[Step]:
        size, variant = self.arrays["volume"].size, self._variant._replace(tangents=tangents)
        kernel = total_variation_kernel(None, self.outputs["out"].dtype, True, accumulate, variant)
        fields = self._fields(tangents, gradient=True) | {"seed": "seed"}
        return [KernelStep(kernel, summing_items(size, self.device), fields, 8 * size)]

    def _fields(self, tangents: int, gradient: bool) -> dict[str, Any]:
        arrays = ["volume", "tangent_volume", "second_tangent_volume"][: 1 + tangents]
        if gradient:
            arrays.append("out_grad_volume")
        fields: dict[str, Any] = {name: name for name in arrays}
        fields["smoothing" if "smoothing" in self.numbers else "smoothing_array"] = "smoothing"
        fields |= dict(zip(("nz", "ny", "nx"), self.arrays["volume"].shape[-3:], strict=True))
        return fields | {"batch": self.lengths.get("batch", 1)}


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
    axes: int | Sequence[int] = (-3, -2, -1),
    reduction: str = "sum",
) -> Array:
    """Compute a volume's smoothed isotropic total variation, which favours sharp edges.

    It is the sum over voxels of √(‖∇v‖² + smoothing²) - smoothing. ∇v is the forward difference
    along each of ``axes``, and is zero past the last voxel. It has first and second derivatives in
    the volume. See :doc:`/projection`.

    Args:
        volume: The volume v. float32 or float64, (slices, ny, nx) or (batch, slices, ny, nx).
        smoothing: In the volume's unit; non-negative. A number, or an array of one element in the
            volume's dtype. Differences well below it cost their square rather than their size.
            At 0, every derivative of a flat region is 0.
        out: Receives the result. It is allocated if it is left out.
        out_grad_volume: Receives the gradient in ``volume``, from the same pass as the result. It
            has that input's shape and dtype. In a batch, each volume gets that of its own sum.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.
        axes: The axis or axes along which differences run, among the last three of ``volume``.
            Negative ones count from its end, so (-2, -1) treats each slice as an image.
        reduction: ``"sum"`` adds up everything. ``"batch"`` gives a sum for each volume of a batch.

    Returns:
        One element, or (batch,) for ``"batch"``, in the volume's unit and dtype. The array for a
        ``"sum"`` may also be float64.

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
    axes: int | Sequence[int] = (-3, -2, -1),
    reduction: str = "sum",
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`total_variation`.

    The gradient is -seed·div(∇v / √(‖∇v‖² + smoothing²)), where ∇ takes forward differences along
    ``axes`` and -div is its adjoint. It overwrites the gradient's array. See :doc:`/projection`.

    Args:
        volume: The volume v. float32 or float64, (slices, ny, nx) or (batch, slices, ny, nx).
        smoothing: In the volume's unit; non-negative. A number, or an array of one element in the
            volume's dtype. Differences well below it cost their square rather than their size.
            At 0, every derivative of a flat region is 0.
        seed: The gradient in the result, whose shape and dtype it has: one element, or
            (batch,) for ``"batch"``, in the volume's dtype. That of a ``"sum"`` may be float64.
        out_grad_volume: Receives the gradient in ``volume``. It has that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
        axes: The axis or axes along which differences run, among the last three of ``volume``.
            Negative ones count from its end, so (-2, -1) treats each slice as an image.
        reduction: ``"sum"`` adds up everything. ``"batch"`` gives a sum for each volume of a batch.
    """
    return call(total_variation_vjp, locals())
