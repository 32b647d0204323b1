"""How many tasks a kernel is worth. That depends on the sizes alone, so a fold has the same bits on every machine."""

from collections.abc import Iterable, Sequence
from math import inf

from ikun.lowering.analysis.cost import ACCESS, operations
from ikun.lowering.analysis.forms import evaluated, is_loop, is_short
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Loop, Node
from ikun.model.ir.polynomial import Polynomial

# The unit of work is an operation: one lane of one vector instruction, about 15 ps.
SCALAR_STEP = 48
MOST_TASKS = 256
_WORTH_THREADS = 1 << 22  # about twice what it takes to wake another thread
_WORTH_A_LAUNCH = 1 << 20
_TASKS_EACH = 8  # small tasks let a thread that wakes late still take its share
_UNKNOWN_ROUNDS, _MOST_WRITTEN_OUT = 32, 256


def is_brief(host: PlanBuilder, loop: Node) -> bool:
    """Whether the loop is so little work, with those in it, that it can be written out."""

    def size(node: Node) -> float:
        if not is_loop(node):
            return 1 if node.op == "index" else operations(node)
        return node.args[0].extent.attr * sum(map(size, host.placement.body(node).inside)) if is_short(node) else inf

    return size(loop) <= _MOST_WRITTEN_OUT


def host_size(host: PlanBuilder, extent: Node) -> h.Expr | None:
    known = host.knows(extent)
    return host.size(extent) if known else None


def times(host: PlanBuilder, extents: Iterable[Node]) -> Polynomial:
    """The rounds of a nest of loops."""
    rounds = Polynomial.constant(1)
    for extent in extents:
        size = host_size(host, extent)
        rounds *= _UNKNOWN_ROUNDS if size is None else size if isinstance(size, int) else Polynomial.atom(extent)
    return rounds


def work(host: PlanBuilder, roots: Sequence[Node]) -> Polynomial:
    """What it takes to compute `roots` once."""
    loops: dict[Node, Polynomial] = {}

    def total(nodes: Iterable[Node]) -> Polynomial:
        nodes = list(nodes)
        return sum(map(whole_loop, filter(is_loop, nodes)), Polynomial.constant(sum(map(operations, nodes))))

    def whole_loop(loop: Node) -> Polynomial:
        if loop not in loops:
            rounds = times(host, (var.extent for var in loop.args[: loop.bound] if var.op == "var"))
            step = ACCESS if loop.op == "tabulate" else 0 if loop.op in ("reduce", "while") else SCALAR_STEP
            each = total(host.placement.body(loop).inside) + step
            loops[loop] = rounds * each * (_UNKNOWN_ROUNDS if loop.op == "while" else 1)
        return loops[loop]

    return total(evaluated(host.placement, roots, host.has))


def round_is_small(host: PlanBuilder, loop: Node) -> h.Expr:
    """Whether a round of `loop` is no more work than a few launches are."""
    parts = Loop.of(loop)
    each = work(host, [*parts.steps, *parts.elements, *([parts.condition] if parts.condition else [])])
    return h.call("eq", _multiples(host, each, _WORTH_A_LAUNCH), 0)


def tasks_for(host: PlanBuilder, total: Polynomial) -> h.Expr:
    """One task, which runs on the caller's thread, until there is enough work to share."""
    return h.clamp(h.product(_multiples(host, total, _WORTH_THREADS), _TASKS_EACH), 1, MOST_TASKS)


def _multiples(host: PlanBuilder, total: Polynomial, unit: int) -> h.Expr:
    """About how often `unit` goes into `total`, by its leading terms."""
    leading = [atoms for atoms in total.terms if not any(set(atoms) < set(other) for other in total.terms)]
    shares = []
    for atoms in leading:
        factor, count = total.terms[atoms], h.product(*map(host.size, atoms))
        many = h.product(count, factor // unit)
        shares.append(many if factor > unit else h.call("floordiv", count, unit // factor))
    return h.joined("add", 0, *shares)
