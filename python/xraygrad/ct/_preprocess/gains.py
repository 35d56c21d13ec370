"""Estimating the small errors in the pixels' gains, from the mean view."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from xraygrad.ct._scan import Bools, Floats


def gain_error(mean_view: Floats, dead: Bools) -> float:
    """Estimate the gains' spread from second differences along the mean view, which is smooth."""
    differences = np.abs(np.diff(np.where(dead, np.nan, mean_view), 2))
    differences = differences[np.isfinite(differences)]
    return float(np.median(differences) / 0.6745 / np.sqrt(6)) if differences.size else 0.0


def gain_depths(mean_view: Floats) -> Floats:
    """Estimate each pixel's -log(gain), as its excess over the median of five neighbours."""
    neighbours = sliding_window_view(np.pad(mean_view, ((0, 0), (2, 2)), "edge"), 5, axis=1)
    return mean_view - np.sort(neighbours, axis=-1)[..., 2]
