"""Atoms on a rotation axis, a mirror plane or a centre of inversion."""

import gemmi
import numpy as np

from xraygrad.crystal._chemistry.symmetry import (
    SAME_SITE,
    cartesian,
    near_pairs,
    nearest_operations,
    transformed,
)
from xraygrad.crystal._model import Floats, Model

#: In Å: how near to its own mate an atom of a larger molecule must be. Such a molecule is often
#: disordered about an axis, with atoms that are close to it only by chance.
_SAME_SITE_IN_MOLECULE = 0.2


def _site_symmetry(structure: gemmi.Structure, position: Floats, tolerance: float) -> Floats:
    """Return the Cartesian transforms that move a point by less than ``tolerance`` Å."""
    transforms = cartesian(structure.cell, nearest_operations(structure, position, position))
    moves = np.linalg.norm(transformed(transforms, position) - position, axis=1)
    return transforms[moves < tolerance]


def _nearest_fixed_point(transforms: Floats, position: Floats) -> Floats:
    moves = transformed(transforms, position) - position
    slopes = (np.eye(3) - transforms[:, :, :3]).reshape(-1, 3)
    # The cut-off ignores the rounding of the cell's lengths and angles.
    return position + np.linalg.lstsq(slopes, moves.ravel(), rcond=0.01)[0]


def _symmetrise_adp(atom: gemmi.Atom, rotations: Floats) -> None:
    u = np.array(atom.aniso.as_mat33().tolist())
    u = (rotations @ u @ rotations.swapaxes(1, 2)).mean(axis=0)
    atom.aniso = gemmi.SMat33f(*u[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]])


def special_positions(model: Model) -> tuple[Model, Floats, list[str]]:
    """Put the atoms that lie on a symmetry element exactly on it, with the right occupancy.

    Structure factors count such an atom once for each of its n coinciding images, so an occupancy
    over 1/n is divided by n.

    Returns:
        The model; for each atom, the (3, 3) matrix that projects a shift onto its symmetry
        element, which is the identity in a general position; and a note for each such atom.
    """
    projectors = np.tile(np.eye(3), (len(model), 1, 1))
    pairs = near_pairs(model.structure, model.xyz, SAME_SITE)
    candidates = np.unique(pairs.first[pairs.first == pairs.second])
    candidates = candidates[~model._hydrogen[candidates]]
    if not candidates.size:
        return model, projectors, []
    structure, notes = model.structure.clone(), []
    sites = list(structure[0].all())
    for index in candidates:
        atom, residue, start = sites[index].atom, sites[index].residue, model.xyz[index]
        is_alone = all(other.is_hydrogen() or other.name == atom.name for other in residue)
        near = _site_symmetry(structure, start, SAME_SITE if is_alone else _SAME_SITE_IN_MOLECULE)
        position = _nearest_fixed_point(near, start) if len(near) > 1 else start
        rotations = _site_symmetry(structure, position, 0.05)[:, :, :3]
        # Files round an occupancy to two decimals.
        is_overfull = atom.occ > 1 / len(rotations) + 0.01
        is_clash = is_overfull and residue.entity_type == gemmi.EntityType.Polymer
        if len(rotations) == 1 or is_clash:
            continue
        riders = [k for k in residue if is_alone and k.is_hydrogen() and k.altloc == atom.altloc]
        before = atom.occ
        for moved in (atom, *riders):
            moved.pos += gemmi.Position(*(position - start))
            moved.occ /= len(rotations) if is_overfull else 1
        _symmetrise_adp(atom, rotations)
        projectors[index] = rotations.mean(axis=0)
        note = f"{model.label(index)} is held on a special position, of order {len(rotations)}"
        if (distance := np.linalg.norm(position - start)) > 0.005:
            note += f"; it was {distance:.2f} Å away"
        if is_overfull:
            note += f"; its occupancy of {before:.2f} is now {atom.occ:.2f}"
        notes.append(note)
    return Model(structure, model.notes), projectors, notes
