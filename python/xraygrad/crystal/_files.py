"""Opening crystallographic files by what they hold, whatever they are called."""

import contextlib
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import gemmi

import xraygrad as xg
from xraygrad._util.errors import one_line
from xraygrad._util.files import PathLike as PathLike
from xraygrad._util.text import decode

#: What gemmi raises for input that it cannot use.
GEMMI_ERRORS = (ValueError, RuntimeError, IndexError)
_BLOCK = re.compile(r"(?im)^[ \t]*data_")


class CrystalError(xg.ContractError):
    """A model, dictionary or data set cannot be used, for the reason given."""


def read_bytes(path: PathLike) -> bytes:
    """A file's contents, unzipped."""
    try:
        contents = Path(path).read_bytes()
    except OSError as failure:
        raise CrystalError(f"{path}: {(failure.strerror or 'unreadable').lower()}") from None
    if contents.startswith(b"\x1f\x8b"):
        try:
            contents = gzip.decompress(contents)
        except (EOFError, OSError, zlib.error):
            raise CrystalError(f"{path}: the gzip file is truncated or damaged") from None
    if not contents.strip():
        raise CrystalError(f"{path}: the file is empty")
    return contents


def as_text(contents: bytes) -> str:
    """Return ASCII with Unix line ends. Any other character becomes one '?', to keep columns."""
    text = re.sub(r"\r*\n|\r", "\n", decode(contents).replace("\N{NO-BREAK SPACE}", " "))
    return text.encode("ascii", "replace").decode()


def is_cif(text: str) -> bool:
    """Whether a text opens a CIF data block."""
    return _BLOCK.search(text) is not None


def parse_cif(text: str, path: PathLike) -> gemmi.cif.Document:
    """The CIF document in a file's text. What precedes the first block is passed over."""
    if not (first := _BLOCK.search(text)):
        raise CrystalError(f"{path}: not a CIF file: it has no data_ block")
    try:
        return gemmi.cif.read_string(
            "\n" * text.count("\n", 0, first.start()) + text[first.start() :]
        )
    except GEMMI_ERRORS as failure:
        reason = re.sub(r"^\w+:(\d+)\S*", r"line \1:", one_line(failure))
        raise CrystalError(f"{path}: truncated, or not valid CIF: {reason}") from None


@contextlib.contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Name a file in any complaint about its contents, ours or gemmi's."""
    try:
        yield
    except GEMMI_ERRORS as failure:
        raise CrystalError(f"{path}: {one_line(failure)}") from None
