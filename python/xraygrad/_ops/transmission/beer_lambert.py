"""Beer-Lambert transmission, its inverse, and the likelihood of measured counts."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import warp as wp

from xraygrad._core.arguments import Array, given, require_choice, require_some
from xraygrad._core.call import operator
from xraygrad._core.elementwise.elements import Elements
from xraygrad._core.elementwise.loss import Loss
from xraygrad._core.recipe import CONDITIONED, Recipe, Step, no_result, seed_name
from xraygrad._core.workspace import Workspace
from xraygrad._ops.transmission.spec import BEAM_ROLES, add_beam, check_size, under_spec
from xraygrad._util.errors import ContractError, TransmissionError
from xraygrad_kernels.elementwise.program import Operand, Role
from xraygrad_kernels.runtime.domains import BELOW_ONE, FINITE, NON_NEGATIVE
from xraygrad_kernels.transmission import beer_lambert as kernels
from xraygrad_kernels.transmission.likelihood import DIFFERENTIABLE
from xraygrad_kernels.transmission.likelihood import transmission_nll as nll_formula

_WITHIN_ULPS = CONDITIONED._replace(error_bound="4 ULP (counts 8; subnormal results 1)")


class Transmission(NamedTuple):
    """What :func:`transmit` computed, with None for the rest. See :doc:`/transmission`."""

    #: e^-L, the fraction that gets through.
    T: Array | None
    #: n0·e^-L, the expected count.
    counts: Array | None
    #: -L.
    log_T: Array | None
    #: 1 - e^-L, the fraction removed.
    removed: Array | None


def _beam_through(
    L: Array,
    n0: float | Array | None,
    allow_negative: bool,
    selected: Mapping[str, object],
    workspace: Workspace | None,
) -> Elements:
    require_choice("allow_negative", allow_negative, (True, False))
    elements = Elements("L", L, FINITE if allow_negative else NON_NEGATIVE, workspace)
    add_beam(elements, n0, workspace)
    for name in ("out_counts", "seed_counts"):
        if name in selected and n0 is None:
            raise ContractError(f"{name} needs the open-beam count: pass n0")
    return elements


def _vjp_steps(
    elements: Elements, seeds: Sequence[Operand], grads: Sequence[Operand]
) -> list[Step]:
    names = frozenset(seed.name for seed in seeds)
    unused = ["n0"] * ("seed_counts" not in names) + ["L"] * (names == {"seed_log_T"})
    return elements.steps(kernels.transmit_vjp(names), grads, seeds, unused=unused)


@operator(TransmissionError)
def transmit(
    L: Array,
    n0: float | Array | None = None,
    *,
    allow_negative: bool = False,
    out_T: Array | None = None,
    out_counts: Array | None = None,
    out_log_T: Array | None = None,
    out_removed: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Recipe[Transmission]:
    """Attenuate a beam by optical depth L. See :doc:`/transmission`.

    It computes the outputs that are given. With none, it allocates and computes ``counts`` if
    there is an ``n0``, and ``T`` otherwise.

    Args:
        L: Optical depth, float32 or float64; finite and non-negative.
        n0: The open-beam count, finite and non-negative: a number, or an array of one element,
            of L's shape or of L's trailing shape.
        allow_negative: Accept L below 0, as measured depths are.
    """
    wanted = given(out_T=out_T, out_counts=out_counts, out_log_T=out_log_T, out_removed=out_removed)
    wanted = wanted or {"out_T" if n0 is None else "out_counts": None}
    elements = _beam_through(L, n0, allow_negative, wanted, workspace)
    outputs = elements.elementwise(wanted)

    def adjoint(active: tuple[str, ...]) -> list[Step]:
        seeds = elements.elementwise(dict.fromkeys(seed_name(y.name) for y in outputs))
        added = elements.gradients(dict.fromkeys(active), accumulate=True)
        return _vjp_steps(elements, seeds, added)

    recipe = Recipe(
        elements.variant(wanted),
        elements.steps(kernels.TRANSMIT, outputs, unused=[] if "out_counts" in wanted else ["n0"]),
        elements.writes(outputs),
        lambda arrays: Transmission(*map(arrays.get, kernels.OUTPUTS)),
        elements.scans(),
        elements.arrays("L", "n0"),
        adjoint,
        guarantee=_WITHIN_ULPS,
    )
    return under_spec(recipe, workspace)


@operator(TransmissionError, vjp_of=transmit)
def transmission_vjp(
    L: Array,
    n0: float | Array | None = None,
    *,
    allow_negative: bool = False,
    seed_T: Array | None = None,
    seed_counts: Array | None = None,
    seed_log_T: Array | None = None,
    seed_removed: Array | None = None,
    out_grad_L: Array | None = None,
    out_grad_n0: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> Recipe[None]:
    """The VJP of :func:`transmit`. A seed that is left out is zero. See :doc:`/transmission`."""
    arrays = dict(zip(kernels.SEEDS, (seed_T, seed_counts, seed_log_T, seed_removed), strict=True))
    elements = _beam_through(L, n0, allow_negative, given(**arrays), workspace)
    seeds = elements.elementwise(require_some("seed", **arrays), FINITE)
    require_some("gradient", out_grad_L=out_grad_L, out_grad_n0=out_grad_n0)
    grads = elements.gradients(given(L=out_grad_L, n0=out_grad_n0))
    recipe = Recipe(
        elements.variant([x.name for x in (*seeds, *grads)]),
        _vjp_steps(elements, seeds, grads),
        elements.writes(grads),
        no_result,
        elements.scans(seeds),
    )
    return under_spec(recipe, workspace)


# region book:inverse
@operator(TransmissionError)
def optical_depth_from_removed(
    delta: Array,
    *,
    out_L: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Recipe[Array]:
    """L = -log(1 - delta), for a removed fraction in [0, 1). See :doc:`/transmission`."""
    elements = Elements("delta", delta, BELOW_ONE, workspace)
    check_size(elements, workspace)
    outputs = elements.elementwise({"out_L": out_L})

    def adjoint(active: tuple[str, ...]) -> list[Step]:
        added = elements.gradients({"delta": None}, accumulate=True)
        return elements.steps(kernels.DEPTH_VJP, added, elements.elementwise({"seed_L": None}))

    return Recipe(
        elements.variant(["out_L"]),
        elements.steps(kernels.DEPTH, outputs),
        elements.writes(outputs),
        itemgetter("out_L"),
        elements.scans(),
        ("delta",),
        adjoint,
        guarantee=_WITHIN_ULPS,
    )
    # endregion book:inverse


@operator(TransmissionError, vjp_of=optical_depth_from_removed)
def optical_depth_from_removed_vjp(
    delta: Array,
    seed_L: Array | None = None,
    *,
    out_grad_delta: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> Recipe[None]:
    """The VJP of :func:`optical_depth_from_removed`. See :doc:`/transmission`."""
    elements = Elements("delta", delta, BELOW_ONE, workspace)
    check_size(elements, workspace)
    seeds = elements.elementwise(require_some("seed", seed_L=seed_L), FINITE)
    require_some("gradient", out_grad_delta=out_grad_delta)
    grads = elements.gradients({"delta": out_grad_delta})
    return Recipe(
        elements.variant(["seed_L", "out_grad_delta"]),
        elements.steps(kernels.DEPTH_VJP, grads, seeds),
        elements.writes(grads),
        no_result,
        elements.scans(seeds),
    )


def _likelihood(
    L: Array,
    counts: Array,
    n0: float | Array,
    exposure: Array | None,
    background: float | Array | None,
    mask: Array | None,
    reduction: str,
    workspace: Workspace | None,
) -> Loss:
    elements = Elements("L", L, FINITE, workspace)
    elements.add("counts", counts, NON_NEGATIVE, dtypes=(elements.dtype, wp.uint16))
    require_some("open-beam count", n0=n0)
    add_beam(elements, n0, workspace)
    if exposure is not None:
        elements.add("exposure", exposure, NON_NEGATIVE, (Role.LEADING,))
    if background is not None:
        elements.add("background", background, NON_NEGATIVE, BEAM_ROLES)
    elements.add_mask(mask)
    return Loss(elements, nll_formula(exposure is not None, background is not None), reduction)


@operator(TransmissionError)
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
) -> Recipe[Array]:
    """The Poisson half-deviance λ - y + y·log(y/λ) of counts y. See :doc:`/transmission`.

    The rate is λ = exposure·n0·e^-L + background. Any ``out_grad_*`` that is given receives that
    gradient from the same pass over the inputs.

    Args:
        L: Optical depth, float32 or float64; finite, and negative if need be.
        counts: Non-negative measurements of L's shape, in L's dtype or uint16.
        n0: The open-beam count, in any form that :func:`transmit` takes.
        exposure: One non-negative factor for each view (L's first axis).
        background: The dark count, in any form that ``n0`` may take.
        mask: bool or uint8, in any shape that ``n0`` may have. Elements where it is false
            contribute exactly 0, whatever they hold.
        reduction: ``"sum"``, ``"mean"`` (over the unmasked elements) or ``"none"``.
    """
    loss = _likelihood(L, counts, n0, exposure, background, mask, reduction, workspace)
    gradients = (out_grad_L, out_grad_n0, out_grad_exposure, out_grad_background)
    return under_spec(
        loss.forward(out, dict(zip(DIFFERENTIABLE, gradients, strict=True))), workspace
    )


@operator(TransmissionError, vjp_of=transmission_nll)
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
) -> Recipe[None]:
    """The VJP of :func:`transmission_nll`. See :doc:`/transmission`."""
    loss = _likelihood(L, counts, n0, exposure, background, mask, reduction, workspace)
    gradients = (out_grad_L, out_grad_n0, out_grad_exposure, out_grad_background)
    return under_spec(loss.vjp(seed, dict(zip(DIFFERENTIABLE, gradients, strict=True))), workspace)
