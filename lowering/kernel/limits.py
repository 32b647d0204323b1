"""Fits kernels to what the target has, or says why they cannot be."""

from dataclasses import replace

from ikun.lowering.kernel.ir import Kernel, Op, Pointer, Region, Value
from ikun.lowering.kernel.rewrite import each_step
from ikun.lowering.plan import Allocate, Buffer, Copy, Fork, Launch, Let, Plan, Record, Step
from ikun.lowering.target import VECTOR_BYTES, Target
from ikun.lowering.trace import Log, Lowered, Rule
from ikun.model.errors import Diagnostic, GraphError, Severity
from ikun.model.ir import size_expr
from ikun.model.ir.scalars import F64, I64, U8

METAL_SLOTS = 31
MOST_THREADS = 1024
PACKED = Rule("pack buffers", f"Metal binds {METAL_SLOTS} buffers to a kernel, so the rest travel together in one.")


def fit(lowered: Lowered, log: Log) -> Lowered:
    for kernel in lowered.module.kernels:
        if kernel.place == "device" and log.target.gpu:
            _check(kernel, log.target)
            if log.target.name == "metal" and len(kernel.body.arguments) + bool(kernel.info) > METAL_SLOTS:
                log.fired(PACKED, kernel.origins, f"{len(kernel.body.arguments)} buffers")
                lowered = _Packer(kernel, lowered.plan).apply(lowered)
    return lowered


def _check(kernel: Kernel, target: Target) -> None:
    def refusal(origins: frozenset[str], message: str, mend: str) -> GraphError:
        node = min(origins or kernel.origins, default=None)
        return GraphError(Diagnostic(node, Severity.ERROR, message, target.name, mend))

    for op in kernel.body.walk():
        for value in op.results:
            if not target.doubles and _holds_doubles(value):
                raise refusal(op.origins, f"{target.title} has no f64", "Use f32, or a CpuContext.")
    if shared_bytes(kernel.body) > target.shared_bytes:
        message = f"this needs more than the {target.shared_bytes} bytes that a block can share"
        arrays = (op.origins for op in kernel.body.walk() if op.name == "shared")
        raise refusal(frozenset[str]().union(*arrays), message, "Use a smaller tile.")
    if any(entry.threads > MOST_THREADS for entry in kernel.entries):
        raise refusal(kernel.origins, f"a block has at most {MOST_THREADS} threads", "Use a smaller tile.")


