"""Opening a scan: choosing its reader, and adding what the caller supplies."""

import dataclasses
import numbers
import os
import re
from pathlib import Path

import numpy as np
import numpy.typing as npt

from xraygrad._util.files import PathLike
from xraygrad.ct._flaws import UNWRAPPED, is_wrapped
from xraygrad.ct._io.formats.angle_list import read_angles
from xraygrad.ct._io.formats.choice import open_reader
from xraygrad.ct._io.formats.derived import Transposed, Unsigned
from xraygrad.ct._io.formats.frames import Frames, Uniform
from xraygrad.ct._io.formats.mask import read_mask
from xraygrad.ct._io.formats.reader import Missing, ScanReader
from xraygrad.ct._io.formats.units import NUMBER, angle_range
from xraygrad.ct._io.optics import optics
from xraygrad.ct._io.scan_file import ScanFile, blaming, sample_frames
from xraygrad.ct._memory import require_host_memory
from xraygrad.ct._scan import Bools, Floats, Scan, ScanError, check_angles, check_mask


def _given(field: PathLike | float | None, kind: str) -> Frames | float | None:
    """Open a flat or dark field that the caller names: a number, TIFFs, or another HDF5 scan."""
    if field is None or isinstance(field, numbers.Real) or re.fullmatch(NUMBER, str(field)):
        return field if field is None else float(str(field))
    with blaming(f"--{kind} {field}"), open_reader(Path(str(field)), None) as reader:
        frames = reader.as_field(kind)
        frames.files |= {file.resolve() for file in (Path(str(field)), *reader.files)}
        return frames


def _fields(
    reader: ScanReader, flat: Frames | float | None, dark: Frames | float | None
) -> list[Frames]:
    flat, dark = (reader.adapt(f) if isinstance(f, Frames) else f for f in (flat, dark))
    try:
        flat = reader.field("flat") if flat is None else flat
    except Missing as lack:
        raise ScanError(
            f"{lack}: give the flat field with --flat (--flat 1 for normalised data), or --logged "
            "for line integrals"
        ) from None
    try:
        dark = reader.field("dark") if dark is None else dark
    except Missing as lack:
        reader.notes.append(f"{lack}: the dark field is taken as 0")
        dark = 0.0
    frame = reader.counts.shape[1:]
    fields = [f if isinstance(f, Frames) else Uniform(f, frame) for f in (flat, dark)]
    for field in fields:
        if field.shape[1:] != frame:
            raise ScanError(
                f"{field.name} has shape {field.shape}, but {reader.counts.name} has frames of "
                f"shape {frame}"
            )
    return fields


def _angles(reader: ScanReader, angles: PathLike | npt.ArrayLike | None) -> Floats:
    views = reader.counts.shape[0]
    if angles is None:
        try:
            return reader.angles()
        except Missing as lack:
            raise ScanError(
                f"{lack}: give the angles with --angles, as a file or a range such as 0:180"
            ) from None
    if not isinstance(angles, str | os.PathLike):
        return check_angles(angles, views)
    if (even := angle_range(str(angles), views)) is None:
        return read_angles(Path(angles), reader)
    reader.require_even_steps()
    return even


def _unwrapped(frames: tuple[Frames, ...], notes: list[str]) -> tuple[Frames, ...]:
    """Read int16 frames as unsigned, if the views or the flats show that they are."""
    if not any(f.dtype == np.int16 and is_wrapped(sample_frames(f)) for f in frames[:2]):
        return frames
    notes.append(UNWRAPPED)
    return tuple(Unsigned(f) if f.dtype == np.int16 else f for f in frames[:2]) + frames[2:]


def _mask(mask: PathLike | npt.ArrayLike, reader: ScanReader, frame: tuple[int, ...]) -> Bools:
    name = "the mask"
    if isinstance(mask, str | os.PathLike):
        reader.files.add(Path(mask))
        with blaming(name := f"--mask {mask}"):
            mask = read_mask(Path(mask))
    bad = check_mask(name, mask, frame)
    reader.notes.append(f"pixels that the mask marks as dead: {bad.sum()}")
    return bad


