import json

import numpy as np
import pytest

from scan_files import write
from specimens import Specimen, counted, half_turn, scan_of
from xraygrad import ct
from xraygrad._cli import main

pytestmark = pytest.mark.usefixtures("quick_pictures")

ANGLES = half_turn(120)


@pytest.mark.parametrize("method", ["fit", "fbp"])
@pytest.mark.parametrize("photons", [40, 3e3, 1e8])
def test_a_good_scan_gets_no_warning_and_its_noise_is_measured(photons, method):
    depth = Specimen.random(80, 1).line_integrals(ANGLES)
    scan = scan_of(counted(np.exp(-depth), photons), ANGLES, photons)
    report = ct.reconstruct(scan, method=method).report
    assert report["verdict"] is None
    noise = np.linalg.norm(scan.line_integrals() - depth) / np.linalg.norm(scan.line_integrals())
    assert report["relative_noise"] == pytest.approx(noise, rel=0.15, abs=0.01)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--angles=0:360", "--angles"),
        ("--center=28", "--center"),
        ("--size=36", "leave out --size"),
    ],
)
def test_a_model_that_does_not_fit_is_named_last(flag, cause, tmp_path, capsys):
    counts = counted(Specimen.random(80, 2).transmission(ANGLES), 2e4)
    path = write(tmp_path / "a.h5", data=counts, theta=np.degrees(ANGLES), data_dark=None)
    assert main(["reconstruct", str(path), "-o", str(tmp_path / "a.tif"), "--flat=2e4", flag]) == 0
    verdict = json.loads((tmp_path / "a.json").read_text())["verdict"]
    assert capsys.readouterr().out.splitlines()[-1] == f"Warning: {verdict}"
    assert "far above the noise" in verdict
    assert cause in verdict
