"""Dihedral angles, and the restraints on them."""

from dataclasses import replace

import warp as wp

from xraygrad._core.arguments import Array
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.inputs import POSITIONS
from xraygrad._core.workspace import Workspace
from xraygrad._ops.restraints.operator import (
    BOOL_PARAMETER,
    NON_NEGATIVE_PARAMETER,
    PARAMETER,
    Restraint,
    restraint_inputs,
)
from xraygrad._ops.restraints.topology import Topology
from xraygrad_kernels.restraints import torsions as kernels
from xraygrad_kernels.runtime.domains import interval


class DihedralAngles(Restraint):
    function, arity = kernels.dihedral_angles, 4
    inputs = {"xyz": POSITIONS}


class OmegaNll(Restraint):
    function, arity = kernels.omega_nll, 4
    inputs = restraint_inputs(
        sigmas_deg=NON_NEGATIVE_PARAMETER,
        is_proline=BOOL_PARAMETER,
        w_cis_proline=replace(PARAMETER, domain=interval("[0, 1]")),
        w_cis_general=replace(PARAMETER, domain=interval("[0, 1]")),
    )
    positional_in_torch = ("w_cis_proline", "w_cis_general")  # TorchRef takes them so.


class TorsionNll(Restraint):
    function, arity = kernels.torsion_nll, 4
    inputs = restraint_inputs(
        references_deg=PARAMETER,
        sigmas_deg=NON_NEGATIVE_PARAMETER,
        periods=replace(PARAMETER, dtypes=(wp.int32, wp.int64), domain=None),
    )


