"""Forward and backward through xraygrad.torch, beside torch.compile and TorchRef."""

import bench_torsions
import torch
import warp as wp
from bench_losses import Work, compiled
from bench_transmission import N0, scan, torch_nll
from timing import agree, race, torch_step, torchref

import xraygrad.torch as xt


def compare(report, work, ours, peer, theirs):
    (value, gradient), (their_value, their_gradient) = ours(), theirs()
    agree(value.cpu(), their_value.cpu(), 1e-4, work)
    # A hundredth, as the few torsions that lie on a cusp may take either side's slope.
    agree(gradient[::7].cpu(), their_gradient[::7].cpu(), 1e-2 if "torsion" in work else 1e-4, work)
    times = race({"ours": ours, "theirs": theirs})
    report.add(work, times["ours"], peer, times["theirs"], 1.0)


def cuda(report, device):
    for power in (26, 16):
        tensors = [wp.to_torch(x) for x in scan(2**power, device)]
        ours = torch_step(lambda L, y: xt.transmission_nll(L, y, N0), tensors)
        theirs = torch_step(compiled(torch_nll), tensors)
        compare(report, f"transmission_nll, 2^{power}", ours, "torch.compile", theirs)
        for name in ("smooth_l1", "bce_with_logits"):
            work, loss = Work(name, 2**power, device), getattr(xt, name)
            ours = torch_step(lambda x, t, loss=loss: loss(x, t, reduction="sum"), work.tensors)
            compare(report, f"{name}, 2^{power}", ours, "torch.compile", work.in_torch(compiled))
    peer = torchref("base.targets.triton.xray_nll").nll_sigma_obs_math_triton
    for size, label in ((2**24, "2^24"), (50_000, "50,000")):
        f_obs, f_calc, sigma = Work("gaussian_xray_nll", size, device).tensors
        tensors = f_obs, f_calc.abs(), sigma, torch.rand_like(sigma) < 0.95
        ours, theirs = (torch_step(f, tensors, 1) for f in (xt.gaussian_xray_nll, peer))
        compare(report, f"gaussian_xray_nll, {label}", ours, "TorchRef", theirs)
    for name in bench_torsions.PEERS:
        for rows, label in ((2**21, "2^21"), (5000, "5000")):
            tensors = bench_torsions.chain(name, rows, wp.device_to_torch(device))
            ours, theirs = (
                torch_step(f, tensors) for f in (getattr(xt, name), bench_torsions.peer_of(name))
            )
            compare(report, f"{name}, {label}", ours, "TorchRef", theirs)
