"""The variables that the optimiser sees, and the positions and ADPs that follow from them.

A *group* is an atom with the hydrogens that ride on it. Its atoms share one shift and one log B.
"""

from typing import Any

import numpy as np
import warp as wp

from xraygrad.crystal._model import Floats, Indices, Model
from xraygrad_kernels.crystal.refinement import B_OFFSET, U_PER_B, adp_from_b, place_atoms

#: The limits of B in Å², for an atom that starts within them.
_B_RANGE = (1.0, 999.0)
#: A riding hydrogen's B, as a multiple of its parent's.
_RIDING_B_RATIO = 1.2


def anisotropy_of(model: Model) -> Floats:
    """Return each atom's U minus its isotropic part, (atoms, 6)."""
    tensors = model.u_tensors
    return tensors - np.outer(tensors[:, :3].mean(axis=1), [1, 1, 1, 0, 0, 0])


def adp_of(anisotropy: Floats, b_factors: Floats) -> Floats:
    """Return every atom's U if any is anisotropic, and otherwise every atom's B."""
    if not anisotropy.any():
        return b_factors
    return anisotropy + np.outer(b_factors * U_PER_B, [1, 1, 1, 0, 0, 0])


def b_ratios(parents: Indices) -> Floats:
    """Return the ratio of each atom's B to that of its group."""
    return np.where(parents == np.arange(len(parents)), 1, _RIDING_B_RATIO)


def member_lists(labels: Indices, device: wp.Device) -> list[Any]:
    """Return where each label's atoms begin in a list of all atoms by label, and that list."""
    firsts = np.concatenate([[0], np.cumsum(np.bincount(labels))])
    members = np.argsort(labels, kind="stable")
    return [wp.array(values, dtype=int, device=device) for values in (firsts, members)]


class Parameters:
    """A model's positions and ADPs on the device, as functions of the optimiser's variables.

    Args:
        model: The atoms, riding hydrogens included.
        parents: For each atom its own index, or for a riding hydrogen its parent's.
        projectors: For each atom, the matrix that keeps its shift on a symmetry element.
        device: Where the arrays are kept.
    """

    def __init__(self, model: Model, parents: Indices, projectors: Floats, device: wp.Device):
        def zeros(dtype: type, *shape: int) -> Any:
            return wp.zeros(shape, dtype=dtype, device=device, requires_grad=True)

        #: Each group's own atom, and each atom's group.
        self.leaders, self.groups = np.unique(parents, return_inverse=True)
        atoms, groups, self._device = len(model), len(self.leaders), device
        #: Each group's shift from where :meth:`restart` put it, and its log(B + B_OFFSET).
        self.variables = [zeros(wp.vec3, groups), zeros(float, groups)]
        self.xyz, self._b_factors = zeros(wp.vec3, atoms), zeros(float, atoms)
        self.log_b_points = zeros(wp.vec3, groups)
        self._starts = wp.zeros(atoms, dtype=wp.vec3, device=device)
        self._layout = [self._upload(projectors[self.leaders], wp.mat33)]
        self._layout += member_lists(self.groups, device)
        self._b_ratios = b_ratios(parents)
        self._layout.append(self._upload(self._b_ratios))
        self.anisotropy = anisotropy_of(model)
        # The ADPs are B, or U for every atom if any is anisotropic.
        self._adp, self._anisotropy = self._b_factors, None
        if self.anisotropy.any():
            self._adp, self._anisotropy = zeros(float, atoms, 6), self._upload(self.anisotropy)
        # No principal axis of a U may shrink below the least B, unless it starts there.
        matrices = self.anisotropy[:, [[0, 3, 4], [3, 1, 5], [4, 5, 2]]]
        thinnest = np.linalg.eigvalsh(matrices)[:, 0] / U_PER_B
        lowest = np.minimum(_B_RANGE[0] - thinnest, np.maximum(model.b_factors, _B_RANGE[0]))
        highest = np.maximum(_B_RANGE[1], model.b_factors)
        self._b_limits = np.array([lowest, highest])[:, self.leaders]
        lower, upper = map(self._upload, np.log(self._b_limits + B_OFFSET))
        #: The variables' bounds, as keywords of ``minimize``.
        self.bounds: dict[str, Any] = {"lower": [None, lower], "upper": [None, upper]}

    def _upload(self, values: Floats, dtype: type = float) -> Any:
        return wp.array(values, dtype=dtype, device=self._device)

    def with_added_b(self, b_factors: Floats, amount: float) -> Floats:
        """Return these B factors with an amount added to each, within the limits.

        Atoms that meet the lower limit lose their differences, so at most one in twenty may.
        """
        own = b_factors[self.leaders]
        amount = max(amount, -np.quantile(own - self._b_limits[0], 0.05))
        limited = np.clip(own + amount, *self._b_limits)
        return self._b_ratios * limited[self.groups]

    def restart(self, xyz: Floats, b_factors: Floats) -> None:
        """Set the variables to these positions and B."""
        self._starts.assign(xyz)
        self.variables[0].zero_()
        self.variables[1].assign(np.log(b_factors[self.leaders] + B_OFFSET))

    def place(self) -> tuple[Any, Any]:
        """Compute the positions and ADPs from the variables, and return their arrays."""
        inputs = [*self.variables, *self._layout, self._starts]
        outputs = [self.xyz, self._b_factors, self.log_b_points]
        wp.launch(place_atoms, len(self.leaders), inputs, outputs, device=self._device)
        if self._anisotropy is not None:
            inputs = [self._b_factors, self._anisotropy]
            wp.launch(adp_from_b, len(self.xyz), inputs, [self._adp], device=self._device)
        return self.xyz, self._adp

    def values(self) -> tuple[Floats, Floats]:
        """Return the positions and the B factors that the variables now give."""
        self.place()
        return self.xyz.numpy().astype(float), self._b_factors.numpy().astype(float)
