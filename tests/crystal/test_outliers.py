"""Outlying amplitudes, wild indices, and MTZ headers that claim too much."""

import dataclasses
import re
import struct

import gemmi
import numpy as np
import pytest

from reflection_files import HKL, MEASURED, cif_of, mtz_of, read, sorted_indices
from xraygrad import crystal

REAL = [
    "5e5z.mtz",
    "4hg7-sf.cif.gz",
    *(f"{n}.mtz.gz" for n in ["1g8a", "1ehz", "5d5w", "2r4r", "2h6o"]),
]
CELL, GROUP = gemmi.UnitCell(50, 60, 70, 90, 105, 90), gemmi.SpaceGroup("P 21")
MANY = sorted_indices(CELL, GROUP, 2.2)


def wilson(anisotropy=0, copies=1, shift=(0, 0, 0), seed=0):
    """Amplitudes of a crystal with a higher B along a*, and copies that a translation relates."""
    rng, operations = np.random.default_rng(seed), GROUP.operations()
    real, imaginary = rng.normal(size=(2, len(MANY)))
    sizes = np.where(operations.centric_flag_array(MANY), 2**0.5 * real, np.hypot(real, imaginary))
    vectors = MANY @ np.array(CELL.frac.mat.tolist())
    falloff = np.exp(-(vectors**2) @ [20 + anisotropy, 20, 20] / 4)
    fringes = np.exp(2j * np.pi * np.outer(MANY @ shift, range(copies))).sum(axis=1)
    epsilon = operations.epsilon_factor_without_centering_array(MANY)
    return 100 * np.abs(sizes) * falloff * np.sqrt(epsilon * (np.abs(fringes) ** 2 + 0.02))


CRYSTALS = {
    "plain": {},
    "anisotropic": {"anisotropy": 100},
    "two copies": {"copies": 2, "shift": (0.5, 0, 0.5)},
    "four copies": {"copies": 4, "shift": (0.25, 0, 0)},
    "six copies": {"copies": 6, "shift": (0, 1 / 6, 0)},
    "anisotropic, with three copies": {"anisotropy": 60, "copies": 3, "shift": (0.1, 0, 0.34)},
}


@pytest.mark.parametrize("kind", CRYSTALS)
@pytest.mark.parametrize("intensities", [False, True])
def test_only_the_planted_outliers_are_left_out(tmp_path, kind, intensities):
    values, planted = wilson(**CRYSTALS[kind]), np.arange(700, len(MANY), 3000)
    spacings = CELL.calculate_d_array(MANY)
    # A superstructure's true amplitudes reach twenty times the mean, so these go by their shell.
    values[planted] = [3 * values[np.abs(spacings / d - 1) < 0.03].max() for d in spacings[planted]]
    columns = {"FP F": values, "SIGFP Q": 1 + 0.02 * values}
    if intensities:
        columns = {"I J": values**2, "SIGI Q": 1 + 0.04 * values**2}
    data = read(tmp_path, mtz_of(columns, MANY, CELL, GROUP))
    np.testing.assert_array_equal(data.hkl, np.delete(MANY, planted, axis=0))
    assert data.notes[1].startswith(f"Left out {planted.size} reflections as outliers")


def test_outliers_that_lie_together_do_not_hide_each_other(tmp_path):
    values, planted = wilson(), np.arange(5000, 5008)
    values[planted] = 20 * values.mean() * np.r_[1, 1, 1, 1, 4, 4, 4, 4]
    data = read(tmp_path, mtz_of({"FP F": values, "SIGFP Q": 1 + 0 * values}, MANY, CELL, GROUP))
    np.testing.assert_array_equal(data.hkl, np.delete(MANY, planted, axis=0))


def test_an_outlying_intensity_does_not_raise_its_weak_neighbours(tmp_path):
    values, noise = wilson() ** 2, np.full(len(MANY), 5000.0)
    clean = read(tmp_path, mtz_of({"I J": values, "SIGI Q": noise}, MANY, CELL, GROUP))
    values[5000] = 1e8
    spoilt = read(tmp_path, mtz_of({"I J": values, "SIGI Q": noise}, MANY, CELL, GROUP))
    np.testing.assert_allclose(spoilt.amplitudes, np.delete(clean.amplitudes, 5000), rtol=0.01)


