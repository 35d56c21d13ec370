"""Gaussian restraints on distances, angles, volumes and planes; see ``restraints``."""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.losses.regression import gaussian_xray_nll, gaussian_xray_nll_derivatives
from xraygrad_kernels.math.bits import at_least
from xraygrad_kernels.restraints.restraint import Group, force_storer, position_loader
from xraygrad_kernels.restraints.vectors import direction, normal, radians_per_degree
from xraygrad_kernels.runtime.build import DType, Real


@wp.func
def _gaussian(measure: Real, gradient: Real, reference: Real, sigma: Real) -> tuple[Real, Real]:
    slope = gaussian_xray_nll_derivatives(reference, measure, sigma, sigma)
    return gaussian_xray_nll(reference, measure, sigma, sigma), gradient * slope


# region book:bond
@wp.func
def bond_nll(x: Real, reference: Real, sigma: Real) -> tuple[Real, Real]:
    along, length = direction(x[1] - x[0])
    return _gaussian(length, wp.matrix_from_rows(-along, along), reference, sigma)
    # endregion book:bond


@wp.func
def angle_nll(x: Real, reference_deg: Real, sigma_deg: Real) -> tuple[Real, Real]:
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
    return _gaussian(angle, gradient, reference_deg * scale, sigma_deg * scale)


@wp.func
def chiral_nll(x: Real, reference: Real, sigma: Real, either_hand: Real) -> tuple[Real, Real]:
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
    along, length = direction(x[1] - x[0])
    z = at_least(distance - length, type(length)(0)) / sigma
    return type(z)(0.5) * z * z, wp.matrix_from_rows(along, -along) * (z / sigma)


@wp.func
def _principal_axes(scatter: wp.mat33d) -> tuple[wp.mat33d, wp.vec3d]:
    """The eigenvectors, as rows, and the eigenvalues of a symmetric matrix: Jacobi's method."""
    one = wp.float64(1)
    axes = wp.identity(3, dtype=wp.float64)
    m = scatter
    step = int(0)
    while step < 18:
        p = step % 3
        q = (step + 1) % 3
        if wp.abs(m[p, q]) > wp.float64(1.0e-20) * (wp.abs(m[p, p]) + wp.abs(m[q, q])):
            ratio = (m[q, q] - m[p, p]) / (m[p, q] + m[p, q])
            tangent = wp.sign(ratio) / (wp.abs(ratio) + wp.sqrt(ratio * ratio + one))
            cosine = one / wp.sqrt(tangent * tangent + one)
            turn = wp.identity(3, dtype=wp.float64)
            turn[p, p] = cosine
            turn[q, q] = cosine
            turn[p, q] = -tangent * cosine
            turn[q, p] = tangent * cosine
            m = turn * m * wp.transpose(turn)
            m[p, q] = wp.float64(0)
            m[q, p] = wp.float64(0)
            axes = turn * axes
        step += 1
    return axes, wp.get_diag(m)


@cache
def plane_nll(real: DType) -> Any:
    """The restraint of a group to its least-squares plane, which is found in float64.

    That plane is a minimum, so its own motion adds nothing to the gradient.
    """
    position, push = position_loader(real), force_storer(real)
    Vector, rounds = wp.types.vector(3, real), 2 if real is wp.float64 else 1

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
        spreads = wp.vec3d()
        # A second round, on the first one's axes, wins back what a long thin group loses.
        for _round in range(wp.static(rounds)):
            scatter = wp.mat33d()
            for member in range(group.start, group.stop):
                r = axes * (offset(group, member) - centre)
                scatter += wp.outer(r, r)
            turn, spreads = _principal_axes(scatter)
            axes = turn * axes
        unit = axes[int(wp.argmin(spreads))]
        total = wp.float64(0)
        for member in range(group.start, group.stop):
            height = wp.dot(unit, offset(group, member) - centre)
            value, force = _gaussian(height, unit, wp.float64(0), wp.float64(sigma))
            total += value
            push(group, member, Vector(force * wp.float64(seed)))
        return real(total)

    return plane
