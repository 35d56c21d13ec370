"""What a refinement's output keeps of its input, and what it says of the run."""

import dataclasses
import gzip
import json
import pickle
from pathlib import Path

import gemmi
import numpy as np
import pytest

from reflection_files import SIGMA, F, cif_of, exact_structure_factors, mtz_of, read
from xraygrad import crystal
from xraygrad.crystal._io.scores import had_riding_hydrogens

GEOMETRY = crystal.Geometry(0.0123, 1.456, 0.7, [], [], [], ("A/LEU 1/N - A/LEU 1/CA: bond",))


@pytest.fixture(autouse=True)
def folder(cpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Drawing takes most of the time of saving, and the tests of the command cover it.
    monkeypatch.setattr("xraygrad.crystal._io.picture.draw", lambda *given: given[-1].touch())


def result_for(model, data, **fields):
    """A refinement whose model's amplitudes are all 20% too large, with nothing to compute."""
    values = 1.2 * data.amplitudes + 0j
    cycles = [crystal.Cycle(0, 0.3, 0.31, GEOMETRY, None), crystal.Cycle(1, 0.2, 0.25, GEOMETRY, 2)]
    maps = dict.fromkeys(("model", "2mFo-DFc", "mFo-DFc"), values)
    result = crystal.Refinement(model, data, cycles, maps, np.full(len(data), 0.5), "rice", [])
    return dataclasses.replace(result, **fields)


def entry(data, model, reflections):
    folder = data / "crystal"
    return crystal.read_model(folder / model), crystal.read_reflections(folder / reflections)


@pytest.fixture
def mdm2(data):
    return entry(data, "4hg7.cif.gz", "4hg7-sf.cif.gz")


@pytest.fixture
def peptide(data):
    return entry(data, "5e5z.pdb", "5e5z.mtz")


def categories(path):
    block = gemmi.cif.read(str(path))[0]
    return {name: block.get_mmcif_category(name) for name in block.get_mmcif_category_names()}


def test_mmcif_keeps_every_category_and_states_this_run(data, mdm2):
    model, reflections = mdm2
    for name in ("once.cif", "twice.cif"):
        crystal.save(result_for(model, reflections), name)
        model = crystal.read_model(name)
    assert Path("once.cif").read_bytes() == Path("twice.cif").read_bytes()
    before, after = categories(data / "crystal/4hg7.cif.gz"), categories("twice.cif")
    assert after.keys() == before.keys()
    changed = {name for name in before if after[name] != before[name]}
    assert {name for name in changed if not name.startswith(("_refine", "_atom_site"))} == {
        "_software."
    }
    assert after["_software."]["name"] == [*before["_software."]["name"], "xraygrad"]
    refine, deposited = after["_refine."], before["_refine."]
    figures = [float(refine[f"ls_R_factor_{kind}"][0]) for kind in ("R_work", "R_free", "obs")]
    assert figures == [0.2, 0.25, 0.2]
    for tag in (
        "ls_d_res_high",
        "ls_d_res_low",
        "ls_number_reflns_R_free",
        "ls_percent_reflns_obs",
    ):
        assert float(refine[tag][0]) == pytest.approx(float(deposited[tag][0]), abs=0.06)
    assert after["_refine_ls_restr."]["dev_ideal"] == ["0.0123", "1.46"]
    assert set(after["_refine_ls_shell."]["R_factor_R_work"]) == {"0.2000"}
    assert after["_refine_hist."]["number_atoms_solvent"] == ["97"]


def test_pdb_keeps_every_record_and_states_this_run(data):
    model, reflections = entry(data, "2r4r.pdb.gz", "2r4r.mtz.gz")
    for name in ("once.pdb.gz", "twice.pdb"):
        crystal.save(result_for(model, reflections), name)
        model = crystal.read_model(name)
    text = Path("twice.pdb").read_text()
    assert gzip.decompress(Path("once.pdb.gz").read_bytes()).decode() == text

    def lasting(text):
        stale = ("REMARK   3", "REMARK 500", "REMARK 999", "MASTER")
        return [line.rstrip() for line in text.splitlines() if not line.startswith(stale)]

    given = gzip.decompress((data / "crystal/2r4r.pdb.gz").read_bytes()).decode()
    assert lasting(text) == lasting(given)
    assert "REMARK 500" not in text
    meta = gemmi.read_structure("twice.pdb").meta
    (run,) = meta.refinement
    assert (run.r_work, run.r_free, run.rfree_set_count, run.resolution_high) == (
        0.2,
        0.25,
        1917,
        3.4,
    )
    assert [restraint.dev_ideal for restraint in run.restr_stats] == [0.0123, 1.46]
    assert [s.name for s in meta.software if s.classification.name == "Refinement"] == ["XRAYGRAD"]


def test_authors_citation_and_names_pass_between_the_formats(data, mdm2):
    crystal.save(result_for(*mdm2), "out.pdb")
    assert len(gemmi.read_structure("out.pdb").assemblies) == 2
    crystal.write_model(crystal.read_model("out.pdb"), "back.cif")
    before, after = categories(data / "crystal/4hg7.cif.gz"), categories("back.cif")
    for name, tags in {
        "_audit_author.": ["name"],
        "_citation_author.": ["name"],
        "_citation.": ["title", "journal_abbrev", "journal_volume", "year", "pdbx_database_id_DOI"],
        "_entity.": ["pdbx_description"],
    }.items():
        for tag in tags:
            assert after[name][tag][:3] == [text.upper() for text in before[name][tag][:3]]


def test_the_header_follows_a_structure_that_is_edited(data, mdm2):
    structure = mdm2[0].structure.clone()
    structure.info["_struct.title"] = "It's a 'new' title; #1"
    structure.remove_waters()
    crystal.write_model(crystal.Model(structure), "out.cif")
    before, after = categories(data / "crystal/4hg7.cif.gz"), categories("out.cif")
    assert after["_struct."]["title"] == ["It's a 'new' title; #1"]
    assert "_pdbx_nonpoly_scheme." not in after
    assert after["_citation."] == before["_citation."]
    assert after["_chem_comp."]["name"] == [
        n for n in before["_chem_comp."]["name"] if n != "WATER"
    ]


def test_links_keep_their_details_and_dictionaries_stay_in_the_file(data):
    structure = gemmi.read_structure(str(data / "crystal/2h6o.pdb.gz"))
    structure.setup_entities()
    document = structure.make_mmcif_document()
    document[0].find_values("_struct_conn.details")[5] = "N-glycosylation"
    document.add_new_block("comp_LIG").set_pair("_chem_comp.id", "LIG")
    document.write_file("in.cif")
    model = crystal.read_model("in.cif")
    crystal.write_model(model.moved(1.1 * model.xyz), "out.cif")
    before, after = (categories(name)["_struct_conn."] for name in ("in.cif", "out.cif"))
    assert after["details"] == before["details"]
    lengths = [np.array(table["pdbx_dist_value"], float) for table in (after, before)]
    np.testing.assert_allclose(lengths[0], 1.1 * lengths[1], atol=1e-3)
    assert gemmi.cif.read("out.cif")["comp_LIG"].find_value("_chem_comp.id") == "LIG"


@pytest.mark.parametrize("name", ["out.pdb", "out.cif"])
def test_an_undeclared_cis_peptide_is_declared(data, peptide, name):
    crystal.save(result_for(crystal.read_model(data / "crystal/1g8a.pdb.gz"), peptide[1]), name)
    (found,) = gemmi.read_structure(name).cispeps
    assert found.partner_n.res_id.seqid.num == 214
    assert found.reported_angle == pytest.approx(2.7, abs=0.1)


@pytest.mark.parametrize("name", ["out.pdb", "out.cif"])
@pytest.mark.parametrize("hydrogens", ["riding", "none"])
def test_the_header_has_the_scale_and_tells_of_riding_hydrogens(peptide, name, hydrogens):
    fitted = {"k_sol": 0.351, "b_sol": 46.2, "overall_b": (1, 2, -3, 0, 0.5, 0)}
    crystal.save(result_for(*peptide, hydrogens=hydrogens, **fitted), name)
    model = crystal.read_model(name)
    assert had_riding_hydrogens(model) == (hydrogens == "riding")
    assert {"0.351", "46.2", "-3.00", "0.50"} <= set(Path(name).read_text().split())


def columns_of(path):
    mtz = gemmi.read_mtz_file(str(path))
    mtz.sort()
    return {column.label: column.array.copy() for column in mtz.columns}


def assert_same_data(actual, expected):
    np.testing.assert_array_equal(actual.hkl, expected.hkl)
    np.testing.assert_array_equal(actual.free, expected.free)
    for name in ("amplitudes", "sigmas"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "labels", "renamed"),
    [
        ("1ehz.mtz.gz", None, {}),
        ("1ehz.mtz.gz", "I,SIGI", {"FP": "FP_in", "SIGFP": "SIGFP_in"}),
        ("2r4r.mtz.gz", None, {}),
    ],
)
def test_the_mtz_keeps_every_row_column_and_set_whatever_the_limits(
    data, peptide, name, labels, renamed
):
    path = data / "crystal" / name
    used = crystal.read_reflections(path, labels, resolution=(4, 12))
    crystal.save(result_for(peptide[0], used), "once.pdb")
    before, after = columns_of(path), columns_of("once.mtz")
    for label, values in before.items():
        np.testing.assert_array_equal(after[renamed.get(label, label)], values)
    assert np.isfinite(after["FWT"]).sum() == len(used)
    given, written = gemmi.read_mtz_file(str(path)), gemmi.read_mtz_file("once.mtz")
    assert written.column_with_label("FP").dataset.wavelength == given.datasets[-1].wavelength
    assert_same_data(crystal.read_reflections("once.mtz"), crystal.read_reflections(path, labels))
    again = crystal.read_reflections("once.mtz", resolution=(4, 12))
    crystal.save(result_for(peptide[0], again), "twice.pdb")
    assert columns_of("twice.mtz").keys() == after.keys()


