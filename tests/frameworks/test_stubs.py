"""The stubs of xraygrad.torch and xraygrad.jax are up to date. Running this file rewrites them."""

import ast
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import xraygrad as xg

PACKAGE = Path(__file__).parents[2] / "python/xraygrad"
#: For each library: how its array is imported, its name, and the type of an array argument.
LIBRARIES = {
    "torch": ("from torch import Tensor", "Tensor", "Tensor"),
    "jax": ("from jax import Array\nfrom jax.typing import ArrayLike", "Array", "ArrayLike"),
}
HEAD = """\
# Written by tests/frameworks/test_stubs.py from the operators' own signatures.

from collections.abc import Callable, Sequence
from typing import Any, Protocol, type_check_only

{imports}

from xraygrad import ConeBeam, ConeVectors, Diffraction, ParallelBeam, Rays, Topology

__all__ = {names}

@type_check_only
class _Transmission(Protocol):
    # An output that was not asked for is None.
    T: {array} | Any
    counts: {array} | Any
    log_T: {array} | Any
    removed: {array} | Any
    def __iter__(self) -> Any: ...
    def __getitem__(self, index: int) -> {array} | Any: ...

def wrap(op: Callable[..., Any]) -> Callable[..., Any]: ...
"""


class Text(str):
    """An annotation that is printed as it stands."""

    __repr__ = str.__str__


def annotation_in(library, warp_annotation):
    text = inspect.formatannotation(warp_annotation)
    text = text.replace(inspect.formatannotation(xg.project.__annotations__["return"]), "@")
    words = [word.rpartition(".")[2] if "[" not in word else word for word in text.split(" | ")]
    text = " | ".join(words).replace("collections.abc.", "").replace("@", LIBRARIES[library][2])
    return Text(text.replace("ScanGeometry", "ParallelBeam | ConeBeam | ConeVectors | Rays"))


def stub_of(library, name):
    function = getattr(importlib.import_module(f"xraygrad.{library}"), name)
    if function.__module__.endswith("._functional"):
        return f"from {function.__module__} import {name} as {name}"
    own = {"outputs": "str | Sequence[str] | None", "validate": "bool"}
    declared = getattr(xg, name).__annotations__
    for key in getattr(xg, name)._definition.operator.framework_keywords:
        own[key] = f"{LIBRARIES[library][2]} | float | Sequence[Any] | None"
    signature = inspect.signature(function)
    slots = [
        slot.replace(
            annotation=Text(own[key]) if key in own else annotation_in(library, declared[key])
        )
        for key, slot in signature.parameters.items()
    ]
    returned = "_Transmission" if declared["return"] is xg.Transmission else LIBRARIES[library][1]
    signature = signature.replace(parameters=slots, return_annotation=Text(returned))
    return f'def {name}{signature}:\n    """{function.__doc__.splitlines()[0]}"""'


def stub(library):
    names = importlib.import_module(f"xraygrad.{library}").__all__
    lines = [stub_of(library, name) for name in names if name != "wrap"]
    imports = [line for line in lines if line.startswith("from")]
    head = HEAD.format(
        imports="\n".join([LIBRARIES[library][0], *imports]),
        names=sorted(names),
        array=LIBRARIES[library][1],
    )
    return "\n".join([head, *(line for line in lines if line not in imports)])


def statements(source):
    """Return a stub's statements, whatever their layout and order."""
    found = set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom):
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
        else:
            found.add(ast.dump(node))
    return found


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_stub_is_up_to_date(library, cpu):
    written = (PACKAGE / library / "__init__.pyi").read_text(encoding="utf-8")
    assert statements(written) == statements(stub(library))


if __name__ == "__main__":
    for library in LIBRARIES:
        path = PACKAGE / library / "__init__.pyi"
        path.write_text(stub(library), encoding="utf-8")
        for command in (["check", "--select=I", "--fix"], ["format"]):
            subprocess.run([sys.executable, "-m", "ruff", *command, path], check=True)
