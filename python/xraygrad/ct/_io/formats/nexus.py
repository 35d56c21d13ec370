"""Finding the entries, the camera and the scanned angle in a NeXus file."""

import re
from collections.abc import Iterator
from typing import Any

import h5py

from xraygrad.ct._io.formats import hdf5
from xraygrad.ct._io.formats.hdf5_access import InUse
from xraygrad.ct._io.formats.hdf5_values import optional
from xraygrad.ct._scan import ScanError

_ANGLE_NAME = re.compile(r"theta|angle|omega|rotation|(?<![a-z])(rot|phi)(?![a-z])", re.IGNORECASE)


def _groups(group: Any) -> Iterator[tuple[str, Any]]:
    return ((name, item) for name in group if isinstance(item := group.get(name), h5py.Group))


def paths(entry: Any, kind: str) -> list[str]:
    """List the entry's groups of a NeXus class, with the one that has the usual name first."""
    homes = [("", entry), *((f"{name}/", group) for name, group in _groups(entry))]
    found = [
        home + name
        for home, parent in homes
        for name, group in _groups(parent)
        if name == kind or hdf5.attribute(group, "NX_class") == f"nx{kind}"
    ]
    return sorted(found, key=lambda path: (path.count("/"), not path.endswith(kind)))


def _key_groups(entry: Any) -> list[str]:
    """List the entry's detectors that have an ``image_key``, or else its first NXdata with one."""

    def keyed(kind: str, depth: int) -> list[str]:
        found = (path for path in paths(entry, kind) if path.count("/") == depth)
        return [path for path in found if "image_key" in list(entry[path])]

    return keyed("detector", 1) or keyed("data", 0)[:1]


def entries(file: Any) -> dict[str, Any]:
    """Find every entry or subentry that has an ``image_key``, each under one name."""
    found: dict[str, Any] = {}
    for name, entry in _groups(file):
        inner = {f"{name}/{part}": group for part, group in _groups(entry) if _key_groups(group)}
        for path, group in (inner or ({name: entry} if _key_groups(entry) else {})).items():
            if group not in found.values():
                found[path] = group
    return found


def camera(entry: Any, name: str, wanted: str) -> str:
    """Choose the group that holds the frames, since a logger may be a detector with keys too.

    ``wanted`` is the path within the entry that the caller gave, or empty.
    """
    detectors = _key_groups(entry)
    choice = f"choose the camera with --entry: {', '.join(f'{name}/{path}' for path in detectors)}"
    if wanted:
        if wanted not in detectors:
            raise ScanError(f"{name}/{wanted} is not a detector with an image_key; {choice}")
        return wanted
    if len(detectors) == 1 or detectors[0].endswith("/detector"):
        return detectors[0]
    cameras: dict[Any, str] = {}
    broken = []
    for path in detectors:
        try:
            found = hdf5.find(entry, f"{path}/data")
        except InUse:
            raise
        except ScanError as fault:
            broken.append(str(fault))
        else:
            if found and found[0].ndim == 3 and min(found[0].shape[1:]) > 1:
                cameras.setdefault(found[0], path)
    if len(cameras) == 1:
        return cameras.popitem()[1]
    raise ScanError("; ".join(broken) if broken and not cameras else choice)


def scanned_angles(entry: Any, frames: Any) -> list[str]:
    """List the angles against which an NXdata group plots a dataset of frames.

    A motor's measured position is preferred to its demand, whose name ends in ``_set``.
    """
    for home in paths(entry, "data"):
        group = entry[home]
        if not any(group.get(name) == frames for name in group):
            continue
        axis = next(iter(hdf5.strings(group.attrs.get("axes", []))), ".").split(":")[0]
        names = list(group) if axis == "." else [axis.removesuffix("_set"), axis]
        found = {name for name in names if _is_angle(group, name, frames.shape[0])}
        return sorted(f"{home}/{name}" for name in found - {f"{name}_set" for name in found})
    return []


def _is_angle(group: Any, name: str, count: int) -> bool:
    if getattr(group.get(name), "shape", None) != (count,) or not (found := optional(group, name)):
        return False
    return (
        found.unit.startswith(("deg", "rad", "°")) if found.unit else bool(_ANGLE_NAME.search(name))
    )
