"""The two kernels that every restraint shares: one over the restraints, and one over the atoms.

A *row* of a topology lists the atoms of one restraint, and a *member* is one atom's place in one
row. The first kernel evaluates each row, and leaves each member's gradient in scratch. The second
adds up each atom's members in a fixed order, so there are no atomics. The JVP needs only the first,
in which a row's value is then the dot product of its gradient with its atoms' tangents.

In a batch, a work item serves one conformer, and first moves its addresses to that one's part of
each array.

A restraint on a fixed number of atoms is a ``wp.func`` of a matrix that has one atom's position in
each row, and of its parameters. It returns its value, and its gradient as a matrix of that shape. A
restraint on any number of atoms takes a ``Group``, the seed and its parameters. It passes each
member's value and gradient through ``member_term``, and returns the sum.

The int32 array ``indices`` holds the topology in compressed sparse row (CSR) form, both ways. It
starts with each member's atom, and then has the members sorted by atom. The argument blocks give
the offsets of its other sections: ``atom_starts`` points into the sorted members, ``crowded_atoms``
lists the atoms that have very many members, and ``row_starts`` points to each row's first member.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import warp as wp

from xraygrad_kernels.restraints.batch_sums import batch_sum_storer
from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel, per_backend
from xraygrad_kernels.runtime.memory import block_loader, ctype, load_int32, loader, storer
from xraygrad_kernels.runtime.reduction import block_size, block_sum, grid_sum, item_range
from xraygrad_kernels.runtime.status import GRADIENT_FLAG, VALUE_FLAG, halted, raise_flags

#: On CUDA, an atom with more members than this is *crowded*, and gets a whole block of threads.
MAX_MEMBERS_PER_THREAD = 128


@wp.struct
class Group:
    """One row's members, and the addresses of the arrays that they index."""

    xyz: wp.uint64  # real, (atoms, 3), in Å
    tangent_xyz: wp.uint64  # like xyz, in the JVP alone
    atoms: wp.uint64  # int32, (members,)
    member_gradients: wp.uint64  # real, (members, 3), or 0 if no gradient is wanted
    start: int
    stop: int


class Binding(NamedTuple):
    """A restraint bound to its operands, which is the key under which its kernel is cached."""

    name: str
    function: Any
    #: The number of atoms in a row, or 0 if rows may have any length.
    arity: int
    real: DType
    #: Each parameter's name and the dtype of its array, or None if it is a single number.
    parameters: tuple[tuple[str, DType | None], ...]
    #: "sum" to add up all rows' values, "batch" to add up each conformer's, or "none".
    reduction: str
    #: The dtypes of the output and of the seed, or None for one that is absent.
    value: DType | None
    seed: DType | None
    gradient: bool
    #: Whether each row's last atom is first moved by that row's 3 × 4 transform.
    transformed: bool
    #: Whether the positions have a batch axis.
    batched: bool
    #: Whether the output is the value's tangent, and not the value.
    jvp: bool


@cache
def position_loader(real: DType) -> Any:
    """Make ``position(group, member)``."""
    Vector = wp.types.vector(3, real)
    load = block_loader(Vector)

    @wp.func
    def position(group: Group, member: int) -> Vector:
        return load(group.xyz, load_int32(group.atoms, wp.int64(member)))

    return position


@cache
def member_term(real: DType, jvp: bool) -> Any:
    """Make ``term(group, member, value, gradient)``, which is a member's part of its row's result.

    That is the value, and the gradient is stored. In the JVP it is the value's tangent.
    """
    Vector = wp.types.vector(3, real)
    load = block_loader(Vector)

    @wp.func_native(f"""
        if (group.member_gradients) (({ctype(Vector)}*)group.member_gradients)[member] = gradient;
    """)
    def store_gradient(group: Group, member: int, gradient: Vector) -> None: ...

    @wp.func
    def term(group: Group, member: int, value: wp.float64, gradient: wp.vec3d) -> wp.float64:
        if wp.static(jvp):
            tangent = load(group.tangent_xyz, load_int32(group.atoms, wp.int64(member)))
            return wp.dot(gradient, wp.vec3d(tangent))
        else:
            store_gradient(group, member, Vector(gradient))
            return value

    return term


def _row_access(arity: int, real: DType) -> tuple[Any, Any]:
    """Make functions that load a row's atoms and store its gradients, in the widest accesses."""
    Matrix = wp.types.matrix((arity, 3), real)

    def aligned(name: str, kind: str, count: int, size: int) -> str:
        alignment = math.gcd(16, count * size)
        return f"struct alignas({alignment}) {name} {{ {kind} c[{count}]; }};"

    scalar, size = f"wp::{real.__name__}", wp.types.type_size_in_bytes(real)

    @wp.func_native(f"""
        {aligned("Row", "int", arity, 4)}
        const Row atoms = ((const Row*)table)[row];
        {ctype(Matrix)} x;
        for (int k = 0; k < {3 * arity}; ++k)
            x.data[k / 3][k % 3] = ((const {scalar}*)xyz)[3ll * atoms.c[k / 3] + k % 3];
        return x;
    """)
    def load_row(xyz: wp.uint64, table: wp.uint64, row: int) -> Matrix: ...

    @wp.func_native(f"""
        {aligned("Row", scalar, 3 * arity, size)}
        Row kept;
        for (int k = 0; k < {3 * arity}; ++k) kept.c[k] = gradient.data[k / 3][k % 3];
        ((Row*)member_gradients)[row] = kept;
    """)
    def store_row(member_gradients: wp.uint64, row: int, gradient: Matrix) -> None: ...

    return load_row, store_row