@pytest.mark.parametrize("name", REAL)
def test_real_data_lose_no_reflection_until_outliers_are_planted(data, tmp_path, name):
    clean = crystal.read_reflections(data / "crystal" / name)
    assert not any("outliers" in note for note in clean.notes)
    # Among the strongest reflections, at low resolution, twenty times the mean is no outlier.
    fine = np.flatnonzero(clean.resolution < 2 * clean.resolution.min())
    planted, values = (
        np.random.default_rng(0).choice(fine, 5, replace=False),
        clean.amplitudes.copy(),
    )
    values[planted] = 20 * values.mean()
    columns = {"FP F": values, "SIGFP Q": clean.sigmas, "FREE I": clean.free}
    spoilt = read(tmp_path, mtz_of(columns, clean.hkl, clean.cell, clean.space_group))
    np.testing.assert_array_equal(spoilt.hkl, np.delete(clean.hkl, planted, axis=0))


def with_index(index):
    hkl = HKL.astype(float)
    hkl[7] = index
    return mtz_of(MEASURED, hkl)


@pytest.mark.parametrize("index", [(20, 1, 1), (1, 200, 1), (1, 1, -999), (99999, 1, 1)])
def test_a_wild_index_is_named_and_a_limit_leaves_it_out(tmp_path, index):
    named = " ".join(map(str, index))
    with pytest.raises(crystal.CrystalError, match=f"reflection {named} .*--resolution 2.00"):
        read(tmp_path, with_index(index))
    data = read(tmp_path, with_index(index), resolution=2.0)
    np.testing.assert_array_equal(data.hkl, np.delete(HKL, 7, axis=0))


def test_a_wild_index_is_refused_in_data_that_were_made_by_hand(data):
    model = crystal.read_model(data / "crystal/5e5z.pdb")
    reflections = crystal.read_reflections(data / "crystal/5e5z.mtz")
    hkl = np.r_[[[200, 1, 1]], reflections.hkl[1:]]
    with pytest.raises(crystal.CrystalError, match="reflection 200 1 1 is at"):
        crystal.refine(model, dataclasses.replace(reflections, hkl=hkl), None, cycles=0)


WHOLE = mtz_of(MEASURED)


def claiming(record):
    start = WHOLE.index(record[:4].upper().encode(), 80 + 20 * len(HKL))
    return WHOLE[:start] + record.ljust(80).encode() + WHOLE[start + 80 :]


def with_cell(*edges):
    return mtz_of(MEASURED, cell=gemmi.UnitCell(*edges, 90, 90, 90))


ABSURD = {
    "too short for the 10000000 batches": claiming(f"NCOL 5 {len(HKL)} 10000000"),
    "too short for the 9999999 batches": claiming(f"ncol 5 {len(HKL)} +9999999"),
    "unmerged": claiming(f"NCOL 5 {len(HKL)} 2"),
    "too short for the 2000000000 rows": claiming("NCOL 5 2000000000 0"),
    "too short for the -1 rows": claiming("NCOL 5 -1 0"),
    "claims 2000000000 columns": claiming("NCOL 2000000000 0 0"),
    "claims 2000000000 datasets": claiming("NDIF 2000000000"),
    "claims 2000000000 symmetry operations": claiming(
        "SYMINF 2000000000 4 P 19 'P 21 21 21' PG222"
    ),
    "its header is not where it claims": WHOLE[:4] + struct.pack("<i", 2**31 - 1) + WHOLE[8:],
    "header is not where": WHOLE[:4] + struct.pack("<i4sq", -1, WHOLE[8:12], 2**40) + WHOLE[20:],
    "edges of 1 to 5000 Å": with_cell(21, 23, 9000),
    "short of 30 Å: check the cell": with_cell(2100, 2300, 2500),
    "every reflection is beyond 0.2 Å": mtz_of(MEASURED, 101 * HKL),
    "under 1% of the reflections out to": mtz_of(MEASURED, 7 * HKL),
    "row 8 has the Miller index 1e+20 1 1": with_index((1e20, 1, 1)),
    "row 8 has the Miller index nan 1 1": with_index((np.nan, 1, 1)),
    "row 1 has the Miller index 0 0 2.5": cif_of(
        dict(zip(("F_meas", "F_meas_sigma"), MEASURED.values(), strict=True)),
        hkl=np.r_[[[0, 0, 2.5]], HKL[1:]],
    ),
}


@pytest.mark.parametrize("message", ABSURD)
def test_absurd_sizes_are_refused_by_name(tmp_path, message):
    with pytest.raises(crystal.CrystalError, match=re.escape(message)):
        read(tmp_path, ABSURD[message])
