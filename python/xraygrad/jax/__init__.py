"""Every operator as a function on JAX arrays. See :doc:`/frameworks`."""

from typing import TYPE_CHECKING, Any

try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as absent:
    raise ModuleNotFoundError(
        "xraygrad.jax needs JAX: pip install 'xraygrad[jax]'", name=absent.name
    ) from absent

from xraygrad._bridge import public_operators as _public_operators
from xraygrad.jax._ops import wrap

_FUNCTIONS = {name: wrap(op) for name, op in _public_operators().items()}
globals().update(_FUNCTIONS)
__all__ = ["wrap", *sorted(_FUNCTIONS)]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
