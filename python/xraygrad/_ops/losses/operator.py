"""The base of the losses that are defined by a value and the derivatives of one element."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import warp as wp

from xraygrad._core.arguments import FLOATS, MASKS, ArrayType, Shape
from xraygrad._core.elementwise.broadcasting import (
    MAX_AXES,
    holds_truth_values,
    is_trailing,
    spread,
)
from xraygrad._core.elementwise.loss import UNMASKED_COUNT, ElementwiseLoss
from xraygrad._core.elementwise.operator import MASK, SHARED, ElementInput
from xraygrad._core.inputs import SWITCH, Arithmetic, Choice, Input, SameAsFirst
from xraygrad._core.operator import Arguments, ArrayLibrary, Inputs, gradient_name
from xraygrad._core.recipe import Recipe
from xraygrad._core.steps import Rebound, Scratch, Step
from xraygrad._core.validation import DomainCheck
from xraygrad._core.workspace import Workspace
from xraygrad._util.errors import ContractError
from xraygrad_kernels.elementwise.program import Formula, Operand, Role
from xraygrad_kernels.elementwise.signature import Signature
from xraygrad_kernels.elementwise.tangents import Derivatives
from xraygrad_kernels.losses.formula import condition_formula, loss_formula
from xraygrad_kernels.runtime.domains import POSITIVE
from xraygrad_kernels.runtime.warp_internals import first_parameter_types, parameter_names


@dataclass(frozen=True)
class Paired(ElementInput):
    """Data that are compared element by element. In PyTorch and JAX, these broadcast together."""

    differentiable: bool = True


@dataclass(frozen=True)
class Parameter(ElementInput):
    """A constant: a number, or an array of one element, of the data's shape or its last axes."""

    dtypes: tuple[type, ...] = (SameAsFirst, Arithmetic)
    number: bool = True
    roles: tuple[Role, ...] = SHARED
    #: An operator and the name of an input, from which it computes the default at every call.
    default_from: tuple[Any, str] | None = None


#: Data that may also be a number, or have one value for each row, as a variance may.
PER_ROW = Paired(
    dtypes=(SameAsFirst, Arithmetic),
    number=True,
    roles=(Role.ELEMENT, Role.LEADING, Role.DEVICE_SCALAR),
    leading_axes=-1,
)
#: Truth values, which the loss's functions get as 0 or 1.
TRUTH_VALUES = Paired(dtypes=MASKS, domain=None, differentiable=False, number=True, roles=SHARED)


def loss_inputs(
    reductions: Sequence[str] = ("mean", "sum", "none"), /, **own: Input | Choice
) -> Inputs:
    """Return a loss's inputs, given those that its functions take. "sum" brings "batch" too."""
    weight = Parameter(number=False, optional=True)
    allowed = dict.fromkeys([*reductions, "batch"] if "sum" in reductions else reductions)
    return {**own, "weight": weight, "mask": MASK, "reduction": Choice(tuple(allowed))}


