"""Scan geometries: where each detector pixel's ray runs."""

import copy
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad._core.arguments import REALS, Array, require_array, require_count, require_number
from xraygrad._core.registry import Registered
from xraygrad._util.errors import ContractError
from xraygrad_kernels.runtime.domains import FINITE, POSITIVE, Domain

Doubles: TypeAlias = npt.NDArray[np.float64]
DOMAINS = {"source_to_axis": POSITIVE, "source_to_detector": POSITIVE}


def _sizes(name: str, value: Any, axes: int) -> tuple[float, ...]:
    """Return one positive size for each axis."""
    sizes = [value] * axes if np.ndim(value) == 0 else list(value)
    if len(sizes) != axes:
        raise ContractError(f"{name} must be one number or {axes}, in array order, not {value!r}")
    return tuple(require_number(name, size, POSITIVE) for size in sizes)


def _refuse_if_differentiated(name: str, value: Any) -> None:
    """Refuse a tensor that has a gradient or a tangent, and an array that JAX is tracing."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    is_differentiated = jax and isinstance(value, jax.core.Tracer)
    if torch and isinstance(value, torch.Tensor):
        has_tangent = torch.autograd.forward_ad.unpack_dual(value).tangent is not None
        is_differentiated = has_tangent or (value.requires_grad and torch.is_grad_enabled())
    if is_differentiated:
        raise ContractError(
            f"{name} is being differentiated, but a geometry would keep only its numbers: make the "
            f"geometry from other numbers, and pass {name}= to project or backproject"
        )


def _per_view(name: str, given: Any, each: tuple[int, ...], form: str) -> Doubles | Array:
    """Return a Warp array as it is, or a frozen copy of host numbers."""
    _refuse_if_differentiated(name, given)
    if isinstance(given, wp.array):
        values: Doubles | Array = require_array(name, given, REALS)
    else:
        try:
            values = host = np.array(given, dtype=np.float64)
        except (TypeError, ValueError, OverflowError):
            raise ContractError(f"{name} must be a sequence of numbers, with {form}") from None
        if host.ndim and (bad := np.argwhere(~np.isfinite(host))).size:
            where = ", ".join(map(str, bad[0]))
            raise ContractError(f"{name}[{where}]={host[tuple(bad[0])]} must be finite")
        host.flags.writeable = False
    if values.ndim == 0 or values.shape[1:] != each:
        raise ContractError(f"{name} has shape {values.shape} and must have {form}")
    return values


def _single(name: str, value: Any, pixels: int = 0) -> float | Array:
    """Return a number or a one-element array. A centre of None is the middle of the pixels."""
    _refuse_if_differentiated(name, value)
    if isinstance(value, wp.array):
        return require_array(name, value, REALS, (1,))
    domain: Domain = DOMAINS.get(name, FINITE)
    middle = (pixels - 1) / 2 if domain is FINITE else None
    return require_number(name, middle if value is None else value, domain)


def _view_indices(views: Any, count: int) -> npt.NDArray[np.intp]:
    """Return a list or an array of indices as an array, if each picks one of this many views."""
    refusal = ContractError(
        "a geometry's views are chosen by a slice, or by a list or an array of whole numbers "
        f"with one axis, not by {views!r}"
    )
    try:
        indices = np.asarray(views)
    except (TypeError, ValueError):
        raise refusal from None
    whole = indices.size == 0 or indices.dtype.kind in "iu"
    if isinstance(views, tuple) or indices.ndim != 1 or not whole:
        raise refusal
    if (outside := indices[(indices < -count) | (indices >= count)]).size:
        raise ContractError(f"view {outside[0]} is out of range for a geometry of {count} views")
    return indices.astype(np.intp)


class ScanGeometry(Registered):
    """The base of the geometries: a detector, a grid, and the values that place the rays."""

    __slots__ = ("_columns", "_rows", "_values", "_voxel_size")
    #: What places the rays, by name. The first has an entry for each view.
    _values: dict[str, Any]
    #: None where there is a row for each slice.
    _rows: int | None
    #: It can be indexed, but it is not a sequence. So it has no length either.
    __iter__ = None

    def _set_sizes(self, rows: int | None, columns: int, voxel_size: Any) -> None:
        self._rows, self._columns = rows, require_count("columns", columns)
        self._voxel_size = _sizes("voxel_size", voxel_size, 3)

    @property
    def columns(self) -> int:
        """The detector's width in pixels."""
        return self._columns

    @property
    def voxel_size(self) -> tuple[float, ...]:
        """The (z, y, x) sides."""
        return self._voxel_size

    @property
    def _views(self) -> int:
        return int(next(iter(self._values.values())).shape[0])

    @property
    def _arrays(self) -> dict[str, Array]:
        """The values that are read at every call, and can get gradients."""
        return {name: value for name, value in self._values.items() if isinstance(value, wp.array)}

    def _with_values(self, values: Mapping[str, Any]) -> Self:
        """Return a copy in which these replace some of the values."""
        changed = copy.copy(self)
        changed._values = self._values | dict(values)
        return changed

    def __getitem__(self, views: slice | Sequence[int] | npt.NDArray[np.integer]) -> Self:
        """Return the geometry of some of the views, in the order given.

        Args:
            views: A slice, or a list or an array of indices. Negative ones count from the end.
                If the angles or the vectors are a Warp array, it must be a slice with a step of 1.
                The result then shares that array's memory and its gradient.
        """
        name, values = next(iter(self._values.items()))
        if not isinstance(views, slice):
            chosen: Any = _view_indices(views, self._views)
        else:
            try:
                chosen = range(self._views)[views]
            except (TypeError, ValueError) as cause:
                raise ContractError(f"{views} cannot choose a geometry's views: {cause}") from None
        if not isinstance(values, wp.array):
            part = values[np.asarray(chosen, np.intp)]
            part.flags.writeable = False
        elif isinstance(chosen, range) and chosen.step == 1:
            start = chosen.start if chosen else 0  # Warp refuses a slice that starts at the end.
            part = values[start : start + len(chosen)] if self._views else values
        else:
            raise ContractError(
                f"{name} is a Warp array, which is read at every call, so only a slice with a step "
                "of 1 can choose its views: any other choice would need a copy"
            )
        return self._with_values({name: part})

    def __repr__(self) -> str:
        (name, _), *others = self._values.items()
        others += [(k, getattr(self, k)) for k in ("pixel_size", "voxel_size") if hasattr(self, k)]
        counts = [str(n) for n in (self._rows, self._columns) if n is not None]
        words = [f"<{self._views} {name}>", *counts, *(f"{k}={value}" for k, value in others)]
        return f"{type(self).__name__}({', '.join(words)})"


