"""The VJP of Joseph's projector with respect to the geometry and the pose.

The first kernel differentiates with respect to each view's Plücker coordinates, the direction d and
the moment n, and its source (see ``ray_table``). The second applies the chain rule from those to
the parameters that ``placement`` reads.
"""

from functools import cache

import warp as wp

from xraygrad_kernels.math.grid import centred
from xraygrad_kernels.projection import placement
from xraygrad_kernels.projection.placement import Placing, Vectors
from xraygrad_kernels.projection.ray_derivatives import differentiator
from xraygrad_kernels.projection.ray_march import Marching, element_selector, marcher
from xraygrad_kernels.projection.ray_table import DIRECTION, MOMENT, SOURCE, table_access
from xraygrad_kernels.runtime.build import DType, Kernel, kernel
from xraygrad_kernels.runtime.memory import block_loader, loader
from xraygrad_kernels.runtime.reduction import block_size, block_sum, warp_size, warp_sum
from xraygrad_kernels.runtime.status import GRADIENT_FLAG, halted, raise_flags

#: The size of the gradient of a view's d, n and source, which are seven rows of the table.
GRADIENTS_PER_VIEW = 21
_Pose = wp.types.vector(6, wp.float64)
#: The gradients of the pose (six numbers), center, center_row and the two distances.
_Shared = wp.types.vector(10, wp.float64)
_load_rows = block_loader(wp.types.matrix((7, 3), wp.float64))


# In Warp's language the conditional load would be carried around the caller's loop, and spill.
@wp.func_native("double& sum = ((double*)partials)[at]; sum = first ? value : value + sum;")
def _add(partials: wp.uint64, at: wp.int64, value: wp.float64, first: bool) -> None: ...


