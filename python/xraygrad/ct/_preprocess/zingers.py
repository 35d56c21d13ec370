"""Masking zingers: single readings that a stray X-ray or a cosmic ray has made too bright."""

import math

import warp as wp

from xraygrad.ct._preprocess.device_scan import DeviceScan, launch
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats
from xraygrad_kernels.ct.faults import find_zingers

#: In fewer views, a view says too little about its neighbours.
_FEWEST_VIEWS = 16


def mask_zingers(scan: DeviceScan, rays: ScanRays, exposure: Floats, dispersion: float) -> None:
    """Mask the readings that the adjacent views cannot explain. The views are in order of angle."""
    if len(rays.angles) < _FEWEST_VIEWS:
        return
    reach = min(math.ceil(rays.reach * rays.step), rays.columns)
    found = wp.empty(scan.counts.shape, dtype=wp.bool, device=scan.device)
    fields = scan.counts, scan.beam, scan.dark, scan.array(exposure)
    launch(find_zingers, found.shape, *fields, dispersion, reach, found)
    scan.flaws["zingers"] = scan.mask(found).sum(axis=1)
