"""Losses on the difference between a prediction and a measurement."""

from dataclasses import replace

import warp as wp

from xraygrad._core.arguments import Array
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.inputs import SWITCH
from xraygrad._core.workspace import Workspace
from xraygrad._ops.losses.operator import (
    PER_ROW,
    Loss,
    Paired,
    Parameter,
    loss_inputs,
)
from xraygrad_kernels.losses import regression as kernels
from xraygrad_kernels.runtime.domains import NON_NEGATIVE, POSITIVE


class _Distance(Loss):
    """A function of input - target alone."""

    warns_of_broadcast = True


class Mse(_Distance):
    functions = kernels.mse, kernels.mse_derivatives, kernels.mse_hessian
    inputs = loss_inputs(input=Paired(), target=Paired())


class L1(_Distance):
    functions = kernels.l1, kernels.l1_derivatives, kernels.l1_hessian
    inputs = loss_inputs(input=Paired(), target=Paired())


# region book:huber
class Huber(_Distance):
    functions = kernels.huber, kernels.huber_derivatives, kernels.huber_hessian
    inputs = loss_inputs(input=Paired(), target=Paired(), delta=Parameter(domain=POSITIVE))
    # endregion book:huber


class SmoothL1(_Distance):
    functions = kernels.smooth_l1, kernels.smooth_l1_derivatives, kernels.smooth_l1_hessian
    inputs = loss_inputs(input=Paired(), target=Paired(), beta=Parameter(domain=POSITIVE))


class GaussianNll(Loss):
    functions = kernels.gaussian_nll, kernels.gaussian_nll_derivatives, kernels.gaussian_nll_hessian
    inputs = loss_inputs(
        input=Paired(),
        target=Paired(),
        var=replace(PER_ROW, domain=NON_NEGATIVE),
        eps=Parameter(domain=NON_NEGATIVE),
        full=SWITCH,
    )


