"""Choosing the reader for a path's format."""

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path

from xraygrad._util.libraries import require
from xraygrad.ct._io.formats.reader import ScanReader
from xraygrad.ct._scan import ScanError


def _is_hdf5(path: Path) -> bool:
    """Look for HDF5's signature at byte 0, 512, 1024, …, so that reading TIFFs needs no h5py."""
    with path.open("rb") as file:
        start, size = 0, path.stat().st_size
        while start < size:
            file.seek(start)
            if file.read(8) == b"\x89HDF\r\n\x1a\n":
                return True
            start = max(512, 2 * start)
    return False


@contextlib.contextmanager
def open_reader(path: Path, entry: str | None) -> Iterator[ScanReader]:
    """Choose the reader for a path's format, and keep the file open while it is in use."""
    from xraygrad.ct._io.formats import matlab, tiff_folder

    if not path.exists() and not glob.has_magic(str(path)):
        raise ScanError("no such file")
    if not path.is_file() or (tiff_folder.is_tiff(path) and not _is_hdf5(path)):
        yield tiff_folder.TiffScan(path)
    elif matlab.is_matlab(path):
        yield matlab.Matlab(path, entry)
    elif _is_hdf5(path):
        require("h5py", "an HDF5 scan")
        from xraygrad.ct._io.formats.hdf5_choice import open_hdf5_reader

        with open_hdf5_reader(path, entry) as reader:
            yield reader
    else:
        raise ScanError(
            "not an HDF5 file or a TIFF; scans are NXtomo, Data Exchange, TIFF or MATLAB"
        )
