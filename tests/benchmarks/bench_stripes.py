"""Removing stripes from sinograms on one core, beside algotom's ``remove_all_stripe``."""

import time

import numpy as np
import warp as wp

from arrays import relative_error
from foam import PHOTONS, Foam
from xraygrad import ct
from xraygrad.ct._preprocess.device_scan import DeviceScan
from xraygrad.ct._preprocess.stripes import remove_stripes

ROWS = 4


def median_seconds(work):
    """The first run compiles the kernels, and is left out."""
    seconds = []
    for _ in range(4):
        start, result = time.perf_counter(), work()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[1:])), result


def with_stripes(scan):
    """Add a dim pixel, a wide stripe, a partial one and a non-linear one to every row."""
    counts, (views, _, width) = scan.counts.copy(), scan.shape
    counts[..., width // 5] *= 0.85
    counts[..., width // 3 : width // 3 + 9] *= 0.9
    counts[views // 3 :, :, 3 * width // 5] *= 1.2
    counts[..., 3 * width // 4] **= 1.5
    counts[..., 3 * width // 4] /= np.sqrt(PHOTONS)
    return ct.Scan(counts, scan.angles, scan.flat)


def compare(report, device, width, views):
    from algotom.prep.removal import remove_all_stripe

    clean = Foam(width, ROWS).scan(views)
    scan, exposure = with_stripes(clean), np.ones(views)
    stored, axis = scan._stored(np.arange(ROWS)), np.full(ROWS, (width - 1) / 2)

    def ours():
        on_device = DeviceScan(stored, np.arange(views), 1, device)
        remove_stripes(on_device, exposure, 1e-4, axis, 1 / np.sqrt(views * PHOTONS / 10))
        return on_device.line_integrals(exposure, 1e-4).numpy()

    def theirs():
        sinograms = scan.transmission().transpose(1, 0, 2)
        return -np.log(np.stack([remove_all_stripe(each, 3, 31, 5) for each in sinograms], axis=1))

    (seconds, found), (peer_seconds, peers) = median_seconds(ours), median_seconds(theirs)
    report.add(
        f"stripes, {ROWS} sinograms of {views} × {width}", seconds, "algotom", peer_seconds, 1
    )
    expected = clean.line_integrals()
    errors = [relative_error(each, expected) for each in (scan.line_integrals(), found, peers)]
    print("  from the clean sinograms: {:.2%} before, {:.2%} ours, {:.2%} algotom".format(*errors))
    if not errors[1] < errors[0] / 2:
        raise SystemExit("the stripes are still there")


def cpu(report, device):
    with wp.ScopedDevice(device):
        for width, views in ((512, 400), (2048, 1500)):
            compare(report, device, width, views)
