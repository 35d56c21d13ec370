"""Where a scan's rays run, with lengths in pixels at the axis, which are also the voxels."""

import math
from typing import Any, NamedTuple

import numpy as np

import xraygrad as xg
from xraygrad.ct._io.scan_file import ScanFile
from xraygrad.ct._preprocess.binning import binned_shape, to_binned
from xraygrad.ct._scan import Floats, Indices, Scan

_SAMPLE_ROWS = 16


class ScanRays(NamedTuple):
    """A parallel beam, or a cone whose detector is scaled back to the axis."""

    angles: Floats
    rows: int
    columns: int
    center: float
    #: The distance from the source to the axis.
    distance: float = math.inf
    center_row: float = 0.0

    @classmethod
    def of(cls, scan: Scan | ScanFile, rows: range | None = None, factor: int = 1) -> "ScanRays":
        """Those of all a scan's rows or some, once binned, with the axis in the middle."""
        views, height, columns = scan.shape
        rows = rows or range(height)
        _, height, columns = binned_shape((views, len(rows), columns), factor)
        rays = cls(scan.angles, height, columns, to_binned((scan.shape[2] - 1) / 2, factor))
        if scan.cone is None or scan.pixel_size is None:
            return rays
        row = scan.cone._from_row(rows.start + (factor - 1) / 2, factor).center_row
        distance = scan.cone.source_to_detector / scan.pixel_size / factor
        return rays._replace(distance=distance, center_row=row or 0.0)

    @property
    def is_cone(self) -> bool:
        return self.distance < math.inf

    @property
    def fan_angles(self) -> Floats:
        """Each column's angle to the ray through the axis."""
        return np.arctan((np.arange(self.columns) - self.center) / self.distance)

    def arc(self) -> tuple[Floats, float]:
        """Each view's angle from the end of the widest gap between them, and that gap."""
        order = np.sort(self.angles % (2 * np.pi))
        gaps = np.diff(order, prepend=order[-1] - 2 * np.pi)
        return (self.angles % (2 * np.pi) - order[np.argmax(gaps)]) % (2 * np.pi), gaps.max()

    def central_row(self, factor: int) -> "ScanRays":
        """One row in the source's plane, with its columns binned."""
        center, distance = to_binned(self.center, factor), self.distance / factor
        return ScanRays(self.angles, 1, self.columns // factor, center, distance)

    def heights(self, size: int) -> tuple[float, int, slice]:
        """The slices that the rays cross: the first's height, their number, and those level with
        the rows."""
        low, high = -self.center_row, self.rows - 1 - self.center_row
        spread = min(size / 2 / self.distance, 1)
        below, above = (math.ceil(abs(z) * spread) for z in (low, high))
        return low - below, below + self.rows + above, slice(below, below + self.rows)

    def sample_rows(self) -> Indices:
        """Rows that stand for the scan: spread over it, or in a cone next to the source's plane."""
        count = min(self.rows, _SAMPLE_ROWS)
        if not self.is_cone:
            return ((np.arange(count) + 0.5) * self.rows / count).astype(int)
        first = round(self.center_row - (count - 1) / 2)
        return np.arange(count) + min(max(first, 0), self.rows - count)

    def pose(self, size: int) -> list[float] | None:
        """The shift that puts those slices at their height, if there is one."""
        bottom, slices, _ = self.heights(size)
        middle = bottom + (slices - 1) / 2
        return [0, 0, 0, 0, 0, middle] if self.is_cone and middle else None

    def geometry(self, **fitted: Any) -> xg.ParallelBeam | xg.ConeBeam:
        """With arrays in place of the ``angles`` or the ``center``, if they are given."""
        placing: dict[str, Any] = {"angles": self.angles, "center": self.center} | fitted
        if not self.is_cone:
            return xg.ParallelBeam(columns=self.columns, **placing)
        return xg.ConeBeam(
            rows=self.rows, columns=self.columns, center_row=self.center_row,
            source_to_axis=self.distance, source_to_detector=self.distance, **placing,
        )  # fmt: skip
