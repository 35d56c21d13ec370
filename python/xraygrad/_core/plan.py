"""Plans: calls that are checked once and run many times."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import warp as wp

from xraygrad._core.bound_call import BoundCall
from xraygrad._core.definition import Definition, definition_of
from xraygrad._core.launch import Launches
from xraygrad._core.operator import Guarantee
from xraygrad._core.tape import record, tape_for
from xraygrad._util.errors import ContractError

R = TypeVar("R")


class Plan(Generic[R]):
    """An operator bound to its arguments; :func:`plan` makes one. See :doc:`/workspaces`."""

    def __init__(self, definition: Definition, arguments: dict[str, Any]) -> None:
        self._call = call = BoundCall(definition, arguments)
        self._recipe, workspace = call.loaded.recipe, call.workspace
        self._tape = arguments.get("tape")
        if self._tape is not None:
            tape_for(call, self._tape)
        recordable = not self._recipe.gradients
        call.check_overlap(recording=recordable)
        if arguments.get("validate", True):
            call.loaded.validate(call.values, workspace, run=False)
        call.allocate_outputs(recording=recordable)
        # These launches are the plan's own, so they stay bound. So does this scratch.
        self._launches = Launches(self._recipe.steps, workspace.device)
        self._scratch = workspace._reserve(self._launches.scratch_bytes)
        self._launches.bind(call.values, workspace._status.address, self._scratch.ptr)
        self._result: R = call.result()

    def run(self) -> R:
        """Run on what the bound arrays hold now: unvalidated, and recorded if a tape is active."""
        call = self._call
        try:
            tape = tape_for(call, self._tape)
        except ContractError as refusal:
            raise self._recipe.definition.as_own_error(refusal) from None
        call.workspace._status.run(self._launches)
        if tape is not None:
            record(call, tape)
        return self._result

    @property
    def result(self) -> R:
        """What :meth:`run` fills and returns, which is the same arrays every time."""
        return self._result

    @property
    def scratch_bytes(self) -> int:
        """How much of the workspace's scratch :meth:`run` uses, in bytes."""
        return self._launches.scratch_bytes

    @property
    def kernel_id(self) -> str:
        """The operator, dtype, mask and back end, separated by slashes."""
        recipe = self._recipe
        chosen_seeds = [name for name in recipe.seeds if name != "seed"]
        variant = recipe.operator.variant([*chosen_seeds, *recipe.writes])
        backend = "cuda" if recipe.operator.device.is_cuda else "cpu"
        return f"{recipe.definition.name}/{variant}/{backend}"

    @property
    def guarantee(self) -> Guarantee:
        """The accumulator's dtype, determinism and the error bound."""
        return Guarantee(wp.float64, True, self._recipe.operator.error_bound)


def plan(op: Callable[..., R], *inputs: Any, **keywords: Any) -> Plan[R]:
    """Make every check of ``op(*inputs, **keywords)`` now, and run nothing.

    Arrays are bound by address, and Python numbers by value. Outputs that are left out are
    allocated, with a gradient if an input has one. See :doc:`/workspaces`.

    Args:
        op: An operator or a VJP, such as :func:`transmit`.
        inputs: Its positional arguments.
        keywords: Its keyword arguments. ``validate=False`` skips the check of the inputs'
            contents, for arrays that are yet to be filled.

    Returns:
        A plan whose ``run()`` makes that call, at little more than the cost of its launches.
    """
    definition = definition_of(op)
    try:
        return Plan(definition, definition.bind(*inputs, **keywords))
    except ContractError as refusal:
        raise definition.as_own_error(refusal) from None
