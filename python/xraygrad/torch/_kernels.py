"""What the custom ops do: check a call once for tensors like these, and then run its kernels."""

import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import warp as wp

from xraygrad._bridge import Bridge, Spec, run
from xraygrad._core.arguments import given
from xraygrad._core.launch import Launches, compiling
from xraygrad._core.recipe import Layout, Recipe, gradient_name
from xraygrad._core.workspace import Workspace
from xraygrad._ops.restraints.topology import Topology
from xraygrad._util.errors import ContractError
from xraygrad.torch._form import decode
from xraygrad.torch._streams import current_stream
from xraygrad.torch._topologies import CsrTable, invert

#: What follows an operator's own arguments in a form.
OPTIONS = ("outputs", "validate", "compiled")
#: Prepared calls that are remembered; the oldest makes way.
_REMEMBERED = 256
_calls: dict[Hashable, "Call"] = {}
#: What CUDA graphs hold addresses of.
_captured: set[object] = set()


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


class Call:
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
            self._results = [(k, v.shape, dtype_of(v)) for k, v in layouts.items()]
            specs |= {k: Spec(v.shape, v.dtype.__name__) for k, v in layouts.items()}
        else:
            assert bridge.backward is not None
            self.definition, self.validate = bridge.backward, False
            self._results = [
                (gradient_name(k), tuple(tensors[k].shape), tensors[k].dtype) for k in wanted
            ]
            specs |= {gradient_name(k): specs[k] for k in wanted}
        self._recipe: Recipe[Any] = bridge.write(self.definition, specs, workspace)
        tables = {k: v._table for k, v in self.static.items() if isinstance(v, Topology)}
        self._constants = {k: v.ptr for k, v in {**self._recipe.constants, **tables}.items()}
        if self._recipe.constants and workspace.device.is_cuda:
            wp.synchronize_device(workspace.device)  # they were uploaded on Warp's stream
        self._threads = threading.local()
        self._slots = [
            (k, name) for k, name in enumerate(bridge.arguments + bridge.seeds) if name in tensors
        ]
        if topology is not None and not self.validate:  # its table stands in for the tensor
            self._slots = [slot for slot in self._slots if slot[1] != bridge.indexed]
        self._gpu = -1 if self.device.type == "cpu" else self.device.index
        #: The VJPs of this call, by the gradients wanted and the seeds given.
        self.vjps: dict[Hashable, Call] = {}

    def __call__(self, slots: Sequence[Any], inverted: CsrTable | None) -> dict[str, torch.Tensor]:
        """The results by name."""
        tensors = {name: slots[k].contiguous() for k, name in self._slots}
        results = {}
        for name, shape, dtype in self._results:
            tensors[name] = results[name] = torch.empty(shape, dtype=dtype, device=self.device)
        stream = current_stream(self._gpu)
        capturing = self._gpu >= 0 and torch.cuda.is_current_stream_capturing()
        if self.validate:
            if capturing:
                raise ContractError("validation waits for the device, which a CUDA graph cannot")
            with stream.lock:
                device, static = (
                    stream.workspace.device,
                    self.static | {"workspace": stream.workspace},
                )
                arrays = {k: spec(t).view(k, device, t.data_ptr()) for k, t in tensors.items()}
                run(self.definition, static | arrays, validate=True)
            return results
        try:
            launches = self._threads.launches
        except AttributeError:
            launches = self._threads.launches = Launches(
                self._recipe.steps, _workspace(self.device)
            )
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        addresses.update(self._constants)
        if inverted is not None:
            addresses["indices"] = inverted.address
        if capturing:
            _captured.update((self, inverted))
        stream.run(launches, addresses, capturing)
        return results


def prepare(
    bridge: Bridge, slots: Sequence[Any], scalars: Sequence[Any], form: str, wanted: int = 0
) -> tuple[Call, CsrTable | None]:
    """The operator's call and its topology; or with seeds in the last slots, its VJP's.

    ``wanted`` has a bit for each argument, set if its gradient is to be computed.
    """
    inverted = None
    if (
        bridge.indexed
        and slots[1] is not None
        and slots[0].ndim
        and not slots[1].is_floating_point()
    ):
        repeats = (
            "transforms" in bridge.arguments
            and slots[bridge.arguments.index("transforms")] is not None
        )
        inverted = invert(slots[1], len(slots[0]), repeats, compiled=form.endswith("True"))
    looks = [None if t is None else (t.shape, t.dtype, t.device) for t in slots]
    key = (bridge, form, wanted, inverted and inverted.topology._look, *looks, *scalars)
    call = _calls.get(key)
    if call is None:
        count = len(bridge.arguments)
        values = decode(bridge.arguments + OPTIONS, slots[:count], scalars, form)
        values |= given(**dict(zip(bridge.seeds, slots[count:], strict=False)))
        names = [name for k, name in enumerate(bridge.arguments) if wanted >> k & 1]
        call = Call(bridge, values, names, inverted and inverted.topology)
        with compiling:
            if len(_calls) >= _REMEMBERED:
                del _calls[next(iter(_calls))]
            _calls[key] = call
    return call, inverted
