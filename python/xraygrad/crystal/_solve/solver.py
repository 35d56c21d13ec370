"""The state of a refinement, and the steps that change it."""

from typing import Any

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.crystal._chemistry.hydrogens import Riding
from xraygrad.crystal._model import Floats
from xraygrad.crystal._restraints import plan_term
from xraygrad.crystal._solve.agreement import r_factor
from xraygrad.crystal._solve.curvature import (
    InverseHessian,
    distance_rows,
    geometry_rows,
    jacobian_of,
    xray_curvatures,
)
from xraygrad.crystal._solve.parameters import Parameters, adp_of
from xraygrad.crystal._solve.priors import Priors
from xraygrad.crystal._solve.rigid_bodies import fit_rigid_bodies
from xraygrad.crystal._target import XrayTarget
from xraygrad.crystal._terms import Term

#: A cycle has two halves, each of so many iterations of L-BFGS.
_ITERATIONS = 8
#: A model is far off if its R exceeds this, on the data to this resolution in Å. Small errors in
#: single atoms hardly show there.
_FAR_OFF_R, _FAR_OFF_RESOLUTION = 0.35, 3.5
#: Rigid bodies are put back unless they bring that R below this share of what it was.
_RIGID_GAIN = 0.95
#: Atoms overlap, so the X-ray target curves about this much more when neighbours move together.
_OVERLAP = 2.0
#: The least curvature that is assumed in a shift, in Å⁻², and in log B. It keeps a step short where
#: the data say little, as a longer one would stretch the bonds and run into contacts.
_LEAST_IN_SHIFTS, _LEAST_IN_LOG_B = 50.0, 10.0
#: An unbonded atom is named if it moves this far in Å, or its B ends this far above the median.
_STRAY_SHIFT, _STRAY_B = 1.0, 60.0


