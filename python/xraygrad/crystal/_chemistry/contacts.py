"""The list of non-bonded contacts, symmetry mates included, and each one's closest approach."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import gemmi
import numpy as np
import numpy.typing as npt
from scipy import sparse

from xraygrad.crystal._chemistry.symmetry import (
    SAME_SITE,
    Pairs,
    cartesian,
    near_pairs,
    transformed,
)
from xraygrad.crystal._chemistry.topology import Chemistry
from xraygrad.crystal._model import Floats, Indices, Mask, Model
from xraygrad.crystal._terms import Term, members

#: In Å: the repulsion's sigma, and how far beyond its closest approach a pair is still listed.
_SIGMA, _MARGIN = 0.2, 1.0
#: In Å, subtracted from the sum of two radii: for a donor and an acceptor, and for atoms that are
#: three bonds apart.
_HYDROGEN_BOND, _THREE_BONDS = 0.5, 0.3
#: In Å: the closest approach of a polar hydrogen to an acceptor, and the least one to a metal.
_TO_ACCEPTOR, _TO_METAL = 1.62, 1.7
#: In Å: the closest approach of the ends of an angle that no dictionary describes.
_OPEN_ANGLE = 2.2
#: In Å. It also stands in for the ionic radius of an atom that has none.
_OXYGEN_ION = 1.28
#: How two atoms are related by bonds. Of several relations, the last one holds.
_UNRELATED, _THREE_APART, _TWO_APART, _HELD = range(4)


class Size(NamedTuple):
    """All that an atom's closest approaches depend on."""

    united_radius: float
    radius: float
    ionic_radius: float
    is_donor: bool
    is_acceptor: bool
    is_hydrogen: bool
    is_metal: bool


def _closest_approach(a: Size, b: Size, relation: int) -> float:
    """Return the distance in Å at which two atoms start to repel, or -∞ if they never do."""
    has_hydrogen = a.is_hydrogen or b.is_hydrogen
    if relation == _HELD or (has_hydrogen and relation != _UNRELATED):
        return -np.inf
    if a.is_metal or b.is_metal:
        return _TO_METAL if has_hydrogen else max(a.ionic_radius + b.ionic_radius, _TO_METAL)
    if relation == _TWO_APART:
        return _OPEN_ANGLE
    may_bond = (a.is_donor and b.is_acceptor) or (b.is_donor and a.is_acceptor)
    if has_hydrogen:
        return _TO_ACCEPTOR if may_bond else a.radius + b.radius
    allowance = max(_HYDROGEN_BOND * may_bond, _THREE_BONDS * (relation == _THREE_APART))
    return a.united_radius + b.united_radius - allowance


def _graph(pairs: npt.ArrayLike, atoms: int) -> sparse.csr_array:
    i, j = np.asarray(pairs, np.intp).reshape(-1, 2).T
    return sparse.csr_array((np.ones(2 * i.size), (np.r_[i, j], np.r_[j, i])), (atoms, atoms))


def _relations(ranked: Mapping[int, sparse.csr_array]) -> sparse.csr_array:
    """Return a matrix of each pair's highest relation, given one for each that says who has it."""
    first, *rest = ((matrix > 0).astype(np.int8) * np.int8(k) for k, matrix in ranked.items())
    for matrix in rest:
        first = first.maximum(matrix)
    return first


