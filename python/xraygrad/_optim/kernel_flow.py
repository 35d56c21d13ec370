"""Reading a Warp kernel's source, to learn how values flow between its arrays.

Warp keeps no such record for a kernel that comes from its cache. The reading is cautious: it does
not follow an array into a function, and it calls a value needed only where that is certain.
"""

import ast
from collections.abc import Collection, Iterable, Mapping
from enum import IntEnum, auto
from typing import TypeAlias


class Use(IntEnum):
    """How an array's values enter a result."""

    #: They are only added, or multiplied by what does not depend on the unknowns.
    LINEAR = auto()
    #: They enter it in any other way that has a derivative.
    NONLINEAR = auto()
    #: The backward pass reads them again.
    NEEDED = auto()


Uses: TypeAlias = frozenset[tuple[str, Use]]
_NOTHING: Uses = frozenset()
_CASTS = {"float", "float16", "float32", "float64", "vec2", "vec3", "vec4", "vec3d", "vector"}
_STEPS = {"int", "int32", "int64", "floor", "ceil", "round", "rint", "trunc", "sign", "step"}
_PRODUCTS = {"mul", "dot", "cross", "outer", "cw_mul"}
_CURVES = {
    *("exp", "log", "log2", "log10", "sqrt", "cbrt", "pow", "abs", "min", "max", "clamp"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("length", "length_sq", "normalize"),
}


def _union(parts: Iterable[Uses]) -> Uses:
    return _NOTHING.union(*parts)


def _as(uses: Uses, use: Use) -> Uses:
    """Give every array this use, and keep what is needed already."""
    return frozenset((name, old if old is Use.NEEDED else use) for name, old in uses)


def _dotted(node: ast.AST) -> str:
    """Return the name of a variable or of a struct's field, or "" for any other expression."""
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _elements(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


class KernelFlow:
    """What a kernel reads and writes.

    Args:
        function: The kernel's syntax tree.
        ranks: The number of axes of each array that it is given, by the name that it uses.
        active: The arrays that have a gradient which leads to the unknowns.
    """

    def __init__(
        self, function: ast.FunctionDef, ranks: Mapping[str, int], active: Collection[str]
    ) -> None:
        self._ranks, self._active = ranks, active
        self.read: set[str] = set()
        #: The arrays that it writes or adds to, each with the arrays that enter its values.
        self.written: dict[str, Uses] = {}
        self.accumulated: set[str] = set()
        #: The arrays that it hands on, whole or as a view, so that anything may happen to them.
        self.escaped: set[str] = set()
        #: The arrays that every thread reads, or overwrites, and whether at its own index.
        self.read_by_all: dict[str, bool] = {}
        self.written_by_all: dict[str, bool] = {}
        self._locals: dict[str, Uses] = {}
        self._thread_index: list[str] = []
        self._is_conditional = False
        self._may_have_returned = False
        self._conditions = _NOTHING
        self._block(function.body)

    def _block(self, statements: Iterable[ast.stmt]) -> None:
        for node in statements:
            if isinstance(node, ast.If | ast.While | ast.For):
                self._branch(node)
            elif isinstance(node, ast.Return):
                self._may_have_returned = True
            elif isinstance(node, ast.AugAssign):
                self._update(node)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                value = self._value(node.value)
                targets = _elements(
                    node.targets[0] if isinstance(node, ast.Assign) else node.target
                )
                for target in targets:
                    self._assign(target, value)
                if isinstance(node.value, ast.Call) and _dotted(node.value.func).endswith("tid"):
                    self._thread_index = [_dotted(target) for target in targets]
            else:
                self._value(node)

    def _branch(self, node: ast.If | ast.While | ast.For) -> None:
        outside = self._is_conditional, self._conditions
        test = self._value(node.iter if isinstance(node, ast.For) else node.test)
        self._is_conditional, self._conditions = True, self._conditions | _as(test, Use.NEEDED)
        self._block(node.body)
        # A loop is read twice, as its end feeds its start.
        self._block(node.orelse if isinstance(node, ast.If) else node.body)
        self._is_conditional, self._conditions = outside

    def _element(self, node: ast.AST) -> tuple[str, list[ast.expr], bool]:
        """Split ``a[i, j].x`` into the array, its indices, and whether that is the whole element.

        The name is "" if the expression is no element of an array.
        """
        if not isinstance(node, ast.Subscript | ast.Attribute):
            return "", [], False
        if isinstance(node, ast.Subscript) and _dotted(node.value) in self._ranks:
            return _dotted(node.value), _elements(node.slice), True
        name, indices, _ = self._element(node.value)
        if not name or isinstance(node, ast.Attribute):
            return name, indices, False
        indices = indices + _elements(node.slice)
        return name, indices, len(indices) == self._ranks[name]

    def _note_reach(self, reaches: dict[str, bool], name: str, indices: list[ast.expr]) -> None:
        if not (self._is_conditional or self._may_have_returned):
            is_own = [ast.unparse(i) for i in indices] in (self._thread_index, ["wp.tid()"])
            reaches[name] = is_own or reaches.get(name, False)

    def _indices(self, indices: Iterable[ast.expr]) -> Uses:
        return _as(_union(map(self._value, indices)), Use.NEEDED)

    def _store(self, name: str, indices: list[ast.expr], value: Uses) -> None:
        value |= self._indices(indices) | self._conditions
        self.written[name] = self.written.get(name, _NOTHING) | value

    def _assign(self, target: ast.expr, value: Uses) -> None:
        name, indices, is_whole = self._element(target)
        if name:
            self._store(name, indices, value)
            if is_whole:
                self._note_reach(self.written_by_all, name, indices)
            return
        is_replaced = isinstance(target, ast.Name) and not self._is_conditional
        while isinstance(target, ast.Subscript | ast.Attribute):
            target = target.value
        local = _dotted(target)
        kept = _NOTHING if is_replaced else self._locals.get(local, _NOTHING)
        self._locals[local] = kept | value | self._conditions
        if local in self._thread_index:
            self._thread_index = []

    def _update(self, node: ast.AugAssign) -> None:
        name, indices, _ = self._element(node.target)
        if name and isinstance(node.op, ast.Add | ast.Sub):
            self.accumulated.add(name)
            self._store(name, indices, self._value(node.value))
        else:
            self._assign(node.target, self._value(ast.BinOp(node.target, node.op, node.value)))

    def _is_active(self, uses: Uses) -> bool:
        return any(name in self._active for name, use in uses if use is not Use.NEEDED)

    def _curve(self, uses: Uses) -> Uses:
        needed = _as(uses, Use.NEEDED) if self._is_active(uses) else _NOTHING
        return _as(uses, Use.NONLINEAR) | needed

    def _product(self, a: Uses, b: Uses) -> Uses:
        """Each factor is needed for the other's gradient."""
        return _union(
            _as(factor, Use.NONLINEAR) | _as(factor, Use.NEEDED)
            if self._is_active(other)
            else factor
            for factor, other in ((a, b), (b, a))
        )

    def _call(self, node: ast.Call) -> Uses:
        function = _dotted(node.func).rpartition(".")[2]
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        if function.startswith("atomic_") and (name := _dotted(given[0])) in self._ranks:
            self.accumulated.add(name)
            self._store(name, given[1:-1], self._value(given[-1]))
            return _NOTHING
        values = [self._value(argument) for argument in given]
        if function in _STEPS:
            return _NOTHING
        if function in _CASTS:
            return _union(values)
        if function in _PRODUCTS and len(values) == 2:
            return self._product(*values)
        if function == "where":
            return _as(values[0], Use.NEEDED) | _union(values[1:])
        if function in _CURVES:
            return self._curve(_union(values))
        return _as(_union(values), Use.NONLINEAR)

    def _load(self, name: str, indices: list[ast.expr]) -> Uses:
        self.read.add(name)
        if len(indices) < self._ranks[name] or any(isinstance(i, ast.Slice) for i in indices):
            self.escaped.add(name)
        else:
            self._note_reach(self.read_by_all, name, indices[: self._ranks[name]])
        return self.written.get(name, _NOTHING) | self._indices(indices) | {(name, Use.LINEAR)}

    def _value(self, node: ast.AST) -> Uses:
        """Return the arrays that enter an expression."""
        name, indices, _ = self._element(node)
        if name:
            return self._load(name, indices)
        if isinstance(node, ast.Name | ast.Attribute):
            path = _dotted(node)
            if handed_on := [a for a in self._ranks if f"{a}.".startswith(f"{path}.")]:
                return _union(self._load(array, []) for array in handed_on)
            if isinstance(node, ast.Name):
                return self._locals.get(path, _NOTHING)
            if any(array.split(".")[0] == path.split(".")[0] for array in self._ranks):
                return _NOTHING  # It is an array's shape, or a struct's plain field.
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Add | ast.Sub):
            left, right = self._value(node.left), self._value(node.right)
            if isinstance(node.op, ast.Pow):
                return self._curve(left | right)
            return self._product(left, self._curve(right) if type(node.op) is ast.Div else right)
        uses = _union(map(self._value, ast.iter_child_nodes(node)))
        return _as(uses, Use.NEEDED) if isinstance(node, ast.Compare) else uses
