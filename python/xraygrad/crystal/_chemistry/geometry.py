"""A model's deviations from ideal geometry."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from xraygrad.crystal._chemistry.contacts import Contacts
from xraygrad.crystal._model import Floats, Indices, Mask, Model
from xraygrad.crystal._terms import Term, members

#: The number of restraints that are named as the worst.
_WORST = 10
#: In Å: a bond that is further from its ideal is broken, and atoms that overlap by more clash.
_BROKEN, _CLASH = 0.3, 0.6


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A model's deviations from ideal geometry. See :doc:`/restraints`.

    Atoms are named as :meth:`Model.label` names them.
    """

    #: The rms deviation of the bond lengths in Å, without the bonds to hydrogen.
    bond_rmsd: float
    #: The rms deviation of the bond angles in degrees, without those that involve hydrogen.
    angle_rmsd: float
    #: The rms Z-score (deviation over sigma) of those bonds or of those angles, whichever is
    #: greater.
    strain: float
    #: The chiral centres that have the wrong hand.
    inverted: list[str]
    #: The nitrogens of the peptide bonds that are nearer to cis than to trans.
    cis: list[str]
    #: The bonds whose length is more than 0.3 Å from the ideal.
    broken: list[str]
    #: The ten bonds, angles, ω angles, chiral centres, planes or clashes with the greatest
    #: Z-scores, from the worst on, each with its atoms and its values. Hydrogens are left out.
    worst: tuple[str, ...] = ()


class _Measures(NamedTuple):
    """The restraints of one kind, as a model has them."""

    name: str
    unit: str
    atoms: Indices
    values: Floats
    ideals: Floats
    sigmas: Floats

    @property
    def errors(self) -> Floats:
        return self.values - self.ideals

    def worst(self, hydrogen: Mask, label: Callable[[int], str]) -> Iterator[tuple[float, str]]:
        scores = np.where(hydrogen[self.atoms].any(axis=1), 0, np.abs(self.errors / self.sigmas))
        digits = 1 if self.unit == "°" else 2
        for k in np.argsort(-scores, kind="stable")[: min(_WORST, np.count_nonzero(scores))]:
            value, ideal = (f"{x[k]:.{digits}f}{self.unit}" for x in (self.values, self.ideals))
            atoms = " - ".join(map(label, self.atoms[k]))
            yield scores[k], f"{atoms}: {self.name} {value}, ideal {ideal} (Z = {scores[k]:.1f})"


def _arms(xyz: Floats, term: Term, start: int) -> Floats:
    """Return the vectors from one atom of each restraint to each of its atoms."""
    return (xyz[term.indices] - xyz[term.indices[:, [start]]]).swapaxes(0, 1)


def _degrees_between(a: Floats, b: Floats) -> Floats:
    return np.degrees(np.arctan2(np.linalg.norm(np.cross(a, b), axis=1), (a * b).sum(axis=1)))


def _bonds(xyz: Floats, term: Term) -> _Measures:
    lengths, rules = np.linalg.norm(_arms(xyz, term, 0)[1], axis=1), term.parameters
    return _Measures("bond", " Å", term.indices, lengths, rules["references"], rules["sigmas"])


def _angles(xyz: Floats, term: Term) -> _Measures:
    a, _, b = _arms(xyz, term, 1)
    ideals, sigmas = term.parameters["references_deg"], term.parameters["sigmas_deg"]
    return _Measures("angle", "°", term.indices, _degrees_between(a, b), ideals, sigmas)


def _peptides(xyz: Floats, term: Term) -> _Measures:
    a, _, axis, b = _arms(xyz, term, 1)
    omega = _degrees_between(np.cross(a, axis), np.cross(b, axis))
    ideals = np.where(omega < 90, 0.0, 180.0)
    return _Measures("|ω|", "°", term.indices, omega, ideals, term.parameters["sigmas_deg"])


def _centres(xyz: Floats, term: Term) -> _Measures:
    _, a, b, c = _arms(xyz, term, 0)
    volumes, rules = (a * np.cross(b, c)).sum(axis=1), term.parameters
    ideals = rules["references"]
    ideals = np.where(rules["either_hand"], np.copysign(ideals, volumes), ideals)
    return _Measures("chiral volume", " Å³", term.indices[:, :1], volumes, ideals, rules["sigmas"])


def _planes(xyz: Floats, term: Term) -> _Measures:
    atoms, planes = members(term)
    heights = np.zeros(0)
    if atoms.size:
        starts = np.flatnonzero(np.diff(planes, prepend=-1))
        centres = np.add.reduceat(xyz[atoms], starts) / np.bincount(planes)[:, None]
        offsets = xyz[atoms] - centres[planes]
        scatter = np.add.reduceat(offsets[:, :, None] * offsets[:, None], starts)
        heights = np.abs((offsets * np.linalg.eigh(scatter)[1][planes, :, 0]).sum(axis=1))
    sigmas = term.parameters["sigmas"][planes]
    return _Measures("height above a plane", " Å", atoms[:, None], heights, 0 * heights, sigmas)


def measure(
    model: Model, terms: Mapping[str, Term], contacts: Contacts, xyz: Floats, copied: Indices
) -> Geometry:
    """Measure a model's geometry. After its own atoms, ``xyz`` has mates of those in ``copied``."""
    # A clash may be with the mate of any atom, so those are numbered last.
    sources = np.concatenate([np.arange(len(model)), copied, np.arange(len(model))])
    hydrogen = model._hydrogen[sources]

    def label(atom: int) -> str:
        return ("" if atom < len(model) else "a symmetry mate's ") + model.label(sources[atom])

    def rms(measures: _Measures, values: Floats) -> float:
        counted = values[~hydrogen[measures.atoms].any(axis=1)]
        return float(np.sqrt(np.mean(counted**2))) if counted.size else 0.0

    bonds, angles = _bonds(xyz, terms["bond_nll"]), _angles(xyz, terms["angle_nll"])
    peptides, centres = _peptides(xyz, terms["omega_nll"]), _centres(xyz, terms["chiral_nll"])
    pairs, closest, sigma = contacts.clashes(xyz[: len(model)], _CLASH)
    atoms = np.column_stack([pairs.first, pairs.second + len(xyz) * (pairs.images > 0)])
    clashes = _Measures("clash", " Å", atoms, pairs.distances, closest, np.full(len(atoms), sigma))
    kinds = bonds, angles, peptides, centres, _planes(xyz, terms["plane_nll"]), clashes
    worst = sorted((row for kind in kinds for row in kind.worst(hydrogen, label)), reverse=True)
    broken = np.abs(bonds.errors) > _BROKEN
    return Geometry(
        bond_rmsd=rms(bonds, bonds.errors),
        angle_rmsd=rms(angles, angles.errors),
        strain=max(rms(kind, kind.errors / kind.sigmas) for kind in (bonds, angles)),
        inverted=[label(atom) for atom in centres.atoms[centres.values * centres.ideals < 0, 0]],
        cis=[label(atom) for atom in peptides.atoms[peptides.ideals == 0, 2]],
        broken=[" - ".join(map(label, pair)) for pair in bonds.atoms[broken]],
        worst=tuple(text for _, text in worst[:_WORST]),
    )
