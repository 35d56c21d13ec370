"""What the dictionaries say of each atom by itself: its size, its polarity and its hydrogens."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gemmi
import numpy as np

from xraygrad.crystal._chemistry.library import AtomType
from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._model import Model

#: In Å: the united radii where the library has none. Other elements get their van der Waals radii.
_UNITED_RADII = {"C": 1.85, "N": 1.6}
#: In degrees. An atom is planar if its hydrogens' angles to its other neighbours are wider.
_WIDEST_TETRAHEDRAL = 113


class AtomKind(NamedTuple):
    """An atom of a dictionary, after the modifications that its residue's links make."""

    type: AtomType
    #: The names of the hydrogens on it, and the length of their bonds in Å.
    hydrogens: tuple[str, ...] = ()
    hydrogen_bond_length: float = math.nan
    #: The ideal angle between a hydrogen and another neighbour, in degrees.
    hydrogen_angle: float = math.nan
    #: The number of its other neighbours within the residue.
    neighbours: int = 0

    @property
    def is_planar(self) -> bool:
        return self.hydrogen_angle > _WIDEST_TETRAHEDRAL


class AtomKinds(NamedTuple):
    """The distinct kinds in a model, and each atom's index among them."""

    distinct: list[AtomKind]
    of_atoms: Any

    def column(self, field: str) -> Any:
        """Return one field of ``AtomType`` for each atom."""
        return np.array([getattr(kind.type, field) for kind in self.distinct])[self.of_atoms]


def kind_of_element(symbol: str) -> AtomKind:
    """Return the kind of an atom of which only the element is known."""
    element, is_polar = gemmi.Element(symbol), symbol in ("N", "O", "S", "F", "Cl")
    radius = _UNITED_RADII.get(symbol, round(element.vdw_r, 2))
    return AtomKind(AtomType(radius, math.nan, is_polar, is_polar))


def kinds_of_elements(model: Model) -> AtomKinds:
    """Return the kinds of a model's atoms, without a dictionary."""
    symbols, of_atoms = np.unique(model.elements, return_inverse=True)
    return AtomKinds([kind_of_element(symbol) for symbol in symbols.tolist()], of_atoms)


def _read_component(component: Any, types: Mapping[str, AtomType]) -> dict[str, AtomKind]:
    """Return the kind of each atom in a residue's dictionary, by its name."""
    atoms = {atom.id: atom for atom in component.atoms}
    hydrogens = {name for name, atom in atoms.items() if atom.is_hydrogen()}
    bonded: dict[str, dict[str, float]] = {name: {} for name in atoms}
    for bond in component.rt.bonds:
        if (a := bond.id1.atom) in atoms and (b := bond.id2.atom) in atoms:
            bonded[a][b] = bonded[b][a] = bond.value
    angles: dict[str, list[float]] = {}
    for angle in component.rt.angles:
        if (angle.id1.atom in hydrogens) != (angle.id3.atom in hydrogens):
            angles.setdefault(angle.id2.atom, []).append(angle.value)
    kinds = {}
    for name, atom in atoms.items():
        plain = kind_of_element(atom.el.name).type
        type_ = types.get(atom.chem_type, plain)
        if math.isnan(type_.united_radius):
            type_ = type_._replace(united_radius=plain.united_radius)
        own = tuple(other for other in bonded[name] if other in hydrogens)
        # Which nitrogen of a histidine is protonated depends on its surroundings.
        if component.name.split("+")[0] == "HIS" and name in ("ND1", "NE2"):
            kinds[name] = AtomKind(type_._replace(is_donor=True, is_acceptor=True))
        elif own and name in angles:
            mean_angle = sum(angles[name]) / len(angles[name])
            others = len(bonded[name]) - len(own)
            kinds[name] = AtomKind(type_, own, bonded[name][own[0]], mean_angle, others)
        else:
            kinds[name] = AtomKind(type_)
    return kinds


def look_up_atoms(
    residues: Sequence[Any], model: Model, library: gemmi.MonLib, types: Mapping[str, AtomType]
) -> tuple[AtomKinds, list[tuple[int, list[int]]]]:
    """Find the kinds of the atoms in gemmi's residues, and refuse an atom that does not fit.

    Also return each atom that its dictionary does not name, with the atoms of its residue.
    """
    distinct, of_atoms = kinds_of_elements(model)
    components: dict[str, dict[str, tuple[int, int]]] = {}
    undefined = []
    for info in residues:
        residue = info.res
        by_altloc = {}
        for atom in residue:
            if (altloc := atom.altloc) not in by_altloc:
                component = info.get_final_chemcomp(altloc)
                if component.name not in components:  # The name includes the modifications.
                    kinds = _read_component(component, types)
                    components[component.name] = {
                        name: (len(distinct) + k, component.find_atom(name).el.atomic_number)
                        for k, name in enumerate(kinds)
                    }
                    distinct += kinds.values()
                by_altloc[altloc] = components[component.name]
            index, known = atom.serial - 1, by_altloc[altloc].get(atom.name)
            if known is None:
                _refuse_leaving_atom(atom, library.monomers[residue.name], model)
                undefined.append((index, [other.serial - 1 for other in residue]))
            elif known[1] == atom.element.atomic_number:
                of_atoms[index] = known[0]
            elif len(residue) > 1:
                raise CrystalError(
                    f"{model.label(index)} is {atom.element.name} in the model and "
                    f"{gemmi.Element(known[1]).name} in the dictionary: correct the model's "
                    "element column"
                )
    return AtomKinds(distinct, of_atoms), undefined


def _refuse_leaving_atom(atom: gemmi.Atom, unlinked: gemmi.ChemComp, model: Model) -> None:
    if unlinked.find_atom(atom.name) and not atom.is_hydrogen() and atom.name != "OXT":
        raise CrystalError(
            f"{model.label(atom.serial - 1)} is where its residue's link should be: delete the "
            "atom, or the link"
        )
