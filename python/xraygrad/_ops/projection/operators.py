"""The X-ray transform of a volume, and its adjoint."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import warp as wp

from xraygrad._core.arguments import (
    MAX_SIZE,
    REALS,
    Array,
    ArrayType,
    Shape,
    require_array,
    require_count,
)
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.inputs import Input, match_shape
from xraygrad._core.operator import Arguments, Gradients, Operator, Output, gradient_name
from xraygrad._core.steps import Step
from xraygrad._core.validation import DomainCheck
from xraygrad._core.workspace import Workspace
from xraygrad._ops.projection.geometry import DOMAINS, ParallelBeam, ScanGeometry
from xraygrad._ops.projection.ray_projector import RayProjector
from xraygrad._ops.projection.slice_projector import SliceProjector
from xraygrad._util.errors import ContractError
from xraygrad_kernels.projection.geometry_gradients import GRADIENTS_PER_VIEW
from xraygrad_kernels.projection.placement import PARAMETERS
from xraygrad_kernels.projection.stacks import bordered
from xraygrad_kernels.runtime.domains import FINITE
from xraygrad_kernels.runtime.status import Flag

#: Positions along an axis are float32, which resolves 1/16 of a voxel at this length.
_MAX_AXIS = 2**20
_VOLUME = Input("(slices, ny, nx)", differentiable=True)
#: The arrays that place the rays. A geometry has checked the shapes of its own.
_PLACEMENT = {
    name: Input(
        "(6,) or (views, 6)" if name == "pose" else "",
        REALS,
        DOMAINS.get(name, FINITE),
        differentiable=True,
        optional=True,
    )
    for name in PARAMETERS
}


def _projections_shape(geometry: ScanGeometry, volume: Shape, by_slice: bool) -> Shape:
    """Return the shape of a volume's projections, unless the two are too large to index."""
    slices, ny, nx = volume
    rows = slices if geometry._rows is None else geometry._rows
    views, _, columns = projections = geometry._views, rows, geometry.columns
    planes = bordered(ny) * bordered(nx), bordered(views) * bordered(columns)
    largest = max(math.prod(volume), math.prod(projections), *planes, GRADIENTS_PER_VIEW * views)
    axes = (ny, nx, columns) if by_slice else (*volume, rows, columns)
    if largest > MAX_SIZE or max(axes) > _MAX_AXIS:
        raise ContractError(
            f"a volume of shape {volume} with projections of shape {projections} is "
            "over 2^31 - 1 elements or 2^20 along an axis: work on a part at a time"
        )
    return projections


class _XrayTransform(Operator):
    """What projection and backprojection share. Each is the other's adjoint, and so its VJP."""

    float_types = (wp.float32,)
    error_bound = "32·u times the sum of the terms' sizes, with ray positions rounded to float32"

    @classmethod
    def unpack(cls, arguments: dict[str, Any], workspace: Workspace) -> dict[str, Any]:
        """The Warp arrays that a geometry holds are inputs, like the pose."""
        geometry = arguments["geometry"]
        if not isinstance(geometry, ScanGeometry):
            raise ContractError(
                "geometry must be a ParallelBeam, ConeBeam or ConeVectors, not "
                + type(geometry).__name__
            )
        return arguments | geometry._arrays

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        geometry = arguments["geometry"]
        super().__init__(arguments, workspace, views=geometry._views)
        self._parallel = isinstance(geometry, ParallelBeam)
        by_slice = self._parallel and "pose" not in arguments
        self.volume_shape = self.find_volume_shape()
        self.projections_shape = _projections_shape(geometry, self.volume_shape, by_slice)
        self.constants = {
            name: np.array(value, np.float64, ndmin=1)
            for name, value in geometry._values.items()
            if name not in self.arrays
        }
        placement = {name: ArrayType(v.shape, wp.float64) for name, v in self.constants.items()}
        placement |= {name: array for name, array in self.arrays.items() if name in PARAMETERS}
        setting = geometry, self.volume_shape, self.projections_shape, placement, self.device
        #: It handles any rays, and gives every gradient in their placement.
        self.rays = RayProjector(*setting)
        self.projector = SliceProjector(*setting) if by_slice else self.rays

    @abstractmethod
    def find_volume_shape(self) -> Shape:
        """Return (slices, ny, nx)."""

    def domain_checks(self, arrays: Mapping[str, ArrayType]) -> list[DomainCheck]:
        checks = super().domain_checks(arrays)
        return [*checks, self.rays.view_check()] if self.projector is self.rays else checks

    def variant(self, selected: Sequence[str]) -> str:
        return f"{super().variant(selected)}/{'parallel' if self._parallel else 'cone'}"


