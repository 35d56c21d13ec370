"""Recover a drifting beam from the counts behind a known object."""

# region book:example
import numpy as np
import warp as wp

import xraygrad as xg

rng = np.random.default_rng(0)
depth = rng.uniform(0, 3, (40, 8, 64))  # views, rows, columns
flat = rng.uniform(900, 1100, (8, 64))  # one flat field for all views
drift = 1 + 0.05 * np.sin(np.arange(40) / 5)
measured = rng.poisson(drift[:, None, None] * flat * np.exp(-depth) + 20)

L, n0 = wp.array(depth, dtype=wp.float32), wp.array(flat, dtype=wp.float32)
counts = wp.array(measured, dtype=wp.uint16)
exposure = wp.ones(40, dtype=wp.float32, requires_grad=True)

xg.minimize(
    lambda: xg.transmission_nll(L, counts, n0, exposure=exposure, background=20.0),
    exposure,
    lower=0.0,
    max_iterations=20,
)
worst = np.abs(exposure.numpy() - drift).max()
print(f"every view's exposure is within {worst:.2%}")
assert worst < 0.01
# endregion book:example
