"""Recording a call on a Warp tape, and its backward pass."""

import threading
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import warp as wp

from xraygrad._core.arguments import find_overlap, span
from xraygrad._core.launch import Launches
from xraygrad._core.recipe import Arrays, Recipe, gradient_name, seed_name
from xraygrad._core.workspace import Workspace, same_stream
from xraygrad._util.errors import ContractError


class _ThreadsTape(wp.Tape):
    """A tape that the operators of other threads stay off. Warp's own records every thread."""

    thread: int


def threads_tape() -> wp.Tape:
    """A new one, for the calling thread."""
    tape = _ThreadsTape()  # type: ignore[no-untyped-call]
    tape.thread = threading.get_ident()
    return tape


def active_tape(device: wp.Device) -> wp.Tape | None:
    """The tape of the enclosing ``with wp.Tape()``. Warp has no public way to ask."""
    tape: wp.Tape | None = device.runtime.tape
    return None if isinstance(tape, _ThreadsTape) and tape.thread != threading.get_ident() else tape


def active_inputs(recipe: Recipe[Any], arrays: Arrays) -> tuple[str, ...]:
    """The inputs that a recorded call would give a gradient."""
    return tuple(name for name in recipe.differentiable if arrays[name].grad is not None)


def check_recordable(name: str, recipe: Recipe[Any], arrays: Arrays, explicit: bool) -> None:
    """Refuse a call that would record wrong or missing gradients. Outputs may be yet to come."""
    if recipe.adjoint is None:
        raise ContractError(
            f"{name} cannot compute a gradient while a tape is recording, as there are no second "
            "derivatives: call it outside the tape, or let tape.backward() compute the gradient"
        )
    for argument, reason in recipe.demands.items():
        if arrays[argument].grad is None:
            raise ContractError(reason)
    if not (active := active_inputs(recipe, arrays)):
        if explicit:
            raise ContractError(
                "tape was given, but no input is active: create one with requires_grad=True"
            )
        return
    for output in recipe.writes:
        if output in arrays and arrays[output].grad is None:
            raise ContractError(
                f"{output} has no .grad, so no gradient could reach {active[0]}: "
                "create it with requires_grad=True"
            )


@cache
def _marker() -> wp.Kernel:
    def xraygrad_operator() -> None:
        pass

    kernel: wp.Kernel = wp.kernel(xraygrad_operator, module="unique")
    return kernel


class Backward:
    """The tape's callback for one call: adds the VJP to inputs, then clears the outputs' seeds."""

    def __init__(
        self,
        recipe: Recipe[Any],
        arrays: Arrays,
        workspace: Workspace,
        adjoint: Callable[[tuple[str, ...]], Launches],
        error: type[ContractError],
    ) -> None:
        self.workspace = workspace
        self._arrays, self._adjoint, self._error = arrays, adjoint, error
        self._active = active_inputs(recipe, arrays)
        self._outputs = {name: arrays[name] for name in recipe.writes}

    def record(self, name: str, tape: wp.Tape) -> None:
        """Go on the tape. With no active input, this only ends the outputs' earlier history."""
        outputs = [array for array in self._outputs.values() if array.grad is not None]
        if wp.config.verify_autograd_array_access:
            inputs = [array for key, array in self._arrays.items() if key not in self._outputs]
            stack = reversed(traceback.extract_stack())
            caller = next(f for f in stack if Path(f.filename).parent != Path(__file__).parent)
            for array in self._outputs.values():
                array.mark_write(operation=name, filename=caller.filename, lineno=caller.lineno)
            for array in inputs if self._active else ():
                array.mark_read()
            # An empty launch is how the tape learns of inputs that have no gradient.
            tape.record_launch(_marker(), 0, 0, inputs, outputs, self.workspace.device)
        if outputs:
            tracked = outputs + [self._arrays[key] for key in self._active]
            tape.record_func(self, [array for array in tracked if array.size])

    def __call__(self) -> None:
        workspace = self.workspace
        if workspace.stream and not same_stream(workspace.device.stream, workspace.stream):
            raise self._error(
                "tape.backward() is running on another stream than the forward call's workspace: "
                "call it inside `with wp.ScopedStream(workspace.stream)`"
            )
        if self._active:
            seeds = {seed_name(name): array.grad for name, array in self._outputs.items()}
            gradients = {gradient_name(name): self._arrays[name].grad for name in self._active}
            arrays = {**self._arrays, **seeds, **gradients}
            # Inputs that share memory, like x[1:] and x[:-1], take turns to add to it.
            shared = find_overlap({k: span(a) for k, a in gradients.items()}, gradients)
            for turn in [(name,) for name in self._active] if shared else [self._active]:
                self._adjoint(turn)(arrays, workspace._status)
        for output in self._outputs.values():
            if output.grad is not None and not output.retain_grad:
                output.grad.zero_()
