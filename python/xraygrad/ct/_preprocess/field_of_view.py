"""Choosing the width of the slices, and of the grid on which they are fitted."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import warp as wp

from xraygrad.ct._preprocess.device_scan import Array, launch
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats
from xraygrad.ct._settings import Settings
from xraygrad_kernels.ct.resampling import continue_rows

#: An axis this far from the detector's middle, as a fraction of its width, is off it on purpose.
_OFFSET = 0.1
#: An object that is wider than the field of view is taken to be between so many times as wide.
_LEAST_WIDER, _MOST_WIDER = 1.25, 2.5
#: The grid on which it is fitted is at most twice as wide, which takes four times the work.
_WIDEST_GRID = 2


class FieldOfView(NamedTuple):
    #: The voxels along each side of a finished slice.
    size: int
    #: The voxels along each side of the grid that is fitted, whose middle is kept.
    grid: int
    #: By how many pixels the object is taken to overhang the field of view (local tomography).
    overhang: int = 0
    #: For such an object, the usual line integral through its middle.
    chord: float = 0.0

    @property
    def is_truncated(self) -> bool:
        return self.overhang > 0

    def continued(self, paths: Array, rays: ScanRays) -> tuple[Array, ScanRays]:
        """Continue truncated line integrals beyond the detector, and return them with their rays.

        J. Hsieh et al., Med. Phys. 31 (2004) 2385.
        """
        left = right = self.overhang
        # In a whole turn, what lies beyond the side nearer the axis is seen on the other side.
        if rays.is_whole_turn and abs(rays.offset) > _OFFSET * rays.columns:
            left, right = (left, 0) if rays.offset > 0 else (0, right)
        wider = rays._replace(columns=left + rays.columns + right, center=left + rays.center)
        wide: Array = wp.empty((*paths.shape[:2], wider.columns), dtype=float, device=paths.device)
        launch(continue_rows, wide.shape, paths, left, rays.reach + self.overhang, self.chord, wide)
        return wide, wider


def _levels(depth: Floats, axis: float) -> list[float]:
    """Return these views' usual line integrals near the axis, in the first columns and in the last.

    The axis is given as a fraction of their width. A side has 0 if the object stays clear of it.
    """
    places = (np.arange(depth.shape[-1]) + 0.5) / depth.shape[-1]
    near_axis, margin = np.abs(places - axis) <= max(0.25, places[0]), max(len(places) // 64, 2)
    levels = [max(float(np.quantile(depth[..., near_axis].mean(axis=-1), 0.75)), 1e-30)]
    faintest = 0.05 * np.quantile(depth[..., ::margin], 0.9)
    for edge in (depth[..., :margin], depth[..., -margin:]):
        lowest, usual, highest = np.quantile(edge.mean(axis=-1), [0.02, 0.75, 0.98])
        # Air scatters evenly about 0, and the object only darkens.
        least = max(faintest, -3 * lowest)
        levels.append(float(max(usual, least)) if highest > least else 0.0)
    return levels


def choose_field_of_view(
    samples: Sequence[Floats], rays: ScanRays, settings: Settings, half_acquisition: bool
) -> FieldOfView:
    """Choose from samples of the line integrals, (views, rows, columns). A given size is kept."""
    axis = (rays.center + 0.5) / rays.columns
    chord, first, last = np.max([_levels(depth, axis) for depth in samples], axis=0).tolist()
    near, far = (last, first) if rays.offset > 0 else (first, last)
    overhang = 0
    if edge := far if rays.is_whole_turn else max(near, far):
        # A uniform cylinder that is this much wider would darken the detector's side so.
        wider = 1 / math.sqrt(max(1 - (edge / chord) ** 2, _MOST_WIDER**-2))
        overhang = math.ceil((max(wider, _LEAST_WIDER) - 1) * rays.reach)
    size, swept = settings.size or rays.columns, round(2 * rays.reach)
    is_offset = half_acquisition or abs(rays.offset) > _OFFSET * rays.columns
    if settings.size is None and rays.is_whole_turn and is_offset:
        size = swept
    border = 0
    if settings.size is None and settings.method == "fit" and (near or far):
        border = (swept - size) // 2 + min(overhang, (_WIDEST_GRID - 1) * swept // 2)
    return FieldOfView(size, size + 2 * border, overhang, chord)
