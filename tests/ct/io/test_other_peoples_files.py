"""A reconstruction never destroys a file that xraygrad did not write."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from matplotlib.figure import Figure

from scan_files import contents, write, write_tiffs
from xraygrad import ct
from xraygrad._cli import main

pytestmark = pytest.mark.usefixtures("quick_pictures")

QUICK = {"method": "fbp", "instrument": False}


@pytest.fixture(autouse=True)
def folder(cpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a.h5")


def snapshot():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def by_command(output, scan="a.h5", **given):
    flags = [f"--{name}={value}" for name, value in given.items()]
    return main(["reconstruct", scan, "-o", output, "--method=fbp", "--no-instrument", *flags])


def in_slabs(output, scan="a.h5", **given):
    ct.reconstruct_to(output, ct.open_scan(scan, **given), **QUICK)


def from_memory(output, scan="a.h5", **given):
    ct.reconstruct_to(output, ct.open_scan(scan, **given).read(bin=2), **QUICK)


def by_saving(output, scan="a.h5", **given):
    ct.save(ct.reconstruct(ct.open_scan(scan, **given).read(), **QUICK), output)


@pytest.mark.parametrize("run", [by_command, by_saving])
@pytest.mark.parametrize("output", ["b.h5", "b.tif"])
def test_other_files_are_backed_up_once_and_our_own_are_replaced(run, output, capsys):
    write("b.h5")
    tifffile.imwrite("b.tif", np.ones((4, 4), "f4"))
    Path("b.json").write_text('{"format": 1, "beamline": "I12"}')
    Figure().savefig("b.png")
    before, names = snapshot(), [output, "b.png", "b.json"]
    run(output)
    printed, after = capsys.readouterr().out, snapshot()
    assert set(after) - set(before) == {f"{name}.backup-1" for name in names}
    for name in names:
        assert after[f"{name}.backup-1"] == before[name] != after[name]
        assert f"moved to {name}.backup-1" in printed
    run(output)
    assert snapshot() == after
    assert "moved" not in capsys.readouterr().out


@pytest.mark.parametrize(("inches", "seconds"), [((6, 4), 0), ((15, 4.3), 10), ((15, 4.3), -100)])
def test_a_users_own_plot_beside_our_report_is_kept(inches, seconds):
    in_slabs("b.tif")
    Figure(figsize=inches).savefig("b.png", dpi=100)
    os.utime("b.png", (Path("b.json").stat().st_mtime + seconds,) * 2)
    plot = Path("b.png").read_bytes()
    in_slabs("b.tif")
    assert [path.read_bytes() for path in Path().glob("*.backup-*")] == [plot]


def test_our_volume_is_kept_once_a_user_has_added_to_it():
    in_slabs("b.h5")
    with h5py.File("b.h5", "a") as file:
        file["labels"] = [1, 2]
    in_slabs("b.h5")
    with h5py.File("b.h5.backup-1") as file:
        assert list(file) == ["labels", "volume"]


def angle_list(name):
    np.savetxt(name, contents()["theta"])
    return name


def linked(name, dataset):
    """A scan that takes one dataset from a.h5."""
    with h5py.File(write(name, **{dataset: None}), "a") as file:
        file[f"exchange/{dataset}"] = h5py.ExternalLink("a.h5", f"exchange/{dataset}")
    return name


def only_links(name):
    with h5py.File(name, "w") as file:
        for dataset in contents():
            file[f"exchange/{dataset}"] = h5py.ExternalLink("a.h5", f"exchange/{dataset}")
    return name


def alias(link, source, name):
    link(source, name)
    return name


def tiffs():
    return str(write_tiffs(Path("t"), contents()))


def a_link_to_a_folders_angles():
    scan = tiffs()
    os.link("t/angles.txt", "b.json")
    return "b.tif", {"scan": scan}


#: For each case, the output and the keywords that make it an input too.
INPUTS = {
    "the scan": lambda: ("a.h5", {}),
    "a symbolic link": lambda: (alias(os.symlink, "a.h5", "b.h5"), {}),
    "a hard link": lambda: (alias(os.link, "a.h5", "b.h5"), {}),
    "a link as the picture": lambda: ("b.tif", {"scan": alias(os.link, "a.h5", "b.png")}),
    "--angles": lambda: ("b.tif", {"angles": angle_list("b.json")}),
    "--flat": lambda: ("b.h5", {"flat": write("b.h5")}),
    "--dark": lambda: ("b.h5", {"dark": only_links("b.h5")}),
    "a file of links": lambda: ("b.h5", {"scan": only_links("b.h5")}),
    "linked frames": lambda: ("a.h5", {"scan": linked("b.h5", "data")}),
    "linked angles": lambda: ("a.h5", {"scan": linked("b.h5", "theta")}),
    "a view in a folder": lambda: ("t/proj_7.tif", {"scan": tiffs()}),
    "a dark in a folder": lambda: ("t/dark_1.tif", {"scan": tiffs()}),
    "a folder's angles": a_link_to_a_folders_angles,
}


@pytest.mark.parametrize("run", [in_slabs, from_memory, by_saving])
@pytest.mark.parametrize("case", INPUTS)
def test_an_input_is_refused_as_a_destination(case, run):
    output, given = INPUTS[case]()
    before = snapshot()
    with pytest.raises(ct.ScanError, match="would overwrite"):
        run(output, **given)
    assert snapshot() == before


def test_the_command_refuses_its_angles_before_any_work(monkeypatch, capsys):
    monkeypatch.delattr("xraygrad.ct._schedule.job.Job.survey")
    assert by_command("scan.tif", angles=angle_list("scan.json")) == 1
    assert "scan.json: the output would overwrite" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["a.h5", "scan.json"]


@pytest.mark.parametrize("run", [in_slabs, by_saving])
@pytest.mark.parametrize("name", ["b.tif", "b.png", "b.json"])
def test_a_read_only_file_is_refused_even_if_it_is_ours(name, run):
    in_slabs("b.tif")
    Path(name).chmod(0o444)
    before = snapshot()
    with pytest.raises(ct.ScanError, match=f"{name} is read-only"):
        run("b.tif")
    assert snapshot() == before


def test_a_file_with_the_checkpoints_name_is_backed_up():
    Path("b.h5.partial").write_text("half a download")
    in_slabs("b.h5")
    assert Path("b.h5.partial.backup-1").read_text() == "half a download"


@pytest.mark.parametrize("name", ["volume.h5", "plan.json", "plan.txt"])
def test_a_folder_with_the_checkpoints_name_is_left_alone(name):
    os.mkdir("b.h5.partial")
    shutil.copy("a.h5", f"b.h5.partial/{name}")
    before = snapshot()
    with pytest.raises(ct.ScanError, match="has no readable plan"):
        in_slabs("b.h5")
    assert snapshot() == before


def test_a_scan_in_the_checkpoints_place_is_refused():
    os.mkdir("b.h5.partial")
    Path("b.h5.partial/lock").touch()
    with pytest.raises(ct.ScanError, match="holds the scan"):
        in_slabs("b.h5", write("b.h5.partial/volume.h5"))
    with pytest.raises(ct.ScanError, match="would overwrite"):
        in_slabs("c.h5", write("c.h5.partial"))


def test_a_file_put_in_the_checkpoint_during_a_run_is_kept():
    def take_notes(*_):
        Path("b.tif.partial/notes.txt").write_text("mine")

    ct.reconstruct_to("b.tif", ct.open_scan("a.h5"), progress=take_notes, **QUICK)
    assert Path("b.tif.partial.backup-1/notes.txt").read_text() == "mine"
    assert not Path("b.tif.partial").exists()
