"""The vectors of bounded L-BFGS: the accepted point, its history and the search direction."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import warp as wp

from xraygrad._core.arguments import MAX_SIZE, Array
from xraygrad._core.elementwise.grid import elementwise_steps
from xraygrad._core.launch import Launches, compiling
from xraygrad._core.workspace import Workspace
from xraygrad._optim.objective import EPSILON
from xraygrad._optim.unknowns import Variable
from xraygrad._util.errors import ContractError
from xraygrad_kernels.elementwise.program import Formula, Operand, Program, Role
from xraygrad_kernels.math.integers import round_up
from xraygrad_kernels.optim.lbfgs import ACCEPT, MEASURE, MEASURES, MOVE, PRODUCTS, RESTRICT, SWEEP

#: Multiplies a vector, in place, by an estimate of the inverse Hessian.
Preconditioner: TypeAlias = Callable[[list[Array]], object]


class Measures(NamedTuple):
    """Sums over the variables at a trial point, with s its offset from the accepted one."""

    old_slope: float  # the accepted point's gradient · s
    slope: float  # this point's gradient · s
    gradient_square: float  # over the free variables
    s_square: float
    x_square: float


class Vectors:
    """The caller's arrays, seen as one vector, and everything that is kept about them.

    A trial point and its gradient are only ever in the caller's arrays. So this keeps three vectors
    on the device, two more for each of the ``history`` steps that it remembers, and one for a
    preconditioner.
    """

    def __init__(
        self,
        variables: Sequence[Variable],
        history: int,
        workspace: Workspace,
        preconditioner: Preconditioner | None = None,
    ) -> None:
        self._variables, self._most_pairs, self._workspace = variables, history, workspace
        self._starts = [0]
        for variable in variables:  # Rounding up keeps every part aligned.
            self._starts.append(self._starts[-1] + round_up(variable.x.size, 16))
        self._size = self._starts.pop()
        if self._size > MAX_SIZE:
            raise ContractError(f"x has {self._size} values, over 2^31 - 1: fit a part at a time")
        dtypes = {variable.x.dtype for variable in variables}
        self._dtype = wp.float64 if wp.float64 in dtypes else wp.float32
        #: The spacing of the coarsest variable's values, relative to their size.
        self.epsilon = EPSILON[wp.float32 if wp.float32 in dtypes else wp.float64]
        self._origin, self._old_g, self._direction = (self._vector() for _ in range(3))
        self.preconditioner = preconditioner
        self._preconditioned = self._vector() if preconditioner else self._direction
        self._history: deque[tuple[Array, Array]] = deque()
        self._sums = wp.zeros(len(MEASURES), dtype=wp.float64, device=workspace.device)
        self._launches: dict[Hashable, Launches] = {}
        self._slices: dict[tuple[int, int], Array] = {}
        self._is_accepting = False
        for variable in variables:
            variable.g.zero_()
        self.accept(remember=False)

    def _vector(self) -> Array:
        size = max(self._size, 1)
        vector: Array = wp.zeros(size, dtype=self._dtype, device=self._workspace.device)
        return vector

    def _run(
        self,
        formula: Formula,
        part: int,
        values: Mapping[str, float | Array],
        sums: Sequence[str] = (),
    ) -> None:
        """Run a formula on arrays and numbers, and add the named results to the sums."""
        workspace, device = self._workspace, self._workspace.device
        arrays = {name: value for name, value in values.items() if isinstance(value, wp.array)}
        scalars = {name: value for name, value in values.items() if isinstance(value, float)}
        if (key := (formula.name, part, *values, *sums)) not in self._launches:
            operands = [Operand(name, Role.ELEMENT, array.dtype) for name, array in arrays.items()]
            inputs = [x for x in operands if x.name not in formula.results]
            inputs += [Operand(name, Role.SCALAR, wp.float64) for name in scalars]
            outputs = [y for y in operands if y.name in formula.results]
            outputs += [Operand(n, Role.DEVICE_SCALAR, wp.float64, accumulate=True) for n in sums]
            program = Program(formula, wp.float64, tuple(inputs), tuple(outputs), device.is_cuda)
            size = next(iter(arrays.values())).size
            with compiling:
                steps = elementwise_steps(program, size, device, workspace._block_dim)
            self._launches[key] = Launches(steps, device)
        addresses = {name: array.ptr for name, array in arrays.items()}
        addresses |= {name: self._sums.ptr + 8 * k for k, name in enumerate(sums)}
        workspace._launch(self._launches[key], addresses | scalars, workspace._status)

    def _take_sums(self) -> list[float]:
        sums: list[float] = self._sums.numpy().tolist()
        self._sums.zero_()
        return sums

    def _parts(self, **vectors: Array) -> Iterator[tuple[int, Variable, dict[str, float | Array]]]:
        """Yield each variable with its number, its part of each vector, its bounds and scale."""
        for k, (variable, start) in enumerate(zip(self._variables, self._starts, strict=True)):
            # Slicing in Warp takes longer than a launch, so each vector is sliced once.
            for vector in vectors.values():
                if (vector.ptr, k) not in self._slices:
                    self._slices[vector.ptr, k] = vector[start : start + variable.x.size]
            parts = {name: self._slices[vector.ptr, k] for name, vector in vectors.items()}
            yield k, variable, {**parts, **variable.settings}

    def move(self, length: float) -> None:
        """Put the caller's arrays at this length along the search path; 0 is the accepted point."""
        for k, v, parts in self._parts(origin=self._origin, direction=self._direction):
            self._run(MOVE, k, parts | {"length": length, "x": v.x})

    def restore(self) -> None:
        """Leave the accepted point in the caller's arrays, wherever the search was interrupted."""
        if not self._is_accepting:  # If it is, they hold that point, and our copy only part of it.
            self.move(0.0)

    def measure(self) -> Measures:
        """Compare the caller's arrays and their gradients, as a trial, with the accepted point."""
        for k, v, parts in self._parts(origin=self._origin, old_g=self._old_g):
            self._run(MEASURE, k, {"x": v.x, "g": v.g, **parts}, MEASURES)
        return Measures(*self._take_sums())

    def accept(self, remember: bool) -> None:
        """Make the caller's arrays the accepted point, and the direction the steepest from it."""
        origin, old_g = self._origin, self._old_g
        vectors = {"new_x": origin, "new_g": old_g, "direction": self._direction}
        if remember:
            full = len(self._history) == self._most_pairs
            s, y = self._history.popleft() if full else (self._vector(), self._vector())
            self._history.append((s, y))
            vectors |= {"origin": origin, "old_g": old_g, "s": s, "y": y}
        self._is_accepting = True
        for k, v, parts in self._parts(**vectors):
            self._run(ACCEPT, k, {"x": v.x, "g": v.g, **parts})
        self._is_accepting = False

    def forget(self) -> None:
        """Drop the history, and make the direction the steepest again."""
        self._history.clear()
        self._slices.clear()
        for k, _, parts in self._parts(x=self._origin, g=self._old_g, direction=self._direction):
            self._run(ACCEPT, k, parts)

    def _precondition(self, v: Array) -> Array:
        """Return the preconditioner's product with the part of v that is in the free variables."""
        assert self.preconditioner is not None
        work = self._preconditioned
        self._run(RESTRICT, 0, {"v": v, "q": self._direction, "held": 0.0, "direction": work})
        self.preconditioner([self._slices[work.ptr, k] for k, _, _ in self._parts(work=work)])
        return work

    def choose_direction(self) -> bool:
        """Turn the steepest direction by the two-loop recursion, over the free variables.

        Returns:
            Whether the history was of any use.
        """
        q = v = self._direction
        amount, factor = 0.0, 1.0

        def sweep(sums: Sequence[str], **others: Array) -> None:
            numbers = {"amount": amount, "factor": factor}
            self._run(SWEEP, 0, {"q": q, "v": v, **others, "direction": q, **numbers}, sums)

        used: list[tuple[Array, Array, float, float, float]] = []
        for s, y in reversed(self._history):
            sweep(PRODUCTS, a=s, b=y)
            sq, sy, yy = self._take_sums()[:3]
            amount = 0.0
            if 0 < sy < math.inf and 0 < yy < math.inf:  # it curves upward among the free variables
                used.append((s, y, sq / sy, sy, yy))
                v, amount = y, -sq / sy
        if used:
            _, y, _, sy, yy = used[0]
            if self.preconditioner:
                sweep(PRODUCTS, a=y, b=self._precondition(y))
                amount, yy = 0.0, self._take_sums()[1]
            factor = sy / yy if yy > 0 else 1.0
        if self.preconditioner:
            self._run(
                RESTRICT, 0, {"v": self._precondition(q), "q": q, "held": math.nan, "direction": q}
            )
        if not used:
            return False
        for s, y, alpha, sy, _ in reversed(used):
            sweep(PRODUCTS[:1], a=y)
            v, amount, factor = s, alpha - self._take_sums()[0] / sy, 1.0
        sweep(())
        return True
