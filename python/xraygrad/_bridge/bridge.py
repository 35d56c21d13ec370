"""An operator as a function of another library's arrays: its signature, and its recipes."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import warp as wp

import xraygrad
from xraygrad._core.arguments import FLOATS, ArrayType, Shape, listing, require_choice
from xraygrad._core.definition import CALL_KEYWORDS, Definition, definition_of, make_function
from xraygrad._core.elementwise.broadcasting import MAX_AXES
from xraygrad._core.inputs import Input, Number
from xraygrad._core.operator import Arguments, Output, gradient_name, seed_name
from xraygrad._core.recipe import Recipe, Wanted
from xraygrad._core.registry import Registered
from xraygrad._core.workspace import Workspace, default_workspace
from xraygrad._util.errors import ContractError

#: Keys of a call's arguments, which the module ``derivatives`` describes.
GRADIENTS, UNREAD_SHAPE = "_gradients", "_unread_shape"
#: Keys that say how to make a call, and that the operator does not see.
_OPTIONS = (GRADIENTS, UNREAD_SHAPE, "outputs", "validate", "compiled")
_INTEGERS = [getattr(wp, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {dtype.__name__: dtype for dtype in (wp.bool, *FLOATS, *_INTEGERS)}


def array_type(name: str, shape: Sequence[int], dtype: str) -> ArrayType:
    """Return another library's array as Warp would have it, where a single number has one axis."""
    if dtype not in _DTYPES:
        raise ContractError(f"{name} has dtype {dtype}, which no operator takes")
    if len(shape) > MAX_AXES:
        raise ContractError(f"{name} has {len(shape)} axes, over {MAX_AXES}: reshape it")
    return ArrayType(tuple(shape) or (1,), _DTYPES[dtype])


def result_shape(output: Output, shapes: Mapping[str, Shape]) -> Shape:
    """Return an output's shape in the other library, given the inputs' shapes there."""
    if output.total:
        return ()
    return shapes[output.like] if output.like else output.shape


def public_operators() -> dict[str, Any]:
    """Return every public operator that is not a VJP, by name. This imports no application."""
    names = [name for name, home in vars(xraygrad)["_HOMES"].items() if "._ops." in home]
    public = {name: getattr(xraygrad, name) for name in names}
    return {
        k: v for k, v in public.items() if hasattr(v, "_definition") and not v._definition.is_vjp
    }


