"""What a public function of either library does around the call of its operator."""

from typing import Any

from xraygrad._bridge.batching import flatten_leading_axes, restore_leading_axes
from xraygrad._bridge.bridge import Bridge
from xraygrad._bridge.derivatives import Apply
from xraygrad._core.operator import ArrayLibrary
from xraygrad._util.errors import ContractError


def _frozen(value: Any) -> Any:
    """Return lists as tuples, which can be part of a key."""
    return tuple([_frozen(item) for item in value]) if isinstance(value, list) else value


def evaluate(bridge: Bridge, arguments: dict[str, Any], library: ArrayLibrary, apply: Apply) -> Any:
    """Bring the arguments to shapes that the operator takes, call it, and shape its results."""
    first = bridge.arguments[0]
    if not isinstance(arguments[first], library.array):
        kind = type(arguments[first]).__name__
        raise ContractError(f"{first} must be {library.array_name}, not a {kind}")
    if isinstance(arguments.get("outputs"), str):
        arguments["outputs"] = (arguments["outputs"],)
    shape = bridge.operator.broadcast(arguments, library)
    leading = flatten_leading_axes(bridge, arguments, library) if bridge.element_axes else ()
    results = apply(
        {
            name: _frozen(value) if type(value) is list else value
            for name, value in arguments.items()
            if value is not None
        }
    )
    if shape is not None:
        results = {name: result.reshape(shape) for name, result in results.items()}
    elif leading:
        reduction = arguments.get("reduction")
        results = {k: restore_leading_axes(y, leading, reduction) for k, y in results.items()}
    if bridge.operator.result_type is None:
        return results[bridge.outputs[0]]
    return bridge.operator.result_type(*[results.get(name) for name in bridge.outputs])
