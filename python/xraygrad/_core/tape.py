"""Recording a call on a Warp tape, and its backward pass."""

import os
import threading
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path

import warp as wp

from xraygrad._core.arguments import find_overlap, span
from xraygrad._core.bound_call import BoundCall
from xraygrad._core.operator import gradient_name, seed_name
from xraygrad._core.workspace import same_stream
from xraygrad._util.errors import ContractError
from xraygrad_kernels.runtime.warp_internals import record_accesses, recording_tape, stop_recording

_thread_tapes: "weakref.WeakSet[ThreadTape]" = weakref.WeakSet()


class ThreadTape(wp.Tape):
    """A tape that the operators of other threads stay off. Warp's own records every thread."""

    def __init__(self, device: wp.Device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self.thread = device, threading.get_ident()
        #: Is told of every call that is made on the tape, even one that has no gradient.
        self.on_call: Callable[[BoundCall], None] | None = None
        _thread_tapes.add(self)


def _leave_abandoned_tape() -> None:
    """In a forked child, stop the recording of a thread that does not exist there."""
    for tape in _thread_tapes:
        if tape.thread != threading.get_ident() and recording_tape(tape.device) is tape:
            stop_recording(tape.device)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_abandoned_tape)


def active_tape(device: wp.Device) -> wp.Tape | None:
    """Return the tape of the enclosing ``with wp.Tape()``, if it is to record this thread."""
    tape = recording_tape(device)
    return None if isinstance(tape, ThreadTape) and tape.thread != threading.get_ident() else tape


def tape_for(call: BoundCall, explicit: wp.Tape | None) -> wp.Tape | None:
    """Return the tape that a call goes on. Refuse one that would record a wrong gradient."""
    tape = active_tape(call.workspace.device)
    if explicit is not None:
        if not isinstance(explicit, wp.Tape):
            raise ContractError(f"tape must be a wp.Tape, not {type(explicit).__name__}")
        if tape is not None and tape is not explicit:
            raise ContractError("tape is not the tape that is recording: leave it out")
        tape = explicit
    if tape is None:
        return None
    recipe, arrays = call.loaded.recipe, call.arrays
    if recipe.gradients:
        raise ContractError(
            f"{recipe.definition.name} cannot compute a gradient while a tape is recording, as a "
            "tape takes no second derivatives: call it outside the tape, or let tape.backward() "
            "compute the gradient"
        )
    if recipe.tangents:
        raise ContractError(
            f"a tape cannot record the JVP of {recipe.definition.name}: call it outside the tape"
        )
    for name, reason in recipe.operator.must_have_gradient.items():
        if arrays[name].grad is None:
            raise ContractError(reason)
    active = call.active_inputs()
    if explicit is not None and not active:
        raise ContractError(
            "tape was given, but no input is active: create one with requires_grad=True"
        )
    for output in recipe.writes:
        if active and output in arrays and arrays[output].grad is None:
            raise ContractError(
                f"{output} has no .grad, so no gradient could reach {active[0]}: "
                "create it with requires_grad=True"
            )
    return tape


def record(call: BoundCall, tape: wp.Tape) -> None:
    """Put a call on a tape. With no active input, this only ends its outputs' earlier history."""
    backward = Backward(call)
    if isinstance(tape, ThreadTape) and tape.on_call is not None:
        tape.on_call(call)
    if wp.config.verify_autograd_array_access:
        read = [v for k, v in call.arrays.items() if backward.active and k not in backward.outputs]
        # The caller is the frame before the public function, which is the last one outside _core.
        frames = traceback.extract_stack()
        outside = [frame for frame in frames if Path(frame.filename).parent.name != "_core"]
        name = call.loaded.recipe.definition.name
        caller = outside[-2] if outside[-1].name == name and len(outside) > 1 else outside[-1]
        origin = {"operation": name, "filename": caller.filename, "lineno": caller.lineno}
        record_accesses(tape, read, list(backward.outputs.values()), **origin)
    if outputs := [array for array in backward.outputs.values() if array.grad is not None]:
        tracked = outputs + [call.arrays[name] for name in backward.active]
        tape.record_func(backward, [array for array in tracked if array.size])


class Backward:
    """The tape's callback for one call: it adds the VJP to the inputs, then clears the seeds."""

    def __init__(self, call: BoundCall) -> None:
        self.call, self.active = call, call.active_inputs()
        self.outputs = {name: call.arrays[name] for name in call.loaded.recipe.writes}

    def __call__(self) -> None:
        call, workspace = self.call, self.call.workspace
        if workspace.stream and not same_stream(workspace.device.stream, workspace.stream):
            raise call.loaded.recipe.operator.error(
                "tape.backward() is running on another stream than the forward call's workspace: "
                "call it inside `with wp.ScopedStream(workspace.stream)`"
            )
        if self.active:
            seeds = {seed_name(name): array.grad for name, array in self.outputs.items()}
            gradients = {gradient_name(name): call.arrays[name].grad for name in self.active}
            values = call.values | {k: array.ptr or 0 for k, array in (seeds | gradients).items()}
            # Inputs that share memory, like x[1:] and x[:-1], take turns to add to it.
            shared = find_overlap({k: span(array) for k, array in gradients.items()}, gradients)
            for turn in [(name,) for name in self.active] if shared else [self.active]:
                workspace._launch(call.loaded.launches(turn), values, workspace._status)
        for output in self.outputs.values():
            if output.grad is not None and not output.retain_grad:
                output.grad.zero_()
