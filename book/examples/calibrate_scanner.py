"""Calibrate a scanner from views of a known helix of beads, and draw it into calibration.png."""

import numpy as np
import warp as wp
from matplotlib.figure import Figure

import xraygrad as xg

z, y, x = np.meshgrid(*[np.arange(48) - 23.5] * 3, indexing="ij")
beads = sum(
    0.2 * np.exp(-((x - 17 * np.cos(t)) ** 2 + (y - 17 * np.sin(t)) ** 2 + (z - 3 * t) ** 2) / 8)
    for t in np.linspace(-5.5, 5.5, 14)
)
phantom = wp.array(beads, dtype=wp.float32)
rng, recorded = np.random.default_rng(0), np.radians(np.arange(0, 360, 30))
true = {"source_to_axis": [104.0], "source_to_detector": [197.0], "center": [29.2]}
true |= {"center_row": [26.1], "angles": recorded + np.radians(rng.normal(0, 1, 12))}
scanner = xg.ConeBeam(
    rows=56, columns=56, pixel_size=2, **{k: wp.array(np.array(v)) for k, v in true.items()}
)
counts = wp.array(rng.poisson(2e4 * np.exp(-xg.project(phantom, scanner).numpy())), dtype=float)

# region book:example
nominal = {"source_to_axis": [100], "source_to_detector": [200], "angles": recorded}
nominal |= {"center": [27.5], "center_row": [27.5]}
fitted = {k: wp.array(v, dtype=wp.float64, requires_grad=True) for k, v in nominal.items()}
geometry = xg.ConeBeam(rows=56, columns=56, pixel_size=2, **fitted)


def misfit():
    return xg.transmission_nll(xg.project(phantom, geometry), counts, 2e4)


before = xg.project(phantom, geometry).numpy()
for names in 2 * [fitted, ("source_to_axis", "source_to_detector")]:
    xg.minimize(misfit, [fitted[name] for name in names], max_iterations=50)
# endregion book:example

for name, bound in zip(true, (0.15, 0.3, 0.02, 0.02, 0.002), strict=True):
    off = np.abs(fitted[name].numpy() - true[name]).max()
    print(f"{name} is within {off:.2g}")
    assert off < bound

figure, depth = Figure(figsize=(12, 3.2), layout="constrained"), -np.log(counts.numpy() / 2e4)
measured, first, last, angles = figure.subplots(1, 4)
measured.imshow(depth[0], "gray", origin="lower")
measured.set(title="The first view", xticks=[], yticks=[])
after = xg.project(phantom, geometry).numpy()
for axes, model, name in ((first, before, "nominal"), (last, after, "calibrated")):
    axes.imshow(depth[0] - model[0], "RdBu_r", vmin=-0.4, vmax=0.4, origin="lower")
    axes.set(title=f"Misfit, {name}", xticks=[], yticks=[])
angles.plot(np.degrees(true["angles"] - recorded), "o", fillstyle="none", label="true")
angles.plot(np.degrees(fitted["angles"].numpy() - recorded), "+", label="fitted")
angles.set(title="Each angle's error, °", xlabel="view")
angles.legend()
figure.savefig("calibration.png", dpi=80)
