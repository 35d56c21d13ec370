"""Estimating what all slabs share, from a sample of the scan: its axis, its beam and the priors."""

import numpy as np
import warp as wp

from xraygrad.ct._preprocess.device_scan import to_host
from xraygrad.ct._preprocess.field_of_view import choose_field_of_view
from xraygrad.ct._preprocess.overview import ReadRows, read_overview
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._recorded import Recorded
from xraygrad.ct._scan import StoredRows
from xraygrad.ct._settings import Settings
from xraygrad.ct._solve.estimates import Survey
from xraygrad.ct._solve.overhang import with_possible_overhang
from xraygrad.ct._solve.surveyor import Surveyor
from xraygrad_kernels.math.integers import ceil_div

#: The object's width is judged from about this many views.
_WIDTH_VIEWS = 64


def survey(
    sample: StoredRows,
    read: ReadRows,
    rays: ScanRays,
    recorded: Recorded,
    settings: Settings,
    factor: int,
    device: wp.Device,
) -> Survey:
    """Estimate the geometry, each view's exposure, the field of view and the regularisation."""
    so_far = Surveyor(sample, rays, recorded, settings, factor, device)
    so_far.find_air_and_axis()
    so_far.require_a_flat_that_fits()
    if settings.instrument:
        so_far.remove_stripes()
    overview = read_overview(
        read, so_far.views, so_far.rays, so_far.exposure, so_far.least, factor, device
    )
    if not so_far.is_centred:
        so_far.fall_back_on_a_centre(overview, factor)
    if overview and settings.instrument and settings.tilt is None:
        so_far.find_tilt(overview)
    samples = [to_host(so_far.depth()[:: ceil_div(len(so_far.views), _WIDTH_VIEWS)])]
    if overview and rays.is_cone:  # A cone's sample rows are all near its middle.
        samples.append(overview.depth)

    # Faults are looked for in the counts as they were measured, and so with their noise.
    fault_prior = so_far.prior() if settings.instrument else None
    so_far.resample(so_far.resampling)
    if so_far.resampling.tilt:
        so_far.find_center_again()
    spectrum = so_far.calibrate() if settings.fit else None
    if settings.instrument:
        so_far.add_flicker()
        if not settings.fit:
            so_far.find_center_again()
    field = choose_field_of_view(samples, so_far.rays, settings, recorded.half_acquisition)
    if field.is_truncated:
        field = with_possible_overhang(field, so_far.sinogram(), so_far.rays, device)

    zeros, shifts = np.zeros(len(rays.angles)), so_far.resampling.shifts
    sense = -1 if so_far.is_reversed != recorded.flipped_columns else 1
    angles = so_far.for_all_views(sense * so_far.rays.angles, rays.angles)
    return Survey(
        center=float(so_far.rays.center),
        exposure=so_far.for_all_views(so_far.exposure, zeros),
        gain_error=so_far.gain_error,
        prior=so_far.prior(),
        least=so_far.least,
        notes=so_far.notes,
        field=field,
        angles=angles if "angles" in settings.fitted else None,
        spectrum=spectrum,
        masks_outliers=settings.instrument,
        fault_prior=fault_prior,
        tilt=so_far.resampling.tilt,
        shifts=None if shifts is None else so_far.for_all_views(shifts, zeros),
        is_reversed=so_far.is_reversed,
        flipped_columns=recorded.flipped_columns,
        flipped_rows=recorded.flipped_rows,
        looks_transposed=bool(overview and overview.looks_transposed),
        jitter=so_far.jitter,
    )
