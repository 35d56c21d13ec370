"""Finding the centre of rotation: the detector column on which the axis falls."""

import numpy as np

import xraygrad as xg
from xraygrad.ct._preprocess.device_scan import DeviceScan, exclusive_device, mean_along
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats, Indices, Scan, ScanError, least_transmission
from xraygrad_kernels.math.integers import ceil_div

#: So many readings go to the device at a time.
_READINGS_AT_ONCE = 2**26
#: A whole turn is compared with itself at this many angles.
_SEAMS = 120
NO_CENTER = (
    "cannot find the rotation centre: that takes an object with air on both sides, or views half a "
    "turn apart that mirror each other; give it with --center"
)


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


def wrapped(angles: Floats) -> Floats:
    return (angles + np.pi) % (2 * np.pi) - np.pi


def view_at(angles: Floats, angle: float, near: float) -> tuple[Indices, Floats]:
    """Return the views nearest an angle, and their weights in a linear fit of the one there."""
    offsets = wrapped(angles - angle)
    nearest = np.argsort(np.abs(offsets), kind="stable")[: max(2, (np.abs(offsets) <= near).sum())]
    design = np.stack([np.ones(len(nearest)), offsets[nearest]], axis=1)
    return nearest, np.linalg.pinv(design, rcond=1e-6)[0]


def seams_of(angles: Floats, most: int) -> Floats:
    """Return about this many angles that have a view nearby, and another half a turn on."""
    order = np.sort(angles % (2 * np.pi))
    after = order[np.searchsorted(order, (order + np.pi) % (2 * np.pi)) % len(order)]
    misses = np.abs(wrapped(after - order - np.pi))
    step = np.ptp(angles) / max(len(angles) - 1, 1)
    usable = misses <= min(2.5 * step, np.radians(10)) + 1e-6
    closest = usable & (misses <= misses.min() + 0.75 * step)
    return (order + misses / 2)[closest][:: closest.sum() // most + 1]


def _by_mirror(sinogram: Floats, angles: Floats) -> float | None:
    """Match views half a turn apart as mirror images. Return None if there are no such views."""
    if not len(seams := seams_of(angles, 32)):
        return None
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
        fits = (view_at(angles, angle, near) for angle in (seam, seam + np.pi))
        views = (weights @ sinogram[nearest] for nearest, weights in fits)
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
    return _least_between(score, k) / 2


def _least_between(values: Floats, k: int) -> float:
    """Return where the parabola through three values around a minimum is least."""
    before, best, beyond = values[k - 1 : k + 2]
    return float(k + (before - beyond) / (2 * (before - 2 * best + beyond)))


def _by_overlap(sinogram: Floats, angles: Floats) -> float | None:
    """Match a whole turn's two halves where they overlap, however narrowly (half acquisition).

    Each column's changes through the turn are compared, so stripes do not matter.
    """
    width, seams = sinogram.shape[1], np.linspace(0, 2 * np.pi, _SEAMS, endpoint=False)
    fits = (view_at(angles, seam, np.pi / _SEAMS) for seam in seams)
    turn = np.array([weights @ sinogram[nearest] for nearest, weights in fits])
    turn -= turn.mean(axis=0)
    spectra, ones = np.fft.rfft(turn, 2 * width), np.ones(width)
    products = np.fft.irfft(np.sum(spectra * np.roll(spectra, _SEAMS // 2, axis=0), axis=0))[:-1]
    contrast, overlap = np.convolve(np.sum(turn**2, axis=0), ones), np.convolve(ones, ones)
    floor = 1e-3 * overlap * np.max(contrast / overlap) + 1e-30
    score = (contrast - products + floor) / (contrast + floor)
    allowed = np.flatnonzero(overlap >= max(width / 20, 4))
    if len(allowed) < 3:
        return None
    k = int(allowed[np.argmin(score[allowed])])
    # What changes alike in all columns, such as a pulsing beam, matches about any column.
    away = max(int(overlap[k]) // 4, 3)
    beside = score.take([k - away, k + away], mode="clip")
    if not (allowed[0] < k < allowed[-1] and score[k] < min(0.3, beside.min() / 1.5)):
        return None
    return _least_between(score, k) / 2


def find_center(scan: Scan) -> float:
    """Find a scan's centre of rotation.

    If air shows on both sides of the object, the centre is the offset of the sinusoid that its
    centre of mass traces. Otherwise views half a turn apart are matched as mirror images, which in
    a whole turn may overlap by as little as a twentieth of the detector (half acquisition). A cone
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
    center = center_of(sinogram / len(rows), rays._replace(angles=scan.angles[views]))
    if center is None:
        raise ScanError(NO_CENTER)
    return center


def _rebinned(sinogram: Floats, rays: ScanRays) -> tuple[Floats, Floats]:
    """Rebin a fan-beam sinogram to parallel views, and return those with their angles."""
    angles, fan = rays.arc()[0], rays.fan_angles
    order = np.argsort(angles, kind="stable")
    angles = angles[order]
    period = 2 * np.pi if rays.is_whole_turn else None
    filled = (angles + fan.min() >= angles[0]) & (angles + fan.max() <= angles[-1])
    kept = angles if period else angles[filled]
    lines = [
        np.interp(kept + turn, angles, line, period=period)
        for turn, line in zip(fan, sinogram[order].T, strict=True)
    ]
    return np.stack(lines, axis=1), kept


def center_of(sinogram: Floats, rays: ScanRays) -> float | None:
    """Find the centre of rotation from a sinogram with no masked values, if it shows there."""
    sinogram, angles = _rebinned(sinogram, rays) if rays.is_cone else (sinogram, rays.angles)
    # A fan's columns are not evenly spaced, which over a short arc would mislead the centroid.
    if rays.is_cone and not (len(angles) and np.ptp(angles) > 0.75 * np.pi):
        return None
    methods = [_by_mirror, _by_centroid] if rays.is_cone else [_by_centroid, _by_mirror]
    if rays.is_whole_turn and len(angles) > 2:
        methods.append(_by_overlap)
    centers = (method(sinogram, angles) for method in methods)
    return next((center for center in centers if center is not None), None)
