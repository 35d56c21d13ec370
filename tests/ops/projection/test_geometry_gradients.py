import numpy as np
import pytest
import torch
import warp as wp

import ray_oracles as oracle
import xraygrad as xg
from arrays import bits, poisoned, put
from oracles import finite_differences

SIDES, PITCH = (0.9, 1.1, 1.0), (1.4, 1.3)
TURN = {"angles": [0.3, 1.15, 2.5, 5.0], "center": [6.3]}
CONE = TURN | {"center_row": [3.2], "source_to_axis": [21.0], "source_to_detector": [33.0]}
POSE = {"pose": [0.2, -0.9, 0.4, 0.5, -0.3, 0.8]}
VECTORS = np.random.default_rng(1).normal(size=(5, 4, 3)) * [[20], [2], [0.7], [0.7]]
#: Each moves a ray by a few hundredths of a voxel.
STEPS = {"center": 1e-2, "source": 5e-2}
#: The volume's shape, the detector's rows, and what is differentiated.
CASES = {
    "parallel": ((9, 10, 11), 9, TURN),
    "parallel, posed": ((9, 10, 11), 9, TURN | POSE),
    "cone": ((9, 10, 11), 8, CONE),
    "cone, barely posed": ((9, 10, 11), 8, CONE | {"pose": np.zeros(6)}),
    "cone, moving": ((9, 10, 11), 8, CONE | {"pose": np.outer([1, 2, -1, 0.1], POSE["pose"])}),
    "cone, from inside": ((9, 10, 11), 8, CONE | {"source_to_axis": [3.3]} | POSE),
    "fan": ((1, 10, 11), 1, {k: v for k, v in CONE.items() if k != "center_row"}),
    "vectors": ((9, 10, 11), 8, {"vectors": VECTORS.reshape(-1, 12)} | POSE),
}


def geometry_of(values, rows, columns=13, pitch=PITCH, sides=SIDES):
    placing = {k: v for k, v in values.items() if k != "pose"}
    if "vectors" in values:
        return xg.ConeVectors(values["vectors"], rows, columns, voxel_size=sides)
    sizes = {"columns": columns, "pixel_size": pitch, "voxel_size": sides}
    if "source_to_axis" in values:
        return xg.ConeBeam(**placing, rows=rows, **sizes)
    return xg.ParallelBeam(**placing, **sizes | {"pixel_size": np.ravel(pitch)[-1]})


def reference(volume, values, rows):
    parallel = "vectors" not in values and "source_to_axis" not in values
    vectors = values.get("vectors")
    if vectors is None:
        vectors = oracle.circle(
            values["angles"], rows, 13, (SIDES[0] if parallel else PITCH[0], PITCH[1]),
            values["center"], values.get("center_row"),
            values.get("source_to_axis", 1.0), values.get("source_to_detector", 1.0),
        )  # fmt: skip
    return oracle.project(volume, vectors, rows, 13, SIDES, values.get("pose"), parallel)


def vjp(volume, seed, values, rows, dtype="f8", **sizes):
    arrays = {k: put(v, dtype) for k, v in values.items()}
    grads = {k: poisoned(a.shape, dtype, offset=1) for k, a in arrays.items()}
    xg.project_vjp(
        put(volume), geometry_of(arrays, rows, **sizes), pose=arrays.get("pose"), seed=put(seed),
        **{f"out_grad_{k}": grad for k, grad in grads.items()},
    )  # fmt: skip
    return {k: grad.numpy() for k, grad in grads.items()}


def differences(volume, seed, values, rows, name, step, **sizes):
    def loss(moved):
        arrays = {k: put(moved if k == name else v, "f8") for k, v in values.items()}
        views = xg.project(put(volume), geometry_of(arrays, rows, **sizes), pose=arrays.get("pose"))
        return np.vdot(views.numpy().astype("f8"), seed)

    return finite_differences(loss, values[name], step)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("case", CASES)
def test_every_gradient_matches_autograd(case, dtype):
    (shape, rows, values), rng = CASES[case], np.random.default_rng(0)
    volume = rng.normal(size=shape)
    leaves = {
        k: torch.tensor(np.array(v, dtype)).double().requires_grad_() for k, v in values.items()
    }
    views = reference(volume, leaves, rows)
    seed = rng.normal(size=views.shape)
    views.backward(torch.tensor(seed))
    for name, got in vjp(volume, seed, values, rows, dtype).items():
        right = leaves[name].grad.numpy()
        np.testing.assert_allclose(got, right, atol=1e-4 * np.abs(right).max(), err_msg=name)