def open_scan(
    path: PathLike,
    *,
    entry: str | None = None,
    flat: PathLike | float | None = None,
    dark: PathLike | float | None = None,
    angles: PathLike | npt.ArrayLike | None = None,
    logged: bool = False,
    pixel_size: float | str | None = None,
    source_to_axis: float | str | None = None,
    source_to_detector: float | str | None = None,
    center_row: float | None = None,
    transpose: bool = False,
    mask: PathLike | npt.ArrayLike | None = None,
) -> ScanFile:
    """Read a scan's headers, and leave its frames on disk.

    The keywords supply what the files lack, or override what they have. See :doc:`/your-data` for
    where each format keeps its parts.

    Args:
        path: An NXtomo, Data Exchange, MATLAB or ``.txrm`` file; a TIFF stack or sinogram; a
            laboratory scanner's folder; or TIFFs or PNGs, as a folder or a pattern with ``*``.
        entry: The NXtomo entry or MATLAB struct to read, if there are several.
        flat: The flat field: TIFFs named as for ``path``, another HDF5 scan, or one number for
            every pixel.
        dark: The dark field, in any of the same forms.
        angles: A text or CSV file; a range in degrees, ``"0:180"`` without its end or
            ``"0..180"`` with it; or an array of radians, (views,).
        logged: The views hold line integrals, −log(transmission), and need no flat or dark.
        pixel_size: A pixel's width at the sample, or for a cone on the detector: millimetres,
            text such as ``"0.65um"``, or ``"none"`` to ignore the file's.
        source_to_axis: For a cone or fan beam, the distance from the source to the rotation axis,
            in the same forms. ``"none"`` makes the beam parallel.
        source_to_detector: The distance from the source to the detector, in the same forms.
        center_row: The detector row in the source's plane; the middle by default.
        transpose: The rotation axis runs along the detector's rows, so every frame is transposed.
            Rows and columns are then counted in the transposed frames, the mask's too.
        mask: An image that is non-zero where a pixel is bad: a TIFF, PNG or ``.npy`` file, or an
            array (rows, columns).

    Returns:
        A :class:`ScanFile`. Print it to see what was understood, load rows with its ``read``, or
        pass it to :func:`reconstruct_to`.

    Raises:
        ScanError: With the file's name, the cause, and the flag that would supply what is missing.
    """
    given = _given(flat, "flat"), _given(dark, "dark")
    with blaming(path), open_reader(Path(path), entry, angles) as reader:
        if (logged := logged or reader.logged) and (flat is not None or dark is not None):
            raise ScanError("logged data take no flat or dark field")
        reader.leave_out({p for field in given if isinstance(field, Frames) for p in field.files})
        frames = (reader.counts, *([] if logged else _fields(reader, *given)))
        _, rows, columns = shape = reader.counts.shape
        least = 16 * max(sum(stack.shape[0] for stack in frames), rows) * columns
        require_host_memory(f"a row or a view of a scan of shape {shape}", least, "is that right?")
        radians = _angles(reader, angles)
        frames, recorded = _unwrapped(frames, reader.notes), reader.recorded()
        if logged or flat is not None:
            recorded = recorded._replace(flat_positions=None)
        if transpose:
            frames, recorded = tuple(map(Transposed, frames)), recorded.transposed()
        frame = frames[0].shape[1:]
        lengths = pixel_size, source_to_axis, source_to_detector
        size, cone, magnification = optics(reader, *lengths, center_row)
        recorded = recorded._replace(magnification=magnification)
        if transpose and cone and center_row is None:
            cone = dataclasses.replace(cone, center_row=(frame[0] - 1) / 2)
        bad = None if mask is None else _mask(mask, reader, frame)
        frames[0].files |= {file.resolve() for file in (Path(path), *reader.files)}
        return ScanFile(
            str(path), radians, size, reader.notes, reader.format, frames, cone, recorded, bad
        )


def read_scan(path: PathLike, *, slices: slice | None = None) -> Scan:
    """Load a scan whose files hold its flat field and angles: ``open_scan(path).read(slices)``.

    See :doc:`/your-data`.

    Args:
        path: An NXtomo, Data Exchange, MATLAB or ``.txrm`` file; a TIFF stack or sinogram; a
            laboratory scanner's folder; or TIFFs or PNGs, as a folder or a pattern with ``*``.
        slices: The detector rows to load, such as ``slice(0, 2)``; all by default.

    Returns:
        A :class:`Scan`, with float32 counts of shape (views, rows, columns) and angles in radians.

    Raises:
        ScanError: With the file's name and the cause. :func:`open_scan` can supply missing parts.
    """
    return open_scan(path).read(slices)
