"""The variables that the optimiser sees, and the atoms that follow from them.

L-BFGS needs variables of like stiffness, but a bonded carbon is a hundred times stiffer than a
water. So each variable is a shift in units of its own estimated standard deviation.
"""

import math
from typing import Any

import gemmi
import numpy as np
import warp as wp

from xraygrad.crystal._intensities import shells_of
from xraygrad.crystal._model import Floats, Model
from xraygrad.crystal._reflections import Reflections
from xraygrad.crystal._restraints import Restraints
from xraygrad.crystal._terms import Term
from xraygrad_kernels.crystal.refinement import B_OFFSET, U_PER_B, place_atoms, swell

_B_RANGE = (1.0, 999.0)
#: The sigma of the difference in that logarithm: across a bond, and across an angle.
_B_SIGMAS = (0.2, 0.35)


def shapes_of(model: Model) -> Floats:
    """Each atom's U less its isotropic part."""
    tensors = model.u_tensors
    return tensors - np.outer(tensors[:, :3].mean(axis=1), [1, 1, 1, 0, 0, 0])


def similarity(restraints: Restraints) -> Term:
    """The arguments of ``bond_nll`` that keep neighbours' B alike."""
    pairs = restraints.terms["bond_nll"].indices, restraints.terms["angle_nll"].indices[:, ::2]
    sigmas = np.repeat(_B_SIGMAS, [len(some) for some in pairs])
    return Term(np.concatenate(pairs), {"references": 0 * sigmas, "sigmas": sigmas})


def stiffness(model: Model, restraints: Restraints, data: Reflections, weights: Floats) -> Floats:
    """Estimates of the second derivatives in each atom's position and log B, (atoms, 2).

    ``weights`` are the target's second derivatives in each reflection's amplitude.
    """
    shell = shells_of(data._squares, 1, 40)
    squares = np.bincount(shell, data._squares) / np.bincount(shell)
    symbols, kinds = np.unique(model.elements, return_inverse=True)
    factors = np.array(
        [[gemmi.Element(k).it92.calculate_sf(s) for s in squares] for k in symbols.tolist()]
    )
    waves = (
        model.occupancies[:, None] * factors[kinds] * np.exp(-np.outer(model.b_factors, squares))
    )
    operations = data.space_group.operations()
    images = len(operations) * len(operations.cen_ops)  # centred copies add in phase
    power = waves**2 * np.bincount(shell, weights) * images / 2
    position = power @ (16 * math.pi**2 / 3 * squares)
    level = power @ squares**2 * (model.b_factors + B_OFFSET) ** 2

    def pulls(term: Term, strengths: Floats) -> Any:
        return np.bincount(
            term.indices.ravel(), strengths.repeat(term.indices.shape[1]), len(model)
        )

    bonds, angles, alike = (
        restraints.terms["bond_nll"],
        restraints.terms["angle_nll"],
        similarity(restraints),
    )
    position += pulls(bonds, bonds.parameters["sigmas"] ** -2 / 3)
    position += pulls(angles, (1.4 * np.radians(angles.parameters["sigmas_deg"])) ** -2 / 2)
    level += pulls(alike, alike.parameters["sigmas"] ** -2)
    return np.column_stack([position + 25, level + 4])  # nothing moves far on no evidence


class Parameters:
    """A model's positions and B on the device, as functions of the optimiser's variables."""

    def __init__(self, model: Model, device: wp.Device) -> None:
        def zeros(dtype: type, *shape: int, active: bool = True) -> Any:
            return wp.zeros((len(model), *shape), dtype=dtype, device=device, requires_grad=active)

        self.variables = [zeros(wp.vec3), zeros(float)]
        self._starts, self._units = zeros(wp.vec4, active=False), zeros(wp.vec2, active=False)
        self.xyz, self.b_factors, self.levels = zeros(wp.vec3), zeros(float), zeros(wp.vec3)
        #: B, or U if any atom has one.
        self.adp, self._shapes, self._device = self.b_factors, None, device
        shapes = shapes_of(model)
        if shapes.any():
            self.adp, self._shapes = zeros(float, 6), wp.array(shapes, dtype=float, device=device)
        # No axis of a U may shrink below the least B, unless it starts there.
        thinnest = np.linalg.eigvalsh(shapes[:, [[0, 3, 4], [3, 1, 5], [4, 5, 2]]])[:, 0] / U_PER_B
        limits = (
            np.minimum(_B_RANGE[0] - thinnest, model.b_factors),
            np.maximum(_B_RANGE[1], model.b_factors),
        )
        self._limits = np.log(np.add(limits, B_OFFSET))
        self.restart(model, np.ones((len(model), 2)))

    def restart(self, model: Model, stiffness: Floats) -> None:
        """Make this model the variables' origin, and set their units and bounds."""
        levels, units = np.log(model.b_factors + B_OFFSET), stiffness**-0.5
        self._starts.assign(np.column_stack([model.xyz, levels]))
        self._units.assign(units)
        self.lower, self.upper = (
            [None, wp.array((limit - levels) / units[:, 1], dtype=float, device=self._device)]
            for limit in self._limits
        )
        for variable in self.variables:
            variable.zero_()
        self.place()

    def place(self) -> None:
        """Compute the positions and B from the variables."""
        inputs, outputs = (
            [*self.variables, self._starts, self._units],
            [self.xyz, self.b_factors, self.levels],
        )
        wp.launch(place_atoms, len(self.xyz), inputs, outputs, device=self._device)
        if self._shapes is not None:
            wp.launch(
                swell,
                len(self.xyz),
                [self.b_factors, self._shapes],
                [self.adp],
                device=self._device,
            )
