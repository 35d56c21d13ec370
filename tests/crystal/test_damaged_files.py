"""Seeded fuzzing of the crystallographic readers, and extreme values of the command's flags."""

import json
import os
import time

import numpy as np
import pytest

from fuzzing import garbled, scrambled
from xraygrad import crystal
from xraygrad._cli import main

pytestmark = pytest.mark.usefixtures("cpu", "quick_pictures")
TRIALS = int(os.environ.get("XRAYGRAD_TEST_STEPS", 60))


def fuzz(path, original, change, read):
    refused = 0
    for seed in range(TRIALS):
        path.write_bytes(change(original, np.random.default_rng(seed)))
        start = time.process_time()
        try:
            assert np.isfinite(read(path)).all()
        except crystal.CrystalError:
            refused += 1
        assert time.process_time() - start < 5
    assert 0 < refused < TRIALS


@pytest.mark.parametrize("part", ["header", "rows"])
def test_an_mtz_file(data, part, tmp_path):
    original = (data / "crystal/5e5z.mtz").read_bytes()
    header = original.index(b"VERS MTZ")
    places = np.r_[:24, header : len(original)] if part == "header" else np.r_[80:header]
    places = places[np.frombuffer(original, "u1")[places] != ord(" ")]
    fuzz(
        tmp_path / "a.mtz",
        original,
        lambda contents, rng: scrambled(contents, places, rng),
        lambda path: crystal.read_reflections(path).amplitudes,
    )


@pytest.mark.parametrize("suffix", ["pdb", "cif"])
def test_a_model(data, suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    crystal.write_model(crystal.read_model(data / "crystal/5e5z.pdb"), path)

    def read_and_write(path):
        crystal.write_model(model := crystal.read_model(path), tmp_path / "out.cif")
        return model.xyz

    fuzz(
        path,
        path.read_bytes(),
        lambda text, rng: garbled(text.decode(), rng).encode(),
        read_and_write,
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("flag", ["--weight={}", "--resolution={}", "--resolution=2:{}"])
def test_an_extreme_flag_gives_a_sound_model_or_one_line(data, monomers, flag, tmp_path, capsys):
    inputs = [str(data / f"crystal/5e5z.{suffix}") for suffix in ("pdb", "mtz")]
    command = ["refine", *inputs, f"--monomers={monomers}", "--cycles=1", f"-o{tmp_path}/out.pdb"]
    for value in ("0", "-1", "1e-320", "1e9", "1e30", "1e308", "1e999", "nan"):
        status = main([*command, flag.format(value)])
        assert len(capsys.readouterr().err.splitlines()) == status, value
        if status == 0:
            json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)
            assert np.abs(crystal.read_model(tmp_path / "out.pdb").xyz).max() < 100
