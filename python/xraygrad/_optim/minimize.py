"""Bounded L-BFGS over a taped objective: the line search, and when to stop."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xraygrad._core.arguments import Array, require_count
from xraygrad._core.workspace import Workspace
from xraygrad._optim.lbfgs import Measures, Preconditioner, Vectors
from xraygrad._optim.objective import Losses, Objective, evaluating
from xraygrad._optim.unknowns import PerElement, require_unknowns, variables_of
from xraygrad._util.errors import ContractError, GradientRangeError, NumericalError

_TRIALS = 40
WOLFE_DECREASE, WOLFE_CURVATURE = 1e-4, 0.9


@dataclasses.dataclass(frozen=True)
class MinimizeResult:
    """How :func:`minimize` or :func:`fit_volume` went. See :doc:`/optimiser`."""

    #: The loss at the start and after each iteration.
    losses: list[float]
    #: The number of steps that ``minimize`` accepted, or of passes that ``fit_volume`` made.
    iterations: int
    #: Whether it stopped at a minimum, within rounding or within ``fit_volume``'s tolerance.
    converged: bool
    #: Why it stopped.
    message: str


class _Point(NamedTuple):
    loss: float
    sums: Measures


class _Search:
    """The state of one run."""

    def __init__(self, objective: Objective, vectors: Vectors) -> None:
        self._objective, self._vectors = objective, vectors
        vectors.move(0.0)  # into the bounds
        self.point = self._evaluate()
        vectors.accept(remember=False)
        self.losses = [self.point.loss]
        self._failed: _Point | None = None

    def _evaluate(self) -> _Point:
        point = _Point(self._objective(), self._vectors.measure())
        if not all(map(math.isfinite, point.sums)):
            raise GradientRangeError("x or the objective's gradient is infinite or NaN")
        return point

    def _try(self, length: float) -> _Point | None:
        self._vectors.move(length)
        try:
            return self._evaluate()
        except (ContractError, NumericalError):
            return None

    def _line_search(self, length: float) -> _Point | None:
        """Shorten until the loss falls by enough; lengthen while it is still falling steeply."""
        start, best, best_length, shortened = self.point.loss, None, 0.0, False
        self._failed, straight = None, 0
        for _ in range(_TRIALS):
            trial = self._try(length)
            predicted = trial.sums.old_slope if trial else 0.0
            enough = min(start + WOLFE_DECREASE * predicted, best.loss if best else start)
            if trial and predicted < 0 and trial.loss <= enough:
                stuck = best is not None and trial.sums.s_square == best.sums.s_square
                if shortened or stuck or trial.sums.slope >= WOLFE_CURVATURE * predicted:
                    return trial
                best, best_length, length = trial, length, 4 * length
            elif best:
                break
            elif trial and trial.sums.s_square == 0:
                if shortened:
                    break
                length *= 16  # too short for x's precision
            else:
                shortened = True
                if trial is None:
                    length *= 0.25
                    continue
                # Where the gradient sees a straight slope down, only rounding can hide the fall.
                straight = straight + 1 if trial.sums.slope < WOLFE_CURVATURE * predicted < 0 else 0
                self._failed = self._failed if straight and self._failed else trial
                if straight == 3 or 0 < -predicted < self._objective.epsilon * abs(start):
                    break
                rise = trial.loss - start - predicted
                length *= min(max(-predicted / (2 * rise), 0.1), 0.5) if rise > 0 else 0.25
        return self._try(best_length) if best else None

    def step(self) -> bool:
        """Take one step, unless none lowers the loss."""
        vectors = self._vectors
        informed = vectors.choose_direction()
        has_length = informed or vectors.preconditioner
        found = self._line_search(1.0 if has_length else self.point.sums.gradient_square**-0.5)
        if found is None and informed:
            vectors.forget()
            return self.step()
        if found:
            vectors.accept(remember=found.sums.slope > found.sums.old_slope)
            self.point = found
            self.losses.append(found.loss)
        return found is not None

    def has_settled(self) -> bool:
        """Whether the last few steps together gained no more than rounding."""
        recent = self.losses[-5:]
        return len(recent) == 5 and recent[0] - recent[-1] <= self._objective.epsilon * abs(
            recent[-1]
        )

    def failed_by_rounding(self) -> bool:
        """Whether the last failed trial's curvature puts the minimum within rounding of here."""
        if self._failed is None:
            return False
        sums = self._failed.sums
        curvature = sums.slope - sums.old_slope
        scale = max(abs(self.point.loss), self.losses[0] - self.point.loss)
        if curvature <= 0:
            return False
        share = -sums.old_slope / curvature  # of the trial's step, to reach the minimum
        return (
            -share * sums.old_slope <= 100 * self._objective.epsilon * scale
            or share**2 * sums.s_square <= (100 * self._vectors.epsilon) ** 2 * sums.x_square
        )

    def run(self, limit: int, callback: Callable[[int, float], object] | None) -> tuple[bool, str]:
        while True:
            if self.point.sums.gradient_square == 0:
                return True, "the gradient is zero within the bounds"
            if self.has_settled():
                return True, "the loss has stopped falling"
            if len(self.losses) > limit:
                return False, f"reached max_iterations={limit}"
            if not self.step():
                if self.failed_by_rounding():
                    return True, "no step lowers the loss by more than rounding"
                return False, (
                    "no step lowered the loss: x may be at a kink or at the edge of a domain, "
                    "or the gradient may be wrong"
                )
            try:
                if callback is not None:
                    callback(len(self.losses) - 1, self.losses[-1])
            except StopIteration:
                return False, "stopped by the callback"


