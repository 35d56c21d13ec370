"""Scan geometries: where each detector pixel's ray runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad._arguments import REALS, Array, require_array, require_count, require_number
from xraygrad._errors import ContractError
from xraygrad._registry import Registered
from xraygrad_kernels.domains import POSITIVE


def _sizes(name: str, value: Any, axes: int) -> tuple[float, ...]:
    """One positive size per axis."""
    sizes = [value] * axes if np.ndim(value) == 0 else list(value)
    if len(sizes) != axes:
        raise ContractError(f"{name} must be one number or {axes}, in array order, not {value!r}")
    return tuple(require_number(name, size, POSITIVE) for size in sizes)


def _angles(angles: Any) -> npt.NDArray[np.float64] | Array:
    if isinstance(angles, wp.array):
        values: npt.NDArray[np.float64] | Array = require_array("angles", angles, REALS)
    else:
        try:
            values = host = np.array(angles, dtype=np.float64)
        except (TypeError, ValueError):
            raise ContractError("angles must be a sequence of numbers, in radians") from None
        if host.ndim == 1 and (bad := np.flatnonzero(~np.isfinite(host))).size:
            raise ContractError(f"angles[{bad[0]}]={host[bad[0]]} must be finite")
        host.flags.writeable = False
    if values.ndim != 1:
        raise ContractError(f"angles has shape {values.shape} and must have one axis")
    return values


class ParallelBeam(Registered):
    """A parallel-beam scan about the z axis, in which detector row r sees slice r.

    It is immutable. See :doc:`/projection` for the axes.

    Args:
        angles: Each view's angle in radians: host numbers, or a Warp array read at every call.
        columns: The detector's width in pixels.
        center: The column on which the axis falls, with pixel centres at integers; the middle
            by default. A number, or a one-element Warp array read at every call.
        pixel_size: One number, or (row, column) pitches.
        voxel_size: One number, or (z, y, x) sides, in the same unit.
    """

    __slots__ = ("_angles", "_center", "_columns", "_pixel_size", "_voxel_size")

    def __init__(
        self,
        angles: npt.ArrayLike | Array,
        columns: int,
        *,
        center: float | Array | None = None,
        pixel_size: float | Sequence[float] = 1.0,
        voxel_size: float | Sequence[float] = 1.0,
    ) -> None:
        self._angles = _angles(angles)
        self._columns = require_count("columns", columns)
        self._center: float | Array = (
            require_array("center", center, REALS, (1,))
            if isinstance(center, wp.array)
            else require_number("center", (self._columns - 1) / 2 if center is None else center)
        )
        self._pixel_size = _sizes("pixel_size", pixel_size, 2)
        self._voxel_size = _sizes("voxel_size", voxel_size, 3)

    @property
    def angles(self) -> npt.NDArray[np.float64] | Array:
        """Each view's angle in radians."""
        return self._angles

    @property
    def columns(self) -> int:
        """The detector's width in pixels."""
        return self._columns

    @property
    def center(self) -> float | Array:
        """The column on which the axis falls."""
        return self._center

    @property
    def pixel_size(self) -> tuple[float, ...]:
        """The (row, column) pitches."""
        return self._pixel_size

    @property
    def voxel_size(self) -> tuple[float, ...]:
        """The (z, y, x) sides."""
        return self._voxel_size

    def __repr__(self) -> str:
        return (
            f"ParallelBeam(<{len(self._angles)} angles>, {self._columns}, center={self._center}, "
            f"pixel_size={self._pixel_size}, voxel_size={self._voxel_size})"
        )
