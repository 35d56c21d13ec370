"""Checking an objective's taped gradient against finite differences.

No one step suits every objective, so each direction is tried with a ladder of steps. The taped
slopes at both ends and in the middle of a step predict the change in the loss by Simpson's rule,
and their second difference bounds that prediction's error, even across a kink. A gradient is wrong
if no step agrees, and several in a row show the same gap, well beyond that error and rounding.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import warp as wp

from xraygrad._core.arguments import Array, indices_of, scalars_of
from xraygrad._core.workspace import Workspace
from xraygrad._optim.objective import EPSILON, Losses, Objective, evaluating
from xraygrad._optim.unknowns import flat_scalars, require_unknowns
from xraygrad._util.errors import ContractError, GradientRangeError, NumericalError

Vector: TypeAlias = npt.NDArray[np.float64]
#: The longest step, relative to the size of x, and the ratio of each step to the next.
_LONGEST_STEP, _STEP_RATIO = 1 / 8, 4


class _Comparison(NamedTuple):
    """Slopes along a direction, from one length of step."""

    taped: float
    #: The central difference, less what the taped slopes predict for it.
    gap: float
    #: How much of that gap rounding and the step's length could explain.
    uncertainty: float


def _host(array: Array) -> Vector:
    return np.array(array.numpy(), dtype=np.float64)


def _directions(
    name: str, x: Vector, g: Vector, shape: tuple[int, ...]
) -> Iterator[tuple[str, Vector]]:
    """Yield directions with their descriptions. Each is about as large as x."""
    rng, size = np.random.default_rng(0), np.abs(x)
    typical = float(size.mean()) or 1.0
    for index in dict.fromkeys([np.abs(g).argmax(), np.abs(g).argmin(), rng.integers(x.size)]):
        element = np.zeros(x.size)
        element[index] = max(size[index], typical)
        yield f"in {name}[{indices_of(index, shape)}]", element
    if x.size > 1:
        # Steps in proportion to each element stay inside a domain that ends at 0.
        uniform = np.full(x.size, typical)
        for lengths in [uniform, size] if size.any() else [uniform]:
            # Uphill, the slopes add up and stand out from the rounding of a large sum.
            yield "uphill", lengths * rng.uniform(0.5, 1, x.size) * np.where(g < 0, -1, 1)
            yield "along a random direction", lengths * rng.uniform(-1, 1, x.size)


def _tolerance(epsilon: float) -> float:
    """Return the relative error that passes. It is well above what rounding leaves."""
    return float(epsilon**0.4)


def _confirmed(comparisons: Sequence[_Comparison], count: int) -> _Comparison | None:
    """Return the most certain of so many comparisons in a row that show the same gap, if any."""
    runs = (comparisons[k : k + count] for k in range(len(comparisons) - count + 1))
    witnesses = [
        run
        for run in runs
        if all(abs(c.gap) > 2 * c.uncertainty for c in run)
        and all(abs(a.gap - b.gap) < abs(b.gap) / 4 for a, b in itertools.pairwise(run))
    ]
    return min(itertools.chain(*witnesses), key=lambda c: c.uncertainty, default=None)


class _ArrayCheck:
    """The check of one array's gradient, while the other arrays stay where they are."""

    def __init__(self, objective: Objective, name: str, array: Array) -> None:
        self._objective, self._name, self._shape = objective, name, scalars_of(array).shape
        self._x, self._g = flat_scalars(array), flat_scalars(array.grad)
        objective()
        self._start, self._gradient = _host(self._x), _host(self._g)
        if not np.isfinite(self._start).all() or not np.isfinite(self._gradient).all():
            raise GradientRangeError(f"{name} or its gradient is infinite or NaN")
        self._epsilon = max(objective.epsilon, *(EPSILON[t] for t in objective.float_types))
        self._rounding = 2 * self._epsilon * objective.magnitude
        self._has_compared = False

    def _loss_and_slope(self, point: Vector, step: Vector) -> tuple[float, float]:
        self._x.assign(point.astype(wp.dtype_to_numpy(self._x.dtype)))
        try:
            return self._objective(), float(_host(self._g) @ step)
        except (ContractError, NumericalError):  # The step has left a domain.
            return math.nan, math.nan

    def _disagreement(self, direction: Vector, longest: float) -> _Comparison | None:
        """Compare at ever shorter steps, and return the evidence if the gradient is wrong."""
        start, length, comparisons = self._start, longest * _STEP_RATIO, []
        norm, was_close = float(np.linalg.norm(direction)), False
        while (length := length / _STEP_RATIO) >= 4 * self._epsilon:
            step = (start + length * direction).astype(wp.dtype_to_numpy(self._x.dtype)) - start
            up, up_slope = self._loss_and_slope(start + step, step)
            down, down_slope = self._loss_and_slope(start - step, step)
            if not math.isfinite(up + down + up_slope + down_slope):
                continue
            self._has_compared = True
            slope, measured = float(self._gradient @ step), (up - down) / 2
            bend = up_slope - 2 * slope + down_slope
            gap = measured - (slope + bend / 6)
            signal = max(abs(slope), float(np.linalg.norm(self._gradient * step)))
            is_absorbed = up == down and np.abs(step).max() < math.sqrt(self._epsilon)
            if is_absorbed or max(abs(measured), signal, abs(bend)) <= self._rounding:
                break  # Shorter steps can show nothing.
            if abs(gap) <= _tolerance(self._epsilon) * signal:
                return None
            is_close = abs(gap) <= _tolerance(EPSILON[wp.float32]) * signal
            if was_close and not is_close:
                break  # A kernel rounds more coarsely than its arrays' types say.
            was_close = is_close
            # A gradient is rounded as if x were, which matters where its terms cancel.
            gradient_rounding = 4 * abs(up_slope - down_slope) * self._epsilon / length
            uncertainty = abs(bend) + self._rounding + gradient_rounding
            slopes = (change / (length * norm) for change in (slope, gap, uncertainty))
            comparisons.append(_Comparison(*slopes))
        return _confirmed(comparisons, count=6 if self._epsilon == EPSILON[wp.float64] else 3)

    def run(self) -> None:
        for where, direction in _directions(self._name, self._start, self._gradient, self._shape):
            wrong, size = self._disagreement(direction, _LONGEST_STEP), np.abs(direction).max()
            if wrong and size < 1:  # The objective may round a small x away, as 1 + x does.
                wrong = self._disagreement(direction, _LONGEST_STEP / size)
            if wrong:
                raise ContractError(
                    f"the gradient of {self._name} is wrong: {where}, the tape gives a slope of "
                    f"{wrong.taped:.6g} and central differences give {wrong.taped + wrong.gap:.6g}"
                )
        if not self._has_compared:
            raise ContractError(
                f"the gradient of {self._name} cannot be checked, as the objective fails on one "
                "side or the other of it: move it away from the edge of its domain"
            )


