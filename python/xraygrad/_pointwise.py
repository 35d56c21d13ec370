"""Recipes for pointwise operators: their inputs' roles, their outputs, VJPs and reductions."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

import warp as wp

from xraygrad._arguments import (
    MASKS,
    REALS,
    Array,
    given,
    require_array,
    require_choice,
    require_number,
    require_some,
    require_storable,
)
from xraygrad._errors import ContractError
from xraygrad._grid import COUNT, pointwise_steps
from xraygrad._recipe import Layout, Recipe, Scan, Scratch, Step, gradient_name, no_result
from xraygrad._workspace import Workspace
from xraygrad_kernels.build import DType
from xraygrad_kernels.domains import FINITE, Domain
from xraygrad_kernels.program import COUNT_UNMASKED, Formula, Operand, Program, Role
from xraygrad_kernels.status import Flag

#: The roles of an array that may be shared among views.
BROADCAST = (Role.ELEMENT, Role.DEVICE_SCALAR, Role.TRAILING)


class Elements:
    """The inputs of one call, all spread over the elements of the first."""

    def __init__(
        self,
        name: str,
        first: object,
        domain: Domain,
        workspace: Workspace | None,
        dtypes: Sequence[DType] = REALS,
    ) -> None:
        assert workspace is not None  # the call protocol always passes one
        array = require_array(name, first, dtypes)
        self.name, self.shape, self.dtype = name, array.shape, array.dtype
        self.real = wp.float64 if self.dtype is wp.float64 else wp.float32
        self._cuda, self._block_dim = workspace.device.is_cuda, workspace._block_dim
        self.operands = {name: Operand(name, Role.ELEMENT, self.dtype, domain)}
        self._layouts = {name: Layout(self.shape, self.dtype)}
        self._scalars: dict[str, float] = {}

    def fits(self, array: Array, role: Role) -> bool:
        """Whether an array's shape allows it this role."""
        if role is Role.TRAILING:
            return array.ndim < len(self.shape) and array.shape == self.shape[-array.ndim :]
        shapes = {Role.ELEMENT: self.shape, Role.LEADING: self.shape[:1]}
        return bool(
            array.size == 1 if role is Role.DEVICE_SCALAR else array.shape == shapes.get(role)
        )

    def add_scalar(self, name: str, value: float) -> None:
        """Add a number that every element shares."""
        self._scalars[name] = require_storable(name, value, self.real)
        self.operands[name] = Operand(name, Role.SCALAR, self.real)

    def add(
        self,
        name: str,
        value: object,
        domain: Domain | None,
        roles: Sequence[Role] = (Role.ELEMENT,),
        dtypes: Sequence[DType] | None = None,
    ) -> None:
        """Add an input in the first of ``roles`` that it fits. A scalar must be non-negative."""
        if (
            Role.SCALAR in roles
            and not isinstance(value, wp.array)
            and not getattr(value, "ndim", 0)
        ):
            self.add_scalar(name, require_number(name, value, "non-negative"))
            return
        array = require_array(name, value, dtypes or (self.dtype,))
        role = next((role for role in roles if self.fits(array, role)), None)
        if role is None:
            wanted = {
                Role.ELEMENT: f"{self.name}'s shape {self.shape}",
                Role.DEVICE_SCALAR: "one element",
                Role.TRAILING: f"a trailing part of that shape, such as {self.shape[1:] or '(n,)'}",
                Role.LEADING: f"one value per view, shape {self.shape[:1]}",
            }
            options = ", or ".join(wanted[role] for role in roles if role in wanted)
            raise ContractError(f"{name} has shape {array.shape} and must have {options}")
        if role is Role.LEADING and array.size == math.prod(self.shape):
            role = Role.ELEMENT
        self.operands[name] = Operand(name, role, array.dtype, domain)
        self._layouts[name] = Layout(array.shape, array.dtype)

    def add_mask(self, mask: object, roles: Sequence[Role] = (Role.ELEMENT,)) -> None:
        """Add the mask, if there is one."""
        if mask is not None:
            self.add("mask", mask, None, roles, MASKS)
            self.operands["mask"] = Operand("mask", self.operands["mask"].role, wp.uint8, gate=True)

    def arrays(self, *names: str) -> tuple[str, ...]:
        """Those of the names that were given as arrays."""
        return tuple(name for name in names if name in self._layouts)

    def variant(self, selected: Collection[str]) -> str:
        """The dtype, the outputs or seeds selected, and how each further input spreads."""
        roles = [f"{x.name}={x.role.value}" for x in list(self.operands.values())[1:]]
        return "/".join([self.dtype.__name__, "+".join(selected), *roles])

    def scans(self, seeds: Sequence[Operand] = ()) -> list[Scan]:
        """The scan of every array that has a domain, under the mask."""
        arrays = (x for x in self.operands.values() if x.role is not Role.SCALAR)
        checked = (*arrays, *(x._replace(gate=False, averaged=False) for x in seeds))
        return [Scan(self.shape, self.real, checked)]

    def elementwise(
        self, arrays: Mapping[str, object], domain: Domain | None = None
    ) -> list[Operand]:
        """Operands of the first input's shape and type; an array that is None is yet to come."""
        for name, array in given(**arrays).items():
            require_array(name, array, (self.dtype,), self.shape)
        return [Operand(name, Role.ELEMENT, self.dtype, domain) for name in arrays]

    def gradients(self, arrays: Mapping[str, Any], accumulate: bool = False) -> list[Operand]:
        """The outputs for these inputs' gradients; None stands for an array like the input."""
        outputs = []
        for source, array in arrays.items():
            name = gradient_name(source)
            if source not in self._layouts:
                raise ContractError(f"{name} was given, but {source} is not an array: pass one")
            shape, dtype = self._layouts[source]
            if array is not None:
                dtype = require_array(name, array, (dtype, self.real), shape).dtype
            role = self.operands[source].role
            outputs.append(Operand(name, role, dtype, accumulate=accumulate, flag=Flag.GRADIENT))
        return outputs

    def writes(self, outputs: Sequence[Operand]) -> dict[str, Layout]:
        """The layout of each output."""
        sources = {gradient_name(name): layout.shape for name, layout in self._layouts.items()}
        return {
            y.name: Layout(
                sources.get(y.name, self.shape if y.role is Role.ELEMENT else (1,)), y.dtype
            )
            for y in outputs
        }

    def steps(
        self,
        formula: Formula,
        outputs: Sequence[Operand],
        seeds: Sequence[Operand] = (),
        fields: Mapping[str, float | Scratch] | None = None,
        unused: Collection[str] = (),
    ) -> list[Step]:
        """The launches that compute these outputs."""
        kept = [x for x in self.operands.values() if x.name not in unused]
        inputs = tuple(x._replace(domain=None) for x in (*kept, *seeds))
        program = Program(formula, self.real, inputs, tuple(outputs), self._cuda)
        sizes = {name: math.prod(layout.shape) for name, layout in self._layouts.items()}
        sizes |= {gradient_name(name): size for name, size in sizes.items()}
        scalars = {name: value for name, value in self._scalars.items() if name not in unused}
        bound = scalars | dict(fields or {})
        return pointwise_steps(program, self.shape, bound, sizes, self._block_dim)

    def counting(self) -> tuple[list[Step], dict[str, float | Scratch]]:
        """The pre-pass and the fields that make a mean's divisor: the unmasked elements."""
        size = math.prod(self.shape)
        if "mask" not in self.operands or size == 0:
            return [], {"divisor": size}
        shape = self._layouts["mask"].shape
        mask = self.operands["mask"]._replace(role=Role.ELEMENT)
        count = Operand("unmasked", Role.DEVICE_SCALAR, wp.float64)
        program = Program(COUNT_UNMASKED, wp.float32, (mask,), (count,), self._cuda)
        steps = pointwise_steps(program, shape, {"unmasked": COUNT})
        return steps, {"divisor": size // math.prod(shape), "count": COUNT}


class Loss:
    """A pointwise loss under a reduction.

    Its formula takes a ``seed``, and returns ``out`` and the seed times each derivative.
    """

    def __init__(self, elements: Elements, formula: Formula, reduction: str) -> None:
        require_choice("reduction", reduction, ("none", "sum", "mean"))
        self._elements, self._formula, self._reduction = elements, formula, reduction
        self._differentiable = elements.arrays(
            *(name for name in formula.parameters if gradient_name(name) in formula.results)
        )

    def _value(self, name: str, array: object) -> Operand:
        """The operand for the loss, or for its seed."""
        elements = self._elements
        if self._reduction == "none":
            return elements.elementwise({name: array})[0]
        dtypes = (elements.real, wp.float64)
        dtype = elements.real if array is None else require_array(name, array, dtypes, (1,)).dtype
        return Operand(name, Role.DEVICE_SCALAR, dtype, averaged=True)

    def _steps(self, outputs: Sequence[Operand], seed: Operand) -> list[Step]:
        count, fields = self._elements.counting() if self._reduction == "mean" else ([], {})
        if seed.role is Role.SCALAR:
            fields["seed"] = 1.0
        else:  # so that a seed of 0 gives 0 even where the derivative is infinite
            seed = seed._replace(gate=True)
        return count + self._elements.steps(self._formula, outputs, [seed], fields)

    def forward(self, out: object, **gradients: Array | None) -> Recipe[Array]:
        """The value, and in the same pass the gradients of the inputs named."""
        elements, value = self._elements, self._value("out", out)
        flag = Flag.NONE if self._reduction == "none" else Flag.VALUE
        outputs = [value._replace(flag=flag), *elements.gradients(given(**gradients))]

        def adjoint(active: tuple[str, ...]) -> list[Step]:
            added = elements.gradients(dict.fromkeys(active), accumulate=True)
            return self._steps(added, value._replace(name="seed"))

        one = Operand("seed", Role.SCALAR, elements.real, averaged=True)
        result: Callable[[Any], Array] = itemgetter("out")
        return Recipe(
            elements.variant([self._reduction, *(y.name for y in outputs)]),
            self._steps(outputs, one),
            elements.writes(outputs),
            result,
            elements.scans(),
            self._differentiable,
            adjoint if len(outputs) == 1 else None,
        )

    def vjp(self, seed: object, **gradients: Array | None) -> Recipe[None]:
        """The seed times the gradients of the inputs named."""
        elements = self._elements
        require_some("seed", seed=seed)
        require_some("gradient", **{gradient_name(k): array for k, array in gradients.items()})
        operand, outputs = self._value("seed", seed), elements.gradients(given(**gradients))
        return Recipe(
            elements.variant([self._reduction, *(y.name for y in outputs)]),
            self._steps(outputs, operand),
            elements.writes(outputs),
            no_result,
            elements.scans([operand._replace(domain=FINITE)]),
        )
