"""Feldkamp's backprojection, which interpolates where a voxel's shadow falls.

The projector's transpose would not do here: its weights ripple where rays and voxels differ in
spacing. Lengths are in pixels at the axis.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.runtime.build import Kernel, arguments, kernel
from xraygrad_kernels.runtime.memory import block_loader, loader, storer

_load, _load_turn = loader(wp.float32), block_loader(wp.vec2)
_store = storer(wp.float32, wp.float64, False)
_Arguments: Any = arguments(
    **dict.fromkeys(("filtered", "turns", "volume"), wp.uint64),  # turns are (cos t, sin t)
    **dict.fromkeys(("views", "rows", "columns", "size"), wp.int32),
    **dict.fromkeys(("center", "center_row", "distance"), wp.float32),
    bottom=wp.float32,  # the first slice's height
)


@wp.func
def _along_row(a: _Arguments, view: int, row: int, column: float) -> float:
    at = wp.int64(view * a.rows + wp.min(row, a.rows - 1)) * wp.int64(a.columns) + wp.int64(column)
    return wp.lerp(_load(a.filtered, at), _load(a.filtered, at + wp.int64(1)), wp.frac(column))


@cache
def feldkamp_kernel() -> Kernel:
    """One thread per voxel. Above and below the detector, its last rows are taken to go on."""

    @kernel("feldkamp", _Arguments)
    def feldkamp(a: _Arguments) -> None:
        voxel = a.first + wp.tid()
        if voxel >= a.items:
            return
        x = centred(voxel % a.size, a.size)
        y = -centred(voxel // a.size % a.size, a.size)
        z = a.bottom + float(voxel // a.size // a.size)
        total = wp.float64(0)
        for view in range(a.views):
            turn = _load_turn(a.turns, view)
            gain = a.distance / (a.distance + y * turn[0] - x * turn[1])
            column = a.center + gain * (x * turn[0] + y * turn[1])
            if gain > 0.0 and column >= 0.0 and column < float(a.columns - 1):
                row = wp.clamp(a.center_row + gain * z, 0.0, float(a.rows - 1))
                below = _along_row(a, view, int(row), column)
                above = _along_row(a, view, int(row) + 1, column)
                total += wp.float64(gain * gain * wp.lerp(below, above, wp.frac(row)))
        _store(a.volume, wp.int64(voxel), total)

    return feldkamp
