"""Fitting a volume to projections in few passes: the checks, the sweeps, and when to stop."""

import math
from collections.abc import Callable

import numpy as np
import warp as wp

from xraygrad._core.arguments import (
    Array,
    find_overlap,
    require_array,
    require_count,
    require_number,
    span,
)
from xraygrad._core.workspace import Workspace
from xraygrad._ops.projection.geometry import ScanGeometry
from xraygrad._optim.minimize import MinimizeResult
from xraygrad._optim.objective import taking_turn
from xraygrad._optim.subsets import STEPS_PER_SWEEP, Problem, SubsetSolver, sample_voxels
from xraygrad._util.errors import ContractError
from xraygrad_kernels.runtime.domains import NON_NEGATIVE, POSITIVE

#: A rise of the loss by less than this fraction may be float32's rounding.
_ROUNDING = 1e-6


def _require_problem(problem: Problem) -> dict[str, Array]:
    """Refuse arguments that define no objective. Return the unknowns by name."""
    volume, geometry = require_array("volume", problem.volume, (wp.float32,)), problem.geometry
    if volume.ndim != 3 or not volume.size:
        raise ContractError(f"volume has shape {volume.shape}, and must be (slices, ny, nx)")
    if not isinstance(geometry, ScanGeometry):
        raise ContractError(
            "geometry must be a ParallelBeam, ConeBeam, ConeVectors or Rays, not "
            + type(geometry).__name__
        )
    if geometry._arrays:
        raise ContractError(
            f"{next(iter(geometry._arrays))} is a Warp array, but fit_volume holds the geometry "
            "fixed: make it from host numbers, or fit it with minimize"
        )
    detector = (len(volume) if geometry._rows is None else geometry._rows, geometry.columns)
    if not geometry._views * math.prod(detector):
        raise ContractError("the geometry has no rays, so there is nothing to fit")
    functions = {"misfit": problem.misfit, "curvature": problem.curvature}
    if problem.offset_prior is not None:
        functions["offset_prior"] = problem.offset_prior
    for name, function in functions.items():
        if not callable(function):
            raise ContractError(f"{name} must be a function, not {type(function).__name__}")
    unknowns = {"volume": volume}
    if problem.offsets is not None:
        unknowns["offsets"] = require_array("offsets", problem.offsets, (wp.float32,), detector)
    elif problem.offset_prior is not None:
        raise ContractError("offset_prior was given without offsets")
    if clash := find_overlap({name: span(array) for name, array in unknowns.items()}, unknowns):
        raise ContractError("{} overlaps {}: give it memory of its own".format(*clash))
    return unknowns


def _watched_part(volume: Array, watched: slice | tuple[slice, ...] | None) -> Array:
    if watched is None:
        return volume
    parts = watched if isinstance(watched, tuple) and 0 < len(watched) <= 3 else (watched,)
    box = []
    for part, length, name in zip(parts, volume.shape, ("slices", "rows", "columns"), strict=False):
        chosen = range(length)[part] if isinstance(part, slice) else range(0)
        if not chosen or chosen.step != 1:
            raise ContractError(
                f"watched_slices={watched!r} must be a slice with no step, "
                f"which takes some of the volume's {length} {name}"
            )
        box.append(slice(chosen.start, chosen.stop))
    return volume[tuple(box)]


def _root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.mean(values**2))


def _sweep_until_settled(
    solver: SubsetSolver,
    watched: Array,
    losses: list[float],
    limit: int,
    rtol: float,
    atol: float,
    callback: Callable[[int, float], object] | None,
) -> tuple[bool, str]:
    """Add each pass's loss to the list. Return whether the fit converged, and why it stopped."""
    length, before = 1.0, sample_voxels(watched)
    while len(losses) <= limit:
        solver.anchor()
        for _ in range(solver.steps_per_sweep):
            solver.step(length)
        loss, after = solver.measure(), sample_voxels(watched)
        # A sweep of fewer or shorter steps moves the volume less, however far it has yet to go.
        effort = length * solver.steps_per_sweep / STEPS_PER_SWEEP
        change = _root_mean_square(after - before) / effort
        if loss - losses[-1] > _ROUNDING * abs(loss):
            # The momentum has overshot, or the subsets' noise is building up.
            solver.stop_momentum()
            length /= 2
        # That was two passes, of which the second only measured the loss.
        for _ in range(min(2, limit + 1 - len(losses))):
            losses.append(loss)
            try:
                if callback is not None:
                    callback(len(losses) - 1, loss)
            except StopIteration:
                return False, "stopped by the callback"
        if change <= max(rtol * _root_mean_square(after), atol):
            return True, "the volume has stopped changing"
        before = after
    return False, f"reached max_iterations={limit}"


