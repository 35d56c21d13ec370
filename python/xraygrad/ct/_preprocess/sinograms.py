"""Computing sinograms on the host, in blocks of views that share the cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from xraygrad._util.threads import cpu_threads
from xraygrad.ct._scan import Bools, Floats, Scan

T = TypeVar("T")
_READINGS_PER_BLOCK = 2**20


def over_views(function: Callable[[slice], T], shape: tuple[int, ...]) -> list[T]:
    """Map a function over blocks of views. The blocks depend only on the shape, not the cores."""
    step = max(1, _READINGS_PER_BLOCK // (shape[1] * shape[2]))
    blocks = [slice(start, start + step) for start in range(0, shape[0], step)]
    with ThreadPoolExecutor(min(len(blocks), cpu_threads(), 16)) as pool:
        return list(pool.map(function, blocks))


def interpolate_gaps(values: Floats, mask: Bools) -> None:
    """Fill masked values in place by linear interpolation along their row, or else with 0."""
    gappy = ~mask.all(axis=-1)
    lines, good, width = values[gappy], mask[gappy], mask.shape[-1]
    columns = np.arange(width, dtype=np.int32)
    before = np.maximum.accumulate(np.where(good, columns, -1), axis=-1)
    after = np.minimum.accumulate(np.where(good, columns, width)[:, ::-1], axis=-1)[:, ::-1]
    line, column = np.nonzero(~good)
    left, right = before[line, column], after[line, column]
    left, right = np.where(left < 0, right, left), np.where(right == width, left, right)
    lines[line, column] = 0
    low, high = (lines[line, side % width] for side in (left, right))
    lines[line, column] = low + (high - low) * (column - left) / np.maximum(right - left, 1)
    values[gappy] = lines


def depths(scan: Scan, exposure: Floats, least: float) -> Floats:
    """Compute line integrals, corrected for each view's exposure, with masked ones interpolated."""
    depth, beam = np.empty_like(scan.counts), scan.flat - scan.dark

    def fill(views: slice) -> None:
        with np.errstate(all="ignore"):
            fraction = (scan.counts[views] - scan.dark) / (beam * exposure[views, None, None])
            depth[views] = -np.log(np.maximum(fraction, least))
        interpolate_gaps(depth[views], scan.mask[views])

    over_views(fill, scan.shape)
    return depth


def mean_sinogram(scan: Scan) -> Floats:
    """Average the rows' sinograms, which gives the sinogram of the mean slice."""
    depth = scan.line_integrals()
    interpolate_gaps(depth, scan.mask)
    rows = np.maximum(scan.mask.any(axis=-1).sum(axis=1, keepdims=True), 1)
    return depth.sum(axis=1, dtype=np.float64) / rows
