"""The frame in a PNG file."""

from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from xraygrad.ct._io.formats.frames import Frames, decoding
from xraygrad.ct._scan import Indices, ScanError

#: The type of each of Pillow's grey modes.
_GREY = {"L": np.uint8, "I;16": np.uint16}


def is_png(path: Path) -> bool:
    return path.suffix.lower() == ".png" and not path.name.startswith(".")


def open_png(path: Path) -> Any:
    """Read a file's header. Its pixels are decoded when they are asked for."""
    from PIL import Image

    with decoding(f"{path.name} "):
        return Image.open(path, formats=["PNG"])


def is_colour(path: Path) -> bool:
    """Return whether a file is in colour, as plots and previews are. A damaged one is not."""
    try:
        with open_png(path) as image:
            return image.mode not in _GREY
    except ScanError:
        return False


class Png(Frames):
    """One grey frame of 8 or 16 bits."""

    def __init__(self, path: Path) -> None:
        with open_png(path) as image:
            mode, (columns, rows) = image.mode, image.size
        if mode not in _GREY:
            raise ScanError(f"{path.name} is a colour image, not a detector's readings")
        super().__init__(path.name, (1, rows, columns), _GREY[mode], band=rows)
        self._path = path.resolve()
        self.files = {self._path}

    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None:
        import imagecodecs  # Pillow does not verify the checksums of the pixels

        out[:] = np.atleast_3d(imagecodecs.png_decode(self._path.read_bytes()))[rows, :, 0]
