"""A reconstruction divided into tasks, which run alike on a thread or on a Dask worker."""

import dataclasses
import hashlib
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import warp as wp

from xraygrad.ct._io.formats.frames import Frames, Raw, Stretch
from xraygrad.ct._io.scan_file import ScanFile
from xraygrad.ct._io.volume_file import Scale, require_space
from xraygrad.ct._preprocess.device_scan import exclusive_device
from xraygrad.ct._preprocess.field_of_view import FieldOfView
from xraygrad.ct._preprocess.resampling import Resampling
from xraygrad.ct._preprocess.tilt import MOST_TILT
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Indices, Scan, ScanError, StoredRows, at_the_axis
from xraygrad.ct._schedule.split import MemoryNeeds, SlabBounds, into_slabs
from xraygrad.ct._settings import Settings
from xraygrad.ct._solve.estimates import Survey
from xraygrad.ct._solve.objective import Callback
from xraygrad.ct._solve.slab import Slab, SlabRows, reconstruct_slab
from xraygrad.ct._solve.survey import survey
from xraygrad_kernels.math.integers import ceil_div

_BYTES_AT_ONCE = 2**27


@dataclasses.dataclass(frozen=True)
class SlabPlan:
    """The decisions that are made before the first slab, and that a resumed run must reuse."""

    slabs: list[SlabBounds]
    survey: Survey
    device: str

    def slices(self, index: int) -> range:
        """Return where a slab's slices go in the volume, which flipped rows turn upside down."""
        _, start, stop, _ = self.slabs[index]
        height = self.slabs[-1].stop
        return (
            range(height - stop, height - start) if self.survey.flipped_rows else range(start, stop)
        )


