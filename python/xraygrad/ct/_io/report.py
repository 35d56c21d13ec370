"""The report of a reconstruction, from its survey and its slabs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xraygrad.ct._io.scan_file import ScanFile
from xraygrad.ct._preprocess.binning import from_binned
from xraygrad.ct._scan import FLAWS, Scan, flaw_notes
from xraygrad.ct._settings import Settings
from xraygrad.ct._solve.survey import Survey

PER_PIXEL = "attenuation per detector pixel"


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
    misfit, measured = np.sum([slab["squares"] for slab in summaries], axis=0).tolist()
    flaws = np.sum([slab["flaws"] for slab in summaries], axis=0).tolist()
    last = min(summaries, key=lambda slab: (slab["converged"], -slab["iterations"]))
    steps = max(len(slab["losses"]) for slab in summaries)
    losses = [sum(slab["losses"][: k + 1][-1] for slab in summaries) for k in range(steps)]
    said = [note for note in scan.notes if note.rpartition(":")[0] not in FLAWS]
    return {
        "center": from_binned(survey.center, factor),
        "shape": [slices, settings.size, settings.size],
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
        "relative_residual": math.sqrt(misfit / measured) if measured else 0.0,
        "notes": [*said, *flaw_notes(flaws), *survey.notes],
        "iterations": max(slab["iterations"] for slab in summaries),
        "converged": last["converged"],
        "message": last["message"],
        "losses": losses,
        "exposure": survey.exposure,
        "fit": settings.fitted,
        "angles": survey.angles,
        "spectrum": survey.spectrum and survey.spectrum._asdict(),
        "cone": scan.cone and dataclasses.asdict(scan.cone),
    }
