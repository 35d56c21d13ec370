"""A way out of ``torch.compile``'s trace that does not break its graph. This imports PyTorch."""

from collections.abc import Callable

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def call_untraced(function: Callable[..., None], *arguments: str) -> None:
    """Call a function now. Under ``torch.compile`` that is once, while the caller is traced."""
    function(*arguments)
