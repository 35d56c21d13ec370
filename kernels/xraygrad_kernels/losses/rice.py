"""The maximum-likelihood target for a measured amplitude whose phase is unknown.

An acentric amplitude follows the Rice distribution, and a centric one the Woolfson distribution (a
folded Gaussian). The functions have the form that ``regression`` describes.

References:
    G. N. Murshudov, A. A. Vagin and E. J. Dodson, Acta Cryst. D53 (1997) 240.
"""

import warp as wp

from xraygrad_kernels.math.bessel import bessel_ratio, scaled_i0
from xraygrad_kernels.math.elementary import log, sigmoids, softplus_excess
from xraygrad_kernels.math.gaussian import half_log_2pi
from xraygrad_kernels.math.numerics import expm1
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
def rice_xray_nll_derivatives(f_obs: Real, f_calc: Real, variance: Real, centric: Real) -> Real:
    """Return the derivatives with respect to f_calc and the variance."""
    one = type(f_obs)(1)
    two = type(f_obs)(2)
    x = two * f_obs * (f_calc / variance)
    # The figure of merit m is the expected cosine of the phase error.
    m, one_minus_m = bessel_ratio(x)
    weight = one
    if centric != type(f_obs)(0):
        right_sign, wrong_sign = sigmoids(x)
        m = -expm1(-x) * right_sign  # tanh(x / 2)
        one_minus_m = two * wrong_sign
        weight = one / two
    d = f_calc - f_obs
    # Both forms are f_calc - m·f_obs. The second keeps its digits when m is near 1.
    residual = wp.where(x < one, f_calc - m * f_obs, d + one_minus_m * f_obs)
    d_variance = one - d * (d / variance) - x * one_minus_m
    return wp.vector(two * residual, d_variance) * (weight / variance)
