"""``XrayTarget``, in each framework."""

import pickle

import numpy as np
import pytest
import warp as wp
from scipy import stats

import xraygrad as xg
from arrays import put, relative_error
from crystal_oracles import scored_by_gemmi, shaken
from xraygrad import crystal


@pytest.fixture(scope="module")
def peptide(data):
    folder = data / "crystal"
    return crystal.read_model(folder / "5e5z.pdb"), crystal.read_reflections(folder / "5e5z.mtz")


@pytest.fixture
def case(peptide):
    """A target, three conformers, and their B."""
    model, data = peptide
    batch = np.array([shaken(model, 0.2, seed).xyz for seed in range(3)])
    target = crystal.XrayTarget(model, data, method="direct")
    target.update(batch[0], model.b_factors)
    return target, batch, model.b_factors


def on_a_tape(target, *arrays):
    with wp.Tape() as tape:
        loss = target.nll(*arrays)
    tape.backward(grads={loss: wp.ones_like(loss)})
    return loss.numpy(), *(array.grad.numpy() for array in arrays)


@pytest.mark.parametrize(
    "files", ["4hg7.cif.gz 4hg7-sf.cif.gz", "1ehz.pdb.gz 1ehz.mtz.gz", "2r4r.pdb.gz 2r4r.mtz.gz"]
)
def test_it_scores_a_model_as_refine_and_gemmi_do(data, more_monomers, files):
    paths = [data / "crystal" / name for name in files.split()]
    model, measured = crystal.read_model(paths[0]), crystal.read_reflections(paths[1])
    adp = model.u_tensors if model.u_tensors.any() else model.b_factors
    found = crystal.XrayTarget(model, measured).r_factors(model.xyz, adp)
    restraints = crystal.build_restraints(model, more_monomers)
    (score,) = crystal.refine(model, measured, restraints, cycles=0).cycles
    assert found == pytest.approx((score.r_work, score.r_free), abs=0.005)
    assert found[0] == pytest.approx(scored_by_gemmi(model.structure, measured)[0], abs=0.005)


def test_the_loss_is_that_of_scipys_distributions(case, peptide):
    (target, batch, b), data = case, peptide[1]
    arrays = put(batch[1], "f8"), put(b, "f8")
    amplitudes = np.linalg.norm(target.f_model(*arrays).numpy(), axis=1)
    sigma_a, variance = target._agreement.errors
    expected, spread = sigma_a * amplitudes, np.sqrt(variance / (2 - data.centric))
    acentric, centric = (
        kind.logpdf(data.amplitudes, expected / spread, scale=spread)
        for kind in (stats.rice, stats.foldnorm)
    )
    total = -np.where(data.centric, centric, acentric)[~data.free].sum()
    assert target.nll(*arrays).numpy() == pytest.approx([total], rel=1e-9)
    misfits = np.abs(amplitudes - data.amplitudes)
    r_factors = [misfits[k].sum() / data.amplitudes[k].sum() for k in (~data.free, data.free)]
    assert target.r_factors(*arrays) == pytest.approx(r_factors, rel=1e-4)


def test_its_gradients_match_finite_differences(case, peptide):
    (target, batch, _), model = case, peptide[0]
    start = batch[1], model.u_tensors, 0.9 * model.occupancies
    _, *gradients = on_a_tape(target, *(put(x, "f8", grad=True) for x in start))
    rng = np.random.default_rng(0)
    for k, gradient in enumerate(gradients):
        step = rng.normal(size=gradient.shape)
        ahead, behind = (
            target.nll(*(put(x + h * step if j == k else x, "f8") for j, x in enumerate(start)))
            for h in (1e-6, -1e-6)
        )
        slope = (ahead.numpy() - behind.numpy()) / 2e-6
        assert slope == pytest.approx([np.sum(gradient * step)], rel=1e-5)


