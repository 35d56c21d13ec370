"""The projector's derivative in its rays, and from those in the geometry and the pose."""

from functools import cache

import warp as wp

from xraygrad_kernels.projection.placement import (
    Placing,
    Vectors,
    centred,
    in_the_room,
    is_cone,
    per_voxel,
    pose_of,
    shifted,
)
from xraygrad_kernels.projection.ray_march import (
    RUN,
    Marching,
    Ray,
    Sums,
    crossing,
    marcher,
    ordered,
    thread_place,
)
from xraygrad_kernels.projection.ray_table import (
    DIRECTION,
    MOMENT,
    at_pixel,
    fastest_axis,
    step_length,
)
from xraygrad_kernels.runtime.build import Kernel, kernel
from xraygrad_kernels.runtime.memory import block_loader, loader, storer
from xraygrad_kernels.runtime.reduction import block_size, block_sum, warp_size, warp_sum
from xraygrad_kernels.runtime.status import Flag, halted, raise_flags

#: The numbers in the gradient of a view's d and n.
GRADIENTS_PER_VIEW = 18
_GRADIENT = Flag.GRADIENT.value
_Shared = wp.types.vector(10, wp.float64)
_load_slopes = block_loader(wp.mat33d)
_Totals = wp.types.vector(5, wp.float64)
_load = loader(wp.float32)
_load_wide, _store_wide = loader(wp.float64), storer(wp.float64, wp.float64, False)


@wp.func
def _unordered(v: wp.vec3, axis: int) -> wp.vec3:
    y = wp.where(axis == 0, v[1], wp.where(axis == 1, v[0], v[2]))
    return wp.vec3(wp.where(axis == 0, v[0], v[1]), y, wp.where(axis == 2, v[0], v[2]))


