"""Clocks, and the table of results and targets."""

import importlib
import importlib.util
import statistics
import sys
import time
import types
from pathlib import Path

import numpy as np
import torch
import warp as wp

#: TorchRef's packages whose ``__init__`` would change the number of threads, or import much more.
_TORCHREF_PACKAGES = ("", "model", "topology", "base/targets", "base/targets/triton")


def race(contenders, batch_seconds=0.03, batches=7):
    """Warm wall time per call, in seconds: the median over batches, which take turns.

    A contender is a function, or (function, wait) if waiting for Warp's devices is not enough.
    """

    def batch(contender, calls):
        run, wait = contender if isinstance(contender, tuple) else (contender, None)
        start = time.perf_counter()
        for _ in range(calls):
            result = run()
        if wait:
            wait(result)
        wp.synchronize()
        return (time.perf_counter() - start) / calls

    calls = {}
    for name, contender in contenders.items():
        batch(contender, 2)
        calls[name] = max(1, round(batch_seconds / batch(contender, 3)))
    rounds = [
        {name: batch(c, calls[name]) for name, c in contenders.items()} for _ in range(batches)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}


def copier(nbytes, device):
    """A device copy that moves this many bytes, counting those read and those written."""
    source = wp.array(np.random.default_rng(0).random(2**20, np.float32), device=device)
    size = nbytes // 8
    a, b = (wp.empty(size, dtype=wp.float32, device=device) for _ in range(2))
    for start in range(0, size, source.size):
        wp.copy(a, source, dest_offset=start, count=min(source.size, size - start))
    return lambda: wp.copy(b, a)


def torch_step(function, tensors, fitted=0):
    """PyTorch's value and gradient in one of the tensors.

    Backward stays on this thread: waking PyTorch's own costs up to a millisecond on some hosts.
    """
    inputs = [x.detach().requires_grad_(k == fitted) for k, x in enumerate(tensors)]

    def step():
        with torch.autograd.set_multithreading_enabled(False):
            value = function(*inputs)
            return value.detach(), torch.autograd.grad(value, inputs[fitted])[0]

    return step


def torch_graph(step):
    """The function that replays a step as a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def warp_graph(step, device):
    with wp.ScopedCapture(device) as capture:
        step()
    return lambda: wp.capture_launch(capture.graph)


def torchref(path):
    """A module of TorchRef, without the rest of its packages."""
    if "torchref" not in sys.modules:
        root = Path(importlib.util.find_spec("torchref").origin).parent
        for folder in _TORCHREF_PACKAGES:
            package = types.ModuleType(".".join(Path("torchref", folder).parts))
            package.__path__, sys.modules[package.__name__] = [str(root / folder)], package
    return importlib.import_module(f"torchref.{path}")


def agree(ours, theirs, tolerance, what, show=False):
    """Stop unless two results are the same work, to a relative L2 distance."""
    ours, theirs = (np.asarray(x, np.float64).ravel() for x in (ours, theirs))
    distance = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    if show:
        print(f"{what}: results differ by {distance:.2g}")
    if not distance <= tolerance:
        raise SystemExit(f"{what}: results differ by {distance:.3g}, over {tolerance}")


class Report:
    """Rows of (work, our time, a reference's time), each with the least ratio that will do."""

    def __init__(self):
        self.rows, self.device, self.family = [], None, None

    def add(self, work, ours, reference, theirs, target=None, column=None):
        """``column`` heads this comparison where the book has a grid of them."""
        ratio = theirs / ours
        verdict = (
            "" if target is None else f"target {target}: {'met' if ratio >= target else 'MISSED'}"
        )
        self.rows.append(
            {
                "device": self.device,
                "family": self.family,
                "column": column,
                "work": work,
                "seconds": ours,
                "reference": reference,
                "reference_seconds": theirs,
                "target": target,
            }
        )
        print(
            f"{work:44}{ours * 1e6:10.1f} µs | {reference:22}{theirs * 1e6:10.1f} µs |"
            f"{ratio:7.3f}× {verdict}",
            flush=True,
        )
