"""Workspaces that hold the transmission operators to one declared configuration."""

import dataclasses
import math
from typing import Any, TypeVar

import warp as wp

from xraygrad._core.arguments import require_choice, require_count
from xraygrad._core.elementwise.elements import BROADCAST, Elements
from xraygrad._core.recipe import Recipe, gradient_name
from xraygrad._core.workspace import Workspace
from xraygrad._util.errors import ContractError, TransmissionError
from xraygrad_kernels.elementwise.program import Role
from xraygrad_kernels.runtime.domains import NON_NEGATIVE

R = TypeVar("R")
BEAM_ROLES = (Role.SCALAR, *BROADCAST)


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
            require_choice("beam", self.beam, ["none", *(role.value for role in BEAM_ROLES)])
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
    """
    try:
        chosen = TransmissionSpec() if spec is None else spec
        return TransmissionWorkspace(chosen, max_pixels, device, stream)
    except ContractError as refusal:
        raise TransmissionError(*refusal.args) from None


def check_size(elements: Elements, workspace: Workspace | None) -> None:
    """Refuse more elements than the workspace was prepared for."""
    size = math.prod(elements.shape)
    if isinstance(workspace, TransmissionWorkspace) and size > workspace.max_pixels:
        raise ContractError(
            f"{elements.name} has {size} elements, over the workspace's "
            f"max_pixels={workspace.max_pixels}: prepare a larger one"
        )


def add_beam(elements: Elements, n0: Any, workspace: Workspace | None) -> None:
    """Add ``n0`` in the form that it has, which must be the one that the workspace declares."""
    check_size(elements, workspace)
    if n0 is not None:
        elements.add("n0", n0, NON_NEGATIVE, BEAM_ROLES)
    if not isinstance(workspace, TransmissionWorkspace):
        return
    declared, found = (
        workspace.spec.beam,
        "none" if n0 is None else elements.operands["n0"].role.value,
    )
    fits = declared != "none" and isinstance(n0, wp.array) and elements.fits(n0, Role(declared))
    if declared != found and not fits:
        raise ContractError(
            f"n0 makes the beam {found!r}, but the workspace's spec has beam={declared!r}: "
            "pass n0 in that form, or prepare another workspace"
        )


def under_spec(recipe: Recipe[R], workspace: Workspace | None) -> Recipe[R]:
    """The recipe with the workspace's spec, if it has one, deciding which inputs are active."""
    if not isinstance(workspace, TransmissionWorkspace):
        return recipe
    differentiable, demands = list(recipe.differentiable), {}
    for name, switch in (("L", "active_L"), ("n0", "active_beam")):
        if getattr(workspace.spec, switch):
            reason = f"the spec has {switch}=True, but {name} has no .grad"
            demands[name] = f"{reason}: create it with requires_grad=True"
        elif gradient_name(name) in recipe.writes:
            raise ContractError(
                f"{gradient_name(name)} was given, but the workspace's spec has {switch}=False"
            )
        elif name in differentiable:
            differentiable.remove(name)
    return dataclasses.replace(recipe, differentiable=tuple(differentiable), demands=demands)