def _decoded(stack: Frames, rows: range, path: Path) -> Frames:
    """Write an uncompressed scratch copy of some rows, which keep their row numbers."""
    count, _, columns = stack.shape
    line = columns * stack.dtype.itemsize
    size, step = len(rows) * line, max(1, _BYTES_AT_ONCE // (len(rows) * line))
    path.unlink(missing_ok=True)
    require_space(path.parent, count * size, f"an uncompressed copy of {stack.name}")
    with path.open("wb") as file:
        for start in range(0, count, step):
            frames = np.arange(start, min(start + step, count))
            file.write(stack.pick(frames).read(np.asarray(rows)).data)
    offsets = range(-rows.start * line, count * size - rows.start * line, size)
    return Raw(stack.name, Stretch(path.resolve(), offsets, stack.dtype), stack.shape[1:])


def _checksum(sample: StoredRows) -> int:
    """Return a checksum of the sample's middle row, which changes if any frame is replaced."""
    middle = sample.counts.shape[1] // 2
    parts = sample.counts[:, middle], sample.flat[middle], sample.dark[middle]
    return zlib.crc32(b"".join(part.astype("<f4").tobytes() for part in parts))


@dataclasses.dataclass(frozen=True)
class Job:
    """Some rows of a scan, binned by ``factor`` into slices."""

    scan: Scan | ScanFile
    rows: range
    factor: int
    settings: Settings
    #: The number of slices that a slab keeps, if the caller has chosen it.
    slab: int | None
    #: Whether the result goes to a file, which keeps only the middle slice's residual.
    to_file: bool
    #: What the slabs share. Until that is known, the job's sizes are only the likeliest ones.
    survey: Survey | None = None

    @property
    def _field(self) -> FieldOfView:
        size = self.settings.size or self._rays.columns
        return self.survey.field if self.survey else FieldOfView(size, size)

    @property
    def _extra_rows(self) -> int:
        """The binned rows that resampling needs beyond each end of a slab."""
        if self.survey is None:
            return 0
        resampling = self.survey.resampling(self.settings.paganin, slice(None))
        return resampling.extra_rows(self._rays._replace(center=self.survey.center))

    def _widened(self, first: int, end: int, extra: int) -> tuple[int, int]:
        """Add binned rows on each side as far as the detector goes, which may be beyond the job."""
        if not extra:
            return first, end
        last = ceil_div(self.scan.shape[1] - self.rows.start, self.factor)
        return max(first - extra, -(self.rows.start // self.factor)), min(end + extra, last)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The volume's shape."""
        return self._rays.rows, self._field.size, self._field.size

    @property
    def _rays(self) -> ScanRays:
        return ScanRays.of(self.scan, self.rows, self.factor)

    @property
    def scale(self) -> Scale:
        return Scale(self.factor, at_the_axis(self.scan.pixel_size, self.scan.cone))

    def request(self) -> dict[str, Any]:
        """Describe what determines the result. Only three frames of a stack on disk are hashed."""
        scan, digest = self.scan, hashlib.sha256(repr(self.scan.shape).encode())
        digest.update(np.ascontiguousarray(scan.angles, np.float32).data)
        if isinstance(scan, Scan):
            for values in (scan.counts, scan.mask, scan.flat, scan.dark):
                digest.update(np.ascontiguousarray(values).data)
        else:
            for frames in scan._sample_frames():
                digest.update(frames.data)
        return {
            "scan": digest.hexdigest(),
            "slices": [self.rows.start, self.rows.stop],
            "bin": self.factor,
            "pixel_size": scan.pixel_size,
            "cone": scan.cone and dataclasses.asdict(scan.cone),
            **dataclasses.asdict(self.settings),
        }

    @property
    def needs(self) -> MemoryNeeds:
        scan = self.scan
        stored = scan.counts if isinstance(scan, Scan) else scan._frames[0]
        return MemoryNeeds(
            self._rays, self.settings, stored.dtype.itemsize * self.factor**2, self._field,
            self._extra_rows, ceil_div(scan.shape[1], self.factor),
        )  # fmt: skip

    def _read(self, slices: Indices, views: Indices | None = None) -> StoredRows:
        rows = (self.rows.start + slices[:, None] * self.factor + np.arange(self.factor)).ravel()
        stop = self.scan.shape[1] if self._extra_rows else self.rows.stop
        return self.scan._stored(rows[rows < stop], views)

    def slabs(
        self, device: wp.Device, sharing: int, stored: list[SlabBounds] | None
    ) -> tuple[list[SlabBounds], str]:
        """Return the slabs and the device's name, if ``sharing`` processes can each hold one."""
        slabs = stored or into_slabs(self.needs, self.slab, device, self.to_file)
        self.needs.require(slabs, device, sharing)
        return slabs, str(device)

    def decoded(self, slabs: list[SlabBounds], folder: Path) -> "Job":
        """Return the job with uncompressed copies of frames that every slab would decode again."""
        if isinstance(self.scan, Scan) or len(slabs) < 3:
            return self
        height = self.factor * math.ceil(self.shape[0] / len(slabs))
        # The tilt is not known yet, so this allows for the largest, about an axis at the side.
        tilt = max(MOST_TILT, math.radians(abs(self.settings.tilt or 0)))
        extra = Resampling(tilt, None, self.settings.paganin).extra_rows(
            self._rays._replace(center=0)
        )
        first, end = (
            self.rows.start + k * self.factor for k in self._widened(0, self.shape[0], extra)
        )
        rows = range(first, min(end, self.scan.shape[1]))
        stacks = tuple(
            _decoded(stack, rows, folder / f"frames-{k}.raw") if stack.band > height else stack
            for k, stack in enumerate(self.scan._frames)
        )
        return dataclasses.replace(self, scan=dataclasses.replace(self.scan, _frames=stacks))

    def make_survey(self, device: wp.Device) -> Survey:
        sample, recorded = self._read(self._rays.sample_rows()), self.scan._recorded
        checksum = _checksum(sample)
        with exclusive_device():
            found = survey(
                sample, self._read, self._rays, recorded, self.settings, self.factor, device
            )
        return dataclasses.replace(found, checksum=checksum)

    def require_same_frames(self, _: wp.Device, stored: Survey) -> None:
        """Refuse to resume if the frames are not those that the stored survey was made from."""
        if stored.checksum not in (None, _checksum(self._read(self._rays.sample_rows()))):
            raise ScanError(
                "the scan's frames have changed since the finished slabs were made: restore them "
                "to finish that run, or delete its .partial folder to start anew"
            )

    def reconstruct(self, device: wp.Device, bounds: SlabBounds, callback: Callback) -> Slab:
        """Read and reconstruct a slab. If it goes to a file, convert it to the file's unit."""
        assert self.survey is not None
        first, start, stop, end = bounds
        kept = residual = slice(start - first, stop - first)
        if self.to_file:
            middle = (self.shape[0] - self.survey.flipped_rows) // 2
            residual = slice(max(middle, start) - first, max(min(middle + 1, stop) - first, 0))
        lowest, beyond = self._widened(first, end, self._extra_rows)
        rows = SlabRows(slice(first - lowest, end - lowest), kept, residual)
        with ThreadPoolExecutor(1) as helper:
            # Page faults would slow the copy from the device, so a thread fills its target first.
            volume = helper.submit(np.ones, (stop - start, *self.shape[1:]), np.float32)
            stored, rays = self._read(np.arange(lowest, beyond)), self._rays.band(lowest, beyond)
            with exclusive_device():
                slab = reconstruct_slab(
                    stored, rays, rows, self.survey, self.settings, self.factor, device, callback,
                    volume,
                )  # fmt: skip
        if self.to_file:
            self.scale.apply(slab.volume, out=slab.volume)
        return slab
