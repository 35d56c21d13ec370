"""A reconstruction divided into tasks, which run alike on a thread or on a Dask worker."""

import dataclasses
import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import warp as wp

from xraygrad.ct._io.formats.frames import Frames, Raw, Stretch
from xraygrad.ct._io.scan_file import ScanFile
from xraygrad.ct._io.volume_file import Scale, require_space
from xraygrad.ct._preprocess.device_scan import exclusive_device
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Indices, Scan, StoredRows, at_the_axis
from xraygrad.ct._schedule.split import MemoryNeeds, SlabBounds, into_slabs
from xraygrad.ct._settings import Settings
from xraygrad.ct._solve.objective import Callback
from xraygrad.ct._solve.slab import Slab, reconstruct_slab
from xraygrad.ct._solve.survey import Survey, survey

_BYTES_AT_ONCE = 2**27


@dataclasses.dataclass(frozen=True)
class SlabPlan:
    """The decisions that are made before the first slab, and that a resumed run must reuse."""

    slabs: list[SlabBounds]
    survey: Survey
    device: str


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

    @property
    def shape(self) -> tuple[int, int, int]:
        """The volume's shape."""
        return self._rays.rows, self.settings.size, self.settings.size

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
        return MemoryNeeds(self._rays, self.settings, stored.dtype.itemsize * self.factor**2)

    def _read(self, slices: Indices) -> StoredRows:
        rows = (self.rows.start + slices[:, None] * self.factor + np.arange(self.factor)).ravel()
        return self.scan._stored(rows[rows < self.rows.stop])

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
        stacks = tuple(
            _decoded(stack, self.rows, folder / f"frames-{k}.raw") if stack.band > height else stack
            for k, stack in enumerate(self.scan._frames)
        )
        return dataclasses.replace(self, scan=dataclasses.replace(self.scan, _frames=stacks))

    def survey(self, device: wp.Device) -> Survey:
        stored = self._read(self._rays.sample_rows())
        with exclusive_device():
            return survey(stored, self._rays, self.settings, self.factor, device)

    def reconstruct(
        self, device: wp.Device, plan: SlabPlan, index: int, callback: Callback
    ) -> Slab:
        """Read and reconstruct a slab. If it goes to a file, convert it to the file's unit."""
        first, start, stop, end = plan.slabs[index]
        kept = residual_rows = slice(start - first, stop - first)
        if self.to_file:
            middle = self.shape[0] // 2
            residual_rows = slice(max(middle, start) - first, min(middle + 1, stop) - first)
        with ThreadPoolExecutor(1) as helper:
            # Page faults would slow the copy from the device, so a thread fills its target first.
            volume = helper.submit(np.ones, (stop - start, *self.shape[1:]), np.float32)
            stored, rays = self._read(np.arange(first, end)), self._rays.band(first, end)
            with exclusive_device():
                slab = reconstruct_slab(
                    stored, rays, kept, residual_rows, plan.survey, self.settings, self.factor,
                    device, callback, volume,
                )  # fmt: skip
        if self.to_file:
            self.scale.apply(slab.volume, out=slab.volume)
        return slab
