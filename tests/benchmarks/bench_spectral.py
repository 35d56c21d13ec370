"""A spectrum's transmission with all three gradients, beside JAX and PyTorch."""

import numpy as np
import torch
import warp as wp
from timing import agree, race

import xraygrad as xg

NAMES = ("paths", "weights", "mu")


def by_products(exp):
    return lambda paths, weights, mu: weights @ exp(-mu.T @ paths)


def by_elements(exp):
    """The form that a compiler can fuse."""

    def transmit(paths, weights, mu):
        depth = sum(mu[m, :, None] * paths[m] for m in range(len(mu)))
        return (weights[:, None] * exp(-depth)).sum(0)

    return transmit


def with_gradients(function, vjp):
    def step(seed, *inputs):
        value, pull = vjp(function, *inputs)
        return value, *pull(seed)

    return step


def setting(pixels, device):
    rng = np.random.default_rng(0)
    shapes = ((pixels,), (3, pixels), (64,), (3, 64))
    seed, *inputs = (wp.array(rng.random(shape, np.float32), device=device) for shape in shapes)
    grads = {f"out_grad_{k}": wp.empty_like(x) for k, x in zip(NAMES, inputs, strict=True)}
    forward = xg.plan(xg.transmit_spectral, *inputs)
    back = xg.plan(xg.transmit_spectral_vjp, *inputs, seed=seed, **grads)
    return [seed, *inputs], lambda: (forward.run(), back.run()), [forward.result, *grads.values()]


def cuda(report, device):
    import jax

    arrays, step, results = setting(2**22, device)
    tensors, copies = (
        [wp.to_torch(a) for a in arrays],
        [jax.numpy.asarray(a.numpy()) for a in arrays],
    )
    step()
    contenders = {"ours": step}
    for form in (by_products, by_elements):
        with jax.default_matmul_precision("highest"):
            jitted = jax.jit(with_gradients(form(jax.numpy.exp), jax.vjp)).lower(*copies).compile()
        compiled = torch.compile(with_gradients(form(torch.exp), torch.func.vjp), dynamic=False)
        for found in (jitted(*copies), [x.cpu() for x in compiled(*tensors)]):
            for got, theirs in zip(results, found, strict=True):
                agree(got.numpy(), theirs, 1e-4, "transmit_spectral")
        contenders[f"jax.jit {form.__name__}"] = (
            lambda f=jitted: f(*copies),
            jax.block_until_ready,
        )
        contenders[f"torch.compile {form.__name__}"] = lambda f=compiled: f(*tensors)
    times = race(contenders)
    for peer in ("jax.jit", "torch.compile"):
        best = min(seconds for name, seconds in times.items() if name.startswith(peer))
        report.add("transmit_spectral and gradients, 2²²", times["ours"], peer, best, 2.0)


def cpu(report, device):
    arrays, step, _ = setting(2**18, device)
    eager, tensors = (
        with_gradients(by_products(torch.exp), torch.func.vjp),
        [*map(wp.to_torch, arrays)],
    )
    times = race({"ours": step, "PyTorch": lambda: eager(*tensors)})
    report.add(
        "CPU: transmit_spectral and gradients, 2¹⁸",
        times["ours"],
        "PyTorch eager",
        times["PyTorch"],
    )
