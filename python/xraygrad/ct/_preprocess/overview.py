"""A few whole views, coarsely binned, which show what a sample of rows cannot."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import warp as wp

from xraygrad.ct._preprocess.center import seams_of, view_at, wrapped
from xraygrad.ct._preprocess.device_scan import DeviceScan, to_host
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats, Indices, StoredRows
from xraygrad_kernels.math.integers import ceil_div

#: Reads the stored rows of some slices, in all views or in those given.
ReadRows: TypeAlias = Callable[[Indices, Indices | None], StoredRows]
#: With fewer rows, a view says nothing about the direction of the axis.
FEWEST_ROWS = 16
#: The views are binned to at most this many pixels a side, as far as that leaves enough rows.
_MOST_PIXELS = 384
#: The views that are spread over a cone's whole turn, and over any other scan.
_CONE_VIEWS, _SPREAD_VIEWS = 64, 12
_READINGS_AT_ONCE = 2**26


class Overview(NamedTuple):
    #: The line integrals, (some views, rows, columns).
    depth: Floats
    #: A pixel here is this many of the reconstruction's wide.
    factor: int
    #: A mean of views that is its own mirror image about the axis, if the scan has such views.
    symmetric: Floats | None

    @property
    def looks_transposed(self) -> bool:
        """Whether the columns keep their mass from view to view, as the rows should."""
        profiles = (self.depth.mean(axis=axis) for axis in (2, 1))
        rows, columns = (np.var(p - p.mean(axis=1, keepdims=True), axis=0).mean() for p in profiles)
        return bool(rows > 2 * columns)


def _nearest_views(angles: Floats, wanted: Floats) -> Indices:
    return np.argmin(np.abs(wrapped(angles - wanted[:, None])), axis=1)


def _symmetric_weights(rays: ScanRays) -> Floats | None:
    """Return the weight of each view in a mean that is symmetric about the axis."""
    weights = np.zeros(len(rays.angles))
    if rays.is_cone and rays.is_whole_turn:
        wanted = rays.angles[0] + np.linspace(0, 2 * np.pi, _CONE_VIEWS, endpoint=False)
        np.add.at(weights, _nearest_views(rays.angles, wanted), 1)
    elif not rays.is_cone:
        seams = seams_of(rays.angles, 4)
        for angle in (*seams, *(seams + np.pi)):
            near = min(np.radians(2.5), 4 * rays.step) if len(seams) == 1 else 0
            np.add.at(weights, *view_at(rays.angles, angle, near))
    return weights / weights.sum() if weights.any() else None


def read_overview(
    read: ReadRows,
    views: Indices,
    rays: ScanRays,
    exposure: Floats,
    least: float,
    factor: int,
    device: wp.Device,
) -> Overview | None:
    """Read some of these views, whose rays and exposures are given. Few rows give None."""
    if rays.rows < FEWEST_ROWS:
        return None
    coarser = min(ceil_div(max(rays.rows, rays.columns), _MOST_PIXELS), rays.rows // FEWEST_ROWS)
    coarser = min(coarser, rays.columns)
    weights = _symmetric_weights(rays)
    chosen = np.arange(0, len(views), ceil_div(len(views), _SPREAD_VIEWS))
    if weights is not None:
        chosen = np.union1d(chosen, np.flatnonzero(weights))
    chosen = chosen[np.argsort(views[chosen])]
    rows = np.arange(rays.rows - rays.rows % coarser)
    band = coarser * ceil_div(_READINGS_AT_ONCE, coarser * factor**2 * len(chosen) * rays.columns)
    parts = []
    for first in rows[::band]:
        stored = read(rows[first : first + band], views[chosen])
        scan = DeviceScan(stored, np.arange(len(chosen)), factor * coarser, device)
        parts.append(to_host(scan.line_integrals(exposure[chosen], least)))
    depth = np.concatenate(parts, axis=1)
    symmetric = None if weights is None else np.tensordot(weights[chosen], depth, 1)
    return Overview(np.nan_to_num(depth, copy=False), coarser, symmetric)
