"""Choosing the measured columns and the free set in a table of reflections."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._io.columns import Column
from xraygrad.crystal._model import Floats, Mask

#: The MTZ types of adjacent columns that make a measurement, in order of preference: amplitudes,
#: intensities, and Friedel pairs of either. Each value is followed by its sigma.
_PATTERNS = ("FQ", "JQ", "GLGL", "KMKM")
#: Labels of columns that were calculated or filtered, which are chosen last.
MODELLED = re.compile(r"(?i)^(FC|F.?calc|F.?model|FWT|DELFWT|2?m?FO-?D?FC|(DEL)?FAN$)|filtered")
#: The largest share of a column's amplitudes that may be negative.
_MAX_NEGATIVE = 0.02
_OTHER_SIGN = {"+": "-", "-": "+", "plus": "minus", "minus": "plus"}


class Measured(NamedTuple):
    """Each reflection's amplitude or intensity and its sigma, with a note on their columns."""

    values: Floats
    sigmas: Floats
    are_intensities: bool
    #: The columns that they come from, each followed by its sigma.
    columns: Sequence[Column]
    note: str


class Flags(NamedTuple):
    """The sets into which a column divides the reflections."""

    #: Each row's set, renumbered so that 0 is the free one. NaN where there is none.
    sets: Floats
    #: The column and the value that mark the free set.
    description: str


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
    return sorted(usable, key=lambda group: bool(MODELLED.search(group[0].label)))


def _with_friedel_mate(columns: Sequence[Column], group: Sequence[Column]) -> Sequence[Column]:
    """Add the other Friedel mate to a value and its sigma, if they are one of a pair."""
    if len(group) != 2:
        return group
    by_label = {column.label.lower(): column for column in columns}
    sign = r"(?<=\()[+-](?=\))|[+-]$|plus|minus"
    labels = [re.sub(sign, lambda m: _OTHER_SIGN[m[0]], c.label.lower()) for c in group]
    mates = [by_label.get(label, column) for label, column in zip(labels, group, strict=True)]
    if mates[0] is not group[0] and mates[1] is not group[1]:
        return [*group, *mates]
    pairs = (found for found in _candidates(columns) if len(found) == 4)
    return next((pair for pair in pairs if any(c is group[0] for c in pair)), group)


def _sigma_of(columns: Sequence[Column], value: Column) -> Column:
    for group in _candidates(columns):
        for column, sigma in zip(group[0::2], group[1::2], strict=True):
            if column is value:
                return sigma
    raise CrystalError(f"no sigma is found for {value.label}: name it too")


def split_labels(
    columns: Sequence[Column], labels: Sequence[str]
) -> tuple[list[Column], Column | None]:
    """Return the measurements that some labels name, each followed by its sigma, and the flags."""
    named = [_column_named(columns, label) for label in labels]
    if not named:
        return [], None
    ends_in_flags = len(named) in (3, 5) or (len(named) > 1 and named[-1].type == "I")
    flags = named.pop() if ends_in_flags else None
    if all(column.type in "GK" for column in named):  # Friedel columns without their sigmas
        named = [column for value in named for column in (value, _sigma_of(columns, value))]
    elif len(named) == 4 and named[1].type in "FGJK":  # both values, and then both sigmas
        named[1], named[2] = named[2], named[1]
    if len(named) not in (2, 4):
        raise CrystalError(
            f"labels={','.join(labels)!r} must name two or three columns, as F,SIGF or "
            "F,SIGF,FREE, or Friedel columns, as I(+) or I(+),SIGI(+),I(-),SIGI(-),FREE"
        )
    kinds = {column.type in "JK" for column in named[0::2]}
    pairs = zip(named[0::2], named[1::2], strict=True)
    if len(kinds) > 1 or not all(v.type in "FGJK" and s.type in "QLM" for v, s in pairs):
        raise CrystalError(f"{_describe(named)} are not an amplitude or intensity and its sigma")
    return named, flags


def _check_signs(column: Column, amplitudes: Floats) -> None:
    """Refuse amplitudes if many are negative, unless one number marks those that are missing."""
    negative = amplitudes[amplitudes < 0]
    if negative.size > _MAX_NEGATIVE * amplitudes.size and np.unique(negative).size > 1:
        raise CrystalError(
            f"{column.label} is typed as an amplitude but has negative values, in "
            f"{negative.size} of {amplitudes.size} rows: if it holds intensities, give it type J"
        )


