"""Which atoms of different residues are bonded: by the sequence, by the file, or by distance."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gemmi
import numpy as np

from xraygrad.crystal._chemistry.symmetry import (
    IDENTITY,
    SAME_SITE,
    cartesian,
    inverse,
    near_pairs,
    nearest_operations,
    transformed,
)
from xraygrad.crystal._model import Floats, Model

#: The atoms that link consecutive residues.
_BACKBONE = (("C", "N"), ("O3'", "P"))
#: How gemmi marks an atom that a modification deletes.
_DELETE = ord("d")
#: In Å. A link that is longer than this suggests a mistake, and not just a poor model.
_STRETCHED = 3.0
#: In Å: by how much an undeclared link may exceed its ideal length. The second applies if the atom
#: that the link replaces is absent, as a glycoside's O1 is, since that is evidence too.
_SLACK, _SLACK_WITH_EVIDENCE = 0.5, 1.0
#: The most clashes that a note names.
_NAMED = 10


class Link(NamedTuple):
    """A bond between two residues, other than a polymer's from one residue to the next."""

    #: The atoms' indices, in the order of the library's link.
    first: int
    second: int
    #: The library's name for the link, or "" if it has none that fits.
    name: str = ""
    #: The fractional operation that takes the second atom to the mate that is bonded, if any.
    operation: Floats | None = None
    is_declared: bool = True

    @property
    def key(self) -> tuple[frozenset[int], bool]:
        """What two records of one link have in common."""
        return frozenset((self.first, self.second)), self.operation is None


class Backbone(NamedTuple):
    """The pairs of atoms that could join each residue of a polymer to the next."""

    bonded: list[tuple[int, int]]
    gaps: list[tuple[int, int]]
    #: Those gaps that the file declares, as Refmac does.
    declared_gaps: list[tuple[int, int]]


def numbered(model: Model) -> gemmi.Structure:
    """Return a copy of the structure whose serial numbers count from 1 in the model's order."""
    structure = model.structure.clone()
    structure.assign_serial_numbers()
    structure.assign_label_seq_id()
    return structure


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


def _named(residue: gemmi.Residue, name: str) -> Sequence[gemmi.Atom]:
    """Return every conformation of an atom."""
    return list(residue[name]) if residue.find_atom(name, "*") else []


def trace_backbone(structure: gemmi.Structure) -> tuple[Backbone, list[str]]:
    """Decide where the polymers of a :func:`numbered` structure run on. Also return notes."""
    declared = {
        frozenset((p.chain_name, str(p.res_id.seqid)) for p in (link.partner1, link.partner2))
        for link in structure.connections
        if link.link_id == "gap"
    }
    backbone, notes = Backbone([], [], []), []
    for chain in structure[0]:
        # One position in the sequence may hold several alternative residues.
        by_number = itertools.groupby(chain.get_polymer(), lambda residue: str(residue.seqid))
        positions = [(number, list(residues)) for number, residues in by_number]
        for (number, here), (next_number, there) in itertools.pairwise(positions):
            is_gap = frozenset([(chain.name, number), (chain.name, next_number)]) in declared
            for first, second, (tail, head) in itertools.product(here, there, _BACKBONE):
                for a, b in itertools.product(_named(first, tail), _named(second, head)):
                    if not _coexist(a, b):
                        continue
                    distance, pair = a.pos.dist(b.pos), (a.serial - 1, b.serial - 1)
                    is_close = distance < 1.5 * (a.element.covalent_r + b.element.covalent_r)
                    if is_gap or not (is_close or _consecutive(first, second, distance)):
                        backbone.gaps.append(pair)
                        backbone.declared_gaps.extend([pair] if is_gap else [])
                        continue
                    backbone.bonded.append(pair)
                    if distance > _STRETCHED:
                        notes.append(
                            f"{chain.name}/{number} and {next_number} are linked by their "
                            f"numbers, though {distance:.1f} Å apart: renumber them if residues "
                            "are missing there"
                        )
    return backbone, notes


def moved_residue(residue: gemmi.Residue, transform: Floats) -> gemmi.Residue:
    """Return a copy of a residue, moved by a Cartesian transform."""
    copy = residue.clone()
    for atom in copy:
        atom.pos = gemmi.Position(*transformed(transform, np.array(atom.pos.tolist())))
    return copy


