"""Every public name, signature and flag is pinned in public_interface.txt.

A line may be added, or grow at the end by an optional keyword. Running this file rewrites the list.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

from xraygrad._cli import _parser

PINNED = Path(__file__).with_name("public_interface.txt")


def signature(function):
    found = inspect.signature(function)
    callers_give = (
        p for p in found.parameters.values() if p.name[0] != "_" or p.default is p.empty
    )
    bare = [p.replace(annotation=p.empty) for p in callers_give]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("xraygrad")]
    if issubclass(kind, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in kind.__bases__)}"
        return
    yield name + signature(kind)
    fields = (
        {field.name for field in dataclasses.fields(kind)}
        if dataclasses.is_dataclass(kind)
        else set()
    )
    for member in sorted({key for base in ours for key in vars(base)} | fields):
        if not member.startswith("_"):
            value = getattr(kind, member, None)
            yield f"{name}.{member}" + (signature(value) if inspect.isfunction(value) else "")


def interface():
    for package in ("xraygrad", *(f"xraygrad.{k}" for k in ("ct", "crystal", "torch", "jax"))):
        module = importlib.import_module(package)
        for key in sorted(module.__all__):
            name, value = f"{package}.{key}", getattr(module, key)
            if inspect.isclass(value):
                yield from members(name, value)
            else:
                yield name + (signature(value) if callable(value) else "")
    commands = next(action for action in _parser()._actions if action.choices)
    for command, parser in commands.choices.items():
        for action in parser._actions:
            spelled = " ".join(action.option_strings) or action.metavar
            takes = {k: getattr(action, k) for k in ("nargs", "choices", "default")}
            told = "".join(f" {k}={value!r}" for k, value in takes.items() if value is not None)
            yield f"xraygrad {command} {spelled}{told}"


def test_nothing_public_has_changed():
    assert list(interface()) == PINNED.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(interface()) + "\n", encoding="utf-8")
