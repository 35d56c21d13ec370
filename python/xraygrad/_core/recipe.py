"""What an operator hands to the call protocol.

A recipe names its arrays and holds none, so one recipe serves every call with the same shapes,
types and options. The names are the operator's own argument names.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import warp as wp

from xraygrad._core.arguments import Array, Shape
from xraygrad_kernels.elementwise.program import Operand
from xraygrad_kernels.runtime.build import DType, Kernel

Result = TypeVar("Result", covariant=True)
Arrays = Mapping[str, Array]


class Scratch(NamedTuple):
    """A stretch of the workspace's scratch, in bytes."""

    start: int = 0
    size: int = 0

    def then(self, size: int) -> "Scratch":
        """The next stretch, aligned for any access."""
        return Scratch(-(-(self.start + self.size) // 256) * 256, size)


class Step(NamedTuple):
    """One kernel launch."""

    kernel: Kernel
    items: int
    #: For each field of the argument block: a number, an array's name, or scratch.
    fields: Mapping[str, Any]
    #: Roughly how many elements it handles, by which the CPU decides on threads.
    work: int
    block_dim: int = 256


class Layout(NamedTuple):
    """The shape and type of an output."""

    shape: Shape
    dtype: DType
    #: Whether it is one number whatever the inputs' sizes, which other libraries give no axis.
    total: bool = False
    #: The input whose shape it always has, if there is one.
    like: str | None = None


class Scan(NamedTuple):
    """Inputs whose contents are checked together."""

    size: int
    checked: Sequence[Operand]
    #: The steps, which report the k-th operand checked as this argument plus k.
    steps: Callable[[int], list[Step]]


class Guarantee(NamedTuple):
    """What a :class:`Plan` promises of its results. See :doc:`/workspaces`."""

    #: The type in which sums are kept.
    accumulator_dtype: type
    #: Whether the same inputs on the same device give the same bits.
    deterministic: bool
    #: The bound on the error against exact arithmetic, in words.
    error_bound: str


CONDITIONED = Guarantee(
    wp.float64, True, "32·u·(|f| + Σ|xᵢ·∂f/∂xᵢ|) per element, plus the rounding to the stored type"
)


def seed_name(output: str) -> str:
    """The VJP's name for an output's gradient: out_T has seed_T, and out has seed."""
    return "seed" + output.removeprefix("out")


def gradient_name(name: str) -> str:
    """The VJP's name for an input's gradient."""
    return f"out_grad_{name}"


@dataclass(frozen=True)
class Recipe(Generic[Result]):
    """An operator's call, checked and laid out."""

    #: What sets its kernels apart from the operator's others: dtype, mask and so on.
    variant: str
    steps: Sequence[Step]
    #: The outputs. Those that the caller left out are allocated.
    writes: Mapping[str, Layout]
    result: Callable[[Arrays], Result]
    scans: Sequence[Scan]
    #: The inputs that can get a gradient.
    differentiable: tuple[str, ...] = ()
    #: The steps that add to these inputs' gradients, from the seed of every output.
    #: None for a recipe that computes gradients itself, and so cannot be recorded.
    adjoint: Callable[[tuple[str, ...]], Sequence[Step]] | None = None
    #: Inputs that cannot be recorded without a gradient, and why.
    demands: Mapping[str, str] = field(default_factory=dict)
    #: Arrays that come with an argument rather than as one, such as a geometry's angles.
    constants: Arrays = field(default_factory=dict)
    guarantee: Guarantee = CONDITIONED


def no_result(arrays: Arrays) -> None:
    """What a VJP returns."""
