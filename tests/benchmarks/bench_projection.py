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


def race_astra(forward, back, scan, source):
    """The times of both pairs on the GPU, and ASTRA's projections and backprojection."""
    projector = astra.create_projector("cuda3d", scan, astra.create_vol_geom(*source.shape))
    views, result = source.clone(), source.clone()
    contenders = {
        "project": forward.run,
        "ASTRA project": lambda: astra.projector3d.direct_FP(projector, source, out=views),
        "backproject": back.run,
        "ASTRA backproject": lambda: astra.projector3d.direct_BP(projector, views, out=result),
    }
    return race(contenders, batches=3), views, result


def cone_scan(size, device):
    """A whole turn at a magnification of 2, with a pixel as large as a voxel at the axis."""
    volume = setting(size, size, 1, device)[0]
    volume.assign(volume.numpy() * np.hanning(size).astype("f4")[:, None, None])
    angles = np.linspace(0, 2 * np.pi, size, endpoint=False)
    distances = {"source_to_axis": 2.0 * size, "source_to_detector": 4.0 * size}
    geometry = xg.ConeBeam(angles, size, size, pixel_size=2.0, **distances)
    return volume, geometry


def cone(report, device, size=512):
    volume, geometry = cone_scan(size, device)
    angles = np.array(geometry.angles)
    scan = astra.create_proj_geom("cone", 2.0, 2.0, size, size, angles, 2.0 * size, 2.0 * size)
    source = wp.to_torch(volume).flip(1).contiguous()  # ASTRA's rows run along +y
    forward = xg.plan(xg.project, volume, geometry)
    back = xg.plan(xg.backproject, forward.run(), geometry, shape=volume.shape)
    tilt, grad = (wp.array([0.1, 0, 0, 0, 0, 0], dtype=wp.float32, device=device) for _ in range(2))
    seed = {"seed": forward.result, "out_grad_pose": grad}
    times, views, result = race_astra(forward, back, scan, source)
    theirs = views[::37].permute(1, 0, 2).cpu()
    agree(forward.result.numpy()[:, ::37], theirs, 1e-2, "cone project", show=True)
    agree(
        back.result.numpy()[::37], result[::37].flip(1).cpu(), 5e-2, "cone backproject", show=True
    )
    pair = ("project", "backproject")
    for op in pair:
        report.add(f"cone {op}, 512³, 512 views", times[op], "ASTRA", times[f"ASTRA {op}"])
    ours, theirs = (sum(times[prefix + op] for op in pair) for prefix in ("", "ASTRA "))
    report.add("cone project and backproject", ours, "ASTRA", theirs, 2.0)
    pose = race(
        {"pose": xg.plan(xg.project_vjp, volume, geometry, pose=tilt, **seed).run}, batches=1
    )
    report.add("cone geometry gradient", pose["pose"], "our project", times["project"])


def cuda(report, device):
    parallel(report, device)
    cone(report, device)


def parallel(report, device):
    size = 512
    volume, angles, forward, back = setting(size, size, size, device)
    # ASTRA's 3-D rows run along +y, which mirrors the angles.
    scan = astra.create_proj_geom("parallel3d", 1.0, 1.0, size, size, -angles)
    times, views, result = race_astra(forward, back, scan, wp.to_torch(volume))
    agree(forward.result.numpy()[:, ::37], views[::37].permute(1, 0, 2).cpu(), 1e-2, "project")
    agree(back.result.numpy()[::37], result[::37].cpu(), 1e-2, "backproject")
    for op in ("project", "backproject"):
        report.add(f"parallel {op}, 512³, 512 views", times[op], "ASTRA", times[f"ASTRA {op}"], 4.0)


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
