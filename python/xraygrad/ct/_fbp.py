"""Filtered backprojection."""

import math
from typing import Any

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._scan import Bools, Floats
from xraygrad.ct._sinograms import over_views


def _arcs(angles: Floats, period: float) -> Floats:
    """The arc that each view stands for. Repeats share theirs, and a missing wedge is no one's."""
    directions, which, repeats = np.unique(
        np.round(angles % period, 6) % np.round(period, 6), return_inverse=True, return_counts=True
    )
    gaps = np.diff(directions, append=directions[0] + period)
    if len(gaps) > 8:
        gaps = np.minimum(gaps, max(4 * np.quantile(gaps, 0.9), np.radians(10)))
    return ((gaps + np.roll(gaps, 1)) / 2 / repeats)[which]


def _weights(angles: Floats, columns: int, center: float) -> tuple[Floats, Floats]:
    """For views and for columns. In a whole turn about an offset axis, only some rays repeat."""
    near, side = min(center, columns - 1 - center), np.sign(columns - 1 - 2 * center)
    turn = _arcs(angles, 2 * np.pi)
    if near > 0.4 * columns or turn.sum() < 1.99 * np.pi or len(angles) <= 16:
        return _arcs(angles, np.pi), np.ones(columns)
    across = np.clip(side * (np.arange(columns) - center) / max(near, 0.5), -1, 1)
    return turn, (1 + np.sin(np.pi / 2 * across)) / 2


class Filtered:
    """Line integrals, filtered on the host onto a detector as wide as the grid's diagonal."""

    def __init__(self, depth: Floats, angles: Floats, seen: Bools, center: float, size: int):
        from scipy import fft

        views, rows, columns = depth.shape
        radius = size / math.sqrt(2) + 1
        left = math.ceil(radius - center)
        width = left + math.ceil(center + radius) + 1
        self._geometry = xg.ParallelBeam(angles, width, center=center + left)
        self._values, self._shape = np.empty((views, rows, width), np.float32), (rows, size, size)

        per_view = np.zeros(views, np.float32)
        per_view[seen], per_column = _weights(angles[seen], columns, center)
        farthest = radius + max(center, columns - center)
        length = fft.next_fast_len(max(math.ceil(2 * farthest), 2 * columns) + 2, real=True)
        lags = np.minimum(np.arange(length), length - np.arange(length))
        # The ramp is sampled in space, so that it has no offset. Hann's window tames the noise.
        taps = np.where(lags % 2, -1 / (np.pi * np.maximum(lags, 1)) ** 2, (lags == 0) / 4)
        window = np.cos(np.pi * fft.rfftfreq(length)) ** 2
        ramp = (fft.rfft(taps).real * window).astype(np.float32)
        # An object that leaves the detector fades out beyond it, rather than ending in a step.
        fade = (np.cos(np.linspace(0, np.pi / 2, columns // 2)) ** 2).astype(np.float32)
        kept, edge = (np.arange(width) - left) % length, max(1, columns // 64)

        def fill(block: slice) -> None:
            lines = depth[block] * per_column.astype(np.float32)
            padded = np.zeros((*lines.shape[:2], length), np.float32)
            first, last = (
                a.mean(-1, keepdims=True) for a in (lines[..., :edge], lines[..., -edge:])
            )
            padded[..., : columns + len(fade)] = np.concatenate([lines, last * fade], axis=-1)
            padded[..., length - len(fade) :] = first * fade[::-1]
            lines = fft.irfft(fft.rfft(padded) * ramp, length).take(kept, axis=-1)
            self._values[block] = lines * per_view[block, None, None]

        over_views(fill, depth.shape)

    def backproject(self, workspace: xg.Workspace) -> "wp.array[Any, Any]":
        """The volume."""
        values = wp.array(self._values, device=workspace.device)
        return xg.backproject(values, self._geometry, shape=self._shape, workspace=workspace)
