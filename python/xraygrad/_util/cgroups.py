"""The limits that a container, Slurm or systemd sets on this process, by Linux control groups."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of those above it, whose limits all apply."""
    lines = _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        # Version 2 has one tree, and names no controllers. Version 1 has a tree for each.
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (_MOUNT / controllers / level for level in (path, *path.parents))


def _numbers(*paths: Path) -> list[int]:
    """Read the numbers in some files. Return none if a file is absent or sets no limit."""
    with contextlib.suppress(OSError, ValueError):
        numbers = [int(word) for path in paths for word in path.read_text().split()]
        return numbers if min(numbers) > 0 else []
    return []


@functools.cache
def memory_limits() -> list[int]:
    """Return every limit on this process's memory, in bytes."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    return [n for folder in _folders("memory") for name in names for n in _numbers(folder / name)]


@functools.cache
def core_limits() -> list[int]:
    """Return every limit on this process's processor time, as a number of cores."""
    quotas = (
        _numbers(folder / "cpu.max")
        or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        for folder in _folders("cpu")
    )
    return [math.ceil(quota / period) for quota, period in filter(None, quotas)]
