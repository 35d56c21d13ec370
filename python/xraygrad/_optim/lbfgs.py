"""The vectors of bounded L-BFGS: points, history and search direction, all on the device."""

import math
import numbers
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import warp as wp

from xraygrad._core.arguments import (
    MAX_SIZE,
    REALS,
    Array,
    find_overlap,
    require_array,
    scalars_of,
    span,
)
from xraygrad._core.elementwise.grid import elementwise_steps
from xraygrad._core.launch import Launches, compiling
from xraygrad._core.workspace import Workspace
from xraygrad._util.errors import ContractError
from xraygrad_kernels.elementwise.program import Formula, Operand, Program, Role
from xraygrad_kernels.math.integers import round_up
from xraygrad_kernels.optim.lbfgs import MEASURE, MEASURES, MOVE, SWEEP
from xraygrad_kernels.runtime.build import DType

Bound: TypeAlias = float | Array | None
#: Pairs of step and gradient change that are remembered.
HISTORY = 8


class Measures(NamedTuple):
    """Sums over the variables at a trial point, with s its offset from the accepted one."""

    old_slope: float  # the accepted point's gradient · s
    slope: float  # this point's gradient · s
    gradient_square: float  # over the free variables
    s_square: float
    x_square: float


def _scalars(array: Array) -> Array:
    """The array as a row of scalars, whether it holds scalars, vectors or matrices."""
    size = array.size * wp.types.type_size(array.dtype)
    return wp.array(ptr=array.ptr, dtype=scalars_of(array).dtype, shape=size, device=array.device)


def _bound(name: str, bound: object, x: Array, outward: float) -> float | Array:
    """The bound as scalars like x's; a number is rounded inward to x's type."""
    if isinstance(bound, wp.array):
        if require_array(name, bound, (x.dtype,), x.shape).device != x.device:
            raise ContractError(f"{name} is on device {bound.device}, but x is on {x.device}")
        return _scalars(bound)
    if bound is None:
        return outward
    if isinstance(bound, bool) or not isinstance(bound, numbers.Real):
        raise ContractError(f"{name} must be a number or a Warp array, not {type(bound).__name__}")
    real = wp.dtype_to_numpy(scalars_of(x).dtype)
    with np.errstate(over="ignore"):
        rounded = real(bound)
    loosened = (float(rounded) - float(bound)) * outward > 0
    return float(np.nextafter(rounded, real(-outward)) if loosened else rounded)


class _Variable:
    """One of the caller's arrays, with its bounds and its place in the joined vectors."""

    def __init__(self, name: str, x: Array, lower: object, upper: object, start: int) -> None:
        if scalars_of(x).dtype not in REALS:
            require_array(name, x, REALS)
        if x.grad is None:
            raise ContractError(f"{name} has no .grad: create it with requires_grad=True")
        self.x, self.g, self.start = _scalars(x), _scalars(x.grad), start
        self.bounds = {
            "lower": _bound("lower", lower, x, -math.inf),
            "upper": _bound("upper", upper, x, math.inf),
        }
        low, high = (
            np.array(b.numpy() if isinstance(b, wp.array) else b) for b in self.bounds.values()
        )
        if not np.all(low <= high):
            raise ContractError(f"lower must not exceed upper, nor either be NaN, for {name}")


