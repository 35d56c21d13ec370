"""A diffraction experiment, and the tables that the summation makes of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from xraygrad._core.registry import Registered
from xraygrad._util.errors import ContractError
from xraygrad._util.libraries import require
from xraygrad_kernels.diffraction.structure_factors import RUN

#: The row and column of each of U's six numbers.
_U = np.array([[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]])


def _miller_indices(hkl: npt.ArrayLike) -> npt.NDArray[np.int32]:
    indices = np.asarray(hkl)
    if indices.ndim != 2 or indices.shape[1] != 3 or indices.dtype.kind not in "iuf":
        raise ContractError(
            f"hkl must be (reflections, 3) host numbers, not of shape {indices.shape}"
        )
    for row, axis in np.argwhere(~(np.abs(indices) < 2**15) | (indices != np.round(indices))):
        raise ContractError(
            f"hkl[{row}, {axis}]={indices[row, axis]} must be a whole number within ±32767"
        )
    frozen = indices.astype(np.int32)
    frozen.flags.writeable = False
    return frozen


class Diffraction(Registered):
    """What is fixed in a crystal's diffraction: reflections, lattice, symmetry and elements.

    It is immutable. See :doc:`/refinement`.

    Args:
        hkl: Miller indices, (reflections, 3).
        cell: a, b and c in Å, then α, β and γ in degrees; or a ``gemmi.UnitCell``.
        space_group: Its name or number, or a ``gemmi.SpaceGroup``.
        elements: Each atom's chemical symbol.
    """

    __slots__ = ("_factors", "_frame", "_hkl", "_kinds", "_operations", "_squares")

    def __init__(
        self, hkl: npt.ArrayLike, cell: Any, space_group: Any, elements: Sequence[str]
    ) -> None:
        gemmi = require("gemmi", "Diffraction")

        self._hkl = _miller_indices(hkl)
        try:
            cell = cell if isinstance(cell, gemmi.UnitCell) else gemmi.UnitCell(*map(float, cell))
            valid = cell.volume > 0 and min(cell.parameters) > 0 and cell.is_crystal()
        except (TypeError, ValueError, RuntimeError):
            valid = False
        if not valid:
            raise ContractError(
                f"cell={cell!r} must be three lengths and three angles that enclose a volume"
            )
        group = space_group
        if not isinstance(group, gemmi.SpaceGroup):
            group = gemmi.find_spacegroup_by_name(str(space_group), cell.alpha, cell.gamma)
        if group is None:
            raise ContractError(
                f"space_group={space_group!r} is not known: give a name such as 'P 21 21 21'"
            )
        if not cell.is_compatible_with_spacegroup(group, 0.01):
            raise ContractError(
                f"the cell {cell.parameters} does not have the symmetry of {group.xhm()}"
            )
        self._frame = np.column_stack([cell.frac.mat.tolist(), cell.frac.vec.tolist()])
        self._squares = ((self._hkl @ self._frame[:, :3]) ** 2).sum(axis=1) / 4  # (sin θ / λ)²
        symmetry = group.operations()
        self._operations = np.array([op.float_seitz() for op in symmetry.sym_ops])
        # The copies that centring adds are all in phase, or else cancel.
        in_phase = (self._hkl @ np.transpose(symmetry.cen_ops) % gemmi.Op.DEN == 0).all(axis=1)
        if isinstance(elements, str):
            raise ContractError("elements must be a list with one symbol for each atom")
        symbols, self._kinds = np.unique(np.array(elements, str), return_inverse=True)
        self._factors = np.zeros((len(symbols), len(self._hkl)))
        for factors, symbol in zip(self._factors, symbols.tolist(), strict=True):
            element = gemmi.Element(symbol)
            if (
                element.name.upper() != symbol.strip().upper()
                or not element.atomic_number
                or element.it92 is None
            ):
                raise ContractError(f"elements holds {symbol!r}, which has no X-ray form factor")
            factors += (
                element.it92.a @ np.exp(-np.outer(element.it92.b, self._squares)) + element.it92.c
            )
            factors *= in_phase * len(symmetry.cen_ops)

    @property
    def hkl(self) -> npt.NDArray[np.int32]:
        """The Miller indices, (reflections, 3)."""
        return self._hkl

    @property
    def n_atoms(self) -> int:
        """The number of atoms."""
        return len(self._kinds)

    def __repr__(self) -> str:
        return f"<Diffraction of {self.n_atoms} atoms into {len(self._hkl)} reflections>"

    def _maps(self, anisotropic: bool) -> npt.NDArray[np.float64]:
        """Each operation's affine map from an atom's position and B or U to its image's row."""
        size = 9 if anisotropic else 4
        frames = self._operations[:, :3] @ np.vstack([self._frame, [0, 0, 0, 1]])
        maps = np.zeros((len(frames), size, size + 1))
        maps[:, :3, [0, 1, 2, size]] = 2 * frames
        if anisotropic:  # -2π²·M·U·Mᵀ
            (i, j), (k, m) = _U[:, :, None], _U[:, None, :]
            spread = (
                frames[:, i, k] * frames[:, j, m] + (k != m) * frames[:, i, m] * frames[:, j, k]
            )
            maps[:, 3:, 3:size] = -2 * np.pi**2 / np.log(2) * spread
        else:
            maps[:, 3, 3] = -1 / np.log(2)
        return maps

    def _tables(self, anisotropic: bool, real: type) -> dict[str, npt.NDArray[Any]]:
        """The constants of the kernels in ``structure_factors``, by their fields' names."""
        count, hkl = len(self._operations), self._hkl.astype(float)
        moments = (
            hkl[:, _U[0]] * hkl[:, _U[1]] * (1 + (_U[0] != _U[1])) if anisotropic else self._squares
        )
        groups = [np.flatnonzero(self._kinds == k).repeat(count) for k in range(len(self._factors))]
        groups = [np.pad(atoms, (0, -atoms.size % RUN), constant_values=-1) for atoms in groups]
        owners = np.concatenate([np.zeros(0, int), *groups])
        atoms, firsts = np.unique(owners, return_index=True)
        padding = (0, -len(hkl) % RUN)
        return {
            "reflection_rows": np.pad(np.column_stack([hkl, moments]), (padding, (0, 0))).astype(
                real
            ),
            "form_factors": np.pad(self._factors, ((0, 0), padding)).astype(real),
            "image_maps": self._maps(anisotropic),
            "atom_of_image": owners.astype(np.int32),
            "first_image": firsts[atoms >= 0].astype(np.int32),
            "element_of_run": self._kinds[owners[::RUN]].astype(np.int32),
        }
