"""How the transmission operators' inputs broadcast in PyTorch and JAX."""

import math
from collections.abc import Sequence
from typing import Any

from xraygrad._core.arguments import Shape
from xraygrad._core.elementwise.broadcasting import (
    MAX_AXES,
    can_broadcast,
    folded,
    holds_truth_values,
    is_trailing,
    spread,
)
from xraygrad._core.operator import ArrayLibrary
from xraygrad._util.errors import TransmissionError


def broadcast_against_first(
    names: Sequence[str], arguments: dict[str, Any], library: ArrayLibrary
) -> Shape | None:
    """Broadcast the arrays with these names, of which the first is L, as ``Operator`` describes."""
    first, *others = names
    shape, dtype = arguments[first].shape, arguments[first].dtype
    fits = len(shape) <= MAX_AXES
    for name in others:
        array = arguments[name]
        if name == "mask":
            if not holds_truth_values(array, library):
                arguments[name] = library.cast(array, library.bool)
        elif array.dtype != dtype and _is_unsupported_integer(name, str(array.dtype)):
            arguments[name] = library.cast(array, dtype)
        fits = fits and _needs_no_change(name, array.shape, shape)
    if fits:
        return None

    shape = full = tuple(shape)
    seen = {name: _shape_beside(name, tuple(arguments[name].shape), shape) for name in others}
    for name, own in seen.items():
        if not can_broadcast(own, full):
            raise TransmissionError(
                f"{name} has shape {tuple(arguments[name].shape)}, which does not broadcast "
                f"against {first}'s shape {full}"
            )
        if name != "counts" and _enlarges(own, full):
            full = tuple(library.broadcast_shapes(own, full))
    # Warp sees a single number as having one axis.
    if (seen.get("counts", shape) or (1,)) not in (shape or (1,), full):
        raise TransmissionError(f"counts has shape {seen['counts']} and must have shape {full}")
    arguments[first] = spread(arguments[first], full, library)
    for name, own in seen.items():
        array = arguments[name]
        if name == "counts":
            arguments[name] = spread(array, full, library) if full else array
        elif name != "exposure":
            arguments[name] = _spread_over_last_axes(array, full, library)
        elif not own or (len(own) == len(full) and math.prod(own[1:]) == 1):
            arguments[name] = array if array.ndim <= 1 else array.reshape(own[:1])
        else:
            arguments[name] = spread(array.reshape(own), full, library)
    return full if len(full) > MAX_AXES and arguments.get("reduction", "none") == "none" else None


def _needs_no_change(name: str, own: Shape, first: Shape) -> bool:
    """Recognise the usual shapes at once, as a small call would notice the general rule's cost."""
    if name == "exposure":
        return own == first[:1]
    return own == first or (name != "counts" and is_trailing(own, first))


def _is_unsupported_integer(name: str, dtype: str) -> bool:
    return "int" in dtype and not (name == "counts" and dtype.endswith("uint16"))


def _shape_beside(name: str, own: Shape, first: Shape) -> Shape:
    """Return the shape in which an input broadcasts against L, whose shape is ``first``."""
    if name == "exposure" and len(own) not in (0, 1, len(first)):
        raise TransmissionError(
            f"exposure has shape {own}, and must have one axis or as many as L, whose shape is "
            f"{first}"
        )
    if math.prod(own) == 1 and name != "counts":  # One number adds no axes to the result.
        return ()
    return own + (1,) * (len(first) - len(own)) if name == "exposure" else own


def _enlarges(own: Shape, full: Shape) -> bool:
    """Return whether broadcasting against ``own`` would change the shape ``full``."""
    pairs = zip(own[::-1], full[::-1])  # noqa: B905
    return len(own) > len(full) or any(n == 1 and m != 1 for m, n in pairs)


def _spread_over_last_axes(array: Any, full: Shape, library: ArrayLibrary) -> Any:
    """Broadcast an array to the fewest last axes of ``full``, folded, that can hold it."""
    shape = tuple(array.shape)
    if len(full) <= MAX_AXES and is_trailing(shape, full):
        return array
    while shape and shape[0] == 1:
        shape = shape[1:]
    axes, kept = len(shape), folded(full)
    if axes >= len(full):
        return spread(array.reshape(shape), full, library)
    if len(full) > MAX_AXES and axes > 2:  # It varies along the axes that are merged.
        tail, kept = full[1:], kept[1:]
    else:
        tail = kept = full[len(full) - axes :]
    return library.broadcast_to(array.reshape(shape), tail).reshape(kept)
