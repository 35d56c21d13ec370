"""Lists of angles in text and CSV files, as editors and spreadsheets save them."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from xraygrad._util.text import decode
from xraygrad.ct._io.formats.file_names import in_order
from xraygrad.ct._io.formats.frames import Frames, Joined
from xraygrad.ct._io.formats.reader import ScanReader
from xraygrad.ct._io.formats.units import radians
from xraygrad.ct._scan import Floats, ScanError

_MAX_BYTES = 2**24
_VALUE = re.compile(
    r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(°|deg(?:rees?)?|rad(?:ians?)?)?", re.I
)
_UNIT = re.compile(r"°|(?<![a-z])(deg(?:rees?)?|rad(?:ians?)?)(?![a-z])", re.I)
_HEADING = re.compile(r"ang|theta|omega|phi|rot|tilt|winkel|deg|rad|°|θ", re.I)
_COUNTER = re.compile(r"index|idx|number|count|frame|step|\b(no|nr|id)\b", re.I)

_INDEX = re.compile(
    r"[\W_]*(file|frame|image|img|view|proj|projection)?[\W_]*(index|idx|number|num|no|nr|id)?\W*",
    re.I,
)
#: A line that starts or ends with a number, or has one between commas.
_DATA_LINE = re.compile(
    r"[\s\"'\[,]*[-+.]?\d|.*\d\s*$|[^#].*,[\s\"'“‘]*[-+]?[\d.]+(e[-+]?\d+)?(°|[\s\"'”’]*(,|$))",
    re.I,
)
_IMAGE_SUFFIX = re.compile(r"\.(tiff?|btf|png)$", re.I)


class _Row(NamedTuple):
    line: int
    cells: list[str]


def _text(path: Path) -> str:
    if not path.is_file():
        raise ScanError("no such file; give a list of angles, or a range such as 0:180")
    if path.stat().st_size > _MAX_BYTES or "\0" in (text := decode(path.read_bytes())):
        raise ScanError("this is not a text list; save it as CSV, in UTF-8")
    text = text.replace("º", "°").replace("−", "-").replace("\x1a", "")
    return unicodedata.normalize("NFKC", re.sub("[\ufeff\u200b]", "", text))


def _split(lines: list[str], delimiter: str) -> list[_Row]:
    rows = []
    for number, line in enumerate(lines, 1):
        line = re.sub(r"(?<=\d)\s+#.*|^\s*\[|\]\s*$", "", line)
        if delimiter == " ":
            line = " ".join(re.sub(r"(?<=\d)\s+(?=°|deg|rad)|\s+(?=[(\[])", "", line).split())
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        cells = [cell.strip().strip("'“”‘’") for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(_Row(number, cells))
    return rows


def _holds_numbers(row: _Row, labelled: bool) -> bool:
    """Tell a row of data from a title, which may hold numbers but does not start with one."""
    values = [bool(_VALUE.fullmatch(cell)) for cell in row.cells if cell]
    named = labelled or re.search(r"\d\.[a-z]+$", row.cells[0], re.I) is not None
    return not row.cells[0].startswith(("#", "%", "//")) and (any(values) if named else values[0])


def _commas_separate_cells(lines: list[str]) -> bool:
    """Return whether commas separate cells, rather than mark decimals."""
    numeric = [line.strip() for line in lines if _DATA_LINE.match(line)]
    numeric = numeric[len(numeric) // 4 :]  # past any title
    if not any("," in line for line in numeric):
        return False
    if any(re.search(r"\d\.\d|,\s|\"|,,|^,|,$|,[^\d]|[^\d],|\d,\d+,\d", line) for line in numeric):
        return True
    found = [re.fullmatch(r"\s*([-+]?\d+),(\d+)\s*", line) for line in lines]
    pairs = [pair.groups() for pair in found if pair]
    if len(pairs) < 2 or any(len(second) > 1 and second.startswith("0") for _, second in pairs):
        return False
    before = lines[: next(k for k, pair in enumerate(found) if pair)]
    heading = next((line for line in reversed(before) if line.strip()), "").split(",")
    if len(heading) == 2 and any(map(_COUNTER.search, heading)):
        return True
    steps = np.diff(np.sort(np.array(pairs, float), axis=0), axis=0)
    two_names = len(heading) == 2 and _HEADING.search(heading[0]) and not _UNIT.search(heading[1])
    if not two_names and not (steps[:, 1].any() and (steps == 1).all(axis=0).any()):
        return False
    raise ScanError(
        f"{','.join(pairs[1])!r} may be a decimal number, or an index and an angle: "
        "add a line such as 'index,angle', or write decimal points"
    )


def _table(text: str) -> tuple[list[_Row], list[_Row]]:
    """Split a text into its rows of words and its rows of numbers."""
    lines = text.splitlines()
    body = [line for line in lines if re.search(r"\d", line)]
    marks = (mark for mark in ";\t|" if 2 * sum(mark in line.strip() for line in body) > len(body))
    delimiter = next(marks, None) or ("," if _commas_separate_cells(lines) else " ")
    rows = _split(lines, delimiter)
    labelled = delimiter != " " or not any(_holds_numbers(row, False) for row in rows)
    numeric = [row for row in rows if _holds_numbers(row, labelled)]
    if not numeric:
        raise ScanError("there are no numbers in it")
    return [row for row in rows if not _holds_numbers(row, labelled)], numeric


def _parse(rows: list[_Row], column: int) -> tuple[Floats, str]:
    """Return a column's numbers, and the unit written after them."""
    values, unit = [], ""
    for line, cells in rows:
        cell = cells[column] if column < len(cells) else ""
        if not (found := _VALUE.fullmatch(cell)):
            raise ScanError(f"line {line} has {cell!r} where an angle should be")
        values.append(float(found[1].replace(",", ".")))
        unit = found[2] or unit
    return np.array(values), unit


