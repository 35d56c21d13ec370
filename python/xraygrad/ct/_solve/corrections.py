"""Applying the survey's corrections to a slab's rows, before it is reconstructed."""

import numpy as np

from xraygrad.ct._preprocess.device_scan import DeviceScan, mean_along
from xraygrad.ct._preprocess.gains import gain_depths
from xraygrad.ct._preprocess.stripes import remove_stripes
from xraygrad.ct._preprocess.zingers import mask_zingers
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Bools, Floats
from xraygrad.ct._solve.estimates import Survey, gain_spread


def correct_detector(
    scan: DeviceScan, exposure: Floats, rays: ScanRays, survey: Survey, with_gains: bool
) -> tuple[Floats, Bools]:
    """Mask or correct the detector's faults.

    Returns:
        The small -log(gain) that is left in each pixel, and the pixels at which the object itself
        looks like a stripe.
    """
    prior, is_feature = survey.fault_prior, np.zeros_like(scan.dead)
    if prior:
        scan.follow_flats()
    if survey.masks_outliers:
        scan.mask_outliers(exposure, (prior or survey.prior).dispersion)
    if prior:
        mask_zingers(scan, rays, exposure, prior.dispersion)
        axis = rays.axis_columns(np.arange(rays.rows), survey.tilt)
        spread = gain_spread(survey.gain_error, prior)
        is_feature = remove_stripes(scan, exposure, survey.least, axis, spread)
    if not with_gains:
        return np.zeros(scan.dead.shape), is_feature
    mean_view = mean_along(0, scan.line_integrals(exposure, survey.least))
    return np.where(is_feature, 0, gain_depths(mean_view)), is_feature
