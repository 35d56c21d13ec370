"""A scan on disk: what its files say, and its rows on demand."""

import contextlib
import dataclasses
import glob
import numbers
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from xraygrad.ct._binning import binned
from xraygrad.ct._formats.angle_list import read_angles
from xraygrad.ct._formats.frames import Frames, Uniform, damaged
from xraygrad.ct._formats.layout import Layout, Missing
from xraygrad.ct._formats.units import NUMBER, angle_range
from xraygrad.ct._memory import require_host_memory
from xraygrad.ct._optics import optics
from xraygrad.ct._scan import Cone, Floats, Indices, Scan, ScanError, check_angles, choose_rows

Location: TypeAlias = str | os.PathLike[str]
#: No line integral that a detector can measure comes near this.
_DEEPEST = 30


@contextlib.contextmanager
def _blaming(path: Location) -> Iterator[None]:
    try:
        yield
    except ScanError as refusal:
        raise ScanError(f"{path}: {refusal}") from None
    except (OSError, KeyError, RuntimeError, ValueError) as failure:  # h5py's, for damaged files
        raise ScanError(f"{path}: {damaged(failure)}") from None


@dataclasses.dataclass(frozen=True, eq=False)
class ScanFile:
    """A scan whose frames are still on disk, from :func:`open_scan`. See :doc:`/your-data`.

    ``str()`` of it says what was understood.
    """

    #: The file, folder or pattern, as given.
    path: str
    #: Each view's angle in radians.
    angles: Floats
    #: A pixel's width in millimetres, at the sample or for a cone on the detector; or None.
    pixel_size: float | None
    #: What was assumed, a sentence each.
    notes: list[str]
    _format: str
    #: The views, then the flats and darks, unless the views are line integrals.
    _frames: tuple[Frames, ...]
    #: None for a parallel beam.
    cone: Cone | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """(views, rows, columns)."""
        return self._frames[0].shape

    def read(self, slices: slice | None = None, *, bin: int = 1) -> Scan:
        """Load all detector rows or some, and average ``bin`` × ``bin`` pixels."""
        with _blaming(self.path):
            rows = choose_rows(slices, self.shape[1])
            frames = sum(stack.shape[0] for stack in self._frames)
            needed = 16 * frames * (rows.stop - rows.start) * self.shape[2]
            require_host_memory("reading it", needed, "take fewer slices (--slices A:B)")
        scan = self._rows(np.arange(rows.start, rows.stop))
        with _blaming(self.path):
            scan._require_beam()
        return binned(scan, bin)

    def _rows(self, rows: Indices) -> Scan:
        with _blaming(self.path):
            counts, *fields = (stack.read(rows) for stack in self._frames)
            if not fields:
                counts, fields = _unlogged(counts), [np.full(counts.shape[1:], v) for v in (1, 0)]
            scan = Scan._unchecked(counts, self.angles, *fields, self.notes, self.pixel_size)
            return scan._replace(cone=self.cone and self.cone._from(rows[0]))

    def _sample_frames(self) -> Iterator[Floats]:
        """The first, middle and last of each stack."""
        for stack in self._frames:
            for index in sorted({0, stack.shape[0] // 2, stack.shape[0] - 1}):
                with _blaming(self.path):
                    frame = stack.pick(np.array([index])).read(np.arange(self.shape[1]))
                yield frame.astype(np.float32)

    def __str__(self) -> str:
        views, *fields = self._frames
        degrees = np.degrees(self.angles)
        steps = np.diff(degrees) if len(degrees) > 1 else np.zeros(1)
        even = np.ptp(steps) <= 0.1 * np.abs(steps).max()
        lines = {
            "Format": self._format,
            "Views": "{} of {} × {} pixels, ".format(*self.shape) + f"{views.dtype}: {views.name}",
            "Angles": f"{degrees[0]:.6g}° to {degrees[-1]:.6g}°, in "
            + (f"steps of {steps.mean():.5g}°" if even else "uneven steps"),
            **{
                name: stack.name
                if isinstance(stack, Uniform)
                else f"{stack.shape[0]}: {stack.name}"
                for name, stack in zip(("Flats", "Darks"), fields, strict=False)
            },
            **({} if fields else {"Values": "line integrals, already logged"}),
            "Pixel": f"{self.pixel_size:g} mm"
            if self.pixel_size
            else "size unknown (--pixel-size)",
        }
        if cone := self.cone:
            lines["Fan" if self.shape[1] == 1 else "Cone"] = (
                f"source {cone.source_to_axis:g} mm from the axis and {cone.source_to_detector:g} "
                f"mm from the detector, level with row {cone.center_row:g}"
            )
        labelled = [*lines.items(), *(("Note", note) for note in self.notes)]
        return "\n".join([self.path, *(f"  {label:<7}{text}" for label, text in labelled)])


def _unlogged(depth: Floats) -> Floats:
    finite = depth[np.isfinite(depth)]
    if finite.size and np.mean(np.abs(finite) > _DEEPEST) > 0.01:
        raise ScanError(
            f"values up to {np.abs(finite).max():.6g} are not line integrals: leave out --logged"
        )
    if np.mean(finite < -1) > 0.1 and not (finite > 0.5).any():
        raise ScanError("the values are negative, but --logged takes -log(transmission)")
    depth = depth.astype(np.float32)
    return np.exp(-np.where(depth < -_DEEPEST, np.float32("nan"), depth))


@contextlib.contextmanager
def _layout(path: Path, entry: str | None) -> Iterator[Layout]:
    """The scan at a path, for as long as its file must stay open."""
    import h5py

    from xraygrad.ct._formats import exchange, matlab, nxtomo, tiff_folder

    if not path.exists() and not glob.has_magic(str(path)):
        raise ScanError("no such file")
    if not path.is_file() or (tiff_folder.is_tiff(path) and not h5py.is_hdf5(path)):
        yield tiff_folder.TiffScan(path)
        return
    if matlab.is_matlab(path):
        yield matlab.Matlab(path, entry)
        return
    if not h5py.is_hdf5(path):
        raise ScanError(
            "not an HDF5 file or a TIFF; scans are NXtomo, Data Exchange, TIFF or MATLAB"
        )
    with h5py.File(path, "r") as file:
        if entry is None and "exchange" in list(file):
            yield exchange.Exchange(file)
            return
        found = nxtomo.entries(file)
        chosen = [n for n in found if entry is None or f"{n}/".startswith(f"{entry.strip('/')}/")]
        if not found:
            raise ScanError(
                "there is no dataset exchange/data (Data Exchange), and no entry with an "
                "image_key (NXtomo)"
            )
        if len(chosen) != 1:
            raise ScanError(f"choose one of its entries with --entry: {', '.join(found)}")
        yield nxtomo.NXtomo(chosen[0], found[chosen[0]])


def _given(field: Location | float | None, kind: str) -> Frames | float | None:
    """A flat or dark field that the caller names: a number, TIFFs, or another HDF5 scan's."""
    if field is None or isinstance(field, numbers.Real) or re.fullmatch(NUMBER, str(field)):
        return field if field is None else float(str(field))
    with _blaming(f"--{kind} {field}"), _layout(Path(str(field)), None) as layout:
        return layout.as_field(kind)


def _fields(
    layout: Layout, flat: Frames | float | None, dark: Frames | float | None
) -> list[Frames]:
    try:
        flat = layout.flat() if flat is None else flat
    except Missing as lack:
        raise ScanError(
            f"{lack}: give the flat field with --flat (--flat 1 for normalised data), or --logged "
            "for line integrals"
        ) from None
    try:
        dark = layout.dark() if dark is None else dark
    except Missing as lack:
        layout.notes.append(f"{lack}: the dark field is taken as 0")
        dark = 0.0
    frame = layout.counts.shape[1:]
    fields = [f if isinstance(f, Frames) else Uniform(f, frame) for f in (flat, dark)]
    for field in fields:
        if field.shape[1:] != frame:
            raise ScanError(
                f"{field.name} has shape {field.shape}, but {layout.counts.name} has frames of "
                f"shape {frame}"
            )
    return fields


def _angles(layout: Layout, angles: Location | npt.ArrayLike | None) -> Floats:
    views = layout.counts.shape[0]
    if angles is None:
        try:
            return layout.angles()
        except Missing as lack:
            raise ScanError(
                f"{lack}: give the angles with --angles, as a file or a range such as 0:180"
            ) from None
    if not isinstance(angles, str | os.PathLike):
        return check_angles(angles, views)
    if (even := angle_range(str(angles), views)) is None:
        return read_angles(Path(angles), views, layout.notes)
    layout.require_even_steps()
    return even


def open_scan(
    path: Location,
    *,
    entry: str | None = None,
    flat: Location | float | None = None,
    dark: Location | float | None = None,
    angles: Location | npt.ArrayLike | None = None,
    logged: bool = False,
    pixel_size: float | str | None = None,
    source_to_axis: float | str | None = None,
    source_to_detector: float | str | None = None,
    center_row: float | None = None,
) -> ScanFile:
    """Understand a scan from its headers, and leave its frames on disk. See :doc:`/your-data`.

    The keywords supply what the scan lacks, or override what it has.

    Args:
        path: An NXtomo, Data Exchange or MATLAB file, a folder of TIFFs, a stack, or a pattern
            with ``*``.
        entry: Which NXtomo entry or MATLAB struct, if there are several.
        flat: TIFFs named as for ``path``, another HDF5 scan, or one number for every pixel.
        dark: Likewise.
        angles: A text or CSV file; a range in degrees, ``"0:180"`` without its end or
            ``"0..180"`` with it; or an array of radians.
        logged: The views hold line integrals, -log(transmission), and need no flat or dark.
        pixel_size: At the sample, or for a cone on the detector: millimetres, text such as
            ``"0.65um"``, or ``"none"``.
        source_to_axis: For a cone or fan beam, a length like that. ``"none"`` makes it parallel.
        source_to_detector: Likewise.
        center_row: The detector row in the source's plane; the middle by default.

    Raises:
        ScanError: With the file's name, the cause, and the flag that would supply what is missing.
    """
    given = _given(flat, "flat"), _given(dark, "dark")
    with _blaming(path), _layout(Path(path), entry) as layout:
        if (logged := logged or layout.logged) and (flat is not None or dark is not None):
            raise ScanError("logged data take no flat or dark field")
        layout.leave_out({p for field in given if isinstance(field, Frames) for p in field.files})
        frames = (layout.counts, *([] if logged else _fields(layout, *given)))
        _, rows, columns = shape = layout.counts.shape
        least = 16 * max(sum(stack.shape[0] for stack in frames), rows) * columns
        require_host_memory(f"a row or a view of a scan of shape {shape}", least, "is that right?")
        radians = _angles(layout, angles)
        size, cone = optics(layout, pixel_size, source_to_axis, source_to_detector, center_row)
        return ScanFile(str(path), radians, size, layout.notes, layout.format, frames, cone)


def read_scan(path: Location, *, slices: slice | None = None) -> Scan:
    """Load a scan that needs no explaining, or some rows of it: ``open_scan(path).read(slices)``.

    See :doc:`/your-data`.

    Raises:
        ScanError: With the file's name and the cause.
    """
    return open_scan(path).read(slices)
