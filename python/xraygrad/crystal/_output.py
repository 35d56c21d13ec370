"""Writing a refinement: the model, its maps, a picture and a report, all or nothing."""

import dataclasses
from pathlib import Path
from typing import Any

import gemmi
import numpy as np

from xraygrad._util.files import drafts, writable, write_report
from xraygrad.crystal._files import CrystalError, PathLike
from xraygrad.crystal._intensities import shells_of
from xraygrad.crystal._model import model_bytes
from xraygrad.crystal._refine import Cycle, Refinement
from xraygrad.crystal._restraints import Geometry

#: The version of the JSON report's layout.
_FORMAT = 1
#: The labels by which Coot finds its two maps.
_LABELS = {
    "model": ("FC_ALL", "PHIC_ALL"),
    "2mFo-DFc": ("FWT", "PHWT"),
    "mFo-DFc": ("DELFWT", "PHDELWT"),
}


def output_paths(path: PathLike) -> list[Path]:
    """The four files for a model's name, once it is clear that they can be written."""
    model = Path(path)
    if not model.suffix:
        raise CrystalError(f"{model}: a model's name must end in .pdb or .cif")
    bare = model.with_suffix("") if model.suffix.lower() == ".gz" else model
    return writable([model, *map(bare.with_suffix, (".mtz", ".png", ".json"))], CrystalError)


def _mtz(result: Refinement) -> gemmi.Mtz:
    data = result.data
    columns = {
        ("FreeR_flag", "I"): ~data.free,
        ("FP", "F"): data.amplitudes,
        ("SIGFP", "Q"): data.sigmas,
    }
    for name, (size, phase) in _LABELS.items():
        values = result.coefficients[name]
        columns |= {(size, "F"): np.abs(values), (phase, "P"): np.angle(values, deg=True)}
    columns["FOM", "W"] = result.merit
    mtz = gemmi.Mtz(with_base=True)
    mtz.title, mtz.spacegroup = "xraygrad refine", data.space_group
    mtz.add_dataset("refined")
    mtz.set_cell_for_all(data.cell)
    for label, kind in columns:
        mtz.add_column(label, kind)
    mtz.set_data(np.column_stack([data.hkl, *columns.values()]).astype(np.float32))
    mtz.sort()
    return mtz


def _scores(cycle: Cycle) -> dict[str, Any]:
    unknown = dict.fromkeys(field.name for field in dataclasses.fields(Geometry))
    geometry = dataclasses.asdict(cycle.geometry) if cycle.geometry else unknown
    return {"r_work": cycle.r_work, "r_free": cycle.r_free, "weight": cycle.weight, **geometry}


def _draw(result: Refinement, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(13, 4), layout="constrained")
    fit, shape, shells = figure.subplots(1, 3)
    scores, data, bends = [_scores(cycle) for cycle in result.cycles], result.data, shape.twinx()
    for axes, key, label, colour in (
        (fit, "r_work", "R", "C0"),
        (fit, "r_free", "R-free", "C1"),
        (shape, "bond_rmsd", "bonds, Å", "C2"),
        (bends, "angle_rmsd", "angles, °", "C4"),
    ):
        axes.plot(np.array([row[key] for row in scores], float), "o-", color=colour, label=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if axes is not fit:
            axes.set_ylabel(label, color=colour)
            axes.set_ylim(bottom=0)
    fit.set(title="Fit to the data", xlabel="cycle")
    shape.set(title="Rms deviation from ideal geometry", xlabel="cycle")

    misfit, shell = (
        np.abs(data.amplitudes - np.abs(result.coefficients["model"])),
        shells_of(data._squares, 100, 12),
    )
    centres = 4 * np.bincount(shell, data._squares) / np.bincount(shell)
    for rows, label in ((~data.free, "R"), (data.free, "R-free")):
        missed, total = (
            np.bincount(shell, misfit * rows),
            np.bincount(shell, data.amplitudes * rows),
        )
        shells.plot(centres[total > 0], missed[total > 0] / total[total > 0], "o-", label=label)
    ticks = np.linspace(centres[0], centres[-1], min(5, len(centres)))
    shells.set_xticks(ticks, [f"{tick**-0.5:.2f}" for tick in ticks])
    shells.set(title="Final fit by resolution", xlabel="resolution, Å")
    for axes in (fit, shells):
        axes.legend()
    figure.savefig(path, dpi=100)


def save(result: Refinement, path: PathLike) -> list[Path]:
    """Write the model as PDB or mmCIF, with an MTZ, a PNG and a JSON report beside it.

    Earlier files of those names are replaced only once all four are complete.
    Returns the four paths. See :doc:`/refinement`.
    """
    paths, history = output_paths(path), [_scores(cycle) for cycle in result.cycles]
    counts = {
        "atoms": len(result.model),
        "reflections": len(result.data),
        "free_reflections": int(result.data.free.sum()),
    }
    with drafts(paths) as (model, maps, picture, report):
        model.write_bytes(model_bytes(result.model, paths[0]))
        maps.write_bytes(_mtz(result).write_to_bytes())
        _draw(result, picture)
        summary = {**history[-1], **counts, "target": result.target, "notes": result.notes}
        write_report(report, _FORMAT, summary | {"cycles": history})
    return paths
