from xraygrad import crystal as crystal
from xraygrad import ct as ct
from xraygrad._core.jvp import jvp as jvp
from xraygrad._core.operator import Guarantee as Guarantee
from xraygrad._core.plan import Plan as Plan
from xraygrad._core.plan import plan as plan
from xraygrad._core.workspace import Workspace as Workspace
from xraygrad._core.workspace import default_workspace as default_workspace
from xraygrad._ops.diffraction.experiment import Diffraction as Diffraction
from xraygrad._ops.diffraction.structure_factors import structure_factors as structure_factors
from xraygrad._ops.diffraction.structure_factors import (
    structure_factors_vjp as structure_factors_vjp,
)
from xraygrad._ops.losses.amplitudes import gaussian_xray_nll as gaussian_xray_nll
from xraygrad._ops.losses.amplitudes import gaussian_xray_nll_vjp as gaussian_xray_nll_vjp
from xraygrad._ops.losses.amplitudes import rice_xray_nll as rice_xray_nll
from xraygrad._ops.losses.amplitudes import rice_xray_nll_vjp as rice_xray_nll_vjp
from xraygrad._ops.losses.define import define_loss as define_loss
from xraygrad._ops.losses.probability import bce as bce
from xraygrad._ops.losses.probability import bce_vjp as bce_vjp
from xraygrad._ops.losses.probability import bce_with_logits as bce_with_logits
from xraygrad._ops.losses.probability import bce_with_logits_vjp as bce_with_logits_vjp
from xraygrad._ops.losses.probability import kl_div as kl_div
from xraygrad._ops.losses.probability import kl_div_vjp as kl_div_vjp
from xraygrad._ops.losses.probability import poisson_nll as poisson_nll
from xraygrad._ops.losses.probability import poisson_nll_vjp as poisson_nll_vjp
from xraygrad._ops.losses.probability import soft_margin as soft_margin
from xraygrad._ops.losses.probability import soft_margin_vjp as soft_margin_vjp
from xraygrad._ops.losses.regression import gaussian_nll as gaussian_nll
from xraygrad._ops.losses.regression import gaussian_nll_vjp as gaussian_nll_vjp
from xraygrad._ops.losses.regression import huber as huber
from xraygrad._ops.losses.regression import huber_vjp as huber_vjp
from xraygrad._ops.losses.regression import l1 as l1
from xraygrad._ops.losses.regression import l1_vjp as l1_vjp
from xraygrad._ops.losses.regression import mse as mse
from xraygrad._ops.losses.regression import mse_vjp as mse_vjp
from xraygrad._ops.losses.regression import smooth_l1 as smooth_l1
from xraygrad._ops.losses.regression import smooth_l1_vjp as smooth_l1_vjp
from xraygrad._ops.losses.sigma_floor import sigma_floor as sigma_floor
from xraygrad._ops.projection.fbp import fbp as fbp
from xraygrad._ops.projection.fbp import fbp_vjp as fbp_vjp
from xraygrad._ops.projection.geometry import ConeBeam as ConeBeam
from xraygrad._ops.projection.geometry import ConeVectors as ConeVectors
from xraygrad._ops.projection.geometry import ParallelBeam as ParallelBeam
from xraygrad._ops.projection.geometry import Rays as Rays
from xraygrad._ops.projection.operators import backproject as backproject
from xraygrad._ops.projection.operators import backproject_vjp as backproject_vjp
from xraygrad._ops.projection.operators import project as project
from xraygrad._ops.projection.operators import project_vjp as project_vjp
from xraygrad._ops.restraints.stereochemistry import angle_nll as angle_nll
from xraygrad._ops.restraints.stereochemistry import angle_nll_vjp as angle_nll_vjp
from xraygrad._ops.restraints.stereochemistry import bond_nll as bond_nll
from xraygrad._ops.restraints.stereochemistry import bond_nll_vjp as bond_nll_vjp
from xraygrad._ops.restraints.stereochemistry import chiral_nll as chiral_nll
from xraygrad._ops.restraints.stereochemistry import chiral_nll_vjp as chiral_nll_vjp
from xraygrad._ops.restraints.stereochemistry import plane_nll as plane_nll
from xraygrad._ops.restraints.stereochemistry import plane_nll_vjp as plane_nll_vjp
from xraygrad._ops.restraints.stereochemistry import repulsion_nll as repulsion_nll
from xraygrad._ops.restraints.stereochemistry import repulsion_nll_vjp as repulsion_nll_vjp
from xraygrad._ops.restraints.topology import Topology as Topology
from xraygrad._ops.restraints.torsions import dihedral_angles as dihedral_angles
from xraygrad._ops.restraints.torsions import dihedral_angles_vjp as dihedral_angles_vjp
from xraygrad._ops.restraints.torsions import omega_nll as omega_nll
from xraygrad._ops.restraints.torsions import omega_nll_vjp as omega_nll_vjp
from xraygrad._ops.restraints.torsions import torsion_nll as torsion_nll
from xraygrad._ops.restraints.torsions import torsion_nll_vjp as torsion_nll_vjp
from xraygrad._ops.total_variation import total_variation as total_variation
from xraygrad._ops.total_variation import total_variation_vjp as total_variation_vjp
from xraygrad._ops.transmission.beer_lambert import Transmission as Transmission
from xraygrad._ops.transmission.beer_lambert import (
    optical_depth_from_removed as optical_depth_from_removed,
)
from xraygrad._ops.transmission.beer_lambert import (
    optical_depth_from_removed_vjp as optical_depth_from_removed_vjp,
)
from xraygrad._ops.transmission.beer_lambert import transmission_vjp as transmission_vjp
from xraygrad._ops.transmission.beer_lambert import transmit as transmit
from xraygrad._ops.transmission.likelihood import transmission_nll as transmission_nll
from xraygrad._ops.transmission.likelihood import transmission_nll_vjp as transmission_nll_vjp
from xraygrad._ops.transmission.spectral import transmit_spectral as transmit_spectral
from xraygrad._ops.transmission.spectral import transmit_spectral_vjp as transmit_spectral_vjp
from xraygrad._ops.transmission.workspace import TransmissionSpec as TransmissionSpec
from xraygrad._ops.transmission.workspace import TransmissionWorkspace as TransmissionWorkspace
from xraygrad._ops.transmission.workspace import prepare_transmission as prepare_transmission
from xraygrad._optim.check_gradient import check_gradient as check_gradient
from xraygrad._optim.fit_volume import fit_volume as fit_volume
from xraygrad._optim.minimize import MinimizeResult as MinimizeResult
from xraygrad._optim.minimize import minimize as minimize
from xraygrad._util.errors import ContractError as ContractError
from xraygrad._util.errors import DeviceMemoryError as DeviceMemoryError
from xraygrad._util.errors import GradientRangeError as GradientRangeError
from xraygrad._util.errors import NumericalError as NumericalError
from xraygrad._util.errors import TransmissionError as TransmissionError
from xraygrad._util.errors import XraygradError as XraygradError

__version__: str
