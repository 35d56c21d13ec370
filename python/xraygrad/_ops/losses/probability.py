"""Losses for predicted probabilities and rates."""

import warp as wp

from xraygrad._core.arguments import Array
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.inputs import SWITCH
from xraygrad._core.workspace import Workspace
from xraygrad._ops.losses.operator import (
    Loss,
    Paired,
    Parameter,
    loss_inputs,
)
from xraygrad_kernels.losses import probability as kernels
from xraygrad_kernels.runtime.domains import NON_NEGATIVE, Domain, interval

_PROBABILITY = Paired(domain=interval("[0, 1]"))


class Bce(Loss):
    functions = kernels.bce, kernels.bce_derivatives, kernels.bce_hessian
    inputs = loss_inputs(
        input=_PROBABILITY, target=_PROBABILITY, eps=Parameter(domain=interval("(0, 0.5]"))
    )


class BceWithLogits(Loss):
    functions = (
        kernels.bce_with_logits,
        kernels.bce_with_logits_derivatives,
        kernels.bce_with_logits_hessian,
    )
    inputs = loss_inputs(
        input=Paired(domain=interval("[-inf, inf]")),
        target=_PROBABILITY,
        pos_weight=Parameter(domain=NON_NEGATIVE),
    )


class SoftMargin(Loss):
    functions = kernels.soft_margin, kernels.soft_margin_derivatives, kernels.soft_margin_hessian
    inputs = loss_inputs(input=Paired(), target=Paired())


class KlDiv(Loss):
    functions = kernels.kl_div, kernels.kl_div_derivatives, kernels.kl_div_hessian
    inputs = loss_inputs(
        ("mean", "sum", "none", "batchmean"),
        input=Paired(domain=interval("[-inf, inf)")),
        target=Paired(),
        log_target=SWITCH,
    )


class PoissonNll(Loss):
    functions = kernels.poisson_nll, kernels.poisson_nll_derivatives, kernels.poisson_nll_hessian
    inputs = loss_inputs(
        input=Paired(),
        target=Paired(domain=NON_NEGATIVE),
        eps=Parameter(domain=NON_NEGATIVE),
        log_input=SWITCH,
        full=SWITCH,
    )

    def domain(self, name: str) -> Domain | None:
        is_rate = name == "input" and not self.arguments["log_input"]
        return NON_NEGATIVE if is_rate else super().domain(name)


