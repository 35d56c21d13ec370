"""Reconstruct a rod seen with a tube's spectrum, with and without it, into hardening.png."""

# region book:example
import numpy as np
import warp as wp
import xraydb
from matplotlib.figure import Figure

import xraygrad as xg

kev = np.linspace(15, 78, 22)
tube = (80 - kev) * np.exp(-0.05 * xraydb.material_mu("Al", 1000 * kev, 2.7))  # Kramers, filtered
weights = wp.array(1e5 * tube / tube.sum(), dtype=wp.float32)
mu = wp.array(xraydb.material_mu("Al", 1000 * kev, 2.7) / 10, dtype=wp.float32)  # per mm

y, x = np.indices((64, 64)) - 31.5
rod = np.clip(28 - np.hypot(x, y), 0, 1) * np.clip(np.hypot(abs(x) - 13, y) - 6, 0, 1)
geometry = xg.ParallelBeam(np.radians(np.arange(0, 180, 2)), 64, pixel_size=0.3, voxel_size=0.3)
expected = xg.transmit_spectral(xg.project(wp.array(rod[None], dtype=float), geometry), weights, mu)
counts = wp.array(np.random.default_rng(0).poisson(expected.numpy()), dtype=wp.float32)


def reconstruct(weights, mu):
    density = wp.zeros((1, 64, 64), requires_grad=True)  # as a share of solid aluminium

    def objective():
        depth = xg.transmit_spectral(xg.project(density, geometry), weights, mu, logged=True)
        misfit = xg.transmission_nll(depth, counts, 1.0)  # the weights carry the open beam
        return [(1.0, misfit), (100.0, xg.total_variation(density, smoothing=0.01))]

    xg.minimize(objective, density, lower=0.0, max_iterations=60)
    return density.numpy()[0]
    # endregion book:example


solid, images = rod == 1, {"One energy": reconstruct(wp.full(1, 1e5), wp.full(1, 0.2))}
images["One energy"] /= images["One energy"][solid].mean()
images["The spectrum"] = reconstruct(weights, mu)
errors = [np.sqrt(np.mean((image[solid] - 1) ** 2)) for image in images.values()]
print("the rod is level to {:.1%} with one energy, and {:.1%} with the spectrum".format(*errors))
assert errors[1] < 0.02 < errors[0] / 3

figure = Figure(figsize=(12, 3.2), layout="constrained")
spectrum, *panels, profile = figure.subplots(1, 4)
for depth in (0, 2, 15):
    left = weights.numpy() * np.exp(-depth * mu.numpy())
    spectrum.plot(kev, left / left.sum(), label=f"behind {depth} mm")
spectrum.set(title="The beam's make-up", xlabel="keV", yticks=[])
spectrum.legend()
for axes, (name, image) in zip(panels, images.items(), strict=True):
    axes.imshow(image, "gray", vmin=0.5, vmax=1.4)
    axes.set(title=name, xticks=[], yticks=[])
    profile.plot(image[:, 32], label=name.lower())
profile.set(title="Down the middle", xlabel="row")
profile.legend()
figure.savefig("hardening.png", dpi=80)
