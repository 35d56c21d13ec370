"""Models whose cell, space group or frame is not quite that of their data."""

import gemmi
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from reflection_files import exact_structure_factors, sorted_indices
from xraygrad import crystal
from xraygrad.crystal._placement import reconcile

CELL = (22, 25, 28, 90, 90, 90)


def structure_in(group, cell=CELL):
    """Sixty atoms in a cluster that is two cells from the origin."""
    xyz = np.random.default_rng(0).normal(50, 4, (60, 3))
    lines = [
        f"HETATM{n:5}  O   HOH A{n:4}    {x:8.3f}{y:8.3f}{z:8.3f}  1.00 20.00           O\n"
        for n, (x, y, z) in enumerate(xyz, 1)
    ]
    structure = gemmi.read_pdb_string("".join(lines))
    structure.cell, structure.spacegroup_hm = gemmi.UnitCell(*cell), group
    structure.setup_cell_images()
    return structure


def data_of(structure, merged_in=None):
    group = gemmi.SpaceGroup(merged_in) if merged_in else structure.find_spacegroup()
    hkl = sorted_indices(structure.cell, group, 2.5)
    values = np.abs(exact_structure_factors(structure, hkl))
    free, cell = np.arange(len(hkl)) % 15 == 0, gemmi.UnitCell(*structure.cell.parameters)
    return crystal.Reflections(hkl, values, 1 + 0 * values, free, cell, group)


@pytest.mark.parametrize("stretch", [(1.01, 1, 1), (0.97, 1.03, 1.02)])
@pytest.mark.parametrize("way", ["keep their Cartesian", "is moved", "keep their fractional"])
def test_a_model_in_a_slightly_other_cell_is_put_where_the_data_have_it(stretch, way):
    truth = crystal.Model(structure_in("P 21 21 21"))
    data, centre = data_of(truth.structure), truth.xyz.mean(axis=0)
    xyz = {
        "keep their Cartesian": truth.xyz,
        "is moved": truth.xyz + centre * stretch - centre,
        "keep their fractional": truth.xyz * stretch,
    }[way]
    cell = (*np.multiply(CELL[:3], stretch), *CELL[3:])
    given = crystal.Model(structure_in("P 21 21 21", cell)).moved(xyz)
    model, _ = reconcile(given, data)
    np.testing.assert_allclose(model.xyz, truth.xyz, atol=1e-6)
    assert model.structure.cell.parameters == CELL
    assert model.notes[0].startswith("The model takes the data's cell, 22 25 28 90 90 90, for its")
    assert way in model.notes[1]
    assert reconcile(model, data)[0].notes == model.notes
    np.testing.assert_array_equal(reconcile(given, data, move=False)[0].xyz, given.xyz)


@pytest.mark.parametrize(
    ("group", "merged_in", "cell"),
    [
        ("P 21 21 21", "P 2 2 2", CELL),
        ("P 21 21 21", "P 21 21 2", CELL),
        ("P 43", "P 41", (25, 25, 28, 90, 90, 90)),
    ],
)
def test_data_merged_without_the_models_screw_axes_take_its_group(group, merged_in, cell, tmp_path):
    structure = structure_in(group, cell)
    result = crystal.refine(crystal.Model(structure), data_of(structure, merged_in), None, cycles=0)
    assert result.cycles[0].r_work < 0.02
    np.testing.assert_array_equal(result.data.hkl, data_of(structure).hkl)
    assert any(f"take the model's space group, {group}" in note for note in result.notes)
    model, maps, *_ = crystal.save(result, tmp_path / "out.pdb")
    assert gemmi.read_mtz_file(str(maps)).spacegroup.hm == group
    assert gemmi.read_structure(str(model)).spacegroup_hm == group


RHOMBOHEDRAL, HEXAGONAL = (21, 21, 21, 80, 80, 80), (27, 27, 42.2, 90, 90, 120)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (("P 21 21 21", (24, *CELL[1:])), ("P 21 21 21",), "by over 5% or 5°"),
        (("P 2 2 2",), ("P 21 21 21",), "is P 2 2 2, but the data's is P 21 21 21"),
        (("P 1 21 1",), ("P 2 2 2",), "is P 1 21 1, but the data's is P 2 2 2"),
        (("C 2 2 21",), ("P 2 2 2",), "is C 2 2 21, but the data's is P 2 2 2"),
        (("R 3", RHOMBOHEDRAL), ("H 3", HEXAGONAL), "on rhombohedral axes of R 3, but the data"),
    ],
)
def test_a_model_of_another_crystal_is_refused_with_the_cause(model, data, message):
    with pytest.raises(crystal.CrystalError, match=message):
        reconcile(crystal.Model(structure_in(*model)), data_of(structure_in(*data)))


