"""How an operator declares its arguments."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import warp as wp

from xraygrad._core.arguments import Shape, require_choice, require_number
from xraygrad._util.errors import ContractError
from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.domains import FINITE, Domain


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

    def shapes(self) -> list[list[str]]:
        """Return the axes of each shape that the array may have."""
        return [re.findall(r"\w+", axes) for axes in re.findall(r"\((.*?)\)", self.shape)]

    def check_shape(self, name: str, shape: Shape, lengths: dict[str, int]) -> None:
        """Refuse a shape that does not fit, and add the axes that are new to ``lengths``."""
        for axes in self.shapes():
            found = dict(zip(axes, shape, strict=False)) | lengths
            if tuple(int(axis) if axis.isdigit() else found.get(axis) for axis in axes) == shape:
                lengths.update(found)
                return
        if self.shape:
            expected = re.sub(r"\w+", lambda word: str(lengths.get(word[0], word[0])), self.shape)
            meaning = "" if expected == self.shape else f", which is {self.shape}"
            raise ContractError(f"{name} has shape {shape} and must have shape {expected}{meaning}")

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
POSITIONS = Input("(atoms, 3)", (SameAsFirst, wp.vec3f, wp.vec3d), differentiable=True)
