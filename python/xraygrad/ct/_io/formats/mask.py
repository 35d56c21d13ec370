"""An image that marks a detector's bad pixels."""

from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from xraygrad.ct._io.formats.frames import decoding
from xraygrad.ct._io.formats.png import open_png
from xraygrad.ct._scan import Bools, ScanError

_MOST_BYTES = 2**30


def _painted(channels: npt.NDArray[Any]) -> Bools:
    """Find the pixels that are neither black nor transparent. The last axis holds the channels."""
    if channels.shape[-1] not in (2, 4):
        return np.any(channels != 0, axis=-1)
    visible = channels[..., -1] != 0
    painted = np.any(channels[..., :-1] != 0, axis=-1) & visible
    if visible.any() and not visible.all() and not painted.any():
        raise ScanError("it is black on a transparent ground: save it in grey, white where bad")
    return painted


def _tiff(path: Path) -> npt.NDArray[Any]:
    from xraygrad.ct._io.formats.tiff import open_tiff

    with open_tiff(path) as file:
        if file.series[0].nbytes > _MOST_BYTES:
            raise ScanError(f"it claims shape {file.series[0].shape}, which no detector has")
        values, axes = file.series[0].asarray(), file.series[0].axes
        if len(file.series) > 1:
            raise ScanError(f"it holds {len(file.series)} images, not one")

    return _painted(np.moveaxis(values, axes.index("S"), -1)) if "S" in axes else values


def _png(path: Path) -> npt.NDArray[Any]:
    import imagecodecs  # Pillow keeps only the upper 8 bits of a colour

    painted = _painted(np.atleast_3d(imagecodecs.png_decode(path.read_bytes())))
    with open_png(path) as image:
        # Some programs mean the stored numbers, and others the colours that they stand for.
        if image.mode == "P" and not np.array_equal(np.asarray(image) != 0, painted):
            raise ScanError(
                "its palette leaves open which pixels are 0: save it in grey, white where bad"
            )
    return painted


def _npy(path: Path) -> npt.NDArray[Any]:
    return np.lib.format.open_memmap(path, "r")


_READERS = {".tif": _tiff, ".tiff": _tiff, ".png": _png, ".npy": _npy}


def read_mask(path: Path) -> Bools:
    """Read one image, and return where it is not zero. NaN is not zero."""
    if not path.is_file():
        raise ScanError("no such file")
    if path.suffix.lower() not in _READERS:
        raise ScanError("a mask is a TIFF, PNG or .npy file")
    with decoding():
        values = _READERS[path.suffix.lower()](path)
    if values.dtype.kind not in "buif":
        raise ScanError(f"it must hold real numbers, not {values.dtype}")
    if not values.size or values.ndim == 0 or any(length > 1 for length in values.shape[:-2]):
        raise ScanError(f"it has shape {values.shape}, but a mask is one frame, (rows, columns)")
    bad = np.array(values != 0).reshape(-1, values.shape[-1])
    if bad.all():
        raise ScanError("it marks every pixel as bad: good pixels must be 0, or black")
    return bad
