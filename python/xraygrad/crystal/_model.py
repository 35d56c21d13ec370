"""Atomic models: reading, writing, and their atoms as arrays."""

import gzip
import json
import re
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import gemmi
import numpy as np
import numpy.typing as npt

from xraygrad._util.files import PathLike, check_destinations, writing, written_with
from xraygrad.crystal._files import CrystalError, as_text, blaming, is_cif, parse_cif, read_bytes

Floats = npt.NDArray[np.float64]
Complexes = npt.NDArray[np.complex128]
Indices = npt.NDArray[np.intp]
Mask = npt.NDArray[np.bool_]
_NUMBER = re.compile(r" *[-+]?(\d+\.?\d*|\.\d+) *")
_COLUMNS = {"x": (30, 38), "y": (38, 46), "z": (46, 54), "occupancy": (54, 60), "B": (60, 66)}
#: The line that marks a model as ours, with the checksum of all the others.
_SIGNATURE = re.compile(r"(?m)^(?:REMARK 999|#) WRITTEN BY XRAYGRAD, CRC-32 (\w{8}) *\n")


class Model:
    """An atomic model, whose atoms keep a fixed order and are exposed as read-only arrays.

    Args:
        structure: A ``gemmi.Structure`` with one model. It is copied.
        notes: One sentence for each thing that was assumed or changed in reading it.

    Raises:
        CrystalError: There are several models or no atoms, or an atom lacks a value or an element.
    """

    def __init__(self, structure: gemmi.Structure, notes: Sequence[str] = ()) -> None:
        if len(structure) > 1:
            raise CrystalError(f"it holds {len(structure)} models: keep the one that you want")
        if not len(structure) or not structure[0].count_atom_sites():
            raise CrystalError("it holds no atoms: give a model in PDB or mmCIF format")
        #: The ``gemmi.Structure``. Treat it as read-only.
        self.structure = structure.clone()
        self.structure.setup_entities()
        #: One sentence for each thing that was assumed or changed in reading it.
        self.notes = list(notes)
        self._sites = list(self.structure[0].all())
        self._atoms = [site.atom for site in self._sites]
        numbers = np.column_stack([self.xyz, self.b_factors, self.occupancies])
        for atom in np.flatnonzero(~np.isfinite(numbers).all(axis=1)):
            raise CrystalError(f"atom {self.label(atom)} lacks a coordinate, B or occupancy")
        for unknown in (k for k, atom in enumerate(self._atoms) if not atom.element.atomic_number):
            raise CrystalError(f"atom {self.label(unknown)} is of no known element")

    def __len__(self) -> int:
        return len(self._atoms)

    def _column(self, values: list[Any]) -> npt.NDArray[Any]:
        column = np.array(values)
        column.flags.writeable = False
        return column

    @cached_property
    def xyz(self) -> Floats:
        """The Cartesian positions in Å, float64 (atoms, 3)."""
        return self._column([atom.pos.tolist() for atom in self._atoms])

    @cached_property
    def b_factors(self) -> Floats:
        """Each atom's B in Å², or B_eq if its ADP is anisotropic; float64 (atoms,)."""
        return self._column([a.b_eq() if a.aniso.nonzero() else a.b_iso for a in self._atoms])

    @cached_property
    def u_tensors(self) -> Floats:
        """U11, U22, U33, U12, U13 and U23 in Å², as float64 (atoms, 6); 0 if isotropic."""
        return self._column([atom.aniso.elements_pdb() for atom in self._atoms])

    @cached_property
    def occupancies(self) -> Floats:
        """Each atom's occupancy, float64 (atoms,)."""
        return self._column([atom.occ for atom in self._atoms])

    @cached_property
    def elements(self) -> npt.NDArray[np.str_]:
        """Each atom's chemical symbol, (atoms,)."""
        return self._column([atom.element.name for atom in self._atoms])

    @cached_property
    def _hydrogen(self) -> Mask:
        return np.isin(self.elements, ("H", "D"))

    @cached_property
    def _altlocs(self) -> npt.NDArray[np.int64]:
        return self._column([ord(atom.altloc) for atom in self._atoms])

    def label(self, atom: int | np.integer[Any]) -> str:
        """Return the full name of the atom with this index, such as ``A/GLU 213/CA``."""
        return str(self._sites[atom])

    def moved(self, xyz: npt.ArrayLike, b_factors: npt.ArrayLike | None = None) -> "Model":
        """Copy the model with new positions, and optionally new B factors.

        Args:
            xyz: Cartesian positions in Å, (atoms, 3).
            b_factors: B in Å², (atoms,). An anisotropic ADP gains the isotropic part that makes
                its B_eq match.

        Returns:
            A new model with the same atoms in the same order.
        """
        positions = np.asarray(xyz, np.float64)
        if positions.shape != self.xyz.shape:
            raise CrystalError(f"xyz has shape {positions.shape}, not {self.xyz.shape}")
        structure = self.structure.clone()
        for site, position in zip(structure[0].all(), positions.tolist(), strict=True):
            site.atom.pos = gemmi.Position(*position)
        if b_factors is not None:
            if np.shape(b_factors) != (len(self),):
                raise CrystalError(f"b_factors has shape {np.shape(b_factors)}, not ({len(self)},)")
            for site, b in zip(structure[0].all(), np.asarray(b_factors).tolist(), strict=True):
                atom = site.atom
                if atom.aniso.nonzero():
                    atom.aniso = atom.aniso.added_kI((b - atom.b_eq()) / (8 * np.pi**2))
                atom.b_iso = b
        return Model(structure, self.notes)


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
    return structure, [] if ends else ["The model has no END record: check that it is whole"]