def test_an_earlier_models_maps_go_and_experimental_phases_stay(tmp_path, peptide):
    model, data = peptide
    measured = {"FP F": data.amplitudes, "SIGFP Q": data.sigmas}
    for others, kept in (
        (("FC F", "PHIC P", "2FOFCWT F", "PH2FOFCWT P", "FOM W"), []),
        (("FCD F", "SIGFCD Q", "PHIB P", "FOM W"), ["FCD", "SIGFCD", "PHIB", "FOM_in"]),
    ):
        columns = measured | dict.fromkeys(others, data.sigmas)
        given = read(tmp_path, mtz_of(columns, data.hkl, data.cell, data.space_group))
        crystal.save(result_for(model, given), "out.pdb")
        assert list(columns_of("out.mtz"))[6:-7] == kept


def test_mmcif_data_keep_their_numbered_sets_and_wavelength(tmp_path, peptide):
    sets = np.arange(len(F)) % 20
    columns = {"F_meas": F, "F_meas_sigma": SIGMA, "pdbx_r_free_flag": sets}
    contents = cif_of(columns | {"status": np.where(sets == 0, "f", "o")})
    given = read(tmp_path, contents + b"_diffrn_radiation_wavelength.wavelength 0.9795\n")
    crystal.save(result_for(peptide[0], given), "out.pdb")
    np.testing.assert_array_equal(columns_of("out.mtz")["FreeR_flag"], sets)
    assert gemmi.read_mtz_file("out.mtz").datasets[-1].wavelength == pytest.approx(0.9795)