def check_gradient(
    objective: Callable[[], Losses],
    x: Array | Sequence[Array],
    *,
    workspace: Workspace | None = None,
) -> None:
    """Check the gradient of ``objective()`` against central differences. See :doc:`/optimiser`.

    Each array of ``x`` is moved in turn, in a few single elements and along a few seeded
    directions, with steps that are chosen to suit. That takes some tens of evaluations an array.
    Errors under about 0.2% pass in float32, and under 1e-6 if everything is float64. So does an
    error too small to show above the rounding of the loss, or one that vanishes at this ``x``:
    check away from a minimum. However this ends, ``x`` and its ``.grad`` are left as they were.

    Args:
        objective: As for :func:`minimize`. It runs under a tape, and returns a one-element loss
            or a list of (weight, loss) pairs. It must give the same loss for the same ``x``.
        x: An array or a list of them, each with a gradient: float32, float64 or vectors of those.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.

    Raises:
        ContractError: The gradient is wrong. The message names the array and gives both slopes.
            Whatever :func:`minimize` refuses in an objective is refused here too.
    """
    arrays = require_unknowns(x)
    with evaluating("check_gradient", objective, arrays, workspace) as taped:
        views = [
            flat_scalars(a) for array in arrays.values() for a in (array, array.grad) if a.size
        ]
        saved = [wp.clone(view) for view in views]
        for name, array in arrays.items():
            try:
                if array.size:
                    _ArrayCheck(taped, name, array).run()
            finally:
                for view, original in zip(views, saved, strict=True):
                    wp.copy(view, original)
