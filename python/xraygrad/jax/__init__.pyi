# Written by tests/frameworks/test_stubs.py from the operators' own signatures.

from collections.abc import Callable, Sequence
from typing import Any, Protocol, type_check_only

from jax import Array
from jax.typing import ArrayLike

from xraygrad import ConeBeam, ConeVectors, Diffraction, ParallelBeam, Rays, Topology

__all__ = [
    "angle_nll",
    "backproject",
    "bce",
    "bce_with_logits",
    "bond_nll",
    "chiral_nll",
    "dihedral_angles",
    "fbp",
    "gaussian_nll",
    "gaussian_xray_nll",
    "huber",
    "kl_div",
    "l1",
    "mse",
    "omega_nll",
    "optical_depth_from_removed",
    "plane_nll",
    "poisson_nll",
    "project",
    "repulsion_nll",
    "rice_xray_nll",
    "sigma_floor",
    "smooth_l1",
    "soft_margin",
    "structure_factors",
    "torsion_nll",
    "total_variation",
    "transmission_nll",
    "transmit",
    "transmit_spectral",
    "wrap",
]

@type_check_only
class _Transmission(Protocol):
    # An output that was not asked for is None.
    T: Array | Any
    counts: Array | Any
    log_T: Array | Any
    removed: Array | Any
    def __iter__(self) -> Any: ...
    def __getitem__(self, index: int) -> Array | Any: ...

def wrap(op: Callable[..., Any]) -> Callable[..., Any]: ...
def angle_nll(
    xyz: ArrayLike,
    indices: Topology | ArrayLike,
    references_deg: float | ArrayLike,
    sigmas_deg: float | ArrayLike,
    *,
    reduction: str = "sum",
    validate: bool = False,
) -> Array:
    """Restrain bond angles to their ideal values."""

def backproject(
    projections: ArrayLike,
    geometry: ParallelBeam | ConeBeam | ConeVectors | Rays,
    *,
    shape: Sequence[int] | None = None,
    pose: ArrayLike | None = None,
    validate: bool = False,
    vectors: ArrayLike | float | Sequence[Any] | None = None,
    angles: ArrayLike | float | Sequence[Any] | None = None,
    center: ArrayLike | float | Sequence[Any] | None = None,
    center_row: ArrayLike | float | Sequence[Any] | None = None,
    source_to_axis: ArrayLike | float | Sequence[Any] | None = None,
    source_to_detector: ArrayLike | float | Sequence[Any] | None = None,
    origins: ArrayLike | float | Sequence[Any] | None = None,
    directions: ArrayLike | float | Sequence[Any] | None = None,
) -> Array:
    """Spread projections back along their rays: the exact adjoint of :func:`project`."""

