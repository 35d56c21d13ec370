"""The likelihood of measured photon counts."""

from dataclasses import replace

import warp as wp

from xraygrad._core.arguments import Array
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.elementwise.loss import ElementwiseLoss
from xraygrad._core.elementwise.operator import MASK, ElementInput
from xraygrad._core.inputs import Choice, SameAsFirst
from xraygrad._core.workspace import Workspace
from xraygrad._ops.transmission.workspace import BEAM, TransmissionOperator
from xraygrad_kernels.elementwise.program import Formula, Role
from xraygrad_kernels.elementwise.tangents import Derivatives
from xraygrad_kernels.runtime.domains import NON_NEGATIVE
from xraygrad_kernels.transmission import likelihood as kernels


class TransmissionNll(TransmissionOperator, ElementwiseLoss):
    inputs = {
        "L": ElementInput(differentiable=True),
        "counts": ElementInput(dtypes=(SameAsFirst, wp.uint16), domain=NON_NEGATIVE),
        "n0": BEAM,
        "exposure": replace(
            BEAM,
            number=False,
            optional=True,
            roles=(Role.LEADING, Role.ELEMENT, Role.DEVICE_SCALAR),
        ),
        "background": replace(BEAM, optional=True),
        "mask": MASK,
        "reduction": Choice(("none", "sum", "mean", "batch")),
    }

    def formula(self) -> Formula:
        return kernels.transmission_nll("exposure" in self.operands, "background" in self.operands)

    def derivatives(self) -> Derivatives:
        has_exposure, has_background = "exposure" in self.operands, "background" in self.operands
        return kernels.transmission_nll_derivatives(has_exposure, has_background, self.real)


@operator(TransmissionNll)
def transmission_nll(
    L: Array,
    counts: Array,
    n0: float | Array,
    *,
    exposure: Array | None = None,
    background: float | Array | None = None,
    mask: Array | None = None,
    reduction: str = "sum",
    out: Array | None = None,
    out_grad_L: Array | None = None,
    out_grad_n0: Array | None = None,
    out_grad_exposure: Array | None = None,
    out_grad_background: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Compute the Poisson negative log-likelihood of counts that were measured behind an object.

    Each element gives the half-deviance λ - y + y·log(y/λ), where the expected count is λ =
    exposure·n0·exp(-L) + background. It is never negative, and a good fit leaves about ½ for each
    pixel. In PyTorch and JAX, ``n0``, ``background``, ``mask`` and an ``exposure`` of L's rank
    broadcast against L, and the counts and the mask may be integers. See :doc:`/transmission`.

    Args:
        L: Optical depth, which has no unit. float32 or float64, of any shape; finite, and negative
            if need be.
        counts: The measured counts y, in photons; non-negative. They have L's shape, and L's dtype
            or uint16.
        n0: The open-beam count, in photons; finite and non-negative. It is a number, or an array in
            L's dtype that has one element, L's shape, or a trailing part of that shape, as a flat
            field does.
        exposure: A non-negative factor for each view, which is L's first axis, or for each element,
            or one for all, in L's dtype.
        background: The dark count, in photons, in any form that ``n0`` may take.
        mask: bool or uint8, in any shape that ``n0`` may have. Elements where it is false
            contribute exactly 0, whatever they hold.
        reduction: ``"sum"``, ``"mean"`` (over the unmasked elements), ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        out: Receives the result. It is allocated if it is left out.
        out_grad_L: Receives the gradient in ``L``, from the same pass as the result. It has that
            input's shape and dtype.
        out_grad_n0: Receives the gradient in ``n0``, from the same pass as the result. It has that
            input's shape and dtype.
        out_grad_exposure: Receives the gradient in ``exposure``, from the same pass as the result.
            It has that input's shape and dtype.
        out_grad_background: Receives the gradient in ``background``, from the same pass as the
            result. It has that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        One element in L's dtype (or float64 if the array for it is); with ``reduction="batch"``,
        one for each index of the first axis, in L's dtype; or with ``"none"``, an array like L.
    """
    return call(transmission_nll, locals())


@vjp_of(transmission_nll)
def transmission_nll_vjp(
    L: Array,
    counts: Array,
    n0: float | Array,
    *,
    exposure: Array | None = None,
    background: float | Array | None = None,
    mask: Array | None = None,
    reduction: str = "sum",
    seed: Array | None = None,
    out_grad_L: Array | None = None,
    out_grad_n0: Array | None = None,
    out_grad_exposure: Array | None = None,
    out_grad_background: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`transmission_nll`.

    That loss is the half-deviance λ - y + y·log(y/λ), with λ = exposure·n0·exp(-L) + background.
    The gradient in an input x is seed·(1 - y/λ)·∂λ/∂x, summed over the elements that share an x. It
    overwrites those of the gradients' arrays that are given. See :doc:`/transmission`.

    Args:
        L: Optical depth, which has no unit. float32 or float64, of any shape; finite, and negative
            if need be.
        counts: The measured counts y, in photons; non-negative. They have L's shape, and L's dtype
            or uint16.
        n0: The open-beam count, in photons; finite and non-negative. It is a number, or an array in
            L's dtype that has one element, L's shape, or a trailing part of that shape, as a flat
            field does.
        exposure: A non-negative factor for each view, which is L's first axis, or for each element,
            or one for all, in L's dtype.
        background: The dark count, in photons, in any form that ``n0`` may take.
        mask: bool or uint8, in any shape that ``n0`` may have. Elements where it is false
            contribute exactly 0, whatever they hold.
        reduction: ``"sum"``, ``"mean"`` (over the unmasked elements), ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        seed: The gradient in the result, whose shape and dtype it has: one element in L's dtype (or
            float64 if the array for it is); with ``reduction="batch"``, one for each index of the
            first axis; or with ``"none"``, an array like L.
        out_grad_L: Receives the gradient in ``L``. It has that input's shape and dtype.
        out_grad_n0: Receives the gradient in ``n0``. It has that input's shape and dtype.
        out_grad_exposure: Receives the gradient in ``exposure``. It has that input's shape and
            dtype.
        out_grad_background: Receives the gradient in ``background``. It has that input's shape and
            dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(transmission_nll_vjp, locals())
