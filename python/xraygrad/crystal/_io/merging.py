"""Turns a reflection file's table into the unique amplitudes that a refinement uses."""

from collections.abc import Sequence
from typing import NamedTuple

import gemmi
import numpy as np
import numpy.typing as npt

from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._intensities import french_wilson
from xraygrad.crystal._io import screening
from xraygrad.crystal._io.choices import Flags, Measured, choose_free, choose_measured, split_labels
from xraygrad.crystal._io.columns import Dataset, Table
from xraygrad.crystal._io.lattice import check_lattice, on_axes_of, radiation_notes
from xraygrad.crystal._model import Floats, Indices, Mask, Model

#: The fewest working reflections that can be used.
MIN_WORKING = 20
#: In Å. X-rays are not used at a shorter wavelength, and electrons are at about 0.02 Å.
_MIN_WAVELENGTH = 0.1


class Merged(NamedTuple):
    """The fields of :class:`Reflections`, in their order."""

    hkl: npt.NDArray[np.int32]
    amplitudes: Floats
    sigmas: Floats
    free: Mask
    cell: gemmi.UnitCell
    space_group: gemmi.SpaceGroup
    notes: list[str]


class Source(NamedTuple):
    """A reflection file, and what became of it. Each array has one value for each of its rows."""

    table: Table
    #: The key of the measurements' dataset in the table.
    dataset: int
    #: The row's place among the reflections that are used, or -1.
    places: Indices
    #: The amplitudes and their sigmas, whether they are used or not. NaN where there is none.
    amplitudes: Floats
    sigmas: Floats
    #: The row's set, where 0 is the free one. NaN where there is none.
    sets: Floats

    def keeping(self, kept: Mask) -> "Source":
        """Return the source of a subset of the reflections that are used."""
        places = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)
        return self._replace(places=places[self.places])


def _cell_and_group(
    table: Table, dataset: Dataset, model: Model | None, notes: list[str]
) -> tuple[gemmi.UnitCell, gemmi.SpaceGroup]:
    """Return the dataset's cell and space group, or the model's where the file lacks them."""
    cell, group = dataset.cell, table.space_group
    if (cell is None or group is None) and model is not None and model.structure.cell.is_crystal():
        cell = cell or gemmi.UnitCell(*model.structure.cell.parameters)
        group = group or model.structure.find_spacegroup()
        notes.append("The data lack a cell or space group, so the model's is used")
    if cell is None or group is None:
        raise CrystalError("the file gives no unit cell or no space group")
    group = on_axes_of(cell, group)
    check_lattice(cell, group)
    return cell, group


def _usable_rows(
    table: Table, measured: Measured, group: gemmi.SpaceGroup, notes: list[str]
) -> Mask:
    absent = group.operations().systematic_absences(table.hkl) | ~table.hkl.any(axis=1)
    rows = np.ones(len(table.hkl), bool)
    for reason, faulty in (
        ("no measurement", ~np.isfinite(measured.values)),
        ("sigma 0", ~(measured.sigmas > 0)),
        ("a negative amplitude", (measured.values < 0) & (not measured.are_intensities)),
        ("an index that symmetry forbids", absent),
    ):
        if count := np.sum(rows & faulty):
            notes.append(f"Left out {count} reflections with {reason}")
        rows &= ~faulty
    if not rows.any():
        raise CrystalError("no reflection has a measurement with a sigma above 0")
    return rows


def _unique(
    hkl: npt.NDArray[np.int32], group: gemmi.SpaceGroup, notes: list[str]
) -> tuple[npt.NDArray[np.int32], Indices, Indices]:
    """Return the unique indices, the first row of each, and each row's place among them."""
    hkl = hkl.copy()
    group.switch_to_asu(hkl)
    keys = np.ravel_multi_index(tuple((hkl - hkl.min()).T), (np.ptp(hkl) + 1,) * 3)
    _, first, places, counts = np.unique(keys, True, True, True)
    if counts.max() > 2:
        raise CrystalError(
            f"reflection {screening.printed(hkl[first[counts.argmax()]])} occurs {counts.max()} "
            "times: merge the data first"
        )
    if counts.max() > 1:
        notes.append(f"Averaged {np.sum(counts > 1)} pairs of equivalent reflections")
    return hkl[first], first, places