@pytest.mark.parametrize("case", [case for case in CASES if "inside" not in case])
def test_every_gradient_matches_finite_differences(case):
    shape, rows, values = CASES[case]
    # Interpolation has a kink at every voxel, so the steps span many small ones.
    finer = np.array([1 if case in ("parallel", "fan") else 6, 12, 12])
    rows *= finer[0] if "parallel" in case else 1
    sizes = {"sides": SIDES / finer, "columns": 156, "pitch": (PITCH[0], PITCH[1] / 12)}
    values = values | ({"center": [75.3]} if "center" in values else {})
    if "vectors" in values:
        values["vectors"] = (VECTORS / [[1], [1], [12], [1]]).reshape(-1, 12)
    volume, views = oracle.blobs(shape * finer, width=0.12), len(next(iter(values.values())))
    volume *= np.outer(*map(np.hanning, volume.shape[1:]))  # no step at the grid's sides
    seed = oracle.centres((views, rows, 156), (0.1, 0.1, 0.1)).sum(axis=-1)  # feels every shift
    for name, got in vjp(volume, seed, values, rows, **sizes).items():
        right = differences(volume, seed, values, rows, name, STEPS.get(name[:6], 1e-3), **sizes)
        np.testing.assert_allclose(got, right, atol=0.01 * np.abs(right).max(), err_msg=name)


@pytest.mark.parametrize(
    "values",
    [
        {"angles": np.array([0, 0.5, 1]) * np.pi, "center": [3.0]},
        {"angles": np.array([0, 0.5, 1]) * np.pi, "center": [3.0], "pose": np.zeros(6)},
        {"angles": np.array([0.25, 0.75]) * np.pi, "center": [3.3]},
    ],
)
def test_rays_at_a_kink_get_the_mean_of_both_slopes(values):
    rng, sizes = np.random.default_rng(0), {"columns": 7, "pitch": 1, "sides": 1}
    volume, seed = rng.normal(size=(3, 7, 7)), rng.normal(size=(len(values["angles"]), 3, 7))
    for name, got in vjp(volume, seed, values, 3, **sizes).items():
        right = differences(volume, seed, values, 3, name, 1e-3, **sizes)
        np.testing.assert_allclose(got, right, atol=0.01 * np.abs(right).max(), err_msg=name)


def test_a_tape_adds_the_same_gradients_through_either_operator():
    shape, rows, values = CASES["cone, moving"]
    rng = np.random.default_rng(0)
    x, y = rng.random(shape), rng.random((4, rows, 13))
    arrays = {k: put(v, "f8", grad=True) for k, v in values.items()}
    geometry, volume, views = geometry_of(arrays, rows), put(x, grad=True), put(y, grad=True)
    with wp.Tape() as tape:
        Ax = xg.project(volume, geometry, pose=arrays["pose"])
        Aty = xg.backproject(views, geometry, shape=shape, pose=arrays["pose"])
    tape.backward(grads={Ax: views, Aty: volume})
    for name, once in vjp(x, y, values, rows).items():
        np.testing.assert_allclose(arrays[name].grad.numpy(), 2 * once, rtol=1e-12)
    assert bits(volume.grad, views.grad) == bits(Aty, Ax)
    own = {"pose": arrays["pose"], "seed": volume, "out_grad_angles": arrays["angles"].grad}
    xg.backproject_vjp(views, geometry, **own)
    assert np.array_equal(arrays["angles"].grad.numpy(), vjp(x, y, values, rows)["angles"])
    with pytest.raises(xg.GradientRangeError):
        vjp(1e30 * x, 1e30 * y, values, rows, "f4")


def test_the_sums_have_the_same_bits_every_run_in_scratch_that_does_not_grow(monkeypatch):
    rng, seen, scratch = np.random.default_rng(0), set(), []
    volume, values = rng.normal(size=(4, 20, 20)), CONE | POSE
    seed, sizes = rng.normal(size=(4, 300, 500)), {"columns": 500, "pitch": 0.1}
    for threads in "123":
        monkeypatch.setenv("XRAYGRAD_NUM_THREADS", threads)
        seen.add(b"".join(g.tobytes() for g in vjp(volume, seed, values, 300, **sizes).values()))
    assert len(seen) == 1
    for rows in (1000, 4000):
        geometry, arrays = (
            geometry_of({k: np.squeeze(v)[()] for k, v in CONE.items()}, rows, 1000),
            {},
        )
        arrays = {"pose": wp.ones(6), "seed": wp.ones((4, rows, 1000)), "out_grad_pose": wp.ones(6)}
        scratch.append(xg.plan(xg.project_vjp, put(volume), geometry, **arrays).scratch_bytes)
    assert scratch[0] == scratch[1]


def test_pytorch_and_jax_get_the_poses_gradient(device):
    import jax

    import xraygrad.jax as xj
    import xraygrad.torch as xt

    shape, rows, values = CASES["vectors"]
    geometry, volume = geometry_of(values, rows), oracle.blobs(shape).astype("f4")
    right = vjp(volume, np.ones((5, rows, 13)), values, rows)["pose"]
    where = wp.device_to_torch(device)
    pose = torch.tensor(values["pose"], device=where, requires_grad=True)
    xt.project(torch.tensor(volume, device=where), geometry, pose=pose).sum().backward()
    with jax.default_device(wp.device_to_jax(device)):
        by_jax = jax.grad(lambda p: xj.project(volume, geometry, pose=p).sum())(
            np.float32(values["pose"])
        )
    for got in (pose.grad.cpu(), by_jax):
        np.testing.assert_allclose(got, right, atol=1e-3 * np.abs(right).max())
