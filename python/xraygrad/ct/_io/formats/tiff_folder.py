"""Scans made of TIFF or PNG files, which are told apart and put in order by their names."""

import bisect
import glob
import os
import re
from collections.abc import Callable, Iterable
from itertools import chain, takewhile
from pathlib import Path

import numpy as np

from xraygrad.ct._io.formats import file_names, png, tiff
from xraygrad.ct._io.formats.angle_list import read_angles
from xraygrad.ct._io.formats.file_names import KINDS, Series, classify, group
from xraygrad.ct._io.formats.frames import Frames, Joined, Rows
from xraygrad.ct._io.formats.reader import Missing, ScanReader
from xraygrad.ct._recorded import Recorded
from xraygrad.ct._scan import Floats, ScanError

_ANGLE_LIST = re.compile(r"(.*(angle|theta).*\.(txt|csv|tsv|dat)|.*\.(raw)?tlt)", re.IGNORECASE)


class NoImages(ScanError):
    """A folder holds no images that could be a detector's frames."""


def is_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff", ".btf") and not path.name.startswith(".")


def angle_lists(folder: Path, sample: str = "") -> list[Path]:
    """Return the files named like a list of angles, apart from a sample's name such as triangle."""
    files = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in files if _ANGLE_LIST.fullmatch(path.name.removeprefix(sample)))


def _listed(folder: Path) -> tuple[Series, Series]:
    """List the TIFFs and PNGs in a folder and its subfolders, but for results and colour plots."""
    below = (path for path in folder.iterdir() if path.is_dir() and path.name[0] != ".")
    found = [path.relative_to(folder) for home in (folder, *below) for path in home.glob("*")]
    tiffs, pngs = group(filter(is_tiff, found)), group(filter(png.is_png, found))
    return (
        {
            name: paths
            for name, paths in tiffs.items()
            if not tiff.is_reconstruction(folder / paths[0])
        },
        {name: paths for name, paths in pngs.items() if not png.is_colour(folder / paths[0])},
    )


def _whole_folder(folder: Path) -> Series:
    """List a folder's frames. Its PNGs are previews, unless its TIFFs are a few flats and darks."""
    tiffs, pngs = _listed(folder)
    views = classify(pngs | tiffs)["views"]
    outnumbered = sum(map(len, views.values())) > sum(map(len, tiffs.values()))
    series = pngs | tiffs if not tiffs or (outnumbered and not views.keys() & tiffs) else tiffs
    if not series:
        raise NoImages("this is a folder, but it holds no TIFF files or grey PNGs of projections")
    return series


def _matches(pattern: Path) -> list[Path]:
    """Expand a pattern. Square brackets stand for themselves where a name really has them."""
    root = next(parent for parent in (*pattern.parents, Path()) if parent.is_dir())
    rest = str(pattern.relative_to(root))
    literal = glob.glob(rest.replace("[", "[[]"), root_dir=root)
    found = [root / name for name in literal or glob.glob(rest, root_dir=root)]
    if images := list(filter(is_tiff, found)) or list(filter(png.is_png, found)):
        return images
    raise ScanError("no such file, and no TIFF file matches it as a pattern, nor any PNG")


def _likeness(paths: Iterable[Path]) -> Callable[[Path], int]:
    """Make a function that counts the leading characters that a name shares with any of these."""
    names = sorted(path.as_posix() for path in paths)

    def likeness(path: Path) -> int:
        at = bisect.bisect(names, name := path.as_posix())
        nearest = names[max(at - 1, 0) : at + 1]
        shared = (sum(takewhile(bool, map(str.__eq__, name, other))) for other in nearest)
        return max((length for length in shared if length > 2), default=0)

    return likeness


def _around(folder: Path, own: set[Path]) -> dict[str, Series]:
    """Return the views that the caller chose by name, and the flats and darks beside them."""
    tiffs, pngs = _listed(folder)
    beside = chain(*tiffs.values(), *(pngs.values() if any(map(png.is_png, own)) else ()))
    kinds, views = classify(group(own.union(beside))), group(own)
    if len(views) > 1:  # a loose pattern may have caught the flats and darks too
        views = {name: views[name] for name in views if name in kinds["views"]} or views
    others = set(chain(*kinds["views"].values())) - own
    ours, theirs = _likeness(chain(*views.values())), _likeness(others)
    for kind in KINDS:  # leave out flats and darks that are named after another scan
        found = (paths for name, paths in kinds[kind].items() if name not in views)
        kinds[kind] = group(path for path in chain(*found) if ours(path) >= theirs(path))
    return kinds | {"views": views}


def _summary(series: Series) -> str:
    return ", ".join(f"{paths[0]} ({len(paths)})" for paths in series.values()) or "none"


