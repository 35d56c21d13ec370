"""Kernels that map a calibration's unknowns to the operators' inputs. Warp derives the adjoints."""

import warp as wp


@wp.kernel
def from_units(
    start: wp.array[float], unit: float, change: wp.array[float], values: wp.array[float]
) -> None:
    """Compute start + unit · change, where the optimiser varies the change."""
    k = wp.tid()
    values[k] = start[k] + unit * change[k]


@wp.kernel
def softmax(logarithms: wp.array[float], weights: wp.array[float]) -> None:
    """Turn three logarithms into three spectral weights that sum to 1."""
    k = wp.tid()
    total = wp.exp(logarithms[0]) + wp.exp(logarithms[1]) + wp.exp(logarithms[2])
    weights[k] = wp.exp(logarithms[k]) / total


@wp.kernel
def attenuations(
    weights: wp.array[float], excess: wp.array[float], typical: float, mu: wp.array[float]
) -> None:
    """Compute three energies' relative μ, from the excess depth of each along a typical path.

    Scaling the volume down and every μ up would change nothing. To fix the scale, the typical
    path's polychromatic line integral is made equal to its monochromatic one.
    """
    k = wp.tid()
    transmitted = float(0.0)
    for e in range(3):
        transmitted += weights[e] * wp.exp(-excess[e])
    mu[k] = 1.0 + (excess[k] + wp.log(transmitted)) / typical
