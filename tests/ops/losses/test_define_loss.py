import inspect

import numpy as np
import pytest
import warp as wp

import xraygrad as xg
from arrays import poisoned, put


@wp.func
def power(size: wp.Float, count: wp.Float, order: wp.Float):
    """A power of the difference; its arguments share names with the kernel's own fields."""
    return wp.pow(size - count, order)


@wp.func
def power_slope(size: wp.Float, count: wp.Float, order: wp.Float):
    return order * wp.pow(size - count, order - type(order)(1))


@wp.func
def cube(x: float):
    return x * x * x


@wp.func
def cube_slope(x: float):
    return 3.0 * x * x


@wp.func
def clashing(x: float, mask: float):
    return x


OPTIONS = {"parameters": {"order": 2}, "domains": {"order": "[1, 9]"}, "differentiable": ["size"]}


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_a_users_loss_has_all_that_the_built_in_ones_have(dtype):
    loss = xg.define_loss("power", power, power_slope, **OPTIONS)
    x, t = put([3, 9, 4], dtype, grad=True), put([1, np.nan, 1], dtype)
    extras = {"order": 3, "weight": put([1, 1, 2], dtype), "mask": put([1, 0, 1], bool)}
    with wp.Tape() as tape:
        value = xg.plan(loss, x, t, **extras).run()
    tape.backward(value)
    one_pass, seeded = poisoned(3, dtype), poisoned(3, dtype)
    loss(x, t, out_grad_size=one_pass, **extras)
    loss.vjp(x, t, seed=wp.ones_like(value), out_grad_size=seeded, **extras)
    assert value.numpy()[0] == pytest.approx(31)
    for grad in (x.grad, one_pass, seeded):
        np.testing.assert_allclose(grad.numpy(), [6, 0, 27])
    with pytest.raises(xg.ContractError, match=r"order=0.5 must be in \[1, 9\]"):
        loss(x, x, order=0.5)
    assert "32" not in xg.plan(loss, x, x).guarantee.error_bound
    assert "32" in xg.plan(xg.mse, x, x).guarantee.error_bound
    assert loss.__doc__.startswith("A power")
    assert str(inspect.signature(loss)).startswith("(size, count, *, order=2, weight=None")


def test_a_float32_function_serves_every_type_but_float64():
    loss = xg.define_loss("cube", cube, cube_slope)
    assert loss(put([2], "f2")).numpy()[0] == 8
    with pytest.raises(xg.ContractError, match=r"annotate its arguments as wp\.Float"):
        loss(put([2], "f8"))


def test_too_few_derivatives_are_not_spread_over_the_inputs():
    loss = xg.define_loss("power", power, power_slope, parameters={"order": 2})
    with pytest.raises(wp.WarpCodegenError, match="one_derivative_per_differentiable_input"):
        loss(put([2]), put([1]))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("a b", cube, cube_slope), {}, "identifier"),
        (("f", abs, cube_slope), {}, "value must be a function decorated with @wp.func"),
        (("f", cube, power_slope), {}, "the same arguments"),
        (("f", clashing, clashing), {}, "'mask', a keyword of every loss"),
        (("f", cube, cube_slope), {"parameters": {"y": 1}}, "parameter='y' must be 'x'"),
        (("f", cube, cube_slope), {"domains": {"y": "[0, 1]"}}, "domains names 'y'"),
        (("f", cube, cube_slope), {"domains": {"x": "positive"}}, "must be an interval"),
        (("f", cube, cube_slope), {"reductions": ["max"]}, "reduction='max'"),
    ],
)
def test_a_bad_definition_is_named(arguments, options, message):
    with pytest.raises(xg.ContractError, match=message):
        xg.define_loss(*arguments, **options)
