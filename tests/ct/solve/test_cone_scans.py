import json

import h5py
import numpy as np
import pytest
import scipy.io
import tifffile
import warp as wp

import ray_oracles as oracle
import xraygrad as xg
from scan_files import contents, write, write_nxtomo
from xraygrad import ct
from xraygrad._cli import main

MEASURED = "ct/htc2022_ta_sparse_example.mat"
TURN = np.arange(90) * 4.0
#: A ball of 0.02/mm with a denser one in it: attenuation added, centre and radius, in mm.
BALLS = ((0.02, (1, -1, 0), 10), (0.03, (5, 3, 2), 3))


def balls(degrees, rows, center=None, center_row=None):
    """Exact counts of 64 columns, at a magnification of 2 onto 1 mm pixels."""
    placing = {"source_to_axis": 50, "source_to_detector": 100, "center_row": center_row}
    vectors = xg.ConeBeam(np.radians(degrees), rows, 64, center=center, **placing).to_vectors()
    vectors[:, 6:9] /= 4
    depth = sum(mu * oracle.chords(vectors, rows, 256, at, radius) for mu, at, radius in BALLS)
    counts = 1e5 * np.exp(-depth.reshape(-1, rows, 64, 4).mean(axis=-1))
    cone = ct.Cone(50, 100, center_row)
    return ct.Scan(counts, np.radians(degrees), np.full((rows, 64), 1e5), pixel_size=1, cone=cone)


def assert_reads_right(volume, side, height=0.0):
    """A volume in 1/mm, whose middle is at this height."""
    points = oracle.centres(volume.shape, (side,) * 3) + np.array([0, 0, height])
    large, small = (np.linalg.norm(points - at, axis=-1) for _, at, _ in BALLS)
    assert volume[(large < 8) & (small > 5)].mean() == pytest.approx(0.02, rel=0.02)
    assert volume[small < 2.2].mean() == pytest.approx(0.05, rel=0.06)
    assert abs(volume[(large > 12) & (large < 14)].mean()) < 0.001


@pytest.mark.parametrize("method", ["fit", "fbp"])
@pytest.mark.parametrize(
    ("degrees", "rows", "center_row"),
    [
        (TURN, 1, None),
        (np.arange(360), 1, None),
        (200 - np.arange(112) * 45 % 112 * 2, 1, None),
        (TURN, 10, 2),
    ],
    ids=["90 views", "360 views", "a short scan, out of order", "a cone off its middle row"],
)
def test_balls_read_right_and_the_centre_is_found(degrees, rows, center_row, method):
    scan = balls(degrees, rows, 33.2, center_row)
    result = ct.reconstruct(scan, method=method, iterations=15)
    assert result.center == pytest.approx(33.2, abs=0.15)
    assert ct.find_center(scan) == pytest.approx(33.2, abs=0.15)
    assert (result.volume.shape, result.pixel_size) == ((rows, 64, 64), 0.5)
    assert_reads_right(result.volume / 0.5, 0.5, 1.25 * (rows > 1))
    assert result.report["relative_residual"] < 0.03


def cone_file(path, source=-0.05, detector=0.05, unit="m"):
    scan = balls(TURN, 24)
    fields = {"data_white": np.stack([scan.flat] * 2), "data_dark": scan.dark[None]}
    write_nxtomo(path, {"data": scan.counts, "theta": TURN} | fields)
    with h5py.File(path, "a") as file:
        lengths = {"source/distance": source, "detector/distance": detector}
        for name, value in (lengths | {"detector/x_pixel_size": 1e-3}).items():
            file[f"entry/instrument/{name}"] = value
            file[f"entry/instrument/{name}"].attrs["units"] = unit if name in lengths else "m"
    return str(path)


def test_the_command_takes_a_band_of_a_cone_with_distances_from_the_file_or_flags(tmp_path, capsys):
    # On so coarse a detector, the pixels' gains would take up some of the ball around the axis.
    options = ["--bin=2", "--slices=10:22", "--iterations=10", "--no-instrument"]
    out = tmp_path / "out.tif"
    assert main(["reconstruct", cone_file(tmp_path / "a.nx"), "-o", str(out), *options]) == 0
    assert "source 50 mm from the axis and 100 mm from the detector" in capsys.readouterr().out
    volume, report = tifffile.imread(out), json.loads(out.with_suffix(".json").read_text())
    assert (volume.shape, report["voxel_size"], report["unit"]) == ((6, 32, 32), 1, "1/mm")
    assert report["cone"] == {"source_to_axis": 50, "source_to_detector": 100, "center_row": 11.5}
    assert_reads_right(volume, 1, height=2)
    options += ["--source-to-axis=5cm", "--source-to-detector=100"]
    assert main(["reconstruct", cone_file(tmp_path / "b.nx", 0, 0), "-o", str(out), *options]) == 0
    assert np.array_equal(tifffile.imread(out), volume)


@pytest.mark.parametrize(
    ("recorded", "options", "size", "note"),
    [
        ({"source": -145}, {}, 145 / 145.05, "the source is far"),
        ({"unit": ""}, {}, 1, "source/distance has no known unit"),
        ({}, {"source_to_axis": "none"}, 1, ""),
    ],
)
def test_a_beam_stays_parallel_for_a_reason_that_is_given(recorded, options, size, note, tmp_path):
    scan = ct.open_scan(cone_file(tmp_path / "a.nx", **recorded), **options)
    assert (scan.cone, scan.pixel_size) == (None, pytest.approx(size))
    assert note in str(scan)


