"""Writing Zeiss scans, which are OLE files."""

import struct

import numpy as np
import olefile

SECTOR, END, FREE = 4096, 0xFFFFFFFE, 0xFFFFFFFF
VIEWS, FRAME = 102, (32, 64)  # a frame fills a sector, and the views fill two groups
COUNTS = np.random.default_rng(1).integers(100, 900, (VIEWS, *FRAME), "u2")
FLAT = np.random.default_rng(2).uniform(900, 1500, FRAME).astype("f4")
DEGREES = np.linspace(-180, 180, VIEWS, dtype="f4")


def write_ole(path, streams):
    """An OLE file of up to 4 MiB. Each stream is padded to whole sectors."""
    tree, table, body, entries = {}, [0xFFFFFFFD], bytearray(), []
    for name, values in streams.items():
        *groups, leaf = name.split("/")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[leaf] = values.tobytes()

    def store(data):
        start, padded = len(table), data + bytes(-len(data) % SECTOR)
        table.extend([*range(start + 1, start + len(padded) // SECTOR), END])
        body.extend(padded)
        return start, len(padded)

    def add(items, kind=1):
        """Add siblings as a chain, and return the first one's number."""
        if not items:
            return FREE
        (name, node), number = items[0], len(entries)
        entries.append(None)
        if isinstance(node, dict):
            child, place = add(list(node.items())), (END, 0)
        else:
            kind, child, place = 2, FREE, store(node)
        label = name.encode("utf-16-le"), 2 * len(name) + 2, kind, 1
        entries[number] = struct.pack("<64sHBB3I36xIQ", *label, FREE, add(items[1:]), child, *place)
        return number

    add([("Root Entry", tree)], kind=5)
    directory, size = store(b"".join(entries))
    layout = 62, 4, 0xFFFE, 12, 6, size // SECTOR, 1, directory, 0, SECTOR, END, 0, END, 0, 0
    header = olefile.MAGIC + struct.pack("<16x5H6x10I", *layout) + b"\xff" * 432
    sectors = np.array(table, "<u4").tobytes().ljust(SECTOR, b"\xff")
    path.write_bytes(header.ljust(SECTOR, b"\0") + sectors + body)
    return path


def versa(path, changes=None, counts=COUNTS):
    """A cone scan with some streams replaced, or left out where they are None."""
    integers = {"ImageHeight": 32, "ImageWidth": 64, "DataType": 5, "NoOfImages": VIEWS}
    streams = {
        **{f"ImageInfo/{name}": np.uint32(value) for name, value in integers.items()},
        **{f"ImageData{k // 100 + 1}/Image{k + 1}": view for k, view in enumerate(counts)},
        "ImageInfo/XrayGeometry": np.uint32(1),
        "ImageInfo/Angles": DEGREES,
        "ImageInfo/PixelSize": np.float32(25),
        "ImageInfo/StoRADistance": np.full(VIEWS, -20, "f4"),
        "ImageInfo/DtoRADistance": np.full(VIEWS, 60, "f4"),
        "ReferenceData/DataType": np.uint32(10),
        "ReferenceData/Image": FLAT,
    } | (changes or {})
    return write_ole(path, {name: a for name, a in streams.items() if a is not None})
