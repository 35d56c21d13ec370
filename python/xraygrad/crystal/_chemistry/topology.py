"""Has gemmi list the restraints that follow from a model's residues and links."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gemmi
import numpy as np

from xraygrad.crystal._chemistry.atom_kinds import AtomKinds, kinds_of_elements, look_up_atoms
from xraygrad.crystal._chemistry.library import AtomType
from xraygrad.crystal._chemistry.links import (
    Backbone,
    Link,
    connection,
    find_links,
    moved_residue,
    numbered,
    trace_backbone,
)
from xraygrad.crystal._chemistry.symmetry import cartesian, inverse
from xraygrad.crystal._files import blaming
from xraygrad.crystal._model import Floats, Indices, Model
from xraygrad.crystal._terms import Term, holding, list_terms, selected

#: In Å: the usual distance from a metal to an oxygen that it binds.
_METAL_TO_OXYGEN = {
    "Li": 1.96, "Na": 2.41, "K": 2.81, "Mg": 2.07, "Ca": 2.39, "Mn": 2.19,
    "Fe": 2.09, "Co": 2.09, "Ni": 2.07, "Cu": 2.0, "Zn": 2.03, "Cd": 2.3,
}  # fmt: skip
#: In Å. Such a distance varies with the metal's charge and its number of ligands.
_METAL_SIGMA = 0.03


class Mates(NamedTuple):
    """The atoms of symmetry mates that are linked to a model, which are numbered after its own."""

    #: Each one's original in the model, and the fractional operation that moves it.
    sources: Indices = np.zeros(0, np.intp)
    operations: Floats = np.zeros((0, 3, 4))
    #: The restraints that hold them, by operator.
    terms: Mapping[str, Term] = {}


class Chemistry(NamedTuple):
    """What the library says of a model, beyond the restraints among its own atoms."""

    kinds: AtomKinds
    mates: Mates = Mates()
    #: The links that the model has, but does not declare.
    found: Sequence[Link] = ()
    #: The bonds that are not restrained, (bonds, 2): from each riding hydrogen's parent to it.
    riding: Indices = np.zeros((0, 2), np.intp)


def chemistry_of_elements(model: Model) -> Chemistry:
    """Return what can be said without a library."""
    return Chemistry(kinds_of_elements(model))


def _unlisted_bond(a: gemmi.Atom, b: gemmi.Atom) -> tuple[float, float]:
    """Return the length and sigma in Å of a bond that the library does not describe."""
    length = round(a.element.covalent_r + b.element.covalent_r, 3)
    if not (a.element.is_metal or b.element.is_metal):
        return length, 0.02
    metal, donor = (a.element, b.element) if a.element.is_metal else (b.element, a.element)
    if metal.name in _METAL_TO_OXYGEN and not donor.is_metal:
        # A sulfur's bond is 0.27 Å longer, which is 0.7 of the covalent radii's difference.
        larger = donor.covalent_r - gemmi.Element("O").covalent_r
        length = _METAL_TO_OXYGEN[metal.name] + 0.7 * larger
    return length, _METAL_SIGMA


def _add_mates(
    structure: gemmi.Structure, links: Sequence[Link]
) -> tuple[list[Link], list[int], list[Floats]]:
    """Add a chain with a copy of each mate's residue that is linked to the model.

    A link across symmetry has two ends in the model, unless it joins an atom to its own mate
    across a twofold axis, and each end gets a copy. Return the links within the larger structure,
    and the original and the operation of each new atom.
    """
    sites, chain = list(structure[0].all()), gemmi.Chain("(mates)")
    within = [link for link in links if link.operation is None]
    sources: list[int] = []
    operations: list[Floats] = []

    def add_copy(atom: int, operation: Floats) -> int:
        residue = sites[atom].residue
        copy = moved_residue(residue, cartesian(structure.cell, operation))
        copy.seqid, copy.subchain = gemmi.SeqId(len(chain), " "), f"(mate {len(chain)})"
        chain.add_residue(copy)
        originals = [other.serial - 1 for other in residue]
        index = len(sites) + len(sources) + originals.index(atom)
        sources.extend(originals)
        operations.extend([operation] * len(originals))
        return index

    for link in links:
        if link.operation is not None:
            within.append(link._replace(second=add_copy(link.second, link.operation)))
            back = inverse(link.operation)
            if link.first != link.second or not np.allclose(back, link.operation):
                within.append(link._replace(first=add_copy(link.first, back)))
    if len(chain):
        structure[0].add_chain(chain)
        structure.assign_serial_numbers()
    return within, sources, operations


def _mark_backbone(atoms: Sequence[gemmi.Atom], backbone: Backbone) -> None:
    """Move the atoms of each bond together and those of each gap apart: gemmi links by distance."""
    for pairs, wanted, sign in ((backbone.bonded, 1.6, 1), (backbone.declared_gaps, 5.0, -1)):
        for a, b in ((atoms[tail], atoms[head]) for tail, head in pairs):
            distance = a.pos.dist(b.pos)
            if sign * (distance - wanted) > 0 and distance > 0:
                b.pos = gemmi.Position(a.pos + (b.pos - a.pos) * (wanted / distance))


def _shared_with_mates(term: Term) -> Term:
    """Halve the weight of restraints that each of two asymmetric units has in full."""
    wider = {k: v * np.sqrt(2) for k, v in term.parameters.items() if k.startswith("sigmas")}
    return Term(term.indices, term.parameters | wider)


def apply_library(
    model: Model, library: gemmi.MonLib, types: Mapping[str, AtomType]
) -> tuple[dict[str, Term], list[tuple[int, int]], Chemistry, list[str]]:
    """Return a model's restraints, its pairs bonded across symmetry, its chemistry and notes.

    gemmi works on a copy of the model, whose atoms may be moved or renamed to that end.
    """
    structure = numbered(model)
    backbone, notes = trace_backbone(structure)
    links, remarks = find_links(model, structure, backbone, library)
    within, copied, operations = _add_mates(structure, links)
    sites = list(structure[0].all())
    atoms = [site.atom for site in sites]
    sources = np.array([*range(len(model)), *copied])
    for atom in (atoms[k] for k in np.flatnonzero(model.elements[sources] == "D")):
        # gemmi would merge it with its hydrogen.
        atom.element, atom.name = gemmi.Element("H"), "H" + atom.name[1:]
    structure.connections.clear()
    unlisted = []
    for first, second, name, *_ in within:
        if name:
            named = connection(sites[first], sites[second])
            named.link_id = name
            structure.connections.append(named)
        else:
            unlisted.append(((first, second), *_unlisted_bond(atoms[first], atoms[second])))
    _mark_backbone(atoms, backbone)
    warnings: list[str] = []
    with blaming("the dictionaries do not fit the model"):
        topology: Any = gemmi.prepare_topology(structure, library, warnings=warnings.append)
    # The atoms that have no definition are restrained or refused below.
    notes += remarks + [text for text in warnings if "definition not found" not in text]
    infos = [info for chain in topology.chain_infos for info in chain.res_infos]
    infos = [info for info in infos if len(info.res) and info.res[0].serial <= len(model)]
    kinds, undefined = look_up_atoms(infos, model, library, types)
    for _, head in backbone.gaps:  # It is no terminus, so it has none of a terminus's hydrogens.
        kinds.distinct.append(kinds.distinct[kinds.of_atoms[head]]._replace(hydrogens=()))
        kinds.of_atoms[head] = len(kinds.distinct) - 1
    terms, remarks = list_terms(topology, model, sources, unlisted, undefined)

    mates, is_mate = Mates(), np.arange(len(sources)) >= len(model)
    if copied:
        crossing = {
            name: _shared_with_mates(selected(t, holding(t, is_mate) & holding(t, ~is_mate)))
            for name, t in terms.items()
        }
        mates = Mates(np.array(copied), np.array(operations), crossing)
        terms = {name: selected(term, ~holding(term, is_mate)) for name, term in terms.items()}
    across = [(link.first, link.second) for link in links if link.operation is not None]
    found = [link for link in links if not link.is_declared]
    return terms, across, Chemistry(kinds, mates, found), notes + remarks
