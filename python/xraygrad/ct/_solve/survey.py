"""Estimating what all slabs share, from a sample of rows: the centre, the beam and the priors."""

import dataclasses
from typing import Any

import numpy as np
import warp as wp

from xraygrad.ct._preprocess.air import air_transmission
from xraygrad.ct._preprocess.center import center_of
from xraygrad.ct._preprocess.device_scan import DeviceScan, mean_along
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import (
    Bools,
    Floats,
    Indices,
    Scan,
    ScanError,
    StoredRows,
    least_transmission,
)
from xraygrad.ct._settings import Settings
from xraygrad.ct._solve.calibration import calibrate
from xraygrad.ct._solve.flicker import add_flicker
from xraygrad.ct._solve.prior import Prior, choose_prior
from xraygrad.ct._solve.spectrum import Spectrum

#: The fewest views and columns from which the instrument is calibrated.
_MIN_SIZE = 8
#: A view with less than this fraction of the usual signal was taken with no beam.
_BLANK_FRACTION = 0.02


@dataclasses.dataclass(frozen=True)
class Survey:
    """The estimates, as plain numbers that JSON stores exactly."""

    #: The centre of rotation, in binned columns.
    center: float
    #: The beam in each view, relative to the flat field; 0 for a blank view.
    exposure: list[float]
    #: The spread of the pixels' gains about the flat field's.
    gain_error: float
    prior: Prior
    #: The transmission that a reading at or below the dark level counts as.
    least: float
    notes: list[str]
    #: Each view's angle in radians, if the angles were fitted.
    angles: list[float] | None = None
    spectrum: Spectrum | None = None

    def views_to_fit(self, rays: ScanRays) -> tuple[Indices, ScanRays]:
        """Return the views that are not blank, in order of angle, and their calibrated rays."""
        angles = rays.angles if self.angles is None else np.array(self.angles)
        lit = np.flatnonzero(self.exposure)
        views = lit[np.argsort(angles[lit], kind="stable")]
        return views, rays._replace(angles=angles[views], center=self.center)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Survey":
        stored = cls(**fields)
        spectrum = stored.spectrum and Spectrum(*stored.spectrum)
        return dataclasses.replace(stored, prior=Prior(*stored.prior), spectrum=spectrum)


def _views_with_beam(scan: DeviceScan) -> Bools:
    """Mark the views that were not taken with the beam off."""
    signal, _ = scan.signal(np.arange(scan.counts.shape[2]))
    lit: Bools = signal > _BLANK_FRACTION * max(np.quantile(signal, 0.9), 0.0)
    if not lit.any():
        raise ScanError("no view is brighter than the dark field: was the beam off?")
    return lit


def _with_steady_beam(scan: Scan, exposure: Floats) -> Scan:
    """Rescale the counts and the flat field to a constant beam of the same mean intensity."""
    mean = np.float32(exposure.mean())
    scale = (mean / exposure).astype(np.float32)[:, None, None]
    counts = np.maximum(scan.dark + (scan.counts - scan.dark) * scale, 0)
    return scan._replace(counts=counts, flat=scan.dark + (scan.flat - scan.dark) * mean)


def _centred(sinogram: Floats, rays: ScanRays, settings: Settings, notes: list[str]) -> ScanRays:
    """Set the given centre, or find it. A cone or a calibration falls back on the middle."""
    if settings.center is not None:
        return rays._replace(center=settings.center)
    try:
        return rays._replace(center=center_of(sinogram, rays))
    except ScanError:
        if "center" in settings.fitted:
            return rays
        if not rays.is_cone:
            raise
        notes.append("the axis is taken to fall on the detector's middle (--center, --fit center)")
        return rays


