"""A hand-written descent loop: your kernel and our operator on one tape."""

# region book:example
import numpy as np
import warp as wp

import xraygrad as xg


@wp.kernel
def wedge(mu: wp.array[float], thickness: wp.array[float], L: wp.array[float]):
    i = wp.tid()
    L[i] = mu[0] * thickness[i]


@wp.kernel
def descend(mu: wp.array[float], gradient: wp.array[float]):
    mu[0] -= 0.002 * gradient[0]


steps = np.linspace(0, 4, 500)
thickness = wp.array(steps, dtype=float)
counts = wp.array(np.random.default_rng(0).poisson(200 * np.exp(-0.7 * steps)), dtype=float)
mu = wp.zeros(1, dtype=float, requires_grad=True)
L = wp.zeros(500, dtype=float, requires_grad=True)

workspace = xg.Workspace()
loss = xg.plan(xg.transmission_nll, L, counts, 200.0, reduction="mean", workspace=workspace)
for _ in range(40):
    with wp.Tape() as tape:
        wp.launch(wedge, L.size, [mu, thickness], [L])
        loss.run()  # checked once, above; this never waits for the device
    tape.backward(loss.result)
    wp.launch(descend, 1, [mu, mu.grad])
    tape.zero()
workspace.check_status()  # raises if any loss or gradient was not finite

print(f"mu = {mu.numpy()[0]:.3f}")
assert abs(mu.numpy()[0] - 0.7) < 0.01
# endregion book:example
