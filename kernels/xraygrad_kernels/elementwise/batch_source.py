"""The C++ of a loop that sums over all but the first axis.

The elements are seen as ``rows`` rows of ``columns``, one for each sum, and ``segments`` work items
share a row. On CUDA those are adjacent threads: a power of two below 32, or whole warps. On the CPU
an item takes a part of one row, or ``packs`` whole rows, so that short rows still fill its strips.
A row that one warp or one CPU item sums goes straight to the output, and needs no scratch.
"""

from typing import Any

import warp as wp

from xraygrad_kernels.elementwise.loop_source import LoopSource
from xraygrad_kernels.elementwise.program import Program, Role


class BatchSource(LoopSource):
    """The source of a program that has one ``BATCH`` output, and no other sum."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        (self.sums,) = (y for y in program.outputs if y.role is not Role.ELEMENT)
        self.limit = "s.limit"

    def state_fields(self) -> dict[str, Any]:
        """``total`` is bound for index ``slot``. On the CPU, it lacks ``left`` more elements."""
        own = dict.fromkeys(("limit", "slot", "left"), wp.uint32)
        return super().state_fields() | own | {"total": wp.float64}

    def _place(self) -> list[str]:
        """Here ``s.row`` and ``s.stop`` count the strips of ``width`` elements."""
        width = self.width
        lines = [
            f"s.segment = item % a.segments; s.owned = s.lanes = {width};",
            "const wp::int64 span = a.packs * a.columns, start = item / a.segments * span;",
            "const wp::int64 length = wp::clamp(a.size - start, wp::int64(0), span);",
        ]
        if not self.program.cuda:
            return [
                *lines,
                "s.index = start + length * s.segment / a.segments;",
                "s.limit = start + length * (s.segment + 1) / a.segments;",
                f"s.stop = (s.limit - s.index + {width - 1}) / {width}; s.stride = {width};",
                "s.slot = item * a.packs;",
                "s.left = wp::min(s.limit - s.index, unsigned(a.columns));",
            ]
        return [
            *lines,
            "s.limit = wp::min(start + length, a.size);",
            f"s.index = wp::min(start + s.segment * {width}, wp::int64(s.limit));",
            f"s.row = s.segment; s.stop = (length + {width - 1}) / {width};",
            f"s.stride = a.segments * {width}; s.slot = item / wp::min(a.segments, 32u);",
            f"s.vector_stop = {self._aligned('a.columns')} ? s.limit : 0;",
        ]

    def _store_total(self) -> str:
        y = self.sums
        return f"""
            if (a.summed_later) {{
                ((double*)a.partials_{y.name})[s.slot] = s.total;
            }} else {{
                const {self.real} total = s.total;
                (({self.real}*)a.of_{y.name})[s.slot] = total;
                s.flags |= wp::abs(total) < INFINITY ? 0 : {y.flag.value};
            }}
        """

    def store(self) -> str:
        """Add the strip's results to their rows' sums, and then go on as any loop does."""
        terms, lanes = f"s.y_{self.sums.name}.c", self.sum_lanes
        if self.program.cuda:
            return self._each_lane(f"s.total += {terms}[l];") + "\n" + super().store()
        return f"""
            for (int k = 0; k < s.count;) {{
                const int run = wp::min(unsigned(s.count - k), s.left), stop = k + run;
                double total = s.total;
                if (run >= {lanes}) {{
                    double sum[{lanes}] = {{}};
                    for (; k + {lanes} <= stop; k += {lanes})
                        for (int l = 0; l < {lanes}; ++l) sum[l] += {terms}[k + l];
                    for (int l = 0; l < {lanes}; ++l) total += sum[l];
                }}
                for (; k < stop; ++k) total += {terms}[k];
                s.total = total;
                if ((s.left -= run) == 0) {{
                    {self._store_total()}
                    s.total = 0; s.left = a.columns; ++s.slot;
                }}
            }}
            {super().store()}
        """

    def end(self) -> str:
        """On CUDA, add up the threads of a warp that share a row. Every thread takes part."""
        if not self.program.cuda:
            return super().end()
        return f"""
            const unsigned threads = wp::min(a.segments, 32u);
            for (int k = threads / 2; k; k /= 2) s.total += __shfl_down_sync(~0u, s.total, k);
            if (s.stop && s.segment % threads == 0) {{ {self._store_total()} }}
        """
