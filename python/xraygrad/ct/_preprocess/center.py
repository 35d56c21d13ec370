"""Finding the centre of rotation: the detector column on which the axis falls."""

import numpy as np

import xraygrad as xg
from xraygrad.ct._preprocess.device_scan import DeviceScan, exclusive_device, mean_along
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats, Scan, ScanError, least_transmission
from xraygrad_kernels.math.integers import ceil_div

#: So many readings go to the device at a time.
_READINGS_AT_ONCE = 2**26


def _by_centroid(sinogram: Floats, angles: Floats) -> float | None:
    """Fit a sinusoid to each view's centre of mass. Return None unless both edges show air."""
    design = np.stack([np.ones_like(angles), np.cos(angles), np.sin(angles)], axis=1)
    if len(angles) < 3 or np.linalg.cond(design) > 100:
        return None
    width = sinogram.shape[1]
    margin, columns = max(1, width // 32), np.arange(width)
    left, right = sinogram[:, :margin].mean(axis=1), sinogram[:, -margin:].mean(axis=1)
    air = np.mean(left + right) / 2
    depth = sinogram - air
    mass = depth.sum(axis=1)
    noise = np.median(np.abs(np.diff(left - right)))
    peak = depth.mean(axis=0).max()
    # An object that leaves the detector shows as sides that are dark, or unequal.
    if not (
        mass.mean() > 0
        and abs(air) < 0.1 * peak
        and np.abs(left - right).max() < 0.03 * peak + 6 * noise
    ):
        return None
    middle = (width - 1) / 2
    centroids = middle + depth @ (columns - middle) / np.maximum(mass, mass.mean() / 2)
    return float(np.linalg.lstsq(design, centroids, rcond=None)[0][0])


def _wrapped(angles: Floats) -> Floats:
    return (angles + np.pi) % (2 * np.pi) - np.pi


def _view_at(sinogram: Floats, angles: Floats, angle: float, near: float) -> Floats:
    """Estimate the projection at any angle, by a linear fit to the nearest views."""
    offsets = _wrapped(angles - angle)
    nearest = np.argsort(np.abs(offsets), kind="stable")[: max(2, (np.abs(offsets) <= near).sum())]
    design = np.stack([np.ones(len(nearest)), offsets[nearest]], axis=1)
    return np.linalg.pinv(design, rcond=1e-6)[0] @ sinogram[nearest]


def _by_mirror(sinogram: Floats, angles: Floats) -> float | None:
    """Match views half a turn apart as mirror images. Return None if there are no such views."""
    order = np.sort(angles % (2 * np.pi))
    after = order[np.searchsorted(order, (order + np.pi) % (2 * np.pi)) % len(order)]
    misses = np.abs(_wrapped(after - order - np.pi))
    step = np.ptp(angles) / max(len(angles) - 1, 1)
    usable = misses <= min(2.5 * step, np.radians(10)) + 1e-6
    if not usable.any():
        return None
    closest = usable & (misses <= misses.min() + 0.75 * step)
    seams = (order + misses / 2)[closest][:: closest.sum() // 32 + 1]
    for spread in (1, 2, 4, 8):  # the noisier the scan, the more of it must be averaged
        if (center := _match(sinogram, angles, seams, spread)) is not None:
            return center
    return None


def _match(sinogram: Floats, angles: Floats, seams: Floats, spread: int) -> float | None:
    """Find the column about which the views at ``seams`` best mirror their opposites, if any."""
    width, near, pad = sinogram.shape[1], np.radians(2.5 * spread), 4 * spread
    blur = np.exp(-0.5 * (np.arange(-pad, pad + 1) / (1.5 * spread)) ** 2)
    ones = np.ones(width)
    overlap = np.convolve(ones, ones)
    mismatch, contrast = np.zeros((2, 2 * width - 1))
    for seam in seams:
        views = (_view_at(sinogram, angles, t, near) for t in (seam, seam + np.pi))
        a, b = (np.convolve(np.pad(view, pad, "edge"), blur, "valid") for view in views)
        # Entry k of a convolution pairs column j with column k - j: a mirror about k/2.
        sum_a, sum_b = np.convolve(a, ones), np.convolve(b, ones)
        variance = np.convolve(a * a + b * b, ones) - (sum_a**2 + sum_b**2) / overlap
        mismatch += variance - 2 * (np.convolve(a, b) - sum_a * sum_b / overlap)
        contrast += variance
    # The floor keeps a perfect match of air with air from winning.
    floor = 1e-3 * contrast.max() + 1e-30
    score = np.where(overlap >= width / 4, (mismatch + floor) / (contrast + floor), np.inf)
    k = int(np.argmin(score))
    if not (score[k] < 0.03 and np.isfinite(score[k - 1 : k + 2]).all() and 0 < k < len(score) - 1):
        return None
    before, best, beyond = score[k - 1 : k + 2]
    return float(k + (before - beyond) / (2 * (before - 2 * best + beyond))) / 2


def find_center(scan: Scan) -> float:
    """Find a scan's centre of rotation.

    If air shows on both sides of the object, the centre is the offset of the sinusoid that its
    centre of mass traces. Otherwise views half a turn apart are matched as mirror images. A cone
    beam's central rows are first rebinned to parallel views, and matching is tried first.
    See :doc:`/reconstruction`.

    Args:
        scan: The counts, (views, rows, columns). The rows' sinograms are averaged.

    Returns:
        The detector column on which the rotation axis falls, with pixel centres at integers.

    Raises:
        ScanError: Neither method applies to the scan.
    """
    rays, device = ScanRays.of(scan), xg.default_workspace().device
    rows = rays.sample_rows() if scan.cone else np.arange(rays.rows)
    views = np.flatnonzero(scan.mask.any(axis=(1, 2)))
    blocks = min(ceil_div(len(views) * len(rows) * rays.columns, _READINGS_AT_ONCE), len(rows))
    sinogram = np.zeros((len(views), rays.columns))
    for block in np.array_split(rows, blocks):
        with exclusive_device():
            part = DeviceScan(scan._stored(block), views, 1, device)
            least = least_transmission(part.sample(scan.angles[views]).transmission())
            sinogram += len(block) * mean_along(1, part.line_integrals(np.ones(len(views)), least))
    return center_of(sinogram / len(rows), rays._replace(angles=scan.angles[views]))


def _rebinned(sinogram: Floats, rays: ScanRays) -> tuple[Floats, Floats]:
    """Rebin a fan-beam sinogram to parallel views, and return those with their angles."""
    (angles, gap), fan = rays.arc(), rays.fan_angles
    order = np.argsort(angles, kind="stable")
    angles = angles[order]
    period = 2 * np.pi if gap <= max(4 * np.pi / len(angles), np.radians(5)) else None
    filled = (angles + fan.min() >= angles[0]) & (angles + fan.max() <= angles[-1])
    kept = angles if period else angles[filled]
    lines = [
        np.interp(kept + turn, angles, line, period=period)
        for turn, line in zip(fan, sinogram[order].T, strict=True)
    ]
    return np.stack(lines, axis=1), kept


def center_of(sinogram: Floats, rays: ScanRays) -> float:
    """Find the centre of rotation from a sinogram with no masked values."""
    sinogram, angles = _rebinned(sinogram, rays) if rays.is_cone else (sinogram, rays.angles)
    methods = (_by_mirror, _by_centroid) if rays.is_cone else (_by_centroid, _by_mirror)
    # A fan's columns are not evenly spaced, which over a short arc would mislead the centroid.
    if not rays.is_cone or (len(angles) and np.ptp(angles) > 0.75 * np.pi):
        for method in methods:
            if (center := method(sinogram, angles)) is not None:
                return center
    raise ScanError(
        "cannot find the rotation centre: that takes an object with air on both sides, or views "
        "half a turn apart that mirror each other; give it with --center"
    )
