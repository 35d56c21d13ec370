"""From a geometry and a pose to a table of rays, and from the table's gradient back.

A view is four vectors: its source, the detector's middle, and the steps to the next column and
row. A parallel beam's source is infinitely far, and is held as the direction in which it lies.

Rays are in voxels from the middle of the grid, as (cell, line, slice). Each has a direction d and
a moment n, which is p × d for any point p on it. Both are affine in the pixel's (column, row) from
the detector's middle, and neither grows with the distance to the source, so float32 holds them.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.bits import fma, not_a_number
from xraygrad_kernels.build import Kernel, arguments, kernel
from xraygrad_kernels.memory import block_loader, loader, storer
from xraygrad_kernels.reduction import block_sum
from xraygrad_kernels.stacks import load_view
from xraygrad_kernels.status import Flag, halted, name_offender, raise_flags

#: The arrays that may place the rays. Those that a geometry lacks have address 0.
PARAMETERS = (
    *("vectors", "angles", "center", "center_row"),
    *("source_to_axis", "source_to_detector", "pose"),
)
#: A view's rows in the table, each a vec4. d and n take three each: at the middle, per column and
#: per row. The last three take a point to (column·w, row·w, w), where w is 0 at the source.
DIRECTION, MOMENT, SOURCE, CAMERA, VIEW_ROWS = 0, 3, 6, 7, 10
#: The numbers in the gradient of a view's d and n.
SLOPES = 18
#: The fields that say how large the grid and the detector are.
EXTENT = dict.fromkeys(("nx", "ny", "nz", "views", "rows", "columns"), wp.int32)

_GRADIENT = Flag.GRADIENT.value
_Vectors = wp.types.matrix((4, 3), wp.float64)
_Totals = wp.types.vector(10, wp.float64)
_load_slopes = block_loader(wp.mat33d)
_load_count, _store_count = loader(wp.float64), storer(wp.float64, wp.float64, False)
_Arguments: Any = arguments(
    **EXTENT,
    **dict.fromkeys((*PARAMETERS, *(f"out_grad_{name}" for name in PARAMETERS)), wp.uint64),
    **{f"{name}_bytes": wp.int32 for name in PARAMETERS},
    **dict.fromkeys(("dx", "dy", "dz", "row_pitch", "column_pitch"), wp.float64),
    **dict.fromkeys(("table", "leaning", "slopes"), wp.uint64),
    pose_stride=wp.int32,  # 0 if one pose serves every view
    planar=wp.int32,
    operand=wp.int32,  # one more than the number under which to report a bad view, or 0
    accumulate=wp.int32,
)


@wp.func_native("return bytes == 8 ? ((double*)address)[k] : ((float*)address)[k];")
def _read(address: wp.uint64, bytes: int, k: int) -> wp.float64: ...


@wp.func_native("""
    if (!address) return true;
    if (add) value += bytes == 8 ? ((double*)address)[k] : ((float*)address)[k];
    if (bytes == 8) ((double*)address)[k] = value; else value = ((float*)address)[k] = value;
    return value > -INFINITY && value < INFINITY;
""")
def _write(address: wp.uint64, bytes: int, k: int, value: wp.float64, add: int) -> bool: ...


@wp.func_native("((wp::vec4*)table)[k] = wp::vec4(v.c[0], v.c[1], v.c[2], w);")
def _store_row(table: wp.uint64, k: int, v: wp.vec3d, w: wp.float64) -> None: ...


@wp.func
def view_row(table: wp.uint64, view: int, row: int) -> wp.vec3:
    v = load_view(table, view * VIEW_ROWS + row)
    return wp.vec3(v[0], v[1], v[2])


@wp.func
def step(amount: float, by: wp.vec3, start: wp.vec3) -> wp.vec3:
    return wp.vec3(
        fma(amount, by[0], start[0]), fma(amount, by[1], start[1]), fma(amount, by[2], start[2])
    )


@wp.func
def at_pixel(table: wp.uint64, view: int, first: int, column: float, row: float) -> wp.vec3:
    """A ray's ``DIRECTION`` or ``MOMENT``."""
    level = step(column, view_row(table, view, first + 1), view_row(table, view, first))
    return step(row, view_row(table, view, first + 2), level)


@wp.func
def centred(index: int, size: int) -> float:
    return float(index) - 0.5 * float(size - 1)


@wp.func
def fastest_axis(d: wp.vec3) -> int:
    """The axis along which a ray steps."""
    size = wp.abs(d)
    return wp.where(size[2] > wp.max(size[0], size[1]), 2, wp.where(size[0] > size[1], 0, 1))


@wp.func
def step_length(d: wp.vec3, sides: wp.vec3) -> float:
    return wp.length(wp.cw_mul(d, sides)) / wp.max(wp.abs(d))


@wp.func
def any_leaning(address: wp.uint64) -> bool:
    """Whether some view is not *upright*, as ``_is_upright`` defines it."""
    return _load_count(address, wp.int64(0)) != wp.float64(0)


@wp.func
def _is_cone(a: _Arguments) -> wp.float64:
    return wp.float64(wp.where((a.vectors | a.source_to_axis) != wp.uint64(0), 1.0, 0.0))


