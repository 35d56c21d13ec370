"""Reading a model's atoms and writing their gradients, as both methods do.

An atom, its tangent and its gradient are each ``size + 1`` numbers in float64: the position, then
B (``size`` is 4) or the six numbers of U (``size`` is 9), and then the occupancy.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.memory import loader, storer
from xraygrad_kernels.runtime.status import GRADIENT_FLAG, raise_flags

# xyz: real, (atoms, 3), Cartesian, in Å.
# adp: real, (atoms,) of B or (atoms, 6) of U, in Å².
# occupancies: real, (atoms,).
# Each *_stride is the number of atoms if that input has a batch axis too, and otherwise 0.
# Each tangent_* is optional, and like its input. So is each out_grad_*, but with a batch axis.
ATOM_FIELDS = {
    **dict.fromkeys(("xyz", "adp", "occupancies"), wp.uint64),
    **dict.fromkeys(("tangent_xyz", "tangent_adp", "tangent_occupancies"), wp.uint64),
    **dict.fromkeys(("out_grad_xyz", "out_grad_adp", "out_grad_occupancies"), wp.uint64),
    **dict.fromkeys(("atoms", "xyz_stride", "adp_stride", "occupancies_stride"), wp.int32),
}


@cache
def atom_loaders(real: DType, size: int) -> tuple[Any, Any]:
    """Make ``load(arguments, model, atom)`` for an atom, and the same for its tangent."""
    load = loader(real)
    Atom = wp.types.vector(size + 1, wp.float64)

    @wp.func
    def load_number(address: wp.uint64, atom: int, columns: int, k: int) -> wp.float64:
        """Load element (atom, k) of an array, or 0 if the array is absent."""
        if address == wp.uint64(0):
            return wp.float64(0)
        return wp.float64(load(address, wp.int64(atom) * wp.int64(columns) + wp.int64(k)))

    @wp.func
    def load_from(
        a: Any, xyz: wp.uint64, adp: wp.uint64, occupancies: wp.uint64, model: int, atom: int
    ) -> Atom:
        numbers = Atom()
        for k in range(3):
            numbers[k] = load_number(xyz, model * a.xyz_stride + atom, 3, k)
        for k in range(wp.static(size - 3)):
            numbers[3 + k] = load_number(adp, model * a.adp_stride + atom, size - 3, k)
        numbers[size] = load_number(occupancies, model * a.occupancies_stride + atom, 1, 0)
        return numbers

    @wp.func
    def load_atom(a: Any, model: int, atom: int) -> Atom:
        return load_from(a, a.xyz, a.adp, a.occupancies, model, atom)

    @wp.func
    def load_tangent(a: Any, model: int, atom: int) -> Atom:
        return load_from(a, a.tangent_xyz, a.tangent_adp, a.tangent_occupancies, model, atom)

    return load_atom, load_tangent


@cache
def _gradient_storer(dtype: DType, columns: int, accumulate: bool) -> Any:
    """Make the function that stores element (row, k) of an optional gradient.

    It returns the flag to raise, if any.
    """
    store = storer(dtype, wp.float64, accumulate)

    @wp.func
    def store_gradient(address: wp.uint64, row: int, k: int, value: wp.float64) -> int:
        if address == wp.uint64(0):
            return 0
        finite = store(address, wp.int64(row) * wp.int64(columns) + wp.int64(k), value)
        return wp.where(finite, 0, GRADIENT_FLAG)

    return store_gradient


@cache
def gradients_storer(real: DType, size: int, accumulate: bool, shared: tuple[str, ...]) -> Any:
    """Make ``store(arguments, row, gradient)``, where the rows run over models and then atoms.

    The gradients of the ``shared`` inputs are stored for each model in float64, to be summed later.
    """
    Atom = wp.types.vector(size + 1, wp.float64)
    store_xyz, store_adp, store_occupancy = (
        _gradient_storer(wp.float64, columns, False)
        if name in shared
        else _gradient_storer(real, columns, accumulate)
        for name, columns in (("xyz", 3), ("adp", size - 3), ("occupancies", 1))
    )

    @wp.func
    def store_gradients(a: Any, row: int, gradient: Atom) -> None:
        flags = store_occupancy(a.out_grad_occupancies, row, 0, gradient[size])
        for k in range(3):
            flags |= store_xyz(a.out_grad_xyz, row, k, gradient[k])
        for k in range(wp.static(size - 3)):
            flags |= store_adp(a.out_grad_adp, row, k, gradient[3 + k])
        raise_flags(a.status, flags)

    return store_gradients
