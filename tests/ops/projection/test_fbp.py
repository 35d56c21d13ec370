"""Filtered backprojection, against closed forms and scikit-image."""

import numpy as np
import pytest
import torch
import warp as wp
from hypothesis import given
from hypothesis import strategies as st
from skimage.transform import iradon
from test_cone_beam import SIZES, cone

import ray_oracles as oracle
import xraygrad as xg
import xraygrad.torch as xt
from arrays import poisoned, put, relative_error

MU, VOXEL = 0.37, 0.05
TURN = np.linspace(0, 2 * np.pi, 240, endpoint=False)
#: For each scan: its angles, and where the axis falls as a part of the detector's width.
SCANS = {
    "a whole turn": (TURN, 0.5),
    "a short scan": (1.0 - TURN[:145], 0.5),
    "an offset axis": (TURN, 0.15),
    "a slightly offset axis": (TURN, 0.58),
    "uneven steps": (TURN + 0.4 * np.sin(TURN) + 0.1 * np.sin(6 * TURN), 0.5),
}


def chords(geometry, slices, centre, radius):
    """The line integrals of a ball, from each ray's distance to its centre."""
    rays = geometry.to_rays(slices)
    misses = np.cross(rays.directions, centre - rays.origins)
    squares = (misses**2).sum(-1) / (rays.directions**2).sum(-1)
    return MU * 2 * np.sqrt(np.maximum(radius**2 - squares, 0))


@pytest.mark.parametrize("ratio", [0.5, 1.0, 2.0])
@pytest.mark.parametrize("scan", SCANS)
@pytest.mark.parametrize("beam", ["joseph", "fourier", "fan", "cone"])
def test_a_disc_or_a_ball_has_its_attenuation(beam, scan, ratio):
    (angles, axis), size, slices = SCANS[scan], 80, 9 if beam == "cone" else 1
    pitch, radius, centre = ratio * VOXEL, 30 * VOXEL, np.array([4, -3, 0]) * VOXEL
    columns = round(38 / ratio / max(axis, 1 - axis))
    options = {"center": axis * (columns - 1), "voxel_size": VOXEL}
    if beam in ("fan", "cone"):
        rows, source = 1 if beam == "fan" else round(14 / ratio), 200 * VOXEL
        geometry = cone(angles, rows, columns, source, 3 * source, pixel_size=3 * pitch, **options)
    else:
        geometry = xg.ParallelBeam(angles, columns, pixel_size=pitch, model=beam, **options)
    shape = (slices, size, size)
    volume = xg.fbp(put(chords(geometry, slices, centre, radius)), geometry, shape=shape).numpy()
    from_centre = np.linalg.norm(oracle.centres(shape, (VOXEL,) * 3) - centre, axis=-1)
    inside = volume[from_centre < 0.8 * radius] / MU
    assert abs(inside.mean() - 1) < 0.005
    assert np.sqrt(np.mean((inside - 1) ** 2)) < 0.01
    assert abs(volume[from_centre > 1.2 * radius].mean()) < 0.01 * MU


def test_a_grid_above_the_source_is_a_part_of_a_taller_one():
    geometry = cone(TURN, 40, 50, 150.0, 300.0, pixel_size=(1.6, 2), center_row=8.3)
    projections = put(chords(geometry, None, np.array([2, 0, 12]), 10))
    tall = xg.fbp(projections, geometry, shape=(41, 30, 30)).numpy()
    assert tall[32, 11:19, 13:21].mean() == pytest.approx(MU, rel=0.01)
    part = xg.fbp(projections, geometry, shape=(11, 30, 30), z_offset=12).numpy()
    np.testing.assert_allclose(part, tall[27:38], atol=1e-5)


@pytest.mark.parametrize("model", ["joseph", "fourier"])
@pytest.mark.parametrize("window", ["hann", "shepp-logan", "ramp"])
def test_it_matches_scikit_image(window, model):
    size, angles = 101, np.linspace(0, np.pi, 150, endpoint=False)
    smooth = oracle.blobs((1, size, size), width=0.07)
    sinogram = xg.project(put(smooth), xg.ParallelBeam(angles, size))
    geometry = xg.ParallelBeam(angles, size, model=model)
    ours = xg.fbp(sinogram, geometry, shape=smooth.shape, window=window).numpy()[0]
    theirs = iradon(sinogram.numpy()[:, 0].T, np.degrees(angles), filter_name=window)
    assert relative_error(ours, theirs) < 2e-3
    # Noise tells the windows apart, which a smooth phantom does not.
    noise = np.random.default_rng(0).normal(size=sinogram.shape)
    ours = xg.fbp(put(noise), geometry, shape=smooth.shape, window=window).numpy()[0]
    theirs = iradon(noise[:, 0].T, np.degrees(angles), filter_name=window)
    assert relative_error(ours[20:80, 20:80], theirs[20:80, 20:80]) < (
        0.01 if model == "joseph" else 0.3
    )


def test_edge_padding_flattens_a_sample_that_is_wider_than_the_detector():
    geometry = xg.ParallelBeam(TURN[:120], 64)
    projections = put(chords(geometry, 1, np.zeros(3), 50))
    zeros, edge = (
        xg.fbp(projections, geometry, shape=(1, 64, 64), padding=padding).numpy()[0, 32, 2:-2] / MU
        for padding in ("zeros", "edge")
    )
    assert zeros.max() > 2
    assert np.abs(edge - 1).max() < 0.2


