"""Whole reconstructions, from file to file: how they grow with the scan, and a large one."""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import tifffile
import torch
import warp as wp

import xraygrad as xg
from xraygrad import ct

PHOTONS = 5000.0


def simulate(path, views, rows, columns, device, **storage):
    """Write a scan with 2% gain errors and 5% drift. Returns the true slice at each row."""
    where, rng = wp.device_to_torch(device), np.random.default_rng(0)
    small = torch.from_numpy(ct.simulate_scan(min(columns, 256), views=1, rows=1)[1])
    image = torch.nn.functional.interpolate(small[None], (columns, columns), mode="bilinear")[0]
    image *= small.shape[-1] / columns
    angles = np.linspace(0, np.pi, views, endpoint=False)
    geometry = xg.ParallelBeam(angles, columns, center=0.51 * columns)
    depth = torch.from_numpy(xg.project(wp.array(image.numpy(), device=device), geometry).numpy())
    density = 1 + 0.2 * np.sin(np.arange(rows) / 20)
    beam = torch.tensor(PHOTONS * rng.normal(1, 0.02, (rows, columns)), device=where)
    scale, generator = torch.tensor(density, device=where), torch.Generator(where).manual_seed(0)
    with h5py.File(path, "w") as file:
        file["exchange/theta"] = np.degrees(angles)
        file["exchange/data_white"] = np.full((rows, columns), PHOTONS)
        data = file.create_dataset("exchange/data", (views, rows, columns), "u2", **storage)
        for view, drift in enumerate(np.linspace(1.05, 0.95, views)):
            rate = drift * beam * torch.exp(-scale[:, None] * depth[view].to(where))
            data[view] = torch.poisson(rate, generator).short().cpu().numpy().view("u2")
    return lambda row: density[row] * image[0].numpy()


def command(*arguments):
    """Seconds, and peak resident MiB as the command itself sees it."""
    program = (
        "import sys, xraygrad._cli as cli; status = cli.main();"
        "print(*(line for line in open('/proc/self/status') if 'VmHWM' in line)); sys.exit(status)"
    )
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)], capture_output=True, check=True
    )
    return time.perf_counter() - start, int(done.stdout.split()[-2]) / 1024


def cpu(report, device):
    """Frames are compressed whole, the layout that suits slabs least."""
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        scan, out = Path(folder, "scan.h5"), Path(folder, "out.tif")
        for rows in (24, 96, 960):  # the first compiles the kernels
            simulate(scan, 90, rows, 128, device, chunks=(1, rows, 128), compression="gzip")
            options = ("--slab=24", "--iterations=10", f"--device={device}")
            runs.append(command("reconstruct", scan, "-o", out, *options))
    (short, small), (long, large) = runs[1:]
    report.add("960 slices in 40 slabs", long, "11 × 96 slices", 11 * short, 1)
    verdict = "met" if large <= 1.2 * small else "MISSED"
    print(f"peak memory {small:.0f} and {large:.0f} MiB, target 20% more at most: {verdict}")


def cuda(report, device, shape=(1500, 256, 2048)):
    """This takes several minutes, so it says how far it is."""
    told = set()

    def tell(finished, slabs):
        if (quarter := int(4 * finished)) not in told:
            told.add(quarter)
            print(
                f"{finished:.2f} of {slabs} slabs at {time.perf_counter() - start:.0f} s",
                flush=True,
            )

    with tempfile.TemporaryDirectory() as folder:
        scan, out = Path(folder, "scan.h5"), Path(folder, "out.tif")
        simulate(scan, 90, 32, 256, device)
        ct.reconstruct_to(out, ct.open_scan(scan), device=device)  # compiles the kernels
        truth = simulate(scan, *shape, device)
        torch.cuda.empty_cache()
        wp.timing_begin(wp.TIMING_KERNEL)
        start = time.perf_counter()
        result = ct.reconstruct_to(out, ct.open_scan(scan), device=device, progress=tell)
        seconds, kernels = time.perf_counter() - start, Counter()
        for launch in wp.timing_end():
            kernels[launch.name.split()[-1].split("_")[0]] += launch.elapsed / 1000
        report.add(f"reconstruction to {result['shape']}", seconds, "its kernels", kernels.total())
        print(f"slabs {result['slabs']}, at most {result['iterations']} iterations; seconds in")
        print(", ".join(f"{name} {spent:.1f}" for name, spent in kernels.most_common(6)))
        with tifffile.TiffFile(out) as file:
            errors = [
                np.linalg.norm(file.pages[row].asarray() - truth(row)) / np.linalg.norm(truth(row))
                for start, stop in result["slabs"]
                for row in (start, stop - 1)
            ]
            print(f"BigTIFF: {file.is_bigtiff}; slabs' ends are {max(errors):.1%} from the truth")
        if not max(errors) < 0.15:
            raise SystemExit("the large reconstruction is wrong")
