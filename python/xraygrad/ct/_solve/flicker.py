"""Finding the beam's fast changes from view to view, by fitting them with a coarse slice."""

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._preprocess.device_scan import Array
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats
from xraygrad.ct._solve.coarse_slice import coarse_slice
from xraygrad_kernels.math.integers import ceil_div

_MOST_COLUMNS = 128
_PASSES = 2
#: The beam's slow drift is a polynomial of this degree in the angle. The rest is flicker.
_DRIFT_DEGREE = 10


def _fit_dimming(sinogram: Floats, rays: ScanRays, widen: float, device: wp.Device) -> Floats:
    """Return each view's -log(exposure), by weighted least squares. Angles must be in order."""
    workspace, factor = xg.Workspace(device), ceil_div(rays.columns, _MOST_COLUMNS)
    rays, depth, scan, prior, volume = coarse_slice(sinogram, rays, factor, widen, None, workspace)
    weights, dimming = scan.counts, np.zeros(len(depth))

    def misfit(paths: Array, views: slice, out_grad: Array) -> Array:
        """Given the paths, a view's best dimming is the weighted mean of its residual."""
        residual = depth[views] - paths.numpy()
        dimming[views] = np.average(residual, axis=(1, 2), weights=weights[views])
        residual -= dimming[views, None, None]
        out_grad.assign(np.float32(-weights[views] * residual))
        return wp.array([np.sum(weights[views] * residual**2) / 2], dtype=wp.float64, device="cpu")

    xg.fit_volume(
        volume,
        rays.geometry(volume.shape[-1]),
        misfit,
        lambda views: wp.array(weights[views], device=device),
        tv_weight=prior.dispersion * prior.weight,
        smoothing=prior.smoothing,
        max_iterations=_PASSES,
        workspace=workspace,
    )
    return dimming  # The fit's last pass measured every view at its result.


def add_flicker(
    sinogram: Floats, air: Floats, rays: ScanRays, widen: float, device: wp.Device
) -> Floats:
    """Refine the exposures that were measured in air, with which the sinogram is corrected."""
    order, dimming = np.argsort(rays.angles, kind="stable"), np.empty(len(sinogram))
    in_order = rays._replace(angles=rays.angles[order])
    dimming[order] = _fit_dimming(sinogram[order], in_order, widen, device)
    # The fit cannot tell slow drift from matter that turns in and out of view, so remove it.
    scaled_angles = np.interp(rays.angles, (rays.angles.min(), rays.angles.max()), (-1, 1))
    basis = np.polynomial.legendre.legvander(scaled_angles, _DRIFT_DEGREE)
    drift = basis @ np.linalg.lstsq(basis, dimming, rcond=None)[0]
    exposure = air * np.exp(drift - dimming)
    return exposure * (air.mean() / exposure.mean())
