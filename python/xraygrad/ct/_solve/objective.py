"""Fitting a volume and the pixels' gains to the counts, by Poisson likelihood with total variation.

The objective is the likelihood divided by the counts' dispersion, plus the priors. The solver is
given it times the dispersion, so that the likelihood's gradient needs no scaling.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import warp as wp
from numpy.lib.stride_tricks import sliding_window_view

import xraygrad as xg
from xraygrad.ct._preprocess.device_scan import Array, DeviceScan, launch
from xraygrad.ct._scan import Bools, Floats
from xraygrad.ct._settings import Settings
from xraygrad.ct._solve.estimates import Survey
from xraygrad_kernels.ct import objective as kernels

Callback: TypeAlias = Callable[[int, float], object] | None
#: A volume that is nearly all air has stopped changing once its voxels move by this fraction of
#: the smoothing, which is a hundredth of the scan's mean attenuation.
_LEAST_CHANGE = 0.1


class GainPrior(NamedTuple):
    """Holds each pixel's -log(gain) near 0, and the mean of every few neighbours more tightly.

    It also holds each within a few times the gains' spread of its first estimate. With a weaker
    prior, the gains would absorb real features that are centred on the axis.
    """

    #: The first estimates, to which the solver adds its offsets.
    start: Array
    #: The pixels near a round feature, whose offsets are held at 0 as tightly as the local means.
    held: Array
    #: The curvature of a Huber loss on each, and the size at which that turns linear.
    stiffness: float
    delta: float
    #: The curvature of a squared loss on the local means.
    local: float

    @classmethod
    def of(cls, scan: DeviceScan, start: Floats, is_feature: Bools, survey: Survey) -> "GainPrior":
        (dispersion, pull, _), spread = survey.prior, survey.gain_spread
        stiffness = pull / spread + 1 / spread**2
        held = sliding_window_view(np.pad(is_feature, ((0, 0), (2, 2))), 5, axis=1).any(axis=-1)
        arrays = scan.array(start), scan.array(held, wp.bool)
        return cls(*arrays, dispersion * stiffness, 2 * spread, dispersion * 2 * pull**2)

    def __call__(self, offsets: Array, out_grad: Array) -> Array:
        terms: Array = wp.empty_like(offsets)
        launch(kernels.gain_prior, offsets.shape, offsets, *self, out_grad, terms)
        return terms


class Likelihood:
    """The Poisson negative log-likelihood of any views' counts, given their rays' paths."""

    def __init__(
        self,
        scan: DeviceScan,
        exposure: Floats,
        gain_depth: Floats,
        survey: Survey,
        workspace: xg.Workspace,
    ) -> None:
        self._scan, self._exposure = scan, scan.array(exposure)
        self._options: dict[str, Any] = {"workspace": workspace, "validate": False}
        beam, dark = scan.beam.numpy(), scan.dark.numpy()
        self._n0 = scan.array(beam * np.exp(-gain_depth))
        # The floor keeps the rate positive in deep shadow.
        self._dark = scan.array(np.where(scan.dead, 1, np.maximum(dark, 1e-9 * (beam + dark))))
        self._spectrum = survey.spectrum and [scan.array(values) for values in survey.spectrum]
        #: The most by which a line integral grows with its path.
        self._slope = float(np.dot(*survey.spectrum)) if survey.spectrum else 1.0
        self._loss = scan.array([0], wp.float64)
        self._counts = self._mask = scan.array([])

    def _poisson(self, depth: Array, views: slice, out_grad: Array) -> Array:
        if len(self._counts) < len(depth):
            self._counts = wp.empty_like(depth)
            self._mask = wp.empty(depth.shape, dtype=wp.bool, device=depth.device)
        counts, mask = self._counts[: len(depth)], self._mask[: len(depth)]
        launch(kernels.split_mask, depth.shape, self._scan.counts[views], counts, mask)
        return xg.transmission_nll(
            depth, counts, self._n0, exposure=self._exposure[views].contiguous(),
            background=self._dark, mask=mask, out=self._loss, out_grad_L=out_grad, **self._options,
        )  # fmt: skip

    def __call__(self, paths: Array, views: slice, out_grad: Array) -> Array:
        if self._spectrum is None:
            return self._poisson(paths, views, out_grad)
        # This is an approximation: a gain acts after the spectrum, but the solver adds its offsets
        # to the paths. They are small, as the gains' first estimates are already part of n0.
        weights, mu = self._spectrum
        options: dict[str, Any] = {"logged": True, **self._options}
        depth, seed = xg.transmit_spectral(paths, weights, mu, **options), wp.empty_like(paths)
        loss = self._poisson(depth, views, seed)
        xg.transmit_spectral_vjp(paths, weights, mu, seed=seed, out_grad_paths=out_grad, **options)
        return loss

    def curvature(self, views: slice) -> Array:
        counts = self._scan.counts[views]
        result: Array = wp.empty_like(counts)
        launch(
            kernels.likelihood_curvature, counts.shape, counts, self._dark, self._slope**2, result
        )
        return result


def fit_counts(
    volume: Array,
    kept: tuple[slice, ...],
    geometry: Any,
    likelihood: Likelihood,
    gain_prior: GainPrior | None,
    survey: Survey,
    settings: Settings,
    callback: Callback,
    workspace: xg.Workspace,
) -> tuple[xg.MinimizeResult, "Array | None"]:
    """Fit the volume in place, until the voxels that will be kept have stopped changing.

    Returns the result, and any change in each pixel's -log(gain).
    """
    dispersion, weight, smoothing = survey.prior
    gains: dict[str, Any] = {}
    if gain_prior is not None:
        gains["offsets"], gains["offset_prior"] = wp.zeros_like(gain_prior.start), gain_prior
        gains["offset_curvature"] = 2 * (gain_prior.stiffness + gain_prior.local)

    def report(iteration: int, loss: float) -> None:
        if callback is not None:
            callback(iteration, loss / dispersion)

    # region book:fit
    fit = xg.fit_volume(
        volume,
        geometry,
        likelihood,  # transmit_spectral if there is a spectrum, then transmission_nll
        likelihood.curvature,
        tv_weight=dispersion * settings.tv * weight,
        smoothing=smoothing,
        max_iterations=settings.iterations,
        atol=_LEAST_CHANGE * smoothing,
        watched_slices=kept,
        callback=report,
        workspace=workspace,
        **gains,
    )
    # endregion book:fit
    losses = [loss / dispersion for loss in fit.losses]
    return dataclasses.replace(fit, losses=losses), gains.get("offsets")
