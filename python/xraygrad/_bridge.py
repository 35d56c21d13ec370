"""What the PyTorch and JAX functions share: all that follows from an operator's definition."""

import inspect
import math
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import warp as wp

import xraygrad
from xraygrad._core.arguments import FLOATS, Array, Shape, Tabled, listing, require_choice
from xraygrad._core.call import PROTOCOL, Definition
from xraygrad._core.launch import compiling
from xraygrad._core.recipe import Layout, Recipe, gradient_name, seed_name
from xraygrad._core.workspace import Workspace, default_workspace
from xraygrad._ops.projection.geometry import Geometry
from xraygrad._ops.restraints.topology import outline
from xraygrad._util.errors import ContractError

_INTEGERS = [getattr(wp, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {dtype.__name__: dtype for dtype in (wp.bool, *FLOATS, *_INTEGERS)}


class Spec(NamedTuple):
    """Another library's array, without its contents."""

    shape: Shape
    dtype: str

    def view(self, name: str, device: wp.DeviceLike, address: int = 0) -> Array:
        """A Warp array over its memory, where a single number has one axis."""
        if self.dtype not in _DTYPES:
            raise ContractError(f"{name} has dtype {self.dtype}, which no operator takes")
        if len(self.shape) > 4:
            raise ContractError(f"{name} has {len(self.shape)} axes, over 4: reshape it")
        return wp.array(
            ptr=address, dtype=_DTYPES[self.dtype], shape=self.shape or (1,), device=device
        )


class Library(NamedTuple):
    """The few things that broadcasting needs of an array library."""

    array: Any
    broadcast_shapes: Callable[..., Any]
    broadcast_to: Callable[[Any, Any], Any]
    #: The float type that holds all these arrays.
    common_type: Callable[[list[Any]], Any]
    cast: Callable[[Any, Any], Any]
    float32: Any


def public_operators() -> dict[str, Any]:
    """Every public operator that is not a VJP, by name."""
    public = {name: getattr(xraygrad, name) for name in dir(xraygrad) if not name.endswith("_vjp")}
    return {name: value for name, value in public.items() if hasattr(value, "_definition")}


class Bridge:
    """An operator as a function that returns its results.

    Args:
        positional: Keywords that may also be given by position.
    """

    def __init__(self, op: Any, positional: Sequence[str] = ()) -> None:
        if not hasattr(op, "_definition") or op._definition.name.endswith("_vjp"):
            raise ContractError(f"op must be an xraygrad operator, such as xg.mse, not {op!r}")
        self.forward: Definition[Any] = op._definition
        self.backward: Definition[None] | None = op.vjp._definition if hasattr(op, "vjp") else None
        self.name, self.paired, self._doc = self.forward.name, self.forward.paired, op.__doc__
        self.flags = self.forward.flags
        given = self.forward.signature.parameters
        self.outputs = tuple(
            k for k in given if k.split("_")[0] == "out" and not k.startswith(gradient_name(""))
        )
        self.seeds = tuple(map(seed_name, self.outputs))
        own = [
            p.replace(
                annotation=p.empty, kind=p.POSITIONAL_OR_KEYWORD if k in positional else p.kind
            )
            for k, p in given.items()
            if k not in (*PROTOCOL, *self.outputs) and not k.startswith(gradient_name(""))
        ]
        #: The operator's own arguments, without those of the protocol and its outputs.
        self.arguments = tuple(p.name for p in own)
        slots = self.backward.signature.parameters if self.backward else {}
        self.differentiable = tuple(k for k in self.arguments if gradient_name(k) in slots)
        #: The argument from which a topology is built, if there is one; it follows ``xyz``.
        self.indexed = "indices" if self.forward.adapt else None
        options = (
            {"outputs": None, "validate": False} if len(self.outputs) > 1 else {"validate": False}
        )
        own += [
            inspect.Parameter(k, inspect.Parameter.KEYWORD_ONLY, default=v)
            for k, v in options.items()
        ]
        self._signature = inspect.Signature(own)
        self._positional = tuple(p.name for p in own if p.kind is not p.KEYWORD_ONLY)
        self._defaults = {p.name: p.default for p in own if p.default is not p.empty}
        self._names = {p.name for p in own}
        (self._several,) = typing.get_args(self.forward.signature.return_annotation)

    def function(self, call: Callable[[dict[str, Any]], Sequence[Any]], module: str) -> Any:
        """The function with this signature that passes ``call`` every argument by name.

        ``call`` returns one array or None for each output.
        """
        positional, defaults, names = self._positional, self._defaults, self._names
        signature, several = self._signature, self._several if len(self.outputs) > 1 else None

        def function(*args: Any, **keywords: Any) -> Any:
            given = {**dict(zip(positional, args)), **keywords}  # noqa: B905
            values = {**defaults, **given}
            if len(given) != len(args) + len(keywords) or values.keys() != names:
                signature.bind(*args, **keywords)  # raises Python's usual TypeError
            results = call(values)
            return results[0] if several is None else several(*results)

        # Code of its own, because torch.compile limits how often it compiles any one.
        code = function.__code__.replace(co_name=self.name, co_qualname=self.name)
        named = types.FunctionType(code, globals(), self.name, None, function.__closure__)
        named.__doc__ = (
            f"{inspect.cleandoc(self._doc or '')}\n\nThis form works on {module}'s arrays, "
            "has no ``out`` arguments, and validates only if asked. See :doc:`/frameworks`."
        )
        named.__module__, vars(named)["__signature__"] = f"xraygrad.{module}", signature
        return named

    def broadcast(self, values: dict[str, Any], library: Library) -> Any:
        """Bring a loss's arrays to shapes and types that it takes, with no copy if they are.

        Returns the shape of an unreduced result if that needs restoring, and otherwise None.
        """
        arrays = [k for k in self.arguments if isinstance(values[k], library.array)]
        inputs = [k for k in arrays if k in self.paired]
        if not inputs:
            return None
        first = values[inputs[0]]
        shape, dtype = first.shape, first.dtype
        if len(shape) <= 4 and all(
            values[k].shape == shape and (values[k].dtype == dtype or k in self.flags)
            for k in arrays
        ):
            return None
        for name in inputs:  # a variance, say, may be shared along the last axis
            if name in self.paired[2:] and len(shape) > 1 and values[name].shape == shape[:-1]:
                values[name] = values[name][..., None]
        shape = tuple(library.broadcast_shapes(*[values[k].shape for k in inputs]))
        dtype = library.common_type([values[k] for k in inputs if k not in self.flags])
        for name in arrays:
            array = values[name]
            if name not in self.flags and array.dtype != dtype:
                narrow = name not in inputs and dtype.itemsize < 4
                array = library.cast(array, library.float32 if narrow else dtype)
            trailing = (
                array.ndim <= len(shape) and tuple(array.shape) == shape[len(shape) - array.ndim :]
            )
            if name in inputs or len(shape) > 4 or not trailing:
                array = library.broadcast_to(array, shape)
            values[name] = (
                array.reshape(shape[0], math.prod(shape[1:])) if len(shape) > 4 else array
            )
        return shape if len(shape) > 4 and values["reduction"] == "none" else None

    def refuse_gradient(self, name: str, remedy: str) -> ContractError:
        """The error for a constant that is being differentiated."""
        takers = (
            f"only {listing(self.differentiable)} can" if self.differentiable else "nothing can"
        )
        return self.forward.error(
            f"{name} is a constant to {self.name}, where {takers} get a gradient: {remedy}"
        )

    def write(
        self, definition: Definition[Any], values: Mapping[str, Any], workspace: Workspace
    ) -> Recipe[Any]:
        """The recipe for arguments in which a Spec stands for each array."""
        arguments = {
            k: v.view(k, workspace.device) if isinstance(v, Spec) else v for k, v in values.items()
        }
        try:
            for name, value in values.items():
                if isinstance(value, Geometry) and value._arrays:
                    raise ContractError(
                        f"{name} holds Warp arrays: make it from host numbers, and fit the pose"
                    )
                if hasattr(value, "__array__") and np.ndim(value):
                    raise ContractError(
                        f"{name} is a {type(value).__module__} array: convert it first"
                    )
            if self.indexed and not isinstance(indices := arguments[self.indexed], Tabled):
                if not isinstance(indices, wp.array) or indices.dtype not in (wp.int32, wp.int64):
                    raise ContractError(
                        f"{self.indexed} must be an int32 or int64 array, or a Topology"
                    )
                arguments[self.indexed] = outline(indices.shape, len(arguments["xyz"]))
            with compiling:
                return definition.write(**arguments, workspace=workspace)
        except ContractError as refusal:
            raise definition.own(refusal) from None

    def layouts(
        self, values: Mapping[str, Any], outputs: Sequence[str] | None
    ) -> dict[str, Layout]:
        """Check a call, and give the layout of each output as the other library would shape it."""
        workspace = default_workspace("cpu")
        writes = dict(self.write(self.forward, values, workspace).writes)
        if outputs is not None:
            for output in outputs or [""]:
                require_choice("outputs", output, [k.removeprefix("out_") for k in self.outputs])
            usual = next(iter(writes.values()))
            asked = {f"out_{k}": Spec(usual.shape, usual.dtype.__name__) for k in outputs}
            writes = dict(self.write(self.forward, {**values, **asked}, workspace).writes)
        return {
            name: layout._replace(
                shape=()
                if layout.total
                else values[layout.like].shape
                if layout.like
                else layout.shape
            )
            for name, layout in writes.items()
        }


def run(definition: Definition[Any], arguments: dict[str, Any], validate: bool) -> None:
    """Run an operator whose outputs are all given, whatever tape may be recording."""
    try:
        prepared, arrays = definition.prepare(arguments)
        if validate:
            prepared.validate(arrays, prepared.launches)
        else:
            prepared.launches(arrays, prepared.workspace._status)
    except ContractError as refusal:
        raise definition.own(refusal) from None


def no_second_derivative(name: str) -> ContractError:
    """The error for differentiating a gradient."""
    return ContractError(
        f"{name} has first derivatives only: its gradient cannot be differentiated"
    )