class Project(_XrayTransform):
    inputs = {"volume": _VOLUME, **_PLACEMENT}
    linear_in = "volume"

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        self.outputs = {"out": Output(self.projections_shape, self.dtype)}

    def find_volume_shape(self) -> Shape:
        return self.arrays["volume"].shape

    def forward(self) -> list[Step]:
        return self.projector.project("volume", "out", Flag.NONE, accumulate=False)

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        steps = self.rays.placement_gradients("volume", "seed", gradients, accumulate)
        if "volume" not in gradients:
            return steps
        target = gradient_name("volume")
        return self.projector.backproject("seed", target, Flag.GRADIENT, accumulate) + steps


class Backproject(_XrayTransform):
    inputs = {"projections": Input("(views, rows, columns)", differentiable=True), **_PLACEMENT}
    linear_in = "projections"

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        self.outputs = {"out": Output(self.volume_shape, self.dtype)}
        if (given := self.arrays["projections"].shape) != self.projections_shape:
            raise ContractError(
                f"projections has shape {given}, but the geometry and a volume of shape "
                f"{self.volume_shape} give {self.projections_shape}, as (views, rows, columns)"
                + (" with one row per slice" if self._parallel else "")
            )

    def find_volume_shape(self) -> Shape:
        if (shape := self.arguments.get("shape")) is not None:
            if not isinstance(shape, Sequence) or len(shape) != 3:
                raise ContractError(f"shape must be (slices, ny, nx), not {shape!r}")
            return tuple(require_count("shape", length) for length in shape)
        name = "seed" if "seed" in self.arguments else "out"
        if name not in self.arguments:
            raise ContractError("no size for the volume was given: pass shape or out")
        shape = require_array(name, self.arguments[name]).shape
        match_shape(name, shape, _VOLUME.shapes, {}, {})
        return shape

    def forward(self) -> list[Step]:
        return self.projector.backproject("projections", "out", Flag.NONE, accumulate=False)

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        steps = self.rays.placement_gradients("seed", "projections", gradients, accumulate)
        if "projections" not in gradients:
            return steps
        target = gradient_name("projections")
        return self.projector.project("seed", target, Flag.GRADIENT, accumulate) + steps


