"""Reconstruct a slice with Adam, from a few views at a time, and draw it into adam.png."""

# region book:example
import numpy as np
import warp as wp
import warp.optim
from matplotlib.figure import Figure

import xraygrad as xg

scan, truth = xg.ct.simulate_scan(96, views=120, rows=1, photons=2e4)
# Each step sees every eighth view.
subsets = [
    (xg.ParallelBeam(scan.angles[k::8], 96, center=49.1), wp.array(scan.counts[k::8], dtype=float))
    for k in range(8)
]
n0, dark = wp.array(scan.flat - scan.dark, dtype=float), wp.array(scan.dark, dtype=float)

volume = wp.zeros(truth.shape, requires_grad=True)
adam = warp.optim.Adam([volume.flatten()], lr=3e-3)  # it takes arrays of one axis
misfits = []
for step in range(240):
    geometry, counts = subsets[step % 8]
    with wp.Tape() as tape:
        misfit = xg.transmission_nll(xg.project(volume, geometry), counts, n0, background=dark)
        prior = xg.total_variation(volume, smoothing=2e-4)
    tape.backward(grads={misfit: wp.ones(1), prior: wp.full(1, 200.0)})  # the terms' weights
    adam.lr = 3e-3 * (1 - step / 240)
    adam.step([volume.grad.flatten()])
    tape.zero()
    misfits.append(misfit.numpy()[0] / counts.size)

error = np.linalg.norm(volume.numpy() - truth) / np.linalg.norm(truth)
print(f"the slice is within {error:.1%} of the truth")
assert error < 0.07
# endregion book:example

figure = Figure(figsize=(9, 3), layout="constrained")
*panels, curve = figure.subplots(1, 3)
for axes, name, image in zip(panels, ("Truth", "Adam"), (truth, volume.numpy()), strict=True):
    axes.imshow(image[0], "gray", vmin=0, vmax=truth.max())
    axes.set(title=name, xticks=[], yticks=[])
curve.semilogy(misfits)
curve.set(title="Misfit for each reading", xlabel="step")
figure.savefig("adam.png", dpi=80)
