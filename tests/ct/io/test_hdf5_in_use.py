"""HDF5 files that are still open, and virtual datasets that may still grow."""

import contextlib
import subprocess
import sys

import h5py
import numpy as np
import pytest

from scan_files import assert_holds, contents, write
from xraygrad import ct

SCAN = contents()
SHAPE = SCAN["data"].shape
HOLD = """
import sys, h5py
file = h5py.File(sys.argv[1], "a", libver=sys.argv[2])
if sys.argv[3] == "swmr":
    file.swmr_mode = True
print(flush=True)
sys.stdin.read()
file.close()
"""


@contextlib.contextmanager
def held_by_another_process(path, libver, how):
    command = [sys.executable, "-c", HOLD, path, libver, how]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline()
        yield


def scan_in(folder, layout, libver="earliest"):
    """Write a scan, and return its path and that of the file which holds its views."""
    path = folder / "scan.h5"
    holder = path if layout == "one file" else folder / "camera.h5"
    with h5py.File(holder, "w", libver=libver) as file:
        file.create_dataset("exchange/data", data=SCAN["data"], maxshape=(None, *SHAPE[1:]))
    with h5py.File(path, "a", libver=libver) as file:
        file.update({f"exchange/{name}": SCAN[name] for name in SCAN.keys() - {"data"}})
        if layout == "link":
            file["exchange/data"] = h5py.ExternalLink(holder.name, "exchange/data")
        elif layout != "one file":
            views = slice(0, h5py.h5s.UNLIMITED if layout == "unlimited" else SHAPE[0])
            sizes = {"shape": SHAPE, "maxshape": (None, *SHAPE[1:])}
            virtual = h5py.VirtualLayout(dtype="u2", **sizes)
            virtual[views] = h5py.VirtualSource(holder.name, "exchange/data", **sizes)[views]
            file.create_virtual_dataset("exchange/data", virtual)
    return path, holder


LAYOUTS = pytest.mark.parametrize("layout", ["one file", "link", "virtual", "unlimited"])


@LAYOUTS
@pytest.mark.parametrize(("libver", "how"), [("latest", "swmr"), ("earliest", "plain")])
def test_a_file_that_another_process_is_writing(tmp_path, layout, libver, how):
    path, holder = scan_in(tmp_path, layout, libver)
    earlier = ct.open_scan(path)
    with held_by_another_process(holder, libver, how):
        assert_holds(earlier, SCAN)
        assert_holds(meanwhile := ct.open_scan(path), SCAN)
    assert_holds(meanwhile, SCAN)


@LAYOUTS
@pytest.mark.parametrize(
    "options",
    [{"mode": "r"}, {"mode": "a"}, {"locking": False}, {"locking": True}, {"swmr": True}],
    ids=str,
)
def test_a_file_that_this_process_holds_is_read_and_stays_open(tmp_path, layout, options):
    path, holder = scan_in(tmp_path, layout, "latest")
    with h5py.File(holder, **options) as file:
        assert_holds(ct.open_scan(path), SCAN)
        assert np.array_equal(file["exchange/data"], SCAN["data"])


@LAYOUTS
def test_a_file_that_hdf5_shares_with_no_reader_is_not_called_damaged(tmp_path, layout):
    path, holder = scan_in(tmp_path, layout, "latest")
    with (
        held_by_another_process(holder, "latest", "plain"),
        pytest.raises(ct.ScanError, match="is open for writing elsewhere: close it there"),
    ):
        ct.open_scan(path)


def test_an_unlimited_mapping_names_its_missing_source(tmp_path):
    path, holder = scan_in(tmp_path, "unlimited")
    holder.unlink()
    with pytest.raises(ct.ScanError, match=r"takes its data from camera\.h5, which is not there"):
        ct.open_scan(path)


def test_an_unlimited_mapping_over_numbered_files(tmp_path):
    parts = {tmp_path / f"5%_{k}.h5": part for k, part in enumerate(np.split(SCAN["data"], 4))}
    for name, part in parts.items():
        with h5py.File(name, "w") as file:
            file["frames"] = part
    block, endless = (6, *SHAPE[1:]), h5py.h5s.UNLIMITED
    space = h5py.h5s.create_simple((0, *SHAPE[1:]), (endless, *SHAPE[1:]))
    space.select_hyperslab((0, 0, 0), (endless, 1, 1), (6, 1, 1), block)
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_virtual(space, b"5%%_%b.h5", b"frames", h5py.h5s.create_simple(block))
    with h5py.File(path := write(tmp_path / "scan.h5", data=None), "a") as file:
        h5py.h5d.create(file["exchange"].id, b"data", h5py.h5t.NATIVE_UINT16, space, settings)
    assert_holds(opened := ct.open_scan(path), SCAN)
    assert opened._files == {path, *parts}
