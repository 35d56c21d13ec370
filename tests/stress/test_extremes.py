"""Extreme values in each argument of each operator: a right answer, an error, or no finite one.

The right answer is the same operator's in float64, where float32's extremes are ordinary numbers.
For those that have no float64, it is an oracle's.
"""

import inspect

import numpy as np
import pytest
import torch
import warp as wp

import oracles
import ray_oracles
import xraygrad as xg
from framework_cases import GEOMETRY, OPERATORS, SINGLE, case, main_result

FINITE = [0.0, 1e-44, -1e-44, 1e-38, 1e-25, 1e25, -1e25, 3e38, -3e38]
U = 2.0**-24


def arguments(name):
    """The case in float32's numbers, with its numeric defaults, a weight and a seed."""
    values, fitted = case(name)
    parameters = inspect.signature(getattr(xg, name)).parameters
    values |= {k: p.default for k, p in parameters.items() if type(p.default) is float}
    if "weight" in parameters:
        values["weight"] = np.full(np.shape(next(iter(values.values()))), 1.5)
    if "reduction" in parameters:
        values["reduction"] = "none"
    if "sigma_floor" in parameters:
        values["sigma_floor"] = 0.25
    values["seed"] = np.full(run(name, values, (), "f4")[0].shape, 1.25)
    return values, fitted


def is_real(value):
    return type(value) is float or (isinstance(value, np.ndarray) and value.dtype.kind == "f")


def run(name, values, fitted, dtype):
    """The validated value, and then its gradients."""
    op, given = getattr(xg, name), dict(values)
    for key, value in values.items():
        if isinstance(value, np.ndarray):
            given[key] = wp.array(np.atleast_1d(value.astype(dtype) if is_real(value) else value))
    seed = given.pop("seed", None)
    results = [main_result(op(**given)).numpy()]
    if fitted:
        grads = {f"out_grad_{key}": wp.empty_like(given[key]) for key in fitted}
        parameters = inspect.signature(op.vjp).parameters
        seed_name = next(k for k in ("seed", "seed_counts", "seed_L") if k in parameters)
        try:
            op.vjp(**given, **{seed_name: seed}, **grads)
        except xg.XraygradError:
            return results
        results += [grad.numpy() for grad in grads.values()]
    return results


def reference(name, values, fitted):
    if name not in SINGLE:
        return run(name, values, fitted, "f8")
    source, seed = torch.tensor(values[fitted[0]]).double().requires_grad_(), values["seed"]
    if name == "total_variation":
        steps = (torch.diff(source, dim=k, append=source.narrow(k, -1, 1)) for k in range(3))
        square, s = sum(step**2 for step in steps), values["smoothing"]
        root = (square + s**2).clamp(min=1e-200).sqrt()
        value = (square / (root + s)).sum()[None]
    else:
        matrix = torch.tensor(oracles.joseph_matrix(GEOMETRY.angles, 7, 4, 4, GEOMETRY.center))
        path = "vcyx,zyx->vzc" if name == "project" else "vcyx,vzc->zyx"
        value = torch.einsum(path, matrix.reshape(5, 7, 4, 4), source)
    return [
        value.detach().numpy(),
        torch.autograd.grad(value, source, torch.tensor(seed).double())[0].numpy(),
    ]


def changed(values, key, extreme=None, rng=None):
    """With one argument's first element at an extreme, or with all of them shaken by roundings."""
    new = dict(values)
    for name, value in values.items():
        if is_real(value):
            array = np.array(value, "f8")
            if rng is not None:
                array = array * (1 - 32 * U * rng.random(array.shape))
            else:
                array.flat[0] = extreme if name == key else array.flat[0]
                array = array.astype("f4").astype("f8")
            new[name] = float(array) if type(value) is float else np.asarray(array)
    return new


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_no_finite_result_is_silently_wrong(name):
    (values, fitted), rng, compared, wrong = arguments(name), np.random.default_rng(0), 0, []
    for key in (k for k, value in values.items() if is_real(value)):
        for extreme in FINITE:
            trial = changed(values, key, extreme)
            try:
                results = run(name, trial, fitted, "f4")
            except xg.XraygradError:
                continue
            right = reference(name, trial, fitted)
            shaken = [reference(name, changed(trial, key, rng=rng), fitted) for _ in range(3)]
            for k, got in enumerate(results):
                spread = np.max([np.abs(other[k] - right[k]) for other in shaken], axis=0)
                slack = 8 * spread + 1e-4 * np.abs(right[k]) + 2e-38
                if name == "structure_factors":  # terms that cancel keep their own errors
                    slack += 32 * U * np.abs(right[k]).max()
                if np.any(bad := np.isfinite(got) & ~(np.abs(got - right[k]) <= slack)):
                    wrong.append(
                        f"{key}={extreme}: result {k} is {got[bad][0]}, not {right[k][bad][0]}"
                    )
                compared += 1
    assert not wrong, "\n".join(wrong)
    assert compared > 5


