"""The steps of a survey, which each estimate something from a sample of the scan's rows."""

import math

import numpy as np
import warp as wp

from xraygrad.ct._preprocess.air import air_transmission
from xraygrad.ct._preprocess.binning import to_binned
from xraygrad.ct._preprocess.center import NO_CENTER, center_of
from xraygrad.ct._preprocess.device_scan import DeviceScan, mean_along
from xraygrad.ct._preprocess.gains import gain_error
from xraygrad.ct._preprocess.overview import Overview
from xraygrad.ct._preprocess.resampling import Resampling
from xraygrad.ct._preprocess.sense import turns_the_other_way
from xraygrad.ct._preprocess.stripes import remove_stripes
from xraygrad.ct._preprocess.tilt import find_tilt
from xraygrad.ct._preprocess.zingers import mask_zingers
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._recorded import Recorded
from xraygrad.ct._scan import Floats, Indices, Scan, ScanError, StoredRows, least_transmission
from xraygrad.ct._settings import Settings
from xraygrad.ct._solve.calibration import calibrate
from xraygrad.ct._solve.each_view import add_flicker, fit_shifts
from xraygrad.ct._solve.estimates import gain_spread
from xraygrad.ct._solve.prior import Prior, choose_prior
from xraygrad.ct._solve.spectrum import Spectrum
from xraygrad.ct._solve.verdict import TRANSPOSED

#: The fewest views and columns from which the instrument is calibrated.
_MIN_SIZE = 8
#: A view with less than this fraction of the usual signal was taken with no beam.
_BLANK_FRACTION = 0.02
#: Air corrects a flat field that is wrong by up to this factor, such as 1 for 32-bit counts.
_MOST_RESCALING = 1e10


def _with_steady_beam(scan: Scan, exposure: Floats) -> Scan:
    """Rescale the counts and the flat field to a constant beam of the same mean intensity."""
    mean = np.float32(exposure.mean())
    scale = (mean / exposure).astype(np.float32)[:, None, None]
    counts = np.maximum(scan.dark + (scan.counts - scan.dark) * scale, 0)
    return scan._replace(counts=counts, flat=scan.dark + (scan.flat - scan.dark) * mean)