def shared_bytes(body: Region) -> int:
    arrays = ((op.attr, op.results[0].type) for op in body.walk() if op.name == "shared")
    sizes = (count * type.element.bytes for count, type in arrays if isinstance(type, Pointer))
    return sum(-(-size // VECTOR_BYTES) * VECTOR_BYTES for size in sizes)


def _holds_doubles(value: Value) -> bool:
    element = value.type.element if isinstance(value.type, Pointer) else value.type
    return any(dtype is F64 for _, dtype in element.fields) if isinstance(element, Record) else element is F64


def _writable(buffer: Value) -> bool:
    return isinstance(buffer.type, Pointer) and buffer.type.writable


class _Packer:
    """The last buffers go in two arenas, one that is only read and one that is copied back."""

    def __init__(self, kernel: Kernel, plan: Plan) -> None:
        self.kernel, self.plan, self.buffers = kernel, plan, dict(plan.buffers)
        arguments = kernel.body.arguments
        cheapest = sorted(range(len(arguments)), key=lambda at: (_writable(arguments[at]), -at))
        excess = len(arguments) + 1 - METAL_SLOTS
        one_arena = len({_writable(arguments[at]) for at in cheapest[: excess + 1]}) == 1
        packed = sorted(cheapest[: excess + (1 if one_arena else 2)])
        self.kept = sorted(set(range(len(arguments))) - set(packed))
        groups = {writable: [at for at in packed if _writable(arguments[at]) == writable] for writable in (False, True)}
        self.groups = {writable: group for writable, group in groups.items() if group}
        self.measured: dict[str, size_expr.Variable] = {}

        own = kernel.info.fields if kernel.info else ()
        taken = {name for name, _ in own}
        self.fields = {}
        for at in (at for group in self.groups.values() for at in group):
            self.fields[at] = _fresh(f"{arguments[at].name} start", taken)
            taken.add(self.fields[at])
        name = kernel.info.name if kernel.info else f"{kernel.name} info"
        self.info = Record(name, (*own, *((field, I64) for field in self.fields.values())))

    def apply(self, lowered: Lowered) -> Lowered:
        kernels = [self.packed_kernel() if each is self.kernel else each for each in lowered.module.kernels]
        steps = each_step(each_step(self.plan.steps, self.packed_step), self.measuring)
        return Lowered(replace(lowered.module, kernels=kernels), replace(self.plan, steps=steps, buffers=self.buffers))

    def packed_kernel(self) -> Kernel:
        body, origins = self.kernel.body, self.kernel.origins
        arguments, views = [body.arguments[at] for at in self.kept], []
        for writable, group in self.groups.items():
            arguments.append(Value(Pointer(U8, "device", writable), _ARENAS[writable]))
            for at in group:
                start = Value(I64)
                views.append(Op("load_info", (), (start,), self.fields[at], origins=origins))
                views.append(Op("view", (arguments[-1], start), (body.arguments[at],), origins=origins))
        return replace(self.kernel, body=Region(arguments, views + body.ops), info=self.info)

    def packed_step(self, step: Step) -> list[Step]:
        if isinstance(step, Fork):  # a stream takes only work for the device
            on_host = [each for each in step.steps if isinstance(each, Let | Allocate)]
            return [*on_host, replace(step, steps=tuple(each for each in step.steps if each not in on_host))]
        if not isinstance(step, Launch) or step.variants[0].entry not in [each.name for each in self.kernel.entries]:
            return [step]
        before: list[Step] = []
        after: list[Step] = []
        buffers, values = [step.buffers[at] for at in self.kept], list(step.values)
        written = set(step.written.intersection(buffers))
        for writable, group in self.groups.items():
            arena = _fresh(f"{step.name} {_ARENAS[writable]}", set(self.buffers))
            self.buffers[arena] = Buffer(arena, U8, "scratch")
            end: size_expr.Expr = 0
            copies: list[Step] = []
            for number, name in enumerate((step.buffers[at] for at in group), 1):
                size, start, end = self.size(name), end, size_expr.Variable(f".{arena} end {number}")
                before.append(
                    Let(end, size_expr.call("add", start, size_expr.product(size_expr.ceil_div(size, 16), 16)))
                )
                copies.append(Copy(arena, name, size, target_offset=start))
                after += [Copy(name, arena, size, source_offset=start)] * writable
                values.append(start)
            before += [Allocate(arena, end), *copies]
            buffers.append(arena)
            written.update([arena] * writable)
        launch = replace(step, buffers=tuple(buffers), written=frozenset(written), info=self.info, values=tuple(values))
        return [*before, launch, *after]

    def size(self, name: str) -> size_expr.Expr:
        buffer = self.buffers[name]
        if buffer.role == "table":
            return len(buffer.data)
        for parameter in self.plan.signature.inputs:
            names = self.plan.inputs.get(parameter.name, ())
            if name in names:
                shape = [field.shape for field in parameter.fields if field.shape][names.index(name)]
                axes = shape[: parameter.rank] if isinstance(buffer.element, Record) else shape
                return size_expr.product(*axes, buffer.element.bytes)
        return self.measured.setdefault(name, size_expr.Variable(f".{name} bytes"))

    def measuring(self, step: Step) -> list[Step]:
        """The variables in a count may change between the allocation and the launch."""
        if isinstance(step, Allocate) and step.buffer in self.measured:
            return [
                step,
                Let(self.measured[step.buffer], size_expr.product(step.count, self.buffers[step.buffer].element.bytes)),
            ]
        return [step]


_ARENAS = {False: "more inputs", True: "more outputs"}


def _fresh(name: str, taken: set[str]) -> str:
    return next(each for each in (name, *(f"{name} {n}" for n in range(2, len(taken) + 3))) if each not in taken)