def _calibrated(
    scan: DeviceScan,
    exposure: Floats,
    least: float,
    rays: ScanRays,
    settings: Settings,
    widen: float,
) -> tuple[ScanRays, Spectrum | None]:
    if min(len(rays.angles), rays.columns) < _MIN_SIZE:
        raise ScanError(f"fitting {settings.fit} takes at least {_MIN_SIZE} views and columns")
    depth = scan.line_integrals(exposure, least)
    if "hardening" in settings.fitted and not rays.is_cone:  # averaging unlike rows would hide it
        densest = int(np.argmax(mean_along(0, depth).sum(axis=1)))
        depth = depth[:, densest : densest + 1]
    return calibrate(mean_along(1, depth), rays, settings.fitted, widen, scan.device)


def _instrument(
    scan: DeviceScan, least: float, recorded: ScanRays, settings: Settings, notes: list[str]
) -> tuple[Floats, ScanRays, Spectrum | None]:
    """Return each view's exposure, the calibrated rays, and the spectrum if one is fitted."""
    exposure: Floats = np.ones(len(recorded.angles))
    spectrum = None
    uncorrected = mean_along(1, scan.line_integrals(exposure, least))
    air = air_transmission(scan, uncorrected)
    widen = 1.5 if air is None else 1.0
    if settings.instrument and air is not None:
        exposure = air
    sinogram = uncorrected + np.log(exposure)[:, None]
    rays = _centred(sinogram, recorded, settings, notes)
    if settings.fit:
        rays, spectrum = _calibrated(scan, exposure, least, rays, settings, widen)
    if not settings.instrument:
        return exposure, rays, spectrum
    if air is None:
        notes.append("no air shows at the detector's edges: only the beam's flicker is fitted")
    elif abs(air.mean() - 1) > 0.02:
        notes.append(f"air transmits {air.mean():.3f}: the beam is scaled to match")
    if min(sinogram.shape) >= _MIN_SIZE:
        exposure = add_flicker(sinogram, exposure, rays, widen, scan.device)
    if not settings.fit:
        rays = _centred(uncorrected + np.log(exposure)[:, None], recorded, settings, [])
    return exposure, rays, spectrum


def _gain_error(mean_view: Floats, dead: Bools) -> float:
    """Estimate the gains' spread from second differences along the mean view, which is smooth."""
    differences = np.abs(np.diff(np.where(dead, np.nan, mean_view), 2))
    differences = differences[np.isfinite(differences)]
    return float(np.median(differences) / 0.6745 / np.sqrt(6)) if differences.size else 0.0


def survey(
    stored: StoredRows, recorded: ScanRays, settings: Settings, factor: int, device: wp.Device
) -> Survey:
    """Estimate the centre of rotation, each view's exposure and the regularisation."""
    scan = DeviceScan(stored, np.arange(len(recorded.angles)), factor, device)
    sample = scan.sample(recorded.angles)
    sample._require_beam()
    lit, notes = _views_with_beam(scan), []
    rays = recorded._replace(angles=recorded.angles[lit])
    if not lit.all():
        notes.append(f"blank views masked: {np.sum(~lit)}")
        scan = DeviceScan(stored, np.flatnonzero(lit), factor, device)
        sample = scan.sample(rays.angles)
    brightest = np.quantile(np.nan_to_num(sample.transmission()), 0.98, axis=(1, 2))
    scan.mask_outliers(np.maximum(brightest, 1), choose_prior(sample, rays.columns).dispersion)
    sample = scan.sample(rays.angles)
    least = least_transmission(sample.transmission())
    exposure, angles = lit.astype(np.float64), recorded.angles.copy()
    exposure[lit], rays, spectrum = _instrument(scan, least, rays, settings, notes)
    angles[lit] = rays.angles
    prior = choose_prior(_with_steady_beam(sample, exposure[lit]), rays.columns)
    gain_error = _gain_error(mean_along(0, scan.line_integrals(exposure[lit], least)), scan.dead)
    return Survey(
        rays.center, exposure.tolist(), gain_error, prior, least, notes,
        angles.tolist() if "angles" in settings.fitted else None, spectrum,
    )  # fmt: skip
