"""Binning the detector: averaging squares of pixels."""

from typing import Any

import numpy as np
import numpy.typing as npt

from xraygrad.ct._flat_series import FlatSeries
from xraygrad.ct._scan import Bools, Floats, Indices, Scan, ScanError, require_whole
from xraygrad_kernels.math.integers import ceil_div


def require_binning(factor: int, columns: int) -> None:
    require_whole(bin=factor)
    if factor > columns:
        raise ScanError(f"bin={factor} is more than the detector's {columns} columns")


def binned_shape(shape: tuple[int, ...], factor: int) -> tuple[int, int, int]:
    """Return the binned shape. Spare columns are dropped; spare rows make a thinner last row."""
    views, rows, columns = shape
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


def _means(values: Floats, good: Bools, live: Floats, factor: int) -> Floats:
    return _sums(np.where(good, values, 0), factor) / np.maximum(live, 1)


def binned_frames(flat: Floats, dark: Floats, dead: Bools, factor: int) -> tuple[Floats, ...]:
    """Return the mean flat and dark fields of each square's live pixels, and their number."""
    live = _sums(~dead, factor)
    return _means(flat, ~dead, live, factor), _means(dark, ~dead, live, factor), live


def binned_series(series: FlatSeries, dead: Bools, factor: int) -> FlatSeries:
    """Average the changes to the flat and dark fields as the fields themselves are."""
    flats, dark, _ = binned_frames(series.flats, series.dark, dead, factor)
    return FlatSeries(series.positions, flats, dark, binned_flaws(series.zingers, factor))


def binned_flaws(flaws: Indices, factor: int) -> Indices:
    """Add up the numbers of flaws in the rows that are binned together."""
    return np.add.reduceat(flaws, np.arange(0, flaws.shape[-1], factor), axis=-1)


def binned(scan: Scan, factor: int) -> Scan:
    """Average each square's live pixels. One masked reading masks its square in that view."""
    require_binning(factor, scan.shape[2])
    if factor == 1:
        return scan
    flat, dark, live = binned_frames(scan.flat, scan.dark, scan.dead, factor)
    center = scan._recorded.center
    return scan._replace(
        counts=_means(scan.counts, scan.mask, live, factor),
        flat=flat,
        dark=dark,
        dead=live == 0,
        mask=(_sums(scan.mask, factor) == live) & (live > 0),
        pixel_size=scan.pixel_size and scan.pixel_size * factor,
        cone=scan.cone and scan.cone._from_row((factor - 1) / 2, factor),
        _flaws=binned_flaws(scan._flaws, factor),
        _series=scan._series and binned_series(scan._series, scan.dead, factor),
        _recorded=scan._recorded._replace(center=center and to_binned(center, factor)),
    )