@pytest.mark.parametrize("name", [name for name in OPERATORS if name != "sigma_floor"])
def test_nan_and_infinity_are_named_in_every_argument(name):
    values, fitted = arguments(name)
    allowed = {("bce_with_logits", "input", np.inf), ("bce_with_logits", "input", -np.inf)}
    allowed |= {("kl_div", "input", -np.inf)}
    for key in (k for k, value in values.items() if is_real(value) and k != "seed"):
        for extreme in (np.nan, np.inf, -np.inf):
            if (name, key, extreme) not in allowed:
                with pytest.raises(xg.ContractError, match=rf"\b{key}\b"):
                    run(name, changed(values, key, extreme), fitted, "f4")
        if type(values[key]) is float:
            with pytest.raises(xg.ContractError, match=f"{key} is too large"):
                run(name, values | {key: 10**400}, fitted, "f4")
    for extreme in (np.nan, np.inf):
        assert len(run(name, changed(values, "seed", extreme), fitted, "f4")) == 1


@pytest.mark.parametrize("extreme", [*FINITE, 1e-9, 1e9, np.nan, np.inf])
def test_an_extreme_geometry_is_refused_or_right(extreme):
    volume, base = ray_oracles.blobs((4, 6, 6), width=0.3), {"angles": [0.4], "center": [2.2]}
    cone = base | {"center_row": [1.1], "source_to_axis": [20.0], "source_to_detector": [30.0]}
    sizes, wrong = {"pixel_size": 1.0, "voxel_size": 1.0}, []
    for kind, placing in ((xg.ParallelBeam, base), (xg.ConeBeam, cone)):
        for key in (*placing, *sizes, "shift"):
            given, parallel = placing | sizes | {"shift": 0.0}, kind is xg.ParallelBeam
            given[key] = [extreme] if key in placing else extreme
            arrays = {k: wp.array(given[k], dtype=wp.float64) for k in placing}
            pose = [0, 0, 0, given["shift"], 0, 0] if key == "shift" else None
            try:
                geometry = kind(
                    **arrays,
                    **{k: given[k] for k in sizes},
                    columns=6,
                    **{} if parallel else {"rows": 4},
                )
                posed = {"pose": pose and wp.array(pose, dtype=wp.float64)}
                got = xg.project(wp.array(volume, dtype=float), geometry, **posed).numpy()
                back = xg.backproject(
                    wp.ones((1, 4, 6)), geometry, shape=volume.shape, **posed
                ).numpy()
            except xg.XraygradError:
                continue
            side, pitch = given["voxel_size"], given["pixel_size"]
            rest = (given[k][0] for k in list(placing)[1:])
            vectors = ray_oracles.circle(
                given["angles"], 4, 6, (side if parallel else pitch, pitch), *rest
            )
            leaf = torch.tensor(volume, requires_grad=True)
            right = ray_oracles.project(leaf, vectors, 4, 6, [side] * 3, pose, parallel)
            for mine, true in (
                (got, right.detach()),
                (back, *torch.autograd.grad(right.sum(), leaf)),
            ):
                if np.any(np.isfinite(mine) & ~np.isclose(mine, true, 1e-3, 1e-3 * side + 1e-38)):
                    wrong.append(f"{kind.__name__} {key}: {mine.max()} for {true.max()}")
    assert not wrong, "\n".join(wrong)
