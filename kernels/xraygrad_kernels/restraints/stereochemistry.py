"""Restraints on bond lengths, bond angles, chiral volumes, planes and non-bonded contacts.

Each has the form that ``restraint`` describes, and its value is a negative log-likelihood. Lengths
are in Å.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import at_least, constant
from xraygrad_kernels.math.gaussian import normal_nll, normal_nll_derivative
from xraygrad_kernels.restraints.restraint import Group, member_term, position_loader
from xraygrad_kernels.restraints.vectors import direction, normal, radians_per_degree
from xraygrad_kernels.runtime.build import DType, Real

_least_positive = constant(2.0**-149, 2.0**-1074)


@wp.func
def _gaussian(measure: Real, gradient: Real, reference: Real, sigma: Real) -> tuple[Real, Real]:
    """Return a Gaussian restraint on a measure and its gradient, given the measure's gradient."""
    derivative = normal_nll_derivative(reference, measure, sigma)
    return normal_nll(reference, measure, sigma), gradient * derivative


# region book:bond
@wp.func
def bond_nll(x: Real, reference: Real, sigma: Real) -> tuple[Real, Real]:
    along, length = direction(x[1] - x[0])
    return _gaussian(length, wp.matrix_from_rows(-along, along), reference, sigma)
    # endregion book:bond


@wp.func
def angle_nll(x: Real, reference_deg: Real, sigma_deg: Real) -> tuple[Real, Real]:
    """Restrain the angle at the middle atom. The gradient is 0 if the atoms are collinear."""
    first, first_length = direction(x[0] - x[1])
    last, last_length = direction(x[2] - x[1])
    axis, sine = normal(x[0], x[1], x[2])
    gradient = type(x)()
    if sine != type(sine)(0):
        g0 = wp.cross(axis, first) / first_length
        g2 = wp.cross(last, axis) / last_length
        gradient = wp.matrix_from_rows(g0, -g0 - g2, g2)
    angle = wp.atan2(sine, wp.dot(first, last))
    scale = radians_per_degree(angle)
    sigma = at_least(sigma_deg * scale, _least_positive(angle))  # The product may underflow to 0.
    return _gaussian(angle, gradient, reference_deg * scale, sigma)


@wp.func
def chiral_nll(x: Real, reference: Real, sigma: Real, either_hand: Real) -> tuple[Real, Real]:
    """Restrain the chiral volume, the triple product of the three bonds from the first atom."""
    a = x[1] - x[0]
    b = x[2] - x[0]
    c = x[3] - x[0]
    g1 = wp.cross(b, c)
    gradient = wp.matrix_from_rows(wp.cross(c - a, b - a), g1, wp.cross(c, a), wp.cross(a, b))
    volume = wp.dot(a, g1)
    zero = type(volume)(0)
    mirrored = either_hand != zero and (volume < zero) != (reference < zero)
    return _gaussian(volume, gradient, wp.where(mirrored, -reference, reference), sigma)


@wp.func
def repulsion_nll(x: Real, distance: Real, sigma: Real) -> tuple[Real, Real]:
    """Penalise two atoms quadratically for being closer than ``distance``."""
    along, length = direction(x[1] - x[0])
    z = at_least(distance - length, type(length)(0)) / sigma
    return type(z)(0.5) * z * z, wp.matrix_from_rows(along, -along) * (z / sigma)


@wp.func
def _principal_axes(scatter: wp.mat33d) -> tuple[wp.mat33d, wp.vec3d]:
    """Return the eigenvectors, as rows, and the eigenvalues of a symmetric matrix.

    This is six sweeps of the cyclic Jacobi method, each of three rotations.
    """
    one = wp.float64(1)
    axes = wp.identity(3, dtype=wp.float64)
    m = scatter
    iteration = int(0)
    while iteration < 18:
        p = iteration % 3
        q = (iteration + 1) % 3
        if wp.abs(m[p, q]) > wp.float64(1.0e-20) * (wp.abs(m[p, p]) + wp.abs(m[q, q])):
            ratio = (m[q, q] - m[p, p]) / (m[p, q] + m[p, q])
            tangent = wp.sign(ratio) / (wp.abs(ratio) + wp.sqrt(ratio * ratio + one))
            cosine = one / wp.sqrt(tangent * tangent + one)
            rotation = wp.identity(3, dtype=wp.float64)
            rotation[p, p] = cosine
            rotation[q, q] = cosine
            rotation[p, q] = -tangent * cosine
            rotation[q, p] = tangent * cosine
            m = rotation * m * wp.transpose(rotation)
            m[p, q] = wp.float64(0)
            m[q, p] = wp.float64(0)
            axes = rotation * axes
        iteration += 1
    return axes, wp.get_diag(m)


@cache
def plane_nll(real: DType, jvp: bool) -> Any:
    """Make the restraint of a group of atoms to its least-squares plane, found in float64.

    The plane's normal is the eigenvector of the scatter matrix with the least eigenvalue. The plane
    minimises the value, so its own motion adds nothing to the gradient.
    """
    position, term = position_loader(real), member_term(real, jvp)
    rounds = 2 if real is wp.float64 else 1

    @wp.func
    def offset(group: Group, member: int) -> wp.vec3d:
        return wp.vec3d(position(group, member)) - wp.vec3d(position(group, group.start))

    @wp.func
    def plane(group: Group, seed: real, sigma: real) -> real:
        centre = wp.vec3d()
        for member in range(group.start, group.stop):
            centre += offset(group, member)
        centre /= wp.float64(group.stop - group.start)
        axes = wp.identity(3, dtype=wp.float64)
        eigenvalues = wp.vec3d()
        # A long, thin group loses digits, which a second round in the first one's axes restores.
        for _round in range(wp.static(rounds)):
            scatter = wp.mat33d()
            for member in range(group.start, group.stop):
                r = axes * (offset(group, member) - centre)
                scatter += wp.outer(r, r)
            rotation, eigenvalues = _principal_axes(scatter)
            axes = rotation * axes
        plane_normal = axes[int(wp.argmin(eigenvalues))]
        total = wp.float64(0)
        for member in range(group.start, group.stop):
            height = wp.dot(plane_normal, offset(group, member) - centre)
            value, gradient = _gaussian(height, plane_normal, wp.float64(0), wp.float64(sigma))
            total += term(group, member, value, gradient * wp.float64(seed))
        return real(total)

    return plane
