"""Amplitudes from intensities that may be negative: the method of French and Wilson."""

import numpy as np
import numpy.typing as npt

from xraygrad.crystal._model import Floats

Flags = npt.NDArray[np.bool_]


def shells_of(squares: Floats, size: int, most: int) -> npt.NDArray[np.intp]:
    """Each reflection's shell of resolution: at most so many, of ``size`` or more reflections."""
    count = int(np.clip(squares.size // size, 1, most))
    rank = np.argsort(np.argsort(squares, kind="stable"))
    return rank * count // squares.size


def across_shells(squares: Floats, centres: Floats, values: Floats) -> Floats:
    """A positive quantity at every reflection, from its values at the shells' centres."""
    return np.exp(np.interp(squares, centres, np.log(values)))


def french_wilson(
    intensities: Floats, sigmas: Floats, squares: Floats, epsilon: Floats, centric: Flags
) -> tuple[Floats, Floats]:
    """Each amplitude's mean and standard deviation, under Wilson's prior for its shell."""
    shell = shells_of(squares, 100, 60)
    counts = np.bincount(shell)
    centres, means, noise = (
        np.bincount(shell, x) / counts for x in (squares, intensities / epsilon, sigmas / epsilon)
    )
    # A shell with no signal may average below zero: take what its noise could hide.
    expected = epsilon * across_shells(squares, centres, np.maximum(means, noise / np.sqrt(counts)))
    # With F² in units of sigma, the posterior is exp(-(F² - z)²/2), times F if acentric.
    z = (intensities / sigmas - sigmas / (expected * (1 + centric)))[:, None]
    low = np.sqrt(np.maximum(z - 7, 0))
    high = np.sqrt(np.maximum(z, 0) + 49 / (np.hypot(np.minimum(z, 0), 7) - np.minimum(z, 0)))
    nodes, weights = np.polynomial.legendre.leggauss(40)
    f = low + (high - low) * (nodes + 1) / 2
    square = f**2
    exponent = np.where(z > 0, -((square - z) ** 2) / 2, square * (z - square / 2))
    density = weights * np.exp(exponent) * np.where(centric[:, None], 1, f)
    density /= density.sum(axis=1, keepdims=True)
    mean = (density * f).sum(axis=1)
    spread = np.sqrt((density * (f - mean[:, None]) ** 2).sum(axis=1))
    return mean * np.sqrt(sigmas), spread * np.sqrt(sigmas)
