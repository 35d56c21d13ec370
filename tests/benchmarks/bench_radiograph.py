"""One radiograph and its pose gradient, beside nanodrr's Triton kernel."""

import sys
from unittest import mock

import numpy as np
import torch
import warp as wp
from timing import agree, race, torch_graph, warp_graph

import xraygrad as xg

SHAPE, SIDE, PIXELS, PITCH, RADIUS, DISTANCE = (384, 384, 384), 0.9, 200, 2.0, 850.0, 1020.0
POSE = [0.05, -0.03, 0.04, 3.0, -2.0, 4.0]
VIEWS = {"front": 0.0, "oblique": 0.7, "side": np.pi / 2}


def body(device):
    z, y, x = torch.meshgrid(
        *[torch.linspace(-1, 1, n, device=device) for n in SHAPE], indexing="ij"
    )
    return 0.02 * torch.exp(
        -((x - 0.2) ** 2 / 0.1 + (y + 0.1) ** 2 / 0.15 + (z - x / 3) ** 2 / 0.12)
    )


def geometry(angle):
    distances = {"source_to_axis": RADIUS, "source_to_detector": DISTANCE}
    return xg.ConeBeam([angle], PIXELS, PIXELS, pixel_size=PITCH, voxel_size=SIDE, **distances)


def nanodrr(volume, angle, seed, backend="triton"):
    """Functions of a pose, and of the camera matrix that it leads to, with each one's start.

    A ray takes as many samples as ours has planes, which is fewer than nanodrr's default.
    """
    with mock.patch.dict(sys.modules, torchio=mock.Mock(LabelMap=object)):  # which only reads files
        import nanodrr.data
        import nanodrr.drr
        import nanodrr.geometry

        loaded = {k: v for k, v in sys.modules.items() if k != "torchio"}
    sys.modules.update(loaded)
    where = volume.device
    to_room = torch.diag(torch.tensor([SIDE, -SIDE, SIDE, 1]))
    to_room[:3, 3] = -to_room[:3, :3] @ (torch.tensor(SHAPE[::-1]) - 1.0) / 2
    image = volume[None, None]
    grid = nanodrr.data.Subject._make_voxel_to_grid(image.shape)
    subject = nanodrr.data.Subject(
        image, torch.zeros(1), to_room, to_room.inverse(), grid, torch.zeros(3), 0,
        convert_to_mu=False,
    ).to(where)  # fmt: skip
    source, middle, u, v = geometry(angle).to_vectors().reshape(4, 3)
    camera = np.eye(4)
    camera[:3] = np.stack([u / PITCH, v / PITCH, (middle - source) / DISTANCE, source], axis=1)
    camera = torch.tensor(camera, dtype=torch.float32, device=where)
    k = PITCH / DISTANCE
    k_inv = torch.tensor([[[k, 0, -k * PIXELS / 2], [0, k, -k * PIXELS / 2], [0, 0, 1]]])
    # Its rays end at the detector, so the same rays are drawn out to clear the volume.
    drr = nanodrr.drr.DRR(k_inv, torch.tensor([2 * DISTANCE]), PIXELS, PIXELS).to(where)

    def matrix(pose):
        back = nanodrr.geometry.se3.roma.rotvec_to_rotmat(-pose[:3])
        top = back @ torch.cat([camera[:3, :3], camera[:3, 3:] - pose[3:, None]], dim=1)
        return torch.cat([top, camera[3:]])[None]

    def render(rt_inv):
        return drr(subject, rt_inv, n_samples=max(SHAPE), backend=backend)[0]

    def step_of(function, start):
        leaf = start.detach().requires_grad_()

        def step():
            with torch.autograd.set_multithreading_enabled(False):
                image = function(leaf)
                return image.detach(), torch.autograd.grad(image, leaf, seed)[0]

        return step

    pose = torch.tensor(POSE, device=where)
    steps = {
        "pose": step_of(lambda p: render(matrix(p)), pose),
        "matrix": step_of(render, matrix(pose)),
    }
    if where.type == "cuda":
        compiled = torch.compile(lambda p: render(matrix(p)), dynamic=False)
        steps["compiled pose"] = step_of(compiled, pose)
        steps["compiled matrix"] = step_of(torch.compile(render, dynamic=False), matrix(pose))
    return steps


def ours(volume, angle, seed):
    """The step, and the arrays that it fills."""
    volume, seed, scan = wp.from_torch(volume), wp.from_torch(seed), geometry(angle)
    pose, grad = (wp.array(POSE, dtype=wp.float32, device=volume.device) for _ in range(2))
    forward = xg.plan(xg.project, volume, scan, pose=pose)
    back = xg.plan(xg.project_vjp, volume, scan, pose=pose, seed=seed, out_grad_pose=grad)
    return lambda: (forward.run(), back.run()), forward.result, grad


def cuda(report, device):
    volume = body(wp.device_to_torch(device))
    ramp = torch.linspace(0, 1, PIXELS, device=volume.device)
    seed = (ramp[:, None] * ramp**2)[None].contiguous()
    for name, angle in VIEWS.items():
        (step, image, grad), peers = ours(volume, angle, seed), nanodrr(volume, angle, seed)
        step()
        for peer in peers.values():
            peer()
        for got, theirs, what in zip(
            (image, grad), peers["pose"](), ("image", "gradient"), strict=True
        ):
            agree(got.numpy(), theirs.cpu(), 3e-2, f"the radiograph's {what}", show=True)
        eager = race({"ours": step} | peers)
        graphs = race(
            {"ours": warp_graph(step, device)} | {k: torch_graph(p) for k, p in peers.items()}
        )
        # The fastest of nanodrr's forms is spared the way from a matrix back to the pose.
        for form, times in (("", eager), (", as graphs", graphs)):
            own = times.pop("ours")
            work = f"radiograph and pose gradient, {name}{form}"
            report.add(work, own, "nanodrr", min(times.values()), 1.0)
