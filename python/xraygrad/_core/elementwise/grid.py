"""Laying an elementwise program over a shape: its grid, its scratch and the sums that follow it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import warp as wp

from xraygrad._core.arguments import Shape
from xraygrad._core.recipe import Scratch, Step
from xraygrad._core.workspace import Workspace
from xraygrad._util.errors import ContractError
from xraygrad_kernels.elementwise.program import RESIDENT_THREADS, Operand, Program, Role
from xraygrad_kernels.elementwise.shell import elementwise_kernel
from xraygrad_kernels.runtime.reduction import MAX_PARTIALS, sum_partials_kernel

#: The first stretch of scratch is left to numbers that one step computes for a later one.
HEADER = Scratch(0, 256)
_CPU_CHUNK = 2**14


class Grid(NamedTuple):
    """How the shell walks the elements; the fields are the kernel's."""

    columns: int
    rows: int
    packs: int
    segments: int


def one_wave(device: wp.Device) -> int:
    """The threads that fill a GPU once."""
    return int(device.sm_count * RESIDENT_THREADS)


def power_of_two(least: int, most: int) -> int:
    """The first that is not below ``least``, or else ``most``."""
    return min(1 << max(least - 1, 0).bit_length(), most)


def summing_items(size: int, device: wp.Device, cost: int = 1) -> int:
    """The work items of a kernel that sums this many terms; on CUDA, in blocks of 256.

    A term takes as long as ``cost`` elements of a simple loss.
    """
    if device.is_cuda:
        return 256 * max(1, min(-(-size // 256), one_wave(device) // 256))
    return max(1, min(size * cost // _CPU_CHUNK, size, MAX_PARTIALS))


def _threads(program: Program, size: int, workspace: Workspace) -> int:
    """The most threads in a CUDA grid.

    Threads that load about four times each keep the memory busiest. Those that start by fetching
    a trailing input, or end with a sum for each row or column, should live longer.
    """
    wave, written = one_wave(workspace.device), len(program.sums(Role.ELEMENT))
    if program.sums(Role.TRAILING) or program.sums(Role.LEADING):
        return wave
    fetches = program.outputs and any(x.role is Role.TRAILING for x in program.inputs)
    if not program.sums(Role.DEVICE_SCALAR):
        return wave * (4 if fetches else 32 * max(written, 1))
    most = 4 if fetches else 32 if written else 16
    waves = min(most, round(size / (4 * program.width * wave)))
    # A few waves would not pay for the launch that folds their sums.
    return min(wave * (waves if waves >= 4 else 1), MAX_PARTIALS * workspace._block_dim)


def _grid(program: Program, size: int, sizes: Mapping[str, int], workspace: Workspace) -> Grid:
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
        segments = summing_items(size, workspace.device) // packs
        if program.sums(Role.TRAILING):
            segments = min(segments, 2**15 // columns)
    else:
        if program.sums(Role.LEADING):
            packs = -(-packs // 32) * 32  # no warp straddles two rows
        segments = _threads(program, size, workspace) // packs
    return Grid(columns, rows, packs, max(1, min(segments, rows)))


def sum_partials_step(
    partials: Scratch,
    output: Operand,
    size: int,
    terms: int,
    in_teams: bool,
    term_stride: int = 1,
    **fields: Any,
) -> Step:
    """Add up partial sums into the array that ``output`` names, or to the field ``out``.

    They lie as [element][term], or else as [term][element] with the stride given.
    ``in_teams`` lets a CUDA block share a long sum.
    """
    by_block, block_dim = in_teams and terms > 64, 1024 if terms > 2048 else 256
    strides = {"out_stride": terms if term_stride == 1 else 1, "term_stride": term_stride}
    own = {
        "partials": partials,
        "out": output.name,
        "size": size,
        "terms": terms,
        "flag": output.flag.value,
    }
    kernel = sum_partials_kernel(output.dtype, output.accumulate, by_block)
    return Step(
        kernel,
        size * (block_dim if by_block else 1),
        own | strides | fields,
        size * terms,
        block_dim,
    )


def _fold(
    output: Operand, partials: Scratch, size: int, terms: int, cuda: bool, bound: Mapping[str, Any]
) -> Step:
    fields = {"out": bound[f"of_{output.name}"]}
    if output.averaged:
        fields |= {name: bound[name] for name in ("divisor", "count") if name in bound}
    stride = size if output.role is Role.TRAILING else 1
    return sum_partials_step(partials, output, size, terms, cuda, stride, **fields)


def elementwise_steps(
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
    grid = _grid(program, size, sizes, workspace)
    items = grid.packs * grid.segments
    bound: dict[str, Any] = grid._asdict() | {"size": size, "divisor": 1.0} | settings
    bound |= {f"of_{x.name}": (values or {}).get(x.name, x.name) for x in operands}
    bound |= {f"period_{x.name}": sizes[x.name] for x in program.inputs if x.role is Role.TRAILING}
    bound["summed_later"] = program.cuda and items > one_wave(workspace.device)

    folds, scratch = [], HEADER
    for output in program.outputs:
        if output.role is Role.ELEMENT:
            continue
        if output.role is Role.DEVICE_SCALAR:
            blocks = -(-items // block_dim) if program.cuda else items
            scratch = scratch.then(8 * max(blocks, MAX_PARTIALS))
            if bound["summed_later"]:
                folds.append(_fold(output, scratch, 1, blocks, program.cuda, bound))
        else:
            length = sizes[output.name]
            if output.role is Role.TRAILING:
                terms = grid.segments * grid.columns // length if size else 0
            else:
                terms = grid.packs // (32 if program.cuda else 1) if size else 0
            scratch = scratch.then(8 * max(length * terms, grid.columns))
            folds.append(_fold(output, scratch, length, terms, program.cuda, bound))
        bound[f"partials_{output.name}"] = scratch
    return [Step(elementwise_kernel(program), items, bound, size, block_dim), *folds]
