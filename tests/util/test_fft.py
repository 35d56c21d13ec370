"""The FFT layer, against NumPy."""

import numpy as np
import pytest
import warp as wp

import xraygrad as xg
from arrays import relative_error
from xraygrad._util.fft import RealGrids, Signals, fast_length, plan_fft, plan_real_fft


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


@pytest.mark.parametrize("real", [wp.float32, wp.float64])
@pytest.mark.parametrize(("shape", "band"), [((4, 5, 8), (1, 0, 3)), ((36, 63, 80), (9, 20, 30))])
def test_real_grids_go_to_their_spectra_within_the_band_and_back(shape, band, real, device):
    layout, stream = RealGrids(shape, 2, real, band), device.stream if device.is_cuda else None
    values = np.random.default_rng(0).normal(size=(2, *shape))
    z, y, x = np.ix_(*(range(-high, high + 1) for high in band[:2]), range(band[2] + 1))
    right = np.zeros((2, *shape[:2], shape[2] // 2 + 1), complex)
    right[:, z, y, x] = np.fft.rfftn(values, axes=(1, 2, 3))[:, z, y, x]
    grids = wp.array(values, dtype=real)
    spectra = wp.empty((2, *layout.spectrum_shape(device.is_cuda)), wp.types.vector(2, real))
    tolerance = 1e-5 if real is wp.float32 else 1e-13

    def transform(source, target, inverse):
        fft = plan_real_fft(layout, inverse, device)
        work = wp.empty(fft.work_bytes + 1, dtype=wp.uint8)
        fft.run(source.ptr, target.ptr, work.ptr, stream)
        return target.numpy()

    found = transform(grids, spectra, False)
    assert relative_error(found[:, z, y, x] @ [1, 1j], right[:, z, y, x]) < tolerance
    within = np.zeros_like(found)
    within[:, z, y, x] = found[:, z, y, x]
    spectra.assign(within)
    smooth = np.fft.irfftn(right, axes=(1, 2, 3), norm="forward")
    assert relative_error(transform(spectra, grids, True), smooth) < tolerance


def test_a_fast_length_is_at_most_a_fifth_longer():
    for least in range(1, 5000):
        assert least <= fast_length(least) <= least * 6 / 5


def test_a_new_transform_is_refused_during_a_capture(cuda):
    with wp.ScopedCapture(), pytest.raises(xg.ContractError, match="before the capture"):
        plan_fft(Signals((1234,), 1, wp.float32), cuda)
