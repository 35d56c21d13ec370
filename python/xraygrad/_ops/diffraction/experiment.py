"""A diffraction experiment."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad._core.arguments import require_choice
from xraygrad._core.registry import Registered
from xraygrad._ops.diffraction.form_factors import form_factor
from xraygrad._ops.diffraction.grid import (
    MOST_ASYMMETRY,
    Lattice,
    asymmetry,
    grid_points,
    reduced_lattice,
)
from xraygrad._util.errors import ContractError
from xraygrad._util.libraries import require


class _Costs(NamedTuple):
    """The seconds that a value and its gradient take on one kind of device."""

    per_direct_term: float
    per_fft_atom: float
    per_fft_point: float
    per_fft_call: float
    #: What the first FFT takes to load its library and to make its plans and tables.
    fft_start: float


#: Rough estimates for one core of a Xeon and for an H100. The key is whether the device is a GPU.
_COSTS = {
    False: _Costs(2.5e-9, 5e-6, 1.2e-8, 5e-4, 0.1),
    True: _Costs(4e-12, 6e-8, 6e-11, 1e-4, 1.0),
}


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
        if method == "fft" and (miss := asymmetry(self._frame, self._operations)) > MOST_ASYMMETRY:
            raise ContractError(
                f"the cell {cell.parameters} misses the symmetry of {group.xhm()} by {miss:.2%}, "
                "which is too much for method='fft': make its equivalent sides and angles equal"
            )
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
        """How the structure factors are computed, "direct" or "fft"."""
        return self._method

    def __repr__(self) -> str:
        return f"<Diffraction of {self.n_atoms} atoms into {len(self._hkl)} reflections>"

    def _faster_method(self, device: wp.Device, calls: int) -> Literal["direct", "fft"]:
        """Return the method that should take less time for ``calls`` values with gradients."""
        costs = _COSTS[device.is_cuda]
        points = grid_points(self._lattice, self._frame, self._squares)
        direct = costs.per_direct_term * self.n_atoms * len(self._hkl) * len(self._operations)
        fft = costs.per_fft_call + costs.per_fft_atom * self.n_atoms + costs.per_fft_point * points
        allowed = asymmetry(self._frame, self._operations) <= MOST_ASYMMETRY
        return "fft" if allowed and costs.fft_start < calls * (direct - fft) else "direct"
