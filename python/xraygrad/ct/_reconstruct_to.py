"""Reconstructing a scan of any size into a file, a slab at a time."""

import errno
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import warp as wp

from xraygrad._util.files import PathLike, writing
from xraygrad.ct._io.output import is_ours, output_paths, write_companions
from xraygrad.ct._io.scan_file import ScanFile
from xraygrad.ct._preprocess.binning import require_binning
from xraygrad.ct._scan import Scan, choose_rows, require_whole
from xraygrad.ct._schedule.checkpoint import Checkpoint
from xraygrad.ct._schedule.driver import run
from xraygrad.ct._schedule.job import Job
from xraygrad.ct._schedule.workers import start_workers
from xraygrad.ct._settings import ITERATIONS, check_settings, paganin_length

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _publish(job: Job, checkpoint: Checkpoint, report: dict[str, Any], paths: list[Path]) -> None:
    """Complete the report, and put the finished volume in place with its picture and report."""
    assert checkpoint.volume is not None
    name = Path(job.scan.path).name if isinstance(job.scan, ScanFile) else None
    report |= {**job.scale.labels, "scan": name, "notes": report["notes"] + checkpoint.notes}
    with writing(paths, is_ours, first_draft=checkpoint.volume.path) as (_, *companions):
        write_companions(companions, checkpoint.sections, checkpoint.residual(), report)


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
    tilt: float | None = None,
    paganin: float | None = None,
    energy: float | str | None = None,
    distance: float | str | None = None,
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
        size: Voxels along each side of a slice. By default it is the binned detector's width, or
            the wider field that a half acquisition sweeps.
        iterations: The most passes over the views for each slab.
        tv: The weight of total variation, as a multiple of the one chosen from the noise; 0 for
            no regularisation.
        method: ``"fit"``, or ``"fbp"`` to stop at the filtered backprojection (FDK for a cone).
        instrument: Whether to correct what the scan itself shows of the instrument: the beam's
            drift, the pixels' gains, stripes, zingers, the tilt and a cone's sense of rotation.
        fit: What to calibrate first: any of ``"center"``, ``"angles"``, ``"hardening"`` and
            ``"shifts"``.
        tilt: The axis's lean in the detector's plane in degrees, positive if its column grows with
            the row. With it, ``center`` is on the detector's middle row, or a cone's central one.
            It is found by default.
        paganin: The material's δ/β, to retrieve the phase by Paganin's method.
        energy: For that, the beam's energy: keV, or text such as ``"20keV"``. By default it is the
            file's.
        distance: For that, the distance from the sample to the detector: millimetres, or text such
            as ``"5cm"``. By default the cone's, or the file's.
        slices: The unbinned detector rows to take; all by default.
        bin: Average squares of ``bin`` × ``bin`` pixels. A voxel is as wide as one square.
        slab: The slices to finish at a time; by default, as many as suit the device. A cone's slab
            also fits every slice that the rays through those cross.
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
    require_binning(bin, scan.shape[2])
    require_whole(slab=slab)
    phase_length = paganin_length(scan, paganin, energy, distance)
    settings = check_settings(
        scan, bin, center, size, iterations, tv, method, instrument, fit, tilt, phase_length
    )
    rows = range(scan.shape[1])[choose_rows(slices, scan.shape[1])]
    job = Job(scan, rows, int(bin), settings, slab and int(slab), to_file=True)
    job.scale.require_plausible()
    checkpoint = Checkpoint(paths[0], job)
    try:
        with checkpoint.locked(scan._files), start_workers(device, workers, scheduler) as started:
            report = run(job, checkpoint, started, progress)
            _publish(job, checkpoint, report, paths)
        return report
    except OSError as failure:
        if failure.errno not in _DISK_FULL:
            raise
        message = f"cannot write {path}: {failure.strerror}"
        if kept := len(checkpoint.finished):
            message += f". {kept} finished slabs are kept in {checkpoint.folder}"
        raise OSError(failure.errno, f"{message}: make room, and run this again") from None
