"""Finds the reflections that cannot be right: wild indices, and outlying amplitudes."""

import gemmi
import numpy as np
import numpy.typing as npt
from scipy.spatial import KDTree

from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._intensities import interpolate_shells, shell_means, shells_of
from xraygrad.crystal._model import Floats, Mask

#: In Å. No crystal has been measured to a finer spacing.
_FINEST = 0.2
#: In Å. Data that do not reach this spacing say nothing of atoms.
_COARSEST = 30
#: A reflection is wild if its resolution is this many times finer than the next one's.
_GAP = 1.5
#: The least share of the possible reflections that data may hold, out to their finest.
_MIN_COMPLETENESS = 0.01
#: An outlier is _EXCESS times as intense as the _RANK-th strongest of its _NEIGHBOURS. Under
#: Wilson's distribution that happens to four reflections in 10⁹, or to two in 10⁷ if a
#: pseudo-translation weakens every other one.
_EXCESS, _RANK, _NEIGHBOURS = 7, 5, 120
#: An outlier's normalised intensity is also _TAIL_EXCESS times that which one working reflection in
#: _TAIL_SHARE exceeds: about 16 under Wilson's distribution. This spares the strong layers of a
#: superstructure, which hold few of their own neighbours.
_TAIL_EXCESS, _TAIL_SHARE = 3, 200


def printed(hkl: npt.NDArray[np.int32]) -> str:
    """Return a Miller index as text."""
    return " ".join(map(str, hkl))


def refuse_wild(hkl: npt.NDArray[np.int32], resolution: Floats, high: float = 0.0) -> Mask:
    """Refuse a wild index, as every grid would have to be fine enough for it.

    Those beyond the high-resolution limit do no harm, and their mask is returned.
    """
    finer_half = np.sort(resolution)[::-1][len(resolution) // 2 :]
    after_gaps = finer_half[1:][finer_half[:-1] > _GAP * finer_half[1:]]
    wild = resolution <= after_gaps.max(initial=_FINEST)
    if wild.all():
        raise CrystalError(f"every reflection is beyond {_FINEST} Å: check the cell")
    if (resolution[wild] >= high).any():
        worst, edge = resolution.argmin(), np.floor(100 * resolution[~wild].min()) / 100
        more = f" (and {wild.sum() - 1} more)" if wild.sum() > 1 else ""
        raise CrystalError(
            f"reflection {printed(hkl[worst])}{more} is at {resolution[worst]:.3g} Å, but the rest "
            f"end at {edge:.2f} Å: correct its index, or leave it out with --resolution {edge:.2f}"
        )
    return wild


def refuse_sparse(
    hkl: npt.NDArray[np.int32], cell: gemmi.UnitCell, group: gemmi.SpaceGroup
) -> None:
    """Refuse unique reflections that are a tiny share of those out to the finest of them."""
    resolution = cell.calculate_d_array(hkl)
    images = len(group.operations()) * (1 if group.is_centrosymmetric() else 2)
    possible = 4 / 3 * np.pi * cell.volume / resolution.min() ** 3 / images
    if len(hkl) < _MIN_COMPLETENESS * possible:
        raise CrystalError(
            f"the data hold under {_MIN_COMPLETENESS:.0%} of the reflections out to "
            f"{printed(hkl[resolution.argmin()])}, at {resolution.min():.3g} Å: check the Miller "
            "indices"
        )
    if resolution.min() > _COARSEST:
        raise CrystalError(
            f"the data end at {resolution.min():.3g} Å, short of {_COARSEST} Å: check the cell"
        )


def _normalised(intensities: Floats, stol2: Floats, reference: Mask) -> Floats:
    """Divide intensities by their shell's mean, in which the strongest 5% are capped."""
    shell = shells_of(stol2[reference], min_size=100, max_shells=40)
    counts, values = np.bincount(shell), intensities[reference]
    caps = values[np.lexsort([values, shell])][np.cumsum(counts) - 1 - counts // 20]
    # Under Wilson's distribution the cap takes 5% off the mean.
    means = shell_means(shell, np.minimum(values, caps[shell])) / 0.95
    means = np.maximum(means, 1e-9 * means.max() + np.finfo(np.float32).tiny)
    return intensities / interpolate_shells(stol2, shell_means(shell, stol2[reference]), means)


def outliers(
    hkl: npt.NDArray[np.int32],
    amplitudes: Floats,
    working: Mask,
    cell: gemmi.UnitCell,
    group: gemmi.SpaceGroup,
) -> Mask:
    """Mark the amplitudes that are far stronger than any of the working reflections near them.

    Wilson's distribution alone would reject the strong reflections of an anisotropic or a
    pseudo-translated crystal, or those of stacked bases. But these have strong neighbours in
    reciprocal space, whereas a faulty measurement stands alone.
    """
    operations, to_vector = group.operations(), np.array(cell.frac.mat.tolist())
    # A centric intensity is halved, which gives it the same exponential tail as the others.
    factors = operations.epsilon_factor_without_centering_array(hkl)
    factors = factors * (1 + operations.centric_flag_array(hkl))
    z = _normalised(amplitudes**2 / factors, cell.calculate_1_d2_array(hkl) / 4, working)
    rows = np.flatnonzero(working)
    tail = np.sort(z[rows])[-max(rows.size // _TAIL_SHARE, 12)]
    found, suspects = np.zeros(len(hkl), bool), np.flatnonzero(z > _TAIL_EXCESS * tail)
    if not suspects.size:
        return found
    tree, count = KDTree(hkl[rows] @ to_vector), min(_NEIGHBOURS + 1, rows.size)
    rotations = np.array([op.rot for op in operations.sym_ops]) / gemmi.Op.DEN
    to_images = np.concatenate([rotations, -rotations]) @ to_vector
    neighbours = {}
    for suspect in suspects:
        # The tree holds one asymmetric unit, so it is searched around every image of the suspect.
        reach = 1.001 * tree.query(hkl[suspect] @ to_vector, count)[0][-1]
        distances, near = tree.query(hkl[suspect] @ to_images, count, distance_upper_bound=reach)
        within = np.isfinite(distances)
        near = rows[near[within][np.argsort(distances[within], kind="stable")]]
        near = near[np.sort(np.unique(near, return_index=True)[1])]
        neighbours[suspect] = near[near != suspect][:_NEIGHBOURS]
    # Outliers can hide each other, so those that are found stop counting as neighbours.
    while new := [
        suspect
        for suspect, near in neighbours.items()
        if not found[suspect] and z[suspect] > _EXCESS * np.sort(z[near] * ~found[near])[-_RANK] > 0
    ]:
        found[new] = True
    return found
