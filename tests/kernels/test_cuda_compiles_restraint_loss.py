"""The kernels that join the restraints into one loss compile for sm_90."""

import pytest
import warp as wp

from xraygrad_kernels.crystal.restraints import add_terms, append_mates


@pytest.mark.parametrize(("factory", "real"), [(add_terms, wp.float64), (append_mates, wp.float32)])
def test_their_forward_passes_have_no_atomics(factory, real, tmp_path, cpu):
    module = factory(real).module
    (path,) = wp.compile_aot_module(module, arch=90, use_ptx=True, module_dir=tmp_path)
    (forward,) = (
        entry for entry in path.read_text().split(".entry ") if "_forward(" in entry[:200]
    )
    assert "atom." not in forward