class Vectors:
    """The caller's arrays, seen as one vector, and everything that is kept about them."""

    def __init__(
        self,
        arrays: Mapping[str, Array],
        lower: Sequence[object],
        upper: Sequence[object],
        workspace: Workspace,
    ) -> None:
        self._workspace, self._size = workspace, 0
        self._variables = []
        if clash := find_overlap({name: span(x) for name, x in arrays.items()}, arrays):
            raise ContractError("{} overlaps {}: give each array once".format(*clash))
        for (name, x), low, high in zip(arrays.items(), lower, upper, strict=True):
            if x.device != workspace.device:
                raise ContractError(f"{name} is on device {x.device}, not on {workspace.device}")
            variable = _Variable(name, x, low, high, self._size)
            self._variables += [variable] if x.size else []
            self._size += round_up(variable.x.size, 16)  # This keeps every part aligned.
        if self._size > MAX_SIZE:
            raise ContractError(f"x has {self._size} values, over 2^31 - 1: fit a part at a time")
        dtypes = {variable.x.dtype for variable in self._variables}
        self._dtype = wp.float64 if wp.float64 in dtypes else wp.float32
        #: The spacing of the coarsest variable's values, relative to their size.
        self.epsilon = 2.0**-23 if wp.float32 in dtypes else 2.0**-52
        self._accepted = {name: self._vector() for name in ("origin", "old_g")}
        self._trial = {name: self._vector() for name in ("new_x", "new_g", "s", "y")}
        self._trial["free"] = self._vector(wp.uint8)
        self._direction, self._free = self._vector(), self._vector(wp.uint8)
        self._history: deque[tuple[Array, Array]] = deque()
        self._sums = wp.zeros(len(MEASURES), dtype=wp.float64, device=workspace.device)
        self._slots = [self._sums[k : k + 1] for k in range(len(MEASURES))]
        self._launches: dict[tuple[str, int], Launches] = {}

    def _vector(self, dtype: DType | None = None) -> Array:
        size = max(self._size, 1)
        vector: Array = wp.zeros(size, dtype=dtype or self._dtype, device=self._workspace.device)
        return vector

    def _run(
        self, formula: Formula, part: int, size: int, values: Mapping[str, float | Array]
    ) -> None:
        """Run a formula on arrays and numbers; results that have no array are added to the sums."""
        workspace, device = self._workspace, self._workspace.device
        sums = [name for name in formula.results if name not in values]
        arrays = {name: value for name, value in values.items() if isinstance(value, wp.array)}
        scalars = {name: value for name, value in values.items() if isinstance(value, float)}
        if (key := (formula.name, part)) not in self._launches:
            inputs, outputs = [], []
            for name, array in arrays.items():
                if name in formula.results:
                    outputs.append(Operand(name, Role.ELEMENT, array.dtype))
                else:
                    inputs.append(Operand(name, Role.ELEMENT, array.dtype, is_mask=name == "free"))
            inputs += [Operand(name, Role.SCALAR, wp.float64) for name in scalars]
            outputs += [Operand(n, Role.DEVICE_SCALAR, wp.float64, accumulate=True) for n in sums]
            program = Program(formula, wp.float64, tuple(inputs), tuple(outputs), device.is_cuda)
            with compiling:
                steps = elementwise_steps(program, size, device, workspace._block_dim)
            self._launches[key] = Launches(steps, device)
        arrays.update(zip(sums, self._slots, strict=False))
        addresses = {name: array.ptr for name, array in arrays.items()}
        workspace._launch(self._launches[key], addresses | scalars, workspace._status)

    def _take_sums(self) -> list[float]:
        sums: list[float] = self._sums.numpy().tolist()
        self._sums.zero_()
        return sums

    def _parts(self, variable: _Variable, **vectors: Array) -> dict[str, Array]:
        return {k: v[variable.start : variable.start + variable.x.size] for k, v in vectors.items()}

    def move(self, length: float) -> None:
        """Put the caller's arrays at this length along the search path; 0 is the accepted point."""
        for k, v in enumerate(self._variables):
            parts = self._parts(v, origin=self._accepted["origin"], direction=self._direction)
            self._run(MOVE, k, v.x.size, parts | v.bounds | {"length": length, "x": v.x})

    def measure(self) -> Measures:
        """Take the caller's arrays and their gradients as the trial point."""
        for k, v in enumerate(self._variables):
            parts = self._parts(v, **self._accepted, **self._trial)
            self._run(MEASURE, k, v.x.size, {"x": v.x, "g": v.g} | parts | v.bounds)
        return Measures(*self._take_sums())

    def accept(self, remember: bool) -> None:
        """Make the trial point the accepted one."""
        accepted, trial = self._accepted, self._trial
        for old, new in (("origin", "new_x"), ("old_g", "new_g")):
            accepted[old], trial[new] = trial[new], accepted[old]
        self._free, trial["free"] = trial["free"], self._free
        if remember:
            self._history.append((trial["s"], trial["y"]))
            full = len(self._history) > HISTORY
            trial["s"], trial["y"] = (
                self._history.popleft() if full else (self._vector(), self._vector())
            )

    def forget(self) -> None:
        """Drop the history, so that the next direction is the steepest."""
        self._history.clear()

    def choose_direction(self) -> bool:
        """The two-loop recursion over the free variables. False if the history was of no use."""
        q = v = self._accepted["old_g"]
        amount, scale = 0.0, 1.0

        def sweep(a: Array, b: Array) -> list[float]:
            nonlocal q
            arrays = {
                "q": q,
                "v": v,
                "a": a,
                "b": b,
                "free": self._free,
                "direction": self._direction,
            }
            self._run(SWEEP, 0, q.size, arrays | {"amount": amount, "scale": scale})
            q = self._direction
            return self._take_sums()[:3]

        used: list[tuple[Array, Array, float, float, float]] = []
        for s, y in reversed(self._history):
            sq, sy, yy = sweep(s, y)
            amount = 0.0
            if 0 < sy < math.inf and 0 < yy < math.inf:  # it curves upward among the free variables
                used.append((s, y, sq / sy, sy, yy))
                v, amount = y, -sq / sy
        if used:
            scale = used[0][3] / used[0][4]
        for s, y, alpha, sy, _ in reversed(used):
            yq = sweep(y, y)[0]
            v, amount, scale = s, alpha - yq / sy, 1.0
        sweep(v, v)
        return bool(used)
