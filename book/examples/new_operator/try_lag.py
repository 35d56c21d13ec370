"""Use the new operator on a tape, as a plan, in PyTorch and in JAX."""

import jax
import numpy as np
import torch
import warp as wp
from lag import detector_lag

import xraygrad as xg
import xraygrad.jax as xj
import xraygrad.torch as xt

# region book:use
flash = np.float32([8, 0, 0]).reshape(3, 1, 1)

frames = wp.array(flash, requires_grad=True)
with wp.Tape() as tape:
    lagged = detector_lag(frames, 0.5)
tape.backward(grads={lagged: wp.ones_like(lagged)})
print(lagged.numpy().ravel(), frames.grad.numpy().ravel())  # [8. 4. 2.] [1.75 1.5 1.]

print(xg.plan(detector_lag, frames, 0.5).run().numpy().ravel())

tensor = torch.tensor(flash, requires_grad=True)
xt.wrap(detector_lag)(tensor, 0.5).sum().backward()
print(tensor.grad.numpy().ravel())

print(jax.grad(lambda x: xj.wrap(detector_lag)(x, 0.5).sum())(flash).ravel())
# endregion book:use