def fit_volume(
    volume: Array,
    geometry: ScanGeometry,
    misfit: Callable[[Array, slice, Array], Array],
    curvature: Callable[[slice], Array],
    *,
    tv_weight: float = 0.0,
    smoothing: float | None = None,
    offsets: Array | None = None,
    offset_prior: Callable[[Array, Array], Array] | None = None,
    offset_curvature: float = 0.0,
    max_iterations: int = 100,
    rtol: float = 0.005,
    atol: float = 0.0,
    watched_slices: slice | tuple[slice, ...] | None = None,
    callback: Callable[[int, float], object] | None = None,
    workspace: Workspace | None = None,
) -> MinimizeResult:
    """Fit a non-negative volume to its projections in place, in few passes and little memory.

    It minimises ``misfit(project(volume) + offsets) + tv_weight * total_variation(volume) +
    offset_prior(offsets)``, by steps on small subsets of the views, with variance reduction (SVRG),
    momentum and a diagonal preconditioner. See :doc:`/fitting-a-volume`.

    Args:
        volume: The start, such as :func:`fbp` gives, and the result. Attenuation per unit of the
            geometry's length, float32 (slices, ny, nx).
        geometry: Where the rays run. It is made from host numbers, with views in order of angle.
        misfit: Called as ``misfit(L, views, out_grad)``, where ``L`` has the line integrals of the
            views in the slice ``views``, as (views, rows, columns). It writes each ray's derivative
            to ``out_grad``, and returns an array whose sum is those rays' loss.
        curvature: Called as ``curvature(views)``. It returns each ray's second derivative near the
            solution, or more, as float32. For :func:`transmission_nll` the counts will do.
        tv_weight: The weight of :func:`total_variation`; 0 for none.
        smoothing: Its smoothing, in the volume's unit and above 0. It is needed if there is a
            weight. A smaller one takes more passes.
        offsets: More unknowns, which are fitted in place too: a number for each detector pixel,
            which is added to its line integral in every view. float32 (rows, columns).
        offset_prior: Called as ``offset_prior(offsets, out_grad)``, and works as ``misfit`` does.
        offset_curvature: A bound on the eigenvalues of that prior's Hessian.
        max_iterations: The most passes to make. A pass is a projection and a backprojection of at
            most all views. Two more come first, for the preconditioner and the first gradient.
        rtol: The fit ends when 48 steps change the volume by less than this fraction (in L2).
        atol: It also ends when they change its voxels by less than this (root mean square).
        watched_slices: The slices to which ``rtol`` and ``atol`` apply; all by default. Leave out
            any that will be dropped, as slices that few rays cross are slow to settle. A tuple of
            slices also chooses their rows and columns.
        callback: Called as ``callback(iteration, loss)`` for each pass. It may raise
            ``StopIteration`` to end the run.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.

    Returns:
        The loss at the start and after each pass, and why the fit stopped.

    Raises:
        ContractError: An argument is wrong.
        NumericalError: The loss or its gradient is infinite or NaN.

    References:
        R. Johnson and T. Zhang, Adv. Neural Inf. Process. Syst. 26 (2013) 315.
    """
    tv_weight = require_number("tv_weight", tv_weight, NON_NEGATIVE)
    if smoothing is None and tv_weight:
        raise ContractError("tv_weight needs a smoothing, such as 1% of a typical voxel's value")
    problem = Problem(
        volume,
        geometry,
        misfit,
        curvature,
        tv_weight,
        require_number("smoothing", 1.0 if smoothing is None else smoothing, POSITIVE),
        offsets,
        offset_prior,
        require_number("offset_curvature", offset_curvature, NON_NEGATIVE),
    )
    limit = require_count("max_iterations", max_iterations)
    rtol = require_number("rtol", rtol, NON_NEGATIVE)
    atol = require_number("atol", atol, NON_NEGATIVE)
    unknowns, watched = _require_problem(problem), _watched_part(volume, watched_slices)
    with taking_turn("fit_volume", unknowns, workspace) as chosen:
        solver = SubsetSolver(problem, chosen)
        losses = [solver.measure()]
        converged, message = _sweep_until_settled(
            solver, watched, losses, limit, rtol, atol, callback
        )
    return MinimizeResult(losses, len(losses) - 1, converged, message)
