"""The rules by which autograd, forward mode and ``torch.func`` follow an operator's calls."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from xraygrad._bridge.batching import Vmap
from xraygrad._bridge.bridge import GRADIENTS, UNREAD_SHAPE, Bridge
from xraygrad._bridge.derivatives import Apply, Arrays, Derivatives, order_of
from xraygrad._core.operator import ArrayLibrary, gradient_name
from xraygrad._core.recipe import no_such_derivative
from xraygrad.torch._calls import prepare, type_of
from xraygrad.torch._custom_ops import (
    define_op,
    fail,
    refuse_what_an_op_cannot_follow,
    result_names,
)
from xraygrad.torch._form import decode, encode
from xraygrad.torch._probes import can_skip_dispatcher, is_in_old_vmap, is_transformed


@dataclasses.dataclass(slots=True)
class _Constants:
    """All of a call but its tensors, which PyTorch must be given one by one."""

    arguments: dict[str, Any]
    tensor_names: list[str]

    def call(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Return the call, without the tensors that are None."""
        call = self.arguments.copy()
        for name, tensor in zip(self.tensor_names, tensors, strict=True):
            if tensor is not None:
                call[name] = tensor
        return call


def _take_apart(call: Mapping[str, Any]) -> tuple[_Constants, list[Tensor]]:
    arguments, names, tensors = {}, [], []
    for name, value in call.items():
        if isinstance(value, Tensor):
            names.append(name)
            tensors.append(value)
        else:
            arguments[name] = value
    return _Constants(arguments, names), tensors


class _Sum(torch.autograd.Function):  # type: ignore[misc]
    """Addition. In a ``jvp`` rule, PyTorch's own would drop the tangents of outer transforms."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return a + b

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> Any:
        return seed, seed

    @staticmethod
    def jvp(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        return _Sum.apply(a, b)


class _NoFurther(torch.autograd.Function):  # type: ignore[misc]
    """Stands between an input and the highest derivative, and raises if anything must pass it.

    The derivative's own rule cannot raise, as it is not told which gradients the caller wants.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, definition: Any, order: int) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.lacking = inputs[1:]

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> Any:
        # A compiler traces this whether or not it will run, so an op does the raising.
        return fail(seed, str(no_such_derivative(*ctx.lacking))), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise no_such_derivative(*ctx.lacking)


