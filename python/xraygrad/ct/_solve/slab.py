"""Reconstructing one slab on the device, from its stored counts to its slices and residual."""

import dataclasses
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._preprocess.device_scan import Array, DeviceScan, launch, mean_along, to_host
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats, StoredRows
from xraygrad.ct._settings import Settings
from xraygrad.ct._solve.fbp import filtered_backprojection
from xraygrad.ct._solve.objective import (
    Callback,
    GainPrior,
    Likelihood,
    fit_counts,
    initial_gain_depths,
)
from xraygrad.ct._solve.survey import Survey
from xraygrad_kernels.ct.readings import to_paths

_NO_FIT = xg.MinimizeResult([], 0, True, "filtered backprojection takes no steps")


class Slab(NamedTuple):
    """Finished slices, and what the report and the picture need of them."""

    volume: Floats
    gain: Floats
    #: Measured minus fitted line integrals, for the rows that were asked for; NaN where masked.
    residual: Floats
    #: What the report needs, as plain numbers.
    summary: dict[str, Any]


def _start(
    scan: DeviceScan,
    exposure: Floats,
    rays: ScanRays,
    survey: Survey,
    settings: Settings,
    workspace: xg.Workspace,
) -> tuple[Array, Floats]:
    """Return the filtered backprojection, and the -log(gain) that it takes for each pixel."""
    depth = scan.line_integrals(exposure, survey.least)
    gain_depth: Floats = np.zeros(scan.dead.shape)
    if settings.instrument:
        gain_depth = initial_gain_depths(mean_along(0, depth))
    table = survey.spectrum.table() if survey.spectrum else ([], [])
    launch(to_paths, depth.shape, depth, scan.array(gain_depth), *map(scan.array, table))
    return filtered_backprojection(depth, rays, settings.size, workspace), gain_depth


def reconstruct_slab(
    stored: StoredRows,
    rays: ScanRays,
    kept: slice,
    residual_rows: slice,
    survey: Survey,
    settings: Settings,
    factor: int,
    device: wp.Device,
    callback: Callback,
    out: "Future[Floats]",
) -> Slab:
    """Reconstruct all the stored rows, binned by ``factor``. The rows ``kept`` go to ``out``."""
    workspace, all_views = xg.Workspace(device), len(rays.angles)
    views, rays = survey.views_to_fit(rays)
    exposure = np.array(survey.exposure)[views]
    scan = DeviceScan(stored, views, factor, device)
    scan.mask_outliers(exposure, survey.prior.dispersion)
    volume, gain_depth = _start(scan, exposure, rays, survey, settings, workspace)
    below, _ = rays.extra_slices(settings.size)
    kept_slices = slice(below + kept.start, below + kept.stop)
    geometry, fit = rays.centred_geometry(settings.size), _NO_FIT
    if settings.method == "fit":
        likelihood = Likelihood(scan, exposure, gain_depth, survey, workspace)
        prior = GainPrior.of(scan.array(gain_depth), survey) if settings.instrument else None
        fit, change = fit_counts(
            volume, kept_slices, geometry, likelihood, prior, survey, settings, callback, workspace
        )
        if change is not None:
            gain_depth = gain_depth + change.numpy()

    depth = xg.project(volume, geometry, workspace=workspace)
    workspace.free_scratch()
    if survey.spectrum:
        weights, mu = map(scan.array, survey.spectrum)
        depth = xg.transmit_spectral(depth, weights, mu, logged=True, workspace=workspace)
    squares = scan.subtract_from_measured(depth, exposure, survey.least, gain_depth)
    residual = np.full((all_views, *scan.dead[residual_rows].shape), np.nan, np.float32)
    if residual.size:
        residual[views] = to_host(depth[:, residual_rows])
    summary = {
        "squares": squares[kept].sum(axis=0).tolist(),
        "flaws": scan.flaws[:, kept].sum(axis=1).tolist(),
        **dataclasses.asdict(fit),
    }
    slices = to_host(volume[kept_slices], out.result())
    return Slab(slices, np.exp(-gain_depth[kept]).astype(np.float32), residual, summary)