class Surveyor:
    """The sample rows on the device, and the estimates as they stand. Each method refines some."""

    def __init__(
        self,
        stored: StoredRows,
        rays: ScanRays,
        recorded: Recorded,
        settings: Settings,
        factor: int,
        device: wp.Device,
    ) -> None:
        self.recorded, self.settings, self.device = recorded, settings, device
        self.notes: list[str] = []
        angles = -rays.angles if recorded.flipped_columns else rays.angles
        #: The views that are not blank, in order of angle.
        self.views: Indices = np.argsort(angles, kind="stable")
        self.scan = DeviceScan(stored, self.views, factor, device)
        self.scan.sample(angles[self.views])._require_beam()
        signal, _ = self.scan.signal(np.arange(rays.columns))
        lit = signal > _BLANK_FRACTION * max(np.quantile(signal, 0.9), 0.0)
        if not lit.any():
            raise ScanError(
                "no view is brighter than the dark field: was the beam off, or is --dark wrong?"
            )
        if not lit.all():
            self.notes.append(f"blank views masked: {np.sum(~lit)}")
            self.views = self.views[lit]
            self.scan = DeviceScan(stored, self.views, factor, device)
        self.rays = rays._replace(angles=angles[self.views])
        self.exposure: Floats = np.ones(len(self.views))
        if settings.instrument:
            self._mask_bright_readings(signal[lit] / signal[lit].mean())
        self.least = least_transmission(self._sample().transmission())
        self.gain_error = gain_error(mean_along(0, self.depth()), self.scan.dead)
        self.air: Floats | None = None
        self.jitter = 0.0
        self.is_centred = self.center_is_final = self.is_reversed = False
        self.resampling = Resampling(math.radians(settings.tilt or 0), None, settings.paganin)

    def _sample(self) -> Scan:
        return self.scan.sample(self.rays.angles)

    def depth(self) -> "wp.array[float]":
        return self.scan.line_integrals(self.exposure, self.least)

    def sinogram(self) -> Floats:
        return mean_along(1, self.depth())

    def prior(self) -> Prior:
        return choose_prior(_with_steady_beam(self._sample(), self.exposure), self.rays.columns)

    @property
    def _widen(self) -> float:
        """The width of a coarse slice, over that of the field of view."""
        return 1.5 if self.air is None else 1.0

    def _mask_bright_readings(self, signal: Floats) -> None:
        """Mask outliers and zingers, with each view's total signal in place of its exposure."""
        if (sets := self.scan.follow_flats()) > 1:
            self.notes.append(f"the flat field is interpolated between {sets} sets of flats")
        sample = self._sample()
        brightest = np.quantile(np.nan_to_num(sample.transmission()), 0.98, axis=(1, 2))
        self.first_prior = choose_prior(_with_steady_beam(sample, signal), self.rays.columns)
        self.scan.mask_outliers(np.maximum(brightest, 1), self.first_prior.dispersion)
        mask_zingers(self.scan, self.rays, signal, self.first_prior.dispersion)

    def _centred(self, sinogram: Floats, rays: ScanRays) -> ScanRays | None:
        center = center_of(sinogram, rays) if self.settings.center is None else self.settings.center
        return None if center is None else rays._replace(center=center)

    def find_air_and_axis(self) -> None:
        """Measure the beam in the air, and find the centre and a cone's sense of rotation."""
        self.exposure = np.ones(len(self.views))
        sinogram = self.sinogram()
        self.air = air_transmission(self.scan, sinogram)
        if self.settings.instrument and self.air is not None:
            self.exposure = self.air
        sinogram += np.log(self.exposure)[:, None]
        found = self._centred(sinogram, self.rays)
        if self.settings.instrument and self.rays.is_cone:
            other_way = self.rays._replace(angles=-self.rays.angles)
            other = self._centred(sinogram, other_way)
            if turns_the_other_way(sinogram, found or self.rays, other or other_way):
                self.is_reversed, self.rays, found = not self.is_reversed, other_way, other
        self.is_centred, self.rays = found is not None, found or self.rays

    def remove_stripes(self) -> None:
        """Remove the sample's stripes. If there were any, look for the air and the axis again."""
        rows, flaws = self.rays.sample_rows(), self.scan.flaws
        axis = self.rays.axis_columns(rows, self.resampling.tilt) if self.is_centred else None
        spread = gain_spread(self.gain_error, self.first_prior)
        remove_stripes(self.scan, self.exposure, self.least, axis, spread)
        if flaws["steady_stripes"].any() or flaws["unsteady_stripes"].any():
            self.find_air_and_axis()

    def require_a_flat_that_fits(self) -> None:
        """Refuse a flat field that is far dimmer than the views, unless air has corrected it."""
        if self.settings.instrument and self.air is not None:
            if not 1 / _MOST_RESCALING < (beam := self.air.mean()) < _MOST_RESCALING:
                raise ScanError(
                    f"air is {beam:.3g} times as bright as the flat field: give the right one "
                    "with --flat"
                )
            return
        transmission = self._sample().transmission()
        measured = np.isfinite(transmission)
        means = np.sum(transmission, axis=0, where=measured) / np.maximum(measured.sum(axis=0), 1)
        if (excess := np.quantile(means, 0.95)) > 2:
            advice = "" if self.settings.instrument else ", or leave out --no-instrument"
            raise ScanError(
                f"the views are up to {excess:.3g} times as bright as the flat field, which is "
                f"too dim for them: give the right one with --flat{advice}"
            )

    def fall_back_on_a_centre(self, overview: Overview | None, factor: int) -> None:
        """With no centre found, take the file's, or the middle if that is likely to do."""
        if self.recorded.center is not None:
            center = to_binned(self.recorded.center, factor)
            if 0 <= center <= self.rays.columns - 1:
                self.rays = self.rays._replace(center=center)
                self.notes.append("the views do not show the centre, so the recorded one is used")
                return
        if {"center", "shifts"} & set(self.settings.fitted):
            return
        if not self.rays.is_cone:
            is_transposed = overview and overview.looks_transposed
            raise ScanError(f"{NO_CENTER}. Or else {TRANSPOSED}" if is_transposed else NO_CENTER)
        self.notes.append(
            "the axis is taken to fall on the detector's middle (--center, --fit center)"
        )

    def find_tilt(self, overview: Overview) -> None:
        """Find the tilt, and with it the centre on the row that a tilted axis is given at."""
        if (found := find_tilt(overview, self.rays)) is None:
            return
        (tilt, center), rays = found, self.rays
        if self.settings.center is not None:
            # One that is given without a tilt is that of the middle of a parallel beam's rows.
            rows = 0 if rays.is_cone else rays.center_row - (rays.rows - 1) / 2
            center = rays.center + math.tan(tilt) * rows
        self.resampling, self.rays = (
            self.resampling._replace(tilt=tilt),
            rays._replace(center=center),
        )
        self.center_is_final = True

    def resample(self, resampling: Resampling) -> None:
        if resampling.is_needed:
            gain_depth, rows = np.zeros(self.scan.dead.shape), self.rays.sample_rows()
            self.scan = resampling.of_sample(self.scan, gain_depth, self.rays, rows)

    def find_center_again(self) -> None:
        if self.is_centred and not self.center_is_final:
            self.rays = self._centred(self.sinogram(), self.rays) or self.rays

    def calibrate(self) -> Spectrum | None:
        """Fit what the settings name: first the shifts, and then the rest together."""
        wanted = set(self.settings.fitted)
        if min(len(self.views), self.rays.columns) < _MIN_SIZE:
            raise ScanError(
                f"fitting {self.settings.fit} takes at least {_MIN_SIZE} views and columns"
            )
        if "shifts" in wanted:
            keep_center = self.settings.center is not None and "center" not in wanted
            shifts, center = fit_shifts(
                self.sinogram(), self.rays, self._widen, keep_center, self.device
            )
            self.rays = self.rays._replace(center=center)
            self.resample(Resampling(shifts=shifts))
            self.resampling = self.resampling._replace(shifts=shifts)
        if not (wanted := wanted - {"shifts"}):
            return None
        depth = self.depth()
        if "hardening" in wanted and not self.rays.is_cone:  # averaging unlike rows would hide it
            densest = int(np.argmax(mean_along(0, depth).sum(axis=1)))
            depth = depth[:, densest : densest + 1]
        sinogram = mean_along(1, depth)
        recorded = self.rays.angles
        self.rays, spectrum = calibrate(sinogram, self.rays, wanted, self._widen, self.device)
        if "angles" in wanted and np.array_equal(self.rays.angles, recorded):
            self.notes.append("no other angles fit clearly better, so the recorded ones are kept")
        return spectrum

    def add_flicker(self) -> None:
        if self.air is None:
            self.notes.append(
                "no air shows at the detector's edges: only the beam's flicker is fitted"
            )
        elif abs(self.air.mean() - 1) > 0.02:
            self.notes.append(f"air transmits {self.air.mean():.3f}: the beam is scaled to match")
        if min(len(self.views), self.rays.columns) >= _MIN_SIZE:
            self.exposure, self.jitter = add_flicker(
                self.sinogram(), self.exposure, self.rays, self._widen, self.device
            )

    def for_all_views(self, values: Floats, blank: Floats) -> list[float]:
        """Put the lit views' values back in the scan's order, among those for blank views."""
        merged = np.array(blank, np.float64)
        merged[self.views] = values
        numbers: list[float] = merged.tolist()
        return numbers