def _evaluator(binding: Binding, Arguments: Any) -> Any:
    """Make ``evaluate(a, row, seed)``, which returns a row's value and stores its gradients."""
    function, arity, real = binding.function, binding.arity, binding.real
    count, wanted, transformed = len(binding.parameters), binding.gradient, binding.transformed
    jvp = binding.jvp
    Parameters = wp.types.vector(max(count, 1), real)
    Rotation = wp.types.matrix((3, 3), real)
    loads = (
        f"((const wp::{dtype.__name__}*)a.{name})[row]" if dtype else f"a.{name}"
        for name, dtype in binding.parameters
    )
    assignments = "".join(f"p[{k}] = {load};\n" for k, load in enumerate(loads))

    @wp.func_native(f"{ctype(Parameters)} p;\n{assignments}return p;")
    def parameters(a: Arguments, row: int) -> Parameters: ...

    if not arity:

        @wp.func
        def evaluate_group(a: Arguments, row: int, seed: real) -> real:
            at = wp.int64(a.row_starts + row)
            start, stop = load_int32(a.indices, at), load_int32(a.indices, at + wp.int64(1))
            group = Group(a.xyz, a.tangent_xyz, a.indices, a.member_gradients, start, stop)
            return function(group, seed, *parameters(a, row))

        return evaluate_group

    load_row, store_row = _row_access(arity, real)
    load_transform = block_loader(wp.types.matrix((3, 4), real))
    Doubles = wp.types.matrix((arity, 3), wp.float64)

    @wp.func(inline=True)
    def evaluate(a: Arguments, row: int, seed: real) -> real:
        x = load_row(a.xyz, a.indices, row)
        if wp.static(transformed):
            transform = load_transform(a.transforms, row)
            rotation = Rotation(transform[:, :3])
            x[arity - 1] = rotation * x[arity - 1] + transform[:, 3]
        if wp.static(count == 0):
            value, gradient = function(x)
        else:
            value, gradient = function(x, *parameters(a, row))
        if wp.static(transformed):
            gradient[arity - 1] = gradient[arity - 1] * rotation
        if wp.static(wanted):
            store_row(a.member_gradients, row, gradient * seed)
        if wp.static(jvp):
            tangents = load_row(a.tangent_xyz, a.indices, row)
            value = real(wp.ddot(Doubles(gradient), Doubles(tangents)))
        return value

    return evaluate


# With integers in place of a pointer, the compiler would forget that the memory is global.
@wp.func_native("return (wp::uint64)((char*)address + (long long)conformer * count * size);")
def _part_of(address: wp.uint64, conformer: int, count: int, size: int) -> wp.uint64:
    """Return the address of a conformer's part of an array: ``count`` things of ``size`` bytes."""


