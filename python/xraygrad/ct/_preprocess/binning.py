"""Binning the detector: averaging squares of pixels."""

from typing import Any

import numpy as np
import numpy.typing as npt

from xraygrad.ct._scan import Bools, Floats, Scan, ScanError, require_whole
from xraygrad_kernels.math.integers import ceil_div


def binned_shape(shape: tuple[int, ...], factor: int) -> tuple[int, int, int]:
    """Return the binned shape. Spare columns are dropped; spare rows make a thinner last row."""
    require_whole(bin=factor)
    views, rows, columns = shape
    if factor > columns:
        raise ScanError(f"bin={factor} is more than the detector's {columns} columns")
    return views, ceil_div(rows, factor), columns // factor


def to_binned(column: float, factor: int) -> float:
    """Convert a position on the detector from unbinned to binned pixels."""
    return (column - (factor - 1) / 2) / factor


def from_binned(column: float, factor: int) -> float:
    return column * factor + (factor - 1) / 2


def _sums(values: npt.NDArray[Any], factor: int) -> Floats:
    *_, rows, columns = values.shape
    total = np.zeros((*values.shape[:-2], ceil_div(rows, factor), columns // factor), np.float32)
    for down, across in np.ndindex(min(factor, rows), factor):
        part = values[..., down::factor, across : columns - columns % factor : factor]
        total[..., : part.shape[-2], :] += part
    return total


def binned(scan: Scan, factor: int) -> Scan:
    """Average each square's live pixels. One masked reading masks its square in that view."""
    _, rows, _ = binned_shape(scan.shape, factor)
    if factor == 1:
        return scan
    live = _sums(~scan.dead, factor)

    def mean(values: Floats, good: Bools) -> Floats:
        return _sums(np.where(good, values, 0), factor) / np.maximum(live, 1)

    return scan._replace(
        counts=mean(scan.counts, scan.mask),
        flat=mean(scan.flat, ~scan.dead),
        dark=mean(scan.dark, ~scan.dead),
        dead=live == 0,
        mask=(_sums(scan.mask, factor) == live) & (live > 0),
        pixel_size=scan.pixel_size and scan.pixel_size * factor,
        cone=scan.cone and scan.cone._from_row((factor - 1) / 2, factor),
        _flaws=np.add.reduceat(scan._flaws, np.arange(rows) * factor, axis=1),
    )
