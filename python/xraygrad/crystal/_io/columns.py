"""Reads MTZ and structure-factor mmCIF files into one kind of table, with MTZ's column types."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import gemmi
import numpy as np
import numpy.typing as npt

from xraygrad.crystal import _files
from xraygrad.crystal._files import GEMMI_ERRORS, CrystalError, PathLike
from xraygrad.crystal._io.mtz_header import DAMAGED, UNMERGED, check_header
from xraygrad.crystal._model import Floats

#: mmCIF's measured columns in the order that MTZ would have them, with their MTZ label and type.
CIF_COLUMNS = {
    "F_meas_au": ("FP", "F"),
    "F_meas_sigma_au": ("SIGFP", "Q"),
    "F_meas": ("FP", "F"),
    "F_meas_sigma": ("SIGFP", "Q"),
    "intensity_meas": ("IMEAN", "J"),
    "intensity_sigma": ("SIGIMEAN", "Q"),
    "F_squared_meas": ("IMEAN", "J"),
    "F_squared_sigma": ("SIGIMEAN", "Q"),
    "pdbx_F_plus": ("F(+)", "G"),
    "pdbx_F_plus_sigma": ("SIGF(+)", "L"),
    "pdbx_F_minus": ("F(-)", "G"),
    "pdbx_F_minus_sigma": ("SIGF(-)", "L"),
    "pdbx_I_plus": ("I(+)", "K"),
    "pdbx_I_plus_sigma": ("SIGI(+)", "M"),
    "pdbx_I_minus": ("I(-)", "K"),
    "pdbx_I_minus_sigma": ("SIGI(-)", "M"),
    "pdbx_anom_difference": ("DANO", "D"),
    "pdbx_anom_difference_sigma": ("SIGDANO", "Q"),
    **{f"pdbx_HL_{letter}_iso": (f"HL{letter}", "A") for letter in "ABCD"},
    "pdbx_r_free_flag": ("FreeR_flag", "I"),
}
#: No index may be larger than this, even in a row that holds no measurement.
_MAX_INDEX = 100_000


class Column(NamedTuple):
    """A column of a reflection file. Its type is MTZ's letter, such as F for an amplitude."""

    label: str
    type: str
    #: NaN where there is no value.
    values: Floats
    #: Its key in :attr:`Table.datasets`.
    dataset: int = 1


class Dataset(NamedTuple):
    """The columns that were measured on one crystal at one wavelength."""

    project: str = "xraygrad"
    crystal: str = "crystal"
    name: str = "refined"
    #: None if the file does not say.
    cell: gemmi.UnitCell | None = None
    #: In Å, and 0 if the file does not say.
    wavelength: float = 0.0


class Table(NamedTuple):
    """The Miller indices and other columns of a reflection file, with its datasets."""

    hkl: npt.NDArray[np.int32]
    columns: list[Column]
    #: Every column's dataset.
    datasets: dict[int, Dataset]
    #: None if the file does not say.
    space_group: gemmi.SpaceGroup | None
    #: What the file says of the method and the radiation.
    method: str = ""


def _indices(numbers: npt.NDArray[Any]) -> npt.NDArray[np.int32]:
    valid = (np.abs(numbers) <= _MAX_INDEX) & (numbers == np.round(numbers))
    for row in np.flatnonzero(~valid.all(axis=1)):
        found = " ".join(f"{number:g}" for number in numbers[row])
        raise CrystalError(
            f"row {row + 1} has the Miller index {found}, but an index is three whole numbers "
            f"of at most {_MAX_INDEX}"
        )
    return np.ascontiguousarray(numbers, np.int32)


def _cell(*choices: gemmi.UnitCell) -> gemmi.UnitCell | None:
    """Return a copy of the first cell that is not a placeholder."""
    given = (cell for cell in choices if cell.is_crystal() and cell.a != 0)
    return next((gemmi.UnitCell(*cell.parameters) for cell in given), None)


def _numbered_group(number: float) -> gemmi.SpaceGroup | None:
    """Return the group with a number of International Tables or of CCP4, if there is one."""
    return gemmi.find_spacegroup_by_number(int(number)) if 0 < number < 10_000 else None


