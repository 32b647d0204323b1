"""Sorts and top-k on a GPU. What makes the keys, and what maps the results, is in the same kernels."""

from collections.abc import Callable
from functools import partial

from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.schedule.analysis.traffic import once_through
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.codegen.sort_keys import MOST_SELECTED
from ikun.lowering.schedule.gpu.sorting.by_rank import LONGEST_RANKED, by_rank
from ikun.lowering.schedule.gpu.sorting.radix import by_radix
from ikun.lowering.schedule.gpu.sorting.rows import SortedRows, sorted_rows
from ikun.lowering.schedule.gpu.sorting.top_k import LONGEST_HELD, in_rounds, lanes_for, top_k
from ikun.lowering.schedule.gpu.threads import THREADS
from ikun.lowering.schedule.host.ranking import choose
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h

__all__ = ["sort_rows", "sorted_rows"]


def sort_rows(job: Job, rows: SortedRows) -> None:
    host, (var, kept, _) = job.host, rows.sort.args
    length, count = host.size(var.extent), host.size(kept)
    is_few = 0 if kept is var.extent else h.call("le", count, MOST_SELECTED)
    is_held = h.every(is_few, h.call("le", length, LONGEST_HELD))
    is_short = h.call("le", length, LONGEST_RANKED) if is_few != 1 else 0

    def candidate(
        name: str, says: str, write: Callable[[Job, SortedRows], None], lanes: h.Expr, when: h.Expr
    ) -> Candidate:
        row = Axis.of(
            "row", host.size(rows.row.extent), (Level.THREAD_Y, h.call("floordiv", THREADS, lanes)), rest=Level.BLOCK_X
        )
        layout = Layout((row, Axis.of("column", length, (Level.THREAD_X, lanes), rest=Level.LOOP)))
        return Candidate(
            name, lambda _: says, [layout], once_through(job, [rows.sort]), partial(write, job, rows), when
        )

    candidates = [
        candidate("top-k in rounds", "a few lanes take out a row's best keys", in_rounds, lanes_for(length), is_held),
        candidate(
            "sort by rank",
            "a thread counts the keys of its row that come before its own",
            by_rank,
            h.clamp(length, 1, THREADS),
            is_short,
        ),
        candidate("top-k", "a warp keeps the greatest keys in registers, and reads the row once", top_k, WARP, is_few),
        candidate("radix sort", "blocks sort by one digit at a time, in shared memory", by_radix, THREADS, 1),
    ]
    host.either(host.unless_given(h.call("lt", 0, count)), partial(choose, job, candidates, ordered=True), lambda: None)
