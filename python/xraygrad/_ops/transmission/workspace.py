"""Workspaces that hold the transmission operators to one declared configuration."""

import dataclasses
from typing import Any

import warp as wp

from xraygrad._core.arguments import Shape, require_choice, require_count
from xraygrad._core.elementwise.operator import SHARED, ElementInput, ElementwiseOperator
from xraygrad._core.operator import Arguments, ArrayLibrary, gradient_name
from xraygrad._core.workspace import Workspace
from xraygrad._ops.transmission.broadcasting import broadcast_against_first
from xraygrad._util.errors import ContractError, TransmissionError
from xraygrad_kernels.runtime.domains import NON_NEGATIVE

#: The open beam, which is a number or an array that views may share.
BEAM = ElementInput(domain=NON_NEGATIVE, differentiable=True, number=True, roles=SHARED)


@dataclasses.dataclass(frozen=True)
class TransmissionSpec:
    """What a :class:`TransmissionWorkspace` allows. See :doc:`/transmission`.

    Args:
        beam: The form of ``n0``: ``"none"``, ``"scalar"`` (a Python float), ``"device-scalar"``
            (one element), ``"per-pixel"`` (L's shape) or ``"per-detector"`` (its trailing shape).
        active_L: Whether L gets a gradient.
        active_beam: Whether ``n0`` does. Only an array can.
        block_dim: Threads per CUDA block, 128 or 256.
    """

    beam: str = "none"
    active_L: bool = True
    active_beam: bool = False
    block_dim: int = 256

    def __post_init__(self) -> None:
        try:
            require_choice("beam", self.beam, ["none", "scalar", *(role.value for role in SHARED)])
            require_choice("active_L", self.active_L, (True, False))
            require_choice("active_beam", self.active_beam, (True, False))
            require_choice("block_dim", self.block_dim, (128, 256))
        except ContractError as refusal:
            raise TransmissionError(*refusal.args) from None
        if self.active_beam and self.beam in ("none", "scalar"):
            raise TransmissionError(
                f"active_beam needs a beam that is an array, not beam={self.beam!r}: "
                "use 'device-scalar' to fit one number"
            )


class TransmissionWorkspace(Workspace):
    """A :class:`Workspace` that also enforces a spec and a size. See :doc:`/transmission`.

    :func:`prepare_transmission` makes one.
    """

    def __init__(
        self,
        spec: TransmissionSpec,
        max_pixels: int,
        device: wp.DeviceLike = None,
        stream: wp.Stream | None = None,
    ) -> None:
        if not isinstance(spec, TransmissionSpec):
            raise ContractError(f"spec must be a TransmissionSpec, not {type(spec).__name__}")
        self._spec, self._max_pixels = spec, require_count("max_pixels", max_pixels)
        super().__init__(device, stream)
        self._block_dim = spec.block_dim

    @property
    def spec(self) -> TransmissionSpec:
        """The beam and the active inputs that it allows."""
        return self._spec

    @property
    def max_pixels(self) -> int:
        """The most elements that L may have."""
        return self._max_pixels


def prepare_transmission(
    spec: TransmissionSpec | None = None,
    *,
    device: wp.DeviceLike = None,
    max_pixels: int,
    stream: wp.Stream | None = None,
) -> TransmissionWorkspace:
    """Make a workspace that refuses calls outside ``spec``, or over ``max_pixels`` elements.

    See :doc:`/transmission`.

    Args:
        spec: The form of the open beam, and which inputs get gradients; by default no open beam,
            and a gradient for L.
        device: Where it runs; by default the stream's device, or Warp's current one.
        max_pixels: The most elements that L may have.
        stream: The CUDA stream for all its work; by default the device's current stream.
    """
    try:
        chosen = TransmissionSpec() if spec is None else spec
        return TransmissionWorkspace(chosen, max_pixels, device, stream)
    except ContractError as refusal:
        raise TransmissionError(*refusal.args) from None


class TransmissionOperator(ElementwiseOperator):
    """An operator that a ``TransmissionWorkspace`` holds to its size and its spec."""

    error = TransmissionError
    has_second_derivatives = True

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        if not isinstance(workspace, TransmissionWorkspace):
            return
        if self.size > workspace.max_pixels:
            raise ContractError(
                f"{self.first_input} has {self.size} elements, over the workspace's "
                f"max_pixels={workspace.max_pixels}: prepare a larger one"
            )
        if "n0" in self.inputs:
            self._require_beam(workspace.spec.beam)
            self._set_active("L", "active_L", workspace.spec.active_L)
            self._set_active("n0", "active_beam", workspace.spec.active_beam)

    @classmethod
    def broadcast(cls, arguments: dict[str, Any], library: ArrayLibrary) -> Shape | None:
        names = [name for name in cls.inputs if isinstance(arguments[name], library.array)]
        return broadcast_against_first(names, arguments, library)

    def _require_beam(self, declared: str) -> None:
        found = self.operands["n0"].role.value if "n0" in self.operands else "none"
        # A small array may fit more forms than the one that it was found to have.
        roles = BEAM.roles if "n0" in self.arrays else ()
        forms = [role.value for role in roles if BEAM.fits(self.arrays["n0"], role, self.shape)]
        if declared not in (found, *forms):
            raise ContractError(
                f"n0 makes the beam {found!r}, but the workspace's spec has beam={declared!r}: "
                "pass n0 in that form, or prepare another workspace"
            )

    def _set_active(self, name: str, switch: str, active: bool) -> None:
        if active:
            self.must_have_gradient[name] = (
                f"the spec has {switch}=True, but {name} has no .grad: "
                "create it with requires_grad=True"
            )
        elif gradient_name(name) in self.arguments:
            raise ContractError(
                f"{gradient_name(name)} was given, but the workspace's spec has {switch}=False"
            )
        elif name in self.differentiable:
            self.differentiable.remove(name)
