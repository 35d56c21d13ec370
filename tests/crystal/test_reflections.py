"""Reading reflections, in the forms that people have them."""

import gzip

import gemmi
import mpmath as mp
import numpy as np
import pytest

from xraygrad import crystal
from xraygrad.crystal._intensities import french_wilson

CELL, GROUP = gemmi.UnitCell(21, 23, 25, 90, 90, 90), gemmi.SpaceGroup("P 21 21 21")
HKL = gemmi.make_miller_array(CELL, GROUP, 2.0)
HKL = HKL[np.lexsort(HKL.T[::-1])]
RNG = np.random.default_rng(0)
F, SIGMA = RNG.uniform(20, 99, len(HKL)).round(1), RNG.uniform(1, 2, len(HKL)).round(1)
FREE = RNG.random(len(HKL)) < 0.07
MEASURED = {"FP F": F, "SIGFP Q": SIGMA}


def mtz_of(columns, hkl=HKL):
    mtz = gemmi.Mtz(with_base=True)
    mtz.spacegroup = GROUP
    mtz.add_dataset("test")
    mtz.set_cell_for_all(CELL)
    for name in columns:
        mtz.add_column(*name.split())
    mtz.set_data(np.column_stack([hkl, *columns.values()]).astype("f4"))
    return mtz.write_to_bytes()


def cif_of(columns, lattice=True):
    sides = zip(
        ("length_a", "length_b", "length_c", "angle_alpha", "angle_beta", "angle_gamma"),
        CELL.parameters,
        strict=True,
    )
    header = [f"_cell.{k} {v}" for k, v in sides] + [f"_symmetry.space_group_name_H-M '{GROUP.hm}'"]
    tags = [f"_refln.{tag}" for tag in ("index_h", "index_k", "index_l", *columns)]
    rows = [" ".join(map(str, row)) for row in zip(*HKL.T, *columns.values(), strict=True)]
    lines = ["data_test", *(header if lattice else []), "loop_", *tags, *rows, ""]
    return "\n".join(lines).encode()


def read(tmp_path, contents, *labels, **options):
    (path := tmp_path / "data.any").write_bytes(contents)
    return crystal.read_reflections(path, *labels, **options)


CIF = {"F_meas_au": F, "F_meas_sigma_au": SIGMA, "status": np.where(FREE, "f", "o")}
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
    "Friedel columns": mtz_of(
        {
            "F(+) G": F + 1,
            "SIGF(+) L": SIGMA * 2**0.5,
            "F(-) G": F - 1,
            "SIGF(-) L": SIGMA * 2**0.5,
            "FREE I": FREE,
        }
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
