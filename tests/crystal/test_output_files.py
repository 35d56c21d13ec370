"""A refinement never destroys a file that xraygrad did not write."""

import gzip
import json
import os
import re
import shutil
from pathlib import Path

import gemmi
import numpy as np
import pytest

from xraygrad import crystal
from xraygrad._cli import main

pytestmark = pytest.mark.usefixtures("quick_pictures")


@pytest.fixture(autouse=True)
def folder(cpu, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CLIBD_MON", raising=False)
    for name, source in {"x.pdb": "5e5z.pdb", "x.mtz": "5e5z.mtz", "data.mtz": "5e5z.mtz"}.items():
        shutil.copyfile(data / "crystal" / source, name)


def snapshot():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def backups():
    return {name: held for name, held in snapshot().items() if ".backup-" in name}


def refine(*flags):
    return main(["refine", "x.pdb", "data.mtz", "--cycles=0", "--device=cpu", *flags])


def test_measurements_beside_the_output_are_backed_up_once(capsys):
    for name in ("x.cif", "x.png", "x.json"):
        Path(name).write_text(f"my own {name}")
    before = snapshot()
    assert refine("-o", "x.cif") == refine("-o", "x.cif") == 0
    names = ("x.cif", "x.mtz", "x.png", "x.json")
    assert backups() == {f"{name}.backup-1": before[name] for name in names}
    assert capsys.readouterr().out.count("so it was moved to") == 4


def test_our_own_results_are_replaced_whichever_format_came_last():
    assert [refine("-o", name) for name in ("y.pdb", "y.cif", "y.cif.gz") * 2] == [0] * 6
    assert not backups()


@pytest.mark.parametrize("name", ["y.pdb", "y.cif", "y.cif.gz"])
@pytest.mark.parametrize("edited", [False, True])
def test_an_unsigned_model_is_ours_if_it_came_with_its_unsigned_report(name, edited):
    assert refine("-o", name) == 0
    opener = gzip.open if name.endswith(".gz") else open
    with opener(name, "rt") as file:
        text = re.sub(".*WRITTEN BY XRAYGRAD.*\n", "", file.read())
    with opener(name, "wt") as file:
        file.write(text)
    report = json.loads(Path("y.json").read_text())
    del report["signed"]
    Path("y.json").write_text(json.dumps(report, indent=2))
    if edited:
        os.utime(name, (Path("y.json").stat().st_mtime + 30,) * 2)
    assert refine("-o", name) == 0
    assert list(backups()) == ([f"{name}.backup-1"] if edited else [])


@pytest.mark.parametrize(
    ("change", "kept"), [({}, False), ({"history": ["From CAD"]}, True), ({"title": "mine"}, True)]
)
def test_an_unsigned_mtz_is_ours_if_it_has_our_title_and_columns_and_no_history(change, kept):
    mtz = gemmi.Mtz(with_base=True)
    mtz.title, mtz.spacegroup = "xraygrad refine", gemmi.SpaceGroup("P 1")
    labels = [
        "FreeR_flag",
        "FP",
        "SIGFP",
        "FC_ALL",
        "PHIC_ALL",
        "FWT",
        "PHWT",
        "DELFWT",
        "PHDELWT",
        "FOM",
    ]
    for label, kind in zip(labels, "IFQFPFPFPW", strict=True):
        mtz.add_column(label, kind)
    mtz.set_data(np.ones((1, 13), "f4"))
    for name, value in change.items():
        setattr(mtz, name, value)
    mtz.write_to_file("y.mtz")
    assert refine("-o", "y.pdb") == 0
    assert list(backups()) == (["y.mtz.backup-1"] if kept else [])


def test_an_unsigned_model_as_gemmi_formats_it_is_ours_beside_an_unsigned_report():
    structure = gemmi.read_structure("x.pdb")
    for name, text in (
        ("y.pdb", structure.make_pdb_string()),
        ("y.cif", structure.make_mmcif_document().as_string()),
    ):
        Path(name).write_text(text)
        Path("y.json").write_text(json.dumps({"format": 1, "xraygrad": "0.1.0"}, indent=2))
        assert refine("-o", name) == 0
    assert not backups()


def test_our_mtz_with_one_flag_changed_is_kept():
    assert refine("-o", "y.pdb") == 0
    mtz = gemmi.read_mtz_file("y.mtz")
    mtz.column_with_label("FreeR_flag").array[0] = 7
    mtz.write_to_file("y.mtz")
    assert refine("-o", "y.pdb") == 0
    assert list(backups()) == ["y.mtz.backup-1"]


def test_a_model_that_gemmi_wrote_beside_our_report_is_kept():
    gemmi.read_structure("x.pdb").make_mmcif_document().write_file("y.cif")
    assert refine("-o", "y.pdb") == refine("-o", "y.cif") == 0
    assert list(backups()) == ["y.cif.backup-1"]


def test_results_that_were_edited_are_kept():
    assert refine("-o", "y.pdb") == 0
    Path("y.pdb").write_text(Path("y.pdb").read_text().replace("HOH", "DOD"))
    mtz = gemmi.read_mtz_file("y.mtz")
    mtz.add_column("ANOM", "F")
    mtz.write_to_file("y.mtz")
    before = snapshot()
    assert refine("-o", "y.pdb") == 0
    assert backups() == {f"{name}.backup-1": before[name] for name in ("y.pdb", "y.mtz")}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o x.pdb", "x.pdb: the output would overwrite"),
        ("-o data.cif", "data.mtz: the output would overwrite"),
        ("-o link.pdb", "link.mtz: the output would overwrite"),
        ("-o ligand.cif --ligand ligand.cif", "ligand.cif: the output would overwrite"),
        ("-o library/l/LEU.cif --monomers library", "LEU.cif: the output would overwrite"),
        ("-o locked.pdb", "locked.json is read-only"),
    ],
)
def test_an_input_or_a_read_only_file_is_refused_before_any_work(
    flags, message, capsys, monkeypatch
):
    monkeypatch.delattr(crystal, "refine")
    os.symlink("data.mtz", "link.mtz")
    os.makedirs("library/l")
    for name in ("ligand.cif", "library/l/LEU.cif", "locked.json"):
        Path(name).write_text("mine")
    Path("locked.json").chmod(0o444)
    before = snapshot()
    assert refine(*flags.split()) == 1
    assert message in capsys.readouterr().err
    assert snapshot() == before


def test_saving_from_python_keeps_what_was_there():
    before = snapshot()
    model, data = crystal.read_model("x.pdb"), crystal.read_reflections("data.mtz")
    crystal.save(crystal.refine(model, data, None, cycles=0), "x.cif")
    assert backups() == {"x.mtz.backup-1": before["x.mtz"]}


@pytest.mark.parametrize("name", ["x.pdb", "x.cif", "x.pdb.gz"])
def test_a_model_rewritten_in_place_is_backed_up_once_and_signed_once(name):
    model = crystal.read_model("x.pdb")
    Path(name).write_text("mine")
    for _ in range(3):
        crystal.write_model(model.moved(model.xyz + 1), name)
        model = crystal.read_model(name)
    assert backups() == {f"{name}.backup-1": b"mine"}
    assert sum("XRAYGRAD" in line for line in model.structure.raw_remarks) == ("pdb" in name)
    Path(name).chmod(0o444)
    with pytest.raises(crystal.CrystalError, match="is read-only"):
        crystal.write_model(model, name)
