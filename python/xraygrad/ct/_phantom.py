"""A simulated scan of ellipsoids, projected in closed form rather than by our own projector."""

from pathlib import Path
from typing import Any

import numpy as np

from xraygrad.ct._io.output import amend_report
from xraygrad.ct._io.volume_file import read_volume
from xraygrad.ct._scan import Floats, Scan

# Attenuation added, centre (x, y), half-axes (x, y) and tilt in degrees; the field spans ±1.
_ELLIPSES = (
    (1.6, 0.0, 0.0, 0.82, 0.68, 10),
    (-0.8, 0.0, 0.0, 0.75, 0.61, 10),
    (0.5, -0.35, 0.12, 0.2, 0.3, -20),
    (-0.6, 0.33, 0.2, 0.22, 0.13, 30),
    (0.2, 0.2, -0.28, 0.16, 0.16, 0),
    (1.0, -0.2, -0.42, 0.05, 0.05, 0),
    (1.0, 0.05, 0.45, 0.03, 0.03, 0),
    (1.0, 0.55, -0.08, 0.02, 0.07, 0),
)
_OVERSAMPLING = 4


def simulate_scan(
    size: int = 192, *, views: int = 180, rows: int = 4, photons: float = 5000.0, seed: int = 0
) -> tuple[Scan, Floats]:
    """Simulate a noisy parallel-beam scan of a phantom of ellipsoids, over half a turn.

    The line integrals are computed in closed form, and the counts have Poisson noise. The rotation
    axis lies 1.7% of the detector's width to the right of its middle.
    See :doc:`/reconstruction`.

    Args:
        size: The detector's columns, and the voxels along each side of a slice.
        views: The number of evenly spaced projections.
        rows: The detector's rows, each of which sees one slice.
        photons: A pixel's expected count in the open beam. The dark field adds 1% of it.
        seed: Seeds the noise.

    Returns:
        The scan, whose counts are (views, rows, size), and the true attenuation per pixel,
        float32 (rows, size, size).
    """
    angles = np.linspace(0, np.pi, views, endpoint=False)[:, None]
    fine = (np.arange(size * _OVERSAMPLING) + 0.5) / (size * _OVERSAMPLING) * 2 - 1
    u, x, y = fine - 0.034, fine[None, :], -fine[:, None]
    depth, truth = np.zeros((views, rows, size)), np.zeros((rows, size, size))
    for row in range(rows):
        shrink = np.sqrt(1 - ((row - (rows - 1) / 2) / max(rows, size / 4)) ** 2)
        for mu, x0, y0, long, short, degrees in _ELLIPSES:
            a, b, tilt = long * shrink, short * shrink, np.radians(degrees)
            reach = (a * np.cos(angles - tilt)) ** 2 + (b * np.sin(angles - tilt)) ** 2
            offset = u - x0 * np.cos(angles) - y0 * np.sin(angles)
            chords = 2 * a * b / reach * np.sqrt(np.maximum(reach - offset**2, 0))
            depth[:, row] += mu * chords.reshape(views, size, _OVERSAMPLING).mean(axis=-1)
            along = (x - x0) * np.cos(tilt) + (y - y0) * np.sin(tilt)
            across = (y - y0) * np.cos(tilt) - (x - x0) * np.sin(tilt)
            inside = (along / a) ** 2 + (across / b) ** 2 <= 1
            covered = inside.reshape(size, _OVERSAMPLING, size, _OVERSAMPLING).mean(axis=(1, 3))
            truth[row] += mu * 2 / size * covered
    rng, dark = np.random.default_rng(seed), photons / 100
    counts = rng.poisson(photons * np.exp(-depth) + dark)
    flats, darks = (rng.poisson(level, (50, rows, size)) for level in (photons + dark, dark))
    return Scan(counts, angles[:, 0], flats, darks), truth.astype(np.float32)


def score(path: str, report: dict[str, Any], truth: Floats) -> float:
    """Return a saved volume's relative L2 error on its own grid, and add that to its report."""
    volume, factor = read_volume(Path(path)), report["bin"]
    size, width = volume.shape[-1], truth.shape[-1]
    offsets = factor * (np.arange(size)[:, None] - (size - 1) / 2) - np.arange(width)
    overlap = np.clip((factor + 1) / 2 - np.abs(offsets + (width - 1) / 2), 0, 1) / factor
    slices = np.stack([truth[k : k + factor].mean(axis=0) for k in range(0, len(truth), factor)])
    expected = overlap @ slices @ overlap.T
    error = float(np.linalg.norm(volume - expected) / np.linalg.norm(expected))
    amend_report(Path(path), report | {"error": error})
    return error
