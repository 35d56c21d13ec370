"""Topologies, and what the restraints' engine promises of any of them."""

import gc
import weakref

import numpy as np
import pytest
import warp as wp

import xraygrad as xg
from arrays import bits, poisoned, put
from restraint_oracles import with_dihedrals

ROW = [[0, 1, 2, 3]]


def four_atoms(**options):
    return put(with_dihedrals(50)[0], **options)


@pytest.mark.parametrize("crowd", [0, 100_000])
def test_gradients_have_the_same_bits_in_every_run(device, crowd, monkeypatch):
    rows, runs = (2**21, 100) if device.is_cuda else (2**17, 4)
    rng, atoms = np.random.default_rng(0), rows // 4
    indices = 1 + (rng.integers(0, atoms - 1, (rows, 1)) + np.r_[0, 5, 11, 12]) % (atoms - 1)
    indices[rng.permutation(rows)[:crowd], 1] = 0
    x = rng.normal(0, 5, (atoms, 3)).astype("f4")
    xyz, grad, topology, seen = put(x), poisoned(x.shape), xg.Topology(indices, atoms), set()
    for run in range(runs):
        monkeypatch.setenv("XRAYGRAD_NUM_THREADS", str(1 + run % 2))
        value = xg.torsion_nll(xyz, topology, 60.0, 10.0, 3, out_grad_xyz=grad, validate=False)
        seen.add(tuple(bits(value, grad)))
    assert len(seen) == 1
    apart, forces = (
        xg.Topology(np.arange(4 * rows).reshape(-1, 4), 4 * rows),
        poisoned((4 * rows, 3)),
    )
    xg.torsion_nll(put(x[indices.ravel()]), apart, 60.0, 10.0, 3, out_grad_xyz=forces)
    sums = [np.bincount(indices.ravel(), column, atoms) for column in forces.numpy().T]
    np.testing.assert_allclose(grad.numpy(), np.transpose(sums), rtol=2e-7)


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([*ROW, [0, 1, 2, 4]], r"indices\[1, 3\]=4 is out of range for 4 atoms"),
        ([[0, -1, 2, 3]], r"indices\[0, 1\]=-1 is out of range"),
        ([[0, 1, 2, 2**32 + 3]], r"indices\[0, 3\]=4294967299 is out of range"),
        ([*ROW, [3, 1, 3, 1]], r"indices\[1, 2\]=3 is repeated in its row"),
        ([[0, 1, 2]], "has 3 atoms in its rows, and dihedral_angles needs 4"),
        ([0, 1, 2, 3], "must have two axes"),
    ],
)
def test_bad_indices_are_refused_even_unvalidated(indices, message):
    out = poisoned(len(indices))
    with pytest.raises(xg.ContractError, match=message):
        xg.dihedral_angles(four_atoms(), put(indices, "i8"), out=out, validate=False)
    assert np.isnan(out.numpy()).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"indices": xg.Topology(ROW, 5), "validate": False}, "for 5 atoms, but xyz has 4"),
        (lambda: {"indices": np.array(ROW)}, "must be a Topology or a Warp array"),
        (lambda: {"indices": put(ROW)}, "indices has dtype float32"),
        (lambda: {"indices": xg.Topology([[0, 1, 2, 3], [0, 1]], 4)}, "unequal numbers of atoms"),
        (lambda: {"indices": xg.Topology([[0.5, 1, 2, 3]], 4)}, "must be whole numbers"),
        (lambda: {"indices": xg.Topology([[0], []], 4)}, r"indices\[1\] has no atoms"),
        (lambda: {"xyz": put(np.ones((4, 2)))}, r"must have shape \(atoms, 3\)"),
        (
            lambda: {"xyz": wp.array([[0, 0, 0]] * 3 + [[1, np.nan, 1]], dtype=wp.vec3)},
            r"xyz\[3, 1\]=nan",
        ),
        (
            lambda: {"sigmas_deg": put([-1])},
            r"sigmas_deg\[0\]=-1.0 must be finite and non-negative",
        ),
        (lambda: {"sigmas_deg": put([1], "f8")}, "sigmas_deg has dtype float64"),
        (lambda: {"sigmas_deg": [1.0]}, "sigmas_deg must be a Warp array"),
        (lambda: {"references_deg": put([1, 2])}, r"must have shape \(1,\)"),
        (lambda: {"periods": 2.5}, "periods=2.5 must be a whole number"),
        (lambda: {"reduction": "max"}, "reduction='max' must be"),
        (lambda: {"out_grad_xyz": poisoned((3, 3))}, "out_grad_xyz has shape"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"xyz": four_atoms(), "indices": xg.Topology(ROW, 4), "references_deg": 0.0}
    with pytest.raises(xg.ContractError, match=message):
        xg.torsion_nll(**good | {"sigmas_deg": 5.0, "periods": 1} | change())


