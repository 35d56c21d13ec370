"""Choosing some of a geometry's views, and replacing its values by keywords."""

from collections.abc import Iterable

import numpy as np
import pytest
import warp as wp

import ray_oracles as oracle
import xraygrad as xg
from arrays import bits, put
from xraygrad._core.call import call

ANGLES = np.array([0.3, 1.1, 2.0, 3.7, 5.2])
DISTANCES = {"source_to_axis": 20.0, "source_to_detector": 31.0}
CONE = xg.ConeBeam(ANGLES, 3, 8, center=3.2, pixel_size=(1.2, 1.4), **DISTANCES)
GEOMETRIES = [xg.ParallelBeam(ANGLES, 8, center=3.2), CONE, xg.ConeVectors(CONE.to_vectors(), 3, 8)]
VOLUME = oracle.blobs((3, 6, 7), width=0.2)


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=lambda g: type(g).__name__)
def test_some_views_project_as_they_do_among_all(geometry):
    whole = xg.project(put(VOLUME), geometry).numpy()
    for views in (np.s_[1:4], np.s_[::-2], np.s_[3:99], np.s_[4:2], [4, -5, 4], [], np.uint8([2])):
        assert type(geometry[views]) is type(geometry)
        part = xg.project(put(VOLUME), geometry[views]).numpy()
        np.testing.assert_allclose(part, whole[views], rtol=1e-6)


def test_a_slice_of_a_warp_array_stays_live_and_gets_its_gradient():
    angles, seed = put(np.zeros(5), grad=True), np.random.default_rng(0).random((5, 3, 8))
    whole = xg.ParallelBeam(angles, 8)
    part = whole[1:-2]
    angles.assign(ANGLES.astype("f4"))
    with wp.Tape() as tape:
        views = xg.project(put(VOLUME), part)
    tape.backward(grads={views: put(seed[1:3])})
    right = wp.zeros(5)
    xg.project_vjp(put(VOLUME), whole, seed=put(seed), out_grad_angles=right)
    np.testing.assert_allclose(angles.grad.numpy(), right.numpy() * [0, 1, 1, 0, 0], rtol=1e-6)
    for nothing in (np.s_[4:2], np.s_[5:]):
        assert xg.project(put(VOLUME), whole[nothing]).shape == (0, 3, 8)
    assert xg.ConeVectors(put(CONE.to_vectors()), 3, 8)[3:].vectors.shape == (2, 12)
    for views in (np.s_[::2], [0, 1]):
        with pytest.raises(xg.ContractError, match=r"angles is a Warp array.*step of 1"):
            whole[views]


@pytest.mark.parametrize(
    ("views", "message"),
    [
        *[(v, "chosen by a slice") for v in (1, (0, 1), [0.5], [[0]], [[0], 1], [True] * 5, None)],
        ([0, 5], "view 5 is out of range for a geometry of 5 views"),
        ([-6], "view -6 is out of range"),
        (np.s_[::0], "step cannot be zero"),
        (np.s_[0.5:], "must be integers"),
    ],
)
def test_other_indices_are_refused(views, message):
    with pytest.raises(xg.ContractError, match=message):
        CONE[views]


def test_a_geometry_is_not_a_sequence():
    assert np.ndim(CONE) == 0
    assert not isinstance(CONE, Iterable)


def project_with(geometry, volume=VOLUME, **values):
    """The call that PyTorch's and JAX's keywords lead to."""
    return call(
        xg.project, {"volume": put(volume), "geometry": geometry, "validate": True} | values
    )


def test_keywords_replace_a_geometrys_own_values():
    values = {"angles": ANGLES[:2] + 1, "center": 4.1, "center_row": 0.3, **DISTANCES}
    arrays = {name: put(value, "f8") for name, value in values.items()}
    right = xg.project(put(VOLUME[:1]), xg.ConeBeam(rows=1, columns=8, **values))
    for angles in (ANGLES, put(ANGLES)):
        fan = xg.ConeBeam(angles, 1, 8, source_to_axis=5, source_to_detector=6)
        assert bits(project_with(fan, VOLUME[:1], **arrays)) == bits(right)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"vectors": (5, 12)}, "vectors was given, but a ConeBeam has no such value"),
        ({"center": 2}, r"center has shape \(2,\) and must have shape \(1,\)"),
        ({"angles": (5, 1)}, r"angles has shape \(5, 1\)"),
        ({"angles": 3, "pose": (5, 6)}, "angles has views=3"),
    ],
)
def test_bad_keywords_are_named(shapes, message):
    with pytest.raises(xg.ContractError, match=message):
        project_with(CONE, **{name: wp.ones(shape) for name, shape in shapes.items()})
