import numpy as np
import pytest
import warp as wp
from hypothesis import given
from hypothesis import strategies as st

import oracles
import xraygrad as xg
from arrays import bits, poisoned, put


@given(shape=st.tuples(*[st.integers(1, 5)] * 3), smoothing=st.sampled_from([0.0, 0.01, 3.0]))
def test_value_and_gradient_match_numpy_by_every_route(shape, smoothing):
    values = np.random.default_rng(0).normal(size=shape).astype("f4")
    volume, one_pass, seeded = put(values, offset=1, grad=True), poisoned(shape), poisoned(shape)
    value = xg.total_variation(volume, smoothing=smoothing, out_grad_volume=one_pass)
    assert value.numpy()[0] == pytest.approx(oracles.total_variation(values, smoothing), rel=1e-6)
    xg.total_variation_vjp(volume, smoothing=smoothing, seed=put([-2]), out_grad_volume=seeded)
    volume.grad.fill_(1.0)
    with wp.Tape() as tape:
        loss = xg.total_variation(volume, smoothing=smoothing)
    tape.backward(loss)
    expected = oracles.finite_differences(lambda v: oracles.total_variation(v, smoothing), values)
    for got in (one_pass.numpy(), seeded.numpy() / -2, volume.grad.numpy() - 1):
        np.testing.assert_allclose(got, expected, atol=3e-6)


@pytest.mark.parametrize(
    ("step", "smoothing", "value", "slope"),
    [(1e-6, 1, 5e-13, 1e-6), (1e-30, 0, 1e-30, 1), (1e30, 1, 1e30, 1), (0, 0, 0, 0)],
)
def test_nothing_cancels_or_leaves_the_range(step, smoothing, value, slope):
    grad = poisoned((1, 1, 2))
    got = xg.total_variation(put([[[0, step]]]), smoothing=smoothing, out_grad_volume=grad)
    np.testing.assert_allclose(
        [*got.numpy(), *grad.numpy().flat], [value, -slope, slope], rtol=1e-6
    )


def test_a_large_sum_is_right_and_repeatable(monkeypatch):
    values = np.random.default_rng(0).random((7, 450, 401), "f4")
    seen, out = set(), wp.zeros(1, dtype=wp.float64)
    for threads in "123":
        monkeypatch.setenv("XRAYGRAD_NUM_THREADS", threads)
        seen.update(bits(xg.total_variation(put(values), smoothing=0.125, out=out)))
    assert len(seen) == 1
    assert out.numpy()[0] == pytest.approx(oracles.total_variation(values, 0.125), rel=1e-7)


def test_an_empty_volume_sums_to_zero_and_bad_input_is_named():
    assert xg.total_variation(wp.zeros((0, 2, 2)), smoothing=1, out=poisoned(1)).numpy()[0] == 0
    with pytest.raises(xg.ContractError, match=r"smoothing=-1\.0 must be finite and non-negative"):
        xg.total_variation(wp.zeros((1, 2, 2)), smoothing=-1)
    with pytest.raises(xg.NumericalError):
        xg.total_variation(put([[[3e38, 0, 3e38]]]), smoothing=1)
