"""Small runs in several slabs, in the current folder."""

import sys
from pathlib import Path

import h5py

from scan_files import write
from xraygrad import ct

COMMAND = [sys.executable, "-c", "import sys, xraygrad._cli as cli; sys.exit(cli.main())"]
SETTINGS = {"slab": 2, "iterations": 12}


def tall_scan(path, rows=12, **storage):
    scan, _ = ct.simulate_scan(32, views=24, rows=rows)
    write(path, data=None, data_white=scan.flat, data_dark=scan.dark)
    with h5py.File(path, "a") as file:
        file.create_dataset("exchange/data", data=scan.counts.astype("u2"), **storage)
    return path


def run(output="out.tif", scan="scan.h5", **changes):
    return ct.reconstruct_to(output, ct.open_scan(scan), **SETTINGS | changes)


def files(output):
    return [
        Path(output).with_suffix(s).read_bytes() for s in (Path(output).suffix, ".png", ".json")
    ]


def records():
    return sorted(Path("out.tif.partial").glob("slab-*.json"))


def interrupt(finished, slabs):
    if finished >= 2 and len(records()) >= 2:
        raise KeyboardInterrupt
