"""A model's restraints: as a taped objective, and as a measure of its geometry."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import warp as wp

import xraygrad as xg
from xraygrad.crystal._contacts import Contacts
from xraygrad.crystal._files import CrystalError, PathLike
from xraygrad.crystal._library import read_library
from xraygrad.crystal._linking import link
from xraygrad.crystal._model import Floats, Model
from xraygrad.crystal._terms import Term, list_terms


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How well positions meet the restraints. See :doc:`/restraints`."""

    #: In Å, over the bonds without hydrogen.
    bond_rmsd: float
    #: In degrees, over the angles without hydrogen.
    angle_rmsd: float
    #: The greater of those two, with each deviation in units of its sigma.
    strain: float
    #: The centres that have the wrong hand.
    inverted: list[str]
    #: The nitrogens of the peptide bonds that are nearer cis than trans.
    cis: list[str]
    #: The bonds that are more than 0.3 Å from their length.
    broken: list[str]


def prepared(name: str, xyz: Any, term: Term) -> Callable[[], Any]:
    """The function that runs an operator on a term, whose arrays go to the device now."""
    real = xyz.numpy().dtype
    arrays = {
        key: wp.array(
            values.astype(real if values.dtype.kind == "f" else values.dtype), device=xyz.device
        )
        for key, values in term.parameters.items()
    }
    topology = xg.Topology(
        term.indices, len(xyz), allow_repeats="transforms" in arrays, device=xyz.device
    )
    out = wp.zeros(1, dtype=wp.float64, device=xyz.device, requires_grad=xyz.requires_grad)
    return xg.plan(getattr(xg, name), xyz, topology, **arrays, out=out).run


class Restraints:
    """The restraints on one model; :func:`build_restraints` makes them. See :doc:`/restraints`."""

    def __init__(
        self, model: Model, terms: dict[str, Term], across: list[tuple[int, int]], notes: list[str]
    ) -> None:
        #: The arguments of each operator but ``repulsion_nll``, by its name.
        self.terms = terms
        #: What was assumed in making them.
        self.notes = notes
        self._model, self._across = model, across
        self._contacts = Contacts(model, terms["bond_nll"].indices, across)

    def _for(self, model: Model) -> "Restraints":
        """These restraints on the same atoms, in another model's cell."""
        if not np.array_equal(model.elements, self._model.elements):
            raise CrystalError("the restraints were built for a model with other atoms")
        return Restraints(model, self.terms, self._across, self.notes)

    def _positions(self, xyz: Any) -> Floats:
        positions = np.asarray(xyz.numpy() if isinstance(xyz, wp.array) else xyz, np.float64)
        if positions.shape != self._model.xyz.shape:
            raise CrystalError(f"xyz has shape {positions.shape}, not {self._model.xyz.shape}")
        for atom in np.flatnonzero(~np.isfinite(positions).all(axis=1)):
            raise CrystalError(f"the position of {self._model.label(atom)} is not finite")
        return positions

    def repulsion(self, xyz: Any) -> Term:
        """The arguments of ``repulsion_nll``, good while no atom is 0.5 Å from these positions."""
        return self._contacts.term(self._positions(xyz))

    def objective(self, xyz: Any) -> Callable[[], list[tuple[float, Any]]]:
        """A function for :func:`xraygrad.minimize`: every restraint's loss on this Warp array.

        Its pair list is made now, so ask again after atoms have moved far.
        """
        if not isinstance(xyz, wp.array):
            raise CrystalError("xyz must be a Warp array: wp.array(model.xyz, dtype=wp.vec3)")
        terms = self.terms | {"repulsion_nll": self.repulsion(xyz)}
        runs = [prepared(name, xyz, term) for name, term in terms.items()]
        return lambda: [(1.0, run()) for run in runs]

    def geometry(self, xyz: Any) -> Geometry:
        """Measure positions, given as a NumPy or Warp array."""
        positions, model = self._positions(xyz), self._model
        bonds, angles, centres, peptides = (
            self.terms[f"{kind}_nll"] for kind in ("bond", "angle", "chiral", "omega")
        )

        def arms(term: Term, start: int) -> npt.NDArray[np.float64]:
            """The vectors from one atom of each restraint to all of them."""
            return (positions[term.indices] - positions[term.indices[:, [start]]]).swapaxes(0, 1)

        def rms(term: Term, misses: Floats) -> float:
            heavy = misses[~model._hydrogen[term.indices].any(axis=1)]
            return float(np.sqrt(np.mean(heavy**2))) if heavy.size else 0.0

        stretch = np.linalg.norm(arms(bonds, 0)[1], axis=1) - bonds.parameters["references"]
        a, _, b = arms(angles, 1)
        bend = np.degrees(np.arctan2(np.linalg.norm(np.cross(a, b), axis=1), (a * b).sum(axis=1)))
        bend -= angles.parameters["references_deg"]
        volumes = np.linalg.det(arms(centres, 0)[1:].swapaxes(0, 1))
        inverted = (volumes * centres.parameters["references"] < 0) & ~centres.parameters[
            "either_hand"
        ]
        a, _, axis, b = arms(peptides, 1)
        cis = (np.cross(a, axis) * np.cross(b, axis)).sum(axis=1) > 0
        return Geometry(
            rms(bonds, stretch),
            rms(angles, bend),
            max(
                rms(bonds, stretch / bonds.parameters["sigmas"]),
                rms(angles, bend / angles.parameters["sigmas_deg"]),
            ),
            [model.label(atom) for atom in centres.indices[inverted, 0]],
            [model.label(atom) for atom in peptides.indices[cis, 2]],
            [" - ".join(map(model.label, pair)) for pair in bonds.indices[np.abs(stretch) > 0.3]],
        )


def build_restraints(
    model: Model, monomers: PathLike | None = None, ligands: PathLike | Sequence[PathLike] = ()
) -> Restraints:
    """Restrain a model's geometry by a CCP4 monomer library. See :doc:`/restraints`.

    Args:
        monomers: The library's folder; by default the one that ``CLIBD_MON`` names.
        ligands: Restraint dictionaries in CIF format, which take precedence over the library.
    """
    paths = [ligands] if isinstance(ligands, str | os.PathLike) else ligands
    library, notes = read_library(model.structure[0].get_all_residue_names(), monomers, paths)
    linked = link(model, library)
    terms, remarks = list_terms(linked.topology, model)
    return Restraints(model, terms, linked.across, notes + linked.notes + remarks)
