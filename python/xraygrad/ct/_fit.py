"""Fitting a volume to a scan's counts."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._center import find_center
from xraygrad.ct._memory import require_memory
from xraygrad.ct._prior import choose_prior
from xraygrad.ct._scan import Floats, Scan, ScanError

ITERATIONS = 100
#: Mostly the optimiser's history.
_BYTES_PER_VOXEL, _BYTES_PER_READING = 108, 20


@dataclasses.dataclass(frozen=True)
class Reconstruction:
    """A fitted volume and how it came about. See :doc:`/reconstruction`."""

    #: float32 (slices, N, N), in attenuation per detector pixel, centred on the axis.
    volume: Floats
    #: The column on which the axis falls.
    center: float
    #: Measured minus fitted line integrals, like the counts; NaN where masked.
    residual: Floats
    #: The loss at each iteration, and why the fit stopped.
    fit: xg.MinimizeResult
    #: The settings and summary figures, as they go into the JSON report.
    report: dict[str, object]


def _check(columns: int, center: float | None, size: int, iterations: int, tv: float) -> None:
    for name, count in (("size", size), ("iterations", iterations)):
        if not isinstance(count, numbers.Integral) or count < 1:
            raise ScanError(f"{name}={count!r} must be a whole number above 0")
    if not 0 <= tv < math.inf:
        raise ScanError(f"tv={tv} must be finite and non-negative")
    if center is not None and not 0 <= center <= columns - 1:
        raise ScanError(f"center={center} must lie on the detector, from 0 to {columns - 1}")


def reconstruct(
    scan: Scan,
    *,
    device: wp.DeviceLike = None,
    center: float | None = None,
    size: int | None = None,
    iterations: int = ITERATIONS,
    tv: float = 1.0,
    callback: Callable[[int, float], object] | None = None,
) -> Reconstruction:
    """Fit a non-negative volume to the counts, under a total-variation prior.

    See :doc:`/reconstruction`.

    Args:
        scan: From :func:`read_scan`, or made from arrays.
        device: Warp's current device by default, which is a GPU if there is one.
        center: The axis's column; by default, from :func:`find_center`.
        size: Voxels along each side of a slice; the detector's width by default.
        iterations: The most steps to take.
        tv: The prior's weight, as a multiple of the one chosen from the data; 0 for no prior.
        callback: As for :func:`xraygrad.minimize`.
    """
    _, rows, columns = scan.counts.shape
    size = columns if size is None else size
    _check(columns, center, size, iterations, tv)
    workspace = xg.Workspace(device)
    device = workspace.device
    needed = _BYTES_PER_VOXEL * rows * size**2 + _BYTES_PER_READING * scan.counts.size
    require_memory(f"fitting {rows} × {size} × {size} voxels", needed, device)
    center = find_center(scan) if center is None else float(center)
    prior = choose_prior(scan)

    # region book:fit
    floor = np.maximum(scan.dark, 1e-9 * scan.flat)  # keeps the rate positive in deep shadow
    counts, n0, dark = (
        wp.array(a, device=device) for a in (scan.counts, scan.flat - scan.dark, floor)
    )
    mask = wp.array(scan.mask, dtype=wp.bool, device=device)
    volume = wp.zeros((rows, size, size), dtype=wp.float32, device=device, requires_grad=True)
    misfit, roughness = (
        wp.zeros(1, dtype=wp.float64, device=device, requires_grad=True) for _ in range(2)
    )
    geometry = xg.ParallelBeam(scan.angles, columns, center=center)
    project = xg.plan(xg.project, volume, geometry, workspace=workspace)
    likelihood = xg.plan(
        xg.transmission_nll, project.run(), counts, n0,
        background=dark, mask=mask, out=misfit, workspace=workspace,
    )  # fmt: skip
    variation = xg.plan(
        xg.total_variation, volume, smoothing=prior.smoothing, out=roughness, workspace=workspace
    )

    def objective() -> list[tuple[float, "wp.array[Any, Any]"]]:
        project.run()
        return [(1 / prior.dispersion, likelihood.run()), (tv * prior.weight, variation.run())]

    fit = xg.minimize(
        objective,
        volume,
        lower=0.0,
        max_iterations=iterations,
        callback=callback,
        workspace=workspace,
    )
    # endregion book:fit

    measured = scan.line_integrals()
    residual = measured - project.run().numpy()
    norms = [math.sqrt(np.nansum(a**2, dtype=np.float64)) for a in (residual, measured)]
    report = {
        "center": center,
        "shape": list(volume.shape),
        "unit": "attenuation per detector pixel",
        "device": str(device),
        "tv": float(tv),
        "tv_weight": tv * prior.weight,
        "tv_smoothing": prior.smoothing,
        "dispersion": prior.dispersion,
        "dead_pixels": int(scan.dead.sum()),
        "relative_residual": norms[0] / norms[1] if norms[1] else 0.0,
        "notes": scan.notes,
        **dataclasses.asdict(fit),
    }
    return Reconstruction(np.array(volume.numpy()), center, residual, fit, report)
