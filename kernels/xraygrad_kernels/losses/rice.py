"""The likelihood of a measured amplitude whose phase is unknown, in the form of a loss."""

import warp as wp

from xraygrad_kernels.losses.regression import half_log_2pi
from xraygrad_kernels.math.bessel import bessel_ratio, scaled_i0
from xraygrad_kernels.math.elementary import log, sigmoids, softplus_excess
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
    one = type(f_obs)(1)
    two = type(f_obs)(2)
    x = two * f_obs * (f_calc / variance)
    merit, doubt = bessel_ratio(x)  # the expected cosine of the phase's error, and one minus that
    share = one
    if centric != type(f_obs)(0):
        right, wrong = sigmoids(x)
        merit = -expm1(-x) * right
        doubt = two * wrong
        share = one / two
    d = f_calc - f_obs
    pull = wp.where(x < one, f_calc - merit * f_obs, d + doubt * f_obs)
    return wp.vector(two * pull, one - d * (d / variance) - x * doubt) * (share / variance)
