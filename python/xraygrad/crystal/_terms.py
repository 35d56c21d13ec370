"""Converts gemmi's list of restraints into the arguments of the restraint operators."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import gemmi
import numpy as np
import numpy.typing as npt

from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._model import Indices, Mask, Model

#: In Å³. Dictionaries give a chiral centre's hand, but no sigma for its volume.
#: This is typical of what the sigmas of its bonds and angles imply.
_CHIRAL_SIGMA = 0.12
#: Each operator's parameters and their dtypes.
_COLUMNS: dict[str, dict[str, type]] = {
    "bond_nll": {"references": float, "sigmas": float},
    "angle_nll": {"references_deg": float, "sigmas_deg": float},
    "torsion_nll": {"references_deg": float, "sigmas_deg": float, "periods": np.int32},
    "omega_nll": {"sigmas_deg": float, "is_proline": bool},
    "chiral_nll": {"references": float, "sigmas": float, "either_hand": bool},
    "plane_nll": {"sigmas": float},
}


class Term(NamedTuple):
    """The arguments of one restraint operator, as NumPy arrays. See :doc:`/restraints`.

    Pass ``indices`` to :class:`xraygrad.Topology`, and each of ``parameters`` to the operator as a
    Warp array, under its name.
    """

    #: Each restraint's atoms, as (restraints, atoms) indices into the model, from 0.
    #: For ``plane_nll`` it is a list of tuples, which may differ in length.
    indices: Any
    #: The operator's other arrays by name, each with one entry for each restraint. Lengths are in
    #: Å, and names that end in ``_deg`` are in degrees.
    parameters: dict[str, npt.NDArray[Any]]


def selected(term: Term, keep: Mask) -> Term:
    """Return some of a term's restraints."""
    parameters = {name: values[keep] for name, values in term.parameters.items()}
    if isinstance(term.indices, np.ndarray):
        return Term(term.indices[keep], parameters)
    return Term([term.indices[k] for k in np.flatnonzero(keep)], parameters)


def joined(first: Term, second: Term) -> Term:
    """Return the restraints of two terms of one operator."""
    parameters = {k: np.concatenate([v, second.parameters[k]]) for k, v in first.parameters.items()}
    if isinstance(first.indices, np.ndarray):
        return Term(np.concatenate([first.indices, second.indices]), parameters)
    return Term([*first.indices, *second.indices], parameters)


def members(term: Term) -> tuple[Indices, Indices]:
    """Return the atoms of all a term's restraints, end to end, and the restraint of each."""
    if isinstance(term.indices, np.ndarray):
        rows, arity = term.indices.shape
        return term.indices.ravel(), np.arange(rows).repeat(arity)
    atoms = np.array([atom for row in term.indices for atom in row], np.intp)
    return atoms, np.arange(len(term.indices)).repeat([len(row) for row in term.indices])


def holding(term: Term, atoms: Mask) -> Mask:
    """Return which of a term's restraints hold any of these atoms."""
    held, rows = members(term)
    return np.bincount(rows[atoms[held]], minlength=len(term.indices)) > 0


def renumbered(term: Term, numbers: Indices) -> Term:
    """Give a term's atoms new indices, or -1 to remove them with their restraints.

    A plane stays for as long as it has four atoms.
    """
    if isinstance(term.indices, np.ndarray):
        return selected(Term(numbers[term.indices], term.parameters), ~holding(term, numbers < 0))
    new = numbers.tolist()
    planes = [tuple(new[atom] for atom in row if new[atom] >= 0) for row in term.indices]
    return selected(Term(planes, term.parameters), np.array([len(p) > 3 for p in planes], bool))


def _atoms(restraint: Any) -> tuple[int, ...]:
    return tuple([atom.serial - 1 for atom in restraint.atoms])


