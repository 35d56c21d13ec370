"""Recipes for an elementwise loss: its reductions, its one-pass gradients and its VJP."""

from collections.abc import Mapping, Sequence
from operator import itemgetter

from xraygrad._core.arguments import Array, given, reduced_type, require_choice, require_some
from xraygrad._core.elementwise.elements import Elements
from xraygrad._core.recipe import Recipe, Step, gradient_name, no_result
from xraygrad_kernels.elementwise.program import Formula, Operand, Role
from xraygrad_kernels.runtime.domains import FINITE
from xraygrad_kernels.runtime.status import Flag

REDUCTIONS = ("none", "sum", "mean", "batchmean")


class Loss:
    """An elementwise loss under a reduction.

    Its formula takes a ``seed``, and returns ``out`` and the seed times each derivative.
    """

    def __init__(
        self,
        elements: Elements,
        formula: Formula,
        reduction: str,
        allowed: Sequence[str] = REDUCTIONS[:3],
    ) -> None:
        require_choice("reduction", reduction, allowed)
        self._elements, self._formula, self._reduction = elements, formula, reduction
        self._differentiable = elements.arrays(
            *(name for name in formula.parameters if gradient_name(name) in formula.results)
        )

    def _value(self, name: str, array: object) -> Operand:
        """The operand for the loss, or for its seed."""
        elements = self._elements
        if self._reduction == "none":
            return elements.elementwise({name: array})[0]
        dtype = reduced_type(name, array, elements.real)
        return Operand(name, Role.DEVICE_SCALAR, dtype, averaged=True)

    def _steps(self, outputs: Sequence[Operand], seed: Operand) -> list[Step]:
        elements = self._elements
        count, settings = elements.counting() if self._reduction == "mean" else ([], {})
        if self._reduction == "batchmean":
            settings["divisor"] = elements.shape[0]
        # As a gate, a seed of 0 gives 0 even where the derivative is infinite.
        seed = seed._replace(gate=seed.role is not Role.SCALAR)
        return count + elements.steps(self._formula, outputs, [seed], **settings)

    def forward(self, out: object, gradients: Mapping[str, Array | None]) -> Recipe[Array]:
        """The value, and in the same pass the gradients of the inputs named."""
        elements, value = self._elements, self._value("out", out)
        flag = Flag.NONE if self._reduction == "none" else Flag.VALUE
        outputs = [value._replace(flag=flag), *elements.gradients(given(**gradients))]

        def adjoint(active: tuple[str, ...]) -> list[Step]:
            added = elements.gradients(dict.fromkeys(active), accumulate=True)
            return self._steps(added, value._replace(name="seed"))

        one = Operand("seed", Role.SCALAR, elements.real, averaged=True)
        return Recipe(
            elements.variant([self._reduction, *(y.name for y in outputs)]),
            self._steps(outputs, one),
            elements.writes(outputs),
            itemgetter("out"),
            elements.scans(),
            self._differentiable,
            adjoint if len(outputs) == 1 else None,
        )

    def vjp(self, seed: object, gradients: Mapping[str, Array | None]) -> Recipe[None]:
        """The seed times the gradients of the inputs named."""
        elements = self._elements
        require_some("seed", seed=seed)
        require_some("gradient", **{gradient_name(k): array for k, array in gradients.items()})
        operand, outputs = self._value("seed", seed), elements.gradients(given(**gradients))
        return Recipe(
            elements.variant([self._reduction, *(y.name for y in outputs)]),
            self._steps(outputs, operand),
            elements.writes(outputs),
            no_result,
            elements.scans([operand._replace(domain=FINITE)]),
        )
