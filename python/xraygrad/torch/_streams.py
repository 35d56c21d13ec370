"""Running kernels on PyTorch's current stream, in memory that is safe there."""

import functools
import threading
from collections.abc import Mapping

import torch
import warp as wp

from xraygrad._core.launch import Launches
from xraygrad._core.recipe import LoadedRecipe
from xraygrad._core.workspace import Workspace
from xraygrad._util.errors import ContractError
from xraygrad._util.threads import ForkSafeLock
from xraygrad.torch._probes import current_stream_handle
from xraygrad_kernels.runtime.status import STATUS_WORDS


class Stream:
    """One of PyTorch's CUDA streams, or the CPU."""

    def __init__(self, index: int, handle: int) -> None:
        self._device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
        self._warp = None if index < 0 else wp.Stream(wp.get_cuda_device(index), cuda_stream=handle)
        #: It is held while the workspace is in use. The stream then keeps that work in order.
        #: A forked process cannot use CUDA, so only the CPU's lock has to survive a fork.
        self._lock = ForkSafeLock() if index < 0 else threading.RLock()

    @functools.cached_property
    def _workspace(self) -> Workspace:
        """It is made on first use, as a stream that is only ever captured needs none."""
        workspace = Workspace(str(self._device), self._warp)
        if self._warp is not None:
            wp.synchronize_device(self._warp.device)  # It was cleared on Warp's stream.
        return workspace

    def _borrow(self, size: int) -> torch.Tensor:
        """PyTorch reuses this memory only for work that comes later on the same stream."""
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def run(self, launches: Launches, values: Mapping[str, float], capturing: bool) -> None:
        """Queue the kernels. A graph, a CPU thread or a large call gets memory of its own."""
        if self._warp is None or capturing:
            status = torch.zeros(STATUS_WORDS, dtype=torch.int64, device=self._device)
            borrowed = self._borrow(launches.scratch_bytes)
            launches.bind(values, status.data_ptr(), borrowed.data_ptr())
            launches.run(self._warp)
            return
        with self._lock:
            workspace = self._workspace
            scratch = workspace._scratch.ptr
            if launches.scratch_bytes > workspace._scratch.capacity:
                borrowed = self._borrow(launches.scratch_bytes)
                scratch = borrowed.data_ptr()
            launches.bind(values, workspace._status.address, scratch)
            launches.run(self._warp)

    def validate_and_run(
        self, recipe: LoadedRecipe, values: Mapping[str, float], capturing: bool
    ) -> None:
        """Check the tensors' contents, and run the kernels if they pass."""
        if capturing:
            raise ContractError("validation waits for the device, which a CUDA graph cannot")
        with self._lock:
            recipe.validate(values, self._workspace, run=True, fresh=True)


_stream = functools.cache(Stream)


def current_stream(index: int) -> Stream:
    """Return the current stream of the GPU with this index, or for -1 the CPU."""
    return _stream(index, 0 if index < 0 else current_stream_handle(index))
