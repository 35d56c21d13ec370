"""The X-ray transform of a volume, and its adjoint."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import warp as wp

from xraygrad._core.arguments import (
    MAX_SIZE,
    REALS,
    Array,
    ArrayType,
    Shape,
    listing,
)
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.inputs import Input
from xraygrad._core.operator import (
    Arguments,
    ArrayLibrary,
    Gradients,
    Operator,
    Output,
    gradient_name,
    tangent_name,
)
from xraygrad._core.steps import HEADER, Step
from xraygrad._core.validation import DomainCheck
from xraygrad._core.workspace import Workspace
from xraygrad._ops.projection.fan_projector import FanProjector
from xraygrad._ops.projection.fourier_projector import FFT_ERROR_BOUND, FourierProjector, is_fourier
from xraygrad._ops.projection.geometry import ParallelBeam, Rays, ScanGeometry
from xraygrad._ops.projection.geometry_values import DOMAINS
from xraygrad._ops.projection.listed_projector import ListedRayProjector
from xraygrad._ops.projection.marching import Batch
from xraygrad._ops.projection.ray_projector import RayProjector
from xraygrad._ops.projection.shapes import (
    PROJECTIONS,
    VOLUME,
    projections_shape,
    require_projections,
    result_volume_shape,
    too_large,
)
from xraygrad._ops.projection.slice_projector import SliceProjector
from xraygrad._util.errors import ContractError
from xraygrad_kernels.projection.placement import PARAMETERS
from xraygrad_kernels.runtime.domains import FINITE
from xraygrad_kernels.runtime.status import Flag

_SHAPES = {"vectors": "(views, 12)", "angles": "(views,)", "pose": "(6,) or (views, 6)"}
_SHAPES |= dict.fromkeys(("origins", "directions"), "(views, rows, columns, 3)")
#: The arrays that place the rays. Only the pose can differ between the elements of a batch.
_PLACEMENT = {
    name: Input(
        _SHAPES.get(name, "(1,)"),
        REALS,
        DOMAINS.get(name, FINITE),
        differentiable=True,
        optional=True,
        batched="(batch, 1, 6) or (batch, views, 6)" if name == "pose" else False,
    )
    for name in (*PARAMETERS, "origins", "directions")
}
_GEOMETRY_VALUES = tuple(name for name in _PLACEMENT if name != "pose")
_Projector: TypeAlias = (
    RayProjector | ListedRayProjector | SliceProjector | FanProjector | FourierProjector
)


class _XrayTransform(Operator):
    """What projection and backprojection share. Each is the other's adjoint, and so its VJP."""

    framework_keywords = _GEOMETRY_VALUES
    error_bound = "32·u times the sum of the terms' sizes, with ray positions in the data's dtype"

    @classmethod
    def unpack(cls, arguments: dict[str, Any], workspace: Workspace) -> dict[str, Any]:
        """The Warp arrays that a geometry holds are inputs, unless keywords replace them."""
        geometry = arguments["geometry"]
        if not isinstance(geometry, ScanGeometry):
            raise ContractError(
                "geometry must be a ParallelBeam, ConeBeam, ConeVectors or Rays, not "
                + type(geometry).__name__
            )
        return arguments | {k: v for k, v in geometry._arrays.items() if arguments.get(k) is None}

    @classmethod
    def broadcast(cls, arguments: dict[str, Any], library: ArrayLibrary) -> None:
        """A geometry's values may be given as host numbers, which become arrays."""
        for name in _GEOMETRY_VALUES:
            value = arguments.get(name)
            if value is not None and not isinstance(value, library.array):
                if name in DOMAINS and isinstance(value, (int, float)) and not value > 0:
                    raise ContractError(f"{name}={value} must be {DOMAINS[name].rule}")
                arguments[name] = library.from_host(value, arguments[cls.linear_in])

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        self.geometry = geometry = self._check_inputs(arguments, workspace)
        #: The result's batch axis, if it has one.
        self.leading = (self.lengths["batch"],) if self.batched else ()
        size, single = math.prod(self.leading), self.dtype is wp.float32
        by_slice = isinstance(geometry, ParallelBeam) and "pose" not in arguments and single
        self.volume_shape = self.find_volume_shape()
        self.projections_shape = projections_shape(geometry, self.volume_shape, size, by_slice)
        has_axis = {name: bool(self.batched) for name in ("volume", "projections")}
        has_axis |= {name: name in self.batched for name in (self.linear_in, "pose")}
        if has_axis["volume"] and size * math.prod(self.volume_shape) > MAX_SIZE:
            raise too_large(self.volume_shape, self.projections_shape, size)
        self.constants = {
            name: np.atleast_1d(value)
            for name, value in geometry._values.items()
            if name not in self.arrays
        }
        placement = {
            name: ArrayType(value.shape, wp.dtype_from_numpy(value.dtype))
            for name, value in self.constants.items()
        }
        placement |= {name: array for name, array in self.arrays.items() if name in _PLACEMENT}
        setting = geometry, self.volume_shape, self.projections_shape, placement
        marching = ListedRayProjector if isinstance(geometry, Rays) else RayProjector
        #: It handles any rays, and gives every derivative in their placement.
        self.rays = marching(*setting, self.device, Batch(size, **has_axis), self.dtype)
        self.projector: _Projector = self.rays
        if is_fourier(geometry):
            self.projector = FourierProjector(
                geometry,
                self.volume_shape,
                self.projections_shape,
                self.device,
                size,
                self.dtype,
                HEADER,
            )
            self.constants, self.error_bound = self.projector.constants, FFT_ERROR_BOUND
        elif isinstance(geometry, Rays):
            self.error_bound += "; a backprojection's terms are rounded relative to the largest"
        elif by_slice:
            self.projector = SliceProjector(*setting, self.device, size)
        elif single and FanProjector.serves(*setting, size):
            self.projector = FanProjector(*setting, self.device, size)

    def _check_inputs(self, arguments: Arguments, workspace: Workspace) -> Any:
        """Return the geometry, with the type of each array that is given in place of its value."""
        geometry = arguments["geometry"]
        given = {name: arguments[name] for name in _GEOMETRY_VALUES if name in arguments}
        for name in given:
            if name not in geometry._values:
                raise ContractError(
                    f"{name} was given, but a {type(geometry).__name__} has no such value: "
                    f"it takes {listing(geometry._values)}"
                )
        for name in (*given, "pose"):
            if name in arguments and is_fourier(geometry):
                raise ContractError(
                    f"{name} was given, but the Fourier model takes its rays from the geometry's "
                    'host numbers alone: use model="joseph"'
                )
        lengths = {} if given.keys() >= set(geometry._per_view) else {"views": geometry._views}
        if isinstance(geometry, Rays):
            lengths |= {"rows": geometry.rows, "columns": geometry.columns}
        super().__init__(arguments, workspace, **lengths)
        return geometry._with_values(given) if given else geometry

    @abstractmethod
    def find_volume_shape(self) -> Shape:
        """Return (slices, ny, nx)."""

    def domain_checks(self, arrays: Mapping[str, ArrayType]) -> list[DomainCheck]:
        checks = super().domain_checks(arrays)
        by_slice = isinstance(self.projector, SliceProjector | FourierProjector)
        return checks if by_slice else [*checks, self.rays.ray_check()]

    def variant(self, selected: Sequence[str]) -> str:
        return f"{super().variant(selected)}/{self.geometry._beam}"


