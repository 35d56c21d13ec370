"""HDF5 datasets as frames, with the checks that HDF5 itself leaves out.

It reads a chunk that was never written, or a virtual dataset whose source has gone, as zeros.
"""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import numpy.typing as npt

from xraygrad._util.libraries import require
from xraygrad._util.text import decode
from xraygrad.ct._io.formats.frames import MAX_UNSTORED_BYTES, Frames, runs
from xraygrad.ct._io.formats.units import millimetres, radians
from xraygrad.ct._scan import Floats, Indices, ScanError, require_real
from xraygrad_kernels.math.integers import ceil_div


def attribute(item: Any, *names: str) -> str:
    """Return the first of these attributes that exists, as lower-case text."""
    values = np.ravel(next((item.attrs[name] for name in names if name in item.attrs), []))
    words = (decode(v) if isinstance(v, bytes) else str(v) for v in values)
    return ":".join(words).strip().lower()


def find(group: Any, *names: str) -> tuple[Any, str] | None:
    """Return the first of these datasets that exists, with its name. Refuse a broken link."""
    for name in names:
        path = f"{group.name}/{name}".lstrip("/")
        item = group
        for step in name.split("/"):
            parent, item = item, item.get(step) if isinstance(item, h5py.Group) else None
            if item is None and isinstance(parent, h5py.Group) and step in list(parent):
                link = parent.get(step, getlink=True)
                target = f"{getattr(link, 'path', '?')} in {getattr(link, 'filename', 'this file')}"
                raise ScanError(f"{path} links to {target}, which cannot be opened")
        if getattr(item, "shape", None) is not None:
            return item, path
    return None


def numbers(dataset: Any, name: str, count: int, of: str, files: set[Path]) -> Floats:
    """Read one number for each of ``count`` frames, and add the files that hold them to a set."""
    require_real(name, dataset.dtype)
    if dataset.size != count:
        raise ScanError(f"{name} has shape {dataset.shape}, but {of}")
    files |= _inspect(dataset, name)[1]
    return np.asarray(dataset[()], np.float64).ravel()


def angles(dataset: Any, name: str, values: Floats, notes: list[str]) -> Floats:
    """Convert some of a dataset's values to radians, by its ``units`` attribute."""
    return radians(values, attribute(dataset, "units", "unit"), name, notes)


def _quantities(group: Any, names: Iterable[str]) -> Iterator[tuple[float, str, str]]:
    """Yield the first number, the unit and the name of each of these datasets that has a number."""
    for dataset, name in filter(None, (find(group, name) for name in names)):
        if dataset.dtype.kind in "uif" and 0 < dataset.size < MAX_UNSTORED_BYTES // 8:
            yield float(np.ravel(dataset)[0]), attribute(dataset, "units", "unit"), name


def distances(
    group: Any, source: str, detector: str, notes: list[str]
) -> tuple[float | None, float | None]:
    """Return the source's distances to the axis and the detector, from theirs to the sample."""
    try:
        found = [next(_quantities(group, [name]), (0.0, "", name)) for name in (source, detector)]
    except ScanError:  # a broken link, to something that a parallel beam does not need
        return None, None
    before, behind = (millimetres(abs(value), unit) for value, unit, _ in found)
    if all(value for value, _, _ in found) and not (before and behind):
        name = detector if before else source
        notes.append(f"{name} has no known unit: give a cone's distances with --source-to-axis")
    return before, before and behind and before + behind


def length(group: Any, names: tuple[str, ...], notes: list[str]) -> float | None:
    """Return the pixel size in millimetres, from the first of these datasets that has one."""
    for value, unit, name in _quantities(group, names):
        if (size := millimetres(value, unit)) is not None:
            notes.append(f"the pixel size is from {name}")
            return size
        if value > 0:
            notes.append(f"{name} is {value:g} in no known unit: give it with --pixel-size")
            break
    return None


def _beside(dataset: Any, name: str, filename: str) -> Path:
    """Find a file that a dataset refers to, in the places where HDF5 looks."""
    home = Path(dataset.file.filename)
    places = (home.parent / filename, home.parent / Path(filename).name, Path(filename))
    for path in [home] if filename == "." else places:
        if path.is_file():
            return path
    raise ScanError(f"{name} takes its data from {filename}, which is not there")


