"""Making an elementwise loss from its value, its derivative and its domains."""

import dataclasses
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, cast

import warp as wp

from xraygrad._core.arguments import FLOATS, Array, listing, require_choice
from xraygrad._core.call import PROTOCOL
from xraygrad._core.elementwise.elements import BROADCAST, Elements
from xraygrad._core.elementwise.loss import REDUCTIONS, Loss
from xraygrad._core.pair import operator_pair
from xraygrad._core.recipe import CONDITIONED, Recipe, gradient_name
from xraygrad._util.errors import ContractError
from xraygrad_kernels.elementwise.program import Role
from xraygrad_kernels.losses.formula import Signature, condition_formula, loss_formula
from xraygrad_kernels.runtime.domains import FINITE, Domain, interval

Domains: TypeAlias = Mapping[str, str | tuple[Any, str]]
_RESERVED = {"weight", "mask", "reduction", "out", "seed", *PROTOCOL}


class LossOperator(Protocol):
    """What :func:`define_loss` returns."""

    vjp: Callable[..., None]

    def __call__(self, *inputs: Any, **keywords: Any) -> Array: ...


def _interval(name: str, text: object) -> Domain:
    try:
        return interval(str(text))
    except ValueError:
        raise ContractError(
            f"the domain of {name} must be an interval such as '[0, inf)', not {text!r}"
        ) from None


def _argument_names(role: str, function: object) -> tuple[str, ...]:
    if not isinstance(function, wp.Function):
        raise ContractError(f"{role} must be a function decorated with @wp.func, not {function!r}")
    return tuple(function.input_types)


def _require_type(name: str, function: Any, elements: Elements) -> None:
    """Refuse a function that is written only for types other than the arithmetic's."""
    overloads = [*function.user_overloads.values(), *function.user_templates.values()]
    firsts = (next(iter(overload.input_types.values())) for overload in overloads)
    kinds = {wp.float32 if kind is float else kind for kind in firsts}
    if kinds <= set(FLOATS) and elements.real not in kinds:
        raise ContractError(
            f"{name} computes {elements.dtype.__name__} input in {elements.real.__name__}, "
            f"which {function.key} does not take: annotate its arguments as wp.Float"
        )


