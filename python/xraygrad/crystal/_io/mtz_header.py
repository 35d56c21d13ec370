"""Checks an MTZ file's header against the file's size, since gemmi allocates what it claims.

References:
    The MTZ format, https://www.ccp4.ac.uk/html/mtzformat.html
"""

import itertools
import re
from collections.abc import Iterator
from typing import Literal

from xraygrad.crystal._files import CrystalError

DAMAGED = "the MTZ file is truncated or damaged"
UNMERGED = "the data are unmerged: scale and merge them first"
#: In bytes: the length of a header record, and of the file's preamble.
_RECORD = 80
#: In bytes: the 185 numbers of a batch's header.
_BATCH = 740
#: The most that a record may count, and what it counts.
_LIMITS = {
    "NCOL": (10_000, "columns"),
    "NDIF": (10_000, "datasets"),
    "SYMI": (1_000, "symmetry operations"),
}


def _header_start(contents: bytes) -> int:
    """Return the header's place in bytes. The file gives it in 4-byte words, counted from 1."""
    if len(contents) < _RECORD:
        raise CrystalError(DAMAGED)
    order: Literal["big", "little"] = "big" if contents[9] >> 4 == 1 else "little"
    word = int.from_bytes(contents[4:8], order, signed=True)
    if word == -1:  # the number is too large for 32 bits
        word = int.from_bytes(contents[12:20], order, signed=True)
    if not _RECORD <= 4 * (word - 1) < len(contents):
        raise CrystalError(f"{DAMAGED}: its header is not where it claims")
    return 4 * (word - 1)


def records(contents: bytes) -> Iterator[str]:
    """Yield the header's records, with the history that follows their END."""
    for start in range(_header_start(contents), len(contents) - _RECORD + 1, _RECORD):
        yield contents[start : start + _RECORD].decode("latin-1").rstrip()


def _counts(record: str) -> list[int]:
    """Return a record's first three numbers, with 0 for any that it lacks."""
    return [*map(int, re.findall(r"[-+]?\d+", record)), 0, 0, 0][:3]


def check_header(contents: bytes) -> None:
    """Refuse a file that is cut short, is unmerged, or claims more than it can hold."""
    header = map(str.upper, itertools.islice(records(contents), 100_000))
    for record in header:
        if record.startswith("END"):
            return
        if record[:4] not in _LIMITS:
            continue
        (limit, things), (count, rows, batches) = _LIMITS[record[:4]], _counts(record)
        if not 0 <= count <= limit:
            raise CrystalError(f"{DAMAGED}: it claims {count} {things}, and the limit is {limit}")
        if record.startswith("NCOL"):
            if not 0 <= 4 * max(count, 1) * rows <= _header_start(contents) - _RECORD:
                raise CrystalError(f"{DAMAGED}: it is too short for the {rows} rows that it claims")
            if not 0 <= _BATCH * batches <= len(contents):
                raise CrystalError(
                    f"{DAMAGED}: it is too short for the {batches} batches that it claims"
                )
            if batches:
                raise CrystalError(UNMERGED)
    raise CrystalError(DAMAGED)