def test_data_exchange_has_its_distances_too(tmp_path):
    with h5py.File(path := write(tmp_path / "a.h5"), "a") as file:
        lengths = {"source/distance": -40, "detector/distance": 60}
        for name, value in (lengths | {"detector/actual_pixel_size_x": 0.2}).items():
            file[f"measurement/instrument/{name}"] = value
            file[f"measurement/instrument/{name}"].attrs["units"] = "mm"
    scan = ct.open_scan(path, center_row=0)
    assert (scan.cone, scan.pixel_size) == (ct.Cone(40, 100, 0), 0.5)
    assert scan.read(slice(1, 3), bin=2).cone == ct.Cone(40, 100, -0.75)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--source-to-axis=50", "needs --source-to-detector too"),
        ("--source-to-axis=50 --source-to-detector=90", "give it with --pixel-size"),
        ("--source-to-axis=50 --source-to-detector=40 --pixel-size=1", "no nearer to the detector"),
        ("--source-to-axis=far", "--source-to-axis 'far' is not a positive length"),
        ("--center-row=0", "--center-row is for a cone"),
        ("CONE --size=90000", "no slab can take fewer slices, so take smaller ones"),
        ("CONE --size=90000 --slab=2", "the rays through 2 of those slices cross the rest"),
        ("--fit=center,tilt", "cannot fit 'tilt': choose among center, angles, hardening"),
    ],
)
def test_what_cannot_be_done_is_refused_up_front(flags, message, tmp_path, capsys):
    flags = flags.replace("CONE", "--source-to-axis=50 --source-to-detector=90 --pixel-size=1")
    scan, out = write(tmp_path / "a.h5"), tmp_path / "out.tif"
    assert main(["reconstruct", str(scan), "-o", str(out), *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [scan]


def test_matlab_files_that_are_not_scans_are_refused_with_the_reason(tmp_path):
    path, scan = tmp_path / "a.mat", {"sinogram": np.ones((24, 8))}
    for variables, message in (
        ({"image": np.ones(3)}, "no struct with a sinogram"),
        ({"a": scan, "b": scan}, "--entry: a, b"),
        ({"a": {"sinogram": np.ones((2, 3, 4))}}, r"not \(views, columns\)"),
        ({"a": scan}, "no a.parameters.angles: give the angles with --angles"),
        ({"a": scan | {"parameters": {"angles": contents()["theta"][1:]}}}, "there are 24 views"),
    ):
        scipy.io.savemat(path, variables, do_compression=True)
        with pytest.raises(ct.ScanError, match=message):
            ct.open_scan(path)
    whole = path.read_bytes()
    for damaged in (whole[:100], whole[:-9], whole[:150] + bytes(20) + whole[170:]):
        path.write_bytes(damaged)
        with pytest.raises(ct.ScanError, match="truncated or damaged"):
            ct.open_scan(path)


@pytest.mark.long
def test_the_measured_fan_has_one_coefficient_and_a_spectrum(data):
    from matplotlib.image import imread

    scan = ct.read_scan(data / MEASURED)
    assert (scan.cone, scan.pixel_size) == (ct.Cone(410.66, 553.74, 0), 0.2)
    image = imread(data / "ct/htc2022_ta_full_recon_fbp_seg.png").reshape(512, 512, -1)[..., 0]
    sizes = {"source_to_axis": 410.66, "source_to_detector": 553.74, "pixel_size": 0.2}
    geometry = xg.ConeBeam(scan.angles, 1, 560, voxel_size=0.148322, **sizes)
    measured = wp.array(scan.line_integrals())

    def fit(image, weights, mu):
        paths = xg.project(wp.array(image[None] > 0.5, dtype=float), geometry)
        weights, mu = (wp.array(v, dtype=float, requires_grad=True) for v in (weights, mu))

        def misfit():
            return xg.mse(xg.transmit_spectral(paths, weights, mu, logged=True), measured)

        unknowns = [mu] if len(mu) == 1 else [mu, weights]
        loss = xg.minimize(misfit, unknowns, lower=0.0, max_iterations=60).losses[-1]
        return mu.numpy(), np.sqrt(loss / np.mean(measured.numpy() ** 2))

    mu, residual = fit(image, [1], [0.02])
    assert mu[0] == pytest.approx(0.0345, abs=1e-4)
    assert residual == pytest.approx(0.041, abs=0.002)
    assert fit(image[::-1], [1], [0.02])[1] > 0.12
    assert fit(image, [0.3] * 3, [0.02, 0.04, 0.1])[1] < 0.01


@pytest.mark.long
def test_the_measured_fans_reconstruction_has_its_area_integral(data, device, tmp_path):
    effort = {} if device.is_cuda else {"bin": 4, "iterations": 30}
    report = ct.reconstruct_to(tmp_path / "a.tif", ct.open_scan(data / MEASURED), **effort)
    area = tifffile.imread(tmp_path / "a.tif").sum() * report["voxel_size"] ** 2
    assert area == pytest.approx(110.4, rel=0.02)
