"""The header of a model's file, of which gemmi keeps only a part.

A header is a set of sections: PDB records by their name, or mmCIF categories. It travels in the
structure's ``info``, so every copy has it. Beside each section is a checksum of how gemmi would
write it. While that holds the file's own text is written again, and once the structure has been
changed gemmi's takes its place.
"""

import json
import re
import zlib
from typing import Any, TypeAlias

import gemmi
import numpy as np

#: Each PDB record's lines, or each mmCIF category's columns of quoted values.
Sections: TypeAlias = dict[str, Any]

#: The records of a PDB header, in their order.
RECORDS = (
    "HEADER", "OBSLTE", "TITLE", "SPLIT", "CAVEAT", "COMPND", "SOURCE", "KEYWDS", "EXPDTA",
    "MDLTYP", "AUTHOR", "REVDAT", "SPRSDE", "JRNL", "REMARK", "DBREF", "SEQADV", "SEQRES", "MODRES",
    "HET", "HETNAM", "HETSYN", "FORMUL", "HELIX", "SHEET", "TURN", "SSBOND", "LINK", "CISPEP",
    "SITE", "CRYST1", "ORIGX", "SCALE", "MTRIX",
)  # fmt: skip
_KEY = "_xraygrad.header"
_NAME = re.compile("|".join(f"{name} " if name == "HET" else name for name in RECORDS))
#: Sections that are always written from the structure.
_REWRITTEN = re.compile(r"REMARK|SSBOND|LINK|CRYST1|SCALE|_atom_site(s|_anisotrop)?\.")
#: Sections that gemmi does not write, and that hold only for these residues or this space group.
_OF_RESIDUES = re.compile(r"SITE|FORMUL|_pdbx_\w+_scheme|_struct_site|_pdbx_unobs_")
_OF_GROUP = re.compile(r"_space_group|_symmetry_equiv")
#: Categories that refer to each other's rows, and so are kept or replaced together.
_ASSEMBLY = re.compile(r"_pdbx_struct_(assembly|oper_list)")
#: What a refinement makes untrue: its forerunner's scores, and measurements of the geometry.
_SCORES = re.compile(
    r"REMARK +(3|500|525|620)\b|_(pdbx_|ccp4_)?refine|_pdbx_(validate_|xplor_file|"
    r"struct_conn_angle|distant_solvent)|_ndb_struct_na_base_pair"
)


def records_of(text: str) -> Sections:
    """Return the header records of PDB text."""
    sections: Sections = {}
    for line in text.split("\n"):
        if name := _NAME.match(line):
            sections.setdefault(name[0].rstrip(), []).append(line)
    return sections


def categories_of(block: gemmi.cif.Block) -> Sections:
    """Return the categories of an mmCIF block that have rows, but for those of the atoms."""
    names = [name for name in block.get_mmcif_category_names() if not _REWRITTEN.match(name)]
    tables = {name: block.get_mmcif_category(name, raw=True) for name in names}
    return {name: table for name, table in tables.items() if any(table.values())}


def _by_gemmi(structure: gemmi.Structure, is_cif: bool) -> Sections:
    if is_cif:
        return categories_of(structure.make_mmcif_headers())
    options = gemmi.PdbWriteOptions(atom_records=False, use_linkr=True)
    return records_of(structure.make_pdb_string(options))


def _checksums(structure: gemmi.Structure, names: list[str], written: Sections) -> dict[str, int]:
    """Return, for each section, a checksum of what in the structure it describes."""
    residues = [f"{chain.name}{r}" for model in structure for chain in model for r in chain]
    assembly = [table for name, table in written.items() if _ASSEMBLY.match(name)]
    shared = {_OF_RESIDUES: residues, _OF_GROUP: structure.spacegroup_hm, _ASSEMBLY: assembly}
    subjects = {
        name: next((held for kind, held in shared.items() if kind.match(name)), written.get(name))
        for name in names
    }
    return {name: zlib.crc32(repr(subject).encode()) for name, subject in subjects.items()}


def _load(structure: gemmi.Structure) -> dict[str, Any]:
    empty: dict[str, Any] = {"is_cif": None, "sections": {}, "checksums": {}, "appendix": ""}
    return json.loads(structure.info[_KEY]) if _KEY in structure.info else empty