@operator(Project)
def project(
    volume: Array,
    geometry: ScanGeometry,
    *,
    pose: Array | None = None,
    out: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Integrate a volume along every ray of a geometry (the X-ray transform).

    Each detector pixel gets L = ∫ μ ds along its ray, by Joseph's interpolation. For one slice, the
    result is its sinogram. :func:`backproject` is the exact adjoint. It is differentiable in the
    volume, the pose and every Warp array that the geometry holds. See :doc:`/projection`.

    Args:
        volume: Attenuation per unit of the geometry's length. float32, (slices, ny, nx).
        geometry: A :class:`ParallelBeam`, :class:`ConeBeam` or :class:`ConeVectors`, which says
            where the rays run.
        pose: Turns the volume about its middle and then shifts it: a rotation vector in radians and
            a shift in the geometry's unit of length, each as (x, y, z). float32 or float64, (6,),
            or (views, 6) for a volume that moves.
        out: Receives the result. It is allocated if it is left out.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        Line integrals, which have no unit. float32, (views, rows, columns). A parallel beam has one
        row for each slice.

    References:
        P. M. Joseph, IEEE Trans. Med. Imaging 1 (1982) 192.
    """
    return call(project, locals())


@vjp_of(project)
def project_vjp(
    volume: Array,
    geometry: ScanGeometry,
    *,
    pose: Array | None = None,
    seed: Array | None = None,
    out_grad_volume: Array | None = None,
    out_grad_vectors: Array | None = None,
    out_grad_angles: Array | None = None,
    out_grad_center: Array | None = None,
    out_grad_center_row: Array | None = None,
    out_grad_source_to_axis: Array | None = None,
    out_grad_source_to_detector: Array | None = None,
    out_grad_pose: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`project`.

    Projection is linear in the volume, so the gradient there is the backprojection of the seed. The
    gradient in a value p that places the rays is Σ seed·∂L/∂p over all rays, where L is the ray's
    line integral. It overwrites those of the gradients' arrays that are given. See
    :doc:`/projection`.

    Args:
        volume: Attenuation per unit of the geometry's length. float32, (slices, ny, nx).
        geometry: A :class:`ParallelBeam`, :class:`ConeBeam` or :class:`ConeVectors`, which says
            where the rays run.
        pose: Turns the volume about its middle and then shifts it: a rotation vector in radians and
            a shift in the geometry's unit of length, each as (x, y, z). float32 or float64, (6,),
            or (views, 6) for a volume that moves.
        seed: The gradient in the result, whose shape and dtype it has: line integrals, which have
            no unit. float32, (views, rows, columns). A parallel beam has one row for each slice.
        out_grad_volume: Receives the gradient in ``volume``. It has that input's shape and dtype.
        out_grad_vectors: Receives the gradient in ``vectors``. The geometry must hold that as a
            Warp array, whose shape and dtype this has.
        out_grad_angles: Receives the gradient in ``angles``. The geometry must hold that as a Warp
            array, whose shape and dtype this has.
        out_grad_center: Receives the gradient in ``center``. The geometry must hold that as a Warp
            array, whose shape and dtype this has.
        out_grad_center_row: Receives the gradient in ``center_row``. The geometry must hold that as
            a Warp array, whose shape and dtype this has.
        out_grad_source_to_axis: Receives the gradient in ``source_to_axis``. The geometry must hold
            that as a Warp array, whose shape and dtype this has.
        out_grad_source_to_detector: Receives the gradient in ``source_to_detector``. The geometry
            must hold that as a Warp array, whose shape and dtype this has.
        out_grad_pose: Receives the gradient in ``pose``. It has that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(project_vjp, locals())


@operator(Backproject)
def backproject(
    projections: Array,
    geometry: ScanGeometry,
    *,
    shape: Sequence[int] | None = None,
    pose: Array | None = None,
    out: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Spread projections back along their rays: the exact adjoint of :func:`project`.

    If projection is the matrix A, this computes Aᵀ·projections. It applies no filter, so it does
    not invert the projection. It is differentiable in the projections, the pose and every Warp
    array that the geometry holds. See :doc:`/projection`.

    Args:
        projections: One value for each ray, in any unit. float32, (views, rows, columns).
        geometry: A :class:`ParallelBeam`, :class:`ConeBeam` or :class:`ConeVectors`, which says
            where the rays run.
        shape: The volume's (slices, ny, nx). It may be left out if an array of that shape is given.
        pose: Turns the volume about its middle and then shifts it: a rotation vector in radians and
            a shift in the geometry's unit of length, each as (x, y, z). float32 or float64, (6,),
            or (views, 6) for a volume that moves.
        out: Receives the result. It is allocated if it is left out.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        A volume, in the projections' unit times the geometry's unit of length. float32, (slices,
        ny, nx).
    """
    return call(backproject, locals())


@vjp_of(backproject)
def backproject_vjp(
    projections: Array,
    geometry: ScanGeometry,
    *,
    shape: Sequence[int] | None = None,
    pose: Array | None = None,
    seed: Array | None = None,
    out_grad_projections: Array | None = None,
    out_grad_vectors: Array | None = None,
    out_grad_angles: Array | None = None,
    out_grad_center: Array | None = None,
    out_grad_center_row: Array | None = None,
    out_grad_source_to_axis: Array | None = None,
    out_grad_source_to_detector: Array | None = None,
    out_grad_pose: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`backproject`.

    Backprojection is linear in the projections, so the gradient there is the projection of the
    seed. The gradient in a value p that places the rays is Σ projections·∂L/∂p over all rays, where
    L is the seed's line integral. It overwrites those of the gradients' arrays that are given. See
    :doc:`/projection`.

    Args:
        projections: One value for each ray, in any unit. float32, (views, rows, columns).
        geometry: A :class:`ParallelBeam`, :class:`ConeBeam` or :class:`ConeVectors`, which says
            where the rays run.
        shape: The volume's (slices, ny, nx). It may be left out if an array of that shape is given.
        pose: Turns the volume about its middle and then shifts it: a rotation vector in radians and
            a shift in the geometry's unit of length, each as (x, y, z). float32 or float64, (6,),
            or (views, 6) for a volume that moves.
        seed: The gradient in the result, whose shape and dtype it has: a volume, in the
            projections' unit times the geometry's unit of length. float32, (slices, ny, nx).
        out_grad_projections: Receives the gradient in ``projections``. It has that input's shape
            and dtype.
        out_grad_vectors: Receives the gradient in ``vectors``. The geometry must hold that as a
            Warp array, whose shape and dtype this has.
        out_grad_angles: Receives the gradient in ``angles``. The geometry must hold that as a Warp
            array, whose shape and dtype this has.
        out_grad_center: Receives the gradient in ``center``. The geometry must hold that as a Warp
            array, whose shape and dtype this has.
        out_grad_center_row: Receives the gradient in ``center_row``. The geometry must hold that as
            a Warp array, whose shape and dtype this has.
        out_grad_source_to_axis: Receives the gradient in ``source_to_axis``. The geometry must hold
            that as a Warp array, whose shape and dtype this has.
        out_grad_source_to_detector: Receives the gradient in ``source_to_detector``. The geometry
            must hold that as a Warp array, whose shape and dtype this has.
        out_grad_pose: Receives the gradient in ``pose``. It has that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(backproject_vjp, locals())
