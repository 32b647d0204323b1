"""Drops what no output needs, and gives each kernel just the arguments that it uses."""

from collections import defaultdict
from dataclasses import replace

from ikun.lowering.kernel.effects import Memory
from ikun.lowering.kernel.ir import Kernel, Op, Region, Value
from ikun.lowering.kernel.ops import OPS
from ikun.lowering.kernel.rewrite import LaunchEdit, substituted, with_ops
from ikun.lowering.plan import Launch, Record
from ikun.lowering.trace import Log, Rule

UNUSED = Rule("unused", "An op with no effect, whose results nothing needs, is dropped.")
NEVER_READ = Rule("never read", "A variable or an array that is only written is dropped, with those writes.")
UNUSED_BUFFER = Rule("unused buffer", "A kernel does not take a buffer that it never touches.")
BOUND = Rule("bind a field", "A scalar or a size is read from the info struct once, at the top of the kernel.")
UNUSED_FIELD = Rule("unused field", "The info struct does not carry what the kernel never reads.")


class _Liveness:
    def __init__(self, body: Region) -> None:
        self.memory = Memory(body)
        self.ops: set[Op] = set()
        self.values: set[Value] = set()
        self._definitions: dict[Value, Op] = {}
        self._parents: dict[Op, Op | None] = {}
        self._writers: dict[Value, list[Op]] = defaultdict(list)
        self._pending: list[Op | Value] = []
        self._index(body, None)
        for buffer in body.arguments:
            self._pending += self._writers.pop(buffer, ())
        while self._pending:
            needed = self._pending.pop()
            if isinstance(needed, Value):
                self._need_value(needed)
            elif needed not in self.ops:
                self._need_op(needed)

    def _index(self, region: Region, parent: Op | None) -> None:
        for op in region.ops:
            self._parents[op] = parent
            for result in op.results:
                self._definitions[result] = op
            definition = OPS[op.name]
            for position in definition.writes:
                self._writers[self.memory.root(op.operands[position])].append(op)
            if definition.side_effects:
                self._pending.append(op)
            for inner in op.regions:
                self._index(inner, op)

    def _need_value(self, value: Value) -> None:
        if value not in self.values:
            self.values.add(value)
            if op := self._definitions.get(value):
                self._pending.append(op)
                for region in op.regions:
                    self._pending.append(region.yields[op.results.index(value)])

    def _need_op(self, op: Op) -> None:
        self.ops.add(op)
        self._pending += op.operands
        if parent := self._parents[op]:
            self._pending.append(parent)
        for position in OPS[op.name].reads:
            self._pending += self._writers.pop(self.memory.root(op.operands[position]), ())
        if OPS[op.name].isolated:
            self._pending += op.results
        if op.name == "while":
            self._pending += op.regions[0].yields


def prune(kernel: Kernel, log: Log) -> tuple[Kernel, LaunchEdit]:
    live = _Liveness(kernel.body)

    def swept(region: Region) -> Region:
        ops: list[Op] = []
        remarks: list[Op] = []  # they stay if anything that they speak of does
        orphaned = False
        for op in region.ops:
            if op.name == "comment":
                remarks, orphaned = [op] if orphaned else [*remarks, op], False
            elif op in live.ops:
                ops += [*remarks, trimmed(op) if op.regions else op]
                remarks, orphaned = [], False
            else:
                orphaned = True
                log.fired(NEVER_READ if OPS[op.name].writes or OPS[op.name].allocates else UNUSED, op.origins, op)
        return with_ops(region, ops, {})

    def trimmed(op: Op) -> Op:
        regions = list(map(swept, op.regions))
        kept = [at for at, result in enumerate(op.results) if result in live.values]
        if len(kept) < len(op.results):
            log.fired(UNUSED, op.origins, op)
            regions = [replace(region, yields=[region.yields[at] for at in kept]) for region in regions]
        return replace(op, results=tuple(op.results[at] for at in kept), regions=tuple(regions))

    body, buffers = swept(kernel.body), kernel.body.arguments
    kept = [at for at, buffer in enumerate(buffers) if buffer in live.values]
    for buffer in buffers:
        if buffer not in live.values:
            log.fired(UNUSED_BUFFER, kernel.origins, buffer.name)

    def edit(launch: Launch) -> Launch:
        names = tuple(launch.buffers[at] for at in kept)
        return replace(launch, buffers=names, written=launch.written.intersection(names))

    return replace(kernel, body=replace(body, arguments=[buffers[at] for at in kept])), edit


def bind_info(kernel: Kernel, log: Log) -> tuple[Kernel, LaunchEdit]:
    if kernel.info is None:
        return kernel, lambda launch: launch
    bound: dict[tuple[str, object], Op] = {}
    replaced: dict[Value, Value] = {}

    def without_loads(region: Region) -> Region:
        ops = []
        for op in region.ops:
            if op.name == "load_info":
                first = bound.setdefault((op.attr, op.results[0].type), op)
                replaced[op.results[0]] = first.results[0]
                log.fired(BOUND, op.origins, op, first)
            else:
                ops.append(substituted(op, replaced, list(map(without_loads, op.regions)) if op.regions else None))
        return with_ops(region, ops, replaced)

    body, fields = without_loads(kernel.body), kernel.info.fields
    order = {name: at for at, (name, _) in enumerate(fields)}
    body.ops[:0] = sorted(bound.values(), key=lambda op: order[op.attr])
    read = {name for name, _ in bound}
    for name in order:
        if name not in read:
            log.fired(UNUSED_FIELD, kernel.origins, name)
    kept = sorted(order[name] for name in read)
    info = Record(kernel.info.name, tuple(fields[at] for at in kept)) if kept else None

    def edit(launch: Launch) -> Launch:
        return replace(launch, info=info, values=tuple(launch.values[at] for at in kept))

    return replace(kernel, body=body, info=info), edit
