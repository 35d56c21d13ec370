"""Running a recipe's steps: on the workspace's CUDA stream, or on a pool of CPU threads."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import warp as wp

from xraygrad._core.arguments import MAX_SIZE, Array
from xraygrad._core.recipe import Arrays, Scratch, Step
from xraygrad._core.workspace import StatusBlock, Workspace
from xraygrad._util.errors import ContractError
from xraygrad._util.threads import cpu_threads

#: Warp's code generator and module loader serve one thread at a time.
compiling = threading.RLock()
#: Less work than this is not worth waking another thread for.
_WORK_PER_THREAD = 2**16


@cache
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """One pool a process, because threads do not survive a fork."""
    return ThreadPoolExecutor(workers, thread_name_prefix="xraygrad")


class _Launcher:
    """A step with its kernel loaded and its argument block filled in, apart from addresses."""

    def __init__(self, step: Step, device: wp.Device) -> None:
        if step.items > MAX_SIZE:
            raise ContractError(
                f"this call needs {step.items} threads, over 2^31 - 1: work in parts"
            )
        self._step, self._device = step, device
        self.block = step.kernel.arguments.ctype(items=step.items)
        self.arrays = [(f, v) for f, v in step.fields.items() if isinstance(v, str)]
        self.scratch = [(f, v) for f, v in step.fields.items() if isinstance(v, Scratch)]
        for field, value in step.fields.items():
            if not isinstance(value, str | Scratch):
                setattr(self.block, field, value)
        # Whole blocks on CUDA, as every thread of a block takes part in its sums.
        size = step.block_dim if device.is_cuda else 1
        self.launch = self._record(self.block, -(-step.items // size) * size)
        self._parts: dict[int, list[tuple[int, Any, wp.Launch]]] = {}

    def _record(self, block: Any, items: int) -> wp.Launch:
        size = self._step.block_dim if self._device.is_cuda else 1
        with compiling:
            launch = wp.Launch(self._step.kernel.function, self._device, block_dim=size)
        launch.set_dim(items)
        launch.set_param_at_index_from_ctype(0, block)
        return launch

    def run_on_cpu(self) -> None:
        """Share the items among threads. An item's result does not depend on who computes it."""
        items, available = self._step.items, cpu_threads()
        threads = min(available, items, self._step.work // _WORK_PER_THREAD)
        if threads <= 1:
            self.launch.launch()
            return
        if threads not in self._parts:
            edges = [items * k // threads for k in range(threads + 1)]
            blocks = [type(self.block)() for _ in range(threads)]
            self._parts[threads] = [
                (first, block, self._record(block, stop - first))
                for first, stop, block in zip(edges, edges[1:], blocks, strict=False)
            ]
        for first, block, _ in self._parts[threads]:
            memoryview(block).cast("B")[:] = bytes(self.block)
            block.first = first
        own, *others = (launch for _, _, launch in self._parts[threads])
        pool = _pool(available - 1, os.getpid())
        running: list[Future[None]] = []
        with _ctrl_c_deferred():
            try:
                running.extend(pool.submit(launch.launch) for launch in others)
                own.launch()
            finally:
                wait(running)
        for part in running:
            part.result()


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


class Launches:
    """Steps made ready for one workspace. Bind them to arrays, then run them."""

    def __init__(self, steps: Sequence[Step], workspace: Workspace) -> None:
        self._workspace, self._stream = workspace, workspace.stream
        self._launchers = [_Launcher(step, workspace.device) for step in steps if step.items]
        ends = (s.start + s.size for launcher in self._launchers for _, s in launcher.scratch)
        self.scratch_bytes = max(ends, default=0)

    def bind(self, arrays: Arrays, status: StatusBlock) -> Array:
        """Fill in the addresses. Returns the scratch, which must outlive the runs."""
        scratch = self._workspace._reserve(self.scratch_bytes)
        self._status = status
        self._fill({name: array.ptr for name, array in arrays.items()}, status.address, scratch.ptr)
        return scratch

    def _fill(self, addresses: Mapping[str, int | None], status: int, scratch: int) -> None:
        for launcher in self._launchers:
            block = launcher.block
            block.status = status
            for field, name in launcher.arrays:
                setattr(block, field, addresses[name] or 0)
            for field, stretch in launcher.scratch:
                setattr(block, field, scratch + stretch.start)

    def assign(self, numbers: Mapping[str, float]) -> None:
        """Give new values to scalars of the first step."""
        for field, value in numbers.items():
            setattr(self._launchers[0].block, field, value)

    def run(self) -> None:
        """Queue the steps on CUDA, or run them on the CPU."""
        if self._stream is None:
            self._status.reset_arrivals()
        self._run_on(self._stream)

    def _run_on(self, stream: wp.Stream | None) -> None:
        for launcher in self._launchers:
            if stream is None:
                launcher.run_on_cpu()
            else:
                launcher.launch.launch(stream)

    def run_at(
        self,
        addresses: Mapping[str, int | None],
        status: int,
        scratch: int,
        stream: wp.Stream | None,
    ) -> None:
        """Run in memory and on a stream that another library owns."""
        self._fill(addresses, status, scratch)
        self._run_on(stream)

    def __call__(self, arrays: Arrays, status: StatusBlock) -> None:
        """Bind and run."""
        scratch = self.bind(arrays, status)
        if self.scratch_bytes:
            self._workspace._keep_if_captured([scratch])
        self.run()
