"""The kernels of ``fit_volume`` and of ``ct`` compile for sm_90."""

import pytest
import warp as wp
from test_cuda_compiles import ptx  # noqa: F401

from xraygrad_kernels.ct import faults, objective, paganin, readings, resampling, stripes
from xraygrad_kernels.optim import subsets

pytestmark = pytest.mark.usefixtures("cpu")


@pytest.mark.parametrize("name", ["step_volume", "add_offsets", "collect", "correct"])
def test_the_solvers_kernels_do_not_spill(name, ptx):  # noqa: F811
    assert "st.local" not in ptx(getattr(subsets, f"{name}_kernel")())


def test_the_readings_are_corrected_with_no_atomics(tmp_path):
    one_of_each_module = (
        readings.to_paths, objective.gain_prior, faults.find_zingers, stripes.running_median,
        resampling.resample, paganin.pack, *readings.stored_kernels(wp.uint16),
    )  # fmt: skip
    for kernel in one_of_each_module:
        (path,) = wp.compile_aot_module(kernel.module, arch=90, use_ptx=True, module_dir=tmp_path)
        assert "atom." not in path.read_text()
