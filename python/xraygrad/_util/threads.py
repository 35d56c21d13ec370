"""How many threads to use, and a lock that survives a fork."""

import os
import threading

from xraygrad._util.errors import ContractError


def cpu_threads() -> int:
    """Return XRAYGRAD_NUM_THREADS, or else the number of cores that this process may use."""
    if setting := os.environ.get("XRAYGRAD_NUM_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ContractError(f"XRAYGRAD_NUM_THREADS={setting!r} must be a whole number above 0")
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ForkSafeLock:
    """A re-entrant lock, which a forked child finds free if another thread held it.

    That thread does not exist in the child, so a plain lock would never be released there.
    Make one only at module level, as it is never freed.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._replace_if_abandoned)

    def _replace_if_abandoned(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