@operator(Bce)
def bce(
    input: Array,
    target: Array,
    *,
    eps: float | Array = 1e-7,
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
    """Compute the binary cross-entropy of predicted probabilities.

    Each element gives -target·log p - (1 - target)·log q, where p = input and q = 1 - input are
    each clamped to [eps, 1 - eps]. The gradient uses the clamped values too. See :doc:`/losses`.

    Args:
        input: The predicted probability, in [0, 1]. float16, bfloat16, float32 or float64, of any
            shape.
        target: The true probability, in [0, 1]. It has the shape and dtype of ``input``.
        eps: The least probability that is used, in (0, 0.5]. A number, or an array shaped as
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
    return call(bce, locals())


@vjp_of(bce)
def bce_vjp(
    input: Array,
    target: Array,
    *,
    eps: float | Array = 1e-7,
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
    """Compute the vector-Jacobian product (VJP) of :func:`bce`.

    Each element of that loss gives -target·log p - (1 - target)·log q, where p = input and q = 1 -
    input are each clamped to [eps, 1 - eps]. Its derivative in ``input`` is (1 - target)/q -
    target/p, and that in ``target`` is log q - log p. It overwrites those of the gradients' arrays
    that are given. See :doc:`/losses`.

    Args:
        input: The predicted probability, in [0, 1]. float16, bfloat16, float32 or float64, of any
            shape.
        target: The true probability, in [0, 1]. It has the shape and dtype of ``input``.
        eps: The least probability that is used, in (0, 0.5]. A number, or an array shaped as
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
    return call(bce_vjp, locals())


@operator(BceWithLogits)
def bce_with_logits(
    input: Array,
    target: Array,
    *,
    pos_weight: float | Array = 1.0,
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
    """Compute the binary cross-entropy of predicted log-odds.

    Each element gives pos_weight·target·softplus(-input) + (1 - target)·softplus(input), where
    softplus(x) = log(1 + exp(x)). See :doc:`/losses`.

    Args:
        input: The predicted log-odds, which may be infinite. float16, bfloat16, float32 or float64,
            of any shape.
        target: The true probability, in [0, 1]. It has the shape and dtype of ``input``.
        pos_weight: The weight of the positive class; non-negative. A number, or an array shaped as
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
    return call(bce_with_logits, locals())


@vjp_of(bce_with_logits)
def bce_with_logits_vjp(
    input: Array,
    target: Array,
    *,
    pos_weight: float | Array = 1.0,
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
    """Compute the vector-Jacobian product (VJP) of :func:`bce_with_logits`.

    Each element of that loss gives pos_weight·target·softplus(-input) + (1 -
    target)·softplus(input), where softplus(x) = log(1 + exp(x)). Its derivative in ``input`` is (1
    - target)·sigmoid(input) - pos_weight·target·sigmoid(-input), and that in ``target`` is
    pos_weight·softplus(-input) - softplus(input). It overwrites those of the gradients' arrays that
    are given. See :doc:`/losses`.

    Args:
        input: The predicted log-odds, which may be infinite. float16, bfloat16, float32 or float64,
            of any shape.
        target: The true probability, in [0, 1]. It has the shape and dtype of ``input``.
        pos_weight: The weight of the positive class; non-negative. A number, or an array shaped as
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
    return call(bce_with_logits_vjp, locals())


@operator(SoftMargin)
def soft_margin(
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
    """Compute the logistic loss of predicted scores, for labels of +1 and -1.

    Each element gives log(1 + exp(-target·input)). See :doc:`/losses`.

    Args:
        input: The predicted score. float16, bfloat16, float32 or float64, of any shape.
        target: The label. It has the shape and dtype of ``input``.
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
    return call(soft_margin, locals())


@vjp_of(soft_margin)
def soft_margin_vjp(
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
    """Compute the vector-Jacobian product (VJP) of :func:`soft_margin`.

    Each element of that loss gives log(1 + exp(-target·input)). Its derivative in ``input`` is
    -target·sigmoid(-target·input), and that in ``target`` is -input·sigmoid(-target·input). It
    overwrites those of the gradients' arrays that are given. See :doc:`/losses`.

    Args:
        input: The predicted score. float16, bfloat16, float32 or float64, of any shape.
        target: The label. It has the shape and dtype of ``input``.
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
    return call(soft_margin_vjp, locals())


@operator(KlDiv)
def kl_div(
    input: Array,
    target: Array,
    *,
    log_target: bool = False,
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
    """Compute the Kullback-Leibler divergence of a predicted distribution from a true one.

    Each element gives target·(log target - input), or 0 where the target is not positive. See
    :doc:`/losses`.

    Args:
        input: The logarithm of the predicted probability, which may be -inf. float16, bfloat16,
            float32 or float64, of any shape.
        target: The true probability. It has the shape and dtype of ``input``.
        log_target: Whether ``target`` holds the logarithm of that probability.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``input``, a
            trailing part of that shape, or one element.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        reduction: ``"mean"`` (over the unmasked elements), ``"sum"``, ``"batch"`` (the sum over all
            but the first axis), ``"none"``, or ``"batchmean"``, which divides the sum by the length
            of the first axis.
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
    return call(kl_div, locals())


@vjp_of(kl_div)
def kl_div_vjp(
    input: Array,
    target: Array,
    *,
    log_target: bool = False,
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
    """Compute the vector-Jacobian product (VJP) of :func:`kl_div`.

    Each element of that loss gives target·(log target - input), or 0 where the target is not
    positive. Its derivative in ``input`` is -target, and that in ``target`` is log target - input +
    1, which ``log_target`` multiplies by the probability. It overwrites those of the gradients'
    arrays that are given. See :doc:`/losses`.

    Args:
        input: The logarithm of the predicted probability, which may be -inf. float16, bfloat16,
            float32 or float64, of any shape.
        target: The true probability. It has the shape and dtype of ``input``.
        log_target: Whether ``target`` holds the logarithm of that probability.
        weight: Multiplies each element, and gets no gradient. It has the shape of ``input``, a
            trailing part of that shape, or one element.
        mask: bool or uint8, shaped as ``weight`` may be. Elements where it is false contribute
            exactly 0, whatever they hold.
        reduction: ``"mean"`` (over the unmasked elements), ``"sum"``, ``"batch"`` (the sum over all
            but the first axis), ``"none"``, or ``"batchmean"``, which divides the sum by the length
            of the first axis.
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
    return call(kl_div_vjp, locals())


@operator(PoissonNll)
def poisson_nll(
    input: Array,
    target: Array,
    *,
    log_input: bool = True,
    full: bool = False,
    eps: float | Array = 1e-8,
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
    """Compute the Poisson negative log-likelihood of counts.

    Each element gives exp(input) - target·input or, without ``log_input``, input - target·log(input
    + eps). See :doc:`/losses`.

    Args:
        input: The predicted count, or its logarithm. float16, bfloat16, float32 or float64, of any
            shape.
        target: The measured count; non-negative. It has the shape and dtype of ``input``.
        log_input: Whether ``input`` is the logarithm. If not, it must be non-negative.
        full: Whether to add Stirling's approximation of log(target!) where the target is above 1.
        eps: Keeps the logarithm of a zero rate finite; non-negative. A number, or an array shaped
            as ``weight`` may be.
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
    return call(poisson_nll, locals())


@vjp_of(poisson_nll)
def poisson_nll_vjp(
    input: Array,
    target: Array,
    *,
    log_input: bool = True,
    full: bool = False,
    eps: float | Array = 1e-8,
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
    """Compute the vector-Jacobian product (VJP) of :func:`poisson_nll`.

    Each element of that loss gives exp(input) - target·input or, without ``log_input``, input -
    target·log(input + eps). Its derivative in ``input`` is exp(input) - target, or 1 -
    target/(input + eps). That in ``target`` is minus the logarithm of the rate, plus the derivative
    of any Stirling term. It overwrites those of the gradients' arrays that are given. See
    :doc:`/losses`.

    Args:
        input: The predicted count, or its logarithm. float16, bfloat16, float32 or float64, of any
            shape.
        target: The measured count; non-negative. It has the shape and dtype of ``input``.
        log_input: Whether ``input`` is the logarithm. If not, it must be non-negative.
        full: Whether to add Stirling's approximation of log(target!) where the target is above 1.
        eps: Keeps the logarithm of a zero rate finite; non-negative. A number, or an array shaped
            as ``weight`` may be.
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
    return call(poisson_nll_vjp, locals())
