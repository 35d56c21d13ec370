"""Reading crystallographic files, whose format is told from their contents and not their names."""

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
    """Read a file, and decompress it if it is gzipped."""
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
    # A file with one Latin-1 byte reads as Latin-1, in which a UTF-8 byte-order mark is "ï»¿".
    text = decode(contents).removeprefix("ï»¿").replace("\N{NO-BREAK SPACE}", " ")
    return re.sub(r"\r*\n|\r", "\n", text).encode("ascii", "replace").decode()


def is_cif(text: str) -> bool:
    """Return whether a text has a CIF data block."""
    return _BLOCK.search(text) is not None


def parse_cif(text: str, path: PathLike) -> gemmi.cif.Document:
    """Parse a CIF document, skipping any text before its first block."""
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
def blaming(subject: PathLike) -> Iterator[None]:
    """Put a subject, such as a file's name, before any error, whether ours or gemmi's."""
    try:
        yield
    except GEMMI_ERRORS as failure:
        raise CrystalError(f"{subject}: {one_line(failure)}") from None
