"""``Restraints.nll`` and ``Restraints.update``, in each framework."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import warp as wp

import xraygrad as xg
from arrays import bits, put, relative_error
from crystal_oracles import shaken
from molecules import half_cystine, model_of
from xraygrad import crystal


@pytest.fixture(scope="module")
def models(data):
    return {"peptide": crystal.read_model(data / "crystal/5e5z.pdb"), "bridge": half_cystine()}


@pytest.fixture(params=["peptide", "bridge"])
def case(request, models, monomers):
    """Restraints, and three conformers for which their contacts are listed."""
    model = models[request.param]
    batch = np.array([shaken(model, 0.3, seed).xyz for seed in range(3)])
    restraints = crystal.build_restraints(model, monomers)
    restraints.update(batch)
    return restraints, batch


def on_a_tape(restraints, xyz):
    with wp.Tape() as tape:
        loss = restraints.nll(xyz)
    tape.backward(grads={loss: wp.ones_like(loss)})
    return loss.numpy(), xyz.grad.numpy()


def test_it_is_the_sum_of_the_objectives_terms_and_has_its_gradient(case):
    restraints, (x, step, _) = case
    terms = restraints.objective(put(x, "f8"))()
    value, gradient = on_a_tape(restraints, put(x, "f8", grad=True))
    assert value == pytest.approx([sum(loss.numpy()[0] for _, loss in terms)], rel=1e-12)
    ahead, behind = (restraints.nll(put(x + h * (step - x), "f8")).numpy() for h in (1e-6, -1e-6))
    assert (ahead - behind) / 2e-6 == pytest.approx([np.sum(gradient * (step - x))], rel=1e-6)


def test_a_batch_equals_a_loop_and_repeats_to_the_bit(case):
    restraints, batch = case
    first, second = (
        on_a_tape(restraints, wp.array(batch, dtype=wp.vec3, requires_grad=True)) for _ in "12"
    )
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]
    for x, value, gradient in zip(batch, *first, strict=True):
        restraints.update(x)
        alone = on_a_tape(restraints, put(x, grad=True))
        assert alone[0] == pytest.approx([value], rel=1e-5)
        assert relative_error(gradient, alone[1]) < 1e-6


def test_pytorch_gives_the_same(case, device):
    import torch

    restraints, batch = case
    values, gradient = on_a_tape(restraints, put(batch, grad=True))
    x = torch.tensor(batch, dtype=torch.float32, device=str(device), requires_grad=True)
    first = torch.func.grad(restraints.nll)(x[0])  # The constants are made inside the transform.
    assert relative_error(first.detach().cpu().numpy(), gradient[0]) < 1e-5
    loss = restraints.nll(x)
    restraints.update(x)
    loss.sum().backward()
    assert (loss.dtype, loss.device, restraints.nll(x[0]).shape) == (x.dtype, x.device, ())
    assert relative_error(x.grad.cpu().numpy(), gradient) < 1e-5
    for found in (loss, torch.vmap(restraints.nll)(x), restraints.nll(x[None])[0]):
        np.testing.assert_allclose(found.detach().cpu(), values, rtol=1e-5)


@pytest.mark.parametrize("case", ["bridge"], indirect=True)
def test_jax_gives_the_same(case, device):
    import jax

    restraints, batch = case
    values, gradient = on_a_tape(restraints, put(batch, grad=True))
    x = jax.device_put(batch.astype("f4"), wp.device_to_jax(device))
    found, (cotangent,) = jax.jit(
        lambda x: ((y := jax.vjp(restraints.nll, x))[0], y[1](x[:, 0, 0] ** 0))
    )(x)
    np.testing.assert_allclose(found, values, rtol=1e-5)
    assert relative_error(np.asarray(cotangent), gradient) < 1e-5
    restraints.update(x)
    np.testing.assert_allclose(restraints.nll(x), values, rtol=1e-5)


def waters(monomers, count):
    """Waters in a row, out of each other's reach, and a function that brings the first few near."""
    model = model_of("", *(("HOH", k, "O", "O", (9 * k, 0, 0), 1) for k in range(count)))

    def squeezed(near):
        xyz = model.xyz.copy()
        xyz[:near, 0] = np.arange(near) * (2.54 - 0.2)  # Each pair overlaps by one sigma.
        return xyz

    return crystal.build_restraints(model, monomers), squeezed


