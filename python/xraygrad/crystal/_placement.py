"""Checks that a model belongs to the data's crystal, and gives it that cell and space group."""

import gemmi
import numpy as np

from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._model import Model
from xraygrad.crystal._reflections import Reflections


def _printed(cell: gemmi.UnitCell) -> str:
    return " ".join(f"{number:g}" for number in np.round(cell.parameters, 2))


def in_crystal(model: Model, data: Reflections) -> Model:
    """Return the model in the data's cell and space group, without an earlier fit's scores."""
    structure, notes = model.structure.clone(), list(model.notes)
    if structure.cell.is_crystal():
        group = structure.find_spacegroup()
        same_group = group is not None and group.operations() == data.space_group.operations()
        if structure.spacegroup_hm.strip() and not same_group:
            raise CrystalError(
                f"the model's space group is {structure.spacegroup_hm}, "
                f"but the data's is {data.space_group.xhm()}"
            )
        if not structure.cell.is_similar(data.cell, 0.01, 1.0):
            raise CrystalError(
                f"the model's cell ({_printed(structure.cell)}) differs from the data's "
                f"({_printed(data.cell)}) by over 1% or 1°"
            )
    if not structure.cell.approx(data.cell, 0.006):
        notes.append(f"The model takes the data's cell, {_printed(data.cell)}")
        structure.cell = gemmi.UnitCell(*data.cell.parameters)
    if any(not copy.given for copy in structure.ncs):
        raise CrystalError(
            "the model leaves copies to its MTRIX records: expand them (gemmi convert --expand-ncs)"
        )
    for name, values in (("B", model.b_factors), ("occupancy", model.occupancies)):
        for atom in np.flatnonzero(values < 0):
            raise CrystalError(f"the {name} of {model.label(atom)} is negative")
    if not model.occupancies.any():
        raise CrystalError("every atom's occupancy is 0")
    if structure.find_spacegroup() != data.space_group:
        structure.spacegroup_hm = data.space_group.xhm()
    structure.setup_cell_images()
    structure.raw_remarks = [line for line in structure.raw_remarks if line[:10] != "REMARK   3"]
    structure.meta.refinement = []
    return Model(structure, notes)
