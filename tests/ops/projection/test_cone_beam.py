import pickle

import numpy as np
import pytest
import torch
import warp as wp
from hypothesis import example, given
from hypothesis import strategies as st
from test_projection import check_the_adjoint_identity_and_its_bits

import ray_oracles as oracle
import xraygrad as xg
from arrays import bits, poisoned, put

SIZES = st.sampled_from([0.4, 1.0, 1.9])
SHAPES = st.tuples(*[st.integers(1, 11)] * 3)


def cone(angles=(0.3, 1.9), rows=3, columns=4, radius=30.0, distance=50.0, **options):
    return xg.ConeBeam(
        angles, rows, columns, source_to_axis=radius, source_to_detector=distance, **options
    )


def treat_every_scan_as_large(patch):
    """Make a GPU take the kernels that it otherwise keeps for millions of rays or voxels."""
    patch.setattr("xraygrad._ops.projection.marching._FEW_RAYS", 0)
    patch.setattr("xraygrad._ops.projection.ray_projector._PLENTY", 0)


def check_against_the_oracle(geometry, vectors, shape, pose=None):
    rng, parallel = np.random.default_rng(0), isinstance(geometry, xg.ParallelBeam)
    rows = shape[0] if parallel else geometry.rows
    x = torch.tensor(rng.normal(size=shape), requires_grad=True)
    Ax = oracle.project(x, vectors, rows, geometry.columns, geometry.voxel_size, pose, parallel)
    y = rng.normal(size=Ax.shape)
    (Aty,) = torch.autograd.grad(Ax, x, torch.tensor(y))
    posed = {} if pose is None else {"pose": put(pose, "f8")}
    forward, back = poisoned(y.shape, offset=1), poisoned(shape, offset=3)
    xg.project(put(x.detach().numpy(), offset=2), geometry, out=forward, **posed)
    xg.backproject(put(y, offset=1), geometry, out=back, **posed)
    for got, right in ((forward, Ax.detach().numpy()), (back, Aty.numpy())):
        np.testing.assert_allclose(got.numpy(), right, atol=2e-5 * max(np.abs(right).max(), 1))


def check_circle(shape, rows, columns, radius=40.0, pitch=(1.3, 1.5), sides=(1, 1, 1), shift=0.3):
    angles = np.random.default_rng(columns).uniform(-7, 7, 18 if rows < 4 else 3)
    center, center_row = (columns - 1) / 2 + shift, (rows - 1) * (0.5 - shift / 9)
    options = {"center": center, "center_row": center_row, "pixel_size": pitch, "voxel_size": sides}
    vectors = oracle.circle(angles, rows, columns, pitch, center, center_row, radius, 1.5 * radius)
    geometry = cone(angles, rows, columns, radius, 1.5 * radius, **options)
    np.testing.assert_allclose(geometry.to_vectors(), vectors.reshape(-1, 12), atol=1e-9)
    check_against_the_oracle(geometry, vectors, shape)


@given(
    shape=SHAPES,
    rows=st.integers(1, 20),
    columns=st.integers(1, 20),
    radius=st.sampled_from([2.1, 9.0, 25.0, 60.0, 1e6]),
    pitch=st.tuples(SIZES, SIZES),
    sides=st.tuples(SIZES, SIZES, SIZES),
    shift=st.floats(-4, 4),
)
@example(
    (3, 1, 1), 19, 2, 2.1, (0.4, 0.4), (1, 0.4, 0.4), 0
)  # a row at the edge of a voxel's reach
def test_a_circular_scan_and_its_transpose(shape, rows, columns, radius, pitch, sides, shift):
    check_circle(shape, rows, columns, radius, pitch, sides, shift)


@pytest.mark.parametrize(
    ("shape", "rows", "row_pitch"),
    [((1, 19, 21), 1, 1), ((7, 9, 8), 9, 2.1), ((7, 9, 8), 40, 0.3), ((150, 5, 4), 170, 1.4)],
)
def test_fans_and_rows_coarser_or_finer_than_slices(shape, rows, row_pitch):
    check_circle(shape, rows, 13, 300.0, (row_pitch, 1.2))


def test_a_gpu_with_rays_to_spare_takes_each_whole(monkeypatch):
    monkeypatch.setattr("xraygrad._ops.projection.marching._FEW_RAYS", 0)
    check_circle((1, 19, 21), 1, 300, pitch=(1, 0.1))
    check_circle((9, 10, 11), 37, 21, pitch=(0.4, 0.8))


