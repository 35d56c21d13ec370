"""Batches of conformers, and the restraints' JVPs."""

import numpy as np
import pytest
import warp as wp
from scipy.spatial.transform import Rotation

import restraint_oracles as oracles
import xraygrad as xg
from arrays import bits, poisoned, put
from restraint_oracles import ARITY, parameters, slope

U = 2.0**-24


def bonds(batch, rows, atoms=9):
    """Conformers, their bonds, and each bond's value and Jacobian from the closed form."""
    rng = np.random.default_rng(0)
    x, first = rng.normal(0, 1.5, (batch, atoms, 3)), rng.integers(0, atoms, rows)
    second = (first + rng.integers(1, atoms, rows)) % atoms
    arms = x[:, second] - x[:, first]
    lengths = np.linalg.norm(arms, axis=2)
    values = (lengths - 1.5) ** 2 / 2 + np.log(2 * np.pi) / 2
    signs = np.eye(atoms)[second] - np.eye(atoms)[first]
    jacobian = np.einsum("br,brk,ra->brak", 1 - 1.5 / lengths, arms, signs)
    return x, (xg.Topology(np.c_[first, second], atoms), 1.5, 1.0), values, jacobian


def reduced(values, reduction):
    divisor = max(values.size, 1) if reduction == "mean" else 1
    return {"none": values, "batch": values.sum(1)}.get(reduction, [values.sum() / divisor])


def assert_close(got, expected):
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(got.numpy(), expected, 0, 1e-12 * scale, strict=True)


# On CUDA, conformers share a warp, have one each, or have many; and 3000 rows crowd the atoms.
SIZES = [(0, 5), (3, 0), (1, 1), (1001, 3), (9, 32), (5, 33), (300, 70), (37, 700), (2, 3000)]


@pytest.mark.parametrize("reduction", ["sum", "mean", "batch", "none"])
@pytest.mark.parametrize(("batch", "rows"), SIZES)
def test_many_small_molecules_or_a_few_large_ones(batch, rows, reduction):
    x, rest, values, jacobian = bonds(batch, rows)
    rng, xyz, expected = np.random.default_rng(1), put(x, "f8"), reduced(values, reduction)
    seed, tangent = rng.normal(size=np.shape(expected)), rng.normal(size=x.shape)
    out, grad = poisoned(seed.shape, "f8"), poisoned(x.shape, "f8")
    share = 1 / max(values.size, 1) if reduction == "mean" else 1

    xg.bond_nll(xyz, *rest, reduction=reduction, out=out, out_grad_xyz=grad)
    assert_close(out, expected)
    assert_close(grad, share * jacobian.sum(1))
    xg.bond_nll_vjp(xyz, *rest, reduction=reduction, seed=put(seed, "f8"), out_grad_xyz=grad)
    weights = share * (seed if reduction == "none" else seed[:, None])
    assert_close(grad, (weights[..., None, None] * jacobian).sum(1))
    tangents = {"xyz": put(tangent, "f8")}
    xg.jvp(xg.bond_nll, xyz, *rest, tangents=tangents, reduction=reduction, out=out)
    assert_close(out, reduced(np.einsum("brak,bak->br", jacobian, tangent), reduction))


@pytest.mark.parametrize("name", ARITY)
def test_the_jvp_of_a_batch_of_vectors_matches_exact_derivatives(name):
    rng, arity = np.random.default_rng(2), ARITY[name]
    x, tangent = rng.normal(0, 1.2, (2, 2, arity + 1, 3)).astype("f4")
    rows = np.array([rng.permutation(arity + 1)[:arity] for _ in range(2)])
    columns = parameters(name, 2, rng, np.float32)
    options = {} if name == "dihedral_angles" else {"reduction": "none"}
    got = xg.jvp(
        getattr(xg, name),
        wp.array(x, dtype=wp.vec3),
        put(rows, "i4"),
        *(put(c, c.dtype) for c in columns),
        tangents={"xyz": wp.array(tangent, dtype=wp.vec3)},
        **options,
    ).numpy()
    for conformer, row in np.ndindex(2, 2):
        numbers = [*x[conformer, rows[row]].ravel(), *(c[row] for c in columns)]
        inputs = [oracles.mp.mpf(float(number)) for number in numbers]
        gradient = [float(slope(getattr(oracles, name), k)(*inputs)) for k in range(3 * arity)]
        terms = gradient * tangent[conformer, rows[row]].ravel()
        assert abs(got[conformer, row] - terms.sum()) <= 32 * U * np.abs(terms).sum()