@operator(DihedralAngles)
def dihedral_angles(
    xyz: Array,
    indices: Topology | Array,
    *,
    out: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Compute the dihedral (torsion) angle of each row of four atoms.

    It is the angle between the planes of atoms 1-2-3 and 2-3-4, with the IUPAC sign. It is 0, with
    no gradient, if three successive atoms are in line. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold four atoms in a chain. An int32 or int64 array
            of them also serves, but builds a topology at every call, which waits for the device.
        out: Receives the result. It is allocated if it is left out.
        out_grad_xyz: Receives the gradient in ``xyz``, from the same pass as the result. It has
            that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        The angles in radians in (-π, π], in the float type of ``xyz``: (rows,) or (batch, rows).
    """
    return call(dihedral_angles, locals())


@vjp_of(dihedral_angles)
def dihedral_angles_vjp(
    xyz: Array,
    indices: Topology | Array,
    *,
    seed: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`dihedral_angles`.

    An atom's gradient is the sum of seed·∂φ/∂xyz over the rows that hold it, where φ is the row's
    dihedral angle in radians. It overwrites the gradient's array. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold four atoms in a chain. An int32 or int64 array
            of them also serves, but builds a topology at every call, which waits for the device.
        seed: The gradient in the angles, per radian, in the float type of ``xyz``: (rows,) or
            (batch, rows).
        out_grad_xyz: Receives the gradient in ``xyz``. It has that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(dihedral_angles_vjp, locals())


@operator(OmegaNll)
def omega_nll(
    xyz: Array,
    indices: Topology | Array,
    sigmas_deg: float | Array,
    is_proline: bool | Array,
    *,
    w_cis_proline: float | Array = 0.05,
    w_cis_general: float | Array = 0.0005,
    reduction: str = "sum",
    out: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Restrain peptide bonds to be planar, by a mixture of trans and cis von Mises wells.

    Each row gives the negative log-likelihood log(2π·I₀(κ)) - log((1 - w)·exp(-κ·cos ω) +
    w·exp(κ·cos ω)) of its dihedral angle ω. Here κ = 1/σ², with σ in radians, is clamped to [1e-3,
    1e4].

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold the Cα, C, N and Cα of each peptide bond. An
            int32 or int64 array of them also serves, but builds a topology at every call, which
            waits for the device.
        sigmas_deg: The width σ of the wells, in degrees; non-negative.
        is_proline: Whether the second residue is proline. An array is bool or uint8.
        w_cis_proline: The weight w of the cis well before proline, in [0, 1].
        w_cis_general: Its weight before any other residue.
        reduction: ``"sum"`` or ``"mean"`` of all rows of all conformers, ``"batch"`` for each
            conformer's sum, or ``"none"``.
        out: Receives the result. It is allocated if it is left out.
        out_grad_xyz: Receives the gradient in ``xyz``, from the same pass as the result. It has
            that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        An array in the float type of ``xyz``: (1,) for a sum or a mean, which may also be float64;
        (batch,) for ``"batch"``; and (rows,) or (batch, rows) for ``"none"``.
    """
    return call(omega_nll, locals())


@vjp_of(omega_nll)
def omega_nll_vjp(
    xyz: Array,
    indices: Topology | Array,
    sigmas_deg: float | Array,
    is_proline: bool | Array,
    *,
    w_cis_proline: float | Array = 0.05,
    w_cis_general: float | Array = 0.0005,
    reduction: str = "sum",
    seed: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`omega_nll`.

    Each row gives the negative log-likelihood log(2π·I₀(κ)) - log((1 - w)·exp(-κ·cos ω) +
    w·exp(κ·cos ω)) of its dihedral angle ω. Here κ = 1/σ², with σ in radians, is clamped to [1e-3,
    1e4].

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named.

    An atom's gradient is the seed times the row's derivative, summed over the rows that hold the
    atom. It overwrites the gradient's array. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold the Cα, C, N and Cα of each peptide bond. An
            int32 or int64 array of them also serves, but builds a topology at every call, which
            waits for the device.
        sigmas_deg: The width σ of the wells, in degrees; non-negative.
        is_proline: Whether the second residue is proline. An array is bool or uint8.
        w_cis_proline: The weight w of the cis well before proline, in [0, 1].
        w_cis_general: Its weight before any other residue.
        reduction: ``"sum"`` or ``"mean"`` of all rows of all conformers, ``"batch"`` for each
            conformer's sum, or ``"none"``.
        seed: The gradient in the result, in the float type of ``xyz``: (1,) for a sum or a mean,
            which may also be float64; (batch,) for ``"batch"``; and (rows,) or (batch, rows) for
            ``"none"``.
        out_grad_xyz: Receives the gradient in ``xyz``. It has that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(omega_nll_vjp, locals())


@operator(TorsionNll)
def torsion_nll(
    xyz: Array,
    indices: Topology | Array,
    references_deg: float | Array,
    sigmas_deg: float | Array,
    periods: int | Array,
    *,
    reduction: str = "sum",
    out: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Restrain each dihedral angle to the nearest of its von Mises wells.

    Each row gives the negative log-likelihood log(2π·I₀(κ)) - κ·cos δ, where δ is the angle to the
    nearest well. Here κ = 1/σ², with σ in radians, is clamped to [1e-3, 1e4].

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold four atoms in a chain. An int32 or int64 array
            of them also serves, but builds a topology at every call, which waits for the device.
        references_deg: The angle of one well, in degrees.
        sigmas_deg: The width σ of the wells, in degrees; non-negative.
        periods: The number of wells in a turn. An array is int32 or int64. A number below 1 counts
            as 1.
        reduction: ``"sum"`` or ``"mean"`` of all rows of all conformers, ``"batch"`` for each
            conformer's sum, or ``"none"``.
        out: Receives the result. It is allocated if it is left out.
        out_grad_xyz: Receives the gradient in ``xyz``, from the same pass as the result. It has
            that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        An array in the float type of ``xyz``: (1,) for a sum or a mean, which may also be float64;
        (batch,) for ``"batch"``; and (rows,) or (batch, rows) for ``"none"``.
    """
    return call(torsion_nll, locals())


@vjp_of(torsion_nll)
def torsion_nll_vjp(
    xyz: Array,
    indices: Topology | Array,
    references_deg: float | Array,
    sigmas_deg: float | Array,
    periods: int | Array,
    *,
    reduction: str = "sum",
    seed: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`torsion_nll`.

    Each row gives the negative log-likelihood log(2π·I₀(κ)) - κ·cos δ, where δ is the angle to the
    nearest well. Here κ = 1/σ², with σ in radians, is clamped to [1e-3, 1e4].

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named.

    An atom's gradient is the seed times the row's derivative, summed over the rows that hold the
    atom. It overwrites the gradient's array. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold four atoms in a chain. An int32 or int64 array
            of them also serves, but builds a topology at every call, which waits for the device.
        references_deg: The angle of one well, in degrees.
        sigmas_deg: The width σ of the wells, in degrees; non-negative.
        periods: The number of wells in a turn. An array is int32 or int64. A number below 1 counts
            as 1.
        reduction: ``"sum"`` or ``"mean"`` of all rows of all conformers, ``"batch"`` for each
            conformer's sum, or ``"none"``.
        seed: The gradient in the result, in the float type of ``xyz``: (1,) for a sum or a mean,
            which may also be float64; (batch,) for ``"batch"``; and (rows,) or (batch, rows) for
            ``"none"``.
        out_grad_xyz: Receives the gradient in ``xyz``. It has that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(torsion_nll_vjp, locals())
