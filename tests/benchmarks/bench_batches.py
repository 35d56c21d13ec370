"""A batch of images, forward and backward through PyTorch, beside diffct."""

import numpy as np
import torch
import warp as wp
from timing import agree, race

import xraygrad as xg
import xraygrad.torch as xt


def images(batch, size, device):
    """Smooth images, each with a blob in a place of its own, as (batch, 1, size, size)."""
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, size, device=device)] * 2, indexing="ij")
    shift = torch.linspace(-0.3, 0.3, batch, device=device)[:, None, None, None]
    return torch.exp(-((x - shift) ** 2 / 0.05 + (y + 0.1) ** 2 / 0.1))


def scans(size, views, device, backend="numba"):
    """Our geometry and diffct's projector for each beam.

    A pixel is as large as a voxel at the axis, and the detector spans the image's diagonal.
    """
    np.row_stack = np.vstack  # Numba CUDA imports it, and NumPy 2.5 has removed it
    import diffct

    columns, radius, distance = 3 * size // 2, 2.0 * size, 4.0 * size
    turn = np.linspace(0, 2 * np.pi, views, endpoint=False)

    def mirrored(angles):  # diffct's rows run along +y
        return torch.tensor(-angles, dtype=torch.float32, device=device)

    def projector(trajectory, **options):
        return diffct.Projector(trajectory, (size, size), columns, backend=backend, **options)

    # diffct's parallel beam is along x at angle 0, and ours is along y.
    rays = diffct.circular_trajectory_2d_parallel(mirrored(turn / 2 + np.pi / 2))
    fans = diffct.circular_trajectory_2d_fan(mirrored(turn), radius, distance)
    lengths = {"source_to_axis": radius, "source_to_detector": distance, "pixel_size": 2.0}
    return {
        "parallel": (xg.ParallelBeam(turn / 2, columns), projector(rays, beam="parallel")),
        "fan": (
            xg.ConeBeam(turn, 1, columns, **lengths),
            projector(fans, beam="fan", detector_spacing=2.0),
        ),
    }


def forward_and_backward(project, x):
    """The step that returns the sinograms, and the gradient of half the sum of their squares."""
    x = x.detach().requires_grad_()

    def step():
        with torch.autograd.set_multithreading_enabled(False):
            sinograms = project(x)
            return sinograms.detach(), torch.autograd.grad(sinograms, x, sinograms.detach())[0]

    return step


def cuda(report, device):
    x = images(32, 512, wp.device_to_torch(device))
    for beam, (geometry, projector) in scans(512, 720, x.device).items():
        ours = forward_and_backward(lambda x, geometry=geometry: xt.project(x, geometry), x)
        theirs = forward_and_backward(projector.project, x)
        # diffct takes each voxel as constant (Siddon's method), so its adjoint has some moiré.
        tolerances = {"sinograms": 1e-2, "gradients": 5e-2}
        for (what, tolerance), a, b in zip(tolerances.items(), ours(), theirs(), strict=True):
            agree(a[::5].cpu(), b[::5].cpu(), tolerance, f"{beam} {what}", show=True)
        times = race({"ours": ours, "diffct": theirs}, batches=5)
        work = f"{beam} beam, 32 × 512², 720 views"
        report.add(work, times["ours"], "diffct", times["diffct"], 3.0)
