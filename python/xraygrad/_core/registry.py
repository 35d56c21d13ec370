"""Names for immutable objects, which is all that PyTorch's compiled graphs can hold of them."""

import uuid
import weakref
from typing import Any, Self

from xraygrad._util.errors import ContractError

_living: "weakref.WeakValueDictionary[str, Registered]" = weakref.WeakValueDictionary()


class Registered:
    """An object that its token finds for as long as it lives. No token is ever used twice."""

    __slots__ = ("__weakref__", "_token")
    _token: str

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self._token = uuid.uuid4().hex
        _living[self._token] = self
        return self

    def __getstate__(self) -> Any:
        state: Any = super().__getstate__()
        return state[0], {name: value for name, value in state[1].items() if name != "_token"}


def find(token: str) -> Registered:
    """The object that has this token."""
    if (found := _living.get(token)) is None:
        raise ContractError(
            "a geometry or Topology was deleted while compiled code still needed it: "
            "keep it until the backward pass has run"
        )
    return found