class _Linker:
    """Matches pairs of a model's atoms with the library's links."""

    def __init__(self, model: Model, structure: gemmi.Structure, library: gemmi.MonLib) -> None:
        self._model, self._structure, self._library = model, structure, library
        self._sites = list(structure[0].all())
        self.notes: list[str] = []

    def _transform(self, link: Link) -> Floats:
        if link.operation is None:
            return IDENTITY
        return cartesian(self._structure.cell, link.operation)

    def length(self, link: Link) -> float:
        first, second = self._model.xyz[[link.first, link.second]]
        return float(np.linalg.norm(transformed(self._transform(link), second) - first))

    def describe(self, link: Link) -> str:
        whose = "" if link.operation is None else "a symmetry mate's "
        return f"{self._model.label(link.first)} - {whose}{self._model.label(link.second)}"

    def _matched(self, link: Link, name: str = "") -> Link:
        """Name a link as is asked, if that fits its atoms, and else as fits its geometry best."""
        asked = self._library.get_link(name)
        for way in (link, _reversed(link)) if asked else ():
            a, b = self._sites[way.first], self._sites[way.second]
            names = a.residue.name, a.atom.name, b.residue.name, b.atom.name
            if asked.rt.bonds and self._library.test_link(asked, *names)[0]:
                return way._replace(name=name)
        a, b = self._sites[link.first], self._sites[link.second]
        other = moved_residue(b.residue, self._transform(link))
        best, is_reversed, *_ = self._library.match_link(
            a.residue, a.atom.name, a.atom.altloc, other, b.atom.name, b.atom.altloc
        )
        if best is None:
            return link
        return (_reversed(link) if is_reversed else link)._replace(name=best.id)

    def _atoms_at(self, address: gemmi.AtomAddress) -> list[gemmi.Atom]:
        residue = self._structure[0].find_cra(address, True).residue
        atoms = [] if residue is None else _named(residue, address.atom_name)
        return [a for a in atoms if address.altloc == "\0" or a.altloc in ("\0", address.altloc)]

    def _placed(self, connection: gemmi.Connection, first: int, second: int) -> Link | None:
        """Choose between a link within the model and one to the nearest mate."""
        within = [Link(first, second)] if first != second else []
        nearest = nearest_operations(self._structure, *self._model.xyz[[first, second]])
        mates = [Link(first, second, "", op) for op in nearest if not np.array_equal(op, IDENTITY)]
        stated = {gemmi.Asu.Same: within, gemmi.Asu.Different: mates}.get(connection.asu, [])
        best = min(within + mates, key=self.length, default=None)
        chosen = min(stated, key=self.length, default=None)
        # Files often carry symmetry codes that an edit has outdated.
        if best and self.length(best) < _STRETCHED:
            return chosen if chosen and self.length(chosen) < _STRETCHED else best
        return best if connection.asu == gemmi.Asu.Any else chosen

    def declared(self) -> list[Link]:
        """Return the file's links, once each."""
        links = {}
        ignored = []
        for connection in self._structure.connections:
            if connection.type == gemmi.ConnectionType.Hydrog or connection.link_id == "gap":
                continue
            partners = connection.partner1, connection.partner2
            ends = [self._atoms_at(partner) for partner in partners]
            pairs = list(itertools.product(*ends))
            pairs = [pair for pair in pairs if _coexist(*pair)] or pairs
            placed = [self._placed(connection, a.serial - 1, b.serial - 1) for a, b in pairs]
            link = min(filter(None, placed), key=self.length, default=None)
            if link is None:
                absent = [str(p) for p, atoms in zip(partners, ends, strict=True) if not atoms]
                cause = f"no {' or '.join(absent)}" if absent else "no such symmetry mate"
                ignored.append(f"{partners[0]} - {partners[1]} ({cause})")
                continue
            link = self._matched(link, connection.link_id)
            if connection.link_id not in ("", link.name):
                self.notes.append(
                    f"The library has no link {connection.link_id} that fits "
                    f"{self.describe(link)}, so it gets {link.name or 'only a bond length'}"
                )
            if link.key not in links or connection.link_id:
                links[link.key] = link
        if ignored:
            self.notes.append(
                f"Declared links that are ignored, as an atom is absent ({len(ignored)}): "
                + ", ".join(ignored)
            )
        return list(links.values())

    def _leaving_atoms(self, link: Link) -> Iterator[bool]:
        """For each atom but hydrogen that a link removes, yield whether the model has it."""
        definition = self._library.links[link.name]
        for index, side in zip(link[:2], (definition.side1, definition.side2), strict=True):
            site, change = self._sites[index], self._library.get_mod(side.mod)
            component = self._library.monomers[site.residue.name]
            for name in (
                m.old_id for m in (change.atom_mods if change else ()) if m.func == _DELETE
            ):
                if (known := component.find_atom(name)) and not known.is_hydrogen():
                    yield any(_coexist(atom, site.atom) for atom in _named(site.residue, name))

    def _is_plausible(self, link: Link) -> bool:
        if not link.name or any(leaving := list(self._leaving_atoms(link))):
            return False
        ideal = self._library.links[link.name].rt.bonds[0].value
        return self.length(link) < ideal + (_SLACK_WITH_EVIDENCE if leaving else _SLACK)

    def _is_bond_length(self, link: Link) -> bool:
        a, b = self._sites[link.first], self._sites[link.second]
        if any(site.atom.element.is_metal or site.residue.is_water() for site in (a, b)):
            return False
        length = a.atom.element.covalent_r + b.atom.element.covalent_r
        return a.atom.occ + b.atom.occ > 1.001 and self.length(link) < length + _SLACK / 2

    def _near(self) -> Iterator[Link]:
        """Yield the pairs of atoms that are near enough for a bond, from the nearest on."""
        model = self._model
        heavy = np.flatnonzero(~model._hydrogen)
        symbols, kinds = np.unique(model.elements[heavy], return_inverse=True)
        radii = np.array([gemmi.Element(name).covalent_r for name in symbols.tolist()])[kinds]
        sizes = [len(residue) for chain in self._structure[0] for residue in chain]
        residues = np.repeat(np.arange(len(sizes)), sizes)[heavy]
        i, j, distances, images, operations = near_pairs(
            self._structure, model.xyz[heavy], _STRETCHED
        )
        keep = (distances < radii[i] + radii[j] + _SLACK_WITH_EVIDENCE) & (distances > SAME_SITE)
        keep &= (residues[i] != residues[j]) | (images > 0)
        for k in np.flatnonzero(keep)[np.argsort(distances[keep], kind="stable")].tolist():
            operation = operations[images[k]] if images[k] else None
            yield Link(int(heavy[i[k]]), int(heavy[j[k]]), "", operation, is_declared=False)

    def undeclared(self, declared: list[Link], backbone: Backbone) -> list[Link]:
        """Find the links that the library describes, between atoms that have none yet."""
        atoms = [site.atom for site in self._sites]
        partners: dict[int, list[int]] = defaultdict(list)
        settled = {Link(*pair).key for pair in backbone.declared_gaps}

        def join(link: Link) -> None:
            first, second = link.first, link.second
            settled.add(link.key)
            # A metal takes many ligands, and a ligand may bridge two metals.
            if not (atoms[first].element.is_metal or atoms[second].element.is_metal):
                partners[first].append(second)
                partners[second].append(first)

        def is_free(atom: int, other: int) -> bool:
            return not any(_coexist(atoms[k], atoms[other]) for k in partners[atom])

        for link in (*(Link(*pair) for pair in backbone.bonded), *declared):
            join(link)
        found, unknown = [], []
        for pair in self._near():
            i, j = pair[:2]
            if not (is_free(i, j) and is_free(j, i)) or pair.key in settled:
                continue
            a, b = atoms[i], atoms[j]
            # A molecule that is disordered about an axis overlaps its own mate.
            is_disorder = pair.operation is not None and a.occ + b.occ < 1.001
            if not _coexist(a, b) or (is_disorder and not (a.has_altloc() and b.has_altloc())):
                continue
            if self._is_plausible(link := self._matched(pair)):
                join(link)
                found.append(link)
            elif not link.name and self._is_bond_length(link):
                unknown.append(self.describe(link))
        if unknown:
            self.notes.append(
                "Atoms that lie as if bonded, but have no link and will be pushed apart unless one "
                f"is declared ({len(unknown)}): {', '.join(unknown[:_NAMED])}"
                + (", and others" if unknown[_NAMED:] else "")
            )
        return sorted(found, key=lambda link: link[:2])


