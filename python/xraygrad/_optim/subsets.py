"""The arrays of ``fit_volume``, and its passes over the views.

``xraygrad_kernels.optim.subsets`` has the method and its terms.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad._core.arguments import REALS, Array, require_array
from xraygrad._core.launch import KernelStep, Launches
from xraygrad._core.workspace import Workspace
from xraygrad._ops.projection.fourier_projector import is_fourier
from xraygrad._ops.projection.geometry import ParallelBeam, ScanGeometry
from xraygrad._ops.projection.operators import backproject, project
from xraygrad._ops.total_variation import total_variation
from xraygrad._util.errors import ContractError, GradientRangeError, NumericalError
from xraygrad_kernels.math.integers import ceil_div, next_coprime
from xraygrad_kernels.optim import subsets as kernels
from xraygrad_kernels.runtime.build import Kernel

Misfit: TypeAlias = Callable[[Array, slice, Array], Array]
Curvature: TypeAlias = Callable[[slice], Array]
OffsetPrior: TypeAlias = Callable[[Array, Array], Array]

#: The most steps between two anchors.
STEPS_PER_SWEEP = 48
_MOMENTUM = 0.95
#: A pass over all views calls the misfit on this many blocks, which bounds its temporary arrays.
_BLOCKS = 16
_MOST_SAMPLED_VOXELS = 2**20
#: No voxel's curvature counts as less than this fraction of the largest. A voxel that no ray
#: crosses would otherwise divide one rounding error by another.
_LEAST_CURVATURE = 1e-3
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Problem(NamedTuple):
    """The arguments of ``fit_volume`` that define the objective."""

    volume: Array
    geometry: ScanGeometry
    misfit: Misfit
    curvature: Curvature
    tv_weight: float
    smoothing: float
    offsets: Array | None
    offset_prior: OffsetPrior | None
    offset_curvature: float


def _views_per_subset(views: int) -> int:
    """Return about 0.8·√views, and at most 21.

    Momentum amplifies a step by up to 1 / (1 - 0.95) = 20. With fewer views in a subset, each
    view's error would be overcorrected, and would grow as streaks. The number is odd, so that no
    two of a subset's views face each other in a whole turn.
    """
    return min(max(2 * int(0.4 * math.sqrt(views)) + 1, 3), 21)


def _subsets(geometry: ScanGeometry) -> list[tuple[slice, ScanGeometry]]:
    """Deal the views into subsets, in an order that keeps successive ones far apart in angle."""
    if is_fourier(geometry):  # Its cost hardly falls with fewer views.
        sizes: dict[str, Any] = {"pixel_size": geometry.pixel_size}
        sizes |= {"voxel_size": geometry.voxel_size, "center": geometry.center}
        geometry = ParallelBeam(geometry.angles, geometry.columns, **sizes)
    count = max(round(geometry._views / _views_per_subset(geometry._views)), 1)
    order = np.argsort(np.argsort(np.arange(count) * _GOLDEN_RATIO % 1))
    return [(views := slice(int(first), None, count), geometry[views]) for first in order]


def _total(name: str, terms: object) -> float:
    """Add up the array that a caller's function returned."""
    return float(require_array(f"the result of {name}", terms, REALS).numpy().sum(dtype=np.float64))


def sample_voxels(volume: Array) -> npt.NDArray[np.float64]:
    """Return all of a small volume's voxels, or some that are spread evenly through it."""
    stride = next_coprime(ceil_div(volume.size, _MOST_SAMPLED_VOXELS), volume.size)
    return volume.contiguous().flatten()[::stride].contiguous().numpy().astype(np.float64)


