"""Every operator as a function on PyTorch tensors. See :doc:`/frameworks`."""

from xraygrad._util.libraries import require as _require

_require("torch", __name__)

from xraygrad._bridge.bridge import public_operators as _public_operators
from xraygrad.torch import _functional
from xraygrad.torch._ops import wrap

_FUNCTIONS = {name: wrap(op) for name, op in _public_operators().items()}
_FUNCTIONS |= {name: getattr(_functional, name) for name in _functional.__all__}
globals().update(_FUNCTIONS)
__all__ = ["wrap", *sorted(_FUNCTIONS)]
