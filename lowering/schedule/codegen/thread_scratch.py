"""Scratch memory for the arrays that a thread makes for itself: a slab of a buffer for each worker."""

from collections.abc import Callable, Sequence

from ikun.lowering.analysis.ranges import counted
from ikun.lowering.kernel.ir import Value
from ikun.lowering.plan import Let, While, Zero
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen, View
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import I64, U32, Scalar

_ELEMENTS = 1 << 26  # for all workers together, unless one alone needs more
_FIRST_GUESS = 64


class ThreadScratch:
    """Where the host cannot bound a size, a worker that lacks room says how much it needs, and the launch is redone."""

    def __init__(self, host: PlanBuilder, worker: Value) -> None:
        self._host, self._worker = host, worker
        self.workers = host.variable("workers")
        self._buffers: dict[str, h.Expr] = {}
        self._guess: tuple[h.Variable, str] | None = None

    def take(self, code: ScalarCodegen, dtype: Scalar, shape: Sequence[Node], name: str) -> View:
        k, host = code.k, self._host
        bounds = [bound for size in shape if (bound := self._bound(code, size)) is not None]
        if len(bounds) == len(shape):
            room = h.product(*bounds)
        else:
            room, wanted = self._guess = self._guess or (host.variable("room"), host.declare("room_wanted", U32))
            count = k.mul(*map(code.value, shape), name="count")
            with k.when(k.prim("gt", count, k.info(room, I64))):
                capped = k.cast(k.prim("min", count, k.const(U32.highest, I64)), U32)
                k.make("atomic", U32, k.pointer(wanted, write=True), 0, capped, attr="max")
                k.do("return")
        buffer = host.declare(name, dtype)
        self._buffers[buffer] = room
        k.narrowing.counts_to(h.product(self.workers, room))
        return View(k.pointer(buffer, write=True), k.mul(self._worker, k.info(room, hint=f"{name}_room")))

    def launch(self, most_workers: h.Expr, launch: Callable[[], None]) -> None:
        """Writes the steps round `launch`."""
        host = self._host
        with host.aside() as steps:
            each = h.joined("add", 1, *self._buffers.values())
            steps.append(Let(self.workers, h.call("min", most_workers, h.ceil_div(_ELEMENTS, each))))
            for buffer, room in self._buffers.items():
                host.allocate(buffer, h.product(self.workers, room))
            if self._guess:
                steps.append(Zero(host.allocate(self._guess[1], 1)))
            launch()
            wanted = host.read(self._guess[1], "room_wanted") if self._guess else 0
        if not self._guess:
            host.steps += steps
            return
        room = self._guess[0]
        grow = Let(room, h.call("max", wanted, h.product(room, 2)))
        host.steps += [Let(room, _FIRST_GUESS), While(tuple(steps), h.call("lt", room, wanted), (grow,))]

    def _bound(self, code: ScalarCodegen, size: Node) -> h.Expr | None:
        own = any(not code.from_host(var) for var in size.free)
        if not own and self._host.expr(size, is_size=True) is not None:
            return self._host.size(size)
        var = size if size.op == "var" else counted(size)
        return self._bound(code, var.extent) if var else None
