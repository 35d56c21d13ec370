"""The filtered backprojection of a scan, which is a result in itself and the start of a fit."""

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Bools, Floats
from xraygrad.ct._solve.count_model import Array


def filtered_backprojection(
    paths: Floats, rays: ScanRays, seen: Bools, size: int, workspace: xg.Workspace
) -> Array:
    """Return every slice that the rays cross, from the line integrals of the views in ``seen``."""
    geometry = rays.geometry()
    if not seen.all():
        paths, geometry = paths[seen], geometry[np.flatnonzero(seen)]
    volume = xg.fbp(
        wp.array(paths, dtype=wp.float32, device=workspace.device),
        geometry,
        shape=(rays.heights(size)[1], size, size),
        padding="edge",
        z_offset=rays.middle_height(size),
        workspace=workspace,
    )
    workspace.free_scratch()  # The filter takes more scratch than the fit will.
    return volume