@pytest.mark.parametrize("given", ["R 3", "H 3", "R 3:H", ""])
@pytest.mark.parametrize(("cell", "name"), [(RHOMBOHEDRAL, "R 3"), (HEXAGONAL, "H 3")])
def test_either_axes_of_a_rhombohedral_group_go_by_any_name(given, cell, name, tmp_path):
    data = data_of(structure_in(name, cell))
    model, same = reconcile(crystal.Model(structure_in(given, cell)), data)
    assert same is data
    assert model.structure.find_spacegroup() == data.space_group
    crystal.write_model(model, tmp_path / "out.pdb")
    assert gemmi.read_structure(str(tmp_path / "out.pdb")).spacegroup_hm == name


def with_scale(tmp_path, structure, matrix, vector):
    scale = "".join(
        "SCALE{}    {:10.6f}{:10.6f}{:10.6f}{:15.5f}\n".format(n + 1, *matrix[n], vector[n])
        for n in range(3)
    )
    text = structure.make_pdb_string().replace("HETATM", scale + "HETATM", 1)
    (tmp_path / "model.pdb").write_text(text)
    return crystal.read_model(tmp_path / "model.pdb")


@pytest.mark.parametrize(
    "matrix", [np.diag(1 / np.array([23, 25, 28])), np.eye(3), np.zeros((3, 3))], ids=range(3)
)
def test_a_stale_scale_record_is_ignored(tmp_path, matrix):
    truth = crystal.Model(structure_in("P 21 21 21"))
    model = with_scale(tmp_path, truth.structure, matrix, (0, 0, 0))
    assert model.notes == ["The model's SCALE matrix does not match its cell, and is ignored"]
    np.testing.assert_array_equal(model.xyz, truth.xyz)
    np.testing.assert_allclose(model.structure.cell.orth.mat.tolist(), np.diag(CELL[:3]))
    assert len(model.structure.cell.images) == 3


@pytest.mark.parametrize("turn", [(0, 0, 0), (0.3, -1, 2)])
def test_a_model_on_other_axes_is_moved_to_the_standard_ones(tmp_path, turn):
    truth, shift = crystal.Model(structure_in("P 21 21 21")), np.array([3.0, -2, 5])
    rotation, to_fractions = Rotation.from_rotvec(turn).as_matrix(), np.diag(1 / np.array(CELL[:3]))
    given = truth.moved((truth.xyz - shift) @ rotation)
    model = with_scale(tmp_path, given.structure, to_fractions @ rotation, to_fractions @ shift)
    assert "moved to the standard ones" in model.notes[0]
    np.testing.assert_allclose(model.xyz, truth.xyz, atol=0.003)
    crystal.write_model(model, tmp_path / "out.cif")
    assert crystal.read_model(tmp_path / "out.cif").notes == []


def test_an_assemblys_symmetry_operator_follows_the_cell(data, tmp_path):
    model = crystal.read_model(data / "crystal/4hg7.cif.gz")
    structure = model.structure.clone()
    structure.cell = gemmi.UnitCell(72.9, 72.9, 102, 90, 90, 120)
    hkl = sorted_indices(structure.cell, structure.find_spacegroup(), 8)
    ones = np.ones(len(hkl))
    other = crystal.Reflections(
        hkl, ones, ones, 0 * ones, structure.cell, structure.find_spacegroup()
    )
    for name in ("out.cif", "out.pdb"):
        crystal.write_model(reconcile(model, other, move=False)[0], tmp_path / name)
        dimer = gemmi.read_structure(str(tmp_path / name)).assemblies[1]
        shift = dimer.generators[0].operators[1].transform.vec.tolist()
        assert shift == pytest.approx([-72.9 / 2, 72.9 * 0.75**0.5, -102 / 6], abs=1e-3)
