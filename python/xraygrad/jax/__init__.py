"""Every operator as a function on JAX arrays. See :doc:`/frameworks`."""

from xraygrad._util.libraries import require as _require

_require("jax", __name__)

from xraygrad._bridge.bridge import public_operators as _public_operators
from xraygrad.jax._ops import wrap

_FUNCTIONS = {name: wrap(op) for name, op in _public_operators().items()}
globals().update(_FUNCTIONS)
__all__ = ["wrap", *sorted(_FUNCTIONS)]
