"""The kernels for batches of stacked slices compile for sm_90, which takes no GPU."""

import pytest
import warp as wp
from test_cuda_compiles import ptx, wide_accesses  # noqa: F401

from xraygrad._ops.projection.fan_projector import adjoint_tiling
from xraygrad._ops.projection.slice_projector import tiling_for
from xraygrad_kernels.projection import fan_beam, parallel_beam, stacks

pytestmark = pytest.mark.usefixtures("cpu")


def test_the_fans_table_and_grouped_sinograms(ptx):  # noqa: F811
    tiling = tiling_for(32, cuda=True)
    assert ".entry" in ptx(fan_beam.table_kernel(wp.float32, wp.float64, wp.float64))
    assert "st.v4.f32" in ptx(stacks.stack_kernel(tiling.stacking, True))
    for options in ({"grouped": True}, {"fan": True}):
        text = ptx(parallel_beam.project_kernel(tiling, False, **options))
        assert wide_accesses("ld", text) >= 2 * stacks.RUN


@pytest.mark.parametrize(("batch", "voxels"), [(2, 64**2), (32, 64**2), (32, 512**2)])
def test_the_fans_adjoint_keeps_its_sums_in_registers(batch, voxels, ptx):  # noqa: F811
    tiling = adjoint_tiling(batch, voxels, cuda=True)
    text = ptx(fan_beam.backproject_kernel(tiling, batch == 2))
    assert ".local" not in text
    assert batch < 4 or wide_accesses("ld", text) >= 12
