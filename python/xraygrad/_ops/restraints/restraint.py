"""Recipes for a function of a few atoms: its reductions, its one-pass gradient and its VJP."""

import sys
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import warp as wp

from xraygrad._core.arguments import (
    Array,
    given,
    reduced_type,
    require_array,
    require_choice,
    require_coordinates,
    require_number,
    require_some,
    require_storable,
)
from xraygrad._core.elementwise.grid import summing_items
from xraygrad._core.pair import operator_pair
from xraygrad._core.recipe import Layout, Recipe, Scan, Scratch, Step, no_result
from xraygrad._core.validation import finite_scan
from xraygrad._core.workspace import Workspace
from xraygrad._ops.restraints.topology import Topology
from xraygrad._util.errors import ContractError
from xraygrad_kernels.restraints.restraint import Binding, atoms_kernel, rows_kernel
from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.domains import FINITE, Domain
from xraygrad_kernels.runtime.reduction import MAX_PARTIALS

_PARTIALS = Scratch(0, 8 * MAX_PARTIALS)
#: A row takes about as long as this many elements of a simple loss.
_ROW_COST = 64


class Parameter(NamedTuple):
    """A number that a restraint takes for each row, or once for all."""

    domain: Domain = FINITE
    #: Those of its array; by default that of the coordinates.
    dtypes: Sequence[DType] = ()
    #: With a default it is a keyword.
    default: float | None = None


class Restraint(NamedTuple):
    """A function of a few atoms, in the form that the kernels' ``restraints`` describes."""

    name: str
    #: Gives the function for a float type.
    function: Callable[[DType], Any]
    #: The atoms in a row, or 0 for any number.
    arity: int
    parameters: Mapping[str, Parameter]


def _with_topology(arguments: dict[str, Any], workspace: Workspace) -> dict[str, Any]:
    """The arguments, with a ``Topology`` in place of a bare array of indices."""
    indices = arguments["indices"]
    if isinstance(indices, Topology):
        return arguments
    require_coordinates("xyz", arguments["xyz"])
    if not isinstance(indices, wp.array):
        raise ContractError(
            f"indices must be a Topology or a Warp array, not a {type(indices).__name__}: "
            "pass xg.Topology(indices, n_atoms)"
        )
    if workspace.stream is not None and not workspace._is_capturing():
        wp.synchronize_stream(workspace.stream)
    repeats = arguments.get("transforms") is not None
    with wp.ScopedStream(workspace.stream, sync_enter=False):
        workspace._borrowed = Topology(indices, len(arguments["xyz"]), allow_repeats=repeats)
    return arguments | {"indices": workspace._borrowed}


