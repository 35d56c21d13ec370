"""The exact lower median of the finite values in an array, by radix selection.

Floats map to integer keys that sort in the same order. Each pass makes a histogram of the next 11
bits of those keys that match the *prefix* found so far, and the last block to finish picks the bin
that holds the median. The counts are integers, so the order of the atomics does not matter. A small
array is left to one block, which makes every pass in one launch.

References:
    T. Alabi et al., ACM J. Exp. Algorithmics 17 (2012) 4.2.
"""

from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.runtime.build import DType, Kernel, arguments, kernel, per_backend
from xraygrad_kernels.runtime.status import arrives_last, halted

DIGIT_BITS = 11
_BINS = 2**DIGIT_BITS
STATE_BYTES = 16 + 4 * _BINS

_Arguments: Any = arguments(
    values=wp.uint64,  # any float type, (size,)
    size=wp.int64,
    state=wp.uint64,  # uint64 prefix, uint64 rank among the keys with that prefix, uint32 histogram
    known=wp.int32,  # the number of bits in the prefix
    out=wp.uint64,  # float32 or float64, (1,), in the values' unit
    scale=wp.float64,  # multiplies the median
)

#: The threads of a CUDA block that shares a pass with others, and of one that works alone.
PASS_THREADS, SINGLE_BLOCK_THREADS = 256, 1024


def _declarations(dtype: DType, out_type: DType, threads: int) -> str:
    """Return the C++ declarations that the snippets below share."""
    real, key = ("double", "wp::uint64") if dtype is wp.float64 else ("float", "wp::uint32")
    return (
        f"""
        using T = {real}; using Key = {key}; using Out = wp::{out_type.__name__};
        using Stored = decltype(like);
        constexpr int BINS = {_BINS}, DIGIT = {DIGIT_BITS}, BITS = 8 * sizeof(Key);
        constexpr Key SIGN = Key(1) << (BITS - 1);
        wp::uint64* state = (wp::uint64*)a.state;
        """
    ) + per_backend(
        f"constexpr int lanes = {threads}; const int lane = threadIdx.x;"
        "__shared__ unsigned counts[BINS]; auto sync = [] { __syncthreads(); };",
        "const int lane = 0, lanes = 1; unsigned counts[BINS]; auto sync = [] {};",
    )


