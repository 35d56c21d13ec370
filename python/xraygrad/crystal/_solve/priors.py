"""What is assumed besides chemistry: neighbours have a similar B, and keep their distances.

References:
    G. N. Murshudov et al., Acta Cryst. D67 (2011) 355, for jelly-body and ADP restraints.
    R. A. Nicholls, F. Long and G. N. Murshudov, Acta Cryst. D68 (2012) 404, for their robust form.
"""

import numpy as np

from xraygrad.crystal._chemistry.symmetry import near_pairs
from xraygrad.crystal._model import Floats, Model
from xraygrad.crystal._restraints import Restraints
from xraygrad.crystal._terms import Term

#: In Å: atoms within this distance are neighbours.
_REACH = 4.2
#: The sigma of the difference in log B: across a bond, across an angle, and at 3 Å otherwise.
_B_SIGMAS = (0.15, 0.22, 0.75)
#: A jelly-body restraint's sigma, as a multiple of the uncertainty of an atom's position.
_JELLY_SIGMA = 1.5
#: In Å. A distance that has changed by this much is held a quarter as firmly.
_JELLY_YIELD = 0.6


class Priors:
    """The restraints between a starting model's neighbours.

    Args:
        model: Supplies the atoms and the crystal.
        restraints: Supplies the bonds and angles.
        xyz: The starting positions.
        uncertainty: In Å, how closely the data alone would fix a typical atom of that start.
    """

    def __init__(self, model: Model, restraints: Restraints, xyz: Floats, uncertainty: float):
        heavy = np.flatnonzero(~model._hydrogen)
        found = near_pairs(model.structure, xyz[heavy], _REACH)
        near = heavy[np.column_stack([found.first, found.second])]
        altlocs = model._altlocs[near]
        coexist = (altlocs[:, 0] == altlocs[:, 1]) | (altlocs == 0).any(axis=1)
        keep = coexist & (found.first != found.second)
        bonds, angles = (restraints.terms[f"{kind}_nll"].indices for kind in ("bond", "angle"))
        lists = bonds, angles[:, ::2], near[keep]
        pairs, sizes = np.sort(np.concatenate(lists), axis=1), list(map(len, lists))
        sigmas, is_jelly = np.repeat(_B_SIGMAS, sizes), np.zeros(len(pairs), bool)
        others = slice(len(pairs) - sizes[2], None)
        sigmas[others] *= np.maximum(found.distances[keep], 2) / 3
        is_jelly[others] = found.images[keep] == 0
        # A pair is restrained once, as the first kind that lists it.
        once = np.unique(pairs @ [len(model), 1], return_index=True)[1]
        #: The arguments of ``bond_nll`` on each atom's log B.
        self.b_similarity = Term(
            pairs[once], {"references": 0 * sigmas[once], "sigmas": sigmas[once]}
        )
        self._pairs, self._sigma = pairs[once[is_jelly[once]]], _JELLY_SIGMA * uncertainty
        self._references = self._distances(xyz)

    def _distances(self, xyz: Floats) -> Floats:
        return np.linalg.norm(xyz[self._pairs[:, 0]] - xyz[self._pairs[:, 1]], axis=1)

    def jelly_body(self, xyz: Floats) -> Term:
        """Return the arguments of ``bond_nll`` that hold unbonded neighbours at their distances.

        A pair lets go as the data pull it away. That is Geman and McClure's loss, by reweighting.
        """
        changes = (self._distances(xyz) - self._references) / _JELLY_YIELD
        sigmas = self._sigma * (1 + changes**2)
        return Term(self._pairs, {"references": self._references, "sigmas": sigmas})
