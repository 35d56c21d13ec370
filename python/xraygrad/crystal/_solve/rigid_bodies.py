"""Rigid-body refinement, which brings back a model that is too far off for its atoms to return."""

import dataclasses
from typing import Any

import gemmi
import numpy as np
import warp as wp
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree

import xraygrad as xg
from xraygrad.crystal._model import Floats, Indices, Model
from xraygrad.crystal._reflections import Reflections
from xraygrad.crystal._solve.parameters import member_lists
from xraygrad.crystal._target import XrayTarget, faster_method
from xraygrad_kernels.crystal.refinement import place_bodies

#: The resolution limit of each stage in Å. One reaches about a third of that distance.
_LIMITS = (8.0, 5.0, 3.5)
#: A stage takes at least so many reflections, and ten more for each body, whatever its limit.
_LEAST_REFLECTIONS = 15
#: Anything with fewer atoms than this scatters too little to be placed alone.
_LEAST_ATOMS = 100


def _bodies(model: Model, bonds: Indices) -> Indices:
    """Return each atom's body: a chain, with all that is bonded to it or lies nearest to it."""
    chains = [site.residue.subchain for site in model.structure[0].all()]
    polymers = {
        chain.get_polymer().subchain_id() for chain in model.structure[0] if chain.get_polymer()
    }
    _, first, chain = np.unique(chains, return_index=True, return_inverse=True)
    in_polymer = np.flatnonzero(np.isin(chains, list(polymers)))
    pairs = np.concatenate([bonds, np.column_stack([in_polymer, first[chain[in_polymer]]])])
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (len(model), len(model)))
    parts = csgraph.connected_components(graph, directed=False)[1]
    is_large = np.bincount(parts, ~model._hydrogen)[parts] >= _LEAST_ATOMS
    if not is_large.any():
        return np.zeros(len(model), np.intp)
    # A small part goes with the large one that is nearest to its first atom.
    leaders = np.unique(parts, return_index=True)[1]
    nearest = KDTree(model.xyz[is_large]).query(model.xyz[leaders])[1]
    return np.unique(parts[is_large][nearest][parts], return_inverse=True)[1]


def _fit(target: XrayTarget, xyz: Floats, b: Floats, bodies: Indices, device: wp.Device) -> Floats:
    """Move the bodies to the nearest minimum of the target, and return the positions."""

    def upload(values: Floats, requires_grad: bool = False) -> Any:
        dtype = wp.vec3 if values.ndim == 2 else float
        return wp.array(values, dtype=dtype, device=device, requires_grad=requires_grad)

    sizes = np.bincount(bodies)
    centres = np.column_stack([np.bincount(bodies, axis) / sizes for axis in xyz.T])
    radii = np.sqrt(np.bincount(bodies, np.sum((xyz - centres[bodies]) ** 2, axis=1)) / sizes + 1)
    variables = [upload(np.zeros_like(centres), requires_grad=True) for _ in ("shifts", "turns")]
    inputs = [*variables, upload(centres), *member_lists(bodies, device), upload(xyz)]
    placed, b_factors = upload(xyz, requires_grad=True), upload(b)

    def place() -> Any:
        wp.launch(place_bodies, len(sizes), inputs, [placed], device=device)
        return placed

    steps = np.outer(0.3 * np.sqrt(sizes.min() / sizes), np.ones(3))  # Å
    scale = [upload(steps), upload(steps / radii[:, None])]
    xg.minimize(lambda: target.nll(place(), b_factors), variables, scale=scale, max_iterations=6)
    return place().numpy().astype(float)


def _origin_shift(data: Reflections, shift: Floats) -> Floats:
    """Return the part of a shift that lies along polar axes, where it changes no amplitude."""
    rotations = np.array([op.rot for op in data.space_group.operations().sym_ops]) / gemmi.Op.DEN
    orthogonal = np.array(data.cell.orth.mat.tolist())
    return orthogonal @ rotations.mean(axis=0) @ np.linalg.solve(orthogonal, shift)


def fit_rigid_bodies(
    model: Model, data: Reflections, bonds: Indices, device: wp.Device
) -> tuple[Floats, int]:
    """Move a model's chains as rigid bodies. Return the positions and the number of bodies.

    The first stage moves the whole model as one body, against the coarsest working reflections.
    """
    xyz, b, bodies = model.xyz, model.b_factors, _bodies(model, bonds)
    coarsest_first = np.argsort(-data.resolution, kind="stable")
    coarsest_first = coarsest_first[~data.free[coarsest_first]]
    for limit in _LIMITS:
        moving = bodies * (limit != _LIMITS[0])
        count = np.sum(data.resolution[coarsest_first] >= limit)
        rows = np.sort(coarsest_first[: max(count, _LEAST_REFLECTIONS + 10 * (moving.max() + 1))])
        columns = {k: getattr(data, k)[rows] for k in ("hkl", "amplitudes", "sigmas", "free")}
        coarse = dataclasses.replace(data, **columns)
        method = faster_method(model, coarse, device, calls=20)
        target = XrayTarget(model.moved(xyz), coarse, method=method, device=device)
        for _ in range(4):
            before, xyz = xyz, _fit(target, xyz, b, moving, device)
            if np.mean(np.sum((xyz - before) ** 2, axis=1)) < (limit / 25) ** 2:
                break
            target.update(xyz, b)
    return xyz - _origin_shift(data, (xyz - model.xyz).mean(axis=0)), int(bodies.max()) + 1
