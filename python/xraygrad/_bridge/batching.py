"""Batches in PyTorch and JAX: any number of leading axes, and the rule for ``vmap``."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from xraygrad._bridge.bridge import GRADIENTS, UNREAD_SHAPE, Bridge, result_shape
from xraygrad._bridge.derivatives import Apply, Arrays
from xraygrad._core.arguments import Shape
from xraygrad._core.elementwise.broadcasting import can_broadcast
from xraygrad._core.elementwise.operator import ElementwiseOperator
from xraygrad._core.inputs import Axes
from xraygrad._core.operator import (
    ArrayLibrary,
    gradient_name,
    second_tangent_name,
    seed_name,
    tangent_name,
)
from xraygrad_kernels.elementwise.program import Role


def _leading_shape(shape: Shape, elements: list[Axes], lengths: dict[str, int]) -> Shape:
    """Return what comes before the last axes that one element of a batch has, if any fit."""
    for axes in elements:
        own = shape[-len(axes) :]
        expected = [int(axis) if axis.isdigit() else lengths.get(axis) for axis in axes]
        pairs = zip(own, expected, strict=False)
        if len(own) == len(axes) and all(want is None or have == want for have, want in pairs):
            lengths.update(zip(axes, own, strict=True))
            return tuple(shape[: -len(axes)])
    return ()


def flatten_leading_axes(bridge: Bridge, arguments: dict[str, Any], library: ArrayLibrary) -> Shape:
    """Make one batch axis of several, in place. Return those that were joined, if any were."""
    for name, elements in bridge.element_axes.items():
        if getattr(arguments[name], "ndim", 0) > len(elements[-1]) + 1:
            break
    else:
        return ()
    given = [name for name in bridge.element_axes if isinstance(arguments[name], library.array)]
    lengths: dict[str, int] = {}
    leading = {
        k: _leading_shape(arguments[k].shape, bridge.element_axes[k], lengths) for k in given
    }
    batched = [name for name in given if leading[name]]
    if all(len(leading[name]) == 1 for name in batched):
        return ()
    for index, name in enumerate(batched):
        for other in batched[:index]:
            has_same_axes = len(leading[name]) == len(leading[other])
            if not (has_same_axes and can_broadcast(leading[name], leading[other])):
                raise bridge.operator.error(
                    f"{name} is a batch of shape {leading[name]}, but {other} is one of shape "
                    f"{leading[other]}: give both the same axes, each of one length or of length 1"
                )
    common = tuple(library.broadcast_shapes(*[leading[name] for name in batched]))
    for name in batched:
        own = arguments[name].shape[len(common) :]
        spread = library.broadcast_to(arguments[name], (*common, *own))
        arguments[name] = spread.reshape(math.prod(common), *own)
    arguments["known_batches"] = tuple(batched)
    return common


def restore_leading_axes(result: Any, leading: Shape, reduction: str | None) -> Any:
    """Give a result the axes that :func:`flatten_leading_axes` joined."""
    if reduction == "batch":
        return result.reshape(leading[0], math.prod(leading[1:])).sum(1)
    return result.reshape(*leading, *result.shape[1:]) if result.ndim else result


class Vmap:
    """A call that is to be made for each index along the first axis of some of its arrays.

    Where the operator's kernels can take that axis as a batch, one call does it all.

    Args:
        call: The arguments, as ``derivatives`` describes them.
        mapped: The arrays among them that have the extra axis.
        size: Its length.
        types: The type of each array, without that axis.
    """

    def __init__(
        self,
        bridge: Bridge,
        call: Mapping[str, Any],
        mapped: Collection[str],
        size: int,
        types: Mapping[str, Any],
        library: ArrayLibrary,
    ) -> None:
        self._bridge, self._call, self._mapped = bridge, dict(call), mapped
        self._size, self._library = size, library
        self._recipe = bridge.outline({**call, **types})
        self._operator: Any = self._recipe.operator
        self._shapes = {
            name: tuple(call[name].shape[1:] if name in mapped else call[name].shape)
            for name in types
        }
        if UNREAD_SHAPE in call:
            self._shapes[self._operator.linear_in] = call[UNREAD_SHAPE]
        #: The inputs that differ along the axis, or whose tangents or gradients do.
        self._varying = [
            name
            for name in bridge.arguments
            if name in call.get(GRADIENTS, ())
            or any(k in mapped for k in self._with_tangents(name))
        ]

    def _with_tangents(self, name: str) -> list[str]:
        return [k for k in (name, tangent_name(name), second_tangent_name(name)) if k in self._call]

    def run(self, apply: Apply, loop: Callable[[Apply, Arrays], Arrays]) -> Arrays:
        """Return the results, each with the extra axis first.

        Args:
            apply: Makes one call.
            loop: Applies a function at each index of these arrays, and stacks what it returns.
        """
        operator, call = self._operator, dict(self._call)
        is_total = any(output.total for output in operator.outputs.values())
        divisor = operator.mean_divisor if call.get("reduction") != "sum" else 1
        if not self._has_batch_kernels(is_total) or (is_total and divisor is None):
            return loop(lambda each: apply(call | each), {k: call[k] for k in self._mapped})
        if is_total:
            call["reduction"] = "batch"
        is_elementwise = isinstance(operator, ElementwiseOperator)
        output_shape = self._spread(call) if is_elementwise else self._stack(call)
        for name in filter(call.__contains__, map(seed_name, operator.outputs)):
            seed = self._for_each_index(name)
            call[name] = (
                seed.reshape(output_shape) / divisor if is_total else seed.reshape(output_shape)
            )
        results = apply(call)
        for name in call.get(GRADIENTS, ()) if is_elementwise else ():
            results[gradient_name(name)] = self._sum_to_input(results[gradient_name(name)], name)
        for name, output in self._recipe.writes.items():
            result = results[name].reshape(self._size, *result_shape(output, self._shapes))
            results[name] = result / divisor if output.total and divisor != 1 else result
        return results

    def _has_batch_kernels(self, is_total: bool) -> bool:
        operator = self._operator
        if is_total and "reduction" not in operator.inputs:
            return False
        if isinstance(operator, ElementwiseOperator):
            return not any(name in self._varying for name in operator.pooled_inputs)
        if operator.batched:  # The new axis is joined to the batch that the call already has.
            return not is_total and operator.batched.issuperset(self._varying)
        return all(name in self._bridge.element_axes for name in self._varying)

    def _for_each_index(self, name: str) -> Any:
        """Return an array with the extra axis, along which it is repeated if it is not mapped."""
        array = self._call[name]
        if name in self._mapped:
            return array
        return self._library.broadcast_to(array, (self._size, *array.shape))

    def _stack(self, call: dict[str, Any]) -> Shape:
        """Make the extra axis the operator's batch axis, and return the outputs' shape."""
        operator = self._operator

        def joined(shape: Shape) -> Shape:
            return (self._size * shape[0], *shape[1:]) if operator.batched else (self._size, *shape)

        call["known_batches"] = tuple(sorted(operator.batched or self._varying))
        for name in call["known_batches"]:
            for key in self._with_tangents(name):
                call[key] = self._for_each_index(key).reshape(joined(self._shapes[name]))
            if name not in call:
                call[UNREAD_SHAPE] = joined(call[UNREAD_SHAPE])
        return joined(result_shape(next(iter(operator.outputs.values())), self._shapes))

    def _aligned(self, name: str) -> Shape:
        """Return the shape in which an elementwise input would broadcast by NumPy's rule."""
        array, full = self._operator.arrays[name], self._operator.shape
        if array.size == self._operator.size:
            return full
        shape = () if array.size == 1 else array.shape
        ones = (1,) * (len(full) - len(shape))
        return shape + ones if self._operator.operands[name].role is Role.LEADING else ones + shape

    def _spread(self, call: dict[str, Any]) -> Shape:
        """Give each index a row that holds all its elements, and return the outputs' shape."""
        operator = self._operator
        rows, columns = self._size, operator.size
        if self._call.get("reduction") == "batch":
            rows, columns = rows * operator.shape[0], math.prod(operator.shape[1:])
        for name in operator.arrays:
            if name in self._varying or operator.operands[name].role is not Role.DEVICE_SCALAR:
                for key in self._with_tangents(name):
                    aligned = self._for_each_index(key).reshape(self._size, *self._aligned(name))
                    spread = self._library.broadcast_to(aligned, (self._size, *operator.shape))
                    call[key] = spread.reshape(rows, columns)
        return (rows,) if call.get("reduction") == "batch" else (rows, columns)

    def _sum_to_input(self, gradient: Any, name: str) -> Any:
        """Sum a gradient over the elements that share one of the input's."""
        full = self._operator.shape
        axes = tuple(1 + k for k, length in enumerate(self._aligned(name)) if length != full[k])
        return gradient.reshape(self._size, *full).sum(axes) if axes else gradient
