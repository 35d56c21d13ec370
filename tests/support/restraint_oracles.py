"""Each restraint's definition in mpmath, as a function of flat coordinates and parameters."""

import mpmath as mp
import numpy as np

mp.mp.dps = 120


def _atoms(x):
    return np.array(x, object).reshape(-1, 3)


def _cross(a, b):
    return a[[1, 2, 0]] * b[[2, 0, 1]] - a[[2, 0, 1]] * b[[1, 2, 0]]


def _norm(a):
    return mp.sqrt(a @ a)


def _gaussian(measure, reference, sigma):
    return -mp.log(mp.npdf(0, 0, sigma)) + ((measure - reference) / sigma) ** 2 / 2


def _von_mises(sigma_deg):
    kappa = min(max(mp.radians(sigma_deg) ** -2, mp.mpf("1e-3")), 10**4) if sigma_deg else 10**4
    return kappa, mp.log(2 * mp.pi * mp.besseli(0, kappa))


def dihedral_angles(*x):
    a, b, c = np.diff(_atoms(x), axis=0)
    return mp.atan2(_norm(b) * (a @ _cross(b, c)), _cross(a, b) @ _cross(b, c))


def omega_nll(*inputs):
    *x, sigma_deg, is_proline = inputs
    (kappa, c), w = _von_mises(sigma_deg), mp.mpf(0.05 if is_proline else 0.0005)
    pull = kappa * mp.cos(dihedral_angles(*x))
    return c - mp.log((1 - w) * mp.exp(-pull) + w * mp.exp(pull))


def torsion_nll(*inputs):
    *x, reference_deg, sigma_deg, period = inputs
    (kappa, c), wells = _von_mises(sigma_deg), max(1, int(mp.nint(period)))
    angle = dihedral_angles(*x) - mp.radians(reference_deg)
    return c - kappa * max(mp.cos(angle - 2 * mp.pi * k / wells) for k in range(wells))


def bond_nll(*inputs):
    a, b = _atoms(inputs[:6])
    return _gaussian(_norm(b - a), *inputs[6:])


def angle_nll(*inputs):
    a, b, c = _atoms(inputs[:9])
    angle = mp.acos((a - b) @ (c - b) / _norm(a - b) / _norm(c - b))
    return _gaussian(angle, *map(mp.radians, inputs[9:]))


def chiral_nll(*inputs):
    x = _atoms(inputs[:12])
    return _gaussian(mp.det(mp.matrix((x[1:] - x[0]).tolist())), *inputs[12:])


def plane_nll(*inputs):
    x, sigma = _atoms(inputs[:-1]), inputs[-1]
    r = x - x.sum(axis=0) / len(x)
    least = min(mp.eigsy(mp.matrix((r.T @ r).tolist()), eigvals_only=True))
    return least / sigma**2 / 2 + len(x) * _gaussian(0, 0, sigma)


def repulsion_nll(*inputs):
    (a, b), (distance, sigma) = _atoms(inputs[:6]), inputs[6:]
    return (max(distance - _norm(b - a), 0) / sigma) ** 2 / 2


def slope(function, k):
    """The derivative in the k-th input, by a difference far finer than any float."""

    def derivative(*x):
        step = mp.mpf(10) ** -30
        above, below = (function(*x[:k], x[k] + h, *x[k + 1 :]) for h in (step, -step))
        return (above - below) / (2 * step)

    return derivative


ARITY = {"dihedral_angles": 4, "omega_nll": 4, "torsion_nll": 4, "bond_nll": 2, "angle_nll": 3}
ARITY |= {"chiral_nll": 4, "plane_nll": 5, "repulsion_nll": 2}


def parameters(name, rows, rng, real=np.float64):
    """Ordinary values of a restraint's positional parameters."""

    def between(low, high):
        return rng.uniform(low, high, rows).astype(real)

    return {
        "dihedral_angles": [],
        "omega_nll": [between(3, 60), rng.random(rows) < 0.5],
        "torsion_nll": [between(-180, 180), between(5, 40), rng.integers(1, 7, rows)],
        "bond_nll": [between(1, 2), between(0.01, 0.5)],
        "angle_nll": [between(60, 180), between(1, 10)],
        "chiral_nll": [between(-3, 3), between(0.1, 1)],
        "plane_nll": [between(0.02, 1)],
        "repulsion_nll": [between(2, 5), between(0.1, 1)],
    }[name]


def with_dihedrals(degrees):
    """Four atoms for each angle, (angles, 4, 3)."""
    t = np.radians(np.atleast_1d(degrees))
    x = np.tile([[1.0, 0, -0.5], [0, 0, 0], [0, 0, 1.5], [0, 0, 2]], (len(t), 1, 1))
    x[:, 3, 0], x[:, 3, 1] = np.cos(t), np.sin(t)
    return x
