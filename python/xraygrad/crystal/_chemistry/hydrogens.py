"""Riding hydrogens: those whose positions follow from the atoms that carry them."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import gemmi
import numpy as np
import numpy.typing as npt

from xraygrad.crystal._chemistry.atom_kinds import AtomKind, AtomKinds, kind_of_element
from xraygrad.crystal._chemistry.topology import Chemistry
from xraygrad.crystal._model import Floats, Indices, Model
from xraygrad.crystal._restraints import Restraints
from xraygrad.crystal._terms import renumbered

#: In radians: half the angle between the two hydrogens of a methylene.
_HALF_METHYLENE = np.radians(107.8 / 2)


class _Riders(NamedTuple):
    """The hydrogens on parents that have the same number of other neighbours."""

    hydrogens: Indices
    #: (hydrogens, 4): the parent, and the three atoms that set its axes. They may repeat.
    frames: Indices
    #: (hydrogens, 3): the position along those axes, in Å.
    offsets: Floats


def _unit(vectors: Floats) -> Floats:
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return vectors / np.maximum(lengths, 1e-12)


def _axes(neighbours: int, parent: Floats, a: Floats, b: Floats, c: Floats) -> list[Floats]:
    """Return each parent's axes, of which the first points away from its neighbours."""
    u, v = _unit(a - parent), _unit(b - parent)
    if neighbours == 1:  # b is bonded to a, and the second axis points to the other side.
        normal = _unit(np.cross(u, v))
        return [-u, np.cross(u, normal), normal]
    if neighbours == 2:
        return [-_unit(u + v), _unit(np.cross(u, v))]
    normal = _unit(np.cross(v - u, _unit(c - parent) - u))  # It makes one angle with all three.
    return [np.where(np.einsum("ij,ij->i", normal, u)[:, None] > 0, -normal, normal)]


def _directions(kind: AtomKind, neighbours: int) -> list[tuple[float, float, float]]:
    """Return each hydrogen's direction along its parent's axes, or none if that is not fixed."""
    count, angle = len(kind.hydrogens), np.radians(kind.hydrogen_angle)
    if kind.hydrogen_angle > 170:
        return [(1, 0, 0)] if count == neighbours == 1 else []
    if count + neighbours != (3 if kind.is_planar else 4):
        return []
    if count == 1:
        return [(1, 0, 0)]
    if neighbours == 2:
        return [(np.cos(_HALF_METHYLENE), side * np.sin(_HALF_METHYLENE), 0) for side in (1, -1)]
    turns = np.arange(count) * 2 * np.pi / count
    return [(-np.cos(angle), np.sin(angle) * np.cos(t), np.sin(angle) * np.sin(t)) for t in turns]


@dataclasses.dataclass(frozen=True)
class Riding:
    """A model with riding hydrogens in place of any that it had."""

    model: Model
    #: Its restraints, in which the hydrogens only repel.
    restraints: Restraints
    #: The indices in ``model`` of the input's atoms other than hydrogen.
    kept: Indices
    #: For each atom of ``model``, its own index, or its parent's if it rides.
    parents: Indices
    _riders: dict[int, _Riders]

    def place(self, xyz: npt.ArrayLike) -> Floats:
        """Return these positions, (atoms, 3), with the hydrogens put back at ideal geometry."""
        return _placed(np.array(xyz, np.float64), self._riders)


def _placed(xyz: Floats, groups: dict[int, _Riders]) -> Floats:
    for neighbours, riders in groups.items():
        frames = xyz[riders.frames.T]
        axes = _axes(neighbours, *frames)
        xyz[riders.hydrogens] = frames[0] + sum(
            riders.offsets[:, [k]] * axis for k, axis in enumerate(axes)
        )
    return xyz


class _Group(NamedTuple):
    """The hydrogens on one atom, in one conformation."""

    frame: tuple[int, ...]
    neighbours: int
    #: The atom whose altloc and occupancy they take.
    conformer: int
    names: tuple[str, ...]
    offsets: Floats


def _groups(model: Model, restraints: Restraints) -> Iterator[_Group]:
    """Yield the hydrogens whose positions the other atoms fix, in their parents' order."""
    hydrogen, altlocs = model._hydrogen, model._altlocs.tolist()
    pairs = restraints.terms["bond_nll"].indices
    bonded: list[list[int]] = [[] for _ in altlocs]
    for i, j in pairs[~hydrogen[pairs].any(axis=1)].tolist():
        if j not in bonded[i]:
            bonded[i].append(j)
            bonded[j].append(i)
    kinds, of_atoms = restraints._chemistry.kinds
    linked_to_mates = {atom for pair in restraints._across for atom in pair}
    offsets: dict[tuple[int, int], Floats] = {}
    for parent, number in enumerate(of_atoms.tolist()):
        kind = kinds[number]
        if not kind.hydrogens or parent in linked_to_mates:
            continue
        # An atom that has one conformation gets hydrogens for each of its neighbours'.
        split = {altlocs[k]: k for k in bonded[parent] if altlocs[k] and not altlocs[parent]}
        for altloc, conformer in (split or {altlocs[parent]: parent}).items():
            near = [k for k in bonded[parent] if altlocs[k] in (0, altloc)]
            if len(near) < max(kind.neighbours, 1):
                continue
            if (key := (number, len(near))) not in offsets:
                offsets[key] = kind.hydrogen_bond_length * np.array(_directions(kind, len(near)))
            frame = near
            if len(near) == 1:
                beyond = (k for k in bonded[near[0]] if k != parent and k not in near)
                fitting = [k for k in beyond if not altloc or altlocs[k] in (0, altloc)]
                frame = [*near, *fitting[:1]]
            if len(offsets[key]) and len(frame) > 1:
                atoms = (parent, *frame, parent)[:4]
                yield _Group(atoms, len(near), conformer, kind.hydrogens, offsets[key])


