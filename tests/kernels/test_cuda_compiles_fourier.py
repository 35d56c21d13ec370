"""The kernels of the Fourier model and of filtered backprojection compile for sm_90."""

import pytest
import warp as wp
from test_cuda_compiles import ptx, wide_accesses  # noqa: F401

from xraygrad._ops.projection.slice_projector import tiling_for
from xraygrad_kernels.projection import fdk, fourier_copies, fourier_slices, ramp_filter, stacks

pytestmark = pytest.mark.usefixtures("cpu")


def test_the_gathers_load_four_slices_at_a_time(ptx):  # noqa: F811
    kind, tiling = (stacks.Stacking(4, 16), wp.float32), tiling_for(32, cuda=True)
    for kernel, loads in (
        (fourier_slices.interpolate_kernel(*kind), fourier_slices.WIDTH**2),
        (fourier_slices.spread_kernel(*kind), 2),
        (fdk.slices_kernel(tiling, True), 2 * stacks.RUN),
        (fdk.slices_transpose_kernel(tiling, False, True), 1),
    ):
        assert wide_accesses("ld", ptx(kernel)) >= loads


@pytest.mark.parametrize("real", [wp.float32, wp.float64])
def test_the_other_kernels(real, ptx):  # noqa: F811
    for kernel in (
        fourier_slices.stack_kernel(stacks.Stacking(2, 1), real),
        fourier_slices.unfold_kernel(stacks.Stacking(4, 2), real),
        fourier_copies.pad_kernel(real),
        fourier_copies.crop_kernel(real, True),
        ramp_filter.fill_kernel(real),
        ramp_filter.extend_kernel(real),
        ramp_filter.multiply_kernel(real),
        ramp_filter.take_kernel(real, True),
        fdk.cone_kernel(real),
        fdk.cone_transpose_kernel(real),
    ):
        assert ".target sm_90" in ptx(kernel)
