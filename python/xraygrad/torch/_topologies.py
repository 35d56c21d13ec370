"""The topologies of index tensors, each kept for as long as its tensor lives unchanged."""

import weakref
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from xraygrad._ops.restraints.topology import Topology
from xraygrad._util.errors import ContractError
from xraygrad.torch._probes import version_of

#: Compiled code reuses its buffers without telling, so it is watched for this many uses.
_WATCHED_USES = 8
_known: "weakref.WeakKeyDictionary[Any, dict[Hashable, CsrTable]]" = weakref.WeakKeyDictionary()


class CsrTable:
    """An index tensor's topology, with its table in PyTorch's memory."""

    def __init__(
        self, indices: torch.Tensor, n_atoms: int, repeats: bool, version: int | None
    ) -> None:
        self.topology = Topology(
            indices.cpu().numpy(), n_atoms, allow_repeats=repeats, device="cpu"
        )
        self.table = torch.from_numpy(self.topology._table.numpy())
        if indices.is_cuda:
            # This thread may be allocating from a CUDA graph's pool, where nothing can be kept.
            with ThreadPoolExecutor(1) as helper:
                self.table = helper.submit(self.table.to, indices.device).result()
            self.table.record_stream(torch.cuda.current_stream(indices.device))
        self.address: int = self.table.data_ptr()
        self.version, self.uses = version, 0

    def holds(self, indices: torch.Tensor) -> bool:
        """Return whether these are still its indices. This waits for the device."""
        self.uses += 1
        return bool((self.table[: indices.numel()].view(indices.shape) == indices).all())


def _capturing(indices: torch.Tensor) -> bool:
    return bool(indices.is_cuda and torch.cuda.is_current_stream_capturing())


def table_of(indices: torch.Tensor, n_atoms: int, repeats: bool, compiled: bool) -> CsrTable:
    """Return the topology of a tensor. It is built only if the tensor is new or has changed."""
    storage = indices.untyped_storage()
    views = _known.get(storage) or _known.setdefault(storage, {})
    key = (indices.data_ptr(), indices.shape, indices.stride(), indices.dtype, n_atoms, repeats)
    version = version_of(indices)
    found = views.get(key)
    if found is not None and found.version == version:
        doubted = indices.is_cpu or version is None or (compiled and found.uses < _WATCHED_USES)
        if not doubted or _capturing(indices) or found.holds(indices):
            return found
    if _capturing(indices):
        raise ContractError(
            "building a Topology waits for the device, which a CUDA graph cannot: "
            "make the same call, with the same index tensor, once before the capture"
        )
    views[key] = found = CsrTable(indices, n_atoms, repeats, version)
    return found
