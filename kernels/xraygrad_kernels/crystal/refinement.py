"""The steps of a refinement between operators: per element, so Warp's own adjoints serve."""

import math

import warp as wp

#: B is refined as log(B + this), in Å², which keeps a B of 0 in reach.
B_OFFSET = 2.0
U_PER_B = 1 / (8 * math.pi**2)


@wp.kernel
def place_atoms(
    shifts: wp.array[wp.vec3],
    swellings: wp.array[float],
    starts: wp.array[wp.vec4],
    units: wp.array[wp.vec2],
    xyz: wp.array[wp.vec3],
    b_factors: wp.array[float],
    levels: wp.array[wp.vec3],
) -> None:
    """Positions and B, from their starts and their changes in each atom's own units."""
    atom = wp.tid()
    start = starts[atom]
    level = start[3] + units[atom][1] * swellings[atom]
    xyz[atom] = wp.vec3(start[0], start[1], start[2]) + units[atom][0] * shifts[atom]
    b_factors[atom] = wp.exp(level) - B_OFFSET
    levels[atom] = wp.vec3(level, 0.0, 0.0)  # as a position, so that bond_nll can compare two


@wp.kernel
def swell(b_factors: wp.array[float], shapes: wp.array2d[float], u: wp.array2d[float]) -> None:
    """U, from its fixed anisotropic part and B."""
    atom = wp.tid()
    for k in range(6):
        u[atom, k] = shapes[atom, k] + wp.where(k < 3, b_factors[atom] * U_PER_B, 0.0)


@wp.kernel
def amplitudes(
    atoms: wp.array2d[float],
    solvent: wp.array[wp.vec2],
    scale: wp.array[float],
    out: wp.array[float],
) -> None:
    """The size of the atoms' and the solvent's structure factors together, scaled."""
    k = wp.tid()
    out[k] = scale[k] * wp.length(wp.vec2(atoms[k, 0], atoms[k, 1]) + solvent[k])
