"""PyTorch's own sample inputs for its losses give its values and gradients."""

import pytest
import torch
import warp as wp

import xraygrad.torch as xt
from xraygrad.torch import _functional


def samples_of(name, where):
    from torch.testing._internal.common_methods_invocations import op_db  # slow to import

    (info,) = (op for op in op_db if op.name == f"nn.functional.{name}")
    torch.manual_seed(0)
    return list(info.sample_inputs(where, torch.float64, requires_grad=True))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", _functional.__all__)
def test_values_and_gradients(name, device):
    samples = samples_of(name, wp.device_to_torch(device))
    assert len(samples) > 3
    for sample in samples:
        arguments = sample.input, *sample.args
        everything = *arguments, *sample.kwargs.values()
        fitted = [x for x in everything if isinstance(x, torch.Tensor) and x.requires_grad]
        ours, theirs = (
            getattr(home, name)(*arguments, **sample.kwargs) for home in (xt, torch.nn.functional)
        )
        if sample.input.numel() == 0:  # we differ on purpose: an empty mean is 0
            theirs = theirs.nan_to_num(0)
        seed = torch.rand_like(theirs)
        steps = [(value, *torch.autograd.grad(value, fitted, seed)) for value in (ours, theirs)]
        torch.testing.assert_close(
            *steps, rtol=1e-9, atol=1e-11, msg=lambda text, s=sample: f"{text}\n{s}"
        )
