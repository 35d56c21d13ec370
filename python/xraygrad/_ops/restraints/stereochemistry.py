"""The torsion operators and the other restraints on a molecule's geometry."""

import warp as wp

from xraygrad._core.arguments import MASKS
from xraygrad._ops.restraints.restraint import Parameter, Restraint, define_restraint
from xraygrad_kernels.restraints import stereochemistry, torsions
from xraygrad_kernels.runtime.domains import NON_NEGATIVE, POSITIVE, interval

_SIZE, _SPREAD = Parameter(NON_NEGATIVE), Parameter(POSITIVE)
_SHARE = interval("[0, 1]")

dihedral_angles, dihedral_angles_vjp = define_restraint(
    Restraint("dihedral_angles", lambda real: torsions.dihedral_angles, 4, {}),
    """Each row's dihedral angle, in radians in (-π, π], with the IUPAC sign.

    It is 0, with no gradient, if three successive atoms are in line. See :doc:`/restraints`.

    Args:
        xyz: Positions: ``wp.vec3``, ``wp.vec3d`` or (atoms, 3) floats.
        indices: A :class:`Topology` of four atoms a row. A bare array builds one at every call.
    """,
)

omega_nll, omega_nll_vjp = define_restraint(
    Restraint(
        "omega_nll",
        lambda real: torsions.omega_nll,
        4,
        {
            "sigmas_deg": _SIZE,
            "is_proline": Parameter(dtypes=MASKS),
            "w_cis_proline": Parameter(_SHARE, default=0.05),
            "w_cis_general": Parameter(_SHARE, default=0.0005),
        },
    ),
    """The negative log-likelihood of peptide bonds: a mixture of trans and cis von Mises wells.

    See :doc:`/restraints`.

    Args:
        indices: Cα, C, N and Cα of each peptide bond.
        sigmas_deg: The wells' width. κ = 1/σ², with σ in radians, is clamped to [1e-3, 1e4].
        is_proline: bool or uint8: whether the second residue is proline.
        w_cis_proline: The cis well's share before proline.
        w_cis_general: Its share elsewhere.
    """,
    reduction="sum",
)

torsion_nll, torsion_nll_vjp = define_restraint(
    Restraint(
        "torsion_nll",
        lambda real: torsions.torsion_nll,
        4,
        {
            "references_deg": Parameter(),
            "sigmas_deg": _SIZE,
            "periods": Parameter(dtypes=(wp.int32, wp.int64)),
        },
    ),
    """The von Mises negative log-likelihood of each dihedral angle, in its nearest well.

    See :doc:`/restraints`.

    Args:
        references_deg: The angle of one well.
        sigmas_deg: The wells' width. κ = 1/σ², with σ in radians, is clamped to [1e-3, 1e4].
        periods: int32 or int64: the number of wells in a turn. One below 1 counts as 1.
    """,
    reduction="sum",
)

bond_nll, bond_nll_vjp = define_restraint(
    Restraint(
        "bond_nll",
        lambda real: stereochemistry.bond_nll,
        2,
        {"references": _SIZE, "sigmas": _SPREAD},
    ),
    """The Gaussian negative log-likelihood of each pair's distance. See :doc:`/restraints`.""",
    reduction="sum",
)

angle_nll, angle_nll_vjp = define_restraint(
    Restraint(
        "angle_nll",
        lambda real: stereochemistry.angle_nll,
        3,
        {"references_deg": Parameter(interval("[0, 180]")), "sigmas_deg": _SPREAD},
    ),
    """The Gaussian negative log-likelihood, per radian, of the angle at each row's middle atom.

    Three atoms in line get no gradient. See :doc:`/restraints`.
    """,
    reduction="sum",
)

chiral_nll, chiral_nll_vjp = define_restraint(
    Restraint(
        "chiral_nll",
        lambda real: stereochemistry.chiral_nll,
        4,
        {
            "references": Parameter(),
            "sigmas": _SPREAD,
            "either_hand": Parameter(dtypes=MASKS, default=False),
        },
    ),
    """The Gaussian negative log-likelihood of each chiral volume. See :doc:`/restraints`.

    Args:
        indices: The centre, then three neighbours. With a, b and c the vectors to those, the
            volume is a·(b × c).
        references: Signed volumes, in Å³.
        either_hand: bool or uint8: where true, the reference takes the sign of the volume.
    """,
    reduction="sum",
)

plane_nll, plane_nll_vjp = define_restraint(
    Restraint("plane_nll", stereochemistry.plane_nll, 0, {"sigmas": _SPREAD}),
    """The Gaussian negative log-likelihood of atoms' distances from their least-squares plane.

    A row is one plane, of any number of atoms, and its value is the sum over them.
    See :doc:`/restraints`.
    """,
    reduction="sum",
)

repulsion_nll, repulsion_nll_vjp = define_restraint(
    Restraint(
        "repulsion_nll",
        lambda real: stereochemistry.repulsion_nll,
        2,
        {"distances": _SIZE, "sigmas": _SPREAD},
    ),
    """½(overlap/σ)² for each pair that is closer than its distance, and 0 for the others.

    See :doc:`/restraints`.

    Args:
        transforms: (pairs, 3, 4) matrices [R | t]. Each pair's second atom is taken at R·x + t,
            which is how a symmetry mate is reached.
    """,
    transforms=None,
    reduction="sum",
)
