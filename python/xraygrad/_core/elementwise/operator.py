"""The base of the operators that apply one formula to every element."""

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import warp as wp

from xraygrad._core.arguments import MASKS, ArrayType, Shape, listing
from xraygrad._core.elementwise.grid import elementwise_steps
from xraygrad._core.inputs import Input
from xraygrad._core.operator import (
    Arguments,
    Gradients,
    Operator,
    Output,
    gradient_name,
    second_tangent_name,
    seed_name,
    tangent_name,
)
from xraygrad._core.steps import Step
from xraygrad._core.validation import DomainCheck
from xraygrad._core.workspace import Workspace
from xraygrad._util.errors import ContractError
from xraygrad_kernels.elementwise.program import Formula, Operand, Program, Role
from xraygrad_kernels.elementwise.tangents import Derivatives, Mode, tangent_formula
from xraygrad_kernels.runtime.status import Flag

#: The roles of an array that is given in full, as one element, or once for all views.
SHARED = (Role.ELEMENT, Role.DEVICE_SCALAR, Role.TRAILING)
#: With fewer elements, a second read costs too little to be worth compiling another kernel.
FEWEST_SCREENED = 2**20


@dataclass(frozen=True)
class ElementInput(Input):
    """An input that is spread over the elements of the first. This is its broadcasting rule."""

    #: The ways in which its array may be spread. It takes the first that its shape fits.
    roles: tuple[Role, ...] = (Role.ELEMENT,)
    #: The axes along which a leading array varies: 1 for the first, or -1 for all but the last.
    leading_axes: int = 1
    #: Whether elements where it is 0 are left out.
    is_mask: bool = False

    def shapes_for(self, role: Role, full: Shape) -> list[Shape]:
        """Return the shapes that give it this role, beside a first input of shape ``full``."""
        if role is Role.TRAILING:
            return [full[k:] for k in range(1, len(full))]
        if role is Role.LEADING:
            kept = full[: self.leading_axes]
            return [kept, kept + (1,) * (len(full) - len(kept))]
        return [full] if role is Role.ELEMENT else [(1,)]

    def fits(self, array: ArrayType, role: Role, full: Shape) -> bool:
        """Return whether an array's shape allows it this role."""
        if role is Role.DEVICE_SCALAR:
            return array.size == 1
        return array.shape in self.shapes_for(role, full)


MASK = ElementInput(dtypes=MASKS, domain=None, optional=True, roles=SHARED, is_mask=True)


