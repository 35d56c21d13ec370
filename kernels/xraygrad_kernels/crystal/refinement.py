"""The kernels that a refinement runs between operators.

They are plain Warp kernels of one element each, so Warp generates their adjoints.
"""

import math

import warp as wp

#: B is refined as log(B + B_OFFSET), with both in Å², so that a B of 0 can be represented.
B_OFFSET = 2.0
U_PER_B = 1 / (8 * math.pi**2)


@wp.kernel
def place_atoms(
    shifts: wp.array[wp.vec3],  # (atoms,), in units[0]
    log_b_shifts: wp.array[float],  # (atoms,), in units[1]
    starts: wp.array[wp.vec4],  # (atoms,), the position in Å and log(B + B_OFFSET)
    units: wp.array[wp.vec2],  # (atoms,), of the position in Å and of log(B + B_OFFSET)
    xyz: wp.array[wp.vec3],  # (atoms,), Å
    b_factors: wp.array[float],  # (atoms,), Å²
    log_b_points: wp.array[wp.vec3],  # (atoms,), (log(B + B_OFFSET), 0, 0)
) -> None:
    """Compute each atom's position and B from their starting values and their scaled shifts."""
    atom = wp.tid()
    start = starts[atom]
    log_b = start[3] + units[atom][1] * log_b_shifts[atom]
    xyz[atom] = wp.vec3(start[0], start[1], start[2]) + units[atom][0] * shifts[atom]
    b_factors[atom] = wp.exp(log_b) - B_OFFSET
    # As points on a line, two atoms' log B can be restrained to each other by bond_nll.
    log_b_points[atom] = wp.vec3(log_b, 0.0, 0.0)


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


@wp.kernel
def amplitudes(
    atoms: wp.array2d[float],  # (reflections, 2), the atoms' structure factors in electrons
    solvent: wp.array[wp.vec2],  # (reflections,), the bulk solvent's, in electrons
    scale: wp.array[float],  # (reflections,), from electrons to the data's unit
    out: wp.array[float],  # (reflections,), in the data's unit
) -> None:
    """Compute the model's amplitudes, scale·|F_atoms + F_solvent|."""
    k = wp.tid()
    out[k] = scale[k] * wp.length(wp.vec2(atoms[k, 0], atoms[k, 1]) + solvent[k])
