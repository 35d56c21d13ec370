"""The steps of ``fit_volume``: Nesterov's method on subsets of the views, with variance reduction.

Each unknown has a value, and a *lookahead* at which its gradient is taken. The *anchor* is the last
point at which the gradient of all views was computed. A step's gradient is the anchor's, plus the
change since then in one subset's, scaled up to all views.

References:
    R. Johnson and T. Zhang, Adv. Neural Inf. Process. Syst. 26 (2013) 315.
    D. Kim, S. Ramani and J. A. Fessler, IEEE Trans. Med. Imaging 34 (2015) 167.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.runtime.build import Kernel, arguments, kernel, on_cuda, per_backend
from xraygrad_kernels.runtime.memory import load_float32, storer

#: A CUDA thread steps this many slices, so that it finds their neighbours in the cache.
SLICES_PER_THREAD = 8
_store = storer(wp.float32, wp.float32, False)

# Every array is float32, and has the volume's shape.
_VolumeArguments: Any = arguments(
    volume=wp.uint64,
    lookahead=wp.uint64,
    correction=wp.uint64,  # the subset's part of the gradient; it receives the next lookahead
    anchor_gradient=wp.uint64,
    curvature=wp.uint64,  # a bound on the misfit's Hessian, as a diagonal matrix
    **dict.fromkeys(("nz", "ny", "nx"), wp.int32),
    least_curvature=wp.float32,
    tv_curvature=wp.float32,  # the same bound for total variation
    tv_weight=wp.float32,
    per_smoothing=wp.float32,  # 1 / smoothing
    length=wp.float32,  # of the step, relative to the one that the bounds give
    momentum=wp.float32,
)


@wp.func_native(
    """
    const float* lookahead = (const float*)a.lookahead + start;
    const float* anchor_gradient = (const float*)a.anchor_gradient + start;
    const float* curvature = (const float*)a.curvature + start;
    float* volume = (float*)a.volume + start;
    float* correction = (float*)a.correction + start;
    const long long z = ahead.c[0], y = ahead.c[1], x = ahead.c[2];

    // The derivatives of one voxel's term of total variation in its three forward differences.
    auto derivatives = [&](const float* at, long long to_z, long long to_y, long long to_x) {
        const wp::vec3 d = wp::vec3(at[to_z] - *at, at[to_y] - *at, at[to_x] - *at)
                           * a.per_smoothing;
        const float square = d.c[0] * d.c[0] + d.c[1] * d.c[1] + d.c[2] * d.c[2] + 1.0f;
    """
    + per_backend("return d * rsqrtf(square);", "return d * (1.0f / __builtin_sqrtf(square));")
    + "};"
    + per_backend("", "#pragma clang loop vectorize(assume_safety)")
    + """
    for (int k = 0; k < count; ++k) {
        const float* here = lookahead + k;
        const wp::vec3 own = derivatives(here, z, y, x);
        const float tv = derivatives(here - behind.c[0], behind.c[0], y, x).c[0]
                       + derivatives(here - behind.c[1], z, behind.c[1], x).c[1]
                       + derivatives(here - behind.c[2], z, y, behind.c[2]).c[2]
                       - (own.c[0] + own.c[1] + own.c[2]);
        const float gradient = anchor_gradient[k] + correction[k] + a.tv_weight * tv;
        // The misfit is stiffest in smooth changes and total variation in rough ones. So the two
        // bounds are never reached together, and the lesser need not be added in full.
        const float misfit = wp::max(curvature[k], a.least_curvature);
        const float bound = wp::max(misfit, a.tv_curvature) + wp::min(misfit, a.tv_curvature) / 3;
        const float unbounded = *here - a.length * gradient / bound;
        const float value = unbounded < 0.0f ? 0.0f : unbounded;
        correction[k] = value + a.momentum * (value - volume[k]);
        volume[k] = value;
    }
    """
)
def _step_voxels(
    a: _VolumeArguments, start: wp.int64, count: int, behind: wp.vec3i, ahead: wp.vec3i
) -> None:
    """Step ``count`` voxels along x, whose neighbours along (z, y, x) lie at these distances.

    A distance is 0 where the neighbour would be beyond the edge, so that the difference is 0.
    """


@wp.func
def _step_stretch(a: _VolumeArguments, z: int, y: int, x: int, count: int) -> None:
    """Step one voxel, or a stretch that holds neither end of its row."""
    plane = a.ny * a.nx
    behind = wp.vec3i(plane * int(z > 0), a.nx * int(y > 0), int(x > 0))
    ahead = wp.vec3i(plane * int(z < a.nz - 1), a.nx * int(y < a.ny - 1), int(x < a.nx - 1))
    _step_voxels(a, wp.int64(z * plane + y * a.nx + x), count, behind, ahead)


@cache
def step_volume_kernel() -> Kernel:
    """Make the kernel that adds total variation's gradient to the misfit's, and steps the volume.

    A work item takes a short column of voxels on CUDA, and a row on the CPU.
    """

    @kernel("step_volume", _VolumeArguments)
    def step_volume(a: _VolumeArguments) -> None:
        item = a.first + wp.tid()
        if item >= a.items:
            return
        if on_cuda():
            bottom = item // (a.ny * a.nx) * SLICES_PER_THREAD
            for z in range(bottom, wp.min(bottom + SLICES_PER_THREAD, a.nz)):
                _step_stretch(a, z, item // a.nx % a.ny, item % a.nx, 1)
        else:
            _step_stretch(a, item // a.ny, item % a.ny, 0, 1)
            if a.nx > 1:
                _step_stretch(a, item // a.ny, item % a.ny, 1, a.nx - 2)
                _step_stretch(a, item // a.ny, item % a.ny, a.nx - 1, 1)

    return step_volume


# A work item takes one detector pixel. Every array is float32.
_RayArguments: Any = arguments(
    views=wp.int32,
    rays=wp.uint64,  # (views, items): a value for each ray of some views
    sinogram=wp.uint64,  # the first of those views, in an array that has all the scan's
    view_step=wp.int32,  # how many of the scan's views lie from one of them to the next
    multiplies=wp.int32,
    scale=wp.float32,  # the number of the scan's views over the number of these
    # The rest are (items,).
    sums=wp.uint64,
    offsets=wp.uint64,  # optional, and so are all below
    lookahead=wp.uint64,
    prior_gradient=wp.uint64,
    curvature=wp.uint64,
    length=wp.float32,
    momentum=wp.float32,
)


@wp.func
def _ray(a: _RayArguments, view: int, pixel: int) -> wp.int64:
    return wp.int64(view * a.items + pixel)


@cache
def add_offsets_kernel() -> Kernel:
    """Make the kernel that adds each pixel's offset to its rays."""

    @kernel("add_offsets", _RayArguments)
    def add_offsets(a: _RayArguments) -> None:
        pixel = a.first + wp.tid()
        if pixel >= a.items:
            return
        offset = load_float32(a.offsets, wp.int64(pixel))
        for view in range(a.views):
            _store(
                a.rays, _ray(a, view, pixel), load_float32(a.rays, _ray(a, view, pixel)) + offset
            )

    return add_offsets


@cache
def collect_kernel() -> Kernel:
    """Make the kernel that copies adjacent views into the sinogram, or multiplies it by them.

    It also adds each pixel's values to its sum.
    """

    @kernel("collect_views", _RayArguments)
    def collect_views(a: _RayArguments) -> None:
        pixel = a.first + wp.tid()
        if pixel >= a.items:
            return
        total = wp.float64(load_float32(a.sums, wp.int64(pixel)))
        for view in range(a.views):
            value = load_float32(a.rays, _ray(a, view, pixel))
            total += wp.float64(value)
            if a.multiplies != 0:
                value *= load_float32(a.sinogram, _ray(a, view, pixel))
            _store(a.sinogram, _ray(a, view, pixel), value)
        _store(a.sums, wp.int64(pixel), float(total))

    return collect_views


@cache
def correct_kernel() -> Kernel:
    """Make the kernel that turns a subset's derivatives into their scaled change since the anchor.

    The sinogram holds the anchor's derivatives, and the sums are theirs. So a pixel's gradient is
    at hand, and its offset takes its step here.
    """

    @kernel("correct_subset", _RayArguments)
    def correct_subset(a: _RayArguments) -> None:
        pixel = a.first + wp.tid()
        if pixel >= a.items:
            return
        k = wp.int64(pixel)
        gradient = load_float32(a.sums, k)
        for view in range(a.views):
            anchored = load_float32(a.sinogram, _ray(a, view * a.view_step, pixel))
            change = a.scale * (load_float32(a.rays, _ray(a, view, pixel)) - anchored)
            _store(a.rays, _ray(a, view, pixel), change)
            gradient += change
        if a.offsets != wp.uint64(0):
            gradient += load_float32(a.prior_gradient, k)
            value = load_float32(a.lookahead, k) - a.length * gradient / load_float32(
                a.curvature, k
            )
            _store(a.lookahead, k, value + a.momentum * (value - load_float32(a.offsets, k)))
            _store(a.offsets, k, value)

    return correct_subset
