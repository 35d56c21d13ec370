import mpmath
import numpy as np
import pytest
import torch
import warp as wp
from hypothesis import given
from hypothesis import strategies as st

import oracles
import xraygrad as xg
from arrays import bits, poisoned, put
from derivatives import second_jvp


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


def ours(volume, u, v, seed, dtype, **options):
    """The value, gradient, JVP, Hessian-vector product and second derivative along u and v."""
    x, along = put(volume, dtype, offset=1), {"tangents": {"volume": put(u, dtype)}}
    value, tangent, second = (poisoned(np.shape(seed), dtype) for _ in range(3))
    gradient, product = (poisoned(x.shape, dtype) for _ in range(2))
    seeded = options | {"seed": put(seed, dtype)}
    xg.total_variation(x, out=value, **options)
    xg.total_variation_vjp(x, out_grad_volume=gradient, **seeded)
    xg.jvp(xg.total_variation, x, out=tangent, **along, **options)
    xg.jvp(xg.total_variation_vjp, x, out_grad_volume=product, **along, **seeded)
    along["second_tangents"] = {"volume": put(v, dtype)}
    second_jvp(xg.total_variation, x, out=second, **along, **options)
    return [array.numpy() for array in (value, gradient, tangent, product, second)]


def by_autograd(volume, u, v, seed, smoothing, axes, reduction):
    volume, u, v, seed = (torch.tensor(array).double() for array in (volume, u, v, seed))

    def value(x):
        steps = [torch.diff(x, dim=k, append=x.narrow(k, -1, 1)) for k in np.ravel(axes).tolist()]
        terms = (sum(step**2 for step in steps) + smoothing**2).sqrt() - smoothing
        return terms.flatten(1).sum(1) if reduction == "batch" else terms.sum()[None]

    def tangent(x):
        return torch.func.jvp(value, (x,), (u,))[1]

    gradient, product = torch.func.jvp(torch.func.grad(lambda x: value(x) @ seed), (volume,), (u,))
    second = torch.func.jvp(tangent, (volume,), (v,))[1]
    return value(volume), gradient, tangent(volume), product, second


@pytest.mark.parametrize(
    ("shape", "axes", "reduction", "dtype"),
    [
        ((3, 4, 5), (-3, -2, -1), "sum", "f4"),
        ((3, 4, 5), 0, "sum", "f8"),
        ((2, 3, 4, 5), [3, -3], "sum", "f4"),
        ((3, 2, 4, 5), (1, 2, 3), "batch", "f8"),
        ((1, 2, 4, 5), (-2, -1), "batch", "f4"),
        ((20001, 1, 2, 3), (-2, -1), "batch", "f4"),  # more images than partial sums
        ((3, 2, 131, 129), (-2, -1), "batch", "f4"),  # several partial sums for each image
    ],
)
def test_every_derivative_matches_autograd(shape, axes, reduction, dtype):
    rng = np.random.default_rng(0)
    volume, u, v = rng.normal(size=(3, *shape)).astype(dtype)
    seed = rng.normal(size=shape[0] if reduction == "batch" else 1).astype(dtype)
    options = {"smoothing": 0.25, "axes": axes, "reduction": reduction}
    right = by_autograd(volume, u, v, seed, **options)
    for got, true in zip(ours(volume, u, v, seed, dtype, **options), right, strict=True):
        np.testing.assert_allclose(got, true, 0, 16 * np.finfo(dtype).eps * float(true.abs().max()))