class Contacts:
    """The radii and bond graph that decide a model's repulsion, wherever its atoms are.

    ``across`` lists the pairs of atoms that are bonded through a symmetry operation.
    """

    def __init__(
        self,
        model: Model,
        terms: Mapping[str, Term],
        across: Sequence[tuple[int, int]],
        chemistry: Chemistry,
    ) -> None:
        self._model, count = model, len(model)
        bonds = _graph(np.concatenate([terms["bond_nll"].indices, chemistry.riding]), count)
        symbols, elements = np.unique(model.elements, return_inverse=True)
        table = [gemmi.Element(symbol) for symbol in symbols.tolist()]
        is_metal = np.array([element.is_metal for element in table])[elements]
        kinds, hydrogen = chemistry.kinds, model._hydrogen
        is_donor = kinds.column("is_donor")
        columns = [
            kinds.column("united_radius"),
            np.array([round(element.vdw_r, 2) for element in table])[elements],
            np.where(
                np.isnan(ionic := kinds.column("ionic_radius")), _OXYGEN_ION * ~is_metal, ionic
            ),
            np.where(hydrogen, bonds @ is_donor > 0, is_donor),
            kinds.column("is_acceptor"),
            hydrogen,
            is_metal,
        ]
        distinct, self._sizes = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
        sizes = [Size(*row) for row in distinct.tolist()]
        #: The closest approach, by the relation and by the two atoms' sizes.
        self._closest = np.array(
            [[[_closest_approach(a, b, k) for b in sizes] for a in sizes] for k in range(_HELD + 1)]
        )

        def through(atoms: Mask) -> sparse.csr_array:
            return bonds @ sparse.diags(atoms.astype(float), format="csr") @ bonds

        two_apart = through(~is_metal)
        paths = two_apart @ bonds
        in_planes, planes = members(terms["plane_nll"])
        shape = count, len(terms["plane_nll"].indices)
        incidence = sparse.csr_array((np.ones(planes.size), (in_planes, planes)), shape)
        # A plane holds atoms that are three bonds apart, and so does a ring of six.
        rigid = (paths > 0).multiply((incidence @ incidence.T) + (paths > 1))
        angles = _graph(terms["angle_nll"].indices[:, ::2], count)
        itself = sparse.identity(count, format="csr")
        self._within = _relations(
            {
                _THREE_APART: paths + paths.T + through(is_metal),
                _TWO_APART: two_apart,
                _HELD: bonds + angles + rigid + rigid.T + itself,
            }
        )
        links, one, mates = _graph(across, count), bonds + itself, chemistry.mates
        coplanar = [
            (i, mates.sources[j - count])
            for plane in (mates.terms["plane_nll"].indices if mates.terms else ())
            for i, j in itertools.product(plane, plane)
            if i < count <= j
        ]
        self._across = _relations(
            {
                _THREE_APART: one @ links @ one + two_apart @ links + links @ two_apart,
                _HELD: one @ links + links @ one + _graph(coplanar, count),
            }
        )

    def _listed(self, xyz: Floats, atoms: Indices, margin: float) -> tuple[Pairs, Floats]:
        """Return those atoms' pairs that are within a margin of repelling, and where they start."""
        model, sizes = self._model, self._sizes.ravel()
        reach = max(self._closest.max() + margin, SAME_SITE)
        i, j, distances, images, operations = near_pairs(model.structure, xyz[atoms], reach)
        i, j = atoms[i], atoms[j]
        loosest = self._closest.max(axis=0)[sizes[i], sizes[j]]
        near = np.flatnonzero(distances < loosest + margin)
        i, j, distances, images = i[near], j[near], distances[near], images[near]
        mate, relation = images > 0, np.zeros(i.size, np.intp)
        for matrix, rows in ((self._within, ~mate), (self._across, mate)):
            if rows.any():
                relation[rows] = matrix[i[rows], j[rows]]
        closest = self._closest[relation, sizes[i], sizes[j]]
        keep = distances < closest + margin
        # Alternative conformations do not repel, whether altlocs or partial occupancies mark them.
        first, second = model._altlocs[i], model._altlocs[j]
        keep &= (first == second) | (first == 0) | (second == 0) | mate
        same_part = (first == second) & (first != 0) & ~mate
        keep &= (model.occupancies[i] + model.occupancies[j] > 1.001) | same_part
        # An operation that leaves one of the atoms in place only repeats a pair within the model.
        if (rows := mate & keep).any():
            transforms = cartesian(model.structure.cell, operations)[images[rows]]
            for own in (xyz[i[rows]], xyz[j[rows]]):
                keep[rows] &= np.linalg.norm(transformed(transforms, own) - own, axis=1) > SAME_SITE
        return Pairs(i[keep], j[keep], distances[keep], images[keep], operations), closest[keep]

    def clashes(self, xyz: Floats, overlap: float) -> tuple[Pairs, Floats, float]:
        """Return the pairs, hydrogens aside, that overlap by more than so many Å.

        Also return each one's closest approach, and the sigma.
        """
        return *self._listed(xyz, np.flatnonzero(~self._model._hydrogen), -overlap), _SIGMA

    def terms(self, conformers: Floats) -> tuple[Term, Term]:
        """Return ``repulsion_nll``'s arguments within the model, and those with its mates.

        They hold the near pairs of any conformer of (conformers, atoms, 3), and are complete while
        its atoms stay within 0.5 Å.
        """
        count, numbers, keys, approaches = len(self._model), {}, [], []
        numbers[tuple(np.eye(3, 4).flat)] = 0
        for xyz in conformers:
            pairs, closest = self._listed(xyz, np.arange(count), _MARGIN)
            known = [numbers.setdefault(tuple(op.flat), len(numbers)) for op in pairs.operations]
            keys.append(
                (np.array(known)[pairs.images] * count + pairs.first) * count + pairs.second
            )
            approaches.append(closest)
        unique, firsts = np.unique(np.concatenate(keys), return_index=True)
        (images, i), j = np.divmod(unique // count, count), unique % count
        # An atom's contact with its own mate gets half the weight, because it is either listed
        # twice or shared with another asymmetric unit.
        sigmas = np.where(i == j, _SIGMA * np.sqrt(2), _SIGMA)
        indices, distances = np.column_stack([i, j]), np.concatenate(approaches)[firsts]
        split = np.searchsorted(images, 1)
        within, mates = (
            Term(indices[rows], {"distances": distances[rows], "sigmas": sigmas[rows]})
            for rows in (slice(split), slice(split, None))
        )
        operations = np.reshape(list(numbers), (-1, 3, 4))
        transforms = cartesian(self._model.structure.cell, operations)
        mates.parameters["transforms"] = transforms[images[images > 0]]
        return within, mates