class Loss(ElementwiseLoss):
    """A subclass gives ``functions``, and ``inputs`` from :func:`loss_inputs`."""

    float_types = FLOATS
    #: Three ``wp.func`` of one element: the loss, and its gradient and its Hessian in the
    #: differentiable inputs. The last is None if the loss has no second derivatives.
    functions: ClassVar[tuple[Any, Any, Any]]
    #: The order of those derivatives, if it is not that of the inputs.
    derivative_inputs: ClassVar[Sequence[str]] = ()
    #: Whether PyTorch's loss of this kind warns of an input and a target of different shapes.
    warns_of_broadcast: ClassVar[bool] = False

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        for function in filter(None, self.functions):
            kinds = {
                wp.float32 if kind is float else kind for kind in first_parameter_types(function)
            }
            if kinds <= set(FLOATS) and self.real not in kinds:
                raise ContractError(
                    f"{self.dtype.__name__} input is computed in {self.real.__name__}, which "
                    f"{function.key} does not take: annotate its arguments as wp.Float"
                )
        own = parameter_names(self.functions[0])
        self._switches = {name: arguments[name] for name in own if self.inputs[name] is SWITCH}
        numbers = tuple(name for name in own if name not in self._switches)
        self._signature = Signature(numbers, tuple(self._switches.values()), self.real)
        #: The steps that compute default parameters, and where each leaves its result.
        self._default_steps: list[Step] = []
        self._default_fields: dict[str, Scratch] = {}
        self._default_sources: list[str] = []
        for name, declared in self.inputs.items():
            if isinstance(declared, Parameter) and declared.default_from and name not in arguments:
                self._compute_default(name, *declared.default_from, workspace)
        self.operands = {name: self.operands[name] for name in self.inputs if name in self.operands}

    def _compute_default(self, name: str, op: Any, source: str, workspace: Workspace) -> None:
        """Put another operator's steps first, with their result in the scratch's header."""
        arguments = op._definition.bind(self.arrays.get(source, 0.0))
        recipe = Recipe(op._definition, arguments, workspace)
        slot = Scratch(UNMASKED_COUNT.size * (1 + len(self._default_fields)), 8)
        self._default_fields[f"of_{name}"] = slot
        self.operands[name] = Operand(name, Role.DEVICE_SCALAR, recipe.writes["out"].dtype)
        replacements = arguments | {"out": slot, op._definition.first_input: source}
        self._default_steps += [Rebound(step, replacements) for step in recipe.steps]
        self._default_sources.append(source)

    @property
    def pooled_inputs(self) -> tuple[str, ...]:
        return tuple(self._default_sources)

    def conditions(self) -> Mapping[str, tuple[Any, str]]:
        """Return the conditions that involve several inputs, by the input that takes the blame.

        Each is a ``wp.func`` of the loss's arguments that must be positive, and the rule in words.
        """
        return {}

    def derivatives(self) -> Derivatives:
        paired = [k for k, v in self.inputs.items() if isinstance(v, Paired) and v.differentiable]
        value, first, second = self.functions
        inputs, weighted = tuple(self.derivative_inputs or paired), "weight" in self.operands
        return Derivatives(value.key, first, second, self._signature, inputs, weighted=weighted)

    def formula(self) -> Formula:
        d = self.derivatives()
        results = ("out", *map(gradient_name, d.inputs))
        return loss_formula(d.name, self.functions[:2], d.signature, results, d.weighted)

    def program_steps(
        self,
        formula: Formula | None,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        **fields: Any,
    ) -> list[Step]:
        if formula is None:  # A plain domain check reads only the arrays that were given.
            return super().program_steps(formula, inputs, outputs, **fields)
        fields |= self._default_fields
        return self._default_steps + super().program_steps(formula, inputs, outputs, **fields)

    def domain_checks(self, arrays: Mapping[str, ArrayType]) -> list[DomainCheck]:
        checks = super().domain_checks(arrays)
        for name, (function, rule) in self.conditions().items():
            blamed = self.operands[name]._replace(domain=POSITIVE._replace(rule=rule))
            operands = list((self.operands | {name: blamed}).values())
            checks.append(
                self.check_of(condition_formula(function, self._signature, name), operands)
            )
        return checks

    def variant(self, selected: Sequence[str]) -> str:
        return super().variant([*selected, *(name for name, on in self._switches.items() if on)])

    @classmethod
    def broadcast(cls, arguments: dict[str, Any], library: ArrayLibrary) -> Shape | None:
        """The paired inputs broadcast by NumPy's rule, and are promoted to one float type."""
        inputs: Any = cls.inputs
        given = [name for name in inputs if isinstance(arguments[name], library.array)]
        shape, dtype = arguments[given[0]].shape, arguments[given[0]].dtype
        floats, fits = [], len(shape) <= MAX_AXES
        for name in given:
            array = arguments[name]
            if wp.bool not in inputs[name].dtypes:
                floats.append(name)
                fits = fits and array.dtype == dtype
            elif not holds_truth_values(array, library):
                arguments[name] = library.cast(array, library.bool)
            fits = fits and array.shape == shape
        if fits:
            return None
        paired = [name for name in given if isinstance(inputs[name], Paired)]
        if cls.warns_of_broadcast and paired[1:] and arguments[paired[1]].shape != shape:
            library.warn_of_broadcast(
                f"Using a target size ({tuple(arguments[paired[1]].shape)}) that is different to "
                f"the input size ({tuple(shape)}). They are broadcast together, which is seldom "
                "what is meant: give them one shape."
            )
        for name in paired:
            if _is_per_row(inputs[name], arguments[name].shape, shape):
                arguments[name] = arguments[name][..., None]
        shape = tuple(library.broadcast_shapes(*[arguments[name].shape for name in paired]))
        dtype = library.common_type([arguments[name] for name in paired if name in floats])
        for name in given:
            array = arguments[name]
            if name in floats and array.dtype != dtype:
                keeps_precision = name not in paired and dtype.itemsize < 4
                array = library.cast(array, library.float32 if keeps_precision else dtype)
            if name in paired or len(shape) > MAX_AXES or not is_trailing(array.shape, shape):
                array = spread(array, shape, library)
            arguments[name] = array
        return shape if len(shape) > MAX_AXES and arguments["reduction"] == "none" else None


def _is_per_row(declared: Paired, shape: Any, full: Any) -> bool:
    """Return whether an array has one value for each row, which NumPy's rule would not allow."""
    if Role.TRAILING in declared.roles and shape == full[1:]:
        return False
    return declared.number and len(full) > 1 and shape == full[:-1]
