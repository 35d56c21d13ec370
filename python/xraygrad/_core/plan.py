"""Plans: calls that are checked once and run many times."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from xraygrad._core.call import Definition
from xraygrad._core.launch import Launches
from xraygrad._core.recipe import Guarantee
from xraygrad._util.errors import ContractError

R = TypeVar("R")


class Plan(Generic[R]):
    """An operator bound to its arguments; :func:`plan` makes one. See :doc:`/workspaces`."""

    def __init__(self, definition: Definition[R], arguments: dict[str, Any]) -> None:
        self._prepared, self._arrays = prepared, arrays = definition.prepare(arguments)
        self._tape = arguments.get("tape")
        if self._tape is not None:
            prepared.tape_for(arrays, self._tape)
        recordable = prepared.recipe.adjoint is not None
        prepared.check_overlap(arrays, recording=recordable)
        if arguments.get("validate", True):
            prepared.validate(arrays, None)
        prepared.allocate(arrays, recording=recordable)
        self._launches = Launches(prepared.recipe.steps, prepared.workspace)
        self._scratch = self._launches.bind(arrays, prepared.workspace._status)
        self._result = prepared.recipe.result(arrays)

    def run(self) -> R:
        """Run on what the bound arrays hold now: unvalidated, and recorded if a tape is active."""
        try:
            tape = self._prepared.tape_for(self._arrays, self._tape)
        except ContractError as refusal:
            raise self._prepared.definition.own(refusal) from None
        self._launches.run()
        if tape is not None:
            self._prepared.record(self._arrays, tape)
        return self._result

    @property
    def result(self) -> R:
        """What :meth:`run` fills and returns, which is the same arrays every time."""
        return self._result

    @property
    def scratch_bytes(self) -> int:
        """How much of the workspace's scratch :meth:`run` uses."""
        return self._launches.scratch_bytes

    @property
    def kernel_id(self) -> str:
        """The operator, dtype, mask and back end, separated by slashes."""
        prepared = self._prepared
        backend = "cuda" if prepared.workspace.device.is_cuda else "cpu"
        return f"{prepared.definition.name}/{prepared.recipe.variant}/{backend}"

    @property
    def guarantee(self) -> Guarantee:
        """The accumulator's dtype, determinism and the error bound."""
        return self._prepared.recipe.guarantee


def plan(op: Callable[..., R], *inputs: Any, **keywords: Any) -> Plan[R]:
    """Make every check of ``op(*inputs, **keywords)`` now, and run nothing.

    Arrays are bound by address, and scalars by value. Outputs that are left out are allocated,
    with a gradient if an input has one. ``validate=False`` skips the check of the inputs'
    contents, for arrays that are yet to be filled. See :doc:`/workspaces`.
    """
    definition: Definition[R] | None = getattr(op, "_definition", None)
    if definition is None:
        raise ContractError(f"op must be an xraygrad operator, such as xg.transmit, not {op!r}")
    try:
        return Plan(definition, definition.named(inputs, keywords))
    except ContractError as refusal:
        raise definition.own(refusal) from None
