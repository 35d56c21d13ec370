"""The frames in one TIFF file."""

import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import numpy.typing as npt
import tifffile

from xraygrad.ct._io.formats.frames import (
    MAX_UNSTORED_BYTES,
    Frames,
    Raw,
    Stretch,
    damaged,
    decoding,
    require_square,
)
from xraygrad.ct._io.formats.units import millimetres
from xraygrad.ct._scan import Indices, ScanError

#: A compression ratio that no real measurement reaches.
_MOST_COMPRESSION = 5000


def open_tiff(path: Path) -> Any:
    """Open one file. Left to itself, tifffile would open the siblings that its metadata name."""
    return tifffile.TiffFile(path, is_ome=False, is_mmstack=False)


class _Encoded(Frames):
    """Pages that must be decoded whole."""

    def __init__(self, path: Path, pages: list[int], shape: tuple[int, ...], dtype: Any) -> None:
        super().__init__(path.name, shape, dtype, band=shape[1])
        self._path, self._pages, self._per_page = path, pages, shape[0] // len(pages)
        self.files = {path}

    def _fill(self, out: npt.NDArray[Any], frames: Indices, rows: Indices) -> None:
        owners, within = np.divmod(frames, self._per_page)
        with open_tiff(self._path) as file:
            for k in np.unique(owners):
                page = file.pages[self._pages[k]].asarray().reshape(-1, *self._frame)
                out[owners == k] = page[within[owners == k, None], rows]


def _declared(file: Any, first: Any) -> tuple[int, tuple[int, ...]]:
    """Return the number and shape of the frames that the file's description declares."""
    frame = first.imagelength, first.imagewidth
    if file.is_imagej:
        return int(file.imagej_metadata.get("images", 1)), frame
    if first.shaped_description:
        shape = tifffile.tifffile.shaped_description_metadata(first.shaped_description)["shape"]
        if len(shape) == 3 and first.samplesperpixel == 1 and shape[2] == frame[1]:
            return shape[0], tuple(shape[1:])
    return 1, frame


def _pages(file: Any, size: int, views: bool) -> list[Any]:
    """Return the full-size pages, after checking that all are complete and alike."""
    pages = [page for page in file.pages if not page.is_reduced]
    file.filehandle.seek(file.pages.next_page_offset)
    if not pages or any(file.filehandle.read(file.tiff.offsetsize)):
        raise ScanError(f"is truncated or damaged after {len(pages)} pages")
    for page in pages:
        interleaved = page.planarconfig == tifffile.PLANARCONFIG.CONTIG
        grey = page.photometric <= tifffile.PHOTOMETRIC.MINISBLACK
        # Unless told otherwise, tifffile saves three or four flats as the planes of a colour image.
        if page.samplesperpixel > 1 and (interleaved or (views and not grey)):
            raise ScanError("is a colour image, not a detector's readings")
        if (page.shape, page.dtype) != (pages[0].shape, pages[0].dtype) or page.dtype is None:
            raise ScanError(
                f"has {page.dtype} {page.shape} in page {page.index}, "
                f"but {pages[0].dtype} {pages[0].shape} in the first"
            )
        stored = sum(page.databytecounts)
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
        claimed = page.size * page.bitspersample // 8
        decoded = max(stored * _MOST_COMPRESSION, MAX_UNSTORED_BYTES)
        most = stored if page.compression == 1 else decoded
        if max(ends, default=0) > size or claimed > most or not claimed:
            raise ScanError(
                f"claims shape {page.shape} in page {page.index}, but is {size} bytes long: "
                "it is truncated, or its header is damaged"
            )
    return pages


def _frames(path: Path, file: Any, views: bool) -> Frames:
    size = path.stat().st_size
    pages = _pages(file, size, views)
    first = pages[0]
    promised, frame = _declared(file, first)
    per_page, dtype = first.size // math.prod(frame), first.dtype.newbyteorder(file.byteorder)
    step, count = math.prod(frame) * dtype.itemsize, per_page * len(pages)
    plain = all(page.is_final for page in pages)
    if plain and len(pages) == 1 and first.dataoffsets[0] + promised * step <= size:
        per_page = count = max(promised, count)  # ImageJ describes only a large stack's first page
    if count < promised:
        raise ScanError(f"claims {promised} frames, but holds {count}: it is truncated or damaged")
    if not plain:
        return _Encoded(path, [page.index for page in pages], (count, *frame), dtype)
    offsets = [page.dataoffsets[0] + k * step for page in pages for k in range(per_page)]
    return Raw(path.name, Stretch(path, offsets, dtype), frame)


def read_header(path: Path, views: bool) -> Frames:
    """Locate the frames of a single image or a stack, which are views or else flats or darks."""
    try:
        with decoding(), open_tiff(path) as file:
            return _frames(path.resolve(), file, views)
    except ScanError as refusal:
        raise ScanError(f"{path.name} {str(refusal).removeprefix(f'{path.name} ')}") from None


def is_reconstruction(path: Path) -> bool:
    """Return whether xraygrad wrote a TIFF."""
    try:
        with decoding(), open_tiff(path) as file:
            return bool(file.pages[0].software == "xraygrad")
    except ScanError:
        return False


def _ome_pixel_size(description: str) -> float | None:
    try:
        pixels = ElementTree.fromstring(description).find(".//{*}Pixels")
        sizes = {} if pixels is None else pixels.attrib
        width, height = (
            millimetres(float(sizes.get(name, 0)), sizes.get(f"{name}Unit", "um"))
            for name in ("PhysicalSizeX", "PhysicalSizeY")
        )
    except (ElementTree.ParseError, ValueError) as failure:
        raise damaged(failure, "the OME metadata ") from None
    if width and height:
        require_square(width, height)
    return width


def pixel_size(path: Path) -> float | None:
    """Return ImageJ's or OME's pixel size in millimetres. A bare resolution is for printing."""
    with open_tiff(path) as file:
        unit = (file.imagej_metadata or {}).get("unit", "")
        page = file.pages[0]
        size = millimetres(1 / page.resolution[0], str(unit)) if page.resolution[0] else None
        return size or (_ome_pixel_size(page.description) if page.is_ome else None)