class Autograd:
    """Makes one operator's calls, in such a way that PyTorch can differentiate and map them."""

    def __init__(self, bridge: Bridge, library: ArrayLibrary) -> None:
        self._bridge, self._library = bridge, library
        self._op = define_op(bridge, bridge.name)
        self._vjp_op = define_op(bridge, f"{bridge.name}_vjp")
        for device in ("cpu", "cuda"):
            torch.library.register_autocast(self._op, device, torch.float32)
        for op in (self._op, self._vjp_op):
            torch.library.register_autograd(op, self._op_backward, setup_context=self._op_save)
            refuse_what_an_op_cannot_follow(op, bridge)

        def function(**rules: Any) -> Any:
            methods = {name: staticmethod(rule) for name, rule in rules.items()}
            return type(bridge.name, (torch.autograd.Function,), methods)

        self._general = function(
            forward=self._forward,
            setup_context=self._general_save,
            backward=self._backward,
            jvp=self._jvp,
            vmap=self._vmap,
        )
        #: This skips the dispatcher, which would cost more than all the rest of a small call.
        self._direct = function(forward=self._direct_forward, backward=self._direct_backward)

        # TorchDynamo cannot follow a rule for forward mode, so it leaves this to the next stage.
        def transformed(tensors: list[Any], scalars: Any, form: str) -> list[Any]:
            return list(self._apply_general(decode(tensors, scalars, form)).values())

        self._transformed = torch.compiler.allow_in_graph(transformed)

    def apply(self, call: dict[str, Any]) -> Arrays:
        """Make the call of a public function, by the cheapest route that is safe."""
        if torch.compiler.is_compiling():
            route = self._transformed if is_transformed() else self._op
            results = route(*encode({**call, "compiled": True}))
            return dict(zip(result_names(self._bridge, call), results, strict=True))
        if is_transformed():
            return self._apply_general(call)
        constants, tensors = _take_apart(call)
        if not can_skip_dispatcher(tensors):
            return self._apply_op(call)
        prepared, table = prepare(self._bridge, call)
        results = self._direct.apply((call, constants, prepared, table), *tensors)
        return dict(zip(prepared.result_names, results))  # noqa: B905

    def _apply_general(self, call: dict[str, Any]) -> Arrays:
        bridge = self._bridge
        if order_of(bridge, call) == bridge.highest_order:
            inputs = [k for k in bridge.differentiable if isinstance(call.get(k), Tensor)]
            lacking = bridge.forward, bridge.highest_order + 1
            call = call | {name: _NoFurther.apply(call[name], *lacking) for name in inputs}
        constants, tensors = _take_apart(call)
        results = self._general.apply(constants, *tensors)
        return dict(zip(result_names(bridge, call), results, strict=True))

    def _apply_op(self, call: dict[str, Any]) -> Arrays:
        results = (self._vjp_op if GRADIENTS in call else self._op)(*encode(call))
        return dict(zip(result_names(self._bridge, call), results, strict=True))

    def _forward(self, constants: _Constants, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._apply_op(constants.call(tensors)).values())

    def _save(self, ctx: Any, constants: _Constants, tensors: Any, needed: Sequence[bool]) -> None:
        """Keep the tensors for the backward pass, but for one that it will not read."""
        linear, names = self._bridge.operator.linear_in, constants.tensor_names
        if linear and [k for k, need in zip(names, needed, strict=True) if need] == [linear]:
            index = names.index(linear)
            if order_of(self._bridge, dict.fromkeys([*names, *constants.arguments])) == 0:
                unread = {UNREAD_SHAPE: tuple(tensors[index].shape)}
                constants = _Constants(constants.arguments | unread, names)
                tensors = (*tensors[:index], None, *tensors[index + 1 :])
        ctx.constants = constants
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    def _cotangents(
        self, ctx: Any, seeds: Sequence[Any], needed: Sequence[bool], apply: Apply, guarded: bool
    ) -> list[Any]:
        """Return the gradient of each of the call's tensors, or None for one that is not needed."""
        bridge, names = self._bridge, ctx.constants.tensor_names
        call = ctx.constants.call(ctx.saved_tensors)
        pairs = zip(result_names(bridge, call), seeds, strict=True)
        cotangents = {name: seed for name, seed in pairs if seed is not None}
        wanted = [name for name, need in zip(names, needed, strict=True) if need]
        if guarded and order_of(bridge, call) == bridge.highest_order:
            wanted = [name for name in wanted if name not in bridge.differentiable]
        derivatives = Derivatives(bridge, call, apply, _Sum.apply)
        return [*map((derivatives.vjp(cotangents, wanted) if cotangents else {}).get, names)]

    def _op_save(self, ctx: Any, inputs: Any, output: Any) -> None:
        constants, tensors = _take_apart(decode(*inputs))
        self._save(ctx, constants, tensors, [tensor.requires_grad for tensor in tensors])

    def _op_backward(self, ctx: Any, seeds: list[Any]) -> tuple[Any, ...]:
        is_final = not torch.is_grad_enabled() and not is_transformed()
        apply = self._apply_op if is_final else self._apply_general
        gradients = self._cotangents(ctx, seeds, ctx.needs_input_grad[0], apply, guarded=False)
        return gradients, None, None

    def _general_save(self, ctx: Any, inputs: Any, output: Any) -> None:
        self._save(ctx, inputs[0], inputs[1:], ctx.needs_input_grad[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.constants_for_forward = inputs[0]

    def _backward(self, ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad[1:]
        return None, *self._cotangents(ctx, seeds, needed, self._apply_general, guarded=True)

    def _jvp(self, ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        constants = ctx.constants_for_forward
        call = constants.call(ctx.saved_tensors)
        pairs = zip(constants.tensor_names, tangents, strict=True)
        given = {name: tangent for name, tangent in pairs if tangent is not None}
        names = result_names(self._bridge, call)
        found = Derivatives(self._bridge, call, self._apply_general, _Sum.apply).jvp(given, names)
        return tuple(found[name] for name in names)

    def _vmap(self, info: Any, axes: Any, constants: _Constants, *tensors: Any) -> Any:
        mapped, types, moved = [], {}, []
        for name, tensor, axis in zip(constants.tensor_names, tensors, axes[1:], strict=True):
            shape = tensor.shape
            if axis is not None:
                mapped.append(name)
                tensor = tensor.movedim(axis, 0)
                shape = tensor.shape[1:]
            moved.append(tensor)
            types[name] = type_of(name, tensor, [*map(int, shape)])

        def loop(apply: Apply, arrays: Arrays) -> Arrays:
            size = info.batch_size
            if size == 0:  # One call on zeros shows the results' shapes.
                arrays = {name: x.new_zeros((1, *x.shape[1:])) for name, x in arrays.items()}
            each = [apply({k: x[i] for k, x in arrays.items()}) for i in range(max(size, 1))]
            return {name: torch.stack([one[name] for one in each])[:size] for name in each[0]}

        call = constants.call(moved)
        if UNREAD_SHAPE in call:
            call[UNREAD_SHAPE] = tuple(map(int, call[UNREAD_SHAPE]))
        vmap = Vmap(self._bridge, call, mapped, info.batch_size, types, self._library)
        results = vmap.run(self._apply_general, loop)
        return tuple(results.values()), (0,) * len(results)

    def _direct_forward(self, ctx: Any, looked_up: Any, *tensors: Any) -> tuple[Any, ...]:
        call, constants, prepared, table = looked_up
        ctx.prepared = prepared, table
        self._save(ctx, constants, tensors, ctx.needs_input_grad[1:])
        return tuple(prepared(call, table).values())

    def _direct_backward(self, ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        """An ordinary first derivative reuses what the forward call looked up."""
        is_ordinary = can_skip_dispatcher(seeds) and not any(map(is_in_old_vmap, seeds))
        if not is_ordinary or torch.is_grad_enabled() or is_transformed():
            return self._backward(ctx, *seeds)
        (prepared, table), needed = ctx.prepared, ctx.needs_input_grad
        call = ctx.constants.call(ctx.saved_tensors)
        call.update(zip(prepared.seed_names, seeds))  # noqa: B905
        if needed not in prepared.vjps:
            pairs = [*zip(ctx.constants.tensor_names, needed[1:], strict=True)]
            wanted = tuple(name for name, need in pairs if need)
            vjp, _ = prepare(
                self._bridge, call | {GRADIENTS: wanted, "outputs": None, "validate": False}
            )
            prepared.vjps[needed] = vjp, ["", *(gradient_name(name) for name, _ in pairs)]
        vjp, names = prepared.vjps[needed]
        return tuple(map(vjp(call, table).get, names))
