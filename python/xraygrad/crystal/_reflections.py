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
from xraygrad.crystal._intensities import french_wilson
from xraygrad.crystal._model import Floats, Mask, Model


@dataclasses.dataclass(frozen=True, eq=False)
class Reflections:
    """Merged structure-factor amplitudes, as :func:`read_reflections` returns them.

    The arrays are copied and converted to the dtypes below. ``len()`` gives the number of
    reflections. See :doc:`/refinement`.

    Raises:
        CrystalError: An array has the wrong shape or an invalid value, or there are fewer than 20
            working reflections.
    """

    #: The Miller indices. int32, (reflections, 3).
    hkl: npt.NDArray[np.int32]
    #: The measured amplitudes, on any scale and not negative. float64, (reflections,).
    amplitudes: Floats
    #: The amplitudes' standard deviations, all above 0. float64, (reflections,).
    sigmas: Floats
    #: True for a reflection in the free (test) set, which is not fitted. bool, (reflections,).
    free: Mask
    #: The unit cell, a ``gemmi.UnitCell``.
    cell: gemmi.UnitCell
    #: The space group, a ``gemmi.SpaceGroup``.
    space_group: gemmi.SpaceGroup
    #: A sentence for each choice that was made in reading the file.
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        count = len(self.hkl)
        dtypes = {"hkl": np.int32, "amplitudes": float, "sigmas": float, "free": bool}
        for name, dtype in dtypes.items():
            values: npt.NDArray[Any] = np.array(getattr(self, name), dtype, order="C")
            shape = (count, 3) if name == "hkl" else (count,)
            if values.shape != shape:
                raise CrystalError(f"{name} has shape {values.shape}, not {shape}")
            object.__setattr__(self, name, values)
        finite = np.isfinite(self.amplitudes + self.sigmas)
        if not (finite & (self.amplitudes >= 0) & (self.sigmas > 0)).all():
            raise CrystalError("amplitudes must be finite and non-negative, and sigmas positive")
        if (working := count - self.free.sum()) < 20 or not self.amplitudes[~self.free].any():
            raise CrystalError(f"{working} usable working reflections are too few, or are all 0")

    def __len__(self) -> int:
        return len(self.hkl)

    @cached_property
    def _squares(self) -> Floats:
        """Each reflection's (sin θ / λ)², in Å⁻²."""
        return np.array(self.cell.calculate_1_d2_array(self.hkl), float) / 4

    @cached_property
    def resolution(self) -> Floats:
        """Each reflection's spacing d in Å. float64, (reflections,)."""
        return 0.5 / np.sqrt(self._squares)

    @cached_property
    def centric(self) -> Mask:
        """True where symmetry allows a reflection only two phases. bool, (reflections,)."""
        return np.array(self.space_group.operations().centric_flag_array(self.hkl))

    @cached_property
    def epsilon(self) -> Floats:
        """The factor ε by which symmetry raises a reflection's expected intensity.

        Lattice centring is not counted, so ε is 1 for a general reflection in every space group.
        float64, (reflections,).
        """
        operations = self.space_group.operations()
        return np.array(operations.epsilon_factor_without_centering_array(self.hkl), float)

    _centric = property(lambda self: self.centric)
    _epsilon = property(lambda self: self.epsilon)


def _cell_and_group(
    table: Table, model: Model | None, notes: list[str]
) -> tuple[gemmi.UnitCell, gemmi.SpaceGroup]:
    """Return the file's cell and space group, or the model's where the file lacks them."""
    cell, group = table.cell, table.space_group
    if (cell is None or group is None) and model is not None and model.structure.cell.is_crystal():
        cell, group = cell or model.structure.cell, group or model.structure.find_spacegroup()
        notes.append("The data lack a cell or space group, so the model's is used")
    if cell is None or group is None:
        raise CrystalError("the file gives no unit cell or no space group")
    return cell, group


