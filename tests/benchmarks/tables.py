"""Write the book's tables of speeds from a benchmark's results: ``nox -s figures -- FILE``.

A table stands between ``<!-- DEVICE FAMILY... -->`` and ``<!-- end -->``. One whose families are
not all among the results is left as it is. Each table's chart is then drawn from the page. With
no file, all the charts are drawn again.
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


def result(row):
    """How many times as fast we are."""
    value = row["reference_seconds"] / row["seconds"]
    return f"{100 * value:.3g}%" if row["reference"] == "copy" else f"{value:.3g}×"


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
            lines.append([*ours, beside, result(row)])
    return markdown(["Work", "Ours", "Beside", "Ratio"], *lines)


def gridded(rows):
    """A line for each operator, and a column for each of its comparisons."""
    groups = [list(g) for _, g in itertools.groupby(rows, lambda row: row["work"].split(",")[0])]
    header = ["", "Ours", *(row["column"] for row in groups[0])]
    lines = [
        [g[0]["work"].split(",")[0], duration(g[0]["seconds"]), *map(result, g)] for g in groups
    ]
    return markdown(header, *lines)


def chart_name(block):
    return f"charts/{block[2]}-{block[3].split()[0]}.png"


def comparisons(text):
    """Yield a label and a ratio for each comparison in some tables."""
    for table in re.findall(r"(?m)(?:^\|.*\n)+", text):
        header, _, *lines = (
            [cell.strip() for cell in line[1:-1].split("|")] for line in table.splitlines()
        )
        for work, _, *cells in lines:
            if work:
                name = work
            pairs = [cells] if header[2] == "Beside" else zip(header[2:], cells, strict=True)
            for beside, ratio in pairs:
                value = float(ratio[:-1]) / (100 if ratio[-1] == "%" else 1)
                peer = beside.rpartition(",")[0] if header[2] == "Beside" else beside
                yield f"{name}  |  {peer}", value


def draw(text, path):
    """Draw the ratios as bars on a logarithmic scale, which start from 1."""
    from matplotlib.figure import Figure

    labels, ratios = zip(*comparisons(text), strict=True)
    figure = Figure(figsize=(9, 0.8 + 0.2 * len(labels)), layout="constrained")
    axes, places = figure.subplots(), range(len(labels))
    colours = ["C0" if ratio >= 1 else "C1" for ratio in ratios]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.axvline(1, color="k", lw=0.8)
    axes.set(xscale="log", xlabel="our speed over the other's", ylim=(len(labels) - 0.4, -0.6))
    ticks = (0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_xlim(min(*ratios, 0.5) / 1.1, max(*ratios, 2) * 1.1)
    axes.set_yticks(places, labels, fontsize=8)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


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
        return "\n".join(
            [found[1], *tables, f"![The same ratios]({chart_name(found)})\n", found[4]]
        )

    return _BLOCK.sub(block, page)


if __name__ == "__main__":
    results = [row for path in sys.argv[1:] for row in json.loads(Path(path).read_text())]
    before = PAGE.read_text(encoding="utf-8")
    if (after := rewritten(before, results)) == before and sys.argv[1:]:
        raise SystemExit("no table has changed: name a file from nox -s bench -- --json FILE")
    PAGE.write_text(after, encoding="utf-8")
    for found in _BLOCK.finditer(after):
        if found[0] not in before or not sys.argv[1:]:
            draw(found[0], PAGE.parent / chart_name(found))