def _parse_mmcif(document: gemmi.cif.Document) -> gemmi.Structure:
    blocks = [block for block in document if len(block.find_values("_atom_site.Cartn_x"))]
    structure = gemmi.make_structure_from_block(blocks[0]) if blocks else gemmi.Structure()
    structure.merge_chain_parts()
    return structure


def read_model(path: PathLike, *, hydrogens: bool = True) -> Model:
    """Read an atomic model.

    Args:
        path: A PDB or mmCIF file with one model, gzipped or not. Its contents tell the format.
        hydrogens: Whether to keep the file's hydrogen atoms.

    Returns:
        A :class:`Model`, with positions in Å and ADPs in Å².

    Raises:
        CrystalError: With the file's name and the cause, if it is missing, truncated or malformed.
    """
    text = as_text(read_bytes(path))
    document = parse_cif(text, path) if is_cif(text) else None
    with blaming(path):
        structure, notes = _parse_pdb(text) if document is None else (_parse_mmcif(document), [])
        structure.name = structure.name if document else Path(path).name.split(".")[0]
        if not hydrogens:
            structure.remove_hydrogens()
        return Model(structure, notes)


def without_gz(path: Path) -> Path:
    """Return a file's name without a final ``.gz``."""
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def _checksum(text: str) -> str:
    return f"{zlib.crc32(_SIGNATURE.sub('', text).encode('ascii', 'replace')):08X}"


def model_bytes(model: Model, path: Path) -> bytes:
    """Return the model, signed, in the format that a file of this name should hold."""
    structure, suffix = model.structure.clone(), without_gz(path).suffix.lower()
    if suffix in (".cif", ".mmcif"):
        structure.assign_label_seq_id()
        text, comment, before = structure.make_mmcif_document().as_string(), "#", "^(?!data_)"
    elif suffix in (".pdb", ".ent"):
        for site in structure[0].all():
            if len(site.chain.name) > 2 or len(site.residue.name) > 3 or len(site.atom.name) > 4:
                raise CrystalError(f"{path}: {site} has too long a name for PDB: write a .cif")
        text, comment = _SIGNATURE.sub("", structure.make_pdb_string()), "REMARK 999"
        before = "^(?!HEADER|TITLE|KEYWDS|EXPDTA|AUTHOR|REMARK)"
    else:
        raise CrystalError(f"{path}: a model's name must end in .pdb or .cif")
    signature = f"{comment} WRITTEN BY XRAYGRAD, CRC-32 {_checksum(text)}"
    contents = re.sub(before, f"{signature:80}\n", text, count=1, flags=re.MULTILINE).encode()
    return contents if path == without_gz(path) else gzip.compress(contents, mtime=0)


def is_our_model(path: Path) -> bool:
    """Return whether xraygrad wrote a model, and nobody has edited it since."""
    text, report = as_text(read_bytes(path)), without_gz(path).with_suffix(".json")
    if signature := _SIGNATURE.search(text):
        return signature[1] == _checksum(text)
    # An unsigned model is ours if it is as gemmi formats it, and came with an unsigned report.
    if not written_with(path, report) or "signed" in json.loads(report.read_bytes()):
        return False
    if is_cif(text):
        return text.split() == parse_cif(text, path).as_string().split()
    return text == gemmi.read_pdb_string(text).make_pdb_string()


def write_model(model: Model, path: PathLike) -> None:
    """Write a model as PDB or mmCIF.

    An unedited model that xraygrad wrote is replaced. Any other file of that name is first moved
    to ``NAME.backup-1``, or the next free number, with a printed note.

    Args:
        model: The atoms, with their cell and header.
        path: Ends in ``.pdb``, ``.ent``, ``.cif`` or ``.mmcif``, and optionally then ``.gz``.

    Raises:
        CrystalError: The path is read-only or has another ending, or a name is too long for PDB.
    """
    contents = model_bytes(model, Path(path))
    check_destinations([Path(path)], (), CrystalError)
    with writing([Path(path)], is_our_model) as (draft,):
        draft.write_bytes(contents)
