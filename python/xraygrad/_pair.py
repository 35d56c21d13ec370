"""An operator and its VJP, given real signatures from a description of their arguments."""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

from xraygrad._arguments import Array
from xraygrad._call import PROTOCOL, Adapter, operator
from xraygrad._errors import ContractError
from xraygrad._recipe import Recipe, gradient_name


def operator_pair(
    name: str,
    write: Callable[[Mapping[str, Any]], Recipe[Any]],
    leading: Sequence[str],
    defaults: Mapping[str, Any],
    differentiable: Sequence[str],
    doc: str,
    chapter: str,
    module: str,
    adapt: Adapter | None = None,
    one_pass: bool = True,
    error: type[ContractError] = ContractError,
) -> tuple[Any, Any]:
    """Make an operator with one output, and its VJP, which is also its ``vjp`` attribute.

    Args:
        write: Takes every argument by name; the VJP's have a ``seed`` in place of ``out``.
        leading: The arguments that may be given by position.
        defaults: Those of the operator's own arguments that have one.
        one_pass: Whether the operator itself takes arrays for gradients.
    """

    def make(value: str, suffix: str, text: str, returns: Any, of: Any) -> Any:
        gradients = map(gradient_name, differentiable if of or one_pass else ())
        optional = {**defaults, **dict.fromkeys((value, *gradients))}
        optional |= {k: v for k, v in PROTOCOL.items() if not (of and k == "tape")}
        parameters = [
            Parameter(
                k,
                Parameter.POSITIONAL_OR_KEYWORD if k in leading else Parameter.KEYWORD_ONLY,
                default=optional.get(k, Parameter.empty),
            )
            for k in dict.fromkeys([*leading, *optional])
        ]

        def filled(**given: Any) -> Recipe[Any]:
            return write(optional | given)

        filled.__name__ = filled.__qualname__ = name + suffix
        filled.__doc__, filled.__module__, filled.__annotations__ = text, module, {}
        vars(filled)["__signature__"] = Signature(parameters, return_annotation=returns)
        return operator(error, adapt, of)(filled)

    forward = make("out", "", doc, Recipe[Array], None)
    vjp_doc = f"The VJP of :func:`{name}`; ``seed`` is like its result. See :doc:`/{chapter}`."
    vjp = make("seed", "_vjp", vjp_doc, Recipe[None], forward)
    vjp.__qualname__ = f"{name}.vjp"  # so that pickle finds it
    return forward, vjp