@cache
def rows_kernel(binding: Binding) -> Kernel:
    """Make the kernel that stores or sums the rows' values, and stores seed·gradient by member."""
    real, batched, jvp = binding.real, binding.batched, binding.jvp
    summed, by_conformer = binding.reduction != "none", binding.reduction == "batch"
    wanted, size = binding.gradient, wp.types.type_size_in_bytes(real)
    flag = GRADIENT_FLAG if jvp else VALUE_FLAG
    has_value, has_seed = binding.value is not None, binding.seed is not None
    # xyz, tangent_xyz: real, (batch, atoms, 3), in Å.
    # transforms: real, (rows, 3, 4), Cartesian symmetry operations with translations in Å.
    # out, seed: (1,), (batch,) or (batch, rows), by the reduction.
    # member_gradients: real, (batch, members, 3), per Å.
    # partials: float64, (blocks,), or (batch, teams) for a sum of each conformer.
    # Each parameter is a number, or an array of shape (rows,). A mean divides by the divisor.
    addresses = ("xyz", "indices", "transforms", "out", "seed", "member_gradients", "partials")
    Arguments: Any = arguments(
        **dict.fromkeys(addresses, wp.uint64),
        **{name: wp.uint64 if dtype else wp.float64 for name, dtype in binding.parameters},
        rows=wp.int32,
        row_starts=wp.int32,
        divisor=wp.float64,
        tangent_xyz=wp.uint64,
        # Each conformer of a batch has this many threads.
        **dict.fromkeys(("batch", "threads", "atoms", "members"), wp.int32),
    )
    evaluate = _evaluator(binding, Arguments)
    store_value = storer(binding.value or real, wp.float64 if summed else real, False)
    store_batch_sums = batch_sum_storer(real, flag)
    load_seed = loader(binding.seed or real)

    @kernel(binding.name, Arguments, launch_bounds=256)
    def rows(a: Arguments) -> None:
        if halted(a.status):
            return
        item = a.first + wp.tid()
        if wp.static(batched):
            # The threads that fill up the last block have no rows, but take part in the sums.
            count = wp.where(item // a.threads < a.batch, a.rows, 0)
            row, stop, stride = item_range(item % a.threads, a.threads, count)
            conformer = wp.min(item // a.threads, a.batch - 1)
            a.xyz = _part_of(a.xyz, conformer, a.atoms, 3 * size)
            a.tangent_xyz = _part_of(a.tangent_xyz, conformer, a.atoms, 3 * size)
            if wp.static(wanted):
                a.member_gradients = _part_of(a.member_gradients, conformer, a.members, 3 * size)
            if wp.static(by_conformer):
                a.seed = _part_of(a.seed, conformer, 1, size)
            if wp.static(not summed):
                a.seed = _part_of(a.seed, conformer, a.rows, size)
                a.out = _part_of(a.out, conformer, a.rows, size)
        else:
            row, stop, stride = item_range(item, a.items, a.rows)
        shared_seed = wp.float64(1)
        if wp.static(has_seed and summed):
            shared_seed = wp.float64(load_seed(a.seed, wp.int64(0)))
        seed = real(shared_seed / a.divisor)
        total = wp.float64(0)
        while row < stop:
            if wp.static(has_seed and not summed):
                seed = load_seed(a.seed, row)
            value = evaluate(a, int(row), seed)
            if wp.static(has_value and not summed):
                stored_finite = store_value(a.out, row, value)
                if wp.static(jvp):
                    raise_flags(a.status, wp.where(stored_finite, 0, flag))
            total += wp.float64(value)
            row += stride
        if wp.static(has_value and by_conformer):
            store_batch_sums(total, item, a.batch, a.threads, a.out, a.partials, a.status)
        elif wp.static(has_value and summed):
            total, has_sum = grid_sum(total, item, a.items, a.partials, a.status, 0)
            if has_sum:
                finite = store_value(a.out, wp.int64(0), total / a.divisor)
                raise_flags(a.status, wp.where(finite, 0, flag))

    return rows


@cache
def atoms_kernel(real: DType, accumulate: bool, crowded: bool, batched: bool = False) -> Kernel:
    """Make the kernel that sums each atom's gradient over its members.

    The ``crowded`` kernel takes a block for each crowded atom, and the other a thread for each of
    the rest.
    """
    load_gradient = block_loader(wp.types.vector(3, real))
    store = storer(real, wp.float64, accumulate)
    size = 3 * wp.types.type_size_in_bytes(real)
    Arguments: Any = arguments(
        # member_gradients: real, (batch, members, 3), per Å.
        # out_grad_xyz: real, (batch, atoms, 3), per Å.
        **dict.fromkeys(("indices", "member_gradients", "out_grad_xyz"), wp.uint64),
        **dict.fromkeys(("atom_starts", "crowded_atoms"), wp.int32),
        # Of each conformer's atoms, this kernel visits ``visited``.
        **dict.fromkeys(("atoms", "members", "visited"), wp.int32),
    )

    @wp.func_native(per_backend(f"return members > {MAX_MEMBERS_PER_THREAD};", "return false;"))
    def is_crowded(members: int) -> bool: ...

    # region book:gather
    @kernel("gather_forces", Arguments, launch_bounds=1024)
    def gather(a: Arguments) -> None:
        item = a.first + wp.tid()
        if halted(a.status) or item >= a.items:
            return
        threads = wp.where(crowded, block_size(), 1)
        atom = item // threads
        if wp.static(batched):
            conformer = atom // a.visited
            atom = atom % a.visited
            a.member_gradients = _part_of(a.member_gradients, conformer, a.members, size)
            a.out_grad_xyz = _part_of(a.out_grad_xyz, conformer, a.atoms, size)
        if wp.static(crowded):
            atom = load_int32(a.indices, wp.int64(a.crowded_atoms + atom))
        start = load_int32(a.indices, wp.int64(a.atom_starts + atom))
        stop = load_int32(a.indices, wp.int64(a.atom_starts + atom + 1))
        if is_crowded(stop - start) != crowded:
            return
        total = wp.vec3d()
        for k in range(start + item % threads, stop, threads):
            total += wp.vec3d(load_gradient(a.member_gradients, load_int32(a.indices, wp.int64(k))))
        for axis in range(3):
            component = total[axis]
            if wp.static(crowded):
                component = block_sum(component)
            if item % threads == 0:
                at = wp.int64(atom) * wp.int64(3) + wp.int64(axis)
                finite = store(a.out_grad_xyz, at, component)
                raise_flags(a.status, wp.where(finite, 0, GRADIENT_FLAG))
        # endregion book:gather

    return gather
