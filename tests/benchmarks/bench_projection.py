"""The projector pair beside ASTRA's."""

import os
from unittest import mock

import astra
import numpy as np
import warp as wp
from timing import agree, race

import xraygrad as xg


def setting(slices, size, views, device):
    """A smooth volume, and plans for our pair with the arrays that they fill."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, size, dtype=np.float32)] * 2, indexing="ij")
    image = np.exp(-((x - 0.2) ** 2 / 0.05 + (y + 0.1) ** 2 / 0.1))
    gains = np.linspace(1, 2, slices, dtype=np.float32)[:, None, None]
    volume = wp.array(gains * image, device=device)
    angles = np.linspace(0, np.pi, views, endpoint=False)
    geometry = xg.ParallelBeam(angles, size)
    forward = xg.plan(xg.project, volume, geometry)
    back = xg.plan(xg.backproject, forward.run(), geometry, shape=volume.shape)
    return volume, angles, forward, back


def cuda(report, device):
    size = 512
    volume, angles, forward, back = setting(size, size, size, device)
    # ASTRA's 3-D rows run along +y, which mirrors the angles.
    scan = astra.create_proj_geom("parallel3d", 1.0, 1.0, size, size, -angles)
    projector = astra.create_projector("cuda3d", scan, astra.create_vol_geom(size, size, size))
    source, views, result = (wp.to_torch(a) for a in (volume, *map(wp.zeros_like, [volume] * 2)))
    times = race(
        {
            "project": forward.run,
            "ASTRA project": lambda: astra.projector3d.direct_FP(projector, source, out=views),
            "backproject": back.run,
            "ASTRA backproject": lambda: astra.projector3d.direct_BP(projector, views, out=result),
        },
        batches=3,
    )
    agree(forward.result.numpy()[:, ::37], views[::37].permute(1, 0, 2).cpu(), 1e-2, "project")
    agree(back.result.numpy()[::37], result[::37].cpu(), 1e-2, "backproject")
    for op in ("project", "backproject"):
        report.add(f"{op}, 512³, 512 views", times[op], "ASTRA", times[f"ASTRA {op}"], 4.0)


def cpu(report, device):
    size = 512
    volume, angles, forward, back = setting(1, size, 360, device)
    grid, scan = (
        astra.create_vol_geom(size, size),
        astra.create_proj_geom("parallel", 1.0, size, angles),
    )
    matrix = astra.OpTomo(astra.create_projector("linear", scan, grid))
    image, views, result = (
        volume.numpy()[0],
        np.zeros((360, size), "f4"),
        np.zeros((size, size), "f4"),
    )
    contenders = {
        "project": forward.run,
        "ASTRA project": lambda: matrix.FP(image, out=views),
        "backproject": back.run,
        "ASTRA backproject": lambda: matrix.BP(views, out=result),
    }
    with mock.patch.dict(os.environ, XRAYGRAD_NUM_THREADS="1"):  # ASTRA's CPU code has one thread
        times = race(contenders, batches=3)
    agree(forward.result.numpy(), views, 1e-3, "project")
    agree(back.result.numpy(), result, 1e-3, "backproject")
    for op in ("project", "backproject"):
        work = f"CPU: {op}, 512², 360 views, 1 thread"
        report.add(work, times[op], "ASTRA", times[f"ASTRA {op}"], 1.0)
