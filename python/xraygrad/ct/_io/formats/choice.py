"""Choosing the reader for a path's format."""

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from xraygrad._util.libraries import require
from xraygrad.ct._io.formats.reader import ScanReader
from xraygrad.ct._scan import ScanError

if TYPE_CHECKING:
    from xraygrad.ct._io.formats.scanner_folder import GivenAngles

#: The suffixes of files that hold a whole scan.
_WHOLE_SCANS = (".nxs", ".nx", ".h5", ".hdf5", ".hdf", ".txrm", ".mat")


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


def _is_scan(path: Path) -> bool:
    """Tell a scan from the results, and Zeiss's record of the drift, that lie beside it."""
    from xraygrad.ct._io.volume_file import HDF5, is_our_volume

    name = path.name.lower()
    if not name.endswith(_WHOLE_SCANS) or name.startswith(".") or name.endswith("_drift.txrm"):
        return False
    with contextlib.suppress(OSError, KeyError):
        return not (name.endswith(HDF5) and is_our_volume(path))
    return True


def _folder_reader(folder: Path, angles: "GivenAngles") -> ScanReader:
    """Read a folder of images by its scanner's header. Given the angles, it can do without."""
    from xraygrad.ct._io.formats.scanner_folder import ScannerFolder, find_headers
    from xraygrad.ct._io.formats.tiff_folder import TiffScan, angle_lists

    if not (headers := find_headers(folder)):
        return TiffScan(folder)
    try:
        return ScannerFolder(folder, headers, angles)
    except ScanError as refusal:
        if angles is None and not angle_lists(folder, headers[0].path.stem):
            raise
        reader = TiffScan(folder)
        reader.notes.append(f"the scanner's header is not used, as {refusal}")
        return reader


@contextlib.contextmanager
def _file_reader(path: Path, entry: str | None, angles: "GivenAngles") -> Iterator[ScanReader]:
    from xraygrad.ct._io.formats import matlab, png, scanner_folder, tiff_folder

    if (tiff_folder.is_tiff(path) or png.is_png(path)) and not _is_hdf5(path):
        yield tiff_folder.TiffScan(path)
    elif matlab.is_matlab(path):
        yield matlab.Matlab(path, entry)
    elif _is_hdf5(path):
        require("h5py", "an HDF5 scan")
        from xraygrad.ct._io.formats.hdf5_choice import open_hdf5_reader

        with open_hdf5_reader(path, entry) as reader:
            yield reader
    elif path.suffix.lower() in (".txrm", ".xrm", ".txm"):
        from xraygrad.ct._io.formats.zeiss import Zeiss

        yield Zeiss(path)
    elif headers := scanner_folder.find_headers(path):
        yield scanner_folder.ScannerFolder(path, headers, angles)
    else:
        raise ScanError(
            "not an HDF5 file or a TIFF; scans are NXtomo, Data Exchange, TIFF, PNG or MATLAB, or "
            "a scanner's .xtekct (Nikon), .log (SkyScan), .pca (Waygate) or .txrm (Zeiss)"
        )


@contextlib.contextmanager
def open_reader(
    path: Path, entry: str | None, angles: "GivenAngles" = None
) -> Iterator[ScanReader]:
    """Choose the reader for a path's format, and keep the file open while it is in use.

    ``angles`` are the caller's, if any. They decide whether a scanner's closing view is kept.
    """
    from xraygrad.ct._io.formats.tiff_folder import NoImages, TiffScan
    from xraygrad.ct._io.scan_file import blaming

    if path.is_file():
        with _file_reader(path, entry, angles) as reader:
            yield reader
        return
    if not path.exists() and not glob.has_magic(str(path)):
        raise ScanError("no such file")
    try:
        reader = _folder_reader(path, angles) if path.is_dir() else TiffScan(path)
    except NoImages as lack:
        scans = sorted(filter(_is_scan, filter(Path.is_file, path.iterdir())))
        if len(scans) != 1:
            names = ", ".join(scan.name for scan in scans)
            raise ScanError(f"{lack}: give one of {names}" if scans else str(lack)) from None
    else:
        yield reader
        return
    with blaming(scans[0].name), _file_reader(scans[0], entry, angles) as reader:
        reader.files.add(scans[0])
        reader.notes.append(f"the scan is {scans[0].name}")
        yield reader