class _CircularScan(ScanGeometry):
    """A scan about the z axis."""

    __slots__ = ("_pixel_size",)

    def _set_circle(self, angles: Any, center: Any, pixel_size: Any) -> None:
        self._values = {
            "angles": _per_view("angles", angles, (), "one axis, of radians"),
            "center": _single("center", center, self._columns),
        }
        self._pixel_size = _sizes("pixel_size", pixel_size, 2)

    @property
    def angles(self) -> Doubles | Array:
        """Each view's angle in radians."""
        return self._values["angles"]

    @property
    def center(self) -> float | Array:
        """The column on which the axis falls."""
        return self._values["center"]

    @property
    def pixel_size(self) -> tuple[float, ...]:
        """The (row, column) pitches."""
        return self._pixel_size


class ParallelBeam(_CircularScan):
    """A parallel-beam scan about the z axis, in which detector row r sees slice r.

    It is immutable. A value that is given as a Warp array is read at every call, and can get a
    gradient. See :doc:`/projection` for the axes.

    Args:
        angles: Each view's angle in radians: host numbers, or a Warp array.
        columns: The detector's width in pixels.
        center: The column on which the axis falls, with pixel centres at integers; the middle
            by default. A number, or a one-element Warp array.
        pixel_size: The column pitch, or (row, column) pitches. The rows are always as far apart as
            the slices, so if the two pitches differ, the first must be the voxel's z side.
        voxel_size: One number, or (z, y, x) sides, in the same unit.
    """

    __slots__ = ()

    def __init__(
        self,
        angles: npt.ArrayLike | Array,
        columns: int,
        *,
        center: float | Array | None = None,
        pixel_size: float | Sequence[float] = 1.0,
        voxel_size: float | Sequence[float] = 1.0,
    ) -> None:
        self._set_sizes(None, columns, voxel_size)
        self._set_circle(angles, center, pixel_size)
        (row_pitch, column_pitch), dz = self._pixel_size, self._voxel_size[0]
        if row_pitch != column_pitch and not math.isclose(row_pitch, dz, rel_tol=1e-6):
            raise ContractError(
                f"pixel_size has a row pitch of {row_pitch}, but the slices are {dz} apart, and in "
                "a parallel beam row r sees slice r: give voxel_size that z side, or pass the "
                "column pitch alone"
            )

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        slots = dict(state[1])
        if "_angles" in slots:  # pickles may hold each value in a slot of its own
            values = {name: slots.pop(f"_{name}") for name in ("angles", "center")}
            slots |= {"_values": values, "_rows": None}
        for name, value in slots.items():
            setattr(self, name, value)


