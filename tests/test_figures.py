import runpy
from pathlib import Path

tables = runpy.run_path(Path(__file__).parent / "benchmarks/tables.py")
rewritten = tables["rewritten"]


def row(work, seconds, reference, theirs, target, column=None):
    where = {"device": "cuda", "family": "losses", "column": column, "target": target}
    return where | {
        "work": work,
        "seconds": seconds,
        "reference": reference,
        "reference_seconds": theirs,
    }


def test_results_replace_their_own_tables_and_give_the_charts_ratios():
    kept = "<!-- cpu losses -->\nkept\n<!-- end -->\n"
    rows = [
        row("a, 2^26", 2e-4, "copy", 1.9e-4, 0.9, "Of a copy"),
        row("b, 2^16", 0.5, "peer", 0.85, 1.9),
    ]
    page = rewritten("<!-- cuda losses -->\nold\n<!-- end -->\n" + kept, rows)
    assert "| a | 200 µs | 95% |\n" in page
    assert "| b, 2¹⁶ | 500 ms | peer, 850 ms | 1.7× |\n" in page
    assert dict(tables["comparisons"](page)) == {"a  |  Of a copy": 0.95, "b, 2¹⁶  |  peer": 1.7}
    assert "old" not in page
    assert page.endswith(kept)
    assert rewritten(page, rows) == page
