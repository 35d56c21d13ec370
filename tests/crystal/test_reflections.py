"""Reading reflections, in the forms that people have them."""

import gzip

import gemmi
import mpmath as mp
import numpy as np
import pytest

from reflection_files import (
    CELL,
    FREE,
    GROUP,
    HKL,
    MEASURED,
    RNG,
    SIGMA,
    F,
    cif_of,
    mtz_of,
    read,
    sorted_indices,
)
from xraygrad import crystal
from xraygrad.crystal._intensities import french_wilson

CIF = {"F_meas_au": F, "F_meas_sigma_au": SIGMA, "status": np.where(FREE, "f", "o")}
FRIEDEL = {
    "F(+) G": F + 1,
    "SIGF(+) L": SIGMA * 2**0.5,
    "F(-) G": F - 1,
    "SIGF(-) L": SIGMA * 2**0.5,
}
WHOLE = mtz_of(MEASURED | {"FREE I": ~FREE})
FORMS = {
    "0 is free": WHOLE,
    "gzipped": gzip.compress(WHOLE),
    "1 is free": mtz_of(MEASURED | {"R-free-flags I": FREE}),
    "twenty sets": mtz_of(
        MEASURED | {"FreeR_flag I": np.where(FREE, 0, RNG.integers(1, 20, len(F)))}
    ),
    "renamed": mtz_of({"N I": RNG.integers(1, 9, len(F)), "x I": FREE, "y F": F, "z Q": SIGMA}),
    "a model's columns first": mtz_of({"FC F": 2 * F, "PHIC P": F} | MEASURED | {"FREE I": FREE}),
    "sigma apart": mtz_of({"FP F": F, "FREE I": FREE, "SIGFP Q": SIGMA}),
    "Friedel columns": mtz_of(FRIEDEL | {"FREE I": FREE}),
    "Friedel columns of plain types": mtz_of(
        dict(zip(("F+ F", "SIGF+ Q", "F- F", "SIGF- Q"), FRIEDEL.values(), strict=True))
        | {"FREE I": FREE}
    ),
    "one measurement in both Friedel columns": mtz_of(
        dict(zip(FRIEDEL, (F, SIGMA, F, SIGMA), strict=True)) | {"FREE I": FREE}
    ),
    "merged, with ISYM": mtz_of(MEASURED | {"ISYM Y": RNG.integers(0, 3, len(F)), "FREE I": FREE}),
    "-1 is free, and 1 working": mtz_of(MEASURED | {"FREE I": np.where(FREE, -1, 1)}),
    "-1 is free, and 0 working": mtz_of(MEASURED | {"FREE I": np.where(FREE, -1, 0)}),
    "-1 is working": mtz_of(MEASURED | {"FREE I": np.where(FREE, 0, -1)}),
    "-1 is no set": mtz_of(MEASURED | {"FREE I": np.where(FREE, 1, -1 * (F < 25))}),
    "the dataset's cell": mtz_of(
        MEASURED | {"FREE I": FREE}, cell=gemmi.UnitCell(22, 24, 26, 90, 90, 90), own_cell=CELL
    ),
    "mmCIF, status F": cif_of(CIF | {"status": np.where(FREE, "F", "O")}),
    "mmCIF, the group by number": cif_of(CIF).replace(
        b"space_group_name_H-M 'P 21 21 21'", b"Int_Tables_number 19"
    ),
    "another asymmetric unit": mtz_of(
        {k: v[::-1] for k, v in (MEASURED | {"FREE I": FREE}).items()}, -HKL[::-1]
    ),
    "mmCIF": cif_of(CIF),
    "mmCIF, CRLF, gzipped": gzip.compress(cif_of(CIF).replace(b"\n", b"\r\n")),
    "mmCIF with flags": cif_of({"pdbx_r_free_flag": 1 * FREE, "F_meas": F, "F_meas_sigma": SIGMA}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_data(tmp_path, form):
    data = read(tmp_path, FORMS[form])
    np.testing.assert_array_equal(data.hkl, HKL)
    np.testing.assert_allclose([data.amplitudes, data.sigmas], [F, SIGMA], rtol=1e-6)
    np.testing.assert_array_equal(data.free, FREE)
    assert (data.cell.parameters, data.space_group) == (CELL.parameters, GROUP)
    assert f"{FREE.sum()} flagged" in data.notes[-1]


def test_labels_choose_among_columns(tmp_path):
    contents = mtz_of(
        MEASURED | {"F2 F": 2 * F, "S2 Q": SIGMA, "FREE I": FREE, "OTHER I": np.roll(FREE, 1)}
    )
    assert "another: F2" in read(tmp_path, contents).notes[0]
    data = read(tmp_path, contents, "f2, S2,OTHER")
    np.testing.assert_allclose(data.amplitudes, 2 * F, rtol=1e-6)
    np.testing.assert_array_equal(data.free, np.roll(FREE, 1))


@pytest.mark.parametrize(
    "labels",
    [
        "F(+)",
        "f(-),FREE",
        "F(+),SIGF(+)",
        "F(+),F(-)",
        "F(+),SIGF(+),F(-),SIGF(-)",
        "F(+),F(-),SIGF(+),SIGF(-),FREE",
        "F(+) SIGF(+) F(-) SIGF(-) FREE",
    ],
)
def test_any_way_to_name_friedel_columns_gives_both_mates(tmp_path, labels):
    contents = mtz_of({"FP F": 2 * F, "SIGFP Q": SIGMA} | FRIEDEL | {"FREE I": FREE})
    data = read(tmp_path, contents, labels)
    np.testing.assert_allclose([data.amplitudes, data.sigmas], [F, SIGMA], rtol=1e-6)
    np.testing.assert_array_equal(data.free, FREE)


def test_one_friedel_intensity_stands_for_both_in_mtz_and_mmcif(tmp_path):
    values = F**2 + 50, SIGMA, F**2 - 50, SIGMA
    mtz = dict(zip(("I(+) K", "SIGI(+) M", "I(-) K", "SIGI(-) M"), values, strict=True))
    tags = [f"pdbx_I_{sign}{end}" for sign in ("plus", "minus") for end in ("", "_sigma")]
    cif = dict(zip(tags, values, strict=True))
    for contents, label in ((mtz_of(MEASURED | mtz), "I(+)"), (cif_of(CIF | cif), "pdbx_I_plus")):
        np.testing.assert_allclose(read(tmp_path, contents, label).amplitudes, F, rtol=1e-4)


def test_resolution_centric_flags_and_epsilon_match_their_closed_forms(tmp_path):
    data, zeros = read(tmp_path, WHOLE), (HKL == 0).sum(axis=1)
    np.testing.assert_allclose(data.resolution, ((HKL / [21, 23, 25]) ** 2).sum(axis=1) ** -0.5)
    np.testing.assert_array_equal(data.centric, zeros > 0)
    np.testing.assert_array_equal(data.epsilon, np.where(zeros == 2, 2, 1))


@pytest.mark.parametrize(
    ("limits", "high", "low"), [(3, 3, 99), ((2.5, 7), 2.5, 7), ((7, 2.5), 2.5, 7)]
)
@pytest.mark.parametrize(
    "contents", [WHOLE, mtz_of({"I J": F**2, "SIGI Q": 200 * SIGMA})], ids="FI"
)
def test_limits_choose_reflections_and_change_nothing_else(tmp_path, contents, limits, high, low):
    whole, cut = read(tmp_path, contents), read(tmp_path, contents, resolution=limits)
    inside = (whole.resolution >= high - 1e-9) & (whole.resolution <= low + 1e-9)
    for name in ("hkl", "amplitudes", "sigmas", "free"):
        np.testing.assert_array_equal(getattr(cut, name), getattr(whole, name)[inside])
    assert f"Left out {np.sum(~inside)} reflections" in cut.notes[-2]


@pytest.mark.parametrize("limits", [-1, np.nan, "2", (1, 2, 3), 30, (0.5, 1)])
def test_bad_limits_are_named(tmp_path, limits):
    message = (
        "the data span 16.93 to 2.00 Å" if limits in (30, (0.5, 1)) else "must be a high limit"
    )
    with pytest.raises(crystal.CrystalError, match=message):
        read(tmp_path, WHOLE, resolution=limits)


@pytest.mark.parametrize("negative", [-np.arange(1, 11), np.full(200, -999)], ids=["few", "marker"])
def test_negative_amplitudes_are_left_out_and_counted(tmp_path, negative):
    data = read(tmp_path, mtz_of({"FP F": np.r_[negative, F[negative.size :]], "SIGFP Q": SIGMA}))
    np.testing.assert_array_equal(data.hkl, HKL[negative.size :])
    assert f"Left out {negative.size} reflections with a negative amplitude" in data.notes


@pytest.mark.parametrize("name", ["R 3:R", "R 3:H", "mmCIF"])
def test_a_rhombohedral_group_takes_the_axes_of_the_cell(tmp_path, name):
    cell, group = gemmi.UnitCell(21, 21, 21, 80, 80, 80), gemmi.SpaceGroup("R 3:R")
    hkl = sorted_indices(cell, group, 2.5)
    values = F[: len(hkl)], SIGMA[: len(hkl)]
    if name == "mmCIF":
        columns = dict(zip(("F_meas", "F_meas_sigma"), values, strict=True))
        contents = cif_of(columns, hkl=hkl, cell=cell).replace(
            b"space_group_name_H-M 'P 21 21 21'", b"Int_Tables_number 146"
        )
    else:
        contents = mtz_of(
            dict(zip(MEASURED, values, strict=True)), hkl, cell, gemmi.SpaceGroup(name)
        )
    data = read(tmp_path, contents)
    assert data.space_group.xhm() == "R 3:R"
    np.testing.assert_array_equal(data.hkl, hkl)


@pytest.mark.parametrize(
    ("contents", "particles"),
    [
        (cif_of(CIF) + b"_diffrn_radiation.pdbx_scattering_type neutron\n", "neutrons"),
        (mtz_of(MEASURED, wavelength=0.0251), "electrons"),
    ],
    ids=["neutrons", "electrons"],
)
def test_data_that_are_not_of_x_rays_get_a_note(tmp_path, contents, particles):
    assert f"an experiment with {particles}" in read(tmp_path, contents).notes[1]


def test_data_with_no_free_set_get_the_same_one_in_any_order(tmp_path):
    first = read(tmp_path, mtz_of(MEASURED))
    second = read(
        tmp_path, mtz_of({k: v[::-1] for k, v in (MEASURED | {"FREE I": 0 * F}).items()}, HKL[::-1])
    )
    assert first.free.sum() == len(F) // 10
    np.testing.assert_array_equal(first.free, second.free)
    assert "fixed seed" in first.notes[-1]


def test_what_is_not_measured_is_left_out_and_counted(tmp_path):
    values, sigmas, status = F.astype(object), SIGMA.copy(), CIF["status"].copy()
    values[:2], sigmas[2:5], status[5] = "?", 0, "x"
    contents = cif_of(
        {"F_meas_au": values, "F_meas_sigma_au": sigmas, "status": status}, lattice=False
    )
    with pytest.raises(crystal.CrystalError, match="no unit cell"):
        read(tmp_path, contents)
    structure = gemmi.read_pdb_string(
        "ATOM      1  N   ASN A   7       1.000   2.000   3.000  1.00 11.00\n"
    )
    structure.cell, structure.spacegroup_hm = CELL, GROUP.hm
    data = read(tmp_path, contents, model=crystal.Model(structure))
    np.testing.assert_array_equal(data.hkl, HKL[6:])
    assert {
        "Left out 3 reflections with no measurement",
        "Left out 3 reflections with sigma 0",
    } < set(data.notes)


def test_intensities_are_converted_even_negative_ones(tmp_path):
    intensities = np.where(np.arange(len(F)) % 50, F**2, -30)
    data = read(tmp_path, mtz_of({"I J": intensities, "SIGI Q": 0 * F + 20}))
    assert "French-Wilson" in data.notes[0]
    np.testing.assert_allclose(data.amplitudes[intensities > 0], F[intensities > 0], rtol=2e-3)
    assert (np.abs(data.amplitudes[intensities < 0] - 2.4) < 1).all()


@pytest.mark.parametrize("centric", [False, True])
def test_french_wilson_matches_its_integrals(centric):
    values = np.array([-400.0, -9, -1, 0, 0.5, 3, 8, 20, 1e3, 1e6])
    values = np.r_[values, 6 * 11 - values.sum()]  # one shell, whose mean is 6
    ones = np.ones(11)
    got = french_wilson(values, 2 * ones, ones, ones, np.full(11, centric))
    for value, mean, spread in list(zip(values, *got, strict=True))[:-1]:

        def moment(power, value=value):
            def density(f):
                exponent = (
                    (f**2 - value) ** 2 / 8
                    - min(value, 0) ** 2 / 8
                    + (f**2 - max(value, 0)) / (12 if centric else 6)
                )
                return f ** (power + 1 - centric) * mp.exp(-exponent)

            squares = [max(value, 0) + offset for offset in (-20, 0, 0.1, 2, 30)]
            return mp.quad(density, [0, *(mp.sqrt(square) for square in squares if square > 0)])

        with mp.workdps(30):
            expected = moment(1) / moment(0)
            assert mean == pytest.approx(float(expected), rel=1e-7)
            assert spread == pytest.approx(
                float(mp.sqrt(moment(2) / moment(0) - expected**2)), rel=1e-6
            )


BAD = {
    "the file is empty": b"",
    "MTZ file is truncated": WHOLE[:-900],
    "MTZ file is truncated or": WHOLE[:200],
    "gzip file is truncated": gzip.compress(WHOLE)[:-99],
    "truncated, or not valid CIF": cif_of(CIF)[:-5],
    "not a reflection file": b"ATOM      1  N   ASN A   7\n",
    "holds no reflections": b"data_x _cell.length_a 5",
    r"no column holds amplitudes.*FC \(F\), PHIC \(P\)": mtz_of({"FC F": F, "PHIC P": F}),
    "with sigmas above 0": mtz_of({"FP F": F, "SIGFP Q": 0 * F}),
    "has negative values": mtz_of({"FP F": F - 30, "SIGFP Q": SIGMA}),
    "unmerged": mtz_of({"M/ISYM Y": F, "BATCH B": F} | MEASURED),
    "occurs 3 times": mtz_of({k: np.tile(v, 3) for k, v in MEASURED.items()}, np.tile(HKL, (3, 1))),
    "lacks the symmetry of P 21 21 21": mtz_of(
        MEASURED, cell=gemmi.UnitCell(21, 23, 25, 90, 99, 90)
    ),
    "too few": mtz_of({k: v[:9] for k, v in MEASURED.items()}, HKL[:9]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_with_the_reason(tmp_path, message):
    with pytest.raises(crystal.CrystalError, match=rf"data\.any: .*{message}"):
        read(tmp_path, BAD[message])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("FP", "two or three columns"),
        ("FP,SIG", "no column 'SIG'; the columns are FP"),
        ("SIGFP,FP", "not an amplitude or intensity and its sigma"),
        ("FP,SIGFP,FP", "does not divide the reflections"),
    ],
)
def test_bad_labels_are_named(tmp_path, labels, message):
    with pytest.raises(crystal.CrystalError, match=message):
        read(tmp_path, WHOLE, labels)


def test_real_intensities_give_the_deposited_amplitudes(data):
    path = data / "crystal/1g8a.mtz.gz"
    deposited = crystal.read_reflections(path)
    assert deposited.notes[1:] == [
        "Left out 346 reflections with sigma 0",
        "Free set: R-free-flags = 0, 2154 flagged and 2133 usable",
    ]
    converted = crystal.read_reflections(path, "IOBS,SIGIOBS")
    ours = dict(zip(map(bytes, converted.hkl), converted.amplitudes, strict=True))
    ratios = [
        ours[bytes(h)] / f
        for h, f in zip(deposited.hkl, deposited.amplitudes, strict=True)
        if bytes(h) in ours
    ]
    assert len(ratios) > 42000
    assert np.median(np.abs(ratios / np.median(ratios) - 1)) < 0.01
