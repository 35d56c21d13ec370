"""HDF5 datasets as frames, with the checks that HDF5 itself leaves out.

It reads a chunk that was never written, or a virtual dataset whose source has gone, as zeros.
"""

import contextlib
import math
import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import numpy.typing as npt

from xraygrad._util.libraries import require
from xraygrad._util.text import decode
from xraygrad.ct._io.formats.frames import MAX_UNSTORED_BYTES, Frames, runs
from xraygrad.ct._io.formats.hdf5_access import open_for, open_source, reporting_use
from xraygrad.ct._io.formats.units import radians
from xraygrad.ct._scan import Floats, Indices, ScanError, require_real
from xraygrad_kernels.math.integers import ceil_div


def strings(values: Any) -> list[str]:
    """Return the values of an attribute or a dataset as text."""
    return [(decode(v) if isinstance(v, bytes) else str(v)).strip() for v in np.ravel(values)]


def attribute(item: Any, *names: str) -> str:
    """Return the first of these attributes that exists, as lower-case text."""
    values: Any = next((item.attrs[name] for name in names if name in item.attrs), [])
    return ":".join(strings(values)).lower()


def unit(dataset: Any) -> str:
    return attribute(dataset, "units", "unit")


def _member(group: Any, step: str, path: str) -> Any:
    """Return a group's member, or None if it has none of that name. Refuse a broken link."""
    if not isinstance(group, h5py.Group) or step not in list(group):
        return None
    with contextlib.suppress(KeyError), reporting_use(f"the file that {path} links to"):
        return group[step]
    link = group.get(step, getlink=True)
    target = f"{getattr(link, 'path', '?')} in {getattr(link, 'filename', 'this file')}"
    raise ScanError(f"{path} links to {target}, which cannot be opened")


def find(group: Any, *names: str) -> tuple[Any, str] | None:
    """Return the first of these datasets that exists, with its name. Refuse a broken link."""
    for name in names:
        path = f"{group.name}/{name}".lstrip("/")
        item = group
        for step in name.split("/"):
            item = item if step in ("", ".") else _member(item, step, path)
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
    return radians(values, unit(dataset), name, notes)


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


def _mapped(dataset: Any) -> tuple[int, set[tuple[str, str]]]:
    """Count the elements that a virtual dataset maps, and name their files and datasets."""
    elements, sources = 0, set()
    settings = dataset.id.get_create_plist()
    for k in range(settings.get_virtual_count()):
        space, blocks = settings.get_virtual_vspace(k), 1
        regular = (
            space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
        )
        start, stride, count, block = space.get_regular_hyperslab() if regular else [()] * 4
        if h5py.h5s.UNLIMITED not in (*count, *block):
            elements += space.get_select_npoints()
        else:  # The dataset is as long as its sources, which may be numbered by block.
            elements += dataset.size
            if h5py.h5s.UNLIMITED in count:
                axis = count.index(h5py.h5s.UNLIMITED)
                blocks = max(1, ceil_div(dataset.shape[axis] - start[axis], stride[axis]))
        filename, inner = settings.get_virtual_filename(k), settings.get_virtual_dsetname(k)
        sources |= {(_numbered(filename, b), _numbered(inner, b)) for b in range(blocks)}
    return elements, sources


def _numbered(pattern: str, block: int) -> str:
    """Expand a source's name, in which ``%b`` is the block's number and ``%%`` a percent sign."""
    return re.sub("%[b%]", lambda code: str(block) if code[0] == "%b" else "%", pattern)


def _inspect(dataset: Any, name: str, depth: int = 0) -> tuple[int, set[Path]]:
    """Refuse an incomplete dataset. Return the elements in its largest chunk, and its files."""
    files, chunk = {Path(dataset.file.filename).resolve()}, math.prod(dataset.chunks or ())
    if dataset.is_virtual:
        elements, sources = _mapped(dataset)
        stored = elements * dataset.dtype.itemsize
        for filename, inner in sorted(sources):
            with open_source(dataset, _beside(dataset, name, filename)) as file:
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
        chunk, files = _inspect(dataset, name)
        if dataset.ndim not in (2, 3) or 0 in dataset.shape:
            raise ScanError(f"{name} has shape {dataset.shape}, not (views, rows, columns)")
        axes = attribute(dataset, "axes").split(":")
        named = len(axes) == dataset.ndim and {"x", "y"} <= set(axes)
        last = [dataset.ndim - 2, dataset.ndim - 1]
        within = [axes.index("y"), axes.index("x")] if named else last
        self._order = [k for k in range(dataset.ndim) if k not in within] + within
        shape = (1, *(dataset.shape[k] for k in self._order))[-3:]
        band = dataset.chunks[within[0]] if dataset.chunks else ceil_div(chunk, shape[2])
        super().__init__(name, shape, dataset.dtype, min(band, shape[1]))
        self._path, self._inner = Path(dataset.file.filename).resolve(), dataset.name
        self.files = files

    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None:
        def copy(file: Any) -> None:
            dataset, stretches = _reopen(file, self._inner), runs(rows)
            lines = stretches[0][1] if len(stretches) == 1 else rows
            for place, wanted in runs(frames):
                picks = dict(zip(self._order[::-1], (slice(None), lines, wanted), strict=False))
                index = tuple(picks[axis] for axis in range(dataset.ndim))
                if self._order == [0, 1, 2] and isinstance(lines, slice):
                    dataset.read_direct(out[place], index)  # This saves a copy.
                else:
                    out[place] = dataset[index].transpose(self._order)

        file, _ = open_for(self._path, copy)
        file.close()
