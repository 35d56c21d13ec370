"""Defining an operator's two custom ops, and the function that calls them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from xraygrad._bridge import Bridge, Library, no_second_derivative
from xraygrad._util.errors import ContractError
from xraygrad.torch._form import decode, encode, objects
from xraygrad.torch._kernels import OPTIONS, dtype_of, prepare, spec

#: Keywords that TorchRef takes by position.
_POSITIONAL = ("w_cis_proline", "w_cis_general")
#: The shape that stands for an output not asked for: no real one has five axes.
_ABSENT = (0,) * 5
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _common_type(tensors: list[torch.Tensor]) -> torch.dtype:
    """PyTorch's promotion, in which a single number does not widen an array."""
    floats = [t for t in tensors if t.is_floating_point() or t.is_complex()]
    dtypes = [t.dtype for t in floats if t.ndim] or [t.dtype for t in floats] or [torch.float32]
    return functools.reduce(torch.promote_types, dtypes)


_TORCH = Library(
    torch.Tensor,
    torch.broadcast_shapes,
    torch.broadcast_to,
    _common_type,
    lambda tensor, dtype: tensor.to(dtype),
    torch.float32,
)


class _Final(torch.autograd.Function):  # type: ignore[misc]
    """Marks a gradient as depending on tensors, in a way that cannot be followed."""

    @staticmethod
    def forward(ctx: Any, name: str, gradient: torch.Tensor, *sources: Any) -> torch.Tensor:
        ctx.operator = name
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        raise no_second_derivative(ctx.operator)


def _define(name: str, tensors: Sequence[str], rest: str, kernel: Any, fake: Any) -> Any:
    """Register an op under this name, or with a number after it if that is taken."""
    names = itertools.chain([name], (f"{name}_{k}" for k in itertools.count(2)))
    name = next(free for free in names if not hasattr(torch.ops.xraygrad, free))
    slots = "".join(f"Tensor? {k}_, " for k in tensors)
    tags = [torch.Tag.pt2_compliant_tag]
    if "indices" in tensors:  # a compiler's own graph would replay a topology whatever they became
        tags.append(torch.Tag.cudagraph_unsafe)
    torch.library.define(
        f"xraygrad::{name}",
        f"({slots}Scalar[] scalars, str form{rest}",
        tags=tags,
    )
    op = getattr(torch.ops.xraygrad, name).default
    torch.library.register_kernel(op, None, kernel)
    torch.library.register_fake(op, fake)
    return op


