"""Batches of models and the JVP of structure factors, against PyTorch's autograd in float64."""

import numpy as np
import pytest
import torch
import warp as wp

import xraygrad as xg
from arrays import bits, poisoned, put
from crystal_oracles import structure_factors_by_torch

NAMES = ("xyz", "adp", "occupancies")


def models(batched, batch=3, anisotropic=False, atoms=5, reflections=70):
    """The three arrays, of which those named have a batch axis, and a Diffraction's arguments."""
    rng = np.random.default_rng(0)
    adp = rng.uniform(5, 30, (batch + 1, atoms))
    if anisotropic:
        adp = rng.uniform(-0.05, 0.05, (batch + 1, atoms, 6)) + np.repeat([0.2, 0], 3)
    xyz, occupancies = rng.uniform(-20, 20, (batch + 1, atoms, 3)), rng.random((batch + 1, atoms))
    occupancies[:, :1] = 0  # An empty site still has a derivative in its occupancy.
    inputs = zip(NAMES, (xyz, adp, occupancies), strict=True)
    hkl, elements = rng.integers(-6, 7, (reflections, 3)), rng.choice(["C", "S"], atoms).tolist()
    crystal = hkl, (13, 13, 17, 90, 90, 120), "P 31 2 1", elements
    return {name: x[1:] if name in batched else x[0] for name, x in inputs}, crystal


def oracle(crystal, batched):
    total = structure_factors_by_torch(*crystal)
    axes = tuple(0 if name in batched else None for name in NAMES)
    return torch.func.vmap(total, axes) if batched else total


def assert_close(got, expected, real="f8"):
    expected = np.asarray(expected)
    assert got.shape == expected.shape
    tolerance = (1e-12 if real == "f8" else 2e-5) * np.abs(expected).max()
    np.testing.assert_allclose(got.numpy(), expected, 0, tolerance)


@pytest.mark.parametrize(
    ("batched", "batch", "anisotropic"),
    [
        (("xyz",), 3, False),
        (("xyz",), 300, False),
        (("adp",), 2, True),
        (("occupancies",), 1, False),
        (("xyz", "occupancies"), 3, True),
        (NAMES, 5, False),
    ],
)
def test_a_tape_adds_the_gradients_and_sums_those_of_shared_inputs(batched, batch, anisotropic):
    inputs, crystal = models(batched, batch, anisotropic)
    value, pull_back = torch.func.vjp(oracle(crystal, batched), *map(torch.tensor, inputs.values()))
    seed = np.random.default_rng(1).normal(size=value.shape)
    arrays = [put(x, "f8", grad=True) for x in inputs.values()]
    for array in arrays:
        array.grad.fill_(1.0)
    with wp.Tape() as tape:
        out = xg.structure_factors(*arrays, xg.Diffraction(*crystal))
    tape.backward(grads={out: put(seed, "f8")})
    assert_close(out, value)
    for array, gradient in zip(arrays, pull_back(torch.tensor(seed)), strict=True):
        assert_close(array.grad, 1 + gradient)


@pytest.mark.parametrize("name", NAMES)
def test_the_vjp_overwrites_one_gradient_in_float32(name):
    inputs, crystal = models(["adp"])
    value, pull_back = torch.func.vjp(oracle(crystal, ["adp"]), *map(torch.tensor, inputs.values()))
    seed, grad = np.random.default_rng(1).normal(size=value.shape), poisoned(inputs[name].shape)
    arrays = *map(put, inputs.values()), xg.Diffraction(*crystal)
    xg.structure_factors_vjp(*arrays, seed=put(seed), **{f"out_grad_{name}": grad})
    assert_close(grad, pull_back(torch.tensor(seed))[NAMES.index(name)], "f4")


