"""What the custom ops do: run an operator's kernels on tensors, on PyTorch's current stream.

Results, scratch and status all come from PyTorch's allocator, which is what makes a call safe on
any stream and inside PyTorch's CUDA graphs.
"""

import functools
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import warp as wp

from xraygrad._bridge import Bridge, Spec, run
from xraygrad._errors import ContractError
from xraygrad._launch import Launches, compiling
from xraygrad._recipe import Layout, Recipe, gradient_name
from xraygrad._topology import Topology
from xraygrad._workspace import Workspace, default_workspace
from xraygrad.torch._form import decode
from xraygrad.torch._topologies import invert
from xraygrad_kernels.status import STATUS_WORDS

#: What follows an operator's own arguments in a form.
OPTIONS = ("outputs", "validate", "compiled")
#: Prepared calls that are remembered; the oldest makes way.
_REMEMBERED = 256
_calls: dict[Hashable, "_Call"] = {}
#: What CUDA graphs hold addresses of.
_captured: set[object] = set()
# A tenth of the cost of asking for a Stream object.
_stream_handle = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def spec(tensor: torch.Tensor, shape: Sequence[int] | None = None) -> Spec:
    """A tensor without its contents."""
    return Spec(
        tuple(tensor.shape if shape is None else shape), str(tensor.dtype).removeprefix("torch.")
    )


def dtype_of(layout: Layout) -> torch.dtype:
    """PyTorch's name for an output's type."""
    return getattr(torch, layout.dtype.__name__)


@functools.cache
def _workspace(device: torch.device) -> Workspace:
    """A workspace to write recipes for. Nothing runs on it."""
    if device.type not in ("cpu", "cuda"):
        raise ContractError(f"the tensors are on {device}: move them to the CPU or to CUDA")
    return Workspace("cpu" if device.type == "cpu" else str(device))


class _Stream(NamedTuple):
    warp: wp.Stream
    #: Kernels leave its counters at 0, and no one reads its flags, so one serves every call.
    status: list[torch.Tensor]


@functools.cache
def _stream(index: int, handle: int) -> _Stream:
    return _Stream(wp.Stream(wp.get_cuda_device(index), cuda_stream=handle), [])


def _current_stream(index: int) -> _Stream:
    handle = (
        _stream_handle(index) if _stream_handle else torch.cuda.current_stream(index).cuda_stream
    )
    return _stream(index, handle)