class _RestraintTable:
    """Collects restraints by operator and atoms. Of two on the same atoms, the first is kept.

    Atoms beyond the model's own belong to symmetry mates, and ``sources`` has each one's original.
    """

    def __init__(self, model: Model, sources: Indices) -> None:
        self._model, self.sources = model, sources
        self._rows: dict[str, dict[tuple[int, ...], tuple[Any, ...]]] = {k: {} for k in _COLUMNS}
        self.neighbours: dict[int, list[int]] = defaultdict(list)

    def add(self, name: str, atoms: tuple[int, ...], *values: float) -> None:
        if not all(map(math.isfinite, values)):
            where = ", ".join(map(self._model.label, self.sources[list(atoms)]))
            kind = name.removesuffix("_nll")
            raise CrystalError(f"the dictionary gives no {kind} target or sigma for {where}")
        if name == "bond_nll" and atoms[1] not in self.neighbours[atoms[0]]:
            self.neighbours[atoms[0]].append(atoms[1])
            self.neighbours[atoms[1]].append(atoms[0])
        self._rows[name].setdefault(atoms, values)

    def terms(self) -> dict[str, Term]:
        terms = {}
        for name, columns in _COLUMNS.items():
            rows = self._rows[name]
            values = np.array(list(rows.values()), float).reshape(len(rows), len(columns))
            parameters: dict[str, npt.NDArray[Any]] = {
                k: c.astype(kind) for (k, kind), c in zip(columns.items(), values.T, strict=True)
            }
            indices: Any = list(rows)
            if name != "plane_nll":
                arity = {"bond_nll": 2, "angle_nll": 3}.get(name, 4)
                indices = np.array(indices, int).reshape(-1, arity)
            terms[name] = Term(indices, parameters)
        return terms

    def in_small_ring(self, b: int, c: int) -> bool:
        """Return whether the bond between atoms b and c lies in a ring of five atoms or fewer."""
        reached = set(self.neighbours[b]) - {c}
        for _ in range(2):
            reached |= {k for atom in reached for k in self.neighbours[atom]} - {b, c}
        return any(c in self.neighbours[atom] for atom in reached)


def _add_torsions(table: _RestraintTable, model: Model, torsions: Iterable[Any]) -> None:
    """Add the torsions that Refmac and servalcat restrain.

    Those are ω, the χ of amino acids, those between two planar atoms, and those that alone hold a
    hydrogen. A dictionary's others only describe one of several conformations. A chain's last
    carboxylate is treated as an aspartate's is.
    """
    hydrogen = model._hydrogen[table.sources].tolist()
    turned: set[tuple[int, int]] = set()
    for torsion in torsions:
        rule = torsion.restr
        label = rule.label
        if label in ("phi", "psi") or (label != "omega" and not rule.esd > 0):
            continue
        atoms = _atoms(torsion)
        if label == "omega":
            is_proline = table.in_small_ring(*atoms[2:])  # the N-CA bond
            table.add("omega_nll", atoms, rule.esd, is_proline)
            continue
        if hydrogen[atoms[0]] or hydrogen[atoms[3]]:
            # One torsion for each group that turns, such as a methyl or a hydroxyl.
            rotors = [
                (parent, model._altlocs[table.sources[end]])
                for end, parent, axis in (atoms[:3], atoms[:0:-1])
                if hydrogen[end] and all(hydrogen[k] or k == axis for k in table.neighbours[parent])
            ]
            is_restrained = not turned.issuperset(rotors)
            turned.update(rotors)
        else:
            site, axis = (model._sites[table.sources[k]] for k in atoms[1:3])
            is_chi = label.startswith("chi") or {site.atom.name, axis.atom.name} == {"C", "CA"}
            is_restrained = label.startswith("sp2_sp2") or (is_chi and _is_amino_acid(site.residue))
        if is_restrained and not table.in_small_ring(*atoms[1:3]):
            table.add("torsion_nll", atoms, rule.value, rule.esd, rule.period)


def _is_amino_acid(residue: gemmi.Residue) -> bool:
    return all(residue.find_atom(name, "*") for name in ("N", "CA"))


def _same_conformation(model: Model, *atoms: int) -> bool:
    """Whether atoms belong to one conformation."""
    return len(set(model._altlocs[list(atoms)].tolist()) - {0}) <= 1


