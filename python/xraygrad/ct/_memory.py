"""Finding how much memory there is, and refusing at the start work that cannot fit."""

import os
import sys

from xraygrad._util.cgroups import memory_limits
from xraygrad.ct._scan import ScanError


def host_memory() -> int:
    """Return the machine's memory in bytes, or any lower limit on this process or its job."""
    limits = [sys.maxsize, *memory_limits()]
    if sys.platform != "win32":
        import resource

        limits += [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
        limits += [resource.getrlimit(resource.RLIMIT_AS)[0]]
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
