"""Reconstructing a scan of any size into a file, a slab at a time."""

import errno
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from pathlib import Path
from typing import Any

import warp as wp

from xraygrad._util.files import PathLike, writing
from xraygrad.ct._io.output import is_ours, output_paths, write_companions
from xraygrad.ct._io.report import make_report
from xraygrad.ct._io.scan_file import ScanFile
from xraygrad.ct._preprocess.binning import binned_shape
from xraygrad.ct._scan import Scan, choose_rows, require_whole
from xraygrad.ct._schedule.checkpoint import Checkpoint, SlabPlan
from xraygrad.ct._schedule.job import Finished, Job
from xraygrad.ct._schedule.split import IN_FLIGHT
from xraygrad.ct._schedule.workers import Workers, start_workers
from xraygrad.ct._settings import ITERATIONS, check_settings

Progress = Callable[[float, int], object]
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _fill(
    job: Job, plan: SlabPlan, checkpoint: Checkpoint, workers: Workers, progress: Progress
) -> None:
    """Reconstruct the missing slabs, with no more under way than there are threads."""
    waiting = [k for k in reversed(range(len(plan.slabs))) if k not in checkpoint.finished]
    running: dict[Future[Finished], int] = {}
    fractions, ended = dict.fromkeys(checkpoint.finished, 1.0), threading.Event()

    def step(index: int, iteration: int, loss: float) -> None:
        if ended.is_set():
            raise CancelledError
        fractions[index] = 0.99 * iteration / job.settings.iterations

    try:
        while waiting or running:
            progress(sum(fractions.copy().values()), len(plan.slabs))
            while waiting and len(running) < IN_FLIGHT * max(workers.processes(), 1):
                index = waiting.pop()
                callback = functools.partial(step, index) if workers.in_process else None
                running[workers.submit(job.reconstruct, plan, index, callback)] = index
            done = wait(running, timeout=0.5, return_when=FIRST_COMPLETED).done
            while done:  # store the slabs that succeeded first, so that a failure loses none
                future = min(done, key=lambda future: future.exception() is not None)
                done.remove(future)
                checkpoint.finish(index := running.pop(future), *future.result())
                fractions[index] = 1.0
                del future
        progress(len(plan.slabs), len(plan.slabs))
    finally:
        ended.set()


def _run(
    job: Job, checkpoint: Checkpoint, workers: Workers, paths: list[Path], progress: Progress
) -> dict[str, Any]:
    stored = checkpoint.plan
    slabs, device = workers.submit(job.slabs, workers.local, stored and stored.slabs).result()
    volume = checkpoint.allocate(job.shape, job.scale)
    if len(checkpoint.finished) < len(slabs):
        job = job.decoded(slabs, checkpoint.folder)
    plan = stored or SlabPlan(slabs, workers.submit(job.survey).result(), device)
    if not checkpoint.finished:
        checkpoint.begin(plan)
    _fill(job, plan, checkpoint, workers, progress)

    summaries = [checkpoint.finished[k] for k in range(len(slabs))]
    report = make_report(
        plan.survey, job.settings, summaries, job.scan, job.shape[0], job.factor, plan.device
    )
    name = Path(job.scan.path).name if isinstance(job.scan, ScanFile) else None
    report |= {**job.scale.labels, "scan": name, "slabs": [[b.start, b.stop] for b in slabs]}
    with writing(paths, is_ours, first_draft=volume.path) as (_, *companions):
        write_companions(companions, volume, checkpoint.residual(), report)
    return report


def reconstruct_to(
    path: PathLike,
    scan: ScanFile | Scan,
    *,
    device: wp.DeviceLike = None,
    center: float | None = None,
    size: int | None = None,
    iterations: int = ITERATIONS,
    tv: float = 1.0,
    method: str = "fit",
    instrument: bool = True,
    fit: str | Sequence[str] = (),
    slices: slice | None = None,
    bin: int = 1,
    slab: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[float, int], object] | None = None,
) -> dict[str, Any]:
    """Reconstruct a scan of any size into a file, a slab of slices at a time.

    It uses the method of :func:`reconstruct`, and writes the three files of :func:`save`: a
    float32 volume (slices, size, size), a PNG picture and a JSON report. The volume is in 1/mm if
    the pixel size is known, and otherwise in attenuation per unbinned detector pixel.

    After an interruption, the same call resumes from the slabs in the folder ``PATH.partial``.
    Earlier results are replaced, and any other file in the way is moved to a numbered backup.
    See :doc:`/your-data`.

    Args:
        path: The volume's file, ending in ``.tif``, ``.tiff``, ``.h5`` or ``.hdf5``.
        scan: From :func:`open_scan`, or a :class:`Scan` in memory.
        device: Warp's current device by default, which is a GPU if there is one.
        center: The centre of rotation as an unbinned detector column; found by default.
        size: Voxels along each side of a slice; the binned detector's width by default.
        iterations: The most iterations of the optimiser for each slab.
        tv: The weight of total variation, as a multiple of the one chosen from the noise; 0 for
            no regularisation.
        method: ``"fit"``, or ``"fbp"`` to stop at the filtered backprojection (FDK for a cone).
        instrument: Whether to fit each view's exposure and each pixel's gain too, which corrects
            beam drift and ring artefacts.
        fit: What to calibrate first: any of ``"center"``, ``"angles"`` and ``"hardening"``.
        slices: The unbinned detector rows to take; all by default.
        bin: Average squares of ``bin`` × ``bin`` pixels. A voxel is as wide as one square.
        slab: The slices to finish at a time; by default, as many as suit the device.
        workers: Share the slabs among a local Dask cluster of this many processes.
        scheduler: Share them among a running Dask cluster, whose workers can read the scan.
        progress: Called as ``progress(finished, slabs)``, with a fraction for slabs under way.

    Returns:
        The report. :doc:`/reconstruction` lists its keys.

    Raises:
        ScanError: A setting is out of range, a slab does not fit in memory, or an output is
            read-only or is one of the scan's files.
    """
    paths = output_paths(path, scan._files)
    binned_shape(scan.shape, bin)
    require_whole(slab=slab)
    _, height, columns = scan.shape
    settings = check_settings(columns, bin, center, size, iterations, tv, method, instrument, fit)
    rows = range(height)[choose_rows(slices, height)]
    job = Job(scan, rows, int(bin), settings, slab and int(slab))
    checkpoint = Checkpoint(paths[0], job.request())
    try:
        with checkpoint.locked(scan._files), start_workers(device, workers, scheduler) as started:
            return _run(job, checkpoint, started, paths, progress or (lambda *_: None))
    except OSError as failure:
        if failure.errno not in _DISK_FULL:
            raise
        message = f"cannot write {path}: {failure.strerror}"
        if kept := len(checkpoint.finished):
            message += f". {kept} finished slabs are kept in {checkpoint.folder}"
        raise OSError(failure.errno, f"{message}: make room, and run this again") from None
