# Written by tests/frameworks/test_stubs.py from the operators' own signatures.

from collections.abc import Callable, Sequence
from typing import Any, Protocol, type_check_only

from torch import Tensor

from xraygrad import ConeBeam, ConeVectors, Diffraction, ParallelBeam, Rays, Topology
from xraygrad.torch._functional import binary_cross_entropy as binary_cross_entropy
from xraygrad.torch._functional import (
    binary_cross_entropy_with_logits as binary_cross_entropy_with_logits,
)
from xraygrad.torch._functional import gaussian_nll_loss as gaussian_nll_loss
from xraygrad.torch._functional import huber_loss as huber_loss
from xraygrad.torch._functional import kl_div as kl_div
from xraygrad.torch._functional import l1_loss as l1_loss
from xraygrad.torch._functional import mse_loss as mse_loss
from xraygrad.torch._functional import poisson_nll_loss as poisson_nll_loss
from xraygrad.torch._functional import smooth_l1_loss as smooth_l1_loss
from xraygrad.torch._functional import soft_margin_loss as soft_margin_loss

__all__ = [
    "angle_nll",
    "backproject",
    "bce",
    "bce_with_logits",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "bond_nll",
    "chiral_nll",
    "dihedral_angles",
    "fbp",
    "gaussian_nll",
    "gaussian_nll_loss",
    "gaussian_xray_nll",
    "huber",
    "huber_loss",
    "kl_div",
    "l1",
    "l1_loss",
    "mse",
    "mse_loss",
    "omega_nll",
    "optical_depth_from_removed",
    "plane_nll",
    "poisson_nll",
    "poisson_nll_loss",
    "project",
    "repulsion_nll",
    "rice_xray_nll",
    "sigma_floor",
    "smooth_l1",
    "smooth_l1_loss",
    "soft_margin",
    "soft_margin_loss",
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
    T: Tensor | Any
    counts: Tensor | Any
    log_T: Tensor | Any
    removed: Tensor | Any
    def __iter__(self) -> Any: ...
    def __getitem__(self, index: int) -> Tensor | Any: ...

def wrap(op: Callable[..., Any]) -> Callable[..., Any]: ...
def angle_nll(
    xyz: Tensor,
    indices: Topology | Tensor,
    references_deg: float | Tensor,
    sigmas_deg: float | Tensor,
    *,
    reduction: str = "sum",
    validate: bool = False,
) -> Tensor:
    """Restrain bond angles to their ideal values."""

def backproject(
    projections: Tensor,
    geometry: ParallelBeam | ConeBeam | ConeVectors | Rays,
    *,
    shape: Sequence[int] | None = None,
    pose: Tensor | None = None,
    validate: bool = False,
    vectors: Tensor | float | Sequence[Any] | None = None,
    angles: Tensor | float | Sequence[Any] | None = None,
    center: Tensor | float | Sequence[Any] | None = None,
    center_row: Tensor | float | Sequence[Any] | None = None,
    source_to_axis: Tensor | float | Sequence[Any] | None = None,
    source_to_detector: Tensor | float | Sequence[Any] | None = None,
    origins: Tensor | float | Sequence[Any] | None = None,
    directions: Tensor | float | Sequence[Any] | None = None,
) -> Tensor:
    """Spread projections back along their rays: the exact adjoint of :func:`project`."""

def bce(
    input: Tensor,
    target: Tensor,
    *,
    eps: float | Tensor = 1e-07,
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Tensor:
    """Compute the binary cross-entropy of predicted probabilities."""

def bce_with_logits(
    input: Tensor,
    target: Tensor,
    *,
    pos_weight: float | Tensor = 1.0,
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Tensor:
    """Compute the binary cross-entropy of predicted log-odds."""

def bond_nll(
    xyz: Tensor,
    indices: Topology | Tensor,
    references: float | Tensor,
    sigmas: float | Tensor,
    *,
    reduction: str = "sum",
    validate: bool = False,
) -> Tensor:
    """Restrain bond lengths to their ideal values."""

def chiral_nll(
    xyz: Tensor,
    indices: Topology | Tensor,
    references: float | Tensor,
    sigmas: float | Tensor,
    *,
    either_hand: bool | Tensor = False,
    reduction: str = "sum",
    validate: bool = False,
) -> Tensor:
    """Restrain chiral volumes to their ideal values."""

def dihedral_angles(xyz: Tensor, indices: Topology | Tensor, *, validate: bool = False) -> Tensor:
    """Compute the dihedral (torsion) angle of each row of four atoms."""

def fbp(
    projections: Tensor,
    geometry: ParallelBeam | ConeBeam,
    *,
    shape: Sequence[int] | None = None,
    window: str = "hann",
    padding: str = "zeros",
    z_offset: float = 0.0,
    validate: bool = False,
) -> Tensor:
    """Reconstruct a volume by filtered backprojection, which for a cone is Feldkamp's (FDK)."""

def gaussian_nll(
    input: Tensor,
    target: Tensor,
    var: float | Tensor,
    *,
    full: bool = False,
    eps: float | Tensor = 1e-06,
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Tensor:
    """Compute the negative log-likelihood of Gaussian noise, with variances known or fitted."""

def gaussian_xray_nll(
    f_obs: Tensor,
    f_calc: Tensor,
    sigma: float | Tensor,
    mask: Tensor | None = None,
    *,
    sigma_floor: float | Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "sum",
    validate: bool = False,
) -> Tensor:
    """Compute the Gaussian negative log-likelihood of amplitudes with measured sigmas."""

def huber(
    input: Tensor,
    target: Tensor,
    *,
    delta: float | Tensor = 1.0,
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Tensor:
    """Compute Huber's loss, which is the squared error for all but outliers."""

def l1(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Tensor:
    """Compute the absolute error, a loss for noise with heavy tails."""

def mse(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Tensor:
    """Compute the squared error, the loss for Gaussian noise of one variance."""

def omega_nll(
    xyz: Tensor,
    indices: Topology | Tensor,
    sigmas_deg: float | Tensor,
    is_proline: bool | Tensor,
    w_cis_proline: float | Tensor = 0.05,
    w_cis_general: float | Tensor = 0.0005,
    *,
    reduction: str = "sum",
    validate: bool = False,
) -> Tensor:
    """Restrain peptide bonds to be planar, by a mixture of trans and cis von Mises wells."""

def optical_depth_from_removed(delta: Tensor, *, validate: bool = False) -> Tensor:
    """Find the optical depth that removes a fraction of the beam, L = -log(1 - delta)."""

def plane_nll(
    xyz: Tensor,
    indices: Topology | Tensor,
    sigmas: float | Tensor,
    *,
    reduction: str = "sum",
    validate: bool = False,
) -> Tensor:
    """Restrain groups of atoms to be planar."""

def poisson_nll(
    input: Tensor,
    target: Tensor,
    *,
    log_input: bool = True,
    full: bool = False,
    eps: float | Tensor = 1e-08,
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Tensor:
    """Compute the Poisson negative log-likelihood of counts."""

def project(
    volume: Tensor,
    geometry: ParallelBeam | ConeBeam | ConeVectors | Rays,
    *,
    pose: Tensor | None = None,
    validate: bool = False,
    vectors: Tensor | float | Sequence[Any] | None = None,
    angles: Tensor | float | Sequence[Any] | None = None,
    center: Tensor | float | Sequence[Any] | None = None,
    center_row: Tensor | float | Sequence[Any] | None = None,
    source_to_axis: Tensor | float | Sequence[Any] | None = None,
    source_to_detector: Tensor | float | Sequence[Any] | None = None,
    origins: Tensor | float | Sequence[Any] | None = None,
    directions: Tensor | float | Sequence[Any] | None = None,
) -> Tensor:
    """Integrate a volume along every ray of a geometry (the X-ray transform)."""

def repulsion_nll(
    xyz: Tensor,
    indices: Topology | Tensor,
    distances: float | Tensor,
    sigmas: float | Tensor,
    *,
    transforms: Tensor | None = None,
    reduction: str = "sum",
    validate: bool = False,
) -> Tensor:
    """Keep atoms that are not bonded from clashing."""

def rice_xray_nll(
    f_obs: Tensor,
    f_calc: Tensor,
    variance: float | Tensor,
    centric: bool | Tensor,
    mask: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    reduction: str = "sum",
    validate: bool = False,
) -> Tensor:
    """Compute the Rice negative log-likelihood of amplitudes, given an imperfect model."""

def sigma_floor(sigma: Tensor, *, validate: bool = False) -> Tensor:
    """Compute a tenth of the lower median of the finite sigmas, or 0 if there are none."""

def smooth_l1(
    input: Tensor,
    target: Tensor,
    *,
    beta: float | Tensor = 1.0,
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Tensor:
    """Compute the absolute error with its kink rounded off, which is Huber's loss over beta."""

def soft_margin(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    validate: bool = False,
) -> Tensor:
    """Compute the logistic loss of predicted scores, for labels of +1 and -1."""

def structure_factors(
    xyz: Tensor,
    adp: Tensor,
    occupancies: Tensor,
    diffraction: Diffraction,
    *,
    validate: bool = False,
) -> Tensor:
    """Compute each reflection's structure factor from an atomic model."""

def torsion_nll(
    xyz: Tensor,
    indices: Topology | Tensor,
    references_deg: float | Tensor,
    sigmas_deg: float | Tensor,
    periods: int | Tensor,
    *,
    reduction: str = "sum",
    validate: bool = False,
) -> Tensor:
    """Restrain each dihedral angle to the nearest of its von Mises wells."""

def total_variation(
    volume: Tensor,
    *,
    smoothing: float | Tensor,
    validate: bool = False,
    axes: int | Sequence[int] = (-3, -2, -1),
    reduction: str = "sum",
) -> Tensor:
    """Compute a volume's smoothed isotropic total variation, which favours sharp edges."""

def transmission_nll(
    L: Tensor,
    counts: Tensor,
    n0: float | Tensor,
    *,
    exposure: Tensor | None = None,
    background: float | Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "sum",
    validate: bool = False,
) -> Tensor:
    """Compute the Poisson negative log-likelihood of counts that were measured behind an object."""

def transmit(
    L: Tensor,
    n0: float | Tensor | None = None,
    *,
    allow_negative: bool = False,
    outputs: str | Sequence[str] | None = None,
    validate: bool = False,
) -> _Transmission:
    """Attenuate a beam by the Beer-Lambert law, T = exp(-L)."""

def transmit_spectral(
    paths: Tensor, weights: Tensor, mu: Tensor, *, logged: bool = False, validate: bool = False
) -> Tensor:
    """Attenuate a polychromatic beam, which models beam hardening."""
