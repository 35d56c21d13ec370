"""The base of the restraints, each of which is a function of a few atoms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import warp as wp

from xraygrad._core.arguments import MASKS, ArrayType, require_array
from xraygrad._core.inputs import POSITIONS, Choice, Input
from xraygrad._core.launch import KernelStep
from xraygrad._core.operator import Arguments, Gradients, Inputs, Operator, Output
from xraygrad._core.steps import Scratch, Step
from xraygrad._core.sums import summing_items
from xraygrad._core.workspace import Workspace
from xraygrad._ops.restraints.topology import Topology, sections_for
from xraygrad._util.errors import ContractError
from xraygrad_kernels.restraints.restraint import Binding, atoms_kernel, rows_kernel
from xraygrad_kernels.runtime.domains import NON_NEGATIVE, POSITIVE
from xraygrad_kernels.runtime.reduction import MAX_PARTIALS

#: A parameter has an entry for each restraint, or is one number for them all.
PARAMETER = Input("(restraints,)", number=True)
NON_NEGATIVE_PARAMETER = replace(PARAMETER, domain=NON_NEGATIVE)
POSITIVE_PARAMETER = replace(PARAMETER, domain=POSITIVE)
BOOL_PARAMETER = replace(PARAMETER, dtypes=MASKS, domain=None)

_PARTIALS = Scratch(0, 8 * MAX_PARTIALS)
#: A restraint takes about as long as this many elements of a simple loss.
_ROW_COST = 64


def restraint_inputs(**parameters: Input) -> Inputs:
    """Return a restraint's inputs, given its parameters in the order that its function has."""
    return {"xyz": POSITIONS, **parameters, "reduction": Choice(("sum", "mean", "none"))}


class Restraint(Operator):
    """One kernel evaluates each row of the topology, and a second adds up each atom's gradient."""

    topology_input = "indices"
    #: The number of atoms in a row, or 0 for any number.
    arity: ClassVar[int]
    #: The ``wp.func`` that gives a row's value and gradient.
    function: Any

    @classmethod
    def unpack(cls, arguments: dict[str, Any], workspace: Workspace) -> dict[str, Any]:
        """A topology becomes its table and its sections, so one recipe serves all of a size."""
        indices = arguments["indices"]
        if isinstance(indices, Topology):
            return arguments | {"indices": indices._table, "sections": indices._look}
        n_atoms = require_array("xyz", arguments["xyz"]).shape[0]
        if isinstance(indices, ArrayType):
            return arguments | {"sections": sections_for(indices, n_atoms)}
        if not isinstance(indices, wp.array):
            raise ContractError(
                f"indices must be a Topology or a Warp array, not a {type(indices).__name__}: "
                "pass xg.Topology(indices, n_atoms)"
            )
        if workspace.stream is not None and not workspace._is_capturing():
            wp.synchronize_stream(workspace.stream)
        with wp.ScopedStream(workspace.stream, sync_enter=False):
            topology = Topology(indices, n_atoms, allow_repeats=cls.allows_repeats(arguments))
        workspace._borrowed = topology
        return cls.unpack(arguments | {"indices": topology}, workspace)

    @classmethod
    def allows_repeats(cls, arguments: Arguments) -> bool:
        """An atom may be paired with its own symmetry mate."""
        return arguments.get("transforms") is not None

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        self._sections = sections = arguments["sections"]
        super().__init__(arguments, workspace, restraints=sections.rows)
        if sections.n_atoms != self.lengths["atoms"]:
            raise ContractError(
                f"indices is a Topology for {sections.n_atoms} atoms, "
                f"but xyz has {self.lengths['atoms']}"
            )
        if self.arity and sections.rows and sections.arity != self.arity:
            raise ContractError(
                f"indices has {sections.arity or 'unequal numbers of'} atoms in its rows, and "
                f"{self.function.key} needs {self.arity}"
            )
        self._reduction = arguments.get("reduction", "none")
        summed = self._reduction != "none"
        self.outputs = {"out": Output((1 if summed else sections.rows,), self.real, total=summed)}

    def forward(self) -> list[Step]:
        return self.forward_with_gradients({})

    def forward_with_gradients(self, gradients: Gradients) -> list[Step]:
        return self._steps("out", bool(gradients), accumulate=False)

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        return self._steps("seed", True, accumulate)

    def _parameter_dtype(self, name: str) -> type | None:
        if name in self.numbers:
            return None
        return wp.uint8 if self.arrays[name].dtype is wp.bool else self.arrays[name].dtype

    def _steps(self, out_or_seed: str, gradient: bool, accumulate: bool) -> list[Step]:
        sections, output = self._sections, self.outputs["out"]
        parameters = [k for k in self.inputs if k not in ("xyz", "transforms", "reduction")]
        binding = Binding(
            self.function.key,
            self.function,
            self.arity,
            self.real,
            tuple((name, self._parameter_dtype(name)) for name in parameters),
            summed=output.total,
            value=output.dtype if out_or_seed == "out" else None,
            seed=output.dtype if out_or_seed == "seed" else None,
            gradient=gradient,
            transformed="transforms" in self.arrays,
        )
        fields: dict[str, Any] = {k: k for k in ("indices", out_or_seed, *self.arrays, *parameters)}
        fields |= {"rows": sections.rows, "row_starts": sections.row_starts}
        fields["divisor"] = max(sections.rows, 1) if self._reduction == "mean" else 1
        if binding.value and binding.summed:
            fields["partials"] = _PARTIALS
        member_gradients = _PARTIALS.then(
            3 * wp.types.type_size_in_bytes(self.real) * sections.members
        )
        if gradient:
            fields["member_gradients"] = member_gradients
        items = summing_items(sections.rows, self.device, _ROW_COST)
        by_row = KernelStep(rows_kernel(binding), items, fields, _ROW_COST * sections.rows)
        return [by_row, *self._sum_by_atom(member_gradients, accumulate)] if gradient else [by_row]

    def _sum_by_atom(self, member_gradients: Scratch, accumulate: bool) -> list[Step]:
        sections = self._sections
        fields = {
            "indices": "indices",
            "member_gradients": member_gradients,
            "out_grad_xyz": "out_grad_xyz",
        }
        fields |= {"atom_starts": sections.atom_starts, "crowded_atoms": sections.crowded_atoms}
        kernel = atoms_kernel(self.real, accumulate, False)
        steps: list[Step] = [KernelStep(kernel, sections.n_atoms, fields, sections.members)]
        # On CUDA, an atom that is in very many restraints gets a block of threads to itself.
        if self.device.is_cuda and (count := sections.row_starts - sections.crowded_atoms):
            kernel = atoms_kernel(self.real, accumulate, True)
            steps.append(KernelStep(kernel, count * 256, fields, 0))
        return steps

    def variant(self, selected: Sequence[str]) -> str:
        return super().variant([self._reduction, *selected])
