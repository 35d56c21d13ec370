"""Checking the contents of inputs on the device, and naming the first offender."""

import math
from collections.abc import Sequence

import numpy as np
import warp as wp

from xraygrad._core.arguments import Array, scalars_of
from xraygrad._core.elementwise.grid import elementwise_steps
from xraygrad._core.launch import Launches, compiling
from xraygrad._core.recipe import Arrays, Scan
from xraygrad._core.workspace import Workspace, raise_for
from xraygrad._util.errors import ContractError
from xraygrad_kernels.elementwise.program import Operand, Program, Role
from xraygrad_kernels.runtime.domains import FINITE, Domain
from xraygrad_kernels.runtime.status import decode_offender


def finite_scan(name: str, array: Array, workspace: Workspace, domain: Domain = FINITE) -> Scan:
    """The scan of one float array on its own."""
    shape, real = scalars_of(array)
    inputs = (Operand(name, Role.ELEMENT, real, domain),)
    program = Program(None, real, inputs, (), workspace.device.is_cuda)
    return Scan(
        math.prod(shape),
        inputs,
        lambda k: elementwise_steps(program, shape, workspace, first_operand=k),
    )


def _element(array: Array, index: int) -> str:
    """One element as text, with no more digits than its type has."""
    stored = wp.uint16 if array.dtype is wp.bfloat16 else scalars_of(array)[1]
    itemsize = wp.types.type_size_in_bytes(stored)
    one = wp.array(ptr=array.ptr + index * itemsize, dtype=stored, shape=1, device=array.device)
    value = one.numpy()
    if array.dtype is wp.bfloat16:
        value = (value.astype(np.uint32) << 16).view(np.float32)
    return str(value[0])


class Validator:
    """Runs a recipe's scans, and the recipe itself unless they find an offender."""

    def __init__(self, scans: Sequence[Scan], workspace: Workspace) -> None:
        self._workspace = workspace
        self._checked: list[tuple[int, Operand]] = []
        steps = []
        for scan in scans:
            with compiling:
                steps += scan.steps(len(self._checked))
            self._checked += [(scan.size, operand) for operand in scan.checked]
        self._scans = Launches(steps, workspace)

    def run(self, name: str, arrays: Arrays, work: Launches | None) -> None:
        """Scan, do the work, wait once, and raise for an offender or for the work's flags."""
        if self._workspace._is_capturing():
            raise ContractError(
                "validation waits for the device, which a CUDA graph cannot: pass validate=False"
            )
        status = self._workspace._call_status
        flags = offender = 1
        try:
            self._scans(arrays, status)
            if work is not None:
                work(arrays, status)
            flags, offender = status.read()
        finally:
            if flags or offender:
                status.clear()
        if offender:
            raise ContractError(self._describe(arrays, *decode_offender(offender)))
        raise_for(flags, name)

    def _describe(self, arrays: Arrays, which: int, element: int) -> str:
        size, operand = self._checked[which]
        rule = operand.domain and operand.domain.rule
        if operand.name not in arrays:
            return f"{operand.name.format(element)} must be {rule}"
        array = arrays[operand.name]
        shape, leading = scalars_of(array)[0], operand.role is Role.LEADING
        index = element // (size // array.size) if leading else element % math.prod(shape)
        where = ", ".join(str(k) for k in np.unravel_index(index, shape))
        return f"{operand.name}[{where}]={_element(array, index)} must be {rule}"