def _column(heading: list[str], rows: list[_Row]) -> int:
    """Find the one column that can hold the angles."""
    found = [sum(bool(_VALUE.fullmatch(cell)) for cell in cells) for cells in _columns(rows)]
    columns = [k for k, numbers in enumerate(found) if 2 * numbers >= max(found)]
    if len(columns) > 1 and heading:
        named = [k for k in columns if k < len(heading) and _HEADING.search(heading[k])]
        columns = [k for k in named if not _COUNTER.search(heading[k])] or named or columns
    if len(columns) > 1:
        values = {k: _parse(rows, k)[0] for k in columns}
        columns = [k for k in columns if np.ptp(values[k])] or columns
        first = np.sort(values[columns[0]])
        if len(columns) > 1 and first[0] in (0, 1) and (np.diff(first) == 1).all():
            columns = columns[1:]
    if len(columns) != 1:
        raise ScanError(
            f"line {rows[len(rows) // 2].line} has {len(columns)} numbers that could be the angle: "
            "head the right column 'angle'"
        )
    return columns[0]


def _columns(rows: list[_Row]) -> list[tuple[str, ...]]:
    return list(itertools.zip_longest(*(row.cells for row in rows), fillvalue=""))


def _stem(name: str) -> str:
    return _IMAGE_SUFFIX.sub("", PureWindowsPath(name).name).casefold()


def _by_file(rows: list[_Row], counts: Frames) -> list[_Row] | None:
    """Return each view's row, if a column names the views' files. It may name other files too."""
    files = list(map(_stem, counts.names())) if isinstance(counts, Joined) else []
    for cells in _columns(rows):
        if _VALUE.fullmatch(cells[0]):
            continue
        times = Counter(stems := list(map(_stem, cells)))
        if len(set(files)) == counts.shape[0] and all(times[file] == 1 for file in files):
            named = dict(zip(stems, rows, strict=True))
            return [named[file] for file in files]
        if len(rows) == counts.shape[0] and all(map(_IMAGE_SUFFIX.search, cells)):
            paths = [Path(*PureWindowsPath(cell).parts) for cell in cells]
            if in_order(paths) != paths or 1 < len(times) < len(rows) == len(set(files)):
                raise ScanError(
                    "its file names are not those of the views, one each, nor are they in order: "
                    "correct them, or delete their column"
                )
    return None