@cache
def ray_gradients_kernel(planar: bool) -> Kernel:
    """The derivative of Σ projections·(line integrals) in each view's d and n.

    Each warp leaves its sums in ``partials``, as [view][slope][warp].
    """
    aim, locate, interpolate, _, add_up = marcher(planar)

    @wp.func
    def sums_along(a: Marching, aimed: Ray, part: int) -> _Totals:
        # On a cell's edge, as nearly as float32 can tell, the slope is the mean of those on either
        # side. A nudge puts every such sample just inside the upper cell.
        nudge = 6.0e-8 * float(wp.max(wp.max(aimed.size), 32))
        ray = aimed
        ray.start = aimed.start + wp.vec2(nudge)
        totals = _Totals()
        for run in range(part, ray.first + ray.count, RUN * a.parts):
            if run + RUN * a.parts > ray.first:
                s, least = add_up(a, ray, run, False)
                kinks = wp.where(least < 2.0 * nudge, RUN, 0)
                for j in range(run, run + kinks * a.parts, a.parts):
                    t = float(j) - ray.middle
                    cell, f = locate(ray, t)
                    edge = wp.vec2i(int(f[0] < 2.0 * nudge), int(f[1] < 2.0 * nudge))
                    before = interpolate(a.volume, ray, j, cell - edge, f + wp.vec2(edge), False)
                    bend = 0.5 * (before - interpolate(a.volume, ray, j, cell, f, False))
                    v = wp.cw_mul(bend, wp.vec3(0.0, float(edge[0]), float(edge[1])))
                    s += Sums(0.0, v[1], v[2], t * v[1], t * v[2])
                totals += _Totals(s)
        return totals

    @wp.func
    def slopes_of(a: Marching, view: int, place: wp.vec3i) -> tuple[wp.vec3, wp.vec3]:
        """One line integral's derivative in its ray's d and n."""
        row = centred(place[0], a.rows)
        column = centred(place[1], a.columns)
        d = at_pixel(a.table, view, DIRECTION, column, row)
        n = at_pixel(a.table, view, MOMENT, column, row)
        sides = wp.vec3(a.dx, a.dy, a.dz)
        axis = fastest_axis(d)
        # A diagonal ray has a kink too, between stepping along x and along y.
        ways = wp.where(axis < 2 and wp.abs(wp.abs(d[0]) - wp.abs(d[1])) < 2.0e-7, 2, 1)
        of_d = wp.vec3()
        of_n = wp.vec3()
        for _way in range(ways):
            s = Sums(sums_along(a, aim(a, view, place[0], d, n, axis), place[2]))
            along = ordered(d, axis)
            start = crossing(n, axis)
            rate = 1.0 / along[0]
            spread = s[1] * start[0] + s[2] * start[1] + s[3] * along[1] + s[4] * along[2]
            stretch = wp.cw_mul(d, sides)
            of_d += _unordered(wp.vec3(-s[0] - spread * rate, s[3], s[4]) * rate, axis)
            of_d += wp.cw_mul(stretch, sides) * (s[0] / wp.length_sq(stretch))
            of_n += _unordered(wp.vec3(0.0, s[2], -s[1]) * wp.where(axis == 1, -rate, rate), axis)
            axis = 1 - axis
        length = step_length(d, sides) / float(ways)
        return of_d * length, of_n * length

    @kernel("ray_slopes", Marching, launch_bounds=(256, 3))
    def ray_slopes(a: Marching) -> None:
        if halted(a.status):
            return
        item = a.first + wp.tid()
        # Start where the forward pass ended, which may still be in the cache.
        block = a.items // block_size() - 1 - item // block_size()
        view = block // a.groups
        group = block % a.groups
        warps = block_size() // warp_size()
        warp = group * warps + item % block_size() // warp_size()
        across = (a.columns + a.wide - 1) // a.wide
        for tile in range(group, across * ((a.rows + a.tall - 1) // a.tall), a.groups):
            place = thread_place(a, view, tile // across, tile % across, item % block_size())
            of_d = wp.vec3()
            of_n = wp.vec3()
            seed = wp.float64(0)
            if place[0] < a.rows and place[1] < a.columns:
                of_d, of_n = slopes_of(a, view, place)
                pixel = (view * a.rows + place[0]) * a.columns + place[1]
                seed = wp.float64(_load(a.projections, wp.int64(pixel))) * a.unit
            lever = wp.vec3d(wp.vec3(1.0, centred(place[1], a.columns), centred(place[0], a.rows)))
            for half in range(2):
                slope = wp.vec3d(wp.where(half == 0, of_d, of_n)) * seed
                for k in range(9):
                    total = warp_sum(lever[k // 3] * slope[k % 3])
                    if item % warp_size() == 0:
                        at = wp.int64(view * GRADIENTS_PER_VIEW + 9 * half + k) * wp.int64(
                            a.groups * warps
                        )
                        at += wp.int64(warp)
                        if tile != group:
                            total += _load_wide(a.partials, at)
                        _store_wide(a.partials, at, total)

    return ray_slopes


@wp.func_native("""
    if (!address) return true;
    if (add) value += bytes == 8 ? ((double*)address)[k] : ((float*)address)[k];
    if (bytes == 8) ((double*)address)[k] = value; else value = ((float*)address)[k] = value;
    return value > -INFINITY && value < INFINITY;
""")
def _write(address: wp.uint64, bytes: int, k: int, value: wp.float64, add: int) -> bool: ...


@wp.func
def _torque(vectors: Vectors, gradient: Vectors) -> wp.vec3d:
    """The derivative as all four vectors turn together about each axis."""
    total = wp.vec3d()
    for k in range(4):
        total += wp.cross(vectors[k], gradient[k])
    return total


@cache
def parameters_kernel() -> Kernel:
    """One block takes each view's ``GRADIENTS_PER_VIEW`` back to the parameters."""

    @kernel("geometry_gradients", Placing)
    def geometry_gradients(a: Placing) -> None:
        if halted(a.status):
            return
        cone = is_cone(a)
        shared = _Shared()  # of the pose, the two centres and the two distances
        finite = int(1)
        for view in range(wp.tid(), a.views, a.items):
            rotation, rates, shift = pose_of(a, view)
            room = in_the_room(a, view)
            moved = shifted(a, room, shift)
            to_grid = rotation * per_voxel(a)
            v = moved * to_grid
            of_d = _load_slopes(a.ray_gradients, 2 * view)
            of_n = _load_slopes(a.ray_gradients, 2 * view + 1)
            g = Vectors()
            of_source = -of_d[0]
            for k in range(3):
                g[k + 1] = cone * of_d[k] + wp.cross(of_n[k], v[0])
                of_source += wp.cross(v[k + 1], of_n[k])
            g[0] = of_source
            g = g * wp.transpose(to_grid) / wp.length(cone * v[1] - v[0])

            of_turn = -_torque(moved, g) * rates
            of_shift = -(cone * g[0] + g[1])
            outward = wp.vec3d(room[2, 1], -room[2, 0], wp.float64(0)) / a.column_pitch
            own = _Shared(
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
