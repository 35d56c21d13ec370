"""Recipes: what one kind of call reads, writes and launches, and the same loaded on a device.

Which of an operator's methods a call needs is decided here, and nowhere else:

================== ============ ============= =================
the function       no tangents  tangents      two sets of them
================== ============ ============= =================
the operator's own ``forward``  ``jvp``       ``second_jvp``
its VJP            ``vjp``      ``hvp``
================== ============ ============= =================
"""

import numbers
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import warp as wp

from xraygrad._core.arguments import HALVES, ArrayType, listing, require_array
from xraygrad._core.definition import CALL_KEYWORDS, Definition
from xraygrad._core.inputs import Number
from xraygrad._core.launch import Launches, compiling
from xraygrad._core.operator import (
    Arguments,
    Output,
    gradient_name,
    second_tangent_name,
    seed_name,
    tangent_name,
)
from xraygrad._core.steps import Rebound, Step
from xraygrad._core.validation import Validator, passes_screening
from xraygrad._core.workspace import Workspace
from xraygrad._util.errors import ContractError


class Wanted:
    """Given for an output, this asks for it in whatever shape and dtype it has."""


def _describe(definition: Definition, name: str, value: object) -> object:
    """Return what the operator may know of an argument."""
    if isinstance(value, wp.array):
        return ArrayType(require_array(name, value).shape, value.dtype)
    return Number if name in definition.numbers and isinstance(value, numbers.Real) else value


def no_such_derivative(definition: Definition, order: int) -> ContractError:
    """Return the error for a derivative that an operator lacks."""
    name, remedy = definition.name.removesuffix("_vjp"), definition.operator.second_order_remedy
    if order > 2:
        return ContractError(
            f"{name} has first and second derivatives only, and this needs a third"
        )
    message = f"{name} has first derivatives only, and this needs a second"
    return ContractError(f"{message}: {remedy}" if remedy else message)


class Recipe:
    """One kind of call, checked: it serves every call with the same shapes, dtypes and options.

    It keeps none of the caller's arrays, though it may keep tables that its operator has made.

    Args:
        definition: The function that is called.
        arguments: Its arguments, unpacked. An ``ArrayType`` may stand for an array.
        workspace: The workspace for whose device the steps are laid out.
    """

    def __init__(self, definition: Definition, arguments: Arguments, workspace: Workspace) -> None:
        given = {
            name: _describe(definition, name, value)
            for name, value in arguments.items()
            if value is not None and name not in CALL_KEYWORDS
        }
        self.definition = definition
        #: The type of every array that was given.
        self.types = {name: value for name, value in given.items() if isinstance(value, ArrayType)}
        if definition.is_vjp:
            gradients = [gradient_name(name) for name in definition.gradients]
            for what, names in (("seed", definition.seeds), ("gradient", gradients)):
                if given.keys().isdisjoint(names):
                    raise ContractError(f"no {what} was given: pass {listing(names)}")
        with compiling:
            self.operator = operator = definition.operator(given, workspace)
            self._check_outputs(given)
            #: The dtype of each gradient that it writes, by its input's name.
            self.gradients = {
                name: self._gradient_dtype(name, given[gradient_name(name)])
                for name in definition.gradients
                if gradient_name(name) in given
            }
            #: The inputs that have a tangent, and those that have a second one.
            self.tangents = self._with_tangents(given, tangent_name)
            self.second_tangents = self._with_tangents(given, second_tangent_name)
            try:
                self.steps = self._make_steps()
            except NotImplementedError:
                raise ContractError(
                    f"{definition.name} has no forward mode, so it takes no tangents"
                ) from None
        self.seeds = [seed_name(name) for name in operator.outputs if definition.is_vjp]
        #: Every array that the steps write.
        self.writes = {} if definition.is_vjp else dict(operator.outputs)
        for name, dtype in self.gradients.items():
            self.writes[gradient_name(name)] = Output(operator.arrays[name].shape, dtype, like=name)

    def _with_tangents(self, given: Arguments, name_of: Callable[[str], str]) -> list[str]:
        names = [name for name in self.operator.inputs if name_of(name) in given]
        for name in names:
            if name not in self.operator.differentiable:
                raise ContractError(
                    f"{name} has a tangent, but it is not an array that can be differentiated"
                )
            shape, dtype = self.operator.arrays[name]
            require_array(name_of(name), given[name_of(name)], (dtype,), shape)
        return names

    def _make_steps(self) -> Sequence[Step]:
        operator, tangents, is_vjp = self.operator, self.tangents, self.definition.is_vjp
        if self.second_tangents or (tangents and self.gradients):
            if not operator.has_second_derivatives:
                raise no_such_derivative(self.definition, 2)
            if is_vjp:
                return operator.hvp(tangents, self.gradients)
            if self.gradients:
                raise ContractError("a gradient's tangent comes from the VJP: pass op.vjp")
            return operator.second_jvp(tangents, self.second_tangents)
        if tangents == [linear := operator.linear_in]:
            return [Rebound(step, {linear: tangent_name(linear)}) for step in operator.forward()]
        if tangents:
            return operator.jvp(tangents)
        if is_vjp:
            return operator.vjp(self.gradients, accumulate=False)
        if self.gradients:
            return operator.forward_with_gradients(self.gradients)
        return operator.forward()

    def _check_outputs(self, given: Arguments) -> None:
        """Hold the caller's arrays to the operator's outputs. In a VJP those arrays are seeds."""
        outputs = self.operator.outputs
        for name, output in outputs.items():
            argument = seed_name(name) if self.definition.is_vjp else name
            if given.get(argument, Wanted) is not Wanted:
                dtypes = (output.dtype, wp.float64) if output.total else (output.dtype,)
                array = require_array(argument, given[argument], dtypes, output.shape)
                outputs[name] = output._replace(dtype=array.dtype)

    def _gradient_dtype(self, name: str, gradient: object) -> type:
        if name not in self.operator.arrays:
            raise ContractError(
                f"{gradient_name(name)} was given, but {name} is not an array: pass it as one"
            )
        shape, dtype = self.operator.arrays[name]
        dtypes = (dtype, wp.float32) if dtype in HALVES else (dtype,)
        return require_array(gradient_name(name), gradient, dtypes, shape).dtype

    def check_numbers(self, values: Arguments) -> None:
        """Refuse a Python number that its input does not allow."""
        operator = self.operator
        for name, value in values.items():
            operator.numbers[name].check_number(name, value, operator.domain(name), operator.real)

    def screened_steps(self) -> list[Step]:
        """Return steps that do the same work and check the inputs in one pass, if there are any."""
        if self.definition.is_vjp or self.gradients or self.tangents or self.second_tangents:
            return []
        with compiling:
            return self.operator.screened_forward()

    def validator(self) -> Validator:
        """Return the validator of the inputs, seeds and tangents that the steps read."""
        operator = self.operator
        tangents = [
            *map(tangent_name, self.tangents),
            *map(second_tangent_name, self.second_tangents),
        ]
        read = operator.arrays | {name: self.types[name] for name in (*self.seeds, *tangents)}
        if [*self.gradients, *self.tangents] == [operator.linear_in]:
            del read[operator.linear_in]
        return Validator(operator.domain_checks(read), read, operator.device)


