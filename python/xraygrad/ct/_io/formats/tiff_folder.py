"""Scans made of TIFF files, which are told apart and put in order by their names."""

import bisect
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, takewhile
from pathlib import Path

import numpy as np

from xraygrad.ct._io.formats import tiff
from xraygrad.ct._io.formats.angle_list import read_angles
from xraygrad.ct._io.formats.frames import Frames, Joined, Rows
from xraygrad.ct._io.formats.reader import Missing, ScanReader
from xraygrad.ct._scan import Floats, ScanError

_NUMBER = re.compile(r"((?:(?<![^_ /])-)?\d+(?:\.\d+)?)")
_KINDS = {
    "dark": re.compile(r"dark(s|field|fields|current|end|hst)?|drk|df|dc|di"),
    "flat": re.compile(r"(flat|white|bright)(s|field|fields)?|ref(s|hst)?|openbeam|ob|ff|io|bak"),
}
_ANGLE_LIST = re.compile(r"(.*(angle|theta).*\.(txt|csv|tsv|dat)|.*\.(raw)?tlt)", re.IGNORECASE)


def is_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff", ".btf") and not path.name.startswith(".")


def _numbers(path: Path) -> list[float]:
    return [float(number) for number in _NUMBER.findall(path.as_posix())]


def _series(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Group files whose names differ only in their numbers, and sort them by those numbers."""
    series = defaultdict(list)
    for path in sorted(paths, key=lambda path: (_numbers(path), path)):
        series[_NUMBER.sub("*", path.with_suffix("").as_posix()).lower()].append(path)
    return dict(sorted(series.items()))


def _words(path: Path) -> list[str]:
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", path.with_suffix("").as_posix()).lower()
    return re.findall("[a-z]+", re.sub(r"open\W?_?beam|\bi0\b|(?<=_)i0(?!\d)", " openbeam ", name))


def _classify(series: dict[str, list[Path]]) -> dict[str, dict[str, list[Path]]]:
    """Sort series into views, flats and darks, ignoring words that all their names share."""
    words = {name: _words(paths[0]) for name, paths in series.items()}
    for shared in next(iter(words.values()), [])[:]:
        if all(shared in each for each in words.values()):
            for each in words.values():
                each.remove(shared)
    kinds: dict[str, dict[str, list[Path]]] = defaultdict(dict)
    for name, paths in series.items():
        named = (kind for kind, form in _KINDS.items() if any(map(form.fullmatch, words[name])))
        kinds[next(named, "views")][name] = paths
    return kinds


def _listed(folder: Path) -> dict[str, list[Path]]:
    """List the series in a folder and its subfolders, leaving out reconstructions."""
    below = (path for path in folder.iterdir() if path.is_dir() and path.name[0] != ".")
    found = (path for home in (folder, *below) for path in home.glob("*") if is_tiff(path))
    return {
        name: paths
        for name, paths in _series(path.relative_to(folder) for path in found).items()
        if not tiff.is_reconstruction(folder / paths[0])
    }


def _likeness(paths: Iterable[Path]) -> Callable[[Path], int]:
    """Make a function that counts the leading characters that a name shares with any of these."""
    names = sorted(path.as_posix() for path in paths)

    def likeness(path: Path) -> int:
        at = bisect.bisect(names, name := path.as_posix())
        nearest = names[max(at - 1, 0) : at + 1]
        shared = (sum(takewhile(bool, map(str.__eq__, name, other))) for other in nearest)
        return max((length for length in shared if length > 2), default=0)

    return likeness


class TiffScan(ScanReader):
    """Reads a folder, a stack or a pattern. Flats, darks and angles are sought beside the views."""

    format = "TIFF"

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._whole_folder = path.is_dir()
        if self._whole_folder:
            self._folder, self._kinds = path, _classify(_listed(path))
            views = self._kinds["views"]
        else:
            matched = [path] if path.exists() else map(Path, glob.glob(str(path)))
            if not (chosen := [p for p in matched if is_tiff(p) or p == path]):
                raise ScanError("no TIFF file matches this pattern")
            self._folder = Path(os.path.commonpath([p.absolute().parent for p in chosen]))
            own = {p.absolute().relative_to(self._folder) for p in chosen}
            beside = set(chain(*_listed(self._folder).values()))
            self._kinds = _classify(_series(own | beside))
            views = _series(own)
            if len(views) > 1:  # a loose pattern may have caught the flats and darks too
                projections = {name: views[name] for name in views if name in self._kinds["views"]}
                views = projections or views
            others = set(chain(*self._kinds["views"].values())) - own
            ours, theirs = _likeness(chain(*views.values())), _likeness(others)
            for kind in _KINDS:  # leave out flats and darks that are named after another scan
                found = (paths for name, paths in self._kinds[kind].items() if name not in views)
                self._kinds[kind] = _series(p for p in chain(*found) if ours(p) >= theirs(p))
        self._views = views
        if not views:
            raise ScanError("this is a folder, but it holds no TIFF files of projections")

    def leave_out(self, files: set[Path]) -> None:
        rest = {
            name: kept
            for name, paths in self._views.items()
            if (kept := [p for p in paths if (self._folder / p).resolve() not in files])
        }
        if len(rest) != 1:
            found = ", ".join(f"{paths[0]} ({len(paths)})" for paths in rest.values()) or "none"
            raise ScanError(
                f"cannot tell which series of files holds the projections, among: {found}. Name "
                "them with a quoted pattern, such as 'scan/proj_*.tif', or the others with --flat "
                "and --dark"
            )
        (self._order,) = rest.values()
        self.counts = self._join(rest)
        self._sinogram = self.counts.shape[0] == 1
        if self._sinogram:
            self.notes.append(f"{self.counts.name} is one image, so each of its rows is a view")
            self.counts = Rows(self.counts)

    def adapt(self, field: Frames) -> Frames:
        """Take each row of a sinogram's flat or dark image as one exposure."""
        _, rows, columns = field.shape
        if not self._sinogram or rows == 1 or columns != self.counts.shape[2]:
            return field
        self.notes.append(f"the {rows} rows of {field.name} are taken as exposures of one row")
        return Rows(field)

    def _join(self, series: dict[str, list[Path]]) -> Frames:
        names = (f"{s[0]} to {s[-1].name}" if len(s) > 1 else str(s[0]) for s in series.values())
        parts = [tiff.read_header(self._folder / p) for p in chain(*series.values())]
        return Joined(parts, ", ".join(names))

    def as_field(self, kind: str) -> Frames:
        return self._join((self._whole_folder and self._kinds[kind]) or self._views)

    def field(self, kind: str) -> Frames:
        if not self._kinds[kind]:
            raise Missing(f"no TIFF file beside the projections has '{kind}' in its name")
        return self.adapt(self._join(self._kinds[kind]))

    def angles(self) -> Floats:
        homes = {self._folder, (self._folder / self._order[0]).parent}
        files = (p for home in homes for p in home.iterdir() if not p.name.startswith("."))
        lists = sorted(path for path in files if _ANGLE_LIST.fullmatch(path.name))
        if len(lists) != 1:
            names = " and ".join(path.name for path in lists)
            raise Missing(f"{names} may each list the angles" if lists else "TIFFs hold no angles")
        self.notes.append(f"the angles are from {lists[0].name}")
        return read_angles(lists[0], self)

    def pixel_size(self) -> float | None:
        if size := tiff.pixel_size(self._folder / self._order[0]):
            self.notes.append(f"the pixel size is from {self._order[0]}")
        return size

    def require_even_steps(self) -> None:
        if len(self._order) < 3:
            return
        numbers = np.array([_numbers(path) for path in self._order])
        steps = np.diff(numbers[:, np.argmax(np.ptp(numbers, axis=0) > 0)])
        usual = np.median(steps)
        if (odd := np.flatnonzero((np.abs(steps - usual) > usual / 2) | (steps == 0))).size:
            before, after = self._order[odd[0] : odd[0] + 2]
            raise ScanError(
                f"the files' numbers do not run evenly from {before} to {after}, so a range would "
                "give wrong angles: list them in a file for --angles"
            )
