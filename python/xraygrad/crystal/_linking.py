"""Decides which residues are linked, and has gemmi list the restraints that follow."""

import itertools

import gemmi

from xraygrad.crystal._files import blaming
from xraygrad.crystal._model import Model
from xraygrad.crystal._terms import Term, list_terms

#: The atoms that link consecutive residues, and a distance in Å that gemmi accepts as their bond.
_LINK_ATOMS = (("C", "N", 1.4), ("O3'", "P", 1.6))
#: In Å. A link that is longer than this suggests missing residues, and not just a poor model.
_STRETCHED = 3.0


def _coexist(a: gemmi.Atom, b: gemmi.Atom) -> bool:
    """Return whether two atoms can belong to the same conformation."""
    return a.altloc == b.altloc or not (a.has_altloc() and b.has_altloc())


def _consecutive(first: gemmi.Residue, second: gemmi.Residue, distance: float) -> bool:
    """Return whether no residue is missing between two residues, by their numbers.

    label_seq is not enough on its own, because some programs count it straight through gaps.
    """
    number, next_number = first.seqid.num or 0, second.seqid.num or 0
    label, next_label = first.label_seq, second.label_seq
    label_change = None if label is None or next_label is None else next_label - label
    # Insertion codes repeat a number, and many files skip the number 0.
    if next_number - number in (0, 1) or (number, next_number) == (-1, 1):
        return label_change in (None, 1) or distance < _STRETCHED
    return label_change == 1 and distance < _STRETCHED


def _shorten_links(structure: gemmi.Structure) -> list[str]:
    """Move the linking atoms of consecutive residues together, since gemmi links by distance."""
    notes = []
    for chain in structure[0]:
        # One position in the sequence may hold several alternative residues.
        by_number = itertools.groupby(chain.get_polymer(), lambda residue: str(residue.seqid))
        for here, there in itertools.pairwise([list(residues) for _, residues in by_number]):
            for first, second, (tail, head, bond) in itertools.product(here, there, _LINK_ATOMS):
                tails = [atom for atom in first if atom.name == tail]
                heads = [atom for atom in second if atom.name == head]
                for a, b in itertools.product(tails, heads):
                    distance = a.pos.dist(b.pos)
                    if distance > bond and _coexist(a, b) and _consecutive(first, second, distance):
                        b.pos = gemmi.Position(a.pos + (b.pos - a.pos) * (bond / distance))
                        if distance > _STRETCHED:
                            notes.append(
                                f"{chain.name}/{first.seqid} and {second.seqid} are linked by "
                                f"their numbers, though {distance:.1f} Å apart: renumber them if "
                                "residues are missing there"
                            )
    return notes


def _add_disulfides(structure: gemmi.Structure) -> list[str]:
    """Add a connection for each pair of close cysteine sulfurs that the file leaves unlinked."""
    model = structure[0]
    notes: list[str] = []
    taken = {
        str(model.find_cra(partner, True)).split(".")[0]
        for link in structure.connections
        for partner in (link.partner1, link.partner2)
    }
    sulfurs = [
        site
        for site in model.all()
        if (site.residue.name, site.atom.name) == ("CYS", "SG")
        and str(site).split(".")[0] not in taken
    ]
    for a, b in itertools.combinations(sulfurs, 2):
        close = a.atom.pos.dist(b.atom.pos) < 2.5
        if close and a.residue != b.residue and _coexist(a.atom, b.atom):
            bridge = gemmi.Connection()
            bridge.name, bridge.asu = f"bridge{len(notes)}", gemmi.Asu.Same
            bridge.type = gemmi.ConnectionType.Disulf
            bridge.partner1 = gemmi.make_address(a.chain, a.residue, a.atom)
            bridge.partner2 = gemmi.make_address(b.chain, b.residue, b.atom)
            structure.connections.append(bridge)
            notes.append(f"{a} and {b} are taken to be a disulfide bridge")
    return notes


def _set_aside_symmetry_links(
    structure: gemmi.Structure,
) -> tuple[list[tuple[int, int]], list[str]]:
    """Hide the links to symmetry mates from gemmi. Return their pairs of atoms, and notes."""
    across, notes = [], []
    for link in structure.connections:
        a, b = (structure[0].find_cra(p, True) for p in (link.partner1, link.partner2))
        if a.atom is None or b.atom is None or link.type == gemmi.ConnectionType.Hydrog:
            continue
        if not structure.cell.find_nearest_image(a.atom.pos, b.atom.pos, link.asu).same_asu():
            link.type = gemmi.ConnectionType.Hydrog  # gemmi does not restrain hydrogen bonds
            across.append((a.atom.serial - 1, b.atom.serial - 1))
            notes.append(f"The link from {a} to a symmetry mate's {b} is not restrained")
    return across, notes


def apply_library(
    model: Model, library: gemmi.MonLib
) -> tuple[dict[str, Term], list[tuple[int, int]], list[str]]:
    """Return a model's restraints, its pairs of atoms that are bonded across symmetry, and notes.

    gemmi works on a copy of the model, whose atoms may be moved or renamed to that end. Their
    serial numbers count from 1 in the model's order.
    """
    structure = model.structure.clone()
    structure.assign_serial_numbers()
    structure.assign_label_seq_id()
    for site in structure[0].all():
        if site.atom.element.name == "D":  # which gemmi would merge with its hydrogen
            site.atom.element, site.atom.name = gemmi.Element("H"), "H" + site.atom.name[1:]
    across, notes = _set_aside_symmetry_links(structure)
    notes += _add_disulfides(structure) + _shorten_links(structure)
    warnings: list[str] = []
    with blaming("the dictionaries do not fit the model"):
        topology = gemmi.prepare_topology(structure, library, warnings=warnings.append)
    # list_terms restrains or refuses the atoms that have no definition.
    notes += [text for text in warnings if "definition not found" not in text]
    terms, remarks = list_terms(topology, model)
    return terms, across, notes + remarks