class _Rows:
    """A restraint on one call's arguments."""

    def __init__(self, restraint: Restraint, arguments: Mapping[str, Any]) -> None:
        self._restraint, self._workspace = restraint, arguments["workspace"]
        xyz, self._sections = arguments["xyz"], arguments["indices"]._look
        self._real = require_coordinates("xyz", xyz)
        self._xyz = Layout(xyz.shape, xyz.dtype)
        self._check_topology(len(xyz))
        self._reduction = arguments.get("reduction", "none")
        require_choice("reduction", self._reduction, ("sum", "mean", "none"))
        self._fields: dict[str, Any] = {"xyz": "xyz", "indices": "indices"}
        self._scans = [finite_scan("xyz", xyz, self._workspace)]
        self._parameters = tuple(
            (name, self._add(name, arguments[name], parameter))
            for name, parameter in restraint.parameters.items()
        )
        for name, array in given(transforms=arguments.get("transforms")).items():
            require_array(name, array, (self._real,), (self._sections.rows, 3, 4))
            self._fields[name] = name
            self._scans.append(finite_scan(name, array, self._workspace))

    def _check_topology(self, n_atoms: int) -> None:
        sections, arity = self._sections, self._restraint.arity
        if sections.n_atoms != n_atoms:
            raise ContractError(
                f"indices is a Topology for {sections.n_atoms} atoms, but xyz has {n_atoms}"
            )
        if arity and sections.rows and sections.arity != arity:
            raise ContractError(
                f"indices has {sections.arity or 'unequal numbers of'} atoms in its rows, and "
                f"{self._restraint.name} needs {arity}"
            )

    def _add(self, name: str, value: Any, parameter: Parameter) -> DType | None:
        """Take a parameter, and return the dtype of its array if it is one."""
        if getattr(value, "ndim", 0) == 0 and not isinstance(value, Sequence):
            if wp.bool in parameter.dtypes:
                require_choice(name, value, (True, False))
                value = int(value)
            number = require_number(name, value, parameter.domain)
            if parameter.dtypes and not number.is_integer():
                raise ContractError(f"{name}={number} must be a whole number")
            self._fields[name] = require_storable(name, number, self._real)
            return None
        dtypes = parameter.dtypes or (self._real,)
        array = require_array(name, value, dtypes, (self._sections.rows,))
        self._fields[name] = name
        if not parameter.dtypes:
            self._scans.append(finite_scan(name, array, self._workspace, parameter.domain))
        return wp.uint8 if array.dtype is wp.bool else array.dtype

    def _value(self, name: str, array: Array | None) -> Layout:
        """The layout of the result, or of its seed."""
        if self._reduction != "none":
            return Layout((1,), reduced_type(name, array, self._real), total=True)
        if array is not None:
            require_array(name, array, (self._real,), (self._sections.rows,))
        return Layout((self._sections.rows,), self._real)

    def _gradient(self, array: Array | None) -> dict[str, Layout]:
        for name, gradient in given(out_grad_xyz=array).items():
            require_array(name, gradient, (self._xyz.dtype,), self._xyz.shape)
        return {} if array is None else {"out_grad_xyz": self._xyz}

    def _steps(
        self, value: DType | None, seed: DType | None, gradient: bool, add: bool = False
    ) -> list[Step]:
        restraint, sections, device = self._restraint, self._sections, self._workspace.device
        summed = self._reduction != "none"
        binding = Binding(
            restraint.name,
            restraint.function(self._real),
            restraint.arity,
            self._real,
            self._parameters,
            summed,
            value,
            seed,
            gradient,
            "transforms" in self._fields,
        )
        forces = _PARTIALS.then(3 * wp.types.type_size_in_bytes(self._real) * sections.members)
        fields = self._fields | given(
            rows=sections.rows,
            row_starts=sections.row_starts,
            divisor=max(sections.rows, 1) if self._reduction == "mean" else 1,
            out=value and "out",
            seed=seed and "seed",
            partials=_PARTIALS if value and summed else None,
            forces=forces if gradient else None,
        )
        items = summing_items(sections.rows, device, _ROW_COST)
        steps = [Step(rows_kernel(binding), items, fields, _ROW_COST * sections.rows)]
        if gradient:
            fields = {"indices": "indices", "forces": forces, "out_grad_xyz": "out_grad_xyz"}
            fields |= {"atom_starts": sections.atom_starts, "crowds": sections.crowds}
            kernel = atoms_kernel(self._real, add, False)
            steps.append(Step(kernel, sections.n_atoms, fields, sections.members))
            if device.is_cuda and (crowds := sections.row_starts - sections.crowds):
                steps.append(Step(atoms_kernel(self._real, add, True), crowds * 256, fields, 0))
        return steps

    def _variant(self, writes: Mapping[str, Layout]) -> str:
        return f"{self._real.__name__}/{'+'.join([self._reduction, *writes])}"

    def forward(self, out: Array | None, grad: Array | None) -> Recipe[Array]:
        """The value, and in the same pass the gradient if there is an array for it."""
        value, gradient = self._value("out", out), self._gradient(grad)
        writes = {"out": value} | gradient
        return Recipe(
            self._variant(writes),
            self._steps(value.dtype, None, bool(gradient)),
            writes,
            itemgetter("out"),
            self._scans,
            ("xyz",),
            None if gradient else lambda active: self._steps(None, value.dtype, True, add=True),
        )

    def vjp(self, seed: Array | None, grad: Array | None) -> Recipe[None]:
        """The seed times the gradient."""
        seed = require_some("seed", seed=seed)["seed"]
        require_some("gradient", out_grad_xyz=grad)
        value, writes = self._value("seed", seed), self._gradient(grad)
        scans: list[Scan] = [*self._scans, finite_scan("seed", seed, self._workspace)]
        steps = self._steps(None, value.dtype, True)
        return Recipe(self._variant(writes), steps, writes, no_result, scans)


def define_restraint(restraint: Restraint, doc: str, **keywords: Any) -> tuple[Any, Any]:
    """The operator and its VJP. ``keywords`` may give it ``reduction`` and ``transforms``."""
    parameters = restraint.parameters
    leading = ["xyz", "indices", *(k for k, p in parameters.items() if p.default is None)]
    defaults = {k: p.default for k, p in parameters.items() if p.default is not None} | keywords

    def write(values: Mapping[str, Any]) -> Recipe[Any]:
        rows, gradient = _Rows(restraint, values), values["out_grad_xyz"]
        if "seed" in values:
            return rows.vjp(values["seed"], gradient)
        return rows.forward(values["out"], gradient)

    module = sys._getframe(1).f_globals["__name__"]
    return operator_pair(
        restraint.name,
        write,
        leading,
        defaults,
        ("xyz",),
        doc,
        "restraints",
        module,
        _with_topology,
    )
