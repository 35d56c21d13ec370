"""Reading Data Exchange HDF5 files."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from xraygrad.ct._memory import require_host_memory
from xraygrad.ct._scan import Floats, Scan, ScanError, choose_rows


def _attribute(dataset: Any, name: str) -> str:
    values = np.ravel(dataset.attrs.get(name, []))
    words = (v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values)
    return ":".join(words).strip().lower()


def _dataset(file: Any, name: str, what: str) -> Any:
    dataset = file.get(f"exchange/{name}")
    if getattr(dataset, "shape", None) is None:
        raise ScanError(f"there is no dataset exchange/{name} ({what}), as Data Exchange requires")
    if dataset.dtype.kind not in "uif":
        raise ScanError(f"exchange/{name} must hold real numbers, not {dataset.dtype}")
    return dataset


class _Frames:
    """A dataset of frames, seen as (frames, rows, columns) in whatever order it is stored."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.name = dataset, dataset.name.lstrip("/")
        if dataset.ndim not in (2, 3):
            raise ScanError(f"{self.name} has shape {dataset.shape}, not (views, rows, columns)")
        axes = _attribute(dataset, "axes").split(":")
        named = len(axes) == dataset.ndim and {"x", "y"} <= set(axes)
        within = (
            [axes.index("y"), axes.index("x")] if named else [dataset.ndim - 2, dataset.ndim - 1]
        )
        self._order = [k for k in range(dataset.ndim) if k not in within] + within
        self.shape = tuple(dataset.shape[k] for k in self._order)

    def read(self, rows: slice) -> Any:
        index = tuple(rows if k == self._order[-2] else slice(None) for k in range(len(self.shape)))
        return self._dataset[index].transpose(self._order)


def _radians(theta: Any, views: int, notes: list[str]) -> Floats:
    if theta.size != views:
        raise ScanError(
            f"exchange/theta has shape {theta.shape}, but exchange/data has {views} views"
        )
    angles = np.asarray(theta, np.float64).ravel()
    span, units = np.ptp(angles), _attribute(theta, "units") or _attribute(theta, "unit")
    within_a_turn = span <= 2.1 * np.pi
    if not units:
        units = "radians" if within_a_turn else "degrees"
        notes.append(f"exchange/theta has no units and spans {span:.4g}: read as {units}")
    if units.startswith("rad"):
        return angles
    if not units.startswith(("deg", "°")):
        raise ScanError(f"exchange/theta has units {units!r}, neither degrees nor radians")
    if within_a_turn:
        raise ScanError(
            f"exchange/theta is marked as degrees but spans only {span:.4g}: "
            "if these are radians, correct its units attribute"
        )
    return np.radians(angles)


def _read(file: Any, slices: slice | None) -> Scan:
    notes: list[str] = []
    counts = _Frames(_dataset(file, "data", "the projections"))
    if len(counts.shape) != 3 or 0 in counts.shape:
        raise ScanError(f"exchange/data has shape {counts.shape}, not (views, rows, columns)")
    fields = [_Frames(_dataset(file, "data_white", "the flat field"))]
    if "data_dark" in list(file["exchange"]):
        fields.append(_Frames(_dataset(file, "data_dark", "the dark field")))
    else:
        notes.append("there is no exchange/data_dark: the dark field is taken as 0")
    for field in fields:
        if field.shape[-2:] != counts.shape[1:]:
            raise ScanError(
                f"{field.name} has shape {field.shape}, but exchange/data has frames of shape "
                f"{counts.shape[1:]}"
            )
    views, height, columns = counts.shape
    rows = choose_rows(slices, height)
    frames = views + sum(field.shape[0] for field in fields if len(field.shape) == 3)
    require_host_memory("reading it", 16 * frames * (rows.stop - rows.start) * columns)
    angles = _radians(_dataset(file, "theta", "the angles"), views, notes)
    flat, *dark = (field.read(rows) for field in fields)
    return Scan(counts.read(rows), angles, flat, *dark, notes=notes)


def read_scan(path: str | os.PathLike[str], *, slices: slice | None = None) -> Scan:
    """Read a Data Exchange HDF5 file, or only some detector rows of it.

    See :doc:`/reconstruction`.

    Raises:
        ScanError: With the file's name and the cause.
    """
    import h5py

    try:
        if not Path(path).is_file():
            raise ScanError(
                "this is a folder, not a file" if Path(path).is_dir() else "no such file"
            )
        if not h5py.is_hdf5(path):
            raise ScanError("not an HDF5 file; scans are read in the Data Exchange layout")
        with h5py.File(path, "r") as file:
            return _read(file, slices)
    except ScanError as refusal:
        raise ScanError(f"{path}: {refusal}") from None
    except (OSError, KeyError, RuntimeError, ValueError) as failure:  # h5py's, for damaged files
        reason = " ".join(str(failure).split())
        raise ScanError(
            f"{path}: cannot be read, and may be truncated or damaged: {reason}"
        ) from None
