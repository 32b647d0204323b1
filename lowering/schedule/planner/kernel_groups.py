"""One request to the planner: goes through the nodes that it needs, and groups them into kernels."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import (
    inputs_of,
    is_for_host,
    is_loop,
    is_parallel_fold,
    is_parallel_scan,
    is_rounded,
    is_work,
    results_of,
    same_sort,
)
from ikun.lowering.analysis.offsets import is_reshape, volume
from ikun.lowering.analysis.ranges import is_count
from ikun.lowering.array.fuse import LONGEST_CHOICE
from ikun.lowering.array.one_pass import OnePass
from ikun.lowering.schedule import cpu
from ikun.lowering.schedule.analysis.rows import Loops
from ikun.lowering.schedule.analysis.scans import Scan, filter_of, scan_of
from ikun.lowering.schedule.analysis.transposes import is_transposed
from ikun.lowering.schedule.codegen.kernel_writer import Job, Write
from ikun.lowering.schedule.codegen.plan_builder import Stored
from ikun.lowering.schedule.codegen.unstage import as_map
from ikun.lowering.schedule.gpu.maps import one_by_one
from ikun.lowering.schedule.gpu.recipes import whole_array
from ikun.lowering.schedule.gpu.scans import whole_scan
from ikun.lowering.schedule.gpu.sorting import sort_rows, sorted_rows
from ikun.lowering.schedule.host.lazy_arrays import surely_read
from ikun.lowering.schedule.host.planner import Planner
from ikun.lowering.schedule.planner import contexts, loops
from ikun.lowering.schedule.planner.fusion import chained
from ikun.lowering.schedule.planner.scatters import plan_scatter, runs_in_parallel
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import CONTEXTS, Node, nest, subscripts, walk, whole_of
from ikun.model.ir.scalars import I64

_A_PIPE = "it is a Pipe"
_MOST_SIBLINGS = 32  # folds in one kernel: each takes registers and shared memory
SIBLINGS = Rule("fuse siblings", "Maps or folds over one range share a kernel, and read their inputs once.")
_EPILOGUE = Rule("fuse into fold", "What is computed from a fold's result is computed by the block that finishes it.")
_ROW_CHAIN = Rule("fuse row passes", "Maps that read a stored fold only in its own row join that fold's kernel.")
_CONSUMER = Rule("fuse into scan", "A map over a scan, a Filter or a sort is applied as each element is written.")


class KernelGrouper:
    def __init__(self, planner: Planner, writes: Sequence[Write], nodes: Sequence[Node]) -> None:
        """`writes` must end up in their targets; `nodes` need only be ready for a kernel to use."""
        self.planner, self.host, self.nodes = planner, planner.host, nodes
        self.writes = [self._as_written(write) for write in writes]
        self.roots = dict.fromkeys([*(write.node for write in self.writes), *nodes])
        self.order = self.host.placement.here([*self.roots, *surely_read(self.host, self.roots)], self.host.is_settled)
        # What goes on a stream of its own is started first, so that the rest runs beside it.
        self.order.sort(key=lambda node: not (node.op == "mark" and node.attr.kind == "async"))
        self.users: dict[Node, set[Node]] = defaultdict(set)
        self.wanted: dict[Node, list[Stored]] = defaultdict(list)
        self.written: set[Stored] = set()
        self.waiting: set[Node] = set()  # left to a user, which may take it into its own kernel
        self.unneeded: set[Node] = set()  # every user has computed it for itself
        self.final_maps: list[Node] = []  # nothing else here needs them, so they wait for their siblings
        for node, target in self.writes:
            self.wanted[node].append(target)
        for node in reversed(self.order):
            for arg, _ in self.host.placement.uses(node) if node.op != "part" else ():
                self.users[whole_of(arg)].add(node)
            if node.op == "mark" and node.attr.kind not in CONTEXTS:
                self.wanted[node.args[0]] += self.wanted[node][:1]
                if node.attr.kind == "stage":
                    planner.stage_names[node.args[0]] = str(node.attr.setting)
                why = node.attr.setting if node.attr.kind == "stored" else _A_PIPE
                planner.why_stored[node.args[0]] = str(why or "")

    def _as_written(self, write: Write) -> Write:
        """Fields of a record, views, and choices that the device makes, are written by a map like any other."""
        host, node = self.host, write.node
        if stored := self._reshaped(write):
            return Write(stored, write.target)
        listed = node.op == "stack" and len(node.args) <= LONGEST_CHOICE and len(node.shape) > 1
        mapped = write.target.field or listed or node.op in ("index", "sort") or self._is_chosen_on_device(node)
        return Write(as_map(host, node), write.target) if node.shape and node.op != "tabulate" and mapped else write

    def _reshaped(self, write: Write) -> Node | None:
        """The stored map of which an output is all or the start. That can then be stored in the output itself."""
        host, (variables, element) = self.host, nest(write.node)
        stored, buffer = subscripts(element)[0], host.buffers[write.target.buffer]
        if not is_element(element) or stored.op != "mark" or stored.attr.kind != "stored" or host.has(stored):
            return None
        is_free = buffer.role == "output" and buffer.name not in host.counts and not write.target.field
        is_exact = is_rounded(stored) or sum(stored in node.args for node in walk(host.program.roots)) == 1
        is_whole = len(set(variables)) == len(write.node.shape) and is_reshape(host.b, write.node, element)
        return stored if is_free and is_exact and is_whole and not stored.fallible else None

    def _is_size_check(self, node: Node) -> bool:
        """Whether `node` is a checked division that the host can make, as in a size `n // k`."""
        _, then, otherwise = node.args
        return otherwise.op == "trap" and then.op == "floordiv" and self.host.expr(then, is_size=True) is not None

    def _is_chosen_on_device(self, node: Node) -> bool:
        """Whether it is better to compute both arms of a choice than to wait for its condition."""
        host = self.host
        return node.op == "if" and host.expr(node.args[0]) is None and all(map(host.placement.safe, node.args[1:]))

    def run(self) -> None:
        host = self.host
        for at, node in enumerate(self.order):
            if host.is_settled(node) or whole_of(node) in self.waiting or node in self.unneeded:
                continue
            if self._can_wait(node):
                self.waiting.add(node)
            elif node.op == "tabulate" and not self.users[node] and (node in self.roots or not node.depth):
                self.final_maps += [node] * (node in self.roots)  # a cheap map that only some arm needs is left to it
            elif positions := self._counted_by(node):
                self._scan(positions)
            elif is_parallel_fold(node) and is_work(node):
                if self._folds(at):
                    return
            else:
                self._compute(node)
        self._maps([node for node in self.final_maps if not host.has(node)])
        rest = self._unwritten(self.writes)
        scalars = [write for write in rest if not write.node.shape and not host.stored(write.node)]
        if scalars:
            self.planner.in_one_thread(scalars, [write.node for write in scalars])
        for write in rest:
            if write not in scalars:
                self.planner.copy(write)

    def _counted_by(self, node: Node) -> Node | None:
        """The filter whose size `node` is, if that must be stored in any case: it counts as it goes."""
        if node.op != "reduce" or not self.host.target.gpu or node in self.roots:
            return None
        filters = (each for each in self.order if each.op == "positions" and each.args[2] is node)
        return next(filters, None) if is_count(node) else None

    def _unwritten(self, writes: Sequence[Write]) -> list[Write]:
        return [write for write in writes if write.target not in self.written]

    def _can_wait(self, node: Node) -> bool:
        users, body = self.users[node], self.host.placement.body
        if not node.bound or not users or any(result in self.roots for result in results_of(self.host.b, node)):
            return False
        if node.op == "tabulate":  # the start of a scatter or a loop is written straight into its buffer
            user, *others = users
            if others or not is_loop(user) or user.op == "tabulate" or node in body(user).captured:
                return False
            if user.op == "scatter":
                return runs_in_parallel(self.planner, user)
            return is_for_host(self.host.placement, user)
        if not all(user.op == "tabulate" for user in users):
            return False
        if node.op == "reduce":  # a filter counts as it goes
            filters = (each for user in users for each in body(user).captured if each.op == "positions")
            return all(user.shape[0] is node for user in users) and any(each.args[2] is node for each in filters)
        return node.op in ("positions", "sort") or is_parallel_scan(node)

    def _writes_for(self, node: Node) -> list[Write]:
        if all(target in self.written for target in self.wanted[node]):
            self.wanted[node].append(self.planner.new_buffer(node))
        return self._unwritten([Write(node, target) for target in self.wanted[node]])

    def _done(self, writes: Sequence[Write]) -> None:
        for node, target in writes:
            self.written.add(target)
            self.host.scopes[-1].stored[node] = target

    def _compute(self, node: Node) -> None:
        host, planner, scope = self.host, self.planner, self.host.scopes[-1]
        if node.op == "guard":
            inner = planner.checked(node)
            planner.compute([inner])
            if node.shape:
                scope.stored[node] = planner.materialise(inner)
        elif node.op == "mark" and node.attr.kind in CONTEXTS:
            scope.stored[node] = contexts.enter(planner, node, next(iter(self.wanted[node]), None))
        elif node.op == "mark":
            if not host.stored(node.args[0]):
                planner.store(writes := self._writes_for(node.args[0]))
                self._done(writes)
            scope.stored[node] = host.where(node.args[0])
        elif node.op == "trap":
            planner.assure(node)
            self._done([planner.allocated(write) for write in self._writes_for(node)])
        elif node.op == "if" and (node.shape or planner.pending(node.args[1:]) or self._is_size_check(node)):
            self._branch(node)
        elif node.op == "tabulate":
            self._stage(node)
            return
        elif node.op == "scatter":
            self._scatter(node)
        elif node.op == "sort":
            self._sort(node, [])
        elif node.op == "positions" or is_parallel_scan(node):
            self._scan(node)
            return
        elif is_work(node):
            self._in_order(node)
        scope.settled.add(node)

    def _stage(self, node: Node) -> None:
        """Computes a map that others read; with it, those of them that can go on with the same rows."""
        stored, later = self._same_stage(node), (each for each in self.order if not self._overwrites(each))
        chain = chained(self.planner, stored, later, self.users, self.roots)
        if set(chain) == set(stored):
            self._maps(stored)
            return
        self.host.log.fired(_ROW_CHAIN, frozenset[str]().union(*(each.origins for each in chain)))
        writes = [write for each, joined in chain.items() if joined for write in self._writes_for(each)]
        self.planner.maps([Write(chain[each] or each, target) for each, target in writes])
        self._done(writes)
        self.unneeded.update(mark for each, joined in chain.items() if not joined for mark in (each, *self.users[each]))

    def _same_stage(self, node: Node) -> list[Node]:
        """`node`, and the other fields of its Pipe or the other maps of its shape that the compiler stores."""
        stages = {user.attr[:2] for user in self.users[node] if user.op == "mark" and user.attr.kind not in CONTEXTS}
        marks = (each for each in self.order if each.op == "mark" and each not in self.unneeded) if stages else ()
        others = [mark.args[0] for mark in marks if mark.attr[:2] in stages]
        alike = (
            each for each in others if each.op == "tabulate" and (each.depth, each.shape) == (node.depth, node.shape)
        )
        return [each for each in dict.fromkeys([node, *alike]) if not self.host.has(each)]

    def _branch(self, node: Node) -> None:
        planner, (cond, then, otherwise) = self.planner, node.args
        if otherwise.op == "trap" and not node.shape:  # a check: what it guards stays at hand for later kernels
            planner.assure(self.host.b.check(cond, otherwise.attr))
            planner.compute([then])
            if (number := self.host.expr(then, is_size=then.op == "floordiv")) is not None:
                self.host.scopes[-1].numbers[node] = number
            return
        write = planner.allocated(self._writes_for(node)[0])
        if self._is_chosen_on_device(node):
            planner.compute([then, otherwise])
            planner.copy(write)
        else:
            self.host.either(
                planner.number(cond),
                lambda: planner.store([Write(then, write.target)]),
                lambda: planner.store([Write(otherwise, write.target)]),
            )
        self._done([write])

    def _folds(self, at: int) -> bool:
        """Computes the fold at that place in the order, and its siblings. Says whether that finished the batch."""
        host, planner, first = self.host, self.planner, self.order[at]
        extent, folds, more_work = first.args[0].extent, list[Node](), False
        for node in self.order[at:]:
            if more_work and node.depth > first.depth:
                break
            alike = is_parallel_fold(node) and node.args[0].extent is extent
            alike = alike and (node.depth == first.depth or (not more_work and self._in_one_pass([*folds, node])))
            if alike and not host.is_settled(node) and not self._can_wait(node) and len(folds) < _MOST_SIBLINGS:
                folds.append(node)
            elif (is_work(node) and node not in self.unneeded) or node.op in ("guard", "trap"):
                more_work = True
        planner.size(extent)
        maps = self._maps_beside(folds) if host.target.gpu else []
        rest = [write for write in self._unwritten(self.writes) if write.node not in maps]
        # A context has left its result in its target, and to copy that onto itself would race with the readers.
        are_scalars = not any(node.shape or host.stored(node) == target for node, target in rest)
        finishes = not more_work and not self.nodes and are_scalars
        finishes = finishes and not planner.pending([write.node for write in rest], given=folds)
        results = [result for fold in folds for result in results_of(host.b, fold)]
        writes = rest if finishes else [write for result in results for write in self._writes_for(result)]
        origins = frozenset[str]().union(*(node.origins for node in folds + maps))
        if any(write.node not in results for write in writes):
            host.log.fired(_EPILOGUE, origins)
        if len(folds + maps) > 1:
            host.log.fired(SIBLINGS, origins)
        writes += [write for node in maps for write in self._writes_for(node)]
        with planner.job(list(map(planner.allocated, writes)), folds + maps, but=folds) as job:
            if not host.attempt(partial(whole_array if host.target.gpu else cpu.whole_fold, job, folds)):
                one_by_one(job, 0)
        self._done(writes)
        host.scopes[-1].settled.update(() if finishes else folds)
        return finishes

    def _in_one_pass(self, folds: Sequence[Node]) -> bool:
        """Whether the last of `folds` can run beside the others, although it reads them."""
        host = self.host
        if not host.target.gpu or not all(fold.op == "reduce" and not fold.fallible for fold in folds):
            return False
        is_ready = not self.planner.pending(list(host.placement.body(folds[-1]).captured), given=folds)
        return is_ready and OnePass.of(host.b, host.placement, folds) is not None

    def _maps_beside(self, folds: Sequence[Node]) -> list[Node]:
        """The outputs that can be written as `folds` go over their elements, which saves reading something twice."""
        host = self.host
        read = inputs_of(host.placement, folds)
        return [
            node
            for node in self.final_maps
            if not host.has(node)
            and volume(host.b, node.shape) is folds[0].args[0].extent
            and not self.planner.pending(list(host.placement.body(node).captured))
            and read & inputs_of(host.placement, [node])
            and len(nest(node)[0]) == len(node.shape)
            and not Loops(host, node).long
            and not is_transposed(host, node)
            and not self._overwrites(node)
        ]

    def _overwrites(self, node: Node) -> bool:
        """Whether `node` goes into an Owned input, and so must wait for all that reads that."""
        return any(self.host.buffers[target.buffer].role == "input" for target in self.wanted.get(node, ()))

    def _maps(self, nodes: Sequence[Node]) -> None:
        host, rest = self.host, list(nodes)
        for source in sorted(self.waiting, key=hash):
            users = [node for node in rest if node in self.users[source]]
            if not users or source.op in ("reduce", "tabulate") or host.is_settled(source):
                continue
            if source.op == "sort":
                rest = self._sort(source, rest)
            elif len(users) == len(self.users[source]) and self._scan_into(source, users):
                host.log.fired(_CONSUMER, source.origins)
                rest = [node for node in rest if node not in users]
            else:
                self._scan(source)
            self.waiting.remove(source)
        if writes := [write for node in rest for write in self._writes_for(node)]:
            self.planner.maps(writes)
            self._done(writes)

    def _sort(self, node: Node, maps: Sequence[Node]) -> list[Node]:
        """Computes a sort's values and positions, with `maps` if nothing else needs them. Gives the other maps."""
        host, results = self.host, [each for each in self.order if same_sort(each, node)]
        users = set[Node]().union(*(self.users[result] for result in results))
        fused = [each for each in maps if each in users]
        if users.issubset(fused) and self.waiting.issuperset(results) and self._sort_into(results, fused):
            host.log.fired(_CONSUMER, node.origins)
            return [each for each in maps if each not in users]
        copies = [as_map(host, result) for result in results]
        for result, copy in zip(results, copies):
            self.wanted[copy] = [write.target for write in self._writes_for(result)]
        if not self._sort_into(results, copies):
            self.planner.in_one_thread(writes := [w for copy in copies for w in self._writes_for(copy)], results)
            self._done(writes)
        host.scopes[-1].stored |= {result: host.where(copy) for result, copy in zip(results, copies)}
        return list(maps)

    def _sort_into(self, results: Sequence[Node], maps: Sequence[Node]) -> bool:
        host, planner = self.host, self.planner
        writes = [planner.allocated(write) for node in maps for write in self._writes_for(node)]
        planner.size(results[0].args[0].extent)
        with planner.job(writes, [*results, *maps], but=results) as job:
            if not (rows := sorted_rows(host, [write.node for write in writes])):
                return False
            sort_rows(job, rows) if host.target.gpu else cpu.in_one_task(job)
        self._done(writes)
        return True

    def _scan(self, node: Node) -> None:
        every = results_of(self.host.b, node)
        results = [result for result in every if result in self.order] or every
        maps = [as_map(self.host, result) for result in results]
        for result, each in zip(results, maps):
            self.wanted[each] = [write.target for write in self._writes_for(result)]
        if self._scan_into(node, maps):
            self.host.scopes[-1].stored |= {result: self.host.where(each) for result, each in zip(results, maps)}
            self.host.scopes[-1].settled.update([node] if results == every else [])
        else:
            self._in_order(node)

    def _scan_into(self, source: Node, maps: Sequence[Node]) -> bool:
        """Computes `maps` in the kernel of the scan or filter that they read, if that can be."""
        host, planner = self.host, self.planner
        writes = [write for node in maps for write in self._writes_for(node)]
        length, counts = planner.size(source.args[0].extent), source.args[2:] if source.op == "positions" else ()
        if counts and any(node.shape[0] is not counts[0] for node in maps):
            return False
        with planner.job(writes, [source, *maps], but=[source, *results_of(host.b, source), *counts]) as job:
            scan = (filter_of if counts else scan_of)(host, [write.node for write in writes])
            if scan is None:
                return False
            if counts and host.number(counts[0]) is None:
                scan = scan._replace(kept=host.scratch("kept", I64, 1))
            if not host.attempt(partial(self._launch_scan, job, scan, length)):
                return False
        if scan.kept:
            host.scopes[-1].numbers[counts[0]] = host.read(scan.kept, "kept")
        self._done(writes)
        return True

    def _launch_scan(self, job: Job, scan: Scan, length: h.Expr) -> None:
        for write in job.writes:
            if write.target.buffer not in self.host.counts:
                self.host.allocate(write.target.buffer, length)
        (whole_scan if self.host.target.gpu else cpu.whole_scan)(job, scan)

    def _scatter(self, node: Node) -> None:
        write, made = self._writes_for(node)[0], list[Write]()
        if runs_in_parallel(self.planner, node) and self.host.attempt(
            lambda: made.append(plan_scatter(self.planner, write))
        ):
            self._done(made)
        else:
            self._in_order(node)

    def _in_order(self, node: Node) -> None:
        host, planner = self.host, self.planner
        results = results_of(host.b, node)
        for_host = is_for_host(host.placement, node)
        wanted = [next(iter(self.wanted[result]), None) for result in results]
        if for_host and cpu.may_be_one_task(planner, node):
            writes = [write for result in results for write in self._writes_for(result)]
            cpu.by_size(planner, node, writes, lambda: loops.on_host(planner, node, wanted))
            self._done(writes)
        elif for_host:
            loops.on_host(planner, node, wanted)
        else:
            writes = [write for result in results for write in self._writes_for(result)]
            planner.in_one_thread(writes, [node])
            self._done(writes)
        host.scopes[-1].settled.add(node)
