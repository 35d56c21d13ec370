"""Defining an operator's two custom ops, and the function that calls them."""

import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from xraygrad._bridge import Bridge, no_second_derivative, result_shape
from xraygrad._core.operator import ArrayLibrary
from xraygrad._util.errors import ContractError
from xraygrad.torch._calls import OPTIONS, dtype_of, prepare, type_of
from xraygrad.torch._form import decode, encode, objects
from xraygrad.torch._probes import can_skip_dispatcher, example_of

#: The shape that stands for an output that was not asked for. No real one has five axes.
_ABSENT = (0,) * 5


def _common_type(tensors: list[torch.Tensor]) -> torch.dtype:
    """Apply PyTorch's promotion, in which a single number does not widen an array."""
    floats = [t for t in tensors if t.is_floating_point() or t.is_complex()]
    dtypes = [t.dtype for t in floats if t.ndim] or [t.dtype for t in floats] or [torch.float32]
    return functools.reduce(torch.promote_types, dtypes)


_TORCH = ArrayLibrary(
    torch.Tensor,
    torch.broadcast_shapes,
    torch.broadcast_to,
    _common_type,
    lambda tensor, dtype: tensor.to(dtype),
    lambda values, like: torch.as_tensor(values, dtype=torch.float64, device=like.device),
    lambda message: None if torch.compiler.is_compiling() else warnings.warn(message, stacklevel=5),
    torch.float32,
    torch.bool,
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


def _define(
    name: str, bridge: Bridge, tensors: Sequence[str], rest: str, kernel: Any, fake: Any
) -> Any:
    """Register an op under this name, or with a number after it if that is taken."""
    names = itertools.chain([name], (f"{name}_{k}" for k in itertools.count(2)))
    name = next(free for free in names if not hasattr(torch.ops.xraygrad, free))
    slots = "".join(f"Tensor? {k}_, " for k in tensors)
    tags = [torch.Tag.pt2_compliant_tag]
    if bridge.operator.topology_input:  # A compiler's graph would replay an outdated topology.
        tags.append(torch.Tag.cudagraph_unsafe)
    torch.library.define(
        f"xraygrad::{name}", f"({slots}Scalar[] scalars, str form{rest}", tags=tags
    )
    op = getattr(torch.ops.xraygrad, name).default
    torch.library.register_kernel(op, None, kernel)
    torch.library.register_fake(op, fake)
    return op


class _CustomOps:
    """An operator's custom op, that of its VJP, and the autograd rule that joins them.

    The first takes a tensor or None for each argument, then the numbers and the form. The VJP
    also takes the seeds after those tensors, and last the bits of the gradients wanted.
    """

    def __init__(self, bridge: Bridge) -> None:
        self._bridge, self._count = bridge, len(bridge.arguments)
        returns = f") -> ({', '.join(['Tensor'] * len(bridge.outputs))})"
        self.op = _define(bridge.name, bridge, bridge.arguments, returns, self._forward, self._fake)
        #: The same without PyTorch's dispatcher, which costs more than the rest of a small call.
        self.direct = self.op
        for device in ("cpu", "cuda"):
            torch.library.register_autocast(self.op, device, torch.float32)
        if bridge.backward is None:
            return
        tensors, rest = bridge.arguments + bridge.seeds, ", int wanted) -> Tensor[]"
        name = f"{bridge.name}_vjp"
        self._vjp_op = _define(name, bridge, tensors, rest, self._vjp, self._fake_vjp)
        torch.library.register_autograd(self.op, self._backward, setup_context=self._save)

        def forward(ctx: Any, *inputs: Any) -> Any:
            self._save(ctx, inputs, None)
            call, table = ctx.prepared = prepare(bridge, inputs[:-2], inputs[-2], inputs[-1])
            return self._results(call(inputs, inputs[-2], table))

        rules = {"forward": staticmethod(forward), "backward": staticmethod(self._backward)}
        function: Any = type(bridge.name, (torch.autograd.Function,), rules)
        self.direct = function.apply

    def _results(self, tensors: dict[str, torch.Tensor]) -> Any:
        outputs = self._bridge.outputs
        if len(outputs) == 1:
            return tensors[outputs[0]]
        like = next(iter(tensors.values()))
        return tuple(tensors[k] if k in tensors else like.new_empty(_ABSENT) for k in outputs)

    def _forward(self, *args: Any) -> Any:
        *tensors, scalars, form = args
        call, table = prepare(self._bridge, tensors, scalars, form)
        return self._results(call(tensors, scalars, table))

    def _fake(self, *args: Any) -> Any:
        bridge, (*slots, scalars, form) = self._bridge, args
        tensors = dict(zip(bridge.arguments, slots, strict=True))

        def outputs(value_of: Any) -> Any:
            types = [
                None if tensor is None else type_of(name, tensor, [*map(value_of, tensor.shape)])
                for name, tensor in tensors.items()
            ]
            given = decode(bridge.arguments + OPTIONS, types, [*map(value_of, scalars)], form)
            arguments = {name: given[name] for name in bridge.arguments}
            return bridge.recipe(bridge.forward, arguments, given["outputs"]).writes

        found = outputs(example_of)
        if not all(output.total or output.like for output in found.values()):
            # Only the operator knows how these shapes follow from the sizes, so those are fixed.
            found = outputs(lambda n: int(n) if isinstance(n, torch.SymInt) else example_of(n))
        new, shapes = slots[0].new_empty, {k: x.shape for k, x in tensors.items() if x is not None}
        return self._results(
            {k: new(result_shape(v, shapes), dtype=dtype_of(v)) for k, v in found.items()}
        )

    def _vjp(self, *args: Any) -> list[torch.Tensor]:
        *tensors, scalars, form, wanted = args
        call, table = prepare(self._bridge, tensors, scalars, form, wanted)
        return [*call(tensors, scalars, table).values()]

    def _fake_vjp(self, *args: Any) -> list[torch.Tensor]:
        inputs, wanted = args[: self._count], args[-1]
        return [x.new_empty(x.shape) for index, x in enumerate(inputs) if wanted >> index & 1]

    def _save(self, ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:-2])
        ctx.set_materialize_grads(False)
        ctx.rest = inputs[-2], inputs[-1], objects(inputs[-1])

    def _gradients(self, ctx: Any, tensors: tuple[Any, ...], needed: tuple[bool, ...]) -> Any:
        """Return those needed, in order. After a direct call, its lookups are not repeated."""
        scalars, form, _ = ctx.rest
        prepared: Any = getattr(ctx, "prepared", (None, None))
        call, table = prepared
        direct = call is not None and can_skip_dispatcher(tensors)
        key = needed, *[seed is None for seed in tensors[self._count :]]
        if not (direct and key in call.vjps):
            wanted = sum(need << index for index, need in enumerate(needed))
            if not direct:
                return self._vjp_op(*tensors, scalars, form, wanted)
            call.vjps[key] = prepare(self._bridge, tensors, scalars, form, wanted)[0]
        return call.vjps[key](tensors, scalars, table).values()

    def _backward(self, ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        if len(seeds) > 1:
            seeds = tuple(None if s is None or s.ndim == len(_ABSENT) else s for s in seeds)
        needed, tensors = ctx.needs_input_grad, ctx.saved_tensors + seeds
        if seeds[0] is None and all(seed is None for seed in seeds):
            return (None,) * len(needed)
        if torch.is_grad_enabled():  # The caller asked for create_graph=True.
            with torch.no_grad():
                plain = self._gradients(ctx, tensors, needed)
            gradients = iter([_Final.apply(self._bridge.name, g, *tensors) for g in plain])
        else:
            gradients = iter(self._gradients(ctx, tensors, needed))
        return tuple([next(gradients) if need else None for need in needed])


@functools.cache
def wrap(op: Any) -> Any:
    """Return an operator, such as one from ``define_loss``, as a function on tensors.

    The function has the operator's own arguments, returns its results, and works with autograd
    and ``torch.compile``. See :doc:`/frameworks`.
    """
    bridge = Bridge(op)
    ops, names = _CustomOps(bridge), bridge.arguments + OPTIONS
    count, first, numbers = len(bridge.arguments), bridge.arguments[0], bridge.forward.numbers
    constants = [name for name in bridge.arguments if name not in bridge.differentiable]

    def call(arguments: dict[str, Any]) -> Any:
        if not isinstance(arguments[first], torch.Tensor):
            kind = type(arguments[first]).__name__
            raise ContractError(f"{first} must be a tensor, not a {kind}")
        for name in constants:
            value = arguments[name]
            if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
                raise bridge.refuse_gradient(name, "detach it")
        shape = bridge.operator.broadcast(arguments, _TORCH)
        outputs = arguments.get("outputs")
        arguments["outputs"] = (outputs,) if isinstance(outputs, str) else outputs
        arguments["compiled"] = compiled = torch.compiler.is_compiling()
        tensors, scalars, form = encode(arguments, names, numbers)
        forward = ops.op if compiled or not can_skip_dispatcher(tensors) else ops.direct
        results = forward(*tensors[:count], scalars, form)
        if isinstance(results, torch.Tensor):
            return bridge.result([results], shape)
        return bridge.result([None if y.ndim == len(_ABSENT) else y for y in results], shape)

    return bridge.function("torch", call, bridge.operator.positional_in_torch)
