"""Bounded L-BFGS over a taped objective: the line search, and when to stop."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import warp as wp

from xraygrad._core.arguments import Array, require_array, require_count
from xraygrad._core.tape import active_tape
from xraygrad._core.workspace import Workspace, default_workspace
from xraygrad._optim.lbfgs import Bound, Measures, Vectors
from xraygrad._optim.objective import Losses, Objective
from xraygrad._util.errors import ContractError, GradientRangeError, NumericalError, allocating
from xraygrad._util.threads import ForkSafeLock

#: Warp has one active tape and one current stream for all threads, so their runs take turns.
_turn = ForkSafeLock()
_TRIALS = 40
WOLFE_DECREASE, WOLFE_CURVATURE = 1e-4, 0.9


@dataclasses.dataclass(frozen=True)
class MinimizeResult:
    """How :func:`minimize` went. See :doc:`/optimiser`."""

    #: The loss at the start and after each iteration.
    losses: list[float]
    #: The number of steps accepted.
    iterations: int
    #: Whether it stopped at a minimum, as closely as rounding lets it tell.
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
        found = self._line_search(1.0 if informed else self.point.sums.gradient_square**-0.5)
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


def _for_each(name: str, bound: object, count: int) -> Sequence[object]:
    if not isinstance(bound, list | tuple):
        return [bound] * count
    if len(bound) != count:
        raise ContractError(f"{name} has {len(bound)} entries, but x has {count} arrays")
    return bound


def minimize(
    objective: Callable[[], Losses],
    x: Array | Sequence[Array],
    *,
    lower: Bound | Sequence[Bound] = None,
    upper: Bound | Sequence[Bound] = None,
    max_iterations: int,
    callback: Callable[[int, float], object] | None = None,
    workspace: Workspace | None = None,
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
    """
    named = {f"x[{k}]": a for k, a in enumerate(x)} if isinstance(x, list | tuple) else {"x": x}
    arrays = {name: require_array(name, array) for name, array in named.items()}
    if not arrays:
        raise ContractError("x is an empty list: pass the arrays to fit")
    limit = require_count("max_iterations", max_iterations)
    workspace = workspace or default_workspace(next(iter(arrays.values())).device)
    if not isinstance(workspace, Workspace):
        raise ContractError(f"workspace must be a Workspace, not {type(workspace).__name__}")
    if active_tape(workspace.device) is not None:
        raise ContractError("minimize records tapes of its own: call it outside `with wp.Tape()`")
    bounds = _for_each("lower", lower, len(arrays)), _for_each("upper", upper, len(arrays))
    with _turn, allocating("minimize"), wp.ScopedStream(workspace.stream, sync_exit=True):
        vectors = Vectors(arrays, *bounds, workspace)
        vectors.measure()
        vectors.accept(remember=False)
        taped = Objective(objective, list(arrays.values()), workspace)
        try:
            search = _Search(taped, vectors)
            converged, message = search.run(limit, callback)
        finally:
            vectors.move(0.0)
            taped.restore_flags()
    return MinimizeResult(search.losses, len(search.losses) - 1, converged, message)
