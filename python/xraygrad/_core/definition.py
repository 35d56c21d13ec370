"""Tying a public function to the operator that it calls."""

import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

from xraygrad._core.inputs import Input
from xraygrad._core.operator import Operator, gradient_name
from xraygrad._util.errors import ContractError

Function = TypeVar("Function", bound=Callable[..., Any])

#: The keywords that every operator takes, with their defaults.
CALL_KEYWORDS = {"workspace": None, "stream": None, "tape": None, "validate": True}


class Definition:
    """A public function: an operator's own, or its VJP."""

    def __init__(self, function: Any, operator: type[Operator], is_vjp: bool) -> None:
        self.name: str = function.__name__
        self.operator, self.is_vjp = operator, is_vjp
        self.signature = inspect.signature(function)
        names = self.signature.parameters
        self.first_input = next(iter(names))
        #: The inputs whose gradients it can write.
        self.gradients = [name for name in operator.inputs if gradient_name(name) in names]
        self.outputs = [k for k in names if k.split("_")[0] == "out" and "out_grad_" not in k]
        self.seeds = [name for name in names if is_vjp and name.split("_")[0] == "seed"]
        #: The inputs that may be Python numbers.
        self.numbers = {k for k, v in operator.inputs.items() if isinstance(v, Input) and v.number}

    def bind(self, *args: Any, **keywords: Any) -> dict[str, Any]:
        """Return every argument of such a call by name, or raise Python's usual TypeError."""
        return _bind(self.name, self.signature, args, keywords)

    def as_own_error(self, error: ContractError) -> BaseException:
        """Return the error as this operator's kind of ContractError."""
        return self.operator.error(*error.args).with_traceback(error.__traceback__)


def definition_of(op: Any) -> Definition:
    """Return the definition of a function that a caller says is an operator."""
    if not hasattr(op, "_definition"):
        raise ContractError(f"op must be an xraygrad operator, such as xg.transmit, not {op!r}")
    return op._definition


def operator(defined_by: type[Operator]) -> Callable[[Function], Function]:
    """Declare the public function of an operator. The function itself is not wrapped."""

    def declare(function: Function) -> Function:
        vars(function)["_definition"] = Definition(function, defined_by, is_vjp=False)
        return function

    return declare


def vjp_of(op: Any) -> Callable[[Function], Function]:
    """Declare the VJP of a public function, which also becomes that one's ``vjp`` attribute."""

    def declare(function: Function) -> Function:
        vars(function)["_definition"] = Definition(function, op._definition.operator, is_vjp=True)
        op.vjp = function
        return function

    return declare


def _bind(name: str, signature: inspect.Signature, args: Any, keywords: Any) -> dict[str, Any]:
    try:
        bound = signature.bind(*args, **keywords)
    except TypeError as mismatch:
        raise TypeError(f"{name}(): {mismatch}") from None
    bound.apply_defaults()
    return dict(bound.arguments)


def make_function(
    name: str, module: str, doc: str, signature: inspect.Signature, body: Callable[[Any], Any]
) -> Any:
    """Make a function, for a signature that is not known until run time.

    It passes ``body`` a dictionary of all its arguments.
    """
    parameters = signature.parameters.values()
    positional = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    names = {p.name for p in parameters}

    def function(*args: Any, **keywords: Any) -> Any:
        given = {**dict(zip(positional, args)), **keywords}  # noqa: B905
        arguments = {**defaults, **given}
        if len(given) != len(args) + len(keywords) or arguments.keys() != names:
            _bind(name, signature, args, keywords)  # This raises, and is too slow for every call.
        return body(arguments)

    # Each gets code of its own, because torch.compile limits how often it compiles any one.
    code = function.__code__.replace(co_name=name, co_qualname=name)
    made = types.FunctionType(code, globals(), name, None, function.__closure__)
    made.__module__, made.__doc__, vars(made)["__signature__"] = module, doc, signature
    return made
