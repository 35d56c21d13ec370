"""The variables that the optimiser sees, and the positions and ADPs that follow from them.

L-BFGS converges fastest when all its variables have a similar curvature, but a bonded carbon's is a
hundred times a water's. So each variable is a shift divided by its own estimated standard
deviation. This is a diagonal preconditioner.
"""

import math
from typing import Any

import gemmi
import numpy as np
import warp as wp

from xraygrad.crystal._intensities import shell_means, shells_of
from xraygrad.crystal._model import Floats, Model
from xraygrad.crystal._reflections import Reflections
from xraygrad.crystal._restraints import Restraints
from xraygrad.crystal._terms import Term
from xraygrad_kernels.crystal.refinement import B_OFFSET, U_PER_B, adp_from_b, place_atoms

#: The limits of B in Å², for an atom that starts within them.
_B_RANGE = (1.0, 999.0)
#: The sigma of the difference in log(B + B_OFFSET): across a bond, and across an angle.
_B_SIGMAS = (0.2, 0.35)


def _anisotropy(model: Model) -> Floats:
    """Return each atom's U minus its isotropic part, (atoms, 6)."""
    tensors = model.u_tensors
    return tensors - np.outer(tensors[:, :3].mean(axis=1), [1, 1, 1, 0, 0, 0])


def b_similarity(restraints: Restraints) -> Term:
    """Return the arguments of ``bond_nll`` that restrain neighbouring atoms to a similar B."""
    pairs = restraints.terms["bond_nll"].indices, restraints.terms["angle_nll"].indices[:, ::2]
    sigmas = np.repeat(_B_SIGMAS, [len(some) for some in pairs])
    return Term(np.concatenate(pairs), {"references": np.zeros_like(sigmas), "sigmas": sigmas})


def curvatures(model: Model, restraints: Restraints, data: Reflections, weights: Floats) -> Floats:
    """Estimate the objective's second derivatives in each atom's position and log B, (atoms, 2).

    This is the diagonal of the Gauss-Newton Hessian, averaged over directions and phases.
    ``weights`` are the X-ray target's second derivatives in each reflection's amplitude.
    """
    shell = shells_of(data._squares, min_size=1, max_shells=40)
    stol2 = shell_means(shell, data._squares)
    symbols, kinds = np.unique(model.elements, return_inverse=True)
    tables = [gemmi.Element(symbol).it92 for symbol in symbols.tolist()]
    form_factors = np.array([[table.calculate_sf(s) for s in stol2] for table in tables])[kinds]
    debye_waller = np.exp(-np.outer(model.b_factors, stol2))
    scattering = model.occupancies[:, None] * form_factors * debye_waller
    operations = data.space_group.operations()
    images = len(operations) * len(operations.cen_ops)  # centred copies add in phase
    power = scattering**2 * np.bincount(shell, weights) * images / 2
    position = power @ (16 * math.pi**2 / 3 * stol2)
    log_b = power @ stol2**2 * (model.b_factors + B_OFFSET) ** 2

    def sum_by_atom(term: Term, values: Floats) -> Any:
        return np.bincount(term.indices.ravel(), values.repeat(term.indices.shape[1]), len(model))

    bonds, angles = restraints.terms["bond_nll"], restraints.terms["angle_nll"]
    position += sum_by_atom(bonds, bonds.parameters["sigmas"] ** -2 / 3)
    # An angle's sigma becomes a distance at the end of a typical bond, of 1.4 Å.
    position += sum_by_atom(angles, (1.4 * np.radians(angles.parameters["sigmas_deg"])) ** -2 / 2)
    similar = b_similarity(restraints)
    log_b += sum_by_atom(similar, similar.parameters["sigmas"] ** -2)
    # These limit the units of an atom that nothing determines, to 0.2 Å and to 0.5 in log B.
    return np.column_stack([position + 25, log_b + 4])


class Parameters:
    """A model's positions and B on the device, as functions of the optimiser's variables."""

    def __init__(self, model: Model, device: wp.Device) -> None:
        def zeros(dtype: type, *shape: int, grad: bool = True) -> Any:
            return wp.zeros((len(model), *shape), dtype=dtype, device=device, requires_grad=grad)

        #: The scaled shifts of each atom's position and log B.
        self.variables = [zeros(wp.vec3), zeros(float)]
        self._starts, self._units = zeros(wp.vec4, grad=False), zeros(wp.vec2, grad=False)
        self.xyz, self.b_factors, self.log_b_points = zeros(wp.vec3), zeros(float), zeros(wp.vec3)
        #: The ADPs: B, or U for every atom if any is anisotropic.
        self.adp, self._anisotropy, self._device = self.b_factors, None, device
        anisotropy = _anisotropy(model)
        if anisotropy.any():
            self.adp = zeros(float, 6)
            self._anisotropy = wp.array(anisotropy, dtype=float, device=device)
        # No principal axis of a U may shrink below the least B, unless it starts there.
        matrices = anisotropy[:, [[0, 3, 4], [3, 1, 5], [4, 5, 2]]]
        thinnest = np.linalg.eigvalsh(matrices)[:, 0] / U_PER_B
        lowest = np.minimum(_B_RANGE[0] - thinnest, model.b_factors)
        highest = np.maximum(_B_RANGE[1], model.b_factors)
        self._limits = np.log(np.array([lowest, highest]) + B_OFFSET)
        self.restart(model, np.ones((len(model), 2)))

    def restart(self, model: Model, curvature: Floats) -> None:
        """Make this model the variables' origin, and set their units and bounds."""
        log_b, units = np.log(model.b_factors + B_OFFSET), curvature**-0.5
        self._starts.assign(np.column_stack([model.xyz, log_b]))
        self._units.assign(units)
        self.lower, self.upper = (
            [None, wp.array((limit - log_b) / units[:, 1], dtype=float, device=self._device)]
            for limit in self._limits
        )
        for variable in self.variables:
            variable.zero_()
        self.place()

    def place(self) -> None:
        """Compute the positions and ADPs from the variables."""
        inputs = [*self.variables, self._starts, self._units]
        outputs = [self.xyz, self.b_factors, self.log_b_points]
        wp.launch(place_atoms, len(self.xyz), inputs, outputs, device=self._device)
        if self._anisotropy is not None:
            inputs = [self.b_factors, self._anisotropy]
            wp.launch(adp_from_b, len(self.xyz), inputs, [self.adp], device=self._device)
