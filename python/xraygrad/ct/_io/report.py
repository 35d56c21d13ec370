"""The report of a reconstruction, from its survey and its slabs."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xraygrad.ct._flaws import FLAWS, flaw_notes
from xraygrad.ct._io.scan_file import ScanFile
from xraygrad.ct._preprocess.binning import from_binned
from xraygrad.ct._scan import Scan
from xraygrad.ct._settings import Settings
from xraygrad.ct._solve.estimates import Survey
from xraygrad.ct._solve.verdict import verdict

PER_PIXEL = "attenuation per detector pixel"


def _geometry_notes(survey: Survey, settings: Settings, factor: int) -> list[str]:
    """Say what was corrected in the views' geometry, and why the slices are as wide as they are."""
    size, grid, overhang, _ = survey.field
    shifts = factor * np.array(survey.shifts or [0])
    length = factor * (settings.paganin or 0)
    notes = {
        "the frames' columns are recorded as flipped, which is undone": survey.flipped_columns,
        "the frames' rows are recorded as flipped, which is undone": survey.flipped_rows,
        "the object turned the other way than the angles say, so their sense is reversed": (
            survey.is_reversed
        ),
        f"the axis's tilt of {math.degrees(survey.tilt):.3g}° is undone": survey.tilt,
        f"the views' shifts of {shifts.std():.2f} pixels rms, and {abs(shifts).max():.2f} at most, "
        "are undone": survey.shifts,
        f"the phase is retrieved with a filter {length:.3g} pixels long": length,
        f"the views seem to shift by {factor * survey.jitter:.2g} pixels or more (--fit shifts)": (
            survey.jitter
        ),
        "the object is wider than the field of view, so values may be offset": overhang,
        f"a grid of {grid} voxels a side is fitted, and the middle {size} are kept": grid > size,
    }
    return [note for note, applies in notes.items() if applies]


def _totals(summaries: Sequence[dict[str, Any]], key: str, length: int) -> list[Any]:
    """Add up the slabs' lists. A slab from an earlier format has a shorter one."""
    lists = [range(length), *(slab[key] for slab in summaries)]
    return [sum(numbers) for _, *numbers in itertools.zip_longest(*lists, fillvalue=0)]


def make_report(
    survey: Survey,
    settings: Settings,
    summaries: Sequence[dict[str, Any]],
    scan: Scan | ScanFile,
    slices: int,
    factor: int,
    device: str,
) -> dict[str, Any]:
    """Sum the slabs' figures. A slab that stopped early keeps contributing its last loss."""
    misfit, measured, variance = _totals(summaries, "squares", 3)
    residual, noise = (math.sqrt(total / (measured or math.inf)) for total in (misfit, variance))
    flaws = _totals(summaries, "flaws", len(FLAWS))
    last = min(summaries, key=lambda slab: (slab["converged"], -slab["iterations"]))
    steps = max(len(slab["losses"]) for slab in summaries)
    losses = [sum(slab["losses"][: k + 1][-1] for slab in summaries) for k in range(steps)]
    said = [note for note in scan.notes if note.rpartition(":")[0] not in FLAWS.values()]
    geometry = _geometry_notes(survey, settings, factor)
    knows_noise = all(len(slab["squares"]) == 3 for slab in summaries)
    warning = verdict(residual, noise, survey, settings, bool(scan.cone), last["converged"])
    return {
        "center": from_binned(survey.center, factor),
        "tilt": math.degrees(survey.tilt),
        "shape": [slices, survey.field.size, survey.field.size],
        "unit": PER_PIXEL,
        "bin": factor,
        "method": settings.method,
        "device": device,
        "tv": settings.tv,
        "tv_weight": settings.tv * survey.prior.weight,
        "tv_smoothing": survey.prior.smoothing,
        "dispersion": survey.prior.dispersion,
        "gain_error": survey.gain_error,
        "dead_pixels": flaws[0],
        "corrections": dict(zip(FLAWS, flaws, strict=True)),
        "relative_residual": residual,
        "relative_noise": noise if knows_noise else None,
        "verdict": warning if knows_noise else None,
        "notes": [*said, *flaw_notes(flaws), *geometry, *survey.notes],
        "iterations": max(slab["iterations"] for slab in summaries),
        "converged": last["converged"],
        "message": last["message"],
        "losses": losses,
        "exposure": survey.exposure,
        "fit": settings.fitted,
        "angles": survey.angles,
        "reversed": survey.is_reversed,
        "shifts": survey.shifts and [factor * shift for shift in survey.shifts],
        "spectrum": survey.spectrum and survey.spectrum._asdict(),
        "paganin_length": settings.paganin and factor * settings.paganin,
        "cone": scan.cone and dataclasses.asdict(scan.cone),
    }
