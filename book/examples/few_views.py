"""Reconstruct from few views, with and without total variation, into projection.png."""

# region book:example
import numpy as np
import warp as wp
from matplotlib.figure import Figure

import xraygrad as xg

truth = xg.ct.simulate_scan(96, views=1, rows=1)[1]
geometry = xg.ParallelBeam(np.linspace(0, np.pi, 18, endpoint=False), columns=96)
depth = xg.project(wp.array(truth), geometry)
counts = wp.array(np.random.default_rng(0).poisson(1e4 * np.exp(-depth.numpy())), dtype=float)


def fit(weight):
    volume = wp.zeros(truth.shape, requires_grad=True)

    def objective():
        misfit = xg.transmission_nll(xg.project(volume, geometry), counts, 1e4)
        return [(1.0, misfit), (weight, xg.total_variation(volume, smoothing=2e-4))]

    xg.minimize(objective, volume, lower=0.0, max_iterations=100)
    return volume.numpy()
    # endregion book:example


plain, regular = fit(0.0), fit(150.0)
errors = [np.linalg.norm(volume - truth) / np.linalg.norm(truth) for volume in (plain, regular)]
print("the error is {:.0%} alone, and {:.0%} with total variation".format(*errors))
assert errors[1] < 0.6 * errors[0]

images = {
    "project: 18 views": depth.numpy()[:, 0],
    "backproject of those": xg.backproject(depth, geometry, shape=truth.shape).numpy()[0],
    "Fitted alone": plain[0],
    "With total_variation": regular[0],
}
figure = Figure(figsize=(12, 3.2), layout="constrained")
for axes, (name, image) in zip(figure.subplots(1, 4), images.items(), strict=True):
    axes.imshow(image, "gray", aspect="auto", vmax=None if "project" in name else truth.max())
    axes.set(title=name, xticks=[], yticks=[])
figure.savefig("projection.png", dpi=80)
