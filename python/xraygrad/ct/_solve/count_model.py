"""A chain of operators from a volume to the likelihood of its counts, for a tape to record."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.ct._preprocess.device_scan import Array
from xraygrad_kernels.ct.calibration import from_units


class CountModel:
    """Planned operators that run in order, the weighted losses among them, and the unknowns."""

    def __init__(self, workspace: xg.Workspace) -> None:
        self.workspace = workspace
        self._steps: list[Callable[[], Any]] = []
        self._losses: list[tuple[float, Array]] = []
        self.unknowns: list[Array] = []

    def array(self, values: Any, dtype: type = wp.float32, fitted: bool = False) -> Array:
        return wp.array(values, dtype=dtype, device=self.workspace.device, requires_grad=fitted)

    def apply(self, operator: Any, *inputs: Any, **keywords: Any) -> Any:
        self._steps.append(xg.plan(operator, *inputs, workspace=self.workspace, **keywords).run)
        return self._steps[-1]()

    def add_loss(self, weight: float, operator: Any, *inputs: Any, **keywords: Any) -> None:
        out = self.array([0], wp.float64, fitted=True)
        self._losses.append((weight, self.apply(operator, *inputs, out=out, **keywords)))

    def launch(self, kernel: wp.Kernel, size: int, *inputs: Any) -> Array:
        """Add a Warp kernel to the chain, and return its last argument, which is its output."""
        out, device = self.array(np.zeros(size), fitted=True), self.workspace.device
        self._steps.append(functools.partial(wp.launch, kernel, size, inputs, [out], device=device))
        self._steps[-1]()
        return out

    def unknown(self, start: Any, unit: float) -> Array:
        """Add parameters that the optimiser moves from their start, in multiples of ``unit``."""
        self.unknowns.append(change := self.array(np.zeros(len(start)), fitted=True))
        return self.launch(from_units, len(start), self.array(start), unit, change)

    def __call__(self) -> list[tuple[float, Array]]:
        for step in self._steps:
            step()
        return self._losses
