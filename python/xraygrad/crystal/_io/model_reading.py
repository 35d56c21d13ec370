"""Parses PDB and mmCIF models, and says what in their headers bears on a refinement."""

import re
from pathlib import Path

import gemmi
import numpy as np

from xraygrad.crystal._files import (
    CrystalError,
    PathLike,
    as_text,
    blaming,
    is_cif,
    parse_cif,
    read_bytes,
)
from xraygrad.crystal._io import header
from xraygrad.crystal._io.lattice import radiation_notes

_NUMBER = re.compile(r" *[-+]?(\d+\.?\d*|\.\d+) *")
_COLUMNS = {"x": (30, 38), "y": (38, 46), "z": (46, 54), "occupancy": (54, 60), "B": (60, 66)}
#: The ways in which REFMAC and the wwPDB say that the B factors lack the part that TLS describes.
_RESIDUAL = re.compile(r"RESIDUAL (B FACTORS )?ONLY|LIKELY RESIDUAL")


def _name_elements(structure: gemmi.Structure) -> None:
    """Set standard residues' elements from the atom names, which programs often misalign."""
    for site in (site for model in structure for site in model.all()):
        kind = gemmi.find_tabulated_residue(site.residue.name)
        if kind is not None and (kind.is_standard() or kind.is_water()):
            site.atom.element = gemmi.Element(site.atom.name.lstrip("0123456789")[:1])


def _parse_pdb(text: str) -> tuple[gemmi.Structure, list[str]]:
    """Parse PDB text. Its numbers are checked first, as gemmi reads a malformed one as 0."""
    lines = text.split("\n")
    records = [(n, line) for n, line in enumerate(lines, 1) if line.startswith(("ATOM", "HETATM"))]
    for number, line in records:
        if number == len(lines) and len(line.rstrip()) < min(len(records[0][1].rstrip()), 78):
            raise CrystalError(f"the file is truncated: it ends within line {number}")
        for field, (start, stop) in _COLUMNS.items():
            found = line[start:stop]
            if not _NUMBER.fullmatch(found) and (start < 54 or found.strip()):
                raise CrystalError(
                    f"line {number} has {found!r} in columns {start + 1}-{stop}, where the PDB "
                    f"format puts the atom's {field}"
                )
    for number, line in enumerate(lines, 1):
        if re.match(r"\s+(ATOM|HETATM) *\d+ ", line):
            raise CrystalError(f"line {number} is indented, but the PDB format has fixed columns")
    ends = [n for n, line in enumerate(lines, 1) if line.rstrip() == "END"]
    if ends and records and ends[0] < records[-1][0]:
        raise CrystalError(f"atoms follow the END on line {ends[0]}: remove it to join the parts")
    structure = gemmi.read_pdb_string(text)
    structure.merge_chain_parts()
    if not all(line[76:78].strip().isalpha() for _, line in records):
        _name_elements(structure)
    header.remember(structure, header.records_of(text), is_cif=False)
    return structure, [] if ends else ["The model has no END record: check that it is whole"]


def _parse_mmcif(document: gemmi.cif.Document) -> gemmi.Structure:
    blocks = [block for block in document if len(block.find_values("_atom_site.Cartn_x"))]
    if not blocks:
        return gemmi.Structure()
    structure = gemmi.make_structure_from_block(blocks[0])
    structure.merge_chain_parts()
    others = "".join(f"\n{b.as_string()}" for b in document if b.name != blocks[0].name)
    header.remember(structure, header.categories_of(blocks[0]), is_cif=True, appendix=others)
    return structure


def _header_notes(structure: gemmi.Structure) -> list[str]:
    stated = dict(structure.info).get("_exptl.method", "").split(";")
    methods = [*stated, *(experiment.method for experiment in structure.meta.experiments)]
    method = "; ".join(dict.fromkeys(filter(None, map(str.strip, methods))))
    notes, remarks = radiation_notes("The model is", method), header.refinement_text(structure)
    # The wwPDB keeps REFMAC's remark when it adds the TLS part, and then says so or gives ANISOU.
    is_residual = _RESIDUAL.search(remarks) and "SUM OF TLS AND RESIDUAL" not in remarks
    if is_residual and not any(s.atom.aniso.nonzero() for model in structure for s in model.all()):
        notes.append(
            "The model's B factors are residual, without their TLS part. TLS is not modelled, so "
            "R starts higher than the header says, until the B factors have been refined"
        )
    return notes


def read_structure(path: PathLike) -> tuple[gemmi.Structure, list[str]]:
    """Read a model's file. Return its structure, which carries the header, and notes on it."""
    text = as_text(read_bytes(path))
    document = parse_cif(text, path) if is_cif(text) else None
    with blaming(path):
        structure, notes = _parse_pdb(text) if document is None else (_parse_mmcif(document), [])
        structure.name = structure.name if document else Path(path).name.split(".")[0]
        return structure, notes + _header_notes(structure)


def standardize_frame(structure: gemmi.Structure) -> list[str]:
    """Make a structure's Cartesian axes those that its cell implies, and return a note on it.

    A SCALE matrix that has the cell's shape describes other axes or another origin. Any other is
    left over from another cell.
    """
    if not structure.cell.explicit_matrices:
        return []
    cell = gemmi.UnitCell(*structure.cell.parameters)
    change = cell.orth.combine(structure.cell.frac)
    rotation = np.array(change.mat.tolist())
    is_rigid = np.allclose(rotation @ rotation.T, np.eye(3), atol=4e-3)
    moves = not change.approx(gemmi.Transform(), 4e-3)
    if cell.is_crystal() and is_rigid and np.linalg.det(rotation) > 0 and moves:
        structure.standardize_crystal_frame()
        header.follow_frame(structure, change)
        notes = [
            "The model's SCALE matrix has other axes or origin: it is moved to the standard ones"
        ]
    else:
        structure.cell = cell
        notes = ["The model's SCALE matrix does not match its cell, and is ignored"]
    structure.setup_cell_images()
    return notes
