"""Calibrating the beam's flicker, the geometry and the spectrum, jointly with one coarse slice."""

import functools
import math
from collections.abc import Collection

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._preprocess.binning import from_binned
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats, Scan, ScanError
from xraygrad.ct._solve.count_model import Array, CountModel, Spectrum, optical_depths
from xraygrad.ct._solve.fbp import filtered_backprojection
from xraygrad.ct._solve.fit import Fitted, ForwardModel, Multipliers, fit_counts
from xraygrad.ct._solve.prior import choose_prior
from xraygrad_kernels.ct.calibration import attenuations, softmax
from xraygrad_kernels.math.integers import ceil_div

_FLICKER_COLUMNS = 128
#: The most columns at each stage of a calibration.
_STAGES = (48, 96, 192, 512)
#: The standard deviation of the prior on each angle, about its recorded value.
_ANGLE_ERROR = math.radians(1)
_FIRST_SPECTRUM = Spectrum([0.45, 0.45, 0.1], [0.8, 1.1, 2.0])


class _CoarseSlice:
    """A sinogram with binned columns, and a grid ``widen`` times as wide as its field of view."""

    def __init__(self, sinogram: Floats, rays: ScanRays, factor: int, widen: float) -> None:
        self.rays = rays = rays.central_row(factor)
        kept = sinogram[:, : rays.columns * factor]
        self.depth = kept.reshape(len(kept), 1, rays.columns, factor).mean(axis=-1)
        flat = np.ones((1, rays.columns))
        self._scan = Scan._unchecked(np.exp(-self.depth), rays.angles, flat, None, (), None)
        self.prior = choose_prior(self._scan)
        self._size = round(2 * widen * max(rays.center + 1, rays.columns - rays.center))

    def fit(
        self, forward: ForwardModel, spectrum: Spectrum | None, flicker: bool, device: wp.Device
    ) -> Fitted:
        views, workspace = len(self.depth), xg.Workspace(device)
        paths = spectrum.paths(self.depth) if spectrum else self.depth.astype(np.float32)
        start = filtered_backprojection(
            paths, self.rays, np.ones(views, bool), self._size, workspace
        )
        gain = Multipliers(np.zeros((1, self.rays.columns)))
        exposure = Multipliers(np.zeros(views), stiffness=1.0 if flicker else None)
        steps = 30 if flicker else 60
        return fit_counts(
            self._scan, forward, start, gain, exposure, self.prior, steps, None, workspace
        )


def fit_flicker(sinogram: Floats, rays: ScanRays, widen: float, device: wp.Device) -> Floats:
    """Fit each view's exposure, relative to the sinogram's present normalisation."""
    coarse = _CoarseSlice(sinogram, rays, ceil_div(rays.columns, _FLICKER_COLUMNS), widen)
    forward = functools.partial(optical_depths, rays=coarse.rays, spectrum=None)
    return coarse.fit(forward, None, True, device).exposure.astype(np.float64)


def _step_unit(effect: Floats, unknowns: int = 1) -> float:
    """Choose a parameter's unit, so that it is conditioned like a smooth change of the volume.

    ``effect`` is the derivative of the line integrals, which ``unknowns`` parameters share.
    """
    return 0.3 * math.sqrt(unknowns / max(float(np.mean(effect**2)), 1e-30))


class _Unknowns:
    """A forward model in which the centre, the angles or the spectrum are unknowns."""

    def __init__(
        self,
        coarse: _CoarseSlice,
        recorded: Floats,
        spectrum: Spectrum | None,
        wanted: Collection[str],
    ) -> None:
        self._coarse, self._recorded = coarse, recorded
        self._spectrum, self._wanted = spectrum, wanted
        self.arrays: dict[str, Array] = {}

    def __call__(self, model: CountModel, volume: Array) -> Array:
        depth, rays, arrays = self._coarse.depth, self._coarse.rays, self.arrays
        per_column = np.gradient(depth, axis=-1)
        if "center" in self._wanted:
            arrays["center"] = model.unknown([rays.center], _step_unit(per_column))
        if "angles" in self._wanted:
            unit = _step_unit(per_column * rays.columns / 6, len(depth))
            arrays["angles"] = angles = model.unknown(rays.angles, unit)
            recorded = model.array(self._recorded)
            model.add_loss(0.5 / _ANGLE_ERROR**2, xg.mse, angles, recorded, reduction="sum")
        paths = model.apply(xg.project, volume, rays.geometry(**arrays))
        if self._spectrum is None:
            return paths
        weights, mu = self._spectrum
        typical = max(float(np.sum(depth**2) / (np.sum(np.abs(depth)) + 1e-30)), 1e-3)
        # A change common to all energies mostly cancels, so the spectrum takes longer steps.
        unit = 10 * _step_unit(depth)
        excess = model.unknown(typical * np.array(mu), typical * unit)
        arrays["weights"] = model.launch(softmax, 3, model.unknown(np.log(weights), unit))
        arrays["mu"] = model.launch(attenuations, 3, arrays["weights"], excess, typical)
        return model.apply(
            xg.transmit_spectral, paths, arrays["weights"], arrays["mu"], logged=True
        )


def calibrate(
    sinogram: Floats, rays: ScanRays, wanted: Collection[str], widen: float, device: wp.Device
) -> tuple[ScanRays, Spectrum | None]:
    """Fit the ``wanted`` ones of ``center``, ``angles`` and ``hardening``, from coarse to fine."""
    recorded, spectrum = rays.angles, _FIRST_SPECTRUM if "hardening" in wanted else None
    *coarser, finest = sorted({ceil_div(rays.columns, most) for most in _STAGES}, reverse=True)
    # The angles are fitted last, as on a coarse grid they would absorb the discretisation error.
    early = set(wanted) - {"angles"}
    for factor, free in [*((k, early) for k in coarser if early), (finest, set(wanted))]:
        coarse = _CoarseSlice(sinogram, rays, factor, widen)
        unknowns = _Unknowns(coarse, recorded, spectrum, free)
        coarse.fit(unknowns, spectrum, False, device)
        found = {name: a.numpy().astype(np.float64) for name, a in unknowns.arrays.items()}
        if "center" in found:
            rays = rays._replace(center=from_binned(float(found["center"][0]), factor))
        if "angles" in found:  # a shift common to all angles would only rotate the volume
            rays = rays._replace(angles=found["angles"] - np.mean(found["angles"] - recorded))
        if spectrum:
            weights, mu = np.maximum(found["weights"], 1e-6), np.maximum(found["mu"], 0.02)
            spectrum = Spectrum(weights.tolist(), mu.tolist())
    if not 0 <= rays.center <= rays.columns - 1:
        raise ScanError(
            "the fitted centre has left the detector: give a better start with --center"
        )
    return rays, spectrum
