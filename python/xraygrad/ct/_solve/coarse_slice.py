"""One slice at a low resolution, which is quick to fit together with the instrument."""

from typing import NamedTuple

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._preprocess.device_scan import Array
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats, Scan
from xraygrad.ct._solve.fbp import filtered_backprojection
from xraygrad.ct._solve.prior import Prior, choose_prior
from xraygrad.ct._solve.spectrum import Spectrum


class CoarseSlice(NamedTuple):
    """A sinogram with binned columns, and the slice that is to be fitted to it."""

    rays: ScanRays
    #: The line integrals, (views, 1, columns).
    depth: Floats
    #: Their transmission, as the counts in a beam of 1.
    scan: Scan
    prior: Prior
    #: At first the filtered backprojection, (1, size, size).
    volume: Array


def binned_sinogram(sinogram: Floats, rays: ScanRays, factor: int) -> tuple[ScanRays, Floats]:
    """Bin a sinogram's columns. Return its rays, and its line integrals as (views, 1, columns)."""
    rays = rays.central_row(factor)
    kept = sinogram[:, : rays.columns * factor]
    return rays, kept.reshape(len(kept), 1, rays.columns, factor).mean(axis=-1)


def coarse_slice(
    sinogram: Floats,
    rays: ScanRays,
    factor: int,
    widen: float,
    spectrum: Spectrum | None,
    workspace: xg.Workspace,
) -> CoarseSlice:
    """Bin a sinogram's columns by ``factor``. The slice is ``widen`` times the field of view."""
    rays, depth = binned_sinogram(sinogram, rays, factor)
    scan = Scan._unchecked(np.exp(-depth), rays.angles, np.ones((1, rays.columns)), None, (), None)
    size = round(2 * widen * (rays.reach + 0.5))
    paths = np.interp(depth, *spectrum.table()) if spectrum else depth
    volume = filtered_backprojection(
        wp.array(paths, dtype=wp.float32, device=workspace.device), rays, size, workspace
    )
    return CoarseSlice(rays, depth, scan, choose_prior(scan, rays.columns), volume)
