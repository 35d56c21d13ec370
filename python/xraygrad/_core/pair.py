"""An operator and its VJP, given real signatures from a description of their arguments."""

from collections.abc import Callable, Collection, Mapping, Sequence
from inspect import Parameter, Signature
from operator import itemgetter
from typing import Any

from xraygrad._core.arguments import Array, require_array, require_some
from xraygrad._core.call import PROTOCOL, Adapter, operator
from xraygrad._core.recipe import Layout, Recipe, Scan, Step, gradient_name, no_result
from xraygrad._core.validation import finite_scan
from xraygrad._util.errors import ContractError


def pair_recipe(
    values: Mapping[str, Any],
    variant: str,
    inputs: tuple[str, ...],
    result: Layout,
    scans: Sequence[Scan],
    forward: Callable[[], Sequence[Step]],
    backward: Callable[[Collection[str], bool], Sequence[Step]],
    **shared: Any,
) -> Recipe[Any]:
    """The recipe of an operator with one output or, if ``values`` has a seed, that of its VJP.

    Args:
        inputs: The arrays that can get a gradient.
        backward: Takes the inputs whose gradients are wanted, and whether to add to those.
        shared: Further fields of either recipe.
    """
    if "seed" not in values:
        if values["out"] is not None:
            require_array("out", values["out"], (result.dtype,), result.shape)
        return Recipe(
            f"{variant}/out",
            forward(),
            {"out": result},
            itemgetter("out"),
            scans,
            inputs,
            lambda active: backward(active, True),
            **shared,
        )
    require_some("seed", seed=values["seed"])
    seed = require_array("seed", values["seed"], (result.dtype,), result.shape)
    gradients = require_some("gradient", **{k: values[k] for k in map(gradient_name, inputs)})
    wanted = [name for name in inputs if gradient_name(name) in gradients]
    writes = {gradient_name(k): Layout(values[k].shape, values[k].dtype) for k in wanted}
    for name, layout in writes.items():
        require_array(name, gradients[name], (layout.dtype,), layout.shape)
    return Recipe(
        f"{variant}/{'+'.join(writes)}",
        backward(wanted, False),
        writes,
        no_result,
        [*scans, finite_scan("seed", seed, values["workspace"])],
        **shared,
    )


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
