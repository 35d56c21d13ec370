"""Writing a refinement: the model, its maps, a picture and a report, all or nothing."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from xraygrad._util import files
from xraygrad.crystal._files import CrystalError, PathLike
from xraygrad.crystal._io import picture
from xraygrad.crystal._io.model_writing import is_our_model, structure_bytes, without_gz
from xraygrad.crystal._io.output_mtz import is_our_mtz, mtz_bytes
from xraygrad.crystal._io.scores import final_structure, fit_by_shell, scores_of
from xraygrad.crystal._refine import Cycle, Refinement
from xraygrad.crystal._restraints import Geometry

#: The version of the JSON report's layout.
_FORMAT = 1


def output_paths(path: PathLike, inputs: Iterable[PathLike] = ()) -> list[Path]:
    """Return the paths of the model, MTZ, picture and report, or refuse them as destinations."""
    model = Path(path)
    if not model.suffix:
        raise CrystalError(f"{model}: a model's name must end in .pdb or .cif")
    paths = [model, *map(without_gz(model).with_suffix, (".mtz", ".png", ".json"))]
    files.check_destinations(paths, inputs, CrystalError)
    return paths


def _is_ours(path: Path) -> bool:
    if path.suffix == ".mtz":
        return is_our_mtz(path.read_bytes())
    if path.suffix == ".png":
        return files.is_picture(path, picture.INCHES)
    return files.is_report(path) if path.suffix == ".json" else is_our_model(path)


def _cycle_report(cycle: Cycle) -> dict[str, Any]:
    scores = dataclasses.asdict(cycle)
    del scores["number"]  # which is its place in the list
    unknown = dict.fromkeys(field.name for field in dataclasses.fields(Geometry))
    geometry = scores.pop("geometry") or unknown
    return scores | geometry


def _summary(result: Refinement) -> dict[str, Any]:
    """Return what the report says of the whole run. The arrays go in the other files."""
    data, bulky = result.data, ("model", "data", "cycles", "coefficients", "merit")
    names = [field.name for field in dataclasses.fields(result) if field.name not in bulky]
    return {
        "atoms": len(result.model),
        "reflections": len(data),
        "free_reflections": int(data.free.sum()),
        "space_group": data.space_group.xhm(),
        "cell": data.cell.parameters,
        "resolution": [float(data.resolution.min()), float(data.resolution.max())],
        **{name: getattr(result, name) for name in names},
    }


def save(result: Refinement, path: PathLike) -> list[Path]:
    """Write a refined model, with an MTZ of map coefficients, a PNG and a JSON report beside it.

    Either all four files are written or none is. Earlier results of xraygrad are replaced. Any
    other file in the way is first moved to ``NAME.backup-1``, or the next free number, with a
    printed note. See :doc:`/crystal-files` for the files' contents.

    Args:
        result: From :func:`refine`.
        path: The model's file, ending in ``.pdb`` or ``.cif``, and optionally then ``.gz``.

    Returns:
        The paths of the model, the MTZ, the picture and the report.

    Raises:
        CrystalError: One of the four files is read-only, or cannot be written.
    """
    paths, shells = output_paths(path), fit_by_shell(result)
    cycles = [_cycle_report(cycle) for cycle in result.cycles]
    details = {"signed": True, "shells": [shell._asdict() for shell in shells], "cycles": cycles}
    with files.writing(paths, _is_ours) as (model, maps, png, report):
        scores = scores_of(result, shells)
        model.write_bytes(structure_bytes(final_structure(result), paths[0], scores))
        maps.write_bytes(mtz_bytes(result))
        picture.draw(cycles, shells, png)
        files.write_report(report, _FORMAT, cycles[-1] | _summary(result) | details)
    return paths
