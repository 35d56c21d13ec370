"""Estimating the memory that slices need, and splitting a volume into slabs that fit."""

from typing import NamedTuple

import warp as wp

from xraygrad.ct._memory import host_memory, require_host_memory, require_memory
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import ScanError
from xraygrad.ct._settings import Settings
from xraygrad_kernels.math.integers import ceil_div

#: Slices fitted and dropped on each side of a slab, so that the prior sees across its ends.
HALO = 4
#: The most slices in a slab. Larger slabs are no faster, and an interruption loses more.
_MAX_HEIGHT = {"cpu": 64, "cuda": 128}
#: Slabs in one process at once: while one has the device, the other is read or written.
IN_FLIGHT = 2


class SlabBounds(NamedTuple):
    """A slab fits slices ``first`` to ``end``, and keeps ``start`` to ``stop``."""

    first: int
    start: int
    stop: int
    end: int


class MemoryNeeds(NamedTuple):
    """The bytes that each slice of a slab needs, on the device and on the host."""

    device: int
    host: int

    @classmethod
    def of(cls, shape: tuple[int, ...], factor: int, settings: Settings) -> "MemoryNeeds":
        """Estimate them for a scan that has this shape before binning."""
        views, _, columns = shape
        voxels, readings = settings.size**2, views * (columns // factor)
        per_voxel = 90 if settings.method == "fit" else 8  # mostly the optimiser's history
        # The filtered sinogram spans the grid's diagonal, and is held twice while it is spread.
        filtering = 4 * voxels + 4 * readings + 12 * views * settings.size
        device = max(per_voxel * voxels + 20 * readings, filtering)
        return cls(device, 8 * voxels + max(16 * factor**2, 20) * readings)

    def require(
        self, height: int, device: wp.Device, what: str, remedy: str, held: int, processes: int = 1
    ) -> None:
        """Refuse slabs that do not fit, when each process holds ``held`` and solves one."""
        on_device, on_host = height * self.device, height * held * self.host
        if device.is_cuda:
            sharing = ceil_div(processes, wp.get_cuda_device_count())
            require_memory(what, sharing * on_device, device.free_memory, str(device), remedy)
        else:
            on_host += on_device
        require_host_memory(what, processes * on_host, remedy)


def require_whole_cone(
    rays: ScanRays, needs: MemoryNeeds, size: int, device: wp.Device, slab: int | None = None
) -> None:
    """Refuse a cone-beam volume that does not fit whole. Its rays cross the slices."""
    if slab is not None and slab < rays.rows:
        raise ScanError("a cone's rays cross the slices, so it cannot be split: leave out --slab")
    slices = rays.heights(size)[1]
    what = f"a cone-beam volume of {slices} × {size} × {size} voxels, which is fitted whole,"
    remedy = "take larger voxels (--bin), fewer of them (--size), or a band of rows (--slices)"
    needs.require(slices, device, what, remedy, held=1)
    if max(slices * size**2, len(rays.angles) * rays.rows * rays.columns) >= 2**31:
        raise ScanError(f"{what} or its views, has over 2^31 - 1 elements: {remedy}")


def _max_height(needs: MemoryNeeds, device: wp.Device) -> int:
    """Size a slab from the memory installed, not that free, so that every run decides alike."""
    if device.is_cuda:
        on_host = host_memory() / 2 / IN_FLIGHT / needs.host
        return int(min(0.8 * device.total_memory / needs.device, on_host, _MAX_HEIGHT["cuda"]))
    fits = 0.4 * host_memory() / (needs.device + IN_FLIGHT * needs.host)
    return min(int(fits), _MAX_HEIGHT["cpu"])


def into_slabs(
    slices: int, kept: int | None, needs: MemoryNeeds, settings: Settings, device: wp.Device
) -> list[SlabBounds]:
    """Split the slices into slabs that keep ``kept`` each, or else as many as suit the device."""
    halo = HALO if settings.couples_slices else 0
    if kept is None:
        height = _max_height(needs, device)
        # The projector works on stacks of 32 or 16 slices, so the height is a multiple of those.
        whole = height - height % (32 if height >= 32 else 16 if height >= 16 else 1)
        kept = slices if slices <= height else max(whole - 2 * halo, 1)
    spans = ((start, min(start + kept, slices)) for start in range(0, slices, kept))
    return [SlabBounds(max(a - halo, 0), a, b, min(b + halo, slices)) for a, b in spans]
