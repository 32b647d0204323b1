"""The launch plan as a diagram of kernels and the buffers between them."""

from collections.abc import Iterable, Sequence

from ikun.lowering import plan as steps
from ikun.lowering.explain.cost import Sizes
from ikun.lowering.explain.diagram import Box, Diagram, Kind, laid_out
from ikun.lowering.explain.listing import NO_ORIGINS, plain
from ikun.lowering.explain.plan_cost import PlanWalk
from ikun.lowering.explain.stage_graph import MOST_BOXES
from ikun.lowering.explain.units import in_bytes
from ikun.lowering.plan import Launch, Step
from ikun.lowering.trace import Lowered
from ikun.model.ir.host import describe

_KINDS: dict[str, Kind] = {"input": "input", "output": "output", "scratch": "array", "table": "array"}


def plan_graph(lowered: Lowered, sizes: Sizes) -> Diagram:
    """A buffer is drawn again each time that it is written, so every arrow points forward."""
    plan, walk = lowered.plan, PlanWalk(lowered, sizes)
    nodes = {name: each.node for each in plan.signature.inputs for name in plan.inputs.get(each.name, ())}
    nodes |= {name: result.parameter.node for result in plan.outputs for name in result.buffers}
    boxes: list[Box] = []
    groups: dict[str, str] = {}
    latest: dict[str, Box] = {}

    def add(box: Box) -> Box:
        box.key = str(len(boxes))
        boxes.append(box)
        return box

    def buffer(name: str, writers: list[str], group: str) -> Box:
        found = plan.buffers[name]
        detail = f"{'host, ' * (found.place == 'host')}{in_bytes(walk.sizes[name])}"
        origins = frozenset([nodes[name]]) if name in nodes else NO_ORIGINS
        latest[name] = add(Box("", _KINDS[found.role], plain(name), detail, origins, writers, group))
        return latest[name]

    def action(box: Box, touched: Iterable[str], written: Iterable[str]) -> None:
        filled = (name for name in touched if name in latest or plan.buffers[name].role in ("input", "table"))
        box.sources = [(latest.get(name) or buffer(name, [], "")).key for name in filled]
        add(box)
        for name in sorted(written):
            buffer(name, [box.key], box.group)

    def draw(block: Sequence[Step], group: str) -> None:
        for step in block:
            match step:
                case Launch():
                    runs, variants = walk.costs[step.name].launches, len(step.variants)
                    facts = ["on the host"] * (step.place == "host") + [f"{runs:,} times"] * (runs != 1)
                    detail = ", ".join(facts + [f"{variants} variants"] * (variants > 1)) or "kernel"
                    action(
                        Box("", "kernel", plain(step.name), detail, step.origins, [], group), step.buffers, step.written
                    )
                case steps.Copy():
                    action(Box("", "operation", "copy", group=group), [step.source], [step.target])
                case steps.Zero():
                    action(Box("", "operation", "zero", group=group), [], [step.buffer])
                case steps.Read() | steps.Report():
                    what = "read back" if isinstance(step, steps.Read) else "report errors"
                    action(Box("", "check", what, group=group), [step.buffer], [])
                case steps.Swap():
                    pairs = ((step.first, step.second), (step.second, step.first))
                    latest.update({name: latest[other] for name, other in pairs if other in latest})
                case steps.Branch() | steps.While() | steps.Fork():
                    for part, body in steps.bodies(step).items():
                        key = f"{id(step)} {part == 'otherwise'}"
                        groups[key] = _title(step, part)
                        draw(body, key)

    draw(plan.steps, "")
    note = f"The first {MOST_BOXES} of {len(boxes):,} kernels and buffers" if len(boxes) > MOST_BOXES else ""
    return laid_out(boxes[:MOST_BOXES], groups, note)


def _title(step: steps.Branch | steps.While | steps.Fork, part: str) -> str:
    if isinstance(step, steps.Fork):
        return f"stream {plain(step.stream)}"
    word = "while" if isinstance(step, steps.While) else "if"
    return "otherwise" if part == "otherwise" else f"{word} {describe(step.condition)}"[:40]
