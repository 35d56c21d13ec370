"""The list of non-bonded contacts, symmetry mates included, and each one's closest approach."""

import itertools
from collections.abc import Iterator, Sequence

import gemmi
import numpy as np
import numpy.typing as npt
from scipy import sparse
from scipy.spatial import KDTree

from xraygrad.crystal._model import Floats, Indices, Model
from xraygrad.crystal._terms import Term

#: In Å: the repulsion's sigma, and how far beyond its closest approach a pair is still listed.
_SIGMA, _MARGIN = 0.2, 1.0
#: In Å, subtracted from the sum of two van der Waals radii: for every pair, for a possible hydrogen
#: bond, and for atoms that are three bonds apart.
_SLACK, _HYDROGEN_BOND, _THREE_BONDS = 0.2, 0.3, 0.5
#: In Å: the closest approach to a metal, and that of a hydrogen to an acceptor.
_COORDINATION = 1.7


def _symmetry_operations(structure: gemmi.Structure) -> Floats:
    """Return the space group's fractional operations, (operations, 3, 4). There may be none."""
    group = structure.find_spacegroup()
    if group is None or not structure.cell.is_crystal():
        return np.zeros((0, 3, 4))
    return np.array([op.float_seitz() for op in group.operations()])[:, :3]


def _images(
    structure: gemmi.Structure, xyz: Floats, reach: float
) -> Iterator[tuple[Floats, Indices]]:
    """Yield each Cartesian symmetry transform that brings atoms near the model, and those atoms."""
    cell = structure.cell
    to_fractional = np.eye(4)
    to_fractional[:3] = np.column_stack([cell.frac.mat.tolist(), cell.frac.vec.tolist()])
    to_cartesian = np.linalg.inv(to_fractional)
    fractional = xyz @ to_fractional[:3, :3].T + to_fractional[:3, 3]
    pad = reach * np.linalg.norm(to_fractional[:3, :3], axis=1)
    low, high = fractional.min(axis=0) - pad, fractional.max(axis=0) + pad
    for operation in _symmetry_operations(structure):
        mates = fractional @ operation[:, :3].T + operation[:, 3]
        first, last = np.ceil(low - mates.max(axis=0)), np.floor(high - mates.min(axis=0))
        for shift in itertools.product(*map(np.arange, first, last + 1)):
            seitz = np.vstack([operation, [0, 0, 0, 1]])
            seitz[:3, 3] += shift
            near = np.flatnonzero(((mates + shift >= low) & (mates + shift <= high)).all(axis=1))
            if near.size and not np.array_equal(seitz, np.eye(4)):
                yield (to_cartesian @ seitz @ to_fractional)[:3], near


class Contacts:
    """The radii and bond graph that decide a model's repulsion, wherever its atoms are.

    ``across`` lists the pairs of atoms that are bonded through a symmetry operation.
    """

    def __init__(self, model: Model, bonds: Indices, across: Sequence[tuple[int, int]]) -> None:
        def graph(pairs: npt.ArrayLike) -> sparse.csr_array:
            i, j = np.asarray(pairs, int).reshape(-1, 2).T
            one_way = sparse.csr_array((np.ones(i.size), (i, j)), (len(model), len(model)))
            return one_way + one_way.T

        self._model = model
        # Each matrix is non-zero for the pairs that are at most so many bonds apart.
        one_bond = graph(bonds) + sparse.identity(len(model), format="csr")
        self._two_bonds, self._three_bonds = one_bond @ one_bond, one_bond @ one_bond @ one_bond
        self._across = one_bond @ graph(across) @ one_bond
        elements = [gemmi.Element(name) for name in model.elements]
        self._radii = np.array([element.vdw_r for element in elements])
        self._metal = np.array([element.is_metal for element in elements])
        self._polar = np.isin(model.elements, ("N", "O", "S", "F", "Cl"))

    def _candidates(self, xyz: Floats) -> tuple[Indices, Indices, Floats, Indices, Floats]:
        """Return each near pair's atoms i ≤ j, its distance and j's image, and then the transforms.

        An image is an index into the transforms, and image 0 is the model itself.
        """
        reach = 2 * self._radii[~self._metal].max(initial=_COORDINATION) + _MARGIN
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
        """Return ``repulsion_nll``'s arguments, valid while atoms stay within 0.5 Å of ``xyz``."""
        model = self._model
        i, j, distances, image, transforms = self._candidates(xyz)
        mate, hydrogen, altlocs = image > 0, model._hydrogen, model._altlocs
        closest = self._radii[i] + self._radii[j] - _SLACK
        closest[self._polar[i] & self._polar[j]] -= _HYDROGEN_BOND
        coordinated = self._metal[i] | self._metal[j]
        coordinated |= (hydrogen[i] & self._polar[j]) | (hydrogen[j] & self._polar[i])
        closest[coordinated] = _COORDINATION
        closest[~mate & (self._three_bonds[i, j] > 0)] -= _THREE_BONDS
        # Atoms that a bond or an angle restrains do not repel each other.
        keep = np.where(mate, self._across[i, j], self._two_bonds[i, j]) == 0
        # Nor do alternative conformations, whether altlocs or partial occupancies mark them.
        keep &= (altlocs[i] == altlocs[j]) | (altlocs[i] == 0) | (altlocs[j] == 0) | mate
        same_part = (altlocs[i] == altlocs[j]) & (altlocs[i] != 0) & ~mate
        keep &= (model.occupancies[i] + model.occupancies[j] > 1.001) | same_part
        # Nor does an atom on a symmetry axis repel its own image.
        keep &= ~((i == j) & (distances < 0.8)) & (distances < closest + _MARGIN)
        # An atom's contact with its own mate gets half the weight, because it is either listed
        # twice or shared with another asymmetric unit.
        sigmas = np.where(i == j, _SIGMA * np.sqrt(2), _SIGMA)
        parameters = {"distances": closest[keep], "sigmas": sigmas[keep]}
        parameters["transforms"] = transforms[image[keep]]
        return Term(np.column_stack([i, j])[keep], parameters)
