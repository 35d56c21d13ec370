"""Losses on the difference between a prediction and a measurement.

Each has a value, and a ``_derivatives`` with one derivative for each differentiable input.
"""

import math

import warp as wp

from xraygrad_kernels.math.bits import at_least, at_most, constant
from xraygrad_kernels.math.elementary import divide, log
from xraygrad_kernels.runtime.build import Real

half_log_2pi = constant(math.log(2 * math.pi) / 2)


@wp.func
def _opposed(slope: Real) -> Real:
    """The slopes in input and target of a function of their difference."""
    return wp.vector(slope, -slope)


@wp.func
def mse(input: Real, target: Real) -> Real:
    return (input - target) * (input - target)


@wp.func
def mse_derivatives(input: Real, target: Real) -> Real:
    return _opposed(type(input)(2) * (input - target))


@wp.func
def l1(input: Real, target: Real) -> Real:
    return wp.abs(input - target)


@wp.func
def l1_derivatives(input: Real, target: Real) -> Real:
    d = input - target
    one = type(d)(1)
    return _opposed(wp.where(input > target, one, wp.where(input < target, -one, d)))


# region book:huber
@wp.func
def huber(input: Real, target: Real, delta: Real) -> Real:
    size = wp.abs(input - target)
    inner = at_most(size, delta)
    return inner * (size - type(size)(0.5) * inner)


@wp.func
def huber_derivatives(input: Real, target: Real, delta: Real) -> Real:
    return _opposed(at_most(at_least(input - target, -delta), delta))
    # endregion book:huber


@wp.func
def smooth_l1(input: Real, target: Real, beta: Real) -> Real:
    size = wp.abs(input - target)
    half = type(size)(0.5)
    return wp.where(
        size < beta, half * size * wp.abs(divide(input - target, beta)), size - half * beta
    )


@wp.func
def smooth_l1_derivatives(input: Real, target: Real, beta: Real) -> Real:
    one = type(input)(1)
    return _opposed(at_most(at_least(divide(input - target, beta), -one), one))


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
    slope = divide(input - target, v)
    half = type(v)(0.5)
    return wp.vector(slope, -slope, divide(half - half * (input - target) * slope, v))


@wp.func
def floored_sigma(f_obs: Real, f_calc: Real, sigma: Real, sigma_floor: Real) -> Real:
    return at_least(sigma, sigma_floor)


@wp.func
def gaussian_xray_nll(f_obs: Real, f_calc: Real, sigma: Real, sigma_floor: Real) -> Real:
    s = at_least(sigma, sigma_floor)
    z = divide(f_obs - f_calc, s)
    return type(z)(0.5) * z * z + (log(s) + half_log_2pi(s))


@wp.func
def gaussian_xray_nll_derivatives(
    f_obs: Real, f_calc: Real, sigma: Real, sigma_floor: Real
) -> Real:
    s = at_least(sigma, sigma_floor)
    return -divide(divide(f_obs - f_calc, s), s)
