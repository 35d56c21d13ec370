"""The pair list for repulsion: which atoms are near, mates too, and how near they may be."""

import itertools
from collections.abc import Iterator, Sequence

import gemmi
import numpy as np
import numpy.typing as npt
from scipy import sparse
from scipy.spatial import KDTree

from xraygrad.crystal._model import Floats, Model
from xraygrad.crystal._terms import Term

Indices = npt.NDArray[np.intp]
#: In Å: the softness of an atom, and how far from touching a pair may be and still be listed.
_SIGMA, _MARGIN = 0.2, 1.0
#: Taken off the sum of two radii, in Å: always; for a hydrogen bond; and across three bonds.
_SLACK, _HYDROGEN_BOND, _THREE_BONDS = 0.2, 0.3, 0.5
#: The closest approach to a metal, and of a hydrogen to an acceptor.
_LIGAND = 1.7


def symmetry_operations(structure: gemmi.Structure) -> Floats:
    """The space group's operations on fractional coordinates, (operations, 3, 4); or none."""
    group = structure.find_spacegroup()
    if group is None or not structure.cell.is_crystal():
        return np.zeros((0, 3, 4))
    return np.array([op.float_seitz() for op in group.operations()])[:, :3]


def _images(
    structure: gemmi.Structure, xyz: Floats, reach: float
) -> Iterator[tuple[Floats, Indices]]:
    """Each Cartesian transform that brings atoms near the model, and those atoms."""
    cell = structure.cell
    to_cell = np.eye(4)
    to_cell[:3] = np.column_stack([cell.frac.mat.tolist(), cell.frac.vec.tolist()])
    to_space = np.linalg.inv(to_cell)
    fractional = xyz @ to_cell[:3, :3].T + to_cell[:3, 3]
    pad = reach * np.linalg.norm(to_cell[:3, :3], axis=1)
    low, high = fractional.min(axis=0) - pad, fractional.max(axis=0) + pad
    for operation in symmetry_operations(structure):
        mates = fractional @ operation[:, :3].T + operation[:, 3]
        first, last = np.ceil(low - mates.max(axis=0)), np.floor(high - mates.min(axis=0))
        for shift in itertools.product(*map(np.arange, first, last + 1)):
            step = np.vstack([operation, [0, 0, 0, 1]])
            step[:3, 3] += shift
            near = np.flatnonzero(((mates + shift >= low) & (mates + shift <= high)).all(axis=1))
            if near.size and not np.array_equal(step, np.eye(4)):
                yield (to_space @ step @ to_cell)[:3], near


class Contacts:
    """What decides a model's repulsion, apart from where its atoms are."""

    def __init__(self, model: Model, bonds: Indices, across: Sequence[tuple[int, int]]) -> None:
        def graph(pairs: npt.ArrayLike) -> sparse.csr_array:
            i, j = np.asarray(pairs, int).reshape(-1, 2).T
            one_way = sparse.csr_array((np.ones(i.size), (i, j)), (len(model), len(model)))
            return one_way + one_way.T

        self._model = model
        step = graph(bonds) + sparse.identity(len(model), format="csr")
        self._two_bonds, self._three_bonds = step @ step, step @ step @ step
        self._across = step @ graph(across) @ step
        elements = [gemmi.Element(name) for name in model.elements]
        self._radii = np.array([element.vdw_r for element in elements])
        self._metal = np.array([element.is_metal for element in elements])
        self._polar = np.isin(model.elements, ("N", "O", "S", "F", "Cl"))

    def _candidates(self, xyz: Floats) -> tuple[Indices, Indices, Floats, Indices, Floats]:
        """Near pairs, their distances, and their images' numbers and transforms; 0 is the model."""
        reach = 2 * self._radii[~self._metal].max(initial=_LIGAND) + _MARGIN
        tree, found = KDTree(xyz), []
        images = [(np.eye(3, 4), np.arange(len(xyz))), *_images(self._model.structure, xyz, reach)]
        for number, (transform, atoms) in enumerate(images):
            mates = KDTree(xyz[atoms] @ transform[:, :3].T + transform[:, 3])
            near = tree.sparse_distance_matrix(mates, reach, output_type="ndarray")
            found.append((near["i"], atoms[near["j"]], near["v"], np.full(near.size, number)))
        i, j, distances, image = map(np.concatenate, zip(*found, strict=True))
        order = np.lexsort((image, j, i))
        order = order[(i <= j)[order]]
        return i[order], j[order], distances[order], image[order], np.array([t for t, _ in images])

    def term(self, xyz: Floats) -> Term:
        """The arguments of ``repulsion_nll`` for atoms that stay within 0.5 Å of these places."""
        model = self._model
        i, j, distances, image, transforms = self._candidates(xyz)
        mate, hydrogen, altlocs = image > 0, model._hydrogen, model._altlocs
        closest = self._radii[i] + self._radii[j] - _SLACK
        closest -= _HYDROGEN_BOND * (self._polar[i] & self._polar[j])
        ligand = self._metal[i] | self._metal[j]
        ligand |= (hydrogen[i] & self._polar[j]) | (hydrogen[j] & self._polar[i])
        closest = np.where(ligand, _LIGAND, closest)
        closest -= _THREE_BONDS * (~mate & (self._three_bonds[i, j] > 0))
        keep = np.where(mate, self._across[i, j], self._two_bonds[i, j]) == 0
        # Alternatives, named or not, never meet; nor does an atom on an axis meet itself.
        keep &= (altlocs[i] == altlocs[j]) | (altlocs[i] == 0) | (altlocs[j] == 0) | mate
        same_part = (altlocs[i] == altlocs[j]) & (altlocs[i] != 0) & ~mate
        keep &= (model.occupancies[i] + model.occupancies[j] > 1.001) | same_part
        keep &= ~((i == j) & (distances < 0.8)) & (distances < closest + _MARGIN)
        # An atom's contact with its own mate is listed from both sides, or shared between them.
        sigmas = _SIGMA * np.sqrt(1 + (i == j))
        parameters = {"distances": closest[keep], "sigmas": sigmas[keep]}
        return Term(
            np.column_stack([i, j])[keep], parameters | {"transforms": transforms[image[keep]]}
        )
