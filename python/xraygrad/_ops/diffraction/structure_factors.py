"""From atoms to structure factors."""

from collections.abc import Mapping, Sequence
from typing import Any

import warp as wp

from xraygrad._core.arguments import Array, ArrayType, scalars_of
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.inputs import POSITIONS, Input
from xraygrad._core.operator import (
    Arguments,
    Gradients,
    Operator,
    Output,
    gradient_name,
    tangent_name,
)
from xraygrad._core.steps import Scratch, Step
from xraygrad._core.sums import sum_partials_step
from xraygrad._core.validation import DomainCheck
from xraygrad._core.workspace import Workspace
from xraygrad._ops.diffraction.direct_sum import DirectSum
from xraygrad._ops.diffraction.experiment import Diffraction
from xraygrad._ops.diffraction.fft_of_density import FftOfDensity
from xraygrad._util.errors import ContractError
from xraygrad_kernels.runtime.status import Flag


class StructureFactors(Operator):
    """The experiment names the method, which supplies the steps."""

    inputs = {
        "xyz": POSITIONS,
        "adp": Input("(atoms,) or (atoms, 6)", differentiable=True, batched=True),
        "occupancies": Input("(atoms,)", differentiable=True, batched=True),
    }

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        diffraction, atoms = arguments.get("diffraction"), self.lengths["atoms"]
        if not isinstance(diffraction, Diffraction):
            raise ContractError(
                f"diffraction must be a Diffraction, not {type(diffraction).__name__}"
            )
        if diffraction.n_atoms != atoms:
            raise ContractError(
                f"diffraction has elements for {diffraction.n_atoms} atoms, but xyz has {atoms}"
            )
        self._batch = self.lengths.get("batch", 1)
        leading = (self._batch,) if self.batched else ()
        self.outputs = {"out": Output((*leading, len(diffraction.hkl), 2), self.real)}
        self._anisotropic = len(self.arrays["adp"].shape) == (3 if "adp" in self.batched else 2)
        fields: dict[str, Any] = {name: name for name in self.arrays} | {"atoms": atoms}
        fields |= {f"{name}_stride": atoms for name in self.batched}
        size = 9 if self._anisotropic else 4
        self._by_fft = diffraction.method == "fft"
        # With nothing to sum there is no grid, and the direct method writes the zeros.
        on_grid = self._by_fft and self._batch * atoms * len(diffraction.hkl) > 0
        method = FftOfDensity if on_grid else DirectSum
        self._method = method(diffraction, fields, self._batch, size, self.real, self.device)
        self.constants, self.error_bound = self._method.constants, method.error_bound

    def forward(self) -> list[Step]:
        return self._method.output_steps({}, Flag.VALUE)

    def jvp(self, tangents: Sequence[str]) -> list[Step]:
        fields = {tangent_name(name): tangent_name(name) for name in tangents}
        return self._method.output_steps(fields, Flag.GRADIENT)

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        fields: dict[str, Any] = {gradient_name(name): gradient_name(name) for name in gradients}
        # A shared input's gradient goes to scratch, model by model, and is summed from there.
        shared = tuple(name for name in self.inputs if self.batched and name not in self.batched)
        batch, scratch, sums = self._batch, Scratch(), []
        for name in shared:
            if name in gradients:
                size = scalars_of(self.arrays[name]).size
                fields[gradient_name(name)] = scratch = scratch.then(8 * batch * size)
                over_batch = sum_partials_step(
                    scratch,
                    gradient_name(name),
                    self.real,
                    size,
                    batch,
                    term_stride=size,
                    by_block=self.device.is_cuda and batch > size,
                    accumulate=accumulate,
                    flag=Flag.GRADIENT,
                )
                sums.append(over_batch)
        return [*self._method.gradient_steps(fields, accumulate, shared, scratch), *sums]

    def domain_checks(self, arrays: Mapping[str, ArrayType]) -> list[DomainCheck]:
        shape = self.arrays["adp"].shape[: 2 if "adp" in self.batched else 1]
        return super().domain_checks(arrays) + self._method.adp_checks(shape)

    def variant(self, selected: Sequence[str]) -> str:
        adp, method = "U" if self._anisotropic else "B", "+fft" if self._by_fft else ""
        return f"{self.real.__name__}/{adp}{method}/{'+'.join(selected)}"


@operator(StructureFactors)
def structure_factors(
    xyz: Array,
    adp: Array,
    occupancies: Array,
    diffraction: Diffraction,
    *,
    out: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Compute each reflection's structure factor from an atomic model.

    F(h) = Σ occupancy·f(s)·exp(-B·s²)·exp(2πi·h·x), summed over every symmetry image of every
    atom. Here x is fractional, s = sin θ / λ, and f is the element's form factor. With U, the
    damping is exp(-2π²·qᵀUq) for the scattering vector q. It is differentiable in all three arrays.

    Any of the three may have a leading batch axis, and all models of the batch share the others.
    See :doc:`/structure-factors`.

    Args:
        xyz: Cartesian positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in
            float32 or float64. The other arrays have the same float type.
        adp: The atomic displacement parameters (ADPs) in Å²: (atoms,) of B, or (atoms, 6) of
            Cartesian U in the order 11, 22, 33, 12, 13, 23. For six atoms, (6, 6) is U, not a
            batch.
        occupancies: One for each atom, as in a model file, where an atom on a twofold axis has at
            most ½.
        diffraction: The reflections, the cell, the space group, the elements and the method.
        out: Receives the result. It is allocated if it is left out.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        The real and the imaginary part of each structure factor, in electrons. The shape is
        (reflections, 2), or (batch, reflections, 2) if any input has a batch axis.
    """
    return call(structure_factors, locals())


@vjp_of(structure_factors)
def structure_factors_vjp(
    xyz: Array,
    adp: Array,
    occupancies: Array,
    diffraction: Diffraction,
    *,
    seed: Array | None = None,
    out_grad_xyz: Array | None = None,
    out_grad_adp: Array | None = None,
    out_grad_occupancies: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`structure_factors`.

    The gradient in each atom's parameter p is Σ (seed_real·∂Re F/∂p + seed_imaginary·∂Im F/∂p) over
    the reflections, where F(h) = Σ occupancy·f(s)·exp(-B·s²)·exp(2πi·h·x). It overwrites those of
    the gradients' arrays that are given.

    Any of the three arrays may have a leading batch axis. All models of the batch share the others,
    whose gradients are summed over the batch. See :doc:`/structure-factors`.

    Args:
        xyz: Cartesian positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in
            float32 or float64. The other arrays have the same float type.
        adp: The atomic displacement parameters (ADPs) in Å²: (atoms,) of B, or (atoms, 6) of
            Cartesian U in the order 11, 22, 33, 12, 13, 23. For six atoms, (6, 6) is U, not a
            batch.
        occupancies: One for each atom, as in a model file, where an atom on a twofold axis has at
            most ½.
        diffraction: The reflections, the cell, the space group, the elements and the method.
        seed: The gradient in the real and the imaginary part of each structure factor, in the float
            type of ``xyz``: (reflections, 2) or (batch, reflections, 2).
        out_grad_xyz: Receives the gradient in ``xyz``. It has that input's shape and dtype.
        out_grad_adp: Receives the gradient in ``adp``. It has that input's shape and dtype.
        out_grad_occupancies: Receives the gradient in ``occupancies``. It has that input's shape
            and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(structure_factors_vjp, locals())
