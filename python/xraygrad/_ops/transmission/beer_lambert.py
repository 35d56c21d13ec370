"""Beer-Lambert transmission of one energy, and its inverse."""

from dataclasses import replace
from typing import NamedTuple

import warp as wp

from xraygrad._core.arguments import Array
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.elementwise.operator import ElementInput
from xraygrad._core.inputs import SWITCH
from xraygrad._core.operator import Arguments, Gradients, seed_name
from xraygrad._core.steps import Step
from xraygrad._core.workspace import Workspace
from xraygrad._ops.transmission.workspace import BEAM, TransmissionOperator
from xraygrad._util.errors import ContractError
from xraygrad_kernels.elementwise.program import Formula
from xraygrad_kernels.elementwise.tangents import Derivatives, Mode
from xraygrad_kernels.runtime.domains import BELOW_ONE, FINITE, NON_NEGATIVE, Domain
from xraygrad_kernels.transmission import beer_lambert as kernels

_WITHIN_ULPS = "4 ULP (counts 8; subnormal results 1)"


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


class Transmit(TransmissionOperator):
    """There is a kernel for each set of outputs or seeds, and each form of the beam."""

    inputs = {
        "L": ElementInput(domain=NON_NEGATIVE, differentiable=True),
        "n0": replace(BEAM, optional=True),
        "allow_negative": SWITCH,
    }
    result_type = Transmission
    error_bound = _WITHIN_ULPS

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        for name in ("out_counts", "seed_counts"):
            if name in arguments and "n0" not in arguments:
                raise ContractError(f"{name} needs the open-beam count: pass n0")
        wanted = [k for k in kernels.OUTPUTS if k in arguments or seed_name(k) in arguments]
        wanted = wanted or [self.default_output(arguments)]
        self.outputs = dict.fromkeys(wanted, self.like_first_input())
        self._unused = [] if "out_counts" in self.outputs else ["n0"]

    @classmethod
    def default_output(cls, arguments: Arguments) -> str:
        return "out_counts" if "n0" in arguments else "out_T"

    def domain(self, name: str) -> Domain | None:
        return FINITE if name == "L" and self.arguments["allow_negative"] else super().domain(name)

    def forward(self) -> list[Step]:
        return self.formula_steps(kernels.TRANSMIT, self.output_operands(), unused=self._unused)

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        seeds = self.seed_operands()
        formula = kernels.transmit_vjp(frozenset(seed.name for seed in seeds))
        unused = ["L", "n0"] if list(self.outputs) == ["out_log_T"] else self._unused
        results = self.gradient_operands(gradients, accumulate)
        return self.formula_steps(formula, results, seeds, unused)

    def tangent_formula(self, mode: Mode) -> Formula:
        return kernels.TRANSMIT_TANGENTS[mode]


@operator(Transmit)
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
) -> Transmission:
    """Attenuate a beam by the Beer-Lambert law, T = exp(-L).

    It computes the outputs whose arrays are given, each of which has L's shape and dtype. With
    none, it allocates and computes ``counts`` if there is an ``n0``, and ``T`` otherwise. In
    PyTorch and JAX, ``n0`` broadcasts against L. See :doc:`/transmission`.

    Args:
        L: Optical depth, the line integral of attenuation, which has no unit. float32 or float64,
            of any shape; finite and non-negative.
        n0: The open-beam count, in photons; finite and non-negative. It is a number, or an array in
            L's dtype that has one element, L's shape, or a trailing part of that shape, as a flat
            field does.
        allow_negative: Whether to accept an L below 0, as measured depths can be.
        out_T: Receives exp(-L), the fraction that is transmitted.
        out_counts: Receives n0·exp(-L), the expected count.
        out_log_T: Receives -L.
        out_removed: Receives 1 - exp(-L), the fraction that is removed.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        The outputs ``T``, ``counts``, ``log_T`` and ``removed``, with None for those not computed.
    """
    return call(transmit, locals())


@vjp_of(transmit)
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
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`transmit`.

    The gradient in L is (seed_removed - seed_T - n0·seed_counts)·exp(-L) - seed_log_T. That in n0
    is seed_counts·exp(-L), summed over the elements that share an n0. Each seed has L's shape and
    dtype, and one that is left out is zero. It overwrites those of the gradients' arrays that are
    given. See :doc:`/transmission`.

    Args:
        L: Optical depth, the line integral of attenuation, which has no unit. float32 or float64,
            of any shape; finite and non-negative.
        n0: The open-beam count, in photons; finite and non-negative. It is a number, or an array in
            L's dtype that has one element, L's shape, or a trailing part of that shape, as a flat
            field does.
        allow_negative: Whether to accept an L below 0, as measured depths can be.
        seed_T: The gradient in exp(-L), the fraction that is transmitted.
        seed_counts: The gradient in n0·exp(-L), the expected count.
        seed_log_T: The gradient in -L.
        seed_removed: The gradient in 1 - exp(-L), the fraction that is removed.
        out_grad_L: Receives the gradient in ``L``. It has that input's shape and dtype.
        out_grad_n0: Receives the gradient in ``n0``. It has that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(transmission_vjp, locals())


# region book:inverse
class OpticalDepth(TransmissionOperator):
    inputs = {"delta": ElementInput(domain=BELOW_ONE, differentiable=True)}
    error_bound = _WITHIN_ULPS

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        self.outputs = {"out_L": self.like_first_input()}

    def forward(self) -> list[Step]:
        return self.formula_steps(kernels.DEPTH, self.output_operands())

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        results = self.gradient_operands(gradients, accumulate)
        return self.formula_steps(kernels.DEPTH_VJP, results, self.seed_operands())
        # endregion book:inverse

    def derivatives(self) -> Derivatives:
        return kernels.depth_derivatives(self.real)


@operator(OpticalDepth)
def optical_depth_from_removed(
    delta: Array,
    *,
    out_L: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Find the optical depth that removes a fraction of the beam, L = -log(1 - delta).

    It is accurate for thin objects, where T would round to 1. See :doc:`/transmission`.

    Args:
        delta: The fraction of the beam that was removed, 1 - T, in [0, 1). float32 or float64, of
            any shape.
        out_L: Receives the result. It is allocated if it is left out.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        The optical depth, which has no unit, in delta's shape and dtype.
    """
    return call(optical_depth_from_removed, locals())


@vjp_of(optical_depth_from_removed)
def optical_depth_from_removed_vjp(
    delta: Array,
    seed_L: Array | None = None,
    *,
    out_grad_delta: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`optical_depth_from_removed`.

    The gradient in delta is seed_L / (1 - delta). It overwrites the gradient's array. See
    :doc:`/transmission`.

    Args:
        delta: The fraction of the beam that was removed, 1 - T, in [0, 1). float32 or float64, of
            any shape.
        seed_L: The gradient in the optical depth, in delta's shape and dtype.
        out_grad_delta: Receives the gradient in ``delta``. It has that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(optical_depth_from_removed_vjp, locals())
