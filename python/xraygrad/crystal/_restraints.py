"""A model's geometry restraints, as an objective to minimise and as statistics to report."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import warp as wp

import xraygrad as xg
from xraygrad.crystal._chemistry.contacts import Contacts
from xraygrad.crystal._chemistry.geometry import Geometry as Geometry
from xraygrad.crystal._chemistry.geometry import measure
from xraygrad.crystal._chemistry.library import read_atom_types, read_library
from xraygrad.crystal._chemistry.links import with_links
from xraygrad.crystal._chemistry.restraint_loss import (
    arguments,
    mate_table,
    padded,
    total,
    warp_mates,
    with_mates,
)
from xraygrad.crystal._chemistry.symmetry import IDENTITY, cartesian, transformed
from xraygrad.crystal._chemistry.topology import Chemistry, apply_library, chemistry_of_elements
from xraygrad.crystal._files import CrystalError, PathLike
from xraygrad.crystal._frameworks import AnyArray, Constants, kind_of, shape_of, to_numpy
from xraygrad.crystal._model import Floats, Model
from xraygrad.crystal._terms import Term, joined

WarpArray: TypeAlias = "wp.array[Any, Any]"
Positions: TypeAlias = "npt.ArrayLike | WarpArray"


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
        #: The arguments of each operator but ``repulsion_nll``, by its name. The links to symmetry
        #: mates are not among them. :meth:`nll` reads them at its first call.
        self.terms = terms
        #: A sentence for each assumption that was made in building them.
        self.notes = notes
        self._model, self._n_atoms, self._across = model, len(model), across
        self._chemistry = chemistry_of_elements(model)
        #: The contacts within the model and with its mates, once they have been listed.
        self._listed: tuple[Term, Term] | None = None
        self._padded_lengths = [0, 0]
        self._bonded = Constants(self._bonded_arguments)
        self._repelling = Constants(self._contact_arguments)
        self._repelling_padded = Constants(self._padded_contact_arguments)

    def _with(self, chemistry: Chemistry) -> "Restraints":
        """Complete new restraints with what the library says."""
        self._chemistry = chemistry
        return self

    def _for(self, model: Model) -> "Restraints":
        """Return these restraints for a model with the same atoms, which may have another cell."""
        if not np.array_equal(model.elements, self._model.elements):
            raise CrystalError("the restraints were built for a model with other atoms")
        return Restraints(model, self.terms, self._across, self.notes)._with(self._chemistry)

    def _with_links(self, model: Model) -> Model:
        """Return a model of the same residues, with the links that were found declared in it."""
        return with_links(model, self._model, self._chemistry.found)

    @cached_property
    def _contacts(self) -> Contacts:
        return Contacts(self._model, self.terms, self._across, self._chemistry)

    def _terms_with_mates(self) -> dict[str, Term]:
        crossing = self._chemistry.mates.terms
        return {k: joined(v, crossing[k]) if k in crossing else v for k, v in self.terms.items()}

    def _mate_transforms(self) -> Floats:
        return cartesian(self._model.structure.cell, self._chemistry.mates.operations)

    def _mate_table(self) -> dict[str, Any]:
        return mate_table(self._chemistry.mates.sources, self._mate_transforms(), self._n_atoms)

    def _bonded_arguments(self) -> dict[str, Any]:
        count = self._n_atoms + len(self._chemistry.mates.sources)
        terms = {k: arguments(v, count) for k, v in self._terms_with_mates().items() if len(v[0])}
        return {"terms": terms, "mates": self._mate_table()}

    def _listed_contacts(self) -> tuple[Term, Term]:
        self._listed = self._listed or self._contacts.terms(self._model.xyz[None])
        return self._listed

    def _contact_arguments(self) -> dict[str, Any]:
        lists = zip(("within", "mates"), self._listed_contacts(), strict=True)
        return {name: arguments(term, self._n_atoms) for name, term in lists if len(term.indices)}

    def _padded_contact_arguments(self) -> dict[str, Any]:
        """PyTorch compiles anew for each length of a list, so its lists only grow, in big steps."""
        lists = {}
        for k, term in enumerate(self._listed_contacts()):
            if len(term.indices) > self._padded_lengths[k]:
                self._padded_lengths[k] = len(term.indices) * 3 // 2 + 64
            if len(term.indices):
                lists[str(k)] = arguments(padded(term, self._padded_lengths[k]), self._n_atoms)
        return lists

    def _positions(self, xyz: Positions, batched: bool = False) -> Floats:
        positions, shape = to_numpy(xyz), self._model.xyz.shape
        if (positions.shape[-2:] if batched else positions.shape) != shape:
            raise CrystalError(f"xyz has shape {positions.shape}, not {shape}")
        for *_, atom in np.argwhere(~np.isfinite(positions).all(axis=-1)):
            raise CrystalError(f"the position of {self._model.label(atom)} is not finite")
        return positions

    def nll(self, xyz: AnyArray) -> AnyArray:
        """Evaluate all the restraints as one differentiable loss, a negative log-likelihood.

        The contacts are those that :meth:`update` last listed, and at first those of the model.
        Between updates the call can be traced by ``jax.jit`` and ``torch.compile``, and recorded on
        a Warp tape. It validates nothing, and after its first time it does not wait for the device.

        Args:
            xyz: The positions in Å, as a Warp array, a tensor or a JAX array of float32 or float64:
                (atoms, 3), or a batch of conformers, (batch, atoms, 3). Warp's ``vec3`` and
                ``vec3d`` serve too.

        Returns:
            A new array of the same framework, with one value for each conformer. A tensor or JAX
            array has the float type and the leading axes of ``xyz``. A Warp array is float64, and
            (1,) or (batch,).
        """
        framework, shape = kind_of(xyz)[0], shape_of(xyz)
        bonded = self._bonded.like(xyz)
        if shape[-2:] != (self._n_atoms, 3) or (framework == "warp" and len(shape) > 3):
            raise CrystalError(
                f"xyz has shape {shape}, not ({self._n_atoms}, 3) or a batch of that"
            )
        contacts = (self._repelling_padded if framework == "torch" else self._repelling).like(xyz)
        extended = with_mates(xyz, bonded["mates"])
        calls = [(name, extended, keywords) for name, keywords in bonded["terms"].items()]
        calls += [("repulsion_nll", xyz, keywords) for keywords in contacts.values()]
        return total(xyz, calls)

    def update(self, xyz: "AnyArray | npt.ArrayLike") -> None:
        """List the contacts that :meth:`nll` uses again. This waits for the device.

        The list is complete while every atom stays within 0.5 Å of ``xyz``. Code from
        ``torch.compile`` follows the update. A function that ``jax.jit`` has traced, or a CUDA
        graph, does not: trace or capture it again.

        Args:
            xyz: The positions in Å, (atoms, 3), as a NumPy array or any that :meth:`nll` takes. For
                a batch, the list holds the near pairs of every conformer.
        """
        conformers = self._positions(xyz, batched=True).reshape(-1, self._n_atoms, 3)
        if len(conformers):
            self._listed = self._contacts.terms(conformers)
            self._repelling.refresh()
            self._repelling_padded.refresh()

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
        within, mates = self._contacts.terms(self._positions(xyz)[None])
        within.parameters["transforms"] = np.tile(IDENTITY, (len(within.indices), 1, 1))
        return joined(within, mates)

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
        repulsion = self.repulsion(xyz)
        extended, place = warp_mates(xyz, Constants(self._mate_table).like(xyz))
        runs = [plan_term(name, extended, term) for name, term in self._terms_with_mates().items()]
        runs.append(plan_term("repulsion_nll", xyz, repulsion))

        def evaluate() -> list[tuple[float, WarpArray]]:
            place()
            return [(1.0, run()) for run in runs]

        return evaluate

    def geometry(self, xyz: Positions) -> Geometry:
        """Measure the deviations from ideal geometry.

        Args:
            xyz: The positions in Å, (atoms, 3), as a NumPy or Warp array.

        Returns:
            The rms deviations of the bonds and angles, lists of the gross faults, and the worst
            restraints.
        """
        positions, copied = self._positions(xyz), self._chemistry.mates.sources
        mates = transformed(self._mate_transforms(), positions[copied])
        positions = np.concatenate([positions, mates])
        return measure(self._model, self._terms_with_mates(), self._contacts, positions, copied)


def build_restraints(
    model: Model, monomers: PathLike | None = None, ligands: PathLike | Sequence[PathLike] = ()
) -> Restraints:
    """Build a model's geometry restraints from a CCP4 monomer library.

    They cover bonds, angles, torsions, peptide ω angles, chiral volumes, planes and non-bonded
    contacts. Consecutive residues are linked. So are those that the file declares linked, and any
    that lie as one of the library's links describes, such as a disulfide or a glycosidic bond, even
    across symmetry. See :doc:`/restraints`.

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
    terms, across, chemistry, remarks = apply_library(model, library, read_atom_types(monomers))
    return Restraints(model, terms, across, notes + remarks)._with(chemistry)
