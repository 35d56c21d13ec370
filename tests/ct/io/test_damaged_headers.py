"""Seeded fuzzing: a damaged header is read or refused quickly, and raises nothing else."""

import os
import re
import struct
import time
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.io import savemat

from fuzzing import garbled, scrambled
from scan_files import contents, write_tiffs
from scanner_files import VENDORS, scan
from xraygrad import ct
from xraygrad.ct._io.formats import matlab_structure
from zeiss_files import COUNTS, DEGREES, versa

pytestmark = pytest.mark.usefixtures("cpu")
TRIALS = int(os.environ.get("XRAYGRAD_TEST_STEPS", 60))


def is_read(path, **options):
    """Return whether a scan can be read. What is read must make sense."""
    start = time.process_time()
    try:
        opened = ct.open_scan(path, **options)
        read = opened.read()
    except ct.ScanError as refusal:
        assert "\n" not in str(refusal)  # noqa: PT017
        return False
    finally:
        assert time.process_time() - start < 5
    assert np.isfinite(read.angles).all()
    assert 0 < (read.pixel_size or 1) < np.inf
    assert str(opened).startswith(str(path))
    return True


def fuzz(file, change, path=None, **options):
    assert is_read(path or file, **options)
    original, outcomes = file.read_bytes(), set()
    for seed in range(TRIALS):
        file.write_bytes(change(original, np.random.default_rng(seed)))
        outcomes.add(is_read(path or file, **options))
    assert False in outcomes


def as_text(data, rng):
    return garbled(data.decode(), rng).encode()


def anywhere(data, rng):
    return scrambled(data, len(data), rng)


@pytest.mark.parametrize("suffix", VENDORS)
def test_a_scanners_header(suffix, tmp_path):
    fuzz(scan(tmp_path, suffix), as_text)


@pytest.mark.parametrize("line", ["{1}", "{0},{1:.2f}", "proj_{0}.tif;{1}"])
def test_a_list_of_angles(line, tmp_path):
    views = contents()
    listed = write_tiffs(tmp_path, views, ("proj_{}.tif", "flat.tif")) / "angles.txt"
    listed.write_text("\n".join(line.format(*pair) for pair in enumerate(views["theta"])))
    fuzz(listed, as_text, tmp_path)


def test_a_zeiss_file(tmp_path):
    few = {"ImageInfo/NoOfImages": np.uint32(4), "ImageInfo/Angles": DEGREES[::30]}
    file = versa(tmp_path / "a.txrm", few, COUNTS[:4])
    stored = np.frombuffer(file.read_bytes(), "u4").reshape(-1, 1024)
    # The sectors that are mostly alike hold the header, the tables and the settings.
    is_setting = (stored != 0) & (stored != 2**32 - 1)
    is_setting &= is_setting.mean(axis=1, keepdims=True) < 0.6
    fuzz(file, lambda data, rng: scrambled(data, 4 * np.flatnonzero(is_setting), rng))


def matlab_file(path, **options):
    parameters = {"angles": np.arange(0.0, 180, 45), "pixelSize": 0.2, "distanceUnit": "mm"}
    savemat(path, {"scan": {"sinogram": np.eye(4), "parameters": parameters}}, **options)
    return path


def test_a_matlab_file(tmp_path):
    fuzz(matlab_file(tmp_path / "a.mat"), anywhere)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("which", [0, 1], ids=["the scan", "its parameters"])
def test_a_matlab_struct_that_claims_to_be_huge(compressed, which, tmp_path):
    data = bytearray(matlab_file(path := tmp_path / "a.mat").read_bytes())
    a_structs_shape = re.escape(struct.pack("<6I", 2, 0, 5, 8, 1, 1))
    place = [found.end() for found in re.finditer(a_structs_shape, data)][which]
    struct.pack_into("<2I", data, place - 8, 10**4, 10**4)
    if compressed:
        packed = zlib.compress(data[128:])
        data[128:] = struct.pack("<2I", 15, len(packed)) + packed
    path.write_bytes(data)
    with pytest.raises(ct.ScanError, match=r"claims shape \(10000, 10000\)"):
        ct.open_scan(path)


def test_a_matlab_file_that_inflates_beyond_the_limit(tmp_path, monkeypatch):
    path = matlab_file(tmp_path / "a.mat", do_compression=True)
    assert is_read(path)
    monkeypatch.setattr(matlab_structure, "MOST_BYTES", 200)
    with pytest.raises(ct.ScanError, match="it holds over"):
        ct.open_scan(path)


@pytest.mark.parametrize("storage", [{}, {"imagej": True}, {"ome": True, "compression": "zlib"}])
def test_a_tiff_stack(storage, tmp_path):
    views = np.arange(30, dtype="u2").reshape(5, 1, 6) + np.ones((2, 1), "u2")
    tifffile.imwrite(path := tmp_path / "a.tif", views, photometric="minisblack", **storage)
    fuzz(path, anywhere, flat=99, angles="0:180")


@pytest.mark.parametrize("tag", ["ImageWidth", "ImageLength", "RowsPerStrip"])
def test_a_tiff_with_a_side_of_0(tag, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.ones((5, 8, 8), "u2"), compression="zlib")
    with tifffile.TiffFile(path, mode="r+") as file:
        for page in file.pages:
            page.tags[tag].overwrite(0)
    assert not is_read(path, flat=99, angles="0:180")


@pytest.mark.parametrize("name", ["mask.png", "mask.npy", "mask.tif"])
def test_a_mask(name, tmp_path):
    mask, path = np.eye(3, 32, dtype="u1"), tmp_path / name
    np.save(path, mask) if name == "mask.npy" else Image.fromarray(mask).save(path)
    folder = write_tiffs(tmp_path / "scan", contents(), ("proj.tif", "flat.tif"))
    fuzz(path, anywhere, folder, mask=path)