def _example(size: Any) -> Any:
    """A symbolic size's present value, without tying the compiled code to it."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat) else size


class _Ops:
    """An operator's custom op, that of its VJP, and the autograd rule that joins them."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge, self._count = bridge, len(bridge.arguments)
        returns = f") -> ({', '.join(['Tensor'] * len(bridge.outputs))})"
        self.op = self.direct = _define(
            bridge.name, bridge.arguments, returns, self._forward, self._fake
        )
        for device in ("cpu", "cuda"):
            torch.library.register_autocast(self.op, device, torch.float32)
        if bridge.backward is None:
            return
        tensors, rest = bridge.arguments + bridge.seeds, ", int wanted) -> Tensor[]"
        self._vjp_op = _define(f"{bridge.name}_vjp", tensors, rest, self._vjp, self._fake_vjp)
        torch.library.register_autograd(self.op, self._backward, setup_context=self._save)

        def forward(ctx: Any, *inputs: Any) -> Any:
            self._save(ctx, inputs, None)
            call, inverted = ctx.prepared = prepare(bridge, inputs[:-2], inputs[-2], inputs[-1])
            return self._results(call(inputs, inverted))

        rules = {"forward": staticmethod(forward), "backward": staticmethod(self._backward)}
        #: The same without PyTorch's dispatcher, which costs more than the rest of a small call.
        function: Any = type(bridge.name, (torch.autograd.Function,), rules)
        self.direct = function.apply

    def _results(self, arrays: dict[str, torch.Tensor]) -> Any:
        outputs = self._bridge.outputs
        if len(outputs) == 1:
            return arrays[outputs[0]]
        like = next(iter(arrays.values()))
        return tuple(arrays[k] if k in arrays else like.new_empty(_ABSENT) for k in outputs)

    def _forward(self, *args: Any) -> Any:
        call, inverted = prepare(self._bridge, args[:-2], args[-2], args[-1])
        return self._results(call(args, inverted))

    def _fake(self, *args: Any) -> Any:
        bridge = self._bridge

        def layouts(settle: Any) -> Any:
            specs = [t if t is None else spec(t, [*map(settle, t.shape)]) for t in args[:-2]]
            values = decode(bridge.arguments + OPTIONS, specs, [*map(settle, args[-2])], args[-1])
            return bridge.layouts({k: values[k] for k in bridge.arguments}, values["outputs"])

        found, tensors = layouts(_example), dict(zip(bridge.arguments, args, strict=False))
        if not all(layout.total or layout.like for layout in found.values()):
            found = layouts(lambda n: int(n) if isinstance(n, torch.SymInt) else _example(n))
        first = next(tensor for tensor in tensors.values() if tensor is not None)
        return self._results(
            {
                k: first.new_empty(tensors[v.like].shape if v.like else v.shape, dtype=dtype_of(v))
                for k, v in found.items()
            }
        )

    def _vjp(self, *args: Any) -> list[torch.Tensor]:
        call, inverted = prepare(self._bridge, args[:-3], *args[-3:])
        return [*call(args, inverted).values()]

    def _fake_vjp(self, *args: Any) -> list[torch.Tensor]:
        return [
            t.new_empty(t.shape) for k, t in enumerate(args[: self._count]) if args[-1] >> k & 1
        ]

    def _save(self, ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:-2])
        ctx.set_materialize_grads(False)
        ctx.rest = inputs[-2], inputs[-1], objects(inputs[-1])

    def _gradients(self, ctx: Any, tensors: tuple[Any, ...], needed: tuple[bool, ...]) -> Any:
        """Those needed, in order. After a direct call, what it looked up need not be again."""
        prepared: Any = getattr(ctx, "prepared", None)
        direct = prepared is not None and _unobserved(tensors)
        key = needed, *[seed is None for seed in tensors[self._count :]]
        if not (direct and key in prepared[0].vjps):
            arguments = ctx.rest[0], ctx.rest[1], sum(need << k for k, need in enumerate(needed))
            if not direct:
                return self._vjp_op(*tensors, *arguments)
            prepared[0].vjps[key] = prepare(self._bridge, tensors, *arguments)[0]
        return prepared[0].vjps[key](tensors, prepared[1]).values()

    def _backward(self, ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        if len(seeds) > 1:
            seeds = tuple(None if s is None or s.ndim == len(_ABSENT) else s for s in seeds)
        needed, tensors = ctx.needs_input_grad, ctx.saved_tensors + seeds
        if seeds[0] is None and all(seed is None for seed in seeds):
            return (None,) * len(needed)
        if torch.is_grad_enabled():  # for create_graph=True
            with torch.no_grad():
                plain = self._gradients(ctx, tensors, needed)
            gradients = iter([_Final.apply(self._bridge.name, g, *tensors) for g in plain])
        else:
            gradients = iter(self._gradients(ctx, tensors, needed))
        return tuple([next(gradients) if need else None for need in needed])


def _unobserved(tensors: Sequence[Any]) -> bool:
    """Whether the dispatcher would do nothing with these but pass them to the kernel."""
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_neg()):
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_any_autocast_enabled()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
    )


@functools.cache
def wrap(op: Any) -> Any:
    """An operator, such as one from ``define_loss``, as a function on tensors."""
    bridge = Bridge(op, _POSITIONAL)
    ops, names = _Ops(bridge), bridge.arguments + OPTIONS
    count, first = len(bridge.arguments), bridge.arguments[0]
    constants = [k for k in bridge.arguments if k not in bridge.differentiable]

    def call(values: dict[str, Any]) -> Sequence[Any]:
        if not isinstance(values[first], torch.Tensor):
            raise ContractError(f"{first} must be a tensor, not a {type(values[first]).__name__}")
        for name in constants:
            value = values[name]
            if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
                raise bridge.refuse_gradient(name, "detach it")
        shape = bridge.broadcast(values, _TORCH) if bridge.paired else None
        outputs = values.get("outputs")
        values["outputs"] = (outputs,) if isinstance(outputs, str) else outputs
        values["compiled"] = compiled = torch.compiler.is_compiling()
        tensors, scalars, form = encode(values, names)
        forward = ops.op if compiled or not _unobserved(tensors) else ops.direct
        results = forward(*tensors[:count], scalars, form)
        if isinstance(results, torch.Tensor):
            return [results if shape is None else results.reshape(shape)]
        return [None if result.ndim == len(_ABSENT) else result for result in results]

    return bridge.function(call, "torch")
