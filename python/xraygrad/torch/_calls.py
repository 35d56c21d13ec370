"""What the custom ops do: check a call once for tensors like these, and then run its recipe."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import warp as wp

from xraygrad._bridge import Bridge, array_type, result_shape
from xraygrad._core.arguments import ArrayType
from xraygrad._core.bound_call import REMEMBERED
from xraygrad._core.launch import compiling
from xraygrad._core.operator import Output, gradient_name
from xraygrad._core.recipe import LoadedRecipe
from xraygrad._core.workspace import Workspace
from xraygrad._ops.restraints.topology import Topology
from xraygrad._util.errors import ContractError
from xraygrad.torch._form import decode
from xraygrad.torch._streams import current_stream
from xraygrad.torch._topologies import CsrTable, table_of

#: What follows an operator's own arguments in a form.
OPTIONS = ("outputs", "validate", "compiled")
_calls: dict[Hashable, "TensorCall"] = {}
#: The owners of memory that CUDA graphs hold the addresses of.
_captured: set[object] = set()


def type_of(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> ArrayType:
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


def _common_device(arguments: dict[str, Any]) -> torch.device:
    placed = [(k, v) for k, v in arguments.items() if isinstance(v, torch.Tensor | Topology)]
    first, tensor = placed[0]
    for name, other in placed:
        if str(other.device) != str(tensor.device):
            raise ContractError(
                f"{name} is on {other.device}, but {first} is on {tensor.device}: move it there"
            )
    return tensor.device


class TensorCall:
    """An operator or its VJP, checked and loaded for tensors like these.

    Args:
        bridge: The operator.
        arguments: Its arguments and the ``OPTIONS``; for the VJP, the seeds too.
        numbers: The names of the numbers that each run is given anew.
        wanted: The inputs whose gradients the VJP computes; none for the operator itself.
        table: The topology of the tensor of indices, if there is one.
    """

    def __init__(
        self,
        bridge: Bridge,
        arguments: dict[str, Any],
        numbers: Sequence[str],
        wanted: Sequence[str],
        table: CsrTable | None,
    ) -> None:
        outputs, validate, _ = (arguments.pop(name) for name in OPTIONS)
        self._device, self._numbers = _common_device(arguments), numbers
        self._gpu = -1 if self._device.type == "cpu" else self._device.index
        self._validate, self._indices = validate and not wanted, bridge.operator.topology_input
        tensors = {k: v for k, v in arguments.items() if isinstance(v, torch.Tensor)}
        arguments |= {name: type_of(name, tensor, tensor.shape) for name, tensor in tensors.items()}
        #: What is the same in every run: the addresses of constants, and truth values.
        self._fixed: dict[str, Any] = {k: v for k, v in arguments.items() if isinstance(v, bool)}
        self._topology = arguments.get(self._indices)
        if table is not None:
            del tensors[self._indices]
            arguments[self._indices] = table.topology
        elif isinstance(self._topology, Topology):
            self._fixed[self._indices] = self._topology._table.ptr or 0
        arguments |= {gradient_name(name): arguments[name] for name in wanted}
        workspace = _workspace(self._device)
        if wanted and bridge.backward:
            recipe = bridge.recipe(bridge.backward, arguments, None, workspace)
        else:
            recipe = bridge.recipe(bridge.forward, arguments, outputs, workspace)
        self._loaded = LoadedRecipe(recipe, workspace)
        self._fixed |= self._loaded.constant_addresses
        if self._loaded.constants and self._gpu >= 0:
            wp.synchronize_device(workspace.device)  # They were uploaded on Warp's stream.
        written = [gradient_name(name) for name in wanted] or recipe.writes
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self._results = [
            (name, result_shape(recipe.writes[name], shapes), dtype_of(recipe.writes[name]))
            for name in written
        ]
        slots = enumerate(bridge.arguments + bridge.seeds)
        self._slots = [(index, name) for index, name in slots if name in tensors]
        #: The VJPs of this call, by the gradients wanted and the seeds given.
        self.vjps: dict[Hashable, TensorCall] = {}

    def __call__(
        self, slots: Sequence[Any], scalars: Sequence[Any], table: CsrTable | None
    ) -> dict[str, torch.Tensor]:
        """Run on PyTorch's current stream, and return the results by name."""
        tensors = {name: slots[index].contiguous() for index, name in self._slots}
        results = {}
        for name, shape, dtype in self._results:
            tensors[name] = results[name] = torch.empty(shape, dtype=dtype, device=self._device)
        values = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        values.update(self._fixed)
        if table is not None:
            values[self._indices] = table.address
        stream = current_stream(self._gpu)
        capturing = self._gpu >= 0 and torch.cuda.is_current_stream_capturing()
        if capturing:
            _captured.update((self, table))
        try:
            if self._numbers:
                numbers = dict(zip(self._numbers, scalars, strict=False))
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


def prepare(
    bridge: Bridge, slots: Sequence[Any], scalars: Sequence[Any], form: str, wanted: int = 0
) -> tuple[TensorCall, CsrTable | None]:
    """Return the operator's call or, with seeds in the last slots, its VJP's; and its topology.

    ``wanted`` has a bit for each argument, which is set if its gradient is to be computed.
    """
    table, operator = None, bridge.operator
    if operator.topology_input:
        tensors = dict(zip(bridge.arguments, slots, strict=False))
        indices = tensors[operator.topology_input]
        if indices is not None and slots[0].ndim and not indices.is_floating_point():
            repeats, compiled = operator.allows_repeats(tensors), form.endswith("True")
            table = table_of(indices, len(slots[0]), repeats, compiled)
    kinds = [None if t is None else (t.shape, t.dtype, t.device) for t in slots]
    deciding = scalars[form.count("#") :] if scalars else ()
    key = (bridge, form, wanted, table and table.topology._look, *kinds, *deciding)
    call = _calls.get(key)
    if call is None:
        count = len(bridge.arguments)
        arguments = decode(bridge.arguments + OPTIONS, slots[:count], scalars, form)
        arguments.update(zip(bridge.seeds, slots[count:], strict=False))
        numbers = [
            k for k, word in zip(bridge.arguments, form.split(), strict=False) if word == "#"
        ]
        gradients = [name for index, name in enumerate(bridge.arguments) if wanted >> index & 1]
        call = TensorCall(bridge, arguments, numbers, gradients, table)
        with compiling:
            if len(_calls) >= REMEMBERED:
                del _calls[next(iter(_calls))]
            _calls[key] = call
    return call, table