class ConeBeam(_CircularScan):
    """A circular scan about the z axis, from a point source onto a flat detector.

    One row makes it a fan beam. It is immutable. The angles, the distances and the centres may each
    be a Warp array, which is read at every call and can get a gradient. See :doc:`/projection`.

    Args:
        angles: Each view's angle in radians.
        rows: The detector's height in pixels.
        columns: Its width.
        source_to_axis: In the unit of the sizes.
        source_to_detector: Likewise.
        center: The column on which the axis falls; the middle by default.
        center_row: The row in the source's plane, z = 0; the middle by default.
        pixel_size: On the detector: one number, or (row, column) pitches.
        voxel_size: One number, or (z, y, x) sides.
    """

    __slots__ = ()

    def __init__(
        self,
        angles: npt.ArrayLike | Array,
        rows: int,
        columns: int,
        *,
        source_to_axis: float | Array,
        source_to_detector: float | Array,
        center: float | Array | None = None,
        center_row: float | Array | None = None,
        pixel_size: float | Sequence[float] = 1.0,
        voxel_size: float | Sequence[float] = 1.0,
    ) -> None:
        self._set_sizes(require_count("rows", rows), columns, voxel_size)
        self._set_circle(angles, center, pixel_size)
        self._values |= {
            "center_row": _single("center_row", center_row, self.rows),
            "source_to_axis": _single("source_to_axis", source_to_axis),
            "source_to_detector": _single("source_to_detector", source_to_detector),
        }

    @property
    def rows(self) -> int:
        """The detector's height in pixels."""
        return self._rows or 0

    @property
    def center_row(self) -> float | Array:
        """The row in the source's plane."""
        return self._values["center_row"]

    @property
    def source_to_axis(self) -> float | Array:
        """The radius of the source's circle."""
        return self._values["source_to_axis"]

    @property
    def source_to_detector(self) -> float | Array:
        """The distance from the source to the detector's plane."""
        return self._values["source_to_detector"]

    def to_vectors(self) -> Doubles:
        """Return the views as (views, 12), as :class:`ConeVectors` takes them."""
        t, center, center_row, radius, distance = (
            np.array(value.numpy() if isinstance(value, wp.array) else value, np.float64)
            for value in self._values.values()
        )
        outward = np.stack([np.sin(t), -np.cos(t), 0 * t], axis=1)
        up = np.broadcast_to([0.0, 0.0, 1.0], outward.shape)
        u, v = np.cross(up, outward) * self.pixel_size[1], up * self.pixel_size[0]
        aside = ((self.columns - 1) / 2 - center) * u + ((self.rows - 1) / 2 - center_row) * v
        return np.hstack([radius * outward, (radius - distance) * outward + aside, u, v])


class ConeVectors(ScanGeometry):
    """Cone-beam views in any positions: a helix, a tilted axis, a C-arm.

    It is immutable. See :doc:`/projection`.

    Args:
        vectors: (views, 12), as in ASTRA's ``cone_vec``: the x, y and z of the source, of the
            detector's middle, of the step to the next column, and of the step to the next row.
            A Warp array is read at every call, and can get a gradient.
        rows: The detector's height in pixels.
        columns: Its width.
        voxel_size: One number, or (z, y, x) sides, in the vectors' unit.
    """

    __slots__ = ()

    def __init__(
        self,
        vectors: npt.ArrayLike | Array,
        rows: int,
        columns: int,
        *,
        voxel_size: float | Sequence[float] = 1.0,
    ) -> None:
        self._set_sizes(require_count("rows", rows), columns, voxel_size)
        self._values = {"vectors": _per_view("vectors", vectors, (12,), "shape (views, 12)")}

    @property
    def vectors(self) -> Doubles | Array:
        """Each view's source, detector middle, column step and row step."""
        return self._values["vectors"]

    @property
    def rows(self) -> int:
        """The detector's height in pixels."""
        return self._rows or 0
