"""Structure factors by FFT, against the direct sum in float64, which has its own tests."""

import pickle

import gemmi
import numpy as np
import pytest
import warp as wp
from hypothesis import given
from hypothesis import strategies as st

import xraygrad as xg
from arrays import bits, poisoned, put, relative_error
from small_crystals import CELLS
from xraygrad._ops.diffraction import fft_of_density
from xraygrad._ops.diffraction.form_factors import fewest_gaussians, form_factor

NAMES = ("xyz", "adp", "occupancies")
CRYSTALS = {
    "P 1": (21, 25, 30, 75, 100, 112),
    "C 1 2 1": (50, 20, 27, 90, 110, 90),
    "P 61 2 2": (30, 30, 45, 90, 90, 120),
    "R 3": (40, 40, 30, 90, 90, 120),
    "F 2 3": (45, 45, 45, 90, 90, 90),
}


def random_atoms(rng, shape, b_range=(2, 200), anisotropic=False):
    """Positions, ADPs and occupancies. U has random axes, and any B in the range along each."""
    adp = rng.uniform(*b_range, shape)
    if anisotropic:
        axes = np.linalg.qr(rng.normal(size=(*shape, 3, 3)))[0]
        u = axes * rng.uniform(*b_range, (*shape, 1, 3)) @ axes.swapaxes(-1, -2) / (8 * np.pi**2)
        adp = u[..., [0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]
    arrays = rng.uniform(-20, 40, (*shape, 3)), adp, rng.uniform(0.3, 1, shape)
    return [x.astype("f4") for x in arrays]


def experiment(group, resolution, atoms, cell=None):
    cell = cell or CRYSTALS[group]
    hkl = gemmi.make_miller_array(gemmi.UnitCell(*cell), gemmi.SpaceGroup(group), resolution)
    return hkl, cell, group, np.resize(list("CHNCOHCSH"), atoms)


def results(atoms, crystal, method, real, jvp=False):
    """The value, the three gradients for a fixed seed, and perhaps a tangent."""
    arrays = *(put(x, real) for x in atoms), xg.Diffraction(*crystal, method=method)
    value, rng = xg.structure_factors(*arrays).numpy(), np.random.default_rng(1)
    grads = {f"out_grad_{k}": put(x * np.nan, real) for k, x in zip(NAMES, atoms, strict=True)}
    xg.structure_factors_vjp(*arrays, seed=put(rng.normal(size=value.shape), real), **grads)
    found = [value, *(grad.numpy() for grad in grads.values())]
    if jvp:
        tangents = [put(x * rng.normal(size=x.shape) / np.abs(x).mean(), real) for x in atoms]
        along = dict(zip(NAMES, tangents, strict=True))
        found.append(xg.jvp(xg.structure_factors, *arrays, tangents=along).numpy())
    return found


def assert_accurate(atoms, crystal, jvp=False):
    right = results(atoms, crystal, "direct", "f8", jvp)
    value, *derivatives = map(relative_error, results(atoms, crystal, "fft", "f4", jvp), right)
    assert value < 2e-4, crystal[1:3]
    assert max(derivatives) < 1e-3, crystal[1:3]


@pytest.mark.parametrize("anisotropic", [False, True])
@pytest.mark.parametrize("resolution", [1.2, 2.0, 3.5])
@pytest.mark.parametrize("group", CRYSTALS)
def test_the_value_the_gradients_and_the_tangent(group, resolution, anisotropic):
    atoms = random_atoms(np.random.default_rng(0), (27,), anisotropic=anisotropic)
    assert_accurate(atoms, experiment(group, resolution, 27), jvp=anisotropic)


@pytest.mark.parametrize("anisotropic", [False, True])
@pytest.mark.parametrize("resolution", [1.0, 3.0])
@pytest.mark.parametrize(
    ("first", "others"), [(2, 2), (200, 200), (2, 200), (0, 999), (-7.9, 30), (10, 1999)]
)
def test_one_atom_far_sharper_than_the_rest(first, others, resolution, anisotropic):
    count = 3 if others > 999 else 60
    atoms = random_atoms(np.random.default_rng(0), (count,), (others / 2 + 1, others), anisotropic)
    b = first * resolution**2 if first < 0 else first
    atoms[1][0] = b * np.repeat([1, 0], 3) / (8 * np.pi**2) if anisotropic else b
    assert_accurate(atoms, experiment("P 1", resolution, count))


def test_every_space_group_with_absent_and_repeated_reflections():
    rng = np.random.default_rng(0)
    settings = [gemmi.SpaceGroup(name) for name in ("R 3 2:R", "I 1 2 1", "F d -3 m:2", "A 1")]
    for k, group in enumerate([*map(gemmi.find_spacegroup_by_number, range(1, 231)), *settings]):
        cell = (13, 13, 13, 77, 77, 77) if group.ext == "R" else CELLS[group.crystal_system_str()]
        hkl = np.r_[[[0, 0, 2], [2, 2, 0], [-2, -2, 0]] * 2, rng.integers(-4, 5, (80, 3))]
        atoms = random_atoms(rng, (5,), (2, 40), anisotropic=k % 2)
        atoms[0][:2] = (0, 0, 0), (0, 0, 3.3)
        assert_accurate(atoms, (hkl, cell, group, ["Fe", "O", "C", "H", "N"]))


@given(
    st.tuples(*[st.floats(4, 60)] * 3),
    st.tuples(*[st.floats(62, 118)] * 3),
    st.tuples(*[st.integers(1, 9)] * 3),
    st.sampled_from(["P 1", "P -1", "I 1", "F 1"]),
)
def test_any_cell_with_reflections_that_reach_further_one_way(lengths, angles, highest, group):
    rng, highest = np.random.default_rng(0), np.array(highest)
    hkl = np.r_[[[0, 0, 0]], rng.integers(-highest, highest + 1, (200, 3))]
    atoms = random_atoms(rng, (9,), (2, 30), anisotropic=True)
    assert_accurate(atoms, (hkl, lengths + angles, group, list("CNOSHCCCC")))


@pytest.mark.parametrize(
    ("model", "reflections"), [("5e5z.pdb", "5e5z.mtz"), ("2r4r.pdb.gz", "2r4r.mtz.gz")]
)
def test_real_structures(data, model, reflections):
    structure = gemmi.read_structure(str(data / "crystal" / model))
    hkl = gemmi.read_mtz_file(str(data / "crystal" / reflections)).make_miller_array()
    sites = [site.atom for site in structure[0].all()]
    adp = [a.aniso.elements_pdb() if model == "5e5z.pdb" else a.b_iso for a in sites]
    atoms = [
        np.array(x, "f4") for x in ([a.pos.tolist() for a in sites], adp, [a.occ for a in sites])
    ]
    lattice = structure.cell, structure.find_spacegroup()
    assert_accurate(
        atoms, (hkl[:: 1 + len(hkl) // 2000], *lattice, [a.element.name for a in sites])
    )


@pytest.mark.parametrize("resolution", [0.5, 1.0, 2.0, 8.0, 100.0])
def test_every_elements_shortened_form_factor(resolution, cpu):
    squares = np.linspace(0, 1 / (2 * resolution) ** 2, 301)
    for table in (gemmi.Element(number).it92 for number in range(1, 99)):
        whole = np.array([[[*table.a, table.c], [*table.b, 0]]])
        (short,) = fewest_gaussians(whole, np.zeros(1, int), squares[-1])
        right = [table.calculate_sf(square) for square in squares]
        np.testing.assert_allclose(form_factor(short, squares), right, rtol=1.1e-4)
        assert short.shape[1] <= 3 or resolution < 2


def test_in_float64_the_derivatives_are_those_of_the_computed_value():
    rng, crystal = np.random.default_rng(0), experiment("C 1 2 1", 3.0, 9)
    atoms, diffraction = random_atoms(rng, (9,)), xg.Diffraction(*crystal, method="fft")
    atoms[2][0] = 0  # An empty site still has a derivative in its occupancy.
    along = [rng.normal(size=x.shape) for x in atoms]

    def value(step):
        moved = (put(x + step * u, "f8") for x, u in zip(atoms, along, strict=True))
        return xg.structure_factors(*moved, diffraction).numpy()

    arrays = [put(x, "f8", grad=True) for x in atoms]
    tangents = {name: put(u, "f8") for name, u in zip(NAMES, along, strict=True)}
    tangent = xg.jvp(xg.structure_factors, *arrays, diffraction, tangents=tangents).numpy()
    assert relative_error(tangent, (value(1e-7) - value(-1e-7)) / 2e-7) < 1e-6
    with wp.Tape() as tape:
        out = xg.structure_factors(*arrays, diffraction)
    for array in arrays:
        array.grad.fill_(1.0)
    tape.backward(grads={out: put(seed := rng.normal(size=out.shape), "f8")})
    pulled = sum(np.vdot(x.grad.numpy() - 1, u) for x, u in zip(arrays, along, strict=True))
    assert pulled == pytest.approx(np.vdot(seed, tangent), rel=1e-9)


@pytest.mark.parametrize("batched", [("xyz",), NAMES])
def test_a_batch_that_is_taken_in_groups_equals_a_loop(batched, monkeypatch):
    crystal, whole = experiment("P 1", 3.0, 9), random_atoms(np.random.default_rng(0), (5, 9))
    monkeypatch.setattr(fft_of_density, "_POINTS_AT_ONCE", dict.fromkeys((False, True), 40_000))
    atoms = [x if name in batched else x[0] for name, x in zip(NAMES, whole, strict=True)]
    assert_accurate(atoms, crystal)
    diffraction = xg.Diffraction(*crystal, method="fft")
    together = xg.plan(xg.structure_factors, *map(put, atoms), diffraction)
    for k, got in enumerate(together.run().numpy()):
        own = [put(x[k * (name in batched)]) for name, x in zip(NAMES, whole, strict=True)]
        alone = xg.plan(xg.structure_factors, *own, diffraction)
        assert relative_error(got, alone.run().numpy()) < 1e-5
    assert 1.5 < together.scratch_bytes / alone.scratch_bytes < 4.5


def plans(shape, crystal):
    """The atoms' arrays, plans for the value and the gradients, and those gradients."""
    arrays = [put(x) for x in random_atoms(np.random.default_rng(0), shape)]
    inputs, workspace = (*arrays, xg.Diffraction(*crystal, method="fft")), xg.Workspace()
    forward = xg.plan(xg.structure_factors, *inputs, workspace=workspace)
    grads = {f"out_grad_{k}": poisoned(x.shape) for k, x in zip(NAMES, arrays, strict=True)}
    seed = wp.ones_like(forward.result)
    backward = xg.plan(xg.structure_factors_vjp, *inputs, seed=seed, **grads, workspace=workspace)
    return arrays, forward, backward, list(grads.values()), workspace


def test_the_bits_repeat_with_any_number_of_threads(monkeypatch):
    seen = set()
    for threads in "1231":
        monkeypatch.setenv("XRAYGRAD_NUM_THREADS", threads)
        _, forward, backward, grads, _ = plans((400,), experiment("P 61 2 2", 1.7, 400))
        for _ in range(2):
            backward.run()
            seen.add(tuple(bits(forward.run(), *grads)))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("which", "value"), [(0, np.nan), (0, np.inf), (1, 1e30), (1, -100.0), (1, np.nan), (2, np.inf)]
)
def test_unvalidated_a_bad_atom_spoils_its_own_model_and_raises_the_flag(which, value):
    arrays, forward, backward, grads, workspace = plans((3, 9), experiment("P 1", 3.0, 9))
    backward.run()
    before = [array.numpy().copy() for array in (forward.run(), *grads)]
    arrays[which][1, 4:5].fill_(value)
    for plan in (forward, backward):
        workspace.clear_status()
        plan.run()
        with pytest.raises(xg.NumericalError):
            workspace.check_status()
    for array, expected in zip((forward.result, *grads), before, strict=True):
        assert np.isnan(array.numpy()[1]).all()
        np.testing.assert_array_equal(array.numpy()[::2], expected[::2])


@pytest.mark.parametrize("factor", [2.0**-100, 2.0**100])
def test_occupancies_of_any_size_only_scale_the_value(factor):
    (_, _, occupancies), forward, *_ = plans((9,), experiment("P 1", 3.0, 9))
    before = forward.run().numpy().copy()
    occupancies.assign(occupancies.numpy() * np.float32(factor))
    np.testing.assert_allclose(forward.run().numpy(), before * factor, rtol=1e-6)


@pytest.mark.parametrize(
    ("adp", "message"),
    [
        ([20, 2001], r"adp\[1\] must be between -72 and 2000 Å²"),
        ([[20, 20], [-73, 20], [20, 20]], r"adp\[1, 0\] must be between"),
        (
            [[1, 1, 1, 0, 0, 0], [1, 1, 1, 2, 0, 0]],
            r"adp\[1\] must be .* method='direct' takes any",
        ),
        ([20, np.nan], r"adp\[1\]=nan must be finite"),
    ],
)
def test_validation_names_an_adp_that_is_out_of_range(adp, message):
    diffraction = xg.Diffraction([[3, 0, 0]], (9, 9, 9, 90, 90, 90), 1, ["C", "O"], method="fft")
    out = poisoned((3, 1, 2) if len(adp) == 3 else (1, 2))
    with pytest.raises(xg.ContractError, match=message):
        xg.structure_factors(put(np.ones((2, 3))), put(adp), put([1, 1]), diffraction, out=out)
    assert np.isnan(out.numpy()).all()


def test_an_unknown_method_and_a_grid_that_is_too_large_are_refused():
    with pytest.raises(xg.ContractError, match="method='FFT' must be 'direct' or 'fft'"):
        xg.Diffraction(*experiment("P 1", 9.0, 1), method="FFT")
    diffraction = xg.Diffraction([[900, 0, 0]], (900, 900, 900, 90, 90, 90), 1, ["C"], method="fft")
    with pytest.raises(xg.ContractError, match=r"at 1 Å, over 2\^30: use method='direct'"):
        xg.structure_factors(put(np.ones((1, 3))), put([1]), put([1]), diffraction)


def test_a_scale_record_may_shift_the_origin():
    cell = gemmi.read_pdb_string(
        "CRYST1   20.000   25.000   40.000  90.00  90.00  90.00 C 2 2 21\n"
        "SCALE1      0.050000  0.000000  0.000000        0.10000\n"
        "SCALE2      0.000000  0.040000  0.000000        0.20000\n"
        "SCALE3      0.000000  0.000000  0.025000        0.30000\n"
    ).cell
    assert cell.frac.vec.tolist() == [0.1, 0.2, 0.3]
    hkl, _, *rest = experiment("C 2 2 21", 2.0, 9, cell.parameters)
    assert_accurate(random_atoms(np.random.default_rng(0), (9,)), (hkl, cell, *rest))


def test_a_small_cell_that_only_nearly_has_its_symmetry_is_left_to_the_direct_sum(device):
    crystal = experiment("P 4", 0.5, 10**5, (4, 4.001, 30, 90, 90, 90))
    with pytest.raises(xg.ContractError, match=r"misses the symmetry of P 4 by 0\.05%"):
        xg.Diffraction(*crystal, method="fft")
    assert xg.Diffraction(*crystal)._faster_method(device, 10**6) == "direct"


@pytest.mark.parametrize(("shape", "rows"), [((0,), 5), ((5,), 0), ((0, 5), 5)])
def test_nothing_scatters_nothing(shape, rows):
    hkl, *rest = experiment("P 1", 3.0, shape[-1])
    _, forward, backward, grads, _ = plans(shape, (hkl[:rows], *rest))
    forward.result.fill_(7.0)
    backward.run()
    assert not any(array.numpy().any() for array in (forward.run(), *grads))


def test_the_origin_alone_counts_the_electrons():
    diffraction = xg.Diffraction([[0, 0, 0]], CRYSTALS["C 1 2 1"], "C 2", ["O"], method="fft")
    value = xg.structure_factors(put([[1, 2, 3]]), put([20]), put([0.5]), diffraction)
    np.testing.assert_allclose(value.numpy(), [[4 * 8 * 0.5, 0]], atol=0.004)


def test_a_pickle_keeps_the_method():
    diffraction = xg.Diffraction(*experiment("R 3", 3.0, 9), method="fft")
    loaded = pickle.loads(pickle.dumps(diffraction))
    arrays = [put(x) for x in random_atoms(np.random.default_rng(0), (9,))]
    first, second = (xg.plan(xg.structure_factors, *arrays, d) for d in (diffraction, loaded))
    assert loaded.method == "fft"
    assert "/B+fft/" in second.kernel_id
    assert bits(first.run()) == bits(second.run())


def test_the_faster_method_is_the_direct_sum_for_a_few_atoms_and_the_fft_for_a_protein(device):
    cell = (80, 80, 120, 90, 90, 120)
    few, many = (xg.Diffraction(*experiment("P 61 2 2", 1.8, n, cell)) for n in (2, 5000))
    assert [d._faster_method(device, 1000) for d in (few, many)] == ["direct", "fft"]
    assert many.method == "direct"


def test_a_graph_replays_the_value_and_the_gradients(cuda):
    (xyz, *_), forward, backward, grads, _ = plans((40,), experiment("P 61 2 2", 2.0, 40))
    with wp.ScopedCapture() as capture:
        forward.run()
        backward.run()
    xyz.assign(xyz.numpy() + 0.3)
    wp.capture_launch(capture.graph)
    replayed = bits(forward.result, *grads)
    backward.run()
    assert replayed == bits(forward.run(), *grads)
