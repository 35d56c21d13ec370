"""The values that an input may hold. NaN lies in no domain."""

import math
import re
from typing import NamedTuple

_INTERVAL = re.compile(r"\s*([\[(])([^,]+),([^,]+)([\])])\s*")


class Domain(NamedTuple):
    """An interval of the extended real line, and its description for error messages."""

    low: float
    high: float
    has_low: bool
    has_high: bool
    rule: str

    def holds(self, value: float) -> bool:
        """Whether a host number lies in it."""
        above = value >= self.low if self.has_low else value > self.low
        return above and (value <= self.high if self.has_high else value < self.high)

    def condition(self, real: str) -> str:
        """The same test in C++, on a variable ``v`` of that type."""
        low, high = (f"{real}({end!r})".replace("inf", "INFINITY") for end in self[:2])
        return f"(v >{'=' * self.has_low} {low}) & (v <{'=' * self.has_high} {high})"


def interval(text: str) -> Domain:
    """The domain written as, say, "[0, 1)" or "(0, inf)". Raises ValueError for other text."""
    if not (match := _INTERVAL.fullmatch(text)) or not float(match[2]) <= float(match[3]):
        raise ValueError(text)
    ends = float(match[2]), float(match[3]), match[1] == "[", match[4] == "]"
    words = {
        (-math.inf, math.inf, False, False): "finite",
        (-math.inf, math.inf, True, False): "finite or -inf",
        (-math.inf, math.inf, True, True): "a number, not NaN",
        (0, math.inf, True, False): "finite and non-negative",
        (0, math.inf, False, False): "finite and positive",
    }
    return Domain(*ends, words.get(ends, f"in {text.strip()}"))


FINITE = interval("(-inf, inf)")
NON_NEGATIVE = interval("[0, inf)")
POSITIVE = interval("(0, inf)")
BELOW_ONE = interval("[0, 1)")
