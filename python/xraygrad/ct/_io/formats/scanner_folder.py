"""A laboratory scanner's folder: a TIFF for each view, and a header that describes the cone."""

import os
import re
from pathlib import Path
from types import ModuleType

import numpy as np
import numpy.typing as npt

from xraygrad._util.files import PathLike
from xraygrad.ct._io.formats import nikon, skyscan, waygate
from xraygrad.ct._io.formats.angle_list import lists_angles, read_angles
from xraygrad.ct._io.formats.file_names import KINDS, in_order
from xraygrad.ct._io.formats.frames import Frames, Uniform
from xraygrad.ct._io.formats.header import Acquisition, Header
from xraygrad.ct._io.formats.reader import Missing
from xraygrad.ct._io.formats.tiff_folder import NoImages, TiffScan, angle_lists, is_tiff
from xraygrad.ct._io.formats.units import angle_range, radians
from xraygrad.ct._recorded import Recorded
from xraygrad.ct._scan import Floats, ScanError

#: The angles as the caller gives them: a file, a range or an array.
GivenAngles = PathLike | npt.ArrayLike | None
_VENDORS: dict[str, ModuleType] = {
    suffix: vendor for vendor in (nikon, skyscan, waygate) for suffix in vendor.SUFFIXES
}
#: An axis further than this share of the detector's width from its middle was moved on purpose.
_HALF_ACQUISITION = 0.1


def find_headers(path: Path) -> list[Header]:
    """Return the scanners' headers in a folder, shortest name first, or the one that a file is."""
    files = sorted(path.iterdir(), key=lambda p: (len(p.name), p)) if path.is_dir() else [path]
    named = (p for p in files if p.suffix.lower() in _VENDORS and not p.name.startswith("."))
    headers = (Header(p) for p in named if p.is_file() and os.access(p, os.R_OK))
    return [header for header in headers if _vendor(header).recognises(header)]


def _vendor(header: Header) -> ModuleType:
    return _VENDORS[header.path.suffix.lower()]


def _fit(angles: GivenAngles, views: Frames, degrees: Floats) -> bool:
    """Return whether the caller's angles are meant for the header's views, and not for more."""
    count = views.shape[0]
    if not isinstance(angles, str | os.PathLike):
        return angles is None or np.size(angles) == count
    if (even := angle_range(str(angles), count)) is None:
        return lists_angles(Path(angles), views)
    span = np.ptp(degrees)
    return bool(abs(np.degrees(np.ptp(even)) - span) < span / count / 2)  # within half a step


class ScannerFolder(TiffScan):
    """Reads the views that a header describes. The scanner has already corrected them."""

    def __init__(self, path: Path, headers: list[Header], angles: GivenAngles) -> None:
        scans: list[Acquisition] = [_vendor(header).describe(header) for header in headers]
        self._scan, self._header = scan, header = scans[0], headers[0].path
        if len({each.prefix for each in scans}) > 1:
            raise ScanError(
                "this folder holds several scans, or the parts of one, which are not stitched: "
                f"give the header of one, among {', '.join(each.path.name for each in headers)}"
            )
        if scan.parts > 1 and path.is_dir():
            raise ScanError(
                f"{header.name} describes one of {scan.parts} parts of a tall scan, which are not "
                "stitched: give that file as the scan, to reconstruct its part alone"
            )
        if scan.source_to_detector < scan.source_to_axis:
            raise ScanError(f"{header.name} puts the detector nearer to the source than the axis")
        try:
            super().__init__(header.parent)
        except NoImages:
            raise NoImages(self._no_views) from None
        self.format = f"{_vendor(headers[0]).NAME}, {header.name}"
        self.files |= {header, *([scan.angle_table] if scan.angle_table else [])}
        self.notes += scan.notes
        if scan.parts > 1:
            self.notes.append(f"this is one of {scan.parts} parts of a tall scan")
        lists = angle_lists(header.parent, header.stem)
        self._list = lists[0] if len(lists) == 1 else None
        self._choose_views(self._list if angles is None else angles)

    @property
    def _no_views(self) -> str:
        return f"{self._header.name} has no views beside it named like {self._scan.prefix}0001.tif"

    def _numbered_files(self) -> list[Path]:
        """Return the files named as the header says, or the only series if they were renamed."""
        name = re.compile(rf"{re.escape(self._scan.prefix)}\d+", re.IGNORECASE)
        files = (path for paths in self._series.values() for path in paths if is_tiff(path))
        if not (named := [p for p in files if name.fullmatch(p.with_suffix("").as_posix())]):
            if len(self._kinds["views"]) > 1:
                raise ScanError(self._no_views)
            self.notes.append(f"{self._no_views}, so the only series is read")
            return self._only_series(set())
        if self._scan.white_level > 0:  # any flats and darks here have been applied already
            self._kinds |= {kind: {} for kind in KINDS}
        return in_order(named)

    def _choose_views(self, angles: GivenAngles) -> None:
        self._order, degrees = self._numbered_files(), self._scan.degrees
        self.counts = self._join([self._order], views=True)
        (found, *frame), views = self.counts.shape, len(degrees)
        if tuple(frame) != self._scan.frame:
            raise ScanError(
                f"{self._header.name} describes frames of shape {self._scan.frame}, but "
                f"{self.counts.name} have {tuple(frame)}: if these are its views, correct it, or "
                "give --angles, --flat and the cone's geometry"
            )
        if angles is None and not views - self._scan.optional_views <= found <= views + 1:
            raise ScanError(
                f"{self._header.name} describes {views} views, but {self.counts.name} are {found}: "
                "list their angles in a file for --angles"
            )
        if angles is None:
            self.require_even_steps()
        if found == views + 1:  # scanners end with a view that checks for motion
            without = self.counts.pick(np.arange(views), f"{self.counts.name}, except the last")
            if _fit(angles, without, degrees):
                self.notes.append("the last view closes the scan, and is left out")
                self.counts = without

    def leave_out(self, files: set[Path]) -> None:
        """The header has chosen the views."""

    def as_field(self, kind: str) -> Frames:
        return TiffScan(self._folder).as_field(kind)

    def field(self, kind: str) -> Frames:
        level = self._scan.white_level
        if self._kinds[kind]:
            return super().field(kind)
        if level <= 0:
            raise Missing(f"{self._header.name} gives no {kind} level for its views")
        return Uniform(level if kind == "flat" else 0, self._scan.frame)

    def angles(self) -> Floats:
        source = self._list or self._scan.angle_table
        if source:
            self.notes.append(f"the angles are from {source.name}")
        if self._list:
            return read_angles(self._list, self)
        degrees = self._scan.degrees[: self.counts.shape[0]]
        return radians(degrees + 0.0, "degrees", self._header.name, self.notes)  # no -0°

    def distances(self) -> tuple[float, float]:
        return self._scan.source_to_axis, self._scan.source_to_detector

    def pitch(self, magnification: float) -> float:
        return self._scan.pitch

    def pixel_size(self) -> float:
        return self._scan.pitch * self._scan.source_to_axis / self._scan.source_to_detector

    def recorded(self) -> Recorded:
        center, columns = self._scan.center, self._scan.frame[1]
        moved = center is not None and abs(center - (columns - 1) / 2) > _HALF_ACQUISITION * columns
        half = moved and bool(np.ptp(self._scan.degrees) >= 300)
        return (
            super()
            .recorded()
            ._replace(center=center, center_row=self._scan.center_row, half_acquisition=half)
        )
