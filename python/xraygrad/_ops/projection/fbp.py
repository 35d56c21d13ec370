"""Filtered backprojection: FBP for a parallel beam, and FDK for a cone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp

from xraygrad._core.arguments import MAX_SIZE, Array, Shape, require_number
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.inputs import Choice
from xraygrad._core.operator import Arguments, Gradients, Operator, Output, gradient_name
from xraygrad._core.steps import HEADER, Step
from xraygrad._core.workspace import Workspace
from xraygrad._ops.projection.fbp_backprojector import InterpolatingBackprojector, pixels_at_axis
from xraygrad._ops.projection.fbp_weights import ray_weights
from xraygrad._ops.projection.fourier_projector import FFT_ERROR_BOUND, FourierProjector, is_fourier
from xraygrad._ops.projection.geometry import ConeBeam, ParallelBeam
from xraygrad._ops.projection.geometry_values import Doubles
from xraygrad._ops.projection.ramp_filter import WINDOWS, RampFilter
from xraygrad._ops.projection.shapes import (
    MAX_AXIS_LENGTH,
    PROJECTIONS,
    projections_shape,
    require_projections,
    result_volume_shape,
    too_large,
)
from xraygrad._util.errors import ContractError
from xraygrad_kernels.projection.fdk import NEAREST
from xraygrad_kernels.runtime.domains import FINITE

#: The widest angle that one pixel may span at the source, in radians.
_WIDEST_PIXEL = 0.5


def _require_circular(geometry: object) -> ParallelBeam | ConeBeam:
    """Return a geometry for which there is a formula, and whose weights the host can find."""
    if not isinstance(geometry, ParallelBeam | ConeBeam):
        raise ContractError(
            f"fbp needs a ParallelBeam or a ConeBeam, not a {type(geometry).__name__}: "
            "for other scans, fit the volume through project"
        )
    if geometry._arrays:
        name = next(iter(geometry._arrays))
        raise ContractError(
            f"{name} is a Warp array, but fbp weights the rays on the host and has no derivative "
            "in the geometry: make the geometry from host numbers"
        )
    if pixels_at_axis(geometry)[2] > _WIDEST_PIXEL:
        raise ContractError(
            f"pixel_size={geometry.pixel_size[1]} is over half of source_to_detector, which fbp "
            "cannot take: give both in the same unit"
        )
    return geometry


def _require_resolved(geometry: ParallelBeam | ConeBeam, slices: int, z_offset: float) -> None:
    """Refuse sizes and heights at which float32 could not tell one pixel from the next."""
    (row_pitch, pitch, _), (dz, dy, dx) = pixels_at_axis(geometry), geometry.voxel_size
    for side, pixel in ((dz, row_pitch), (dy, pitch), (dx, pitch)):
        if not side / MAX_AXIS_LENGTH <= pixel <= side * MAX_AXIS_LENGTH:
            raise ContractError(
                f"a voxel's side is {side} and a pixel's at the axis is {pixel}, so one is over "
                "2^20 times the other: give every length in the same unit"
            )
    top = abs(geometry._values.get("center_row", 0)) + (abs(z_offset) + slices * dz / 2) / row_pitch
    if top > MAX_AXIS_LENGTH:
        raise ContractError(
            f"the grid's slices reach row {top:.4g}, which is beyond 2^20: "
            "check center_row and z_offset"
        )


def _shadow_columns(geometry: ParallelBeam | ConeBeam, volume: Shape) -> range:
    """Return the columns on which the grid's shadow can fall, on the detector or beyond it."""
    (_, ny, nx), (_, dy, dx) = volume, geometry.voxel_size
    _, pitch, convergence = pixels_at_axis(geometry)
    radius = math.hypot(ny * dy, nx * dx) / 2 / pitch
    reach = radius / math.sqrt(1 - min(radius * convergence, 1 - NEAREST) ** 2) + 1
    center = geometry._values["center"]
    if not abs(center) + reach <= MAX_AXIS_LENGTH:
        raise ContractError(
            f"the grid's shadow runs from column {center - reach:.4g} to {center + reach:.4g}, "
            "which is beyond 2^20: check center, pixel_size and voxel_size"
        )
    return range(math.floor(center - reach), math.ceil(center + reach) + 1)


def _weights(geometry: ParallelBeam | ConeBeam) -> dict[str, Doubles]:
    """Return the factors of the projections before they are filtered, in radians per length."""
    row_pitch, pitch, convergence = pixels_at_axis(geometry)
    angles, center = geometry._values["angles"], geometry._values["center"]
    weights = {"ray_weights": ray_weights(angles, geometry.columns, center, convergence) / pitch}
    if isinstance(geometry, ConeBeam):
        heights = (np.arange(geometry.rows) - geometry._values["center_row"]) * row_pitch / pitch
        aside = np.hypot(np.arange(geometry.columns) - center, heights[:, None])
        weights["cosines"] = 1 / np.hypot(1, aside * convergence)
    return weights