def _random_free_set(count: int) -> Mask:
    """Choose a repeatable free set: 5%, or 10% (up to 500) of a small set, and at most 2000."""
    size = min(max(count // 20, min(count // 10, 500)), 2000)
    return np.argsort(np.argsort(np.random.PCG64(0).random_raw(count))) < size


def _amplitudes(merged: Merged, are_intensities: bool) -> tuple[Floats, Floats, Mask]:
    """Return the amplitudes, their sigmas and the outliers. The values may be intensities."""
    hkl, values, sigmas, free, cell, group, _ = merged
    if not are_intensities:
        return values, sigmas, screening.outliers(hkl, values, ~free, cell, group)
    operations = group.operations()
    epsilon = operations.epsilon_factor_without_centering_array(hkl).astype(float)
    lattice = cell.calculate_1_d2_array(hkl) / 4, epsilon, operations.centric_flag_array(hkl)
    converted = french_wilson(values, sigmas, *lattice)
    outliers = screening.outliers(hkl, converted[0], ~free, cell, group)
    if outliers.any():  # they have raised the prior of their shells
        converted = french_wilson(values, sigmas, *lattice, outliers)
    return *converted, outliers


def _outlier_note(hkl: npt.NDArray[np.int32]) -> str:
    listed = ", ".join(map(screening.printed, hkl[:6])) + (", ..." if len(hkl) > 6 else "")
    return (
        f"Left out {len(hkl)} reflections as outliers, far stronger than their neighbours: {listed}"
    )


def _within(resolution: Floats, limits: tuple[float, float], notes: list[str]) -> Mask:
    high, low = limits
    # A reflection that lies on a limit is used, however its spacing was rounded.
    inside = (resolution >= high * (1 - 1e-6)) & (resolution <= low * (1 + 1e-6))
    outside = f"beyond {high:g} Å" if low == np.inf else f"outside {low:g} to {high:g} Å"
    if not inside.all():
        if inside.sum() < MIN_WORKING:
            raise CrystalError(
                f"all but {inside.sum()} reflections are {outside}: the data span "
                f"{resolution.max():.2f} to {resolution.min():.2f} Å"
            )
        notes.append(f"Left out {np.sum(~inside)} reflections {outside}")
    return inside


def _free_note(flags: Flags | None, usable: int) -> str:
    if flags is None:
        return f"Free set: none found, so {usable} reflections are chosen with a fixed seed"
    return f"Free set: {flags.description}, {np.sum(flags.sets == 0)} flagged and {usable} usable"


def merge(
    table: Table, labels: Sequence[str], model: Model | None, limits: tuple[float, float]
) -> tuple[Merged, Source]:
    """Choose the columns, drop unusable rows, average equivalents, and convert intensities.

    The resolution limits are applied last, so that nothing else depends on them.
    """
    named, named_flags = split_labels(table.columns, labels)
    measured = choose_measured(table.columns, named)
    dataset, method = table.datasets[measured.columns[0].dataset], table.method
    if 0 < dataset.wavelength < _MIN_WAVELENGTH and not method:
        method = f"a wavelength of {dataset.wavelength:.3g} Å suggests electrons"
    notes = [measured.note, *radiation_notes("The data are", method)]
    cell, group = _cell_and_group(table, dataset, model, notes)
    rows = _usable_rows(table, measured, group, notes)
    wild = screening.refuse_wild(
        table.hkl[rows], cell.calculate_d_array(table.hkl[rows]), limits[0]
    )
    if wild.any():
        notes.append(f"Left out {wild.sum()} reflections with an index far beyond the others")
        rows[np.flatnonzero(rows)[wild]] = False

    hkl, first, places = _unique(table.hkl[rows], group, notes)
    counts = np.bincount(places)
    values = np.bincount(places, measured.values[rows]) / counts
    sigmas = np.sqrt(np.bincount(places, measured.sigmas[rows] ** 2)) / counts
    flags = choose_free(table.columns, named_flags, rows)
    free = np.bincount(places, flags.sets[rows] == 0) > 0 if flags else _random_free_set(len(hkl))
    if (working := np.sum(~free)) < MIN_WORKING:
        raise CrystalError(f"{working} usable working reflections are too few")
    merged = Merged(hkl, values, sigmas, free, cell, group, notes)
    amplitudes, sigmas, outliers = _amplitudes(merged, measured.are_intensities)
    if outliers.any():
        notes.append(_outlier_note(hkl[outliers]))
    resolution = cell.calculate_d_array(hkl)
    kept = _within(resolution, limits, notes)
    screening.refuse_sparse(hkl[resolution >= resolution[kept].min()], cell, group)
    kept &= ~outliers
    notes.append(_free_note(flags, int(np.sum(free & kept))))

    def by_row(numbers: Floats | Mask, where: Mask | Indices) -> Floats:
        column = np.full(len(rows), np.nan)
        column[where] = numbers
        return column

    if measured.are_intensities or len(measured.columns) > 2:
        # What was converted or averaged goes in one row, so that it is not averaged again.
        written = [by_row(numbers, np.flatnonzero(rows)[first]) for numbers in (amplitudes, sigmas)]
    else:
        written = [column.values for column in measured.columns]
    sets = flags.sets if flags else by_row(~free[places], rows)
    row_places = np.full(len(rows), -1)
    row_places[rows] = places
    source = Source(table, measured.columns[0].dataset, row_places, written[0], written[1], sets)
    merged = Merged(hkl[kept], amplitudes[kept], sigmas[kept], free[kept], cell, group, notes)
    return merged, source.keeping(kept)
