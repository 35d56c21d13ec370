import numpy as np
import pytest
import warp as wp
from hypothesis import given
from hypothesis import strategies as st

import oracles
import xraygrad as xg
from arrays import bits, poisoned, put

QUARTERS = np.array([0, 0.5, 1, 2]) * np.pi
SIZES = st.sampled_from([0.3, 1.0, 1.7])


def check_against_the_matrix(shape, views, columns, shift=0.3, pitch=1.0, dy=1.0, dx=1.0):
    rng = np.random.default_rng(views)
    angles, center = rng.uniform(-7, 7, views), (columns - 1) / 2 + shift
    geometry = xg.ParallelBeam(
        angles, columns, center=center, pixel_size=pitch, voxel_size=(9, dy, dx)
    )
    matrix = oracles.joseph_matrix(angles, columns, *shape[1:], center, pitch, dy, dx)
    x, y = rng.normal(size=shape), rng.normal(size=(views, shape[0], columns))
    Ax = (x.reshape(shape[0], -1) @ matrix.T).reshape(-1, views, columns).transpose(1, 0, 2)
    Aty = (y.transpose(1, 0, 2).reshape(shape[0], -1) @ matrix).reshape(shape)
    forward, back = poisoned(y.shape, offset=1), poisoned(shape, offset=3)
    xg.project(put(x, offset=2), geometry, out=forward)
    xg.backproject(put(y, offset=1), geometry, out=back)
    for got, right in ((forward, Ax), (back, Aty)):
        np.testing.assert_allclose(got.numpy(), right, atol=2e-5 * max(np.abs(right).max(), 1))


@given(
    shape=st.tuples(st.just(3), st.integers(1, 35), st.integers(1, 35)),
    views=st.integers(1, 20),
    columns=st.integers(1, 40),
    shift=st.floats(-20, 20),
    pitch=SIZES,
    dy=SIZES,
    dx=SIZES,
)
def test_both_directions_match_a_dense_matrix(shape, views, columns, shift, pitch, dy, dx):
    check_against_the_matrix(shape, views, columns, shift, pitch, dy, dx)


@pytest.mark.parametrize("slices", [1, 2, 7, 16, 29, 70])
def test_any_number_of_slices(slices):
    check_against_the_matrix((slices, 19, 21), 18, 37)


def test_the_transpose_has_the_very_same_entries():
    geometry = xg.ParallelBeam([0.2, 0.9, 2.0, 4.4], 4, center=1.3)
    basis = np.eye(16).reshape(16, 4, 4)
    forward = xg.project(put(basis), geometry).numpy().transpose(0, 2, 1).reshape(16, 16)
    back = xg.backproject(put(basis.transpose(1, 0, 2)), geometry, shape=(16, 4, 4))
    assert np.array_equal(forward, back.numpy().reshape(16, 16))


def check_the_adjoint_identity_and_its_bits(geometry, x, y, monkeypatch):
    seen = set()
    for threads in "123":
        monkeypatch.setenv("XRAYGRAD_NUM_THREADS", threads)
        Ax, Aty = xg.project(x, geometry), xg.backproject(y, geometry, shape=x.shape)
        seen.add(tuple(bits(Ax, Aty)))
    assert len(seen) == 1
    x, y, Ax, Aty = (a.numpy().astype("f8").ravel() for a in (x, y, Ax, Aty))
    assert abs(Ax @ y - x @ Aty) < 1e-7 * np.linalg.norm(Ax) * np.linalg.norm(y)


def test_the_adjoint_identity_holds_with_the_same_bits_for_any_thread_count(monkeypatch):
    rng = np.random.default_rng(0)
    geometry = xg.ParallelBeam(rng.uniform(0, 7, 90), 150, center=70.2, voxel_size=(1, 0.8, 1.3))
    x, y = put(rng.normal(size=(3, 120, 100))), put(rng.normal(size=(90, 3, 150)))
    check_the_adjoint_identity_and_its_bits(geometry, x, y, monkeypatch)


def test_rays_through_voxel_centres_and_along_their_faces():
    ones = wp.ones((1, 4, 4))
    np.testing.assert_allclose(xg.project(ones, xg.ParallelBeam(QUARTERS, 4)).numpy(), 4, rtol=1e-6)
    faces = xg.project(ones, xg.ParallelBeam(QUARTERS, 5)).numpy()[:, 0]
    np.testing.assert_allclose(faces, [[2, 4, 4, 4, 2]] * 4, rtol=1e-6)


def test_values_are_line_integrals_and_long_rays_lose_no_digits():
    geometry = xg.ParallelBeam([0], 257, pixel_size=2 / 256, voxel_size=2 / 256)
    assert xg.project(wp.ones((1, 256, 256)), geometry).numpy()[0, 0, 128] == 2
    long = xg.project(wp.full((1, 20_000, 1), 0.1), xg.ParallelBeam([0], 1))
    assert long.numpy().item() == pytest.approx(2000, rel=32 * 2**-24)


