"""How many threads to use, how to share work among them, and a lock that survives a fork."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

from xraygrad._util.cgroups import core_limits
from xraygrad._util.errors import ContractError


def cpu_threads() -> int:
    """Return XRAYGRAD_NUM_THREADS, or else the number of cores that this process may use."""
    if setting := os.environ.get("XRAYGRAD_NUM_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ContractError(f"XRAYGRAD_NUM_THREADS={setting!r} must be a whole number above 0")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *core_limits()])


@cache
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """Each process has a pool of its own, because threads do not survive a fork."""
    return ThreadPoolExecutor(workers, thread_name_prefix="xraygrad")


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """An interruption would free arrays that kernels are writing, or leave the pool locked."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def run_together(tasks: Sequence[Callable[[], object]]) -> None:
    """Run the first task on this thread and the others on the pool, and wait for them all."""
    own, *others = tasks
    pool = _pool(max(cpu_threads() - 1, 1), os.getpid())
    running: list[Future[object]] = []
    with _ctrl_c_deferred():
        try:
            running.extend(pool.submit(task) for task in others)
            own()
        finally:
            wait(running)
    for part in running:
        part.result()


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
