"""Converts gemmi's list of restraints into the arguments of the restraint operators."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import gemmi
import numpy as np
import numpy.typing as npt

from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._model import Model

#: In Å³. Dictionaries give a chiral centre's hand, but no sigma for its volume.
_CHIRAL_SIGMA = 0.2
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


def _atoms(restraint: Any) -> tuple[int, ...]:
    return tuple(atom.serial - 1 for atom in restraint.atoms)


class _RestraintTable:
    """Collects restraints by operator and atoms. Of two on the same atoms, the first is kept."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._rows: dict[str, dict[tuple[int, ...], tuple[Any, ...]]] = {k: {} for k in _COLUMNS}
        self.neighbours: dict[int, list[int]] = defaultdict(list)

    def add(self, name: str, atoms: tuple[int, ...], *values: float) -> None:
        if not all(map(math.isfinite, values)):
            where = ", ".join(map(self._model.label, atoms))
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


def _add_torsions(table: _RestraintTable, torsions: Iterable[Any]) -> None:
    """Add ω and the other torsions, except φ, ψ and those that a small ring keeps from turning."""
    for torsion in torsions:
        atoms, rule = _atoms(torsion), torsion.restr
        is_restrained = rule.label not in ("phi", "psi") and rule.esd > 0
        if rule.label == "omega":
            is_proline = table.in_small_ring(*atoms[2:])  # the N-CA bond
            table.add("omega_nll", atoms, rule.esd, is_proline)
        elif is_restrained and not table.in_small_ring(*atoms[1:3]):
            table.add("torsion_nll", atoms, rule.value, rule.esd, rule.period)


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
    for other in (k for k in table.neighbours[parent] if _same_conformation(model, k, atom)):
        angle = gemmi.calculate_angle(*(model._atoms[k].pos for k in (other, parent, atom)))
        table.add("angle_nll", (other, parent, atom), math.degrees(angle), 3.0)
    table.add("bond_nll", (parent, atom), math.dist(xyz[parent], xyz[atom]), 0.02)


def list_terms(topology: Any, model: Model) -> tuple[dict[str, Term], list[str]]:
    """Return every restraint but repulsion, by its operator's name, and notes for the user."""
    table = _RestraintTable(model)
    for bond in topology.bonds:
        table.add("bond_nll", _atoms(bond), bond.restr.value, bond.restr.esd or 0.02)
    for angle in topology.angles:
        table.add("angle_nll", _atoms(angle), angle.restr.value, angle.restr.esd or 3.0)
    for plane in topology.planes:
        table.add("plane_nll", _atoms(plane), plane.restr.esd or 0.02)
    for centre in topology.chirs:
        volume, sign = topology.ideal_chiral_abs_volume(centre), centre.restr.sign
        if math.isfinite(volume):  # a dictionary may lack one of the angles that fix it
            signed = -volume if sign == gemmi.ChiralityType.Negative else volume
            either = sign == gemmi.ChiralityType.Both
            table.add("chiral_nll", _atoms(centre), signed, _CHIRAL_SIGMA, either)
    _add_torsions(table, topology.torsions)

    undefined = []
    for info in itertools.chain.from_iterable(chain.res_infos for chain in topology.chain_infos):
        residue = [atom.serial - 1 for atom in info.res]
        for atom in info.res:
            index = atom.serial - 1
            if not _is_defined(info, atom, model.label(index)) and not table.neighbours[index]:
                _restrain_undefined(table, model, index, residue)
                undefined.append(index)
    if hydrogens := [k for k in undefined if model._hydrogen[k]]:
        note = "Hydrogens that the dictionary does not name keep their input geometry"
        return table.terms(), [f"{note}: {len(hydrogens)}, the first {model.label(hydrogens[0])}"]
    return table.terms(), []


def _is_defined(info: Any, atom: gemmi.Atom, label: str) -> bool:
    """Return whether the dictionary has an atom of this name. Refuse one of another element."""
    known = info.get_final_chemcomp(atom.altloc).find_atom(atom.name)
    if known is not None and known.el != atom.element and len(info.res) > 1:
        raise CrystalError(
            f"{label} is {atom.element.name} in the model and {known.el.name} in the dictionary: "
            "correct the model's element column"
        )
    return known is not None
