"""The rays of a fan beam, and the exact adjoint of projecting a stack of images along them.

The projector is that of ``parallel_beam``. The rays of a view are not parallel here, so the *ray
table* has a row for each of them: (offset, 0, per_line, ±spacing), with the same meanings. It has
the height and width of a stacked sinogram, so that one index finds both a ray and its values.

The adjoint gathers. Whichever its driving axis is, a ray has weight in a voxel only if it crosses
the diamond whose corners are the centres of that voxel's four neighbours. The columns onto which
the diamond projects are the voxel's *footprint*, and the *view table* serves to find them. Its rows
are (cos θ, sin θ, source_to_detector / pitch, center).

No ray is clipped at the source, which must stay ``CLEARANCE`` outside the circle around the grid.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import floored, fma, hat, not_a_number, quotient, rounded_integer
from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection.stacks import (
    GATHER_FIELDS,
    RUN,
    Tiling,
    load_view,
    locator,
    stack_functions,
    store_view,
    unstacker,
)
from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel
from xraygrad_kernels.runtime.memory import loader
from xraygrad_kernels.runtime.status import halted

#: The diamonds of a patch of up to 2 × 2 voxels lie within this many longest sides of its middle.
_PATCH_RADIUS = wp.constant(2.0)
#: The least distance from the source to the circle around the grid, in a voxel's longest sides.
CLEARANCE = _PATCH_RADIUS + 1.0
#: The diamonds are enlarged by this factor, so that rounding drops no ray from a footprint.
_MARGIN = wp.constant(1.004)
#: The number of views that the adjoint takes in step. It divides ``RUN``.
_VIEWS_IN_STEP = wp.constant(4)

_Arguments: Any = arguments(
    **GATHER_FIELDS,
    table=wp.uint64,  # float32, (height, width, 4)
    view_table=wp.uint64,  # float32, (height, 4), in which view k is row k + 1
    **dict.fromkeys(("dy", "dx", "source_to_axis"), wp.float32),  # in a voxel's longest sides
)


@cache
def table_kernel(angle_type: DType, center_type: DType, distance_type: DType) -> Kernel:
    """Make the kernel that computes both tables in float64. Their borders repeat the end views.

    The rays of a view that is not valid have a spacing of NaN.
    """
    load_angle, load_center = loader(angle_type), loader(center_type)
    load_distance = loader(distance_type)
    Arguments: Any = arguments(
        table=wp.uint64,
        view_table=wp.uint64,
        angles=wp.uint64,  # angle_type, (views,), radians
        center=wp.uint64,  # center_type, (1,), the detector column of the rotation axis
        source_to_detector=wp.uint64,  # distance_type, (1,), a length
        **dict.fromkeys(("views", "width"), wp.int32),
        **dict.fromkeys(("ny", "nx"), wp.float64),
        **dict.fromkeys(("dy", "dx", "pitch", "source_to_axis"), wp.float64),  # lengths
    )

    @kernel("fan_table", Arguments)
    def fan_table(a: Arguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items:
            return
        line = item // a.width
        column = item % a.width - 1
        angle = wp.float64(load_angle(a.angles, wp.int64(wp.clamp(line - 1, 0, a.views - 1))))
        center = wp.float64(load_center(a.center, wp.int64(0)))
        distance = wp.float64(load_distance(a.source_to_detector, wp.int64(0))) / a.pitch
        cos = wp.cos(angle)
        sin = wp.sin(angle)
        if column < 0:
            store_view(a.view_table, line, wp.vec4(wp.vec4d(cos, sin, distance, center)))
        # The ray is the line on which per_x·x + per_y·y = moment, in voxels from the grid's middle.
        tangent = (wp.float64(column) - center) / distance
        per_x = a.dx * (cos + tangent * sin)
        per_y = a.dy * (tangent * cos - sin)
        moment = a.source_to_axis * tangent
        along_y = wp.abs(per_x) >= wp.abs(per_y)
        across = wp.where(along_y, per_x, per_y)
        per_line = -wp.where(along_y, per_y, per_x) / across
        one = wp.float64(1)
        middle = (wp.where(along_y, a.nx, a.ny) - one) / wp.float64(2)
        middle_line = (wp.where(along_y, a.ny, a.nx) - one) / wp.float64(2)
        offset = middle + moment / across - middle_line * per_line
        spacing = a.dx * a.dy * wp.sqrt(one + tangent * tangent) / wp.abs(across)
        if not (distance > wp.float64(0) and wp.isfinite(distance)):
            spacing = not_a_number(spacing)
        signed = wp.where(along_y, spacing, -spacing)
        store_view(a.table, item, wp.vec4(wp.vec4d(offset, wp.float64(0), per_line, signed)))

    return fan_table


@wp.func(inline=True)
def _footprint(a: _Arguments, view: int, middle: wp.vec2, half: wp.vec2) -> tuple[int, int]:
    """Return the first and last column whose rays may touch a patch of voxels.

    ``middle`` is the patch's (x, y) in longest sides. Its voxels lie up to ``half`` voxels from it.
    """
    row = load_view(a.view_table, view + 1)
    cos = row[0]
    sin = row[1]
    depth = fma(middle[1], cos, fma(-middle[0], sin, a.source_to_axis))
    tangent = quotient(fma(middle[0], cos, middle[1] * sin), depth)
    per_x = a.dx * wp.abs(fma(tangent, sin, cos))
    per_y = a.dy * wp.abs(fma(tangent, cos, -sin))
    extent = fma(half[0], per_x, fma(half[1], per_y, _MARGIN * wp.max(per_x, per_y)))
    reach = quotient(extent, depth - _PATCH_RADIUS)
    edge = float(a.in_cells - 1)
    left = wp.clamp(fma(tangent - reach, row[2], row[3]), -1.0, edge)
    right = wp.clamp(fma(tangent + reach, row[2], row[3]), -1.0, edge)
    return rounded_integer(floored(left)) + 1, rounded_integer(floored(right))


@cache
def backproject_kernel(tiling: Tiling, accumulate: bool) -> Kernel:
    """Make the adjoint. A thread takes a patch of voxels in a few images at once.

    Neighbouring voxels meet mostly the same rays, so a patch saves loads. A thread goes through the
    footprints of several views in step, so that their loads overlap. A ray beyond its footprint has
    weight 0.
    """
    Stack, Total, origin, add_weighted, _ = stack_functions(tiling.stacking)
    locate = locator(tiling, _Arguments)
    unstack = unstacker(tiling.stacking, _Arguments, accumulate, False)
    per_thread, (patch_lines, patch_cells) = tiling.stacking.per_thread, tiling.patch
    voxels = patch_lines * patch_cells
    Parts, Totals = (wp.types.matrix((voxels, per_thread), t) for t in (wp.float32, wp.float64))

    @wp.func_native(f"""
        #pragma unroll
        for (int k = 0; k < {per_thread}; ++k)
            parts.data[voxel][k] = fmaf(weight, values.c[k], parts.data[voxel][k]);
    """)
    def add_to_voxel(parts: wp.ref[Parts], voxel: int, weight: float, values: Stack) -> None: ...

    @kernel("backproject_fan", _Arguments, launch_bounds=tiling.threads)
    def backproject(a: _Arguments) -> None:
        chunk, lane, y, x = locate(a, a.first + wp.tid())
        if halted(a.status) or y >= a.lines or x >= a.cells:
            return
        sinogram = origin(a.stacked, wp.int64(chunk), wp.int64(a.height * a.width), lane)
        half = 0.5 * wp.vec2(float(patch_cells - 1), float(patch_lines - 1))
        middle = wp.vec2(
            (centred(x, a.cells) + half[0]) * a.dx, -(centred(y, a.lines) + half[1]) * a.dy
        )
        totals = Totals()
        for run in range(0, a.in_lines, RUN):
            parts = Parts()
            for view in range(run, wp.min(run + RUN, a.in_lines), _VIEWS_IN_STEP):
                firsts = wp.vector(dtype=wp.int32, length=_VIEWS_IN_STEP)
                taps = int(1)  # at least one ray, so that an invalid view's NaN is not lost
                for k in range(_VIEWS_IN_STEP):
                    first, last = _footprint(a, view + k, middle, half)
                    firsts[k] = first
                    taps = wp.max(taps, last - first + 1)
                for tap in range(taps):
                    for k in range(_VIEWS_IN_STEP):
                        cell = (view + k + 1) * a.width + 1 + wp.min(firsts[k] + tap, a.in_cells)
                        ray = load_view(a.table, cell)
                        values = add_weighted(Stack(), wp.abs(ray[3]), sinogram, cell)
                        for voxel in range(voxels):
                            at_y = float(y + voxel // patch_cells)
                            at_x = float(x + voxel % patch_cells)
                            j = wp.where(ray[3] > 0.0, at_y, at_x)
                            i = wp.where(ray[3] > 0.0, at_x, at_y)
                            add_to_voxel(parts, voxel, hat(fma(j, ray[2], ray[0]) - i), values)
            totals += Totals(parts)
        for voxel in range(voxels):
            line = y + voxel // patch_cells
            place = x + voxel % patch_cells
            if line < a.lines and place < a.cells:
                unstack(a, Total(totals[voxel]), chunk, lane, line, place)

    return backproject
