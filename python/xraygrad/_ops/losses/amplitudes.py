"""The likelihoods of measured diffraction amplitudes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import warp as wp

from xraygrad._core.arguments import Array
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.workspace import Workspace
from xraygrad._ops.losses.operator import (
    PER_ROW,
    TRUTH_VALUES,
    Loss,
    Paired,
    Parameter,
    loss_inputs,
)
from xraygrad._ops.losses.sigma_floor import sigma_floor
from xraygrad_kernels.elementwise.program import Role
from xraygrad_kernels.losses import regression, rice
from xraygrad_kernels.runtime.domains import NON_NEGATIVE, POSITIVE

#: Reflections run along the last axis, so that is where an array with fewer axes is put first.
_PER_REFLECTION = replace(PER_ROW, roles=(Role.ELEMENT, Role.TRAILING, *PER_ROW.roles[1:]))


class GaussianXrayNll(Loss):
    functions = (
        regression.gaussian_xray_nll,
        regression.gaussian_xray_nll_derivatives,
        regression.gaussian_xray_nll_hessian,
    )
    inputs = loss_inputs(
        ("sum", "mean", "none"),
        f_obs=Paired(differentiable=False),
        f_calc=Paired(),
        sigma=replace(_PER_REFLECTION, differentiable=False),
        sigma_floor=Parameter(
            domain=NON_NEGATIVE, optional=True, default_from=(sigma_floor, "sigma")
        ),
    )

    def conditions(self) -> Mapping[str, tuple[Any, str]]:
        return {"sigma": (regression.floored_sigma, "positive, as the floor is not: mask it out")}


class RiceXrayNll(Loss):
    functions = rice.rice_xray_nll, rice.rice_xray_nll_derivatives, rice.rice_xray_nll_hessian
    inputs = loss_inputs(
        ("sum", "mean", "none"),
        f_obs=Paired(domain=NON_NEGATIVE, differentiable=False),
        f_calc=Paired(domain=NON_NEGATIVE),
        variance=replace(_PER_REFLECTION, domain=POSITIVE),
        centric=TRUTH_VALUES,
    )


@operator(GaussianXrayNll)
def gaussian_xray_nll(
    f_obs: Array,
    f_calc: Array,
    sigma: float | Array,
    mask: Array | None = None,
    *,
    sigma_floor: float | Array | None = None,
    weight: Array | None = None,
    reduction: str = "sum",
    out: Array | None = None,
    out_grad_f_calc: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Compute the Gaussian negative log-likelihood of amplitudes with measured sigmas.

    Each element gives ½((f_obs - f_calc)/s)² + log s + ½log 2π, with s = max(sigma, sigma_floor).
    Only ``f_calc`` is differentiable. See :doc:`/losses`.

    Args:
        f_obs: The measured amplitude. float16, bfloat16, float32 or float64, of any shape.
        f_calc: The model's amplitude, on the same scale. It has the shape and dtype of ``f_obs``.
        sigma: The standard deviation of ``f_obs``, on the same scale. A number, or an array of one
            element, of the shape of ``f_obs`` or of a trailing part of it. Failing those, it may
            have one value for each row: that shape with its last axis dropped or of length 1.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        sigma_floor: The least sigma that is used: a non-negative number, or an array of one
            element. By default each call computes :func:`sigma_floor` of all the sigmas, masked or
            not, which must then be an array.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``f_obs``, a
            trailing part of that shape, or one element.
        reduction: ``"sum"``, ``"mean"`` (over the unmasked elements), ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        out: Receives the result. It is allocated if it is left out.
        out_grad_f_calc: Receives the gradient in ``f_calc``, from the same pass as the result. It
            is like that input, but may be float32 for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        One element, which is float32 (or float64 if ``f_obs`` or the array for it is); with
        ``reduction="batch"``, one for each index of the first axis, in float32 (or float64 for
        float64 data); or with ``"none"``, an array like ``f_obs``.
    """
    return call(gaussian_xray_nll, locals())


