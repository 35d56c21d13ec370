"""Checking how far an object in local tomography is taken to reach beyond the detector."""

import math

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._preprocess.field_of_view import FieldOfView
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats
from xraygrad.ct._solve.coarse_slice import binned_sinogram
from xraygrad.ct._solve.fbp import filtered_backprojection
from xraygrad_kernels.math.integers import ceil_div

_MOST_COLUMNS = 64
#: The fractions of the overhang that are tried.
_FRACTIONS = 0.75 ** np.arange(7)
#: A slice counts as negative if its negative values add up to this fraction of its positive ones.
_NEGATIVE = 0.02


def with_possible_overhang(
    field: FieldOfView, sinogram: Floats, rays: ScanRays, device: wp.Device
) -> FieldOfView:
    """Shorten the object's assumed reach beyond the field of view, if the slice turns negative.

    Attenuation that is assumed outside the field of view is subtracted from that inside it. For a
    hollow object, too long a reach therefore gives negative values.
    """
    factor, workspace = ceil_div(rays.columns, _MOST_COLUMNS), xg.Workspace(device)
    rays, depth = binned_sinogram(sinogram, rays, factor)
    paths, size = wp.array(depth, dtype=wp.float32, device=device), rays.columns
    is_seen = np.hypot(*(np.indices((size, size)) - (size - 1) / 2)) < size / 2 - 1
    for overhang in _FRACTIONS * field.overhang:
        continued = field._replace(overhang=math.ceil(overhang / factor)).continued(paths, rays)
        values = filtered_backprojection(*continued, size, workspace).numpy()[0, is_seen]
        if -values[values < 0].sum() <= _NEGATIVE * values[values > 0].sum():
            return field._replace(overhang=math.ceil(overhang))
    return field
