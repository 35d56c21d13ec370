"""Fit a noisy scan's photon counts in a few passes."""

# region book:example
import numpy as np
import warp as wp

import xraygrad as xg

scan, truth = xg.ct.simulate_scan(96, views=120, rows=2, photons=2000)
geometry = xg.ParallelBeam(scan.angles, 96, center=49.1)
counts = wp.array(scan.counts)
n0, dark = wp.array(scan.flat - scan.dark), wp.array(scan.dark)


def misfit(L, views, out_grad):
    measured = counts[views].contiguous()
    return xg.transmission_nll(L, measured, n0, background=dark, out_grad_L=out_grad)


def error(volume):
    return np.linalg.norm(volume.numpy() - truth) / np.linalg.norm(truth)


volume = xg.fbp(wp.array(scan.line_integrals()), geometry, shape=truth.shape)
start = error(volume)
result = xg.fit_volume(
    volume, geometry, misfit, curvature=lambda views: counts[views], tv_weight=300, smoothing=2e-4
)
print(f"{result.iterations} passes took the error from {start:.1%} to {error(volume):.1%}")
assert result.converged
assert error(volume) < start / 2
# endregion book:example