def _rebuilt(model: Model, groups: list[_Group]) -> tuple[gemmi.Structure, Indices, Indices]:
    """Replace a model's hydrogens with these, each at the end of its residue and not yet placed.

    Return the structure, each old atom's new index or -1, and each new hydrogen's index.
    """
    structure = model.structure.clone()
    residues = [residue for chain in structure[0] for residue in chain]
    homes = np.repeat(np.arange(len(residues)), [len(residue) for residue in residues])
    structure.remove_hydrogens()
    atom, owners = gemmi.Atom(), []
    atom.element = gemmi.Element("H")
    altlocs, occupancies, b_factors, home_of = (
        column.tolist() for column in (model._altlocs, model.occupancies, model.b_factors, homes)
    )
    for group in groups:
        parent, conformer = group.frame[0], group.conformer
        atom.altloc, atom.b_iso = chr(altlocs[conformer]), b_factors[parent]
        atom.occ = min(occupancies[conformer], occupancies[parent])
        for name in group.names:
            atom.name = name
            residues[home_of[parent]].add_atom(atom)
            owners.append(home_of[parent])
    heavy = np.flatnonzero(~model._hydrogen)
    order = np.argsort(np.concatenate([homes[heavy], owners]), kind="stable")
    places, numbers = np.argsort(order), np.full(len(model), -1)
    numbers[heavy] = places[: heavy.size]
    return structure, numbers, places[heavy.size :]


def _carried_over(
    restraints: Restraints, model: Model, numbers: Indices, bonds: Indices
) -> Restraints:
    """Return restraints for a model in which the atoms have new ``numbers``, and others ride."""
    kinds, mates, found, _ = restraints._chemistry
    of_atoms = np.full(len(model), len(kinds.distinct))
    of_atoms[numbers[numbers >= 0]] = kinds.of_atoms[numbers >= 0]
    stays = numbers[mates.sources] >= 0
    extended = np.concatenate([numbers, np.where(stays, len(model) + np.cumsum(stays) - 1, -1)])
    chemistry = Chemistry(
        AtomKinds([*kinds.distinct, kind_of_element("H")], of_atoms),
        mates._replace(
            sources=numbers[mates.sources[stays]],
            operations=mates.operations[stays],
            terms={name: renumbered(term, extended) for name, term in mates.terms.items()},
        ),
        [k._replace(first=int(numbers[k.first]), second=int(numbers[k.second])) for k in found],
        bonds,
    )
    terms = {name: renumbered(term, numbers) for name, term in restraints.terms.items()}
    across = [(int(numbers[i]), int(numbers[j])) for i, j in restraints._across]
    across = [pair for pair in across if min(pair) >= 0]
    return Restraints(model, terms, across, restraints.notes)._with(chemistry)


def riding(model: Model, restraints: Restraints, *, add: bool = True) -> Riding:
    """Replace a model's hydrogens with those whose positions follow from the other atoms.

    Methyl and ammonium groups are staggered. There are none on waters, hydroxyls, thiols or a
    histidine's nitrogens, nor beside a missing atom. Each has the B of its parent. With
    ``add=False`` the model only loses the hydrogens that it has.
    """
    restraints = restraints._for(model)
    groups = list(_groups(model, restraints)) if add else []
    structure, numbers, hydrogens = _rebuilt(model, groups)
    sizes = [len(group.names) for group in groups]
    frames = numbers[np.array([g.frame for g in groups], np.intp).reshape(-1, 4)].repeat(sizes, 0)
    neighbours = np.array([group.neighbours for group in groups]).repeat(sizes)
    offsets = np.concatenate([np.zeros((0, 3)), *(group.offsets for group in groups)])
    riders = {
        count: _Riders(hydrogens[rows], frames[rows], offsets[rows])
        for count, rows in ((count, neighbours == count) for count in (1, 2, 3))
    }
    kept = numbers[numbers >= 0]
    parents, xyz = np.arange(kept.size + hydrogens.size), np.zeros((kept.size + hydrogens.size, 3))
    parents[hydrogens], xyz[kept] = frames[:, 0], model.xyz[numbers >= 0]
    atoms = [atom for chain in structure[0] for residue in chain for atom in residue]
    for index, position in zip(
        hydrogens.tolist(), _placed(xyz, riders)[hydrogens].tolist(), strict=True
    ):
        atoms[index].pos = gemmi.Position(*position)
    larger = Model(structure, model.notes)
    bonds = np.column_stack([frames[:, 0], hydrogens])
    return Riding(larger, _carried_over(restraints, larger, numbers, bonds), kept, parents, riders)
