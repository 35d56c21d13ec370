"""The elementwise kernels of tangents and batches compile for sm_90."""

import pytest
import warp as wp
from test_cuda_compiles import cuda_ptx_of, ptx, wide_accesses  # noqa: F401

import xraygrad as xg
from derivatives import second_jvp

pytestmark = pytest.mark.usefixtures("cpu")


@pytest.mark.parametrize(("loss", "arrays_read"), [(xg.bce_with_logits, 3), (xg.poisson_nll, 2)])
def test_a_hessian_product_moves_only_what_it_needs(loss, arrays_read, cuda_ptx_of):  # noqa: F811
    def calls(workspace):
        x, options = wp.ones(8), {"reduction": "sum", "workspace": workspace, "validate": False}
        xg.jvp(
            loss.vjp,
            x,
            x,
            tangents={"input": x},
            seed=wp.ones(1),
            out_grad_input=wp.ones(8),
            **options,
        )

    (text,) = cuda_ptx_of(calls)
    assert (wide_accesses("ld", text), wide_accesses("st", text)) == (arrays_read, 1)
    assert text.count("prefetch") <= 2, "once for the tangent in each of the two loops"
    assert ".local" not in text


def test_every_mode_of_a_batch_with_every_role(cuda_ptx_of):  # noqa: F811
    def calls(workspace):
        x, half = wp.ones((3, 4)), wp.ones((3, 4), dtype=wp.float16)
        options = {"reduction": "batch", "workspace": workspace, "validate": False}
        xg.mse(half, half, out_grad_input=wp.ones_like(half), **options)
        options["mask"] = wp.ones(4, dtype=wp.bool)
        u = {"f_calc": x, "variance": wp.ones(3)}
        second_jvp(
            xg.rice_xray_nll, x, x, wp.ones(3), False, tangents=u, second_tangents=u, **options
        )
        u = {"L": x, "n0": wp.ones(4), "exposure": wp.ones(3), "background": wp.ones(1)}
        grads = {f"out_grad_{name}": wp.ones_like(array) for name, array in u.items()}
        xg.jvp(xg.transmission_nll, counts=x, tangents=u, **u, **options)
        xg.jvp(
            xg.transmission_nll_vjp, counts=x, tangents=u, seed=wp.ones(3), **u, **grads, **options
        )

    half, *others = cuda_ptx_of(calls)
    assert (wide_accesses("ld", half), wide_accesses("st", half)) == (2, 1)
    assert len(others) == 3
    assert all(".local" not in text for text in (half, *others)), "lanes have left the registers"
