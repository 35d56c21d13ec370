"""Running a job's tasks on the caller's thread, on a few threads, or on a Dask cluster."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, wait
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

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Submit a task, and watch the workers until it ends."""
        future = self.submit(function, *arguments)
        while not wait([future], timeout=0.5).done:
            self.threads()
        return future.result()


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
    has_own_gpu = "dask_cuda" in sys.modules  # It makes each worker's own GPU its first.
    if device.is_cuda and name in (None, "cuda") and isinstance(number, int) and not has_own_gpu:
        device = wp.get_cuda_device(number % wp.get_cuda_device_count())
    return function(device, *arguments)


class _ThreadCount:
    """Counts a Dask cluster's threads, and says so whenever it comes to have none."""

    def __init__(self, client: Any) -> None:
        self._client, self._had_workers = client, True

    def __call__(self) -> int:
        if self._client.status != "running":
            raise CancelledError
        workers = len(self._client.nthreads())
        if self._had_workers and not workers:
            print("The Dask scheduler has no workers: waiting for one (Ctrl-C stops)", flush=True)
        self._had_workers = workers > 0
        return IN_FLIGHT * workers


def _local_cluster(workers: int) -> Any:
    import distributed

    threads = max(1, cpu_threads() // workers)
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=IN_FLIGHT,
        memory_limit=0,  # slabs are sized to fit
        host="127.0.0.1",
        security=True,  # TLS with a key for this run, so other users of the machine cannot join
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
        env={"XRAYGRAD_NUM_THREADS": os.environ.get("XRAYGRAD_NUM_THREADS", str(threads))},
    )


@contextlib.contextmanager
def _dask(device: str | None, workers: int | None, scheduler: str | None) -> Iterator[Workers]:
    try:
        import dask
        import distributed
    except ImportError:
        raise ScanError("workers and schedulers need Dask: pip install 'xraygrad[dask]'") from None
    with contextlib.ExitStack() as stack:
        cluster: Any = scheduler
        if workers:
            # The web pages, which anyone on the machine could open, are left out.
            pages = {f"distributed.{part}.http.routes": () for part in ("scheduler", "worker")}
            stack.enter_context(dask.config.set(pages))
            cluster = stack.enter_context(_local_cluster(workers))
        try:
            client = distributed.Client(cluster, timeout=_TIMEOUT, set_as_default=False)
        except (OSError, ValueError) as failure:
            raise ScanError(f"no Dask scheduler answers at {scheduler}: {failure}") from None
        stack.enter_context(client)
        executor = client.get_executor(pure=False)
        stack.callback(executor.shutdown, wait=False)
        try:
            yield Workers(executor, device, _ThreadCount(client), workers or 1)
        except distributed.KilledWorker:
            raise ScanError(
                "one slab ended every worker that tried it, perhaps for lack of memory"
            ) from None
        except (CancelledError, distributed.comm.CommClosedError):
            raise ScanError(
                "the Dask scheduler was lost: start one, and run this again to resume"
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
