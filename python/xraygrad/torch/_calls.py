"""Running a call on tensors: it is checked once for tensors like these, and then launched."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
import warp as wp
from torch import Tensor

from xraygrad._bridge.bridge import UNREAD_SHAPE, Bridge, array_type, result_shape
from xraygrad._core.arguments import ArrayType
from xraygrad._core.bound_call import REMEMBERED
from xraygrad._core.launch import compiling
from xraygrad._core.operator import Output, seed_name
from xraygrad._core.recipe import LoadedRecipe
from xraygrad._core.workspace import Workspace
from xraygrad._ops.restraints.topology import Topology
from xraygrad._util.errors import ContractError
from xraygrad.torch._form import encode
from xraygrad.torch._streams import current_stream
from xraygrad.torch._topologies import CsrTable, table_of

_calls: dict[Hashable, "TensorCall"] = {}
#: The owners of memory that CUDA graphs hold the addresses of.
_captured: set[object] = set()


def type_of(name: str, tensor: Tensor, shape: Sequence[int]) -> ArrayType:
    """Return the type of a tensor that has this shape."""
    return array_type(name, shape, str(tensor.dtype).removeprefix("torch."))


def dtype_of(output: Output) -> torch.dtype:
    """Return PyTorch's name for an output's dtype."""
    return getattr(torch, output.dtype.__name__)


@functools.cache
def _workspace(device: torch.device) -> Workspace:
    """Return a workspace for loading recipes. They run on PyTorch's streams, not on this one."""
    if device.type not in ("cpu", "cuda"):
        raise ContractError(f"the tensors are on {device}: move them to the CPU or to CUDA")
    return Workspace("cpu" if device.type == "cpu" else str(device))


def _common_device(arguments: Mapping[str, Any]) -> torch.device:
    placed = [(k, v) for k, v in arguments.items() if isinstance(v, Tensor | Topology)]
    first, tensor = next(pair for pair in placed if isinstance(pair[1], Tensor))
    for name, other in placed:
        if str(other.device) != str(tensor.device):
            raise ContractError(
                f"{name} is on {other.device}, but {first} is on {tensor.device}: move it there"
            )
    return tensor.device


class TensorCall:
    """A call, checked and loaded for tensors like its own.

    Args:
        bridge: The operator.
        call: The arguments.
        table: The topology of the tensor of indices, if there is one.
    """

    def __init__(self, bridge: Bridge, call: Mapping[str, Any], table: CsrTable | None) -> None:
        encode(call)  # This refuses what a compiled call could not take either.
        self._device, self._validate = _common_device(call), call["validate"]
        self._gpu = -1 if self._device.type == "cpu" else self._device.index
        self._indices = bridge.operator.topology_input
        tensors = {name: value for name, value in call.items() if isinstance(value, Tensor)}
        described = {
            **call,
            **{k: type_of(k, tensor, tensor.shape) for k, tensor in tensors.items()},
        }
        if table is not None:
            del tensors[self._indices]
            described[self._indices] = table.topology
        workspace = _workspace(self._device)
        recipe = bridge.recipe(described, workspace)
        self._loaded = LoadedRecipe(recipe, workspace)
        self._fixed_addresses: dict[str, Any] = dict(self._loaded.constant_addresses)
        if self._fixed_addresses and self._gpu >= 0:
            wp.synchronize_device(workspace.device)  # They were uploaded on Warp's stream.
        if isinstance(topology := call.get(self._indices), Topology):
            self._fixed_addresses[self._indices] = topology._table.ptr or 0
        self._tensors, self._numbers = list(tensors), list(recipe.operator.numbers)
        shapes = {bridge.operator.linear_in: call.get(UNREAD_SHAPE, ())}
        shapes |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self._results = [
            (k, result_shape(y, shapes), dtype_of(y)) for k, y in recipe.writes.items()
        ]
        self.result_names, self.seed_names = list(recipe.writes), [*map(seed_name, recipe.writes)]
        #: This call's VJP and the order of its results, for each set of gradients that is wanted.
        self.vjps: dict[Hashable, tuple[TensorCall, list[str]]] = {}

    def __call__(self, call: Mapping[str, Any], table: CsrTable | None) -> dict[str, Tensor]:
        """Run on PyTorch's current stream, and return the results by name."""
        values, results, copies = self._fixed_addresses.copy(), {}, []
        for name in self._tensors:
            copies.append(tensor := call[name].contiguous())
            values[name] = tensor.data_ptr()
        for name, shape, dtype in self._results:
            results[name] = result = torch.empty(shape, dtype=dtype, device=self._device)
            values[name] = result.data_ptr()
        if table is not None:
            values[self._indices] = table.address
        stream = current_stream(self._gpu)
        capturing = self._gpu >= 0 and torch.cuda.is_current_stream_capturing()
        if capturing:
            _captured.update((self, table))
        try:
            if self._numbers:
                numbers = {name: call[name] for name in self._numbers}
                if numbers != self._loaded.checked_numbers:
                    self._loaded.check_numbers(numbers)
                values.update(numbers)
            if self._validate:
                stream.validate_and_run(self._loaded, values, capturing)
            else:
                stream.run(self._loaded.launches(), values, capturing)
        except ContractError as refusal:
            raise self._loaded.recipe.definition.as_own_error(refusal) from None
        return results


def prepare(bridge: Bridge, call: Mapping[str, Any]) -> tuple[TensorCall, CsrTable | None]:
    """Return what runs a call, and the topology of its tensor of indices if it has one."""
    table, operator, numbers = None, bridge.operator, bridge.forward.numbers
    if operator.topology_input and isinstance(indices := call.get(operator.topology_input), Tensor):
        positions = call[bridge.arguments[0]]
        if positions.ndim > 1 and not indices.is_floating_point():
            repeats, compiled = operator.allows_repeats(call), call.get("compiled", False)
            table = table_of(indices, positions.shape[-2], repeats, compiled)
    kinds: list[Any] = [bridge, table and table.topology._look]
    for name, value in call.items():
        if isinstance(value, Tensor):
            kinds.append((name, value.shape, value.dtype, value.device))
        elif name in numbers and (type(value) is float or isinstance(value, Real)):
            kinds.append((name, type(value)))
        else:
            kinds.append((name, type(value), value))
    key = tuple(kinds)
    try:
        prepared = _calls.get(key)
    except TypeError:  # An argument is unhashable, and is about to be refused by name.
        prepared = None
    if prepared is None:
        prepared = TensorCall(bridge, call, table)
        with compiling:
            if len(_calls) >= REMEMBERED:
                del _calls[next(iter(_calls))]
            _calls[key] = prepared
    return prepared, table
