"""Cells of each crystal system, and arrays of atoms as a structure that gemmi can use."""

import gemmi
import numpy as np

CELLS = {
    "triclinic": (11, 13, 17, 81, 97, 108),
    "monoclinic": (11, 13, 17, 90, 103, 90),
    "orthorhombic": (11, 13, 17, 90, 90, 90),
    "tetragonal": (13, 13, 17, 90, 90, 90),
    "trigonal": (13, 13, 17, 90, 90, 120),
    "hexagonal": (13, 13, 17, 90, 90, 120),
    "cubic": (17, 17, 17, 90, 90, 90),
}


def structure_of(cell, group, elements, xyz, adp, occupancies):
    structure, residue, chain, model = (
        gemmi.Structure(),
        gemmi.Residue(),
        gemmi.Chain("A"),
        gemmi.Model(1),
    )
    for element, position, spread, occupancy in zip(elements, xyz, adp, occupancies, strict=True):
        atom = gemmi.Atom()
        atom.element, atom.pos, atom.occ = (
            gemmi.Element(element),
            gemmi.Position(*position),
            occupancy,
        )
        if np.ndim(spread):
            atom.aniso = gemmi.SMat33f(*spread)
        else:
            atom.b_iso = spread
        residue.add_atom(atom)
    chain.add_residue(residue)
    model.add_chain(chain)
    structure.add_model(model)
    structure.cell, structure.spacegroup_hm = gemmi.UnitCell(*cell), group.xhm()
    structure.setup_cell_images()
    return structure
