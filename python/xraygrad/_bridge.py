"""What the PyTorch and JAX functions share: all that follows from an operator's definition."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import warp as wp

import xraygrad
from xraygrad._core.arguments import FLOATS, ArrayType, Shape, listing, require_choice
from xraygrad._core.definition import CALL_KEYWORDS, Definition, definition_of, make_function
from xraygrad._core.operator import Arguments, Output, seed_name
from xraygrad._core.recipe import Recipe, Wanted
from xraygrad._core.workspace import Workspace, default_workspace
from xraygrad._util.errors import ContractError

_INTEGERS = [getattr(wp, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {dtype.__name__: dtype for dtype in (wp.bool, *FLOATS, *_INTEGERS)}


def array_type(name: str, shape: Sequence[int], dtype: str) -> ArrayType:
    """Return another library's array as Warp would have it, where a single number has one axis."""
    if dtype not in _DTYPES:
        raise ContractError(f"{name} has dtype {dtype}, which no operator takes")
    if len(shape) > 4:
        raise ContractError(f"{name} has {len(shape)} axes, over 4: reshape it")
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


def no_second_derivative(name: str) -> ContractError:
    """Return the error for differentiating a gradient."""
    return ContractError(
        f"{name} has first derivatives only: its gradient cannot be differentiated"
    )


class Bridge:
    """An operator, seen as a function that returns its results."""

    def __init__(self, op: Any) -> None:
        self.forward = definition_of(op)
        if self.forward.is_vjp:
            raise ContractError(f"op must be an xraygrad operator, such as xg.mse, not {op!r}")
        self.backward: Definition | None = op.vjp._definition if hasattr(op, "vjp") else None
        self.name, self.operator, self._doc = self.forward.name, self.forward.operator, op.__doc__
        self.outputs = tuple(self.forward.outputs)
        self.seeds = tuple(map(seed_name, self.outputs))
        #: The operator's own arguments, without its outputs and the keywords of every call.
        self.arguments = tuple(
            name
            for name in self.forward.signature.parameters
            if name not in (*CALL_KEYWORDS, *self.outputs) and not name.startswith("out_grad_")
        )
        gradients = self.backward.gradients if self.backward else []
        self.differentiable = tuple(name for name in self.arguments if name in gradients)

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
            slot.replace(
                annotation=slot.empty,
                kind=slot.POSITIONAL_OR_KEYWORD if name in positional else slot.kind,
            )
            for name, slot in self.forward.signature.parameters.items()
            if name in self.arguments
        ]
        if len(self.outputs) > 1:
            slots.append(inspect.Parameter("outputs", inspect.Parameter.KEYWORD_ONLY, default=None))
        slots.append(inspect.Parameter("validate", inspect.Parameter.KEYWORD_ONLY, default=False))
        warp_only = r"\n    (out|out_\w+|workspace|stream|tape):.*(\n        .*)*"
        doc = (
            f"{re.sub(warp_only, '', inspect.cleandoc(self._doc or ''))}\n\nThis form works on "
            f"{library}'s arrays, returns its results, and validates only if asked. A reduced "
            "result has no axes. See :doc:`/frameworks`."
        )
        return make_function(self.name, f"xraygrad.{library}", doc, inspect.Signature(slots), body)

    def result(self, results: Sequence[Any], shape: Shape | None) -> Any:
        """Return what the function returns, given an array or None for each output."""
        if self.operator.result_type is not None:
            return self.operator.result_type(*results)
        return results[0] if shape is None else results[0].reshape(shape)

    def refuse_gradient(self, name: str, remedy: str) -> ContractError:
        """Return the error for a constant that is being differentiated."""
        takers = f"only {listing(self.differentiable)}" if self.differentiable else "nothing"
        return self.operator.error(
            f"{name} is a constant to {self.name}, where {takers} can get a gradient: {remedy}"
        )

    def recipe(
        self,
        definition: Definition,
        arguments: Arguments,
        outputs: Sequence[str] | None = None,
        workspace: Workspace | None = None,
    ) -> Recipe:
        """Check a call in which an ``ArrayType`` stands for each array.

        Args:
            definition: ``forward`` or ``backward``.
            arguments: The call's arguments.
            outputs: The outputs that the caller chose, without their prefix ``out_``.
            workspace: One on the device for which to lay out the steps; by default the CPU.
        """
        workspace = workspace or default_workspace("cpu")
        try:
            for name, value in arguments.items():
                if hasattr(value, "__array__") and np.ndim(value):
                    raise ContractError(
                        f"{name} is a {type(value).__module__} array: convert it first"
                    )
            unpacked = self.operator.unpack(dict(arguments), workspace)
            for name in self.operator.inputs:
                if isinstance(unpacked.get(name), wp.array):
                    raise ContractError(
                        f"{name} is a Warp array, which another library cannot see: make the "
                        "geometry from host numbers, and fit the pose"
                    )
            for output in () if outputs is None else outputs or [""]:
                require_choice("outputs", output, [k.removeprefix("out_") for k in self.outputs])
                unpacked[f"out_{output}"] = Wanted
            return Recipe(definition, unpacked, workspace)
        except ContractError as refusal:
            raise definition.as_own_error(refusal) from None
