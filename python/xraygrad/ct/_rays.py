"""The geometry of a scan. The unit of length is a voxel, which is a pixel's width at the axis."""

import math
from typing import Any, NamedTuple

import numpy as np

import xraygrad as xg
from xraygrad.ct._io.scan_file import ScanFile
from xraygrad.ct._preprocess.binning import binned_shape, to_binned
from xraygrad.ct._scan import Floats, Indices, Scan

_SAMPLE_ROWS = 16
#: From this size of slice and this many views, the Fourier model is the faster by far.
_FOURIER_SIZE, _FOURIER_VIEWS = 320, 160


class ScanRays(NamedTuple):
    """A parallel beam, or a cone whose detector is scaled back to the axis."""

    angles: Floats
    rows: int
    columns: int
    center: float
    #: The distance from the source to the axis.
    distance: float = math.inf
    #: The row in a cone's source's plane, or a parallel beam's middle row. A tilted axis crosses
    #: this row at the column ``center``.
    center_row: float = 0.0

    @classmethod
    def of(cls, scan: Scan | ScanFile, rows: range | None = None, factor: int = 1) -> "ScanRays":
        """Describe all of a scan's rows or some, after binning, with the axis in the middle."""
        views, all_rows, columns = scan.shape
        rows = rows or range(all_rows)
        _, height, columns = binned_shape((views, len(rows), columns), factor)
        rays = cls(scan.angles, height, columns, to_binned((scan.shape[2] - 1) / 2, factor))
        if scan.cone is None or scan.pixel_size is None:
            return rays._replace(center_row=to_binned((all_rows - 1) / 2 - rows.start, factor))
        row = scan.cone._from_row(rows.start + (factor - 1) / 2, factor).center_row
        distance = scan.cone.source_to_detector / scan.pixel_size / factor
        return rays._replace(distance=distance, center_row=row or 0.0)

    @property
    def is_cone(self) -> bool:
        return self.distance < math.inf

    @property
    def fan_angles(self) -> Floats:
        """The angle in radians between each column's ray and the ray through the axis."""
        return np.arctan((np.arange(self.columns) - self.center) / self.distance)

    def arc(self) -> tuple[Floats, float]:
        """Return each view's angle from the start of the scanned arc, and the unscanned gap."""
        order = np.sort(self.angles % (2 * np.pi))
        gaps = np.diff(order, prepend=order[-1] - 2 * np.pi)
        return (self.angles % (2 * np.pi) - order[np.argmax(gaps)]) % (2 * np.pi), gaps.max()

    @property
    def is_whole_turn(self) -> bool:
        return bool(self.arc()[1] <= max(4 * np.pi / len(self.angles), np.radians(5)))

    @property
    def step(self) -> float:
        """The mean angle between neighbouring views."""
        return float(np.ptp(self.angles)) / max(len(self.angles) - 1, 1)

    @property
    def offset(self) -> float:
        """How far the axis lies to the right of the detector's middle."""
        return self.center - (self.columns - 1) / 2

    @property
    def reach(self) -> float:
        """The distance from the axis to the farther side of the detector."""
        return self.columns / 2 + abs(self.offset)

    def axis_columns(self, rows: Indices, tilt: float) -> Floats:
        """Return where the axis crosses these rows, if it leans by an angle in radians."""
        return self.center + math.tan(tilt) * (rows - self.center_row)

    def central_row(self, factor: int) -> "ScanRays":
        """Return the fan or parallel beam in the source's plane, with its columns binned."""
        center, distance = to_binned(self.center, factor), self.distance / factor
        return ScanRays(self.angles, 1, self.columns // factor, center, distance)

    def extra_slices(self, size: int) -> tuple[int, int]:
        """Return how many slices a cone's rays cross below its first row, and above its last."""
        spread = min(size / 2 / self.distance, 1)
        below, above = (abs(row - self.center_row) * spread for row in (0, self.rows - 1))
        return math.ceil(below), math.ceil(above)

    def volume_shape(self, size: int) -> tuple[int, int, int]:
        """Return the shape of all the slices that the rays cross."""
        return self.rows + sum(self.extra_slices(size)), size, size

    def sample_rows(self) -> Indices:
        """Choose a few rows: spread over a parallel beam, or next to a cone's central plane."""
        count = min(self.rows, _SAMPLE_ROWS)
        if not self.is_cone:
            return ((np.arange(count) + 0.5) * self.rows / count).astype(int)
        first = round(self.center_row - (count - 1) / 2)
        return np.arange(count) + min(max(first, 0), self.rows - count)

    def middle_height(self, size: int) -> float:
        """Return the height of the volume's middle above a cone's source."""
        below, above = self.extra_slices(size)
        return (self.rows - 1 + above - below) / 2 - self.center_row if self.is_cone else 0.0

    def band(self, first: int, end: int) -> "ScanRays":
        """Return the rays of some of the rows."""
        return self._replace(rows=end - first, center_row=self.center_row - first)

    def rows_that_see(self, start: int, stop: int, size: int) -> tuple[int, int]:
        """Return the first and the end of the rows whose rays cross some slices, in any view."""
        # A corner of the grid is magnified most when it is nearest the source.
        reach = min(size / math.sqrt(2) / self.distance, 0.99)
        shadows = [
            edge - (edge - self.center_row) * side * reach / (1 + side * reach)
            for edge in (start, stop - 1)
            for side in (-1, 1)
        ]
        return max(math.floor(min(shadows)), 0), min(math.ceil(max(shadows)) + 1, self.rows)

    def geometry(self, size: int, **fitted: Any) -> xg.ParallelBeam | xg.ConeBeam:
        """Make the geometry for slices of this size. Warp arrays may replace angles or center."""
        placing: dict[str, Any] = {"angles": self.angles, "center": self.center} | fitted
        if not self.is_cone:
            is_large = size >= _FOURIER_SIZE and len(self.angles) >= _FOURIER_VIEWS
            model = "fourier" if is_large and not fitted else "joseph"
            return xg.ParallelBeam(columns=self.columns, model=model, **placing)
        return xg.ConeBeam(
            rows=self.rows, columns=self.columns, center_row=self.center_row,
            source_to_axis=self.distance, source_to_detector=self.distance, **placing,
        )  # fmt: skip

    def centred_geometry(self, size: int) -> xg.ParallelBeam | xg.ConeBeam | xg.ConeVectors:
        """Make the geometry whose origin is the middle of the slices that the rays cross."""
        geometry = self.geometry(size)
        if not (isinstance(geometry, xg.ConeBeam) and (height := self.middle_height(size))):
            return geometry
        vectors = geometry.to_vectors()
        vectors[:, [2, 5]] -= height  # the z of the source, and of the detector
        return xg.ConeVectors(vectors, self.rows, self.columns)