class Bridge:
    """An operator, seen as a function that returns its results.

    Args:
        op: The operator's public function.
        how_to_detach: How a caller stops the library from differentiating an array.
    """

    def __init__(self, op: Any, how_to_detach: str) -> None:
        self.forward = definition_of(op)
        if self.forward.is_vjp:
            raise ContractError(f"op must be an xraygrad operator, such as xg.mse, not {op!r}")
        self._backward: Definition = op.vjp._definition if hasattr(op, "vjp") else self.forward
        self.name, self.operator = self.forward.name, self.forward.operator
        self._doc, self._how_to_detach = inspect.cleandoc(op.__doc__ or ""), how_to_detach
        self.outputs = tuple(self.forward.outputs)
        self._own = [
            slot.replace(annotation=slot.empty)
            for name, slot in self.forward.signature.parameters.items()
            if name not in (*CALL_KEYWORDS, *self.outputs) and not name.startswith("out_grad_")
        ]
        #: The operator's own arguments, without its outputs and the keywords of every call.
        self.arguments = (*(slot.name for slot in self._own), *self.operator.framework_keywords)
        gradients = self._backward.gradients if self._backward.is_vjp else []
        self.differentiable = tuple(name for name in self.arguments if name in gradients)
        self.highest_order = 2 if self.operator.has_second_derivatives else 1
        #: For each input that may be a batch, the axes that one element may have, longest first.
        self.element_axes = {
            name: sorted([axes[1:] for axes in declared.batched_shapes], key=len, reverse=True)
            for name, declared in self.operator.inputs.items()
            if isinstance(declared, Input) and declared.batched
        }

    def function(
        self, library: str, body: Callable[[dict[str, Any]], Any], positional: Sequence[str] = ()
    ) -> Any:
        """Return the public function of ``xraygrad.torch`` or ``xraygrad.jax``.

        Args:
            library: The name of that module's library.
            body: Takes every argument by name, and returns the result.
            positional: Keywords that may also be given by position.
        """
        slots = [
            slot.replace(kind=slot.POSITIONAL_OR_KEYWORD) if slot.name in positional else slot
            for slot in self._own
        ]
        names, kind = list(self.forward.signature.parameters), inspect.Parameter.KEYWORD_ONLY
        options = {"outputs": None, "validate": False} if self.outputs[1:] else {"validate": False}
        place = sum(names.index(slot.name) < names.index("validate") for slot in slots)
        slots[place:place] = [inspect.Parameter(k, kind, default=v) for k, v in options.items()]
        slots += [
            inspect.Parameter(k, kind, default=None) for k in self.operator.framework_keywords
        ]
        warp_only = r"\n    (out|out_\w+|workspace|stream|tape):.*(\n        .*)*"
        doc = (
            f"{re.sub(warp_only, '', self._doc)}\n\nThis form works on {library}'s arrays, returns "
            "its results, and validates only if asked. A reduced result has no axes, and a batch "
            'may have several, of which ``reduction="batch"`` keeps the first. '
            "See :doc:`/frameworks`."
        )
        if self.operator.framework_keywords:
            doc += (
                f"\n\nA keyword {listing(self.operator.framework_keywords)} replaces the "
                "geometry's own value, and can be differentiated."
            )
        return make_function(self.name, f"xraygrad.{library}", doc, inspect.Signature(slots), body)

    def refuse_gradient(self, name: str) -> ContractError:
        """Return the error for a constant that is being differentiated."""
        takers = f"only {listing(self.differentiable)}" if self.differentiable else "nothing"
        return self.operator.error(
            f"{name} is a constant to {self.name}, where {takers} can get a gradient: "
            + self._how_to_detach
        )

    def warp_arguments(self, call: Arguments) -> tuple[Definition, dict[str, Any]]:
        """Return the Warp function that makes a call, and its arguments but for the outputs.

        An ``ArrayType`` stands for each array, in the call and in the arguments.
        """
        arguments = {name: value for name, value in call.items() if name not in _OPTIONS}
        if UNREAD_SHAPE in call:
            seed = call[seed_name(self.outputs[0])]
            arguments[self.operator.linear_in] = ArrayType(call[UNREAD_SHAPE], seed.dtype)
        arguments |= {gradient_name(name): arguments[name] for name in call.get(GRADIENTS, ())}
        return self._backward if GRADIENTS in call else self.forward, arguments

    def recipe(self, call: Arguments, workspace: Workspace) -> Recipe:
        """Check a call in which an ``ArrayType`` stands for each array, and return its recipe."""
        definition, arguments = self.warp_arguments(call)
        try:
            for name, value in arguments.items():
                self._require_array(name, value)
            arguments = self.operator.unpack(dict.fromkeys(self.arguments) | arguments, workspace)
            for name in self.operator.inputs:
                if isinstance(arguments.get(name), wp.array):
                    raise ContractError(
                        f"{name} is a Warp array, which another library cannot see: make the "
                        f"geometry from host numbers, and pass {name}= in that library's array"
                    )
            for output in () if call.get("outputs") is None else call["outputs"] or [""]:
                require_choice("outputs", output, [k.removeprefix("out_") for k in self.outputs])
                arguments[f"out_{output}"] = Wanted
            return Recipe(definition, arguments, workspace)
        except ContractError as refusal:
            raise definition.as_own_error(refusal) from None

    def _require_array(self, name: str, value: object) -> None:
        """Refuse what is not an array here, as the operator would ask for a Warp array."""
        declared = self.operator.inputs.get(name)
        if value is None or isinstance(value, ArrayType):
            return
        if name == self.operator.topology_input and not isinstance(value, Registered):
            raise ContractError(f"{name} must be an int32 or int64 array, or a Topology")
        if isinstance(declared, Input) and (not declared.number or isinstance(value, tuple)):
            kind = "sequence" if isinstance(value, tuple) else type(value).__name__
            raise ContractError(f"{name} must be an array, not a {kind}")

    def outline(self, call: Arguments) -> Recipe:
        """Return a recipe that says what a call writes. It is remembered, and is never run."""
        kinds: list[Any] = []
        for name, value in call.items():
            # A compiler's symbolic number is no numbers.Real, so rule out the other types.
            is_number = name in self.forward.numbers and not isinstance(value, tuple | str)
            kinds.append((name, type, Number) if is_number else (name, type(value), value))
        return _outline(self, tuple(kinds))


@functools.lru_cache(256)
def _outline(bridge: Bridge, kinds: tuple[tuple[str, type, Any], ...]) -> Recipe:
    return bridge.recipe({name: value for name, _, value in kinds}, default_workspace("cpu"))
