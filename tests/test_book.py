"""The book's examples run, and check their own results."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "book/examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_runs_and_reports(example, tmp_path, monkeypatch, capsys, request):
    if "XRAYGRAD_DATA" in example.read_text(encoding="utf-8"):
        request.getfixturevalue("data")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def test_the_readmes_program_runs_as_it_stands(capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    (program,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(program, {})
    assert float(capsys.readouterr().out.split("% from the truth")[0].split()[-1]) < 2


def test_the_generated_kernel_is_shown_as_it_is_today(capsys, cpu):
    book = EXAMPLES[0].parents[1]
    runpy.run_path(str(book / "examples/generated_kernel.py"))
    assert capsys.readouterr().out == (book / "generated_kernel.txt").read_text(encoding="utf-8")
