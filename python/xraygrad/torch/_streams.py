"""Running kernels on PyTorch's current stream, in memory that is safe there."""

import functools
import threading
from collections.abc import Mapping

import torch
import warp as wp

from xraygrad._core.launch import Launches
from xraygrad._core.workspace import Workspace
from xraygrad_kernels.runtime.status import STATUS_WORDS

# A tenth of the cost of asking for a Stream object.
_handle = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)


class Stream:
    """One of PyTorch's CUDA streams, or the CPU."""

    def __init__(self, index: int, handle: int) -> None:
        self._device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
        self._warp = None if index < 0 else wp.Stream(wp.get_cuda_device(index), cuda_stream=handle)
        self._workspace: Workspace | None = None
        #: Held while the workspace is in use. The stream then keeps that work in order.
        self.lock = threading.RLock()

    @property
    def workspace(self) -> Workspace:
        """Made on first use, as a stream that is only ever captured needs none."""
        if self._workspace is None:
            self._workspace = Workspace(str(self._device), self._warp)
            if self._warp is not None:
                wp.synchronize_device(self._warp.device)  # it was cleared on Warp's stream
        return self._workspace

    def run(self, launches: Launches, addresses: Mapping[str, int], capturing: bool) -> None:
        """Queue the kernels. A graph, a CPU thread or a large call gets memory of its own."""
        size = launches.scratch_bytes
        if self._warp is not None and not capturing:
            with self.lock:
                workspace = self.workspace
                scratch = workspace._scratch
                if size > scratch.capacity:
                    borrowed = torch.empty(size, dtype=torch.uint8, device=self._device)
                    at = borrowed.data_ptr()
                else:
                    at = scratch.ptr
                launches.run_at(addresses, workspace._status.address, at, self._warp)
            return
        status = torch.zeros(STATUS_WORDS, dtype=torch.int64, device=self._device)
        borrowed = torch.empty(size, dtype=torch.uint8, device=self._device)
        launches.run_at(addresses, status.data_ptr(), borrowed.data_ptr(), self._warp)


_stream = functools.cache(Stream)


def current_stream(index: int) -> Stream:
    """That of the GPU with this index, or for -1 the CPU."""
    return _stream(index, 0 if index < 0 else _handle(index))