@given(
    shape=st.tuples(st.integers(8, 70), st.integers(2, 9), st.integers(2, 9)),
    rows=st.integers(8, 80),
    columns=st.integers(1, 20),
    pitch=st.tuples(st.sampled_from([0.4, 1.2, 1.5, 3.0]), SIZES),
    shift=st.floats(-4, 4),
)
def test_the_kernels_for_a_large_upright_scan(shape, rows, columns, pitch, shift):
    with pytest.MonkeyPatch.context() as patch:
        treat_every_scan_as_large(patch)
        check_circle(shape, rows, columns, 400.0, pitch, shift=shift)


@pytest.mark.parametrize("few_views", [0, 32], ids=["as many views", "as a few"])
def test_an_upright_scan_that_is_tall_enough_for_a_whole_warp(monkeypatch, few_views):
    """The data are waves along z. On white noise this long, float32's positions reach the bound."""
    monkeypatch.setattr("xraygrad._ops.projection.ray_projector._FEW_VIEWS", few_views)
    treat_every_scan_as_large(monkeypatch)
    rng = np.random.default_rng(0)
    geometry = cone([0.3, 1.9, 4.0], 270, 7, 400.0, 600.0, center_row=119.6, pixel_size=(1.5, 1.0))
    x = np.sin(0.2 * np.arange(290)[:, None, None] + rng.uniform(0, 7, (5, 4)))
    y = np.sin(0.2 * np.arange(270)[:, None] + rng.uniform(0, 7, (3, 1, 7)))
    volume = torch.tensor(x * np.hanning(290)[:, None, None], requires_grad=True)
    seed = torch.tensor(y * np.hanning(270)[:, None])
    Ax = oracle.project(volume, geometry.to_vectors(), 270, 7, (1, 1, 1))
    (Aty,) = torch.autograd.grad(Ax, volume, seed)
    forward = xg.project(put(volume.detach().numpy()), geometry)
    back = xg.backproject(put(seed.numpy()), geometry, shape=x.shape)
    for got, right in ((forward, Ax.detach().numpy()), (back, Aty.numpy())):
        np.testing.assert_allclose(got.numpy(), right, atol=2e-5 * np.abs(right).max())


@given(
    shape=st.tuples(st.integers(1, 30), st.integers(1, 14), st.integers(1, 14)),
    tilt=st.sampled_from([0.03, 0.5, 1.5]),
    pitch=st.sampled_from([0.3, 0.9, 1.5, 3.0]),
    radius=st.sampled_from([25.0, 300.0]),
    seed=st.integers(0, 99),
)
def test_tilted_views_with_footprints_of_any_size(shape, tilt, pitch, radius, seed):
    rng = np.random.default_rng(seed)
    geometry = cone(rng.uniform(0, 7, 4), 24, 17, radius, 1.5 * radius, pixel_size=pitch)
    pose = [*tilt * rng.normal(size=3), *rng.normal(size=3)]
    with pytest.MonkeyPatch.context() as patch:
        treat_every_scan_as_large(patch)
        check_against_the_oracle(geometry, geometry.to_vectors(), shape, pose)


def test_a_large_batch_may_mix_upright_and_tilted_poses(monkeypatch):
    treat_every_scan_as_large(monkeypatch)
    rng, geometry = np.random.default_rng(0), cone(np.arange(9.0), 20, 12, pixel_size=1.5)
    poses = np.array([[0, 0, 0.3, 1, 0, 2], [0.2, 0, 0, 0, 1, 0], [0, 0, 0, 0, 0, 0]])[:, None]
    x, y = rng.normal(size=(3, 18, 9, 8)), rng.normal(size=(3, 9, 20, 12))
    Ax = xg.project(put(x), geometry, pose=put(poses)).numpy()
    Aty = xg.backproject(put(y), geometry, shape=x.shape[1:], pose=put(poses)).numpy()
    for k, pose in enumerate(poses[:, 0]):
        volume = torch.tensor(x[k], requires_grad=True)
        right = oracle.project(volume, geometry.to_vectors(), 20, 12, (1, 1, 1), pose)
        np.testing.assert_allclose(Ax[k], right.detach(), atol=1e-4)
        (right,) = torch.autograd.grad(right, volume, torch.tensor(y[k]))
        np.testing.assert_allclose(Aty[k], right, atol=1e-4)


