"""The batches and tangents of total variation and of a spectrum compile for sm_90."""

import pytest
import warp as wp
from test_cuda_compiles import ptx  # noqa: F401

from xraygrad_kernels.total_variation import Variant, total_variation_kernel
from xraygrad_kernels.transmission import spectral_tangents

pytestmark = pytest.mark.usefixtures("cpu")


@pytest.mark.parametrize(
    "variant",
    [
        Variant(batched=True),
        Variant(wp.float64, (False, True, True), batched=True, per_image=True, tangents=1),
        Variant(batched=True, per_image=True, tangents=2),
    ],
)
def test_total_variation(variant, ptx):  # noqa: F811
    kernel = total_variation_kernel(
        variant.real, variant.real, variant.tangents < 2, False, variant
    )
    assert ".local" not in ptx(kernel), "vectors have spilled out of registers"


@pytest.mark.parametrize("kind", [(wp.float32, 3, True, True), (wp.float64, 3, False, False)])
def test_a_spectrum(kind, ptx):  # noqa: F811
    for derivative in ("jvp", "hvp", "second_jvp"):
        assert ".local" not in ptx(spectral_tangents.pixels_kernel(*kind, derivative))
    assert ".local" not in ptx(spectral_tangents.energies_kernel(*kind))
