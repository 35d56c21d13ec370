"""Some rows of a scan on the device, where their readings are binned, masked and logged."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import warp as wp

from xraygrad._util.errors import allocating
from xraygrad._util.threads import ForkSafeLock
from xraygrad.ct._flaws import FLAWS, assess_pixels
from xraygrad.ct._preprocess.binning import binned_flaws, binned_frames, binned_series, binned_shape
from xraygrad.ct._scan import Bools, Floats, Indices, Scan, StoredRows
from xraygrad_kernels.ct import faults, readings
from xraygrad_kernels.math.integers import ceil_div, next_coprime

Array: TypeAlias = "wp.array[Any, Any]"
#: Statistics such as quantiles are taken on the host, from about this many readings.
_SAMPLED_READINGS = 2**19
_device_lock = ForkSafeLock()


@contextlib.contextmanager
def exclusive_device() -> Iterator[None]:
    """Let one thread at a time use the device, as a slab may fill its memory."""
    with _device_lock, allocating("the reconstruction"):
        yield


def launch(kernel: wp.Kernel, shape: tuple[int, ...], *arguments: Any) -> None:
    """Run a kernel for each element of a shape, on the device that holds its first argument."""
    wp.launch(kernel, shape, arguments, device=arguments[0].device, record_tape=False)


def to_host(array: Array, out: Floats | None = None) -> Floats:
    """Copy an array to NumPy, in memory that keeps no larger array alive."""
    values = np.empty(array.shape, np.float32) if out is None else out
    wp.copy(wp.array(values, dtype=float, device="cpu", copy=False), array.contiguous())
    wp.synchronize_device(array.device)
    return values


def mean_along(axis: int, values: Array) -> Floats:
    """Average a stack over its views (axis 0) or its rows (axis 1), leaving out NaN."""
    values = values.transpose((axis, 1 - axis, 2))
    mean = wp.empty(values.shape[1:], dtype=float, device=values.device)
    launch(readings.mean_of_first_axis, mean.shape, values, mean)
    return to_host(mean).astype(np.float64)


class DeviceScan:
    """The chosen views of some rows, in the order given, and binned by ``factor``.

    Attributes:
        counts: float32 (views, rows, columns), and NaN where masked.
        beam: The flat field less the dark, (rows, columns).
        dark: The dark field.
        stripe_depth: On the host: the -log(gain) of steady stripes, which ``beam`` includes.
        dead: On the host: the pixels that are masked in every view.
        flaws: On the host: the number of flaws in each row, by their kind.
    """

    def __init__(self, stored: StoredRows, views: Indices, factor: int, device: wp.Device) -> None:
        self.device = device
        as_stored = wp.array(stored.counts, device=device, copy=device.is_cuda)
        inspect_pixels, bin_readings = readings.stored_kernels(as_stored.dtype)
        if stored.assessment is None:
            found = wp.empty((3, *stored.flat.shape), dtype=int, device=device)
            launch(inspect_pixels, stored.flat.shape, as_stored, found)
            dead, flaws = assess_pixels(len(as_stored), stored.flat, stored.dark, *found.numpy())
        else:
            dead, flaws = stored.assessment
        shape = binned_shape((len(views), *dead.shape), factor)
        self.counts: Array = wp.empty(shape, dtype=float, device=device)
        choice = self.array(views, wp.int32), self.array(dead, wp.bool), factor
        launch(bin_readings, shape, as_stored, *choice, self.counts)
        flat, dark, live = binned_frames(stored.flat, stored.dark, dead, factor)
        self.beam, self.dark = self.array(flat - dark), self.array(dark)
        self.dead: Bools = live == 0
        self.flaws = {kind: np.zeros(len(live), np.int64) for kind in FLAWS}
        self.flaws.update(zip(FLAWS, binned_flaws(flaws, factor), strict=False))
        self.stripe_depth: Floats = np.zeros(live.shape, np.float32)
        self._views = views
        self._series = stored.series and binned_series(stored.series, dead, factor)

    def array(self, values: Any, dtype: type = wp.float32) -> Array:
        """Copy host values to the scan's device."""
        return wp.array(values, dtype=dtype, device=self.device)

    def follow_flats(self) -> int:
        """Leave the zingers out of the flats and darks, and give each view the flat of its time.

        The readings are rescaled from that flat to the mean one, which then serves every view.

        Returns:
            The number of sets of flats, each of which was taken at one time.
        """
        if self._series is None:
            return 1
        positions, flat_changes, dark_change, self.flaws["flat_zingers"] = self._series
        beams = self.beam.numpy() + flat_changes - dark_change
        self.beam = self.array(beams.mean(axis=0))
        self.dark = self.array(self.dark.numpy() + dark_change)
        if len(positions) > 1:
            places = self.array(np.interp(self._views + 0.5, positions, range(len(positions))))
            fields = self.counts, self.beam, self.dark, self.array(beams), places
            launch(faults.follow_flats, self.counts.shape, *fields)
        return len(positions)

    def mask(self, marked: Array) -> Indices:
        """Mask readings, and return each pixel's number. Blocks of views may share their marks."""
        masked = wp.empty(self.dead.shape, dtype=int, device=self.device)
        launch(faults.mask_marked, masked.shape, self.counts, marked, masked)
        numbers: Indices = masked.numpy()
        return numbers

    def mask_outliers(self, exposure: Floats, dispersion: float) -> None:
        """Mask the readings that are far above the open beam."""
        found = wp.empty(self.dead.shape, dtype=int, device=self.device)
        fields = self.counts, self.beam, self.dark, self.array(exposure)
        launch(readings.mask_outliers, found.shape, *fields, dispersion, found)
        self.flaws["outliers"] = found.numpy().sum(axis=1)

    def signal(self, columns: Indices) -> Floats:
        """Add up each view's counts above the dark in some columns, and the open beam's there."""
        sums = wp.empty(self.counts.shape[:2], dtype=wp.vec2d, device=self.device)
        fields = self.counts, self.beam, self.dark, self.array(columns, wp.int32)
        launch(readings.sum_signal, sums.shape, *fields, sums)
        totals: Floats = sums.numpy().sum(axis=1).T
        return totals

    def line_integrals(self, exposure: Floats, least: float) -> Array:
        """Compute the line integrals. Masked ones are interpolated, or NaN if a whole row is."""
        depth: Array = wp.empty_like(self.counts)
        fields = self.counts, self.beam, self.dark, self.array(exposure)
        launch(readings.line_integrals, depth.shape, *fields, least, depth)
        launch(readings.interpolate_gaps, depth.shape, self.counts, depth)
        return depth

    def subtract_from_measured(
        self, depth: Array, exposure: Floats, least: float, gain_depth: Floats, dispersion: float
    ) -> Floats:
        """Turn fitted line integrals into residuals, in place.

        Returns:
            Each row's sums of the squared residuals, the squared measurements and their variances.
        """
        squares = wp.empty(self.dead.shape, dtype=wp.vec3d, device=self.device)
        fields = self.counts, self.beam, self.dark, self.array(exposure), least
        others = self.array(gain_depth), dispersion, depth, squares
        launch(readings.subtract_from_measured, squares.shape, *fields, *others)
        sums: Floats = squares.numpy().sum(axis=1)
        return sums

    def sample(self, angles: Floats) -> Scan:
        """Copy all views of some pixels to the host, as one row. They lie in many columns."""
        views, _, columns = self.counts.shape
        stride = next_coprime(ceil_div(self.counts.size, _SAMPLED_READINGS), columns)
        counts = to_host(self.counts.reshape((views, 1, -1))[:, :, ::stride])
        beam, dark = (frame.numpy().reshape(1, -1)[:, ::stride] for frame in (self.beam, self.dark))
        return Scan._unchecked(counts, angles, beam + dark, dark, (), None)
