"""Finding how much memory there is, and refusing at the start work that cannot fit."""

import contextlib
import os
import sys
from pathlib import Path

from xraygrad.ct._scan import ScanError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> int:
    """Return the machine's memory in bytes, or any lower limit on its container or this process."""
    limits = [sys.maxsize]
    if sys.platform != "win32":
        import resource

        limits += [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
        limits += [resource.getrlimit(resource.RLIMIT_AS)[0]]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def require_memory(what: str, needed: int, available: int, where: str, remedy: str) -> None:
    """Refuse work that needs more bytes than are available."""
    if needed > available:
        raise ScanError(
            f"{what} needs about {needed / 2**30:.1f} GiB, and {where} has "
            f"{available / 2**30:.1f} GiB: {remedy}"
        )


def require_host_memory(what: str, needed: int, remedy: str) -> None:
    require_memory(what, needed, host_memory(), "this machine", remedy)
