"""The call protocol that every operator shares.

An operator is written as a function that checks its arguments and returns a ``Recipe``. The
``operator`` decorator does the rest: it finds the workspace, remembers the recipe for calls that
look the same, allocates outputs, refuses overlaps, validates, launches and records.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar

import warp as wp

from xraygrad._core.arguments import Array, Tabled, byte_size, find_overlap, require_array
from xraygrad._core.launch import Launches, compiling
from xraygrad._core.recipe import Arrays, Recipe, gradient_name
from xraygrad._core.tape import Backward, active_inputs, active_tape, check_recordable
from xraygrad._core.validation import Validator
from xraygrad._core.workspace import Workspace, default_workspace, same_stream
from xraygrad._util.errors import ContractError, allocating

P = ParamSpec("P")
R = TypeVar("R")
#: Replaces arguments whose contents decide the recipe, before anything else looks at them.
Adapter: TypeAlias = Callable[[dict[str, Any], Workspace], dict[str, Any]]

#: Recipes that a workspace remembers; the oldest makes way.
_REMEMBERED = 256
#: The keywords that every operator takes, with their defaults.
PROTOCOL = {"workspace": None, "stream": None, "tape": None, "validate": True}


class Prepared(Generic[R]):
    """A recipe made ready for one workspace."""

    def __init__(
        self, definition: "Definition[R]", recipe: Recipe[R], arrays: Arrays, workspace: Workspace
    ) -> None:
        self.definition, self.recipe, self.workspace = definition, recipe, workspace
        self.launches = Launches(recipe.steps, workspace)
        self._sizes = {name: byte_size(a) for name, a in {**arrays, **recipe.constants}.items()}
        self._given = [name for name in recipe.writes if name in arrays]
        # An input's own .grad is a fine place for its gradient.
        self._own_gradients = {(gradient_name(name), f"{name}.grad") for name in self._sizes}
        self._missing = {k: layout for k, layout in recipe.writes.items() if k not in arrays}
        self._validator: Validator | None = None
        self._adjoints: dict[tuple[str, ...], Launches] = {}

    def tape_for(self, arrays: Arrays, explicit: wp.Tape | None) -> wp.Tape | None:
        """The tape that this call goes on, once it is known to be recordable."""
        tape = active_tape(self.workspace.device)
        if explicit is not None:
            if not isinstance(explicit, wp.Tape):
                raise ContractError(f"tape must be a wp.Tape, not {type(explicit).__name__}")
            if tape is not None and tape is not explicit:
                raise ContractError("tape is not the tape that is recording: leave it out")
            tape = explicit
        if tape is not None:
            check_recordable(self.definition.name, self.recipe, arrays, explicit is not None)
        return tape

    def check_overlap(self, arrays: Arrays, recording: bool) -> None:
        """Refuse an output that shares memory with anything else in the call."""
        spans = {}
        for name, size in self._sizes.items():
            start = arrays[name].ptr or 0
            spans[name] = (start, start + size)
            if (grad := arrays[name].grad) is not None:
                spans[f"{name}.grad"] = (grad.ptr or 0, (grad.ptr or 0) + size)
        written = self._given
        if recording:  # the backward pass clears the outputs' gradients
            written = written + [f"{name}.grad" for name in written if f"{name}.grad" in spans]
        if clash := find_overlap(spans, written, self._own_gradients):
            raise ContractError("{} overlaps {}: give it memory of its own".format(*clash))

    def allocate(self, arrays: dict[str, Array], recording: bool) -> None:
        """Add the outputs that the caller left out."""
        if self._missing:
            active = recording and bool(active_inputs(self.recipe, arrays))
            device = self.workspace.device
            for name, (shape, dtype, *_) in self._missing.items():
                with allocating(f"{self.definition.name}'s {name}"):
                    arrays[name] = wp.empty(shape, dtype, device=device, requires_grad=active)
            self.workspace._after_allocation()

    def validate(self, arrays: Arrays, work: Launches | None) -> None:
        """Check the inputs' contents, and do the work if they pass."""
        if self._validator is None:
            self._validator = Validator(self.recipe.scans, self.workspace)
        self._validator.run(self.definition.name, arrays, work)

    def record(self, arrays: Arrays, tape: wp.Tape) -> None:
        """Put this call's backward pass on the tape."""
        backward = Backward(
            self.recipe, arrays, self.workspace, self._adjoint, self.definition.error
        )
        backward.record(self.definition.name, tape)

    def _adjoint(self, active: tuple[str, ...]) -> Launches:
        if active not in self._adjoints:
            assert self.recipe.adjoint is not None
            with compiling:
                self._adjoints[active] = Launches(self.recipe.adjoint(active), self.workspace)
        return self._adjoints[active]


