"""Fitting what changes quickly from view to view, with a coarse slice: the beam, and the shifts."""

from typing import NamedTuple

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._preprocess.device_scan import Array, to_host
from xraygrad.ct._preprocess.resampling import resample
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats
from xraygrad.ct._solve.coarse_slice import coarse_slice
from xraygrad_kernels.math.integers import ceil_div

_FLICKER_COLUMNS, _FLICKER_PASSES = 128, 2
#: The beam's slow drift is a polynomial of this degree in the angle. The rest is flicker.
_DRIFT_DEGREE = 10
#: Views that shift by less than this many columns do no harm.
_LEAST_JITTER = 0.4
#: The most columns at each stage of fitting the shifts. A stage follows a shift of about one.
_SHIFT_STAGES, _SHIFT_PASSES = (16, 32, 64, 128, 256, 512), 4
#: A stage ends when the shifts change by less than this many of its columns, or after these rounds.
_SETTLED, _MOST_ROUNDS = 0.02, 6


class _Fitted(NamedTuple):
    """What is fitted for each view, to first order."""

    #: Its -log(exposure).
    dimming: Floats
    #: Its shift in columns, and the variance of that.
    shifts: Floats
    variances: Floats


def _fit_views(
    sinogram: Floats, rays: ScanRays, factor: int, widen: float, passes: int, device: wp.Device
) -> _Fitted:
    """Fit each view's unknowns with a slice that is binned by ``factor``. Views are in order."""
    workspace = xg.Workspace(device)
    rays, depth, scan, prior, volume = coarse_slice(sinogram, rays, factor, widen, None, workspace)
    weights = scan.counts
    effects = np.concatenate([np.ones_like(depth), -np.gradient(depth, axis=-1) / factor], axis=1)
    weighted = weights * effects
    solvers = np.linalg.pinv(weighted @ effects.transpose(0, 2, 1)) @ weighted
    found, residuals = np.zeros(effects.shape[:2]), np.zeros_like(depth)

    def misfit(paths: Array, views: slice, out_grad: Array) -> Array:
        """Given the paths, a view's own unknowns follow from its residual by least squares."""
        residual = depth[views] - paths.numpy()
        found[views] = np.sum(solvers[views] * residual, axis=-1)
        residuals[views] = residual = residual - found[views, None] @ effects[views]
        out_grad.assign(np.float32(-weights[views] * residual))
        return wp.array([np.sum(weights[views] * residual**2) / 2], dtype=wp.float64, device="cpu")

    xg.fit_volume(
        volume,
        rays.geometry(volume.shape[-1]),
        misfit,
        lambda views: wp.array(weights[views], device=device),
        tv_weight=prior.dispersion * prior.weight,
        smoothing=prior.smoothing,
        max_iterations=passes,
        workspace=workspace,
    )
    # The fit's last pass measured every view at its result.
    return _Fitted(found[:, 0], found[:, 1], np.sum((solvers * residuals)[:, 1] ** 2, axis=-1))


def _part_in(basis: Floats, values: Floats) -> Floats:
    """Return the part of the values that the basis's columns explain."""
    return basis @ np.linalg.lstsq(basis, values, rcond=None)[0]


def add_flicker(
    sinogram: Floats, air: Floats, rays: ScanRays, widen: float, device: wp.Device
) -> tuple[Floats, float]:
    """Refine the exposures that were measured in air, with which the sinogram is corrected.

    Returns:
        The exposures, and the views' jitter in columns (root mean square), or 0 if none shows.
    """
    factor = ceil_div(rays.columns, _FLICKER_COLUMNS)
    dimming, shifts, variances = _fit_views(sinogram, rays, factor, widen, _FLICKER_PASSES, device)
    # The fit cannot tell slow drift from matter that turns in and out of view, so remove it.
    scaled_angles = np.interp(rays.angles, (rays.angles.min(), rays.angles.max()), (-1, 1))
    drift = _part_in(np.polynomial.legendre.legvander(scaled_angles, _DRIFT_DEGREE), dimming)
    exposure = air * np.exp(drift - dimming)
    jitter = float(np.sqrt(np.mean(np.diff(shifts) ** 2) / 2))
    shows = jitter > max(_LEAST_JITTER, 3 * np.sqrt(variances.mean()))
    return exposure * (air.mean() / exposure.mean()), jitter if shows else 0.0


def fit_shifts(
    sinogram: Floats, rays: ScanRays, widen: float, keep_center: bool, device: wp.Device
) -> tuple[Floats, float]:
    """Return how far each view has moved along the rows, and the centre about which they move.

    Each view is matched to the projection of a slice that is fitted to them all, from coarse to
    fine: D. Gürsoy et al., Sci. Rep. 7 (2017) 11818.
    """
    measured = wp.array(sinogram[:, None], dtype=wp.float32, device=device)
    shifts, columns = np.zeros(len(sinogram)), np.arange(rays.columns)
    for factor in sorted({ceil_div(rays.columns, most) for most in _SHIFT_STAGES}, reverse=True):
        for _ in range(_MOST_ROUNDS):
            moved = to_host(resample(measured, measured, np.zeros((1, 2)), (0, 1), shifts))[:, 0]
            # What has moved off the detector is continued at the level of the nearest column.
            steady = np.array(
                [
                    np.interp(columns, columns[known], line[known])
                    for line, known in zip(moved, np.isfinite(moved), strict=True)
                ]
            )
            change = _fit_views(steady, rays, factor, widen, _SHIFT_PASSES, device).shifts
            shifts += np.clip(change, -factor, factor)
            if np.std(change) < _SETTLED * factor:
                break
    # A sinusoid is what moving the object would give, and a constant belongs to the centre.
    basis = np.stack([np.cos(rays.angles), np.sin(rays.angles), np.ones(len(shifts))], axis=1)
    if keep_center:
        return shifts - _part_in(basis[:, :2], shifts), rays.center
    parts = np.linalg.lstsq(basis, shifts, rcond=None)[0]
    return shifts - basis @ parts, rays.center + float(parts[2])
