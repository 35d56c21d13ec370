"""The one way in which bytes become text."""

import math

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


def decode(contents: bytes) -> str:
    """Decode UTF-8, UTF-16 or Western European text, and drop its byte-order mark."""
    # Our files are mostly numbers, which mislead the library's guesses at a language. With a sample
    # of one character it goes by which encoding is valid, and Latin-1 always is.
    matches = charset_normalizer.from_bytes(
        contents, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    )  # fmt: skip
    return str(matches.best())
