"""Built-in peptide, phosphodiester, disulfide and glycosidic links, for a library that has none."""

from collections.abc import Iterator

# An atom is written as its residue (1 or 2) and its name. The target and its sigma follow, in Å or
# in degrees.
_PEPTIDE = """
    bond 1C 2N 1.329 0.014
    angle 1CA 1C 2N 116.2 2.0
    angle 1O 1C 2N 123.0 1.6
    angle 1C 2N 2CA 121.7 1.8
    angle 1C 2N 2H 119.2 3.0
    plane 1CA 1C 1O 2N
    plane 1C 2N 2CA 2H
"""
_PROLINE = """
    bond 1C 2N 1.341 0.016
    angle 1CA 1C 2N 116.9 1.5
    angle 1O 1C 2N 122.0 1.4
    angle 1C 2N 2CA 122.6 5.0
    angle 1C 2N 2CD 125.0 4.1
    plane 1CA 1C 1O 2N
    plane 1C 2N 2CA 2CD
"""
_NUCLEOTIDE = """
    bond 1O3' 2P 1.607 0.012
    angle 1C3' 1O3' 2P 119.7 1.5
    angle 1O3' 2P 2O5' 104.0 1.9
    angle 1O3' 2P 2OP1 108.0 3.0
    angle 1O3' 2P 2OP2 108.0 3.0
"""
_DISULFIDE = """
    bond 1SG 2SG 2.03 0.02
    angle 1CB 1SG 2SG 103.8 1.8
    angle 1SG 2SG 2CB 103.8 1.8
"""
_GLYCOSIDE = """
    bond 1{O} 2C1 1.40 0.02
    angle 1{C} 1{O} 2C1 115.0 3.0
    angle 1{O} 2C1 2O5 110.0 3.0
    angle 1{O} 2C1 2C2 108.5 3.0
"""
_N_GLYCAN = """
    bond 1ND2 2C1 1.44 0.02
    angle 1CG 1ND2 2C1 122.5 3.0
    angle 1ND2 2C1 2O5 108.0 3.0
    angle 1ND2 2C1 2C2 111.0 3.0
    plane 1CB 1CG 1OD1 1ND2 2C1
"""
#: The modification of a pyranose whose C1 is linked.
_WITHOUT_O1 = """
data_mod_DEL-O1
loop_
_chem_mod_atom.function _chem_mod_atom.atom_id _chem_mod_atom.new_atom_id
_chem_mod_atom.new_type_symbol _chem_mod_atom.new_type_energy _chem_mod_atom.new_charge
delete O1 . . . 0
"""
_OMEGA = "omega 1CA 1C 2N 2CA {} 5"
#: For each link, the residue and group of either side, and its restraints.
_LINKS = {
    "TRANS": (". peptide . peptide", _PEPTIDE + _OMEGA.format(180)),
    "CIS": (". peptide . peptide", _PEPTIDE + _OMEGA.format(0)),
    "PTRANS": (". peptide . P-peptide", _PROLINE + _OMEGA.format(180)),
    "PCIS": (". peptide . P-peptide", _PROLINE + _OMEGA.format(0)),
    "p": (". DNA/RNA . DNA/RNA", _NUCLEOTIDE),
    "disulf": ("CYS . CYS .", _DISULFIDE),
    "pyr-ASN": ("ASN . . pyranose", _N_GLYCAN),
    "pyr-SER": ("SER . . pyranose", _GLYCOSIDE.format(O="OG", C="CB")),
    "pyr-THR": ("THR . . pyranose", _GLYCOSIDE.format(O="OG1", C="CB")),
} | {
    f"pyr1-{k}": (". pyranose . pyranose", _GLYCOSIDE.format(O=f"O{k}", C=f"C{k}")) for k in "2346"
}


def _loop(category: str, tags: str, rows: list[str]) -> Iterator[str]:
    """Yield the lines of a CIF loop, unless it has no rows."""
    if rows:
        yield from ("loop_", *(f"_{category}.{tag}" for tag in tags.split()), *rows)


def _atom_tags(count: int) -> str:
    return " ".join(f"atom_{k}_comp_id atom_id_{k}" for k in range(1, count + 1))


def _block(name: str, table: str) -> Iterator[str]:
    """Yield the lines of one link's CIF block, from one of the tables above."""
    rows: dict[str, list[str]] = {"bond": [], "angle": [], "omega": [], "plane": []}
    for number, (kind, *words) in enumerate(map(str.split, table.strip().splitlines())):
        atoms = [f'{word[0]} "{word[1:]}"' for word in words if word[1:2].isalpha()]
        if kind == "plane":
            rows[kind] += [f"plane-{number} {atom} 0.02" for atom in atoms]
        else:
            label = {"bond": "single", "angle": "", "omega": "omega 0"}[kind]
            rows[kind].append(" ".join([label, *atoms, *words[-2:]]))
    yield f"data_link_{name}"
    lengths, angles = "value_dist value_dist_esd", "value_angle value_angle_esd"
    yield from _loop("chem_link_bond", f"type {_atom_tags(2)} {lengths}", rows["bond"])
    yield from _loop("chem_link_angle", f"{_atom_tags(3)} {angles}", rows["angle"])
    yield from _loop("chem_link_tor", f"id period {_atom_tags(4)} {angles}", rows["omega"])
    yield from _loop("chem_link_plane", "plane_id atom_comp_id atom_id dist_esd", rows["plane"])


def standard_links() -> str:
    """Return the built-in links as the text of a CIF dictionary."""
    tags = "id name mod_id_1 mod_id_2 comp_id_1 group_comp_1 comp_id_2 group_comp_2"
    index = [
        f"{name} {name} . {'DEL-O1' if sides.endswith('pyranose') else '.'} {sides}"
        for name, (sides, _) in _LINKS.items()
    ]
    lines = ["data_link_list", *_loop("chem_link", tags, index)]
    for name, (_, table) in _LINKS.items():
        lines += _block(name, table)
    return "\n".join([*lines, _WITHOUT_O1])
