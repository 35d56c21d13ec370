"""Fitting a volume to the counts, together with the pixels' gains and the views' exposures."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._scan import Floats, Scan
from xraygrad.ct._solve.count_model import Array, CountModel
from xraygrad.ct._solve.prior import Prior

#: Adds to a model the steps from a volume to its optical depths.
ForwardModel: TypeAlias = Callable[[CountModel, Array], Array]
Callback: TypeAlias = Callable[[int, float], object] | None
#: A fit ends once five iterations together lower the loss by less than this fraction.
_TOLERANCE = 2e-5
_NEIGHBOURS = 16


class Multipliers(NamedTuple):
    """Gains or exposures. Each is exp(−depth), with a Huber prior that holds the depth near 0."""

    depth: Floats
    #: The prior's curvature; None holds the multipliers fixed.
    stiffness: float | None = None
    #: The size at which the Huber prior turns from quadratic to linear.
    delta: float = 1.0
    #: The curvature of a second prior, on the mean of every few neighbours.
    local: float = 0.0


class Fitted(NamedTuple):
    """The unknowns at the end of a fit."""

    volume: Floats
    gain: Floats
    exposure: Floats
    #: The line integrals that the volume predicts.
    depth: Floats
    fit: xg.MinimizeResult


def _minimize(
    objective: Callable[[], Any],
    unknowns: list[Array],
    iterations: int,
    callback: Callback,
    workspace: xg.Workspace,
) -> xg.MinimizeResult:
    """Minimise with the first unknown non-negative, until the loss stops falling."""
    losses: list[float] = []

    def settled() -> bool:
        return len(losses) > 5 and losses[-6] - losses[-1] < _TOLERANCE * losses[-1]

    def watch(iteration: int, loss: float) -> None:
        if callback is not None:
            callback(iteration, loss)
        losses.append(loss)
        if settled():
            raise StopIteration

    lower = [0.0, *(None for _ in unknowns[1:])]
    fit = xg.minimize(
        objective, unknowns, lower=lower, max_iterations=iterations, callback=watch,
        workspace=workspace,
    )  # fmt: skip
    if settled():
        return dataclasses.replace(fit, converged=True, message="the loss has settled")
    return fit


def _add_huber_prior(model: CountModel, weight: float, x: Array, delta: float) -> None:
    zeros = model.array(np.zeros(x.shape))
    model.add_loss(weight, xg.huber, x, zeros, delta=delta, reduction="sum")


def _scaled(model: CountModel, nominal: Floats, factor: Multipliers) -> tuple[Array, Array]:
    """Return nominal · exp(−x), and x, which is an unknown unless it is held fixed."""
    x = model.array(factor.depth, fitted=factor.stiffness is not None)
    if factor.stiffness is None:
        return model.array(nominal * np.exp(-factor.depth)), x
    model.unknowns.append(x)
    _add_huber_prior(model, factor.stiffness, x, factor.delta)
    if factor.local:  # backprojection onto wide voxels sums neighbouring pixels
        rows, columns = x.shape
        wide = xg.ParallelBeam([0.0], columns, voxel_size=(1, 1, _NEIGHBOURS))
        shape = (rows, 1, columns // _NEIGHBOURS + 2)
        sums = model.apply(xg.backproject, x.reshape((1, rows, columns)), wide, shape=shape)
        _add_huber_prior(model, factor.local / _NEIGHBOURS, sums, delta=_NEIGHBOURS)
    return model.apply(xg.transmit, x, model.array(nominal), allow_negative=True).counts, x


def fit_counts(
    scan: Scan,
    forward: ForwardModel,
    volume: Array,
    gain: Multipliers,
    exposure: Multipliers,
    prior: Prior,
    iterations: int,
    callback: Callback,
    workspace: xg.Workspace,
) -> Fitted:
    """Fit the volume, gains and exposures by Poisson likelihood with total variation."""
    model, volume.requires_grad = CountModel(workspace), True
    counts, mask = model.array(scan.counts), model.array(scan.mask, wp.bool)
    # The floor keeps the rate positive in deep shadow.
    dark = model.array(np.where(scan.dead, 1, np.maximum(scan.dark, 1e-9 * scan.flat)))

    # region book:fit
    n0, by_pixel = _scaled(model, np.where(scan.dead, 0, scan.flat - scan.dark), gain)
    drift, by_view = _scaled(model, np.ones(len(scan.angles)), exposure)
    depth = forward(model, volume)  # project, then transmit_spectral if there is a spectrum
    model.add_loss(
        1 / prior.dispersion,
        xg.transmission_nll, depth, counts, n0, exposure=drift, background=dark, mask=mask,
    )  # fmt: skip
    model.add_loss(prior.weight, xg.total_variation, volume, smoothing=prior.smoothing)
    fit = _minimize(model, [volume, *model.unknowns], iterations, callback, workspace)
    # endregion book:fit

    model()  # the last evaluation may have been of a trial step that the line search rejected
    gains, exposures = (np.exp(-x.numpy()) for x in (by_pixel, by_view))
    return Fitted(to_host(volume), gains, exposures, to_host(depth), fit)


def to_host(array: Array) -> Floats:
    """Copy an array to NumPy, in memory that does not keep its gradient alive."""
    values: Floats = array.numpy()
    return values.copy() if array.device == "cpu" else values
