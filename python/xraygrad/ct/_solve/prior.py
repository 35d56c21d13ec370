"""Choosing the weight of the total-variation regularisation from a scan's noise and contrast."""

from typing import NamedTuple

import numpy as np

from xraygrad.ct._scan import Scan

#: Total variation is quadratic for differences below this fraction of the mean attenuation.
_SMOOTHING = 0.01
#: The discretisation error of a voxel grid, as a fraction of the line integrals.
_MODEL_ERROR = 0.004


class Prior(NamedTuple):
    """The parameters that balance the likelihood against total variation."""

    #: Variance over mean of the counts: 1 for photons, the gain for a detector's own units.
    dispersion: float
    #: The weight of total variation against the likelihood divided by ``dispersion``.
    weight: float
    smoothing: float


def _dispersion(scan: Scan) -> float:
    """Estimate variance over mean from second differences between views, where objects cancel."""
    order = np.argsort(scan.angles, kind="stable")
    # The square root gives every level of count the same noise: ½·√dispersion.
    root = np.sqrt(np.where(scan.mask, scan.counts, np.nan))[order]
    differences = np.abs(np.diff(root, n=2, axis=0))
    differences = differences[np.isfinite(differences) & (root[1:-1] > 0)]
    if not differences.size:
        return 0.0
    # Integer counts would make a median jump, so take a mean, clipped since edges move.
    typical = np.mean(np.minimum(differences, 4 * np.quantile(differences, 0.68)), dtype=np.float64)
    return float(4 * typical**2 * (np.pi / 2) / 6)


def choose_prior(scan: Scan, columns: int) -> Prior:
    """Weight total variation so that its gradient at a voxel matches that of the noise.

    The scan may hold just some pixels of a detector that has this many columns.
    """
    depth = scan.line_integrals()[scan.mask]
    typical_depth = max(float(np.sqrt(np.mean(depth**2, dtype=np.float64))), 1e-6)
    level = max(float(np.mean(scan.counts[scan.mask], dtype=np.float64)), 1e-30)
    dispersion = max(_dispersion(scan), level * (_MODEL_ERROR * typical_depth) ** 2)
    # Noise in a ray's gradient has variance level / dispersion, and each view adds one ray.
    pull = np.sqrt(len(scan.angles) * level / dispersion)
    attenuation = typical_depth / columns
    return Prior(dispersion, float(pull), _SMOOTHING * attenuation)
