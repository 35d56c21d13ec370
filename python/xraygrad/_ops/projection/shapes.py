"""The shapes of volumes and projections, as the operators of this family check them."""

import math
from collections.abc import Sequence

from xraygrad._core.arguments import MAX_SIZE, Shape, require_array, require_count
from xraygrad._core.inputs import Input, match_shape
from xraygrad._core.operator import Operator
from xraygrad._ops.projection.geometry import ScanGeometry
from xraygrad._util.errors import ContractError
from xraygrad_kernels.projection.geometry_gradients import GRADIENTS_PER_VIEW
from xraygrad_kernels.projection.stacks import bordered

#: Positions along an axis are float32, which resolves 1/16 of a voxel at this length.
MAX_AXIS_LENGTH = 2**20
VOLUME = Input("(slices, ny, nx)", differentiable=True, batched=True)
PROJECTIONS = Input("(views, rows, columns)", differentiable=True, batched=True)


def projections_shape(geometry: ScanGeometry, volume: Shape, batch: int, by_slice: bool) -> Shape:
    """Return the shape of a volume's projections, unless a batch of them is too large to index."""
    slices, ny, nx = volume
    rows = slices if geometry._rows is None else geometry._rows
    views, _, columns = projections = geometry._views, rows, geometry.columns
    planes = bordered(ny) * bordered(nx), bordered(views) * bordered(columns)
    sizes = math.prod(projections), GRADIENTS_PER_VIEW * views
    largest = max(math.prod(volume), *planes, max(batch, 1) * max(sizes))
    axes = (ny, nx, columns) if by_slice else (*volume, rows, columns)
    if largest > MAX_SIZE or max(axes) > MAX_AXIS_LENGTH:
        raise too_large(volume, projections, batch)
    return projections


def too_large(volume: Shape, projections: Shape, batch: int) -> ContractError:
    """Return the error for a call that is too large to index."""
    return ContractError(
        f"a volume of shape {volume} with projections of shape {projections}"
        + (f", in a batch of {batch}," if batch > 1 else "")
        + " is over 2^31 - 1 elements or 2^20 along an axis: work on a part at a time"
    )


def result_volume_shape(operator: Operator) -> Shape:
    """Return the (slices, ny, nx) of an operator's result: its ``shape``, or that of an array."""
    arguments = operator.arguments
    if (shape := arguments.get("shape")) is not None:
        if not isinstance(shape, Sequence) or len(shape) != 3:
            raise ContractError(f"shape must be (slices, ny, nx), not {shape!r}")
        return tuple(require_count("shape", length) for length in shape)
    name = "seed" if "seed" in arguments else "out"
    if name not in arguments:
        raise ContractError("no size for the volume was given: pass shape=(slices, ny, nx)")
    shape = require_array(name, arguments[name]).shape
    allowed = VOLUME.batched_shapes if operator.batched else VOLUME.shapes
    match_shape(name, shape, allowed, operator.lengths, operator._origins)
    return shape[-3:]


def require_projections(
    operator: Operator, geometry: ScanGeometry, volume: Shape, expected: Shape
) -> None:
    """Refuse an operator's ``projections`` unless they have the shape that the geometry gives."""
    if (given := operator.arrays["projections"].shape)[-3:] != expected:
        raise ContractError(
            f"projections has shape {given}, but the geometry and a volume of shape "
            f"{volume} give {expected}, as (views, rows, columns)"
            + (" with one row per slice" if geometry._rows is None else "")
        )
