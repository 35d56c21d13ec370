"""Scan geometries: where each detector pixel's ray runs."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad._core.arguments import MAX_SIZE, Array, indices_of, require_choice, require_count
from xraygrad._core.registry import Registered
from xraygrad._ops.projection.geometry_values import (
    HAS_LENGTH,
    Doubles,
    axis_sizes,
    on_host,
    per_view,
    single_value,
    view_indices,
)
from xraygrad._util.errors import ContractError


class ScanGeometry(Registered):
    """The base of the geometries: a detector, a grid, and the values that place the rays."""

    __slots__ = ("_columns", "_rows", "_values", "_voxel_size")
    #: What places the rays, by name.
    _values: dict[str, Any]
    #: The names of the values that have an entry for each view.
    _per_view: ClassVar[tuple[str, ...]]
    #: The word for it in ``Plan.kernel_id``.
    _beam = "cone"
    #: None where there is a row for each slice.
    _rows: int | None
    #: It can be indexed, but it is not a sequence. So it has no length either.
    __iter__ = None

    def _set_sizes(self, rows: int | None, columns: int, voxel_size: Any) -> None:
        self._rows, self._columns = rows, require_count("columns", columns)
        self._voxel_size = axis_sizes("voxel_size", voxel_size, 3)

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
        return int(self._values[self._per_view[0]].shape[0])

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
                If the views are placed by a Warp array, it must be a slice with a step of 1.
                The result then shares that array's memory and its gradient.
        """
        if not isinstance(views, slice):
            chosen: Any = view_indices(views, self._views)
        else:
            try:
                chosen = range(self._views)[views]
            except (TypeError, ValueError) as cause:
                raise ContractError(f"{views} cannot choose a geometry's views: {cause}") from None
        return self._with_values({name: self._part(name, chosen) for name in self._per_view})

    def _part(self, name: str, views: range | npt.NDArray[np.intp]) -> Any:
        """Return these views of one of the values."""
        values = self._values[name]
        if not isinstance(values, wp.array):
            part = values[np.asarray(views, np.intp)]
            part.flags.writeable = False
            return part
        if not (isinstance(views, range) and views.step == 1):
            raise ContractError(
                f"{name} is a Warp array, which is read at every call, so only a slice with a step "
                "of 1 can choose its views: any other choice would need a copy"
            )
        start = views.start if views else 0  # Warp refuses a slice that starts at the end.
        return values[start : start + len(views)] if self._views else values

    def to_rays(self, slices: int | None = None) -> "Rays":
        """Return every pixel's ray, as host numbers from what the geometry's arrays hold now.

        Each is a whole line, so it differs from a cone's ray if the source is inside the grid.

        Args:
            slices: The volume's number of slices. Only a parallel beam needs it, for its rows.
        """
        if self._rows is None and slices is None:
            raise ContractError("a parallel beam has a row for each slice: pass slices")
        rows = require_count("slices", slices) if self._rows is None else self._rows
        _require_few_rays(self._views * rows * self._columns)
        return Rays(*self._origins_and_directions(rows), voxel_size=self._voxel_size)

    def _origins_and_directions(self, rows: int) -> tuple[Doubles, Doubles]:
        raise NotImplementedError

    def __repr__(self) -> str:
        values = [(k, v) for k, v in self._values.items() if k not in self._per_view]
        values += [(k, getattr(self, k)) for k in ("pixel_size", "voxel_size") if hasattr(self, k)]
        words = [f"<{self._views} {' and '.join(self._per_view)}>"]
        words += [str(n) for n in (self._rows, self._columns) if n is not None]
        return f"{type(self).__name__}({', '.join(words + [f'{k}={v}' for k, v in values])})"


def _require_few_rays(rays: int) -> None:
    if 3 * rays > MAX_SIZE:
        raise ContractError(
            f"{rays} rays have over 2^31 - 1 coordinates: work on some of the views at a time"
        )


def _from_middle(count: int) -> Doubles:
    return np.arange(count, dtype=np.float64) - (count - 1) / 2


def _cone_rays(vectors: Doubles, rows: int, columns: int) -> tuple[Doubles, Doubles]:
    """Return the origins and directions of the rays of views that are given as (views, 12)."""
    source, middle, across, up = vectors.reshape(-1, 1, 1, 4, 3).transpose(3, 0, 1, 2, 4)
    in_row = middle - source + _from_middle(columns)[:, None] * across
    directions = in_row + _from_middle(rows)[:, None, None] * up
    return np.broadcast_to(source, directions.shape), directions


