"""Estimating the memory that slabs need, and splitting a volume into slabs that fit."""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import warp as wp

from xraygrad.ct._memory import host_memory, require_host_memory, require_memory
from xraygrad.ct._preprocess.field_of_view import FieldOfView
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import ScanError
from xraygrad.ct._settings import Settings
from xraygrad_kernels.math.integers import ceil_div

#: Slices fitted and dropped on each side of a slab, so that the prior sees across its ends.
HALO = 4
#: The most slices in a parallel beam's slab on its way to a file. Taller slabs are no faster, they
#: overlap less with reading and writing, and an interruption loses more.
_MAX_HEIGHT = {("cuda", "fit"): 128, ("cuda", "fbp"): 32, ("cpu", "fit"): 64, ("cpu", "fbp"): 32}
#: Slabs in one process at once: one is read, one has the device, and one is written.
IN_FLIGHT = 3
#: The operators count an array's elements in 32 bits, and pad their copies a little.
_MAX_ELEMENTS = 2 * 10**9


class SlabBounds(NamedTuple):
    """A slab fits binned rows ``first`` to ``end``, and keeps slices ``start`` to ``stop``."""

    first: int
    start: int
    stop: int
    end: int


class MemoryNeeds(NamedTuple):
    """What decides the bytes that a job's slabs need."""

    rays: ScanRays
    settings: Settings
    #: The bytes in which the scan stores what becomes one binned reading.
    stored_bytes: int
    field: FieldOfView
    #: The rows that are read beyond each end of a slab, to resample its views.
    extra_rows: int
    #: The detector's rows, after binning.
    all_rows: int

    def bounds(self, start: int, stop: int) -> SlabBounds:
        """Return the slab that keeps these slices: it takes every row whose rays cross them."""
        halo = HALO if self.settings.couples_slices else 0
        first, end = self.rays.rows_that_see(start - halo, stop + halo, self.field.grid)
        return SlabBounds(first, start, stop, end)

    def shape(self, slab: SlabBounds) -> tuple[int, int, int]:
        """Return the shape of the volume that a slab fits."""
        return self.rays.band(slab.first, slab.end).volume_shape(self.field.grid)

    def _readings(self, slab: SlabBounds, columns: int | None = None) -> int:
        return len(self.rays.angles) * (slab.end - slab.first) * (columns or self.rays.columns)

    def _read(self, slab: SlabBounds) -> int:
        """Return the number of readings that are read for a slab."""
        rows = min(slab.end - slab.first + 2 * self.extra_rows, self.all_rows)
        return len(self.rays.angles) * rows * self.rays.columns

    def _continued(self, slab: SlabBounds) -> int:
        """Return the number of line integrals, with those that continue a truncated scan."""
        return self._readings(slab, self.rays.columns + 2 * self.field.overhang)

    def _filtered(self, slab: SlabBounds) -> int:
        """Return the size of the filtered projections, which span the grid's diagonal."""
        return self._readings(slab, math.ceil(1.5 * self.field.grid))

    def on_device(self, slab: SlabBounds) -> int:
        voxels, readings = math.prod(self.shape(slab)), self._readings(slab)
        correcting = max(self.stored_bytes + 4, 12) * self._read(slab)
        filtering = 12 * voxels + 12 * self._continued(slab) + 4 * self._filtered(slab)
        fitting = 32 * voxels + 12 * readings if self.settings.method == "fit" else 0
        return max(correcting, filtering, fitting)

    def on_host(self, slab: SlabBounds) -> int:
        kept = (slab.stop - slab.start) * self.field.size**2
        return 2 * self.stored_bytes * self._read(slab) + 4 * kept

    def _elements(self, slab: SlabBounds) -> int:
        return max(
            math.prod(self.shape(slab)),
            self._read(slab),
            self._continued(slab),
            self._filtered(slab),
        )

    def fits(self, slab: SlabBounds, device: wp.Device, device_bytes: float) -> bool:
        """Return whether a slab suits this much of a GPU's memory, and the host's."""
        on_device, on_host = self.on_device(slab), IN_FLIGHT * self.on_host(slab)
        if self._elements(slab) > _MAX_ELEMENTS:
            return False
        if device.is_cuda:
            return on_device <= device_bytes and on_host <= host_memory() / 2
        return on_device + on_host <= host_memory() / 2

    def require(self, slabs: list[SlabBounds], device: wp.Device, processes: int) -> None:
        """Refuse slabs that do not fit, when this many processes share the machine."""
        slab, processes = max(slabs, key=self.on_device), min(processes, len(slabs))
        what = "a slab of {} × {} × {} voxels".format(*self.shape(slab))
        if self.rays.is_cone:
            what += f" (the rays through {slab.stop - slab.start} of those slices cross the rest)"
        if processes > 1:
            what += f" in each of {processes} workers"
        remedy = "take fewer slices (--slab), or smaller ones (--bin, --size)"
        if slab.stop - slab.start == 1:
            remedy = "no slab can take fewer slices, so take smaller ones (--bin, --size)"
        on_host = min(len(slabs), IN_FLIGHT) * max(map(self.on_host, slabs))
        if device.is_cuda:
            on_device = ceil_div(processes, wp.get_cuda_device_count()) * self.on_device(slab)
            require_memory(what, on_device, device.free_memory, str(device), remedy)
        else:
            on_host += self.on_device(slab)
        require_host_memory(what, processes * on_host, remedy)
        if max(map(self._elements, slabs)) > _MAX_ELEMENTS:
            raise ScanError(f"{what}, or its views, is near or over 2^31 - 1 elements: {remedy}")


def _tallest_slabs(needs: MemoryNeeds, fits: Callable[[SlabBounds], bool]) -> list[SlabBounds]:
    """Make each slab in turn as tall as will fit. It keeps one slice even if that does not."""
    slabs, start, slices = [], 0, needs.rays.rows
    while start < slices:
        stops = range(start + 1, slices + 1)
        fitting = bisect.bisect(stops, False, key=lambda stop: not fits(needs.bounds(start, stop)))
        slabs.append(needs.bounds(start, start := start + max(fitting, 1)))
    return slabs


def into_slabs(
    needs: MemoryNeeds, kept: int | None, device: wp.Device, to_file: bool
) -> list[SlabBounds]:
    """Split the slices into slabs that keep ``kept`` each, or else as many as suit the device."""
    slices = needs.rays.rows
    if kept is not None:
        return [needs.bounds(start, min(start + kept, slices)) for start in range(0, slices, kept)]
    tallest = slices  # A cone's slabs overlap widely, so the fewer of them the better.
    if to_file and not needs.rays.is_cone:
        tallest = _MAX_HEIGHT["cuda" if device.is_cuda else "cpu", needs.settings.method]
        tallest = max(tallest, 2 * needs.extra_rows)  # or most of what is read would be dropped
    # The memory installed decides, so that every run splits alike, unless others hold much of it.
    usable = min(0.8 * device.total_memory, 0.95 * device.free_memory) if device.is_cuda else 0
    return _tallest_slabs(
        needs, lambda slab: slab.end - slab.first <= tallest and needs.fits(slab, device, usable)
    )
