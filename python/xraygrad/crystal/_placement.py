"""Puts a model and its data in one crystal: the data's cell, and a space group that suits both."""

import itertools

import gemmi
import numpy as np

from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._intensities import shell_means, shells_of
from xraygrad.crystal._io import header, screening
from xraygrad.crystal._io.lattice import file_name_of, on_axes_of, printed_cell
from xraygrad.crystal._model import Floats, Model
from xraygrad.crystal._reflections import Reflections

#: The most by which the model's cell may differ from the data's: in length, and in degrees.
_MAX_STRETCH, _MAX_DEGREES = 0.05, 5.0
#: In Å. If a change of cell would move no atom further than this, none is moved.
_NEGLIGIBLE = 0.1
#: In Å. The ways to put a model in another cell are compared on the data to this resolution.
_COMPARED_TO = 3.5


def _adds_only_absences(group: gemmi.SpaceGroup, base: gemmi.SpaceGroup) -> bool:
    """Whether data that were merged in ``base`` hold every reflection of ``group``, unchanged."""
    ours, theirs = group.operations(), base.operations()
    if not (ours.has_same_rotations(theirs) and ours.has_same_centring(theirs)):
        return False
    hkl = np.array(list(itertools.product(range(-6, 7), repeat=3)), np.int32)
    return not (theirs.systematic_absences(hkl) & ~ours.systematic_absences(hkl)).any()


def _in_models_group(structure: gemmi.Structure, data: Reflections) -> Reflections:
    """Return the data in the model's space group, or refuse the pair."""
    if not (structure.cell.is_crystal() and structure.spacegroup_hm.strip()):
        return data
    group, base = structure.find_spacegroup(), data.space_group
    group = group and on_axes_of(structure.cell, group)
    if group and group.operations() == base.operations():
        return data
    if group and _adds_only_absences(group, base):
        return data._in_group(
            group, f"The data are in {base.xhm()}, and take the model's space group, {group.xhm()}"
        )
    if group and group.hm == base.hm and {group.ext, base.ext} == {"H", "R"}:
        axes = {"H": "hexagonal", "R": "rhombohedral"}
        raise CrystalError(
            f"the model is on {axes[group.ext]} axes of {group.hm}, but the data are on "
            f"{axes[base.ext]} axes: reindex the data"
        )
    raise CrystalError(
        f"the model's space group is {structure.spacegroup_hm}, but the data's is {base.xhm()}"
    )


def _correlation(model: Model, data: Reflections) -> float:
    """Correlate a model's amplitudes with the working ones at low resolution, shell by shell."""
    rows = data._low_resolution_working_set(_COMPARED_TO, at_least=300)
    density = gemmi.DensityCalculatorX()
    density.d_min = data.resolution[rows].min()
    density.set_refmac_compatible_blur(model.structure[0])
    density.grid.setup_from(model.structure)
    density.put_model_density_on_grid(model.structure[0])
    transform = gemmi.transform_map_to_f_phi(density.grid, half_l=True)
    calculated = np.abs(transform.get_value_by_hkl(data.hkl[rows], unblur=density.blur))
    shell = shells_of(data._squares[rows], min_size=50, max_shells=20)
    pair = [f / shell_means(shell, f)[shell] for f in (calculated, data.amplitudes[rows])]
    return float(np.asarray(np.corrcoef(pair))[0, 1])


def _best_placed(model: Model, scaled: Floats, data: Reflections) -> Model:
    """Return a model that has taken the data's cell, with its atoms where they fit best.

    ``scaled`` are the positions that keep its fractional coordinates. They or their centre are
    right if it comes from another crystal, and the present ones if only its cell record was stale.
    """
    shift = (scaled - model.xyz).mean(axis=0)
    ways = {
        "Its atoms keep their Cartesian coordinates": model.xyz,
        f"It is moved {np.linalg.norm(shift):.2f} Å to keep its place": model.xyz + shift,
        "Its atoms keep their fractional coordinates": scaled,
    }
    models = {way: model.moved(xyz) for way, xyz in ways.items()}
    way = max(models, key=lambda way: _correlation(models[way], data))
    return Model(models[way].structure, [*model.notes, f"{way}, which fits the data best"])


def _check_atoms(model: Model) -> None:
    if any(not copy.given for copy in model.structure.ncs):
        raise CrystalError(
            "the model leaves copies to its MTRIX records: expand them (gemmi convert --expand-ncs)"
        )
    for name, values in (("B", model.b_factors), ("occupancy", model.occupancies)):
        for atom in np.flatnonzero(values < 0):
            raise CrystalError(f"the {name} of {model.label(atom)} is negative")
    if not model.occupancies.any():
        raise CrystalError("every atom's occupancy is 0")


def reconcile(model: Model, data: Reflections, *, move: bool = True) -> tuple[Model, Reflections]:
    """Return the model and the data in one cell and space group, with a note on each change.

    The model loses an earlier refinement's scores. If its cell changes its atoms may move, unless
    ``move`` is false. A second call changes nothing.
    """
    _check_atoms(model)
    screening.refuse_wild(data.hkl, data.resolution)
    structure, notes, before = model.structure.clone(), list(model.notes), model.structure.cell
    data = _in_models_group(structure, data)
    if before.is_crystal() and not before.is_similar(data.cell, _MAX_STRETCH, _MAX_DEGREES):
        raise CrystalError(
            f"the model's cell ({printed_cell(before)}) differs from the data's "
            f"({printed_cell(data.cell)}) by over {_MAX_STRETCH:.0%} or {_MAX_DEGREES:g}°"
        )
    scaled = model.xyz
    if not before.approx(data.cell, 0.006):
        notes.append(f"The model takes the data's cell, {printed_cell(data.cell)}")
        if before.is_crystal():
            notes[-1] += f", for its own {printed_cell(before)}"
            change = data.cell.orth.combine(before.frac)
            scaled = model.xyz @ np.array(change.mat.tolist()).T
            header.follow_frame(structure, change)
        structure.cell = gemmi.UnitCell(*data.cell.parameters)
    if structure.find_spacegroup() != data.space_group:
        structure.spacegroup_hm = file_name_of(data.space_group)
        header.drop_remarks(structure, 290)
    structure.setup_cell_images()
    header.forget_scores(structure)
    placed = Model(structure, notes)
    if move and np.linalg.norm(scaled - model.xyz, axis=1).max() > _NEGLIGIBLE:
        placed = _best_placed(placed, scaled, data)
    return placed, data