class Definition(Generic[R]):
    """An operator: its signature and the function that writes its recipes."""

    def __init__(
        self, write: Callable[..., Recipe[R]], error: type[ContractError], adapt: Adapter | None
    ) -> None:
        self.name, self.error, self.write, self.adapt = write.__name__, error, write, adapt
        self.signature = inspect.signature(write)
        #: The inputs of a loss that pairs them element by element, so that they may be broadcast.
        self.paired: tuple[str, ...] = ()
        #: Such a loss's arguments that hold truth values.
        self.flags: tuple[str, ...] = ()
        parameters = self.signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self._names = frozenset(self.signature.parameters)
        self._required = frozenset(p.name for p in parameters if p.default is p.empty)

    def named(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, or Python's usual TypeError."""
        arguments = dict(zip(self._positional, args, strict=False)) | keywords
        if len(arguments) != len(args) + len(keywords) or not (
            self._required <= arguments.keys() <= self._names
        ):
            try:
                self.signature.bind(*args, **keywords)
            except TypeError as mismatch:
                raise TypeError(f"{self.name}(): {mismatch}") from None
        return arguments

    def _workspace(self, arguments: dict[str, Any]) -> Workspace:
        workspace, stream = arguments.get("workspace"), arguments.get("stream")
        if workspace is None:
            first = self._positional[0]
            workspace = default_workspace(require_array(first, arguments[first]).device)
        elif not isinstance(workspace, Workspace):
            raise ContractError(f"workspace must be a Workspace, not {type(workspace).__name__}")
        if stream is not None and not (
            isinstance(stream, wp.Stream) and same_stream(stream, workspace.stream)
        ):
            raise ContractError(
                "stream is not the workspace's stream: pass workspace=Workspace(stream=stream)"
            )
        return workspace

    def prepare(self, arguments: dict[str, Any]) -> tuple[Prepared[R], dict[str, Array]]:
        """The checked recipe for these arguments, and the arrays among them."""
        workspace = self._workspace(arguments)
        if self.adapt is not None:
            arguments = self.adapt(arguments, workspace)
        arrays, looks = {}, []
        for name, value in arguments.items():
            if isinstance(value, wp.array):
                arrays[name] = value
                looks.append((name, value.dtype, value.shape, value.strides, id(value.device)))
            elif isinstance(value, Tabled):
                arrays[name] = table = value._table
                looks.append((name, type(value), value._look, None, id(table.device)))
            elif name not in PROTOCOL:
                looks.append((name, type(value), value, None, 0))
        key: Hashable = (self, *looks)
        try:
            prepared = workspace._prepared.get(key)
        except TypeError:  # an unhashable argument, such as a list
            prepared = key = None
        if prepared is None:
            prepared = self._prepare_anew(arguments, arrays, workspace)
            if key is not None:
                if len(workspace._prepared) >= _REMEMBERED:
                    del workspace._prepared[next(iter(workspace._prepared))]
                workspace._prepared[key] = prepared
        if constants := prepared.recipe.constants:
            arrays.update(constants)
            workspace._keep_if_captured(constants.values())
        return prepared, arrays

    def _prepare_anew(
        self, arguments: dict[str, Any], arrays: Arrays, workspace: Workspace
    ) -> Prepared[R]:
        for name, array in arrays.items():
            if require_array(name, array).device != workspace.device:
                raise ContractError(
                    f"{name} is on device {array.device}, but this call runs on "
                    f"{workspace.device}: move it with {name}.to({str(workspace.device)!r})"
                )
        with compiling:
            recipe = self.write(**arguments | {"workspace": workspace})
        return Prepared(self, recipe, arrays, workspace)

    # region book:call
    def call(self, arguments: dict[str, Any]) -> R:
        prepared, arrays = self.prepare(arguments)
        tape = prepared.tape_for(arrays, arguments.get("tape"))
        prepared.check_overlap(arrays, recording=tape is not None)
        prepared.allocate(arrays, recording=tape is not None)
        if arguments.get("validate", True):
            prepared.validate(arrays, prepared.launches)
        else:
            prepared.launches(arrays, prepared.workspace._status)
        if tape is not None:
            prepared.record(arrays, tape)
        return prepared.recipe.result(arrays)
        # endregion book:call

    def own(self, error: ContractError) -> BaseException:
        """The error as this operator's kind of ContractError."""
        return self.error(*error.args).with_traceback(error.__traceback__)


def operator(
    error: type[ContractError] = ContractError, adapt: Adapter | None = None, vjp_of: Any = None
) -> Callable[[Callable[P, Recipe[R]]], Callable[P, R]]:
    """Turn a function that writes recipes into a public operator that raises ``error``.

    A VJP names its operator, and becomes that one's ``vjp`` attribute.
    """

    def decorate(write: Callable[P, Recipe[R]]) -> Callable[P, R]:
        definition = Definition(write, error, adapt)

        @functools.wraps(write)
        def call(*args: P.args, **keywords: P.kwargs) -> R:
            try:
                return definition.call(definition.named(args, keywords))
            except ContractError as refusal:
                raise definition.own(refusal) from None

        (returned,) = typing.get_args(definition.signature.return_annotation)
        call.__annotations__ = write.__annotations__ | {"return": returned}
        vars(call).update(
            __signature__=definition.signature.replace(return_annotation=returned),
            _definition=definition,
        )
        del call.__wrapped__
        if vjp_of is not None:
            vjp_of.vjp = call
        return call

    return decorate
