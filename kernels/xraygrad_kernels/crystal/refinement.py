"""The kernels that turn a refinement's variables into positions and ADPs.

They are plain Warp kernels, so Warp generates their adjoints. Atoms that share a variable are all
written by one thread, which is then the only one to add to that variable's gradient. So the
gradients repeat to the bit.
"""

import math

import warp as wp

#: B is refined as log(B + B_OFFSET), with both in Å², so that a B of 0 can be represented.
B_OFFSET = 2.0
U_PER_B = 1 / (8 * math.pi**2)


@wp.kernel
def place_atoms(
    shifts: wp.array[wp.vec3],  # (groups,), Å
    log_b: wp.array[float],  # (groups,), log(B + B_OFFSET)
    projectors: wp.array[wp.mat33],  # (groups,), onto the directions in which a group may move
    firsts: wp.array[int],  # (groups + 1,), where each group begins in members
    members: wp.array[int],  # (atoms,)
    b_ratios: wp.array[float],  # (atoms,), of each atom's B to its group's
    starts: wp.array[wp.vec3],  # (atoms,), Å
    xyz: wp.array[wp.vec3],  # (atoms,), Å
    b_factors: wp.array[float],  # (atoms,), Å²
    log_b_points: wp.array[wp.vec3],  # (groups,), (log_b, 0, 0)
) -> None:
    """Give each atom, and the hydrogens that ride on it, their shift and their B."""
    group = wp.tid()
    shift, b = projectors[group] * shifts[group], wp.exp(log_b[group]) - B_OFFSET
    # As points on a line, two atoms' log B can be restrained to each other by bond_nll.
    log_b_points[group] = wp.vec3(log_b[group], 0.0, 0.0)
    for k in range(firsts[group], firsts[group + 1]):
        atom = members[k]
        xyz[atom] = starts[atom] + shift
        b_factors[atom] = b_ratios[atom] * b


@wp.kernel
def place_bodies(
    shifts: wp.array[wp.vec3],  # (bodies,), Å
    turns: wp.array[wp.vec3],  # (bodies,), along the axis, of length 2·tan(angle / 2)
    centres: wp.array[wp.vec3],  # (bodies,), Å
    firsts: wp.array[int],  # (bodies + 1,), where each body begins in members
    members: wp.array[int],  # (atoms,)
    starts: wp.array[wp.vec3],  # (atoms,), Å
    xyz: wp.array[wp.vec3],  # (atoms,), Å
) -> None:
    """Turn each rigid body about its centre, and shift it."""
    body = wp.tid()
    turn, centre = turns[body], centres[body]
    rotation = wp.quat_to_matrix(wp.normalize(wp.quat(turn[0], turn[1], turn[2], 2.0)))
    moved_centre = centre + shifts[body]
    for k in range(firsts[body], firsts[body + 1]):
        atom = members[k]
        xyz[atom] = moved_centre + rotation * (starts[atom] - centre)


@wp.kernel
def adp_from_b(
    b_factors: wp.array[float],  # (atoms,), Å²
    anisotropy: wp.array2d[float],  # (atoms, 6), Å², with zero trace
    u: wp.array2d[float],  # (atoms, 6), Å², in the order 11, 22, 33, 12, 13, 23
) -> None:
    """Compute each atom's anisotropic displacement parameters from B and a fixed anisotropy."""
    atom = wp.tid()
    for k in range(6):
        u[atom, k] = anisotropy[atom, k] + wp.where(k < 3, b_factors[atom] * U_PER_B, 0.0)
