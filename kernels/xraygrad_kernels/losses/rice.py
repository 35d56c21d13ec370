"""The maximum-likelihood target for a measured amplitude whose phase is unknown.

An acentric amplitude follows the Rice distribution, and a centric one the Woolfson distribution (a
folded Gaussian). The functions have the form that ``regression`` describes.

References:
    G. N. Murshudov, A. A. Vagin and E. J. Dodson, Acta Cryst. D53 (1997) 240.
"""

import warp as wp

from xraygrad_kernels.math.bessel import bessel_ratio, bessel_ratio_slope, scaled_i0
from xraygrad_kernels.math.elementary import log, sigmoids, softplus_excess
from xraygrad_kernels.math.gaussian import half_log_2pi
from xraygrad_kernels.math.numerics import expm1
from xraygrad_kernels.math.symmetric import symmetric_2x2
from xraygrad_kernels.runtime.build import Real


# region book:rice
@wp.func
def rice_xray_nll(f_obs: Real, f_calc: Real, variance: Real, centric: Real) -> Real:
    zero = type(f_obs)(0)
    two = type(f_obs)(2)
    misfit = (f_obs - f_calc) * ((f_obs - f_calc) / variance)
    x = two * f_obs * (f_calc / variance)
    if centric != zero:
        return (misfit + log(variance)) / two + half_log_2pi(x) - softplus_excess(x)
    density = two * wp.where(f_obs == zero, type(x)(1), f_obs) / variance
    return misfit - log(density * scaled_i0(x))
    # endregion book:rice


@wp.func
def _residual(f_obs: Real, f_calc: Real, x: Real, centric: Real) -> tuple[Real, Real, Real]:
    """Return f_calc - m·f_obs, 1 - m, and the reflection's weight, which is ½ if it is centric.

    The figure of merit m is the expected cosine of the phase error.
    """
    one = type(f_obs)(1)
    two = type(f_obs)(2)
    m, one_minus_m = bessel_ratio(x)
    weight = one
    if centric != type(f_obs)(0):
        right_sign, wrong_sign = sigmoids(x)
        m = -expm1(-x) * right_sign  # tanh(x / 2)
        one_minus_m = two * wrong_sign
        weight = one / two
    # Both forms are f_calc - m·f_obs. The second keeps its digits when m is near 1.
    residual = wp.where(x < one, f_calc - m * f_obs, f_calc - f_obs + one_minus_m * f_obs)
    return residual, one_minus_m, weight


@wp.func
def rice_xray_nll_derivatives(f_obs: Real, f_calc: Real, variance: Real, centric: Real) -> Real:
    """Return the derivatives with respect to f_calc and the variance."""
    two = type(f_obs)(2)
    x = two * f_obs * (f_calc / variance)
    residual, one_minus_m, weight = _residual(f_obs, f_calc, x, centric)
    d = f_calc - f_obs
    d_variance = type(f_obs)(1) - d * (d / variance) - x * one_minus_m
    return wp.vector(two * residual, d_variance) * (weight / variance)


@wp.func
def rice_xray_nll_hessian(f_obs: Real, f_calc: Real, variance: Real, centric: Real) -> Real:
    one = type(f_obs)(1)
    two = type(f_obs)(2)
    x = two * f_obs * (f_calc / variance)
    residual, one_minus_m, weight = _residual(f_obs, f_calc, x, centric)
    slope, x2_slope = bessel_ratio_slope(x)  # dm/dx, and x² times that
    if centric != type(f_obs)(0):
        right_sign, wrong_sign = sigmoids(x)
        slope = two * right_sign * wrong_sign
        x2_slope = x * (x * slope)
    d = f_calc - f_obs
    in_f_calc = two * (one - two * f_obs * (f_obs * slope / variance))
    mixed = two * (f_obs * (x * slope) - residual)
    in_variance = two * (d * (d / variance) + x * one_minus_m) - one - x2_slope
    return symmetric_2x2(in_f_calc, mixed / variance, in_variance / variance) * (weight / variance)
