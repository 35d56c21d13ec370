"""The steps of a scanner's calibration before the operators. Warp's own adjoints serve."""

import warp as wp


@wp.kernel
def from_units(
    start: wp.array[float], unit: float, change: wp.array[float], values: wp.array[float]
) -> None:
    """Parameters, from their changes in a unit that suits the optimiser."""
    k = wp.tid()
    values[k] = start[k] + unit * change[k]


@wp.kernel
def attenuations(
    weights: wp.vec3, softness: wp.array[float], typical: float, mu: wp.array[float]
) -> None:
    """Each energy's μ, from the extra depth that it sees along a typical path.

    The volume could shrink as every μ grows, so that path is made to keep its length as its depth.
    """
    k = wp.tid()
    extra = wp.vec3(softness[0], softness[1], softness[2])
    left = wp.dot(weights, wp.vec3(wp.exp(-extra[0]), wp.exp(-extra[1]), wp.exp(-extra[2])))
    mu[k] = 1.0 + (softness[k] + wp.log(left)) / typical
