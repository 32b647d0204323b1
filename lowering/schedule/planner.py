"""Walks what lies outside every map, and decides what each kernel computes and what the host does between them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ikun.lowering.array.distribute import is_short
from ikun.lowering.array.fuse import LONGEST_CHOICE
from ikun.lowering.placement import Need, checks
from ikun.lowering.plan import Allocate, Copy, Let, Read, Require, Zero, flatten
from ikun.lowering.schedule import contexts, cpu, loops
from ikun.lowering.schedule.choose import Form, Kind, form_of, schedule_maps, takes_scratch
from ikun.lowering.schedule.demand import demand
from ikun.lowering.schedule.forms import evaluated, is_loop, is_parallel_fold, is_parallel_scan, needs_memory, within
from ikun.lowering.schedule.frame import Job, Write
from ikun.lowering.schedule.host import Host, Stored
from ikun.lowering.schedule.maps import one_by_one
from ikun.lowering.schedule.scans import filter_of, scan_of, whole_scan
from ikun.lowering.schedule.scatters import scatter
from ikun.lowering.schedule.unstage import as_map
from ikun.lowering.schedule.whole_fold import whole_fold
from ikun.lowering.trace import Rule
from ikun.model.ir import host as h
from ikun.model.ir.node import CONTEXTS, Node, Scatter, nest
from ikun.model.ir.scalars import F32, I32, I64, U32, Scalar

_SIBLINGS = Rule("fuse siblings", "Maps or folds over one range share a kernel, and read their inputs once.")
_EPILOGUE = Rule("fuse into fold", "What is computed from a fold's result is computed by the block that finishes it.")
_CONSUMER = Rule("fuse into scan", "A map over a scan or a Filter is applied as each element is written.")
_HINTS = {"reduce": "total", "prefix": "scanned", "positions": "positions", "scatter": "updated", "part": "state"}


def is_work(node: Node) -> bool:
    """Whether `node` takes a kernel of its own. Other scalars are computed again by each kernel that uses them."""
    return node.op == "mark" or needs_memory(node) or (is_loop(node) and not is_short(node))


def results_of(host: Host, node: Node) -> list[Node]:
    return [host.b.part(node, which) for which in range(node.attr)] if node.op in ("fold", "scan", "while") else [node]


class Planner:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.stage_names: dict[Node, str] = {}

    def store(self, writes: Sequence[Write]) -> None:
        """Computes each node into its target, which is allocated here if it has not been."""
        _Batch(self, [Write(self.checked(write.node), write.target) for write in writes], []).run()

    def compute(self, nodes: Sequence[Node]) -> None:
        """Does all the work under `nodes` that must come before a kernel can use them."""
        _Batch(self, [], nodes).run()

    def materialise(self, node: Node, dtype: Scalar | None = None) -> Stored:
        if (stored := self.host.stored(node)) is None:
            stored = self.new_buffer(node, dtype)
            self.store([Write(node, stored)])
            self.host.scopes[-1].stored[node] = stored
        return stored

    def new_buffer(self, node: Node, dtype: Scalar | None = None) -> Stored:
        hint = self.stage_names.get(node) or node.label or _HINTS.get(node.op, "items" if node.shape else "value")
        return Stored(
            self.host.declare(hint, dtype or (node.dtype if node in self.stage_names else node.dtype.working))
        )

    def allocated(self, write: Write) -> Write:
        if write.target.buffer not in self.host.counts:
            self.host.allocate(write.target.buffer, h.product(*map(self.size, write.node.shape)))
        return write

    def number(self, node: Node, is_size: bool = False) -> h.Expr:
        """Brings an integer or a bool to the host, waiting for the device only if it must."""
        host = self.host
        if host.expr(node, is_size) is None:
            self.compute([node])
        if (value := host.expr(node, is_size)) is None:
            value = host.read(self.materialise(node).buffer, node.label or ("size" if is_size else "holds"))
            host.scopes[-1].numbers[node] = value
        return value

    def size(self, node: Node) -> h.Expr:
        self.number(node, is_size=True)
        return self.host.size(node)

    def checked(self, node: Node) -> Node:
        """Makes the checks in front of `node`, and gives what is behind them."""
        while node.op == "guard":
            self.assure(node.args[0])
            node = node.args[1]
        return node

    def assure(self, ok: Node, path: h.Expr = 1) -> None:
        """Stops the run unless `ok`, wherever `path` holds. A check on sizes costs no kernel."""
        host = self.host
        for check in checks(ok):
            if host.number(check) == 1 or check.op == "const":
                continue
            if check.op == "trap":
                host.steps.append(Require(_negated(path), check.attr))
            elif check.op == "if" and (cond := host.expr(check.args[0], is_size=True)) is not None:
                self.assure(check.args[1], h.every(path, cond))
                self.assure(check.args[2], h.every(path, _negated(cond)))
            else:
                host.either(path, lambda check=check: self._run_check(check), lambda: None)  # type: ignore[misc]
            if path == 1:
                host.scopes[-1].numbers[check] = 1
        if path == 1:
            host.scopes[-1].numbers[ok] = 1

    def _run_check(self, check: Node) -> None:
        if check.op == "force":
            self.materialise(check.args[0])
            return
        self.compute([check.args[0]] if check.op == "if" else [])
        if check.op == "if" and self.host.expr(check.args[0], is_size=True) is not None:
            self.assure(check)
        else:
            self.materialise(check)
            self.host.report()

    def pending(self, nodes: Sequence[Node]) -> list[Node]:
        """The work under `nodes` that is not yet done."""
        return list(filter(is_work, evaluated(self.host.placement, nodes, self.host.is_settled)))

    @contextmanager
    def job(self, writes: Sequence[Write], nodes: Sequence[Node], but: Sequence[Node] = ()) -> Iterator[Job]:
        """Readies what a kernel for the loops `nodes` will read, other than `but`."""
        host = self.host
        late = self._late(nodes, but)
        self.compute([node for node, (_, cond) in late.items() if cond == 1])
        with host.scope():
            for node, (loop, cond) in late.items():
                if cond != 1 and self.pending([node]):
                    self._if_needed(node, loop, cond)
            origins = frozenset[str]().union(*(node.origins for node in nodes))
            reached = origins
            if host.program.wishes:
                inner = within(host.placement, evaluated(host.placement, [*nodes, *(w.node for w in writes)], host.has))
                reached = origins.union(*(node.origins for node in inner))
            wishes = {mark.kind: mark for mark in host.program.wishes if mark.node in reached}
            yield Job(host, self._name(writes), writes, wishes, origins)

    def _name(self, writes: Sequence[Write]) -> str:
        host = self.host
        if stage := next((self.stage_names[write.node] for write in writes if write.node in self.stage_names), None):
            return stage
        final = any(host.buffers[write.target.buffer].role != "scratch" for write in writes)
        return host.program.name if final else f"{host.program.name}_{writes[0].target.buffer}"

    def _late(self, nodes: Sequence[Node], but: Sequence[Node]) -> dict[Node, tuple[Node, h.Expr | None]]:
        """What loops capture but might fail, so is not yet computed; with the loop, and when it surely needs it."""
        host, late = self.host, {}
        for loop in filter(is_loop, nodes):
            variables = nest(loop)[0] or [var for var in loop.args[: loop.bound] if var.op == "var"]
            for node, need in host.placement.body(loop).captured.items():
                if node in but or node in late or not (node.depth or node.shape or host.expr(node) is None):
                    continue
                if not any(work not in but for work in self.pending([node])):
                    continue
                # An empty loop over an array's own length means an empty array, which cannot fail.
                sizes = [host.expr(var.extent, is_size=True) for var in variables if var.extent not in node.shape]
                conditions = [h.call("lt", 0, size) for size in sizes if size is not None]
                cond = h.every(*(c for c in conditions if all(c != scope.assumed for scope in host.scopes)))
                late[node] = loop, 1 if host.placement.safe(node) else cond if need > Need.MAYBE else None
        return late

    def _if_needed(self, node: Node, loop: Node, cond: h.Expr | None) -> None:
        host = self.host
        if cond is None:
            if (needed := demand(host.b, loop, node)) is None:
                return
            cond = self.number(host.substitute(needed))
        stored: list[Stored] = []
        sizes: dict[Node, h.Expr] = {}

        def compute() -> None:
            where = self.materialise(node)
            stored.append(where._replace(buffer=host.resident(where.buffer)))
            sizes.update({size: self.size(size) for size in node.shape if size.depth})

        with host.aside() as steps:
            host.either(cond, compute, lambda: None)
        # The kernel takes the buffer and its sizes even when no thread will look at them.
        for step in flatten(steps):
            if isinstance(step, Allocate) and step.buffer == stored[0].buffer:
                host.steps.append(Allocate(step.buffer, 0))
            elif isinstance(step, Read) and sizes:
                host.steps.append(Let(step.variable, 0))
        host.steps += steps
        host.scopes[-1].stored.update(zip([node], stored))
        host.scopes[-1].numbers |= sizes

    def copy(self, write: Write) -> None:
        """Copies an array that the host has, or that is cheap to compute, to its target."""
        host, source, target = self.host, self.host.stored(write.node), self.allocated(write).target
        if source == target:
            return
        if source and not source.field and host.buffers[source.buffer].element is host.buffers[target.buffer].element:
            size = h.product(host.count(write.node.shape), host.buffers[target.buffer].element.bytes)
            host.steps.append(Copy(target.buffer, source.buffer, size))
        elif host.buffers[target.buffer].place != host.place:
            self.materialise(write.node, write.node.dtype)
            self.copy(write)
        elif write.node.shape:
            self.maps([Write(as_map(host, write.node), target)])
        else:
            self.in_one_thread([write], [write.node])

    def maps(self, writes: Sequence[Write]) -> None:
        """Launches the fewest kernels that compute those maps."""
        host, nodes = self.host, [write.node for write in map(self.allocated, writes)]
        with self.job(writes, nodes) as job:
            groups: dict[Form, list[Write]] = defaultdict(list)
            for write in writes:
                groups[form_of(host, write.node)].append(write)
            for form in [form for form in groups if form.kind is Kind.ELEMENTWISE]:
                folding = (group for other, group in groups.items() if other.kind in (Kind.ROWS, Kind.COLUMNS))
                if others := next(
                    (group for group in folding if any(w.node.shape == form.extents for w in group)), None
                ):
                    others += groups.pop(form)
            for form, group in groups.items():
                if len(group) > 1:
                    host.log.fired(_SIBLINGS, job.origins)
                schedule_maps(job._replace(writes=group, name=self._name(group)), form)

    def in_one_thread(self, writes: Sequence[Write], nodes: Sequence[Node]) -> None:
        with self.job(list(map(self.allocated, writes)), nodes) as job:
            one_by_one(job, 0)

    def needs_scratch(self, nodes: Sequence[Node]) -> bool:
        """Whether the rounds of these loops make large arrays."""
        placement = self.host.placement
        captured = evaluated(
            placement, [each for node in nodes for each in placement.body(node).captured], self.host.has
        )
        return any(takes_scratch(node) for node in within(placement, [*nodes, *captured]) if node not in nodes)


class _Batch:
    """One call for values: the nodes to compute for it, in order."""

    def __init__(self, planner: Planner, writes: Sequence[Write], nodes: Sequence[Node]) -> None:
        self.planner, self.host, self.nodes = planner, planner.host, nodes
        self.writes = [self._as_written(write) for write in writes]
        roots = [*(write.node for write in self.writes), *nodes]
        self.order = self.host.placement.here(roots, self.host.is_settled)
        self.roots = set(roots)
        self.users: dict[Node, set[Node]] = defaultdict(set)
        self.wanted: dict[Node, list[Stored]] = defaultdict(list)
        self.written: set[Stored] = set()
        for node, target in self.writes:
            if self.host.buffers[target.buffer].place == self.host.place:
                self.wanted[node].append(target)
        for node in reversed(self.order):
            for arg, _ in self.host.placement.uses(node):
                self.users[arg.args[0] if arg.op == "part" else arg].add(node)
            if node.op == "mark" and node.attr.kind not in CONTEXTS:
                self.wanted[node.args[0]] += self.wanted[node][:1]
                if node.attr.kind == "stage":
                    planner.stage_names[node.args[0]] = str(node.attr.setting)

    def _as_written(self, write: Write) -> Write:
        """Fields of a record, and choices that the device makes, are written by a map like any other."""
        host, node = self.host, write.node
        chosen = node.op == "if" and host.expr(node.args[0]) is None and all(map(host.placement.safe, node.args[1:]))
        listed = node.op == "stack" and len(node.args) <= LONGEST_CHOICE and len(node.shape) > 1
        if node.shape and node.op != "tabulate" and (write.target.field or chosen or listed or node.op == "index"):
            return Write(as_map(host, node), write.target)
        return write

    def run(self) -> None:
        host, last = self.host, list[Node]()
        for at, node in enumerate(self.order):
            if host.has(node) or self._waits(node):
                continue
            if node.op == "tabulate" and not self.users[node]:
                last.append(node)
            elif is_parallel_fold(node) and is_work(node):
                self._folds(at)
            else:
                self._compute(node)
        self._maps([node for node in last if not host.has(node)])
        rest = [write for write in self.writes if write.target not in self.written]
        scalars = [w for w in rest if not w.node.shape and w.target in self.wanted[w.node] and not host.stored(w.node)]
        if scalars:
            self.planner.in_one_thread(scalars, [write.node for write in scalars])
        for write in rest:
            if write not in scalars:
                self.planner.copy(write)

    def _waits(self, node: Node) -> bool:
        """Whether `node` is left to its users, which may take it into their own kernel."""
        whole = node.args[0] if node.op == "part" else node
        users = {user for user in self.users[whole] if user.op != "part"}
        if not users or not self.roots.isdisjoint(results_of(self.host, whole)):
            return False
        if whole.op == "tabulate":
            return all(user.op == "scatter" and self._only_base(user, whole) for user in users) and len(users) == 1
        if whole.op == "reduce":
            sized = all(whole in user.shape[:1] for user in users)
            return (
                self.host.target.gpu and sized and any(user.op == "positions" for user in self._users_of_users(users))
            )
        fusable = whole.op == "positions" or is_parallel_scan(whole)
        return fusable and self.host.target.gpu and all(user.op == "tabulate" for user in users)

    def _users_of_users(self, users: set[Node]) -> Iterator[Node]:
        for user in users:
            yield from self.host.placement.body(user).captured if user.op == "tabulate" else ()

    def _only_base(self, user: Node, base: Node) -> bool:
        return Scatter.of(user).base is base and base not in self.host.placement.body(user).captured

    def _writes_for(self, node: Node) -> list[Write]:
        targets = [target for target in self.wanted[node] if target not in self.written]
        return [Write(node, target) for target in targets or [self.planner.new_buffer(node)]]

    def _done(self, writes: Sequence[Write]) -> None:
        for node, target in writes:
            self.written.add(target)
            self.host.scopes[-1].stored[node] = target

    def _compute(self, node: Node) -> None:
        host, planner = self.host, self.planner
        scope = host.scopes[-1]
        if node.op == "guard":
            inner = planner.checked(node)
            planner.compute([inner])
            self._alias(node, inner)
        elif node.op == "mark" and node.attr.kind in CONTEXTS:
            scope.stored[node] = contexts.enter(planner, node, next(iter(self.wanted[node]), None))
        elif node.op == "mark":
            scope.stored[node] = host.stored(node.args[0]) or self._store_alone(node.args[0])
        elif node.op == "trap":
            planner.assure(node)
            self._done([planner.allocated(write) for write in self._writes_for(node)])
        elif node.op == "if" and (node.shape or planner.pending(node.args[1:])):
            self._branch(node)
        elif node.op == "part" and is_work(node.args[0]) and not host.is_settled(node.args[0]):
            pass  # its loop went into the kernel that uses it
        elif not is_work(node):
            scope.settled.add(node)
        elif node.op == "tabulate":
            self._maps([node])
        elif node.op == "scatter":
            self._scatter(node)
        elif node.op == "positions" or is_parallel_scan(node):
            self._scan(node)
        else:
            self._in_order(node)

    def _store_alone(self, node: Node) -> Stored:
        write = self._writes_for(node)[0]
        self.planner.store([write])
        self._done([write])
        return write.target

    def _alias(self, node: Node, same: Node) -> None:
        host = self.host
        if node.shape or host.stored(same):
            host.scopes[-1].stored[node] = self.planner.materialise(same)
        else:
            host.scopes[-1].settled.add(node)

    def _branch(self, node: Node) -> None:
        planner, (cond, then, otherwise) = self.planner, node.args
        write = planner.allocated(self._writes_for(node)[0])
        if self.host.expr(cond) is None and all(map(self.host.placement.safe, (then, otherwise))):
            planner.compute([then, otherwise])
            planner.maps([Write(as_map(self.host, node), write.target)]) if node.shape else planner.in_one_thread(
                [write], [node]
            )
        else:
            self.host.either(
                planner.number(cond),
                lambda: planner.store([Write(then, write.target)]),
                lambda: planner.store([Write(otherwise, write.target)]),
            )
        self._done([write])

    def _folds(self, at: int) -> None:
        host, planner, first = self.host, self.planner, self.order[at]
        folds, rest = [], []
        for node in self.order[at:]:
            alike = is_parallel_fold(node) and node.depth == first.depth and node.args[0].extent is first.args[0].extent
            if alike and not host.has(node) and not self._waits(node):
                folds.append(node)
            elif not rest and (is_work(node) or node.op in ("guard", "if") or node.shape):
                rest.append(node)
            elif node.depth > first.depth and rest:
                break
        planner.size(first.args[0].extent)
        scalars = [
            Write(node, target) for node, target in self.writes if not node.shape and target in self.wanted[node]
        ]
        if not rest and not self.nodes and len(scalars) == len(self.writes):
            writes = [write for write in scalars if write.target not in self.written]
            if any(write.node not in folds for write in writes):
                host.log.fired(_EPILOGUE, first.origins)
            self._skip(folds)
        else:
            writes = [write for fold in folds for node in results_of(host, fold) for write in self._writes_for(node)]
        if len(folds) > 1:
            host.log.fired(_SIBLINGS, frozenset[str]().union(*(fold.origins for fold in folds)))
        with planner.job(list(map(planner.allocated, writes)), folds) as job:
            if planner.needs_scratch(folds):
                one_by_one(job, 0)
            else:
                (whole_fold if host.target.gpu else cpu.whole_fold)(job, folds)
        self._done(writes)
        host.scopes[-1].settled.update(fold for fold in folds if host.has(results_of(host, fold)[0]))

    def _skip(self, folds: Sequence[Node]) -> None:
        self.order[:] = [node if node not in folds else self.host.b.true for node in self.order]

    def _maps(self, nodes: Sequence[Node]) -> None:
        host, rest = self.host, list(nodes)
        for source in dict.fromkeys(each for node in nodes for each in self._sources(node)):
            users = [node for node in rest if source in self._sources(node)]
            alone = all(user in users or user.op == "part" for user in self.users[source])
            if alone and not host.is_settled(source) and self._scan_into(source, users):
                host.log.fired(_CONSUMER, source.origins)
                rest = [node for node in rest if node not in users]
            elif not host.is_settled(source):
                self._scan(source)
        if writes := [write for node in rest for write in self._writes_for(node)]:
            self.planner.maps(writes)
            self._done(writes)

    def _sources(self, node: Node) -> list[Node]:
        """The scans and filters that were left for the map `node`."""
        wholes = (each.args[0] if each.op == "part" else each for each in self.host.placement.body(node).captured)
        return [
            whole
            for whole in wholes
            if whole.op != "reduce" and node in self.users[whole] and self._waits(whole) and whole in self.order
        ]

    def _scan(self, node: Node) -> None:
        results = results_of(self.host, node)
        maps = [as_map(self.host, result) for result in results]
        for result, each in zip(results, maps):
            self.wanted[each] = [write.target for write in self._writes_for(result)]
        if self.host.target.gpu and self._scan_into(node, maps):
            self.host.scopes[-1].stored |= {result: self.host.where(each) for result, each in zip(results, maps)}
            self.host.scopes[-1].settled.add(node)
        else:
            self._in_order(node)

    def _scan_into(self, source: Node, maps: Sequence[Node]) -> bool:
        """Computes `maps` in the kernel of the scan or filter that they read, if that can be."""
        host, planner = self.host, self.planner
        writes = [write for node in maps for write in self._writes_for(node)]
        length, results = planner.size(source.args[0].extent), results_of(host, source)
        count = source.args[2] if source.op == "positions" else None
        with planner.job(writes, [source, *maps], but=[source, *results, *([count] if count else [])]) as job:
            scan = (filter_of if count else scan_of)(host, [write.node for write in writes])
            if scan is None:
                return False
            for write in writes:
                if write.target.buffer not in host.counts:
                    host.allocate(write.target.buffer, length)
            if count and host.number(count) is None:
                scan = scan._replace(count=host.scratch("kept", I64, 1))
            whole_scan(job, scan)
        if count and scan.count:
            host.scopes[-1].numbers[count] = host.read(scan.count, "kept")
        self._done(writes)
        return True

    def _in_order(self, node: Node) -> None:
        host, planner = self.host, self.planner
        results = results_of(host, node)
        if node.op in ("fold", "scan", "while") and loops.is_for_host(planner, node):
            wanted = [next(iter(self.wanted[result]), None) for result in results]
            host.scopes[-1].stored |= zip(results, loops.on_host(planner, node, wanted))
        else:
            writes = [write for result in results for write in self._writes_for(result)]
            planner.in_one_thread(writes, [node])
            self._done(writes)
        host.scopes[-1].settled.add(node)

    def _scatter(self, node: Node) -> None:
        host, planner, update = self.host, self.planner, Scatter.of(node)
        atomic = update.atomic and bool(update.vars)
        if atomic and node.dtype.bytes == 8 and not host.target.wide_atomics:
            message = f"{host.target.title} has no atomics on {node.dtype}, so these updates run in order"
            host.log.warn(min(node.origins, default=""), message, "Use a 32-bit type.")
        in_order = (atomic and node.dtype.bytes == 8 and not host.target.wide_atomics) or not host.target.gpu
        if in_order or any(var.extent.free - node.free for var in update.vars) or planner.needs_scratch([node]):
            self._in_order(node)
            return
        wide = _atomic_type(node.dtype) if atomic else node.dtype
        write = self._writes_for(node)[0] if wide is node.dtype else Write(node, planner.new_buffer(node, wide))
        planner.allocated(write)
        with host.scope():
            if (
                (filler := nest(update.base)[1]).op == "const"
                and repr(filler.attr) in ("0", "0.0", "False")
                and write.target.buffer not in {s.buffer for s in host.inputs.values()}
            ):
                host.steps.append(Zero(write.target.buffer))
            else:
                planner.store([Write(update.base, write.target)])
        for var in update.vars:
            planner.size(var.extent)
        with planner.job([write], [node]) as job:
            scatter(job, node)
        self._done([write])


def _atomic_type(dtype: Scalar) -> Scalar:
    """Devices have no narrow atomics. A wider type gives the same result, once it is narrowed again."""
    return dtype if dtype.bytes >= 4 else F32 if dtype.is_float else I32 if dtype.family == "signed" else U32


def _negated(condition: h.Expr) -> h.Expr:
    return (
        condition.args[0]
        if isinstance(condition, h.Call) and condition.operation == "not"
        else h.call("not", condition)
    )