# Find the position and width of this pass's digit.
_DIGIT = """
    const int width = wp::min(DIGIT, BITS - known), shift = BITS - known - width;
    const Key prefix = state[0];
"""
# Count this block's digits into its own histogram.
_COUNT = (
    """
    for (int k = 0; k < BINS / lanes; ++k) counts[k * lanes + lane] = 0;
    sync();
    auto count = [&](Stored stored) {
        const T v = T(stored);
        Key key; memcpy(&key, &v, sizeof(key));
        key ^= -(key >> (BITS - 1)) | SIGN;
        if ((wp::abs(v) < INFINITY) & (key >> shift >> width == prefix)) {
            unsigned* bin = counts + ((key >> shift) & ((1 << width) - 1));
    """
    + per_backend("atomicAdd(bin, 1);", "++*bin;")
    + "} }; const Stored* values = (const Stored*)a.values;"
    + per_backend(
        """
        const unsigned size = a.size;
        unsigned index = item;
        Stored batch[8];
        for (; index + 7 * stride < size; index += 8 * stride) {
            #pragma unroll
            for (int k = 0; k < 8; ++k) batch[k] = (values + index)[k * stride];
            #pragma unroll
            for (int k = 0; k < 8; ++k) count(batch[k]);
        }
        #pragma unroll
        for (int k = 0; k < 7; ++k)
            if (index + k * stride < size) batch[k] = values[index + k * stride];
        #pragma unroll
        for (int k = 0; k < 7; ++k) if (index + k * stride < size) count(batch[k]);
        """,
        """
        const wp::int64 stop = a.size * (item + 1) / a.items;
        for (wp::int64 index = a.size * item / a.items; index < stop; ++index) count(values[index]);
        """,
    )
    + "sync();"
)
# Add the block's histogram to the one in the state, and return the number of blocks.
_MERGE = (
    """
    unsigned* histogram = (unsigned*)(state + 2);
    for (int bin = lane; bin < BINS; bin += lanes) if (counts[bin])
    """
    + per_backend(
        "atomicAdd(histogram + bin, counts[bin]);\n__threadfence(); sync();",
        "__atomic_fetch_add(histogram + bin, counts[bin], __ATOMIC_RELAXED);",
    )
    + "return a.items / lanes;"
)
# Copy the state's histogram into the block's, and clear it for the next pass.
_READ_MERGED = """
    unsigned* histogram = (unsigned*)(state + 2);
    #pragma unroll 8
    for (int bin = lane; bin < BINS; bin += lanes)
        counts[bin] = ((volatile unsigned*)histogram)[bin];
    for (int bin = lane; bin < BINS; bin += lanes) histogram[bin] = 0;
    sync();
"""
# Find the bin that holds the median by a prefix sum, and append its number to the prefix.
_PICK = (
    """
    const int bins_per_lane = BINS / lanes;
    const unsigned known_rank = state[1];
    const unsigned* own = counts + lane * bins_per_lane;
    unsigned mine = 0, before = 0, total = 0;
    for (int k = 0; k < bins_per_lane; ++k) mine += own[k];
    """
    + per_backend(
        """
        __shared__ unsigned warps[lanes / 32];
        unsigned through = mine;
        for (int gap = 1; gap < 32; gap *= 2) {
            const unsigned earlier = __shfl_up_sync(~0u, through, gap);
            through += lane % 32 >= gap ? earlier : 0;
        }
        if (lane % 32 == 31) warps[lane / 32] = through;
        sync();
        before = through - mine;
        for (int k = 0; k < lanes / 32; ++k) {
            before += k < lane / 32 ? warps[k] : 0;
            total += warps[k];
        }
        """,
        "total = mine;",
    )
    + """
    const unsigned rank = known ? known_rank : (total - 1) / 2;
    if (total == 0 && lane == 0 && shift == 0) *(Out*)a.out = 0;
    if (rank >= before && rank - before < mine) {
        int k = 0;
        while (rank - before >= own[k]) before += own[k++];
        Key key = prefix << width | Key(lane * bins_per_lane + k);
        state[0] = key;
        state[1] = rank - before;
        key = key & SIGN ? key ^ SIGN : ~key;
        T median; memcpy(&median, &key, sizeof(key));
        if (shift == 0) *(Out*)a.out = Out(median * a.scale);
    }
    """
)


@wp.func_native("((unsigned*)a.state)[word] = 0;")
def _clear_word(a: _Arguments, word: int) -> None: ...


@cache
def clear_kernel() -> Kernel:
    """Make the kernel that zeroes the state, one 4-byte word for each work item."""

    @kernel("median_clear", _Arguments)
    def clear(a: _Arguments) -> None:
        word = a.first + wp.tid()
        if word < a.items:
            _clear_word(a, word)

    return clear


@cache
def pass_kernel(dtype: DType, out_type: DType) -> Kernel:
    """Make the kernel for one pass. The last stores scale·median, or 0 if no value is finite."""
    declarations = _declarations(dtype, out_type, PASS_THREADS)
    declarations += f"const int known = a.known; const unsigned stride = a.items; {_DIGIT}"

    @wp.func_native(declarations + _COUNT + _MERGE)
    def count_digits(a: _Arguments, item: int, like: dtype) -> int: ...

    @wp.func_native(declarations + _READ_MERGED + _PICK)
    def pick_bin(a: _Arguments, like: dtype) -> None: ...

    @kernel("median_pass", _Arguments)
    def median_pass(a: _Arguments) -> None:
        if halted(a.status):
            return
        blocks = count_digits(a, a.first + wp.tid(), dtype(0))
        if arrives_last(a.status, 0, blocks):
            pick_bin(a, dtype(0))

    return median_pass


@cache
def single_block_kernel(dtype: DType, out_type: DType) -> Kernel:
    """Make the kernel in which one block makes every pass. The state need not be cleared."""

    @wp.func_native(f"""
        {_declarations(dtype, out_type, SINGLE_BLOCK_THREADS)}
        if (lane == 0) state[0] = state[1] = 0;
        const unsigned stride = lanes;
        #pragma unroll
        for (int known = 0; known < BITS; known += DIGIT) {{ sync(); {_DIGIT} {_COUNT} {_PICK} }}
    """)
    def select(a: _Arguments, item: int, like: dtype) -> None: ...

    @kernel("median", _Arguments, launch_bounds=SINGLE_BLOCK_THREADS)
    def median(a: _Arguments) -> None:
        if not halted(a.status):
            select(a, wp.tid(), dtype(0))

    return median
