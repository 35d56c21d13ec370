"""Find a wedge's attenuation and the beam's strength with optax."""

# region book:example
import jax
import jax.numpy as jnp
import numpy as np
import optax

import xraygrad.jax as xj

thickness = jnp.linspace(0, 10, 500)
counts = jnp.array(np.random.default_rng(0).poisson(2000 * np.exp(-0.3 * thickness)), float)


def loss(logs):
    mu, n0 = jnp.exp(logs)
    return xj.transmission_nll(mu * thickness, counts, n0, reduction="mean")


optimiser = optax.adam(0.05)


@jax.jit
def step(logs, state):
    updates, state = optimiser.update(jax.grad(loss)(logs), state)
    return optax.apply_updates(logs, updates), state


logs = jnp.log(jnp.array([0.1, 1000.0]))
state = optimiser.init(logs)
for _ in range(300):
    logs, state = step(logs, state)

mu, n0 = jnp.exp(logs)
print(f"μ = {mu:.4f} (0.3), n0 = {n0:.0f} (2000)")
# endregion book:example
assert abs(mu - 0.3) < 0.003
assert abs(n0 - 2000) < 20