def _by_index(heading: list[str], rows: list[_Row], angle: int) -> list[_Row]:
    """Put the rows in the order of a column that numbers the views, if there is one."""
    orders = set()
    for k, cells in enumerate(_columns(rows)):
        if k == angle or not all(map(_VALUE.fullmatch, cells)):
            continue
        if not all(map(float.is_integer, numbers := _parse(rows, k)[0].tolist())):
            continue
        distinct, shuffled = len(set(numbers)) == len(rows), numbers != sorted(numbers)
        if k < len(heading) and heading[k] and _INDEX.fullmatch(heading[k]):
            if shuffled and not distinct:
                raise ScanError(f"its column {heading[k]!r} is out of order, and repeats a number")
        elif k > 0 or not shuffled or max(numbers) - min(numbers) >= len(rows):
            continue  # with no such heading, only a first column of shuffled numbers counts
        if distinct:
            orders.add(tuple(np.argsort(numbers)))
    if len(orders) > 1:
        raise ScanError("two of its columns number the views, in different orders: delete one")
    return [rows[k] for k in orders.pop()] if orders else rows


def _angles(text: str, counts: Frames) -> tuple[Floats, str]:
    views = counts.shape[0]
    words, rows = _table(text)
    titles = [row for row in words if row.line < rows[0].line]
    cells = [_Row(row.line, [cell]) for row in rows for cell in row.cells if cell]
    if len(rows) != views and len(cells) == views and all(_VALUE.fullmatch(c[1][0]) for c in cells):
        if len(rows[0].cells) == 2 and len(rows) > 1:
            raise ScanError(f"it has {len(rows)} lines of two numbers, but there are {views} views")
        rows = cells  # several to a line
    width, heading = len(rows[len(rows) // 2].cells), titles[-1].cells if titles else []
    heading = heading[1:] if heading[:1] == ["#"] and len(heading) > width else heading
    if width == 1 and heading and _COUNTER.fullmatch(heading[0].split(",")[0]):
        raise ScanError(f"its only column of numbers is headed {heading[0]!r}, not 'angle'")
    heading = heading if len(heading) == width else []
    named = _by_file(rows, counts)
    column = _column(heading, named or rows)
    values, unit = _parse(named or _by_index(heading, rows, column), column)
    if len(values) != views:
        skipped = [row for row in words if row.line > rows[0].line][:1] or titles[-1:]
        raise ScanError(
            f"it lists {len(values)} angles, in lines {rows[0].line} to {rows[-1].line}, "
            f"but there are {views} views"
            + "".join(f"; line {line}, {' '.join(cells)!r}, is not one" for line, cells in skipped)
        )
    title = " ".join(cell for row in titles for cell in row.cells)
    nearest = heading[column] if width > 1 and heading else title
    stated = {found[0].lower()[:3].replace("°", "deg") for found in _UNIT.finditer(nearest)}
    return values, unit.lower() or (stated.pop() if len(stated) == 1 else "")


def read_table(path: Path) -> Floats:
    """Return the angles in a scanner's table, whose rows may be written ``2: 0.115``."""
    text = re.sub(r"(?m)^(\s*\d+):", r"\1 ", _text(path))
    words, rows = _table(text)
    title = next((row for row in reversed(words) if "angle" in str(row.cells).lower()), _Row(0, []))
    if not (rows := [row for row in rows if row.line > title.line]):
        raise ScanError("there are no angles in it")
    heading = title.cells if len(title.cells) == len(rows[0].cells) else []
    column = _column(heading, rows)
    return _parse(_by_index(heading, rows, column), column)[0]


def lists_angles(path: Path, counts: Frames) -> bool:
    """Return whether a file gives one angle for each of these frames."""
    try:
        _angles(_text(path), counts)
    except (ScanError, csv.Error):
        return False
    return True


def read_angles(path: Path, reader: ScanReader) -> Floats:
    """Return one angle in radians for each view of a scan."""
    reader.files.add(path)
    try:
        values, unit = _angles(_text(path), reader.counts)
    except (ScanError, csv.Error) as refusal:
        raise ScanError(f"{path.name}: {refusal}") from None
    return radians(values, unit, path.name, reader.notes)
