"""The dihedral angle and the restraints on it, in the form that ``restraint`` describes.

Both restraints use the von Mises distribution, the analogue of a Gaussian on a circle.
"""

import warp as wp

from xraygrad_kernels.math.bessel import scaled_i0
from xraygrad_kernels.math.bits import at_least, at_most, constant, quotient
from xraygrad_kernels.math.elementary import log, softplus_excess
from xraygrad_kernels.math.numerics import expm1, pi, two_pi
from xraygrad_kernels.restraints.vectors import (
    direction,
    normal,
    radians_per_degree,
    sine_and_cosine,
    versine,
)
from xraygrad_kernels.runtime.build import Real

_least_kappa = constant(1e-3)


# region book:dihedral
@wp.func
def dihedral(x: Real) -> tuple[Real, Real, Real]:
    """Return the sine, cosine and gradient of the dihedral angle of four atoms.

    If three of them are collinear, the angle and its gradient are taken to be 0. The gradient has
    the form of A. Blondel and M. Karplus, J. Comput. Chem. 17 (1996) 1132.
    """
    near, near_sine = normal(x[0], x[1], x[2])
    far, far_sine = normal(x[1], x[2], x[3])
    zero = type(near_sine)(0)
    if near_sine == zero or far_sine == zero:
        return zero, type(zero)(1), type(x)()
    axis, length = direction(x[2] - x[1])
    first, first_length = direction(x[1] - x[0])
    last, last_length = direction(x[3] - x[2])
    # An end atom's gradient is its plane's normal, divided by its distance from the axis.
    g0 = near * (type(zero)(-1) / (first_length * near_sine))
    g3 = far * (type(zero)(1) / (last_length * far_sine))
    inner = near * (wp.dot(first, axis) / (length * near_sine))
    inner += far * (wp.dot(last, axis) / (length * far_sine))
    gradient = wp.matrix_from_rows(g0, inner - g0, -inner - g3, g3)
    return wp.dot(first, far) / near_sine, wp.dot(near, far), gradient
    # endregion book:dihedral


@wp.func
def dihedral_angles(x: Real) -> tuple[Real, Real]:
    """Return the dihedral angle in (-π, π], and its gradient."""
    sine, cosine, gradient = dihedral(x)
    angle = wp.atan2(sine, cosine)
    return wp.where(angle == -pi(angle), -angle, angle), gradient


@wp.func
def _von_mises(sigma_deg: Real) -> tuple[Real, Real]:
    """Return the concentration κ = 1/σ², and the restraint's minimum, log 2π + log I₀(κ) - κ."""
    sigma = sigma_deg * radians_per_degree(sigma_deg)
    kappa = at_least(type(sigma)(1) / (sigma * sigma), _least_kappa(sigma))
    kappa = at_most(kappa, type(sigma)(10000))
    return kappa, log(two_pi(kappa) * scaled_i0(kappa))


@wp.func
def omega_nll(
    x: Real, sigma_deg: Real, is_proline: Real, w_proline: Real, w_general: Real
) -> tuple[Real, Real]:
    """Restrain a peptide's ω by a mixture of cis and trans, where w is the prior for cis."""
    sine, cosine, gradient = dihedral(x)
    kappa, minimum = _von_mises(sigma_deg)
    one = type(kappa)(1)
    w = wp.where(is_proline != type(kappa)(0), w_proline, w_general)
    log_cis = log(w)
    log_trans = log(one - w)
    log_odds = (log_cis - log_trans) + (kappa + kappa) * cosine
    cis = log_odds > type(kappa)(0)
    side = wp.where(cis, one, -one)
    likelier = kappa * versine(sine, side * cosine) - wp.where(cis, log_cis, log_trans)
    e = expm1(-wp.abs(log_odds))
    preference = -side * quotient(e, type(e)(2) + e)  # P(cis) - P(trans)
    return minimum + (likelier - softplus_excess(log_odds)), gradient * (kappa * sine * preference)


@wp.func
def _nearest_well(angle: Real, reference_deg: Real, period: Real) -> tuple[Real, Real]:
    """Return the sine and cosine of the nearest of ``period`` evenly spaced target angles.

    The reduction is done in degrees, so that multiples of 90° are exact.
    """
    turn = type(angle)(360)
    quarter = type(angle)(90)
    reference = reference_deg
    if wp.abs(reference) > turn:
        reference = wp.mod(reference, turn)
    wells = wp.rint((angle / two_pi(angle) - reference / turn) * period)
    quarters = wp.rint(reference / quarter + type(angle)(4) * wells / period)
    rest = reference + (turn * wells - quarter * quarters * period) / period
    return sine_and_cosine(int(quarters), rest * radians_per_degree(rest))


@wp.func
def torsion_nll(x: Real, reference_deg: Real, sigma_deg: Real, period: Real) -> tuple[Real, Real]:
    """Restrain a dihedral angle to the nearest of ``period`` evenly spaced targets."""
    sine, cosine, gradient = dihedral(x)
    kappa, minimum = _von_mises(sigma_deg)
    s, c = _nearest_well(wp.atan2(sine, cosine), reference_deg, at_least(period, type(period)(1)))
    deviation = sine * c - cosine * s
    value = minimum + kappa * versine(deviation, cosine * c + sine * s)
    return value, gradient * (kappa * deviation)
