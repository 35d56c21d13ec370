"""Formats a structure as PDB or mmCIF, with a signature by which it is later known as ours."""

import collections
import gzip
import json
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import gemmi

import xraygrad
from xraygrad._util.files import written_with
from xraygrad.crystal._files import CrystalError, as_text, is_cif, parse_cif, read_bytes
from xraygrad.crystal._io import credits, header
from xraygrad.crystal._io.header import Sections
from xraygrad.crystal._io.lattice import file_name_of
from xraygrad.crystal._io.model_reading import read_structure

#: The line that marks a model as ours, with the checksum of all the others.
_SIGNATURE = re.compile(r"(?m)^(?:REMARK 999|#) WRITTEN BY XRAYGRAD, CRC-32 (\w{8}) *\n")


class Scores(NamedTuple):
    """A refinement's figures, in the terms of each format."""

    remarks: list[str]
    categories: Sections


def without_gz(path: Path) -> Path:
    """Return a file's name without a final ``.gz``."""
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def _checksum(text: str) -> str:
    return f"{zlib.crc32(_SIGNATURE.sub('', text).encode('ascii', 'replace')):08X}"


def _drop_loose_links(structure: gemmi.Structure) -> None:
    """Remove the links that name an absent atom. A gap in a chain names none, and stays."""
    structure.connections = gemmi.ConnectionList(
        [
            link
            for link in structure.connections
            if link.link_id == "gap"
            or all(structure[0].find_cra(end, True).atom for end in (link.partner1, link.partner2))
        ]
    )


def _renumber(structure: gemmi.Structure) -> None:
    """Number the atoms from 1, and make the CONECT records follow them."""
    atoms = [site.atom for site in structure[0].all()]
    old, bonded = [atom.serial for atom in atoms], structure.conect_map
    structure.assign_serial_numbers(numbered_ter=True)
    counts = collections.Counter(old)
    new = {was: atom.serial for was, atom in zip(old, atoms, strict=True) if counts[was] == 1}
    bonds = {(min(a, b), max(a, b)) for a, partners in bonded.items() for b in partners}
    structure.clear_conect()
    for a, b in sorted(bonds):
        if a in new and b in new:
            structure.add_conect(new[a], new[b], order=1)


def _remarks(structure: gemmi.Structure, scores: Scores | None) -> list[str]:
    """Return the file's remarks and ours, with any on resolution or assemblies that it lacks."""
    lines = [line for line in structure.raw_remarks if not _SIGNATURE.match(f"{line}\n")]
    structure.raw_remarks, present = [], {line[:10] for line in lines}
    made = header.records_of(structure.make_pdb_headers()).get("REMARK", [])
    for line in [*made, *(scores.remarks if scores else ())]:
        if line[:10] not in present:  # it goes before the first remark with a higher number
            later = (n for n, held in enumerate(lines) if held[:10] > line[:10])
            lines.insert(next(later, len(lines)), line)
    return lines


def _pdb_text(structure: gemmi.Structure, scores: Scores | None) -> str:
    for link in structure.connections:
        if len(link.link_id) > 8:  # which is all that a LINKR record has room for
            link.link_id = ""
    _renumber(structure)
    records = credits.as_records(structure) | header.current(structure, is_cif=False)
    records["REMARK"] = _remarks(structure, scores)
    if structure.cell.is_crystal():
        records["SCALE"] = [
            "SCALE{}    {:10.6f}{:10.6f}{:10.6f}{:15.5f}".format(n, *(x + 0.0 for x in row), 0)
            for n, row in enumerate(structure.cell.frac.mat.tolist(), 1)
        ]
    lines = [f"{line:80}\n" for name in header.RECORDS for line in records.get(name, ())]
    options = gemmi.PdbWriteOptions(preserve_serial=True, conect_records=True)
    text = structure.make_pdb_string(options)
    return "".join(lines) + re.split(r"(?m)^(?=ATOM  |HETATM)", text, maxsplit=1)[1]


