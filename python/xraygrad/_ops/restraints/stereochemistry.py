"""Restraints on bonds, angles, chiral centres, planes and contacts."""

from dataclasses import replace
from typing import Any

import warp as wp

from xraygrad._core.arguments import Array
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.inputs import Input
from xraygrad._core.workspace import Workspace
from xraygrad._ops.restraints.operator import (
    BOOL_PARAMETER,
    NON_NEGATIVE_PARAMETER,
    PARAMETER,
    POSITIVE_PARAMETER,
    Restraint,
    restraint_inputs,
)
from xraygrad._ops.restraints.topology import Topology
from xraygrad_kernels.restraints import stereochemistry as kernels
from xraygrad_kernels.runtime.domains import interval


# region book:bond
class BondNll(Restraint):
    function, arity = kernels.bond_nll, 2
    inputs = restraint_inputs(references=NON_NEGATIVE_PARAMETER, sigmas=POSITIVE_PARAMETER)
    # endregion book:bond


class AngleNll(Restraint):
    function, arity = kernels.angle_nll, 3
    inputs = restraint_inputs(
        references_deg=replace(PARAMETER, domain=interval("[0, 180]")),
        sigmas_deg=POSITIVE_PARAMETER,
    )


class ChiralNll(Restraint):
    function, arity = kernels.chiral_nll, 4
    inputs = restraint_inputs(
        references=PARAMETER, sigmas=POSITIVE_PARAMETER, either_hand=BOOL_PARAMETER
    )


class PlaneNll(Restraint):
    arity = 0
    inputs = restraint_inputs(sigmas=POSITIVE_PARAMETER)

    def row_function(self, jvp: bool) -> Any:
        return kernels.plane_nll(self.real, jvp)


class RepulsionNll(Restraint):
    function, arity = kernels.repulsion_nll, 2
    inputs = restraint_inputs(
        distances=NON_NEGATIVE_PARAMETER,
        sigmas=POSITIVE_PARAMETER,
        transforms=Input("(restraints, 3, 4)", optional=True),
    )


