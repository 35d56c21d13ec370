"""Filtered backprojection: FBP for a parallel beam, and FDK for a cone."""

import math
from typing import Any

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad._core.launch import KernelStep, Launches, compiling
from xraygrad.ct._preprocess.sinograms import over_views
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Bools, Floats
from xraygrad_kernels.ct.fdk import feldkamp_kernel


def _view_weights(angles: Floats, period: float) -> Floats:
    """Return the arc that each view covers. Repeated views share theirs.

    A gap in the angles, such as a missing wedge, adds only a limited weight to the views beside it.
    """
    directions, which, repeats = np.unique(
        np.round(angles % period, 6) % np.round(period, 6), return_inverse=True, return_counts=True
    )
    gaps = np.diff(directions, append=directions[0] + period)
    if len(gaps) > 8:
        gaps = np.minimum(gaps, max(4 * np.quantile(gaps, 0.9), np.radians(10)))
    return ((gaps + np.roll(gaps, 1)) / 2 / repeats)[which]


def _parker_weights(rays: ScanRays) -> Floats:
    """Weight a short scan's rays as Parker does: smoothly, and so that opposite rays sum to 1."""
    angles = rays.arc()[0][:, None]
    margin = angles.max() / len(angles) / 2 + 1e-6
    half = angles.max() / 2 + margin
    own, opposite = (
        np.maximum(half - np.abs((t + margin) % (2 * np.pi) - half), 0) ** 2
        for t in (angles, angles + np.pi - 2 * rays.fan_angles)
    )
    return own / np.maximum(own + opposite, 1e-30)


def _weights(rays: ScanRays) -> tuple[Floats, Floats]:
    """Return a weight for each view and a redundancy weight for each ray, so lines count once."""
    angles, _, columns, center, *_ = rays
    near, side = min(center, columns - 1 - center), np.sign(columns - 1 - 2 * center)
    turn = _view_weights(angles, 2 * np.pi)
    whole = turn.sum() >= 1.99 * np.pi
    if whole and near <= 0.4 * columns and len(angles) > 16:  # an offset axis (half acquisition)
        across = np.clip(side * (np.arange(columns) - center) / max(near, 0.5), -1, 1)
        return turn, (1 + np.sin(np.pi / 2 * across)) / 2
    if not rays.is_cone:
        return _view_weights(angles, np.pi), np.ones(columns)
    return turn, np.full(columns, 0.5) if whole else _parker_weights(rays)


class FilteredSinogram:
    """Line integrals after the ramp filter, on a detector as wide as the grid's diagonal."""

    def __init__(self, depth: Floats, rays: ScanRays, seen: Bools, size: int) -> None:
        from scipy import fft

        (views, rows, columns), center = depth.shape, rays.center
        radius = size / math.sqrt(2) + 1
        radius /= math.sqrt(1 - min(radius / rays.distance, 0.9) ** 2)
        left = math.ceil(radius - center)
        width = left + math.ceil(center + radius) + 1
        self._rays, self._size = rays._replace(columns=width, center=center + left), size
        self._values = np.empty((views, rows, width), np.float32)

        per_view, per_ray = np.zeros(views, np.float32), np.zeros((views, columns), np.float32)
        per_view[seen], per_ray[seen] = _weights(rays._replace(angles=rays.angles[seen]))
        aside = np.hypot(np.arange(columns) - center, np.arange(rows)[:, None] - rays.center_row)
        cosines = np.cos(np.arctan(aside / rays.distance)).astype(np.float32)
        farthest = radius + max(center, columns - center)
        length = fft.next_fast_len(max(math.ceil(2 * farthest), 2 * columns) + 2, real=True)
        lags = np.minimum(np.arange(length), length - np.arange(length))
        # The ramp filter is sampled in space to avoid an offset. A Hann window limits the noise.
        taps = np.where(lags % 2, -1 / (np.pi * np.maximum(lags, 1)) ** 2, (lags == 0) / 4)
        window = np.cos(np.pi * fft.rfftfreq(length)) ** 2
        ramp = (fft.rfft(taps).real * window).astype(np.float32)
        # Truncated projections are padded with a smooth fade, so that they do not end in a step.
        fade = (np.cos(np.linspace(0, np.pi / 2, columns // 2)) ** 2).astype(np.float32)
        kept, edge = (np.arange(width) - left) % length, max(1, columns // 64)

        def fill(block: slice) -> None:
            lines = depth[block] * per_ray[block, None] * cosines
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
        """The volume, with every slice that the rays cross."""
        rays, size, device = self._rays, self._size, workspace.device
        bottom, slices, _ = rays.heights(size)
        values, shape = wp.array(self._values, device=device), (slices, size, size)
        if not rays.is_cone:
            return xg.backproject(values, rays.geometry(), shape=shape, workspace=workspace)
        turns = np.stack([np.cos(rays.angles), np.sin(rays.angles)], axis=1).astype(np.float32)
        arrays = {"filtered": values, "turns": wp.array(turns, device=device)}
        arrays["volume"] = volume = wp.empty(shape, dtype=wp.float32, device=device)
        fields = {name: name for name in arrays} | rays._asdict()
        fields |= {"views": len(fields.pop("angles")), "size": size, "bottom": bottom}
        with compiling:
            step = KernelStep(feldkamp_kernel(), volume.size, fields, volume.size * len(turns))
        addresses = {name: array.ptr for name, array in arrays.items()}
        workspace._launch(Launches([step], device), addresses, workspace._status)
        return volume