@given(shape=SHAPES, seed=st.integers(0, 99), far=st.sampled_from([1, 4, 20]), side=SIZES)
def test_views_from_anywhere_even_inside_the_volume(shape, seed, far, side):
    vectors = np.random.default_rng(seed).normal(size=(4, 4, 3)) * [[far], [2], [0.7], [0.7]]
    geometry = xg.ConeVectors(vectors.reshape(-1, 12), 9, 12, voxel_size=(side, 1, 0.8))
    check_against_the_oracle(geometry, vectors, shape)


@given(shape=SHAPES, seed=st.integers(0, 99), each=st.booleans(), tilt=st.sampled_from([0, 1]))
def test_a_pose_moves_the_volume_in_any_geometry(shape, seed, each, tilt):
    rng, angles, sides = np.random.default_rng(seed), [0.3, 1.9, 4.0], (0.8, 1, 1.2)
    pose = rng.normal(size=(3, 6) if each else 6) * [tilt, tilt, 1, 1, 1, 1]
    geometry = xg.ParallelBeam(angles, 9, center=3.3, pixel_size=1.1, voxel_size=sides)
    vectors = oracle.circle(angles, shape[0], 9, (0.8, 1.1), 3.3)
    check_against_the_oracle(geometry, vectors, shape, pose)
    geometry = cone(angles, 8, 9, pixel_size=2, voxel_size=sides)
    check_against_the_oracle(geometry, geometry.to_vectors(), shape, pose)


def test_spheres_match_their_closed_form_on_a_helix():
    shape, sides, centre = (40, 60, 48), (1.2, 0.8, 1.0), np.array([5.0, -3.0, 2.0])
    fine = oracle.centres(np.multiply(shape, 3), np.divide(sides, 3))
    inside = np.linalg.norm(fine - centre, axis=-1) < 15
    ball = put(inside.reshape(40, 3, 60, 3, 48, 3).mean(axis=(1, 3, 5)))
    angles = np.arange(8) * np.pi / 4
    vectors = cone(angles, 60, 70, 60.0, 120.0, pixel_size=1.6).to_vectors()
    vectors[:, [2, 5]] += angles[:, None] - 3
    geometry = xg.ConeVectors(vectors, 60, 70, voxel_size=sides)
    for shift in (0, 2):
        pose = put([0, 0, shift * np.pi / 4, 0, 0, shift])  # a quarter turn takes x to y
        right = oracle.chords(vectors, 60, 70, [3, 5, 4] if shift else centre, 15)
        got = xg.project(ball, geometry, pose=pose).numpy()
        assert np.linalg.norm((got - right)[right > 15]) < 0.01 * np.linalg.norm(right[right > 15])
        assert got.sum() == pytest.approx(right.sum(), rel=0.003)


@pytest.mark.parametrize("radius", [45.0, 400.0])
def test_the_adjoint_identity_in_a_wide_cone_with_the_same_bits_every_run(radius, monkeypatch):
    rng = np.random.default_rng(0)
    geometry = cone(rng.uniform(0, 7, 20), 60, 90, radius, 1.2 * radius, voxel_size=(0.7, 1.3, 1))
    x, y = put(rng.normal(size=(50, 40, 45))), put(rng.normal(size=(20, 60, 90)))
    check_the_adjoint_identity_and_its_bits(geometry, x, y, monkeypatch)
    # With y = Ax, an error in the weights could not hide behind random signs.
    Ax = xg.project(x, geometry)
    AtAx = xg.backproject(Ax, geometry, shape=x.shape)
    x, Ax, AtAx = (a.numpy().astype("f8").ravel() for a in (x, Ax, AtAx))
    assert x @ AtAx == pytest.approx(Ax @ Ax, rel=1e-6)


def test_a_fan_matches_astra():
    astra = pytest.importorskip("astra")
    image, angles = oracle.blobs((1, 64, 64), width=0.08)[0], np.linspace(0, 6, 25)
    scan = astra.create_proj_geom("fanflat", 1.4, 80, angles, 120, 60)
    matrix = astra.OpTomo(astra.create_projector("line_fanflat", scan, astra.create_vol_geom(64)))
    theirs = matrix.FP(image.astype("f4"))
    geometry = cone(angles, 1, 80, 120, 180, pixel_size=1.4)
    ours = xg.project(put(image[None]), geometry).numpy()[:, 0]
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)
    scan = astra.geom_2vec(astra.create_proj_geom("cone", 1.4, 1.4, 1, 80, angles, 120, 60))
    np.testing.assert_allclose(geometry.to_vectors(), scan["Vectors"], atol=1e-12)