@wp.func
def _add_for_warp(a: Marching, entry: int, thread: int, total: wp.float64, first: bool) -> None:
    """Add the first thread's total to its warp's sum of an entry. The first call overwrites."""
    at = wp.int64(entry) * a.partials_stride + wp.int64(thread // warp_size())
    if thread % warp_size() == 0:
        _add(a.partials, at, total, first)


@wp.func
def _add_to_partials(a: Marching, entry: int, thread: int, value: wp.float64, first: bool) -> None:
    """Add all of a warp's values to its sum of an entry."""
    _add_for_warp(a, entry, thread, warp_sum(value), first)


@cache
def ray_gradients_kernel(
    planar: bool, batched: bool = False, real: DType = wp.float32, few_rays: bool = False
) -> Kernel:
    """Make the kernel for the gradient of Σ seed·(line integrals) in each view's d, n and source.

    The seed is in ``projections``. Each warp stores its own sums in ``partials``, which is float64,
    (poses, views, GRADIENTS_PER_VIEW, warps). The last axis has the warps of every element of the
    batch that has that pose. With ``few_rays``, a thread gains more from registers than a GPU does
    from having more threads.
    """
    thread_pixel, select = marcher(planar, real).thread_pixel, element_selector(batched)
    ray_derivatives = differentiator(planar, real).ray_derivatives
    view_row, load = table_access(real).view_row, loader(real)
    Gradient = wp.types.matrix((3, 3), real)
    blocks = 1 if real is wp.float64 else 2 if few_rays else 3

    @kernel("ray_gradients", Marching, launch_bounds=(256, blocks))
    def ray_gradients(batch: Marching) -> None:
        if halted(batch.status):
            return
        thread = wp.tid() % block_size()
        # Start where the forward pass ended, which may still be in the cache.
        a, item = select(batch, batch.items - 1 - batch.first - wp.tid())
        view = item // block_size() // a.groups
        group = item // block_size() % a.groups
        in_view = group * block_size() + thread
        across = (a.columns + a.tile_width - 1) // a.tile_width
        for tile in range(
            group, across * ((a.rows + a.tile_height - 1) // a.tile_height), a.groups
        ):
            pixel = thread_pixel(a, view, tile // across, tile % across, thread)
            derivatives = Gradient()
            seed = wp.float64(0)
            if pixel[0] < a.rows and pixel[1] < a.columns:
                derivatives = ray_derivatives(a, view, pixel)
                index = (view * a.rows + pixel[0]) * a.columns + pixel[1]
                seed = wp.float64(load(a.projections, wp.int64(index))) * a.unit
            gradient = wp.mat33d(derivatives) * seed
            # d and n are affine in the pixel's column and row.
            basis = wp.vec3d(wp.vec3(1.0, centred(pixel[1], a.columns), centred(pixel[0], a.rows)))
            entry = view * GRADIENTS_PER_VIEW
            for which in range(2):
                for k in range(9):
                    term = basis[k // 3] * gradient[which, k % 3]
                    _add_to_partials(a, entry + 9 * which + k, in_view, term, tile == group)
            # The place of a source that is clear of the grid matters only through d and n.
            source = wp.abs(wp.vec3(view_row(a.table, view, SOURCE)))
            gap = wp.max(source - 0.5 * wp.vec3(wp.vec3i(a.nx, a.ny, a.nz)))
            for k in range(3):
                if gap < 3.0:
                    term = gradient[2, k]
                    _add_to_partials(a, entry + 3 * SOURCE + k, in_view, term, tile == group)
                else:
                    _add_for_warp(a, entry + 3 * SOURCE + k, in_view, wp.float64(0), True)

    return ray_gradients


@wp.func
def _write(a: Placing, address: wp.uint64, bytes: int, k: int, value: wp.float64) -> int:
    return placement.write_gradient(address, bytes, k, value, a.accumulate)


@wp.func
def _torque(vectors: Vectors, gradient: Vectors) -> wp.vec3d:
    """Return the derivative with respect to a rotation of all four vectors about each axis."""
    total = wp.vec3d()
    for k in range(4):
        total += wp.cross(vectors[k], gradient[k])
    return total


@wp.func
def _view_gradients(a: Placing, view: int, element: int, lab: Vectors) -> tuple[Vectors, _Pose]:
    """Return the gradients of a view's four vectors and of its pose, for one pose of the batch."""
    cone = placement.is_cone(a)
    rotation, jacobian, shift = placement.pose_of(a, view, element)
    moved = placement.shifted(a, lab, shift)
    to_grid = rotation * placement.per_voxel(a)
    v = moved * to_grid
    length = wp.length(cone * v[1] - v[0])  # the table's d and n are divided by this
    rows = _load_rows(a.ray_gradients, element * a.views + view)
    g = Vectors()
    grad_source = cone * length * rows[SOURCE] - rows[DIRECTION]
    for k in range(3):
        g[k + 1] = cone * rows[DIRECTION + k] + wp.cross(rows[MOMENT + k], v[0])
        grad_source += wp.cross(v[k + 1], rows[MOMENT + k])
    g[0] = grad_source
    g = g * wp.transpose(to_grid) / length
    # Moving the volume is the same as moving the source and the detector the other way.
    grad_turn = -_torque(moved, g) * jacobian
    grad_shift = -(cone * g[0] + g[1])
    return g, _Pose(*grad_turn, *grad_shift)


@cache
def parameters_kernel() -> Kernel:
    """Make the kernel that takes ``ray_gradients`` back to the parameters, with a block for a pose.

    The first block also writes the gradients of the geometry's values, which all poses share. It
    must be launched even if there are no poses.
    """

    @kernel("geometry_gradients", Placing, launch_bounds=256)
    def geometry_gradients(a: Placing) -> None:
        if halted(a.status):
            return
        block = (a.first + wp.tid()) // block_size()
        thread = wp.tid() % block_size()
        wanted = a.out_grad_vectors | a.out_grad_angles | a.out_grad_center | a.out_grad_center_row
        wanted |= a.out_grad_source_to_axis | a.out_grad_source_to_detector
        writes_geometry = block == 0 and wanted != wp.uint64(0)
        stop = wp.where(writes_geometry, a.poses, wp.min(block + 1, a.poses))
        shared = _Shared()
        finite = int(1)
        for view in range(thread, a.views, block_size()):
            lab = placement.lab_vectors(a, view)
            g = Vectors()  # the gradient of the view's four vectors
            grad_pose = _Pose()
            for element in range(block, stop):
                of_vectors, of_pose = _view_gradients(a, view, element, lab)
                g += of_vectors
                grad_pose = wp.where(element == block, of_pose, grad_pose)
            outward = placement.outward(a, lab)
            shared += _Shared(
                *grad_pose,
                -wp.dot(g[1], lab[2]), -wp.dot(g[1], lab[3]),
                wp.dot(g[0] + g[1], outward), -wp.dot(g[1], outward),
            )  # fmt: skip
            if writes_geometry:
                finite &= _write(a, a.out_grad_angles, a.angles_bytes, view, _torque(lab, g)[2])
                for k in range(12):
                    value = g[k // 3, k % 3]
                    finite &= _write(a, a.out_grad_vectors, a.vectors_bytes, 12 * view + k, value)
            if block < a.poses:
                at = placement.pose_index(a, view, block)
                for j in range(a.pose_stride):  # only if each view has its own pose
                    finite &= _write(a, a.out_grad_pose, a.pose_bytes, at + j, grad_pose[j])
        for k in range(10):
            shared[k] = block_sum(shared[k])
        if thread == 0 and block < a.poses:
            for j in range(6 - a.pose_stride):  # only if one pose serves every view
                finite &= _write(a, a.out_grad_pose, a.pose_bytes, 6 * block + j, shared[j])
        if thread == 0 and writes_geometry:
            finite &= _write(a, a.out_grad_center, a.center_bytes, 0, shared[6])
            finite &= _write(a, a.out_grad_center_row, a.center_row_bytes, 0, shared[7])
            finite &= _write(a, a.out_grad_source_to_axis, a.source_to_axis_bytes, 0, shared[8])
            address = a.out_grad_source_to_detector
            finite &= _write(a, address, a.source_to_detector_bytes, 0, shared[9])
        raise_flags(a.status, wp.where(finite == 0, GRADIENT_FLAG, 0))

    return geometry_gradients
