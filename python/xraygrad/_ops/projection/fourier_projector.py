"""The steps of the parallel-beam projector that works by the Fourier slice theorem."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad._core.arguments import MAX_SIZE, Shape
from xraygrad._core.fft_step import FftStep
from xraygrad._core.launch import KernelStep
from xraygrad._core.steps import Scratch, Step
from xraygrad._ops.projection.geometry import ParallelBeam
from xraygrad._util.errors import ContractError
from xraygrad._util.fft import Signals, fast_length
from xraygrad_kernels.math.integers import ceil_div, next_power_of_two, round_up
from xraygrad_kernels.projection import fourier_copies, fourier_slices
from xraygrad_kernels.projection.stacks import Stacking
from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.status import Flag

#: The most slices that are transformed at once, which bounds the scratch.
CUDA_CHUNK, CPU_CHUNK = 64, 16
#: The width of the zeros between an image's shadow and its periodic copy, in pixels or voxels.
_MARGIN = 8
AT_ONCE = 2


def _band(ny: int, nx: int) -> float:
    """Return the highest frequency that is kept along x and y, in cycles per voxel.

    Joseph's model has a little beyond the voxels' Nyquist frequency of 0.5, at sharp edges. That
    matters the more the smaller the image is, and small images are cheap.
    """
    return min(max(128 / max(ny, nx, 1), 0.5), 1.0)


def _grid_side(side: int) -> int:
    """Return the padded length of an image's side, which is a multiple of 4 and at least 8."""
    return 4 * fast_length(max(math.ceil(fourier_slices.OVERSAMPLING * side / 4), 2))


