"""An operator's arguments, in the types that a custom op's schema allows.

Each argument has a slot for a tensor. Numbers go in one list, where ``torch.compile`` may make them
symbolic. The *form*, a string, says what each argument is and holds all the rest.
"""

import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from xraygrad._core.registry import Registered, find
from xraygrad._util.errors import ContractError

_WORDS = {"None": None, "True": True, "False": False}


def _word(name: str, value: Any, scalars: list[Any]) -> str:
    if value is None or value is True or value is False:
        return str(value)
    if isinstance(value, str):
        return "'" + value.replace(" ", "_").replace(",", "_")
    if isinstance(value, (int, float)):
        scalars.append(value)
        return "#"
    if isinstance(value, Registered):
        return "@" + value._token
    if isinstance(value, (tuple, list)):
        return "(" + ",".join([_word(name, item, scalars) for item in value])
    if isinstance(value, (numbers.Real, torch.SymInt, torch.SymFloat)):
        scalars.append(value.item() if hasattr(value, "item") else value)
        return "#"
    raise ContractError(f"{name} must be a tensor or a plain value, not a {type(value).__name__}")


def encode(values: Mapping[str, Any], names: Sequence[str]) -> tuple[list[Any], list[Any], str]:
    """The tensors, the numbers and the form."""
    tensors, words = [], []
    scalars: list[Any] = []
    for name in names:
        value = values[name]
        is_tensor = isinstance(value, torch.Tensor)
        tensors.append(value if is_tensor else None)
        words.append("T" if is_tensor else _word(name, value, scalars))
    return tensors, scalars, " ".join(words)


def _value(word: str, scalars: Iterator[Any]) -> Any:
    if word[0] == "(":
        return tuple(_value(item, scalars) for item in word[1:].split(",") if item)
    if word[0] == "@":
        return find(word[1:])
    return next(scalars) if word == "#" else word[1:] if word[0] == "'" else _WORDS[word]


def decode(
    names: Sequence[str], tensors: Sequence[Any], scalars: Sequence[Any], form: str
) -> dict[str, Any]:
    """The arguments by name. There need be no slots for the last ones, if they are not tensors."""
    remaining = iter(scalars)
    return {
        name: tensor if word == "T" else _value(word, remaining)
        for name, word, tensor in itertools.zip_longest(names, form.split(), tensors)
    }


def objects(form: str) -> list[Registered]:
    """The objects that a form names, for keeping them alive."""
    return [find(word[1:]) for word in form.split() if word[0] == "@"] if "@" in form else []