class FilteredBackprojection(Operator):
    inputs = {
        "projections": PROJECTIONS,
        "window": Choice(tuple(WINDOWS)),
        "padding": Choice(("zeros", "edge")),
    }
    linear_in = "projections"
    error_bound = FFT_ERROR_BOUND

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        geometry = _require_circular(arguments.get("geometry"))
        super().__init__(arguments, workspace, views=geometry._views)
        self._beam = geometry._beam
        z_offset = require_number("z_offset", arguments.get("z_offset"), FINITE)
        if z_offset and isinstance(geometry, ParallelBeam):
            raise ContractError(f"z_offset={z_offset} is for a cone: here row r sees slice r")
        leading = (self.lengths["batch"],) if self.batched else ()
        batch, volume = math.prod(leading), result_volume_shape(self)
        measured = projections_shape(geometry, volume, batch, by_slice=False)
        require_projections(self, geometry, volume, measured)
        if batch * math.prod(volume) > MAX_SIZE:
            raise too_large(volume, measured, batch)
        if not measured[1] and all(volume):
            raise ContractError("the geometry has no rows, so there is nothing to reconstruct from")
        self.outputs = {"out": Output(leading + volume, self.dtype)}

        _require_resolved(geometry, volume[0], z_offset)
        wanted = _shadow_columns(geometry, volume)
        filtered = (*measured[:2], len(wanted))
        size = batch * math.prod(filtered) * wp.types.type_size_in_bytes(self.dtype)
        self._filtered = HEADER.then(size)
        setting: dict[str, Any] = {"device": self.device, "batch": batch, "real": self.dtype}
        window, extends = arguments["window"], arguments["padding"] == "edge"
        self._filter = RampFilter(
            measured, wanted, _weights(geometry), window, extends, used=self._filtered, **setting
        )
        widened = geometry._with_values({"center": geometry._values["center"] - wanted.start})
        self._backprojector: FourierProjector | InterpolatingBackprojector
        if is_fourier(widened):
            self._backprojector = FourierProjector(
                widened, volume, filtered, used=self._filtered, interpolates=True, **setting
            )
        else:
            self._backprojector = InterpolatingBackprojector(
                widened, volume, filtered, z_offset=z_offset, **setting
            )
        self.constants = self._filter.constants | self._backprojector.constants

    def forward(self) -> list[Step]:
        steps = self._filter.forward("projections", self._filtered)
        return steps + self._backprojector.backproject(self._filtered, "out")

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        steps = self._backprojector.project("seed", self._filtered)
        target = gradient_name("projections")
        return steps + self._filter.transpose(self._filtered, target, accumulate)

    def variant(self, selected: Sequence[str]) -> str:
        return f"{super().variant(selected)}/{self._beam}"


@operator(FilteredBackprojection)
def fbp(
    projections: Array,
    geometry: ParallelBeam | ConeBeam,
    *,
    shape: Sequence[int] | None = None,
    window: str = "hann",
    padding: str = "zeros",
    z_offset: float = 0.0,
    out: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Reconstruct a volume by filtered backprojection, which for a cone is Feldkamp's (FDK).

    Each row is weighted, convolved with a ramp filter, and spread back with linear interpolation.
    The weights allow for uneven steps, short scans and an offset axis. It is linear in the
    projections and differentiable in them, and its VJP is its exact transpose. See :doc:`/fbp`.

    Args:
        projections: Line integrals, which have no unit. float32 or float64, (views, rows, columns)
            or (batch, views, rows, columns).
        geometry: A :class:`ParallelBeam` or a :class:`ConeBeam`, made from host numbers.
        shape: The volume's (slices, ny, nx). It never includes a batch axis, and may be left out
            if an array of the result's shape is given.
        window: What multiplies the ramp: ``"hann"``, ``"shepp-logan"``, or ``"ramp"`` for nothing.
            That order is from the least noise to the sharpest.
        padding: What lies beyond the ends of a row: ``"zeros"``, or ``"edge"`` for the level at
            that end, fading out. The second suits a sample that is wider than the detector.
        z_offset: For a cone, the height of the volume's middle above the source's plane, in the
            geometry's unit of length.
        out: Receives the result. It is allocated if it is left out.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        Attenuation per unit of the geometry's length, in the projections' dtype. (slices, ny, nx),
        after the batch axis if the projections have one.

    References:
        L. A. Feldkamp, L. C. Davis and J. W. Kress, J. Opt. Soc. Am. A 1 (1984) 612.
    """
    return call(fbp, locals())


@vjp_of(fbp)
def fbp_vjp(
    projections: Array,
    geometry: ParallelBeam | ConeBeam,
    *,
    shape: Sequence[int] | None = None,
    window: str = "hann",
    padding: str = "zeros",
    z_offset: float = 0.0,
    seed: Array | None = None,
    out_grad_projections: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`fbp`.

    If filtered backprojection is the matrix F, this overwrites the gradient's array with Fᵀ·seed.
    See :doc:`/fbp`.

    Args:
        projections: Line integrals, of which only the shape and the dtype matter here. float32 or
            float64, (views, rows, columns) or (batch, views, rows, columns).
        geometry: A :class:`ParallelBeam` or a :class:`ConeBeam`, made from host numbers.
        shape: The volume's (slices, ny, nx). If it is left out, it is the seed's.
        window: What multiplies the ramp: ``"hann"``, ``"shepp-logan"``, or ``"ramp"`` for nothing.
        padding: What lies beyond the ends of a row: ``"zeros"``, or ``"edge"`` for the level at
            that end, fading out.
        z_offset: For a cone, the height of the volume's middle above the source's plane, in the
            geometry's unit of length.
        seed: The gradient in the volume, in the projections' dtype. (slices, ny, nx), after the
            batch axis if the projections have one.
        out_grad_projections: Receives the gradient in ``projections``. It has that input's shape
            and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(fbp_vjp, locals())