def _random_free_set(count: int) -> Mask:
    """Choose a repeatable free set: 5%, or 10% (up to 500) of a small set, and at most 2000."""
    size = min(max(count // 20, min(count // 10, 500)), 2000)
    return np.argsort(np.argsort(np.random.PCG64(0).random_raw(count))) < size


def _from_table(table: Table, labels: Sequence[str], model: Model | None) -> Reflections:
    """Choose the columns, drop unusable rows, average equivalents, and convert intensities."""
    measured = choose_measured(table.columns, labels[:2])
    notes = [measured.note]
    cell, group = _cell_and_group(table, model, notes)
    present = np.isfinite(measured.values)
    absent = group.operations().systematic_absences(table.hkl) | ~table.hkl.any(axis=1)
    rows = present & (measured.sigmas > 0) & ~absent
    for reason, left_out in (
        ("no measurement", ~present),
        ("sigma 0", present & ~(measured.sigmas > 0)),
        ("an index that symmetry forbids", present & (measured.sigmas > 0) & absent),
    ):
        if left_out.any():
            notes.append(f"Left out {left_out.sum()} reflections with {reason}")
    if not rows.any():
        raise CrystalError("no reflection has a measurement with a sigma above 0")

    asu, operations = gemmi.ReciprocalAsu(group), group.operations()
    indices = [asu.to_asu(h, operations)[0] for h in table.hkl[rows].tolist()]
    hkl, unique_row, counts = np.unique(
        np.array(indices, np.int32), axis=0, return_inverse=True, return_counts=True
    )
    if counts.max() > 2:
        raise CrystalError(
            f"reflection {hkl[counts.argmax()]} occurs {counts.max()} times: merge the data first"
        )
    unique_row = unique_row.ravel()
    if counts.max() > 1:
        notes.append(f"Averaged {np.sum(counts > 1)} pairs of equivalent reflections")
    values = np.bincount(unique_row, measured.values[rows]) / counts
    sigmas = np.sqrt(np.bincount(unique_row, measured.sigmas[rows] ** 2)) / counts

    if chosen := choose_free(table.columns, labels[2] if len(labels) > 2 else None, rows):
        flagged, flag = chosen
        free = np.bincount(unique_row, flagged[rows]) > 0
        notes.append(f"Free set: {flag}, {flagged.sum()} flagged and {free.sum()} usable")
    else:
        free = _random_free_set(len(hkl))
        notes.append(
            f"Free set: none found, so {free.sum()} reflections are chosen with a fixed seed"
        )
    if measured.are_intensities:
        # Intensities may be negative, so the sigmas stand in for them while ε is looked up.
        provisional = Reflections(hkl, sigmas, sigmas, free, cell, group)
        values, sigmas = french_wilson(
            values, sigmas, provisional._squares, provisional.epsilon, provisional.centric
        )
    return Reflections(hkl, values, sigmas, free, cell, group, notes)


def read_reflections(
    path: PathLike,
    labels: str | Sequence[str] | None = None,
    *,
    model: Model | None = None,
    resolution: float | tuple[float, float] | None = None,
) -> Reflections:
    """Read merged reflections from an MTZ or structure-factor mmCIF file, which may be gzipped.

    Intensities are converted to amplitudes by the French-Wilson method, and Friedel mates are
    averaged. Reflections that are unmeasured or systematically absent are left out. If the file has
    no free set, a repeatable one is chosen. See :doc:`/refinement`.

    Args:
        path: The file. Its format is recognised from its contents.
        labels: The columns of the amplitudes or intensities, of their sigmas and optionally of the
            free flags, as a list or as text such as ``"FP,SIGFP,FREE"``. By default they are found
            by their types.
        model: Supplies the cell and space group if the file has none.
        resolution: The high-resolution limit in Å, or the high and the low limit.

    Returns:
        The unique reflections, sorted by index, with a note on each choice that was made.

    Raises:
        CrystalError: The file is unreadable or unmerged, or has no usable measurements.
    """
    names = list(labels or ())
    if isinstance(labels, str):
        names = [label.strip() for label in labels.split(",")]
    if labels is not None and len(names) not in (2, 3):
        raise CrystalError(
            f"labels={labels!r} must name two or three columns: F,SIGF or F,SIGF,FREE"
        )
    table = read_table(path)
    with blaming(path):
        data = _from_table(table, names, model)
        if resolution is None:
            return data
        high, low = sorted([*np.ravel(resolution), np.inf][:2])
        kept = (high <= data.resolution) & (data.resolution <= low)
        arrays = (values[kept] for values in (data.hkl, data.amplitudes, data.sigmas, data.free))
        return Reflections(*arrays, data.cell, data.space_group, data.notes)