@pytest.mark.parametrize(("center", "columns", "pitch"), [(295.8, 640, 1), (147.65, 320, 2)])
def test_a_blob_circles_the_centre_in_the_documented_direction(center, columns, pitch):
    angles = np.linspace(0, 2 * np.pi, 13)
    down, x = np.mgrid[-40:41, -40:41]
    for x0, y0 in ((0, 0), (12, 7)):
        blob = np.exp(-((x - x0) ** 2 + (-down - y0) ** 2) / 40)
        geometry = xg.ParallelBeam(angles, columns, center=center, pixel_size=pitch)
        views = xg.project(put(blob[None]), geometry).numpy()[:, 0].astype("f8")
        expected = center + (x0 * np.cos(angles) + y0 * np.sin(angles)) / pitch
        np.testing.assert_allclose(
            views @ np.arange(columns) / views.sum(axis=1), expected, atol=0.01
        )


def test_each_is_the_others_vjp_and_adds_to_a_gradient_on_a_tape():
    rng, geometry = np.random.default_rng(0), xg.ParallelBeam([0.3, 1.9], 7)
    x, y = put(rng.random((3, 5, 6)), grad=True), put(rng.random((2, 3, 7)), grad=True)
    Ax, Aty = xg.project(x, geometry), xg.backproject(y, geometry, shape=x.shape)
    xg.project_vjp(x, geometry, seed=y, out_grad_volume=x.grad)
    xg.backproject_vjp(y, geometry, seed=x, out_grad_projections=y.grad)
    assert bits(x.grad, y.grad) == bits(Aty, Ax)
    with wp.Tape() as tape:
        seeds = {xg.project(x, geometry): y, xg.backproject(y, geometry, shape=x.shape): x}
    tape.backward(grads=seeds)
    np.testing.assert_allclose(x.grad.numpy(), 2 * Aty.numpy(), rtol=1e-6)
    np.testing.assert_allclose(y.grad.numpy(), 2 * Ax.numpy(), rtol=1e-6)
    with pytest.raises(xg.GradientRangeError):
        xg.project_vjp(x, geometry, seed=wp.full(y.shape, 3e38), out_grad_volume=x.grad)


def test_a_geometry_copies_host_angles_and_follows_device_ones():
    volume, host = put(np.random.default_rng(0).random((1, 6, 6))), np.array([0.5, 1.0])
    angles, center = put([0, 0], "f8"), put([1.5])
    fixed, live = xg.ParallelBeam(host, 6, center=1.5), xg.ParallelBeam(angles, 6, center=center)
    xg.project(volume, live)
    angles.assign(host)
    host[:] = 0
    assert bits(xg.project(volume, live)) == bits(xg.project(volume, fixed))
    with pytest.raises(AttributeError):
        fixed.center = 2

    center.fill_(np.nan)
    with pytest.raises(xg.ContractError, match=r"center\[0\]=nan"):
        xg.project(volume, live)
    views = xg.project(volume, live, validate=False)
    assert np.isnan(views.numpy()).all()
    assert np.isnan(xg.backproject(views, live, shape=(1, 6, 6), validate=False).numpy()).all()


@pytest.mark.parametrize(("shape", "views"), [((0, 3, 3), 2), ((1, 0, 3), 2), ((1, 3, 3), 0)])
def test_empty_input_is_valid(shape, views):
    geometry = xg.ParallelBeam(np.ones(views), 4)
    projections = xg.project(wp.ones(shape), geometry, out=poisoned((views, shape[0], 4)))
    volume = xg.backproject(projections, geometry, out=poisoned(shape))
    assert not projections.numpy().any()
    assert not volume.numpy().any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: xg.project(wp.ones((4, 4)), g), r"volume has shape .* \(slices, ny, nx\)"),
        (lambda g: xg.project(put(np.ones((1, 2, 2)), "f2"), g), "volume has dtype float16"),
        (lambda g: xg.project(put([[[0, np.nan]]]), g), r"volume\[0, 0, 1\]=nan must be finite"),
        (lambda g: xg.project(wp.ones((1, 2, 2)), [0, 1]), "geometry must be a ParallelBeam"),
        (lambda g: xg.project(wp.ones((1, 2, 2)), g, out=wp.ones((1, 2, 4))), r"shape \(2, 1, 4\)"),
        (lambda g: xg.backproject(wp.ones((2, 1, 4)), g), "pass shape="),
        (lambda g: xg.backproject(wp.ones((2, 1, 4)), g, shape=[2, 4, 4]), "one row per slice"),
        (lambda g: xg.backproject(wp.ones((2, 1, 4)), g, shape=(1, 2**16, 2**16)), "over 2"),
        (lambda g: xg.ParallelBeam([0, np.inf], 4), r"angles\[1\]=inf"),
        (lambda g: xg.ParallelBeam([0], 4, pixel_size=(2, 1)), "row r sees slice r"),
        (lambda g: xg.ParallelBeam([[0]], 4), "one axis"),
        (lambda g: xg.ParallelBeam([0], 2.5), "columns must be a whole number"),
        (
            lambda g: xg.ParallelBeam([0], 4, voxel_size=(1, 1)),
            "voxel_size must be one number or 3",
        ),
        (
            lambda g: xg.ParallelBeam([0], 4, pixel_size=0),
            "pixel_size=0.0 must be finite and positive",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(xg.ContractError, match=message):
        call(xg.ParallelBeam([0, 1], 4))
