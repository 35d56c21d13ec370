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
def softmax(logarithms: wp.array[float], weights: wp.array[float]) -> None:
    """Three weights that add up to 1."""
    k = wp.tid()
    total = wp.exp(logarithms[0]) + wp.exp(logarithms[1]) + wp.exp(logarithms[2])
    weights[k] = wp.exp(logarithms[k]) / total


@wp.kernel
def attenuations(
    weights: wp.array[float], excess: wp.array[float], typical: float, mu: wp.array[float]
) -> None:
    """Three energies' μ, from the extra depth that each sees along a typical path.

    The volume could shrink as every μ grows, so that path is made to keep its length as its depth.
    """
    k = wp.tid()
    transmitted = float(0.0)
    for e in range(3):
        transmitted += weights[e] * wp.exp(-excess[e])
    mu[k] = 1.0 + (excess[k] + wp.log(transmitted)) / typical
