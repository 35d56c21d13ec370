"""Finding and reading a CCP4 monomer library, and ligand dictionaries."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import gemmi

from xraygrad.crystal._chemistry.standard_links import standard_links
from xraygrad.crystal._files import CrystalError, PathLike, as_text, blaming, parse_cif, read_bytes

_DEBIAN = Path("/usr/share/refmac/monomers")
_AMINO_ACIDS = gemmi.expand_one_letter_sequence("ACDEFGHIKLMNPQRSTVWY", gemmi.ResidueKind.AA)
_HOW_TO_GET_ONE = (
    "pass its folder as monomers (--monomers) or set CLIBD_MON. It comes with CCP4, from "
    "github.com/MonomerLibrary/monomers, or in an older form as Debian's refmac-dictionary "
    f"({_DEBIAN})"
)


class AtomType(NamedTuple):
    """What decides how near an atom may come to others. A radius that is not known is NaN."""

    #: In Å: the van der Waals radius of the atom together with its hydrogens.
    united_radius: float
    ionic_radius: float
    is_donor: bool
    is_acceptor: bool


def _folder(monomers: PathLike | None) -> Path:
    """Return the library's folder, from the argument or else from CLIBD_MON."""
    named = monomers or os.environ.get("CLIBD_MON")
    if not named:
        raise CrystalError(f"restraints need the CCP4 monomer library: {_HOW_TO_GET_ONE}")
    for folder in (Path(named), Path(named, "monomers")):
        if any(folder.glob("?/*.cif")):
            return folder
    raise CrystalError(f"{named} is not an unpacked monomer library: {_HOW_TO_GET_ONE}")


def _add_dictionary(library: gemmi.MonLib, path: PathLike) -> None:
    """Add a file's definitions to the library. An earlier definition of the same name is kept."""
    # Debian's dictionary of tryptophan has this misspelling.
    text = as_text(read_bytes(path)).replace(" sinlge ", " single ")
    document = parse_cif(text, path)
    with blaming(f"{path}: not a restraint dictionary"):
        library.read_monomer_doc(document)


def read_library(
    names: Sequence[str], monomers: PathLike | None, ligands: Sequence[PathLike]
) -> tuple[gemmi.MonLib, list[str]]:
    """Read the definitions of these residues and of their links. Also return notes for the user."""
    folder, library, notes = _folder(monomers), gemmi.MonLib(), []
    for path in ligands:
        _add_dictionary(library, path)
        if not library.monomers and not library.links:
            raise CrystalError(f"{path}: not a restraint dictionary: it defines no residue or link")
    link_files = [folder / "links_and_mods.cif", folder / "list" / "mon_lib_list.cif"]
    link_file = next(filter(Path.is_file, link_files), None)
    if link_file:
        _add_dictionary(library, link_file)
    else:
        library.read_monomer_doc(gemmi.cif.read_string(standard_links()))
        notes.append(
            f"{folder} defines no links, so built-in polymer, disulfide and glycan links are used"
        )
    for name in names:
        path = folder / library.path(name)
        if name not in library.monomers and path.is_file():
            _add_dictionary(library, path)
    if missing := sorted(name for name in names if name not in library.monomers):
        raise CrystalError(
            f"there is no dictionary for {', '.join(missing)} in {folder}: pass a restraint file "
            "from AceDRG, Grade or eLBOW in ligands (--ligand CIF)"
        )
    for name in names:
        component = library.monomers[name]
        if any(not bond.value > 0 for bond in component.rt.bonds):
            raise CrystalError(
                f"the dictionary of {name} has no bond lengths: a wwPDB component file is not "
                "enough, so make restraints from it with AceDRG, Grade or eLBOW"
            )
        if not link_file and name in _AMINO_ACIDS and component.find_atom("OXT"):
            # This entry is the free amino acid, which fits a chain only after the modifications in
            # the missing file.
            raise CrystalError(
                f"{folder} is incomplete: it has no links_and_mods.cif or list folder"
            )
        if not link_file and name in ("PRO", "HYP"):  # old libraries group these as plain peptides
            component.group = gemmi.ChemComp.Group.PPeptide
    return library, notes


def read_atom_types(monomers: PathLike | None) -> dict[str, AtomType]:
    """Read the library's types of atom, by the names that its dictionaries use, if it has any."""
    path, types = _folder(monomers) / "ener_lib.cif", {}
    tags = ["type", "hb_type", "vdwh_radius", "ion_radius"]
    for block in parse_cif(as_text(read_bytes(path)), path) if path.is_file() else ():
        for name, role, *radii in map(list, block.find("_lib_atom.", tags)):
            united, ionic = map(gemmi.cif.as_number, radii)
            # B stands for both a donor and an acceptor.
            types[name] = AtomType(united, ionic, role in ("D", "B"), role in ("A", "B"))
    return types
