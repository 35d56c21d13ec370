"""Making a loss operator from a user's value, derivative and domains."""

import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from inspect import Parameter as Slot
from inspect import Signature
from typing import Any, ClassVar, Protocol, TypeAlias

import warp as wp

from xraygrad._core.arguments import Array, listing, require_choice
from xraygrad._core.call import call
from xraygrad._core.definition import CALL_KEYWORDS, make_function, operator, vjp_of
from xraygrad._core.inputs import SWITCH, Choice, Input
from xraygrad._core.operator import Arguments, gradient_name
from xraygrad._core.workspace import Workspace
from xraygrad._ops.losses.operator import (
    PER_ROW,
    TRUTH_VALUES,
    Loss,
    Paired,
    Parameter,
    loss_inputs,
)
from xraygrad._util.errors import ContractError
from xraygrad_kernels.runtime.domains import Domain, interval
from xraygrad_kernels.runtime.warp_internals import parameter_names

Domains: TypeAlias = Mapping[str, str | tuple[Any, str]]
_RESERVED = {"weight", "mask", "reduction", "out", "seed", *CALL_KEYWORDS}


class LossOperator(Protocol):
    """What :func:`define_loss` returns."""

    vjp: Callable[..., None]

    def __call__(self, *inputs: Any, **keywords: Any) -> Array: ...


def _read_domains(
    domains: Domains | Callable[..., Domains], arguments: Sequence[str], switches: Arguments
) -> dict[str, Any]:
    """Return each argument's rule under these switches: a Domain, a condition or "bool"."""
    rules: dict[str, Any] = dict(domains(**switches) if callable(domains) else domains)
    for name, rule in rules.items():
        if name not in arguments:
            raise ContractError(f"domains names {name!r}, which is not {listing(arguments)}")
        if rule != "bool" and not isinstance(rule, tuple):
            try:
                rules[name] = interval(str(rule))
            except ValueError:
                raise ContractError(
                    f"the domain of {name} must be an interval such as '[0, inf)', not {rule!r}"
                ) from None
    return rules


class _UsersLoss(Loss):
    """A loss whose domains are as :func:`define_loss` takes them."""

    domains: ClassVar[Any]
    second_order_remedy = "pass second_derivative to define_loss"

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        names = parameter_names(self.functions[0])
        self._rules = _read_domains(type(self).domains, names, self._switches)

    def domain(self, name: str) -> Domain | None:
        rule = self._rules.get(name)
        return rule if isinstance(rule, Domain) else super().domain(name)

    def conditions(self) -> Mapping[str, tuple[Any, str]]:
        return {k: rule for k, rule in self._rules.items() if not isinstance(rule, Domain | str)}


def _argument_names(role: str, function: object) -> tuple[str, ...]:
    if not isinstance(function, wp.Function):
        raise ContractError(f"{role} must be a function decorated with @wp.func, not {function!r}")
    return parameter_names(function)


def _public_function(
    name: str, module: str, doc: str, positional: Sequence[str], defaults: Arguments
) -> Any:
    slots = [
        Slot(
            key,
            Slot.POSITIONAL_OR_KEYWORD if key in positional else Slot.KEYWORD_ONLY,
            default=defaults.get(key, Slot.empty),
        )
        for key in dict.fromkeys([*positional, *defaults])
    ]
    made = make_function(name, module, doc, Signature(slots), lambda given: call(made, given))
    return made


