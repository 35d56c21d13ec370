"""Which atoms each restraint holds, and which restraints hold each atom."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad._core.arguments import (
    MAX_SIZE,
    Array,
    ArrayType,
    Shape,
    require_array,
    require_count,
    scalars_of,
)
from xraygrad._core.device import resolve_device
from xraygrad._core.registry import Registered
from xraygrad._util.errors import ContractError
from xraygrad_kernels.restraints.restraint import MAX_MEMBERS_PER_THREAD

Integers = npt.NDArray[np.int64]


class Sections(NamedTuple):
    """A topology's sizes, and where each section of its table starts.

    A member is one atom's place in one row. The table holds, in order: each member's atom; the
    members sorted by atom, and where each atom's members start, which together are a CSR matrix
    from atoms to members; the atoms that are in very many rows; and each row's first member.
    """

    rows: int
    #: The atoms in every row, or None if that varies.
    arity: int | None
    members: int
    n_atoms: int
    atom_starts: int
    crowded_atoms: int
    row_starts: int


def _require_rows(shape: Shape) -> None:
    if len(shape) != 2:
        raise ContractError(
            f"indices has shape {shape} and must have two axes, (restraints, atoms)"
        )


def _flattened(indices: Any) -> tuple[Integers, Integers, int | None]:
    """Return all rows' atoms end to end, each row's length, and that length if it never varies."""
    if isinstance(indices, wp.array):
        if indices.device.is_cuda and indices.device.is_capturing:
            raise ContractError(
                "building a Topology waits for the device, which a CUDA graph cannot: "
                "build it before the capture"
            )
        scalars = scalars_of(require_array("indices", indices)).dtype
        if scalars not in (wp.int32, wp.int64):
            require_array("indices", indices, (wp.int32, wp.int64))
        indices = indices.numpy()
    if isinstance(indices, Sequence) and all(np.ndim(row) == 1 for row in indices):
        lengths = np.array([len(row) for row in indices], np.int64)
        atoms = np.array([atom for row in indices for atom in row])
        arity = int(lengths[0]) if len(set(lengths.tolist())) == 1 else None
    else:
        atoms = np.asarray(indices)
        _require_rows(atoms.shape)
        lengths, arity = np.full(len(atoms), atoms.shape[1]), atoms.shape[1]
    if atoms.size and atoms.dtype.kind not in "iu":
        raise ContractError(f"indices must be whole numbers, not {atoms.dtype}")
    if (empty := np.flatnonzero(lengths == 0)).size:
        raise ContractError(f"indices[{empty[0]}] has no atoms")
    return atoms.ravel().astype(np.int64), lengths, arity


class Topology(Registered):
    """The atoms of each restraint, checked once, and the restraints that hold each atom.

    It is immutable, and keeps a copy of the indices. See :doc:`/restraints`.

    Args:
        indices: (restraints, atoms) whole numbers: an int32 or int64 Warp array, a NumPy array or
            a list of rows. For :func:`plane_nll` the rows of a list may differ in length.
        n_atoms: The number of atoms in the coordinates that it will be used with.
        allow_repeats: Let a row name an atom twice, as the pair of an atom and its own symmetry
            mate does.
        device: By default that of a Warp array, or else Warp's current device.
    """

    __slots__ = ("_look", "_table")
    _look: Sections
    _table: Array

    def __init__(
        self,
        indices: Array | npt.ArrayLike | Sequence[Sequence[int]],
        n_atoms: int,
        *,
        allow_repeats: bool = False,
        device: wp.DeviceLike = None,
    ) -> None:
        n_atoms = require_count("n_atoms", n_atoms)
        atoms, lengths, arity = _flattened(indices)
        row_starts = np.concatenate([[0], np.cumsum(lengths)])
        if 3 * atoms.size + n_atoms + row_starts.size >= MAX_SIZE:
            raise ContractError(f"indices has {atoms.size} entries, too many: work in parts")

        def refuse(member: int, rule: str) -> ContractError:
            row = np.searchsorted(row_starts, member, "right") - 1
            return ContractError(
                f"indices[{row}, {member - row_starts[row]}]={atoms[member]} {rule}"
            )

        if (outside := np.flatnonzero((atoms < 0) | (atoms >= n_atoms))).size:
            raise refuse(outside[0], f"is out of range for {n_atoms} atoms")
        order = np.argsort(atoms, kind="stable")
        if not allow_repeats:
            rows = np.repeat(np.arange(lengths.size), lengths)[order]
            if (again := order[1:][(np.diff(rows) == 0) & (np.diff(atoms[order]) == 0)]).size:
                raise refuse(again.min(), "is repeated in its row")
        counts = np.bincount(atoms, minlength=n_atoms)
        atom_starts = atoms.size + np.concatenate([[0], np.cumsum(counts)])
        parts = [
            atoms,
            order,
            atom_starts,
            np.flatnonzero(counts > MAX_MEMBERS_PER_THREAD),
            row_starts,
        ]
        ends = np.cumsum([part.size for part in parts]).tolist()
        self._look = Sections(lengths.size, arity, atoms.size, n_atoms, *ends[1:4])
        if device is None and isinstance(indices, wp.array):
            device = indices.device
        self._table = _uploaded(np.concatenate(parts, dtype=np.int32), device)

    @property
    def n_atoms(self) -> int:
        """The number of atoms that it was made for."""
        return self._look.n_atoms

    @property
    def device(self) -> wp.Device:
        """The device that it is on."""
        return resolve_device(self._table.device)

    def to(self, device: wp.DeviceLike) -> "Topology":
        """Return this topology on a device."""
        if resolve_device(device) == self.device:
            return self
        return _from_table(self._look, self._table.numpy(), device)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_table, (tuple(self._look), self._table.numpy(), str(self.device))

    def __len__(self) -> int:
        return self._look.rows

    def __repr__(self) -> str:
        return f"<Topology of {len(self)} restraints on {self.n_atoms} atoms, on {self.device}>"


def _from_table(sections: Sequence[Any], table: npt.NDArray[np.int32], device: Any) -> Topology:
    topology = Topology.__new__(Topology)
    topology._look, topology._table = Sections(*sections), _uploaded(table, device)
    return topology


def sections_for(indices: ArrayType, n_atoms: int) -> Sections:
    """Return sections for indices whose contents are unknown, good only for checking a call."""
    if indices.dtype not in (wp.int32, wp.int64):
        raise ContractError("indices must be an int32 or int64 array, or a Topology")
    _require_rows(indices.shape)
    return Sections(indices.shape[0], indices.shape[1], indices.size, n_atoms, 0, 0, 0)


def _uploaded(table: npt.NDArray[np.int32], device: wp.DeviceLike) -> Array:
    """Return the table on a device, ready for any of its streams."""
    found = resolve_device(device)
    array: Array = wp.array(table, dtype=wp.int32, device=found)
    if found.is_cuda:
        wp.synchronize_stream(found.stream)
    return array
