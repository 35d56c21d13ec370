"""A model's geometry restraints, as an objective to minimise and as statistics to report."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import warp as wp

import xraygrad as xg
from xraygrad.crystal._contacts import Contacts
from xraygrad.crystal._files import CrystalError, PathLike
from xraygrad.crystal._library import read_library
from xraygrad.crystal._linking import apply_library
from xraygrad.crystal._model import Floats, Model
from xraygrad.crystal._terms import Term

WarpArray: TypeAlias = "wp.array[Any, Any]"
Positions: TypeAlias = "npt.ArrayLike | WarpArray"


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A model's deviations from ideal geometry. See :doc:`/restraints`.

    Atoms are named as :meth:`Model.label` names them.
    """

    #: The rms deviation of the bond lengths in Å, without the bonds to hydrogen.
    bond_rmsd: float
    #: The rms deviation of the bond angles in degrees, without those that involve hydrogen.
    angle_rmsd: float
    #: The rms Z-score (deviation over sigma) of those bonds or of those angles, whichever is
    #: greater.
    strain: float
    #: The chiral centres that have the wrong hand.
    inverted: list[str]
    #: The nitrogens of the peptide bonds that are nearer to cis than to trans.
    cis: list[str]
    #: The bonds whose length is more than 0.3 Å from the ideal.
    broken: list[str]


def plan_term(name: str, xyz: Any, term: Term) -> Callable[[], Any]:
    """Upload a term's arrays, and return a function that runs the named operator on them."""
    real, device, arrays = xyz.numpy().dtype, xyz.device, {}
    for key, values in term.parameters.items():
        dtype = real if values.dtype.kind == "f" else values.dtype
        arrays[key] = wp.array(values.astype(dtype), device=device)
    has_mates = "transforms" in arrays  # an atom may be paired with its own symmetry mate
    topology = xg.Topology(term.indices, len(xyz), allow_repeats=has_mates, device=device)
    out = wp.zeros(1, dtype=wp.float64, device=device, requires_grad=xyz.requires_grad)
    return xg.plan(getattr(xg, name), xyz, topology, **arrays, out=out).run


