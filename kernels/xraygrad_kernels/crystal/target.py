"""The kernels that the X-ray target runs between operators, in float32 or float64.

Each thread reads only its own elements of an active array, so Warp's adjoints repeat to the bit.
"""

from typing import Any

import warp as wp


@wp.kernel
def scaled_sum(
    atoms: wp.array3d[Any],  # (models, reflections, 2), in electrons
    solvent: wp.array2d[Any],  # (reflections, 2), in electrons
    scale: wp.array[Any],  # (reflections,), from electrons to the data's unit
    f_model: wp.array3d[Any],  # (models, reflections, 2), in the data's unit
) -> None:
    """Compute the model's structure factors, scale·(F_atoms + F_solvent)."""
    model, k = wp.tid()  # type: ignore[misc]
    for part in range(2):
        f_model[model, k, part] = scale[k] * (atoms[model, k, part] + solvent[k, part])


@wp.kernel
def amplitudes(
    f_model: wp.array3d[Any],  # (models, reflections, 2)
    factors: wp.array[Any],  # (reflections,)
    measured: wp.array[Any],  # (reflections,)
    f_calc: wp.array2d[Any],  # (models, reflections), factors·|f_model|
    f_obs: wp.array2d[Any],  # (models, reflections), a copy of the measurements for each model
) -> None:
    """Compute the two arrays that a loss compares."""
    model, k = wp.tid()  # type: ignore[misc]
    parts = wp.vector(f_model[model, k, 0], f_model[model, k, 1])
    f_calc[model, k] = factors[k] * wp.length(parts)
    f_obs[model, k] = measured[k]


# Declaring both types now lets the module be compiled once.
for real in (wp.float32, wp.float64):
    row, table, stack = wp.array[real], wp.array2d[real], wp.array3d[real]
    wp.overload(scaled_sum, [stack, table, row, stack])
    wp.overload(amplitudes, [stack, row, row, table, table])