@given(
    beam=st.sampled_from(["joseph", "fourier", "cone"]),
    shape=st.tuples(st.sampled_from([1, 1, 3, 11]), st.integers(1, 12), st.integers(1, 12)),
    detector=st.tuples(st.integers(1, 20), st.sampled_from([1, 1, 2, 19]), st.integers(1, 20)),
    batch=st.sampled_from([(), (3,)]),
    sizes=st.tuples(SIZES, SIZES, SIZES),
    radius=st.sampled_from([4.0, 40.0]),
    padding=st.sampled_from(["zeros", "edge"]),
    dtype=st.sampled_from(["f4", "f8"]),
)
def test_the_vjp_is_the_transpose_and_a_batch_is_a_loop(
    beam, shape, detector, batch, sizes, radius, padding, dtype
):
    (views, rows, columns), rng = detector, np.random.default_rng(sum(detector))
    angles, sides = rng.uniform(0, 5, views), (1.3, *sizes[1:])
    options = {"center": 0.4 * columns, "pixel_size": sizes[0], "voxel_size": sides}
    if beam == "cone":
        geometry = cone(angles, rows, columns, radius, 1.5 * radius, **options)
    else:
        geometry, rows = xg.ParallelBeam(angles, columns, model=beam, **options), shape[0]
    y, x = (rng.normal(size=batch + s).astype(dtype) for s in ((views, rows, columns), shape))
    Fy, Ftx = poisoned(x.shape, dtype, offset=1), poisoned(y.shape, dtype, offset=3)
    xg.fbp(put(y, dtype, offset=1), geometry, padding=padding, out=Fy)
    xg.fbp_vjp(
        put(y, dtype), geometry, padding=padding, seed=put(x, dtype), out_grad_projections=Ftx
    )
    Fy, Ftx = Fy.numpy().astype("f8"), Ftx.numpy().astype("f8")
    size = np.linalg.norm(Fy) * np.linalg.norm(x) + np.linalg.norm(Ftx) * np.linalg.norm(y)
    tolerance = 1e-5 if dtype == "f4" else 1e-13
    assert abs(np.vdot(Fy, x) - np.vdot(y, Ftx)) <= tolerance * size
    last = xg.fbp(put(y[-1] if batch else y, "f8"), geometry, shape=shape, padding=padding).numpy()
    np.testing.assert_allclose(
        Fy[-1] if batch else Fy, last, atol=10 * tolerance * np.abs(Fy).max()
    )


def test_the_filter_gives_the_same_in_any_number_of_chunks(monkeypatch):
    y, shape = put(np.random.default_rng(0).normal(size=(3, 9, 5, 20))), (5, 14, 14)
    options = {"shape": shape, "padding": "edge"}
    whole = xg.fbp(y, xg.ParallelBeam(np.arange(9.0), 20), **options).numpy()
    monkeypatch.setattr("xraygrad._ops.projection.ramp_filter.CHUNK", 700)
    chunked = xg.fbp(y, xg.ParallelBeam(np.arange(9.0), 20), **options).numpy()
    np.testing.assert_allclose(chunked, whole, atol=1e-6)


def test_a_network_can_train_through_it_to_any_order(device):
    geometry = cone([0.0, 1.0, 2.0, 4.0], 3, 5)
    y = torch.rand(4, 3, 5, dtype=torch.float64, device=wp.device_to_torch(device))

    def cubed(y):
        return xt.fbp(y, geometry, shape=(2, 3, 3), padding="edge") ** 3

    assert torch.autograd.gradcheck(cubed, (y.requires_grad_(),), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(cubed, (y,))


def test_no_views_or_no_columns_give_zeros():
    for views, columns in ((0, 5), (3, 0)):
        angles = np.arange(views)
        for geometry in (xg.ParallelBeam(angles, columns), cone(angles, 2, columns)):
            volume = xg.fbp(wp.ones((views, 2, columns)), geometry, out=poisoned((2, 3, 3)))
            assert not volume.numpy().any()


def test_what_it_cannot_do_is_refused():
    y, parallel = wp.ones((2, 3, 4)), xg.ParallelBeam([0, 1], 4)
    for geometry, options, message in (
        (xg.ConeVectors(cone().to_vectors(), 3, 4), {}, "not a ConeVectors"),
        (cone().to_rays(), {}, "not a Rays"),
        (cone(radius=put([30.0])), {}, "source_to_axis is a Warp array, but fbp"),
        (cone(pixel_size=30), {}, "over half of source_to_detector"),
        (cone(center=1e12), {}, "check center, pixel_size and voxel_size"),
        (cone(columns=5), {}, r"projections has shape \(2, 3, 4\)"),
        (cone(), {"z_offset": np.nan}, "z_offset=nan must be finite"),
        (cone(), {"z_offset": -1e300}, "slices reach row"),
        (cone(center_row=1e30), {}, "slices reach row"),
        (cone(voxel_size=(1e-40, 1, 1)), {}, "over 2.20 times"),
        (cone(radius=1e-300), {}, "over 2.20 times"),
        (xg.ParallelBeam([0, 1], 4, pixel_size=1e300), {}, "over 2.20 times"),
        (parallel, {"z_offset": 1}, "is for a cone"),
        (parallel, {"window": "hamming"}, "window='hamming' must be"),
        (parallel, {"padding": None}, "padding=None must be"),
        (parallel, {"shape": None}, "pass shape="),
    ):
        with pytest.raises(xg.ContractError, match=message):
            xg.fbp(y, geometry, **{"shape": (3, 4, 4)} | options)
