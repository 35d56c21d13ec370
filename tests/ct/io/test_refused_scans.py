"""Faults in arrays, arguments and files that the other tests do not meet."""

import os
import re

import h5py
import numpy as np
import pytest
import tifffile

from scan_files import contents, write, write_nxtomo
from xraygrad import ct
from xraygrad.ct import _memory

pytestmark = pytest.mark.usefixtures("quick_pictures")

COUNTS, FLAT = np.arange(1.0, 33).reshape(4, 2, 4), np.full((2, 4), 40)


def scan(**changes):
    return ct.Scan(**{"counts": COUNTS, "angles": np.arange(4), "flat": FLAT} | changes)


def edited(path, name, values=None, **storage):
    """The file, with a dataset replaced."""
    with h5py.File(path, "a") as file:
        del file[name]
        if isinstance(values, h5py.VirtualLayout):
            file.create_virtual_dataset(name, values)
        elif values is not None or storage:
            file.create_dataset(name, data=values, **storage)
    return path


def from_nowhere():
    layout = h5py.VirtualLayout((24, 3, 32), "u2")
    layout[:] = h5py.VirtualSource(str(write("b.h5")), "gone", (24, 3, 32))
    return ct.open_scan(edited(write("a.h5"), "exchange/data", layout))


def cut_short():
    path = edited(write("a.h5"), "exchange/data", contents()["data"], external=[("raw", 0, 4608)])
    os.truncate("raw", 99)
    return ct.open_scan(path)


def stack(*pages, then=None):
    for page in pages:
        tifffile.imwrite("a.tif", page, append=True, metadata=None)
    opened = ct.open_scan("a.tif", flat=40, angles="0:180")
    os.truncate("a.tif", then)
    return opened.read()


def swollen():
    tifffile.imwrite("a.tif", COUNTS[0], metadata=None)
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[tag].overwrite(9999)
    return ct.open_scan("a.tif")


def vanishing():
    opened = ct.open_scan(write("a.h5"))
    os.truncate("a.h5", 99)
    return opened.read()


def into_a_folder(name, inner=None):
    os.mkdir(name)
    if inner:
        write(f"{name}/{inner}")
    return ct.reconstruct_to("a.tif", scan())


REFUSALS = {
    "counts must hold real numbers": lambda: scan(counts=COUNTS + 1j),
    "counts has shape (2, 4), not": lambda: scan(counts=FLAT),
    "angle 1 is not finite": lambda: scan(angles=[0, np.nan, 2, 3]),
    "flat has shape (4, 2)": lambda: scan(flat=FLAT.T),
    "are flat and dark swapped": lambda: scan(dark=2 * FLAT),
    "pixel_size=0 must be": lambda: scan(pixel_size=0),
    "a cone beam needs pixel_size": lambda: scan(cone=ct.Cone(1, 2)),
    "center_row=nan": lambda: ct.Cone(1, 2, np.nan),
    "method='art'": lambda: ct.reconstruct(scan(), method="art"),
    "takes at least 8 views": lambda: ct.reconstruct(scan(), fit="center"),
    "no slab can take fewer slices": lambda: ct.reconstruct(
        scan(cone=ct.Cone(1, 2), pixel_size=1), size=10**5
    ),
    "a slice with no step": lambda: ct.reconstruct_to("a.tif", scan(), slices=slice(0, 2, 2)),
    "a folder of that name is in the way": lambda: into_a_folder("a.png"),
    "has no readable plan.json": lambda: into_a_folder("a.tif.partial", "mine.h5"),
    "no Dask scheduler answers": lambda: ct.reconstruct_to(
        "a.tif", scan(), scheduler="nonsense://"
    ),
    "no count is above the dark": lambda: ct.reconstruct_to(
        "a.tif", ct.open_scan(write("a.h5", data=np.zeros((24, 3, 32))))
    ),
    "there are 24 views": lambda: ct.open_scan(write("a.h5"), angles=[0, 1]),
    "exchange/theta must hold real numbers": lambda: ct.open_scan(write("a.h5", theta=[b"0"] * 24)),
    "exchange/data_white has shape (32,)": lambda: ct.open_scan(
        write("a.h5", data_white=np.ones(32))
    ),
    "and no entry with an image_key": lambda: ct.open_scan(edited(write("a.h5"), "exchange")),
    "detector/data (the frames)": lambda: ct.open_scan(
        edited(write_nxtomo("a.nx", contents()), "entry/instrument/detector/data")
    ),
    "holds data for 0%": lambda: ct.open_scan(
        edited(write("a.h5"), "exchange/data", shape=(10**4,) * 3, dtype="u2", chunks=(1, 9, 9))
    ),
    "takes its data from gone": from_nowhere,
    "takes its data from raw, which is truncated": cut_short,
    "exchange/data cannot be read": vanishing,
    "claims shape (9999, 9999)": swollen,
    "no TIFF file matches": lambda: ct.open_scan("none_*.tif"),
    "in page 1, but": lambda: stack(COUNTS[0], COUNTS[0].T),
    "is truncated, in frame 3": lambda: stack(*COUNTS, then=1000),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_the_fault_is_named(message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ct.ScanError, match=re.escape(message)):
        REFUSALS[message]()


def test_a_cone_that_no_array_can_hold_is_refused_however_large_the_memory(cpu, monkeypatch):
    monkeypatch.setattr(_memory, "host_memory", lambda: 2**60)
    with pytest.raises(ct.ScanError, match=r"over 2\^31 - 1 elements"):
        ct.reconstruct(scan(cone=ct.Cone(1, 2), pixel_size=1), size=10**5)


def test_a_folder_that_cannot_be_written_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # as root may write anywhere
    with pytest.raises(ct.ScanError, match="is not writable"):
        ct.reconstruct_to(tmp_path / "a.tif", scan())


def test_a_cone_is_held_to_the_gpus_own_memory(cuda):
    with pytest.raises(ct.ScanError, match=f"needs about .* GiB, and {cuda} has"):
        ct.reconstruct(scan(cone=ct.Cone(1, 2), pixel_size=1), size=100_000)