class Refiner:
    """A model while it is refined, with a target that is fitted to it.

    Args:
        atoms: The starting model and its restraints, with any riding hydrogens.
        projectors: For each atom, the matrix that keeps its shift on a symmetry element.
        target: The X-ray target, fitted to the starting model.
    """

    def __init__(self, atoms: Riding, projectors: Floats, target: XrayTarget) -> None:
        self._atoms, self._projectors, self._target = atoms, projectors, target
        self._device = wp.get_device(target._device)
        self._parameters = Parameters(atoms.model, atoms.parents, projectors, self._device)
        #: The present positions and B factors.
        self.xyz, self.b_factors = atoms.model.xyz, atoms.model.b_factors
        self._start = self._listed_at = self.xyz

    def _refit(self, keep_mask: bool = False) -> None:
        adp = adp_of(self._parameters.anisotropy, self.b_factors)
        self._target._fit(self.xyz, adp, None, keep_mask=keep_mask)

    def _absorb_overall_b(self) -> None:
        """Move the isotropic part of the overall B from the scale into the atoms."""
        overall = sum(self._target._agreement.overall_b[:3]) / 3
        if abs(overall) > 0.01 * np.median(self.b_factors):
            self.b_factors = self._parameters.with_added_b(self.b_factors, overall)
            self._refit(keep_mask=True)

    def _coarse_r(self) -> float:
        data = self._target._data
        rows = data._low_resolution_working_set(_FAR_OFF_RESOLUTION, at_least=100)
        return r_factor(data, self._target._agreement.f_model, rows) or 0.0

    def _place_if_far_off(self) -> list[str]:
        """Refine rigid bodies, if that is needed and helps. Return a note if they moved."""
        if (before := self._coarse_r()) <= _FAR_OFF_R:
            return []
        model, restraints, start = self._atoms.model, self._atoms.restraints, self.xyz
        bonds = np.column_stack([self._atoms.parents, np.arange(len(model))])
        bonds = np.concatenate([bonds, restraints.terms["bond_nll"].indices])
        model, data = model.moved(start, self.b_factors), self._target._data
        xyz, bodies = fit_rigid_bodies(model, data, bonds, self._device)
        self.xyz = start + np.einsum("aij,aj->ai", self._projectors, xyz - start)
        self._refit()
        if (after := self._coarse_r()) > _RIGID_GAIN * before:
            self.xyz = start
            self._refit()
            return []
        self._absorb_overall_b()
        shift = np.sqrt(np.mean(np.sum((self.xyz - start) ** 2, axis=1)))
        return [
            f"The model was first refined as {bodies} rigid {'bodies' if bodies > 1 else 'body'}: "
            f"it moved {shift:.2f} Å rms, and R at low resolution fell from {before:.2f} to "
            f"{after:.2f}"
        ]

    def prepare(self) -> list[str]:
        """Correct the overall B and the model's placement, and return notes on what was done."""
        self._absorb_overall_b()
        notes = self._place_if_far_off()
        model, self._start = self._atoms.model, self.xyz
        scatters = ~model._hydrogen & (model.occupancies > 0)
        curvature = np.median(self._xray_curvatures()[0][scatters if scatters.any() else ...])
        uncertainty = max(curvature, 1e-3) ** -0.5
        self._priors = Priors(model, self._atoms.restraints, self.xyz, uncertainty)
        pairs, parameters = self._priors.b_similarity
        self._b_similarity = Term(self._parameters.groups[pairs], parameters)
        self._b_loss = plan_term("bond_nll", self._parameters.log_b_points, self._b_similarity)
        return notes

    def _xray_curvatures(self) -> Floats:
        target = self._target
        weights = target._natural_weight() * target._curvatures()
        return xray_curvatures(self._atoms.model, self.b_factors, target._data, weights)

    def _inverse_hessians(self, jelly: Term, weight: float) -> list[InverseHessian]:
        """Return one for the shifts and one for the log B. ``weight`` is the jelly body's."""
        groups, count = self._parameters.groups, len(self._parameters.leaders)
        in_shifts, in_log_b = (np.bincount(groups, c) for c in _OVERLAP * self._xray_curvatures())
        rows = [*geometry_rows(self.xyz, self._atoms.restraints.terms)]
        rows.append(
            distance_rows(self.xyz, jelly.indices, weight**0.5 / jelly.parameters["sigmas"])
        )
        geometry = jacobian_of([(groups[atoms], derivatives) for atoms, derivatives in rows], count)
        pairs, parameters = self._b_similarity
        differences = np.outer(1 / parameters["sigmas"], [1, -1])[..., None]
        similarity = jacobian_of([(pairs, differences)], count)
        diagonal = np.repeat(weight * in_shifts + _LEAST_IN_SHIFTS, 3).astype(float)
        return [
            InverseHessian(geometry, diagonal, self._device),
            InverseHessian(similarity, weight * in_log_b + _LEAST_IN_LOG_B, self._device),
        ]

    def _list_contacts(self) -> None:
        """List the contacts again, unless nearly all atoms are within reach of the last list."""
        if np.quantile(np.linalg.norm(self.xyz - self._listed_at, axis=1), 0.99) > 0.4:
            self._atoms.restraints.update(self.xyz)
            self._listed_at = self.xyz

    def _minimize(self, weight: float) -> None:
        """Move the atoms and change their B, at a fixed solvent, scale and σA."""
        parameters, restraints, target = self._parameters, self._atoms.restraints, self._target
        parameters.restart(self.xyz, self.b_factors)
        target._constants.refresh()
        self._list_contacts()
        jelly, jelly_weight = self._priors.jelly_body(self.xyz), weight / target._natural_weight()
        jelly_loss = plan_term("bond_nll", parameters.xyz, jelly)
        inverses = self._inverse_hessians(jelly, jelly_weight)

        def precondition(vectors: list[Any]) -> None:
            for inverse, vector in zip(inverses, vectors, strict=True):
                inverse.apply(vector)

        # region book:objective
        def objective() -> list[tuple[float, Any]]:
            xyz, adp = parameters.place()
            priors = [(1.0, self._b_loss()), (jelly_weight, jelly_loss())]
            return [(weight, target.nll(xyz, adp)), (1.0, restraints.nll(xyz)), *priors]

        xg.minimize(
            objective,
            parameters.variables,
            **parameters.bounds,
            preconditioner=precondition,
            max_iterations=_ITERATIONS,
        )
        # endregion book:objective
        xyz, self.b_factors = parameters.values()
        self.xyz = self._atoms.place(xyz)

    def cycle(self, weight: float) -> None:
        """Run one cycle with this weight on the X-ray target, and fit that to the result."""
        self._minimize(weight)
        self._refit(keep_mask=True)
        self._minimize(weight)
        self._refit()
        self._absorb_overall_b()

    def strays(self) -> list[str]:
        """Return a note that names the waters and ions for which the data give little support."""
        model, bonds = self._atoms.model, self._atoms.restraints.terms["bond_nll"].indices
        bonds = bonds[~model._hydrogen[bonds].any(axis=1)]
        is_lone = ~model._hydrogen & (np.bincount(bonds.ravel(), minlength=len(model)) == 0)
        moved = np.linalg.norm(self.xyz - self._start, axis=1) > _STRAY_SHIFT
        faded = self.b_factors > np.median(self.b_factors) + _STRAY_B
        names = [model.label(atom) for atom in np.flatnonzero(is_lone & (moved | faded))]
        what = (
            f"Waters and ions to check, as they moved over {_STRAY_SHIFT:g} Å or their B is "
            f"{_STRAY_B:g} Å² above the median"
        )
        return [f"{what}: {', '.join(names)}"] if names else []