def minimize(
    objective: Callable[[], Losses],
    x: Array | Sequence[Array],
    *,
    lower: PerElement | Sequence[PerElement] = None,
    upper: PerElement | Sequence[PerElement] = None,
    max_iterations: int,
    callback: Callable[[int, float], object] | None = None,
    workspace: Workspace | None = None,
    history: int = 8,
    scale: PerElement | Sequence[PerElement] = None,
    preconditioner: Preconditioner | None = None,
) -> MinimizeResult:
    """Minimise ``objective()`` over ``x`` in place, by bounded L-BFGS. See :doc:`/optimiser`.

    An error in the first evaluation is raised. After that, a step that leaves a domain, sets a
    status flag or gives a non-finite loss is shortened. However this ends, even by an exception,
    ``x`` holds the last accepted point.

    Args:
        objective: Runs under a tape. It returns a one-element loss, or a list of (weight, loss)
            pairs that are summed in float64.
        x: An array or a list of them, each with a gradient: float32, float64 or vectors of those.
        lower: A number or an array like ``x``; for a list, optionally one bound per array.
            ``x`` is first moved inside the bounds.
        upper: Likewise.
        max_iterations: The most steps to take.
        callback: Called as ``callback(iteration, loss)`` after each step, with ``x`` at that
            step. It may raise ``StopIteration`` to end the run.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        history: The number of steps remembered, at least 1. The search allocates at most
            ``2 * history + 3`` vectors of the size of ``x``.
        scale: The size of a typical step in each unknown, in its own unit: positive, and given as
            the bounds are. None means 1. It is a diagonal preconditioner: the search runs as if
            the unknowns were ``x / scale``.
        preconditioner: Multiplies a vector in place by a fixed, symmetric and positive definite
            estimate of the inverse Hessian, in ``x / scale``. It is called up to twice a step, with
            a list that holds a flat array of scalars for each array of ``x`` that is not empty.

    Raises:
        ContractError: An argument is wrong; or the objective overwrites an array that is still
            needed, or has a term that reaches ``x`` only through an array with no gradient.
    """
    arrays = require_unknowns(x)
    limit = require_count("max_iterations", max_iterations)
    history = require_count("history", history, minimum=1)
    if preconditioner is not None and not callable(preconditioner):
        raise ContractError(
            f"preconditioner must be a function, not {type(preconditioner).__name__}"
        )
    with evaluating("minimize", objective, arrays, workspace) as taped:
        variables = variables_of(arrays, lower, upper, scale)
        vectors = Vectors(variables, history, taped.workspace, preconditioner)
        try:
            search = _Search(taped, vectors)
            converged, message = search.run(limit, callback)
        finally:
            vectors.restore()
    return MinimizeResult(search.losses, len(search.losses) - 1, converged, message)
