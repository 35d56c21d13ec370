"""From atoms to structure factors, by direct summation."""

import math
from collections.abc import Sequence
from typing import Any

import warp as wp

from xraygrad._core.arguments import Array, scalars_of
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.inputs import POSITIONS, Input
from xraygrad._core.launch import KernelStep
from xraygrad._core.operator import (
    Arguments,
    Gradients,
    Operator,
    Output,
    gradient_name,
    tangent_name,
)
from xraygrad._core.steps import Scratch, Step
from xraygrad._core.sums import one_wave, sum_partials_step
from xraygrad._core.workspace import Workspace
from xraygrad._ops.diffraction.experiment import Diffraction
from xraygrad._util.errors import ContractError
from xraygrad_kernels.diffraction import structure_factors as kernels
from xraygrad_kernels.runtime.status import Flag


class StructureFactors(Operator):
    """One kernel places the atoms' symmetry images, and a second pairs them with reflections."""

    inputs = {
        "xyz": POSITIONS,
        "adp": Input("(atoms,) or (atoms, 6)", differentiable=True, batched=True),
        "occupancies": Input("(atoms,)", differentiable=True, batched=True),
    }
    error_bound = "32·u·Σ|term|·(1 + |its phase| + |its exponent|)"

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
        #: An image's position and its B or U take this many numbers, and its occupancy one more.
        self._size = 9 if self._anisotropic else 4
        self.constants = tables = diffraction._tables(
            self._anisotropic, wp.dtype_to_numpy(self.real)
        )
        self._fields: dict[str, Any] = {name: name for name in (*self.arrays, *tables)} | {
            "batch": self._batch,
            "atoms": atoms,
            "slots": len(tables["atom_of_image"]),
            "padded": len(tables["reflection_rows"]),
            "operations": len(tables["image_maps"]),
            "reflections": len(diffraction.hkl),
        }
        self._fields |= {f"{name}_stride": atoms for name in self.batched}

    def _partial_sums(
        self, backward: bool, tangents: Sequence[str] = ()
    ) -> tuple[list[Step], dict[str, Any]]:
        """Return the steps that leave partial sums, and the fields by which to find those.

        A thread owns some reflections and sums over images, or in the VJP the other way round.
        """
        cuda, batch, jvp = self.device.is_cuda, self._batch, bool(tangents)
        slots, padded = self._fields["slots"], self._fields["padded"]
        owned, summed = (slots, padded) if backward else (padded, slots)
        tiles = batch * owned // kernels.LANES[cuda]
        items = 8 * one_wave(self.device) if cuda else 64
        chunks = max(1, min(items // max(tiles, 1), summed // kernels.RUN))
        image_bytes = kernels.image_size(self._size, jvp) * wp.types.type_size_in_bytes(self.real)
        images = Scratch(0, batch * slots * image_bytes)
        sums_of_each = self._size + 1 if backward else 2
        partials = images.then(8 * chunks * batch * owned * sums_of_each)
        fields = self._fields | {"chunks": chunks, "images": images, "partials": partials}
        fields |= {tangent_name(name): tangent_name(name) for name in tangents}
        if backward:
            fields["seed"] = "seed"
        place = kernels.images_kernel(self.real, self._size, jvp)
        pairs = kernels.pairs_kernel(self.real, self._size, cuda, backward, bool(self.batched), jvp)
        return [
            KernelStep(place, batch * slots, fields, batch * slots),
            KernelStep(pairs, tiles * chunks, fields, batch * owned * summed),
        ], fields

    def forward(self) -> list[Step]:
        return self._write_output((), Flag.VALUE)

    def jvp(self, tangents: Sequence[str]) -> list[Step]:
        return self._write_output(tangents, Flag.GRADIENT)

    def _write_output(self, tangents: Sequence[str], flag: Flag) -> list[Step]:
        steps, fields = self._partial_sums(backward=False, tangents=tangents)
        size = math.prod(self.outputs["out"].shape)
        partials, chunks = fields["partials"], fields["chunks"]
        total = sum_partials_step(
            partials, "out", self.real, size, chunks, term_stride=size, flag=flag
        )
        return [*steps, total]

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        steps, fields = self._partial_sums(backward=True)
        fields = fields | {gradient_name(name): gradient_name(name) for name in gradients}
        # A shared input's gradient goes to scratch, model by model, and is summed from there.
        shared = tuple(name for name in self.inputs if self.batched and name not in self.batched)
        batch, scratch, sums = self._batch, fields["partials"], []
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
        kernel = kernels.gradients_kernel(self.real, self._size, accumulate, shared)
        by_atom = KernelStep(kernel, batch * fields["atoms"], fields, batch * fields["slots"])
        return [*steps, by_atom, *sums]

    def variant(self, selected: Sequence[str]) -> str:
        return f"{self.real.__name__}/{'U' if self._anisotropic else 'B'}/{'+'.join(selected)}"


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

    F(h) = Σ occupancy·f(s)·exp(-B·s²)·exp(2πi·h·x), summed directly over every symmetry image of
    every atom. Here x is fractional, s = sin θ / λ, and f is the element's form factor. With U, the
    damping is exp(-2π²·qᵀUq) for the scattering vector q. It is differentiable in all three arrays.

    Any of the three may have a leading batch axis, and all models of the batch share the others.
    See :doc:`/refinement`.

    Args:
        xyz: Cartesian positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in
            float32 or float64. The other arrays have the same float type.
        adp: The atomic displacement parameters (ADPs) in Å²: (atoms,) of B, or (atoms, 6) of
            Cartesian U in the order 11, 22, 33, 12, 13, 23. For six atoms, (6, 6) is U, not a
            batch.
        occupancies: One for each atom, as in a model file, where an atom on a twofold axis has at
            most ½.
        diffraction: The reflections, the cell, the space group and the atoms' elements.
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
    whose gradients are summed over the batch. See :doc:`/refinement`.

    Args:
        xyz: Cartesian positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in
            float32 or float64. The other arrays have the same float type.
        adp: The atomic displacement parameters (ADPs) in Å²: (atoms,) of B, or (atoms, 6) of
            Cartesian U in the order 11, 22, 33, 12, 13, 23. For six atoms, (6, 6) is U, not a
            batch.
        occupancies: One for each atom, as in a model file, where an atom on a twofold axis has at
            most ½.
        diffraction: The reflections, the cell, the space group and the atoms' elements.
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
