"""A set of measured amplitudes, ready to refine against."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import gemmi
import numpy as np
import numpy.typing as npt

from xraygrad.crystal._files import CrystalError, PathLike, blaming
from xraygrad.crystal._io.columns import read_table
from xraygrad.crystal._io.merging import MIN_WORKING, Source, merge
from xraygrad.crystal._model import Floats, Mask, Model


@dataclasses.dataclass(frozen=True, eq=False)
class Reflections:
    """Merged structure-factor amplitudes, as :func:`read_reflections` returns them.

    The arrays are copied and converted to the dtypes below. ``len()`` gives the number of
    reflections. See :doc:`/crystal-files`.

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
    #: The whole file, for the output MTZ. It is no field, so a copy with other values lacks it.
    _source: ClassVar[Source | None] = None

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
        working = count - self.free.sum()
        if working < MIN_WORKING or not self.amplitudes[~self.free].any():
            raise CrystalError(f"{working} usable working reflections are too few, or are all 0")

    def _low_resolution_working_set(self, d_min: float, at_least: int) -> Mask:
        """Select the working reflections to ``d_min``, or beyond it if there are too few."""
        spacings = np.sort(self.resolution[~self.free])[::-1]
        return ~self.free & (self.resolution >= min(d_min, spacings[:at_least][-1]))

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

    def _from(self, source: Source | None) -> "Reflections":
        """Record the file that these new reflections were read from, and return them."""
        vars(self)["_source"] = source
        return self

    def _in_group(self, group: gemmi.SpaceGroup, note: str) -> "Reflections":
        """Return the reflections that another space group of the same point group allows."""
        kept = ~group.operations().systematic_absences(self.hkl)
        arrays = self.hkl[kept], self.amplitudes[kept], self.sigmas[kept], self.free[kept]
        notes = [*self.notes, f"{note}, without the {np.sum(~kept)} reflections that it forbids"]
        source = self._source and self._source.keeping(kept)
        return Reflections(*arrays, self.cell, group, notes)._from(source)


def _limits(resolution: float | Sequence[float] | None) -> tuple[float, float]:
    """Return the finest and the coarsest spacing to use."""
    if resolution is None:
        return 0.0, np.inf
    limits = np.ravel(resolution)
    if limits.dtype.kind not in "iuf" or limits.size not in (1, 2) or not (limits >= 0).all():
        raise CrystalError(
            f"resolution={resolution!r} must be a high limit in Å, or a high and a low one"
        )
    high, low = sorted([*limits.tolist(), np.inf][:2])
    return high, low


def read_reflections(
    path: PathLike,
    labels: str | Sequence[str] | None = None,
    *,
    model: Model | None = None,
    resolution: float | tuple[float, float] | None = None,
) -> Reflections:
    """Read merged reflections from an MTZ or structure-factor mmCIF file, which may be gzipped.

    Intensities are converted to amplitudes by the French-Wilson method, and Friedel mates are
    averaged. Reflections that are unmeasured, systematically absent or gross outliers are left out.
    If the file has no free set, a repeatable one is chosen. See :doc:`/crystal-files`.

    Args:
        path: The file. Its format is recognised from its contents.
        labels: The columns of the amplitudes or intensities, of their sigmas and optionally of the
            free flags, as a list or as text such as ``"FP,SIGFP,FREE"``. One Friedel column, such
            as ``"I(+)"``, stands for both mates and their sigmas. By default the columns are found
            by their types.
        model: Supplies the cell and space group if the file has none.
        resolution: The high-resolution limit in Å, or the high and the low limit. A reflection's
            amplitude and free flag do not depend on them.

    Returns:
        The unique reflections, sorted by index, with a note on each choice that was made.

    Raises:
        CrystalError: The file is unreadable or unmerged, has no usable measurements, or has a
            Miller index far beyond the others.
    """
    if isinstance(labels, str):
        labels = labels.replace(",", " ").split()
    limits, table = _limits(resolution), read_table(path)
    with blaming(path):
        merged, source = merge(table, labels or (), model, limits)
        return Reflections(*merged)._from(source)
