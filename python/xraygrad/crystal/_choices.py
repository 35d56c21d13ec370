"""Choosing the measured columns and the free set in a table of reflections."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xraygrad.crystal._columns import Column
from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._model import Floats, Mask

#: The MTZ types of adjacent columns that make a measurement, in order of preference: amplitudes,
#: intensities, and Friedel pairs of either. Each value is followed by its sigma.
_PATTERNS = ("FQ", "JQ", "GLGL", "KMKM")
#: Labels of columns that were calculated or filtered, which are chosen last.
_MODELLED = re.compile(r"(?i)^(FC|F.?calc|F.?model|FWT|DELFWT|2?FOFC)|filtered")


class Measured(NamedTuple):
    """Each reflection's amplitude or intensity and its sigma, with a note on their columns."""

    values: Floats
    sigmas: Floats
    are_intensities: bool
    note: str


def _describe(columns: Sequence[Column]) -> str:
    return ", ".join(f"{column.label} ({column.type})" for column in columns) or "none"


def _column_named(columns: Sequence[Column], label: str) -> Column:
    """Return the column with this label. Case is ignored if no label matches exactly."""
    exact = [column for column in columns if column.label == label]
    found = exact or [column for column in columns if column.label.lower() == label.lower()]
    if not found:
        raise CrystalError(f"there is no column {label!r}; the columns are {_describe(columns)}")
    return found[0]


def _candidates(columns: Sequence[Column]) -> list[Sequence[Column]]:
    """Return the groups of columns that may hold the measurements, the likeliest first."""
    types = "".join(column.type[:1] or "?" for column in columns)
    found = [columns[m.start() : m.end()] for p in _PATTERNS for m in re.finditer(p, types)]
    # A sigma that does not follow its column is found by its label.
    by_label = {column.label.upper(): column for column in columns if column.type == "Q"}
    for column in columns:
        sigma = by_label.get(f"SIG{column.label.upper()}")
        if column.type in "FJ" and sigma and all(column is not group[0] for group in found):
            found.append([column, sigma])
    usable = [group for group in found if any((sigma.values > 0).any() for sigma in group[1::2])]
    return sorted(usable, key=lambda group: bool(_MODELLED.search(group[0].label)))


def choose_measured(columns: Sequence[Column], labels: Sequence[str]) -> Measured:
    """Return the measurements in the named columns, or else in the likeliest ones by type."""
    groups = (
        [[_column_named(columns, label) for label in labels]] if labels else _candidates(columns)
    )
    if not groups:
        raise CrystalError(
            "no column holds amplitudes or intensities with sigmas above 0; "
            f"the columns are {_describe(columns)}"
        )
    group = groups[0]
    if group[0].type not in "FGJK" or group[1].type not in "QLM":
        raise CrystalError(f"{_describe(group)} are not an amplitude or intensity and its sigma")
    are_intensities = group[0].type in "JK"
    values = np.array([column.values for column in group[0::2]])
    sigmas = np.array([column.values for column in group[1::2]])
    if not are_intensities and (values[sigmas > 0] < 0).any():
        raise CrystalError(
            f"{group[0].label} is typed as an amplitude but has negative values: "
            "if it holds intensities, give it type J"
        )
    measured = np.isfinite(values) & np.isfinite(sigmas)
    good = measured & (sigmas > 0)
    count = np.maximum(good.sum(axis=0), 1)  # Friedel mates are averaged
    mean = np.where(measured.any(axis=0), np.where(good, values, 0).sum(axis=0) / count, np.nan)
    sigma = np.sqrt(np.where(good, sigmas**2, 0).sum(axis=0)) / count
    note = "Intensities: " if are_intensities else "Amplitudes: "
    note += ", ".join(column.label for column in group)
    if len(group) > 2:
        note += ", averaged"
    if are_intensities:
        note += ", converted by French-Wilson"
    if others := [other[0].label for other in groups[1:]]:
        note += f" (--labels chooses another: {', '.join(others)})"
    return Measured(mean, sigma, are_intensities, note)


def _free_value(column: Column, rows: Mask) -> float | None:
    """Return the value that marks the free set in a column, or None if it seems to mark none."""
    flags = column.values[rows]
    values, counts = np.unique(flags[np.isfinite(flags) & (flags >= 0)], return_counts=True)
    if not 1 < values.size <= 100 or (values % 1).any():
        return None
    if counts.max() > counts.sum() / 2:
        # The majority is the working set. Of the others, take the first that is not a stray few.
        values, counts = np.delete(values, counts.argmax()), np.delete(counts, counts.argmax())
        return float(values[counts >= counts.max() / 2][0])
    # Among many sets of similar size, CCP4's convention is that the first is free.
    return float(values[0]) if values.size > 2 else None


def choose_free(
    columns: Sequence[Column], label: str | None, rows: Mask
) -> tuple[Mask, str] | None:
    """Return the mask of the free set and a description of its flag, or None if there is none.

    Only the reflections in ``rows`` are counted when the flag is chosen.
    """
    candidates = [_column_named(columns, label)] if label else [c for c in columns if c.type == "I"]
    for column in sorted(candidates, key=lambda c: not re.search(r"(?i)free|test|status", c.label)):
        named_as_flags = label or re.search(r"(?i)free|flag|test|status", column.label)
        value = _free_value(column, rows)
        # Symmetry codes and multiplicities are integers too, so other columns must look like flags.
        if value is not None and (named_as_flags or _looks_like_flags(column, rows)):
            how = "status f" if column.label == "status" else f"{column.label} = {value:g}"
            return column.values == value, how
    if label:
        raise CrystalError(f"{label} does not divide the reflections into a free and a working set")
    return None


def _looks_like_flags(column: Column, rows: Mask) -> bool:
    """Whether a column's values count from 0, in two sets or in many of like size."""
    values, counts = np.unique(column.values[rows & (column.values >= 0)], return_counts=True)
    even = counts.size == 2 or counts.min() > counts.max() / 4
    return bool(even and values[0] == 0 and values[-1] == values.size - 1)
