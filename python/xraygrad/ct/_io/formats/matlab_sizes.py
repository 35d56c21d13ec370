"""Checking the sizes that a MATLAB file claims, as SciPy allocates them before it reads."""

import math
import struct
import zlib
from collections.abc import Iterator

from xraygrad.ct._scan import ScanError

#: The most bytes that a file may hold, once it is uncompressed.
MOST_BYTES = 2**29
_HEADER, _MOST_DEPTH = 128, 64
#: The format's numbers for two types of data element, and for the class of sparse arrays.
_ARRAY, _COMPRESSED, _SPARSE = 14, 15, 5


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    """Yield the type and the contents of each data element."""
    while len(data) >= 8:
        kind, size = struct.unpack_from(f"{order}II", data)
        start = 8
        if kind >> 16:  # Up to four bytes are packed into the tag.
            kind, size, start = kind & 0xFFFF, kind >> 16, 4
        if start + size > len(data):
            raise ScanError(f"it is truncated or damaged: a part claims {size} bytes")
        yield kind, data[start : start + size]
        padding = 0 if kind == _COMPRESSED else -(start + size) % 8
        data = data[start + size + padding :]


def _check(data: memoryview, order: str, room: int, depth: int) -> int:
    """Check the arrays among some elements. Return how many more bytes may be uncompressed."""
    if depth > _MOST_DEPTH:
        raise ScanError(f"its structs and cells are nested over {_MOST_DEPTH} deep")
    for kind, contents in _elements(data, order):
        if kind == _COMPRESSED:
            inflated = zlib.decompressobj().decompress(contents, room + 1)
            if len(inflated) > room:
                raise ScanError(f"it holds over {MOST_BYTES >> 20} MiB: save the scan alone")
            room = _check(memoryview(inflated), order, room - len(inflated), depth + 1)
        elif kind == _ARRAY and contents:
            parts = _elements(contents, order)
            flags, sides = (next(parts, (0, b""))[1] for _ in range(2))
            array_class = struct.unpack_from(f"{order}I", flags)[0] & 0xFF
            # Classes beyond 15 are functions and objects, which have no shape in this place.
            if array_class != _SPARSE and array_class <= 15:
                shape = struct.unpack(f"{order}{len(sides) // 4}I", sides)
                if math.prod(shape) > max(len(contents), 1024):
                    raise ScanError(f"an array claims shape {shape}, but has {len(contents)} bytes")
            room = _check(contents, order, room, depth + 1)
    return room


def require_honest_sizes(contents: bytes) -> None:
    """Refuse a file whose arrays claim more than it holds, or that is too large to load."""
    order = "<" if contents[_HEADER - 2 : _HEADER] == b"IM" else ">"
    _check(memoryview(contents)[_HEADER:], order, MOST_BYTES, 0)
