"""The filtered backprojection of a scan, which is a result in itself and the start of a fit."""

import xraygrad as xg
from xraygrad.ct._preprocess.device_scan import Array
from xraygrad.ct._rays import ScanRays


def filtered_backprojection(
    paths: Array, rays: ScanRays, size: int, workspace: xg.Workspace
) -> Array:
    """Return every slice that the rays cross, from their line integrals."""
    volume = xg.fbp(
        paths,
        rays.geometry(size),
        shape=rays.volume_shape(size),
        padding="edge",
        z_offset=rays.middle_height(size),
        workspace=workspace,
    )
    workspace.free_scratch()  # The filter takes more scratch than the fit will.
    return volume
