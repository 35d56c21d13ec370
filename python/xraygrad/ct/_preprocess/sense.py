"""Checking a cone's sense of rotation, from the rays that it measures twice."""

import numpy as np

from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats
from xraygrad_kernels.math.integers import ceil_div

_MOST_COLUMNS = 64
#: The senses are compared only if each has this many pairs of rays.
_FEWEST_PAIRS = 200
#: A sense is the right one if its pairs differ by less than this fraction of the other's.
_DECISIVE = 0.8


def _mismatch(sinogram: Floats, rays: ScanRays) -> float | None:
    """Return the mean squared difference between rays and those that run the opposite way."""
    angles, _ = rays.arc()
    order, period = np.argsort(angles), 2 * np.pi if rays.is_whole_turn else None
    angles, sinogram, differences = angles[order], sinogram[order], []
    images = 2 * rays.center - np.arange(rays.columns)
    overlap = np.flatnonzero((images >= 0) & (images < rays.columns - 1))
    for column in overlap[:: ceil_div(max(len(overlap), 1), _MOST_COLUMNS)]:
        left, along = divmod(images[column], 1)
        mirrored = sinogram[:, int(left) : int(left) + 2] @ [1 - along, along]
        opposite = (angles + np.pi - 2 * rays.fan_angles[column]) % (2 * np.pi)
        pairs = sinogram[:, column] - np.interp(opposite, angles, mirrored, np.nan, np.nan, period)
        if len(pairs := pairs[np.isfinite(pairs)]):
            differences += [pairs - pairs.mean()]  # A column's mean is an error of its gain.
    if sum(map(len, differences)) < _FEWEST_PAIRS:
        return None
    return float(np.mean(np.concatenate(differences) ** 2))


def turns_the_other_way(sinogram: Floats, recorded: ScanRays, reversed_: ScanRays) -> bool:
    """Return whether the reversed rays clearly suit the central rows' sinogram better."""
    given, other = _mismatch(sinogram, recorded), _mismatch(sinogram, reversed_)
    if given is None or other is None:
        return False
    # A round object suits both senses, to within the error of interpolation.
    return bool(other + 1e-5 * np.mean(sinogram**2) < _DECISIVE * given)
