"""Measuring the beam's intensity in each view, from air at the detector's edges."""

import numpy as np

from xraygrad.ct._preprocess.device_scan import DeviceScan
from xraygrad.ct._scan import Floats


def _is_air(edge: Floats, sinogram: Floats) -> bool:
    """Return whether these columns, outermost first, are level in every view and absorb least."""
    half = edge.shape[1] // 2
    profile = sinogram.mean(axis=0)
    contrast = np.quantile(profile, 0.9) - edge.mean()
    tilt = edge[:, half:].mean(axis=1) - edge[:, :half].mean(axis=1)
    # The scatter that gain errors and counting noise would give to a level edge.
    fixed = np.median(np.abs(np.diff(profile, 2))) * 0.6
    noise = np.median(np.abs(np.diff(edge - edge.mean(axis=0), axis=1))) * 1.5 / np.sqrt(half)
    return bool(
        contrast > 0
        and abs(tilt.mean()) < 0.01 * contrast + 3 * fixed * np.sqrt(2 / half)
        and tilt.std() < 0.005 * contrast + 1.5 * noise
        and edge.mean() < np.quantile(profile, 0.02) + 0.05 * contrast + 3 * fixed
    )


def air_transmission(scan: DeviceScan, sinogram: Floats) -> Floats | None:
    """Return the transmission of air in each view, or None if neither edge always shows air."""
    columns = np.arange(sinogram.shape[1])
    margin = max(4, len(columns) // 16)
    if len(columns) < 4 * margin:
        return None
    sides = (columns[:margin], columns[: -margin - 1 : -1])
    if not (clear := [side for side in sides if _is_air(sinogram[:, side], sinogram)]):
        return None
    counted, expected = scan.signal(np.concatenate(clear))
    usable = (counted > 0) & (expected > 0)
    if not usable.any():
        return None
    mean = counted.sum() / expected.sum()
    return np.where(usable, counted / np.where(usable, expected, 1), mean)
