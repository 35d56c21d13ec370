"""Where a geometry and a pose put each view, in float64.

A view is four vectors: its source, the detector's middle, and the steps to the next column and
row. A parallel beam's source is infinitely far, and is held as the direction in which it lies.
"""

from typing import Any

import warp as wp

from xraygrad_kernels.runtime.build import arguments

#: The arrays that may place the rays. Those that a geometry lacks have address 0.
PARAMETERS = (
    *("vectors", "angles", "center", "center_row"),
    *("source_to_axis", "source_to_detector", "pose"),
)
#: The fields that say how large the grid and the detector are.
EXTENT = dict.fromkeys(("nx", "ny", "nz", "views", "rows", "columns"), wp.int32)

Vectors = wp.types.matrix((4, 3), wp.float64)
Placing: Any = arguments(
    **EXTENT,
    **dict.fromkeys((*PARAMETERS, *(f"out_grad_{name}" for name in PARAMETERS)), wp.uint64),
    **{f"{name}_bytes": wp.int32 for name in PARAMETERS},
    **dict.fromkeys(("dx", "dy", "dz", "row_pitch", "column_pitch"), wp.float64),
    **dict.fromkeys(("table", "tilted_views", "ray_gradients"), wp.uint64),
    pose_stride=wp.int32,  # 0 if one pose serves every view
    planar=wp.int32,
    operand=wp.int32,  # one more than the number under which to report a bad view, or 0
    accumulate=wp.int32,
)


@wp.func_native("return bytes == 8 ? ((double*)address)[k] : ((float*)address)[k];")
def _read(address: wp.uint64, bytes: int, k: int) -> wp.float64: ...


@wp.func
def centred(index: int, size: int) -> float:
    return float(index) - 0.5 * float(size - 1)


@wp.func
def is_cone(a: Placing) -> wp.float64:
    return wp.float64(wp.where((a.vectors | a.source_to_axis) != wp.uint64(0), 1.0, 0.0))


@wp.func
def _triple(address: wp.uint64, bytes: int, k: int) -> wp.vec3d:
    return wp.vec3d(
        _read(address, bytes, k), _read(address, bytes, k + 1), _read(address, bytes, k + 2)
    )


@wp.func
def in_the_room(a: Placing, view: int) -> Vectors:
    if a.vectors != wp.uint64(0):
        given = Vectors()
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
def pose_of(a: Placing, view: int) -> tuple[wp.mat33d, wp.mat33d, wp.vec3d]:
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
def shifted(a: Placing, vectors: Vectors, shift: wp.vec3d) -> Vectors:
    """Seen from the middle of the volume. Only points move."""
    points = wp.vec4d(is_cone(a), wp.float64(1), wp.float64(0), wp.float64(0))
    return vectors - wp.outer(points, shift)


@wp.func
def per_voxel(a: Placing) -> wp.mat33d:
    return wp.diag(wp.cw_div(wp.vec3d(wp.float64(1)), wp.vec3d(a.dx, -a.dy, a.dz)))
