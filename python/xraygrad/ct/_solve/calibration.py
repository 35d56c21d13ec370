"""Calibrating the geometry and the spectrum, jointly with one coarse slice."""

import math
from collections.abc import Collection

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._preprocess.binning import from_binned
from xraygrad.ct._preprocess.device_scan import Array
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats, ScanError
from xraygrad.ct._solve.coarse_slice import CoarseSlice, coarse_slice
from xraygrad.ct._solve.count_model import CountModel
from xraygrad.ct._solve.spectrum import Spectrum
from xraygrad_kernels.ct.calibration import attenuations, softmax
from xraygrad_kernels.math.integers import ceil_div

#: The most columns at each stage of a calibration.
_STAGES = (48, 96, 192, 512)
#: The standard deviation of the prior on each angle, about its recorded value.
_ANGLE_ERROR = math.radians(1)
#: A fit ends once five iterations together lower the loss by less than this fraction.
_TOLERANCE = 2e-5
_ITERATIONS = 60
#: Fitted angles are kept only if each explains this many times a ray's share of the misfit (an
#: F-test). An angle that only follows the noise explains one share, and the voxel grid adds to it.
_BETTER_ANGLES = 2.5
_FIRST_SPECTRUM = Spectrum([0.45, 0.45, 0.1], [0.8, 1.1, 2.0])


def _minimize(model: CountModel, coarse: CoarseSlice, depth: Array) -> float:
    """Fit the slice and the model's other unknowns, and return the mean squared residual."""
    scan, prior, losses = coarse.scan, coarse.prior, list[float]()
    # The background keeps the rate positive in deep shadow.
    model.add_loss(
        1 / prior.dispersion, xg.transmission_nll, depth, model.array(scan.counts), 1.0,
        background=1e-9, mask=model.array(scan.mask, wp.bool),
    )  # fmt: skip
    model.add_loss(prior.weight, xg.total_variation, coarse.volume, smoothing=prior.smoothing)

    def stop_once_settled(iteration: int, loss: float) -> None:
        losses.append(loss)
        if len(losses) > 5 and losses[-6] - loss < _TOLERANCE * loss:
            raise StopIteration

    xg.minimize(
        model, [coarse.volume, *model.unknowns], lower=[0.0, *(None for _ in model.unknowns)],
        max_iterations=_ITERATIONS, callback=stop_once_settled, workspace=model.workspace,
    )  # fmt: skip
    model()  # the last evaluation may have been of a trial step that the line search rejected
    return float(np.average((depth.numpy() - coarse.depth) ** 2, weights=scan.counts))


def _step_unit(effect: Floats, unknowns: int = 1) -> float:
    """Choose a parameter's unit, so that it is conditioned like a smooth change of the volume.

    ``effect`` is the derivative of the line integrals, which ``unknowns`` parameters share.
    """
    return 0.3 * math.sqrt(unknowns / max(float(np.mean(effect**2)), 1e-30))


def _fit_scanner(
    model: CountModel,
    coarse: CoarseSlice,
    recorded: Floats,
    spectrum: Spectrum | None,
    wanted: Collection[str],
) -> tuple[dict[str, Floats], float]:
    """Fit the centre or the angles if they are wanted, and any spectrum. Add the misfit."""
    depth, rays, volume = coarse.depth, coarse.rays, coarse.volume
    per_column, arrays = np.gradient(depth, axis=-1), {}
    if "center" in wanted:
        arrays["center"] = model.unknown([rays.center], _step_unit(per_column))
    if "angles" in wanted:
        unit = _step_unit(per_column * rays.columns / 6, len(depth))
        arrays["angles"] = angles = model.unknown(rays.angles, unit)
        model.add_loss(
            0.5 / _ANGLE_ERROR**2, xg.mse, angles, model.array(recorded), reduction="sum"
        )
    volume.requires_grad = True
    predicted = model.apply(xg.project, volume, rays.geometry(volume.shape[-1], **arrays))
    if spectrum is not None:
        typical = max(float(np.sum(depth**2) / (np.sum(np.abs(depth)) + 1e-30)), 1e-3)
        # A change common to all energies mostly cancels, so the spectrum takes longer steps.
        unit = 10 * _step_unit(depth)
        excess = model.unknown(typical * np.array(spectrum.mu), typical * unit)
        weights = model.launch(softmax, 3, model.unknown(np.log(spectrum.weights), unit))
        mu = model.launch(attenuations, 3, weights, excess, typical)
        arrays |= {"weights": weights, "mu": mu}
        predicted = model.apply(xg.transmit_spectral, predicted, weights, mu, logged=True)
    misfit = _minimize(model, coarse, predicted)
    return {name: array.numpy().astype(np.float64) for name, array in arrays.items()}, misfit


def calibrate(
    sinogram: Floats, rays: ScanRays, wanted: Collection[str], widen: float, device: wp.Device
) -> tuple[ScanRays, Spectrum | None]:
    """Fit the ``wanted`` ones of ``center``, ``angles`` and ``hardening``, from coarse to fine."""
    recorded, spectrum = rays.angles, _FIRST_SPECTRUM if "hardening" in wanted else None
    *coarser, finest = sorted({ceil_div(rays.columns, most) for most in _STAGES}, reverse=True)
    # The angles are fitted last, as on a coarse grid they would absorb the discretisation error.
    early = set(wanted) - {"angles"}
    stages = [*((factor, early) for factor in coarser if early), (finest, early)]
    if "angles" in wanted:
        stages.append((finest, set(wanted)))
    misfit = math.inf
    for factor, free in stages:
        model = CountModel(xg.Workspace(device))
        coarse = coarse_slice(sinogram, rays, factor, widen, spectrum, model.workspace)
        before, (found, misfit) = misfit, _fit_scanner(model, coarse, recorded, spectrum, free)
        if "angles" in free and (before - misfit) * coarse.rays.columns < _BETTER_ANGLES * misfit:
            break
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
