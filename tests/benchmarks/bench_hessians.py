"""A loss's Hessian-vector product, beside a copy of the bytes that it moves."""

import functools

import torch
import warp as wp
from bench_losses import Work
from timing import agree, copier, race

import xraygrad as xg


def cuda(report, device):
    # Poisson's curvature is e^input, so its product reads no target.
    for name, arrays_moved in (("bce_with_logits", 4), ("poisson_nll", 3)):
        work = Work(name, 2**26, device)
        tangent = torch.randn_like(work.tensors[0])
        product = functools.partial(
            xg.jvp,
            work.loss.vjp,
            *work.arrays,
            tangents={"input": wp.from_torch(tangent)},
            reduction="sum",
            seed=wp.ones(1, device=device),
            out_grad_input=work.grad,
            validate=False,
        )
        wp.synchronize()
        product()
        wp.synchronize()
        x = work.tensors[0][::61].double()
        curvature = x.exp() if name == "poisson_nll" else x.sigmoid() * (-x).sigmoid()
        right = (curvature * tangent[::61]).cpu()
        agree(wp.to_torch(work.grad)[::61].cpu(), right, 1e-6, f"{name}'s Hessian")
        copy = copier(arrays_moved * tangent.nbytes, device)
        times = race({"ours": product, "copy": copy}, 0.015)
        report.add(
            f"{name}, Hessian-vector product, 2^26", times["ours"], "copy", times["copy"], 0.85
        )