class ElementwiseOperator(Operator):
    """An operator whose inputs are all ``ElementInput``, and whose steps run a formula.

    One that gives ``derivatives`` has forward mode and second derivatives.
    """

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        self.first_input = next(iter(self.arrays))
        self.shape = self.arrays[self.first_input].shape
        self.size = math.prod(self.shape)
        #: How each input reaches the formula.
        self.operands = {
            name: self._operand(name, declared)
            for name, declared in self.inputs.items()
            if isinstance(declared, ElementInput) and name in arguments
        }

    def _operand(self, name: str, declared: ElementInput) -> Operand:
        if name in self.numbers:
            return Operand(name, Role.SCALAR, self.real)
        array = self.arrays[name]
        role = next((r for r in declared.roles if declared.fits(array, r, self.shape)), None)
        if role is None:
            shapes = [shape for r in declared.roles for shape in declared.shapes_for(r, self.shape)]
            raise ContractError(
                f"{name} has shape {array.shape}, and to go with {self.first_input} must have "
                f"shape {listing(dict.fromkeys(shape for shape in shapes if shape))}"
            )
        if role is Role.LEADING and array.size in (1, self.size):
            role = Role.DEVICE_SCALAR if array.size == 1 else Role.ELEMENT
        dtype = wp.uint8 if array.dtype is wp.bool else array.dtype
        return Operand(name, role, dtype, is_mask=declared.is_mask)

    @property
    def pooled_inputs(self) -> tuple[str, ...]:
        """The inputs from whose whole arrays something is computed, so that their rows mix."""
        return ()

    def like_first_input(self) -> Output:
        """Return the type of an output with one value for each element."""
        return Output(self.shape, self.dtype, like=self.first_input)

    def output_operands(self) -> list[Operand]:
        """Return how the formula's results reach the outputs."""
        return [self._output_operand(name, output) for name, output in self.outputs.items()]

    def _output_operand(self, name: str, output: Output) -> Operand:
        if output.like:
            return Operand(name, Role.ELEMENT, output.dtype)
        if output.total:
            return Operand(name, Role.DEVICE_SCALAR, output.dtype, averaged=True, flag=Flag.VALUE)
        role = Role.ELEMENT if output.shape == (self.size,) else Role.BATCH
        return Operand(name, role, output.dtype, flag=Flag.VALUE)

    def seed_operands(self) -> list[Operand]:
        """Return how the seeds reach the formula."""
        return [y._replace(name=seed_name(y.name), flag=Flag.NONE) for y in self.output_operands()]

    def gradient_operands(self, gradients: Gradients, accumulate: bool) -> list[Operand]:
        """Return how the formula's results reach the gradients. A shared input's is a sum."""
        options: dict[str, Any] = {"accumulate": accumulate, "flag": Flag.GRADIENT}
        return [
            Operand(gradient_name(name), self.operands[name].role, dtype, **options)
            for name, dtype in gradients.items()
        ]

    def program_steps(
        self,
        formula: Formula | None,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        **fields: Any,
    ) -> list[Step]:
        """Return the steps that run a formula on exactly these operands."""
        program = Program(formula, self.real, tuple(inputs), tuple(outputs), self.device.is_cuda)
        sizes = {name: array.size for name, array in self.arrays.items()}
        for name_of in (gradient_name, tangent_name, second_tangent_name):
            sizes |= {name_of(name): array.size for name, array in self.arrays.items()}
        for name, output in self.outputs.items():
            sizes[name] = sizes[seed_name(name)] = math.prod(output.shape)
        return elementwise_steps(program, self.size, self.device, self.block_dim, sizes, **fields)

    def formula_steps(
        self,
        formula: Formula,
        outputs: Sequence[Operand],
        seeds: Sequence[Operand] = (),
        unused: Collection[str] = (),
        **fields: Any,
    ) -> list[Step]:
        """Return the steps that run a formula on the seeds and on all inputs but the unused."""
        inputs = [x for x in self.operands.values() if x.name not in unused]
        return self.program_steps(formula, [*inputs, *seeds], outputs, **fields)

    def derivatives(self) -> Derivatives:
        """Return the gradient and the Hessian of an operator that has one output."""
        raise NotImplementedError

    def tangent_formula(self, mode: Mode) -> Formula:
        """Return the formula of one mode. An operator with several outputs writes its own."""
        return tangent_formula(self.derivatives(), mode)

    def tangent_steps(
        self, mode: Mode, directions: Sequence[Operand], outputs: Sequence[Operand], **fields: Any
    ) -> list[Step]:
        """Return the steps that run a mode's formula on the inputs and these tangents and seeds."""
        # Second derivatives often do not depend on every input, as Poisson's do not on the counts.
        inputs = [x._replace(may_be_unused=mode is not Mode.JVP) for x in self.operands.values()]
        results = [y._replace(flag=Flag.GRADIENT) for y in outputs]
        formula = self.tangent_formula(mode)
        return self.program_steps(formula, [*inputs, *directions], results, **fields)

    def _tangent_operands(
        self, names: Collection[str], name_of: Callable[[str], str] = tangent_name
    ) -> list[Operand]:
        return [self.operands[name]._replace(name=name_of(name)) for name in names]

    def jvp(self, tangents: Sequence[str]) -> list[Step]:
        directions = self._tangent_operands(tangents)
        return self.tangent_steps(Mode.JVP, directions, self.output_operands())

    def hvp(self, tangents: Sequence[str], gradients: Gradients) -> list[Step]:
        seeds = self.seed_operands()
        if len(seeds) == 1:  # As a mask, a seed of 0 gives 0 even where a derivative is infinite.
            seeds = [seeds[0]._replace(is_mask=True)]
        results = self.gradient_operands(gradients, accumulate=False)
        return self.tangent_steps(Mode.HVP, self._tangent_operands(tangents) + seeds, results)

    def second_jvp(self, tangents: Sequence[str], second_tangents: Sequence[str]) -> list[Step]:
        directions = self._tangent_operands(tangents)
        directions += self._tangent_operands(second_tangents, second_tangent_name)
        return self.tangent_steps(Mode.SECOND_JVP, directions, self.output_operands())

    def domain_checks(self, arrays: Mapping[str, ArrayType]) -> list[DomainCheck]:
        """All the arrays are checked in one pass, which skips the elements that are masked."""
        tangents = self._tangent_operands(self.operands)
        tangents += self._tangent_operands(self.operands, second_tangent_name)
        operands = [
            x._replace(domain=self.domain(x.name), averaged=False)
            for x in (*self.operands.values(), *self.seed_operands(), *tangents)
            if x.name in arrays
        ]
        return [self.check_of(None, operands)]

    def screened_forward(self) -> list[Step]:
        if self.size < FEWEST_SCREENED or len(self.domain_checks(self.arrays)) > 1:
            return []
        screening = copy.copy(self)
        screening.operands = self.operands | {
            name: self.operands[name]._replace(domain=self.domain(name)) for name in self.arrays
        }
        steps = screening.forward()
        reads_all = all(any(f"of_{name}" in step.fields for step in steps) for name in self.arrays)
        return list(steps) if reads_all else []

    def check_of(self, condition: Formula | None, operands: Sequence[Operand]) -> DomainCheck:
        """Return the check of the operands that have a domain, or of a condition's results."""
        # An offender is found in a batch's seed as it is in any other array along the first axis.
        named = [x._replace(role=Role.LEADING) if x.role is Role.BATCH else x for x in operands]
        return DomainCheck(
            self.size,
            [x for x in named if x.domain],
            lambda first: self.program_steps(condition, operands, (), first_operand=first),
        )

    def variant(self, selected: Sequence[str]) -> str:
        roles = [f"{x.name}={x.role.value}" for x in list(self.operands.values())[1:]]
        return "/".join([super().variant(selected), *roles])
