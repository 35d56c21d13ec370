"""The steps that an operator's work consists of, and the scratch that they share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import warp as wp

from xraygrad_kernels.math.integers import round_up


class Scratch(NamedTuple):
    """A stretch of the workspace's scratch, in bytes."""

    start: int = 0
    size: int = 0

    def then(self, size: int) -> "Scratch":
        """Return the next stretch, aligned for any access."""
        return Scratch(round_up(self.start + self.size, 256), size)


#: The first stretch of scratch is left to numbers that one step computes for a later one.
HEADER = Scratch(0, 256)


class Step(Protocol):
    """One kernel launch, or one call of a library such as an FFT."""

    @property
    def fields(self) -> Mapping[str, Any]:
        """The value of each field of its argument block.

        A string names one of the call's arguments, and stands for that array's address or for
        that number. A ``Scratch`` stands for its address. Anything else is used as it is.
        """

    def load(self, device: wp.Device) -> tuple[Any, Callable[[wp.Stream | None], object]]:
        """Return a new argument block, and a function that runs the step on what that holds.

        The block also gets ``status``, the address of the status block. The function must queue
        its work on the stream that it is given, which is None on the CPU.
        """


class Rebound(NamedTuple):
    """A step that uses other arrays, scratch or numbers in place of the arguments that it names."""

    step: Step
    replacements: Mapping[str, Any]

    @property
    def fields(self) -> Mapping[str, Any]:
        return {
            field: self.replacements.get(value, value) if isinstance(value, str) else value
            for field, value in self.step.fields.items()
        }

    def load(self, device: wp.Device) -> tuple[Any, Callable[[wp.Stream | None], object]]:
        return self.step.load(device)
