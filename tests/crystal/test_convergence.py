"""Refinement from where users start: wrong B, a misplaced model, a poor one, and weak waters."""

import gemmi
import numpy as np
import pytest
import warp as wp
from scipy.spatial.transform import Rotation

from arrays import put
from crystal_oracles import shaken
from xraygrad import crystal
from xraygrad.crystal._solve.curvature import InverseHessian, geometry_rows, jacobian_of
from xraygrad.crystal._solve.weight import AutomaticWeight


def simulated(model, d_min, noise=0.03):
    """A model's amplitudes by gemmi's direct sum, with relative noise and no bulk solvent."""
    structure, rng = model.structure, np.random.default_rng(0)
    cell, group = structure.cell, structure.find_spacegroup()
    hkl, calculator = (
        gemmi.make_miller_array(cell, group, d_min),
        gemmi.StructureFactorCalculatorX(cell),
    )
    exact = np.abs([calculator.calculate_sf_from_model(structure[0], h) for h in hkl.tolist()])
    sigmas = noise * (exact + 0.1 * exact.mean())
    measured, free = np.abs(rng.normal(exact, sigmas)), rng.random(len(hkl)) < 0.1
    return crystal.Reflections(hkl, measured, sigmas, free, cell, group)


@pytest.fixture(scope="module")
def two_chains(data):
    """Two stretches of 1G8A as the chains of a small crystal in P 21 21 21, with every B 25."""
    structure = crystal.read_model(data / "crystal/1g8a.pdb.gz", hydrogens=False).structure
    whole, parts = structure[0]["A"], gemmi.Model(1)
    for name, first in (("A", 56), ("B", 84)):
        chain = parts.add_chain(name)
        for residue in whole[first : first + 15]:
            chain.add_residue(residue).subchain = ""
    structure = gemmi.Structure()
    structure.add_model(parts)
    structure.cell, structure.spacegroup_hm = gemmi.UnitCell(34, 38, 42, 90, 90, 90), "P 21 21 21"
    structure.setup_cell_images()
    model = crystal.Model(structure)
    model = model.moved(model.xyz - model.xyz.mean(axis=0) + (4, 5, 5), np.full(len(model), 25.0))
    return model, simulated(model, 2.5)


def rms(vectors):
    return np.sqrt(np.mean(np.sum(vectors**2, axis=1)))


def refined(model, data, monomers, **options):
    restraints = crystal.build_restraints(model, monomers)
    return crystal.refine(model, data, restraints, **{"hydrogens": "none"} | options)


@pytest.mark.parametrize("b", [0, 90])
def test_the_overall_b_goes_into_the_atoms(two_chains, monomers, b):
    truth, data = two_chains
    result = refined(truth.moved(truth.xyz, np.full(len(truth), b)), data, monomers, cycles=1)
    assert np.percentile(result.model.b_factors, [5, 95]) == pytest.approx([25, 25], abs=5)
    assert abs(np.mean(result.overall_b[:3])) < 1


@pytest.mark.parametrize("together", [True, False])
def test_chains_that_are_far_off_come_back(two_chains, monomers, together):
    truth, data = two_chains
    xyz, chains = truth.xyz.copy(), np.array([truth.label(k)[0] for k in range(len(truth))])
    for rows, sign in (
        [(chains != "", 1)] if together else [(chains == "A", 1), (chains == "B", -1)]
    ):
        centre, turn = xyz[rows].mean(axis=0), Rotation.from_rotvec([1, 2 * sign, 2], degrees=True)
        xyz[rows] = turn.apply(xyz[rows] - centre) + centre + (1, 0.5, sign)
    result = refined(truth.moved(xyz), data, monomers, cycles=1)
    assert rms(xyz - truth.xyz) > 1.5
    assert rms(result.model.xyz - truth.xyz) < 0.15
    assert any("first refined as 2 rigid bodies" in note for note in result.notes)


def test_rigid_bodies_keep_the_origin_along_a_polar_axis(data, monomers):
    model = crystal.read_model(data / "crystal/5e5z.pdb")
    measured = crystal.read_reflections(data / "crystal/5e5z.mtz")
    result = refined(model.moved(model.xyz + np.array([1, 0, 0.7])), measured, monomers, cycles=1)
    assert rms(result.model.xyz - model.xyz) < 0.15


