"""Running a job's tasks on the caller's thread, on a few threads, or on a Dask cluster."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import warp as wp

import xraygrad as xg
from xraygrad._util.threads import cpu_threads
from xraygrad.ct._scan import ScanError, require_whole
from xraygrad.ct._schedule.split import IN_FLIGHT

T = TypeVar("T")
_TIMEOUT = 15  # seconds, for a scheduler to answer


class Workers(NamedTuple):
    """Runs functions whose first argument is a device."""

    executor: Executor
    #: This process's device; or for Dask, the name that each worker resolves for itself.
    device: wp.Device | str | None
    #: Returns the number of tasks that can run at once now.
    threads: Callable[[], int]
    #: The number of processes that share this machine.
    local: int = 1

    @property
    def in_process(self) -> bool:
        return isinstance(self.device, wp.Device)

    def submit(self, function: Callable[..., T], *arguments: Any) -> "Future[T]":
        if self.in_process:
            return self.executor.submit(function, self.device, *arguments)
        # The partial hides the arguments from Dask, which would take their tuples and lists apart.
        return self.executor.submit(functools.partial(_on_worker, self.device, function, arguments))


class _InThisThread(Executor):
    def submit(
        self, function: Callable[..., T], /, *arguments: Any, **keywords: Any
    ) -> "Future[T]":
        future: Future[T] = Future()
        future.set_result(function(*arguments, **keywords))
        return future


def this_thread(device: wp.DeviceLike) -> Workers:
    """Return workers that run each task as it is submitted."""
    return Workers(_InThisThread(), xg.Workspace(device).device, lambda: 1)


def _on_worker(name: Any, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    """Run a task. Numbered workers, as in a local cluster, are given the GPUs in rotation."""
    from distributed import get_worker

    wp.config.log_level = wp.LOG_WARNING
    device, number = xg.Workspace(name).device, get_worker().name
    if device.is_cuda and name in (None, "cuda") and isinstance(number, int):
        device = wp.get_cuda_device(number % wp.get_cuda_device_count())
    return function(device, *arguments)


@contextlib.contextmanager
def _dask(device: str | None, workers: int | None, scheduler: str | None) -> Iterator[Workers]:
    try:
        import distributed
    except ImportError:
        raise ScanError("workers and schedulers need Dask: pip install 'xraygrad[dask]'") from None
    with contextlib.ExitStack() as stack:
        cluster: Any = scheduler
        if workers:
            threads = max(1, cpu_threads() // workers)
            cluster = distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=IN_FLIGHT,
                memory_limit=0,  # slabs are sized to fit
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
                env={"XRAYGRAD_NUM_THREADS": os.environ.get("XRAYGRAD_NUM_THREADS", str(threads))},
            )
            stack.enter_context(cluster)
        try:
            client = distributed.Client(cluster, timeout=_TIMEOUT, set_as_default=False)
        except (OSError, ValueError) as failure:
            raise ScanError(f"no Dask scheduler answers at {scheduler}: {failure}") from None
        stack.enter_context(client)
        executor = client.get_executor(pure=False)
        stack.callback(executor.shutdown, wait=False)
        try:
            yield Workers(
                executor, device, lambda: IN_FLIGHT * len(client.nthreads()), workers or 1
            )
        except distributed.KilledWorker:
            raise ScanError(
                "one slab ended every worker that tried it, perhaps for lack of memory"
            ) from None


@contextlib.contextmanager
def start_workers(
    device: wp.DeviceLike, workers: int | None, scheduler: str | None
) -> Iterator[Workers]:
    """Start threads, or Dask if workers or a scheduler are asked for."""
    require_whole(workers=workers)
    if workers and scheduler:
        raise ScanError("give a number of local workers or a scheduler's address, not both")
    if workers or scheduler:
        with _dask(None if device is None else str(device), workers, scheduler) as started:
            yield started
    else:
        with ThreadPoolExecutor(IN_FLIGHT, thread_name_prefix="xraygrad-slab") as threads:
            yield Workers(threads, xg.Workspace(device).device, lambda: IN_FLIGHT)
