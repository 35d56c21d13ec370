import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile

from scan_files import write
from xraygrad import ct
from xraygrad._cli import main

OUTPUTS = ["reconstruction.json", "reconstruction.png", "reconstruction.tif"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def snapshot():
    return {path.name: path.is_dir() or path.read_bytes() for path in Path().iterdir()}


def test_with_no_scan_it_simulates_one_and_says_so(capsys):
    assert main(["reconstruct", "--slices", "1:2", "--size", "171", "--iterations", "40"]) == 0
    printed = capsys.readouterr().out
    report = json.loads(Path("reconstruction.json").read_text())
    assert "simulated" in printed
    assert f"{report['error']:.2%}" in printed
    assert report["error"] < 0.1
    assert sorted(snapshot()) == OUTPUTS
    assert Path("reconstruction.png").read_bytes().startswith(b"\x89PNG")


def test_the_whole_phantom_is_within_its_bound():
    assert main(["reconstruct"]) == 0
    assert json.loads(Path("reconstruction.json").read_text())["error"] <= 0.035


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
        ("empty", "holds no TIFF files"),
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
        ("scan.h5 -o out.npy", "must end in .tif"),
        ("scan.h5 -o scan.h5", "would overwrite the scan"),
        ("scan.h5 --bin 0", "bin=0"),
        ("scan.h5 --bin 33", "more than the detector's 32 columns"),
        ("scan.h5 --slab 0", "slab=0"),
        ("scan.h5 --workers 0", "workers=0"),
        ("scan.h5 --workers 2 --scheduler tcp://127.0.0.1:1", "not both"),
        ("scan.h5 --pixel-size 3furlongs", "not a positive length"),
        ("scan.h5 --angles absent.txt", "absent.txt: no such file"),
        ("scan.h5 --flat absent.tif", "--flat absent.tif: no such file"),
        ("scan.h5 --logged --dark 3", "take no flat or dark"),
        ("--angles 0:180", "--angles needs a SCAN"),
    ],
)
def test_a_fault_gets_one_line_and_leaves_earlier_output_alone(arguments, message, capsys):
    Path("truncated.h5").write_bytes(Path(write("scan.h5")).read_bytes()[:3000])
    write("flatless.h5", data_white=None)
    Path("empty").mkdir()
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
    shutil.rmtree("reconstruction.tif.partial")
    assert snapshot() == before


def test_info_says_what_was_understood(capsys):
    assert main(["info", write("scan.h5"), "--angles", "-90:90", "--pixel-size", "650nm"]) == 0
    printed = capsys.readouterr().out
    for fact in ("Data Exchange", "24 of 3 × 32 pixels, uint16", "-90° to 82.5°", "0.00065 mm"):
        assert fact in printed


@pytest.mark.parametrize("method", ["fit", "fbp"])
@pytest.mark.parametrize(("views", "binning"), [(90, 1), (360, 1), (90, 2)])
def test_a_disc_reads_its_attenuation_per_millimetre(method, views, binning):
    u = (np.arange(64) - 30.2) * 0.5
    counts = 1e4 * np.exp(-0.02 * 2 * np.sqrt(np.maximum(100 - u**2, 0)))
    flat, theta = np.full((2, 64), 1e4), np.linspace(0, 180, views, endpoint=False)
    write("a.h5", data=np.tile(counts, (views, 2, 1)), data_white=flat, data_dark=None, theta=theta)
    options = f"--method {method} --bin {binning} --pixel-size 0.5 -o out.h5"
    assert main(["reconstruct", "a.h5", *options.split()]) == 0
    with h5py.File("out.h5") as file:
        assert file.attrs["format"] == 1
        assert dict(file["volume"].attrs) == {"unit": "1/mm", "voxel_size": 0.5 * binning}
        image = file["volume"][0]
    radius = 0.5 * binning * np.hypot(*(np.indices(image.shape) - (len(image) - 1) / 2))
    assert image[radius < 7.5].mean() == pytest.approx(0.02, rel=0.02)
    assert image[radius < 2].mean() == pytest.approx(0.02, rel=0.02)
    assert json.loads(Path("out.json").read_text())["center"] == pytest.approx(30.2, abs=0.1)


def test_save_scales_by_the_pixel_size_and_says_so():
    result = ct.reconstruct(ct.open_scan(write("a.h5"), pixel_size="5um").read(), method="fbp")
    ct.save(result, "out.tif")
    with tifffile.TiffFile("out.tif") as file:
        np.testing.assert_allclose(file.asarray(), result.volume * 200, rtol=1e-6)
        assert file.shaped_metadata[0]["unit"] == "1/mm"
        assert file.pages[0].resolution == pytest.approx((2000, 2000))
    assert json.loads(Path("out.json").read_text())["unit"] == "1/mm"
