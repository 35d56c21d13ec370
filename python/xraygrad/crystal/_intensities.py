"""Resolution shells, and the French-Wilson conversion of intensities to amplitudes.

Throughout ``crystal``, ``stol2`` is (sin θ / λ)² in Å⁻², which is 1 / 4d².
"""

import numpy as np

from xraygrad.crystal._model import Floats, Indices, Mask


def shells_of(stol2: Floats, min_size: int, max_shells: int) -> Indices:
    """Return each reflection's resolution shell. The shells hold equal numbers of reflections."""
    count = int(np.clip(stol2.size // min_size, 1, max_shells))
    rank = np.argsort(np.argsort(stol2, kind="stable"))
    return rank * count // stol2.size


def shell_means(shell: Indices, values: Floats) -> Floats:
    """Average a quantity over the reflections in each shell."""
    return np.bincount(shell, values) / np.bincount(shell)


def interpolate_shells(stol2: Floats, centres: Floats, values: Floats) -> Floats:
    """Interpolate a positive quantity from the shells' centres to every reflection, by its log."""
    return np.exp(np.interp(stol2, centres, np.log(values)))


def french_wilson(
    intensities: Floats,
    sigmas: Floats,
    stol2: Floats,
    epsilon: Floats,
    centric: Mask,
    outliers: Mask | None = None,
) -> tuple[Floats, Floats]:
    """Return each amplitude's posterior mean and standard deviation, from intensities of any sign.

    The prior is Wilson's distribution, with the mean intensity of the reflection's shell, in which
    ``outliers`` do not count. The moments are integrated by Gauss-Legendre quadrature.

    References:
        S. French and K. Wilson, Acta Cryst. A34 (1978) 517.
    """
    rows = slice(None) if outliers is None else ~outliers
    shell = shells_of(stol2[rows], min_size=100, max_shells=60)
    # A shell with no signal may average below zero, so its mean is at least its standard error.
    standard_errors = shell_means(shell, (sigmas / epsilon)[rows]) / np.sqrt(np.bincount(shell))
    means = np.maximum(shell_means(shell, (intensities / epsilon)[rows]), standard_errors)
    expected = epsilon * interpolate_shells(stol2, shell_means(shell, stol2[rows]), means)
    # With F² in units of sigma, the posterior is exp(-(F² - z)²/2), times F if acentric.
    z = (intensities / sigmas - sigmas / (expected * (1 + centric)))[:, None]
    # Integrate over the F at which that exponent is within 7²/2 of its peak.
    low = np.sqrt(np.maximum(z - 7, 0))
    high = np.sqrt(np.maximum(z, 0) + 49 / (np.hypot(np.minimum(z, 0), 7) - np.minimum(z, 0)))
    nodes, weights = np.polynomial.legendre.leggauss(40)
    f = low + (high - low) * (nodes + 1) / 2
    f2 = f**2
    exponent = np.where(z > 0, -((f2 - z) ** 2) / 2, f2 * (z - f2 / 2))
    density = weights * np.exp(exponent) * np.where(centric[:, None], 1, f)
    density /= density.sum(axis=1, keepdims=True)
    mean = (density * f).sum(axis=1)
    deviation = np.sqrt((density * (f - mean[:, None]) ** 2).sum(axis=1))
    return mean * np.sqrt(sigmas), deviation * np.sqrt(sigmas)
