"""Opening an HDF5 scan, and choosing the reader for its layout."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from xraygrad.ct._io.formats import exchange, nxtomo
from xraygrad.ct._io.formats.reader import ScanReader
from xraygrad.ct._scan import ScanError


def _hdf5_reader(file: Any, entry: str | None) -> ScanReader:
    if entry is None and "exchange" in list(file):
        return exchange.Exchange(file)
    if not (found := nxtomo.entries(file)):
        raise ScanError(
            "there is no dataset exchange/data (Data Exchange), and no entry with an "
            "image_key (NXtomo)"
        )
    chosen = [n for n in found if entry is None or f"{n}/".startswith(f"{entry.strip('/')}/")]
    if len(chosen) != 1:
        raise ScanError(f"choose one of its entries with --entry: {', '.join(found)}")
    return nxtomo.NXtomo(chosen[0], found[chosen[0]])


@contextlib.contextmanager
def open_hdf5_reader(path: Path, entry: str | None) -> Iterator[ScanReader]:
    """Keep the file open while its reader is in use."""
    with h5py.File(path, "r") as file:
        yield _hdf5_reader(file, entry)
