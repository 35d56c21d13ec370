"""Atomic models: reading, writing, and their atoms as arrays."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import gemmi
import numpy as np
import numpy.typing as npt

from xraygrad._util.files import PathLike, check_destinations, writing
from xraygrad.crystal._files import CrystalError, blaming
from xraygrad.crystal._io.model_reading import read_structure, standardize_frame
from xraygrad.crystal._io.model_writing import is_our_model, structure_bytes

Floats = npt.NDArray[np.float64]
Complexes = npt.NDArray[np.complex128]
Indices = npt.NDArray[np.intp]
Mask = npt.NDArray[np.bool_]


class Model:
    """An atomic model, whose atoms keep a fixed order and are exposed as read-only arrays.

    Args:
        structure: A ``gemmi.Structure`` with one model. It is copied. If its SCALE matrix
            gives it other axes than the standard ones, the copy is moved to those.
        notes: One sentence for each thing that was assumed or changed in reading it.

    Raises:
        CrystalError: There are several models or no atoms, or an atom lacks a value or an element.
    """

    def __init__(self, structure: gemmi.Structure, notes: Sequence[str] = ()) -> None:
        if len(structure) > 1:
            raise CrystalError(f"it holds {len(structure)} models: keep the one that you want")
        if not len(structure) or not structure[0].count_atom_sites():
            raise CrystalError("it holds no atoms: give a model in PDB or mmCIF format")
        #: The ``gemmi.Structure``. Treat it as read-only.
        self.structure = structure.clone()
        self.structure.setup_entities()
        #: One sentence for each thing that was assumed or changed in reading it.
        self.notes = [*notes, *standardize_frame(self.structure)]
        self._sites = list(self.structure[0].all())
        self._atoms = [site.atom for site in self._sites]
        numbers = np.column_stack([self.xyz, self.b_factors, self.occupancies])
        for atom in np.flatnonzero(~np.isfinite(numbers).all(axis=1)):
            raise CrystalError(f"atom {self.label(atom)} lacks a coordinate, B or occupancy")
        for unknown in (k for k, atom in enumerate(self._atoms) if not atom.element.atomic_number):
            raise CrystalError(f"atom {self.label(unknown)} is of no known element")

    def __len__(self) -> int:
        return len(self._atoms)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.structure, self.notes)

    def _column(self, values: list[Any]) -> npt.NDArray[Any]:
        column = np.array(values)
        column.flags.writeable = False
        return column

    @cached_property
    def xyz(self) -> Floats:
        """The Cartesian positions in Å, float64 (atoms, 3)."""
        return self._column([atom.pos.tolist() for atom in self._atoms])

    @cached_property
    def b_factors(self) -> Floats:
        """Each atom's B in Å², or B_eq if its ADP is anisotropic; float64 (atoms,)."""
        return self._column([a.b_eq() if a.aniso.nonzero() else a.b_iso for a in self._atoms])

    @cached_property
    def u_tensors(self) -> Floats:
        """U11, U22, U33, U12, U13 and U23 in Å², as float64 (atoms, 6); 0 if isotropic."""
        return self._column([atom.aniso.elements_pdb() for atom in self._atoms])

    @cached_property
    def occupancies(self) -> Floats:
        """Each atom's occupancy, float64 (atoms,)."""
        return self._column([atom.occ for atom in self._atoms])

    @cached_property
    def elements(self) -> npt.NDArray[np.str_]:
        """Each atom's chemical symbol, (atoms,)."""
        return self._column([atom.element.name for atom in self._atoms])

    @cached_property
    def _hydrogen(self) -> Mask:
        return np.isin(self.elements, ("H", "D"))

    @cached_property
    def _altlocs(self) -> npt.NDArray[np.int64]:
        return self._column([ord(atom.altloc) for atom in self._atoms])

    def label(self, atom: int | np.integer[Any]) -> str:
        """Return the full name of the atom with this index, such as ``A/GLU 213/CA``."""
        return str(self._sites[atom])

    def moved(self, xyz: npt.ArrayLike, b_factors: npt.ArrayLike | None = None) -> "Model":
        """Copy the model with new positions, and optionally new B factors.

        Args:
            xyz: Cartesian positions in Å, (atoms, 3).
            b_factors: B in Å², (atoms,). An anisotropic ADP gains the isotropic part that makes
                its B_eq match.

        Returns:
            A new model with the same atoms in the same order.
        """
        positions = np.asarray(xyz, np.float64)
        if positions.shape != self.xyz.shape:
            raise CrystalError(f"xyz has shape {positions.shape}, not {self.xyz.shape}")
        structure = self.structure.clone()
        for site, position in zip(structure[0].all(), positions.tolist(), strict=True):
            site.atom.pos = gemmi.Position(*position)
        if b_factors is not None:
            if np.shape(b_factors) != (len(self),):
                raise CrystalError(f"b_factors has shape {np.shape(b_factors)}, not ({len(self)},)")
            for site, b in zip(structure[0].all(), np.asarray(b_factors).tolist(), strict=True):
                atom = site.atom
                if atom.aniso.nonzero():
                    atom.aniso = atom.aniso.added_kI((b - atom.b_eq()) / (8 * np.pi**2))
                atom.b_iso = b
        return Model(structure, self.notes)


def read_model(path: PathLike, *, hydrogens: bool = True) -> Model:
    """Read an atomic model.

    Args:
        path: A PDB or mmCIF file with one model, gzipped or not. Its contents tell the format.
        hydrogens: Whether to keep the file's hydrogen atoms.

    Returns:
        A :class:`Model`, with positions in Å and ADPs in Å².

    Raises:
        CrystalError: With the file's name and the cause, if it is missing, truncated or malformed.
    """
    structure, notes = read_structure(path)
    with blaming(path):
        if not hydrogens:
            structure.remove_hydrogens()
        return Model(structure, notes)


def model_bytes(model: Model, path: Path) -> bytes:
    """Return the model in the format that a file of this name should hold."""
    return structure_bytes(model.structure, path)


def write_model(model: Model, path: PathLike) -> None:
    """Write a model as PDB or mmCIF, with the header that it was read with.

    An unedited model that xraygrad wrote is replaced. Any other file of that name is first moved
    to ``NAME.backup-1``, or the next free number, with a printed note.

    Args:
        model: The atoms, with their cell and header.
        path: Ends in ``.pdb``, ``.ent``, ``.cif`` or ``.mmcif``, and optionally then ``.gz``.

    Raises:
        CrystalError: The path is read-only or has another ending, or a name is too long for PDB.
    """
    contents = model_bytes(model, Path(path))
    check_destinations([Path(path)], (), CrystalError)
    with writing([Path(path)], is_our_model) as (draft,):
        draft.write_bytes(contents)
