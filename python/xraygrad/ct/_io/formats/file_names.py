"""What the names of image files say: their series, their order, and which are flats and darks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

#: Files whose names differ only in their numbers, under that name with * for each number.
Series: TypeAlias = dict[str, list[Path]]

_NUMBER = re.compile(r"((?:(?<![^_ /])-)?\d+(?:\.\d+)?)")
_UNIT = re.compile(r"[_ ]?([mun]?s(ec)?|ke?v|[mu]a|[mun]m)(?![a-z])", re.IGNORECASE)
KINDS = {
    "dark": re.compile(r"dark(s|field|fields|current|end|hst)?|drk|df|dc|di"),
    "flat": re.compile(r"(flat|white|bright)(s|field|fields)?|ref(s|hst)?|openbeam|ob|ff|io|bak"),
}
#: Words for what was computed from a flat or dark field, or with it.
_DERIVED = re.compile(
    r"sub(tract(ed|ion))?|corr?(ect(ed|ion))?|norm(ali[sz](ed|ation))?|removed|applied|divided"
    r"|fielded|mask(s|ed)?|std(d?ev)?|sigma|var(iance)?|bad|dead|hot|preview|thumb(nail)?s?"
    r"|rec(on|onstruction|onstructed)?"
)
_BEFORE = {"pre", "before", "start", "begin", "beginning", "initial"}
_AFTER = {"post", "after", "end", "final"}


def _values(numbers: Sequence[str]) -> list[list[float]]:
    """Read one number from each name. A dot marks decimals, or else a counter as in v1.10."""
    wholes, _, tails = zip(*(number.partition(".") for number in numbers), strict=True)
    unpadded = all(re.fullmatch(r"0|[1-9]\d*", tail) for tail in tails)
    uneven = len(set(map(len, tails))) > 1  # such decimals would have dropped their trailing zeros
    zeros = any(len(tail) > 1 and tail.endswith("0") for tail in tails)
    if unpadded and uneven and (zeros or len(set(wholes)) == 1):
        return [list(map(float, wholes)), list(map(float, tails))]
    return [list(map(float, numbers))]


def _is_counter(values: npt.NDArray[np.float64]) -> bool:
    """Return whether numbers are distinct and evenly spaced but for a few gaps, in any order."""
    step = np.diff(np.sort(values)).min()
    clock = step != 1 and values.max() < 60  # the seconds of a time stamp
    return bool(np.ptp(values) < 1.2 * len(values) * step) and not clock


def numbering(paths: Sequence[Path]) -> npt.NDArray[np.float64]:
    """Return the numbers that put two or more files of a series in order, (files, numbers)."""
    columns, unitless = [], []
    for found in zip(*(_NUMBER.finditer(path.as_posix()) for path in paths), strict=False):
        values = _values([number[0] for number in found])
        columns += values
        if not _UNIT.match(found[0].string, found[0].end()):
            unitless += values
    if len(set(zip(*unitless, strict=True))) == len(paths):  # an exposure time gives no order
        columns = unitless
    table = np.array(columns or [[0.0] * len(paths)])
    return next((column[None] for column in table if _is_counter(column)), table).T


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Sort the files of one series."""
    if len(paths := sorted(paths)) < 2:
        return paths
    return [paths[k] for k in np.lexsort(numbering(paths).T[::-1])]


def group(paths: Iterable[Path]) -> Series:
    """Group files into series, and put each in order."""
    series = defaultdict(list)
    for path in paths:
        series[_NUMBER.sub("*", path.with_suffix("").as_posix()).lower()].append(path)
    return {name: in_order(series[name]) for name in sorted(series)}


def _words(path: Path) -> Counter[str]:
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", path.with_suffix("").as_posix()).lower()
    name = re.sub(r"open\W?_?beam|\bi0\b|(?<=_)i0(?!\d)", " openbeam ", name)
    return Counter(re.findall("[a-z]+", name))


def _kind(words: Iterable[str]) -> str:
    named = (kind for kind, form in KINDS.items() if any(map(form.fullmatch, words)))
    return next(named, "views")


def _other_words(path: Path) -> set[str]:
    """Return the words that say neither what kind a field is nor when it was taken."""
    words = set(_words(path)) - _BEFORE - _AFTER - {"field", "fields", "image", "images"}
    return {word for word in words if _kind([word]) == "views"}


def classify(series: Series, sample: Path | None = None) -> dict[str, Series]:
    """Sort series into views, flats and darks, and leave out what was computed from them.

    Words that all the names share are ignored, and so are those of the file ``sample``.
    """
    words = {name: _words(paths[0]) for name, paths in series.items()}
    shared = next(iter(words.values()), Counter())
    for each in words.values():
        shared = shared & each
    kinds: dict[str, Series] = {kind: {} for kind in ("views", *KINDS)}
    for name, paths in series.items():
        words[name] -= _words(sample) if sample and _words(sample) <= words[name] else shared
        kinds[_kind(words[name])][name] = paths
    views = [[path.name for path in paths] for paths in kinds["views"].values()]
    views_words = {word for name in kinds["views"] for word in words[name]}
    for kind in KINDS:
        for name, paths in list(kinds[kind].items()):
            copy = len(paths) > 1 and [path.name for path in paths] in views
            derived = any(map(_DERIVED.fullmatch, set(words[name]) - views_words))
            if derived or (copy and _other_words(paths[0].parent / "0") - set(shared)):
                del kinds[kind][name]
    frames = {n: p for n, p in kinds["views"].items() if len(p) > 1 or "mask" not in words[n]}
    return kinds | {"views": frames or kinds["views"]}


def misnamed_views(series: Series) -> Path | None:
    """Among series all named like flats or darks, find the views of a sample such as white_oak."""
    named = [paths for paths in series.values() if _other_words(paths[0])]
    most = max(map(len, named), default=0)
    longest = [paths[0] for paths in named if len(paths) == most]
    return longest[0] if len(longest) == 1 else None


def taken_after(flat: Path, view: Path) -> bool | None:
    """Return whether a flat's name says that it followed the views, or None if it does not say."""
    words = set(_words(flat) - _words(view))
    before, after = bool(words & _BEFORE), bool(words & _AFTER)
    return None if before == after else after
