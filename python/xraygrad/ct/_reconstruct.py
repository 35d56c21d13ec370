"""Reconstructing a scan that is in memory."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import warp as wp

import xraygrad as xg
from xraygrad.ct._io.report import make_report
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats, Scan, at_the_axis
from xraygrad.ct._schedule.split import MemoryNeeds, require_whole_cone
from xraygrad.ct._settings import ITERATIONS, check_settings
from xraygrad.ct._solve.fit import Callback
from xraygrad.ct._solve.slab import exclusive_device, reconstruct_slab
from xraygrad.ct._solve.survey import survey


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
    callback: Callback = None,
) -> Reconstruction:
    """Reconstruct a scan in memory, by Poisson likelihood with total-variation regularisation.

    The fit starts from filtered backprojection (FDK for a cone beam), and keeps the volume
    non-negative. It works on all rows at once; :func:`reconstruct_to` takes scans of any size.
    See :doc:`/reconstruction` for the method.

    Args:
        scan: From :func:`read_scan`, or made from arrays. Its counts are (views, rows, columns).
        device: Warp's current device by default, which is a GPU if there is one.
        center: The centre of rotation as a detector column, with pixel centres at integers. By
            default it is found as by :func:`find_center`.
        size: Voxels along each side of a slice; the detector's width by default.
        iterations: The most iterations of the optimiser.
        tv: The weight of total variation, as a multiple of the one chosen from the noise; 0 for
            no regularisation.
        method: ``"fit"``, or ``"fbp"`` to stop at the filtered backprojection.
        instrument: Whether to fit each view's exposure and each pixel's gain too, which corrects
            beam drift and ring artefacts.
        fit: What to calibrate first, on one slice: any of ``"center"``, ``"angles"`` and
            ``"hardening"``. A ``center`` that is given is then only the starting value.
        callback: Called as ``callback(iteration, loss)``. It may raise ``StopIteration``.

    Returns:
        A :class:`Reconstruction`, whose volume is float32 (rows, size, size), in attenuation per
        pixel.

    Raises:
        ScanError: A setting is out of range, the centre cannot be found, or memory is too small.
    """
    _, rows, columns = scan.shape
    settings = check_settings(columns, 1, center, size, iterations, tv, method, instrument, fit)
    device = xg.Workspace(device).device
    rays, needs = ScanRays.of(scan), MemoryNeeds.of(scan.shape, 1, settings)
    if rays.is_cone:
        require_whole_cone(rays, needs, settings.size, device)
    else:
        what = f"fitting {rows} × {settings.size} × {settings.size} voxels at once"
        needs.require(rows, device, what, "take fewer slices, or use reconstruct_to", held=1)
    with exclusive_device():
        found = survey(scan._rows(rays.sample_rows()), settings, device)
    slab = reconstruct_slab(scan, slice(None), found, settings, device, callback)
    report = make_report(found, settings, [slab.summary], scan, rows, 1, str(device))
    voxel, center = at_the_axis(scan.pixel_size, scan.cone), found.center
    result = Reconstruction(slab.volume, center, slab.residual, slab.fit, report, slab.gain, voxel)
    object.__setattr__(result, "_files", scan._files)
    return result
