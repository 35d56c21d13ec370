"""Checking the structure of a MATLAB file before SciPy loads it.

SciPy allocates whatever size a file claims, and crashes on a type of data that it does not know.
"""

import math
import struct
import zlib
from collections.abc import Iterator

from xraygrad.ct._scan import ScanError

#: The most bytes that a file may hold, once it is uncompressed.
MOST_BYTES = 2**29
_HEADER, _MOST_DEPTH = 128, 64
#: The format's numbers for the types of data element.
_ARRAY, _COMPRESSED, _NUMBERS_AND_TEXT = 14, 15, {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
#: Its numbers for the classes of array. Others are functions and objects, which have no shape.
_CONTAINERS, _SPARSE, _OF_VALUES = (1, 2, 3), 5, range(4, 16)
_IS_COMPLEX = 0x800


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


def _check_array(contents: memoryview, order: str) -> None:
    """Check an array, whose parts are its flags, its shape, its name and then its values."""
    kinds, parts = zip(*_elements(contents, order), strict=True)
    flags, _ = struct.unpack(f"{order}II", parts[0])
    array_class = flags & 0xFF
    if array_class in _OF_VALUES:
        expected = (6 if array_class == _SPARSE else 4) + bool(flags & _IS_COMPLEX)
        if len(parts) != expected or not set(kinds) <= _NUMBERS_AND_TEXT:
            raise ScanError("it is damaged: an array's values are missing, or of no known type")
    if array_class in (*_CONTAINERS, *_OF_VALUES) and array_class != _SPARSE:
        shape = struct.unpack(f"{order}{len(parts[1]) // 4}I", parts[1])
        if not shape or math.prod(shape) > max(len(contents), 1024):
            raise ScanError(f"an array claims shape {shape}, but has {len(contents)} bytes")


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
            _check_array(contents, order)
            room = _check(contents, order, room, depth + 1)
    return room


def require_sound_structure(contents: bytes) -> None:
    """Refuse a file whose arrays claim more than it holds, or that is too large to load."""
    order = "<" if contents[_HEADER - 2 : _HEADER] == b"IM" else ">"
    _check(memoryview(contents)[_HEADER:], order, MOST_BYTES, 0)
