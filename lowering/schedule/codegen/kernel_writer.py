"""One kernel as it is being written: its parameters, the conditions that it relies on, and then its launch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ikun.lowering.kernel.builder import KernelBuilder, Operand
from ikun.lowering.kernel.ir import INDEX, SMALL, Entry, Kernel, Pointer, Value
from ikun.lowering.kernel.limits import shared_bytes
from ikun.lowering.kernel.names import stem
from ikun.lowering.plan import Launch, Record, Variant
from ikun.lowering.schedule.codegen.index_narrowing import Narrowing
from ikun.lowering.schedule.codegen.plan_builder import Names, PlanBuilder, Stored, UnfitError
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Mark, MarkKind, Node
from ikun.model.ir.scalars import I32, I64, Scalar

_RECIPROCAL = 1 << 62
_ON_HOST = {"add": "add", "sub": "sub", "mul": "mul", "min": "min", "max": "max", "quotient": "floordiv"}


class Write(NamedTuple):
    """A node that a kernel computes, and where it goes."""

    node: Node
    target: Stored


class Job(NamedTuple):
    """What one schedule is asked to compute."""

    host: PlanBuilder
    name: str
    writes: Sequence[Write]
    hints: Mapping[MarkKind, Mark]
    origins: frozenset[str]

    def asked(self, kind: MarkKind, allowed: range | Sequence[int]) -> int | None:
        """The user's setting for this kernel, if they gave one that is among `allowed`."""
        mark = self.hints.get(kind)
        return mark.setting if mark and isinstance(mark.setting, int) and mark.setting in allowed else None

    def hint(self, kind: MarkKind, allowed: range | Sequence[int]) -> int | None:
        """The same, for a schedule that now follows it."""
        if (setting := self.asked(kind, allowed)) is not None:
            self.host.granted.add(self.hints[kind])
        return setting

    def allows(self, **allowed: range | Sequence[int]) -> bool:
        """Whether all the user's numbers for this kernel are among those."""
        return all(mark.setting in allowed.get(kind, ()) for kind, mark in self.hints.items() if kind != "scheduled")

    @property
    def targets(self) -> str:
        return ", ".join(dict.fromkeys(write.target.buffer for write in self.writes))


@dataclass(frozen=True)
class LaunchConfig:
    """How one entry point is launched."""

    grid: Sequence[h.Expr]
    block: Sequence[h.Expr]
    threads: int  # the most that `block` can come to
    constants: Mapping[str, int] = field(default_factory=dict)
    when: h.Expr = 1
    suffix: str = ""
    blocks: int = 0  # that must fit a multiprocessor
    shared: int = 0  # bytes of dynamic shared memory

    @property
    def width(self) -> int:
        return self.constants.get("WIDTH", 1)