def remember(
    structure: gemmi.Structure, sections: Sections, *, is_cif: bool, appendix: str = ""
) -> None:
    """Attach a file's header to the structure that was just read from it.

    ``appendix`` is the file's other mmCIF blocks, such as the dictionaries of its ligands.
    """
    kept = {name: held for name, held in sections.items() if not _REWRITTEN.match(name)}
    checksums = _checksums(structure, list(kept), _by_gemmi(structure, is_cif))
    header = {"is_cif": is_cif, "sections": kept, "checksums": checksums, "appendix": appendix}
    structure.info[_KEY] = json.dumps(header)


def original(structure: gemmi.Structure, is_cif: bool) -> Sections:
    """Return the header that a structure was read with, or nothing if it has the other format."""
    header = _load(structure)
    return header["sections"] if header["is_cif"] == is_cif else {}


def appendix(structure: gemmi.Structure) -> str:
    """Return the other blocks of the mmCIF file that a structure was read from."""
    return _load(structure)["appendix"]


def _with_old_columns(new: dict[str, list[str]], old: dict[str, list[str]]) -> dict[str, list[str]]:
    """Fill a category's blanks from its earlier version, in the rows that kept their ``id``."""
    if "id" not in new or "id" not in old:
        return new
    rows = {gemmi.cif.as_string(key): row for row, key in enumerate(old["id"])}
    places = [rows.get(gemmi.cif.as_string(key)) for key in new["id"]]
    filled = dict(new)
    for tag, values in old.items():
        pairs = zip(new.get(tag, ["?"] * len(places)), places, strict=True)
        filled[tag] = [
            values[row] if row is not None and gemmi.cif.is_null(value) else value
            for value, row in pairs
        ]
    return filled


def current(structure: gemmi.Structure, is_cif: bool) -> Sections:
    """Return the header to write: the file's own where it still holds, and gemmi's elsewhere."""
    written, old = _by_gemmi(structure, is_cif), original(structure, is_cif)
    then, now = _load(structure)["checksums"], _checksums(structure, list(old), written)
    if old and "_reflns." not in old:
        written.pop("_reflns.", None)  # gemmi would add a row of blanks
    sections = {}
    for name, held in old.items():
        if then[name] == now[name]:
            sections[name] = held
        elif name in written:
            sections[name] = _with_old_columns(written[name], held) if is_cif else written[name]
    return sections | {name: held for name, held in written.items() if name not in sections}


def refinement_text(structure: gemmi.Structure) -> str:
    """Return what the header says of the last refinement, in capitals and on one line."""
    lines = [line[10:] for line in structure.raw_remarks if line.startswith("REMARK   3")]
    lines += [
        value
        for column in original(structure, True).get("_refine.", {}).values()
        for value in column
    ]
    return " ".join(" ".join(lines).upper().split())


def drop_remarks(structure: gemmi.Structure, number: int) -> None:
    """Remove the PDB remarks that have this number."""
    start = f"REMARK{number:4}"
    structure.raw_remarks = [line for line in structure.raw_remarks if line[:10] != start]


def forget_scores(structure: gemmi.Structure) -> None:
    """Drop what the header says of an earlier refinement, its TLS groups included."""
    structure.raw_remarks = [line for line in structure.raw_remarks if not _SCORES.match(line)]
    structure.meta.refinement = []
    for site in structure[0].all():
        site.atom.tls_group_id = -1
    header = _load(structure)
    header["sections"] = {k: v for k, v in header["sections"].items() if not _SCORES.match(k)}
    structure.info[_KEY] = json.dumps(header)


def follow_frame(structure: gemmi.Structure, change: gemmi.Transform) -> None:
    """Bring the header's Cartesian operators into a new cell or frame.

    ``change`` takes a point to the one that has the same fractional coordinates there.
    """
    drop_remarks(structure, 290)
    generators = (found for assembly in structure.assemblies for found in assembly.generators)
    for operator in (operator for generator in generators for operator in generator.operators):
        moved = change.combine(operator.transform).combine(change.inverse())
        rotation = np.array(moved.mat.tolist())
        # Only a crystal's own symmetry stays a rotation when the cell is stretched.
        is_rigid = np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-3)
        if is_rigid and not moved.approx(operator.transform, 1e-2):
            operator.transform = moved
            drop_remarks(structure, 350)
