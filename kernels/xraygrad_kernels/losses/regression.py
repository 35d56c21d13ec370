"""Losses on the difference between a prediction and a measurement.

Each loss is a function of one element. Its partner ``*_derivatives`` takes the same parameters, and
returns the derivative with respect to each differentiable input. The public functions of the same
names in ``xraygrad`` document the formulas.
"""

import warp as wp

from xraygrad_kernels.math.bits import at_least, at_most
from xraygrad_kernels.math.elementary import divide, log
from xraygrad_kernels.math.gaussian import half_log_2pi, normal_nll, normal_nll_derivative
from xraygrad_kernels.runtime.build import Real


@wp.func
def _input_and_target(d_input: Real) -> Real:
    """Return both derivatives of a function of input - target, given the first."""
    return wp.vector(d_input, -d_input)


@wp.func
def mse(input: Real, target: Real) -> Real:
    return (input - target) * (input - target)


@wp.func
def mse_derivatives(input: Real, target: Real) -> Real:
    return _input_and_target(type(input)(2) * (input - target))


@wp.func
def l1(input: Real, target: Real) -> Real:
    return wp.abs(input - target)


@wp.func
def l1_derivatives(input: Real, target: Real) -> Real:
    d = input - target
    one = type(d)(1)
    # The sign of d, but 0 at 0 and NaN at NaN, unlike wp.sign.
    return _input_and_target(wp.where(input > target, one, wp.where(input < target, -one, d)))


# region book:huber
@wp.func
def huber(input: Real, target: Real, delta: Real) -> Real:
    """Return the loss of P. J. Huber, Ann. Math. Statist. 35 (1964) 73."""
    size = wp.abs(input - target)
    inner = at_most(size, delta)
    return inner * (size - type(size)(0.5) * inner)


@wp.func
def huber_derivatives(input: Real, target: Real, delta: Real) -> Real:
    return _input_and_target(at_most(at_least(input - target, -delta), delta))
    # endregion book:huber


@wp.func
def smooth_l1(input: Real, target: Real, beta: Real) -> Real:
    size = wp.abs(input - target)
    half = type(size)(0.5)
    near = size < beta
    return wp.where(near, half * size * wp.abs(divide(input - target, beta)), size - half * beta)


@wp.func
def smooth_l1_derivatives(input: Real, target: Real, beta: Real) -> Real:
    one = type(input)(1)
    return _input_and_target(at_most(at_least(divide(input - target, beta), -one), one))


@wp.func
def gaussian_nll(input: Real, target: Real, var: Real, eps: Real, full: bool) -> Real:
    v = at_least(var, eps)
    d = input - target
    half = type(d)(0.5)
    value = half * log(v) + half * d * divide(d, v)
    if full:
        value += half_log_2pi(d)
    return value


@wp.func
def gaussian_nll_derivatives(input: Real, target: Real, var: Real, eps: Real, full: bool) -> Real:
    v = at_least(var, eps)
    d_input = divide(input - target, v)
    half = type(v)(0.5)
    return wp.vector(d_input, -d_input, divide(half - half * (input - target) * d_input, v))


@wp.func
def floored_sigma(f_obs: Real, f_calc: Real, sigma: Real, sigma_floor: Real) -> Real:
    """Return the σ that ``gaussian_xray_nll`` uses, for its domain check."""
    return at_least(sigma, sigma_floor)


@wp.func
def gaussian_xray_nll(f_obs: Real, f_calc: Real, sigma: Real, sigma_floor: Real) -> Real:
    return normal_nll(f_obs, f_calc, at_least(sigma, sigma_floor))


@wp.func
def gaussian_xray_nll_derivatives(
    f_obs: Real, f_calc: Real, sigma: Real, sigma_floor: Real
) -> Real:
    return normal_nll_derivative(f_obs, f_calc, at_least(sigma, sigma_floor))