@pytest.mark.parametrize(
    ("shape", "views", "rows"),
    [((0, 3, 3), 2, 2), ((2, 0, 3), 2, 2), ((1, 3, 3), 0, 1), ((2, 3, 3), 2, 0)],
)
def test_empty_input_is_valid(shape, views, rows):
    geometry, pose = cone(np.ones(views), rows), put(np.ones(6))
    projections = xg.project(wp.ones(shape), geometry, out=poisoned((views, rows, 4)))
    volume = xg.backproject(wp.ones_like(projections), geometry, out=poisoned(shape))
    grad = poisoned(6)
    xg.project_vjp(
        wp.ones(shape), geometry, pose=pose, seed=wp.ones_like(projections), out_grad_pose=grad
    )
    assert not any(a.numpy().any() for a in (projections, volume, grad))


@pytest.mark.parametrize("fault", [[6, 7, 8], [0, 1, 2, 3, 4, 5]])
def test_a_view_with_no_rays_is_named_or_else_gives_nan(fault):
    vectors = cone().to_vectors()
    vectors[1, fault] = 0
    geometry, out = xg.ConeVectors(vectors, 3, 4), wp.ones((2, 3, 4))
    with pytest.raises(
        xg.ContractError, match=r"view 1 of the geometry must be .* source lies off"
    ):
        xg.project(wp.ones((2, 2, 2)), geometry, out=out)
    assert (out.numpy() == 1).all()
    assert np.isnan(xg.backproject(out, geometry, shape=(2, 2, 2), validate=False).numpy()).all()
    views = xg.project(wp.ones((2, 2, 2)), geometry, validate=False).numpy()
    assert np.isfinite(views[0]).all()
    assert np.isnan(views[1]).all()


def test_geometries_survive_pickling():
    volume = put(oracle.blobs((3, 5, 5)))
    for geometry in (cone(), xg.ConeVectors(cone().to_vectors(), 3, 4), xg.ParallelBeam([1], 4)):
        twin = pickle.loads(pickle.dumps(geometry))
        assert repr(twin) == repr(geometry)
        assert bits(xg.project(volume, twin)) == bits(xg.project(volume, geometry))
    older = xg.ParallelBeam.__new__(xg.ParallelBeam)
    slots = {"_angles": np.ones(1), "_center": 1.5, "_columns": 4}
    older.__setstate__((None, slots | {"_pixel_size": (1.0,) * 2, "_voxel_size": (1.0,) * 3}))
    assert bits(xg.project(volume, older)) == bits(xg.project(volume, geometry))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: cone(radius=0), "source_to_axis=0.0 must be finite and positive"),
        (lambda v: cone(distance=None), "source_to_detector must be a number"),
        (lambda v: xg.project(v, cone(radius=put([-1]))), r"source_to_axis\[0\]=-1.0 must be"),
        (lambda v: cone(rows=None), "rows must be a whole number"),
        (lambda v: xg.ConeVectors(np.ones((2, 9)), 3, 4), r"must have shape \(views, 12\)"),
        (lambda v: xg.ConeVectors([[np.nan] * 12], 3, 4), r"vectors\[0, 0\]=nan"),
        (lambda v: xg.project(v, cone(), pose=put(np.eye(4))), r"\(6,\) or \(2, 6\)"),
        (lambda v: xg.project(v, cone(), pose=np.zeros(6)), "pose must be a Warp array"),
        (lambda v: xg.project(v, cone(), pose=put([0, np.inf] * 3)), r"pose\[1\]=inf"),
        (lambda v: xg.backproject(v, cone(), shape=(1, 1, 1)), r"give \(2, 3, 4\)"),
        (
            lambda v: xg.project_vjp(v, cone(), seed=wp.ones((2, 3, 4)), out_grad_center=put([0])),
            "out_grad_center was given, but center is not an array",
        ),
        (lambda v: xg.project_vjp(v, cone(), seed=wp.ones((2, 3, 4))), "pass out_grad_volume"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(xg.ContractError, match=message):
        call(wp.ones((2, 2, 2)))
