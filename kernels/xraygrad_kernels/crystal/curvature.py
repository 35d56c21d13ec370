"""The kernels of Chebyshev's iteration for (JᵀJ + D)·x = v, with J sparse and D diagonal."""

import warp as wp

wp.set_module_options({"enable_backward": False})


@wp.struct
class CsrMatrix:
    firsts: wp.array[int]  # (rows + 1,), where each row begins in the other two
    columns: wp.array[int]
    values: wp.array[float]


@wp.func
def _row_times(matrix: CsrMatrix, row: int, x: wp.array[float]) -> float:
    total = float(0.0)
    for k in range(matrix.firsts[row], matrix.firsts[row + 1]):
        total += matrix.values[k] * x[matrix.columns[k]]
    return total


@wp.kernel
def multiply(jacobian: CsrMatrix, x: wp.array[float], product: wp.array[float]) -> None:
    """Compute J·x."""
    row = wp.tid()
    product[row] = _row_times(jacobian, row, x)


@wp.kernel
def iterate(
    momentum: float,  # the share of the last step that is kept
    rate: float,  # the share of the scaled residual that is added to it
    transposed: CsrMatrix,  # Jᵀ
    product: wp.array[float],  # J·x
    diagonal: wp.array[float],  # D
    scale: wp.array[float],  # makes every eigenvalue of scale·(JᵀJ + D) at most 1
    v: wp.array[float],
    step: wp.array[float],
    x: wp.array[float],
) -> None:
    """Take one step towards the solution."""
    k = wp.tid()
    residual = v[k] - diagonal[k] * x[k] - _row_times(transposed, k, product)
    step[k] = momentum * step[k] + rate * scale[k] * residual
    x[k] += step[k]
