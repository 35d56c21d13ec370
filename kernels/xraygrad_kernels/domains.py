"""The values that an input may hold. NaN lies in no domain."""

from typing import NamedTuple


class Domain(NamedTuple):
    """A rule, in words for the error message and as a C++ condition on ``v`` for the scan."""

    rule: str
    condition: str


FINITE = Domain("finite", "v > -INFINITY && v < INFINITY")
NON_NEGATIVE = Domain("finite and non-negative", "v >= 0 && v < INFINITY")
BELOW_ONE = Domain("in [0, 1)", "v >= 0 && v < 1")
