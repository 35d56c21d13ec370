"""Reconstructing a scan that is in memory."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._memory import require_host_memory
from xraygrad.ct._scan import Floats, Scan
from xraygrad.ct._schedule.driver import run
from xraygrad.ct._schedule.job import Job, SlabPlan
from xraygrad.ct._schedule.split import SlabBounds
from xraygrad.ct._schedule.workers import this_thread
from xraygrad.ct._settings import ITERATIONS, check_settings, paganin_length
from xraygrad.ct._solve.objective import Callback
from xraygrad.ct._solve.slab import Slab


@dataclasses.dataclass(frozen=True)
class Reconstruction:
    """The volume from :func:`reconstruct`, with its residual and report.

    See :doc:`/reconstruction`.
    """

    #: float32 (slices, N, N), in attenuation per pixel of the scan, centred on the axis.
    volume: Floats
    #: The detector column on which the rotation axis falls.
    center: float
    #: Measured minus fitted line integrals, float32 (views, rows, columns); NaN where masked.
    residual: Floats
    #: The loss at each iteration, and why the fit stopped.
    fit: xg.MinimizeResult
    #: The settings and summary figures, as they go into the JSON report.
    report: dict[str, object]
    #: (rows, columns), each pixel's response relative to the flat field.
    gain: Floats | None = None
    #: A voxel's side in millimetres, or None if unknown. :func:`save` divides the volume by it.
    pixel_size: float | None = None
    _files: frozenset[Path] = dataclasses.field(default=frozenset(), init=False, repr=False)


class _InMemory:
    """Keeps a run's slabs in arrays."""

    def __init__(self) -> None:
        self.plan: SlabPlan | None = None
        self.finished: dict[int, dict[str, Any]] = {}

    def decode(self, job: Job, slabs: list[SlabBounds]) -> Job:
        return job

    def prepare(self, job: Job) -> None:
        shapes = job.shape, job.scan.shape, job.scan.shape[1:]
        what = "a volume of {} × {} × {} voxels, with its residual,".format(*job.shape)
        needed = 4 * sum(map(math.prod, shapes))
        require_host_memory(what, needed, "take fewer slices, or use reconstruct_to")
        self.volume, self.residual, self.gain = (np.empty(shape, np.float32) for shape in shapes)

    def begin(self, plan: SlabPlan) -> None:
        self.plan = plan

    def finish(self, index: int, slab: Slab) -> None:
        assert self.plan is not None
        rows = slice(self.plan.slabs[index].start, self.plan.slabs[index].stop)
        slices = self.plan.slices(index)
        self.volume[slices.start : slices.stop] = slab.volume
        _, self.gain[rows], self.residual[:, rows], self.finished[index] = slab


def reconstruct(
    scan: Scan,
    *,
    device: wp.DeviceLike = None,
    center: float | None = None,
    size: int | None = None,
    iterations: int = ITERATIONS,
    tv: float = 1.0,
    method: str = "fit",
    instrument: bool = True,
    fit: str | Sequence[str] = (),
    tilt: float | None = None,
    paganin: float | None = None,
    energy: float | str | None = None,
    distance: float | str | None = None,
    callback: Callback = None,
) -> Reconstruction:
    """Reconstruct a scan in memory, by Poisson likelihood with total-variation regularisation.

    The fit starts from filtered backprojection (FDK for a cone beam), and keeps the volume
    non-negative. It works on all rows at once if the device has room, and otherwise in slabs.
    :func:`reconstruct_to` takes scans that are larger than memory.
    See :doc:`/reconstruction` for the method.

    Args:
        scan: From :func:`read_scan`, or made from arrays. Its counts are (views, rows, columns).
        device: Warp's current device by default, which is a GPU if there is one.
        center: The centre of rotation as a detector column, with pixel centres at integers. By
            default it is found as by :func:`find_center`.
        size: Voxels along each side of a slice. By default it is the detector's width, or the
            wider field that a half acquisition sweeps.
        iterations: The most passes over the views. The fit ends sooner once the volume has
            stopped changing.
        tv: The weight of total variation, as a multiple of the one chosen from the noise; 0 for
            no regularisation.
        method: ``"fit"``, or ``"fbp"`` to stop at the filtered backprojection.
        instrument: Whether to correct what the scan itself shows of the instrument: the beam's
            drift, the pixels' gains, stripes, zingers, the tilt and a cone's sense of rotation.
        fit: What to calibrate first, on one slice: any of ``"center"``, ``"angles"``,
            ``"hardening"`` and ``"shifts"``. A given ``center`` that is fitted is only the start.
        tilt: The axis's lean in the detector's plane in degrees, positive if its column grows with
            the row. With it, ``center`` is on the detector's middle row, or a cone's central one.
            It is found by default.
        paganin: The material's δ/β, to retrieve the phase by Paganin's method.
        energy: For that, the beam's energy: keV, or text such as ``"20keV"``. By default it is the
            file's.
        distance: For that, the distance from the sample to the detector: millimetres, or text such
            as ``"5cm"``. By default the cone's, or the file's.
        callback: Called as ``callback(iteration, loss)`` for each pass of each slab. It may raise
            ``StopIteration`` to end that slab's fit.

    Returns:
        A :class:`Reconstruction`, whose volume is float32 (rows, size, size), in attenuation per
        pixel.

    Raises:
        ScanError: A setting is out of range, the centre cannot be found, or memory is too small.
    """
    phase_length = paganin_length(scan, paganin, energy, distance)
    settings = check_settings(
        scan, 1, center, size, iterations, tv, method, instrument, fit, tilt, phase_length
    )
    job, store = Job(scan, range(scan.shape[1]), 1, settings, slab=None, to_file=False), _InMemory()
    report = run(job, store, this_thread(device), callback=callback)
    outcome = xg.MinimizeResult(*(report[f.name] for f in dataclasses.fields(xg.MinimizeResult)))
    voxel, center = job.scale.pixel_size, report["center"]
    result = Reconstruction(
        store.volume, center, store.residual, outcome, report, store.gain, voxel
    )
    object.__setattr__(result, "_files", scan._files)
    return result
