"""The projector pair for tilted cones and for listed rays, beside diffct's."""

import numpy as np
import torch
import warp as wp
from bench_projection import cone_scan
from scipy.spatial.transform import Rotation
from timing import agree, race

import xraygrad as xg


def tilted_scans(geometry):
    """The vectors of an upright cone, (views, 4, 3), after each of three tilts."""
    upright = geometry.to_vectors().reshape(-1, 4, 3)

    def turned(degrees, axes):
        axes = axes / np.linalg.norm(axes, axis=-1, keepdims=True)
        return upright @ Rotation.from_rotvec(degrees * axes, degrees=True).as_matrix()

    return {
        "detector rolled by 2°": turned(2, upright[:, 0]),
        "axis tilted by 30° to the beam": turned(30, upright[:, 2]),
        "axis tilted by 30° in the grid": turned(30, np.array([1.0, 0, 0])),
    }


def listed(vectors, size, where):
    """Those views as ``Rays`` in float32, made on the device."""
    source, middle, u, v = torch.tensor(vectors, device=where)[:, :, None, None].unbind(1)
    steps = torch.arange(size, device=where) - (size - 1) / 2
    directions = (middle - source + steps[:, None] * u + steps[:, None, None] * v).float()
    origins = source.float().expand_as(directions).contiguous()
    return xg.Rays(wp.from_torch(origins), wp.from_torch(directions))


def diffct_pair(vectors, volume, size):
    """diffct's two operators on that volume, and their results in our layout."""
    np.row_stack = np.vstack  # Numba CUDA imports it, and NumPy 2.5 has removed it
    import diffct

    source = wp.to_torch(volume).flip(1).contiguous()  # diffct's rows run along +y
    parts = torch.tensor(vectors * [[1], [1], [0.5], [0.5]], dtype=torch.float32).unbind(1)
    trajectory = tuple(part.contiguous().to(source.device) for part in parts)
    projector = diffct.Projector(
        trajectory, source.shape, (size, size), detector_spacing=2.0, backend="numba"
    )
    views = projector.project(source)
    pair = (lambda: projector.project(source)), (lambda: projector.backproject(views))
    return pair, (views.transpose(1, 2), projector.backproject(views).flip(1))


def our_pair(geometry, volume):
    forward = xg.plan(xg.project, volume, geometry)
    back = xg.plan(xg.backproject, forward.run(), geometry, shape=volume.shape)
    return (forward.run, back.run), (wp.to_torch(forward.result), wp.to_torch(back.run()))


def cuda(report, device, size=512):
    volume, geometry = cone_scan(size, device)
    for (tilt, vectors), target in zip(tilted_scans(geometry).items(), (2, 1, 1), strict=True):
        scans = {tilt: (xg.ConeVectors(vectors.reshape(-1, 12), size, size), target)}
        if tilt != "axis tilted by 30° in the grid":
            scans[f"{tilt}, as Rays"] = listed(vectors, size, wp.device_to_torch(device)), 0.667
        pairs = {name: our_pair(scan, volume) for name, (scan, _) in scans.items()}
        pairs["diffct"] = diffct_pair(vectors, volume, size)
        contenders = {(k, op): run for k, (both, _) in pairs.items() for op, run in enumerate(both)}
        times = race(contenders, batches=3)
        for name, (_, least) in scans.items():
            # diffct takes each voxel as constant (Siddon's method), so its adjoint has some moiré.
            results = zip(pairs[name][1], pairs["diffct"][1], (1e-2, 0.1), strict=True)
            for ours, theirs, tolerance in results:
                agree(ours[::37].cpu(), theirs[::37].cpu(), tolerance, name, show=True)
            ours, theirs = ([times[k, op] for op in (0, 1)] for k in (name, "diffct"))
            report.add(f"{name}: the pair", sum(ours), "diffct", sum(theirs), least)
            report.add(f"{name}: backproject", ours[1], "diffct", theirs[1])
