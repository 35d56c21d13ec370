"""The description of an elementwise kernel, which is the key under which the factory caches it."""

from enum import Enum
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.domains import Domain
from xraygrad_kernels.runtime.status import Flag

#: The number of elements that a CPU work item holds at a time, few enough for the L1 cache.
CPU_WIDTH = 256
#: The number of threads that a CUDA multiprocessor is sure to hold at once, with 64 registers each.
RESIDENT_THREADS = 1024


class Role(Enum):
    """How an operand is broadcast over the elements. An output is summed over the same axes."""

    ELEMENT = "per-pixel"  # one value for each element
    SCALAR = "scalar"  # one number from the host
    DEVICE_SCALAR = "device-scalar"  # an array of one element
    TRAILING = "per-detector"  # varies along the trailing axes only, like a flat field
    LEADING = "per-view"  # varies along the leading axes only, like an exposure
    BATCH = (
        "per-batch"  # one value for each index of the first axis: a batch's sums, or their seeds
    )


class Operand(NamedTuple):
    """An input or an output."""

    name: str
    role: Role
    dtype: DType
    #: The values that an input may hold, if the kernel is to test them.
    domain: Domain | None = None
    #: This input is a mask: where it is 0, every output is exactly 0 and no domain is checked.
    is_mask: bool = False
    #: This scalar, read or summed, is divided by the number of elements that a mean counts.
    averaged: bool = False
    #: This output adds to what its array holds.
    accumulate: bool = False
    #: Raised where this output is not finite.
    flag: Flag = Flag.NONE
    #: The formula may well ignore this input, so it is not prefetched.
    may_be_unused: bool = False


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

    A program with no outputs is a domain check. It tests each input that has a domain or, if there
    is a formula, the formula's result with that input's name. A program with outputs *screens*
    such inputs: it only raises ``Flag.INPUT`` if one lies outside its domain.
    """

    formula: Formula | None
    real: DType
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    cuda: bool

    @property
    def width(self) -> int:
        """The number of adjacent elements in a work item. On CUDA, 16 bytes of the first input."""
        return 16 // wp.types.type_size_in_bytes(self.inputs[0].dtype) if self.cuda else CPU_WIDTH

    @property
    def gathered(self) -> list[Operand]:
        """The shared inputs that do not follow the rows and columns, and are fetched by index."""
        roles = [Role.BATCH]
        if self.outputs_with(Role.BATCH):
            roles += [Role.TRAILING, Role.LEADING]
        return [x for x in self.inputs if x.role in roles]

    def outputs_with(self, role: Role) -> list[Operand]:
        """Return the outputs that have the given role."""
        return [output for output in self.outputs if output.role is role]


@wp.func
def _one(mask: float) -> float:
    return 1.0


#: The constant 1, whose sum under a mask is the number of unmasked elements.
COUNT_UNMASKED = Formula("count_unmasked", _one, ("mask",), ("unmasked",))
