"""Reads MTZ and structure-factor mmCIF files into one kind of table, with MTZ's column types."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import gemmi
import numpy as np
import numpy.typing as npt

from xraygrad.crystal import _files
from xraygrad.crystal._files import GEMMI_ERRORS, CrystalError, PathLike
from xraygrad.crystal._model import Floats

#: mmCIF's measured columns in the order that MTZ would have them, each followed by its sigma.
_CIF_COLUMNS = [
    ("FQ", "F_meas_au F_meas_sigma_au"),
    ("FQ", "F_meas F_meas_sigma"),
    ("JQ", "intensity_meas intensity_sigma"),
    ("JQ", "F_squared_meas F_squared_sigma"),
    ("GLGL", "pdbx_F_plus pdbx_F_plus_sigma pdbx_F_minus pdbx_F_minus_sigma"),
    ("KMKM", "pdbx_I_plus pdbx_I_plus_sigma pdbx_I_minus pdbx_I_minus_sigma"),
]
_UNMERGED = "the data are unmerged: scale and merge them first"


class Column(NamedTuple):
    """A column of a reflection file. Its type is MTZ's letter, such as F for an amplitude."""

    label: str
    type: str
    #: NaN where there is no value.
    values: Floats


class Table(NamedTuple):
    """The Miller indices and other columns of a reflection file, with its cell and space group."""

    hkl: npt.NDArray[np.int32]
    columns: list[Column]
    #: Either is None if the file does not say.
    cell: gemmi.UnitCell | None
    space_group: gemmi.SpaceGroup | None


def _from_mtz(contents: bytes) -> Table:
    with tempfile.TemporaryDirectory() as folder:  # gemmi would unzip by the name's ending
        (path := Path(folder, "data.mtz")).write_bytes(contents)
        try:
            mtz = gemmi.read_mtz_file(str(path))
        except GEMMI_ERRORS:
            mtz = None
    whole = b"END".ljust(80) in contents  # gemmi accepts a truncated header
    if mtz is None or not whole or [column.type for column in mtz.columns][:3] != ["H"] * 3:
        raise CrystalError("the MTZ file is truncated or damaged")
    if len(mtz.batches) or any(column.type in "BY" for column in mtz.columns):
        raise CrystalError(_UNMERGED)
    rows = np.array(mtz, np.float64).reshape(-1, len(mtz.columns))
    rows[:, 3:][rows[:, 3:] == mtz.valm] = np.nan
    columns = [Column(c.label, c.type, rows[:, k]) for k, c in enumerate(mtz.columns)][3:]
    cell = gemmi.UnitCell(*mtz.cell.parameters) if mtz.cell.is_crystal() else None
    return Table(rows[:, :3].astype(np.int32), columns, cell, mtz.spacegroup)


def _from_mmcif(document: gemmi.cif.Document) -> Table:
    blocks = gemmi.as_refln_blocks(document)
    merged = next((block for block in blocks if block.is_merged()), None)
    if merged is None:
        unmerged = any(block.is_unmerged() for block in blocks)
        raise CrystalError(_UNMERGED if unmerged else "it holds no reflections: is it a model?")
    present, columns = {label.lower(): label for label in merged.column_labels()}, []
    status = np.array([gemmi.cif.as_string(v) for v in merged.block.find_values("_refln.status")])
    for types, labels in [*_CIF_COLUMNS, ("I", "pdbx_r_free_flag")]:
        for kind, label in zip(types, labels.lower().split(), strict=True):
            if label in present:
                values = np.array(merged.make_float_array(present[label]))
                if status.size and kind != "I":
                    # Status x means unreliable, and - means systematically absent.
                    values[np.isin(status, ("x", "-"))] = np.nan
                columns.append(Column(present[label], kind, values))
    if (status == "f").any():  # the status is preferred to pdbx_r_free_flag, so it goes first
        columns.insert(0, Column("status", "I", (status != "f").astype(float)))
    cell = gemmi.UnitCell(*merged.cell.parameters) if merged.cell.is_crystal() else None
    return Table(np.array(merged.make_miller_array()), columns, cell, merged.spacegroup)


def read_table(path: PathLike) -> Table:
    """Read the merged reflections in a file, which may be gzipped."""
    contents = _files.read_bytes(path)
    text = "" if contents.startswith(b"MTZ ") else _files.as_text(contents)
    if text and not _files.is_cif(text):
        raise CrystalError(f"{path}: not a reflection file: give MTZ or structure-factor mmCIF")
    document = _files.parse_cif(text, path) if text else None
    with _files.blaming(path):
        return _from_mtz(contents) if document is None else _from_mmcif(document)