class Project(_XrayTransform):
    inputs = {"volume": VOLUME, **_PLACEMENT}
    linear_in = "volume"

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        self.outputs = {"out": Output(self.leading + self.projections_shape, self.dtype)}

    def find_volume_shape(self) -> Shape:
        return self.arrays["volume"].shape[-3:]

    def forward(self) -> list[Step]:
        return self.projector.project("volume", "out", Flag.NONE, accumulate=False)

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        steps = self.rays.placement_gradients("volume", "seed", gradients, accumulate)
        if "volume" not in gradients:
            return steps
        target = gradient_name("volume")
        return self.projector.backproject("seed", target, Flag.GRADIENT, accumulate) + steps

    def jvp(self, tangents: Sequence[str]) -> list[Step]:
        steps = self.rays.project_tangent("volume", "out", tangents)
        if "volume" not in tangents:
            return steps
        source = tangent_name("volume")
        return steps + self.projector.project(source, "out", Flag.GRADIENT, accumulate=True)


class Backproject(_XrayTransform):
    inputs = {"projections": PROJECTIONS, **_PLACEMENT}
    linear_in = "projections"

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        self.outputs = {"out": Output(self.leading + self.volume_shape, self.dtype)}
        require_projections(self, self.geometry, self.volume_shape, self.projections_shape)

    def find_volume_shape(self) -> Shape:
        return result_volume_shape(self)

    def forward(self) -> list[Step]:
        return self.projector.backproject("projections", "out", Flag.NONE, accumulate=False)

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        steps = self.rays.placement_gradients("seed", "projections", gradients, accumulate)
        if "projections" not in gradients:
            return steps
        target = gradient_name("projections")
        return self.projector.project("seed", target, Flag.GRADIENT, accumulate) + steps

    def jvp(self, tangents: Sequence[str]) -> list[Step]:
        steps = self.rays.backproject_tangent("projections", "out", tangents)
        if "projections" not in tangents:
            return steps
        source = tangent_name("projections")
        return steps + self.projector.backproject(source, "out", Flag.GRADIENT, accumulate=True)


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
        volume: Attenuation per unit of the geometry's length. float32 or float64, (slices, ny, nx)
            or (batch, slices, ny, nx). A 2-D image has one slice.
        geometry: A :class:`ParallelBeam`, :class:`ConeBeam`, :class:`ConeVectors` or :class:`Rays`,
            which says where the rays run.
        pose: Turns the volume about its middle and then shifts it: a rotation vector in radians and
            a shift in the geometry's unit of length, each as (x, y, z). float32 or float64, (6,),
            or (views, 6) for a volume that moves. A batch of poses is (batch, 1, 6) or
            (batch, views, 6), and goes with data that has the same batch axis or none.
        out: Receives the result. It is allocated if it is left out.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        Line integrals, which have no unit, in the volume's dtype. (views, rows, columns), after the
        batch axis if an input has one. A parallel beam has one row for each slice.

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
    out_grad_origins: Array | None = None,
    out_grad_directions: Array | None = None,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`project`.

    Projection is linear in the volume, so the gradient there is the backprojection of the seed. The
    gradient in a value p that places the rays is Σ seed·∂L/∂p over all rays, where L is the ray's
    line integral. It overwrites those of the gradients' arrays that are given.
    An input that a batch shares gets the sum over the batch. See :doc:`/projection`.

    Args:
        volume: Attenuation per unit of the geometry's length. float32 or float64, (slices, ny, nx)
            or (batch, slices, ny, nx). A 2-D image has one slice.
        geometry: A :class:`ParallelBeam`, :class:`ConeBeam`, :class:`ConeVectors` or :class:`Rays`,
            which says where the rays run.
        pose: Turns the volume about its middle and then shifts it: a rotation vector in radians and
            a shift in the geometry's unit of length, each as (x, y, z). float32 or float64, (6,),
            or (views, 6) for a volume that moves. A batch of poses is (batch, 1, 6) or
            (batch, views, 6), and goes with data that has the same batch axis or none.
        seed: The gradient in the result, whose shape and dtype it has: line integrals, which have
            no unit, in the volume's dtype. (views, rows, columns), after the batch axis if an input
            has one. A parallel beam has one row for each slice.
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
        out_grad_origins: Receives the gradient in ``origins``. The geometry must hold that as a
            Warp array, whose shape and dtype this has.
        out_grad_directions: Receives the gradient in ``directions``. The geometry must hold that as
            a Warp array, whose shape and dtype this has.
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
        projections: One value for each ray, in any unit. float32 or float64, (views, rows, columns)
            or (batch, views, rows, columns).
        geometry: A :class:`ParallelBeam`, :class:`ConeBeam`, :class:`ConeVectors` or :class:`Rays`,
            which says where the rays run.
        shape: The volume's (slices, ny, nx). It never includes a batch axis, and may be left out
            if an array of the result's shape is given.
        pose: Turns the volume about its middle and then shifts it: a rotation vector in radians and
            a shift in the geometry's unit of length, each as (x, y, z). float32 or float64, (6,),
            or (views, 6) for a volume that moves. A batch of poses is (batch, 1, 6) or
            (batch, views, 6), and goes with data that has the same batch axis or none.
        out: Receives the result. It is allocated if it is left out.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        A volume, in the projections' dtype, and in their unit times the geometry's unit of length.
        (slices, ny, nx), after the batch axis if an input has one.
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
    out_grad_origins: Array | None = None,
    out_grad_directions: Array | None = None,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`backproject`.

    Backprojection is linear in the projections, so the gradient there is the projection of the
    seed. The gradient in a value p that places the rays is Σ projections·∂L/∂p over all rays, where
    L is the seed's line integral. It overwrites those of the gradients' arrays that are given.
    An input that a batch shares gets the sum over the batch. See :doc:`/projection`.

    Args:
        projections: One value for each ray, in any unit. float32 or float64, (views, rows, columns)
            or (batch, views, rows, columns).
        geometry: A :class:`ParallelBeam`, :class:`ConeBeam`, :class:`ConeVectors` or :class:`Rays`,
            which says where the rays run.
        shape: The volume's (slices, ny, nx). It never includes a batch axis, and may be left out
            if an array of the result's shape is given.
        pose: Turns the volume about its middle and then shifts it: a rotation vector in radians and
            a shift in the geometry's unit of length, each as (x, y, z). float32 or float64, (6,),
            or (views, 6) for a volume that moves. A batch of poses is (batch, 1, 6) or
            (batch, views, 6), and goes with data that has the same batch axis or none.
        seed: The gradient in the result, whose shape and dtype it has: a volume, in the
            projections' dtype, and in their unit times the geometry's unit of length.
            (slices, ny, nx), after the batch axis if an input has one.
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
        out_grad_origins: Receives the gradient in ``origins``. The geometry must hold that as a
            Warp array, whose shape and dtype this has.
        out_grad_directions: Receives the gradient in ``directions``. The geometry must hold that as
            a Warp array, whose shape and dtype this has.
    """
    return call(backproject_vjp, locals())