def _from_mtz(contents: bytes) -> Table:
    check_header(contents)
    with tempfile.TemporaryDirectory() as folder:  # gemmi would unzip by the name's ending
        (path := Path(folder, "data.mtz")).write_bytes(contents)
        try:
            mtz = gemmi.read_mtz_file(str(path))
        except GEMMI_ERRORS:
            raise CrystalError(DAMAGED) from None
    if [column.type for column in mtz.columns][:3] != ["H"] * 3:
        raise CrystalError(DAMAGED)
    if any(column.type == "B" for column in mtz.columns):
        raise CrystalError(UNMERGED)
    rows = np.array(mtz, np.float64).reshape(-1, len(mtz.columns))
    rows[:, 3:][rows[:, 3:] == mtz.valm] = np.nan
    columns = [Column(c.label, c.type, rows[:, c.idx], c.dataset_id) for c in mtz.columns][3:]
    datasets = {column.dataset: Dataset(cell=_cell(mtz.cell)) for column in columns}
    for found in mtz.datasets:
        names = found.project_name, found.crystal_name, found.dataset_name
        datasets[found.id] = Dataset(*names, _cell(found.cell, mtz.cell), found.wavelength)
    group = mtz.spacegroup or _numbered_group(mtz.spacegroup_number)
    return Table(_indices(rows[:, :3]), columns, datasets, group)


def _cif_columns(merged: gemmi.ReflnBlock) -> list[Column]:
    present = {label.lower() for label in merged.column_labels()}
    codes = [
        gemmi.cif.as_string(code).lower() for code in merged.block.find_values("_refln.status")
    ]
    # Status x means unreliable, and - means systematically absent.
    status, void, columns = np.array(codes, str), np.isin(codes, ("x", "-")), []
    for tag, (_, kind) in CIF_COLUMNS.items():
        if tag.lower() in present:
            values = np.array(merged.make_float_array(tag))
            if codes and kind != "I":
                values[void] = np.nan
            columns.append(Column(tag, kind, values))
    # The status is preferred to pdbx_r_free_flag, so it goes first.
    if "f" in codes:
        columns.insert(0, Column("status", "I", np.where(void, np.nan, status != "f")))
    return columns


def _from_mmcif(document: gemmi.cif.Document) -> Table:
    blocks = gemmi.as_refln_blocks(document)
    merged = next((block for block in blocks if block.is_merged()), None)
    if merged is None:
        unmerged = any(block.is_unmerged() for block in blocks)
        raise CrystalError(UNMERGED if unmerged else "it holds no reflections: is it a model?")

    def first(*tags: str) -> str:
        values = (value for tag in tags for value in merged.block.find_values(tag))
        return next(filter(None, map(gemmi.cif.as_string, values)), "")

    number = first("_symmetry.Int_Tables_number", "_space_group.IT_number")
    group = (
        merged.spacegroup
        or gemmi.find_spacegroup_by_name(first("_space_group.name_H-M_alt"))
        or _numbered_group(gemmi.cif.as_number(number))
    )
    wavelength = gemmi.cif.as_number(first("_diffrn_radiation_wavelength.wavelength"), 0)
    dataset = Dataset(cell=_cell(merged.cell), wavelength=wavelength)
    hkl = _indices(np.column_stack([merged.make_float_array(f"index_{axis}") for axis in "hkl"]))
    method = first("_diffrn_radiation.pdbx_scattering_type", "_exptl.method")
    return Table(hkl, _cif_columns(merged), {1: dataset}, group, method)


def read_table(path: PathLike) -> Table:
    """Read the merged reflections in a file, which may be gzipped."""
    contents = _files.read_bytes(path)
    text = "" if contents.startswith(b"MTZ ") else _files.as_text(contents)
    if text and not _files.is_cif(text):
        raise CrystalError(f"{path}: not a reflection file: give MTZ or structure-factor mmCIF")
    document = _files.parse_cif(text, path) if text else None
    with _files.blaming(path):
        return _from_mtz(contents) if document is None else _from_mmcif(document)
