"""Opening an HDF5 scan, and choosing the reader for its layout."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xraygrad.ct._io.formats import exchange, hdf5_access, nexus, nxtomo
from xraygrad.ct._io.formats.reader import ScanReader
from xraygrad.ct._scan import ScanError


def _within(path: str, group: str) -> bool:
    return f"{path}/".startswith(f"{group}/")


def _hdf5_reader(file: Any, entry: str | None) -> ScanReader:
    if entry is None and "exchange" in list(file):
        return exchange.Exchange(file, "exchange")
    keyed = nexus.entries(file)
    if not (names := list(dict.fromkeys([*keyed, *exchange.entries(file)]))):
        raise ScanError(
            "there is no dataset exchange/data (Data Exchange), and no entry with an image_key "
            "(NXtomo): if this is a detector's own file, give the NeXus file that links to it"
        )
    if entry is None:
        wanted, chosen = "", list(keyed) or names
    else:
        wanted = entry.strip("/")
        chosen = [n for n in names if _within(n, wanted) or (n in keyed and _within(wanted, n))]
    if len(chosen) != 1:
        absent = "" if chosen else f"there is no scan in {entry}; "
        raise ScanError(f"{absent}choose one of its entries with --entry: {', '.join(names)}")
    if (name := chosen[0]) not in keyed:
        return exchange.Exchange(file, name)
    detector = nexus.camera(keyed[name], name, wanted[len(name) + 1 :])
    return nxtomo.NXtomo(name, keyed[name], detector)


@contextlib.contextmanager
def open_hdf5_reader(path: Path, entry: str | None) -> Iterator[ScanReader]:
    """Keep the file open while its reader is in use."""
    file, reader = hdf5_access.open_for(path, lambda file: _hdf5_reader(file, entry))
    with file:
        yield reader
