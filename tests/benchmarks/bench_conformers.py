"""All the restraints of a protein, with their gradients: 64 conformers beside one."""

import os
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import warp as wp
from timing import agree, race, warp_graph

import xraygrad as xg
from xraygrad import crystal

CONFORMERS = 64


def protein(folder):
    """1G8A's positions, and the arguments of each of its restraints by the operator's name."""
    model = crystal.read_model(folder / "1g8a.pdb.gz")
    with tempfile.TemporaryDirectory() as library:
        with tarfile.open(folder / "monomers.tar.gz") as archive:
            archive.extractall(library, filter="data")
        restraints = crystal.build_restraints(model, Path(library) / "monomers")
    return model.xyz, restraints.terms | {"repulsion_nll": restraints.repulsion(model.xyz)}


def plans(positions, terms, reduction, device):
    """Each term's plan for its value and gradient, and that gradient's array."""
    xyz, planned = wp.array(positions, dtype=wp.float32, device=device), {}
    for name, term in terms.items():
        arrays = {
            key: wp.array(
                values.astype("f4") if values.dtype.kind == "f" else values, device=device
            )
            for key, values in term.parameters.items()
        }
        topology = xg.Topology(
            term.indices, positions.shape[-2], allow_repeats="transforms" in arrays, device=device
        )
        grad, op = wp.empty_like(xyz), getattr(xg, name)
        plan = xg.plan(op, xyz, topology, **arrays, reduction=reduction, out_grad_xyz=grad)
        planned[name] = plan, grad
    return planned


def runner(planned):
    return lambda: [plan.run() for plan, _ in planned.values()]


def cuda(report, device):
    folder = Path(os.environ.get("XRAYGRAD_DATA", "")) / "crystal"
    if not all((folder / name).is_file() for name in ("1g8a.pdb.gz", "monomers.tar.gz")):
        print("conformers: skipped, as XRAYGRAD_DATA holds no 1G8A and monomer library")
        return
    xyz, terms = protein(folder)
    conformers = xyz + np.random.default_rng(0).normal(0, 0.05, (CONFORMERS, *xyz.shape))
    one, batch = (
        plans(conformers[-1], terms, "sum", device),
        plans(conformers, terms, "batch", device),
    )
    for name in terms:
        (plan, grad), (batch_plan, batch_grad) = one[name], batch[name]
        agree(batch_plan.run().numpy()[-1], plan.run().numpy(), 1e-6, name)
        agree(batch_grad.numpy()[-1], grad.numpy(), 1e-6, f"{name}'s gradient")
    for kind, wrap, target in (
        ("plans", lambda run: run, 0.25),
        ("graph", lambda run: warp_graph(run, device), None),
    ):
        times = race({"one": wrap(runner(one)), "batch": wrap(runner(batch))})
        work = f"1G8A's restraints, {CONFORMERS} conformers, {kind}"
        report.add(work, times["batch"], "one conformer", times["one"], target)
