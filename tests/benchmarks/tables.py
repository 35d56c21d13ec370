"""Write the book's tables of speeds from a benchmark's results: ``nox -s figures -- FILE``.

A table stands between ``<!-- DEVICE FAMILY... -->`` and ``<!-- end -->``. One whose families are
not all among the results is left as it is.
"""

import itertools
import json
import re
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "book/figures.md"
_BLOCK = re.compile(r"(<!-- (cuda|cpu) ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


def duration(seconds):
    unit, size = next(
        u for u in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= u[1] or u[1] < 1e-3
    )
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def ratio(row, value):
    return f"{100 * value:.3g}%" if row["reference"] == "copy" else f"{value:.3g}×"


def result(row):
    """How many times as fast we are, in bold if that misses the target."""
    value = row["reference_seconds"] / row["seconds"]
    return f"**{ratio(row, value)}**" if value < (row["target"] or 0) else ratio(row, value)


def target(row):
    return ratio(row, row["target"]) if row["target"] else ""


def title(work):
    return re.sub(r"\^(\d+)", lambda power: power[1].translate(_SUPERSCRIPTS), work)


def markdown(header, *lines):
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))


def listed(rows):
    """A line for each comparison."""
    lines = []
    for work, group in itertools.groupby(rows, lambda row: row["work"].removeprefix("CPU: ")):
        for k, row in enumerate(group):
            ours = ["", ""] if k else [title(work), duration(row["seconds"])]
            beside = f"{row['reference']}, {duration(row['reference_seconds'])}"
            lines.append([*ours, beside, result(row), target(row)])
    return markdown(["Work", "Ours", "Beside", "Ratio", "Target"], *lines)


def gridded(rows):
    """A line for each operator, and a column for each of its comparisons."""
    groups = [list(g) for _, g in itertools.groupby(rows, lambda row: row["work"].split(",")[0])]
    header = ["", "Ours", *(row["column"] for row in groups[0])]
    lines = [
        [g[0]["work"].split(",")[0], duration(g[0]["seconds"]), *map(result, g)] for g in groups
    ]
    return markdown(header, *lines, ["*Target*", "", *map(target, groups[0])])


def rewritten(page, rows):
    def block(found):
        families = found[3].split()
        own = [
            row
            for name in families
            for row in rows
            if (row["device"], row["family"]) == (found[2], name)
        ]
        if {row["family"] for row in own} != set(families):
            return found[0]
        grid, rest = ([row for row in own if bool(row["column"]) is has] for has in (True, False))
        tables = [write(part) for write, part in ((gridded, grid), (listed, rest)) if part]
        return "\n".join([found[1], *tables, found[4]])

    return _BLOCK.sub(block, page)


if __name__ == "__main__":
    results = [row for path in sys.argv[1:] for row in json.loads(Path(path).read_text())]
    before = PAGE.read_text(encoding="utf-8")
    if not results or (after := rewritten(before, results)) == before:
        raise SystemExit("no table has changed: name a file from nox -s bench -- --json FILE")
    PAGE.write_text(after, encoding="utf-8")