def _restrain_undefined(
    table: _RestraintTable, model: Model, atom: int, residue: list[int]
) -> None:
    """Restrain a hydrogen or a terminal oxygen that the dictionary does not name."""
    xyz = model.xyz
    names = {k: model._atoms[k].name for k in residue if _same_conformation(model, k, atom)}
    by_name = {name: k for k, name in names.items()}
    if model._atoms[atom].name == "OXT" and {"CA", "C", "O"} <= by_name.keys():
        alpha, carbon, oxygen = (by_name[name] for name in ("CA", "C", "O"))
        table.add("bond_nll", (carbon, atom), 1.25, 0.02)
        table.add("angle_nll", (alpha, carbon, atom), 117.0, 3.0)
        table.add("angle_nll", (oxygen, carbon, atom), 123.0, 3.0)
        table.add("plane_nll", (alpha, carbon, oxygen, atom), 0.02)
        return
    heavy = [k for k in names if not model._hydrogen[k]]
    if not model._hydrogen[atom] or not heavy:
        raise CrystalError(
            f"the dictionary of {model._sites[atom].residue.name} has no atom like "
            f"{model.label(atom)}: rename it, or pass one that has it in ligands (--ligand)"
        )
    parent = min(heavy, key=lambda k: math.dist(xyz[k], xyz[atom]))
    own = (k for k in table.neighbours[parent] if k < len(model))
    for other in (k for k in own if _same_conformation(model, k, atom)):
        angle = gemmi.calculate_angle(*(model._atoms[k].pos for k in (other, parent, atom)))
        table.add("angle_nll", (other, parent, atom), math.degrees(angle), 3.0)
    table.add("bond_nll", (parent, atom), math.dist(xyz[parent], xyz[atom]), 0.02)


def list_terms(
    topology: Any,
    model: Model,
    sources: Indices,
    bonds: Sequence[tuple[tuple[int, int], float, float]],
    undefined: Sequence[tuple[int, list[int]]],
) -> tuple[dict[str, Term], list[str]]:
    """Return every restraint but repulsion, by its operator's name, and notes for the user.

    Args:
        topology: gemmi's restraints on the model's atoms, and on those of mates after them.
        model: The model.
        sources: For each of those atoms, its own index or that of its original.
        bonds: The atoms, length and sigma of each link that the library lacks.
        undefined: Each atom that its dictionary does not name, with the atoms of its residue.
    """
    table = _RestraintTable(model, sources)
    for bond in topology.bonds:
        rule = bond.restr
        table.add("bond_nll", _atoms(bond), rule.value, rule.esd or 0.02)
    for pair, length, sigma in bonds:
        if pair[1] not in table.neighbours[pair[0]]:
            table.add("bond_nll", pair, length, sigma)
    for angle in topology.angles:
        rule = angle.restr
        table.add("angle_nll", _atoms(angle), rule.value, rule.esd or 3.0)
    for plane in topology.planes:
        table.add("plane_nll", _atoms(plane), plane.restr.esd or 0.02)
    for centre in topology.chirs:
        volume, sign = topology.ideal_chiral_abs_volume(centre), centre.restr.sign
        if math.isfinite(volume):  # a dictionary may lack one of the angles that fix it
            signed = -volume if sign == gemmi.ChiralityType.Negative else volume
            either = sign == gemmi.ChiralityType.Both
            table.add("chiral_nll", _atoms(centre), signed, _CHIRAL_SIGMA, either)
    _add_torsions(table, model, topology.torsions)

    loose = [(atom, residue) for atom, residue in undefined if not table.neighbours[atom]]
    for atom, residue in loose:
        _restrain_undefined(table, model, atom, residue)
    if hydrogens := [atom for atom, _ in loose if model._hydrogen[atom]]:
        note = "Hydrogens that the dictionary does not name keep their input geometry"
        return table.terms(), [f"{note}: {len(hydrogens)}, the first {model.label(hydrogens[0])}"]
    return table.terms(), []
