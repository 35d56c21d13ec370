"""The kernels that join the restraint operators into one loss.

They are plain Warp kernels, so Warp generates their adjoints. No two threads read the same element,
and so the adjoints add in a fixed order.
"""

from functools import cache
from typing import Any

import warp as wp


@cache
def add_terms(real: type) -> Any:
    """Make the kernel that adds up each conformer's terms."""

    @wp.kernel(module="unique")
    def add_restraints(
        terms: wp.array2d[real],  # (terms, conformers)
        total: wp.array[wp.float64],  # (conformers,)
    ) -> None:
        conformer = wp.tid()
        value = wp.float64(0)
        for term in range(terms.shape[0]):
            value += wp.float64(terms[term, conformer])
        total[conformer] = value

    return add_restraints


@cache
def append_mates(real: type) -> Any:
    """Make the kernel that copies the atoms, and puts some atoms' symmetry mates after them."""

    @wp.kernel(module="unique")
    def place_mates(
        xyz: wp.array3d[real],  # (conformers, atoms, 3), Å
        starts: wp.array[int],  # (atoms + 1,), where each atom's mates start in `mates`
        mates: wp.array[int],  # (mates,), their numbers, sorted by their originals
        transforms: wp.array3d[real],  # (mates, 3, 4), Cartesian
        out: wp.array3d[real],  # (conformers, atoms + mates, 3), Å
    ) -> None:
        conformer, atom = wp.tid()  # type: ignore[misc]
        x = xyz[conformer, atom, 0]
        y = xyz[conformer, atom, 1]
        z = xyz[conformer, atom, 2]
        out[conformer, atom, 0] = x
        out[conformer, atom, 1] = y
        out[conformer, atom, 2] = z
        for k in range(starts[atom], starts[atom + 1]):
            mate = mates[k]
            for axis in range(3):
                out[conformer, xyz.shape[1] + mate, axis] = (
                    transforms[mate, axis, 0] * x
                    + transforms[mate, axis, 1] * y
                    + transforms[mate, axis, 2] * z
                    + transforms[mate, axis, 3]
                )

    return place_mates
