"""Refinement, from Python and from the command line."""

import dataclasses
import json

import gemmi
import numpy as np
import pytest

from crystal_oracles import scored_by_gemmi, shaken
from xraygrad import crystal
from xraygrad._cli import main
from xraygrad.crystal._solve import agreement
from xraygrad.crystal._solve.sigma_a import Errors


@pytest.fixture(scope="module")
def measured(data):
    return crystal.read_reflections(data / "crystal/1g8a.mtz.gz")


@pytest.fixture
def peptide(data):
    return crystal.read_model(data / "crystal/5e5z.pdb"), crystal.read_reflections(
        data / "crystal/5e5z.mtz"
    )


@pytest.fixture
def command(data, monomers, device, tmp_path, monkeypatch):
    """Runs ``xraygrad refine`` in an empty folder, on 5E5Z unless told otherwise."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLIBD_MON", str(monomers))

    def run(*flags, model=data / "crystal/5e5z.pdb", reflections=data / "crystal/5e5z.mtz"):
        return main(["refine", str(model), str(reflections), "--device", str(device), *flags])

    return run


@pytest.mark.parametrize(
    ("hydrogens", "expected"), [(True, (0.155, 0.188)), (False, (0.169, 0.202))]
)
def test_scores_match_gemmis(data, measured, hydrogens, expected):
    model = crystal.read_model(data / "crystal/1g8a.pdb.gz", hydrogens=hydrogens)
    (score,) = crystal.refine(model, measured, None, cycles=0).cycles
    for reference in (expected, scored_by_gemmi(model.structure, measured)):
        assert (score.r_work, score.r_free) == pytest.approx(reference, abs=0.005)


@pytest.mark.long
def test_a_shaken_protein_refines(data, measured, monomers, device):
    model = shaken(crystal.read_model(data / "crystal/1g8a.pdb.gz", hydrogens=False), 0.3)
    restraints = crystal.build_restraints(model, monomers)
    result = crystal.refine(model, measured, restraints, cycles=6 if device.is_cuda else 2)
    geometry = crystal.build_restraints(result.model, monomers).geometry(result.model.xyz)
    assert scored_by_gemmi(result.model.structure, measured)[1] <= 0.203
    assert geometry.bond_rmsd < 0.02
    assert geometry.angle_rmsd < 2.3
    assert (geometry.inverted, geometry.broken, geometry.cis) == ([], [], ["A/PRO 214/N"])
    assert len(restraints.terms["omega_nll"].indices) == 226


def test_the_finished_protein_gets_no_worse(data, measured, monomers, cuda):
    model = crystal.read_model(data / "crystal/1g8a.pdb.gz")
    first, *_, last = crystal.refine(
        model, measured, crystal.build_restraints(model, monomers)
    ).cycles
    assert last.r_free <= first.r_free
    assert last.geometry.bond_rmsd < first.geometry.bond_rmsd


@pytest.mark.parametrize(("target", "r_work"), [("rice", 0.19), ("gaussian", 0.21)])
def test_either_target_repairs_a_peptide_and_keeps_its_geometry_sound(
    peptide, monomers, target, r_work
):
    model, data = peptide
    model = shaken(model, 0.3)
    result = crystal.refine(model, data, crystal.build_restraints(model, monomers), target=target)
    first, *_, last = result.cycles
    assert last.r_work < r_work < 0.25 < first.r_work
    assert last.geometry.bond_rmsd < 0.02
    assert last.geometry.angle_rmsd < 2.3
    before, after = (m.u_tensors[1:] for m in (model, result.model))
    np.testing.assert_allclose(after[:, 3:], before[:, 3:], atol=1e-7)
    assert np.abs(after[:, 0] - before[:, 0]).max() > 1e-3


@pytest.mark.parametrize("target", ["rice", "gaussian"])
def test_free_reflections_act_on_the_model_only_through_sigma_a(
    peptide, monomers, monkeypatch, target
):
    model, data = peptide
    model, factor = model.moved(model.xyz + 0.5), np.where(data.free, 3, 1)
    altered = dataclasses.replace(
        data, amplitudes=data.amplitudes * factor, sigmas=data.sigmas / factor
    )
    if target == "rice":  # Least squares has no σA.
        monkeypatch.setattr(
            agreement,
            "fit_errors",
            lambda modelled, _: Errors(
                np.ones_like(modelled), np.full_like(modelled, np.var(data.amplitudes) / 10)
            ),
        )
    restraints = crystal.build_restraints(model, monomers)
    original, changed = (
        crystal.refine(model, d, restraints, target=target) for d in (data, altered)
    )
    np.testing.assert_array_equal(original.model.xyz, changed.model.xyz)
    assert original.cycles[-1].r_free < changed.cycles[-1].r_free


def test_hydrogens_go_with_their_atoms(peptide, monomers):
    model, data = peptide
    structure, library = model.structure.clone(), gemmi.MonLib()
    library.read_monomer_lib(str(monomers), structure[0].get_all_residue_names())
    gemmi.prepare_topology(structure, library, h_change=gemmi.HydrogenChange.ReAddButWater)
    model = crystal.Model(structure)
    model = model.moved(model.xyz + np.array([0.35, 0, 0]))
    restraints = crystal.build_restraints(model, monomers)
    refined = crystal.refine(model, data, restraints).model
    bonds = restraints.terms["bond_nll"]
    lengths = np.linalg.norm(np.subtract(*refined.xyz[bonds.indices.T]), axis=1)
    assert np.abs(lengths - bonds.parameters["references"]).max() < 0.05
    assert np.mean((refined.xyz - model.xyz)[model.elements == "H", 0]) < -0.25


def test_riding_hydrogens_scatter_and_are_not_written(data, measured, monomers):
    model = crystal.read_model(data / "crystal/1g8a.pdb.gz")
    restraints = crystal.build_restraints(model, monomers)
    scores = {}
    for hydrogens, atoms in ((None, 4093), ("riding", 2232), ("none", 2232)):
        result = crystal.refine(model, measured, restraints, cycles=0, hydrogens=hydrogens)
        assert (len(result.model), result.hydrogens) == (atoms, hydrogens or "input")
        scores[hydrogens] = result.cycles[0].r_free
    assert scores["riding"] == pytest.approx(scores[None], abs=0.003)
    assert scores["none"] > scores["riding"] + 0.01


def test_the_command_takes_limits_and_a_way_with_hydrogens(command, tmp_path, capsys):
    for flags, hydrogens in (([], "riding"), (["--hydrogens", "none"], "none")):
        assert command("--resolution", "2:8", *flags) == 0
        report = json.loads((tmp_path / "refined.json").read_text())
        assert (report["hydrogens"], report["atoms"], report["converged"]) == (hydrogens, 47, True)
        assert 2 <= report["resolution"][0] < 2.02 < 6 < report["resolution"][1] <= 8
        assert f"The worst geometry:\n  {report['worst'][0]}\n" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        command("--resolution", "2-8")
    assert "'2-8' is not like 2.5 or 2.5:20" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["rice", "gaussian"])
def test_a_weight_of_zero_only_regularises_and_no_free_set_is_needed(peptide, monomers, target):
    model, data = (
        shaken(peptide[0], 0.2),
        dataclasses.replace(peptide[1], free=peptide[1].free & False),
    )
    restraints = crystal.build_restraints(model, monomers)
    tidied, fitted = (
        crystal.refine(model, data, restraints, target=target, weight=weight).cycles[-1]
        for weight in (0, None)
    )
    assert (tidied.weight, tidied.r_free) == (0, None)
    assert tidied.geometry.bond_rmsd < 0.005 < fitted.geometry.bond_rmsd
    assert fitted.r_work < tidied.r_work - 0.05


def test_the_maps_show_an_atom_that_was_left_out(peptide):
    model, data = peptide
    structure = model.structure.clone()
    lost = structure[0][0][3]["OG"][0].pos
    lost = gemmi.Position(*lost.tolist())
    structure[0][0][3].remove_atom("OG", "*")
    result = crystal.refine(crystal.Model(structure), data, None, cycles=0)
    for name, sigmas in (("mFo-DFc", 5), ("2mFo-DFc", 2)):
        values = gemmi.ComplexAsuData(
            data.cell, data.space_group, data.hkl, result.coefficients[name].astype("c8")
        )
        density = values.transform_f_phi_to_map(sample_rate=4)
        assert density.interpolate_value(lost) > sigmas * np.array(density).std()


def test_the_command_writes_four_files_and_the_same_bytes_twice(command, tmp_path, capsys, peptide):
    assert command("--cycles", "2") == command("--cycles", "2", "-o", "again.pdb") == 0
    for suffix in ("pdb", "mtz", "png", "json"):
        assert (tmp_path / f"refined.{suffix}").read_bytes() == (
            tmp_path / f"again.{suffix}"
        ).read_bytes()
    report, printed = json.loads((tmp_path / "refined.json").read_text()), capsys.readouterr().out
    assert (
        f"    2{report['r_work']:8.4f}{report['r_free']:8.4f}{report['mean_fom']:7.3f}" in printed
    )
    assert "Free set: FREE = 0" in printed
    model, written = peptide[0], crystal.read_model("refined.pdb")
    assert [*map(written.label, range(len(written)))] == [*map(model.label, range(len(model)))]
    assert written.u_tensors.any(axis=1).sum() == 46
    assert "PHENIX" not in (tmp_path / "refined.pdb").read_text()
    labels = {column.label: column.type for column in gemmi.read_mtz_file("refined.mtz").columns}
    assert [labels[k] for k in ("FWT", "PHWT", "DELFWT", "PHDELWT")] == list("FPFP")
    assert (
        command("--cycles", "0", "-o", "score.cif", model="refined.pdb", reflections="refined.mtz")
        == 0
    )
    again = json.loads((tmp_path / "score.json").read_text())
    for key in ("r_work", "r_free", "bond_rmsd"):
        assert again[key] == pytest.approx(report[key], abs=5e-4)


def test_a_seeded_free_set_is_saved_and_scoring_needs_no_library(
    command, data, monkeypatch, capsys
):
    mtz = gemmi.read_mtz_file(str(data / "crystal/5e5z.mtz"))
    mtz.remove_column(mtz.column_with_label("FREE").idx)
    mtz.write_to_file("bare.mtz")
    monkeypatch.delenv("CLIBD_MON")
    assert command("--cycles", "0", reflections="bare.mtz") == 0
    assert "geometry is not scored" in capsys.readouterr().out
    seeded, saved = (crystal.read_reflections(name) for name in ("bare.mtz", "refined.mtz"))
    np.testing.assert_array_equal(saved.free, seeded.free)
    assert "FreeR_flag = 0, 40 flagged" in saved.notes[-1]


def test_an_untidy_model_gives_the_same_result(command, data, tmp_path):
    lines = (data / "crystal/5e5z.pdb").read_text().splitlines()
    cut = [line[:66] if line.startswith(("ATOM", "HETATM")) else line[:70] for line in lines]
    untidy = "\r\n".join(cut).replace("SER A   5 ", "SER A   4A").replace("ASN A   6", "ASN A   5")
    (tmp_path / "untidy.pdb").write_bytes(untidy.encode())
    assert (
        command("--cycles", "1") == command("--cycles", "1", "-o", "b.pdb", model="untidy.pdb") == 0
    )
    assert (tmp_path / "refined.mtz").read_bytes() == (tmp_path / "b.mtz").read_bytes()
    assert "SER A   4A" in (tmp_path / "b.pdb").read_text()


@pytest.mark.parametrize(
    ("edit", "flags", "message"),
    [
        (("P 1 21 1 ", "P 1 2 1  "), [], "space group is P 1 2 1, but the data's is P 1 21 1"),
        (("   9.643 ", "  10.943 "), [], "differs from the data's"),
        (("HOH", "XYZ"), [], "no dictionary for XYZ"),
        ((), ["--labels", "A,B"], "no column 'A'"),
        ((), ["--monomers", "nowhere"], "not an unpacked monomer library"),
        ((), ["--cycles", "-1"], "cycles=-1 must be"),
        ((), ["--resolution", "-2"], "resolution"),
        ((), ["--weight", "nan"], "weight=nan must be"),
        ((), ["-o", "out.txt"], "must end in .pdb or .cif"),
        ((), ["-o", "model.pdb"], "would overwrite"),
        ((), ["-o", "no/such.pdb"], "does not exist"),
    ],
)
def test_a_failure_is_one_line_and_leaves_earlier_output(
    command, data, tmp_path, capsys, edit, flags, message
):
    text = (data / "crystal/5e5z.pdb").read_text()
    (tmp_path / "model.pdb").write_text(text.replace(*edit) if edit else text)
    (tmp_path / "refined.mtz").write_text("earlier")
    assert command(*flags, model="model.pdb") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pdb", "refined.mtz"]
    assert (tmp_path / "refined.mtz").read_text() == "earlier"
