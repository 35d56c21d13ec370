"""The base of the elementwise losses: their reductions, one-pass gradients and VJPs."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import warp as wp

from xraygrad._core.elementwise.grid import elementwise_steps
from xraygrad._core.elementwise.operator import ElementwiseOperator
from xraygrad._core.operator import Arguments, Gradients, Output
from xraygrad._core.steps import Scratch, Step
from xraygrad._core.workspace import Workspace
from xraygrad_kernels.elementwise.program import COUNT_UNMASKED, Formula, Operand, Program, Role

#: Where a mean keeps its number of unmasked elements: the first slot of the scratch's header.
UNMASKED_COUNT = Scratch(0, 8)


class ElementwiseLoss(ElementwiseOperator):
    """An elementwise operator that has the inputs ``mask`` and ``reduction``."""

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        self.reduction = arguments["reduction"]
        total = Output((1,), self.real, total=True)
        self.outputs = {"out": self.like_first_input() if self.reduction == "none" else total}

    @abstractmethod
    def formula(self) -> Formula:
        """Return the formula. It takes ``seed``, and gives ``out`` and seed × each derivative."""

    def forward(self) -> list[Step]:
        return self.forward_with_gradients({})

    def forward_with_gradients(self, gradients: Gradients) -> list[Step]:
        outputs = self.output_operands() + self.gradient_operands(gradients, accumulate=False)
        seed = Operand("seed", Role.SCALAR, self.real, averaged=True)
        return self._steps(outputs, seed, of_seed=1.0)

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        # As a mask, a seed of 0 gives a gradient of 0 even where the derivative is infinite.
        seed = self.seed_operands()[0]._replace(is_mask=True)
        return self._steps(self.gradient_operands(gradients, accumulate), seed)

    def _steps(self, outputs: Sequence[Operand], seed: Operand, **fields: Any) -> list[Step]:
        counting: list[Step] = []
        if self.reduction == "batchmean":
            fields["divisor"] = self.shape[0]
        elif self.reduction == "mean" and "mask" in self.arrays and self.size:
            # The mask's own elements are counted, and each of them stands for several.
            mask_size = self.arrays["mask"].size
            mask = self.operands["mask"]._replace(role=Role.ELEMENT)
            count = Operand("unmasked", Role.DEVICE_SCALAR, wp.float64)
            program = Program(COUNT_UNMASKED, wp.float32, (mask,), (count,), self.device.is_cuda)
            counting = elementwise_steps(
                program, mask_size, self.device, self.block_dim, of_unmasked=UNMASKED_COUNT
            )
            fields |= {"divisor": self.size // mask_size, "count": UNMASKED_COUNT}
        elif self.reduction == "mean":
            fields["divisor"] = self.size
        return counting + self.formula_steps(self.formula(), outputs, [seed], **fields)

    def variant(self, selected: Sequence[str]) -> str:
        return super().variant([self.reduction, *selected])
