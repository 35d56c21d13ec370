"""What works, and what is said, when a library is not installed."""

import subprocess
import sys

import numpy as np
import pytest
import tifffile

pytestmark = pytest.mark.usefixtures("cpu")


def without(library, script, folder):
    script = f"import sys; sys.modules['{library}'] = None; import xraygrad as xg; {script}"
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, check=False)


def command(line):
    return f"from xraygrad._cli import main; sys.exit(main({line.split()}))"


@pytest.mark.parametrize(
    ("library", "script", "said"),
    [
        ("torch", "import xraygrad.torch", "needs torch: pip install 'xraygrad[torch]'"),
        ("jax", "import xraygrad.jax", "needs jax: pip install 'xraygrad[jax]'"),
        ("gemmi", "xg.Diffraction([[1, 0, 0]], [9] * 6, 1, ['C'])", "Diffraction needs gemmi"),
        (
            "gemmi",
            command("refine a.pdb a.mtz --monomers ."),
            "error: xraygrad.crystal needs gemmi",
        ),
    ],
    ids=["torch", "jax", "Diffraction", "refine"],
)
def test_a_missing_library_is_named(library, script, said, tmp_path):
    assert said in without(library, script, tmp_path).stderr


@pytest.mark.parametrize(("library", "ones"), [("torch", "torch.ones"), ("jax", "jax.numpy.ones")])
def test_pytorch_and_jax_do_not_need_gemmi(library, ones, tmp_path):
    pytest.importorskip(library)
    script = f"import {library}; from xraygrad.{library} import l1; x = {ones}(2)"
    ran = without("gemmi", f"{script}; print(float(l1(x, 4 * x)))", tmp_path)
    assert ran.stdout.splitlines()[-1:] == ["3.0"], ran.stderr


def test_only_hdf5_files_need_h5py(tmp_path):
    tifffile.imwrite(tmp_path / "views.tif", np.full((12, 2, 8), 0.5, "f4"))
    (tmp_path / "scan.h5").write_bytes(bytes(1024) + b"\x89HDF\r\n\x1a\n")
    refused = without("h5py", command("info scan.h5"), tmp_path)
    assert "error: an HDF5 scan needs h5py" in refused.stderr
    line = "reconstruct views.tif --logged --angles 0:180 --center 3.5 --method fbp --device cpu -o"
    refused = without("h5py", command(f"{line} out.h5"), tmp_path)
    assert "error: an HDF5 volume needs h5py" in refused.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["scan.h5", "views.tif"]
    assert without("h5py", command(f"{line} out.tif"), tmp_path).returncode == 0
    assert tifffile.imread(tmp_path / "out.tif").shape == (2, 8, 8)