@operator(Mse)
def mse(
    input: Array,
    target: Array,
    *,
    weight: Array | None = None,
    mask: Array | None = None,
    reduction: str = "mean",
    out: Array | None = None,
    out_grad_input: Array | None = None,
    out_grad_target: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Compute the squared error, the loss for Gaussian noise of one variance.

    Each element gives (input - target)². See :doc:`/losses`.

    Args:
        input: The prediction. float16, bfloat16, float32 or float64, of any shape.
        target: The measurement, in the same unit. It has the shape and dtype of ``input``.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``input``, a
            trailing part of that shape, or one element.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        reduction: ``"mean"`` (over the unmasked elements), ``"sum"``, ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        out: Receives the result. It is allocated if it is left out.
        out_grad_input: Receives the gradient in ``input``, from the same pass as the result. It is
            like that input, but may be float32 for a half type.
        out_grad_target: Receives the gradient in ``target``, from the same pass as the result. It
            is like that input, but may be float32 for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        One element, which is float32 (or float64 if ``input`` or the array for it is); with
        ``reduction="batch"``, one for each index of the first axis, in float32 (or float64 for
        float64 data); or with ``"none"``, an array like ``input``.
    """
    return call(mse, locals())


@vjp_of(mse)
def mse_vjp(
    input: Array,
    target: Array,
    *,
    weight: Array | None = None,
    mask: Array | None = None,
    reduction: str = "mean",
    seed: Array | None = None,
    out_grad_input: Array | None = None,
    out_grad_target: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`mse`.

    Each element of that loss gives (input - target)². Its derivative in ``input`` is 2·(input -
    target), and that in ``target`` is its negative. It overwrites those of the gradients' arrays
    that are given. See :doc:`/losses`.

    Args:
        input: The prediction. float16, bfloat16, float32 or float64, of any shape.
        target: The measurement, in the same unit. It has the shape and dtype of ``input``.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``input``, a
            trailing part of that shape, or one element.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        reduction: ``"mean"`` (over the unmasked elements), ``"sum"``, ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        seed: The gradient in the result, whose shape and dtype it has: one element, which is
            float32 (or float64 if ``input`` or the array for it is); with ``reduction="batch"``,
            one for each index of the first axis; or with ``"none"``, an array like ``input``.
        out_grad_input: Receives the gradient in ``input``. It is like that input, but may be
            float32 for a half type.
        out_grad_target: Receives the gradient in ``target``. It is like that input, but may be
            float32 for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(mse_vjp, locals())


@operator(L1)
def l1(
    input: Array,
    target: Array,
    *,
    weight: Array | None = None,
    mask: Array | None = None,
    reduction: str = "mean",
    out: Array | None = None,
    out_grad_input: Array | None = None,
    out_grad_target: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Compute the absolute error, a loss for noise with heavy tails.

    Each element gives abs(input - target). Where the two are equal, the gradient is 0. See
    :doc:`/losses`.

    Args:
        input: The prediction. float16, bfloat16, float32 or float64, of any shape.
        target: The measurement, in the same unit. It has the shape and dtype of ``input``.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``input``, a
            trailing part of that shape, or one element.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        reduction: ``"mean"`` (over the unmasked elements), ``"sum"``, ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        out: Receives the result. It is allocated if it is left out.
        out_grad_input: Receives the gradient in ``input``, from the same pass as the result. It is
            like that input, but may be float32 for a half type.
        out_grad_target: Receives the gradient in ``target``, from the same pass as the result. It
            is like that input, but may be float32 for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        One element, which is float32 (or float64 if ``input`` or the array for it is); with
        ``reduction="batch"``, one for each index of the first axis, in float32 (or float64 for
        float64 data); or with ``"none"``, an array like ``input``.
    """
    return call(l1, locals())


@vjp_of(l1)
def l1_vjp(
    input: Array,
    target: Array,
    *,
    weight: Array | None = None,
    mask: Array | None = None,
    reduction: str = "mean",
    seed: Array | None = None,
    out_grad_input: Array | None = None,
    out_grad_target: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`l1`.

    Each element of that loss gives abs(input - target). Its derivative in ``input`` is the sign of
    input - target, or 0 where they are equal, and that in ``target`` is its negative. It overwrites
    those of the gradients' arrays that are given. See :doc:`/losses`.

    Args:
        input: The prediction. float16, bfloat16, float32 or float64, of any shape.
        target: The measurement, in the same unit. It has the shape and dtype of ``input``.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``input``, a
            trailing part of that shape, or one element.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        reduction: ``"mean"`` (over the unmasked elements), ``"sum"``, ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        seed: The gradient in the result, whose shape and dtype it has: one element, which is
            float32 (or float64 if ``input`` or the array for it is); with ``reduction="batch"``,
            one for each index of the first axis; or with ``"none"``, an array like ``input``.
        out_grad_input: Receives the gradient in ``input``. It is like that input, but may be
            float32 for a half type.
        out_grad_target: Receives the gradient in ``target``. It is like that input, but may be
            float32 for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(l1_vjp, locals())


@operator(Huber)
def huber(
    input: Array,
    target: Array,
    *,
    delta: float | Array = 1.0,
    weight: Array | None = None,
    mask: Array | None = None,
    reduction: str = "mean",
    out: Array | None = None,
    out_grad_input: Array | None = None,
    out_grad_target: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Compute Huber's loss, which is the squared error for all but outliers.

    Each element gives ½d² if abs(d) is at most ``delta``, and delta·(abs(d) - ½·delta) otherwise,
    with d = input - target. See :doc:`/losses`.

    Args:
        input: The prediction. float16, bfloat16, float32 or float64, of any shape.
        target: The measurement, in the same unit. It has the shape and dtype of ``input``.
        delta: The threshold, in the data's unit; positive. A number, or an array shaped as
            ``weight`` may be.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``input``, a
            trailing part of that shape, or one element.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        reduction: ``"mean"`` (over the unmasked elements), ``"sum"``, ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        out: Receives the result. It is allocated if it is left out.
        out_grad_input: Receives the gradient in ``input``, from the same pass as the result. It is
            like that input, but may be float32 for a half type.
        out_grad_target: Receives the gradient in ``target``, from the same pass as the result. It
            is like that input, but may be float32 for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        One element, which is float32 (or float64 if ``input`` or the array for it is); with
        ``reduction="batch"``, one for each index of the first axis, in float32 (or float64 for
        float64 data); or with ``"none"``, an array like ``input``.

    References:
        P. J. Huber, Ann. Math. Statist. 35 (1964) 73.
    """
    return call(huber, locals())


@vjp_of(huber)
def huber_vjp(
    input: Array,
    target: Array,
    *,
    delta: float | Array = 1.0,
    weight: Array | None = None,
    mask: Array | None = None,
    reduction: str = "mean",
    seed: Array | None = None,
    out_grad_input: Array | None = None,
    out_grad_target: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`huber`.

    Each element of that loss gives ½d² if abs(d) is at most ``delta``, and delta·(abs(d) - ½·delta)
    otherwise, with d = input - target. Its derivative in ``input`` is d clamped to ±delta, and that
    in ``target`` is its negative. It overwrites those of the gradients' arrays that are given. See
    :doc:`/losses`.

    Args:
        input: The prediction. float16, bfloat16, float32 or float64, of any shape.
        target: The measurement, in the same unit. It has the shape and dtype of ``input``.
        delta: The threshold, in the data's unit; positive. A number, or an array shaped as
            ``weight`` may be.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``input``, a
            trailing part of that shape, or one element.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        reduction: ``"mean"`` (over the unmasked elements), ``"sum"``, ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        seed: The gradient in the result, whose shape and dtype it has: one element, which is
            float32 (or float64 if ``input`` or the array for it is); with ``reduction="batch"``,
            one for each index of the first axis; or with ``"none"``, an array like ``input``.
        out_grad_input: Receives the gradient in ``input``. It is like that input, but may be
            float32 for a half type.
        out_grad_target: Receives the gradient in ``target``. It is like that input, but may be
            float32 for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(huber_vjp, locals())


@operator(SmoothL1)
def smooth_l1(
    input: Array,
    target: Array,
    *,
    beta: float | Array = 1.0,
    weight: Array | None = None,
    mask: Array | None = None,
    reduction: str = "mean",
    out: Array | None = None,
    out_grad_input: Array | None = None,
    out_grad_target: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Compute the absolute error with its kink rounded off, which is Huber's loss over beta.

    Each element gives ½d²/beta if abs(d) is at most ``beta``, and abs(d) - ½·beta otherwise, with d
    = input - target. See :doc:`/losses`.

    Args:
        input: The prediction. float16, bfloat16, float32 or float64, of any shape.
        target: The measurement, in the same unit. It has the shape and dtype of ``input``.
        beta: The threshold, in the data's unit; positive. A number, or an array shaped as
            ``weight`` may be.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``input``, a
            trailing part of that shape, or one element.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        reduction: ``"mean"`` (over the unmasked elements), ``"sum"``, ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        out: Receives the result. It is allocated if it is left out.
        out_grad_input: Receives the gradient in ``input``, from the same pass as the result. It is
            like that input, but may be float32 for a half type.
        out_grad_target: Receives the gradient in ``target``, from the same pass as the result. It
            is like that input, but may be float32 for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        One element, which is float32 (or float64 if ``input`` or the array for it is); with
        ``reduction="batch"``, one for each index of the first axis, in float32 (or float64 for
        float64 data); or with ``"none"``, an array like ``input``.
    """
    return call(smooth_l1, locals())


@vjp_of(smooth_l1)
def smooth_l1_vjp(
    input: Array,
    target: Array,
    *,
    beta: float | Array = 1.0,
    weight: Array | None = None,
    mask: Array | None = None,
    reduction: str = "mean",
    seed: Array | None = None,
    out_grad_input: Array | None = None,
    out_grad_target: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`smooth_l1`.

    Each element of that loss gives ½d²/beta if abs(d) is at most ``beta``, and abs(d) - ½·beta
    otherwise, with d = input - target. Its derivative in ``input`` is d/beta clamped to ±1, and
    that in ``target`` is its negative. It overwrites those of the gradients' arrays that are given.
    See :doc:`/losses`.

    Args:
        input: The prediction. float16, bfloat16, float32 or float64, of any shape.
        target: The measurement, in the same unit. It has the shape and dtype of ``input``.
        beta: The threshold, in the data's unit; positive. A number, or an array shaped as
            ``weight`` may be.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``input``, a
            trailing part of that shape, or one element.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        reduction: ``"mean"`` (over the unmasked elements), ``"sum"``, ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        seed: The gradient in the result, whose shape and dtype it has: one element, which is
            float32 (or float64 if ``input`` or the array for it is); with ``reduction="batch"``,
            one for each index of the first axis; or with ``"none"``, an array like ``input``.
        out_grad_input: Receives the gradient in ``input``. It is like that input, but may be
            float32 for a half type.
        out_grad_target: Receives the gradient in ``target``. It is like that input, but may be
            float32 for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(smooth_l1_vjp, locals())


@operator(GaussianNll)
def gaussian_nll(
    input: Array,
    target: Array,
    var: float | Array,
    *,
    full: bool = False,
    eps: float | Array = 1e-6,
    weight: Array | None = None,
    mask: Array | None = None,
    reduction: str = "mean",
    out: Array | None = None,
    out_grad_input: Array | None = None,
    out_grad_target: Array | None = None,
    out_grad_var: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Compute the negative log-likelihood of Gaussian noise, with variances known or fitted.

    Each element gives ½(log v + d²/v), with d = input - target and v = max(var, eps). The gradient
    in ``var`` is taken at v, so that a variance below ``eps`` can still recover. See
    :doc:`/losses`.

    Args:
        input: The prediction. float16, bfloat16, float32 or float64, of any shape.
        target: The measurement, in the same unit. It has the shape and dtype of ``input``.
        var: The variance, in the square of that unit; non-negative. A number, or an array of one
            element, of the shape of ``input``, or of that shape with its last axis dropped or of
            length 1.
        full: Whether to add the constant ½log 2π.
        eps: The least variance that is used; non-negative. A number, or an array shaped as
            ``weight`` may be.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``input``, a
            trailing part of that shape, or one element.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        reduction: ``"mean"`` (over the unmasked elements), ``"sum"``, ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        out: Receives the result. It is allocated if it is left out.
        out_grad_input: Receives the gradient in ``input``, from the same pass as the result. It is
            like that input, but may be float32 for a half type.
        out_grad_target: Receives the gradient in ``target``, from the same pass as the result. It
            is like that input, but may be float32 for a half type.
        out_grad_var: Receives the gradient in ``var``, from the same pass as the result. It is like
            that input, but may be float32 for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        One element, which is float32 (or float64 if ``input`` or the array for it is); with
        ``reduction="batch"``, one for each index of the first axis, in float32 (or float64 for
        float64 data); or with ``"none"``, an array like ``input``.
    """
    return call(gaussian_nll, locals())


@vjp_of(gaussian_nll)
def gaussian_nll_vjp(
    input: Array,
    target: Array,
    var: float | Array,
    *,
    full: bool = False,
    eps: float | Array = 1e-6,
    weight: Array | None = None,
    mask: Array | None = None,
    reduction: str = "mean",
    seed: Array | None = None,
    out_grad_input: Array | None = None,
    out_grad_target: Array | None = None,
    out_grad_var: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`gaussian_nll`.

    Each element of that loss gives ½(log v + d²/v), with d = input - target and v = max(var, eps).
    Its derivative in ``input`` is d/v, and that in ``target`` is its negative. That in ``var`` is
    ½(1/v - d²/v²). It overwrites those of the gradients' arrays that are given. See :doc:`/losses`.

    Args:
        input: The prediction. float16, bfloat16, float32 or float64, of any shape.
        target: The measurement, in the same unit. It has the shape and dtype of ``input``.
        var: The variance, in the square of that unit; non-negative. A number, or an array of one
            element, of the shape of ``input``, or of that shape with its last axis dropped or of
            length 1.
        full: Whether to add the constant ½log 2π.
        eps: The least variance that is used; non-negative. A number, or an array shaped as
            ``weight`` may be.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``input``, a
            trailing part of that shape, or one element.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        reduction: ``"mean"`` (over the unmasked elements), ``"sum"``, ``"batch"`` (the sum over all
            but the first axis) or ``"none"``.
        seed: The gradient in the result, whose shape and dtype it has: one element, which is
            float32 (or float64 if ``input`` or the array for it is); with ``reduction="batch"``,
            one for each index of the first axis; or with ``"none"``, an array like ``input``.
        out_grad_input: Receives the gradient in ``input``. It is like that input, but may be
            float32 for a half type.
        out_grad_target: Receives the gradient in ``target``. It is like that input, but may be
            float32 for a half type.
        out_grad_var: Receives the gradient in ``var``. It is like that input, but may be float32
            for a half type.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(gaussian_nll_vjp, locals())
