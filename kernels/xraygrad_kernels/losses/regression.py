"""Losses on the difference between a prediction and a measurement.

Each loss is a function of one element. Its partner ``*_derivatives`` takes the same parameters, and
returns the derivative with respect to each differentiable input, and ``*_hessian`` returns the
matrix of second derivatives. The public functions of the same names in ``xraygrad`` document the
formulas.
"""

import warp as wp

from xraygrad_kernels.math.bits import at_least, at_most
from xraygrad_kernels.math.elementary import divide, log
from xraygrad_kernels.math.gaussian import half_log_2pi, normal_nll, normal_nll_derivative
from xraygrad_kernels.math.symmetric import symmetric_2x2
from xraygrad_kernels.runtime.build import Real


@wp.func
def _input_and_target(d_input: Real) -> Real:
    """Return both derivatives of a function of input - target, given the first."""
    return wp.vector(d_input, -d_input)


@wp.func
def _hessian_of_difference(curvature: Real) -> Real:
    """Return the Hessian of a function of input - target, given its second derivative."""
    return symmetric_2x2(curvature, -curvature, curvature)


@wp.func
def mse(input: Real, target: Real) -> Real:
    return (input - target) * (input - target)


@wp.func
def mse_derivatives(input: Real, target: Real) -> Real:
    return _input_and_target(type(input)(2) * (input - target))


@wp.func
def mse_hessian(input: Real, target: Real) -> Real:
    return _hessian_of_difference(type(input)(2))


@wp.func
def l1(input: Real, target: Real) -> Real:
    return wp.abs(input - target)


@wp.func
def l1_derivatives(input: Real, target: Real) -> Real:
    d = input - target
    one = type(d)(1)
    # The sign of d, but 0 at 0 and NaN at NaN, unlike wp.sign.
    return _input_and_target(wp.where(input > target, one, wp.where(input < target, -one, d)))


@wp.func
def l1_hessian(input: Real, target: Real) -> Real:
    return _hessian_of_difference(type(input)(0))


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


@wp.func
def huber_hessian(input: Real, target: Real, delta: Real) -> Real:
    inside = wp.abs(input - target) < delta
    return _hessian_of_difference(wp.where(inside, type(input)(1), type(input)(0)))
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
def smooth_l1_hessian(input: Real, target: Real, beta: Real) -> Real:
    inside = wp.abs(input - target) < beta
    return _hessian_of_difference(wp.where(inside, divide(type(input)(1), beta), type(input)(0)))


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
def gaussian_nll_hessian(input: Real, target: Real, var: Real, eps: Real, full: bool) -> Real:
    v = at_least(var, eps)
    d_input = divide(input - target, v)
    precision = divide(type(v)(1), v)
    mixed = divide(d_input, v)
    in_var = divide(d_input * d_input - type(v)(0.5) * precision, v)
    return wp.matrix_from_rows(
        wp.vector(precision, -precision, -mixed),
        wp.vector(-precision, precision, mixed),
        wp.vector(-mixed, mixed, in_var),
    )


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


@wp.func
def gaussian_xray_nll_hessian(f_obs: Real, f_calc: Real, sigma: Real, sigma_floor: Real) -> Real:
    s = at_least(sigma, sigma_floor)
    return divide(divide(type(s)(1), s), s)
