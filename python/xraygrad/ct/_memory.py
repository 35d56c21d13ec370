"""Refusing work that cannot fit, before any of it is done."""

import os

import warp as wp

from xraygrad.ct._scan import ScanError


def _require(what: str, needed: int, available: int, where: str) -> None:
    if needed > available:
        raise ScanError(
            f"{what} needs about {needed / 2**30:.1f} GiB, and {where} has "
            f"{available / 2**30:.1f} GiB: take fewer slices (--slices A:B)"
        )


def require_host_memory(what: str, needed: int) -> None:
    """Refuse more bytes than the machine has, where the system tells."""
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        _require(what, needed, total, "this machine")


def require_memory(what: str, needed: int, device: wp.Device) -> None:
    """Refuse more bytes than the device has."""
    if device.is_cuda:
        _require(what, needed, device.free_memory, str(device))
    else:
        require_host_memory(what, needed)
