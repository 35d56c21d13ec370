"""The position of each view's source and detector, from a geometry and a pose, in float64.

A view is four vectors: the source, the middle of the detector, and the offsets from one column to
the next and from one row to the next. A parallel beam's source is infinitely far away, so it is
stored as the direction in which it lies. The *laboratory frame* is the geometry's own, before the
pose moves the volume.
"""

from typing import Any

import warp as wp

from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.runtime.build import arguments

#: The arrays that place the rays. Those that a geometry lacks have address 0.
PARAMETERS = (
    "vectors",  # (views, 4, 3), lengths; a geometry has either these or the next five
    "angles",  # (views,), radians
    "center",  # (1,), the detector column of the rotation axis
    "center_row",  # (1,), the detector row that is level with the source
    "source_to_axis",  # (1,), a length
    "source_to_detector",  # (1,), a length
    "pose",  # (6,) or (views, 6), for each of ``poses``: a rotation vector in radians, and a shift
)
#: The sizes of the volume and of the projections.
EXTENT = dict.fromkeys(("nx", "ny", "nz", "views", "rows", "columns"), wp.int32)

Vectors = wp.types.matrix((4, 3), wp.float64)
# Each parameter is float32 or float64, as its *_bytes field says, like its gradient and tangent.
# dx, dy, dz and the pitches are lengths, in the geometry's unit.
# table: (poses, views, VIEW_ROWS, 4), which ray_table describes.
# tilted_views: float64, (blocks,), the number of each block's views that are not upright.
# ray_gradients: float64, (poses, views, 7, 3), the gradients of the table's first seven rows.
Placing: Any = arguments(
    **EXTENT,
    **dict.fromkeys((*PARAMETERS, *(f"out_grad_{name}" for name in PARAMETERS)), wp.uint64),
    **{f"tangent_{name}": wp.uint64 for name in PARAMETERS},
    **{f"{name}_bytes": wp.int32 for name in PARAMETERS},
    **dict.fromkeys(("dx", "dy", "dz", "row_pitch", "column_pitch"), wp.float64),
    **dict.fromkeys(("table", "tilted_views", "ray_gradients"), wp.uint64),
    pose_stride=wp.int32,  # 6, or 0 if one pose serves every view
    poses=wp.int32,  # the size of the batch if the pose has a batch axis, and otherwise 1
    pose_size=wp.int32,  # the numbers in the pose of one element of the batch
    merged=wp.int32,  # whether one block fills the table for all poses, and not one block for each
    planar=wp.int32,  # whether every ray stays within one slice
    operand=wp.int32,  # 0, or 1 + the operand number under which a degenerate view is reported
    accumulate=wp.int32,
)


@wp.func_native("return !address ? 0 : bytes == 8 ? ((double*)address)[k] : ((float*)address)[k];")
def _read(address: wp.uint64, bytes: int, k: int) -> wp.float64:
    """Load element k of an array whose floats have this many bytes. A missing array reads as 0."""


@wp.func
def is_cone(a: Placing) -> wp.float64:
    """Return 1 for a cone beam and 0 for a parallel one: the source's homogeneous coordinate."""
    return wp.float64(wp.where((a.vectors | a.source_to_axis) != wp.uint64(0), 1.0, 0.0))


@wp.func
def read_vector(address: wp.uint64, bytes: int, k: int) -> wp.vec3d:
    """Load elements k to k + 2, as ``_read`` does."""
    x = _read(address, bytes, k)
    return wp.vec3d(x, _read(address, bytes, k + 1), _read(address, bytes, k + 2))


@wp.func_native("""
    if (!address) return 1;
    if (accumulate) value += bytes == 8 ? ((double*)address)[k] : ((float*)address)[k];
    if (bytes == 8) ((double*)address)[k] = value; else value = ((float*)address)[k] = value;
    return value > -INFINITY && value < INFINITY;
""")
def write_gradient(
    address: wp.uint64, bytes: int, k: int, value: wp.float64, accumulate: int
) -> int:
    """Store element k of an optional gradient. Return 0 if it is not finite, and otherwise 1."""