@wp.func
def _triple(address: wp.uint64, bytes: int, k: int) -> wp.vec3d:
    return wp.vec3d(
        _read(address, bytes, k), _read(address, bytes, k + 1), _read(address, bytes, k + 2)
    )


@wp.func
def _in_the_room(a: _Arguments, view: int) -> _Vectors:
    if a.vectors != wp.uint64(0):
        given = _Vectors()
        for k in range(4):
            given[k] = _triple(a.vectors, a.vectors_bytes, 12 * view + 3 * k)
        return given
    zero = wp.float64(0)
    t = _read(a.angles, a.angles_bytes, view)
    source = wp.vec3d(wp.sin(t), -wp.cos(t), zero)
    across = wp.vec3d(wp.cos(t), wp.sin(t), zero) * a.column_pitch
    up = wp.vec3d(zero, zero, a.row_pitch)
    middle = across * (wp.float64(-centred(0, a.columns)) - _read(a.center, a.center_bytes, 0))
    if a.source_to_axis != wp.uint64(0):
        radius = _read(a.source_to_axis, a.source_to_axis_bytes, 0)
        middle += source * (radius - _read(a.source_to_detector, a.source_to_detector_bytes, 0))
        middle += up * (
            wp.float64(-centred(0, a.rows)) - _read(a.center_row, a.center_row_bytes, 0)
        )
        source *= radius
    return wp.matrix_from_rows(source, middle, across, up)


@wp.func
def _pose(a: _Arguments, view: int) -> tuple[wp.mat33d, wp.mat33d, wp.vec3d]:
    """The rotation, the turn in the room per unit of each rotation parameter, and the shift."""
    identity = wp.identity(3, dtype=wp.float64)
    if a.pose == wp.uint64(0):
        return identity, identity, wp.vec3d()
    turn = _triple(a.pose, a.pose_bytes, view * a.pose_stride)
    angle = wp.max(wp.length(turn), wp.float64(1.0e-30))
    once = wp.skew(turn)
    twice = once * once
    sinc = wp.sin(angle) / angle
    half_sinc = wp.sin(angle / wp.float64(2)) / angle
    versine = wp.float64(2) * half_sinc * half_sinc
    rotation = identity + sinc * once + versine * twice
    rates = identity + versine * once + (wp.float64(1) - sinc) / (angle * angle) * twice
    return rotation, rates, _triple(a.pose, a.pose_bytes, view * a.pose_stride + 3)


@wp.func
def _shifted(a: _Arguments, vectors: _Vectors, shift: wp.vec3d) -> _Vectors:
    """Seen from the middle of the volume. Only points move."""
    points = wp.vec4d(_is_cone(a), wp.float64(1), wp.float64(0), wp.float64(0))
    return vectors - wp.outer(points, shift)


@wp.func
def _per_voxel(a: _Arguments) -> wp.mat33d:
    return wp.diag(wp.cw_div(wp.vec3d(wp.float64(1)), wp.vec3d(a.dx, -a.dy, a.dz)))


@wp.func
def _is_upright(a: _Arguments, v: _Vectors, d: wp.vec3d, det: wp.float64) -> bool:
    """Whether detector columns run along z, no ray steps along z, and the source is well clear."""
    zero = wp.float64(0)
    cone = _is_cone(a)
    if v[3, 0] != zero or v[3, 1] != zero:
        return False
    level = wp.max(wp.abs(d[0]), wp.abs(d[1]))
    if cone != zero:
        level = wp.abs(d[0] * v[2, 1] - d[1] * v[2, 0]) / (wp.abs(v[2, 0]) + wp.abs(v[2, 1]))
    rise = wp.abs(v[2, 2]) * wp.float64(a.columns) + wp.abs(v[3, 2]) * wp.float64(a.rows)
    normal = wp.cross(v[2], v[3]) / det
    corner = wp.vec3d(wp.float64(a.nx + 1), wp.float64(a.ny + 1), zero) / wp.float64(2)
    depth = -wp.dot(v[0], normal)
    nearest = depth - cone * wp.dot(wp.abs(normal), corner)
    few_rows = a.planar != 0 or nearest * wp.abs(v[3, 2]) * wp.float64(a.rows + 8) > wp.float64(1)
    shallow = wp.abs(d[2]) + cone * rise / wp.float64(2) < wp.float64(0.999) * level
    return shallow and few_rows and nearest > wp.float64(0.05) * wp.abs(depth)


