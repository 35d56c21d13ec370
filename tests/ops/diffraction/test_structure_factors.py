"""Structure factors, against gemmi's direct sum."""

import gemmi
import numpy as np
import pytest
import warp as wp

import xraygrad as xg
from arrays import REALS, bits, poisoned, put
from oracles import finite_differences
from small_crystals import CELLS, structure_of


def by_gemmi(structure, hkl):
    calculator = gemmi.StructureFactorCalculatorX(structure.cell)
    return np.array([calculator.calculate_sf_from_model(structure[0], h) for h in hkl.tolist()])


def ours(structure, hkl, real=np.float32):
    atoms = [site.atom for site in structure[0].all()]
    adp = [atom.b_iso for atom in atoms]
    if any(atom.aniso.nonzero() for atom in atoms):
        sphere = np.array([1, 1, 1, 0, 0, 0]) / (8 * np.pi**2)
        adp = [a.aniso.elements_pdb() if a.aniso.nonzero() else a.b_iso * sphere for a in atoms]
    diffraction = xg.Diffraction(
        hkl, structure.cell, structure.find_spacegroup(), [a.element.name for a in atoms]
    )
    arrays = [put(x, real) for x in ([a.pos.tolist() for a in atoms], adp, [a.occ for a in atoms])]
    return xg.structure_factors(*arrays, diffraction).numpy() @ [1, 1j]


def random_atoms(rng, count, anisotropic):
    spreads = rng.uniform(5, 30, count)
    if anisotropic:
        spreads = np.c_[rng.uniform(0.1, 0.3, (count, 3)), rng.uniform(-0.05, 0.05, (count, 3))]
    return [rng.uniform(-20, 20, (count, 3)), spreads, rng.uniform(0.2, 1, count)]


def test_every_space_group_with_atoms_on_special_positions():
    rng = np.random.default_rng(0)
    settings = [gemmi.SpaceGroup(name) for name in ("R 3 2:R", "P 1 1 21", "I 1 2 1", "F d -3 m:2")]
    for k, group in enumerate([*map(gemmi.find_spacegroup_by_number, range(1, 231)), *settings]):
        cell = {"R 3 2:R": (13, 13, 13, 77, 77, 77), "P 1 1 21": (11, 13, 17, 90, 90, 103)}.get(
            group.xhm(), CELLS[group.crystal_system_str()]
        )
        hkl = np.r_[[[0, 0, 0], [0, 0, 2], [2, 2, 0]], rng.integers(-6, 7, (30, 3))]
        for anisotropic in (False, True) if k % 3 == 0 else (k % 3 == 1,):
            xyz, adp, occupancies = random_atoms(rng, 5, anisotropic)
            xyz[:2] = (0, 0, 0), (0, 0, 3.3)
            structure = structure_of(cell, group, ["Fe", "O", "C", "H", "C"], xyz, adp, occupancies)
            expected = by_gemmi(structure, hkl)
            scale = np.sqrt(np.mean(np.abs(expected[3:]) ** 2)) + 1
            np.testing.assert_allclose(
                ours(structure, hkl), expected, 1e-5, 2e-5 * scale, err_msg=group.xhm()
            )