class _Call:
    """An operator or its VJP, checked and laid out for tensors like these."""

    def __init__(
        self, bridge: Bridge, values: dict[str, Any], wanted: Sequence[str], topology: Any
    ) -> None:
        outputs, self.validate, _ = (values.pop(name) for name in OPTIONS)
        tensors = {k: v for k, v in values.items() if isinstance(v, torch.Tensor)}
        first, self.device = next((k, tensor.device) for k, tensor in tensors.items())
        workspace = _workspace(self.device)
        places = {
            k: str(v.device) for k, v in values.items() if isinstance(v, torch.Tensor | Topology)
        }
        for name in (k for k, place in places.items() if place != places[first]):
            raise ContractError(
                f"{name} is on {places[name]}, but {first} is on {places[first]}: move it there"
            )
        self.static = {k: v for k, v in values.items() if k not in tensors and v is not None}
        specs = values | {k: spec(tensor) for k, tensor in tensors.items()}
        if topology is not None:
            specs[str(bridge.indexed)] = topology
        if not wanted:
            self.definition, layouts = bridge.forward, bridge.layouts(specs, outputs)
            self.results = {k: (v.shape, dtype_of(v)) for k, v in layouts.items()}
            specs |= {k: Spec(v.shape, v.dtype.__name__) for k, v in layouts.items()}
        else:
            assert bridge.backward is not None
            self.definition, self.validate = bridge.backward, False
            self.results = {gradient_name(k): (tensors[k].shape, tensors[k].dtype) for k in wanted}
            specs |= {gradient_name(k): specs[k] for k in wanted}
        self._recipe: Recipe[Any] = bridge.write(self.definition, specs, workspace)
        tables = {k: v._table for k, v in self.static.items() if isinstance(v, Topology)}
        self._constants = {k: v.ptr for k, v in {**self._recipe.constants, **tables}.items()}
        if self._recipe.constants and workspace.device.is_cuda:
            wp.synchronize_device(workspace.device)  # they were uploaded on Warp's stream
        self._threads = threading.local()

    def launch(self, tensors: Mapping[str, torch.Tensor], capturing: bool) -> None:
        try:
            launches = self._threads.launches
        except AttributeError:
            launches = self._threads.launches = Launches(
                self._recipe.steps, _workspace(self.device)
            )
        device, addresses = self.device, {k: tensor.data_ptr() for k, tensor in tensors.items()}
        stream = None if device.type == "cpu" else _current_stream(device.index)
        statuses = [] if stream is None or capturing else stream.status
        if not statuses:
            statuses.append(torch.zeros(STATUS_WORDS, dtype=torch.int64, device=device))
        scratch = launches.scratch_bytes and torch.empty(
            launches.scratch_bytes, dtype=torch.uint8, device=device
        )
        at = scratch.data_ptr() if launches.scratch_bytes else 0
        launches.run_at(
            addresses | self._constants, statuses[0].data_ptr(), at, stream and stream.warp
        )

    def launch_validated(self, tensors: Mapping[str, torch.Tensor]) -> None:
        stream = None if self.device.type == "cpu" else _current_stream(self.device.index).warp
        workspace = (
            _validating(stream, threading.get_ident()) if stream else default_workspace("cpu")
        )
        arrays = {k: spec(t).view(k, workspace.device, t.data_ptr()) for k, t in tensors.items()}
        run(self.definition, self.static | arrays | {"workspace": workspace}, validate=True)


@functools.lru_cache(_REMEMBERED)
def _validating(stream: wp.Stream, thread: int) -> Workspace:
    return Workspace(stream=stream)


def compute(
    bridge: Bridge, slots: Sequence[Any], scalars: Sequence[Any], form: str, wanted: int = 0
) -> dict[str, torch.Tensor]:
    """The operator's outputs by name; or with seeds in the last slots, its gradients.

    ``wanted`` has a bit for each argument, set if its gradient is to be computed.
    """
    named = zip(bridge.arguments + bridge.seeds, slots, strict=False)
    tensors = {name: tensor for name, tensor in named if tensor is not None}
    capturing = next(iter(tensors.values())).is_cuda and torch.cuda.is_current_stream_capturing()
    looks = [(k, t.shape, t.dtype, t.device) for k, t in tensors.items()]
    inverted = None
    indices = tensors.get(bridge.indexed or "")
    if (
        indices is not None
        and "xyz" in tensors
        and tensors["xyz"].ndim
        and not indices.is_floating_point()
    ):
        repeats, compiled = "transforms" in tensors, form.endswith("True")
        inverted = invert(indices, tensors["xyz"].shape[0], repeats, compiled, capturing)
    key = (bridge, form, wanted, inverted and inverted.topology._look, *looks, *scalars)
    call = _calls.get(key)
    if call is None:
        values = (
            decode(bridge.arguments + OPTIONS, slots[: len(bridge.arguments)], scalars, form)
            | tensors
        )
        names = [name for k, name in enumerate(bridge.arguments) if wanted >> k & 1]
        call = _Call(bridge, values, names, inverted and inverted.topology)
        with compiling:
            if len(_calls) >= _REMEMBERED:
                del _calls[next(iter(_calls))]
            _calls[key] = call
    if capturing:
        _captured.update((call, inverted))
    if inverted is not None and not call.validate:
        tensors["indices"] = inverted.table
    results = {
        k: torch.empty(shape, dtype=dtype, device=call.device)
        for k, (shape, dtype) in call.results.items()
    }
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()} | results
    if call.validate:
        call.launch_validated(tensors)
    else:
        call.launch(tensors, capturing)
    return results
