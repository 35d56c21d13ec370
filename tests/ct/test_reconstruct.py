import numpy as np
import pytest
import warp as wp

import xraygrad as xg
from xraygrad import ct


def part(scan, views=slice(None), columns=slice(None)):
    frames = (scan.flat[:, columns], scan.dark[:, columns])
    return ct.Scan(scan.counts[views, :, columns], scan.angles[views], *frames)


def disc(image, row, column, radius):
    rows, columns = np.indices(image.shape)
    return image[(rows - row) ** 2 + (columns - column) ** 2 <= radius**2].mean()


def error(volume, truth):
    return np.linalg.norm(volume - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize(("photons", "limit"), [(30, 0.25), (1e3, 0.1), (1e6, 0.05)])
def test_the_defaults_suit_any_dose(photons, limit):
    scan, truth = ct.simulate_scan(128, views=120, rows=1, photons=photons)
    result = ct.reconstruct(scan)
    assert result.center == pytest.approx(63.5 + 0.017 * 128, abs=0.3)
    assert result.volume.min() >= 0
    assert error(result.volume, truth) < min(limit, error(ct.reconstruct(scan, tv=0).volume, truth))


def test_the_detectors_gain_does_not_matter():
    scan, _ = ct.simulate_scan(48, views=60, rows=2)
    scaled = ct.Scan(scan.counts / 4096, scan.angles, scan.flat / 4096, scan.dark / 4096)
    assert error(ct.reconstruct(scaled).volume, ct.reconstruct(scan).volume) < 1e-3


@pytest.mark.parametrize("views", [90, 360])
def test_a_noiseless_disc_reads_its_attenuation(views):
    u = (np.arange(64) - 31.5) * 0.5
    counts = 1e4 * np.exp(-0.02 * 2 * np.sqrt(np.maximum(100 - u**2, 0)))
    angles = np.linspace(0, np.pi, views, endpoint=False)
    result = ct.reconstruct(ct.Scan(np.tile(counts, (views, 1, 1)), angles, np.full((1, 64), 1e4)))
    assert disc(result.volume[0], 31.5, 31.5, 15) / 0.5 == pytest.approx(0.02, rel=0.02)
    assert result.report["dead_pixels"] == 0


def test_bad_pixels_are_masked_and_reported():
    clean, truth = ct.simulate_scan(64, views=60, rows=2)
    counts, flat, dark = clean.counts.copy(), clean.flat.copy(), clean.dark.copy()
    counts[:, 0, 20] = flat[0, 20] = dark[0, 20] = 0
    counts[:, 1, 41], flat[1, 9], counts[7, 0, 30], counts[9, 0, 1] = 65535, np.nan, np.inf, -3
    scan = ct.Scan(counts, clean.angles, flat, dark)
    assert np.argwhere(scan.dead).tolist() == [[0, 20], [1, 9], [1, 41]]
    result = ct.reconstruct(scan)
    assert result.report["notes"] == [
        "dead pixels masked: 3",
        "non-finite readings masked: 1",
        "negative readings raised to 0: 1",
    ]
    assert error(result.volume, truth) < 1.2 * error(ct.reconstruct(clean).volume, truth)


@pytest.mark.parametrize("turn", [np.pi, 2 * np.pi, -np.pi])
@pytest.mark.parametrize("columns", [slice(0, None), slice(30, 105)], ids=["whole", "cropped"])
def test_the_centre_is_found_when_the_last_view_repeats_the_first(turn, columns):
    _, truth = ct.simulate_scan(128, views=1, rows=1)
    angles = 0.4 + np.linspace(0, turn, 121)
    depth = xg.project(wp.array(truth), xg.ParallelBeam(angles, 140, center=73.3)).numpy()
    counts = np.random.default_rng(0).poisson(5000 * np.exp(-depth))
    scan = part(ct.Scan(counts, angles, np.full((1, 140), 5000)), columns=columns)
    assert ct.find_center(scan) == pytest.approx(73.3 - columns.start, abs=0.3)


@pytest.mark.parametrize(
    ("views", "columns"), [(30, slice(20, 50)), (1, slice(64)), (2, slice(64))]
)
def test_a_centre_that_cannot_be_found_is_asked_for(views, columns):
    scan = part(ct.simulate_scan(64, views=60)[0], slice(views), columns)
    with pytest.raises(ct.ScanError, match="give it with --center"):
        ct.reconstruct(scan)


def test_the_tooth_reads_right_in_two_regions(data):
    result = ct.reconstruct(ct.read_scan(data / "ct/tooth.h5"), size=384)
    assert result.center == pytest.approx(295.8, abs=1)
    assert disc(result.volume[0], 170, 265, 12) == pytest.approx(0.00474, rel=0.02)
    assert disc(result.volume[0], 240, 108, 6) == pytest.approx(0.00753, rel=0.02)


def test_a_quarter_of_the_tooths_views_predict_the_rest(data):
    scan = ct.read_scan(data / "ct/tooth.h5")
    result = ct.reconstruct(part(scan, slice(None, None, 4)))
    unseen = np.arange(len(scan.angles)) % 4 > 0
    geometry = xg.ParallelBeam(scan.angles[unseen], 640, center=result.center)
    predicted = xg.project(wp.array(result.volume), geometry).numpy()
    assert error(predicted, scan.line_integrals()[unseen]) <= 0.020
