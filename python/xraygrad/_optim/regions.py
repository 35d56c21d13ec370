"""The memory that a step reads or writes."""

from typing import Any

import warp as wp

from xraygrad._core.arguments import FLOATS, Array, scalars_of


def backing_array(value: Any) -> Array | None:
    """Return the plain array that holds a kernel argument's elements, if it has any."""
    array = value.data if isinstance(value, wp.indexedarray) else value
    return array if isinstance(array, wp.array) and array.size and array.ptr else None


class Region:
    """An array's memory, which it keeps alive so that no other array gets those addresses.

    Args:
        is_whole: Whether the step touches every element, rather than some that are not known.
    """

    def __init__(self, array: Array, is_whole: bool = True) -> None:
        self.array, self.is_whole = array, is_whole
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        self.start: int = array.ptr + sum(reach for reach in reaches if reach < 0)
        self.stop: int = (
            self.start + sum(map(abs, reaches)) + wp.types.type_size_in_bytes(array.dtype)
        )
        #: Equal for two views of the same elements.
        self.layout = (self.start, self.stop, None if array.is_contiguous else array.strides)
        self.scalar_type = scalars_of(array).dtype
        self.has_floats = self.scalar_type in FLOATS or wp.types.type_is_struct(array.dtype)
        #: How far its gradient lies from it. Views pass gradients on only if they agree in this.
        self.gradient_offset = None if array.grad is None else array.grad.ptr - array.ptr

    def covers(self, other: "Region") -> bool:
        """Return whether the step touches every element of the other region."""
        contains = self.array.is_contiguous and self.start <= other.start <= other.stop <= self.stop
        return self.is_whole and (contains or self.layout == other.layout)

    def collides(self, other: "Region") -> bool:
        """Return whether two steps, whose regions overlap, are certain to share an element."""
        are_dense = all(x.is_whole and x.array.is_contiguous for x in (self, other))
        return are_dense or self.covers(other) or other.covers(self)
