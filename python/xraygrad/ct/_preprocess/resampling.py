"""Making new views from the measured ones: with the phase retrieved, upright and steady."""

import copy
import math
from typing import NamedTuple

import numpy as np
import warp as wp

from xraygrad.ct._preprocess.device_scan import Array, DeviceScan, launch
from xraygrad.ct._preprocess.paganin import filter_reach, retrieve_phase
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats, Indices
from xraygrad_kernels.ct import resampling as kernels
from xraygrad_kernels.ct.readings import interpolate_gaps


def resample(
    values: Array, counts: Array, starts: Floats, step: tuple[float, float], shifts: Floats
) -> Array:
    """Interpolate views along lines that have these starts and this step, as (row, column)."""
    views, _, columns = values.shape
    device = values.device
    resampled: Array = wp.empty((views, len(starts), columns), dtype=float, device=device)
    lines = wp.array(starts, dtype=wp.vec2d, device=device), wp.vec2d(*step)
    moves = wp.array(shifts, dtype=wp.float32, device=device)
    launch(kernels.resample, resampled.shape, values, counts, *lines, moves, resampled)
    return resampled


def _filled_transmission(scan: DeviceScan, beam: Floats) -> Array:
    transmission: Array = wp.empty_like(scan.counts)
    shape, fields = transmission.shape, (scan.counts, scan.array(beam), scan.dark)
    launch(kernels.to_transmission, shape, *fields, transmission)
    launch(interpolate_gaps, shape, scan.counts, transmission)
    launch(kernels.fill_masked_rows, shape, transmission, wp.clone(transmission[:, :, 0]))
    return transmission


class Resampling(NamedTuple):
    """What is to be undone in the views."""

    #: The axis's lean in radians, positive if its column grows with the row.
    tilt: float = 0.0
    #: How far each view has moved along the rows, in pixels.
    shifts: Floats | None = None
    #: The length of Paganin's filter, in pixels.
    phase_length: float | None = None

    @property
    def is_needed(self) -> bool:
        return bool(self.tilt or self.shifts is not None or self.phase_length)

    def extra_rows(self, rays: ScanRays) -> int:
        """Return how many more rows must be read on each side of those that are wanted."""
        extra = filter_reach(self.phase_length or 0)
        if self.tilt:
            farthest = max(abs(rays.center_row), abs(rays.rows - rays.center_row))
            drop = rays.reach * abs(math.sin(self.tilt)) + farthest * (1 - math.cos(self.tilt))
            extra += math.ceil(drop) + kernels.REACH
        return extra

    def of_band(
        self, scan: DeviceScan, gain_depth: Floats, rays: ScanRays, wanted: slice
    ) -> DeviceScan:
        """Make some rows of a scan, turned about the point where the axis meets ``center_row``."""
        sin, cos = math.sin(self.tilt), math.cos(self.tilt)
        heights = np.arange(wanted.start, wanted.stop) - rays.center_row
        rows = rays.center_row + heights * cos + rays.center * sin
        columns = rays.center + heights * sin - rays.center * cos
        return self._made(
            scan, gain_depth, wanted, np.stack([rows, columns], 1), (-sin, cos), False
        )

    def of_sample(
        self, scan: DeviceScan, gain_depth: Floats, rays: ScanRays, rows: Indices
    ) -> DeviceScan:
        """Treat rows that are no neighbours: each is only filtered, and moved, along itself."""
        moves = rays.axis_columns(rows, self.tilt) - rays.center
        starts = np.stack([np.arange(len(rows)), moves], axis=1)
        return self._made(scan, gain_depth, slice(None), starts, (0, 1), True)

    def _made(
        self,
        scan: DeviceScan,
        gain_depth: Floats,
        wanted: slice,
        starts: Floats,
        step: tuple[float, float],
        rows_apart: bool,
    ) -> DeviceScan:
        beam = scan.beam.numpy() * np.exp(-gain_depth)
        transmission = _filled_transmission(scan, beam)
        if self.phase_length:
            single_rows = transmission.reshape((-1, 1, beam.shape[1]))
            retrieve_phase(single_rows if rows_apart else transmission, self.phase_length)
        shifts = np.zeros(len(transmission)) if self.shifts is None else self.shifts
        made = copy.copy(scan)
        made.counts = resample(transmission, scan.counts, starts, step, shifts)
        # The beam now only weights the readings, and a dead pixel's place may get a live one's.
        usual = 1.0 if scan.dead.all() else np.median(beam[~scan.dead])
        made.beam = scan.array(np.where(scan.dead, usual, beam)[wanted])
        made.dark, made.dead = scan.dark[wanted], np.zeros_like(scan.dead[wanted])
        launch(kernels.to_counts, made.counts.shape, made.counts, made.beam, made.dark)
        return made