def test_it_runs_until_converged_unless_cycles_are_given(two_chains, monomers):
    truth, data = two_chains
    start = shaken(truth, 0.5)
    result = refined(start, data, monomers)
    longer = refined(start, data, monomers, cycles=len(result.cycles) + 1)
    assert (result.converged, len(longer.cycles)) == (True, len(result.cycles) + 2)
    assert longer.cycles[: len(result.cycles)] == result.cycles
    assert longer.cycles[-1].r_work > result.cycles[-1].r_work - 0.002
    assert rms(result.model.xyz - truth.xyz) < 0.15
    assert refined(start, data, monomers, cycles=1).converged is False


def test_the_weight_falls_if_the_data_strain_the_geometry(two_chains, monomers):
    distorted = shaken(two_chains[0], 0.04)
    _, first, *_, last = refined(distorted, simulated(distorted, 2.2, noise=0.08), monomers).cycles
    assert last.weight < first.weight
    assert last.geometry.strain <= 1 < first.geometry.strain


@pytest.mark.parametrize(("inherent", "least", "most"), [(0, 1, 3), (1.2, 3, 9)])
def test_the_weight_does_not_chase_strain_that_is_in_the_restraints(inherent, least, most):
    def geometry(weight):
        return crystal.Geometry(0.01, 2, inherent or 0.75 * weight ** (1 / 3), [], [], [])

    weight, before = AutomaticWeight(resolution=3.0), geometry(9)
    while weight.adjust(before, after := geometry(weight.value)):
        before = after
    assert least < weight.value < most


@pytest.mark.long
def test_a_poor_model_gains_weight_but_no_merit_from_overfitting(data, monomers):
    model = crystal.read_model(data / "crystal/5d5w_mr.pdb.gz")
    measured = crystal.read_reflections(data / "crystal/5d5w.mtz.gz")
    start, first, *_, last = refined(model, measured, monomers).cycles
    assert last.weight > first.weight
    assert last.r_free - last.r_work > start.r_free - start.r_work + 0.03
    # The figure of merit is the cosine that σA expects, so it too must not reward that gap.
    assert last.mean_fom < start.mean_fom + 0.02


def test_waters_that_are_not_there_stay_or_are_named(two_chains, monomers):
    truth, data = two_chains
    structure, rng = truth.structure.clone(), np.random.default_rng(0)
    places = rng.uniform(truth.xyz.min(axis=0) - 3, truth.xyz.max(axis=0) + 3, (200, 3))
    gaps = np.linalg.norm(places[:, None] - truth.xyz, axis=2).min(axis=1)
    water = gemmi.read_pdb_string(f"{'HETATM    1  O   HOH W   1':30}{'   0.000' * 3}  1.00 25.00")[
        0
    ][0][0]
    chain = structure[0].add_chain("W")
    for number, place in enumerate(places[(gaps > 2.8) & (gaps < 5)][:8], 1):
        water.seqid.num, water[0].pos = number, gemmi.Position(*place)
        chain.add_residue(water)
    model = crystal.Model(structure)
    result = refined(model, data, monomers, cycles=3)
    (note,) = (note for note in result.notes if note.startswith("Waters and ions to check"))
    named = note.partition(": ")[2].split(", ")
    assert named == [model.label(k) for k in range(len(truth), len(model))]


def test_the_preconditioner_nearly_inverts_the_restraints_hessian(data, monomers):
    model = crystal.read_model(data / "crystal/5e5z.pdb")
    restraints = crystal.build_restraints(model, monomers)
    jacobian = jacobian_of([*geometry_rows(model.xyz, restraints.terms)], len(model))
    size, inverse = (
        3 * len(model),
        InverseHessian(jacobian, np.full(3 * len(model), 100.0), wp.get_device()),
    )
    step = 1e-4 * np.eye(size).reshape(size, -1, 3)
    xyz = put(model.xyz + np.concatenate([step, -step]), "f8", grad=True)
    with wp.Tape() as tape:
        loss = restraints.nll(xyz)
    tape.backward(grads={loss: wp.ones_like(loss)})
    ahead, behind = xyz.grad.numpy().reshape(2, size, size)
    values, axes = np.linalg.eigh((ahead - behind) / 2e-4)
    hessian = axes * (np.maximum(values, 0) + 100) @ axes.T
    columns = [put(column) for column in np.eye(size)]
    for column in columns:
        inverse.apply(column)
    matrix = np.array([column.numpy() for column in columns])
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-7)
    spectrum = np.linalg.eigvals(matrix @ hessian).real
    assert 0 < spectrum.max() / spectrum.min() < np.linalg.cond(hessian) / 10
