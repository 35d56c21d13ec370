"""Find an object's pose from two noisy radiographs, and draw them into pose.png."""

import numpy as np
import warp as wp
from matplotlib.figure import Figure

import xraygrad as xg

z, y, x = np.meshgrid(*[np.linspace(-1, 1, 48)] * 3, indexing="ij")
PARTS = [  # attenuation per mm, centre, half-axes
    (0.015, (0, 0, 0), (0.75, 0.55, 0.7)),
    (0.04, (0.3, 0.1, 0.1), (0.12, 0.15, 0.5)),
    (0.04, (-0.2, -0.2, -0.35), (0.4, 0.12, 0.12)),
    (0.05, (-0.35, 0.2, 0.3), (0.15, 0.2, 0.15)),
]
body = sum(
    mu
    * np.clip(
        8
        - 8
        * np.sqrt(sum(((p - c) / r) ** 2 for p, c, r in zip((x, y, z), at, radii, strict=True))),
        0,
        1,
    )
    for mu, at, radii in PARTS
)

# region book:example
volume = wp.array(body, dtype=wp.float32)  # 48³ voxels of 3 mm
geometry = xg.ConeBeam(
    [0, np.pi / 2], 56, 56, source_to_axis=700, source_to_detector=1000, pixel_size=4, voxel_size=3
)


def register(counts, start):
    pose = wp.array(start, dtype=wp.float64, requires_grad=True)
    xg.minimize(
        lambda: xg.transmission_nll(xg.project(volume, geometry, pose=pose), counts, 1e4),
        pose,
        max_iterations=60,
    )
    return pose.numpy()
    # endregion book:example


def radiographs(pose):
    return np.exp(-xg.project(volume, geometry, pose=wp.array(pose)).numpy())


recovered = 0
for seed in range(20):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=6) * np.repeat([0.1, 3], 3)
    counts = rng.poisson(1e4 * radiographs(truth))
    turn, shift = (v / np.linalg.norm(v) for v in rng.normal(size=(2, 3)))
    start = truth + np.r_[np.radians(10) * turn, 10 * shift]
    found = register(wp.array(counts, dtype=wp.float32), start)
    degrees, millimetres = np.linalg.norm((found - truth).reshape(2, 3), axis=1) * [180 / np.pi, 1]
    recovered += degrees < 0.1 and millimetres < 0.1
print(f"{recovered} of 20 starts end within 0.1° and 0.1 mm")
assert recovered >= 18

figure = Figure(figsize=(9, 5.4), layout="constrained")
for view, (measured, before, after) in enumerate(figure.subplots(2, 3)):
    measured.imshow(counts[view], "gray", origin="lower")
    measured.set(title=f"Counts at {90 * view}°", xticks=[], yticks=[])
    for axes, pose, name in ((before, start, "at the start"), (after, found, "at the end")):
        misfit = np.log(1e4 * radiographs(pose) / counts)[view]
        shown = axes.imshow(misfit, "RdBu_r", vmin=-0.5, vmax=0.5, origin="lower")
        axes.set(title=f"Misfit {name}", xticks=[], yticks=[])
figure.colorbar(shown, ax=figure.axes, label="optical depth")
figure.savefig("pose.png", dpi=80)
