"""Simulate a small crystal's amplitudes, spoil the model, and refine it back."""

import itertools

import numpy as np
import warp as wp

import xraygrad as xg

# region book:example
ATOMS, rng = 16, np.random.default_rng(0)
turns = 1.75 * np.arange(ATOMS)
truth = np.c_[0.9 * np.cos(turns) + 3, 0.9 * np.sin(turns) + 3, 0.6 * np.arange(ATOMS)]  # a helix
hkl = [h for h in itertools.product(range(9), range(10), range(12)) if min(h) > 0]  # all acentric
crystal = xg.Diffraction(hkl, (12, 13, 16, 90, 90, 90), "P 21 21 21", list("CNCO") * 4)
xyz = wp.array(truth, dtype=wp.vec3, requires_grad=True)
b, occupancies = wp.full(ATOMS, 12.0), wp.ones(ATOMS)
f_calc = wp.zeros(len(hkl), requires_grad=True)


@wp.kernel
def modulus(f: wp.array2d[float], size: wp.array[float]):
    k = wp.tid()
    size[k] = wp.length(wp.vec2(f[k, 0], f[k, 1]))


def amplitudes():
    wp.launch(modulus, len(hkl), [xg.structure_factors(xyz, b, occupancies, crystal)], [f_calc])
    return f_calc


measured = np.abs(amplitudes().numpy() + rng.normal(0, 0.5, len(hkl)))
f_obs, working = wp.array(measured, dtype=float), rng.random(len(hkl)) > 0.1
bonds = xg.Topology([(k, k + 1) for k in range(ATOMS - 1)], ATOMS)
length = float(np.linalg.norm(truth[1] - truth[0]))


def objective():
    misfit = xg.rice_xray_nll(f_obs, amplitudes(), variance, False, mask)
    return [(1.0, misfit), (1.0, xg.bond_nll(xyz, bonds, length, 0.02))]


xyz.assign(truth + rng.normal(0, 0.15, truth.shape))
mask = wp.array(working, dtype=bool)
for cycle in range(4):
    misses = measured - amplitudes().numpy()
    r_free = np.abs(misses[~working]).sum() / measured[~working].sum()
    error = np.sqrt(((xyz.numpy() - truth) ** 2).sum(axis=1).mean())
    print(f"cycle {cycle}: R-free {r_free:.3f}, {error:.3f} Å from the truth")
    variance = float(2 * np.mean(misses[working] ** 2))  # the model's error, as the data show it
    xg.minimize(objective, xyz, max_iterations=15)
# endregion book:example
assert r_free < 1.3 * 0.5 * np.sqrt(2 / np.pi) / measured.mean()  # what the noise alone gives
assert error < 0.02
