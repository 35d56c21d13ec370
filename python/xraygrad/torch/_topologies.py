"""The topologies of index tensors, each kept for as long as its tensor lives unchanged."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch

from xraygrad._errors import ContractError
from xraygrad._topology import Topology

#: Compiled code reuses its buffers without telling, so it is watched for this many uses.
_WATCHED_USES = 8
_known: "weakref.WeakKeyDictionary[Any, dict[Hashable, Inverted]]" = weakref.WeakKeyDictionary()


class Inverted:
    """An index tensor's topology, with its table in PyTorch's memory."""

    def __init__(
        self, indices: torch.Tensor, n_atoms: int, repeats: bool, version: int | None
    ) -> None:
        self.topology = Topology(
            indices.cpu().numpy(), n_atoms, allow_repeats=repeats, device="cpu"
        )
        self.table = torch.from_numpy(self.topology._table.numpy()).to(indices.device)
        self.version, self.uses = version, 0

    def holds(self, indices: torch.Tensor) -> bool:
        """Whether these are still its indices. This waits for the device."""
        self.uses += 1
        return bool((self.table[: indices.numel()].view(indices.shape) == indices).all())


def invert(
    indices: torch.Tensor, n_atoms: int, repeats: bool, compiled: bool, capturing: bool
) -> Inverted:
    """The topology of a tensor, built anew only if the tensor is new or has changed."""
    views = _known.setdefault(indices.untyped_storage(), {})
    key = (indices.data_ptr(), indices.shape, indices.stride(), indices.dtype, n_atoms, repeats)
    version = None if indices.is_inference() else indices._version
    found = views.get(key)
    if found is not None and found.version == version:
        doubted = indices.is_cpu or version is None or (compiled and found.uses < _WATCHED_USES)
        if capturing or not doubted or found.holds(indices):
            return found
    if capturing:
        raise ContractError(
            "building a Topology waits for the device, which a CUDA graph cannot: "
            "make the same call, with the same index tensor, once before the capture"
        )
    views[key] = found = Inverted(indices, n_atoms, repeats, version)
    return found
