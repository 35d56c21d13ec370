"""The one way to write files: synced, all or nothing, and never over somebody else's file."""

import contextlib
import itertools
import json
import os
import re
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import xraygrad

PathLike: TypeAlias = str | os.PathLike[str]
#: The start of the name of the hidden folder that holds drafts.
DRAFTS = ".xraygrad-"


def check_destinations(
    paths: Sequence[Path], inputs: Iterable[PathLike], error: type[Exception]
) -> None:
    """Refuse paths that cannot be written, are read-only, or are an input under any name."""
    for path in paths:
        if not path.parent.is_dir():
            raise error(f"{path}: the folder {path.parent} does not exist")
        if not os.access(path.parent, os.W_OK):
            raise error(f"{path}: the folder {path.parent} is not writable")
        if path.is_dir():
            raise error(f"{path}: a folder of that name is in the way")
    existing = list(filter(Path.exists, paths))
    for source, path in itertools.product(inputs, existing):
        if os.path.exists(source) and path.samefile(source):
            raise error(
                f"{path}: the output would overwrite the scan, model or other input {source}: "
                "choose another name with -o"
            )
    for path in existing:
        # Root has access to every file, so the permission bits are consulted too.
        if not os.access(path, os.W_OK) or not path.stat().st_mode & 0o222:
            raise error(f"{path} is read-only, so it is not replaced: choose another name with -o")


def sync(path: Path) -> None:
    """Wait until a file's contents are on the disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Wait until a folder's entries are on the disk. Windows and some network shares cannot."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        os.fsync(descriptor)


def _backup_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.backup-{number}") for number in itertools.count(1))
    return next(itertools.filterfalse(os.path.lexists, names))


def _rename_all(moves: Sequence[tuple[Path, Path]], backups: Mapping[Path, Path]) -> None:
    """Make the backups and then the other moves, none of whose targets exist, or undo them all."""
    begun = []
    try:
        for source, target in [*backups.items(), *moves]:
            begun.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source) and os.path.lexists(target):
                target.replace(source)
        raise
    for path, backup in backups.items():
        print(f"{path} is not a result of xraygrad, so it was moved to {backup}")


def back_up(path: Path) -> None:
    """Move a file or folder to the first free numbered backup, and say so."""
    _rename_all([], {path: _backup_name(path)})


@contextlib.contextmanager
def writing(
    paths: Sequence[Path], is_ours: Callable[[Path], bool], first_draft: Path | None = None
) -> Iterator[list[Path]]:
    """Yield a draft for each path, and put them all in place if the block succeeds.

    If anything fails, the folder is left as it was. The first path is the last to appear.

    Args:
        paths: Files in one folder, which have passed :func:`check_destinations`.
        is_ours: Whether an existing file is an earlier result, which may be replaced. Any other
            is moved to a numbered backup, as is one on which this raises.
        first_draft: A file on the same disk that already holds the first path's contents.
    """
    with tempfile.TemporaryDirectory(prefix=DRAFTS, dir=paths[0].parent) as folder:
        drafts = [Path(folder, path.name) for path in paths]
        drafts[0] = first_draft or drafts[0]
        yield drafts
        for draft in drafts:
            sync(draft)
        backups = {path: _backup_name(path) for path in paths if os.path.lexists(path)}
        moves = list(zip(drafts, paths, strict=True))[::-1]
        for number, path in enumerate(paths):
            with contextlib.suppress(Exception):  # a reader may raise anything on a strange file
                if path.is_file() and is_ours(path):
                    del backups[path]
                    moves.insert(0, (path, Path(folder, f"earlier-{number}")))
        _rename_all(moves, backups)
    sync_folder(paths[0].parent)


def write_report(draft: Path, version: int, report: Mapping[str, Any]) -> None:
    """Write a JSON report, headed by the versions of its layout and of this package."""
    contents = {"format": version, "xraygrad": xraygrad.__version__, **report}
    draft.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")


def is_report(path: Path) -> bool:
    """Return whether a file begins as those of :func:`write_report` do."""
    with path.open("rb") as file:
        return bool(re.match(rb'\{\s+"format": \d+,\s+"xraygrad": "', file.read(64)))


def written_with(path: Path, report: Path) -> bool:
    """Return whether a report is ours, and a file was last changed in the minute before it."""
    # Two seconds are allowed the other way, for copies and for file systems with coarse clocks.
    return is_report(report) and -2 <= report.stat().st_mtime - path.stat().st_mtime <= 60


def is_picture(path: Path, inches: tuple[float, float]) -> bool:
    """Return whether a PNG is a Matplotlib figure of this size, written with the report beside it.

    The figure has 100 pixels to the inch, and its margins may add a few.
    """
    with path.open("rb") as file:
        *pixels, rest = struct.unpack(">16x2I64s", file.read(88))
    sized = all(0 <= found - 100 * size <= 30 for found, size in zip(pixels, inches, strict=True))
    return sized and b"Matplotlib" in rest and written_with(path, path.with_suffix(".json"))
