"""Rays through a grid in float64 PyTorch, from the documented formulas, with autograd."""

import numpy as np
import torch


def tensor(values):
    return torch.as_tensor(values, dtype=torch.float64)


def circle(angles, rows, columns, pitch, center, center_row=None, radius=1.0, distance=1.0):
    """Each view's source, detector middle, column step and row step, as (views, 4, 3)."""
    t = tensor(angles)
    outward = torch.stack([t.sin(), -t.cos(), 0 * t], 1)
    u = pitch[1] * torch.stack([t.cos(), t.sin(), 0 * t], 1)
    v = tensor([0, 0, pitch[0]]).expand_as(u)
    middle = (radius - distance) * outward + ((columns - 1) / 2 - center) * u
    if center_row is not None:
        middle = middle + ((rows - 1) / 2 - center_row) * v
    return torch.stack([radius * outward, middle, u, v], 1)


def project(volume, vectors, rows, columns, sides, pose=None, parallel=False):
    """Joseph's sums. For a parallel beam, the first vector points towards the source."""
    source, middle, u, v = tensor(vectors).reshape(-1, 4, 3).unbind(1)
    r, c = (tensor(range(n)) - (n - 1) / 2 for n in (rows, columns))
    pixel = (
        middle[:, None, None] + c[:, None] * u[:, None, None] + r[:, None, None] * v[:, None, None]
    )
    source = source[:, None, None].expand_as(pixel)
    start, d = (pixel, -source) if parallel else (source, pixel - source)
    return along_rays(volume, start, d, sides, pose, whole_lines=parallel)


def along_rays(volume, start, d, sides, pose=None, whole_lines=True):
    """Joseph's sums along rays with these starts and directions, (views, rows, columns, 3)."""
    volume, start, d = tensor(volume), tensor(start), tensor(d)
    if pose is not None:
        pose = tensor(pose).expand(len(start), 6)
        turning = torch.linalg.cross(torch.eye(3).double()[None], pose[:, None, :3])
        rotation = torch.linalg.matrix_exp(turning)[:, None]
        start, d = (start - pose[:, None, None, 3:]) @ rotation, d @ rotation
    length, size = d.norm(dim=-1), tensor(volume.shape)
    per_voxel = tensor([1, -1, 1]) / tensor(sides)
    start, d = start.flip(-1) * per_voxel + (size - 1) / 2, d.flip(-1) * per_voxel
    total = 0
    for axis in range(3):
        chosen = d.abs().argmax(-1) == axis
        speed = torch.where(chosen, d[..., axis], 1)[..., None]
        along = (torch.arange(volume.shape[axis]) - start[..., axis, None]) / speed
        hats = [
            (
                1
                - (
                    start[..., k, None, None]
                    + (along * d[..., k, None])[..., None]
                    - torch.arange(n)
                ).abs()
            ).clamp(min=0)
            for k, n in enumerate(volume.shape)
            if k != axis
        ]
        samples = torch.einsum("vrcja,vrcjb,jab->vrcj", *hats, volume.movedim(axis, 0))
        ahead = 1 if whole_lines else (along * speed.abs() + 0.5).clamp(0, 1)  # of the source
        counted = samples * ahead / speed.abs()
        total = total + chosen * length * counted.sum(-1)
    return total


def centres(shape, sides):
    """The x, y and z of every voxel."""
    z, y, x = np.meshgrid(
        *[(np.arange(n) - (n - 1) / 2) * side for n, side in zip(shape, sides, strict=True)],
        indexing="ij",
    )
    return np.stack([x, -y, z], axis=-1)


def blobs(shape, sides=(1, 1, 1), count=5, seed=0, width=0.1):
    """A smooth volume with no symmetry."""
    rng, extent = np.random.default_rng(seed), (np.multiply(shape, sides))[::-1]
    offsets = centres(shape, sides)[..., None, :] / extent - rng.uniform(-0.2, 0.2, (count, 3))
    return np.exp(-(offsets**2).sum(-1) / (2 * width**2)) @ rng.uniform(0.5, 1, count)


def chords(vectors, rows, columns, centre, radius):
    """The closed form of a sphere's projection."""
    source, middle, u, v = np.reshape(vectors, (-1, 1, 1, 4, 3)).transpose(3, 0, 1, 2, 4)
    r, c = (np.arange(n) - (n - 1) / 2 for n in (rows, columns))
    d = middle + c[:, None] * u + r[:, None, None] * v - source
    miss = (np.cross(d, centre - source) ** 2).sum(-1) / (d**2).sum(-1)
    return 2 * np.sqrt(np.maximum(radius**2 - miss, 0))