def bce(
    input: ArrayLike,
    target: ArrayLike,
    *,
    eps: float | ArrayLike = 1e-07,
    weight: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Array:
    """Compute the binary cross-entropy of predicted probabilities."""

def bce_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    *,
    pos_weight: float | ArrayLike = 1.0,
    weight: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Array:
    """Compute the binary cross-entropy of predicted log-odds."""

def bond_nll(
    xyz: ArrayLike,
    indices: Topology | ArrayLike,
    references: float | ArrayLike,
    sigmas: float | ArrayLike,
    *,
    reduction: str = "sum",
    validate: bool = False,
) -> Array:
    """Restrain bond lengths to their ideal values."""

def chiral_nll(
    xyz: ArrayLike,
    indices: Topology | ArrayLike,
    references: float | ArrayLike,
    sigmas: float | ArrayLike,
    *,
    either_hand: bool | ArrayLike = False,
    reduction: str = "sum",
    validate: bool = False,
) -> Array:
    """Restrain chiral volumes to their ideal values."""

def dihedral_angles(
    xyz: ArrayLike, indices: Topology | ArrayLike, *, validate: bool = False
) -> Array:
    """Compute the dihedral (torsion) angle of each row of four atoms."""

def fbp(
    projections: ArrayLike,
    geometry: ParallelBeam | ConeBeam,
    *,
    shape: Sequence[int] | None = None,
    window: str = "hann",
    padding: str = "zeros",
    z_offset: float = 0.0,
    validate: bool = False,
) -> Array:
    """Reconstruct a volume by filtered backprojection, which for a cone is Feldkamp's (FDK)."""

def gaussian_nll(
    input: ArrayLike,
    target: ArrayLike,
    var: float | ArrayLike,
    *,
    full: bool = False,
    eps: float | ArrayLike = 1e-06,
    weight: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Array:
    """Compute the negative log-likelihood of Gaussian noise, with variances known or fitted."""

def gaussian_xray_nll(
    f_obs: ArrayLike,
    f_calc: ArrayLike,
    sigma: float | ArrayLike,
    mask: ArrayLike | None = None,
    *,
    sigma_floor: float | ArrayLike | None = None,
    weight: ArrayLike | None = None,
    reduction: str = "sum",
    validate: bool = False,
) -> Array:
    """Compute the Gaussian negative log-likelihood of amplitudes with measured sigmas."""

def huber(
    input: ArrayLike,
    target: ArrayLike,
    *,
    delta: float | ArrayLike = 1.0,
    weight: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Array:
    """Compute Huber's loss, which is the squared error for all but outliers."""

def kl_div(
    input: ArrayLike,
    target: ArrayLike,
    *,
    log_target: bool = False,
    weight: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Array:
    """Compute the Kullback-Leibler divergence of a predicted distribution from a true one."""

def l1(
    input: ArrayLike,
    target: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Array:
    """Compute the absolute error, a loss for noise with heavy tails."""

def mse(
    input: ArrayLike,
    target: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Array:
    """Compute the squared error, the loss for Gaussian noise of one variance."""

def omega_nll(
    xyz: ArrayLike,
    indices: Topology | ArrayLike,
    sigmas_deg: float | ArrayLike,
    is_proline: bool | ArrayLike,
    *,
    w_cis_proline: float | ArrayLike = 0.05,
    w_cis_general: float | ArrayLike = 0.0005,
    reduction: str = "sum",
    validate: bool = False,
) -> Array:
    """Restrain peptide bonds to be planar, by a mixture of trans and cis von Mises wells."""

def optical_depth_from_removed(delta: ArrayLike, *, validate: bool = False) -> Array:
    """Find the optical depth that removes a fraction of the beam, L = -log(1 - delta)."""

def plane_nll(
    xyz: ArrayLike,
    indices: Topology | ArrayLike,
    sigmas: float | ArrayLike,
    *,
    reduction: str = "sum",
    validate: bool = False,
) -> Array:
    """Restrain groups of atoms to be planar."""

def poisson_nll(
    input: ArrayLike,
    target: ArrayLike,
    *,
    log_input: bool = True,
    full: bool = False,
    eps: float | ArrayLike = 1e-08,
    weight: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Array:
    """Compute the Poisson negative log-likelihood of counts."""

def project(
    volume: ArrayLike,
    geometry: ParallelBeam | ConeBeam | ConeVectors | Rays,
    *,
    pose: ArrayLike | None = None,
    validate: bool = False,
    vectors: ArrayLike | float | Sequence[Any] | None = None,
    angles: ArrayLike | float | Sequence[Any] | None = None,
    center: ArrayLike | float | Sequence[Any] | None = None,
    center_row: ArrayLike | float | Sequence[Any] | None = None,
    source_to_axis: ArrayLike | float | Sequence[Any] | None = None,
    source_to_detector: ArrayLike | float | Sequence[Any] | None = None,
    origins: ArrayLike | float | Sequence[Any] | None = None,
    directions: ArrayLike | float | Sequence[Any] | None = None,
) -> Array:
    """Integrate a volume along every ray of a geometry (the X-ray transform)."""

def repulsion_nll(
    xyz: ArrayLike,
    indices: Topology | ArrayLike,
    distances: float | ArrayLike,
    sigmas: float | ArrayLike,
    *,
    transforms: ArrayLike | None = None,
    reduction: str = "sum",
    validate: bool = False,
) -> Array:
    """Keep atoms that are not bonded from clashing."""

def rice_xray_nll(
    f_obs: ArrayLike,
    f_calc: ArrayLike,
    variance: float | ArrayLike,
    centric: bool | ArrayLike,
    mask: ArrayLike | None = None,
    *,
    weight: ArrayLike | None = None,
    reduction: str = "sum",
    validate: bool = False,
) -> Array:
    """Compute the Rice negative log-likelihood of amplitudes, given an imperfect model."""

def sigma_floor(sigma: ArrayLike, *, validate: bool = False) -> Array:
    """Compute a tenth of the lower median of the finite sigmas, or 0 if there are none."""

def smooth_l1(
    input: ArrayLike,
    target: ArrayLike,
    *,
    beta: float | ArrayLike = 1.0,
    weight: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Array:
    """Compute the absolute error with its kink rounded off, which is Huber's loss over beta."""

def soft_margin(
    input: ArrayLike,
    target: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Array:
    """Compute the logistic loss of predicted scores, for labels of +1 and -1."""

def structure_factors(
    xyz: ArrayLike,
    adp: ArrayLike,
    occupancies: ArrayLike,
    diffraction: Diffraction,
    *,
    validate: bool = False,
) -> Array:
    """Compute each reflection's structure factor from an atomic model."""

def torsion_nll(
    xyz: ArrayLike,
    indices: Topology | ArrayLike,
    references_deg: float | ArrayLike,
    sigmas_deg: float | ArrayLike,
    periods: int | ArrayLike,
    *,
    reduction: str = "sum",
    validate: bool = False,
) -> Array:
    """Restrain each dihedral angle to the nearest of its von Mises wells."""

def total_variation(
    volume: ArrayLike,
    *,
    smoothing: float | ArrayLike,
    validate: bool = False,
    axes: int | Sequence[int] = (-3, -2, -1),
    reduction: str = "sum",
) -> Array:
    """Compute a volume's smoothed isotropic total variation, which favours sharp edges."""

def transmission_nll(
    L: ArrayLike,
    counts: ArrayLike,
    n0: float | ArrayLike,
    *,
    exposure: ArrayLike | None = None,
    background: float | ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reduction: str = "sum",
    validate: bool = False,
) -> Array:
    """Compute the Poisson negative log-likelihood of counts that were measured behind an object."""

def transmit(
    L: ArrayLike,
    n0: float | ArrayLike | None = None,
    *,
    allow_negative: bool = False,
    outputs: str | Sequence[str] | None = None,
    validate: bool = False,
) -> _Transmission:
    """Attenuate a beam by the Beer-Lambert law, T = exp(-L)."""

def transmit_spectral(
    paths: ArrayLike,
    weights: ArrayLike,
    mu: ArrayLike,
    *,
    logged: bool = False,
    validate: bool = False,
) -> Array:
    """Attenuate a polychromatic beam, which models beam hardening."""
