"""reduction="batch", which sums over all but the first axis."""

import numpy as np
import pytest
import warp as wp

import xraygrad as xg
from arrays import bits, poisoned, put
from xraygrad._core.recipe import Recipe

#: Rows that are empty, shorter than a load, or as long as a part of a warp, a warp or many warps.
SHAPES = [(0, 3), (3, 0), (7,), (5, 1), (1, 9), (301, 3), (40_001, 2), (77, 24), (9, 4, 25)]
SHAPES += [(5, 512), (3, 1027), (2, 3, 20_000)]


def operator_of(op, *inputs, **options):
    definition = op._definition
    return Recipe(definition, definition.bind(*inputs, **options), xg.Workspace()).operator


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("dtype", "offset"), [("f2", 0), ("f4", 0), ("f4", 1)])
def test_rows_of_any_length_and_alignment(shape, dtype, offset):
    rng = np.random.default_rng(0)
    x, t = rng.integers(-4, 5, (2, *shape))  # Sums of these are exact.
    seed = rng.integers(-3, 4, shape[0])
    arrays, grad = (put(x, dtype, offset, grad=True), put(t, dtype)), poisoned(shape, dtype)
    out = poisoned(shape[0], grad=True)
    one_pass = xg.mse(*arrays, reduction="batch", out_grad_input=grad)
    with wp.Tape() as tape:
        xg.mse(*arrays, reduction="batch", out=out)
    tape.backward(grads={out: put(seed)})
    assert out.numpy().tolist() == ((x - t) ** 2).sum(tuple(range(1, len(shape)))).tolist()
    assert bits(one_pass) == bits(out)
    np.testing.assert_array_equal(grad.numpy(), 2 * (x - t))
    np.testing.assert_array_equal(arrays[0].grad.numpy(), (2 * (x - t).T * seed).T)


@pytest.mark.parametrize("shape", [(4, 3, 5), (3, 40, 260)], ids=str)
def test_with_a_variance_for_each_row_and_a_trailing_weight_and_mask(shape):
    rng = np.random.default_rng(0)
    (x, t), var = rng.normal(size=(2, *shape)), rng.uniform(0.5, 2, (*shape[:2], 1))
    weight, mask, seed = rng.random(shape[2]), np.arange(shape[2]) % 3 > 0, rng.random(shape[0])
    arrays = [put(a, "f8") for a in (np.where(mask, x, np.nan), t, var)]
    options = {"weight": put(weight, "f8"), "mask": put(mask, bool), "reduction": "batch"}
    options["out_grad_var"] = grad = poisoned(var.shape, "f8")
    value = weight * mask * (np.log(var) + (x - t) ** 2 / var) / 2
    slope = (weight * mask * (1 / var - ((x - t) / var) ** 2) / 2).sum(2)
    np.testing.assert_allclose(
        xg.gaussian_nll(*arrays, **options).numpy(), value.sum((1, 2)), 1e-12
    )
    np.testing.assert_allclose(grad.numpy()[..., 0], slope, 1e-11)
    xg.gaussian_nll_vjp(*arrays, seed=put(seed, "f8"), **options)
    np.testing.assert_allclose(grad.numpy()[..., 0], slope * seed[:, None], 1e-11)


def test_rows_never_mix_and_offenders_are_named():
    x = np.ones((4, 3))
    x[2, 1] = np.nan
    options = {"reduction": "batch", "workspace": xg.Workspace()}
    sums = xg.mse(put(x), wp.zeros((4, 3)), validate=False, **options)
    np.testing.assert_array_equal(sums.numpy(), [3, 3, np.nan, 3])
    ones, options["workspace"] = wp.ones((4, 3)), None
    with pytest.raises(xg.NumericalError, match="reduced value"):
        xg.mse(wp.full((4, 3), 1.5e19), ones, **options)
    options["out_grad_input"] = poisoned((4, 3))
    with pytest.raises(xg.ContractError, match=r"seed\[2\]=inf must be finite"):
        xg.mse_vjp(ones, ones, seed=put([1, 1, np.inf, 1]), **options)
    with pytest.raises(xg.ContractError, match=r"seed has shape \(1,\) and must have shape \(4,\)"):
        xg.mse_vjp(ones, ones, seed=put([1]), **options)


@pytest.mark.parametrize("shape", [(3, 100_003), (100_003, 3)], ids=str)
def test_the_bits_do_not_depend_on_the_threads(shape, monkeypatch):
    x, t = (put(a, "f8") for a in np.random.default_rng(0).normal(size=(2, *shape)))
    seen = set()
    for threads in "123":
        monkeypatch.setenv("XRAYGRAD_NUM_THREADS", threads)
        seen.update(bits(xg.mse(x, t, reduction="batch")))
    assert len(seen) == 1


@pytest.mark.parametrize("rows", [1, 2**6, 2**12, 2**20, 2**27])
def test_the_scratch_is_bounded(rows):
    x = wp.empty((rows, 2**28 // rows), dtype=wp.float16)
    assert xg.plan(xg.mse, x, x, reduction="batch", validate=False).scratch_bytes < 2**20


def test_what_a_bridge_needs_to_map_a_loss():
    x, mask = wp.ones((2, 3)), wp.ones(3, dtype=wp.bool)
    assert operator_of(xg.mse, x, x).mean_divisor == 6
    assert operator_of(xg.mse, wp.ones(0), wp.ones(0)).mean_divisor == 1
    assert operator_of(xg.mse, x, x, mask=mask).mean_divisor is None
    assert operator_of(xg.kl_div, x, x, reduction="batchmean").mean_divisor == 2
    assert operator_of(xg.gaussian_xray_nll, x, x, x).pooled_inputs == ("sigma",)
    assert operator_of(xg.gaussian_xray_nll, x, x, x, sigma_floor=0.1).pooled_inputs == ()
