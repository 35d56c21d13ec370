"""Reconstructing one slab: preprocessing on the host, solving on the device, and the residual."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad._util.errors import allocating
from xraygrad._util.threads import ForkSafeLock
from xraygrad.ct._preprocess.sinograms import depths, over_views
from xraygrad.ct._scan import Floats, Scan
from xraygrad.ct._settings import Settings
from xraygrad.ct._solve.count_model import CountModel, optical_depths
from xraygrad.ct._solve.fbp import filtered_backprojection
from xraygrad.ct._solve.fit import Callback, Fitted, Multipliers, fit_counts, to_host
from xraygrad.ct._solve.survey import Survey, mask_outliers

_device_lock = ForkSafeLock()


@contextlib.contextmanager
def exclusive_device() -> Iterator[None]:
    """Let one thread at a time use the device, as a slab may fill its memory."""
    with _device_lock, allocating("the reconstruction"):
        yield


class Slab(NamedTuple):
    """Finished slices, in attenuation per binned pixel."""

    volume: Floats
    gain: Floats
    #: Measured minus fitted line integrals; NaN where masked.
    residual: Floats
    #: What the report needs, as plain numbers.
    summary: dict[str, Any]
    fit: xg.MinimizeResult


def _initial_gains(depth: Floats, survey: Survey) -> Multipliers:
    """Estimate the pixels' gains from the sinogram's stripes, which would give ring artefacts."""
    from scipy.ndimage import median_filter

    lit = survey.exposures > 0
    mean = sum(over_views(lambda views: depth[views].sum(axis=0), depth.shape)) / lit.sum()
    start = mean - median_filter(mean, (1, 5), mode="nearest")
    # With a weak prior on the gains, they would absorb real features that are centred on the axis.
    pull = survey.prior.weight
    spread = max(survey.gain_error, 1 / pull)
    return Multipliers(start, pull / spread + 1 / spread**2, 2 * spread, local=2 * pull**2)


def _solve(
    scan: Scan,
    depth: Floats,
    gain: Multipliers,
    survey: Survey,
    settings: Settings,
    device: wp.Device,
    callback: Callback,
) -> Fitted:
    workspace = xg.Workspace(device)
    rays, exposure, spectrum = survey.rays(scan), survey.exposures, survey.spectrum
    forward = functools.partial(optical_depths, rays=rays, spectrum=spectrum)
    paths = spectrum.paths(depth) if spectrum else depth
    volume = filtered_backprojection(paths, rays, exposure > 0, settings.size, workspace)
    del paths
    if settings.method == "fbp":
        predicted = forward(CountModel(workspace), volume)
        fit = xg.MinimizeResult([], 0, True, "filtered backprojection takes no steps")
        return Fitted(to_host(volume), np.exp(-gain.depth), exposure, to_host(predicted), fit)
    drift = Multipliers(-np.log(np.where(exposure > 0, exposure, 1)))
    prior = survey.prior._replace(weight=settings.tv * survey.prior.weight)
    return fit_counts(
        scan, forward, volume, gain, drift, prior, settings.iterations, callback, workspace
    )


def reconstruct_slab(
    scan: Scan,
    kept: slice,
    survey: Survey,
    settings: Settings,
    device: wp.Device,
    callback: Callback,
) -> Slab:
    """Reconstruct all of a scan's rows, and return the slices in ``kept``."""
    exposure = survey.exposures
    scan = mask_outliers(scan, exposure, survey.prior.dispersion)
    depth = depths(scan, exposure, survey.least)
    gain = Multipliers(np.zeros_like(scan.flat))
    if settings.instrument:
        gain = _initial_gains(depth, survey)
    depth -= gain.depth
    with exclusive_device():
        fitted = _solve(scan, depth, gain, survey, settings, device, callback)
    correction = (gain.depth + np.log(fitted.gain))[kept]

    def subtract(views: slice) -> list[float]:
        good, measured = scan.mask[views, kept], depth[views, kept] + correction
        residual = measured - fitted.depth[views, kept]
        depth[views, kept] = np.where(good, residual, np.nan)
        return [np.sum(a**2, where=good, dtype=np.float64) for a in (residual, measured)]

    summary = {
        "squares": np.sum(over_views(subtract, scan.shape), axis=0).tolist(),
        "flaws": scan._flaws[:, kept].sum(axis=1).tolist(),
        **dataclasses.asdict(fitted.fit),
    }
    level = fitted.volume[survey.rays(scan).heights(settings.size)[2]]
    return Slab(level[kept], fitted.gain[kept], depth[:, kept], summary, fitted.fit)