@cache
def table_kernel() -> Kernel:
    """One block fills the table, and counts the views that lean. A bad view's rows are NaN."""

    @kernel("view_table", _Arguments)
    def view_table(a: _Arguments) -> None:
        zero = wp.float64(0)
        cone = _is_cone(a)
        leaning = wp.float64(0)
        for view in range(wp.tid(), a.views, a.items):
            rotation, _rates, shift = _pose(a, view)
            v = _shifted(a, _in_the_room(a, view), shift) * rotation * _per_voxel(a)
            d = cone * v[1] - v[0]
            normal = wp.cross(v[2], v[3])
            det = wp.dot(d, normal)
            box = wp.length(d) * wp.length(v[2]) * wp.length(v[3])
            pitches = wp.vec2d(wp.length(v[2]), wp.length(v[3]))
            sound = wp.abs(det) > wp.float64(1.0e-9) * box and box < wp.float64(1.0e36)
            if not (sound and wp.min(pitches) > wp.float64(1.0e-12)):
                det = not_a_number(det)
                if a.operand != 0:
                    name_offender(a.status, a.operand - 1, view)
            if not (det == det and _is_upright(a, v, d, det)):
                leaning += wp.float64(1)
            at = view * VIEW_ROWS
            scale = det / det / wp.length(d)
            for k in range(3):
                _store_row(
                    a.table, at + DIRECTION + k, wp.where(k == 0, d, cone * v[k + 1]) * scale, zero
                )
                _store_row(a.table, at + MOMENT + k, wp.cross(v[0], v[k + 1]) * scale, zero)
            _store_row(
                a.table,
                at + SOURCE,
                v[0] * wp.where(cone == zero, scale * wp.float64(1.0e12), cone),
                zero,
            )
            per_column = wp.cross(v[3], d) / det
            per_row = wp.cross(d, v[2]) / det
            _store_row(a.table, at + CAMERA, per_column, -wp.dot(v[1], per_column))
            _store_row(a.table, at + CAMERA + 1, per_row, -wp.dot(v[1], per_row))
            _store_row(a.table, at + CAMERA + 2, cone * normal / det, -wp.dot(v[0], normal) / det)
        leaning = block_sum(leaning)
        if wp.tid() == 0:
            _store_count(a.leaning, wp.int64(0), leaning)

    return view_table


@wp.func
def _torque(vectors: _Vectors, gradient: _Vectors) -> wp.vec3d:
    """The derivative as all four vectors turn together about each axis."""
    total = wp.vec3d()
    for k in range(4):
        total += wp.cross(vectors[k], gradient[k])
    return total


@cache
def parameters_kernel() -> Kernel:
    """One block takes each view's ``SLOPES`` back to the parameters."""

    @kernel("geometry_gradients", _Arguments)
    def geometry_gradients(a: _Arguments) -> None:
        if halted(a.status):
            return
        cone = _is_cone(a)
        shared = _Totals()  # of the pose, the two centres and the two distances
        finite = int(1)
        for view in range(wp.tid(), a.views, a.items):
            rotation, rates, shift = _pose(a, view)
            room = _in_the_room(a, view)
            moved = _shifted(a, room, shift)
            to_grid = rotation * _per_voxel(a)
            v = moved * to_grid
            of_d = _load_slopes(a.slopes, 2 * view)
            of_n = _load_slopes(a.slopes, 2 * view + 1)
            g = _Vectors()
            of_source = -of_d[0]
            for k in range(3):
                g[k + 1] = cone * of_d[k] + wp.cross(of_n[k], v[0])
                of_source += wp.cross(v[k + 1], of_n[k])
            g[0] = of_source
            g = g * wp.transpose(to_grid) / wp.length(cone * v[1] - v[0])

            of_turn = -_torque(moved, g) * rates
            of_shift = -(cone * g[0] + g[1])
            outward = wp.vec3d(room[2, 1], -room[2, 0], wp.float64(0)) / a.column_pitch
            own = _Totals(
                of_turn[0], of_turn[1], of_turn[2], of_shift[0], of_shift[1], of_shift[2],
                -wp.dot(g[1], room[2]), -wp.dot(g[1], room[3]),
                wp.dot(g[0] + g[1], outward), -wp.dot(g[1], outward),
            )  # fmt: skip
            shared += own
            of_angle = _torque(room, g)[2]
            finite &= int(_write(a.out_grad_angles, a.angles_bytes, view, of_angle, a.accumulate))
            for k in range(12):
                value = g[k // 3, k % 3]
                finite &= int(
                    _write(a.out_grad_vectors, a.vectors_bytes, 12 * view + k, value, a.accumulate)
                )
            for j in range(a.pose_stride):
                finite &= int(
                    _write(a.out_grad_pose, a.pose_bytes, 6 * view + j, own[j], a.accumulate)
                )
        for k in range(10):
            shared[k] = block_sum(shared[k])
        if wp.tid() == 0:
            for j in range(6 - a.pose_stride):
                finite &= int(_write(a.out_grad_pose, a.pose_bytes, j, shared[j], a.accumulate))
            finite &= int(_write(a.out_grad_center, a.center_bytes, 0, shared[6], a.accumulate))
            finite &= int(
                _write(a.out_grad_center_row, a.center_row_bytes, 0, shared[7], a.accumulate)
            )
            finite &= int(
                _write(
                    a.out_grad_source_to_axis, a.source_to_axis_bytes, 0, shared[8], a.accumulate
                )
            )
            finite &= int(
                _write(
                    a.out_grad_source_to_detector,
                    a.source_to_detector_bytes,
                    0,
                    shared[9],
                    a.accumulate,
                )
            )
        raise_flags(a.status, wp.where(finite == 0, _GRADIENT, 0))

    return geometry_gradients