def _with_our_software(table: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return the ``_software`` category, with xraygrad once and at its end."""
    ours = {"name": "xraygrad", "version": xraygrad.__version__, "classification": "refinement"}
    rows = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    rows = [row for row in rows if row.get("name", "").lower() != "xraygrad"] + [ours]
    merged = {tag: [row.get(tag, "?") for row in rows] for tag in {**table, **ours}}
    return merged | {"pdbx_ordinal": [str(n + 1) for n in range(len(rows))]}


def _mmcif_text(structure: gemmi.Structure, scores: Scores | None) -> str:
    structure.assign_label_seq_id()
    categories = header.current(structure, is_cif=True)
    credits.add_categories(structure, categories)
    entry = categories["_entry."]["id"][:1]
    if scores:
        categories |= scores.categories
        categories["_refine."] = {"entry_id": entry, **categories["_refine."]}
        categories["_software."] = _with_our_software(categories.get("_software.", {}))
    if structure.cell.is_crystal():
        matrix, axes = structure.cell.frac.mat.tolist(), range(3)
        categories["_atom_sites."] = {
            "entry_id": entry,
            **{
                f"fract_transf_matrix[{i + 1}][{j + 1}]": [f"{matrix[i][j] + 0.0:.8f}"]
                for i in axes
                for j in axes
            },
            **{f"fract_transf_vector[{i + 1}]": ["0"] for i in axes},
        }
    block = gemmi.cif.Block("model")
    for name, table in categories.items():
        block.set_mmcif_category(name, table, raw=True)
    groups = gemmi.MmcifOutputGroups(
        False, block_name=True, atoms=True, group_pdb=True, auth_all=True
    )
    structure.update_mmcif_block(block, groups)
    options = gemmi.cif.WriteOptions()
    options.prefer_pairs, options.misuse_hash, options.align_pairs = True, True, 33
    return block.as_string(options) + header.appendix(structure)


def structure_bytes(structure: gemmi.Structure, path: Path, scores: Scores | None = None) -> bytes:
    """Return a structure, signed, in the format that a file of this name should hold."""
    structure, suffix = structure.clone(), without_gz(path).suffix.lower()
    _drop_loose_links(structure)
    if (group := structure.find_spacegroup()) and group.ext in ("H", "R"):
        structure.spacegroup_hm = file_name_of(group)
    if suffix in (".cif", ".mmcif"):
        text, comment, before = _mmcif_text(structure, scores), "#", "^(?!data_)"
    elif suffix in (".pdb", ".ent"):
        for site in structure[0].all():
            if len(site.chain.name) > 2 or len(site.residue.name) > 3 or len(site.atom.name) > 4:
                raise CrystalError(f"{path}: {site} has too long a name for PDB: write a .cif")
        text, comment = _pdb_text(structure, scores), "REMARK 999"
        before = f"^(?!{'|'.join(header.RECORDS[: header.RECORDS.index('DBREF')])})"
    else:
        raise CrystalError(f"{path}: a model's name must end in .pdb or .cif")
    signature = f"{comment} WRITTEN BY XRAYGRAD, CRC-32 {_checksum(text)}"
    contents = re.sub(before, f"{signature:80}\n", text, count=1, flags=re.MULTILINE).encode()
    return contents if path == without_gz(path) else gzip.compress(contents, 6, mtime=0)


def is_our_model(path: Path) -> bool:
    """Return whether xraygrad wrote a model, and nobody has edited it since."""
    text, report = as_text(read_bytes(path)), without_gz(path).with_suffix(".json")
    if signature := _SIGNATURE.search(text):
        return signature[1] == _checksum(text)
    # An unsigned model is ours if it came with an unsigned report, and is as we or gemmi format it.
    if not written_with(path, report) or "signed" in json.loads(report.read_bytes()):
        return False
    if text == _SIGNATURE.sub(
        "", structure_bytes(read_structure(path)[0], without_gz(path)).decode()
    ):
        return True
    if is_cif(text):
        return text.split() == parse_cif(text, path).as_string().split()
    return text == gemmi.read_pdb_string(text).make_pdb_string()
