"""The two torsion potentials, with their gradients, beside TorchRef's Triton kernels."""

import numpy as np
import torch
import warp as wp
from timing import agree, race, torch_graph, torch_step, torchref, warp_graph

import xraygrad as xg

PEERS = {
    "omega_nll": "torsion_omega_math_triton",
    "torsion_nll": "torsion_unimodal_full_math_triton",
}


def chain(name, rows, where, shuffled=False):
    """TorchRef's arguments for each four successive atoms of a coil, numbered in order or not.

    It is right for periods up to 6, and for sigmas over 10.5°, where its log I₀ is not asymptotic.
    """
    rng = np.random.default_rng(0)
    turns = np.arange(rows + 3) * 1.75
    xyz = np.c_[2.3 * np.cos(turns), 2.3 * np.sin(turns), 30 * np.sin(turns / 40)]
    xyz += rng.normal(0, 0.2, xyz.shape)
    number = rng.permutation(rows + 3) if shuffled else np.arange(rows + 3)
    xyz[number], indices = xyz.copy(), number[np.arange(rows)[:, None] + np.arange(4)]
    sigmas = rng.uniform(11, 30, rows)
    rest = [sigmas, rng.random(rows) < 0.05]
    if name == "torsion_nll":
        rest = [rng.uniform(-180, 180, rows), sigmas, rng.integers(1, 7, rows)]
    tensors = [torch.tensor(x, device=where) for x in (xyz, indices, *rest)]
    return [x.float() if x.is_floating_point() else x for x in tensors]


def peer_of(name):
    return getattr(torchref("base.targets.triton.torsion"), PEERS[name])


def contenders(name, tensors):
    xyz, indices, *rest = map(wp.from_torch, tensors)
    op, arguments = getattr(xg, name), (xyz, xg.Topology(indices, len(xyz)), *rest)
    outputs = {"out": wp.zeros(1, device=xyz.device), "out_grad_xyz": wp.zeros_like(xyz)}
    plan, theirs = xg.plan(op, *arguments, **outputs), torch_step(peer_of(name), tensors)
    value, gradient = (x.cpu().numpy() for x in theirs())
    agree(plan.run().numpy(), value, 1e-5, name)
    # Within rounding of the cusp between two wells, either side's slope is right.
    misses = np.abs(outputs["out_grad_xyz"].numpy() - gradient).max(axis=1)
    away = misses <= np.quantile(misses, 1 - 2e-5, method="higher")
    agree(outputs["out_grad_xyz"].numpy()[away], gradient[away], 1e-4, f"{name}'s gradient")
    return {
        "call": lambda: op(*arguments, **outputs, validate=False),
        "plan": plan.run,
        "graph": warp_graph(plan.run, xyz.device),
        "TorchRef": theirs,
        "TorchRef, graph": torch_graph(torch_step(peer_of(name), tensors)),
    }


def cuda(report, device):
    for name in PEERS:
        for rows, shuffled, label, rivals in (
            (2**21, False, "2^21", [("call", "TorchRef", 2.0), ("graph", "TorchRef, graph", None)]),
            (2**21, True, "2^21, shuffled", [("call", "TorchRef", None)]),
            (5000, False, "5000", [("plan", "TorchRef", 10.0), ("graph", "TorchRef, graph", 1.0)]),
        ):
            times = race(contenders(name, chain(name, rows, wp.device_to_torch(device), shuffled)))
            for ours, peer, target in rivals:
                report.add(f"{name}, {label}, {ours}", times[ours], peer, times[peer], target)
