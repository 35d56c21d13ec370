"""What the elementwise operators' broadcasting rules share.

``torch.compile`` traces all of this, so it is plain Python on shapes and dtypes.
"""

import math
from typing import Any

from xraygrad._core.arguments import Shape
from xraygrad._core.operator import ArrayLibrary

#: Warp's arrays have no more axes than this.
MAX_AXES = 4


def holds_truth_values(array: Any, library: ArrayLibrary) -> bool:
    """Return whether an array can be a mask as it is."""
    return array.dtype == library.bool or str(array.dtype).endswith("uint8")


def is_trailing(shape: Shape, full: Shape) -> bool:
    """Return whether a shape is that of the last axes of another, or of all or none of them."""
    return len(shape) <= len(full) and shape == full[len(full) - len(shape) :]


def can_broadcast(first: Shape, second: Shape) -> bool:
    """Return whether NumPy's rule allows these shapes together."""
    pairs = zip(first[::-1], second[::-1])  # noqa: B905
    return all(m == n or m == 1 or n == 1 for m, n in pairs)


def folded(shape: Shape) -> Shape:
    """Merge axes until Warp can hold the shape. The first and the last two stay as they are."""
    return shape if len(shape) <= MAX_AXES else (shape[0], math.prod(shape[1:-2]), *shape[-2:])


def spread(array: Any, full: Shape, library: ArrayLibrary) -> Any:
    """Broadcast an array to the shape ``full``, folded."""
    if tuple(array.shape) != full:
        array = library.broadcast_to(array, full)
    return array if len(full) <= MAX_AXES else array.reshape(folded(full))
