"""Pickles that an earlier release wrote still load, and their objects still work.

The files in ``format-1`` were written at 6fd42f8, with the results that their objects gave then.
"""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import warp as wp
from scipy.ndimage import gaussian_filter

import xraygrad as xg
from xraygrad import ct

STORED = Path(__file__).with_name("format-1")


def load(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def test_geometries_project_as_they_did():
    stored = load("geometries")
    kinds = [type(geometry) for geometry, _ in stored["projections"]]
    assert kinds == [xg.ParallelBeam, xg.ConeBeam, xg.ConeVectors]
    for geometry, then in stored["projections"]:
        now = xg.project(wp.array(stored["volume"]), geometry).numpy()
        np.testing.assert_allclose(now, then, rtol=1e-5, atol=1e-6)


def test_scans_reconstruct_as_they_did_and_reconstructions_can_be_saved(tmp_path):
    for scan, then in load("scans"):
        assert (type(scan), type(then)) == (ct.Scan, ct.Reconstruction)
        assert ct.save(then, tmp_path / "volume.tif")[0].is_file()
        if then.report["method"] == "fbp":
            now = ct.reconstruct(scan, center=then.center, method="fbp")
            # The stored parallel beam has the ripple of Joseph's adjoint, which fbp does not.
            blur = (0, 0, 0) if scan.cone else (0, 1, 1)
            ours, stored = (gaussian_filter(result.volume, blur) for result in (now, then))
            assert np.linalg.norm(ours - stored) < 0.01 * np.linalg.norm(stored)
            assert now.pixel_size == then.pixel_size


def test_opened_scan_files_still_read_their_frames(monkeypatch):
    monkeypatch.chdir(STORED)
    for scan_file, counts, description in load("scan_files"):
        np.testing.assert_allclose(scan_file.read().counts, counts, rtol=1e-6)
        assert str(scan_file) == description


def test_crystallographic_objects():
    stored = load("crystal")
    now = xg.structure_factors(*map(wp.array, stored["atoms"]), stored["diffraction"])
    np.testing.assert_allclose(now.numpy(), stored["structure_factors"], atol=1e-10)
    assert stored["diffraction"].method == "direct"
    reflections = stored["reflections"]
    assert (len(reflections), reflections.space_group.number, reflections.cell.b) == (27, 4, 10)
    assert stored["cycle"].geometry.inverted == ["A/GLU 3/CA"]
    assert stored["term"].indices.tolist() == [[0, 1]]


def test_records_and_errors():
    *records, transmission_error, scan_error = load("records")
    assert records == [
        xg.TransmissionSpec("per-pixel", True, True, 128),
        xg.Guarantee(wp.float64, True, "exact"),
        xg.MinimizeResult([2.0, 1.0], 1, True, "done"),
        xg.Transmission(None, None, None, None),
    ]
    assert (type(transmission_error), type(scan_error)) == (xg.TransmissionError, ct.ScanError)


@pytest.mark.parametrize("package", ["", ".ct", ".crystal", ".torch", ".jax"])
def test_every_public_function_and_class(package):
    module = importlib.import_module(f"xraygrad{package}")
    for name, stored in load(f"names_in_xraygrad{package}").items():
        assert stored is getattr(module, name) is pickle.loads(pickle.dumps(stored))


def test_a_pickle_loads_before_xraygrad_is_imported(cpu):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['projections'][0][0])"
    stored = (STORED / "geometries.pickle").read_bytes()
    printed = subprocess.check_output([sys.executable, "-c", program], input=stored)
    assert printed.startswith(b"ParallelBeam(<12 angles>, 8, center=3.25")


def test_the_calls_in_a_saved_pytorch_program_still_run(device):
    """``torch.export.save`` stores an op's name and its form, so both must keep their meaning."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("xraygrad.torch")
    x = torch.tensor([3.0, 0.25], device=str(device))
    form = "delta==0.5 reduction='sum validate=False input=T target=T compiled=True"
    assert torch.ops.xraygrad.huber([x, 0 * x], None, form)[0] == 1.375 + 0.03125
