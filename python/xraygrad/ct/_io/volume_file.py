"""The output volume, which is allocated whole so that slabs can be written in any order.

TIFF and HDF5 alike hold the voxels as one contiguous block of little-endian float32.
"""

import errno
import math
import os
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xraygrad._util.files import sync
from xraygrad._util.libraries import require
from xraygrad.ct._io.report import PER_PIXEL
from xraygrad.ct._scan import Floats, ScanError

TIFF, HDF5 = (".tif", ".tiff"), (".h5", ".hdf5")
#: The version of the volume file's layout.
_FORMAT = 1
_FLOAT = np.dtype("<f4")
#: Voxels are written this many bytes at a time.
_PIECE = 2**26
#: The smallest and the largest voxel, in millimetres. A TIFF cannot record one far beyond these.
_VOXEL_RANGE = (1e-8, 1e4)


class Scale(NamedTuple):
    """The size of a voxel, in detector pixels and in millimetres."""

    #: Pixels binned along each side.
    factor: int
    #: One unbinned pixel in millimetres, if known.
    pixel_size: float | None

    @property
    def labels(self) -> dict[str, str | float | None]:
        return {
            "unit": "1/mm" if self.pixel_size else PER_PIXEL,
            "voxel_size": self.pixel_size and self.pixel_size * self.factor,
        }

    def require_plausible(self) -> None:
        """Refuse a voxel whose size is surely in the wrong unit."""
        smallest, largest = _VOXEL_RANGE
        if self.pixel_size and not smallest <= self.pixel_size * self.factor <= largest:
            raise ScanError(
                f"a voxel would be {self.pixel_size * self.factor:g} mm wide, which is not between "
                "0.01 nm and 10 m: check --pixel-size, whose unit is mm unless you give one"
            )

    def apply(self, volume: Floats, out: Floats | None = None) -> Floats:
        """Convert attenuation per voxel to the unit that is stored."""
        length = self.factor * (self.pixel_size or 1)
        return volume if length == 1 else np.divide(volume, np.float32(length), out=out)


def require_space(folder: Path, needed: int, what: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        amounts = f"{what} needs {needed / 2**20:,.1f} MiB, and {free / 2**20:,.1f} MiB are free"
        raise OSError(errno.ENOSPC, f"No space left on device: {amounts}")


def _create_tiff(path: Path, shape: tuple[int, ...], scale: Scale) -> int:
    import tifffile

    per_cm = 10 / (scale.pixel_size * scale.factor) if scale.pixel_size else None
    imagej = f"ImageJ=1.11a\nimages={shape[0]}\nslices={shape[0]}\nunit=cm\n"
    written = tifffile.imwrite(
        path,
        shape=shape,
        dtype=_FLOAT,
        bigtiff=_FLOAT.itemsize * math.prod(shape) > 2**32 - 2**25 - 512 * shape[0],
        photometric="minisblack",
        software="xraygrad",
        description=f"{imagej}spacing={1 / per_cm:.9g}\n" if per_cm else None,
        resolution=(per_cm, per_cm) if per_cm else None,
        resolutionunit="centimeter" if per_cm else None,
        metadata={"axes": "ZYX", "format": _FORMAT, **scale.labels},
        returnoffset=True,
    )
    assert written is not None
    if per_cm:
        # ImageJ takes a voxel's depth from the last description, and tifffile's and libtiff's users
        # take the labels from the first. tifffile writes the two only in the other order.
        with tifffile.TiffFile(path, mode="r+") as file:
            first, last = file.pages.first.tags.getall("ImageDescription") or []
            depth, labels = first.value, last.value
            first.overwrite(labels)
            last.overwrite(depth)
    return int(written[0])


def _create_hdf5(path: Path, shape: tuple[int, ...], scale: Scale) -> int:
    h5py = require("h5py", "an HDF5 volume")
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    # Through a Python file, a full disk is an OSError. HDF5's own driver fails later, in closing.
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        volume = file.create_dataset("volume", shape, _FLOAT, dcpl=settings, track_times=False)
        volume.attrs.update({name: value for name, value in scale.labels.items() if value})
        file.attrs["format"] = _FORMAT
        return int(volume.id.get_offset())


def read_volume(path: Path) -> Floats:
    """Read all of a finished volume."""
    import tifffile

    if path.suffix.lower() in TIFF:
        return tifffile.imread(path)
    with require("h5py", "an HDF5 volume").File(path) as file:
        return file["volume"][()]


def is_our_volume(path: Path) -> bool:
    """Return whether xraygrad wrote a file. An HDF5 file to which data were added is not ours."""
    from xraygrad.ct._io.formats.tiff import is_reconstruction

    if path.suffix.lower() in TIFF:
        return is_reconstruction(path)
    with require("h5py", "an HDF5 volume").File(path) as file:
        found = list(file), list(file.attrs), file["volume"].attrs["unit"] in ("1/mm", PER_PIXEL)
    return found == (["volume"], ["format"], True)


class VolumeFile(NamedTuple):
    """A volume's file, and the byte at which its voxels start."""

    path: Path
    shape: tuple[int, ...]
    offset: int

    @classmethod
    def create(cls, path: Path, shape: tuple[int, ...], scale: Scale) -> "VolumeFile":
        """Write the header, and reserve the voxels' space if the file system can."""
        scale.require_plausible()
        size = _FLOAT.itemsize * math.prod(shape)
        path.unlink(missing_ok=True)
        require_space(path.parent, size, "a volume of {} × {} × {}".format(*shape))
        offset = (_create_tiff if path.suffix.lower() in TIFF else _create_hdf5)(path, shape, scale)
        with path.open("r+b") as file:
            file.truncate(max(offset + size, path.stat().st_size))
            try:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), offset, size)
            except OSError as failure:
                if failure.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise
        return cls(path, shape, offset)

    def has_its_header(self) -> bool:
        """Return whether a reader would find the voxels in the file."""
        import tifffile

        try:
            if self.path.suffix.lower() in TIFF:
                with tifffile.TiffFile(self.path) as file:
                    series = file.series[0]
                    found = series.size, series.dataoffset, len(file.pages)
            else:
                with require("h5py", "an HDF5 volume").File(self.path) as file:
                    volume = file["volume"]
                    found = volume.size, volume.id.get_offset(), len(volume)
        except Exception:  # a reader may raise anything on a damaged file
            return False
        return found == (math.prod(self.shape), self.offset, self.shape[0])

    def _at(self, index: int) -> int:
        return self.offset + index * _FLOAT.itemsize * math.prod(self.shape[1:])

    def write(self, start: int, slices: Floats) -> int:
        """Write and sync some slices, and return their checksum."""
        data = np.ascontiguousarray(slices, _FLOAT).data.cast("B")
        # The disk takes each piece while the next is copied, and the checksum is found meanwhile.
        with ThreadPoolExecutor(2) as threads, self.path.open("r+b") as file:
            checksum, syncs = threads.submit(zlib.crc32, data), []
            file.seek(self._at(start))
            for first in range(0, len(data), _PIECE):
                file.write(data[first : first + _PIECE])
                file.flush()
                syncs.append(threads.submit(sync, self.path))
        for synced in syncs:
            synced.result()
        return checksum.result()

    def read(self, index: int) -> Floats:
        """Read one slice."""
        values = np.fromfile(self.path, _FLOAT, math.prod(self.shape[1:]), offset=self._at(index))
        return values.reshape(self.shape[1:])
