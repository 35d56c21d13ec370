"""Fit a volume to photon counts."""

# region book:example
import numpy as np
import warp as wp

import xraygrad as xg

truth = np.pad(np.full((1, 24, 24), 0.03, np.float32), ((0, 0), (20, 20), (16, 24)))  # a square
geometry = xg.ParallelBeam(np.linspace(0, np.pi, 90, endpoint=False), columns=96)
expected = xg.transmit(xg.project(wp.array(truth), geometry), 1e6).counts
counts = wp.array(np.random.default_rng(0).poisson(expected.numpy()), dtype=float)

volume = wp.zeros(truth.shape, requires_grad=True)
misfit = lambda: xg.transmission_nll(xg.project(volume, geometry), counts, 1e6)
xg.minimize(misfit, volume, lower=0.0, max_iterations=50)
# endregion book:example

error = np.linalg.norm(volume.numpy() - truth) / np.linalg.norm(truth)
print(f"error {error:.1%}")
assert error < 0.02
