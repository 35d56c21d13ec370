"""A diffraction experiment."""

import copy
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad._core.arguments import require_choice
from xraygrad._core.registry import Registered
from xraygrad._ops.diffraction.form_factors import form_factor
from xraygrad._ops.diffraction.grid import Lattice, grid_points, reduced_lattice
from xraygrad._util.errors import ContractError
from xraygrad._util.libraries import require

#: The time of a value and its gradient, by whether it is on CUDA: for each term of the direct sum,
#: and then what the FFT takes for each atom, for each grid point, and in any case.
_NANOSECONDS = {False: (1.0, 5000.0, 15.0, 5e5), True: (0.004, 60.0, 0.06, 1.5e5)}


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

    It is immutable. See :doc:`/structure-factors`.

    Args:
        hkl: Miller indices, (reflections, 3).
        cell: a, b and c in Å, then α, β and γ in degrees; or a ``gemmi.UnitCell``.
        space_group: Its name or number, or a ``gemmi.SpaceGroup``.
        elements: Each atom's chemical symbol.
        method: "direct" sums every term, and is exact to rounding. "fft" transforms the electron
            density, which is far faster for a macromolecule, and good to 2·10⁻⁴.
    """

    __slots__ = (
        "_factors",
        "_frame",
        "_gaussians",
        "_hkl",
        "_kinds",
        "_lattice",
        "_method",
        "_operations",
        "_squares",
    )

    def __init__(
        self,
        hkl: npt.ArrayLike,
        cell: Any,
        space_group: Any,
        elements: Sequence[str],
        *,
        method: Literal["direct", "fft"] = "direct",
    ) -> None:
        gemmi = require("gemmi", "Diffraction")

        require_choice("method", method, ("direct", "fft"))
        self._method = method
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
        self._lattice: Lattice = reduced_lattice(cell, group)
        if isinstance(elements, str):
            raise ContractError("elements must be a list with one symbol for each atom")
        symbols, self._kinds = np.unique(np.array(elements, str), return_inverse=True)
        self._factors = np.zeros((len(symbols), len(self._hkl)))
        #: Each element's form factor as five Gaussians: their electrons, and then their B.
        self._gaussians = np.zeros((len(symbols), 2, 5))
        for kind, symbol in enumerate(symbols.tolist()):
            element = gemmi.Element(symbol)
            if (
                element.name.upper() != symbol.strip().upper()
                or not element.atomic_number
                or element.it92 is None
            ):
                raise ContractError(f"elements holds {symbol!r}, which has no X-ray form factor")
            self._gaussians[kind] = [*element.it92.a, element.it92.c], [*element.it92.b, 0]
            self._factors[kind] = form_factor(self._gaussians[kind], self._squares)
        self._factors *= in_phase * len(symmetry.cen_ops)

    def __setstate__(self, state: Any) -> None:
        # The oldest pickles have only what the direct sum needs.
        for name, value in ({"_method": "direct"} | state[1]).items():
            setattr(self, name, value)

    @property
    def hkl(self) -> npt.NDArray[np.int32]:
        """The Miller indices, (reflections, 3)."""
        return self._hkl

    @property
    def n_atoms(self) -> int:
        """The number of atoms."""
        return len(self._kinds)

    @property
    def method(self) -> Literal["direct", "fft"]:
        """How the structure factors are computed: "direct" or "fft"."""
        return self._method

    def __repr__(self) -> str:
        return f"<Diffraction of {self.n_atoms} atoms into {len(self._hkl)} reflections>"

    def _fastest(self, device: wp.Device) -> "Diffraction":
        """Return the same experiment with the method whose value and gradient take less time."""
        per_term, per_atom, per_point, fixed = _NANOSECONDS[device.is_cuda]
        terms = self.n_atoms * len(self._hkl) * len(self._operations)
        points = grid_points(self._lattice, self._frame, self._squares)
        by_fft = fixed + per_atom * self.n_atoms + per_point * points
        fastest = copy.copy(self)
        fastest._method = "fft" if by_fft < per_term * terms else "direct"
        return fastest
