"""How a method takes Warp arrays, tensors or JAX arrays, and answers in kind.

It calls the operators that :func:`operators` finds for its argument, on :class:`Constants` that
were uploaded to match it. Neither PyTorch nor JAX is imported until one of its arrays arrives.
"""

import sys
import uuid
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import warp as wp

import xraygrad as xg
from xraygrad.crystal._files import CrystalError

#: A Warp array, a tensor or a JAX array.
AnyArray: TypeAlias = Any
#: An array's framework, its device, and the name of its float type.
Kind: TypeAlias = tuple[str, str, str]

_SCALARS = {wp.vec3: wp.float32, wp.vec3d: wp.float64}
_living: "weakref.WeakValueDictionary[str, Constants]" = weakref.WeakValueDictionary()


def _framework(array: object) -> str | None:
    if isinstance(array, wp.array):
        return "warp"
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        return "torch"
    if "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array):
        return "jax"
    return None


def kind_of(array: AnyArray, name: str = "xyz") -> Kind:
    """Return an array's kind. Refuse what no operator takes, under the argument's name."""
    framework = _framework(array)
    if framework is None:
        raise CrystalError(
            f"{name} must be a Warp array, a tensor or a JAX array, not a {type(array).__name__}"
        )
    if framework == "warp":
        real = _SCALARS.get(array.dtype, array.dtype).__name__
    else:
        real = str(array.dtype).removeprefix("torch.")
    if real not in ("float32", "float64"):
        raise CrystalError(f"{name} has dtype {real}, and must be float32 or float64")
    # JAX moves constants to the device of the arrays that they meet.
    return framework, "cpu" if framework == "jax" else str(array.device), real


def shape_of(array: AnyArray) -> tuple[int, ...]:
    """Return an array's shape, in which the components of a Warp vector count as an axis."""
    if isinstance(array, wp.array) and wp.types.type_is_vector(array.dtype):
        return (*array.shape, wp.types.type_size(array.dtype))
    return tuple(array.shape)


def operators(array: AnyArray) -> Any:
    """Return the module whose operators take this array."""
    framework = kind_of(array)[0]
    if framework == "torch":
        import xraygrad.torch as xt

        return xt
    if framework == "jax":
        import xraygrad.jax as xj

        return xj
    return xg


def namespace(array: AnyArray) -> Any:
    """Return ``torch`` or ``jax.numpy``, for one of that framework's arrays."""
    return sys.modules["torch" if kind_of(array)[0] == "torch" else "jax.numpy"]


def to_numpy(array: "AnyArray | npt.ArrayLike") -> npt.NDArray[np.float64]:
    """Return the values of any array on the host, without their gradient. This waits for them."""
    framework, values = _framework(array), array
    if framework == "warp":
        values = array.numpy()  # type: ignore[union-attr]
    elif framework == "torch":
        values = array.detach().cpu().double().numpy()  # type: ignore[union-attr]
    return np.array(values, np.float64)


class Rows(NamedTuple):
    """A constant that is to become the ``indices`` of a restraint operator."""

    indices: Any
    n_atoms: int
    allow_repeats: bool = False


def _upload(value: Any, kind: Kind) -> Any:
    """Return a NumPy array or ``Rows`` in a framework's own form, and anything else as it is."""
    framework, device, real = kind
    if isinstance(value, dict):
        return {name: _upload(item, kind) for name, item in value.items()}
    if isinstance(value, Rows):
        # Compiled code takes a new tensor as it comes, but is compiled again for a new Topology.
        if framework == "torch" and isinstance(value.indices, np.ndarray):
            return _upload(value.indices, kind)
        repeats = value.allow_repeats
        return xg.Topology(value.indices, value.n_atoms, allow_repeats=repeats, device=device)
    if not isinstance(value, np.ndarray):
        return value
    host = np.array(value, real if value.dtype.kind == "f" else value.dtype, order="C")
    if framework == "warp":
        array: AnyArray = wp.array(host, dtype=wp.dtype_from_numpy(host.dtype), device=device)
        if array.device.is_cuda:  # Any stream may use it later.
            wp.synchronize_stream(array.device.stream)
        return array
    library = sys.modules[framework]
    if framework == "torch":
        # This thread may be in inference mode or in torch.func, whose tensors cannot be kept.
        with ThreadPoolExecutor(1) as helper:
            return helper.submit(lambda: library.from_numpy(host).to(device)).result()
    with library.ensure_compile_time_eval():  # It outlives the trace that first asks for it.
        return library.numpy.asarray(host)


class Constants:
    """Values on the host, with a copy for each kind of array that they have been used with.

    Args:
        compute: Returns the values by name. It is called when the first copy is needed, so that
            may be inside ``jax.jit`` or ``torch.compile``. NumPy arrays are uploaded, with floats
            in the float type of the kind, and so are those in a dict; ``Rows`` become indices;
            anything else is passed on.
    """

    def __init__(self, compute: Callable[[], Mapping[str, Any]]) -> None:
        self._compute = compute
        self._copies: dict[Kind, dict[str, Any]] = {}
        self._token = uuid.uuid4().hex
        _living[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Constants, (self._compute,)

    def like(self, array: AnyArray) -> dict[str, Any]:
        """Return the values in this array's framework, on its device and in its float type."""
        kind = kind_of(array)
        if kind[0] == "torch":
            from xraygrad.crystal._while_compiling import call_untraced

            call_untraced(_make_copy, self._token, *kind)
        else:
            _make_copy(self._token, *kind)
        return self._copies[kind]

    def refresh(self) -> None:
        """Compute the values again, and replace every copy. The old arrays are not written to."""
        values = self._compute() if self._copies else {}
        for kind in self._copies:
            self._copies[kind] = {name: _upload(value, kind) for name, value in values.items()}


def _make_copy(token: str, framework: str, device: str, real: str) -> None:
    """Upload the constants that have this token, unless that was done before."""
    constants, kind = _living[token], (framework, device, real)
    if kind not in constants._copies:
        if framework == "warp" and wp.get_device(device).is_capturing:
            raise CrystalError("make the same call once before a CUDA graph is captured")
        values = constants._compute()
        constants._copies[kind] = {name: _upload(value, kind) for name, value in values.items()}