class Restraints:
    """The geometry restraints on one model. Make them with :func:`build_restraints`.

    See :doc:`/restraints`.

    Args:
        model: The model whose atoms are restrained.
        terms: The arguments of each restraint operator but ``repulsion_nll``, by its name.
        across: The pairs of atoms that are bonded through a symmetry operation, and so must not
            repel each other.
        notes: A sentence for each assumption that was made.
    """

    def __init__(
        self, model: Model, terms: dict[str, Term], across: list[tuple[int, int]], notes: list[str]
    ) -> None:
        #: The arguments of each operator but ``repulsion_nll``, by its name.
        self.terms = terms
        #: A sentence for each assumption that was made in building them.
        self.notes = notes
        self._model, self._across = model, across
        self._contacts = Contacts(model, terms["bond_nll"].indices, across)

    def _for(self, model: Model) -> "Restraints":
        """Return these restraints for a model with the same atoms, which may have another cell."""
        if not np.array_equal(model.elements, self._model.elements):
            raise CrystalError("the restraints were built for a model with other atoms")
        return Restraints(model, self.terms, self._across, self.notes)

    def _positions(self, xyz: Positions) -> Floats:
        positions = np.asarray(xyz.numpy() if isinstance(xyz, wp.array) else xyz, np.float64)
        if positions.shape != self._model.xyz.shape:
            raise CrystalError(f"xyz has shape {positions.shape}, not {self._model.xyz.shape}")
        for atom in np.flatnonzero(~np.isfinite(positions).all(axis=1)):
            raise CrystalError(f"the position of {self._model.label(atom)} is not finite")
        return positions

    def repulsion(self, xyz: Positions) -> Term:
        """List the non-bonded contacts, including those with symmetry mates.

        Args:
            xyz: The positions in Å, (atoms, 3), as a NumPy or Warp array.

        Returns:
            The arguments of :func:`xraygrad.repulsion_nll`: the pairs (pairs, 2), their
                ``distances`` and ``sigmas`` in Å (pairs,), and the Cartesian ``transforms`` of
                their second atoms (pairs, 3, 4). The list is complete while every atom stays within
                0.5 Å of ``xyz``.
        """
        return self._contacts.term(self._positions(xyz))

    def objective(self, xyz: WarpArray) -> Callable[[], list[tuple[float, WarpArray]]]:
        """Make an objective for :func:`xraygrad.minimize` from all the restraints.

        The contacts are listed now, so make a new objective after atoms have moved more than 0.5 Å.

        Args:
            xyz: The positions to optimise, in Å: a Warp array of ``wp.vec3`` or ``wp.vec3d``, or of
                float32 or float64 with shape (atoms, 3).

        Returns:
            A function of no arguments that evaluates the restraints at the current ``xyz``. It
                returns a (weight, loss) pair for each operator. The weight is 1, and the loss is a
                negative log-likelihood in a float64 Warp array of shape (1,).
        """
        if not isinstance(xyz, wp.array):
            raise CrystalError("xyz must be a Warp array: wp.array(model.xyz, dtype=wp.vec3)")
        terms = self.terms | {"repulsion_nll": self.repulsion(xyz)}
        runs = [plan_term(name, xyz, term) for name, term in terms.items()]
        return lambda: [(1.0, run()) for run in runs]

    def geometry(self, xyz: Positions) -> Geometry:
        """Measure the deviations from ideal geometry.

        Args:
            xyz: The positions in Å, (atoms, 3), as a NumPy or Warp array.

        Returns:
            The rms deviations of the bonds and angles, and lists of the gross faults.
        """
        positions, model = self._positions(xyz), self._model
        bonds, angles, centres, peptides = (
            self.terms[f"{kind}_nll"] for kind in ("bond", "angle", "chiral", "omega")
        )

        def vectors_from(term: Term, start: int) -> npt.NDArray[np.float64]:
            """Return the vectors from one atom of each restraint to each of its atoms."""
            return (positions[term.indices] - positions[term.indices[:, [start]]]).swapaxes(0, 1)

        def rms(term: Term, deviations: Floats) -> float:
            heavy = deviations[~model._hydrogen[term.indices].any(axis=1)]
            return float(np.sqrt(np.mean(heavy**2))) if heavy.size else 0.0

        lengths = np.linalg.norm(vectors_from(bonds, 0)[1], axis=1)
        bond_errors = lengths - bonds.parameters["references"]
        a, _, b = vectors_from(angles, 1)
        radians = np.arctan2(np.linalg.norm(np.cross(a, b), axis=1), (a * b).sum(axis=1))
        angle_errors = np.degrees(radians) - angles.parameters["references_deg"]
        bond_z = rms(bonds, bond_errors / bonds.parameters["sigmas"])
        angle_z = rms(angles, angle_errors / angles.parameters["sigmas_deg"])
        volumes = np.linalg.det(vectors_from(centres, 0)[1:].swapaxes(0, 1))
        inverted = volumes * centres.parameters["references"] < 0
        inverted &= ~centres.parameters["either_hand"]
        a, _, axis, b = vectors_from(peptides, 1)
        cis = (np.cross(a, axis) * np.cross(b, axis)).sum(axis=1) > 0
        broken = np.abs(bond_errors) > 0.3
        return Geometry(
            bond_rmsd=rms(bonds, bond_errors),
            angle_rmsd=rms(angles, angle_errors),
            strain=max(bond_z, angle_z),
            inverted=[model.label(atom) for atom in centres.indices[inverted, 0]],
            cis=[model.label(atom) for atom in peptides.indices[cis, 2]],
            broken=[" - ".join(map(model.label, pair)) for pair in bonds.indices[broken]],
        )


def build_restraints(
    model: Model, monomers: PathLike | None = None, ligands: PathLike | Sequence[PathLike] = ()
) -> Restraints:
    """Build a model's geometry restraints from a CCP4 monomer library.

    They cover bonds, angles, torsions, peptide ω angles, chiral volumes, planes and non-bonded
    contacts. Consecutive residues are linked, and disulfide bridges are detected. See
    :doc:`/restraints`.

    Args:
        model: The model to restrain.
        monomers: The library's folder; by default the environment variable ``CLIBD_MON``.
        ligands: One or more restraint dictionaries in CIF format, which take precedence over the
            library.

    Returns:
        The restraints, for :func:`refine` or for use on their own.

    Raises:
        CrystalError: The library is missing, or a residue has no dictionary that fits it.
    """
    paths = [ligands] if isinstance(ligands, str | os.PathLike) else ligands
    library, notes = read_library(model.structure[0].get_all_residue_names(), monomers, paths)
    terms, across, remarks = apply_library(model, library)
    return Restraints(model, terms, across, notes + remarks)
