import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from exchange_files import write

from xraygrad import ct
from xraygrad._cli import main

OUTPUTS = ["reconstruction.json", "reconstruction.png", "reconstruction.tif"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def snapshot():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_with_no_scan_it_simulates_one_and_says_so(capsys):
    assert main(["reconstruct", "--slices", "1:2", "--size", "171", "--iterations", "40"]) == 0
    printed = capsys.readouterr().out
    report = json.loads(Path("reconstruction.json").read_text())
    assert "simulated" in printed
    assert f"{report['error']:.2%}" in printed
    assert report["error"] < 0.1
    assert sorted(snapshot()) == OUTPUTS
    assert Path("reconstruction.png").read_bytes().startswith(b"\x89PNG")


def test_it_writes_what_python_computes_with_the_same_bits_every_run():
    scan = write("scan.h5")
    runs = []
    for _ in range(2):
        assert main(["reconstruct", scan, "--center", "16", "--tv", "2", "--iterations", "9"]) == 0
        runs.append(snapshot())
    assert runs[0] == runs[1]
    volume = tifffile.imread("reconstruction.tif")
    expected = ct.reconstruct(ct.read_scan(scan), center=16, tv=2, iterations=9).volume
    assert (volume.dtype, volume.shape) == (np.float32, (3, 32, 32))
    assert np.array_equal(volume, expected)
    assert json.loads(runs[0]["reconstruction.json"])["center"] == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.h5", "absent.h5: no such file"),
        (".", "is a folder"),
        ("reconstruction.json", "not an HDF5 file"),
        ("truncated.h5", "truncated"),
        ("flatless.h5", "no dataset exchange/data_white"),
        ("scan.h5 --device cuda:99", "cuda:99"),
        ("scan.h5 --slices 2:9", "outside the scan's rows, 0:3"),
        ("scan.h5 --slices 2", "is not A:B"),
        ("scan.h5 --size 0", "size=0"),
        ("scan.h5 --size 900000", "take fewer slices"),
        ("scan.h5 --iterations -1", "iterations=-1"),
        ("scan.h5 --tv nan", "tv=nan"),
        ("scan.h5 --center 99", "must lie on the detector"),
        ("scan.h5 -o absent/out.tif", "does not exist"),
        ("scan.h5 -o scan.h5", "must end in .tif"),
    ],
)
def test_a_fault_gets_one_line_and_leaves_earlier_output_alone(arguments, message, capsys):
    Path("truncated.h5").write_bytes(Path(write("scan.h5")).read_bytes()[:3000])
    write("flatless.h5", data_white=None)
    for name in OUTPUTS:
        Path(name).write_text("earlier")
    before = snapshot()
    try:
        status = main(["reconstruct", *arguments.split()])
    except SystemExit as stop:
        status = stop.code
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert status != 0
    assert line.startswith("xraygrad: error: ")
    assert message in line
    assert snapshot() == before


def test_warps_own_remarks_do_not_bury_the_error():
    program = "import sys, xraygrad._cli as cli; sys.exit(cli.main())"
    command = [sys.executable, "-c", program, "reconstruct", "--device", "cuda"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=hidden)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert "no CUDA device is available" in done.stderr


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_while_writing_leaves_earlier_output_alone(failure, monkeypatch):
    def fail(*_, **__):
        raise failure

    write("scan.h5")
    Path("reconstruction.tif").write_text("earlier")
    before = snapshot()
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fail)
    assert main(["reconstruct", "scan.h5", "--iterations", "1"]) != 0
    assert snapshot() == before