@pytest.mark.parametrize("moved", [NAMES, *zip(NAMES)], ids="+".join)
@pytest.mark.parametrize(
    ("batched", "anisotropic", "real"),
    [((), False, "f4"), (("xyz",), True, "f8"), (("adp", "occupancies"), False, "f8")],
)
def test_the_jvp_in_any_of_the_inputs(batched, anisotropic, real, moved):
    (inputs, crystal), rng = models(batched, anisotropic=anisotropic), np.random.default_rng(2)
    tangents = {name: rng.normal(size=x.shape) * (name in moved) for name, x in inputs.items()}
    primal, along = (tuple(map(torch.tensor, arrays.values())) for arrays in (inputs, tangents))
    got = xg.jvp(
        xg.structure_factors,
        *(put(x, real) for x in inputs.values()),
        xg.Diffraction(*crystal),
        tangents={name: put(tangents[name], real) for name in moved},
    )
    assert_close(
        got, torch.autograd.functional.jvp(oracle(crystal, batched), primal, along)[1], real
    )


def test_six_columns_for_six_atoms_are_u_and_not_a_batch():
    inputs, crystal = models((), anisotropic=True, atoms=6)
    got = xg.structure_factors(*(put(x, "f8") for x in inputs.values()), xg.Diffraction(*crystal))
    assert_close(got, oracle(crystal, ())(*map(torch.tensor, inputs.values())))


def plans(**sizes):
    """The positions, and plans for a batch of them: the value, and the gradients."""
    inputs, crystal = models(["xyz"], **sizes)
    arrays = *map(put, inputs.values()), xg.Diffraction(*crystal)
    workspace = xg.Workspace()
    forward = xg.plan(xg.structure_factors, *arrays, workspace=workspace)
    grads = {f"out_grad_{name}": poisoned(x.shape) for name, x in inputs.items()}
    seed = wp.ones_like(forward.result)
    backward = xg.plan(xg.structure_factors_vjp, *arrays, seed=seed, **grads, workspace=workspace)
    return arrays[0], forward, backward, list(grads.values())


def test_a_nan_stays_in_its_model_and_the_bits_repeat(monkeypatch):
    (xyz, forward, backward, grads), seen = plans(atoms=40, reflections=300), set()
    for threads in "123":
        monkeypatch.setenv("XRAYGRAD_NUM_THREADS", threads)
        backward.run()
        seen.add(tuple(bits(forward.run(), *grads)))
    assert len(seen) == 1
    before = [array.numpy()[::2].copy() for array in (forward.result, grads[0])]
    xyz[1].fill_(np.nan)
    backward.run()
    assert np.isnan(forward.run().numpy()[1]).all()
    for array, expected in zip((forward.result, grads[0]), before, strict=True):
        np.testing.assert_array_equal(array.numpy()[::2], expected)


@pytest.mark.parametrize("empty", ["batch", "atoms", "reflections"])
def test_an_empty_axis_gives_zeros(empty):
    _, forward, backward, grads = plans(**{empty: 0})
    forward.result.fill_(7.0)
    backward.run()
    assert not any(array.numpy().any() for array in (forward.run(), *grads))


def test_scratch_grows_with_the_batch_only_as_the_images_and_the_result_do():
    batch, atoms, reflections = 64, 2000, 20_000
    for plan in plans(batch=batch, atoms=atoms, reflections=reflections)[1:3]:
        assert plan.scratch_bytes < 2**28 + batch * (400 * atoms + 16 * reflections)


def test_what_cannot_be_computed_is_refused():
    inputs, crystal = models(NAMES)
    xyz, adp, occupancies, diffraction = *map(put, inputs.values()), xg.Diffraction(*crystal)
    with pytest.raises(xg.ContractError, match=r"adp has shape \(2, 5\).* xyz has batch=3"):
        xg.structure_factors(xyz, adp[:2], occupancies, diffraction)
    arrays = xyz, adp, occupancies, diffraction
    with pytest.raises(xg.NumericalError, match="gradient"):
        xg.jvp(xg.structure_factors, *arrays, tangents={"xyz": wp.full_like(xyz, 3e38)})
    options = {"seed": wp.ones((3, 70, 2)), "out_grad_adp": wp.empty_like(adp)}
    with pytest.raises(xg.ContractError, match="structure_factors has first derivatives only"):
        xg.jvp(xg.structure_factors_vjp, *arrays, **options, tangents={"adp": wp.ones_like(adp)})