class SubsetSolver:
    """Keeps four volumes beside the caller's, and one sinogram."""

    def __init__(self, problem: Problem, workspace: Workspace) -> None:
        self._problem, self._workspace = problem, workspace
        volume, views = problem.volume, problem.geometry._views
        self._launches: dict[tuple[Kernel, int], Launches] = {}
        subsets = _subsets(problem.geometry)
        self._subsets = itertools.cycle(subsets)
        self.steps_per_sweep = min(len(subsets), STEPS_PER_SWEEP)

        #: The misfit's derivative for each ray, at the anchor.
        self._sinogram = project(volume, problem.geometry, workspace=workspace)
        self._detector = self._sinogram.shape[1:]
        self._block = max(ceil_div(views, _BLOCKS), ceil_div(views, len(subsets)))
        self._derivatives = self._zeros((self._block, *self._detector))
        self._paths = self._zeros((ceil_div(views, len(subsets)), *self._detector))
        self._sums, self._prior_gradient = (self._zeros(self._detector) for _ in range(2))
        self._lookahead, self._correction, self._anchor_gradient, self._curvature = (
            self._zeros(volume.shape) for _ in range(4)
        )
        self._offsets = self._zeros(self._detector) if problem.offsets is None else problem.offsets
        self._offsets_lookahead = self._zeros(self._detector)
        self._bound_curvature()
        self.stop_momentum()
        self._step_volume(length=0.0, momentum=0.0)  # This raises negative voxels to 0.

    def _zeros(self, shape: tuple[int, ...]) -> Array:
        zeros: Array = wp.zeros(shape, dtype=wp.float32, device=self._workspace.device)
        return zeros

    def _launch(
        self, kernel: Kernel, items: int, work: int, **values: Array | float | None
    ) -> None:
        given = {name: value for name, value in values.items() if value is not None}
        if (kernel, work) not in self._launches:
            step = KernelStep(kernel, items, {name: name for name in given}, work)
            self._launches[kernel, work] = Launches([step], self._workspace.device)
        addresses: dict[str, Any] = {k: getattr(v, "ptr", v) for k, v in given.items()}
        self._workspace._launch(self._launches[kernel, work], addresses, self._workspace._status)

    def _for_each_pixel(self, kernel: Kernel, rays: Array, **values: Array | float | None) -> None:
        pixels = math.prod(self._detector)
        self._launch(kernel, pixels, rays.size, rays=rays, views=len(rays), **values)

    def _apply(self, operator: Any, source: Array, geometry: ScanGeometry, out: Array) -> None:
        operator(source, geometry, out=out, workspace=self._workspace, validate=False)

    def _blocks(self) -> Iterator[tuple[slice, Array]]:
        """Yield adjacent views, each with a place for one value for each of their rays."""
        views = len(self._sinogram)
        for start in range(0, views, self._block):
            stop = min(start + self._block, views)
            yield slice(start, stop), self._derivatives[: stop - start]

    def _collect(self, rays: Array, views: slice, multiplies: bool) -> None:
        sinogram = self._sinogram[views]
        self._for_each_pixel(
            kernels.collect_kernel(),
            rays,
            sinogram=sinogram,
            sums=self._sums,
            multiplies=multiplies,
        )

    def _bound_curvature(self) -> None:
        """Bound the Hessian Aᵀ·C·A by its row sums Aᵀ·C·A·1, where C is the rays' curvature."""
        problem = self._problem
        self._lookahead.fill_(1.0)
        self._apply(project, self._lookahead, problem.geometry, self._sinogram)
        for views, rays in self._blocks():
            given = problem.curvature(views)
            require_array("the result of curvature", given, (wp.float32,), rays.shape)
            wp.copy(rays, given)
            self._collect(rays, views, multiplies=True)
        self._apply(backproject, self._sinogram, problem.geometry, self._curvature)
        by_pixel = self._sums.numpy()
        if not (np.isfinite(by_pixel) & (by_pixel >= 0)).all():
            raise ContractError("the result of curvature must be finite and non-negative")
        largest = float(sample_voxels(self._curvature).max())
        self._least_curvature = _LEAST_CURVATURE * largest or 1.0
        # An offset and the volume can explain the same misfit, so the offset's step is halved.
        by_pixel = 2 * by_pixel + problem.offset_curvature
        self._offsets_curvature = self._zeros(self._detector)
        self._offsets_curvature.assign(np.where(by_pixel > 0, by_pixel, np.inf))

    def stop_momentum(self) -> None:
        wp.copy(self._lookahead, self._problem.volume)
        wp.copy(self._offsets_lookahead, self._offsets)

    def _misfit(self, paths: Array, offsets: Array, views: slice, derivatives: Array) -> Array:
        if self._problem.offsets is not None:
            self._for_each_pixel(kernels.add_offsets_kernel(), paths, offsets=offsets)
        return self._problem.misfit(paths, views, derivatives)

    def measure(self) -> float:
        """Return the loss, and keep the misfit's derivatives for :meth:`anchor`."""
        problem, loss = self._problem, 0.0
        self._apply(project, problem.volume, problem.geometry, self._sinogram)
        self._sums.zero_()
        for views, derivatives in self._blocks():
            terms = self._misfit(self._sinogram[views], self._offsets, views, derivatives)
            self._collect(derivatives, views, multiplies=False)
            loss += _total("misfit", terms)
        if problem.offset_prior is not None:
            loss += _total(
                "offset_prior", problem.offset_prior(self._offsets, self._prior_gradient)
            )
        if problem.tv_weight:
            variation = wp.zeros(1, dtype=wp.float64, device=self._workspace.device)
            options: dict[str, Any] = {"workspace": self._workspace, "validate": False}
            total_variation(problem.volume, smoothing=problem.smoothing, out=variation, **options)
            loss += problem.tv_weight * float(variation.numpy()[0])
        if not math.isfinite(loss):
            raise NumericalError(f"the objective gave a loss of {loss}")
        if not np.isfinite(self._sums.numpy()).all():
            raise GradientRangeError("misfit gave a gradient that is infinite or NaN")
        return loss

    def anchor(self) -> None:
        """Make the point that was last measured the anchor."""
        self._apply(backproject, self._sinogram, self._problem.geometry, self._anchor_gradient)

    def step(self, length: float) -> None:
        """Take one step, on the next subset. ``length`` is the step size, which starts at 1."""
        problem, (views, geometry) = self._problem, next(self._subsets)
        paths, derivatives = (rays[: geometry._views] for rays in (self._paths, self._derivatives))
        self._apply(project, self._lookahead, geometry, paths)
        self._misfit(paths, self._offsets_lookahead, views, derivatives)
        if problem.offset_prior is not None:
            problem.offset_prior(self._offsets_lookahead, self._prior_gradient)
        self._for_each_pixel(
            kernels.correct_kernel(),
            derivatives,
            sinogram=self._sinogram[views.start :],
            view_step=views.step,
            scale=len(self._sinogram) / len(paths),
            sums=self._sums,
            offsets=problem.offsets,
            lookahead=self._offsets_lookahead,
            prior_gradient=self._prior_gradient,
            curvature=self._offsets_curvature,
            length=length,
            momentum=_MOMENTUM,
        )
        self._apply(backproject, derivatives, geometry, self._correction)
        self._step_volume(length, _MOMENTUM)

    def _step_volume(self, length: float, momentum: float) -> None:
        problem = self._problem
        nz, ny, nx = shape = problem.volume.shape
        columns = ceil_div(nz, kernels.SLICES_PER_THREAD) * ny * nx
        # Each difference that a voxel is in adds 2·weight/smoothing to a strict bound. With
        # momentum, steps are stable down to three quarters of that.
        differences = sum(min(side - 1, 2) for side in shape)
        self._launch(
            kernels.step_volume_kernel(),
            columns if self._workspace.device.is_cuda else nz * ny,
            problem.volume.size,
            volume=problem.volume,
            lookahead=self._lookahead,
            correction=self._correction,
            anchor_gradient=self._anchor_gradient,
            curvature=self._curvature,
            nz=nz,
            ny=ny,
            nx=nx,
            least_curvature=self._least_curvature,
            tv_curvature=0.85 * 2 * differences * problem.tv_weight / problem.smoothing,
            tv_weight=problem.tv_weight,
            per_smoothing=1 / problem.smoothing,
            length=length,
            momentum=momentum,
        )
        self._lookahead, self._correction = self._correction, self._lookahead
