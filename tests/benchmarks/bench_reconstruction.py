"""The whole command, from file to file: its time, its memory, and how near it comes to the truth.

Each run is a new process, whose kernels an earlier run has compiled. The scan is in the page cache.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
import warp as wp
from timing import agree

from arrays import relative_error
from foam import Foam
from xraygrad import ct
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._schedule.split import HALO

FIRST_RELEASE = "6fd42f8"
#: The command, which then prints its peak memory. With a cap, only so many GPU bytes are free.
_PROGRAM = """
import sys, xraygrad._cli as cli
cap, *arguments = sys.argv[1:]
if int(cap):
    import warp as wp
    wp.set_mempool_enabled("cuda", False)
    ballast = wp.empty((wp.get_device("cuda").free_memory - int(cap)) // 64, dtype=wp.mat44)
    wp.set_mempool_enabled("cuda", True)
status = cli.main(arguments)
import warp as wp
print(wp.get_mempool_used_mem_high("cuda") if wp.is_cuda_available() else 0)
print(*(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
sys.exit(status)
"""


class Run(NamedTuple):
    seconds: float
    device_bytes: int
    host_bytes: int
    report: dict


def command(scan, out, device, *flags, cap=0, environment=None):
    out.unlink(missing_ok=True)
    arguments = [cap, "reconstruct", scan, "-o", out, f"--device={device}", *flags]
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _PROGRAM, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment,
    )
    seconds = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(done.stderr)
    on_device, resident = map(int, done.stdout.split()[-2:])
    report = json.loads(out.with_suffix(".json").read_text())
    return Run(seconds, on_device, 1024 * resident, report)


def check(what, value, most):
    print(f"{what}: {value:.3g}, target {most:g} at most: {'met' if value <= most else 'MISSED'}")


def read_and_write(scan, out):
    """Seconds to read a scan's bytes, and to write and sync as many as the volume has."""
    block, copy = np.random.default_rng(0).bytes(2**26), out.with_suffix(".raw")
    buffer, start = bytearray(len(block)), time.perf_counter()
    with scan.open("rb") as file:
        while file.readinto(buffer):
            pass
    with copy.open("wb") as file:
        for left in range(out.stat().st_size, 0, -len(block)):
            file.write(memoryview(block)[:left])
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    copy.unlink()
    return seconds


def error_at_the_middle(foam, out, run):
    """The relative distance from the truth of a few slices, which a cone sees in every view."""
    rows = [foam.rows * k // 8 for k in (2, 4, 5)]
    found = tifffile.imread(out, key=rows) * run.report["voxel_size"]
    truth = np.stack([foam.slice(row) for row in rows])
    return relative_error(found, truth)


def memory_bound(scan, size, slabs):
    """32 bytes for each voxel that the largest slab fits, and 12 for each of its readings."""
    rays, bounds = ScanRays.of(ct.open_scan(scan)), []
    for start, stop in slabs:
        band = rays.band(*rays.rows_that_see(start - HALO, stop + HALO, size))
        voxels, readings = np.prod(band.volume_shape(size)), len(band.angles) * band.rows * size
        bounds.append(32 * voxels + 12 * readings)
    return max(bounds)


def whole_job(report, device, scan, foam, views, limits):
    """Time each method, against its limit in seconds. Returns the last run."""
    out, beam = scan.with_name("out.tif"), "cone" if foam.convergence else "parallel"
    for method, limit in limits.items():
        if foam.size != 1024:  # The smaller cone has compiled that one's kernels.
            command(scan, out, device, f"--method={method}", "--iterations=2")
        run = command(scan, out, device, f"--method={method}")
        work = f"{method}, {beam}, {foam.size}² × {foam.rows}, {views} views"
        report.add(work, run.seconds, "reading and writing", read_and_write(scan, out))
        check("  seconds", run.seconds, limit)
        error, slabs = error_at_the_middle(foam, out, run), len(run.report["slabs"])
        print(f"  {slabs} slabs, {run.report['iterations']} passes, {error:.2%} from the truth")
        if method == "fit" and not error < 0.15:
            raise SystemExit(f"{work}: the result is wrong")
    bound = memory_bound(scan, foam.size, run.report["slabs"])
    print(f"  {run.device_bytes / 2**30:.2f} GiB, estimated as {run.report['memory'] / 2**30:.2f}")
    check("  memory over 32 bytes a voxel and 12 a reading", run.device_bytes / bound, 1)
    return run


def corrections(report, device, scan, foam):
    """Time the default corrections against none, and then those that resample the views."""
    out, beam = scan.with_name("other.tif"), "cone" if foam.convergence else "parallel"
    flags = ["--method=fbp", "--tilt=0.5", "--paganin=2000", "--energy=20keV", "--distance=1000mm"]
    command(scan, out, device, *flags, "--slices=0:4")  # This compiles the kernels.
    runs = {
        "--no-instrument": command(scan, out, device, flags[0], "--no-instrument"),
        "the defaults": command(scan, out, device, flags[0]),
        "--tilt and --paganin": command(scan, out, device, *flags),
    }
    for name, run in list(runs.items())[1:]:
        work = f"fbp, {beam}, {foam.size}² × {foam.rows}, with {name}"
        report.add(work, run.seconds, "--no-instrument", runs["--no-instrument"].seconds)
        check("  memory over its estimate", run.device_bytes / run.report["memory"], 1)


def in_slabs(device, scan, whole):
    """Fit a cone again, with a third of the memory that it took whole."""
    out, split = scan.with_name("out.tif"), scan.with_name("slabs.tif")
    run = command(scan, split, device, cap=whole.device_bytes // 3)
    expected, found = tifffile.imread(out), tifffile.imread(split)
    print(f"with a third of the memory: {len(run.report['slabs'])} slabs in {run.seconds:.1f} s")
    check("  per cent from the whole fit", 100 * relative_error(found, expected), 1)
    seams = [row for start, _ in run.report["slabs"][1:] for row in (start - 1, start)]
    worst = np.max([relative_error(found[row], expected[row]) for row in seams])
    check("  per cent in the worst slice at a seam", 100 * worst, 1)


def cuda(report, device):
    jobs = (
        (Foam(2048, 256), 1500, {"fbp": 10, "fit": 22}),
        (Foam(512, 512, degrees=10), 512, {"fbp": 6, "fit": 12}),
        (Foam(1024, 1024, degrees=10), 1000, {"fit": 120}),
    )
    for foam, views, limits in jobs:
        with tempfile.TemporaryDirectory() as folder, wp.ScopedDevice(device):
            scan = foam.write(Path(folder, "scan.h5"), views)
            wp.synchronize()  # This gives the simulation's memory back.
            run = whole_job(report, device, scan, foam, views, limits)
            if foam.size == 512:
                in_slabs(device, scan, run)
            if "fbp" in limits:
                corrections(report, device, scan, foam)


def growth(report, device, folder):
    """Frames are compressed whole, the layout that suits slabs least."""
    runs, out = [], folder / "out.tif"
    for rows in (24, 96, 960):  # the first compiles the kernels
        storage = {"chunks": (1, rows, 128), "compression": "gzip"}
        scan = Foam(128, rows).write(folder / "scan.h5", 90, **storage)
        runs.append(command(scan, out, device, "--slab=24", "--iterations=10"))
    _, short, long = runs
    report.add("960 slices in 40 slabs", long.seconds, "11 × 96 slices", 11 * short.seconds, 1)
    check("  peak memory over that of 96 slices", long.host_bytes / short.host_bytes, 1.2)


def tooth(report, device, folder):
    """The tooth, in turn with this code and with the first release, which git supplies."""
    root = Path(__file__).parents[2]
    archive = ["git", "-C", root, "archive", FIRST_RELEASE, "python", "kernels"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(archive))) as files:
        files.extractall(folder, filter="data")
    path = os.pathsep.join(str(folder / name) for name in ("python", "kernels"))
    environments = {"now.tif": None, "first.tif": os.environ | {"PYTHONPATH": path}}
    scan, seconds = Path(os.environ["XRAYGRAD_DATA"], "ct/tooth.h5"), []
    for _ in range(4):  # the first compiles the kernels
        runs = (
            command(scan, folder / out, device, "--size=384", environment=environment)
            for out, environment in environments.items()
        )
        seconds.append([run.seconds for run in runs])
    agree(*(tifffile.imread(folder / out) for out in environments), 0.02, "tooth", show=True)
    now, first = np.median(seconds[1:], axis=0)
    report.add("the tooth at --size 384", now, FIRST_RELEASE, first, 3)


def cpu(report, device):
    with tempfile.TemporaryDirectory() as folder, wp.ScopedDevice(device):
        growth(report, device, Path(folder))
        if "XRAYGRAD_DATA" in os.environ:
            tooth(report, device, Path(folder))
        else:
            print("the tooth is left out: set XRAYGRAD_DATA to a folder of real measurements")