@pytest.mark.parametrize("real", REALS)
@pytest.mark.parametrize(
    ("model", "reflections"), [("5e5z.pdb", "5e5z.mtz"), ("1g8a.pdb.gz", "1g8a.mtz.gz")]
)
def test_real_structures(data, model, reflections, real):
    structure = gemmi.read_structure(str(data / "crystal" / model))
    hkl = gemmi.read_mtz_file(str(data / "crystal" / reflections)).make_miller_array()
    hkl = hkl[:: 1 + len(hkl) // 500]
    expected = by_gemmi(structure, hkl)
    error = np.abs(ours(structure, hkl, real) - expected)
    assert error.max() < (1e-4 if real is np.float32 else 1e-6) * np.sqrt(
        np.mean(np.abs(expected) ** 2)
    )


def assert_polar(value, size, degrees):
    assert abs(value) == pytest.approx(size, rel=2e-5)
    assert np.angle(value, deg=True) == pytest.approx(degrees, abs=0.006)


def test_one_carbon():
    diffraction = xg.Diffraction([[1, 2, 3]], (20, 20, 30, 90, 90, 90), "P 41", ["C"])
    value = xg.structure_factors(
        wp.array([[2.2, 5.4, 9.9]], dtype=wp.vec3), put([20]), put([1]), diffraction
    )
    assert_polar(complex(*value.numpy()[0]), 8.4562, -114.51)


def test_a_model_with_a_b_of_zero_and_tensors_that_are_not_positive(data):
    structure = gemmi.read_structure(str(data / "crystal/5e5z.pdb"))
    assert_polar(ours(structure, np.array([[1, 2, 3]]))[0], 42.463, -135.12)


@pytest.mark.parametrize("anisotropic", [False, True])
@pytest.mark.parametrize("group", ["C 1 2 1", "P 61 2 2"])
def test_gradients_match_finite_differences_on_a_tape_and_through_the_vjp(group, anisotropic):
    rng = np.random.default_rng(1)
    inputs, seed = random_atoms(rng, 3, anisotropic), rng.normal(size=(150, 2))
    cell = CELLS[gemmi.SpaceGroup(group).crystal_system_str()]
    diffraction = xg.Diffraction(rng.integers(-6, 7, (150, 3)), cell, group, ["S", "C", "S"])

    def total(k, x):
        arrays = [put(x if j == k else given, "f8") for j, given in enumerate(inputs)]
        return np.sum(seed * xg.structure_factors(*arrays, diffraction).numpy())

    expected = [finite_differences(lambda x, k=k: total(k, x), x) for k, x in enumerate(inputs)]
    arrays = [put(x, "f8", grad=True) for x in inputs]
    for array in arrays:
        array.grad.fill_(1.0)
    with wp.Tape() as tape:
        out = xg.structure_factors(*arrays, diffraction)
    tape.backward(grads={out: put(seed, "f8")})
    for array, name, right in zip(arrays, ("xyz", "adp", "occupancies"), expected, strict=True):
        np.testing.assert_allclose(array.grad.numpy() - 1, right, atol=1e-6 * np.abs(right).max())
        single = poisoned(right.shape)
        xg.structure_factors_vjp(
            *map(put, inputs), diffraction, seed=put(seed), **{f"out_grad_{name}": single}
        )
        np.testing.assert_allclose(single.numpy(), right, atol=1e-4 * np.abs(right).max())


def plans(atoms, reflections):
    rng = np.random.default_rng(2)
    arrays = [put(x) for x in random_atoms(rng, atoms, False)]
    hkl = rng.integers(-20, 21, (reflections, 3))
    arrays.append(xg.Diffraction(hkl, (50, 60, 70, 90, 90, 90), 19, rng.choice(["C", "N"], atoms)))
    forward, grad = xg.plan(xg.structure_factors, *arrays), poisoned((atoms, 3))
    seed = put(rng.normal(size=(reflections, 2)))
    return forward, xg.plan(xg.structure_factors_vjp, *arrays, seed=seed, out_grad_xyz=grad), grad


def test_the_bits_repeat_with_any_number_of_threads(monkeypatch):
    (forward, backward, grad), seen = plans(300, 2000), set()
    for run in range(6):
        monkeypatch.setenv("XRAYGRAD_NUM_THREADS", str(1 + run % 3))
        backward.run()
        seen.add(tuple(bits(forward.run(), grad)))
    assert len(seen) == 1


def test_scratch_grows_with_atoms_plus_reflections():
    atoms, reflections = 50_000, 500_000
    for plan in plans(atoms, reflections)[:2]:
        assert plan.scratch_bytes < 2**27 + 300 * atoms + 16 * reflections


@pytest.mark.parametrize(("atoms", "reflections"), [(0, 5), (5, 0), (0, 0)])
def test_nothing_scatters_nothing(atoms, reflections):
    forward, backward, grad = plans(atoms, reflections)
    forward.result.fill_(7.0)
    backward.run()
    assert forward.run().shape == (reflections, 2)
    assert not forward.result.numpy().any()
    assert not grad.numpy().any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hkl": [[1, 2.5, 3]]}, r"hkl\[0, 1\]=2.5 must be a whole number"),
        ({"hkl": [1, 2, 3]}, "hkl must be"),
        ({"cell": (9, 9, 9)}, "three lengths and three angles"),
        ({"cell": (9, 9, 9, 10, 10, 170)}, "enclose a volume"),
        ({"cell": (9, 10, 9, 90, 90, 90)}, "does not have the symmetry of P 4"),
        ({"space_group": "P 5"}, "is not known"),
        ({"elements": ["C", "Zz"]}, "'Zz', which has no X-ray form factor"),
        ({"elements": "CO"}, "must be a list"),
        ({"elements": ["C"]}, "elements for 1 atoms, but xyz has 2"),
        ({"adp": np.ones((2, 3))}, r"must have shape \(2,\) or \(2, 6\)"),
        ({"adp": [1, np.inf]}, r"adp\[1\]=inf must be finite"),
    ],
)
def test_bad_arguments_are_named(change, message):
    fixed = {
        "hkl": [[1, 2, 3]],
        "cell": (9, 9, 9, 90, 90, 90),
        "space_group": "P 4",
        "elements": ["C", "O"],
        "adp": [1, 1],
    } | change
    arrays = put(np.ones((2, 3))), put(fixed.pop("adp")), put([1, 1])
    with pytest.raises(xg.ContractError, match=message):
        xg.structure_factors(*arrays, xg.Diffraction(**fixed))
