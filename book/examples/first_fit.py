"""Fit a volume to photon counts."""

# region book:example
import numpy as np
import warp as wp

import xraygrad as xg

# A measurement: 90 views of a square, with 10,000 photons per pixel in the open beam.
truth = np.zeros((1, 64, 64), np.float32)
truth[0, 20:44, 16:40] = 0.03
geometry = xg.ParallelBeam(np.linspace(0, np.pi, 90, endpoint=False), columns=96)
expected = xg.transmit(xg.project(wp.array(truth), geometry), 10_000.0).counts
counts = wp.array(np.random.default_rng(0).poisson(expected.numpy()), dtype=wp.float32)

# The fit.
volume = wp.zeros(truth.shape, dtype=wp.float32, requires_grad=True)


def objective():
    misfit = xg.transmission_nll(xg.project(volume, geometry), counts, 10_000.0)
    return [(1.0, misfit), (800.0, xg.total_variation(volume, smoothing=1e-4))]


result = xg.minimize(objective, volume, lower=0.0, max_iterations=100)
error = np.linalg.norm(volume.numpy() - truth) / np.linalg.norm(truth)
print(f"{result.iterations} iterations, error {error:.1%}")
assert error < 0.02
# endregion book:example
