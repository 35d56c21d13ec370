import mpmath
import numpy as np
import pytest
import warp as wp
from hypothesis import given
from hypothesis import strategies as st

import xraygrad as xg
from arrays import REALS, poisoned, put

NAMES = ("paths", "weights", "mu")


def inputs(pixels=(5, 7), energies=9, materials=3):
    rng = np.random.default_rng(0)
    shapes = ((materials, *pixels), (energies,), (materials, energies))
    return [rng.uniform(0.1, 2, shape) for shape in shapes]


def ours(values, seed, dtype, logged):
    """The value and the three gradients."""
    arrays = [put(v, dtype, offset=1) for v in values]
    out, *grads = (poisoned(np.shape(v), dtype, offset=3) for v in (seed, *values))
    xg.transmit_spectral(*arrays, logged=logged, out=out)
    named = {f"out_grad_{k}": grad for k, grad in zip(NAMES, grads, strict=True)}
    xg.transmit_spectral_vjp(*arrays, logged=logged, seed=put(seed, dtype), **named)
    return [a.numpy() for a in (out, *grads)]


@pytest.mark.parametrize("logged", [False, True])
@pytest.mark.parametrize("dtype", REALS)
@given(pixels=st.sampled_from([1, 63, 130, 1025, 9001]), energies=st.sampled_from([1, 3, 17, 70]))
def test_value_and_gradients_match_extended_precision(dtype, logged, pixels, energies):
    values = [v.astype(dtype) for v in inputs((pixels,), energies)]
    seed = np.random.default_rng(1).uniform(1, 2, pixels).astype(dtype)
    paths, weights, mu = (v.astype(np.longdouble) for v in values)
    left = np.exp(-paths.T @ mu)
    total = left @ weights
    terms = left * (-seed / total if logged else seed)[:, None]
    value = -np.log(total) if logged else total
    right = [value, -(mu * weights) @ terms.T, terms.sum(axis=0), -(paths @ terms) * weights]
    u = np.finfo(dtype).eps / 2
    for k, got in enumerate(ours(values, seed, dtype, logged)):
        np.testing.assert_allclose(got, right[k], rtol=64 * u, atol=32 * u * (logged and k == 0))


@pytest.mark.parametrize(
    ("path", "weights", "mu", "logged"),
    [
        (110, [1e30, 1e20], [1, 2], False),  # e^-110 underflows
        (-80, [1e-30, 1e-20], [1.2, 1], False),
        (0, [3, 0], [1, 2], False),
        (1000, [0.5, 0.5], [1, 1.01], True),
        (1e20, [0.5, 0.5], [1, 2], True),
        (-500, [1, 1e5], [2, 1.99], True),
        (60, [0, 1], [0, 1], True),
    ],
)
def test_one_material_is_right_at_the_ends_of_the_range(path, weights, mu, logged):
    values = [np.float32(v) for v in ([path], weights, mu)]
    with mpmath.workdps(50):
        p, w, m = ([mpmath.mpf(float(x)) for x in v] for v in values)
        left = [mpmath.exp(-p[0] * k) for k in m]
        total = mpmath.fdot(w, left)
        slope = -1 / total if logged else 1
        right = [
            [-mpmath.log(total) if logged else total],
            [-slope * sum(a * b * c for a, b, c in zip(w, left, m, strict=True))],
            [slope * t for t in left],
            [-slope * a * t * p[0] for a, t in zip(w, left, strict=True)],
        ]
    bound = 32 * 2**-24 * (1 + min(abs(path), 1000))
    if path == -80:  # the weights' own gradient is out of range
        with pytest.raises(xg.GradientRangeError):
            ours(values, [1], "f4", logged)
        got = xg.transmit_spectral(*map(put, values)).numpy()
        return np.testing.assert_allclose(got, float(total), rtol=bound)
    for got, want in zip(ours(values, [1], "f4", logged), right, strict=True):
        np.testing.assert_allclose(got, np.float64(want), rtol=bound, atol=2e-45)


def test_an_energy_of_no_weight_never_spoils_the_depth():
    depth = xg.transmit_spectral(put([500]), put([0, 1]), put([0, 1]), logged=True)
    assert depth.numpy()[0] == pytest.approx(500, rel=1e-6)


@pytest.mark.parametrize("wanted", [NAMES, *zip(NAMES)])
@pytest.mark.parametrize("logged", [False, True])
def test_a_tape_adds_gradients_that_match_finite_differences(logged, wanted):
    values, seed = inputs((2, 2), 3), np.arange(1.0, 5).reshape(2, 2)
    arrays = [put(v, "f8", grad=k in wanted) for k, v in zip(NAMES, values, strict=True)]
    with wp.Tape() as tape:
        outs = [xg.transmit_spectral(*arrays, logged=logged) for _ in range(2)]
    tape.backward(grads={out: put(seed, "f8") for out in outs})
    for k in map(NAMES.index, wanted):
        change = np.random.default_rng(k).normal(size=values[k].shape)
        up, down = (
            xg.transmit_spectral(
                *arrays[:k], put(values[k] + h * change, "f8"), *arrays[k + 1 :], logged=logged
            )
            for h in (1e-6, -1e-6)
        )
        slope = np.vdot(up.numpy() - down.numpy(), seed) / 2e-6
        assert np.vdot(arrays[k].grad.numpy(), change) == pytest.approx(2 * slope, rel=1e-7)


def test_the_same_bits_every_run_and_no_array_for_each_energy(monkeypatch):
    values, seen = inputs((300, 301), 20), set()
    for threads in "123":
        monkeypatch.setenv("XRAYGRAD_NUM_THREADS", threads)
        seen.add(b"".join(a.tobytes() for a in ours(values, values[0][0], "f4", False)))
    assert len(seen) == 1
    scratch = []
    for pixels in (2**21, 2**22):
        arrays = wp.ones((3, pixels)), put(values[1]), put(values[2])
        outputs = {"seed": wp.ones(pixels), "out_grad_mu": put(values[2])}
        scratch.append(xg.plan(xg.transmit_spectral_vjp, *arrays, **outputs).scratch_bytes)
    assert scratch[0] == scratch[1]


@pytest.mark.parametrize(("pixels", "energies"), [(0, 2), (2, 0)])
def test_empty_input_is_valid(pixels, energies):
    results = ours(inputs((pixels,), energies), np.ones(pixels), "f4", False)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": [1, -1]}, r"weights\[1\]=-1.0 must be finite and non-negative"),
        ({"mu": [[1, 1], [-1, 1], [1, 1]]}, r"mu\[1, 0\]=-1.0"),
        ({"paths": np.full((3, 4), np.nan)}, r"paths\[0, 0\]=nan"),
        ({"mu": np.ones((2, 3))}, r"mu must be \(materials, energies\)"),
        ({"paths": np.ones((4, 3))}, "materials along the first axis"),
        ({"weights": np.ones((1, 2))}, r"must have shape \(energies,\)"),
        ({"paths": np.ones((17, 4)), "mu": np.ones((17, 2))}, "17 materials"),
        ({"out": np.ones(3)}, r"must have shape \(4,\)"),
    ],
)
def test_bad_input_is_named(change, message):
    values = dict(zip(NAMES, inputs((4,), 2), strict=True)) | change
    with pytest.raises(xg.TransmissionError, match=message):
        xg.transmit_spectral(**{k: put(v) for k, v in values.items()})