def test_indices_are_copied_and_no_topology_is_mistaken_for_another_or_kept_alive():
    indices, xyz = put(ROW, "i4"), four_atoms(offset=1)
    topology = xg.Topology(indices, 4)
    indices.assign([[0, 2, 1, 3]])
    angles = [xg.dihedral_angles(xyz, given).numpy()[0] for given in (topology, indices)]
    np.testing.assert_allclose(np.degrees(angles), [50, -50], rtol=1e-6)
    assert (len(topology), topology.n_atoms, topology.to(xyz.device)) == (1, 4, topology)
    table = weakref.ref(topology._table)
    del topology
    gc.collect()
    assert table() is None


@pytest.mark.parametrize("indices", [[], np.zeros((0, 4), int)])
@pytest.mark.parametrize("atoms", [0, 4])
def test_no_restraints_give_zero(indices, atoms):
    xyz, grad, topology = (
        put(np.ones((atoms, 3))),
        poisoned((atoms, 3)),
        xg.Topology(indices, atoms),
    )
    for reduction in ("sum", "mean"):
        value = xg.omega_nll(
            xyz, topology, put([]), put([], bool), reduction=reduction, out_grad_xyz=grad
        )
        assert (value.numpy()[0], grad.numpy().any()) == (0, False)
    assert xg.plane_nll(xyz, topology, 0.02, reduction="none").shape == (0,)


@pytest.mark.parametrize("name", ["omega_nll", "bond_nll", "repulsion_nll", "plane_nll"])
def test_a_nan_that_is_not_validated_sets_the_flags(name):
    x, workspace = with_dihedrals(50)[0], xg.Workspace()
    x[1, 2] = np.nan
    rest = {"omega_nll": (5.0, True), "plane_nll": (0.1,)}.get(name, (1.0, 0.1))
    arguments = put(x), xg.Topology([[0, 1]] if name[0] in "br" else ROW, 4), *rest
    for grad, error in ((None, xg.NumericalError), (poisoned((4, 3)), xg.GradientRangeError)):
        getattr(xg, name)(*arguments, out_grad_xyz=grad, validate=False, workspace=workspace)
        with pytest.raises(error):
            workspace.check_status()


def test_a_taped_pass_replays_in_a_graph_and_a_topology_moves_between_devices(cuda):
    xyz, loss = four_atoms(grad=True), poisoned(1, grad=True)
    on_host, bare = xg.Topology(ROW, 4, device="cpu"), put(ROW, "i4")
    with pytest.raises(xg.ContractError, match="indices is on device cpu"):
        xg.dihedral_angles(xyz, on_host)
    topology = on_host.to(cuda)
    with wp.ScopedCapture() as capture:
        with pytest.raises(xg.ContractError, match="build it before the capture"):
            xg.dihedral_angles(xyz, bare, validate=False)
        with wp.Tape() as tape:
            xg.torsion_nll(xyz, topology, 40.0, 10.0, 1, out=loss, validate=False)
        tape.backward(loss)
    xyz.assign(with_dihedrals(30)[0])
    wp.capture_launch(capture.graph)
    assert loss.numpy()[0] == pytest.approx(-0.324104, abs=2e-6)
    assert xyz.grad.numpy()[0, 1] == pytest.approx(
        np.sin(np.radians(10)) / np.radians(10) ** 2, 1e-5
    )