@wp.func
def lab_vectors(a: Placing, view: int) -> Vectors:
    """Return a view's four vectors in the laboratory frame."""
    if a.vectors != wp.uint64(0):
        given = Vectors()
        for k in range(4):
            given[k] = read_vector(a.vectors, a.vectors_bytes, 12 * view + 3 * k)
        return given
    zero = wp.float64(0)
    angle = _read(a.angles, a.angles_bytes, view)
    source = wp.vec3d(wp.sin(angle), -wp.cos(angle), zero)
    across = wp.vec3d(wp.cos(angle), wp.sin(angle), zero) * a.column_pitch
    up = wp.vec3d(zero, zero, a.row_pitch)
    middle = across * (wp.float64(-centred(0, a.columns)) - _read(a.center, a.center_bytes, 0))
    if a.source_to_axis != wp.uint64(0):
        radius = _read(a.source_to_axis, a.source_to_axis_bytes, 0)
        middle += source * (radius - _read(a.source_to_detector, a.source_to_detector_bytes, 0))
        height = wp.float64(-centred(0, a.rows)) - _read(a.center_row, a.center_row_bytes, 0)
        middle += up * height
        source *= radius
    return wp.matrix_from_rows(source, middle, across, up)


@wp.func
def outward(a: Placing, lab: Vectors) -> wp.vec3d:
    """Return the unit vector from the axis towards the source of a circular scan."""
    return wp.vec3d(lab[2, 1], -lab[2, 0], wp.float64(0)) / a.column_pitch


@wp.func
def turned(vectors: Vectors, turn: wp.vec3d) -> Vectors:
    """Return the rate at which the four vectors change under this angular velocity."""
    return -vectors * wp.skew(turn)


@wp.func
def lab_tangents(a: Placing, view: int, lab: Vectors) -> Vectors:
    """Return the tangents of ``lab_vectors``, which are given as ``lab``."""
    zero = wp.float64(0)
    tangents = turned(lab, wp.vec3d(zero, zero, _read(a.tangent_angles, a.angles_bytes, view)))
    radius = _read(a.tangent_source_to_axis, a.source_to_axis_bytes, 0)
    distance = _read(a.tangent_source_to_detector, a.source_to_detector_bytes, 0)
    middle = outward(a, lab) * (radius - distance)
    middle -= lab[2] * _read(a.tangent_center, a.center_bytes, 0)
    middle -= lab[3] * _read(a.tangent_center_row, a.center_row_bytes, 0)
    tangents += wp.matrix_from_rows(outward(a, lab) * radius, middle, wp.vec3d(), wp.vec3d())
    given = Vectors()
    for k in range(4):
        given[k] = read_vector(a.tangent_vectors, a.vectors_bytes, 12 * view + 3 * k)
    return tangents + given


@wp.func
def pose_index(a: Any, view: int, element: int) -> int:
    """Return where a view's six numbers start in the pose, for one element of the batch."""
    return element * a.pose_size + view * a.pose_stride


@wp.func
def pose_tangents(a: Any, view: int, element: int) -> tuple[wp.vec3d, wp.vec3d]:
    """Return the tangents of a view's rotation vector and shift."""
    at = pose_index(a, view, element)
    turn = read_vector(a.tangent_pose, a.pose_bytes, at)
    return turn, read_vector(a.tangent_pose, a.pose_bytes, at + 3)


@wp.func
def pose_of(a: Any, view: int, element: int) -> tuple[wp.mat33d, wp.mat33d, wp.vec3d]:
    """Return a view's rotation matrix by Rodrigues' formula, its Jacobian, and the shift.

    The Jacobian is the left Jacobian of SO(3). It takes a change of the rotation vector to the
    small rotation that this causes in the laboratory frame.
    """
    identity = wp.identity(3, dtype=wp.float64)
    if a.pose == wp.uint64(0):
        return identity, identity, wp.vec3d()
    at = pose_index(a, view, element)
    omega = read_vector(a.pose, a.pose_bytes, at)
    angle = wp.max(wp.length(omega), wp.float64(1.0e-30))
    K = wp.skew(omega)
    K2 = K * K
    sinc = wp.sin(angle) / angle
    half_sinc = wp.sin(angle / wp.float64(2)) / angle
    versine = wp.float64(2) * half_sinc * half_sinc
    rotation = identity + sinc * K + versine * K2
    jacobian = identity + versine * K + (wp.float64(1) - sinc) / (angle * angle) * K2
    return rotation, jacobian, read_vector(a.pose, a.pose_bytes, at + 3)


@wp.func
def shifted(a: Placing, vectors: Vectors, shift: wp.vec3d) -> Vectors:
    """Move the origin to the middle of the shifted volume. This changes points, not directions."""
    points = wp.vec4d(is_cone(a), wp.float64(1), wp.float64(0), wp.float64(0))
    return vectors - wp.outer(points, shift)


@wp.func
def per_voxel(a: Placing) -> wp.mat33d:
    """Return the matrix that converts lengths to voxels. The grid's y index runs against y."""
    return wp.diag(wp.cw_div(wp.vec3d(wp.float64(1)), wp.vec3d(a.dx, -a.dy, a.dz)))
