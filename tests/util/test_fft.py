"""The FFT layer, against NumPy."""

import numpy as np
import pytest
import warp as wp

import xraygrad as xg
from xraygrad._util.fft import Signals, fast_length, plan_fft


@pytest.mark.parametrize("real", [wp.float32, wp.float64])
@pytest.mark.parametrize("shape", [(20,), (12, 7), (4, 6, 5)])
def test_both_directions_work_in_place_and_divide_by_nothing(shape, real, device):
    whole, axes = (3, *shape), range(1, len(shape) + 1)
    values = np.random.default_rng(0).normal(size=(*whole, 2))
    array, signal = wp.array(values.ravel(), dtype=real), values @ [1, 1j]
    fft = plan_fft(Signals(shape, 3, real), device)
    work = wp.empty(fft.work_bytes + 1, dtype=wp.uint8)
    tolerance = 1e-3 if real is wp.float32 else 1e-11
    for inverse, right in (
        (False, np.fft.fftn(signal, axes=axes)),
        (True, np.prod(shape) * signal),
    ):
        fft.run(array.ptr, work.ptr, inverse, device.stream if device.is_cuda else None)
        got = array.numpy().reshape(*whole, 2) @ [1, 1j]
        np.testing.assert_allclose(got, right, rtol=0, atol=tolerance)


def test_a_fast_length_is_at_most_a_fifth_longer():
    for least in range(1, 5000):
        assert least <= fast_length(least) <= least * 6 / 5


def test_a_new_transform_is_refused_during_a_capture(cuda):
    with wp.ScopedCapture(), pytest.raises(xg.ContractError, match="before the capture"):
        plan_fft(Signals((1234,), 1, wp.float32), cuda)