def _deapodisation(side: int, padded: int) -> npt.NDArray[np.float64]:
    """Return the factors along an image's side that undo the blur of interpolating its spectrum."""
    return 1 / fourier_slices.window_spectrum((np.arange(side) - side // 2) / padded)


class FourierProjector:
    """Maps a batch of volumes to projections and back, a chunk of slices at a time.

    ``fourier_slices`` has the method and its terms.

    Args:
        used: The scratch that it must leave alone.
        interpolates: Whether a voxel's shadow is the tent of linear interpolation between pixels,
            as filtered backprojection needs. Otherwise it is the tent of Joseph's model.
    """

    def __init__(
        self,
        geometry: ParallelBeam,
        volume: Shape,
        projections: Shape,
        device: wp.Device,
        batch: int,
        real: DType,
        used: Scratch,
        interpolates: bool = False,
    ) -> None:
        (slices, ny, nx), (views, _, columns) = volume, projections
        self._device, self._real = device, real
        self._slices = batch * round_up(slices, 2)
        depth = min(
            next_power_of_two(max(self._slices, 2)), CUDA_CHUNK if device.is_cuda else CPU_CHUNK
        )
        per_thread = min(depth, 4) if device.is_cuda else depth
        self._stacking = Stacking(per_thread, depth // per_thread)

        # Lengths are in pixels from here on.
        center = float(np.asarray(geometry.center))
        _, dy, dx = (side / geometry.pixel_size[1] for side in geometry.voxel_size)
        radius = math.hypot((ny + 1) * dy, (nx + 1) * dx) / 2 + _MARGIN * max(dy, dx, 1) / 2
        if not 2**-20 < min(dy, dx) <= max(dy, dx) < 2**20 or radius > 2**24:
            raise _too_unequal(geometry)
        first = math.ceil(min(max(center - radius, 0), columns))
        stop = math.floor(min(max(center + radius + 1, first), columns))
        if stop == first:  # The image's shadow misses the detector, wherever the centre is.
            center = first
        period = fast_length(math.ceil(radius + max(center - first, stop - center)))
        height, width = _grid_side(ny), _grid_side(nx)

        angles = np.asarray(geometry.angles)
        per_x, per_y = dx * np.cos(angles), -dy * np.sin(angles)
        tents = np.maximum(np.abs(per_x), np.abs(per_y))
        lasts = np.floor(_band(ny, nx) * period / tents)
        last = int(lasts.max(initial=0))
        if max(views * period, views * (2 * last + 1), height * width) * depth > 4 * MAX_SIZE:
            raise _too_unequal(geometry)
        # The transforms count from the voxel (ny // 2, nx // 2), and from the column ``first``.
        origins = center - first + (1 - nx % 2) / 2 * per_x + (1 - ny % 2) / 2 * per_y
        steps = np.stack([per_x * width / period, per_y * height / period, lasts], axis=1)
        tents = np.ones(views) if interpolates else tents
        responses = np.stack([tents / period, origins / period, np.arange(views)], axis=1)
        directions = np.arctan2(steps[:, 1], steps[:, 0]) / np.pi % 1
        order = np.argsort(directions, kind="stable")
        bins = max(4 * views, 64)
        repeated = np.concatenate([directions[order] + turn for turn in (-1, 0, 1)])
        first_lines = np.searchsorted(repeated, np.arange(-bins, 2 * bins + 1) / bins) - views
        floats = wp.dtype_to_numpy(real)
        #: The host arrays that the steps name.
        self.constants = {
            "steps": steps[order].astype(floats),
            "responses": responses[order],
            "first_lines": first_lines.astype(np.int32),
            "line_factors": _deapodisation(ny, height).astype(floats),
            "cell_factors": _deapodisation(nx, width).astype(floats),
        }

        self._images = Signals((height, width), depth // 2, True, real)
        self._spectra = Signals((period,), views * depth // 2, True, real)
        self._samples = views * (2 * last + 1)
        sample_bytes = self._samples * depth * wp.types.type_size_in_bytes(real)
        #: The two stretches of scratch between which the work goes to and fro.
        self._one = used.then(max(self._images.size_in_bytes, self._spectra.size_in_bytes))
        self._other = self._one.then(max(self._spectra.size_in_bytes, sample_bytes))
        self._fields: dict[str, Any] = {k: k for k in ("steps", "responses", "first_lines")}
        self._fields |= {"height": height, "width": width, "period": period, "views": views}
        self._fields |= {"last": last, "bins": bins, "band": _band(ny, nx)}
        area = 1 if interpolates else dy * dx * geometry.pixel_size[1]
        self._fields |= {"scale": area / period}
        self._volume: dict[str, Any] = {
            "batch": batch, "slices": slices, "lines": ny, "cells": nx,
            "group_stride": math.prod(volume), "slice_stride": ny * nx, "line_stride": nx,
            "line_period": height, "cell_period": width, "line_pitch": width, "cell_pitch": 1,
            "line_origin": ny // 2, "cell_origin": nx // 2, "first_cell": 0, "stop_cell": nx,
            "line_factors": "line_factors", "cell_factors": "cell_factors",
        }  # fmt: skip
        self._sinograms: dict[str, Any] = {
            "batch": batch, "slices": slices, "lines": views, "cells": columns,
            "group_stride": math.prod(projections), "slice_stride": columns,
            "line_stride": slices * columns,
            "line_period": views, "cell_period": period, "line_pitch": 1, "cell_pitch": views,
            "cell_origin": first, "first_cell": first, "stop_cell": stop,
        }  # fmt: skip

    def project(
        self, source: str, target: str | Scratch, flag: Flag = Flag.NONE, accumulate: bool = False
    ) -> list[Step]:
        """Return the steps that project the array named ``source`` into ``target``."""
        fields = self._fields | {"grid": self._one, "spectra": self._other}
        kernel = fourier_slices.interpolate_kernel(self._stacking, self._real)
        middle = [
            *self._fft(self._one, self._images, inverse=False),
            self._launch(kernel, fields["views"] * fields["period"], fields, cost=16),
            *self._fft(self._other, self._spectra, inverse=True),
        ]
        origin = self._volume | {"unstacked": source, "stacked": self._one}
        result = self._sinograms | {"unstacked": target, "stacked": self._other}
        return self._for_each_chunk(origin, middle, result | {"flag": flag.value}, accumulate)

    def backproject(
        self, source: str | Scratch, target: str, flag: Flag = Flag.NONE, accumulate: bool = False
    ) -> list[Step]:
        """Return the steps that backproject the array named ``source`` into ``target``."""
        fields = self._fields | {"spectra": self._one, "samples": self._other, "grid": self._one}
        unfold = fourier_slices.unfold_kernel(self._stacking, self._real)
        spread = fourier_slices.spread_kernel(self._stacking, self._real, AT_ONCE)
        middle = [
            *self._fft(self._one, self._spectra, inverse=False),
            self._launch(unfold, self._samples, fields, cost=1),
            self._launch(spread, fields["height"] * fields["width"] // 4, fields, cost=64),
            *self._fft(self._one, self._images, inverse=True),
        ]
        origin = self._sinograms | {"unstacked": source, "stacked": self._one}
        result = self._volume | {"unstacked": target, "stacked": self._one}
        return self._for_each_chunk(origin, middle, result | {"flag": flag.value}, accumulate)

    def _fft(self, data: Scratch, signals: Signals, inverse: bool) -> list[Step]:
        return (
            [FftStep(data, signals, self._device, self._other, inverse)] if signals.number else []
        )

    def _launch(self, kernel: Any, cells: int, fields: dict[str, Any], cost: int) -> Step:
        """Return the step that gives each of this many cells a thread in every lane."""
        work = cells * self._stacking.depth * cost
        return KernelStep(kernel, cells * self._stacking.lanes, fields, work)

    def _for_each_chunk(
        self, origin: dict[str, Any], middle: list[Step], result: dict[str, Any], accumulate: bool
    ) -> list[Step]:
        """Return the steps that stack each chunk of one array, and unstack it into another."""
        together, depth = fourier_copies.CELLS_TOGETHER, self._stacking.depth
        stack = fourier_copies.stack_kernel(self._stacking, self._real)
        unstack = fourier_copies.unstack_kernel(self._stacking, self._real, accumulate)
        stacked = origin["line_period"] * round_up(origin["cell_period"], together)
        unstacked = result["lines"] * round_up(result["cells"], together)
        steps = []
        for chunk in range(ceil_div(self._slices, depth)):
            place = {"first_slice": chunk * depth}
            steps += [self._launch(stack, stacked, origin | place, cost=1), *middle]
            steps += [self._launch(unstack, unstacked, result | place, cost=1)]
        return steps


def _too_unequal(geometry: ParallelBeam) -> ContractError:
    return ContractError(
        f"with pixel_size={geometry.pixel_size[1]} and voxel_size={geometry.voxel_size}, the "
        'Fourier model\'s transforms would be too large: use model="joseph"'
    )
