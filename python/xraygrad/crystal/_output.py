"""Writing a refinement: the model, its maps, a picture and a report, all or nothing."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gemmi
import numpy as np

from xraygrad._util import files
from xraygrad.crystal._files import CrystalError, PathLike
from xraygrad.crystal._intensities import shell_means, shells_of
from xraygrad.crystal._model import is_our_model, model_bytes, without_gz
from xraygrad.crystal._refine import Cycle, Refinement
from xraygrad.crystal._restraints import Geometry

#: The version of the JSON report's layout.
_FORMAT = 1
_INCHES = (13, 4)
_TITLE = "xraygrad refine"
#: The labels by which Coot finds its two maps.
_LABELS = {
    "model": ("FC_ALL", "PHIC_ALL"),
    "2mFo-DFc": ("FWT", "PHWT"),
    "mFo-DFc": ("DELFWT", "PHDELWT"),
}


def output_paths(path: PathLike, inputs: Iterable[PathLike] = ()) -> list[Path]:
    """Return the paths of the model, MTZ, picture and report, or refuse them as destinations."""
    model = Path(path)
    if not model.suffix:
        raise CrystalError(f"{model}: a model's name must end in .pdb or .cif")
    paths = [model, *map(without_gz(model).with_suffix, (".mtz", ".png", ".json"))]
    files.check_destinations(paths, inputs, CrystalError)
    return paths


def _is_ours(path: Path) -> bool:
    if path.suffix == ".mtz":  # other programs keep the title, but add a line to the history
        mtz = gemmi.read_mtz_file(str(path), with_data=False)
        return (mtz.title.strip(), mtz.history, mtz.columns[-1].label) == (_TITLE, [], "FOM")
    if path.suffix == ".png":
        return files.is_picture(path, _INCHES)
    return files.is_report(path) if path.suffix == ".json" else is_our_model(path)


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
    mtz.title, mtz.spacegroup = _TITLE, data.space_group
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

    figure = Figure(figsize=_INCHES, layout="constrained")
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

    misfit = np.abs(data.amplitudes - np.abs(result.coefficients["model"]))
    shell = shells_of(data._squares, 100, 12)
    centres = 4 * shell_means(shell, data._squares)
    for rows, label in ((~data.free, "R"), (data.free, "R-free")):
        missed = np.bincount(shell, misfit * rows)
        total = np.bincount(shell, data.amplitudes * rows)
        shells.plot(centres[total > 0], missed[total > 0] / total[total > 0], "o-", label=label)
    ticks = np.linspace(centres[0], centres[-1], min(5, len(centres)))
    shells.set_xticks(ticks, [f"{tick**-0.5:.2f}" for tick in ticks])
    shells.set(title="Final fit by resolution", xlabel="resolution, Å")
    for axes in (fit, shells):
        axes.legend()
    figure.savefig(path, dpi=100)


def save(result: Refinement, path: PathLike) -> list[Path]:
    """Write a refined model, with an MTZ of map coefficients, a PNG and a JSON report beside it.

    Either all four files are written or none is. Earlier results of xraygrad are replaced. Any
    other file in the way is first moved to ``NAME.backup-1``, or the next free number, with a
    printed note. See :doc:`/refinement` for the files' contents.

    Args:
        result: From :func:`refine`.
        path: The model's file, ending in ``.pdb`` or ``.cif``, and optionally then ``.gz``.

    Returns:
        The paths of the model, the MTZ, the picture and the report.

    Raises:
        CrystalError: One of the four files is read-only, or cannot be written.
    """
    paths, history = output_paths(path), [_scores(cycle) for cycle in result.cycles]
    summary = history[-1] | {
        "atoms": len(result.model),
        "reflections": len(result.data),
        "free_reflections": int(result.data.free.sum()),
        "target": result.target,
        "notes": result.notes,
    }
    with files.writing(paths, _is_ours) as (model, maps, picture, report):
        model.write_bytes(model_bytes(result.model, paths[0]))
        maps.write_bytes(_mtz(result).write_to_bytes())
        _draw(result, picture)
        files.write_report(report, _FORMAT, summary | {"signed": True, "cycles": history})
    return paths
