"""Structure factors and their gradients, beside TorchRef's Triton direct summation."""

import gemmi
import numpy as np
import torch
import warp as wp
from timing import agree, race, torchref

import xraygrad as xg

ATOMS, REFLECTIONS, SIDE = 10**4, 10**5, 60.0


def cuda(report, device):
    rng, where = np.random.default_rng(0), wp.device_to_torch(device)
    hkl, elements = rng.integers(-25, 26, (REFLECTIONS, 3)), rng.choice(list("CCCCNOS"), ATOMS)
    fractions, b, occupancies = (
        rng.uniform(*span) for span in ((0, 1, (ATOMS, 3)), (10, 40, ATOMS), (0.5, 1, ATOMS))
    )
    seed = rng.normal(size=(REFLECTIONS, 2))

    diffraction = xg.Diffraction(hkl, (SIDE, SIDE, SIDE, 90, 90, 90), "P 1", elements)
    arrays = [wp.array(x, dtype=float, device=device) for x in (SIDE * fractions, b, occupancies)]
    grads = {
        f"out_grad_{k}": wp.empty_like(x)
        for k, x in zip(("xyz", "adp", "occupancies"), arrays, strict=True)
    }
    out, seeds = (wp.array(seed, dtype=float, device=device) for _ in range(2))

    def ours():
        xg.structure_factors(*arrays, diffraction, out=out, validate=False)
        xg.structure_factors_vjp(*arrays, diffraction, seed=seeds, **grads, validate=False)

    def tensor(values):
        return torch.tensor(np.array(values), dtype=torch.float32, device=where)

    tables = [gemmi.Element(symbol).it92 for symbol in elements.tolist()]
    gaussians = tensor([[*t.a, t.c] for t in tables]), tensor([[*t.b, 0] for t in tables])
    reflections = tensor(hkl), tensor(np.linalg.norm(hkl, axis=1) / SIDE)
    fitted = [tensor(x).requires_grad_() for x in (fractions, occupancies, b)]
    peer, cotangent = (
        torchref("base.direct_summation.triton_ds").ds_iso_triton,
        torch.view_as_complex(tensor(seed)),
    )

    def theirs():
        value = peer(*reflections, *fitted, *gaussians)
        return torch.view_as_real(value.detach()), *torch.autograd.grad(value, fitted, cotangent)

    ours()
    value, by_fraction, by_occupancy, by_b = (x.cpu() for x in theirs())
    for (name, mine), other in zip(
        {"value": out, **grads}.items(),
        (value, by_fraction / SIDE, by_b, by_occupancy),
        strict=True,
    ):
        agree(mine.numpy(), other, 1e-4, f"structure_factors' {name}")
    times = race({"ours": ours, "TorchRef": theirs})
    report.add(
        "structure_factors and VJP, 10^4 × 10^5", times["ours"], "TorchRef", times["TorchRef"], 4.0
    )