@pytest.mark.parametrize(
    ("step", "smoothing", "size", "dtype"),
    [
        (1, 1e-9, 1, "f4"),  # 1 - n² rounds to 0
        (1e-10, 1e-33, 1, "f4"),  # (smoothing / r)² underflows
        (1e30, 1e30, 1e30, "f4"),
        (1e-42, 1e-42, 1e-30, "f4"),
        (0, 1e-30, 1e-25, "f4"),
        (1e200, 1e100, 1e200, "f8"),
        (1e-200, 1e-210, 1e-200, "f8"),
    ],
)
def test_second_derivatives_neither_cancel_nor_leave_the_range(step, smoothing, size, dtype):
    d, s, t = (mpmath.mpf(float(np.array(x, dtype))) for x in (step, smoothing, size))
    r, u = mpmath.hypot(d, s), [[[0, size]]]
    *_, tangent, product, second = ours([[[0, step]]], u, u, [1], dtype, smoothing=float(s))
    right = [d / r * t, -(s**2) / r**3 * t, s**2 / r**3 * t, s**2 / r**3 * t**2]
    got = [*tangent, *product.flat, *second]
    np.testing.assert_allclose(got, np.float64(right), rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("smoothing", [0.0, 2.0**-20])
def test_the_curvature_along_the_volume_itself_is_only_the_smoothings(smoothing):
    volume = np.random.default_rng(0).random((3, 4, 5), "f4")
    *_, second = ours(volume, volume, volume, [1], "f4", smoothing=smoothing)
    steps = (np.diff(volume.astype("f8"), axis=k, append=volume.take([-1], k)) for k in range(3))
    squares = sum(step**2 for step in steps).ravel()[:-1]
    right = np.sum(smoothing**2 * squares / (squares + smoothing**2) ** 1.5)
    np.testing.assert_allclose(second, right, rtol=1e-6)


def test_every_derivative_of_a_flat_region_is_zero_without_smoothing():
    u, v = np.random.default_rng(0).normal(size=(2, 2, 3, 4))
    assert not any(result.any() for result in ours(np.ones_like(u), u, v, [1], "f4", smoothing=0))


@pytest.mark.parametrize(("dtype", "axes", "other"), [("f4", (0, 1, 2), "f8"), ("f8", 0, "f4")])
def test_the_smoothing_may_be_an_array_of_the_volumes_dtype(dtype, axes, other):
    inputs = *np.random.default_rng(0).normal(size=(3, 2, 3, 4)), [2], dtype
    by_number, by_array = (ours(*inputs, smoothing=s, axes=axes) for s in (0.1, put(0.1, dtype)))
    assert [a.tobytes() for a in by_number] == [a.tobytes() for a in by_array]
    with pytest.raises(xg.ContractError, match="smoothing has dtype"):
        ours(*inputs, smoothing=put(0.1, other))
    with pytest.raises(xg.ContractError, match=r"smoothing.* must be finite and non-negative"):
        ours(*inputs, smoothing=put(-1, dtype), axes=axes)


IMAGES = {"smoothing": 0.25, "axes": (-2, -1), "reduction": "batch"}


@pytest.mark.parametrize("shape", [(3, 2, 4, 5), (3, 2, 200, 170)])
def test_a_batch_repeats_and_its_elements_never_mix(shape, monkeypatch):
    volume, u, v = np.random.default_rng(0).normal(size=(3, *shape))
    monkeypatch.setenv("XRAYGRAD_NUM_THREADS", "1")
    clean = ours(volume, u, v, [1, 2, 3], "f4", **IMAGES)
    monkeypatch.setenv("XRAYGRAD_NUM_THREADS", "3")
    volume[1], workspace = np.nan, xg.Workspace()
    spoilt = ours(volume, u, v, [1, 2, 3], "f4", **IMAGES, workspace=workspace, validate=False)
    for got, right in zip(spoilt, clean, strict=True):
        np.testing.assert_array_equal(got[::2], right[::2])
        assert np.isnan(got[1]).all()


def test_a_batch_has_the_same_gradient_from_one_pass_and_from_a_tape():
    values = np.random.default_rng(0).normal(size=(3, 2, 4, 5))
    value, gradient, *_ = ours(values, values, values, np.ones(3), "f4", **IMAGES)
    volume, one_pass = put(values, grad=True), poisoned(values.shape)
    assert bits(xg.total_variation(volume, **IMAGES, out_grad_volume=one_pass)) == [value.tobytes()]
    np.testing.assert_array_equal(one_pass.numpy(), gradient)
    with wp.Tape() as tape:
        sums = xg.total_variation(volume, **IMAGES)
    tape.backward(grads={sums: put([1, 0, -2])})
    np.testing.assert_array_equal(volume.grad.numpy().T, gradient.T * [1, 0, -2])


@pytest.mark.parametrize("shape", [(0, 2, 200, 200), (2, 0, 3, 3)])
def test_a_batch_or_its_volumes_may_be_empty(shape):
    value, *_ = ours(*np.ones((3, *shape)), np.ones(shape[0]), "f4", **IMAGES)
    assert value.tolist() == [0] * shape[0]


@pytest.mark.parametrize("shape", [(2, 1, 1, 3), (2, 1, 1, 40000)])
def test_a_batchs_value_or_tangent_that_overflows_is_refused(shape):
    values = np.zeros(shape)
    values[1, 0, 0, 1] = 3e38
    with pytest.raises(xg.NumericalError, match="reduced value"):
        xg.total_variation(put(values), **IMAGES)
    with pytest.raises(xg.GradientRangeError):
        xg.jvp(xg.total_variation, put(values), tangents={"volume": put(values)}, **IMAGES)


@pytest.mark.parametrize(
    ("rank", "options", "message"),
    [
        (3, {"axes": ()}, "is empty"),
        (3, {"axes": [2, -1]}, "names axis 2 of volume twice"),
        (3, {"axes": 3}, "3 is out of range, as volume has 3 axes"),
        (3, {"axes": (-4, -1)}, "-4 is out of range"),
        (4, {"axes": (0, 1)}, "0 is a batch axis"),
        (4, {"axes": -4}, "-4 is a batch axis"),
        *((3, {"axes": bad}, "must be a whole number") for bad in (None, True, "xy", [1.5])),
        (3, {"reduction": "batch"}, "needs a batch axis"),
        (4, {"reduction": "mean"}, "must be 'sum' or 'batch'"),
    ],
)
def test_bad_axes_and_reductions_are_named(rank, options, message):
    with pytest.raises(xg.ContractError, match=message):
        xg.total_variation(wp.ones((2,) * rank), smoothing=1, **options)


def test_a_frameworks_axes_are_counted_in_the_callers_own_array():
    broadcast = xg.total_variation._definition.operator.broadcast
    arguments = {"volume": np.ones((2,) * 5), "axes": [2, -1]}
    broadcast(arguments, None)
    assert arguments["axes"] == (-3, -1)
    with pytest.raises(xg.ContractError, match="1 is a batch axis"):
        broadcast(arguments | {"axes": 1}, None)
