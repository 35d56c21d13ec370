"""Structure factors by FFT in PyTorch and JAX, against the direct sum written in PyTorch."""

import gemmi
import jax
import numpy as np
import pytest
import torch
import warp as wp

import xraygrad as xg
import xraygrad.jax as xj
import xraygrad.torch as xt
from arrays import relative_error
from crystal_oracles import structure_factors_by_torch


@pytest.fixture(scope="module")
def problem():
    """A Diffraction, two conformers with their B and occupancies, a seed, and the right results."""
    rng, cell, group = np.random.default_rng(0), (13, 13, 17, 90, 90, 120), "P 31 2 1"
    hkl = gemmi.make_miller_array(gemmi.UnitCell(*cell), gemmi.SpaceGroup(group), 2.0)
    crystal, seed = (hkl, cell, group, list("CNOS")), rng.normal(size=(2, len(hkl), 2))
    atoms = rng.uniform(0, 9, (2, 4, 3)), rng.uniform(5, 50, 4), rng.uniform(0.5, 1, 4)
    oracle = torch.func.vmap(structure_factors_by_torch(*crystal), (0, None, None))
    value, pull_back = torch.func.vjp(oracle, *map(torch.tensor, atoms))
    right = [x.numpy() for x in (value, *pull_back(torch.tensor(seed)))]
    return xg.Diffraction(*crystal, method="fft"), atoms, seed, right


def assert_accurate(found, right):
    value, *gradients = map(relative_error, found, right)
    assert value < 2e-4
    assert max(gradients) < 1e-3


@pytest.mark.parametrize("compiled", [False, True])
def test_pytorch(problem, compiled, device):
    diffraction, atoms, seed, right = problem
    where = {"dtype": torch.float32, "device": wp.device_to_torch(device)}
    tensors = [torch.tensor(x, **where, requires_grad=True) for x in atoms]

    def one(xyz, adp, occupancies):
        return xt.structure_factors(xyz, adp, occupancies, diffraction)

    if compiled:
        value = torch.compile(one, backend="aot_eager", fullgraph=True)(*tensors)
    else:
        value = torch.func.vmap(one, (0, None, None))(*tensors)
    gradients = torch.autograd.grad(value, tensors, torch.tensor(seed, **where))
    assert_accurate([x.detach().cpu().numpy() for x in (value, *gradients)], right)


def test_jax(problem, device):
    diffraction, atoms, seed, right = problem

    @jax.jit
    def step(seed, *atoms):
        batched = jax.vmap(lambda *one: xj.structure_factors(*one, diffraction), (0, None, None))
        value, pull_back = jax.vjp(batched, *atoms)
        return value, *pull_back(seed)

    arrays = [jax.device_put(x.astype("f4"), wp.device_to_jax(device)) for x in (seed, *atoms)]
    assert_accurate(map(np.asarray, step(*arrays)), right)