def _reversed(link: Link) -> Link:
    """Return a link as its second atom sees it."""
    operation = link.operation
    if operation is not None:
        operation = inverse(operation)
    return link._replace(first=link.second, second=link.first, operation=operation)


def _is_disulfide(model: Model, link: Link) -> bool:
    return all(model.elements[atom] == "S" for atom in link[:2])


def find_links(
    model: Model, structure: gemmi.Structure, backbone: Backbone, library: gemmi.MonLib
) -> tuple[list[Link], list[str]]:
    """Return the links that a model declares and those that it plainly has, and notes.

    ``structure`` is the model's :func:`numbered` copy.
    """
    linker = _Linker(model, structure, library)
    links = linker.declared()
    links += linker.undeclared(links, backbone)
    groups: dict[str, list[str]] = defaultdict(list)
    for link in links:
        text, length = linker.describe(link), linker.length(link)
        elements = [gemmi.Element(model.elements[atom]) for atom in link[:2]]
        if not link.is_declared:
            kind = "disulfide bridges" if _is_disulfide(model, link) else f"{link.name} links"
            groups[f"Undeclared {kind} that were found"].append(text)
        elif link.operation is not None:
            groups["Declared links that cross symmetry"].append(text)
        if not link.name and not any(element.is_metal for element in elements):
            groups["Links that the library lacks, which get only a bond length"].append(text)
        if link.is_declared and length > sum(element.covalent_r for element in elements) + _SLACK:
            groups["Declared links that are too long, and will be pulled in"].append(
                f"{text} ({length:.1f} Å)"
            )
    joined = {frozenset(link[:2]) for link in links}
    for pair in (pair for pair in backbone.gaps if frozenset(pair) not in joined):
        gap = " and ".join(model.label(atom).rsplit("/", 1)[0] for atom in pair)
        if gap not in (gaps := groups["Gaps in the chains, which stay open"]):
            gaps.append(gap)
    listed = [f"{title} ({len(items)}): {', '.join(items)}" for title, items in groups.items()]
    return links, linker.notes + listed