def test_rows_outside_the_asymmetric_unit_get_their_own_phases(tmp_path, mdm2):
    model, data = mdm2
    rows, operations = np.flatnonzero(data.resolution > 9), list(data.space_group.operations())
    hkl = [operations[n % 12].apply_to_hkl(h) for n, h in enumerate(data.hkl[rows].tolist())]
    hkl = np.array(hkl) * np.where(np.arange(len(rows)) % 5, 1, -1)[:, None]
    columns = {"FP F": data.amplitudes[rows], "SIGFP Q": data.sigmas[rows]}
    given = read(tmp_path, mtz_of(columns, hkl, data.cell, data.space_group))
    result = result_for(model, given)
    result.coefficients["model"] = exact_structure_factors(model.structure, given.hkl)
    crystal.save(result, "out.cif")
    found = columns_of("out.mtz")
    written = np.column_stack([found[axis] for axis in "HKL"]).astype(int)
    assert sorted(written.tolist()) == sorted(hkl.tolist())
    np.testing.assert_allclose(
        found["FC_ALL"] * np.exp(1j * np.radians(found["PHIC_ALL"])),
        exact_structure_factors(model.structure, written),
        atol=0.05,
    )


def test_data_that_were_changed_in_python_are_written_as_they_are(peptide):
    model, data = peptide
    changed = dataclasses.replace(data, amplitudes=2 * data.amplitudes, free=np.roll(data.free, 1))
    crystal.save(result_for(model, changed), "out.pdb")
    assert_same_data(crystal.read_reflections("out.mtz"), changed)


def test_the_report_has_every_score_and_names_the_worst_atoms(peptide):
    crystal.save(result_for(*peptide), "out.pdb")
    report = json.loads(Path("out.json").read_text())
    scores = {
        f.name for kind in (crystal.Cycle, crystal.Geometry) for f in dataclasses.fields(kind)
    }
    assert report["cycles"][0].keys() == scores - {"number", "geometry"} < report.keys()
    assert report["worst"] == list(GEOMETRY.worst)
    assert [shell["r_work"] for shell in report["shells"]] == pytest.approx([0.2] * 4)
    assert sum(shell["free_reflections"] for shell in report["shells"]) == 18


def test_a_model_its_restraints_and_their_refinement_can_be_pickled(peptide, monomers):
    model, data = peptide
    restraints = crystal.build_restraints(model, monomers)
    result = crystal.refine(model, data, restraints, cycles=1)
    *inputs, stored = pickle.loads(pickle.dumps((model, data, restraints, result)))
    for name, each in {"a": result, "b": stored, "c": crystal.refine(*inputs, cycles=1)}.items():
        crystal.save(each, f"{name}.pdb")
    for suffix in ("pdb", "mtz", "json"):
        assert len({Path(f"{name}.{suffix}").read_bytes() for name in "abc"}) == 1
