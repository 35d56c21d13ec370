"""The output MTZ: the input's rows and columns, with the amplitudes, the free set and the maps."""

import re
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import gemmi
import numpy as np

from xraygrad.crystal._io import mtz_header
from xraygrad.crystal._io.choices import MODELLED
from xraygrad.crystal._io.columns import CIF_COLUMNS, Column, Dataset, Table
from xraygrad.crystal._io.merging import Source
from xraygrad.crystal._model import Complexes, Floats
from xraygrad.crystal._reflections import Reflections

if TYPE_CHECKING:
    from xraygrad.crystal._refine import Refinement

_TITLE = "xraygrad refine"
#: The labels by which Coot finds its two maps.
_LABELS = {
    "model": ("FC_ALL", "PHIC_ALL"),
    "2mFo-DFc": ("FWT", "PHWT"),
    "mFo-DFc": ("DELFWT", "PHDELWT"),
}
#: The line of history that marks a file as ours. Its checksum is that of the file with zeros there.
_SIGNATURE = "Written by xraygrad, CRC-32 {:08X}"
_UNSIGNED = _SIGNATURE.format(0).encode()


def _source(data: Reflections) -> Source:
    """Return the file that some data were read from, or else one that holds only them."""
    table = Table(data.hkl, [], {1: Dataset()}, data.space_group)
    places, sets = np.arange(len(data)), np.where(data.free, 0.0, 1.0)
    return data._source or Source(table, 1, places, data.amplitudes, data.sigmas, sets)


def _at_rows(values: Complexes, data: Reflections, source: Source) -> Complexes:
    """Return the structure factors at each row's own index, which may be a symmetry mate's."""
    found, hkl = np.append(values, np.nan)[source.places], source.table.hkl
    asu, operations = gemmi.ReciprocalAsu(data.space_group), data.space_group.operations()
    symmetry = list(operations.sym_ops)
    mates = (source.places >= 0) & (hkl != data.hkl[source.places]).any(axis=1)
    for row in np.flatnonzero(mates):
        # As in MTZ's ISYM, operation n counts as 2n + 1, or as 2n + 2 with an inversion.
        number, inverted = divmod(asu.to_asu(hkl[row].tolist(), operations)[1] - 1, 2)
        shift = symmetry[number].phase_shift(hkl[row].tolist())
        found[row] = (found[row].conjugate() if inverted else found[row]) * np.exp(-1j * shift)
    return found


def _map_columns(result: "Refinement", source: Source) -> Iterator[Column]:
    for name, (size, phase) in _LABELS.items():
        values = _at_rows(result.coefficients[name], result.data, source)
        yield Column(size, "F", np.abs(values), source.dataset)
        yield Column(phase, "P", np.angle(values, deg=True), source.dataset)
    yield Column("FOM", "W", np.append(result.merit, np.nan)[source.places], source.dataset)


def _without_earlier_maps(columns: list[Column]) -> list[Column]:
    """Drop what an earlier model gave: amplitudes with no sigma, their phases, and then FOM."""
    stale = [False] * len(columns)
    for n, column in enumerate(columns):
        has_sigma = any(following.type in "QL" for following in columns[n + 1 : n + 2])
        stale[n] = column.type in "FG" and not has_sigma and bool(MODELLED.search(column.label))
        stale[n] |= column.type == "P" and n > 0 and stale[n - 1] and columns[n - 1].type != "P"
    pairs = zip(columns, stale, strict=True)
    return [c for c, is_stale in pairs if not (is_stale or (c.label == "FOM" and any(stale)))]


def _same(a: Floats, b: Floats) -> bool:
    return np.array_equal(a.astype(np.float32), b.astype(np.float32), equal_nan=True)


def _input_columns(table: Table, ours: list[Column]) -> Iterator[Column]:
    """Yield the input's columns. One whose label is taken by other values gains a suffix."""
    taken = {column.label: column.values for column in ours}
    for column in _without_earlier_maps(table.columns):
        if column.label == "status":  # FreeR_flag holds it, unless another column was chosen
            column = column._replace(label="FreeR_flag")
            if np.array_equal(column.values == 0, taken["FreeR_flag"] == 0):
                continue
        label = CIF_COLUMNS.get(column.label, [column.label])[0]
        while label in taken and not _same(taken[label], column.values):
            label = f"{label[:27]}_in" if len(label) < 28 else f"column_{len(taken)}"
        if label not in taken:
            taken[label] = column.values
            yield column._replace(label=label)


def mtz_bytes(result: "Refinement") -> bytes:
    """Return a refinement's MTZ file, signed."""
    data, source = result.data, _source(result.data)
    first = [
        Column("FreeR_flag", "I", source.sets, source.dataset),
        Column("FP", "F", source.amplitudes, source.dataset),
        Column("SIGFP", "Q", source.sigmas, source.dataset),
    ]
    last = list(_map_columns(result, source))
    columns = [*first, *_input_columns(source.table, first + last), *last]
    mtz, numbers = gemmi.Mtz(with_base=True), {}
    mtz.title, mtz.spacegroup, mtz.history = _TITLE, data.space_group, [_UNSIGNED.decode()]
    mtz.set_cell_for_all(data.cell)
    for key in dict.fromkeys(column.dataset for column in columns):
        held = source.table.datasets[key]
        if key == 0 and source.dataset != 0:  # the base dataset, which every file has
            numbers[key] = 0
            continue
        dataset = mtz.add_dataset(held.name)
        dataset.project_name, dataset.crystal_name = held.project, held.crystal
        dataset.cell, dataset.wavelength = held.cell or data.cell, held.wavelength
        numbers[key] = dataset.id
    for column in columns:
        mtz.add_column(column.label, column.type, numbers[column.dataset])
    rows = np.column_stack([source.table.hkl, *(column.values for column in columns)])
    mtz.set_data(rows.astype(np.float32))
    mtz.sort()
    contents = mtz.write_to_bytes()
    return contents.replace(_UNSIGNED, _SIGNATURE.format(zlib.crc32(contents)).encode())


def is_our_mtz(contents: bytes) -> bool:
    """Return whether xraygrad wrote an MTZ file, and nobody has changed it since."""
    if signature := re.search(_UNSIGNED[:-8] + rb"([0-9A-F]{8})", contents):
        return int(signature[1], 16) == zlib.crc32(contents.replace(signature[0], _UNSIGNED))
    # An unsigned file is ours if it has our title and columns, and no program has added history.
    words = [record.split() for record in mtz_header.records(contents) if record]
    labels = [found[1] for found in words if found[0] == "COLUMN"]
    maps = [label for pair in _LABELS.values() for label in pair]
    return (
        ["TITLE", *_TITLE.split()] in words
        and labels == ["H", "K", "L", "FreeR_flag", "FP", "SIGFP", *maps, "FOM"]
        and all(found[0] != "MTZHIST" for found in words)
    )
