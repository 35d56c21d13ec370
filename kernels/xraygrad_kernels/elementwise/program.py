"""What an elementwise kernel computes, as data: the key of the kernel factory."""

from enum import Enum
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.domains import Domain
from xraygrad_kernels.runtime.status import Flag

#: Elements that a CPU work item holds at a time: its buffers stay in the L1 cache.
CPU_WIDTH = 256
#: Threads that a CUDA multiprocessor is sure to hold at once, with 64 registers each.
RESIDENT_THREADS = 1024


class Role(Enum):
    """How an operand spreads over the elements. An output that spreads is the matching sum."""

    ELEMENT = "per-pixel"
    SCALAR = "scalar"
    DEVICE_SCALAR = "device-scalar"
    TRAILING = "per-detector"
    LEADING = "per-view"


class Operand(NamedTuple):
    """An input or an output."""

    name: str
    role: Role
    dtype: DType
    #: The values that an input may hold; only a scan looks.
    domain: Domain | None = None
    #: Where this input is 0, every output is exactly 0 and nothing is an offender.
    gate: bool = False
    #: This scalar, read or summed, is divided by the number of elements that a mean counts.
    averaged: bool = False
    #: This output adds to what its array holds.
    accumulate: bool = False
    #: Raised where this output is not finite.
    flag: Flag = Flag.NONE


class Formula(NamedTuple):
    """A ``wp.func`` of one element, with the names of its parameters and results.

    It returns a vector, or a scalar if it has one result. A parameter that no input supplies is
    0, and the compiler drops whatever serves only results that no output takes.
    """

    name: str
    function: Any
    parameters: tuple[str, ...]
    results: tuple[str, ...]
    #: Whether the function takes its parameters as one vector.
    packed: bool = False


class Program(NamedTuple):
    """A formula bound to operands.

    With no outputs it is a scan: each input that has a domain is checked against it, or else the
    formula's result of the same name is.
    """

    formula: Formula | None
    real: DType
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    cuda: bool

    @property
    def width(self) -> int:
        """Consecutive elements per work item: on CUDA, 16 bytes of the first input."""
        return 16 // wp.types.type_size_in_bytes(self.inputs[0].dtype) if self.cuda else CPU_WIDTH

    def sums(self, role: Role) -> list[Operand]:
        """The outputs that are summed to the given role's shape."""
        return [output for output in self.outputs if output.role is role]


@wp.func
def _one(mask: float) -> float:
    return 1.0


#: Summed under a mask, the number of elements that count.
COUNT_UNMASKED = Formula("count_unmasked", _one, ("mask",), ("unmasked",))
