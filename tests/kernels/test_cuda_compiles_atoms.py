"""The batched and forward-mode kernels of the operators on atoms compile for sm_90."""

import re

import numpy as np
import pytest
import warp as wp
from test_cuda_compiles import ptx, wide_accesses  # noqa: F401

import xraygrad as xg
from arrays import put
from restraint_oracles import ARITY, parameters
from xraygrad_kernels.diffraction import structure_factors
from xraygrad_kernels.restraints.restraint import atoms_kernel

pytestmark = pytest.mark.usefixtures("cpu")


@pytest.mark.parametrize(
    ("name", "reduction", "method"),
    [
        ("torsion_nll", "batch", "forward_with_gradients"),
        ("repulsion_nll", "mean", "forward_with_gradients"),
        ("angle_nll", "none", "jvp"),
        ("plane_nll", "batch", "jvp"),
    ],
)
def test_a_batch_of_restraints(name, reduction, method, ptx):  # noqa: F811
    x, topology = put(np.ones((2, 5, 3))), xg.Topology([range(ARITY[name])], 5)
    columns = [put(c, c.dtype) for c in parameters(name, 1, np.random.default_rng(0), np.float32)]
    plan = xg.plan(getattr(xg, name), x, topology, *columns, reduction=reduction)
    text = ptx(getattr(plan._recipe.operator, method)({"xyz": wp.float32})[0].kernel)
    assert name == "plane_nll" or ".local" not in text, "the arguments have spilled"
    assert ARITY[name] != 4 or wide_accesses("st", text) >= 3


def test_the_other_kernels_of_a_batch(ptx):  # noqa: F811
    for kernel in (
        *(atoms_kernel(wp.float32, crowded, crowded, True) for crowded in (True, False)),
        structure_factors.images_kernel(wp.float32, 9, jvp=True),
        structure_factors.pairs_kernel(wp.float32, 4, True, backward=True, batched=True),
        structure_factors.pairs_kernel(wp.float32, 9, True, False, batched=True, jvp=True),
        structure_factors.gradients_kernel(wp.float32, 4, True, ("adp",)),
    ):
        text = ptx(kernel)
        assert ".local" not in text, "sums have spilled out of registers"
        assert not re.search(r"\b(ld|st)\.(v\d\.)?f\d\d", text), (
            "an access is not known to be global"
        )
