"""Short rows: a thread for each element counts the keys that come before its own, from shared memory."""

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import evaluated
from ikun.lowering.analysis.offsets import stride
from ikun.lowering.kernel.ir import INDEX, SMALL
from ikun.lowering.schedule.codegen.kernel_writer import Job, LaunchConfig
from ikun.lowering.schedule.codegen.sort_keys import comes_before
from ikun.lowering.schedule.gpu.sorting.rows import SortedRows, SortKernel
from ikun.lowering.schedule.gpu.threads import THREADS
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h

LONGEST_RANKED = 192  # the work grows as the square of the length, and here meets that of a radix sort
_BY_RANK = Rule("sort by rank", "In a short row each thread counts the keys before its own, which gives its place.")


def by_rank(job: Job, rows: SortedRows) -> None:
    host, kernel = job.host, SortKernel(job, rows, "_short")
    host.log.fired(_BY_RANK, job.origins)
    k, code, thread = kernel.k, kernel.code, kernel.thread
    each = host.let("rows_per_block", h.call("floordiv", THREADS, h.largest(host.size(kernel.var.extent), 1)))
    length, height = k.cast(kernel.length, SMALL), k.cast(k.info(each), SMALL)
    loads = filter(is_element, evaluated(host.placement, [kernel.key], host.has))
    # Neighbouring threads take whichever are neighbours in memory: a row's elements, or the same one of each row.
    if is_along := rows.indices[-1] is rows.place or any(stride(host.b, load, kernel.var) == 1 for load in loads):
        line, position = k.prim("quotient", thread, length), k.prim("remainder", thread, length)
    else:
        position, line = k.prim("quotient", thread, height), k.prim("remainder", thread, height)
    line.name, position.name = "line", "position"
    row = k.add(k.mul(k.cast(k.place("block_index"), INDEX), height), line, name="row")
    live = k.prim("and", k.prim("lt", thread, k.mul(height, length)), k.prim("lt", row, kernel.row_count), name="live")
    keys = k.shared(kernel.keys.word, THREADS, "keys")
    value = k.variable(k.const(0, kernel.key.dtype.working), "value")
    with code.scope({rows.row: row}):
        with code.when(live):
            k.store(value, None, own := kernel.value_at(position))
            k.store(keys, thread, kernel.keys.of(own))
        k.do("barrier")
        k.leave_if(k.prim("not", live))
        key, place = k.load(keys, thread, name="key"), k.variable(k.const(0), "place")
        with k.loop("other", 0, length, unroll=8) as other:
            at = k.add(k.mul(line, length), other) if is_along else k.add(k.mul(other, height), line)
            ahead = comes_before(k, (k.load(keys, at), other), (key, position))
            k.store(place, None, k.add(k.load(place), k.cast(ahead, SMALL)))
        with code.when(kernel.is_kept(k.load(place))):
            kernel.write(k.load(place), k.load(value), position)
    shape = LaunchConfig([h.ceil_div(host.size(rows.row.extent), each)], [THREADS], THREADS)
    k.launch(f"Computes {job.targets}: a thread for each element counts the keys of its row that come first.", [shape])