@pytest.mark.parametrize("method", ["direct", "fft"])
def test_a_batch_equals_a_loop_and_repeats_to_the_bit(case, peptide, method):
    (_, batch, b), target = case, crystal.XrayTarget(*peptide, method=method)
    first, second = (
        on_a_tape(target, wp.array(batch, dtype=wp.vec3, requires_grad=True), put(b, grad=True))
        for _ in "12"
    )
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]
    alone = [on_a_tape(target, put(x, grad=True), put(b, grad=True)) for x in batch]
    values, in_xyz, in_b = map(np.array, zip(*alone, strict=True))
    for found, looped in zip(first, (values[:, 0], in_xyz, in_b.sum(axis=0)), strict=True):
        assert relative_error(found, looped) < 1e-5
    assert target.f_model(put(batch), put(b)).shape == (3, len(peptide[1]), 2)


def test_pytorch_gives_the_same_and_compiled_code_follows_an_update(case, device):
    import torch

    target, batch, b = case
    values, *gradients = on_a_tape(target, put(batch, grad=True), put(b, grad=True))
    arrays = [
        torch.tensor(a, dtype=torch.float32, device=str(device), requires_grad=True)
        for a in (batch, b)
    ]
    x, b = arrays
    compiled = torch.compile(target.nll, fullgraph=True, backend="aot_eager")
    loss = compiled(x, b)
    loss.sum().backward()
    for array, gradient in zip(arrays, gradients, strict=True):
        assert relative_error(array.grad.cpu().numpy(), gradient) < 1e-4
    for found in (loss, torch.vmap(target.nll, (0, None))(x, b), target.nll(x[None], b)[0]):
        np.testing.assert_allclose(found.detach().cpu(), values, rtol=1e-5)
    assert (target.nll(x[0], b).shape, loss.device) == ((), x.device)
    target.update(x[1], b)
    assert compiled(x, b)[1] < loss[1] - 1
    torch.testing.assert_close(compiled(x, b), target.nll(x, b))


def test_jax_gives_the_same(case, device):
    import jax

    target, batch, b = case
    values, gradient, _ = on_a_tape(target, put(batch, grad=True), put(b, grad=True))
    x, b = (jax.device_put(a.astype("f4"), wp.device_to_jax(device)) for a in (batch, b))
    found, cotangent = jax.jit(jax.vmap(jax.value_and_grad(target.nll), (0, None)))(x, b)
    np.testing.assert_allclose(found, values, rtol=1e-5)
    np.testing.assert_allclose(target.nll(x, b), values, rtol=1e-5)
    assert relative_error(np.asarray(cotangent), gradient) < 1e-4
    assert target.r_factors(x[0], b) == pytest.approx(target.r_factors(batch[0], case[2]))


def test_the_fit_is_frozen_until_an_update_and_survives_pickling(case):
    target, batch, b = case
    before = target.r_factors(batch[0], b)[0]
    assert target.r_factors(batch[0], b + 20)[0] > before + 0.2
    target.update(batch[0], b + 20)  # The scale takes up an overall B.
    assert target.r_factors(batch[0], b + 20)[0] == pytest.approx(before, abs=0.005)
    arrays = put(batch), put(b + 20)
    copy = pickle.loads(pickle.dumps(target))
    np.testing.assert_array_equal(copy.nll(*arrays).numpy(), target.nll(*arrays).numpy())


def test_bad_arguments_are_named(case, peptide):
    target, batch, b = case
    broken = np.where(np.arange(len(b))[:, None] == 1, np.nan, batch[0])
    for call, message in (
        (lambda: target.update(batch, b), r"xyz has shape \(3, 47, 3\).*one model"),
        (lambda: target.r_factors(batch[0], b[1:]), r"b has shape \(46,\)"),
        (lambda: target.update(broken, b), "xyz is not finite for A/LEU 1/CA"),
        (lambda: target.nll(batch, b), "xyz must be a Warp array, a tensor or a JAX array"),
        (lambda: target.nll(put(batch), b), "b must be a Warp array, a tensor or a JAX array"),
        (lambda: target.nll(put(batch), put(b, "f8")), "b is .*float64.* but xyz is .*float32"),
        (lambda: target.nll(put(batch[:, 1:]), put(b)), "xyz"),
        (lambda: crystal.XrayTarget(*peptide, method="fast"), "method"),
    ):
        with pytest.raises(xg.ContractError, match=message):
            call()
