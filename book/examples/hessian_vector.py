"""A JVP and a Hessian-vector product on Warp arrays, beside their closed forms."""

# region book:example
import numpy as np
import warp as wp

import xraygrad as xg

depths = np.array([0.5, 1.0, 2.0])
L, counts, u = wp.array(depths), wp.array(np.array([58.0, 40.0, 12.0])), wp.array(np.ones(3))

# The derivative of the expected counts along u is -n0·exp(-L)·u.
tangent = xg.jvp(xg.transmit, L, 100.0, tangents={"L": u}).counts

# The JVP of a VJP is a Hessian-vector product. For the likelihood, it is n0·exp(-L)·u.
seed, product = wp.array(np.ones(1)), wp.empty_like(L)
xg.jvp(xg.transmission_nll_vjp, L, counts, 100.0, seed=seed, out_grad_L=product, tangents={"L": u})
print(tangent.numpy(), product.numpy())
# endregion book:example

assert np.allclose([-tangent.numpy(), product.numpy()], 100 * np.exp(-depths))
