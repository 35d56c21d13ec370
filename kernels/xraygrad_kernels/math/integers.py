"""Whole-number arithmetic for sizing arrays and grids on the host."""

import itertools
import math


def ceil_div(numerator: int, denominator: int) -> int:
    """Divide, and round up."""
    return (numerator + denominator - 1) // denominator


def round_up(number: int, multiple: int) -> int:
    """Return the least multiple that is not below the number."""
    return ceil_div(number, multiple) * multiple


def next_power_of_two(number: int) -> int:
    """Return the least power of two that is not below the number."""
    return 1 << max(number - 1, 0).bit_length()


def next_coprime(least: int, number: int) -> int:
    """Return the first integer from ``least`` on that shares no factor with the number."""
    return next(k for k in itertools.count(least) if math.gcd(k, number) == 1)
