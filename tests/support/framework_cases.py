"""One small call of every operator, in NumPy, and what the Warp operator makes of it."""

import functools
import inspect

import numpy as np
import warp as wp

import xraygrad as xg
from loss_oracles import VARIANTS, fitted_names, input_names, ordinary_inputs
from restraint_oracles import ARITY, parameters
from xraygrad._bridge.bridge import public_operators

GEOMETRY = xg.ParallelBeam(np.linspace(0, 3, 5), 7, center=3.2)
OPERATORS = sorted(public_operators())
#: These have no second derivatives.
FIRST_ORDER = (*ARITY, "structure_factors")


@functools.cache
def diffraction():
    """It is made on first use, so that only the tests that need gemmi ask for it."""
    hkl = [[1, 2, 3], [0, 2, -1], [4, 0, 0]]
    return xg.Diffraction(hkl, (9, 10, 11, 90, 99, 90), "P 21", ["C", "O"])


def case(name):
    """The arguments by name, and the names of those to differentiate."""
    rng = np.random.default_rng(0)

    def between(low, high, *shape):
        return rng.uniform(low, high, shape)

    if name in dict(VARIANTS):
        inputs = ordinary_inputs(name, {}, (2, 3), rng)
        return dict(zip(input_names(name), inputs, strict=True)), fitted_names(name)
    if name in ARITY:
        rows = np.array([rng.permutation(6)[: ARITY[name]] for _ in range(3)])
        values = between(-2, 2, 6, 3), rows, *parameters(name, 3, rng)
        return dict(zip(inspect.signature(getattr(xg, name)).parameters, values, strict=False)), [
            "xyz"
        ]
    beam = {"L": between(0.1, 2, 2, 3), "n0": between(5, 9, 3)}
    measured = {
        "counts": between(1, 5, 2, 3),
        "exposure": between(1, 2, 2),
        "background": between(1, 2),
    }
    return {
        "transmit": (beam, list(beam)),
        "transmission_nll": (beam | measured, [*beam, "exposure", "background"]),
        "optical_depth_from_removed": ({"delta": between(0.1, 0.9, 4)}, ["delta"]),
        "rice_xray_nll": (
            {k: between(1, 5, 4) for k in ("f_obs", "f_calc", "variance")}
            | {"centric": np.array([True, False] * 2)},
            ["f_calc", "variance"],
        ),
        "structure_factors": (
            {
                "xyz": between(0, 9, 2, 3),
                "adp": between(9, 20, 2),
                "occupancies": between(0, 1, 2),
                "diffraction": diffraction() if name == "structure_factors" else None,
            },
            ["xyz", "adp", "occupancies"],
        ),
        "transmit_spectral": (
            {"paths": between(0, 1, 3, 4), "weights": between(1, 2, 5), "mu": between(0, 1, 3, 5)},
            ["paths", "weights", "mu"],
        ),
        "sigma_floor": ({"sigma": between(1, 2, 5)}, []),
        "project": ({"volume": between(0, 1, 2, 4, 4), "geometry": GEOMETRY}, ["volume"]),
        "backproject": (
            {"projections": between(0, 1, 5, 2, 7), "geometry": GEOMETRY, "shape": (2, 4, 4)},
            ["projections"],
        ),
        "fbp": (
            {"projections": between(0, 1, 5, 2, 7), "geometry": GEOMETRY, "shape": (2, 4, 4)},
            ["projections"],
        ),
        "total_variation": ({"volume": between(0, 1, 2, 3, 4), "smoothing": 1.0}, ["volume"]),
    }[name]


def main_result(result):
    return result.counts if isinstance(result, xg.Transmission) else result


def on_a_tape(name):
    """The case's value, a seed, and the gradients for that seed."""
    values, fitted = case(name)
    arrays = {
        k: wp.array(np.atleast_1d(v), requires_grad=k in fitted) if isinstance(v, np.ndarray) else v
        for k, v in values.items()
    }
    with wp.Tape() as tape:
        out = main_result(getattr(xg, name)(**arrays))
    value = out.numpy().copy()
    seed = np.random.default_rng(1).uniform(1, 2, value.shape).astype(value.dtype)
    if fitted:
        tape.backward(grads={out: wp.array(seed)})
    return value, seed, [arrays[k].grad.numpy().reshape(values[k].shape) for k in fitted]


@wp.func
def quartic(input: wp.Float, target: wp.Float, scale: wp.Float):
    """A user's loss."""
    return scale * (input - target) ** type(input)(4)


@wp.func
def quartic_derivatives(input: wp.Float, target: wp.Float, scale: wp.Float):
    slope = type(input)(4) * scale * (input - target) ** type(input)(3)
    return wp.vector(slope, -slope)


def users_loss(scale):
    """It has the name of a built-in loss, which must confuse nothing."""
    return xg.define_loss("mse", quartic, quartic_derivatives, parameters={"scale": scale})
