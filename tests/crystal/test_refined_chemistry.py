"""Links, gaps and special positions come through a refinement."""

import gemmi
import numpy as np
import pytest

from molecules import TWOFOLD, cysteine, half_cystine, link_record, model_of, regularised
from xraygrad import crystal


def measured(model):
    """The model's amplitudes to 1.5 Å, from gemmi, with 3% of noise."""
    structure, rng = model.structure, np.random.default_rng(0)
    cell, group = structure.cell, structure.find_spacegroup()
    hkl, calculator = (
        gemmi.make_miller_array(cell, group, 1.5),
        gemmi.StructureFactorCalculatorX(cell),
    )
    f = np.abs([calculator.calculate_sf_from_model(structure[0], index) for index in hkl.tolist()])
    f *= rng.normal(1, 0.03, len(f))
    return crystal.Reflections(hkl, f, 0.03 * f + 0.1, rng.random(len(f)) < 0.1, cell, group, [])


@pytest.fixture(scope="module")
def bridge(monomers):
    """The rows of half a cystine on a twofold axis, and its data with a water on another."""
    model = half_cystine()
    xyz = regularised(model, crystal.build_restraints(model, monomers)).xyz
    rows = [(*row[:4], x, 1) for row, x in zip(cysteine(1, (0, 0, 0)), xyz, strict=True)]
    return rows, measured(model_of(TWOFOLD, *rows, ("HOH", 2, "O", "O", (12, 9, 0), 0.5)))


@pytest.mark.parametrize("occupancy", [1, 0.5])
def test_a_disulfide_and_a_water_on_twofold_axes(bridge, monomers, occupancy):
    rows, data = bridge
    rows = [(*row[:4], row[4] + (0.1, 0, 0), 1) for row in rows]
    model = model_of(TWOFOLD, *rows, ("HOH", 2, "O", "O", (12.2, 9.2, 0.1), occupancy))
    result = crystal.refine(model, data, crystal.build_restraints(model, monomers), cycles=4)
    (sulfur, *_, water), cell = result.model.xyz, result.model.structure.cell
    assert 2 * np.hypot(sulfur[0], sulfur[2]) == pytest.approx(2.03, abs=0.02)
    (link,) = result.model.structure.connections
    assert (link.type, link.asu) == (gemmi.ConnectionType.Disulf, gemmi.Asu.Different)
    assert water[::2] == pytest.approx([cell.a / 2, 0], abs=1e-4)
    assert water[1] - sulfur[1] == pytest.approx(9 - rows[0][4][1], abs=0.05)
    assert result.model.occupancies[-1] == 0.5
    assert result.model.b_factors[-1] == pytest.approx(10, abs=3)
    assert any("A/HOH 2/O is held on a special position" in note for note in result.notes)


def test_a_declared_gap_is_still_open_after_two_refinements(data, monomers, tmp_path):
    record, path = link_record(("", "HIS", 3), ("", "SER", 4), name="gap"), tmp_path / "model.pdb"
    text = (data / "crystal/5e5z.pdb").read_text()
    path.write_text(text.replace("CRYST1", f"{record}\nCRYST1"))
    reflections = crystal.read_reflections(data / "crystal/5e5z.mtz")
    for name in ("first.pdb", "second.pdb"):
        model = crystal.read_model(path)
        restraints = crystal.build_restraints(model, monomers)
        assert len(restraints.terms["omega_nll"].indices) == 4
        crystal.save(
            crystal.refine(model, reflections, restraints, cycles=1), path := tmp_path / name
        )
    assert [link.link_id for link in crystal.read_model(path).structure.connections] == ["gap"]


@pytest.mark.long
def test_a_glycoproteins_sugars_stay_bonded_and_are_declared(data, more_monomers):
    model = crystal.read_model(data / "crystal/2h6o.pdb.gz")
    reflections = crystal.read_reflections(data / "crystal/2h6o.mtz.gz", resolution=7.0)
    result = crystal.refine(
        model,
        reflections,
        crystal.build_restraints(model, more_monomers),
        cycles=2,
        hydrogens="none",
    )
    structure = result.model.structure
    ends = [
        [structure[0].find_cra(p).atom for p in (k.partner1, k.partner2)]
        for k in structure.connections
    ]
    lengths = [a.pos.dist(b.pos) for a, b in ends if "C1" in (a.name, b.name)]
    assert lengths == pytest.approx([1.42] * (87 + 14), abs=0.1)
    assert len(result.cycles[0].geometry.broken) > 10
    assert result.cycles[-1].geometry.broken == []
