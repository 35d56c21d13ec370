"""Frames that are another stack's, read in another way."""

from typing import Any

import numpy as np
import numpy.typing as npt

from xraygrad.ct._io.formats.frames import Frames
from xraygrad.ct._scan import Indices

_PIXELS_AT_ONCE = 2**24


class Transposed(Frames):
    """Frames whose rows are the stored columns."""

    def __init__(self, stored: Frames) -> None:
        count, rows, columns = stored.shape
        super().__init__(stored.name, (count, columns, rows), stored.dtype, band=columns)
        self._stored, self.files = stored, stored.files

    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None:
        _, height, width = self._stored.shape
        step = max(_PIXELS_AT_ONCE // (height * width), 1)
        for start in range(0, len(frames), step):
            whole = self._stored.pick(frames[start : start + step]).read(np.arange(height))
            out[start : start + step] = whole[:, :, rows].transpose(0, 2, 1)


class Unsigned(Frames):
    """Frames of uint16 that were stored as int16."""

    def __init__(self, stored: Frames) -> None:
        super().__init__(stored.name, stored.shape, np.uint16, stored.band)
        self._stored, self.files = stored, stored.files

    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None:
        out[:] = self._stored.pick(frames).read(rows).view(np.uint16)
