"""The code of one task: its run of the elements, its scratch memory, and its launch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from ikun.lowering.analysis.forms import is_short
from ikun.lowering.kernel.builder import Operand, Unroll
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.codegen.kernel_writer import Job, LaunchConfig
from ikun.lowering.schedule.codegen.monoids import Folds
from ikun.lowering.schedule.codegen.scalar_codegen import View
from ikun.lowering.schedule.codegen.thread_scratch import ThreadScratch
from ikun.lowering.schedule.cpu.accumulators import fold_run
from ikun.lowering.schedule.cpu.vector_loops import VectorLoops
from ikun.lowering.target import fits_locally
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import U32, Scalar


class Span(NamedTuple):
    """Some neighbouring values of a variable."""

    var: Node
    first: Value
    length: Value
    room: int = 0  # the most that `length` can be, if that is fixed


class Task(VectorLoops):
    def __init__(self, job: Job, roots: Sequence[Node], suffix: str = "") -> None:
        super().__init__(job, roots, suffix)
        self.number = self.k.cast(self.k.place("block_index"), INDEX)
        self.scratch, self._has_scratch = ThreadScratch(self.host, self.number), False

    def memory(self, dtype: Scalar, shape: Sequence[Node], name: str) -> View:
        self._has_scratch |= not fits_locally(shape)
        return super().memory(dtype, shape, name)

    def launch(self, comment: str, tasks: h.Expr) -> None:
        k = self.k
        if self._fault and self._traps:
            with k.when(k.prim("ne", fault := k.load(self._fault), k.const(U32.highest, U32))):
                k.do("atomic_store", k.pointer(self.host.status(), write=True), 0, fault)
        if self.scratch and self._has_scratch:
            self.scratch.launch(tasks, partial(k.launch, comment, [LaunchConfig([self.scratch.workers], [1], 1)]))
        else:
            k.launch(comment, [LaunchConfig([tasks], [1], 1)])

    def run(self, count: Value, part: Value | None = None, parts: Value | None = None) -> tuple[Value, Value]:
        """Where this task's share of `count` items starts and stops. It may be empty, and stop before it starts."""
        k = self.k
        length = k.ceil_div(count, parts or k.place("grid_size"), name="share")
        start = k.mul(part or self.number, length, name="start")
        return start, k.prim("min", k.add(start, length), count, name="stop")

    def span(self, var: Node, room: int = 0) -> Span:
        return Span(var, self.k.const(0), self.length(var), room)

    @contextmanager
    def over(self, span: Span, name: str, unroll: Unroll = None) -> Iterator[Value]:
        """A loop with the span's variable bound. Its counter starts at 0."""
        with self.k.loop(name, 0, span.length, unroll=unroll) as at, self.scope({span.var: self.k.add(span.first, at)}):
            yield at

    @contextmanager
    def padded(self, span: Span, name: str, unroll: Unroll = None) -> Iterator[tuple[Value, Value]]:
        """The same over all its room, so that arrays stay in registers. Also gives the counter held within the span."""
        with self.k.loop(name, 0, span.room, unroll=unroll) as at:
            held = self.k.prim("min", at, self.k.prim("sub", span.length, 1))
            with self.scope({span.var: self.k.add(span.first, held)}):
                yield at, held

    @contextmanager
    def pieces(self, span: Span, room: int, name: str, step: Value | None = None) -> Iterator[tuple[Value, Span]]:
        """A loop over parts of the span, with where each starts in it. They fill their room, or are `step` long."""
        k = self.k
        with k.loop(f"{name}_start", 0, span.length, step or room) as at, self.scope():
            count = k.prim("min", k.prim("sub", span.length, at), step or room, name=name)
            yield at, Span(span.var, k.add(span.first, at), count, room)

    @contextmanager
    def when_last(self, parts: Value, groups: h.Expr = 1, group: Operand = 0) -> Iterator[None]:
        """The block runs in the last of a group's tasks to get here, which sees what the others have written."""
        k = self.k
        tickets = k.pointer(self.host.scratch("tickets", U32, groups, counter=True), write=True)
        k.comment("The task with the last ticket sees every part.")
        k.do("fence")
        ticket = k.make("atomic", U32, tickets, group, k.const(1, U32), attr="add", name="ticket")
        with self.when(k.prim("eq", ticket, k.cast(k.prim("sub", parts, 1), U32))):
            k.do("fence")
            k.do("atomic_store", tickets, group, k.const(0, U32))
            yield

    def fold_together(self, folds: Sequence[Node]) -> None:
        if is_short(folds[0]):
            super().fold_together(folds)
            return
        together = Folds(self, folds, self.host.b.var(folds[0].args[0].extent))
        together.define(fold_run(self, together, 0, self.length(together.var)))
