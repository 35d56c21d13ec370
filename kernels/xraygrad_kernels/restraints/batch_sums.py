"""One sum for each element of a batch, within the kernel that computes its terms.

Each element has ``threads`` successive work items. On CUDA that is a power of two up to 32, or
else a multiple of 32. They form *teams* of at most one warp, so small elements share a warp.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.runtime.build import DType, per_backend
from xraygrad_kernels.runtime.memory import store_float64, storer
from xraygrad_kernels.runtime.reduction import block_size, warp_size
from xraygrad_kernels.runtime.status import arrives_last, raise_flags


@wp.func_native(
    per_backend(
        "for (int k = lanes / 2; k; k /= 2) value += __shfl_down_sync(~0u, value, k, lanes);", ""
    )
    + "return value;"
)
def _team_sum(value: wp.float64, lanes: int) -> wp.float64:
    """Sum over each ``lanes`` threads, into the first of them. The whole warp must call it."""


@wp.func_native(per_backend("__syncthreads();", ""))
def _wait_for_block() -> None: ...


@wp.func_native(
    "double sum = 0;"
    + per_backend(
        "#pragma unroll 8\n"
        "for (int k = start; k < stop; k += step) sum += __ldcg((double*)partials + k);",
        "for (int k = start; k < stop; k += step) sum += ((double*)partials)[k];",
    )
    + "return sum;"
)
def _sum_range(partials: wp.uint64, start: int, stop: int, step: int) -> wp.float64:
    """Sum a range of the partial sums, which other blocks may have stored."""


@cache
def batch_sum_storer(real: DType, flag: int) -> Any:
    """Make the function that stores each element's sum, and raises a flag if one is not finite.

    Every thread of the grid must call it. An element of several teams leaves their sums in
    ``partials``, float64 (batch, teams), and the block that finishes last adds those up in a fixed
    order.
    """
    store = storer(real, wp.float64, False)

    @wp.func
    def store_sum(out: wp.uint64, element: int, total: wp.float64, status: wp.uint64) -> None:
        raise_flags(status, wp.where(store(out, wp.int64(element), total), 0, flag))

    @wp.func
    def store_batch_sums(
        value: wp.float64,
        item: int,
        batch: int,
        threads: int,
        out: wp.uint64,
        partials: wp.uint64,
        status: wp.uint64,
    ) -> None:
        size, items = block_size(), batch * threads
        lanes = wp.min(threads, warp_size())
        teams = threads // lanes
        total = _team_sum(value, lanes)
        is_leader = item % lanes == 0 and item < items
        if teams == 1:
            if is_leader:
                store_sum(out, item // lanes, total, status)
            return
        if is_leader:
            store_float64(partials, wp.int64(item // lanes), total)
        _wait_for_block()
        if not arrives_last(status, 0, (items + size - 1) // size):
            return
        # The last block forms new teams, narrow enough to take many elements at once.
        while lanes > 1 and lanes * batch > size:
            lanes = lanes // 2
        lane = item % lanes
        for first in range(0, batch, size // lanes):
            element = first + item % size // lanes
            stop = wp.min(element + 1, batch) * teams
            total = _team_sum(_sum_range(partials, element * teams + lane, stop, lanes), lanes)
            if lane == 0 and element < batch:
                store_sum(out, element, total, status)

    return store_batch_sums
