"""The kernels for batches, tangents and float64 of any rays compile for sm_90."""

import pytest
import warp as wp
from test_cuda_compiles import ptx  # noqa: F401

from xraygrad_kernels.projection import (
    geometry_gradients,
    ray_adjoint,
    ray_gather,
    ray_march,
    ray_table,
    ray_tangents,
)

pytestmark = pytest.mark.usefixtures("cpu")


def test_the_projectors_for_a_batch(ptx):  # noqa: F811
    for kernel in (
        ray_march.project_kernel(False, False, batched=True),
        geometry_gradients.ray_gradients_kernel(False, batched=True),
        ray_adjoint.rows_innermost_kernel(repeats=True),
        ray_adjoint.upright_kernel(4, False, False, batched=True),
        ray_adjoint.tilted_kernel(False, batched=True),
    ):
        assert ".local" not in ptx(kernel), "sums have spilled out of registers"


@pytest.mark.parametrize(("planar", "real"), [(False, wp.float32), (True, wp.float64)])
def test_the_tangents(planar, real, ptx):  # noqa: F811
    ptx(ray_tangents.table_tangents_kernel(real))
    for kernel in (
        ray_tangents.project_tangents_kernel(planar, real),
        ray_gather.gather_kernel(planar, False, real, tangent=True),
    ):
        assert ".local" not in ptx(kernel), "sums have spilled out of registers"


def test_float64(ptx):  # noqa: F811
    ptx(ray_table.table_kernel(wp.float64))
    for kernel in (
        ray_march.project_kernel(False, True, True, wp.float64),
        geometry_gradients.ray_gradients_kernel(False, True, wp.float64),
        ray_gather.gather_kernel(False, True, wp.float64, tangent=False),
    ):
        assert ".local" not in ptx(kernel), "sums have spilled out of registers"
