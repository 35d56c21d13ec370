"""Differentiating a call, whose derivatives are more calls of the same operator.

Every call is a part of one sum, Σ seed·Dᵏf(x)[u₁, ..., uₖ], which is linear in the seeds and in
each set of tangents u. The call is given all of those but one, and returns the sum's gradient in
that one: the outputs if it lacks the seeds, or else the inputs' gradients. So forward mode and
reverse mode only move arrays among these places, or raise k by one.

A call is a dictionary of its arguments, in the library's own arrays. Two keys are special:

``GRADIENTS``
    The inputs whose gradients it returns, if it has seeds.
``UNREAD_SHAPE``
    The shape of the input in which the operator is linear, where that input itself is not needed.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

from xraygrad._bridge.bridge import GRADIENTS, UNREAD_SHAPE, Bridge
from xraygrad._core.operator import gradient_name, second_tangent_name, seed_name, tangent_name
from xraygrad._core.recipe import no_such_derivative

Arrays: TypeAlias = dict[str, Any]
#: Makes a call in a way that the library can differentiate, and returns its results by name.
Apply: TypeAlias = Callable[[dict[str, Any]], Arrays]
_TANGENT_NAMES = (tangent_name, second_tangent_name)


def order_of(bridge: Bridge, call: Mapping[str, Any]) -> int:
    """Return the order of the derivative that a call computes."""
    sets = [any(name(k) in call for k in bridge.differentiable) for name in _TANGENT_NAMES]
    return sum(sets) + (GRADIENTS in call)


class Derivatives:
    """One call, taken apart into its primal arguments, its seeds and its sets of tangents.

    Args:
        apply: How the derivatives' own calls are made.
        add: How two arrays are added.
    """

    def __init__(
        self, bridge: Bridge, call: Mapping[str, Any], apply: Apply, add: Callable[..., Any]
    ) -> None:
        self._bridge, self._apply, self._add = bridge, apply, add
        self._primals = primals = {**call, "validate": False}
        self._gradients = primals.pop(GRADIENTS, ())
        self._seeds = {y: primals.pop(seed_name(y)) for y in bridge.outputs if seed_name(y) in call}
        sets = [
            {x: primals.pop(name(x)) for x in bridge.differentiable if name(x) in call}
            for name in _TANGENT_NAMES
        ]
        self._tangents = [tangents for tangents in sets if tangents]

    def jvp(self, tangents: Arrays, outputs: Collection[str]) -> Arrays:
        """Return the tangents of the call's results, which have these names, by its arrays'."""
        results = self._gradients or outputs
        terms = [
            self._call(self._seeds, [*self._tangents, part], results)
            for part in self._split({x: tangents[x] for x in self._primals_among(tangents)})
        ]
        if seeds := {y: tangents[seed_name(y)] for y in self._seeds if seed_name(y) in tangents}:
            terms.append(self._call(seeds, self._tangents, results))
        for index, (name, old) in enumerate(zip(_TANGENT_NAMES, self._tangents, strict=False)):
            if new := {x: tangents[name(x)] for x in old if name(x) in tangents}:
                others = self._tangents[:index] + self._tangents[index + 1 :]
                terms.append(self._call(self._seeds, [*others, new], results))
        return self._sum(terms)

    def vjp(self, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        """Return the cotangents of these of the call's arrays, given those of its results."""
        seeds, tangents = self._seeds or cotangents, list(self._tangents)
        if self._gradients:
            given = [x for x in self._gradients if gradient_name(x) in cotangents]
            tangents.append({x: cotangents[gradient_name(x)] for x in given})
        found: Arrays = {}
        for part in self._split(dict.fromkeys(self._primals_among(wanted))):
            gradients = self._call(seeds, tangents, part)
            found |= {x: gradients[gradient_name(x)] for x in part}
        if outputs := [y for y in self._seeds if seed_name(y) in wanted]:
            values = self._call({}, tangents, outputs)
            found |= {seed_name(y): values[y] for y in outputs}
        for index, (name, old) in enumerate(zip(_TANGENT_NAMES, self._tangents, strict=False)):
            if inputs := [x for x in old if name(x) in wanted]:
                gradients = self._call(seeds, tangents[:index] + tangents[index + 1 :], inputs)
                found |= {name(x): gradients[gradient_name(x)] for x in inputs}
        return found

    def _primals_among(self, names: Iterable[str]) -> list[str]:
        """Return the operator's own inputs among these names. Each must be differentiable."""
        inputs = [name for name in names if name in self._bridge.arguments]
        for name in inputs:
            if name not in self._bridge.differentiable:
                raise self._bridge.refuse_gradient(name)
        return inputs

    def _split(self, arrays: Arrays) -> list[Arrays]:
        """Give the linear input a call of its own, which then has derivatives of every order."""
        linear = self._bridge.operator.linear_in
        linear_part = {name: array for name, array in arrays.items() if name == linear}
        others = {name: array for name, array in arrays.items() if name != linear}
        return [part for part in (linear_part, others) if part]

    def _call(self, seeds: Arrays, tangents: list[Arrays], results: Collection[str]) -> Arrays:
        """Return these inputs' gradients or, if there are no seeds, these outputs."""
        bridge, call = self._bridge, dict(self._primals)
        linear, order = bridge.operator.linear_in, len(tangents) + bool(seeds)
        if order > bridge.highest_order:
            raise no_such_derivative(bridge.forward, bridge.highest_order + 1)
        if seeds:
            call |= {seed_name(y): seed for y, seed in seeds.items()} | {GRADIENTS: tuple(results)}
            if list(results) == [linear] and linear in call:
                call[UNREAD_SHAPE] = tuple(call.pop(linear).shape)
        elif [list(given) for given in tangents] == [[linear]]:
            call.pop(UNREAD_SHAPE, None)
            call, tangents = call | tangents[0], []
        if len(bridge.outputs) > 1:
            call["outputs"] = None if seeds else tuple(y.removeprefix("out_") for y in results)
        for name, given in zip(_TANGENT_NAMES, tangents, strict=False):
            call |= {name(x): tangent for x, tangent in given.items()}
        return self._apply(call)

    def _sum(self, terms: list[Arrays]) -> Arrays:
        return {name: functools.reduce(self._add, [t[name] for t in terms]) for name in terms[0]}