def test_contacts_are_frozen_between_updates_and_cover_every_conformer(monomers):
    restraints, squeezed = waters(monomers, 5)
    batch = put([squeezed(2), squeezed(5)])
    assert restraints.nll(batch).numpy().tolist() == [0, 0]
    restraints.update(squeezed(2))
    assert restraints.nll(batch).numpy() == pytest.approx([0.5, 0.5], rel=1e-4)
    restraints.update(batch)
    assert restraints.nll(batch).numpy() == pytest.approx([0.5, 2], rel=1e-4)


@pytest.mark.parametrize("case", ["bridge"], indirect=True)
def test_compiled_code_follows_updates_without_compiling_again(monomers, case, device):
    import torch
    from torch._dynamo.testing import CompileCounterWithBackend

    restraints, squeezed = waters(monomers, 12)
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(restraints.nll, fullgraph=True, backend=counter)
    for near in (3, 12, 2, 7):
        x = torch.tensor(squeezed(near)[None], dtype=torch.float32, device=str(device))
        restraints.update(x)
        assert compiled(x).item() == pytest.approx((near - 1) / 2, rel=1e-4)
    assert counter.frame_count == 1

    restraints, batch = case
    x = torch.tensor(batch, dtype=torch.float32, device=str(device), requires_grad=True)
    losses = (
        torch.compile(restraints.nll, fullgraph=True, backend="aot_eager")(x),
        restraints.nll(x),
    )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), x) for loss in losses))


def test_it_replays_in_a_graph(case, cuda):
    restraints, batch = case
    x = put(batch[0], grad=True)
    expected = on_a_tape(restraints, put(batch[1], grad=True))
    with wp.ScopedCapture() as capture:
        with wp.Tape() as tape:
            loss = restraints.nll(x)
        loss.grad.fill_(1.0)
        tape.backward()
    x.assign(batch[1].astype("f4"))
    wp.capture_launch(capture.graph)
    assert bits(loss, x.grad) == [array.tobytes() for array in expected]


def test_restraints_pickle_after_use(case):
    restraints, batch = case
    x = put(batch)
    before = restraints.nll(x)
    copy = pickle.loads(pickle.dumps(restraints))
    assert bits(copy.nll(x)) == bits(before)
    assert (copy.notes, copy.geometry(batch[0])) == (
        restraints.notes,
        restraints.geometry(batch[0]),
    )
    copy.update(batch + 100 * np.arange(batch.shape[1])[:, None])
    assert bits(restraints.nll(x)) == bits(before) != bits(copy.nll(x))


def test_the_constructor_takes_edited_terms(models, monomers):
    model = models["peptide"]
    terms = dict(crystal.build_restraints(model, monomers).terms)
    indices, rules = terms["bond_nll"]
    terms["bond_nll"] = crystal.Term(indices, rules | {"references": rules["references"] + 0.1})
    restraints, xyz = crystal.Restraints(model, terms, [], []), put(model.xyz, grad=True)
    assert restraints.geometry(xyz).bond_rmsd > 0.09
    xg.minimize(lambda: restraints.nll(xyz), xyz, max_iterations=50)
    assert restraints.geometry(xyz).bond_rmsd < 0.02


def test_bad_positions_are_refused(case):
    restraints, batch = case
    for xyz, message in (
        (batch, "must be a Warp array, a tensor or a JAX array, not a ndarray"),
        (put(batch[:, 1:]), r"xyz has shape \(3, \d+, 3\), not"),
        (put(batch, "f2"), "xyz has dtype float16"),
    ):
        with pytest.raises(crystal.CrystalError, match=message):
            restraints.nll(xyz)
    batch[2, 1, 0] = np.nan
    with pytest.raises(crystal.CrystalError, match=r"position of A/\w+ 1/C[AB] is not finite"):
        restraints.update(batch)


def test_importing_crystal_imports_no_framework(cpu):
    code = "import sys, xraygrad.crystal; sys.exit('torch' in sys.modules or 'jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
