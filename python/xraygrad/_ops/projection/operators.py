"""Line integrals through a volume, and their transpose."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import warp as wp

from xraygrad._core.arguments import (
    MAX_SIZE,
    REALS,
    Array,
    Shape,
    given,
    require_array,
    require_count,
    require_some,
    require_three_axes,
)
from xraygrad._core.pair import operator_pair
from xraygrad._core.recipe import CONDITIONED, Layout, Recipe, Step, gradient_name, no_result
from xraygrad._core.validation import finite_scan
from xraygrad._core.workspace import Workspace
from xraygrad._ops.projection.geometry import DOMAINS, Geometry, ParallelBeam
from xraygrad._ops.projection.ray_projector import RayProjector
from xraygrad._ops.projection.slice_projector import SliceProjector
from xraygrad._util.errors import ContractError
from xraygrad_kernels.projection.geometry_gradients import GRADIENTS_PER_VIEW
from xraygrad_kernels.projection.placement import PARAMETERS
from xraygrad_kernels.projection.stacks import bordered
from xraygrad_kernels.runtime.domains import FINITE
from xraygrad_kernels.runtime.status import Flag

_AXES = {"volume": "(slices, ny, nx)", "projections": "(views, rows, columns)"}
#: Positions along an axis are float32, which resolves 1/16 of a voxel at this length.
_MAX_AXIS = 2**20
_GUARANTEE = CONDITIONED._replace(
    error_bound="32·u times the sum of the terms' sizes, with ray positions rounded to float32"
)


def _volume_shape(shape: Sequence[int] | None, name: str, volume: Array | None) -> Shape:
    if shape is None:
        require_some("size for the volume", **{"shape": shape, name: volume})
        return tuple(require_three_axes(name, volume, _AXES["volume"]).shape)
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise ContractError(f"shape must be {_AXES['volume']}, not {shape!r}")
    return tuple(require_count("shape", length) for length in shape)


def _shapes(geometry: Geometry, volume: Shape, by_slice: bool) -> tuple[Shape, Shape]:
    """The volume's and the projections'."""
    slices, ny, nx = volume
    rows = slices if geometry._rows is None else geometry._rows
    views, _, columns = projections = geometry._views, rows, geometry.columns
    planes = (
        bordered(ny) * bordered(nx),
        bordered(views) * bordered(columns),
        GRADIENTS_PER_VIEW * views,
    )
    axes = (ny, nx, columns) if by_slice else (*volume, rows, columns)
    if max(math.prod(volume), math.prod(projections), *planes) > MAX_SIZE or max(axes) > _MAX_AXIS:
        raise ContractError(
            f"a volume of shape {volume} with projections of shape {projections} is "
            "over 2^31 - 1 elements or 2^20 along an axis: work on a part at a time"
        )
    return volume, projections


def _on_device(name: str, value: Any, workspace: Workspace) -> Array:
    device = workspace.device
    if not isinstance(value, wp.array):
        host = np.array(value, dtype=np.float64, ndmin=1)
        value = workspace._lasting(lambda: wp.array(host, dtype=wp.float64, device=device))
    elif value.device != device:
        raise ContractError(
            f"the geometry's {name} is on device {value.device}, but this call runs on {device}"
        )
    return value


def _require_pose(pose: object, views: int) -> None:
    if (shape := require_array("pose", pose, REALS).shape) not in ((6,), (views, 6)):
        raise ContractError(
            f"pose has shape {shape}, and must have shape (6,) or ({views}, 6): a rotation vector "
            "in radians and then a shift, for all views or for each"
        )


class _LinearMap:
    """``project`` or ``backproject``, by its input's name. Each is the other's VJP."""

    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        geometry, posed = values["geometry"], given(pose=values["pose"])
        if not isinstance(geometry, Geometry):
            raise ContractError(
                "geometry must be a ParallelBeam, ConeBeam or ConeVectors, not "
                + type(geometry).__name__
            )
        self._name, self._forward = name, name == "volume"
        self._workspace = workspace = values["workspace"]
        source = require_three_axes(name, values[name], _AXES[name])
        other = "seed" if "seed" in values else "out"
        volume = (
            source.shape if self._forward else _volume_shape(values["shape"], other, values[other])
        )
        parallel = isinstance(geometry, ParallelBeam)
        shapes = _shapes(geometry, volume, by_slice=parallel and not posed)
        self._shape = shapes[self._forward]
        if source.shape != shapes[not self._forward]:
            raise ContractError(
                f"projections has shape {source.shape}, but the geometry and a volume of shape "
                f"{shapes[0]} give {shapes[1]}, as (views, rows, columns)"
                + " with one row per slice"
                * parallel
            )
        for pose in posed.values():
            _require_pose(pose, shapes[1][0])
        constants = {k: _on_device(k, value, workspace) for k, value in geometry._values.items()}
        self._shared: dict[str, Any] = {"constants": constants, "guarantee": _GUARANTEE}
        inputs = {name: source} | geometry._arrays | posed
        self._inputs = {k: Layout(array.shape, array.dtype) for k, array in inputs.items()}
        self._rays = RayProjector(geometry, shapes, constants | posed, workspace)
        self._pair: RayProjector | SliceProjector = self._rays
        self._scans = [
            finite_scan(k, array, workspace, DOMAINS.get(k, FINITE)) for k, array in inputs.items()
        ]
        if isinstance(geometry, ParallelBeam) and not posed:
            self._pair = SliceProjector(geometry, shapes, constants, workspace.device.is_cuda)
        else:
            self._scans.append(self._rays.scan())
        self._kind = "parallel" if parallel else "cone"

    def _adjoint(self, wanted: Collection[str], add: bool) -> list[Step]:
        name, steps = self._name, []
        if name in wanted:
            target = gradient_name(name)
            steps += self._pair.steps(not self._forward, "seed", target, Flag.GRADIENT, add)
        if placing := [k for k in wanted if k != name]:
            volume, projections = (name, "seed") if self._forward else ("seed", name)
            steps += self._rays.gradients(volume, projections, placing, add)
        return steps

    def apply(self, out: Array | None) -> Recipe[Array]:
        if out is not None:
            require_three_axes("out", out, shape=self._shape)
        return Recipe(
            f"float32/out/{self._kind}",
            self._pair.steps(self._forward, self._name, "out", Flag.NONE, False),
            {"out": Layout(self._shape, wp.float32)},
            itemgetter("out"),
            self._scans,
            tuple(self._inputs),
            functools.partial(self._adjoint, add=True),
            **self._shared,
        )

    def vjp(self, values: Mapping[str, Any]) -> Recipe[None]:
        require_some("seed", seed=values["seed"])
        seed = require_three_axes("seed", values["seed"], shape=self._shape)
        wanted = [k for k in (self._name, *PARAMETERS) if values[gradient_name(k)] is not None]
        require_some(
            "gradient",
            **{gradient_name(k): values[gradient_name(k)] for k in (*self._inputs, *wanted)},
        )
        writes = {}
        for name in wanted:
            gradient = gradient_name(name)
            if (like := self._inputs.get(name)) is None:
                raise ContractError(f"{gradient} needs {name} to be given, and as a Warp array")
            require_array(gradient, values[gradient], (like.dtype,), like.shape)
            writes[gradient] = like
        unread = wanted == [self._name]  # a linear map's VJP does not depend on its input
        return Recipe(
            f"float32/{'+'.join(writes)}/{self._kind}",
            self._adjoint(wanted, add=False),
            writes,
            no_result,
            [finite_scan("seed", seed, self._workspace), *self._scans[unread:]],
            **self._shared,
        )


def _pair(name: str, source: str, options: Mapping[str, None], doc: str) -> tuple[Any, Any]:
    def write(values: Mapping[str, Any]) -> Recipe[Any]:
        linear = _LinearMap(source, values)
        return linear.vjp(values) if "seed" in values else linear.apply(values["out"])

    return operator_pair(
        name, write, (source, "geometry"), {**options, "pose": None}, (source, *PARAMETERS),
        doc, "projection", __name__, one_pass=False,
    )  # fmt: skip


project, project_vjp = _pair(
    "project",
    "volume",
    {},
    """Line integrals, (views, rows, columns), of a float32 volume, (slices, ny, nx).

    They are in the unit of the geometry's sizes, and differentiable in the volume, the pose and
    every Warp array that the geometry holds. See :doc:`/projection`.

    Args:
        geometry: A :class:`ParallelBeam`, :class:`ConeBeam` or :class:`ConeVectors`.
        pose: Turns the volume about its middle, then shifts it: a rotation vector in radians and
            a shift, each as (x, y, z). Of shape (6,), or (views, 6) for a volume that moves.
    """,
)
backproject, backproject_vjp = _pair(
    "backproject",
    "projections",
    {"shape": None},
    """The exact transpose of :func:`project`, with no filter. See :doc:`/projection`.

    Give the volume's ``shape``, (slices, ny, nx), or ``out``.
    """,
)
