"""How an operator declares its arguments."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import warp as wp

from xraygrad._core.arguments import Shape, require_choice, require_number
from xraygrad._util.errors import ContractError
from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.domains import FINITE, Domain

#: A shape in which each length is a name, or a number in digits.
Axes: TypeAlias = tuple[str, ...]


def _parse_shapes(text: str) -> list[Axes]:
    return [tuple(re.findall(r"\w+", axes)) for axes in re.findall(r"\((.*?)\)", text)]


def match_shape(
    name: str,
    shape: Shape,
    allowed: Sequence[Axes],
    lengths: dict[str, int],
    origins: dict[str, str],
) -> Axes:
    """Return the first of the allowed shapes that fits, and note the lengths of its new axes.

    Args:
        name: The argument that has this shape.
        lengths: The lengths of the axes that are known so far.
        origins: The argument from which each of those was taken, if any.
    """
    for axes in allowed:
        found = dict(zip(axes, shape, strict=False)) | lengths
        if tuple(int(axis) if axis.isdigit() else found.get(axis) for axis in axes) == shape:
            origins.update({axis: name for axis in axes if axis not in lengths})
            lengths.update({axis: found[axis] for axis in axes if not axis.isdigit()})
            return axes

    def spell(known: Mapping[str, int]) -> str:
        shapes = [tuple(str(known.get(axis, axis)) for axis in axes) for axes in allowed]
        return " or ".join([str(shape).replace("'", "") for shape in shapes])

    named = [axis for axis in lengths if axis in origins and any(axis in axes for axes in allowed)]
    raise ContractError(
        f"{name} has shape {shape} and must have shape {spell(lengths)}"
        + ("" if spell(lengths) == spell({}) else f", which is {spell({})}")
        + "".join(f"; {origins[axis]} has {axis}={lengths[axis]}" for axis in named)
    )


class SameAsFirst:
    """Among an input's dtypes, this stands for the float type of the operator's first input."""


class Arithmetic:
    """Among an input's dtypes, this stands for the float type in which the operator computes."""


class Number:
    """What an operator sees of a Python number. Its value reaches only the kernel."""


class Choice(NamedTuple):
    """An argument that takes one of a few values, each of which may have kernels of its own."""

    values: tuple[object, ...]


SWITCH = Choice((True, False))


@dataclass(frozen=True)
class Input:
    """An argument that kernels read: an array, a Python number, or either."""

    #: The array's axes, such as "(atoms,) or (atoms, 6)". Axes of one name have one length in all
    #: of a call's inputs. If it is empty, the operator checks the shape itself.
    shape: str = ""
    #: The array's possible dtypes. With none, the input can only be a number.
    dtypes: tuple[DType, ...] = (SameAsFirst,)
    #: The values that it may hold, or None for any.
    domain: Domain | None = FINITE
    #: Whether the array can get a gradient.
    differentiable: bool = False
    #: Whether a Python number may stand for an array that is filled with it.
    number: bool = False
    #: Whether it may be None.
    optional: bool = False
    #: Whether the array may have a batch axis before those of ``shape``. Where that would be
    #: ambiguous, this is instead the batched shapes that are allowed, as in "(batch, 1, 6)".
    batched: bool | str = False

    @functools.cached_property
    def shapes(self) -> list[Axes]:
        """The axes of each shape that the array may have on its own."""
        return _parse_shapes(self.shape)

    @functools.cached_property
    def batched_shapes(self) -> list[Axes]:
        """The axes of each shape that it may have as a batch."""
        if isinstance(self.batched, str):
            return _parse_shapes(self.batched)
        return [("batch", *axes) for axes in self.shapes if self.batched]

    def check_number(self, name: str, value: object, domain: Domain | None, real: DType) -> None:
        """Refuse a number outside the domain, or one that the float type ``real`` cannot hold."""
        if wp.bool in self.dtypes:
            require_choice(name, value, SWITCH.values)
            return
        number = require_number(name, value, domain or FINITE)
        if wp.int32 in self.dtypes and not number.is_integer():
            raise ContractError(f"{name}={number} must be a whole number")
        underflows = 0 < abs(number) <= 2.0**-150
        overflows = 2.0**128 - 2.0**103 <= abs(number) < math.inf
        if real is wp.float32 and (underflows or overflows):
            raise ContractError(
                f"{name}={number} is out of float32's range: rescale it or use float64"
            )


#: The positions of atoms.
POSITIONS = Input(
    "(atoms, 3)", (SameAsFirst, wp.vec3f, wp.vec3d), differentiable=True, batched=True
)
