"""Fit through outliers."""

# region book:example
import numpy as np
import warp as wp

import xraygrad as xg

# The depth of a foil from 2000 readings, one in twenty of them a stray hit on the detector.
rng = np.random.default_rng(0)
readings = rng.poisson(1000 * np.exp(-0.8), 2000) + 5000 * (rng.random(2000) < 0.05)
measured, thickness = wp.array(readings, dtype=float), wp.zeros(2000, dtype=float)


def fit(loss, **options):
    level = wp.full(1, 500.0, requires_grad=True)  # one count, shared by every reading
    xg.minimize(
        lambda: loss(xg.transmit(thickness, level).counts, measured, **options),
        level,
        lower=0.0,
        max_iterations=50,
    )
    return -np.log(level.numpy()[0] / 1000)


robust, plain = fit(xg.huber, delta=30.0), fit(xg.mse)
print(f"true depth 0.8; huber finds {robust:.3f}, mse {plain:.3f}")
assert abs(robust - 0.8) < 0.01 < abs(plain - 0.8)
# endregion book:example