class LoadedRecipe:
    """A recipe with its kernels loaded and its constants on the device.

    Its methods take ``values``: each array's address and each Python number, by name.
    """

    def __init__(self, recipe: Recipe, workspace: Workspace) -> None:
        self.recipe, self._device = recipe, workspace.device
        tables, self.constants = recipe.operator.constants, []
        if tables:
            self.constants = workspace._allocate_lasting(
                lambda: [wp.array(table.ravel(), device=self._device) for table in tables.values()]
            )
        addresses = [array.ptr or 0 for array in self.constants]
        self.constant_addresses = dict(zip(tables, addresses, strict=True))
        #: The Python numbers of the last call, which need not be checked again.
        self.checked_numbers: Arguments = {}
        # Launches are filled in at every run, so each thread has its own.
        self._per_thread = threading.local()
        self.launches()

    def check_numbers(self, given: Arguments) -> None:
        """Refuse a Python number that its input does not allow, or else remember them all."""
        self.recipe.check_numbers(given)
        self.checked_numbers = given

    def launches(self, active: tuple[str, ...] = ()) -> Launches:
        """Return the recipe's own launches, or those that add to these inputs' ``.grad``."""
        loaded: dict[Hashable, Any] = vars(self._per_thread)  # type: ignore[assignment]
        if active not in loaded:
            steps, operator = self.recipe.steps, self.recipe.operator
            if active:
                gradients = {name: operator.arrays[name].dtype for name in active}
                with compiling:
                    steps = operator.vjp(gradients, accumulate=True)
            loaded[active] = Launches(steps, self._device)
        return loaded[active]

    def validate(
        self, values: Mapping[str, float], workspace: Workspace, run: bool, fresh: bool = False
    ) -> None:
        """Check the inputs' contents and, if they pass and ``run`` is true, run the steps.

        Outputs that are ``fresh`` are not yet the caller's, so one pass may check and write.
        """
        loaded, name = vars(self._per_thread), self.recipe.definition.name
        if fresh:
            if "screened" not in loaded:
                steps = self.recipe.screened_steps()
                loaded["screened"] = Launches(steps, self._device) if steps else None
            if loaded["screened"] and passes_screening(name, loaded["screened"], values, workspace):
                return
        if "validator" not in loaded:
            loaded["validator"] = self.recipe.validator()
        work = self.launches() if run else None
        loaded["validator"].run(name, work, values, workspace)
