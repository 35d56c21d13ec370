"""Structure factors by direct summation."""

from typing import Any

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad._core.launch import KernelStep
from xraygrad._core.steps import Scratch, Step
from xraygrad._core.sums import one_wave, sum_partials_step
from xraygrad._ops.diffraction.experiment import Diffraction
from xraygrad._ops.diffraction.method import Method
from xraygrad_kernels.diffraction import structure_factors as kernels
from xraygrad_kernels.diffraction.structure_factors import RUN
from xraygrad_kernels.runtime.status import Flag

#: The row and column of each of U's six numbers.
_U = np.array([[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]])


def _image_maps(diffraction: Diffraction, size: int) -> npt.NDArray[np.float64]:
    """Each operation's affine map from an atom's position and B or U to its image's row."""
    frames = diffraction._operations[:, :3] @ np.vstack([diffraction._frame, [0, 0, 0, 1]])
    maps = np.zeros((len(frames), size, size + 1))
    maps[:, :3, [0, 1, 2, size]] = 2 * frames
    if size == 9:  # -2π²·M·U·Mᵀ
        (i, j), (k, m) = _U[:, :, None], _U[:, None, :]
        spread = frames[:, i, k] * frames[:, j, m] + (k != m) * frames[:, i, m] * frames[:, j, k]
        maps[:, 3:, 3:size] = -2 * np.pi**2 / np.log(2) * spread
    else:
        maps[:, 3, 3] = -1 / np.log(2)
    return maps


def _tables(diffraction: Diffraction, size: int, real: type) -> dict[str, npt.NDArray[Any]]:
    """The constants of the kernels, by their fields' names."""
    count, hkl = len(diffraction._operations), diffraction.hkl.astype(float)
    kinds, factors, moments = diffraction._kinds, diffraction._factors, diffraction._squares
    if size == 9:
        moments = hkl[:, _U[0]] * hkl[:, _U[1]] * (1 + (_U[0] != _U[1]))
    groups = [np.flatnonzero(kinds == k).repeat(count) for k in range(len(factors))]
    groups = [np.pad(atoms, (0, -atoms.size % RUN), constant_values=-1) for atoms in groups]
    owners = np.concatenate([np.zeros(0, int), *groups])
    atoms, firsts = np.unique(owners, return_index=True)
    padding = (0, -len(hkl) % RUN)
    return {
        "reflection_rows": np.pad(np.column_stack([hkl, moments]), (padding, (0, 0))).astype(real),
        "form_factors": np.pad(factors, ((0, 0), padding)).astype(real),
        "image_maps": _image_maps(diffraction, size),
        "atom_of_image": owners.astype(np.int32),
        "first_image": firsts[atoms >= 0].astype(np.int32),
        "element_of_run": kinds[owners[::RUN]].astype(np.int32),
    }


class DirectSum(Method):
    """One kernel places the atoms' symmetry images, and a second pairs them with reflections."""

    error_bound = "32·u·Σ|term|·(1 + |its phase| + |its exponent|)"

    def _prepare(self, diffraction: Diffraction) -> None:
        self.constants = tables = _tables(diffraction, self._size, wp.dtype_to_numpy(self._real))
        self._fields: dict[str, Any] = self._atom_fields | {name: name for name in tables}
        self._fields |= {
            "batch": self._batch,
            "slots": len(tables["atom_of_image"]),
            "padded": len(tables["reflection_rows"]),
            "operations": len(tables["image_maps"]),
            "reflections": self._reflections,
        }

    def _partial_sums(
        self, fields: dict[str, Any], used: Scratch, backward: bool, jvp: bool = False
    ) -> tuple[list[Step], dict[str, Any]]:
        """Return the steps that leave partial sums, and the fields by which to find those.

        A thread owns some reflections and sums over images, or in the VJP the other way round.
        """
        cuda, batch, real, size = self._device.is_cuda, self._batch, self._real, self._size
        slots, padded = self._fields["slots"], self._fields["padded"]
        owned, summed = (slots, padded) if backward else (padded, slots)
        tiles = batch * owned // kernels.LANES[cuda]
        items = 8 * one_wave(self._device) if cuda else 64
        chunks = max(1, min(items // max(tiles, 1), summed // RUN))
        image_bytes = kernels.image_size(size, jvp) * wp.types.type_size_in_bytes(real)
        images = used.then(batch * slots * image_bytes)
        sums_of_each = size + 1 if backward else 2
        partials = images.then(8 * chunks * batch * owned * sums_of_each)
        fields = self._fields | fields | {"chunks": chunks, "images": images, "partials": partials}
        place = kernels.images_kernel(real, size, jvp)
        pairs = kernels.pairs_kernel(real, size, cuda, backward, batch != 1, jvp)
        return [
            KernelStep(place, batch * slots, fields, batch * slots),
            KernelStep(pairs, tiles * chunks, fields, batch * owned * summed),
        ], fields

    def output_steps(self, tangents: dict[str, str], flag: Flag) -> list[Step]:
        steps, fields = self._partial_sums(tangents, Scratch(), backward=False, jvp=bool(tangents))
        size = 2 * self._batch * self._reflections
        partials, chunks = fields["partials"], fields["chunks"]
        total = sum_partials_step(
            partials, "out", self._real, size, chunks, term_stride=size, flag=flag
        )
        return [*steps, total]

    def gradient_steps(
        self, targets: dict[str, Any], accumulate: bool, shared: tuple[str, ...], used: Scratch
    ) -> list[Step]:
        steps, fields = self._partial_sums(targets | {"seed": "seed"}, used, backward=True)
        kernel = kernels.gradients_kernel(self._real, self._size, accumulate, shared)
        work = self._batch * fields["slots"]
        return [*steps, KernelStep(kernel, self._batch * self._atoms, fields, work)]
