"""What holds for a whole scan, settled from a sample of its rows before any slice is fitted."""

import dataclasses
from typing import Any

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._air import air_transmission
from xraygrad.ct._binning import to_binned
from xraygrad.ct._center import center_of
from xraygrad.ct._fbp import Filtered
from xraygrad.ct._fit import Factor, fit_counts
from xraygrad.ct._prior import Prior, choose_prior
from xraygrad.ct._scan import Bools, Floats, Indices, Scan
from xraygrad.ct._settings import Settings
from xraygrad.ct._sinograms import mean_sinogram, over_views

_ROWS, _COARSE_COLUMNS, _ITERATIONS = 16, 128, 30
#: A view with less than this share of the usual signal was taken with no beam.
_BLANK = 0.02
#: The degree of a polynomial in the angle that counts as a slow change.
_SLOW = 10


@dataclasses.dataclass(frozen=True)
class Survey:
    """Plain numbers, so that JSON stores them exactly."""

    #: In binned columns.
    center: float
    #: The beam in each view, relative to the flat field; 0 for a blank view.
    exposure: list[float]
    #: The spread of the pixels' gains about the flat field's.
    gain_error: float
    prior: Prior
    #: The least transmission that a line integral is taken from.
    least: float
    notes: list[str]

    @property
    def beam(self) -> Floats:
        """The exposures as an array."""
        return np.array(self.exposure, np.float32)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Survey":
        return dataclasses.replace(cls(**fields), prior=Prior(*fields["prior"]))


def sample_rows(rows: int) -> Indices:
    """Rows spread evenly over a scan."""
    count = min(rows, _ROWS)
    return ((np.arange(count) + 0.5) * rows / count).astype(int)


def _lit(scan: Scan) -> Bools:
    """The views that have a beam."""
    signal = np.where(scan.mask, scan.counts - scan.dark, 0).sum(axis=(1, 2), dtype=np.float64)
    return signal > _BLANK * max(np.quantile(signal, 0.9), 0.0)


def explicable(scan: Scan, exposure: Floats, dispersion: float) -> Scan:
    """Without views of no exposure, or readings that no beam explains, such as a direct hit."""
    mask, beam = np.empty_like(scan.mask), scan.flat - scan.dark

    def fill(views: slice) -> Any:
        open_beam = beam * exposure[views, None, None]
        noise = np.sqrt(dispersion * np.maximum(open_beam + scan.dark, dispersion))
        usable = scan.mask[views] & (exposure[views, None, None] > 0)
        mask[views] = usable & (scan.counts[views] <= scan.dark + 2 * open_beam + 8 * noise)
        return (usable ^ mask[views]).sum(axis=(0, 2))

    flaws = scan._flaws.copy()
    flaws[-1] = sum(over_views(fill, scan.shape))
    return scan._replace(mask=mask, _flaws=flaws)


def _steadied(scan: Scan, exposure: Floats) -> Scan:
    """The scan as a steady beam of the same mean strength would have given it, flat and all."""
    mean = np.float32(exposure.mean())
    scale = (mean / exposure).astype(np.float32)[:, None, None]
    counts = np.maximum(scan.dark + (scan.counts - scan.dark) * scale, 0)
    return scan._replace(counts=counts, flat=scan.dark + (scan.flat - scan.dark) * mean)


def _drift(
    sinogram: Floats, angles: Floats, center: float, widen: float, workspace: xg.Workspace
) -> Floats:
    """Each view's exposure, fitted together with one coarse slice."""
    views, columns = sinogram.shape
    factor = -(-columns // _COARSE_COLUMNS)
    width = columns // factor
    depth = sinogram[:, : width * factor].reshape(views, 1, width, factor).mean(axis=-1)
    coarse = Scan._unchecked(np.exp(-depth), angles, np.ones((1, width)), None, (), None)
    center, prior = to_binned(center, factor), choose_prior(coarse)
    size = round(2 * widen * max(center + 1, width - center))
    start = Filtered(depth.astype(np.float32), angles, np.ones(views, bool), center, size)
    gain, exposure = Factor(np.zeros((1, width))), Factor(np.zeros(views), stiffness=1.0)
    geometry, volume = xg.ParallelBeam(angles, width, center=center), start.backproject(workspace)
    fitted = fit_counts(
        coarse, geometry, volume, gain, exposure, prior, _ITERATIONS, None, workspace
    )
    return fitted.exposure.astype(np.float64)


def _exposure(scan: Scan, center: float | None, device: wp.Device) -> tuple[Floats, list[str]]:
    """Air gives the beam's slow course, or else the flat field does. A fit finds the rest."""
    sinogram = mean_sinogram(scan)
    air = air_transmission(scan, sinogram)
    exposure = np.ones(len(sinogram)) if air is None else air
    level = exposure.mean()
    if len(sinogram) >= 8 and sinogram.shape[1] >= 8:
        sinogram = sinogram + np.log(exposure)[:, None]
        center = center_of(sinogram, scan.angles) if center is None else center
        widen = 1.5 if air is None else 1.0
        drift = np.log(_drift(sinogram, scan.angles, center, widen, xg.Workspace(device)))
        # To the fit, a slow change may as well be matter that turns in and out of view.
        turns = np.interp(scan.angles, (scan.angles.min(), scan.angles.max()), (-1, 1))
        slow = np.polynomial.legendre.legvander(turns, _SLOW)
        drift -= slow @ np.linalg.lstsq(slow, drift, rcond=None)[0]
        exposure = exposure * np.exp(drift)
    notes = []
    if air is None:
        notes.append("no air shows at the detector's edges: only the beam's flicker is fitted")
    elif abs(level - 1) > 0.02:
        notes.append(f"air transmits {level:.3f}: the beam is scaled to match")
    return exposure * (level / exposure.mean()), notes


def _gain_error(depth: Floats, mask: Bools) -> float:
    """From second differences along the rows of the mean view, in which the object is smooth."""
    seen = mask.any(axis=0)
    totals = np.where(mask, depth, 0).sum(axis=0, dtype=np.float64)
    bends = np.abs(np.diff(np.where(seen, totals / np.maximum(mask.sum(axis=0), 1), np.nan), 2))
    bends = bends[np.isfinite(bends)]
    return float(np.median(bends) / 0.6745 / np.sqrt(6)) if bends.size else 0.0


def survey(sample: Scan, settings: Settings, device: wp.Device) -> Survey:
    """Settle the axis, the beam and the priors."""
    sample._require_beam()
    lit = _lit(sample)
    notes = [] if lit.all() else [f"blank views masked: {np.sum(~lit)}"]
    scan = sample._replace(
        counts=sample.counts[lit], mask=sample.mask[lit], angles=sample.angles[lit]
    )
    brightest = np.quantile(np.nan_to_num(scan.transmission()), 0.98, axis=(1, 2))
    scan = explicable(scan, np.maximum(brightest, 1), choose_prior(scan).dispersion)
    exposure = lit.astype(np.float64)
    if settings.instrument:
        exposure[lit], remarks = _exposure(scan, settings.center, device)
        scan, notes = _steadied(scan, exposure[lit]), notes + remarks
    center = settings.center
    center = center_of(mean_sinogram(scan), scan.angles) if center is None else center
    prior, depth = choose_prior(scan), scan.line_integrals()
    least = float(np.exp(-np.nanmax(depth)))
    return Survey(center, exposure.tolist(), _gain_error(depth, scan.mask), prior, least, notes)
