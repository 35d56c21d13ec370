"""An estimate of the objective's Hessian, whose inverse preconditions the optimiser.

A bond is some thousand times stiffer than the hold of low-resolution data on an atom. Plain L-BFGS
would spend its steps on the bonds, and hardly move a side chain or a loop. The estimate is the
Gauss-Newton Hessian JᵀJ of the stiff restraints, plus a diagonal D for the X-ray target.

References:
    Y. Saad, Iterative Methods for Sparse Linear Systems, 2nd edition (2003), section 12.3.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import gemmi
import numpy as np
import warp as wp
from scipy import sparse

from xraygrad.crystal._intensities import shell_means, shells_of
from xraygrad.crystal._model import Floats, Indices, Model
from xraygrad.crystal._reflections import Reflections
from xraygrad.crystal._terms import Term
from xraygrad_kernels.crystal.curvature import CsrMatrix, iterate, multiply
from xraygrad_kernels.crystal.refinement import B_OFFSET

#: Rows of a Jacobian: each one's atoms (rows, n), and its derivatives in them (rows, n, axes).
Rows = tuple[Indices, Floats]
#: The highest degree of the polynomial that stands for the inverse.
_MOST_STEPS = 16


def xray_curvatures(model: Model, b_factors: Floats, data: Reflections, weights: Floats) -> Floats:
    """Estimate the X-ray target's second derivatives in each atom's position and log B, (2, atoms).

    This is the diagonal of the Gauss-Newton Hessian, averaged over directions and phases.
    ``weights`` are the target's second derivatives in each reflection's amplitude.
    """
    shell = shells_of(data._squares, min_size=1, max_shells=40)
    stol2 = shell_means(shell, data._squares)
    symbols, kinds = np.unique(model.elements, return_inverse=True)
    tables = [gemmi.Element(symbol).it92 for symbol in symbols.tolist()]
    form_factors = np.array([[table.calculate_sf(s) for s in stol2] for table in tables])[kinds]
    scattering = model.occupancies[:, None] * form_factors * np.exp(-np.outer(b_factors, stol2))
    operations = data.space_group.operations()
    images = len(operations) * len(operations.cen_ops)  # centred copies add in phase
    power = scattering**2 * np.bincount(shell, weights) * images / 2
    position = power @ (16 * math.pi**2 / 3 * stol2)
    return np.array([position, power @ stol2**2 * (b_factors + B_OFFSET) ** 2])


def distance_rows(points: Floats, pairs: Indices, factors: Floats) -> Rows:
    """Return the Jacobian of some distances, each times its factor."""
    arms = points[pairs[:, 0]] - points[pairs[:, 1]]
    arms *= (factors / np.maximum(np.linalg.norm(arms, axis=1), 1e-6))[:, None]
    return pairs, np.stack([arms, -arms], axis=1)


def geometry_rows(xyz: Floats, terms: dict[str, Term]) -> Iterator[Rows]:
    """Yield the Jacobians of the bonds, the angles and the planes."""
    bonds, angles, planes = (terms[f"{kind}_nll"] for kind in ("bond", "angle", "plane"))
    yield distance_rows(xyz, bonds.indices, 1 / bonds.parameters["sigmas"])
    # Between bonds of 1.4 Å, an angle acts as a restraint on the distance of its ends.
    half_angles = np.radians(np.minimum(angles.parameters["references_deg"], 150)) / 2
    sigmas = 1.4 * np.cos(half_angles) * np.radians(angles.parameters["sigmas_deg"])
    yield distance_rows(xyz, angles.indices[:, ::2], 1 / sigmas)
    sizes = np.array([len(atoms) for atoms in planes.indices])
    for size in np.unique(sizes[sizes > 3]):
        chosen = np.flatnonzero(sizes == size)
        atoms = np.array([planes.indices[k] for k in chosen])
        arms = xyz[atoms] - xyz[atoms].mean(axis=1, keepdims=True)
        axes = np.linalg.eigh(arms.swapaxes(1, 2) @ arms)[1]
        # The heights that bend a plane are those which neither shift it nor tilt it.
        rigid = np.concatenate([np.ones((*atoms.shape, 1)), arms @ axes[:, :, 1:]], axis=2)
        bends = np.linalg.qr(rigid, mode="complete")[0][:, :, 3:]
        normals = axes[:, :, 0] / planes.parameters["sigmas"][chosen, None]
        derivatives = np.einsum("pab,pi->pbai", bends, normals)
        yield atoms.repeat(size - 3, axis=0), derivatives.reshape(-1, size, 3)


def jacobian_of(rows: Sequence[Rows], points: int) -> sparse.csr_array:
    """Stack some rows into a matrix, with a column for each axis of each point."""
    axes = rows[0][1].shape[2]
    lengths = np.concatenate([np.full(len(atoms), atoms.shape[1] * axes) for atoms, _ in rows])
    columns = np.concatenate([(axes * atoms[..., None] + range(axes)).ravel() for atoms, _ in rows])
    values = np.concatenate([derivatives.ravel() for _, derivatives in rows])
    firsts = np.concatenate([[0], np.cumsum(lengths)])
    return sparse.csr_array((values, columns, firsts), (len(lengths), axes * points))


def _on_device(matrix: sparse.csr_array, device: wp.Device) -> Any:
    uploaded = CsrMatrix()
    uploaded.firsts = wp.array(matrix.indptr, dtype=int, device=device)
    uploaded.columns = wp.array(matrix.indices, dtype=int, device=device)
    uploaded.values = wp.array(matrix.data, dtype=float, device=device)
    return uploaded


class InverseHessian:
    """Multiplies a vector by a polynomial in JᵀJ + D that is close to its inverse.

    The polynomial is Chebyshev's. Unlike conjugate gradients it is linear, as L-BFGS needs, and it
    takes no sums, so nothing waits for the device.
    """

    def __init__(self, jacobian: sparse.csr_array, diagonal: Floats, device: wp.Device) -> None:
        sizes = abs(jacobian)
        bounds = sizes.T @ sizes.sum(axis=1) + diagonal  # Gershgorin's, on the eigenvalues
        # Once they are divided out, most eigenvalues lie between steps⁻² and 1.
        steps = int(np.clip(np.ceil(np.quantile(diagonal / bounds, 0.25) ** -0.5), 2, _MOST_STEPS))
        centre, half_width = (1.01 + steps**-2) / 2, (1.01 - steps**-2) / 2
        self._coefficients, ratio = [(0.0, 1 / centre)], half_width / centre
        for _ in range(steps - 1):
            last, ratio = ratio, 1 / (2 * centre / half_width - ratio)
            self._coefficients.append((ratio * last, 2 * ratio / half_width))

        if not jacobian.shape[0]:  # Warp records no launch of size 0.
            jacobian = sparse.csr_array((1, len(diagonal)))
        rows, columns = jacobian.shape
        self._v, step, self._x, self._product = (
            wp.zeros(size, dtype=float, device=device) for size in (*[columns] * 3, rows)
        )
        vectors = [wp.array(v, dtype=float, device=device) for v in (diagonal, 1 / bounds)]
        matrix, transposed = (_on_device(m, device) for m in (jacobian, jacobian.T.tocsr()))
        # A recorded launch holds only addresses, so these lists keep its arrays alive.
        self._multiplied = [matrix, self._x, self._product]
        self._iterated = [0.0, 0.0, transposed, self._product, *vectors, self._v, step, self._x]
        self._multiply, self._iterate = (
            wp.launch(kernel, size, inputs, device=device, record_cmd=True)
            for kernel, size, inputs in (
                (multiply, rows, self._multiplied),
                (iterate, columns, self._iterated),
            )
        )

    def apply(self, vector: Any) -> None:
        """Replace a float32 vector with its product."""
        wp.copy(self._v, vector)
        self._x.zero_()
        self._product.zero_()
        for number, (momentum, rate) in enumerate(self._coefficients):
            if number:
                self._multiply.launch()
            self._iterate.set_param_at_index(0, momentum)
            self._iterate.set_param_at_index(1, rate)
            self._iterate.launch()
        wp.copy(vector, self._x)