def test_the_jvp_turns_a_symmetry_mates_tangent_and_does_not_shift_it():
    rng = np.random.default_rng(3)
    x, tangent = rng.normal(size=(2, 3, 3))
    turns, shifts = Rotation.random(2, random_state=1).as_matrix(), rng.normal(size=(2, 3, 1))
    rest = xg.Topology([[0, 1], [2, 2]], 3, allow_repeats=True), 6.0, 0.5
    options = {"transforms": put(np.concatenate([turns, shifts], axis=2), "f8")}
    xyz, grad = put(x, "f8"), poisoned(x.shape, "f8")
    xg.repulsion_nll(xyz, *rest, out_grad_xyz=grad, **options)
    got = xg.jvp(xg.repulsion_nll, xyz, *rest, tangents={"xyz": put(tangent, "f8")}, **options)
    assert_close(got, [np.sum(grad.numpy() * tangent)])


def test_the_tape_adds_each_conformers_gradient_for_planes_of_unequal_sizes():
    rng = np.random.default_rng(4)
    x, seed = rng.normal(size=(3, 7, 3)), rng.normal(size=3)
    topology = xg.Topology([[0, 1, 2, 3], [6, 5, 4, 3, 2], [1, 3, 5, 6]], 7)
    xyz = put(x, "f8", grad=True)
    xyz.grad.fill_(1.0)
    with wp.Tape() as tape:
        out = xg.plane_nll(xyz, topology, 0.5, reduction="batch")
    tape.backward(grads={out: put(seed, "f8")})
    for k in range(3):
        grad = poisoned((7, 3), "f8")
        value = xg.plane_nll(put(x[k], "f8"), topology, 0.5, out_grad_xyz=grad)
        assert_close(out[k : k + 1], value.numpy())
        assert_close(xyz.grad[k], 1 + seed[k] * grad.numpy())


@pytest.mark.parametrize("rows", [3, 700])
def test_a_nan_stays_in_its_conformer_and_the_bits_repeat(rows, monkeypatch):
    x, rest, _, _ = bonds(6, rows)
    grad, workspace, others = poisoned(x.shape, "f8"), xg.Workspace(), np.arange(6) != 2
    options = {"reduction": "batch", "out_grad_xyz": grad, "workspace": workspace}
    plan, seen = xg.plan(xg.bond_nll, xyz := put(x, "f8"), *rest, **options), set()
    for threads in "123":
        monkeypatch.setenv("XRAYGRAD_NUM_THREADS", threads)
        seen.add(tuple(bits(plan.run(), grad)))
    assert len(seen) == 1
    before = [array.numpy()[others] for array in (plan.result, grad)]
    xyz[2].fill_(np.nan)
    assert np.isnan(plan.run().numpy()[2])
    for array, expected in zip((plan.result, grad), before, strict=True):
        np.testing.assert_array_equal(array.numpy()[others], expected)
    with pytest.raises(xg.NumericalError, match="infinite or NaN"):
        workspace.check_status()


@pytest.mark.parametrize("reduction", ["sum", "batch", "none"])
def test_a_tangent_that_overflows_is_reported(reduction):
    x = np.array([[[0, 0, 0], [100.0, 0, 0]]])
    arguments = put(x, "f8"), xg.Topology([[0, 1]], 2), 1.5, 1.0
    with pytest.raises(xg.NumericalError, match="gradient"):
        xg.jvp(xg.bond_nll, *arguments, tangents={"xyz": put(x * 1e306, "f8")}, reduction=reduction)


def test_a_conformers_sum_that_overflows_is_reported():
    x, rest, _, _ = bonds(2, 700)
    x[1] *= 1e160
    with pytest.raises(xg.NumericalError, match="reduced value"):
        xg.bond_nll(put(x, "f8"), *rest, reduction="batch")


def test_what_is_not_offered_is_refused():
    x, rest, _, _ = bonds(2, 3)
    xyz = put(x)
    with pytest.raises(xg.ContractError, match="xyz has no batch axis"):
        xg.bond_nll(xyz[0], *rest, reduction="batch")
    with pytest.raises(xg.ContractError, match=r"must have shape .*\(batch, atoms, 3\)"):
        xg.bond_nll(put(x[None]), *rest)
    with pytest.raises(xg.ContractError, match="for 9 atoms, but xyz has 8"):
        xg.bond_nll(put(x[:, 1:]), *rest)
    options = {"seed": put([1]), "out_grad_xyz": put(x), "tangents": {"xyz": put(x)}}
    with pytest.raises(xg.ContractError, match="bond_nll has first derivatives only"):
        xg.jvp(xg.bond_nll_vjp, xyz, *rest, **options)
