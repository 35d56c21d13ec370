"""Line integrals through a volume, and their transpose."""

from collections.abc import Sequence
from operator import itemgetter

import warp as wp

from xraygrad._arguments import Array, Shape, require_count, require_some, require_three_axes
from xraygrad._call import operator
from xraygrad._errors import ContractError
from xraygrad._geometry import ParallelBeam
from xraygrad._projector import Projector
from xraygrad._recipe import CONDITIONED, Layout, Recipe, Scan, gradient_name, no_result
from xraygrad._validation import finite_scan
from xraygrad._workspace import Workspace
from xraygrad_kernels.status import Flag

_AXES = {"volume": "(slices, ny, nx)", "projections": "(views, rows, columns)"}
_GUARANTEE = CONDITIONED._replace(
    error_bound="32·u times the sum of the terms' sizes, with ray positions rounded to float32"
)


class _LinearMap:
    """``project`` or ``backproject``, by its input's name. Each is the other's VJP."""

    def __init__(
        self,
        name: str,
        source: Array,
        geometry: ParallelBeam,
        volume_shape: Shape | None,
        workspace: Workspace | None,
    ) -> None:
        assert workspace is not None  # the call protocol always passes one
        if not isinstance(geometry, ParallelBeam):
            raise ContractError(f"geometry must be a ParallelBeam, not {type(geometry).__name__}")
        self._name, self._forward, self._workspace = name, name == "volume", workspace
        self._source = require_three_axes(name, source, _AXES[name])
        self._projector = projector = Projector(geometry, volume_shape or source.shape, workspace)
        shapes = (projector.volume_shape, projector.projection_shape)
        self._shape = shapes[self._forward]
        if source.shape != shapes[not self._forward]:
            raise ContractError(
                f"projections has shape {source.shape}, but the geometry and a volume of shape "
                f"{shapes[0]} give {shapes[1]}, as (views, rows, columns) with one row per slice"
            )
        self._live = {k: a for k, a in projector.constants.items() if a is getattr(geometry, k)}

    def _scans(self, **arrays: Array) -> list[Scan]:
        return [
            finite_scan(name, array, self._workspace)
            for name, array in (arrays | self._live).items()
        ]

    def apply(self, out: Array | None) -> Recipe[Array]:
        if out is not None:
            require_three_axes("out", out, shape=self._shape)
        projector, forward, gradient = self._projector, self._forward, gradient_name(self._name)
        reason = "the geometry's {0} has a .grad, but only {1} can get a gradient: pass a constant"
        return Recipe(
            "float32/out/parallel",
            projector.steps(forward, self._name, "out"),
            {"out": Layout(self._shape, wp.float32)},
            itemgetter("out"),
            self._scans(**{self._name: self._source}),
            (self._name,),
            lambda active: projector.steps(not forward, "seed", gradient, Flag.GRADIENT, add=True),
            {name: (False, reason.format(name, self._name)) for name in self._live},
            projector.constants,
            _GUARANTEE,
        )

    def vjp(self, seed: Array | None, grad: Array | None) -> Recipe[None]:
        gradient, shape = gradient_name(self._name), self._source.shape
        require_some("seed", seed=seed)
        require_some("gradient", **{gradient: grad})
        require_three_axes(gradient, grad, shape=shape)
        return Recipe(
            f"float32/{gradient}/parallel",
            self._projector.steps(not self._forward, "seed", gradient, Flag.GRADIENT),
            {gradient: Layout(shape, wp.float32)},
            no_result,
            self._scans(seed=require_three_axes("seed", seed, shape=self._shape)),
            constants=self._projector.constants,
            guarantee=_GUARANTEE,
        )


def _volume_shape(shape: Sequence[int] | None, name: str, volume: Array | None) -> Shape:
    if shape is None:
        require_some("size for the volume", **{"shape": shape, name: volume})
        return tuple(require_three_axes(name, volume, _AXES["volume"]).shape)
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise ContractError(f"shape must be {_AXES['volume']}, not {shape!r}")
    return tuple(require_count("shape", length) for length in shape)


@operator()
def project(
    volume: Array,
    geometry: ParallelBeam,
    *,
    out: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Recipe[Array]:
    """Line integrals, (views, rows, columns), of a float32 volume, (slices, ny, nx).

    They are in the unit of the geometry's sizes. See :doc:`/projection`.
    """
    return _LinearMap("volume", volume, geometry, None, workspace).apply(out)


@operator(vjp_of=project)
def project_vjp(
    volume: Array,
    geometry: ParallelBeam,
    *,
    seed: Array | None = None,
    out_grad_volume: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> Recipe[None]:
    """The VJP of :func:`project`: the seed, backprojected. See :doc:`/projection`."""
    return _LinearMap("volume", volume, geometry, None, workspace).vjp(seed, out_grad_volume)


@operator()
def backproject(
    projections: Array,
    geometry: ParallelBeam,
    *,
    shape: Sequence[int] | None = None,
    out: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Recipe[Array]:
    """The exact transpose of :func:`project`, with no filter. See :doc:`/projection`.

    Give the volume's ``shape``, (slices, ny, nx), or ``out``.
    """
    volume_shape = _volume_shape(shape, "out", out)
    return _LinearMap("projections", projections, geometry, volume_shape, workspace).apply(out)


@operator(vjp_of=backproject)
def backproject_vjp(
    projections: Array,
    geometry: ParallelBeam,
    *,
    shape: Sequence[int] | None = None,
    seed: Array | None = None,
    out_grad_projections: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> Recipe[None]:
    """The VJP of :func:`backproject`: the seed, projected. See :doc:`/projection`."""
    require_some("seed", seed=seed)
    volume_shape = _volume_shape(shape, "seed", seed)
    linear = _LinearMap("projections", projections, geometry, volume_shape, workspace)
    return linear.vjp(seed, out_grad_projections)
