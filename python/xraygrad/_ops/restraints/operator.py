"""The base of the restraints, each of which is a function of a few atoms."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import warp as wp

from xraygrad._core.arguments import MASKS, ArrayType, require_array, scalars_of
from xraygrad._core.inputs import POSITIONS, Choice, Input
from xraygrad._core.launch import KernelStep
from xraygrad._core.operator import Arguments, Gradients, Inputs, Operator, Output
from xraygrad._core.steps import Scratch, Step
from xraygrad._core.sums import one_wave, summing_items
from xraygrad._core.workspace import Workspace
from xraygrad._ops.restraints.topology import Topology, sections_for
from xraygrad._util.errors import ContractError
from xraygrad_kernels.math.integers import ceil_div, next_power_of_two
from xraygrad_kernels.restraints.restraint import Binding, atoms_kernel, rows_kernel
from xraygrad_kernels.runtime.domains import NON_NEGATIVE, POSITIVE
from xraygrad_kernels.runtime.reduction import MAX_PARTIALS

#: A parameter has an entry for each restraint, or is one number for them all.
PARAMETER = Input("(restraints,)", number=True)
NON_NEGATIVE_PARAMETER = replace(PARAMETER, domain=NON_NEGATIVE)
POSITIVE_PARAMETER = replace(PARAMETER, domain=POSITIVE)
BOOL_PARAMETER = replace(PARAMETER, dtypes=MASKS, domain=None)

#: A restraint takes about as long as this many elements of a simple loss.
_ROW_COST = 64


def restraint_inputs(**parameters: Input) -> Inputs:
    """Return a restraint's inputs, given its parameters in the order that its function has."""
    return {"xyz": POSITIONS, **parameters, "reduction": Choice(("sum", "mean", "none", "batch"))}


def threads_per_conformer(batch: int, rows: int, device: wp.Device) -> int:
    """Return the work items that share one conformer's rows, as ``batch_sums`` needs them."""
    if not device.is_cuda:
        return max(1, summing_items(batch * rows, device, _ROW_COST) // max(batch, 1))
    if rows <= 32:
        return next_power_of_two(rows)
    warps = one_wave(device) // (32 * max(batch, 1))
    return 32 * max(1, min(warps, ceil_div(rows, 32)))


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
        shape = scalars_of(require_array("xyz", arguments["xyz"])).shape
        n_atoms = shape[-2] if len(shape) > 1 else math.prod(shape)  # The latter is refused later.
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
        if self._reduction == "batch" and not self.batched:
            raise ContractError(
                "reduction='batch' gives a sum for each conformer, but xyz has no batch axis: "
                "pass (batch, atoms, 3), or use reduction='sum'"
            )
        self._batch = self.lengths.get("batch", 1)
        #: The number of rows in all conformers together, by which a mean is divided.
        self.mean_divisor = max(self._batch * sections.rows, 1)
        leading = (self._batch,) if self.batched else ()
        shapes = {"none": (*leading, sections.rows), "batch": leading}
        total = self._reduction not in shapes
        self.outputs = {"out": Output(shapes.get(self._reduction, (1,)), self.real, total=total)}

    def row_function(self, jvp: bool) -> Any:
        """Return the ``wp.func`` of a row. One of any number of atoms has its own for the JVP."""
        return self.function

    def forward(self) -> list[Step]:
        return self.forward_with_gradients({})

    def forward_with_gradients(self, gradients: Gradients) -> list[Step]:
        return self._steps("out", gradient=bool(gradients))

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        return self._steps("seed", gradient=True, accumulate=accumulate)

    def jvp(self, tangents: Sequence[str]) -> list[Step]:
        return self._steps("out", jvp=True)

    def _parameter_dtype(self, name: str) -> type | None:
        if name in self.numbers:
            return None
        return wp.uint8 if self.arrays[name].dtype is wp.bool else self.arrays[name].dtype

    def _steps(
        self, out_or_seed: str, gradient: bool = False, accumulate: bool = False, jvp: bool = False
    ) -> list[Step]:
        sections, output, batch = self._sections, self.outputs["out"], self._batch
        parameters = [k for k in self.inputs if k not in ("xyz", "transforms", "reduction")]
        function = self.row_function(jvp)
        binding = Binding(
            function.key,
            function,
            self.arity,
            self.real,
            tuple((name, self._parameter_dtype(name)) for name in parameters),
            reduction="sum" if output.total else self._reduction,
            value=output.dtype if out_or_seed == "out" else None,
            seed=output.dtype if out_or_seed == "seed" else None,
            gradient=gradient,
            transformed="transforms" in self.arrays,
            batched=bool(self.batched),
            jvp=jvp,
        )
        fields: dict[str, Any] = {k: k for k in ("indices", out_or_seed, *self.arrays, *parameters)}
        fields |= {"rows": sections.rows, "row_starts": sections.row_starts}
        fields["divisor"] = self.mean_divisor if self._reduction == "mean" else 1
        if jvp:
            fields["tangent_xyz"] = "tangent_xyz"
        if self.batched:
            threads = threads_per_conformer(batch, sections.rows, self.device)
            fields |= {"batch": batch, "threads": threads}
            fields |= {"atoms": sections.n_atoms, "members": sections.members}
            items = batch * threads
        else:
            items = summing_items(sections.rows, self.device, _ROW_COST)
        # A partial sum comes from a warp or more on CUDA, and from each work item on the CPU.
        warps = ceil_div(items, 32) if self.device.is_cuda else items
        partials = Scratch(0, 8 * max(warps, MAX_PARTIALS))
        if binding.value and binding.reduction != "none":
            fields["partials"] = partials
            if output.total:
                items = max(items, 1)  # The sum of an empty batch must still be written.
        member_gradients = partials.then(
            3 * wp.types.type_size_in_bytes(self.real) * batch * sections.members
        )
        if gradient:
            fields["member_gradients"] = member_gradients
        by_row = KernelStep(rows_kernel(binding), items, fields, _ROW_COST * batch * sections.rows)
        return [by_row, *self._sum_by_atom(member_gradients, accumulate)] if gradient else [by_row]

    def _sum_by_atom(self, member_gradients: Scratch, accumulate: bool) -> list[Step]:
        sections, batch = self._sections, self._batch
        fields = {
            "indices": "indices",
            "member_gradients": member_gradients,
            "out_grad_xyz": "out_grad_xyz",
            "atom_starts": sections.atom_starts,
            "crowded_atoms": sections.crowded_atoms,
            "atoms": sections.n_atoms,
            "members": sections.members,
        }

        def step(crowded: bool, atoms: int, threads: int) -> Step:
            kernel = atoms_kernel(self.real, accumulate, crowded, bool(self.batched))
            items, work = batch * atoms * threads, batch * sections.members
            return KernelStep(kernel, items, fields | {"visited": atoms}, work)

        steps = [step(False, sections.n_atoms, 1)]
        # On CUDA, an atom that is in very many restraints gets a block of threads to itself.
        if self.device.is_cuda and (count := sections.row_starts - sections.crowded_atoms):
            steps.append(step(True, count, 256))
        return steps

    def variant(self, selected: Sequence[str]) -> str:
        return super().variant([self._reduction, *selected])