@vjp_of(gaussian_xray_nll)
def gaussian_xray_nll_vjp(
    f_obs: Array,
    f_calc: Array,
    sigma: float | Array,
    mask: Array | None = None,
    *,
    sigma_floor: float | Array | None = None,
    weight: Array | None = None,
    reduction: str = "sum",
    seed: Array | None = None,
    out_grad_f_calc: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`gaussian_xray_nll`.

    Each element of that loss gives ½((f_obs - f_calc)/s)² + log s + ½log 2π, with s = max(sigma,
    sigma_floor). Its derivative in ``f_calc`` is (f_calc - f_obs)/s². It overwrites the gradient's
    array. See :doc:`/losses`.

    Args:
        f_obs: The measured amplitude. float16, bfloat16, float32 or float64, of any shape.
        f_calc: The model's amplitude, on the same scale. It has the shape and dtype of ``f_obs``.
        sigma: The standard deviation of ``f_obs``, on the same scale. A number, or an array of one
            element, of the shape of ``f_obs`` or of a trailing part of it. Failing those, it may
            have one value for each row: that shape with its last axis dropped or of length 1.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        sigma_floor: The least sigma that is used: a non-negative number, or an array of one
            element. By default each call computes :func:`sigma_floor` of all the sigmas, masked or
            not, which must then be an array.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``f_obs``, a
            trailing part of that shape, or one element.
        reduction: ``"sum"``, ``"mean"`` (over the unmasked elements), ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        seed: The gradient in the result, whose shape and dtype it has: one element, which is
            float32 (or float64 if ``f_obs`` or the array for it is); with ``reduction="batch"``,
            one for each index of the first axis; or with ``"none"``, an array like ``f_obs``.
        out_grad_f_calc: Receives the gradient in ``f_calc``. It is like that input, but may be
            float32 for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(gaussian_xray_nll_vjp, locals())


@operator(RiceXrayNll)
def rice_xray_nll(
    f_obs: Array,
    f_calc: Array,
    variance: float | Array,
    centric: bool | Array,
    mask: Array | None = None,
    *,
    weight: Array | None = None,
    reduction: str = "sum",
    out: Array | None = None,
    out_grad_f_calc: Array | None = None,
    out_grad_variance: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Compute the Rice negative log-likelihood of amplitudes, given an imperfect model.

    Each element gives -log p, with v = variance and X = f_obs·f_calc/v. For an acentric reflection,
    p = (2·f_obs/v)·exp(-(f_obs² + f_calc²)/v)·I₀(2X). For a centric one, p = √(2/πv)·exp(-(f_obs² +
    f_calc²)/2v)·cosh X. The acentric density is 0 at ``f_obs`` = 0, so there its factor ``f_obs``
    is left out. See :doc:`/refinement`.

    Args:
        f_obs: The measured amplitude; non-negative. float16, bfloat16, float32 or float64, of any
            shape.
        f_calc: The model's amplitude, on the same scale; non-negative. It has the shape and dtype
            of ``f_obs``.
        variance: The variance of the Gaussian error of the model's structure factor, on the square
            of that scale; positive. A number, or an array of one element, of the shape of ``f_obs``
            or of a trailing part of it. Failing those, it may have one value for each row: that
            shape with its last axis dropped or of length 1.
        centric: Whether symmetry confines that error to a line. An array is bool or uint8, shaped
            as ``weight`` may be.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``f_obs``, a
            trailing part of that shape, or one element.
        reduction: ``"sum"``, ``"mean"`` (over the unmasked elements), ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        out: Receives the result. It is allocated if it is left out.
        out_grad_f_calc: Receives the gradient in ``f_calc``, from the same pass as the result. It
            is like that input, but may be float32 for a half type.
        out_grad_variance: Receives the gradient in ``variance``, from the same pass as the result.
            It is like that input, but may be float32 for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        One element, which is float32 (or float64 if ``f_obs`` or the array for it is); with
        ``reduction="batch"``, one for each index of the first axis, in float32 (or float64 for
        float64 data); or with ``"none"``, an array like ``f_obs``.

    References:
        N. S. Pannu and R. J. Read, Acta Cryst. A52 (1996) 659.
    """
    return call(rice_xray_nll, locals())


@vjp_of(rice_xray_nll)
def rice_xray_nll_vjp(
    f_obs: Array,
    f_calc: Array,
    variance: float | Array,
    centric: bool | Array,
    mask: Array | None = None,
    *,
    weight: Array | None = None,
    reduction: str = "sum",
    seed: Array | None = None,
    out_grad_f_calc: Array | None = None,
    out_grad_variance: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`rice_xray_nll`.

    Each element of that loss gives -log p, with v = variance and X = f_obs·f_calc/v. For an
    acentric reflection, p = (2·f_obs/v)·exp(-(f_obs² + f_calc²)/v)·I₀(2X). For a centric one, p =
    √(2/πv)·exp(-(f_obs² + f_calc²)/2v)·cosh X. It is differentiated in ``f_calc`` and ``variance``.
    It overwrites those of the gradients' arrays that are given. See :doc:`/refinement`.

    Args:
        f_obs: The measured amplitude; non-negative. float16, bfloat16, float32 or float64, of any
            shape.
        f_calc: The model's amplitude, on the same scale; non-negative. It has the shape and dtype
            of ``f_obs``.
        variance: The variance of the Gaussian error of the model's structure factor, on the square
            of that scale; positive. A number, or an array of one element, of the shape of ``f_obs``
            or of a trailing part of it. Failing those, it may have one value for each row: that
            shape with its last axis dropped or of length 1.
        centric: Whether symmetry confines that error to a line. An array is bool or uint8, shaped
            as ``weight`` may be.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``f_obs``, a
            trailing part of that shape, or one element.
        reduction: ``"sum"``, ``"mean"`` (over the unmasked elements), ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        seed: The gradient in the result, whose shape and dtype it has: one element, which is
            float32 (or float64 if ``f_obs`` or the array for it is); with ``reduction="batch"``,
            one for each index of the first axis; or with ``"none"``, an array like ``f_obs``.
        out_grad_f_calc: Receives the gradient in ``f_calc``. It is like that input, but may be
            float32 for a half type.
        out_grad_variance: Receives the gradient in ``variance``. It is like that input, but may be
            float32 for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(rice_xray_nll_vjp, locals())