def connection(first: Any, second: Any) -> gemmi.Connection:
    """Return a covalent connection within the model, between two of gemmi's atom sites."""
    made = gemmi.Connection()
    made.type, made.asu = gemmi.ConnectionType.Covale, gemmi.Asu.Same
    made.partner1, made.partner2 = (
        gemmi.make_address(site.chain, site.residue, site.atom) for site in (first, second)
    )
    return made


def with_links(model: Model, origin: Model, links: Sequence[Link]) -> Model:
    """Return a model whose connections include these links, which index the atoms of ``origin``."""
    if not links:
        return model
    structure, sites = model.structure.clone(), list(origin.structure[0].all())
    taken = {old.name for old in structure.connections}

    def key(made: gemmi.Connection) -> tuple[frozenset[str], bool]:
        return frozenset(map(str, (made.partner1, made.partner2))), made.asu == gemmi.Asu.Different

    present = {key(old) for old in structure.connections if old.type != gemmi.ConnectionType.Hydrog}
    for link in links:
        new = connection(sites[link.first], sites[link.second])
        new.asu = gemmi.Asu.Same if link.operation is None else gemmi.Asu.Different
        if key(new) in present:
            continue
        if all(sites[k].residue.name == "CYS" for k in link[:2]) and _is_disulfide(origin, link):
            new.type = gemmi.ConnectionType.Disulf
        elif any(sites[k].atom.element.is_metal for k in link[:2]):
            new.type = gemmi.ConnectionType.MetalC
        a, b = (structure[0].find_cra(p, True).atom.pos for p in (new.partner1, new.partner2))
        new.reported_distance = structure.cell.find_nearest_image(a, b, new.asu).dist()
        names = (f"{new.type.name.lower()}{k}" for k in itertools.count(1))
        new.name = next(name for name in names if name not in taken)
        taken.add(new.name)
        structure.connections.append(new)
    return Model(structure, model.notes)
