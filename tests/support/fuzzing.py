"""Damaging files at random."""

import re
import struct

WORDS = ["", "0", "-1", "1e-320", "1e308", "1e999", "nan", "9" * 30, "9" * 5000, "1,5", "x", "\0"]
WORDS += ["=", "[", "..", "²", "٣", '"', "*", "1e9"]


def garbled(text, rng):
    """Replace some numbers by strange words, and sometimes cut the text short."""
    numbers = list(re.finditer(r"-?\d[\d.e+-]*", text))
    for k in sorted(rng.choice(len(numbers), rng.integers(1, 3), replace=False), reverse=True):
        text = (
            text[: numbers[k].start()] + WORDS[rng.integers(len(WORDS))] + text[numbers[k].end() :]
        )
    return text[: rng.integers(len(text))] if rng.random() < 0.1 else text


def scrambled(data, places, rng):
    """Overwrite some bytes, or some 32-bit numbers with extreme ones."""
    data = bytearray(data)
    for place in rng.choice(places, rng.integers(1, 4)):
        if rng.random() < 0.5:
            data[place] = rng.integers(256)
        else:
            extreme = rng.choice([0, 1, 2**16, 2**30, 2**31 - 1, 2**32 - 1, 0x7FC00000])
            struct.pack_into("<I", data, min(place & ~3, len(data) - 4), extreme)
    return bytes(data)
