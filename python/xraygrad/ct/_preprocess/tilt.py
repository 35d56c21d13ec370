"""Finding the axis's tilt, from the line about which a mean of opposite views is symmetric."""

import math
from typing import Any, NamedTuple

import numpy as np

from xraygrad.ct._preprocess.binning import from_binned, to_binned
from xraygrad.ct._preprocess.overview import Overview
from xraygrad.ct._rays import ScanRays
from xraygrad.ct._scan import Floats

#: A larger tilt is not looked for, in radians.
MOST_TILT = math.radians(5)
#: A tilt is ignored if it moves the first and last rows by less than this many pixels.
_LEAST_MOVE = 0.2
#: It is also ignored unless it is this many times its standard error.
_SIGNIFICANT = 4
_MOST_STEPS = 6
#: In an image that is blurred by more pixels than this, a tilt looks like an uneven beam.
_SHARP_BLUR = 2
#: The standard error comes from how so many bands of rows disagree.
_BANDS = 8


class _Line(NamedTuple):
    """A line through the image, and how near the image is to being symmetric about it."""

    #: Its column on the image's middle row.
    center: float
    tilt: float
    #: The mean squared difference between the image and its mirror image.
    asymmetry: float = math.inf
    #: The standard error of the tilt.
    error: float = math.inf


class _Mirror:
    """Compares an image, blurred by so many pixels, with its mirror images."""

    def __init__(self, image: Floats, blur: int) -> None:
        from scipy.ndimage import gaussian_filter, spline_filter

        self._blur, self._splines = blur, spline_filter(gaussian_filter(image, blur))
        down, right = (side // (2 * blur) for side in image.shape)
        self._along, self._across = blur * np.mgrid[-down : down + 1, -right : right + 1]

    def _upright(self, line: _Line) -> Floats:
        """Sample the image along and across a line. Near its border, the blur is not symmetric."""
        from scipy.ndimage import map_coordinates

        sin, cos, (height, width) = math.sin(line.tilt), math.cos(line.tilt), self._splines.shape
        rows = (height - 1) / 2 + self._along * cos - self._across * sin
        columns = line.center + self._along * sin + self._across * cos
        margin = np.min([rows, columns, height - 1 - rows, width - 1 - columns], axis=0)
        values = map_coordinates(self._splines, (rows, columns), prefilter=False)
        return np.where(margin >= self._blur, values, np.nan)

    def improved(self, line: _Line) -> _Line:
        """Measure a line's asymmetry, and move it by one Gauss-Newton step."""
        upright, along, across = self._upright(line), self._along, self._across
        per_along, per_across = np.gradient(upright, self._blur)
        terms: list[Any] = [upright, per_across, along * per_across - across * per_along]
        if self._blur <= _SHARP_BLUR:
            # An uneven beam adds a smooth asymmetry, which is fitted too.
            u, v = across / across.max(), along / along.max()
            terms += [u, u * v, u * v**2, u**3]
        half = upright.shape[1] // 2
        odd = np.array([term[:, :half] - term[:, :half:-1] for term in terms])
        if np.sum(known := np.isfinite(odd).all(axis=0)) < 4 * _BANDS:
            return _Line(line.center, line.tilt)
        differences, derivatives, smooth = odd[0, known], odd[1:, known], odd[3:, known]
        differences -= np.linalg.pinv(smooth @ smooth.T) @ (smooth @ differences) @ smooth
        # Cauchy weights discount what has no mirror image, such as a zinger or a dark corner.
        scale = 3 * np.quantile(np.abs(differences), 0.9) + 1e-30
        weighted = derivatives / (1 + (differences / scale) ** 2)
        inverse = np.linalg.pinv(weighted @ derivatives.T)
        center, tilt = line[:2] - inverse[:2] @ (weighted @ differences)
        bands = np.nonzero(known)[0] * _BANDS // len(known)
        from_bands = np.sum(np.bincount(bands, (inverse[1] @ weighted) * differences) ** 2)
        # The blur makes some 4π points share their noise.
        from_noise = 4 * np.pi * inverse[1, 1] * np.mean(np.minimum(differences**2, scale**2))
        return _Line(center, tilt, np.mean(differences**2), math.sqrt(max(from_bands, from_noise)))


def find_tilt(overview: Overview, rays: ScanRays) -> tuple[float, float] | None:
    """Return the tilt in radians and the centre, if the views show a tilt. A rough centre helps."""
    image = overview.symmetric
    if image is None or not (blurs := [b for b in (8, 4, 2, 1) if min(image.shape) >= 12 * b]):
        return None
    line = _Line(to_binned(rays.center, overview.factor), 0.0)
    for blur in blurs:
        mirror = _Mirror(image, blur)
        for _ in range(_MOST_STEPS):
            before, line = line, mirror.improved(line)
            move = abs(line.center - before.center) + abs(line.tilt - before.tilt) * len(image)
            if move < 0.02 * blur:
                break
    center, tilt, asymmetry, error = line
    is_clear = max(_SIGNIFICANT * error, 2 * _LEAST_MOVE / rays.rows) < abs(tilt) <= MOST_TILT
    if not is_clear or mirror.improved(_Line(center, 0.0)).asymmetry <= asymmetry:
        return None
    middle = from_binned((len(image) - 1) / 2, overview.factor)
    lean = math.tan(tilt) * (rays.center_row - middle)
    return float(tilt), float(from_binned(center, overview.factor) + lean)