@operator(BondNll)
def bond_nll(
    xyz: Array,
    indices: Topology | Array,
    references: float | Array,
    sigmas: float | Array,
    *,
    reduction: str = "sum",
    out: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Restrain bond lengths to their ideal values.

    Each row gives the Gaussian negative log-likelihood ½((d - reference)/σ)² + log σ + ½log 2π of
    its atoms' distance d.

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold two bonded atoms. An int32 or int64 array of
            them also serves, but builds a topology at every call, which waits for the device.
        references: The ideal length, in Å; non-negative.
        sigmas: Its standard deviation σ, in Å; positive.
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
    return call(bond_nll, locals())


@vjp_of(bond_nll)
def bond_nll_vjp(
    xyz: Array,
    indices: Topology | Array,
    references: float | Array,
    sigmas: float | Array,
    *,
    reduction: str = "sum",
    seed: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`bond_nll`.

    Each row gives the Gaussian negative log-likelihood ½((d - reference)/σ)² + log σ + ½log 2π of
    its atoms' distance d.

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named.

    An atom's gradient is the seed times the row's derivative, summed over the rows that hold the
    atom. It overwrites the gradient's array. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold two bonded atoms. An int32 or int64 array of
            them also serves, but builds a topology at every call, which waits for the device.
        references: The ideal length, in Å; non-negative.
        sigmas: Its standard deviation σ, in Å; positive.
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
    return call(bond_nll_vjp, locals())


@operator(AngleNll)
def angle_nll(
    xyz: Array,
    indices: Topology | Array,
    references_deg: float | Array,
    sigmas_deg: float | Array,
    *,
    reduction: str = "sum",
    out: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Restrain bond angles to their ideal values.

    Each row gives the Gaussian negative log-likelihood ½((θ - reference)/σ)² + log σ + ½log 2π of
    its angle θ, with all three in radians. Three atoms in line get no gradient.

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold three atoms, with the vertex in the middle. An
            int32 or int64 array of them also serves, but builds a topology at every call, which
            waits for the device.
        references_deg: The ideal angle, in degrees from 0 to 180.
        sigmas_deg: Its standard deviation σ, in degrees; positive.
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
    return call(angle_nll, locals())


@vjp_of(angle_nll)
def angle_nll_vjp(
    xyz: Array,
    indices: Topology | Array,
    references_deg: float | Array,
    sigmas_deg: float | Array,
    *,
    reduction: str = "sum",
    seed: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`angle_nll`.

    Each row gives the Gaussian negative log-likelihood ½((θ - reference)/σ)² + log σ + ½log 2π of
    its angle θ, with all three in radians.

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named.

    An atom's gradient is the seed times the row's derivative, summed over the rows that hold the
    atom. It overwrites the gradient's array. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold three atoms, with the vertex in the middle. An
            int32 or int64 array of them also serves, but builds a topology at every call, which
            waits for the device.
        references_deg: The ideal angle, in degrees from 0 to 180.
        sigmas_deg: Its standard deviation σ, in degrees; positive.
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
    return call(angle_nll_vjp, locals())


@operator(ChiralNll)
def chiral_nll(
    xyz: Array,
    indices: Topology | Array,
    references: float | Array,
    sigmas: float | Array,
    *,
    either_hand: bool | Array = False,
    reduction: str = "sum",
    out: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Restrain chiral volumes to their ideal values.

    Each row gives the Gaussian negative log-likelihood ½((V - reference)/σ)² + log σ + ½log 2π of V
    = a·(b × c), where a, b and c run from the centre to its neighbours.

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold a chiral centre and then three of its
            neighbours. An int32 or int64 array of them also serves, but builds a topology at every
            call, which waits for the device.
        references: The ideal signed volume, in Å³.
        sigmas: Its standard deviation σ, in Å³; positive.
        either_hand: Where it is true, the reference takes the sign of the volume. An array is bool
            or uint8.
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
    return call(chiral_nll, locals())


@vjp_of(chiral_nll)
def chiral_nll_vjp(
    xyz: Array,
    indices: Topology | Array,
    references: float | Array,
    sigmas: float | Array,
    *,
    either_hand: bool | Array = False,
    reduction: str = "sum",
    seed: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`chiral_nll`.

    Each row gives the Gaussian negative log-likelihood ½((V - reference)/σ)² + log σ + ½log 2π of V
    = a·(b × c), where a, b and c run from the centre to its neighbours.

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named.

    An atom's gradient is the seed times the row's derivative, summed over the rows that hold the
    atom. It overwrites the gradient's array. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold a chiral centre and then three of its
            neighbours. An int32 or int64 array of them also serves, but builds a topology at every
            call, which waits for the device.
        references: The ideal signed volume, in Å³.
        sigmas: Its standard deviation σ, in Å³; positive.
        either_hand: Where it is true, the reference takes the sign of the volume. An array is bool
            or uint8.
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
    return call(chiral_nll_vjp, locals())


@operator(PlaneNll)
def plane_nll(
    xyz: Array,
    indices: Topology | Array,
    sigmas: float | Array,
    *,
    reduction: str = "sum",
    out: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Restrain groups of atoms to be planar.

    Each row gives the sum over its atoms of ½(h/σ)² + log σ + ½log 2π, where h is the atom's height
    above the row's least-squares plane.

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold the atoms of one plane, of any number. An int32
            or int64 array of them also serves, but builds a topology at every call, which waits for
            the device.
        sigmas: The standard deviation σ of an atom's height, in Å; positive.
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
    return call(plane_nll, locals())


@vjp_of(plane_nll)
def plane_nll_vjp(
    xyz: Array,
    indices: Topology | Array,
    sigmas: float | Array,
    *,
    reduction: str = "sum",
    seed: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`plane_nll`.

    Each row gives the sum over its atoms of ½(h/σ)² + log σ + ½log 2π, where h is the atom's height
    above the row's least-squares plane.

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named.

    An atom's gradient is the seed times the row's derivative, summed over the rows that hold the
    atom. It overwrites the gradient's array. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold the atoms of one plane, of any number. An int32
            or int64 array of them also serves, but builds a topology at every call, which waits for
            the device.
        sigmas: The standard deviation σ of an atom's height, in Å; positive.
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
    return call(plane_nll_vjp, locals())


@operator(RepulsionNll)
def repulsion_nll(
    xyz: Array,
    indices: Topology | Array,
    distances: float | Array,
    sigmas: float | Array,
    *,
    transforms: Array | None = None,
    reduction: str = "sum",
    out: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Keep atoms that are not bonded from clashing.

    Each row gives ½((d₀ - d)/σ)² if its atoms' distance d is below d₀, and 0 otherwise.

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold two atoms that are not bonded. An int32 or
            int64 array of them also serves, but builds a topology at every call, which waits for
            the device.
        distances: The distance d₀ at which repulsion starts, in Å; non-negative.
        sigmas: The standard deviation σ of an overlap, in Å; positive.
        transforms: (rows, 3, 4) matrices [R | t], in the float type of ``xyz``. Each row's second
            atom is taken at R·x + t, which is how a symmetry mate is reached.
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
    return call(repulsion_nll, locals())


@vjp_of(repulsion_nll)
def repulsion_nll_vjp(
    xyz: Array,
    indices: Topology | Array,
    distances: float | Array,
    sigmas: float | Array,
    *,
    transforms: Array | None = None,
    reduction: str = "sum",
    seed: Array | None = None,
    out_grad_xyz: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`repulsion_nll`.

    Each row gives ½((d₀ - d)/σ)² if its atoms' distance d is below d₀, and 0 otherwise.

    A parameter is one number for all rows, or an array with an entry for each row, in the float
    type of ``xyz`` unless another type is named.

    An atom's gradient is the seed times the row's derivative, summed over the rows that hold the
    atom. It overwrites the gradient's array. See :doc:`/restraints`.

    Args:
        xyz: Positions in Å: (atoms,) of ``wp.vec3`` or ``wp.vec3d``, or (atoms, 3) in float32 or
            float64. A leading batch axis holds conformers, which share all other inputs.
        indices: A :class:`Topology` whose rows hold two atoms that are not bonded. An int32 or
            int64 array of them also serves, but builds a topology at every call, which waits for
            the device.
        distances: The distance d₀ at which repulsion starts, in Å; non-negative.
        sigmas: The standard deviation σ of an overlap, in Å; positive.
        transforms: (rows, 3, 4) matrices [R | t], in the float type of ``xyz``. Each row's second
            atom is taken at R·x + t, which is how a symmetry mate is reached.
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
    return call(repulsion_nll_vjp, locals())