class _CircularScan(ScanGeometry):
    """A scan about the z axis."""

    __slots__ = ("_pixel_size",)
    _per_view = ("angles",)

    def _set_circle(self, angles: Any, center: Any, pixel_size: Any) -> None:
        self._values = {
            "angles": per_view("angles", angles, (), "one axis, of radians"),
            "center": single_value("center", center, self._columns),
        }
        self._pixel_size = axis_sizes("pixel_size", pixel_size, 2)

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
        model: ``"joseph"``, which follows each ray, or ``"fourier"``, which uses the Fourier slice
            theorem and is many times faster on large slices. That one needs the angles and the
            centre as host numbers, and takes no pose.
    """

    __slots__ = ("_model",)

    def __init__(
        self,
        angles: npt.ArrayLike | Array,
        columns: int,
        *,
        center: float | Array | None = None,
        pixel_size: float | Sequence[float] = 1.0,
        voxel_size: float | Sequence[float] = 1.0,
        model: str = "joseph",
    ) -> None:
        self._set_sizes(None, columns, voxel_size)
        self._set_circle(angles, center, pixel_size)
        require_choice("model", model, ("joseph", "fourier"))
        self._model = model
        if model == "fourier" and self._arrays:
            name = next(iter(self._arrays))
            raise ContractError(
                f"{name} is a Warp array, but the Fourier model lays out its work on the host: "
                'give host numbers, or use model="joseph"'
            )
        (row_pitch, column_pitch), dz = self._pixel_size, self._voxel_size[0]
        if row_pitch != column_pitch and not math.isclose(row_pitch, dz, rel_tol=1e-6):
            raise ContractError(
                f"pixel_size has a row pitch of {row_pitch}, but the slices are {dz} apart, and in "
                "a parallel beam row r sees slice r: give voxel_size that z side, or pass the "
                "column pitch alone"
            )

    @property
    def model(self) -> str:
        """``"joseph"`` or ``"fourier"``."""
        return self._model

    @property
    def _beam(self) -> str:  # type: ignore[override]
        return "fourier" if self._model == "fourier" else "parallel"

    def _origins_and_directions(self, rows: int) -> tuple[Doubles, Doubles]:
        t = on_host(self.angles)[:, None, None]
        aside = (np.arange(self._columns) - on_host(self.center)) * self._pixel_size[1]
        height = _from_middle(rows)[:, None] * self._voxel_size[0]
        origins = np.stack(np.broadcast_arrays(aside * np.cos(t), aside * np.sin(t), height), -1)
        directions = np.stack([-np.sin(t), np.cos(t), 0 * t], -1)
        return origins, np.broadcast_to(directions, origins.shape)

    def __repr__(self) -> str:
        text = super().__repr__()
        return text if self._model == "joseph" else f"{text[:-1]}, model={self._model!r})"

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        slots = {"_model": "joseph"} | state[1]  # pickles need not name the model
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
            "center_row": single_value("center_row", center_row, self.rows),
            "source_to_axis": single_value("source_to_axis", source_to_axis),
            "source_to_detector": single_value("source_to_detector", source_to_detector),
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
        t, center, center_row, radius, distance = map(on_host, self._values.values())
        outward = np.stack([np.sin(t), -np.cos(t), 0 * t], axis=1)
        up = np.broadcast_to([0.0, 0.0, 1.0], outward.shape)
        u, v = np.cross(up, outward) * self.pixel_size[1], up * self.pixel_size[0]
        aside = ((self.columns - 1) / 2 - center) * u + ((self.rows - 1) / 2 - center_row) * v
        return np.hstack([radius * outward, (radius - distance) * outward + aside, u, v])

    def _origins_and_directions(self, rows: int) -> tuple[Doubles, Doubles]:
        return _cone_rays(self.to_vectors(), rows, self._columns)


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
    _per_view = ("vectors",)

    def __init__(
        self,
        vectors: npt.ArrayLike | Array,
        rows: int,
        columns: int,
        *,
        voxel_size: float | Sequence[float] = 1.0,
    ) -> None:
        self._set_sizes(require_count("rows", rows), columns, voxel_size)
        self._values = {"vectors": per_view("vectors", vectors, (12,), "shape (views, 12)")}

    @property
    def vectors(self) -> Doubles | Array:
        """Each view's source, detector middle, column step and row step."""
        return self._values["vectors"]

    @property
    def rows(self) -> int:
        """The detector's height in pixels."""
        return self._rows or 0

    def _origins_and_directions(self, rows: int) -> tuple[Doubles, Doubles]:
        return _cone_rays(on_host(self.vectors), rows, self._columns)


class Rays(ScanGeometry):
    """Any rays, one for each pixel: a curved detector, laminography, a parametrisation of your own.

    A ray is the whole line through its origin, on both sides. It is immutable. An array that is
    given as a Warp array is read at every call, and can get a gradient. See :doc:`/rays`.

    Args:
        origins: A point on each ray, as (x, y, z) from the middle of the grid. Its shape is
            (views, rows, columns, 3). Host numbers, or a Warp array of float32 or float64.
        directions: Each ray's direction, in the same form. Its length may be anything but 0.
        voxel_size: One number, or (z, y, x) sides, in the origins' unit.
    """

    __slots__ = ()
    _per_view = ("origins", "directions")
    _beam = "rays"

    def __init__(
        self,
        origins: npt.ArrayLike | Array,
        directions: npt.ArrayLike | Array,
        *,
        voxel_size: float | Sequence[float] = 1.0,
    ) -> None:
        form = "shape (views, rows, columns, 3)"
        self._values = {
            name: per_view(name, given, (None, None, 3), form, keeps_float32=True)
            for name, given in (("origins", origins), ("directions", directions))
        }
        views, rows, columns, _ = shape = self.origins.shape
        if self.directions.shape != shape:
            raise ContractError(
                f"directions has shape {self.directions.shape}, but origins has shape {shape}: "
                "give both a value for every ray"
            )
        _require_few_rays(views * rows * columns)
        self._set_sizes(rows, columns, voxel_size)
        if isinstance(self.directions, np.ndarray):
            without_direction = np.flatnonzero(~self.directions.any(axis=-1))
            if without_direction.size:
                where = indices_of(without_direction[0], (views, rows, columns))
                raise ContractError(f"directions[{where}] must be {HAS_LENGTH}")

    @property
    def origins(self) -> npt.NDArray[np.floating] | Array:
        """A point on each ray."""
        return self._values["origins"]

    @property
    def directions(self) -> npt.NDArray[np.floating] | Array:
        """Each ray's direction."""
        return self._values["directions"]

    @property
    def rows(self) -> int:
        """The detector's height in pixels."""
        return self._rows or 0

    def _origins_and_directions(self, rows: int) -> tuple[Doubles, Doubles]:
        return on_host(self.origins), on_host(self.directions)
