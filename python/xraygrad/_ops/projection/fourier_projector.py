"""The steps of the parallel-beam projector that works by the Fourier slice theorem."""

import math
from typing import Any, TypeGuard

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad._core.arguments import Shape
from xraygrad._core.fft_step import FftStep
from xraygrad._core.launch import KernelStep
from xraygrad._core.steps import Scratch, Step
from xraygrad._ops.projection.geometry import ParallelBeam, ScanGeometry
from xraygrad._util.errors import ContractError
from xraygrad._util.fft import Signals, fast_length
from xraygrad_kernels.math.integers import ceil_div, next_power_of_two, round_up
from xraygrad_kernels.projection import fourier_copies, fourier_slices
from xraygrad_kernels.projection.stacks import Stacking
from xraygrad_kernels.runtime.build import DType, Kernel
from xraygrad_kernels.runtime.status import Flag

FFT_ERROR_BOUND = "that of an FFT, which is relative to the largest values that it transforms"
#: The most slices that are transformed at once, which bounds the scratch.
CHUNK = 64
#: Fewer are taken if an array in scratch would have more real numbers than this.
_MOST_NUMBERS = 2**30
#: An array in scratch may always have this many real numbers, which keep a GPU busy. A larger one
#: holds at most half of the slices, so that the scratch is in proportion to the volume.
_PLENTY = 2**24
#: The width of the zeros between an image's shadow and its periodic copy, in pixels or voxels.
_MARGIN = 8


def is_fourier(geometry: ScanGeometry) -> TypeGuard[ParallelBeam]:
    """Return whether a geometry asks for the Fourier model."""
    return isinstance(geometry, ParallelBeam) and geometry.model == "fourier"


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


