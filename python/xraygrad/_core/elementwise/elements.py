"""The inputs of an elementwise call: their roles, and the steps and scans that follow from them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import warp as wp

from xraygrad._core.arguments import (
    MASKS,
    REALS,
    Array,
    Shape,
    arithmetic_type,
    given,
    listing,
    require_array,
    require_number,
    require_storable,
)
from xraygrad._core.elementwise.grid import elementwise_steps
from xraygrad._core.recipe import Layout, Scan, Scratch, Step, gradient_name
from xraygrad._core.workspace import Workspace
from xraygrad._util.errors import ContractError
from xraygrad_kernels.elementwise.program import COUNT_UNMASKED, Formula, Operand, Program, Role
from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.domains import FINITE, POSITIVE, Domain
from xraygrad_kernels.runtime.status import Flag

#: The roles of an array that may be shared among views.
BROADCAST = (Role.ELEMENT, Role.DEVICE_SCALAR, Role.TRAILING)
#: The first slot of the scratch's header; derived parameters take those after it.
_COUNT = Scratch(0, 8)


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
        self.real, self._workspace = arithmetic_type(self.dtype), workspace
        self.operands = {name: Operand(name, Role.ELEMENT, self.dtype, domain)}
        self._layouts = {name: Layout(self.shape, self.dtype)}
        self._values: dict[str, float | Scratch] = {}
        #: The names of the compile-time switches that are on.
        self.switches: list[str] = []
        self._prelude: list[Step] = []
        self._conditions: list[tuple[Formula, Domain]] = []

    def _shapes(self, role: Role, leading_axes: int) -> list[Shape]:
        if role is Role.TRAILING:
            return [self.shape[k:] for k in range(1, len(self.shape))]
        if role is Role.LEADING:
            kept = self.shape[:leading_axes]
            return [kept, kept + (1,) * (len(self.shape) - len(kept))]
        return [self.shape] if role is Role.ELEMENT else []

    def fits(self, array: Array, role: Role, leading_axes: int = 1) -> bool:
        """Whether an array's shape allows it this role."""
        if role is Role.DEVICE_SCALAR:
            return bool(array.size == 1)
        return array.shape in self._shapes(role, leading_axes)

    def add(
        self,
        name: str,
        value: object,
        domain: Domain | None,
        roles: Sequence[Role] = (Role.ELEMENT,),
        dtypes: Sequence[DType] | None = None,
        leading_axes: int = 1,
    ) -> None:
        """Add an input in the first of ``roles`` that it fits."""
        is_array = getattr(value, "ndim", 0) > 0
        if Role.SCALAR in roles and not is_array:
            number = require_number(name, value, domain or FINITE)
            self._values[name] = require_storable(name, number, self.real)
            self.operands[name] = Operand(name, Role.SCALAR, self.real)
            return
        array = require_array(name, value, dtypes or (self.dtype,))
        role = next((role for role in roles if self.fits(array, role, leading_axes)), None)
        if role is None:
            shapes = [
                shape for role in roles for shape in self._shapes(role, leading_axes) if shape
            ]
            raise ContractError(
                f"{name} has shape {array.shape}, and to go with {self.name} must have shape "
                + listing(dict.fromkeys(shapes + [(1,)] * (Role.DEVICE_SCALAR in roles)))
            )
        if role is Role.LEADING and array.size in (1, math.prod(self.shape)):
            role = Role.DEVICE_SCALAR if array.size == 1 else Role.ELEMENT
        self.operands[name] = Operand(name, role, array.dtype, domain)
        self._layouts[name] = Layout(array.shape, array.dtype)

    def add_derived(self, name: str, op: Any, source: str, array: object) -> None:
        """Add the one-element result of an operator on an input, computed anew by each launch."""
        recipe = op._definition.write(array, workspace=self._workspace)
        self._values[name] = slot = Scratch(_COUNT.size * (1 + len(self._values)), _COUNT.size)
        self.operands[name] = Operand(name, Role.DEVICE_SCALAR, recipe.writes["out"].dtype)
        for step in recipe.steps:
            arrays = {
                k: slot if v == "out" else source
                for k, v in step.fields.items()
                if isinstance(v, str)
            }
            self._prelude.append(step._replace(fields=step.fields | arrays))

    def require_positive(self, condition: Formula, rule: str) -> None:
        """Have validation blame the input that the result is named for, unless it is above 0."""
        self._conditions.append((condition, POSITIVE._replace(rule=rule)))

    def add_flags(self, name: str, flags: object, gate: bool = False) -> None:
        """Add truth values: a bool or uint8 array, or unless they are a gate, one bool for all."""
        if isinstance(flags, bool) and not gate:
            self.add(name, float(flags), None, (Role.SCALAR,))
        else:
            self.add(name, flags, None, BROADCAST, MASKS)
            self.operands[name] = Operand(name, self.operands[name].role, wp.uint8, gate=gate)

    def add_mask(self, mask: object) -> None:
        """Add the mask, if there is one."""
        if mask is not None:
            self.add_flags("mask", mask, gate=True)

    def arrays(self, *names: str) -> tuple[str, ...]:
        """Those of the names that were given as arrays."""
        return tuple(name for name in names if name in self._layouts)

    def variant(self, selected: Collection[str]) -> str:
        """The dtype, the outputs or seeds selected, and how each further input spreads."""
        roles = [f"{x.name}={x.role.value}" for x in list(self.operands.values())[1:]]
        return "/".join([self.dtype.__name__, "+".join([*selected, *self.switches]), *roles])

    def scans(self, seeds: Sequence[Operand] = ()) -> list[Scan]:
        """The scans of every array that has a domain and of every condition, under the mask."""

        def scan(formula: Formula | None, inputs: Sequence[Operand]) -> Scan:
            def steps(first: int) -> list[Step]:
                prelude = self._prelude if formula else []
                return prelude + self._run(formula, inputs, (), first_operand=first)

            return Scan(math.prod(self.shape), [x for x in inputs if x.domain], steps)

        inputs = self.operands.values()
        arrays = [x for x in inputs if x.name in self._layouts]
        return [
            scan(None, arrays + [seed._replace(averaged=False) for seed in seeds]),
            *(
                scan(
                    f, [x._replace(domain=domain if x.name in f.results else None) for x in inputs]
                )
                for f, domain in self._conditions
            ),
        ]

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
            shape, dtype = self._layouts[source][:2]
            if array is not None:
                dtype = require_array(name, array, (dtype, self.real), shape).dtype
            role = self.operands[source].role
            outputs.append(Operand(name, role, dtype, accumulate=accumulate, flag=Flag.GRADIENT))
        return outputs

    def writes(self, outputs: Sequence[Operand]) -> dict[str, Layout]:
        """The layout of each output."""
        sources = {gradient_name(name): layout.shape for name, layout in self._layouts.items()}

        def layout(y: Operand) -> Layout:
            if y.name in sources:
                return Layout(sources[y.name], y.dtype)
            if y.role is Role.ELEMENT:
                return Layout(self.shape, y.dtype, like=self.name)
            return Layout((1,), y.dtype, total=True)

        return {y.name: layout(y) for y in outputs}

    def _run(
        self,
        formula: Formula | None,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        **settings: Any,
    ) -> list[Step]:
        workspace = self._workspace
        program = Program(
            formula, self.real, tuple(inputs), tuple(outputs), workspace.device.is_cuda
        )
        sizes = {name: math.prod(layout.shape) for name, layout in self._layouts.items()}
        sizes |= {gradient_name(name): size for name, size in sizes.items()}
        values = self._values | {
            x.name: 1.0 for x in inputs if x.name == "seed" and x.role is Role.SCALAR
        }
        return elementwise_steps(program, self.shape, workspace, values, sizes, **settings)

    def steps(
        self,
        formula: Formula,
        outputs: Sequence[Operand],
        seeds: Sequence[Operand] = (),
        unused: Collection[str] = (),
        **settings: Any,
    ) -> list[Step]:
        """The launches that compute these outputs. A seed that is a scalar is 1."""
        kept = [x for x in self.operands.values() if x.name not in unused]
        inputs = [x._replace(domain=None) for x in (*kept, *seeds)]
        return self._prelude + self._run(formula, inputs, outputs, **settings)

    def counting(self) -> tuple[list[Step], dict[str, Any]]:
        """The pre-pass and the settings that make a mean's divisor: the unmasked elements."""
        size = math.prod(self.shape)
        if "mask" not in self.operands or size == 0:
            return [], {"divisor": size}
        shape = self._layouts["mask"].shape
        mask = self.operands["mask"]._replace(role=Role.ELEMENT)
        count = Operand("unmasked", Role.DEVICE_SCALAR, wp.float64)
        program = Program(
            COUNT_UNMASKED, wp.float32, (mask,), (count,), self._workspace.device.is_cuda
        )
        steps = elementwise_steps(program, shape, self._workspace, {"unmasked": _COUNT})
        return steps, {"divisor": size // math.prod(shape), "count": _COUNT}