class TiffScan(ScanReader):
    """Reads a folder, a stack or a pattern. Flats, darks and angles are sought beside the views."""

    format = "TIFF"

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._flat_positions: tuple[int, ...] | None = None
        #: Every series, if the caller named a folder and not the views themselves.
        self._series: Series = {}
        if path.is_dir():
            self._folder, self._series = path, _whole_folder(path)
            self._kinds = classify(self._series)
        else:
            chosen = [p.absolute() for p in ([path] if path.exists() else _matches(path))]
            self._folder = Path(os.path.commonpath([p.parent for p in chosen]))
            self._kinds = _around(self._folder, {p.relative_to(self._folder) for p in chosen})

    def _only_series(self, files: set[Path]) -> list[Path]:
        """Return the one series of views that is left without these files."""
        if not self._kinds["views"]:
            self._kinds = classify(self._series, file_names.misnamed_views(self._series))
        rest = {
            name: kept
            for name, paths in self._kinds["views"].items()
            if (kept := [p for p in paths if (self._folder / p).resolve() not in files])
        }
        if not self._kinds["views"]:
            raise ScanError(
                f"every series of files is named like flats or darks: {_summary(self._series)}. "
                "Name the projections with a quoted pattern, such as 'scan/proj_*.tif'"
            )
        if len(rest) != 1:
            raise ScanError(
                f"cannot tell which series of files holds the projections, among: {_summary(rest)}"
                ". Name them with a quoted pattern, such as 'scan/proj_*.tif', or the others with "
                "--flat and --dark"
            )
        return next(iter(rest.values()))

    def leave_out(self, files: set[Path]) -> None:
        self._order = self._only_series(files)
        self.counts = self._join([self._order], views=True)
        if self.format == "TIFF" and png.is_png(self._order[0]):
            self.format = "PNG"
        if self.counts.shape[0] == 1:
            self.notes.append(f"{self.counts.name} is one image, so each of its rows is a view")
            self.counts = Rows(self.counts)

    def _join(self, series: Iterable[list[Path]], views: bool = False) -> Joined:
        names, parts = [], []
        for paths in series:
            names.append(f"{paths[0]} to {paths[-1].name}" if len(paths) > 1 else str(paths[0]))
            for path in (self._folder / path for path in paths):
                parts.append(png.Png(path) if png.is_png(path) else tiff.read_header(path, views))
        return Joined(parts, ", ".join(names))

    def as_field(self, kind: str) -> Frames:
        if not (series := (self._series and self._kinds[kind]) or self._kinds["views"]):
            raise ScanError(f"no file in this folder has '{kind}' in its name")
        return self._join(series.values())

    def field(self, kind: str) -> Frames:
        if not self._kinds[kind]:
            image = "PNG" if png.is_png(self._order[0]) else "TIFF"
            raise Missing(f"no {image} file beside the projections has '{kind}' in its name")
        field, views = self._join(self._kinds[kind].values()), self.counts.shape[0]
        if isinstance(self.counts, Rows):
            if field.shape[1] == views:
                raise ScanError(
                    f"{self.counts.name} has the shape of {field.name}, so it seems to be one view:"
                    f" name all the views with a quoted pattern, or for a sinogram give --{kind}"
                )
            return self.adapt(field)
        if kind == "flat":
            paths = chain(*self._kinds[kind].values())
            after = [file_names.taken_after(path, self._order[0]) for path in paths]
            if set(after) == {False, True}:
                self._flat_positions = tuple(views if after[k] else 0 for k in field.owners())
        return field

    def adapt(self, field: Frames) -> Frames:
        """Take each row of a sinogram's flat or dark image as one exposure."""
        _, rows, columns = field.shape
        if not isinstance(self.counts, Rows) or rows == 1 or columns != self.counts.shape[2]:
            return field
        self.notes.append(f"the {rows} rows of {field.name} are taken as exposures of one row")
        return Rows(field)

    def angles(self) -> Floats:
        homes = {self._folder, (self._folder / self._order[0]).parent}
        lists = sorted(chain(*map(angle_lists, homes)))
        if len(lists) != 1:
            names = " and ".join(path.name for path in lists)
            raise Missing(
                f"{names} may each list the angles" if lists else f"{self.format}s hold no angles"
            )
        self.notes.append(f"the angles are from {lists[0].name}")
        return read_angles(lists[0], self)

    def pixel_size(self) -> float | None:
        first = self._order[0]
        if size := None if png.is_png(first) else tiff.pixel_size(self._folder / first):
            self.notes.append(f"the pixel size is from {first}")
        return size

    def recorded(self) -> Recorded:
        return Recorded(flat_positions=self._flat_positions)

    def require_even_steps(self) -> None:
        if len(self._order) < 3:
            return
        numbers = file_names.numbering(self._order)
        steps = np.diff(numbers[:, np.argmax(np.ptp(numbers, axis=0) > 0)])
        usual = np.median(steps)
        if (odd := np.flatnonzero((np.abs(steps - usual) > usual / 2) | (steps == 0))).size:
            before, after = self._order[odd[0] : odd[0] + 2]
            raise ScanError(
                f"the files' numbers do not run evenly from {before} to {after}, so a range would "
                "give wrong angles: list them in a file for --angles"
            )