def _load_filters(dataset: Any) -> None:
    settings = dataset.id.get_create_plist()
    filters = (settings.get_filter(k)[0] for k in range(settings.get_nfilters()))
    if dataset.is_virtual or not all(map(h5py.h5z.filter_avail, filters)):
        require("hdf5plugin", "a compressed scan")  # registers the filters that HDF5 lacks


def _inspect(dataset: Any, name: str, depth: int = 0) -> tuple[int, set[Path]]:
    """Refuse an incomplete dataset. Return the elements in its largest chunk, and its files."""
    files, chunk = {Path(dataset.file.filename).resolve()}, math.prod(dataset.chunks or ())
    if dataset.is_virtual:
        sources = dataset.virtual_sources()
        stored = dataset.dtype.itemsize * sum(s.vspace.get_select_npoints() for s in sources)
        for filename, inner in {(s.file_name, s.dset_name) for s in sources}:
            with h5py.File(_beside(dataset, name, filename), "r") as file:
                if depth > 8 or not (found := find(file, inner.strip("/"))):
                    raise ScanError(f"{name} takes its data from {inner}, which {filename} lacks")
                inner_chunk, inner_files = _inspect(found[0], f"{inner} in {filename}", depth + 1)
            chunk, files = max(chunk, inner_chunk), files | inner_files
    elif dataset.external:
        paths = [_beside(dataset, name, filename) for filename, _, _ in dataset.external]
        files |= {path.resolve() for path in paths}
        if (stored := sum(path.stat().st_size for path in paths)) < dataset.nbytes:
            raise ScanError(f"{name} takes its data from {paths[-1].name}, which is truncated")
    elif dataset.chunks:
        _load_filters(dataset)
        stored = dataset.id.get_num_chunks() * chunk * dataset.dtype.itemsize
    else:
        stored = dataset.id.get_storage_size()
    claimed = math.prod(dataset.shape) * dataset.dtype.itemsize
    if claimed > max(2 * stored, MAX_UNSTORED_BYTES):
        raise ScanError(
            f"{name} claims shape {dataset.shape}, {claimed / 2**30:.3g} GiB, but holds data for "
            f"{stored / claimed:.0%} of that: the scan was aborted, or the header is damaged"
        )
    return chunk, files


def _open_for_rows(path: Path) -> Any:
    """Open a file so that HDF5 reads ahead by 4 kB. By default, each lone row would cost 64 kB."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(4096)
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, access))


def _reopen(file: Any, name: str) -> Any:
    """Open a dataset with its filters loaded, and its external files sought beside it."""
    dataset = file[name]
    _load_filters(dataset)
    if not dataset.external:
        return dataset
    del dataset  # HDF5 allows one prefix at a time
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_efile_prefix(b"${ORIGIN}")
    return h5py.Dataset(h5py.h5d.open(file.id, name.encode(), access))


class Dataset(Frames):
    """A dataset of frames, seen as (frames, rows, columns) in whatever order it is stored."""

    def __init__(self, dataset: Any, name: str) -> None:
        require_real(name, dataset.dtype)
        if dataset.ndim not in (2, 3) or 0 in dataset.shape:
            raise ScanError(f"{name} has shape {dataset.shape}, not (views, rows, columns)")
        axes = attribute(dataset, "axes").split(":")
        named = len(axes) == dataset.ndim and {"x", "y"} <= set(axes)
        last = [dataset.ndim - 2, dataset.ndim - 1]
        within = [axes.index("y"), axes.index("x")] if named else last
        self._order = [k for k in range(dataset.ndim) if k not in within] + within
        shape = (1, *(dataset.shape[k] for k in self._order))[-3:]
        chunk, files = _inspect(dataset, name)
        band = dataset.chunks[within[0]] if dataset.chunks else ceil_div(chunk, shape[2])
        super().__init__(name, shape, dataset.dtype, min(band, shape[1]))
        self._path, self._inner = Path(dataset.file.filename).resolve(), dataset.name
        self.files = files

    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None:
        with _open_for_rows(self._path) as file:
            dataset, stretches = _reopen(file, self._inner), runs(rows)
            lines = stretches[0][1] if len(stretches) == 1 else rows
            for place, wanted in runs(frames):
                picks = dict(zip(self._order[::-1], (slice(None), lines, wanted), strict=False))
                index = tuple(picks[axis] for axis in range(dataset.ndim))
                if self._order == [0, 1, 2] and isinstance(lines, slice):
                    dataset.read_direct(out[place], index)  # This saves a copy.
                else:
                    out[place] = dataset[index].transpose(self._order)
