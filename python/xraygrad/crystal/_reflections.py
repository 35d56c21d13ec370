"""A set of measured amplitudes, ready to refine against."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import gemmi
import numpy as np
import numpy.typing as npt

from xraygrad.crystal._choices import choose_free, choose_measured
from xraygrad.crystal._columns import Table, read_table
from xraygrad.crystal._files import CrystalError, PathLike, blaming
from xraygrad.crystal._intensities import Flags, french_wilson
from xraygrad.crystal._model import Floats, Model


@dataclasses.dataclass(frozen=True, eq=False)
class Reflections:
    """Merged amplitudes; :func:`read_reflections` reads them. See :doc:`/refinement`."""

    #: Miller indices, (reflections, 3).
    hkl: npt.NDArray[np.int32]
    #: The measured amplitudes.
    amplitudes: Floats
    #: Their standard deviations, all above 0.
    sigmas: Floats
    #: True for a reflection that is kept out of the fit.
    free: Flags
    #: A ``gemmi.UnitCell``.
    cell: gemmi.UnitCell
    #: A ``gemmi.SpaceGroup``.
    space_group: gemmi.SpaceGroup
    #: Each choice that was made in reading them.
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        count = len(self.hkl)
        for name, kind in (
            ("hkl", np.int32),
            ("amplitudes", float),
            ("sigmas", float),
            ("free", bool),
        ):
            values: npt.NDArray[Any] = np.array(getattr(self, name), kind, order="C")
            if values.shape != (shape := (count, 3) if name == "hkl" else (count,)):
                raise CrystalError(f"{name} has shape {values.shape}, not {shape}")
            object.__setattr__(self, name, values)
        if not (
            (self.amplitudes >= 0) & (self.sigmas > 0) & np.isfinite(self.amplitudes + self.sigmas)
        ).all():
            raise CrystalError("amplitudes must be finite and non-negative, and sigmas positive")
        if (working := count - self.free.sum()) < 20 or not self.amplitudes[~self.free].any():
            raise CrystalError(f"{working} usable working reflections are too few, or are all 0")

    def __len__(self) -> int:
        return len(self.hkl)

    @cached_property
    def _squares(self) -> Floats:
        """(sin θ / λ)²."""
        return np.array(self.cell.calculate_1_d2_array(self.hkl), float) / 4

    @cached_property
    def _centric(self) -> Flags:
        return np.array(self.space_group.operations().centric_flag_array(self.hkl))

    @cached_property
    def _epsilon(self) -> Floats:
        """How many times its expected intensity is raised by symmetry."""
        operations = self.space_group.operations()
        return np.array(operations.epsilon_factor_without_centering_array(self.hkl), float)


def _lattice(
    table: Table, model: Model | None, notes: list[str]
) -> tuple[gemmi.UnitCell, gemmi.SpaceGroup]:
    cell, group = table.cell, table.space_group
    if (cell is None or group is None) and model is not None and model.structure.cell.is_crystal():
        cell, group = cell or model.structure.cell, group or model.structure.find_spacegroup()
        notes.append("The data lack a cell or space group, so the model's is used")
    if cell is None or group is None:
        raise CrystalError("the file gives no unit cell or no space group")
    return cell, group


def _seeded_free_set(count: int) -> Flags:
    """A twentieth, or a tenth of a small set, and no more than 2000."""
    size = min(max(count // 20, min(count // 10, 500)), 2000)
    return np.argsort(np.argsort(np.random.PCG64(0).random_raw(count))) < size


def _understand(table: Table, labels: Sequence[str], model: Model | None) -> Reflections:
    measured = choose_measured(table.columns, labels[:2])
    notes = [measured.note]
    cell, group = _lattice(table, model, notes)
    present = np.isfinite(measured.values)
    absent = group.operations().systematic_absences(table.hkl) | ~table.hkl.any(axis=1)
    rows = present & (measured.sigmas > 0) & ~absent
    for reason, left_out in (
        ("no measurement", ~present),
        ("sigma 0", present & ~(measured.sigmas > 0)),
        ("an index that symmetry forbids", present & (measured.sigmas > 0) & absent),
    ):
        notes += [f"Left out {left_out.sum()} reflections with {reason}"] * bool(left_out.any())
    if not rows.any():
        raise CrystalError("no reflection has a measurement with a sigma above 0")

    asu, operations = gemmi.ReciprocalAsu(group), group.operations()
    indices = [asu.to_asu(h, operations)[0] for h in table.hkl[rows].tolist()]
    hkl, place, counts = np.unique(
        np.array(indices, np.int32), axis=0, return_inverse=True, return_counts=True
    )
    if counts.max() > 2:
        raise CrystalError(
            f"reflection {hkl[counts.argmax()]} occurs {counts.max()} times: merge the data first"
        )
    place = place.ravel()
    notes += [f"Averaged {np.sum(counts > 1)} pairs of equivalent reflections"] * bool(
        counts.max() > 1
    )
    values = np.bincount(place, measured.values[rows]) / counts
    sigmas = np.sqrt(np.bincount(place, measured.sigmas[rows] ** 2)) / counts

    if chosen := choose_free(table.columns, labels[2] if len(labels) > 2 else None, rows):
        free = np.bincount(place, chosen[0][rows]) > 0
        notes.append(f"Free set: {chosen[1]}, {chosen[0].sum()} flagged and {free.sum()} usable")
    else:
        free = _seeded_free_set(len(hkl))
        notes.append(
            f"Free set: none found, so {free.sum()} reflections are chosen with a fixed seed"
        )
    if measured.are_intensities:
        outline = Reflections(hkl, sigmas, sigmas, free, cell, group)
        values, sigmas = french_wilson(
            values, sigmas, outline._squares, outline._epsilon, outline._centric
        )
    return Reflections(hkl, values, sigmas, free, cell, group, notes)


def read_reflections(
    path: PathLike, labels: str | Sequence[str] | None = None, *, model: Model | None = None
) -> Reflections:
    """Read an MTZ or structure-factor mmCIF file, gzipped or not. See :doc:`/refinement`.

    Args:
        labels: The columns of the amplitudes or intensities, their sigmas and optionally the free
            flags, such as ``"FP,SIGFP,FREE"``. By default they are found by type.
        model: Supplies the cell and space group if the file has none.
    """
    names = (
        [k.strip() for k in labels.split(",")] if isinstance(labels, str) else list(labels or ())
    )
    if labels is not None and len(names) not in (2, 3):
        raise CrystalError(
            f"labels={labels!r} must name two or three columns: F,SIGF or F,SIGF,FREE"
        )
    table = read_table(path)
    with blaming(path):
        return _understand(table, names, model)
