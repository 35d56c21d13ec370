"""Deciding which residues are joined, and having gemmi list the restraints that follow."""

import itertools
from typing import NamedTuple

import gemmi

from xraygrad._util.errors import one_line
from xraygrad.crystal._files import GEMMI_ERRORS, CrystalError
from xraygrad.crystal._model import Model

#: The atoms that join residues, and a length that gemmi takes for a bond between them.
_JOINTS = (("C", "N", 1.4), ("O3'", "P", 1.6))
#: In Å. A link longer than this is more than a poor fit.
_STRETCHED = 3.0


class Linked(NamedTuple):
    """gemmi's list of restraints, whose atoms' serial numbers count from 1 in the model's order."""

    topology: gemmi.Topo
    #: Pairs of atoms that are bonded across a symmetry operation.
    across: list[tuple[int, int]]
    notes: list[str]
    #: What the topology points into.
    structure: gemmi.Structure


def _coexist(a: gemmi.Atom, b: gemmi.Atom) -> bool:
    return a.altloc == b.altloc or not (a.has_altloc() and b.has_altloc())


def _follows(first: gemmi.Residue, second: gemmi.Residue, distance: float) -> bool:
    """Whether no residue is missing between two. Some programs count label_seq through gaps."""
    labels = first.label_seq, second.label_seq
    here, there = first.seqid.num or 0, second.seqid.num or 0
    step = None if labels[0] is None or labels[1] is None else labels[1] - labels[0]
    if there - here in (0, 1) or (here, there) == (-1, 1):
        return step in (None, 1) or distance < _STRETCHED
    return step == 1 and distance < _STRETCHED


def _close_the_chains(structure: gemmi.Structure) -> list[str]:
    """gemmi links residues by distance: bring those that follow in sequence within its reach."""
    notes = []
    for chain in structure[0]:
        places = [
            list(same) for _, same in itertools.groupby(chain.get_polymer(), lambda r: str(r.seqid))
        ]
        for here, there in itertools.pairwise(places):
            for first, second, (tail, head, bond) in itertools.product(here, there, _JOINTS):
                tails, heads = (
                    [atom for atom in residue if atom.name == name]
                    for residue, name in ((first, tail), (second, head))
                )
                for a, b in itertools.product(tails, heads):
                    distance = a.pos.dist(b.pos)
                    if distance > bond and _coexist(a, b) and _follows(first, second, distance):
                        b.pos = gemmi.Position(a.pos + (b.pos - a.pos) * (bond / distance))
                        if distance > _STRETCHED:
                            notes.append(
                                f"{chain.name}/{first.seqid} and {second.seqid} are linked by "
                                f"their numbers, though {distance:.1f} Å apart: renumber them if "
                                "residues are missing there"
                            )
    return notes


def _add_disulfides(structure: gemmi.Structure) -> list[str]:
    """Declare the bridges that the file does not."""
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
        if (
            a.atom.pos.dist(b.atom.pos) < 2.5
            and a.residue != b.residue
            and _coexist(a.atom, b.atom)
        ):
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
    across, notes = [], []
    for link in structure.connections:
        a, b = (structure[0].find_cra(p, True) for p in (link.partner1, link.partner2))
        if a.atom is None or b.atom is None or link.type == gemmi.ConnectionType.Hydrog:
            continue
        if not structure.cell.find_nearest_image(a.atom.pos, b.atom.pos, link.asu).same_asu():
            link.type = gemmi.ConnectionType.Hydrog  # the kind that gemmi passes over
            across.append((a.atom.serial - 1, b.atom.serial - 1))
            notes.append(f"The link from {a} to a symmetry mate's {b} is not restrained")
    return across, notes


def link(model: Model, library: gemmi.MonLib) -> Linked:
    """Apply the library to a scratch copy of the model."""
    structure = model.structure.clone()
    structure.assign_serial_numbers()
    structure.assign_label_seq_id()
    for site in structure[0].all():
        if site.atom.element.name == "D":  # which gemmi would merge with its hydrogen
            site.atom.element, site.atom.name = gemmi.Element("H"), "H" + site.atom.name[1:]
    across, notes = _set_aside_symmetry_links(structure)
    notes += _add_disulfides(structure) + _close_the_chains(structure)
    warnings: list[str] = []
    try:
        topology = gemmi.prepare_topology(structure, library, warnings=warnings.append)
    except GEMMI_ERRORS as failure:
        raise CrystalError(f"the dictionaries do not fit the model: {one_line(failure)}") from None
    # Atoms with no definition are dealt with later.
    notes += [text for text in warnings if "definition not found" not in text]
    return Linked(topology, across, notes, structure)
