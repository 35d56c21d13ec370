"""The optimiser's view of a caller's function: its loss and gradient, from a tape."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import warp as wp

from xraygrad._core.arguments import REALS, Array, require_array, require_number
from xraygrad._core.tape import Backward, ThreadTape, active_tape
from xraygrad._core.workspace import Workspace, default_workspace, raise_for
from xraygrad._optim.trace import Trace
from xraygrad._util.errors import ContractError, NumericalError, XraygradError, allocating
from xraygrad._util.threads import ForkSafeLock
from xraygrad_kernels.runtime.warp_internals import observing, tape_callbacks, track_gradients

Losses: TypeAlias = Array | Sequence[tuple[float, Array]]
#: Each float type's machine epsilon.
EPSILON: dict[type, float] = {
    wp.bfloat16: 2.0**-7,
    wp.float16: 2.0**-10,
    wp.float32: 2.0**-23,
    wp.float64: 2.0**-52,
}
#: Warp has one active tape and one current stream for all threads, so their runs take turns.
_turn = ForkSafeLock()


class Objective:
    """Evaluates the caller's function and gradient, leaving earlier status flags as they were."""

    def __init__(
        self, function: Callable[[], Losses], x: Mapping[str, Array], workspace: Workspace
    ) -> None:
        self._function, self._x, self._has_run = function, x, False
        self.workspace = workspace
        self._earlier: dict[Workspace, int] = {}
        self._flags(workspace)
        #: The relative spacing of the coarsest loss's values.
        self.epsilon = EPSILON[wp.float64]
        #: The float types of the arrays that the first evaluation computed from x.
        self.float_types: set[type] = set()
        #: The sum of the terms' absolute values in the last evaluation.
        self.magnitude = 0.0

    def _flags(self, workspace: Workspace) -> int:
        """Take a workspace's flags. Those found when it is first seen are the caller's."""
        if flags := workspace._status.read()[0]:
            workspace.clear_status()
        if workspace in self._earlier:
            return flags
        self._earlier[workspace] = flags
        return 0

    def restore_flags(self) -> None:
        for workspace, flags in self._earlier.items():
            workspace.clear_status()
            workspace._status.raise_flags(flags)

    def _pairs(self, returned: object) -> list[tuple[float, Array]]:
        pairs = [(1.0, returned)] if isinstance(returned, wp.array) else returned
        if not isinstance(pairs, Sequence) or not all(
            isinstance(pair, Sequence) and len(pair) == 2 for pair in pairs
        ):
            raise ContractError(
                "objective must return a one-element loss, or a list of (weight, loss) pairs, "
                f"not {returned!r}"
            )
        for _, loss in pairs:
            require_array("the objective's loss", loss, REALS, (1,))
            self.epsilon = max(self.epsilon, EPSILON[loss.dtype])
        return [(require_number("a loss's weight", weight), loss) for weight, loss in pairs]

    def _run_traced(self, tape: ThreadTape) -> list[tuple[float, Array]]:
        """Run the function, and refuse it if its tape would give a wrong gradient."""
        trace = Trace(self._x)
        tape.on_call = trace.called
        with observing(tape, self.workspace.device, trace):
            returned = self._function()
        tape.on_call, self.float_types = None, trace.float_types
        trace.check(pairs := self._pairs(returned))
        return pairs

    def _terms(self, tape: ThreadTape) -> dict[Array, float]:
        """Run the function on a tape, and return the weight of each loss."""
        with tape:
            pairs = self._pairs(self._function()) if self._has_run else self._run_traced(tape)
        if all(loss.grad is None for _, loss in pairs):
            raise ContractError(
                "the objective's loss has no .grad: it must depend on x, through arrays "
                "created with requires_grad=True"
            )
        # Two views of one element have one seed, so their weights add.
        first_at: dict[tuple[int, bool], Array] = {}
        terms: dict[Array, float] = {}
        for weight, loss in pairs:
            first = first_at.setdefault((loss.ptr, loss.grad is None), loss)
            terms[first] = terms.get(first, 0.0) + weight
        return terms

    def _backward(self, tape: wp.Tape) -> None:
        try:
            tape.backward()
        except ContractError as refusal:
            if not self._has_run:
                raise
            # It is no fault of the step, so the search must not answer by shortening that.
            raise XraygradError(f"another thread changed Warp's stream: {refusal}") from None
        self._has_run = True

    def __call__(self) -> float:
        """The loss, with its gradient in ``x.grad``."""
        tape = ThreadTape(self.workspace.device)
        try:
            terms = self._terms(tape)
            track_gradients(tape, list(self._x.values()))
            tape.zero()  # type: ignore[no-untyped-call]
            for loss, weight in terms.items():
                if loss.grad is not None:
                    loss.grad.fill_(weight)
            self._backward(tape)
        finally:
            used = [f.call.workspace for f in tape_callbacks(tape) if isinstance(f, Backward)]
            flags = [self._flags(workspace) for workspace in {*self._earlier, *used}]
        values = [weight * float(loss.numpy()[0]) for loss, weight in terms.items()]
        total, self.magnitude = sum(values), sum(map(abs, values))
        if not math.isfinite(total):
            raise NumericalError(f"the objective gave a loss of {total}")
        raise_for(max(flags), "the objective")
        return total


@contextlib.contextmanager
def taking_turn(
    caller: str, x: Mapping[str, Array], workspace: Workspace | None
) -> Iterator[Workspace]:
    """Take this thread's turn with Warp's tape and stream, and yield the workspace to use."""
    workspace = workspace or default_workspace(next(iter(x.values())).device)
    if not isinstance(workspace, Workspace):
        raise ContractError(f"workspace must be a Workspace, not {type(workspace).__name__}")
    if active_tape(workspace.device) is not None:
        raise ContractError(
            f"{caller} records tapes or gradients of its own: call it outside `with wp.Tape()`"
        )
    for name, array in x.items():
        if array.device != workspace.device:
            raise ContractError(f"{name} is on device {array.device}, not on {workspace.device}")
    with _turn, allocating(caller), wp.ScopedStream(workspace.stream, sync_exit=True):
        yield workspace


@contextlib.contextmanager
def evaluating(
    caller: str, function: Callable[[], Losses], x: Mapping[str, Array], workspace: Workspace | None
) -> Iterator[Objective]:
    """Take this thread's turn, and yield the objective to evaluate."""
    if not callable(function):
        raise ContractError(
            f"objective must be a function of no arguments, not {type(function).__name__}"
        )
    with taking_turn(caller, x, workspace) as chosen:
        objective = Objective(function, x, chosen)
        try:
            yield objective
        finally:
            objective.restore_flags()
