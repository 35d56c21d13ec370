"""Laying a pointwise program over a shape: its grid, its scratch and the sums that follow it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import warp as wp

from xraygrad._arguments import Shape
from xraygrad._errors import ContractError
from xraygrad._recipe import Scratch, Step
from xraygrad._workspace import Workspace
from xraygrad_kernels.program import RESIDENT_THREADS, Operand, Program, Role
from xraygrad_kernels.reduction import MAX_PARTIALS, fold_kernel
from xraygrad_kernels.shell import pointwise_kernel

#: The first stretch of scratch is left to numbers that one step computes for a later one.
HEADER = Scratch(0, 256)
_CPU_CHUNK = 2**14


class Grid(NamedTuple):
    """How the shell walks the elements; the fields are the kernel's."""

    columns: int
    rows: int
    packs: int
    segments: int


def summing_items(size: int, device: wp.Device) -> int:
    """The work items of a kernel that sums this many elements; on CUDA, in blocks of 256."""
    if device.is_cuda:
        return 256 * max(1, min(-(-size // 256), device.sm_count * RESIDENT_THREADS // 256))
    return max(1, min(size // _CPU_CHUNK, MAX_PARTIALS))


def _waves(program: Program) -> int:
    """How many times over a CUDA grid fills the GPU.

    A thread that ends with a sum, or starts by fetching a trailing input, should live long. The
    others do best with about four loads for each store.
    """
    written = len(program.sums(Role.ELEMENT))
    if not program.outputs:
        return 32
    if written < len(program.outputs):
        return 1
    return 4 if any(x.role is Role.TRAILING for x in program.inputs) else 32 * written


def _grid(program: Program, size: int, sizes: Mapping[str, int], device: wp.Device) -> Grid:
    width, operands = program.width, program.inputs + program.outputs
    periods, leading = (
        [sizes[x.name] for x in operands if x.role is role]
        for role in (Role.TRAILING, Role.LEADING)
    )
    period = max([1, *periods])
    if size == 0:
        columns = period
    elif leading:
        columns = size // leading[0]
        if columns % period:
            raise ContractError(
                "one argument is shared along the last axis, and another varies over more than "
                "that axis: give either of them the full shape"
            )
    elif program.cuda:
        columns = math.lcm(period, width)
    else:
        columns = period * max(1, width // period)
    rows, packs = -(-size // columns), -(-columns // width)
    if not program.cuda:
        segments = summing_items(size, device) // packs
        if program.sums(Role.TRAILING):
            segments = min(segments, 2**15 // columns)
    else:
        if program.sums(Role.LEADING):
            packs = -(-packs // 32) * 32  # no warp straddles two rows
        segments = _waves(program) * device.sm_count * RESIDENT_THREADS // packs
    return Grid(columns, rows, packs, max(1, min(segments, rows)))


def _fold(output: Operand, partials: Scratch, size: int, terms: int, cuda: bool) -> Step:
    """Add up the partial sums: [term][element] for a trailing sum, the reverse for a leading."""
    by_block = cuda and terms > 64
    strides = (1, size) if output.role is Role.TRAILING else (terms, 1)
    fields: dict[str, float | str | Scratch] = {
        "partials": partials,
        "out": output.name,
        "size": size,
        "terms": terms,
        "out_stride": strides[0],
        "term_stride": strides[1],
        "flag": output.flag.value,
    }
    kernel = fold_kernel(output.dtype, output.accumulate, by_block)
    return Step(kernel, size * (256 if by_block else 1), fields, size * terms)


def pointwise_steps(
    program: Program,
    shape: Shape,
    workspace: Workspace,
    values: Mapping[str, float | Scratch] | None = None,
    sizes: Mapping[str, int] | None = None,
    **settings: float | Scratch,
) -> list[Step]:
    """The launches that run ``program`` over elements of ``shape``.

    Args:
        values: Each operand that is not the array of the same name.
        sizes: The size of each trailing or leading operand.
        settings: Further fields of the shell's argument block.
    """
    operands, sizes = program.inputs + program.outputs, sizes or {}
    size, block_dim = math.prod(shape), workspace._block_dim
    grid = _grid(program, size, sizes, workspace.device)
    items = grid.packs * grid.segments
    bound: dict[str, Any] = grid._asdict() | {"size": size, "divisor": 1.0} | settings
    bound |= {f"of_{x.name}": (values or {}).get(x.name, x.name) for x in operands}
    bound |= {f"period_{x.name}": sizes[x.name] for x in program.inputs if x.role is Role.TRAILING}

    folds, scratch = [], HEADER
    for output in program.outputs:
        if output.role is Role.ELEMENT:
            continue
        if output.role is Role.DEVICE_SCALAR:
            blocks = -(-items // block_dim) if program.cuda else items
            scratch = scratch.then(8 * max(blocks, MAX_PARTIALS))
        else:
            length = sizes[output.name]
            if output.role is Role.TRAILING:
                terms = grid.segments * grid.columns // length if size else 0
            else:
                terms = grid.packs // (32 if program.cuda else 1) if size else 0
            scratch = scratch.then(8 * max(length * terms, grid.columns))
            folds.append(_fold(output, scratch, length, terms, program.cuda))
        bound[f"partials_{output.name}"] = scratch
    return [Step(pointwise_kernel(program), items, bound, size, block_dim), *folds]
