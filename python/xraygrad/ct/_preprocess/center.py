"""Finding the detector column on which the rotation axis falls."""

import numpy as np

from xraygrad.ct._preprocess.sinograms import mean_sinogram
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats, Scan, ScanError


def _by_centroid(sinogram: Floats, angles: Floats) -> float | None:
    """An object's centre of mass circles the axis. None unless air shows on both sides of it."""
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
    """The projection at any angle, from a line through the views nearest to it."""
    offsets = _wrapped(angles - angle)
    nearest = np.argsort(np.abs(offsets), kind="stable")[: max(2, (np.abs(offsets) <= near).sum())]
    design = np.stack([np.ones(len(nearest)), offsets[nearest]], axis=1)
    view: Floats = np.linalg.pinv(design, rcond=1e-6)[0] @ sinogram[nearest]
    return view


def _by_mirror(sinogram: Floats, angles: Floats) -> float | None:
    """Opposite views mirror each other about the axis. None unless there are such views."""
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
    """The mirror that best maps the views at ``seams`` onto their opposites, if one does."""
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
    """The column on which the rotation axis falls. See :doc:`/reconstruction`.

    Raises:
        ScanError: The scan does not tell.
    """
    scan = scan._rows(ScanRays.of(scan).sample_rows()) if scan.cone else scan
    seen = scan.mask.any(axis=(1, 2))
    rays = ScanRays.of(scan)._replace(angles=scan.angles[seen])
    return center_of(mean_sinogram(scan)[seen], rays)


def _rebinned(sinogram: Floats, rays: ScanRays) -> tuple[Floats, Floats]:
    """A fan's rays, sorted into the parallel views that they fill, and those views' angles."""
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
    """The same, from line integrals with no gaps."""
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
