"""Writing a set of files, all or nothing."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import xraygrad


def writable(paths: list[Path], error: type[Exception]) -> list[Path]:
    """Return paths that share a folder, once it is clear that they can be written."""
    first, folder = paths[0], paths[0].parent
    if not folder.is_dir():
        raise error(f"{first}: the folder {folder} does not exist")
    if not os.access(folder, os.W_OK):
        raise error(f"{first}: the folder {folder} is not writable")
    for taken in filter(Path.is_dir, paths):
        raise error(f"{taken}: a folder of that name is in the way")
    return paths


def require_apart(
    outputs: Sequence[Path], inputs: Iterable[Path], what: str, error: type[Exception]
) -> None:
    """Refuse to write over a file that is read, under whatever name."""
    existing = [output for output in outputs if output.exists()]
    for path in inputs if existing else ():
        if path.exists() and any(map(path.samefile, existing)):
            raise error(f"{path}: the output would overwrite {what}: choose another with -o")


@contextlib.contextmanager
def drafts(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Stand-ins for the paths, which replace them only once all are complete."""
    with tempfile.TemporaryDirectory(prefix=".xraygrad-", dir=paths[0].parent) as folder:
        stand_ins = [Path(folder, final.name) for final in paths]
        yield stand_ins
        for draft, final in zip(stand_ins, paths, strict=True):
            draft.replace(final)


@contextlib.contextmanager
def durably(path: Path, mode: str = "wb") -> Iterator[IO[bytes]]:
    """An open file, whose contents are on the disk by the time the block ends."""
    with path.open(mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_report(path: Path, version: int, report: Mapping[str, Any]) -> None:
    """Write a JSON report under the versions of its layout and of this package."""
    contents = {"format": version, "xraygrad": xraygrad.__version__, **report}
    path.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
