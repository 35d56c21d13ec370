"""A crystal's symmetry operations, and the pairs of atoms that lie near each other in it."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import gemmi
import numpy as np
from scipy.spatial import KDTree

from xraygrad.crystal._model import Floats, Indices

IDENTITY = np.eye(3, 4)
#: In Å. An atom that is nearer than this to its own mate can only be that same atom.
SAME_SITE = 0.8
#: In cells, from the middle of a model.
_FOLDED_BEYOND = 1.5


def operations(structure: gemmi.Structure) -> Floats:
    """Return the space group's fractional operations, (operations, 3, 4). There may be none."""
    group = structure.find_spacegroup()
    if group is None or not structure.cell.is_crystal():
        return np.zeros((0, 3, 4))
    return np.array([op.float_seitz() for op in group.operations()])[:, :3]


def _square(transforms: Floats) -> Floats:
    last_rows = np.broadcast_to([0.0, 0, 0, 1], (*transforms.shape[:-2], 1, 4))
    return np.concatenate([transforms, last_rows], axis=-2)


def _to_fractional(cell: gemmi.UnitCell) -> Floats:
    return np.column_stack([cell.frac.mat.tolist(), cell.frac.vec.tolist()])


def inverse(transform: Floats) -> Floats:
    """Return the inverse of a (3, 4) transform."""
    return np.linalg.inv(_square(transform))[:3].astype(np.float64)


def cartesian(cell: gemmi.UnitCell, fractional: Floats) -> Floats:
    """Return fractional operations, (..., 3, 4), as they act on positions in Å."""
    frame = _to_fractional(cell)
    return inverse(frame) @ _square(fractional) @ _square(frame)


def transformed(transforms: Floats, xyz: Floats) -> Floats:
    """Apply transforms, (..., 3, 4), to positions, (..., 3), by broadcasting."""
    return (transforms[..., :3] @ xyz[..., None])[..., 0] + transforms[..., 3]


def nearest_operations(structure: gemmi.Structure, first: Floats, second: Floats) -> Floats:
    """Return each operation with the lattice shift that takes ``second`` nearest to ``first``.

    For positions of shape (..., 3), the result is (..., operations, 3, 4).
    """
    frame, group = _to_fractional(structure.cell), operations(structure)
    here, there = (transformed(frame, xyz)[..., None, :] for xyz in (first, second))
    shifts = np.round(here - transformed(group, there))
    shifted = np.broadcast_to(group, (*shifts.shape, 4)).copy()
    shifted[..., 3] += shifts
    return shifted


class Pairs(NamedTuple):
    """Pairs of atoms with ``first <= second``, of which the second may be in a symmetry mate."""

    first: Indices
    second: Indices
    distances: Floats
    #: Each pair's index into ``operations``, which is 0 within the model itself.
    images: Indices
    #: The fractional operations, (images, 3, 4), with their lattice shifts.
    operations: Floats


def _images(
    structure: gemmi.Structure, fractional: Floats, reach: float
) -> Iterator[tuple[Floats, Indices]]:
    """Yield each operation that brings atoms within reach of the model's box, and those atoms."""
    pad = reach * np.linalg.norm(_to_fractional(structure.cell)[:, :3], axis=1)
    low, high = fractional.min(axis=0) - pad, fractional.max(axis=0) + pad
    for operation in operations(structure):
        mates = operation[:, :3] @ fractional.T + operation[:, 3:]
        # For each axis, the lattice shifts along it, and the atoms that each puts in the box.
        axes = [
            [
                (shift, (along >= start - shift) & (along <= stop - shift))
                for shift in np.arange(np.ceil(start - along.max()), stop - along.min())
            ]
            for along, start, stop in zip(mates, low, high, strict=True)
        ]
        for (a, in_a), (b, in_b), (c, in_c) in itertools.product(*axes):
            if (atoms := np.flatnonzero(in_a & in_b & in_c)).size:
                shifted = operation.copy()
                shifted[:, 3] += (a, b, c)
                yield shifted, atoms


def _pairs_with_mates(structure: gemmi.Structure, xyz: Floats, reach: float) -> Pairs:
    """List the near pairs whose second atom is in a mate."""
    frame = _to_fractional(structure.cell)
    fractional = xyz @ frame[:, :3].T + frame[:, 3]
    # The search takes time for each cell that the atoms span, so it has stray ones brought nearer.
    offsets = fractional - np.median(fractional, axis=0)
    folds = np.where(np.abs(offsets) > _FOLDED_BEYOND, np.round(offsets), 0)
    xyz = xyz - folds @ inverse(frame)[:, :3].T
    images = [
        (operation, atoms)
        for operation, atoms in _images(structure, fractional - folds, reach)
        if folds.any() or not np.array_equal(operation, IDENTITY)
    ]
    table = np.array([IDENTITY, *(operation for operation, _ in images)])
    parts = [np.zeros(0, np.intp), *(atoms for _, atoms in images)]
    transforms = cartesian(structure.cell, table)
    points = [xyz[k] @ t[:, :3].T + t[:, 3] for k, t in zip(parts, transforms, strict=True)]
    own, other = (KDTree(x, balanced_tree=False) for x in (xyz, np.concatenate(points)))
    near = own.sparse_distance_matrix(other, reach, output_type="ndarray")
    first, second = near["i"], np.concatenate(parts)[near["j"]]
    image = np.repeat(np.arange(len(table)), [len(k) for k in parts])[near["j"]]
    if folds.any():
        each = table[image]
        each[:, :, 3] += folds[first] - (each[:, :, :3] @ folds[second, :, None])[:, :, 0]
        distinct, image = np.unique(each, axis=0, return_inverse=True)
        table = np.concatenate([[IDENTITY], distinct])
        image = np.where((each == IDENTITY).all(axis=(1, 2)), 0, image.ravel() + 1)
    keep = (first <= second) & (image > 0)
    return Pairs(first[keep], second[keep], near["v"][keep], image[keep], table)


def near_pairs(structure: gemmi.Structure, xyz: Floats, reach: float) -> Pairs:
    """List the pairs of these positions that are within ``reach`` Å in the structure's crystal."""
    first, second = KDTree(xyz, balanced_tree=False).query_pairs(reach, output_type="ndarray").T
    distances = np.sqrt(sum((along[first] - along[second]) ** 2 for along in xyz.T.copy()))
    within = Pairs(first, second, distances, np.zeros_like(first), IDENTITY[None])
    if not len(xyz) or not len(operations(structure)):
        return within
    mates = _pairs_with_mates(structure, xyz, reach)
    columns: list[Any] = [np.concatenate(both) for both in zip(within[:4], mates[:4], strict=True)]
    return Pairs._make([*columns, mates.operations])
