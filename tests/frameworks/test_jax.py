"""The operators as JAX functions."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import warp as wp
from jax.test_util import check_grads

import xraygrad as xg
import xraygrad.jax as xj
from framework_cases import OPERATORS, SINGLE, case, main_result, on_a_tape, users_loss
from xraygrad.jax import _callback


@pytest.fixture(autouse=True)
def _float64_on_the_device(device):
    with jax.enable_x64(), jax.default_device(wp.device_to_jax(device)):
        yield


def function_of(name):
    """The case as a function of the arrays that it differentiates, and those."""
    values, fitted = case(name)
    keys = fitted or list(values)

    def function(*arrays):
        return main_result(getattr(xj, name)(**values | dict(zip(keys, arrays, strict=True))))

    return function, [jnp.asarray(values[key]) for key in keys]


def step_of(name, function):
    """The function from the case's arrays to its value and gradients, and Warp's bits for those."""
    value, seed, gradients = on_a_tape(name)

    def step(*arrays):
        if not gradients:
            return (function(*arrays),)
        out, pull_back = jax.vjp(function, *arrays)
        return out, *pull_back(seed.reshape(out.shape))

    return step, [value, *gradients]


def assert_same(results, right):
    assert results[0].shape == (() if right[0].size == 1 else right[0].shape)
    for ours, theirs in zip(results, right, strict=True):
        np.testing.assert_array_equal(ours.ravel(), theirs.ravel())


@pytest.mark.parametrize("name", OPERATORS)
def test_each_function_gives_the_operators_bits_under_jit_and_grad(name):
    function, arrays = function_of(name)
    step, right = step_of(name, function)
    assert_same(step(*arrays), right)
    assert_same(jax.jit(step)(*arrays), right)
    if right[1:]:
        check_grads(function, arrays, order=1, modes=["rev"], eps=1e-2 if name in SINGLE else 1e-6)


@pytest.mark.parametrize("name", OPERATORS)
def test_each_function_gives_the_operators_bits_under_vmap(name):
    function, arrays = function_of(name)
    step, right = step_of(name, function)
    batched = jax.jit(jax.vmap(step))(*(jnp.stack([x * 0.9, x]) for x in arrays))
    assert_same([x[1] for x in batched], right)
    np.testing.assert_array_equal(batched[0][0], function(*(x * 0.9 for x in arrays)))


def test_broadcasting_half_types_and_a_users_loss():
    x, t = jnp.linspace(0, 1, 6).reshape(3, 1, 2), jnp.linspace(1, 2, 4).reshape(4, 1)
    weight, quartic = jnp.array([1.0, 2.0]), xj.wrap(users_loss(2.0))
    ours = jax.value_and_grad(lambda x, t: quartic(x, t, weight=weight), (0, 1))(x, t)
    theirs = jax.value_and_grad(lambda x, t: jnp.mean(2 * weight * (x - t) ** 4), (0, 1))(x, t)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-12), ours, theirs)
    assert list(inspect.signature(quartic).parameters)[:3] == ["input", "target", "scale"]
    value, gradient = jax.value_and_grad(xj.l1)(jnp.ones(4, jnp.bfloat16), 0.0)
    assert (value, value.dtype, gradient.dtype) == (1, jnp.float32, jnp.bfloat16)
    assert xj.mse(jnp.ones((2,) * 5), t[0, 0], reduction="none").shape == (2,) * 5
    assert xj.mse(jnp.ones(0), jnp.ones(0)) == 0


def test_traced_numbers_indices_and_several_outputs():
    L = jnp.linspace(0, 2, 4)

    def attenuated(L, n0):
        T, counts, _, _ = xj.transmit(L, n0, outputs=("T", "counts", "removed"))
        return (T + counts).sum()

    gradients = jax.jit(jax.grad(attenuated, (0, 1)))(L, 3.0)
    np.testing.assert_allclose(gradients[0], -4 * np.exp(-L))
    np.testing.assert_allclose(gradients[1], np.exp(-L).sum())
    values = case("bond_nll")[0]
    traced = jax.jit(jax.grad(xj.bond_nll))(*values.values())
    xyz, rows, *rest = values.values()
    np.testing.assert_array_equal(traced, jax.grad(xj.bond_nll)(xyz, xg.Topology(rows, 6), *rest))


def test_mistakes_are_named():
    x = jnp.ones(3)
    for call, message in (
        (lambda: jax.jit(xj.transmission_nll)(x, jnp.ones(2), 1.0), "counts has shape"),
        (
            lambda: jax.grad(lambda w: xj.mse(x, x, weight=w))(x),
            "weight is a constant.*stop_gradient",
        ),
        (lambda: jax.grad(lambda x: jax.grad(xj.mse)(x, 0.0).sum())(x), "first derivatives only"),
        (lambda: jax.hessian(xj.mse)(x, x), "first derivatives only"),
    ):
        with pytest.raises(xg.ContractError, match=message):
            call()
    with pytest.raises(
        (jax.errors.JaxRuntimeError, ValueError), match=r"L\[0\]=-1.0 must be finite"
    ):
        xj.transmit(-x, validate=True).T.block_until_ready()


def test_an_amplitudes_sigma_broadcasts_along_the_last_axis():
    f_obs, sigma = np.arange(9.0).reshape(3, 3), np.array([1.0, 2.0, 3.0])
    right = 0.5 * (f_obs / sigma) ** 2 + np.log(sigma) + 0.5 * np.log(2 * np.pi)
    np.testing.assert_allclose(xj.gaussian_xray_nll(f_obs, 0.0, sigma, reduction="none"), right)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("transmit", "n0"),
        ("gaussian_nll", "var"),
        ("total_variation", "smoothing"),
        ("bond_nll", "sigmas"),
    ],
)
def test_a_changing_number_compiles_nothing_new_and_gives_warps_bits(name, key):
    values, compiled = case(name)[0], set()
    arrays = {k: wp.array(v) if isinstance(v, np.ndarray) else v for k, v in values.items()}
    for number in (0.3, 0.7, 2):
        ours = main_result(getattr(xj, name)(**values | {key: number}))
        right = main_result(getattr(xg, name)(**arrays | {key: number})).numpy()
        np.testing.assert_array_equal(ours.ravel(), right.ravel())
        compiled.add(repr(_callback._serial_numbers))
    assert len(compiled) == 1
    with pytest.raises(xg.ContractError, match=f"{key}=-1.0 must be"):
        getattr(xj, name)(**values | {key: -1.0})
