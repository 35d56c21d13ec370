"""A call's arguments, in the types that a custom op's schema allows.

Tensors go in one list, and numbers in another, where ``torch.compile`` may make them symbolic. The
*form* is a string that has ``name=word`` for each argument. Exported programs store it.

========================= ====================================================================
``T``                     the next tensor
``#``                     the next number
``=`` and a number        that number, in a program that is exported
``(`` and words           a sequence, with commas between its words
``'`` and text            a string
``@`` and a token         an object in the registry, such as a geometry
``%`` and Base64          the pickle of such an object, in a program that is exported
``None``, ``True``, ...   that value
========================= ====================================================================
"""

import base64
import functools
import json
import numbers
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from xraygrad._core.registry import Registered, find
from xraygrad._util.errors import ContractError

_CONSTANTS = {"None": None, "True": True, "False": False}


def _word(name: str, value: Any, tensors: list[Any], scalars: list[Any]) -> str:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "T"
    if value is None or value is True or value is False:
        return str(value)
    if isinstance(value, str):
        return "'" + value.replace(" ", "_").replace(",", "_")
    # An exported program outlives this process, and its file holds no lists of mixed numbers.
    is_exported = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    if isinstance(value, (int, float)):
        if is_exported:
            return "=" + json.dumps(value)
        scalars.append(value)
        return "#"
    if isinstance(value, Registered):
        if is_exported:
            return "%" + base64.b64encode(pickle.dumps(value)).decode()
        return "@" + value._token
    if isinstance(value, (tuple, list)):
        return "(" + ",".join([_word(name, item, tensors, scalars) for item in value])
    if isinstance(value, (numbers.Real, torch.SymInt, torch.SymFloat)):
        scalars.append(value.item() if hasattr(value, "item") else value)
        return "#"
    raise ContractError(f"{name} must be a tensor or a plain value, not a {type(value).__name__}")


def encode(call: Mapping[str, Any]) -> tuple[list[Any], list[Any] | None, str]:
    """Return a call's tensors, its numbers and its form."""
    tensors: list[Any] = []
    scalars: list[Any] = []
    words = [name + "=" + _word(name, value, tensors, scalars) for name, value in call.items()]
    return tensors, scalars or None, " ".join(words)


@functools.lru_cache(256)
def _unpickled(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


def _value(word: str, lists: Mapping[str, Iterator[Any]]) -> Any:
    if word in lists:
        return next(lists[word])
    if word[0] == "(":
        return tuple(_value(item, lists) for item in word[1:].split(",") if item)
    if word[0] == "@":
        return find(word[1:])
    if word[0] == "=":
        return json.loads(word[1:])
    if word[0] == "%":
        return _unpickled(word[1:])
    return word[1:] if word[0] == "'" else _CONSTANTS[word]


@functools.lru_cache(256)
def _words(form: str) -> list[list[str]]:
    return [pair.split("=", 1) for pair in form.split()]


def decode(tensors: Sequence[Any], scalars: Sequence[Any] | None, form: str) -> dict[str, Any]:
    """Return the call that :func:`encode` was given."""
    lists = {"T": iter(tensors), "#": iter(scalars or ())}
    return {name: _value(word, lists) for name, word in _words(form)}
