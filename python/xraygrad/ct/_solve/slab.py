"""Reconstructing one slab on the device, from its stored counts to its slices and residual."""

import dataclasses
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._preprocess.device_scan import Array, DeviceScan, launch, to_host
from xraygrad.ct._preprocess.field_of_view import FieldOfView
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats, StoredRows
from xraygrad.ct._settings import Settings
from xraygrad.ct._solve.corrections import correct_detector
from xraygrad.ct._solve.estimates import Survey
from xraygrad.ct._solve.fbp import filtered_backprojection
from xraygrad.ct._solve.objective import (
    Callback,
    GainPrior,
    Likelihood,
    fit_counts,
)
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


class SlabRows(NamedTuple):
    """Which of the binned rows that were read serve for what."""

    #: The rows that are fitted. Any others are only needed to resample these.
    fitted: slice
    #: Among those, the rows whose slices are kept, and the rows whose residual is.
    kept: slice
    residual: slice


def _start(
    scan: DeviceScan,
    exposure: Floats,
    gain_depth: Floats,
    rays: ScanRays,
    survey: Survey,
    workspace: xg.Workspace,
) -> Array:
    """Return the filtered backprojection."""
    depth = scan.line_integrals(exposure, survey.least)
    table = survey.spectrum.table() if survey.spectrum else ([], [])
    launch(to_paths, depth.shape, depth, scan.array(gain_depth), *map(scan.array, table))
    if survey.field.is_truncated:
        depth, rays = survey.field.continued(depth, rays)
    return filtered_backprojection(depth, rays, survey.field.grid, workspace)


def _kept_voxels(rows: slice, rays: ScanRays, field: FieldOfView) -> tuple[slice, ...]:
    """Return the part of the grid that becomes these rows' finished slices."""
    below, _ = rays.extra_slices(field.grid)
    border = (field.grid - field.size) // 2
    middle = slice(border, border + field.size)
    return slice(below + rows.start, below + rows.stop), middle, middle


def _unflip(slices: Floats, survey: Survey) -> None:
    """Undo, in place, the mirroring that a flip of the detector gives."""
    if axes := (0,) * survey.flipped_rows + (2,) * survey.flipped_columns:
        slices[:] = np.flip(slices, axes)


def reconstruct_slab(
    stored: StoredRows,
    rays: ScanRays,
    rows: SlabRows,
    survey: Survey,
    settings: Settings,
    factor: int,
    device: wp.Device,
    callback: Callback,
    out: "Future[Floats]",
) -> Slab:
    """Reconstruct the stored rows, binned by ``factor``. The finished slices go to ``out``."""
    workspace, all_views, kept = xg.Workspace(device), len(rays.angles), rows.kept
    views, rays = survey.views_to_fit(rays)
    exposure = np.array(survey.exposure)[views]
    scan = DeviceScan(stored, views, factor, device)
    gain_depth, is_feature = correct_detector(scan, exposure, rays, survey, settings.instrument)
    flaws = [int(numbers[rows.fitted][kept].sum()) for numbers in scan.flaws.values()]
    gain = np.exp(-(gain_depth + scan.stripe_depth))[rows.fitted][kept].astype(np.float32)
    resampling = survey.resampling(settings.paganin, views)
    if resampling.is_needed:
        scan = resampling.of_band(scan, gain_depth, rays, rows.fitted)
        rays, gain_depth = rays.band(rows.fitted.start, rows.fitted.stop), np.zeros(scan.dead.shape)

    volume = _start(scan, exposure, gain_depth, rays, survey, workspace)
    voxels = _kept_voxels(kept, rays, survey.field)
    geometry, fit = rays.centred_geometry(survey.field.grid), _NO_FIT
    if settings.method == "fit":
        likelihood = Likelihood(scan, exposure, gain_depth, survey, workspace)
        # A resampled pixel is no longer one of the detector's, and has no gain of its own.
        fits_gains = settings.instrument and not resampling.is_needed
        prior = GainPrior.of(scan, gain_depth, is_feature, survey) if fits_gains else None
        fit, change = fit_counts(
            volume, voxels, geometry, likelihood, prior, survey, settings, callback, workspace
        )
        if change is not None:
            gain_depth = gain_depth + change.numpy()
            gain *= np.exp(-change.numpy()[kept])

    depth = xg.project(volume, geometry, workspace=workspace)
    workspace.free_scratch()
    if survey.spectrum:
        weights, mu = map(scan.array, survey.spectrum)
        depth = xg.transmit_spectral(depth, weights, mu, logged=True, workspace=workspace)
    dispersion = survey.prior.dispersion
    squares = scan.subtract_from_measured(depth, exposure, survey.least, gain_depth, dispersion)
    residual = np.full((all_views, *scan.dead[rows.residual].shape), np.nan, np.float32)
    if residual.size:
        residual[views] = to_host(depth[:, rows.residual])
    summary = {
        "squares": squares[kept].sum(axis=0).tolist(),
        "flaws": flaws,
        **dataclasses.asdict(fit),
    }
    slices = to_host(volume[voxels], out.result())
    _unflip(slices, survey)
    return Slab(slices, gain, residual, summary)
