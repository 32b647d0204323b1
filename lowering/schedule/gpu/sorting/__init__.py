"""Sorts and top-k on a GPU. What makes the keys, and what maps the results, is in the same kernels."""

from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.codegen.sort_keys import MOST_SELECTED
from ikun.lowering.schedule.gpu.sorting.by_rank import LONGEST_RANKED, by_rank
from ikun.lowering.schedule.gpu.sorting.radix import by_radix
from ikun.lowering.schedule.gpu.sorting.rows import SortedRows, sorted_rows
from ikun.lowering.schedule.gpu.sorting.top_k import top_k
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h

__all__ = ["sort_rows", "sorted_rows"]


def sort_rows(job: Job, rows: SortedRows) -> None:
    host, (var, kept, _) = job.host, rows.sort.args
    length, count = host.size(var.extent), host.size(kept)
    is_few = 0 if kept is var.extent else h.call("le", count, MOST_SELECTED)
    # A warp for each row would be mostly idle on a very short one.
    longest_ranked = h.call("select", is_few, WARP, LONGEST_RANKED)

    def long_rows() -> None:
        host.either(is_few, lambda: top_k(job, rows), lambda: by_radix(job, rows))

    def all_rows() -> None:
        host.either(h.call("le", length, longest_ranked), lambda: by_rank(job, rows), long_rows)

    host.either(host.unless_given(h.call("lt", 0, count)), all_rows, lambda: None)
