"""Choosing the measured columns and the free set in a table of reflections."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xraygrad.crystal._columns import Column
from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._intensities import Flags
from xraygrad.crystal._model import Floats

#: The types of columns that together are a measurement, in order of preference.
_PATTERNS = ("FQ", "JQ", "GLGL", "KMKM")
_MODELLED = re.compile(r"(?i)^(FC|F.?calc|F.?model|FWT|DELFWT|2?FOFC)|filtered")


class Measured(NamedTuple):
    values: Floats
    sigmas: Floats
    are_intensities: bool
    note: str


def _listed(columns: Sequence[Column]) -> str:
    return ", ".join(f"{column.label} ({column.type})" for column in columns) or "none"


def named(columns: Sequence[Column], label: str) -> Column:
    """The column with this label, in whatever case if that is not in doubt."""
    exact = [column for column in columns if column.label == label]
    found = exact or [column for column in columns if column.label.lower() == label.lower()]
    if not found:
        raise CrystalError(f"there is no column {label!r}; the columns are {_listed(columns)}")
    return found[0]


def _candidates(columns: Sequence[Column]) -> list[Sequence[Column]]:
    types, found = "".join(column.type[:1] or "?" for column in columns), []
    for pattern in _PATTERNS:
        found += [columns[match.start() : match.end()] for match in re.finditer(pattern, types)]
    by_label = {column.label.upper(): column for column in columns if column.type == "Q"}
    for column in (c for c in columns if c.type in "FJ"):  # a sigma that is not next to its column
        if (sigma := by_label.get(f"SIG{column.label.upper()}")) and all(
            column is not g[0] for g in found
        ):
            found.append([column, sigma])
    usable = [group for group in found if any((sigma.values > 0).any() for sigma in group[1::2])]
    return sorted(usable, key=lambda group: bool(_MODELLED.search(group[0].label)))


def choose_measured(columns: Sequence[Column], labels: Sequence[str]) -> Measured:
    """The measurements and their sigmas: those named, or else the likeliest by type."""
    groups = [[named(columns, label) for label in labels]] if labels else _candidates(columns)
    if not groups:
        raise CrystalError(
            "no column holds amplitudes or intensities with sigmas above 0; "
            f"the columns are {_listed(columns)}"
        )
    group = groups[0]
    if group[0].type not in "FGJK" or group[1].type not in "QLM":
        raise CrystalError(f"{_listed(group)} are not an amplitude or intensity and its sigma")
    are_intensities = group[0].type in "JK"
    values, sigmas = (np.array([column.values for column in group[k::2]]) for k in (0, 1))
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
    note = (
        f"{'Intensities' if are_intensities else 'Amplitudes'}: {', '.join(c.label for c in group)}"
    )
    note += ", averaged" * (len(group) > 2) + ", converted by French-Wilson" * are_intensities
    if others := [g[0].label for g in groups[1:]]:
        note += f" (--labels chooses another: {', '.join(others)})"
    return Measured(mean, sigma, are_intensities, note)


def _free_value(column: Column, rows: Flags) -> float | None:
    """The flag of the free set, or None if the counts show no such set."""
    flags = column.values[rows]
    values, counts = np.unique(flags[np.isfinite(flags) & (flags >= 0)], return_counts=True)
    if not 1 < values.size <= 100 or (values % 1).any():
        return None
    if counts.max() > counts.sum() / 2:  # a working set, and one or more test sets
        rest = np.delete(values, counts.argmax()), np.delete(counts, counts.argmax())
        return float(rest[0][np.argmax(rest[1] >= rest[1].max() / 2)])
    return (
        float(values[0]) if values.size > 2 else None
    )  # equal sets, of which CCP4 frees the first


def choose_free(
    columns: Sequence[Column], label: str | None, rows: Flags
) -> tuple[Flags, str] | None:
    """Which reflections are free and how that was told, judging by these rows; or None."""
    candidates = [named(columns, label)] if label else [c for c in columns if c.type == "I"]
    for column in sorted(candidates, key=lambda c: not re.search(r"(?i)free|test|status", c.label)):
        plainly = label or re.search(r"(?i)free|flag|test|status", column.label)
        value = _free_value(column, rows)
        # Symmetry codes and multiplicities are integers too.
        if value is not None and (plainly or _looks_like_flags(column, rows)):
            how = "status f" if column.label == "status" else f"{column.label} = {value:g}"
            return column.values == value, how
    if label:
        raise CrystalError(f"{label} does not divide the reflections into a free and a working set")
    return None


def _looks_like_flags(column: Column, rows: Flags) -> bool:
    """Whether a column's values count from 0, in two sets or in many of like size."""
    values, counts = np.unique(column.values[rows & (column.values >= 0)], return_counts=True)
    even = counts.size == 2 or counts.min() > counts.max() / 4
    return bool(even and values[0] == 0 and values[-1] == values.size - 1)
