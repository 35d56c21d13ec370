"""An operator's arguments, in the types that a custom op's schema allows.

Each argument has a slot for a tensor. Numbers go in one list, where ``torch.compile`` may make them
symbolic. The *form* is a string with a word for each argument, which holds everything else:

========================= ====================================================================
``T``                     a tensor
``#``                     a number that only kernels read; these come first in the list
``$``                     a number that decides the recipe, such as a length
``(`` and words           a sequence, with commas between its words
``'`` and text            a string
``@`` and a token         an object in the registry, such as a geometry
``None``, ``True``, ...   that value
========================= ====================================================================
"""

import itertools
import numbers
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from xraygrad._core.registry import Registered, find
from xraygrad._util.errors import ContractError

_CONSTANTS = {"None": None, "True": True, "False": False}


def _word(name: str, value: Any, scalars: list[Any]) -> str:
    if value is None or value is True or value is False:
        return str(value)
    if isinstance(value, str):
        return "'" + value.replace(" ", "_").replace(",", "_")
    if isinstance(value, (int, float)):
        scalars.append(value)
        return "$"
    if isinstance(value, Registered):
        return "@" + value._token
    if isinstance(value, (tuple, list)):
        return "(" + ",".join([_word(name, item, scalars) for item in value])
    if isinstance(value, (numbers.Real, torch.SymInt, torch.SymFloat)):
        scalars.append(value.item() if hasattr(value, "item") else value)
        return "$"
    raise ContractError(f"{name} must be a tensor or a plain value, not a {type(value).__name__}")


def encode(
    arguments: Mapping[str, Any], names: Sequence[str], kernel_numbers: Collection[str]
) -> tuple[list[Any], list[Any], str]:
    """Return the tensors, the numbers and the form of the arguments with these names."""
    tensors, words, first = [], [], []
    scalars: list[Any] = []
    for name in names:
        value = arguments[name]
        is_tensor = isinstance(value, torch.Tensor)
        word = "T" if is_tensor else _word(name, value, scalars)
        if word == "$" and name in kernel_numbers:
            word = "#"
            first.append(scalars.pop())
        tensors.append(value if is_tensor else None)
        words.append(word)
    return tensors, first + scalars, " ".join(words)


def _value(word: str, scalars: Mapping[str, Iterator[Any]]) -> Any:
    if word in scalars:
        return next(scalars[word])
    if word[0] == "(":
        return tuple(_value(item, scalars) for item in word[1:].split(",") if item)
    if word[0] == "@":
        return find(word[1:])
    return word[1:] if word[0] == "'" else _CONSTANTS[word]


def decode(
    names: Sequence[str], tensors: Sequence[Any], scalars: Sequence[Any], form: str
) -> dict[str, Any]:
    """Return the arguments by name. The last ones need no slots if they are not tensors."""
    words = form.split()
    remaining = {"#": iter(scalars), "$": iter(scalars[words.count("#") :])}
    return {
        name: tensor if word == "T" else _value(word, remaining)
        for name, word, tensor in itertools.zip_longest(names, words, tensors)
    }


def objects(form: str) -> list[Registered]:
    """Return the objects that a form names, so that the caller can keep them alive."""
    return [find(word[1:]) for word in form.split() if word[0] == "@"] if "@" in form else []
