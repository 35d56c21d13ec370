"""The negative log-likelihood of a Gaussian, which losses and restraints share."""

import math

import warp as wp

from xraygrad_kernels.math.bits import constant
from xraygrad_kernels.math.elementary import divide, log
from xraygrad_kernels.runtime.build import Real

half_log_2pi = constant(math.log(2 * math.pi) / 2)


@wp.func
def normal_nll(observed: Real, mean: Real, sigma: Real) -> Real:
    """Return ½·((observed - mean) / σ)² + log σ + ½·log 2π."""
    z = divide(observed - mean, sigma)
    return type(z)(0.5) * z * z + (log(sigma) + half_log_2pi(sigma))


@wp.func
def normal_nll_derivative(observed: Real, mean: Real, sigma: Real) -> Real:
    """Return the derivative of ``normal_nll`` with respect to the mean."""
    return -divide(divide(observed - mean, sigma), sigma)