@dataclasses.dataclass(frozen=True)
class _LossDefinition:
    """The arguments of :func:`define_loss`, and the recipes that follow from them."""

    name: str
    functions: tuple[Any, Any]
    arguments: tuple[str, ...]
    parameters: Mapping[str, Any]
    domains: Domains | Callable[..., Domains]
    differentiable: tuple[str, ...]
    reductions: tuple[str, ...]
    error_bound: str

    @property
    def switches(self) -> tuple[str, ...]:
        return tuple(k for k in self.arguments if isinstance(self.parameters.get(k), bool))

    @property
    def flags(self) -> tuple[str, ...]:
        declared = self.domains
        if callable(declared):
            declared = declared(**{name: self.parameters[name] for name in self.switches})
        return tuple(name for name, rule in declared.items() if rule == "bool")

    def _domains(self, values: Mapping[str, Any]) -> tuple[dict[str, Domain], dict[str, Any]]:
        """Each argument's interval, and the conditions that involve several arguments."""
        switches = {name: values[name] for name in self.switches}
        for name, value in switches.items():
            require_choice(name, value, (True, False))
        declared = self.domains(**switches) if callable(self.domains) else self.domains
        for name in declared.keys() - self.arguments:
            raise ContractError(f"domains names {name!r}, which is not {listing(self.arguments)}")
        joint = {name: rule for name, rule in declared.items() if isinstance(rule, tuple)}
        intervals = {
            k: _interval(k, text) for k, text in declared.items() if k not in (*joint, *self.flags)
        }
        return dict.fromkeys(self.arguments, FINITE) | intervals, joint

    def _elements(self, values: Mapping[str, Any], domains: Mapping[str, Domain]) -> Elements:
        first, *others = (name for name in self.arguments if name not in self.parameters)
        elements = Elements(first, values[first], domains[first], values["workspace"], FLOATS)
        either = (elements.dtype, elements.real)
        for name in others[:1]:
            elements.add(name, values[name], domains[name])
        for name in others[1:]:
            roles = (Role.SCALAR, Role.ELEMENT, Role.LEADING)
            if name in self.flags:
                elements.add_flags(name, values[name])
            else:
                elements.add(name, values[name], domains[name], roles, leading_axes=-1)
        for name, default in self.parameters.items():
            if isinstance(default, bool):
                elements.switches += [name] * values[name]
            elif isinstance(default, tuple) and values[name] is None:
                elements.add_derived(name, default[0], default[1], values[default[1]])
            else:
                elements.add(name, values[name], domains[name], (Role.SCALAR, *BROADCAST), either)
        if values["weight"] is not None:
            elements.add("weight", values["weight"], FINITE, BROADCAST, either)
        elements.add_mask(values["mask"])
        return elements

    def loss(self, values: Mapping[str, Any]) -> Loss:
        domains, joint = self._domains(values)
        elements = self._elements(values, domains)
        reals = tuple(name for name in self.arguments if name not in self.switches)
        signature = Signature(reals, tuple(values[name] for name in self.switches), elements.real)
        for name, (function, rule) in joint.items():
            elements.require_positive(condition_formula(function, signature, name), rule)
        for function in self.functions:
            _require_type(self.name, function, elements)
        results = ("out", *map(gradient_name, self.differentiable))
        weighted = "weight" in elements.operands
        formula = loss_formula(self.name, self.functions, signature, results, weighted)
        return Loss(elements, formula, values["reduction"], self.reductions)

    def operators(self, positional: Sequence[str], doc: str, module: str) -> tuple[Any, Any]:
        """The loss and its VJP."""
        defaults = {k: None if isinstance(v, tuple) else v for k, v in self.parameters.items()}
        defaults |= {"weight": None, "mask": None, "reduction": self.reductions[0]}
        leading = [k for k in self.arguments if k not in self.parameters] + list(positional)

        def write(values: Mapping[str, Any]) -> Recipe[Any]:
            loss = self.loss(values)
            gradients = {k: values[gradient_name(k)] for k in self.differentiable}
            make, value = (loss.vjp, "seed") if "seed" in values else (loss.forward, "out")
            guarantee = CONDITIONED._replace(error_bound=self.error_bound)
            return dataclasses.replace(make(values[value], gradients), guarantee=guarantee)

        return operator_pair(
            self.name, write, leading, defaults, self.differentiable, doc, "losses", module
        )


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
) -> LossOperator:
    """Make a loss operator from two ``wp.func`` of one element. See :doc:`/losses`.

    It has everything that the built-in losses have: four dtypes, weights, masks, reductions,
    validation, the tape, one-pass gradients and plans. Its VJP is its ``vjp`` attribute.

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
        reductions: Those allowed, the default first. ``"batchmean"`` may be among them.
        positional: Keywords that may also follow the inputs by position.
        error_bound: What its plans' ``guarantee`` says of one element's error.
        doc: The operator's docstring; by default that of ``value``.
    """
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ContractError(f"name={name!r} must be an ASCII identifier")
    arguments, defaults = _argument_names("value", value), dict(parameters or {})
    if len(_argument_names("derivative", derivative)) != len(arguments):
        raise ContractError(f"derivative must take the same arguments as value: {arguments}")
    for taken in (k for k in arguments if k in _RESERVED or k.startswith("out_grad_")):
        raise ContractError(f"value has an argument {taken!r}, a keyword of every loss: rename it")
    for key, default in defaults.items():
        require_choice("parameter", key, arguments)
        if not isinstance(default, numbers.Real | tuple):
            raise ContractError(f"the default of {key} must be a number or a bool, not {default!r}")
    inputs = [k for k in arguments if k not in defaults]
    wanted = tuple(inputs if differentiable is None else differentiable)
    if not wanted or not reductions:
        raise ContractError("a loss needs at least one differentiable input and one reduction")
    for what, names, choices in (
        ("differentiable", wanted, inputs),
        ("reduction", reductions, REDUCTIONS),
        ("positional", positional, [*defaults, "weight", "mask", "reduction"]),
    ):
        for key in names:
            require_choice(what, key, choices)
    definition = _LossDefinition(
        name,
        (value, derivative),
        arguments,
        defaults,
        domains or {},
        wanted,
        tuple(reductions),
        error_bound,
    )
    if definition.switches != arguments[len(arguments) - len(definition.switches) :]:
        raise ContractError(f"value must take its switches, {definition.switches}, last")
    definition._domains(defaults)
    for key in definition.flags:
        require_choice("bool input", key, [k for k in inputs[2:] if k not in wanted] or [None])
    module = sys._getframe(1).f_globals.get("__name__", __name__)
    loss, _ = definition.operators(positional, doc or value.__doc__ or "", module)
    loss._definition.paired = tuple(inputs)
    loss._definition.flags = ("mask", *definition.flags)
    return cast(LossOperator, loss)