class _Lines:
    """The sizes of the transforms, and where each view's line runs. Lengths are in pixels."""

    def __init__(self, geometry: ParallelBeam, ny: int, nx: int, columns: int) -> None:
        center, angles = geometry._values["center"], geometry._values["angles"]
        _, dy, dx = (side / geometry.pixel_size[1] for side in geometry.voxel_size)
        radius = math.hypot((ny + 1) * dy, (nx + 1) * dx) / 2 + _MARGIN * max(dy, dx, 1) / 2
        if not 2**-20 < min(dy, dx) <= max(dy, dx) < 2**20 or radius > 2**24:
            raise _too_large(geometry)
        #: The range of the columns on which the image's shadow can fall.
        self.first = math.ceil(min(max(center - radius, 0), columns))
        self.stop = math.floor(min(max(center + radius + 1, self.first), columns))
        if self.stop == self.first:  # The shadow misses the detector, wherever the centre is.
            center = self.first
        #: The length of the detector's transform, at which no copy of the shadow reaches those.
        self.period = fast_length(math.ceil(radius + max(center - self.first, self.stop - center)))
        self.height, self.width, self.band = _grid_side(ny), _grid_side(nx), _band(ny, nx)
        #: How far one voxel along each axis moves a shadow, in each view.
        self._per_x, self._per_y = dx * np.cos(angles), -dy * np.sin(angles)
        self._tents = np.maximum(np.abs(self._per_x), np.abs(self._per_y))
        self._lasts = np.floor(self.band * self.period / self._tents)
        #: The number of the last sample on the longest line.
        self.last = int(self._lasts.max(initial=0))
        self.bins = max(4 * len(angles), 64)
        # The transforms count from the voxel (ny // 2, nx // 2), and from the column ``first``.
        off_centre = (1 - nx % 2) / 2 * self._per_x + (1 - ny % 2) / 2 * self._per_y
        self._origins = center - self.first + off_centre

    def tables(self, interpolates: bool, floats: Any) -> dict[str, npt.NDArray[Any]]:
        """Return the three tables that ``fourier_slices`` describes."""
        views, period = len(self._tents), self.period
        along_x, along_y = self._per_x * self.width / period, self._per_y * self.height / period
        tents = np.ones(views) if interpolates else self._tents
        responses = np.stack([tents / period, self._origins / period, np.arange(views)], axis=1)
        directions = np.arctan2(along_y, along_x) / np.pi % 1
        order = np.argsort(directions, kind="stable")
        repeated = np.concatenate([directions[order] + turn for turn in (-1, 0, 1)])
        edges = np.arange(-self.bins, 2 * self.bins + 1) / self.bins
        return {
            "steps": np.stack([along_x, along_y, self._lasts], axis=1)[order].astype(floats),
            "responses": responses[order],
            "first_lines": (np.searchsorted(repeated, edges) - views).astype(np.int32),
        }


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
        lines = _Lines(geometry, ny, nx, columns)
        height, width, period = lines.height, lines.width, lines.period
        samples = views * (2 * lines.last + 1)
        largest = max(views * period, samples, height * width)
        if largest > _MOST_NUMBERS // 2:
            raise _too_large(geometry)
        self._pairs = batch * ceil_div(slices, 2)
        depth = min(2 * next_power_of_two(self._pairs), CHUNK)
        allowed = min(max(self._pairs * largest, _PLENTY), _MOST_NUMBERS)
        while depth > 2 and depth * largest > allowed:
            depth //= 2
        per_thread = min(depth, 4) if device.is_cuda else depth
        self._stacking = Stacking(per_thread, depth // per_thread)
        floats = wp.dtype_to_numpy(real)
        tables = lines.tables(interpolates, floats)
        #: The host arrays that the steps name.
        self.constants = tables | {
            "line_factors": _deapodisation(ny, height).astype(floats),
            "cell_factors": _deapodisation(nx, width).astype(floats),
        }

        self._images = Signals((height, width), depth // 2, real)
        self._spectra = Signals((period,), views * depth // 2, real)
        self._samples = round_up(samples, fourier_slices.RUN_OF_CELLS)
        sample_bytes = self._samples * depth * wp.types.type_size_in_bytes(real)
        #: The scratch for whatever is being transformed, and that for what is gathered from.
        self._periodic = used.then(max(self._images.size_in_bytes, self._spectra.size_in_bytes))
        self._stacked = self._periodic.then(max(self._images.size_in_bytes, sample_bytes))
        self._fields: dict[str, Any] = {name: name for name in tables}
        self._fields |= dict.fromkeys(("grid", "spectra"), self._periodic)
        self._fields |= dict.fromkeys(("stacked_grid", "samples"), self._stacked)
        self._fields |= {"height": height, "width": width, "period": period, "views": views}
        self._fields |= {"last": lines.last, "bins": lines.bins, "band": lines.band}
        # In Joseph's model, the shadow of a voxel of 1 adds up to its area over the pitch.
        shadow = math.prod(geometry.voxel_size[1:]) / geometry.pixel_size[1]
        self._fields |= {"scale": (1 if interpolates else shadow) / period}
        self._volume: dict[str, Any] = {
            "batch": batch, "slices": slices, "lines": ny, "cells": nx,
            "group_stride": math.prod(volume), "slice_stride": ny * nx, "line_stride": nx,
            "line_period": height, "cell_period": width,
            "line_origin": ny // 2, "cell_origin": nx // 2, "first_cell": 0, "stop_cell": nx,
            "line_factors": "line_factors", "cell_factors": "cell_factors",
        }  # fmt: skip
        self._sinograms: dict[str, Any] = {
            "batch": batch, "slices": slices, "lines": views, "cells": columns,
            "group_stride": math.prod(projections), "slice_stride": columns,
            "line_stride": slices * columns,
            "line_period": views, "cell_period": period,
            "cell_origin": lines.first, "first_cell": lines.first, "stop_cell": lines.stop,
        }  # fmt: skip

    def project(
        self, source: str, target: str | Scratch, flag: Flag = Flag.NONE, accumulate: bool = False
    ) -> list[Step]:
        """Return the steps that project the array named ``source`` into ``target``."""
        fields, kind = self._fields, (self._stacking, self._real)
        cells, frequencies = fields["height"] * fields["width"], fields["views"] * fields["period"]
        middle = [
            *self._fft(self._images, inverse=False),
            self._for_each_cell(fourier_slices.stack_kernel(*kind), cells, cost=1),
            self._for_each_cell(fourier_slices.interpolate_kernel(*kind), frequencies, cost=16),
            *self._fft(self._spectra, inverse=True),
        ]
        result = self._sinograms | {"unstacked": target, "flag": flag.value}
        return self._for_each_chunk(
            self._volume | {"unstacked": source}, middle, result, accumulate
        )

    def backproject(
        self, source: str | Scratch, target: str, flag: Flag = Flag.NONE, accumulate: bool = False
    ) -> list[Step]:
        """Return the steps that backproject the array named ``source`` into ``target``."""
        kind, patches = (self._stacking, self._real), math.prod(self._images.shape) // 4
        middle = [
            *self._fft(self._spectra, inverse=False),
            self._for_each_cell(fourier_slices.unfold_kernel(*kind), self._samples, cost=1),
            self._for_each_cell(fourier_slices.spread_kernel(*kind), patches, cost=64),
            *self._fft(self._images, inverse=True),
        ]
        origin = self._sinograms | {"unstacked": source}
        result = self._volume | {"unstacked": target, "flag": flag.value}
        return self._for_each_chunk(origin, middle, result, accumulate)

    def _fft(self, signals: Signals, inverse: bool) -> list[Step]:
        """Return the transform, if there is one to do. It may work in the stacked scratch."""
        if not signals.number:
            return []
        return [FftStep(self._periodic, signals, self._device, self._periodic, inverse)]

    def _for_each_cell(self, kernel: Kernel, cells: int, cost: int) -> Step:
        """Return the step that gives each of this many cells a thread in every lane."""
        work = cells * self._stacking.depth * cost
        return KernelStep(kernel, cells * self._stacking.lanes, self._fields, work)

    def _for_each_chunk(
        self, origin: dict[str, Any], middle: list[Step], result: dict[str, Any], accumulate: bool
    ) -> list[Step]:
        """Return the steps that pad each chunk of one array, and crop it into another."""
        pairs, threads = self._images.number, 64 if self._device.is_cuda else 1
        pad = fourier_copies.pad_kernel(self._real)
        crop = fourier_copies.crop_kernel(self._real, accumulate)
        padded, cropped = pairs * origin["line_period"], pairs * result["lines"]
        steps: list[Step] = []
        for first in range(0, self._pairs, pairs):
            chunk = {"first_pair": first, "periodic": self._periodic, "threads": threads}
            steps += [
                KernelStep(pad, padded * threads, origin | chunk, padded * origin["cell_period"]),
                *middle,
                KernelStep(crop, cropped * threads, result | chunk, cropped * result["cells"]),
            ]
        return steps


def _too_large(geometry: ParallelBeam) -> ContractError:
    return ContractError(
        f"with pixel_size={geometry.pixel_size[1]} and voxel_size={geometry.voxel_size}, the "
        'Fourier model\'s transforms would be too large: use model="joseph"'
    )
