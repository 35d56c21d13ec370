"""Calling an operator on Warp arrays."""

from collections.abc import Callable
from typing import Any, TypeVar

from xraygrad._core.bound_call import BoundCall
from xraygrad._core.definition import Definition
from xraygrad._core.tape import record, tape_for
from xraygrad._util.errors import ContractError

R = TypeVar("R")


# region book:call
def call(op: Callable[..., R], arguments: dict[str, Any]) -> R:
    """Do the work of a public function, whose whole body is ``return call(itself, locals())``."""
    definition: Definition = op._definition  # type: ignore[attr-defined]
    try:
        bound = BoundCall(definition, arguments)
        tape = tape_for(bound, arguments.get("tape"))
        bound.check_overlap(recording=tape is not None)
        bound.allocate_outputs(recording=tape is not None)
        bound.run(arguments["validate"])
    except ContractError as refusal:
        raise definition.as_own_error(refusal) from None
    if tape is not None:
        record(bound, tape)
    return bound.result()
    # endregion book:call