def choose_measured(columns: Sequence[Column], named: Sequence[Column]) -> Measured:
    """Return the measurements in the named columns, or else in the likeliest ones by type."""
    groups = [named] if named else _candidates(columns)
    if not groups:
        raise CrystalError(
            "no column holds amplitudes or intensities with sigmas above 0; "
            f"the columns are {_describe(columns)}"
        )
    group = _with_friedel_mate(columns, groups[0])
    are_intensities = group[0].type in "JK"
    values = np.array([column.values for column in group[0::2]])
    sigmas = np.array([column.values for column in group[1::2]])
    measured = np.isfinite(values) & np.isfinite(sigmas)
    good = measured & (sigmas > 0)
    if not are_intensities:
        _check_signs(group[0], values[good])
        # A negative amplitude is passed on, to be counted, only if its mate is no better.
        good &= (values >= 0) | ~(good & (values >= 0)).any(axis=0)
    # Some programs repeat a centric reflection in both columns, which is still one measurement.
    good[1:] &= (values[1:] != values[0]) | (sigmas[1:] != sigmas[0])
    count = np.maximum(good.sum(axis=0), 1)
    mean = np.where(measured.any(axis=0), np.where(good, values, 0).sum(axis=0) / count, np.nan)
    sigma = np.sqrt(np.where(good, sigmas**2, 0).sum(axis=0)) / count
    note = "Intensities: " if are_intensities else "Amplitudes: "
    note += ", ".join(column.label for column in group)
    if len(group) > 2:
        note += ", averaged"
    if are_intensities:
        note += ", converted by French-Wilson"
    if others := [other[0].label for other in groups if all(other[0] is not c for c in group)]:
        note += f" (--labels chooses another: {', '.join(others)})"
    return Measured(mean, sigma, are_intensities, group, note)


def _free_value(column: Column, rows: Mask) -> float | None:
    """Return the value that marks the free set in a column, or None if it seems to mark none."""
    flags = column.values[rows]
    values, counts = np.unique(flags[np.isfinite(flags)], return_counts=True)
    # SHELX marks its free set with -1, but among other sets a negative flag means "in no set".
    if not (values.size == 2 and counts.min() >= counts.sum() / 100):
        values, counts = values[values >= 0], counts[values >= 0]
    if not 1 < values.size <= 100 or (values % 1).any():
        return None
    if counts.max() > counts.sum() / 2:
        # The majority is the working set. Of the others, take the first that is not a stray few.
        values, counts = np.delete(values, counts.argmax()), np.delete(counts, counts.argmax())
        return float(values[counts >= counts.max() / 2][0])
    # Among many sets of similar size, CCP4's convention is that the first is free.
    return float(values[0]) if values.size > 2 else None


def _renumbered(column: Column, free: float) -> Floats:
    """Exchange the free set's flag with 0. A negative flag that marks a set becomes 1."""
    flags = column.values
    others = np.where(flags == 0, free if free > 0 else 1, flags)
    if not (others[flags != free] >= 0).any():
        others = np.abs(np.sign(others))
    return np.where(flags == free, 0, others)


def choose_free(columns: Sequence[Column], named: Column | None, rows: Mask) -> Flags | None:
    """Return the sets in the named column, or else in the likeliest one, or None if there is none.

    Only the reflections in ``rows`` are counted when the flag is chosen.
    """
    candidates = [named] if named else [column for column in columns if column.type == "I"]
    found = []
    for column in sorted(candidates, key=lambda c: not re.search(r"(?i)free|test|status", c.label)):
        named_as_flags = named or re.search(r"(?i)free|flag|test|status", column.label)
        value = _free_value(column, rows)
        # Symmetry codes and multiplicities are integers too, so other columns must look like flags.
        if value is not None and (named_as_flags or _looks_like_flags(column, rows)):
            how = "status f" if column.label == "status" else f"{column.label} = {value:g}"
            found.append(Flags(_renumbered(column, value), how))
    if named and not found:
        raise CrystalError(
            f"{named.label} does not divide the reflections into a free and a working set"
        )
    if len(found) > 1 and found[0].description == "status f":
        # The status knows only two sets, so the numbered flags stand in for it if they agree.
        status, numbered = found[:2]
        if np.array_equal(status.sets[rows] == 0, numbered.sets[rows] == 0):
            return status._replace(sets=numbered.sets)
    return found[0] if found else None


def _looks_like_flags(column: Column, rows: Mask) -> bool:
    """Whether a column's values count from 0, in two sets or in many of like size."""
    values, counts = np.unique(column.values[rows & (column.values >= 0)], return_counts=True)
    even = counts.size == 2 or counts.min() > counts.max() / 4
    return bool(even and values[0] == 0 and values[-1] == values.size - 1)
