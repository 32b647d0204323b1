"""The program after any pass as text, and what that pass did."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ikun.lowering.explain.array_text import excerpts, program_listing
from ikun.lowering.explain.cost import Cost, Sizes, program_cost
from ikun.lowering.explain.listing import Line, Listing, Origins, diff
from ikun.lowering.explain.plan_cost import PlanWalk
from ikun.lowering.explain.units import counted
from ikun.lowering.kernel.ir import Op
from ikun.lowering.kernel.text import Writer
from ikun.lowering.plan.prose import Prose
from ikun.lowering.trace import Firing, Remark, Rule, Stage, State
from ikun.model.ir.node import Node, walk
from ikun.model.ir.program import Program
from ikun.model.ir.size_expr import describe

_FEW_EXAMPLES, _MOST_EXAMPLES, _MOST_EXAMPLE_LINES = 2, 200, 14
_RENAMES = "only renames"


class Summary(NamedTuple):
    """A stage without its program. `effect` says in a few words what the pass did."""

    name: str
    summary: str
    optional: bool
    skipped: bool
    changed: bool
    seconds: float
    effect: str
    rules: dict[Rule, int]  # how often each fired
    remarks: tuple[Remark, ...]
    has_kernels: bool


class Example(NamedTuple):
    """A firing as text. A rule may give only one side."""

    origins: Origins
    before: str
    after: str


def listing(state: State, writer: Writer | None = None) -> Listing:
    if isinstance(state, Program):
        return program_listing(state)
    prose = Prose(state.plan, lambda expr, *_: " ".join(describe(expr).split()), with_variants=True)
    plan = (Line(*each).indented() for each in (*prose.interface(), *prose.all_steps()))
    return Listing.of([*(writer or Writer()).module(state.module), Line(""), Line("plan:"), *plan])


def text(state: State) -> str:
    return str(listing(state))


def changes(stages: Sequence[Stage], position: int) -> Listing:
    """The program after a stage, as a diff if the one before it is in the same IR."""
    stage, before = stages[position], stages[max(position - 1, 0)].state
    if before is stage.state or type(before) is not type(stage.state):
        return listing(stage.state)
    writer = Writer()
    return diff(listing(before, writer), listing(stage.state, writer))


def cost(state: State, sizes: Sizes) -> Cost:
    return program_cost(state, sizes) if isinstance(state, Program) else PlanWalk(state, sizes).cost


def costs(stages: Sequence[Stage], sizes: Sizes) -> list[Cost]:
    found: list[Cost] = []
    for stage in stages:
        found.append(cost(stage.state, sizes) if stage.changed or not found else found[-1])
    return found


def summaries(stages: Sequence[Stage]) -> list[Summary]:
    found = []
    for before, stage in zip([None, *stages], stages):
        rules = dict(Counter(firing.rule for firing in stage.log.firings))
        effect = _effect(before, stage)
        changed = stage.changed and effect != _RENAMES
        facts = (stage.name, stage.summary, stage.optional, stage.skipped, changed, stage.seconds, effect)
        remarks = tuple(dict.fromkeys(stage.log.remarks))
        found.append(Summary(*facts, rules, remarks, not isinstance(stage.state, Program)))
    return found


def _effect(before: Stage | None, stage: Stage) -> str:
    if before is None:
        return "the graph as loops"
    if stage.skipped:
        return "off"
    if isinstance(before.state, Program) and not isinstance(stage.state, Program):
        return counted(len(stage.state.module.kernels), "kernel")
    if stage.log.firings:
        return counted(len(stage.log.firings), "rewrite")
    if stage.changed and isinstance(before.state, Program) and isinstance(stage.state, Program):
        old, new = _operations(before.state), _operations(stage.state)
        if new.total() < old.total():
            return f"{counted(old.total() - new.total(), 'value')} fewer"
        if new == old:
            return _RENAMES
    return "changed" if stage.changed else "no change"


def _operations(program: Program) -> Counter[str]:
    """Indexing is left out: two loops read one array alike as soon as their variables have one name."""
    return Counter(node.op for node in walk(program.roots) if node.op not in ("var", "state", "index"))


def examples(stage: Stage, opened: Collection[str] = ()) -> dict[Rule, list[Example]]:
    """The first few firings of each rule, and many more of the rules named in `opened`."""
    found: dict[Rule, list[Example]] = {}
    for firing in stage.log.firings:
        most = _MOST_EXAMPLES if firing.rule.name in opened else _FEW_EXAMPLES
        if len(some := found.setdefault(firing.rule, [])) < most:
            some.append(_example(firing))
    return found


def _example(firing: Firing) -> Example:
    sides, writer = (firing.before, firing.after), Writer()
    nodes = iter(excerpts([side for side in sides if isinstance(side, Node)]))

    def show(side: Node | Op | str | None) -> str:
        if isinstance(side, Op):
            lines = [line.text for line in writer.op(side)]
        else:
            lines = (next(nodes) if isinstance(side, Node) else side or "").splitlines()
        return "\n".join(lines if len(lines) <= _MOST_EXAMPLE_LINES else [*lines[:_MOST_EXAMPLE_LINES], "…"])

    return Example(firing.origins, *map(show, sides))
