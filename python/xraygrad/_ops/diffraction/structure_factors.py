"""From atoms to structure factors."""

from collections.abc import Collection, Mapping
from typing import Any

import warp as wp

from xraygrad._core.arguments import given, require_array, require_coordinates
from xraygrad._core.elementwise.grid import one_wave, sum_partials_step
from xraygrad._core.pair import operator_pair, pair_recipe
from xraygrad._core.recipe import CONDITIONED, Layout, Recipe, Scratch, Step, gradient_name
from xraygrad._core.validation import finite_scan
from xraygrad._ops.diffraction.experiment import Diffraction
from xraygrad._util.errors import ContractError
from xraygrad_kernels.diffraction import structure_factors as kernels
from xraygrad_kernels.elementwise.program import Operand, Role
from xraygrad_kernels.runtime.status import Flag

_INPUTS = ("xyz", "adp", "occupancies")
_GUARANTEE = CONDITIONED._replace(error_bound="32·u·Σ|term|·(1 + |its phase| + |its exponent|)")


class _Summation:
    def __init__(self, values: Mapping[str, Any]) -> None:
        xyz, diffraction, workspace = values["xyz"], values["diffraction"], values["workspace"]
        self.real = real = require_coordinates("xyz", xyz)
        if not isinstance(diffraction, Diffraction):
            raise ContractError(
                f"diffraction must be a Diffraction, not {type(diffraction).__name__}"
            )
        self._atoms = atoms = len(xyz)
        if diffraction.n_atoms != atoms:
            raise ContractError(
                f"diffraction has elements for {diffraction.n_atoms} atoms, but xyz has {atoms}"
            )
        shape = require_array("adp", values["adp"], (real,)).shape
        if shape not in ((atoms,), (atoms, 6)):
            raise ContractError(
                f"adp has shape {shape}, and must be ({atoms},) for B or ({atoms}, 6) for U"
            )
        require_array("occupancies", values["occupancies"], (real,), (atoms,))
        self._size, self._device = 9 if len(shape) == 2 else 4, workspace.device
        self.variant = f"{real.__name__}/{'U' if len(shape) == 2 else 'B'}"
        self.result = Layout((len(diffraction.hkl), 2), real)
        self.scans = [finite_scan(name, values[name], workspace) for name in _INPUTS]

        tables = diffraction._tables(len(shape) == 2, wp.dtype_to_numpy(real))
        self.constants = workspace._lasting(
            lambda: {
                name: wp.array(table.ravel(), device=self._device) for name, table in tables.items()
            }
        )
        self._slots, self._padded = len(tables["atom_of_image"]), len(tables["reflection_rows"])
        images = Scratch(0, self._slots * (self._size + 1) * wp.types.type_size_in_bytes(real))
        self._fields: dict[str, Any] = {name: name for name in (*_INPUTS, *tables)}
        self._fields |= {"images": images, "slots": self._slots, "padded": self._padded}
        self._fields |= {
            "operations": len(tables["image_maps"]),
            "reflections": len(diffraction.hkl),
        }

    def _sums(self, backward: bool) -> tuple[list[Step], dict[str, Any]]:
        """The steps that leave partial sums, and the fields that find those."""
        cuda, size = self._device.is_cuda, self._size
        owned, others = (self._slots, self._padded) if backward else (self._padded, self._slots)
        tiles = owned // kernels.LANES[cuda]
        items = 8 * one_wave(self._device) if cuda else 64
        chunks = max(1, min(items // max(tiles, 1), others // kernels.RUN))
        partials = self._fields["images"].then(8 * chunks * owned * (size + 1 if backward else 2))
        fields = self._fields | {"chunks": chunks, "partials": partials}
        pairs = kernels.pairs_kernel(self.real, size, cuda, backward)
        return [
            Step(kernels.images_kernel(self.real, size), self._slots, fields, self._slots),
            Step(
                pairs,
                tiles * chunks,
                fields | given(seed="seed" if backward else None),
                owned * others,
            ),
        ], fields

    def forward(self) -> list[Step]:
        steps, fields = self._sums(backward=False)
        size = 2 * fields["reflections"]
        out = Operand("out", Role.ELEMENT, self.real, flag=Flag.VALUE)
        partials, chunks = fields["partials"], fields["chunks"]
        return [*steps, sum_partials_step(partials, out, size, chunks, False, 2 * self._padded)]

    def backward(self, inputs: Collection[str], add: bool) -> list[Step]:
        steps, fields = self._sums(backward=True)
        fields = fields | {gradient_name(name): gradient_name(name) for name in inputs}
        kernel = kernels.gradients_kernel(self.real, self._size, add)
        return [*steps, Step(kernel, self._atoms, fields, self._slots)]


def _write(values: Mapping[str, Any]) -> Recipe[Any]:
    summation = _Summation(values)
    return pair_recipe(
        values,
        summation.variant,
        _INPUTS,
        summation.result,
        summation.scans,
        summation.forward,
        summation.backward,
        constants=summation.constants,
        guarantee=_GUARANTEE,
    )


structure_factors, structure_factors_vjp = operator_pair(
    "structure_factors",
    _write,
    (*_INPUTS, "diffraction"),
    {},
    _INPUTS,
    """Each reflection's structure factor in electrons, as (reflections, 2): real and imaginary.

    It is the direct sum over every atom's every symmetry image, and is differentiable in all three
    arrays. See :doc:`/refinement`.

    Args:
        xyz: Cartesian positions in Å: ``wp.vec3``, ``wp.vec3d`` or (atoms, 3) floats.
        adp: Each atom's B, or (atoms, 6) of Cartesian U in the order 11, 22, 33, 12, 13, 23; in Å².
        occupancies: As in a model file, where an atom on a twofold axis has at most ½.
        diffraction: A :class:`Diffraction`.
    """,
    "refinement",
    __name__,
    one_pass=False,
)