def define_loss(
    name: str,
    value: Any,
    derivative: Any,
    *,
    parameters: Mapping[str, Any] | None = None,
    domains: Domains | Callable[..., Domains] | None = None,
    differentiable: Sequence[str] | None = None,
    reductions: Sequence[str] = ("mean", "sum", "none"),
    positional: Sequence[str] = (),
    error_bound: str = "that of the functions which define it",
    doc: str | None = None,
    second_derivative: Any = None,
) -> LossOperator:
    """Make a loss operator from two or three ``wp.func`` of one element. See :doc:`/losses`.

    It has everything that the built-in losses have: four dtypes, weights, masks, reductions,
    validation, the tape, one-pass gradients, forward mode and plans. Its VJP is its ``vjp``
    attribute.

    Args:
        name: The operator's name.
        value: The loss of one element. Its arguments' names become the operator's. Annotate them
            as ``wp.Float`` to serve every dtype, or as ``float`` for all but float64.
        derivative: Takes the same arguments, and returns a vector of the derivatives in the
            ``differentiable`` inputs, or a number if there is only one.
        parameters: The arguments that are keywords, with their defaults; the rest are inputs.
            A bool is a switch, compiled in; the functions take those last. A pair such as
            ``(sigma_floor, "sigma")`` has that operator compute the default from that input.
        domains: An interval such as ``"[0, 1)"`` for each argument that must be more than just
            finite; or ``"bool"`` for an input after the second that is a bool or uint8 array,
            which the functions get as a number. For a condition on several, give a pair: a
            ``wp.func`` of all the arguments that must be positive, and the rule in words. If
            domains depend on the switches, pass a function that takes those by name and returns
            the mapping.
        differentiable: The inputs that get gradients; all by default.
        reductions: Those allowed, the default first. ``"batchmean"`` may be among them. One that
            allows ``"sum"`` also allows ``"batch"``.
        positional: Keywords that may also follow the inputs by position.
        error_bound: What its plans' ``guarantee`` says of one element's error.
        doc: The operator's docstring; by default that of ``value``.
        second_derivative: Takes the same arguments, and returns the symmetric matrix of second
            derivatives in the ``differentiable`` inputs, or a number if there is only one. Without
            it, asking for a second derivative is an error.
    """
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ContractError(f"name={name!r} must be an ASCII identifier")
    arguments, defaults = _argument_names("value", value), dict(parameters or {})
    derivatives = {"derivative": derivative}
    if second_derivative is not None:
        derivatives["second_derivative"] = second_derivative
    for role, function in derivatives.items():
        if len(_argument_names(role, function)) != len(arguments):
            raise ContractError(f"{role} must take the same arguments as value: {arguments}")
    for taken in (k for k in arguments if k in _RESERVED or k.startswith("out_grad_")):
        raise ContractError(f"value has an argument {taken!r}, a keyword of every loss: rename it")
    for key, default in defaults.items():
        require_choice("parameter", key, arguments)
        if not isinstance(default, numbers.Real | tuple):
            raise ContractError(f"the default of {key} must be a number or a bool, not {default!r}")
    data = [k for k in arguments if k not in defaults]
    wanted = tuple(data if differentiable is None else differentiable)
    if not wanted or not reductions:
        raise ContractError("a loss needs at least one differentiable input and one reduction")
    for what, names, choices in (
        ("differentiable", wanted, data),
        ("reduction", reductions, ("none", "sum", "mean", "batchmean", "batch")),
        ("positional", positional, [*defaults, "weight", "mask", "reduction"]),
    ):
        for key in names:
            require_choice(what, key, choices)
    switches = {k: defaults[k] for k in arguments if isinstance(defaults.get(k), bool)}
    if tuple(switches) != arguments[len(arguments) - len(switches) :]:
        raise ContractError(f"value must take its switches, {tuple(switches)}, last")
    rules = _read_domains(domains or {}, arguments, switches)

    inputs: dict[str, Input | Choice] = {}
    for key in data:
        inputs[key] = replace(
            Paired() if key in data[:2] else PER_ROW, differentiable=key in wanted
        )
    for key, default in defaults.items():
        if isinstance(default, tuple):
            inputs[key], defaults[key] = Parameter(optional=True, default_from=default), None
        else:
            inputs[key] = SWITCH if key in switches else Parameter()
    for key in (k for k, rule in rules.items() if rule == "bool"):
        require_choice("bool input", key, [k for k in data[2:] if k not in wanted] or [None])
        inputs[key] = TRUTH_VALUES
    declarations = {
        "functions": (value, derivative, second_derivative),
        "has_second_derivatives": second_derivative is not None,
        "inputs": loss_inputs(reductions, **inputs),
        "derivative_inputs": wanted,
        "domains": domains or {},
        "error_bound": error_bound,
    }

    module, leading = sys._getframe(1).f_globals.get("__name__", __name__), [*data, *positional]
    defaults |= {"weight": None, "mask": None, "reduction": reductions[0]}
    gradients = dict.fromkeys(map(gradient_name, wanted))
    keywords = defaults | {"out": None} | gradients | CALL_KEYWORDS
    loss = _public_function(name, module, doc or value.__doc__ or "", leading, keywords)
    operator(type(name, (_UsersLoss,), declarations))(loss)
    keywords = defaults | {"seed": None} | gradients | CALL_KEYWORDS
    del keywords["tape"]
    vjp_doc = f"Compute the VJP of {name}, for a ``seed`` like its result. See :doc:`/losses`."
    vjp_of(loss)(_public_function(f"{name}_vjp", module, vjp_doc, leading, keywords))
    loss.vjp.__qualname__ = f"{name}.vjp"  # This is how pickle finds it.
    return loss