class KernelWriter(KernelBuilder):
    def __init__(self, job: Job, suffix: str = "") -> None:
        super().__init__()
        self.job, self.host, self.origins = job, job.host, job.origins
        self._name = stem(job.name) + suffix
        self.narrowing = Narrowing(self.host)
        self.aligned: list[h.Expr] = []  # what accesses of more than one element rely on
        self.has_while = False
        self.filled: set[str] = set()  # buffers that the kernel writes in full, and does not read
        self._pointers: dict[str, Value] = {}
        self._fields: dict[tuple[h.Expr, Scalar], str] = {}
        self._field_names = Names()
        self._on_host: dict[Value, h.Expr] = {}  # the indices that the host can compute too

    def pointer(self, buffer: str, write: bool = False) -> Value:
        buffer = self.host.resident(buffer)
        element = self.host.buffers[buffer].element
        pointer = self._pointers.setdefault(buffer, Value(Pointer(element, "device", False), buffer))
        if write:
            pointer.type = Pointer(element, "device", True)
        return pointer

    def info(self, value: h.Expr, dtype: Scalar = INDEX, hint: str = "count") -> Value:
        """A value that the host passes."""
        if isinstance(value, int):
            return self.const(value, dtype)
        key = (value, I64 if dtype is INDEX else dtype)
        if key not in self._fields:
            self._fields[key] = self._field_names.fresh(value.name if isinstance(value, h.Variable) else hint)
        passed = self.once("load_info", dtype, self._fields[key], self._fields[key])
        if dtype is INDEX:
            self._on_host[passed] = value
        return passed

    def prim(self, op: str, *operands: Operand, name: str = "", attr: Any = None) -> Value:
        """A GPU takes some twenty instructions to divide by a size, and three to multiply by its reciprocal."""
        known = [self._host_value(operand) for operand in operands] if self.host.target.gpu else [None]
        is_index = all(isinstance(each, int) or each.type in (INDEX, SMALL) for each in operands)
        if op == "mod" and is_index and isinstance(known[-1], h.Variable | h.Call):
            dividend, divisor = operands
            is_negative = self.prim("lt", dividend, 0, name="negative")
            mirrored = self.prim("select", is_negative, self.prim("sub", -1, dividend), dividend)
            rest = self.prim("remainder", mirrored, divisor, name="rest")
            return self.prim(
                "select", is_negative, self.prim("sub", self.prim("sub", divisor, 1), rest), rest, name=name
            )
        if op in ("quotient", "remainder") and is_index and isinstance(known[-1], h.Variable | h.Call):
            dividend, divisor = operands
            reciprocal = self.info(h.ceil_div(_RECIPROCAL, h.largest(known[-1], 1)), I64, _reciprocal_name(known[-1]))
            quotient = self.make("divide_by", INDEX, dividend, divisor, reciprocal, name=name * (op == "quotient"))
            return quotient if op == "quotient" else self.prim("sub", dividend, self.mul(quotient, divisor), name=name)
        result = super().prim(op, *operands, name=name, attr=attr)
        args = [each for each in known if each is not None]
        if op == "shr" and result.type is INDEX and len(args) == 2 and isinstance(args[1], int):
            self._on_host[result] = h.call("floordiv", args[0], 1 << args[1])
        if op in _ON_HOST and result.type is INDEX and len(args) == 2 and (op != "quotient" or args[1] != 0):
            self._on_host[result] = h.call(_ON_HOST[op], *args)
        return result

    def _host_value(self, operand: Operand) -> h.Expr | None:
        if isinstance(number := self.number(operand), int):
            return number
        return self._on_host.get(operand) if isinstance(operand, Value) else None

    def needs_alignment(self, buffer: str) -> None:
        if self.host.buffers[buffer].role == "input" and self.host.place == "device":
            self.aligned.append(h.Aligned(buffer))

    def whole_buffers(self, writes: Sequence[Write]) -> list[str]:
        """The buffers of which `writes` cover every field."""
        whole = []
        for buffer, fields in Counter(write.target.buffer for write in writes).items():
            element = self.host.buffers[buffer].element
            whole += [buffer] * (fields == (len(element.fields) if isinstance(element, Record) else 1))
        return whole

    def note_filled(self, writes: Sequence[Write]) -> list[str]:
        """Gives the whole buffers, of which the kernel writes every element."""
        whole = self.whole_buffers(writes)
        self.filled.update(buffer for buffer in whole if self.host.buffers[buffer].role != "input")
        return whole

    def global_thread(self, name: str = "", axis: int = 0) -> Value:
        """This thread's number among those along x of all the blocks along `axis`."""
        block = self.cast(self.place("block_index", axis), INDEX)
        return self.add(self.mul(block, self.place("block_size")), self.place("thread_index"), name=name)

    def launch(self, comment: str, configs: Sequence[LaunchConfig]) -> None:
        """Ends the kernel. The first of `configs` that applies is launched; the last must always apply."""
        host, options = self.host, self._options(configs)
        if host.target.gpu and shared_bytes(self.body) > host.target.shared_bytes:
            raise UnfitError
        kernel = host.kernel_names.fresh(self._name)
        entries: list[Entry] = []
        variants: list[Variant] = []
        for config, index, when in options:
            # Without a suffix, a graph called `exp` or `select` would clash with a built-in.
            is_long = index is I64 and host.target.gpu
            suffix = f"_x{config.width}" * (config.width > 1 or not is_long) + "_i64" * is_long
            suffix = "_kernel" if len(options) == 1 else suffix
            name = host.kernel_names.fresh(kernel + config.suffix + suffix)
            grid, block = ((*sizes, 1, 1) for sizes in (config.grid, config.block))
            entries.append(Entry(name, index, config.constants, config.threads, "", config.blocks))
            variants.append(
                Variant(name, when, (grid[0], grid[1], grid[2]), (block[0], block[1], block[2]), config.shared)
            )
        given = {name: at for at, (name, each) in enumerate(host.buffers.items()) if each.role in ("input", "output")}
        self.body.arguments = sorted(
            self._pointers.values(), key=lambda p: (_is_written(p), given.get(p.name, len(host.buffers)), p.name)
        )
        info = (
            Record("Info", tuple((name, dtype) for (_, dtype), name in self._fields.items())) if self._fields else None
        )
        exports = {pointer: {host.exports[name]} for name, pointer in self._pointers.items() if name in host.exports}
        for op in self.body.walk():
            if op.name in ("store", "store_pack", "atomic"):
                op.origins = op.origins.union(*(exports.get(operand, ()) for operand in op.operands))
        origins = self.job.origins.union(*(op.origins for op in self.body.walk()))
        host.kernels.append(Kernel(kernel, comment, self.body, info, entries, host.place, origins))
        buffers = tuple(pointer.name for pointer in self.body.arguments)
        written = frozenset(pointer.name for pointer in self.body.arguments if _is_written(pointer))
        values = tuple(value for value, _ in self._fields)
        if self.has_while:
            host.report()  # what a failed kernel left could make the loop endless
        host.steps.append(
            Launch(kernel, tuple(variants), buffers, written, info, values, host.place, origins, written & self.filled)
        )
        host.unreported |= written.intersection(host.statuses.values())

    def _options(self, configs: Sequence[LaunchConfig]) -> list[tuple[LaunchConfig, Scalar, h.Expr]]:
        """Each entry point that can be reached: its configuration, its index type and its condition."""
        options = [(config, I64, config.when) for config in configs]
        if self.host.target.gpu:
            aligned, unless_given = sorted(self.aligned, key=h.describe), self.host.unless_given
            needs = {id(each): [each.when, *(aligned if each.width > 1 else ())] for each in configs}
            options = [(each, I32, unless_given(*needs[id(each)], self.narrowing.condition)) for each in configs]
            # Arrays too large for 32 bits still get wide accesses.
            options += [(each, I64, unless_given(*needs[id(each)])) for each in configs[-2:-1] if each.width > 1]
        reached: list[tuple[LaunchConfig, Scalar, h.Expr]] = []
        for option in [*options, (configs[-1], I64, 1)]:
            holds = {1, *h.conjuncts(option[2])}
            if 0 not in holds and not any(holds.issuperset(h.conjuncts(earlier[2])) for earlier in reached):
                reached.append(option)
        return reached


def _is_written(pointer: Value) -> bool:
    return isinstance(pointer.type, Pointer) and pointer.type.writable


def _reciprocal_name(divisor: h.Expr) -> str:
    return "_".join(["over", *dict.fromkeys(leaf.name for leaf in h.leaves(divisor) if isinstance(leaf, h.Variable))])
